"""Tests how long a default fit trains, and on what batches."""

from dataclasses import replace
from itertools import count
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from tables import quick_fit, same

from bench.tables import fit_table, random_table
from ctfast.engine.methods.iterated import objective
from ctfast.engine.methods.step import FarError, Trainer
from ctfast.engine.train import epochs
from ctfast.engine.train.settings import Settings
from ctfast.engine.train.timetable import Timetable


@pytest.mark.parametrize(
    ("units", "rows", "given", "batch", "rate"),
    [
        (5000, 5, {}, 256, 0.02),
        (5000, 2, {}, 256, 0.02),
        (2000, 13, {}, 96, 0.01 * 1.5**0.5),
        (2000, 20, {}, 64, 0.01),
        (400, 5, {}, 25, 0.01),
        (5000, 5, {"learning_rate": 0.003}, 256, 0.003),
        (5000, 5, {"batch_size": 100}, 100, 0.01),
        (5000, 5, {"preset": "paper"}, 128, 0.001),
    ],
)
def test_short_units_get_a_larger_batch_and_a_rate_to_match(units, rows, given, batch, rate):
    options = {"epochs": 1, "layers": 1, "hidden": 4, "validation": 0}
    settings = fit_table(random_table(units, rows, 1), **options, **given).settings
    assert (settings["batch_size"], settings["learning_rate"]) == (batch, pytest.approx(rate))


@pytest.mark.parametrize(("good_after", "end"), [(None, 30), (2, 3), (9, 14), (25, 30), (45, 30)])
def test_a_round_goes_through_the_whole_schedule_however_it_hurries(good_after, end):
    timetable = Timetable(30, good_after)
    done = np.arange(0, end + 60, 0.25)
    reached = np.array([sum(timetable.place(x)) for x in done])
    assert (np.diff(reached) > 0).all()
    assert reached[done <= (good_after or 30)] == pytest.approx(
        done[done <= (good_after or 30)] / 30
    )
    assert timetable.place(end - 1e-9) == (0, pytest.approx(1))
    assert [timetable.place(end + x) for x in (0, 15, 30)] == [(1, 0), (1, 0.5), (2, 0)]
    assert [timetable.end_of_round(x) for x in (0, end)] == [end, end + 30]


def scripted(monkeypatch, enough, loss, settled):
    """A round is 12 epochs, whose results are these functions of the epoch."""
    monkeypatch.setattr(Settings, "with_duration", lambda x, *_: replace(x, epochs=12, patience=99))
    monkeypatch.setattr(epochs, "_BY_CHANCE", -1e9)
    monkeypatch.setattr(objective, "_ENOUGH", enough)

    def judged(run):
        epoch = len(run.log) + 1
        far = FarError(0.0, settled(epoch))
        return {"validation_loss": loss(epoch), "far_error": far.share, "settled": far.settled}

    monkeypatch.setattr(epochs.Run, "judged", judged)


@pytest.mark.parametrize(
    ("enough", "loss", "settled", "named", "trained"),
    [
        (0, lambda k: 1.0, lambda k: True, None, 3),
        (0, lambda k: 1 / min(k, 4), lambda k: True, None, 9),
        (0, lambda k: 1 / k, lambda k: True, None, 12),
        (0, lambda k: 1.0, lambda k: k >= 4, None, 6),
        (9000, lambda k: 1.0, lambda k: True, None, 12),
        (0, lambda k: 1.0, lambda k: True, 12, 12),
    ],
)
def test_training_hurries_to_its_end_once_the_network_is_good(
    table, monkeypatch, enough, loss, settled, named, trained
):
    scripted(monkeypatch, enough, loss, settled)
    with patch.object(Trainer, "step", autospec=True, side_effect=Trainer.step) as step:
        model = quick_fit(table, epochs=named, layers=1)
    assert len(model.training_log) == trained
    assert step.call_args.kwargs["learning_rate"] < 0.3 * model.settings["learning_rate"]


def test_a_run_that_hurries_resumes_exactly(table, monkeypatch, tmp_path):
    scripted(monkeypatch, 0, lambda k: 1.0, lambda k: k >= 4)
    options = {"epochs": None, "layers": 1, "checkpoint": tmp_path / "run"}
    finish, calls = epochs.Run._finish_epoch, count(1)

    def failing(run):
        if next(calls) == 6:
            raise MemoryError
        finish(run)

    with patch.object(epochs.Run, "_finish_epoch", failing), pytest.raises(MemoryError):
        quick_fit(table, **options)
    resumed = quick_fit(table, **options, resume=True)
    same(resumed.training_log, quick_fit(table, epochs=None, layers=1).training_log)


def test_units_that_never_train_do_not_widen_a_batch():
    table = random_table(5000, 5, 1).assign(w=lambda x: 1.0 * (x["unit"] < 400))
    options = {"epochs": 1, "layers": 1, "hidden": 4, "validation": 0}
    weighted = fit_table(table, **options, weights="w").settings
    with_single_rows = fit_table(table[(table["w"] > 0) | (table["time"] == 0)], **options).settings
    for settings in (weighted, with_single_rows):
        assert (settings["batch_size"], settings["learning_rate"]) == (25, 0.01)


def test_the_rows_drawn_for_the_far_depths_stand_for_all_whatever_their_batch():
    learner = Mock(far_rows=0.2)
    generator = torch.Generator().manual_seed(0)
    weights = torch.empty(400, 50).exponential_(generator=generator) ** 2 / 2
    keys = torch.randint(1 << 20, weights.shape, generator=generator)

    def spread(weights, keys):
        index, drawn = objective.PlanHeadLearner._drawn(learner, weights, keys)
        return torch.zeros(weights.numel()).index_add_(0, index.flatten(), drawn.flatten())

    whole = spread(weights, keys)
    assert torch.equal(whole, torch.cat(list(map(spread, weights.chunk(4), keys.chunk(4)))))
    for heavy in (weights, weights + 3):  # the second draws more rows than there is room for
        assert float(spread(heavy, keys).sum() / heavy.sum()) == pytest.approx(1, abs=0.04)
