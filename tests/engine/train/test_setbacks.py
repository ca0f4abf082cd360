"""Training that blows up, or whose far depths have not settled, never ends in silence."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from tables import PLANS, quick_fit, same

import ctfast
from bench.accuracy.simulators.feedback import ROLES, SYSTEMS
from ctfast.engine.methods.iterated.objective import PlanHeadLearner, far_error
from ctfast.engine.methods.step import FarError, Trainer
from ctfast.engine.train import epochs
from ctfast.engine.train.settings import Settings

OPTIONS = {"epochs": 4, "layers": 1, "schedule": "constant"}


def wreck(monkeypatch, factor, stop=None):
    """Multiplies the weights once, in the second epoch. Returns the rates of all the steps."""
    step = Trainer.step
    rates = []

    def wrecking(self, batch, **options):
        rates.append(options["learning_rate"])
        if len(rates) == 8:
            self.backbone.weights *= factor
        if len(rates) == stop:
            raise MemoryError
        return step(self, batch, **options)

    monkeypatch.setattr(Trainer, "step", wrecking)
    return rates


@pytest.mark.filterwarnings("ignore:some covariates drive")
@pytest.mark.parametrize("factor", [30, torch.nan])
@pytest.mark.parametrize("method", ["iterated", "paper", "g-computation"])
def test_a_run_that_blows_up_goes_back_and_on_more_slowly(table, monkeypatch, method, factor):
    rates = wreck(monkeypatch, factor)
    with pytest.warns(UserWarning, match="blew up in epoch 2.*learning rate of 0.0025"):
        log = quick_fit(table, method=method, **OPTIONS).training_log
    assert list(log["epoch"]) == [1, 2, 3, 4]
    assert log["outcome_loss"].max() < 1.5 * log["outcome_loss"][0]
    assert rates[-1] == rates[0] / 4


@pytest.mark.filterwarnings("ignore:the loss blew up")
def test_a_checkpoint_remembers_a_setback(table, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        wreck(patch, 30)
        want = quick_fit(table, **OPTIONS)
    wreck(monkeypatch, 30, stop=20)
    with pytest.raises(MemoryError):
        quick_fit(table, **OPTIONS, checkpoint=tmp_path / "run")
    got = quick_fit(table, **OPTIONS, resume=tmp_path / "run")
    same(got.predict(table, PLANS, 4), want.predict(table, PLANS, 4))


@pytest.mark.parametrize("method", ["iterated", "paper"])
def test_an_epoch_that_draws_harder_rows_has_not_blown_up(monkeypatch, method):
    table = SYSTEMS["linear"].table(60, 0, 12)
    table["w"] = np.where(table["unit"] == 3, 0.5, 1 + table["unit"] % 2)
    table.loc[table["unit"] == 3, "y"] *= 40
    options = ROLES | OPTIONS | {"epochs": 8, "covariates": None, "weights": "w", "progress": False}
    log = ctfast.fit(table, **options, method=method).training_log
    losses = log["outcome_loss"]
    assert (losses > 3 * losses.shift() + 0.1).any()
    monkeypatch.setattr(epochs, "_BLOWN_UP", np.inf)  # looking into it changed nothing
    assert log.equals(ctfast.fit(table, **options, method=method).training_log)


@pytest.mark.filterwarnings("ignore:the loss blew up")
def test_a_loss_that_keeps_blowing_up_is_an_error(table):
    with pytest.raises(ctfast.InputError, match=r"NaN.*epoch 1.*learning_rate"):
        quick_fit(table, learning_rate=1e30)


@pytest.mark.parametrize(("bias", "want"), [(0, 0), (0.6, 5 * 0.36 * 0.2)])
def test_the_far_error_is_what_the_first_treatment_explains(bias, want):
    torch.manual_seed(0)
    treated = (torch.rand(20_000) < 0.2).float()
    known = torch.column_stack([torch.ones(20_000), treated, torch.randn(20_000, 20)])
    residuals = torch.randn(20_000, 6, 1).cumsum(1)
    residuals[:, 1:] += bias * treated[:, None, None]
    found = far_error(known, residuals, lambda x: x)
    assert found.share == pytest.approx(want, rel=0.25, abs=0.01)
    assert found.settled == (not bias)


def judged_as(monkeypatch, errors):
    """A round is three epochs, and their far errors are these. The first is the linear model's."""
    calls = count()
    monkeypatch.setattr(Settings, "with_duration", lambda x, *_: replace(x, epochs=3, patience=9))
    monkeypatch.setattr(epochs, "_BY_CHANCE", -1e9)

    def judge(*_):
        share = errors[next(calls)]
        return FarError(share, share < 1)

    monkeypatch.setattr(PlanHeadLearner, "far_error", judge)


@pytest.mark.filterwarnings("error:the model has learned little of the later")
@pytest.mark.parametrize(
    ("errors", "trained", "best"),
    [([0, 99, 0, 99], 3, 2), ([0, 99, 99, 99, 99, 0, 99], 6, 5)],
)
def test_the_far_depths_choose_the_epoch_and_prolong_training(
    table, monkeypatch, errors, trained, best
):
    judged_as(monkeypatch, errors)
    model = quick_fit(table, epochs=None, layers=1)
    assert (len(model.training_log), model.settings["best_epoch"]) == (trained, best)


def test_far_depths_that_never_settle_bring_a_warning(table, monkeypatch):
    judged_as(monkeypatch, [9] * 7)
    with pytest.warns(UserWarning, match="of the later steps: after 6 epochs"):
        quick_fit(table, epochs=None, layers=1)
