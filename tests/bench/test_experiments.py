"""Every accuracy experiment runs at a tiny size, and its simulators are what they claim to be."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from bench.accuracy.__main__ import EXPERIMENTS, main
from bench.accuracy.icu import ROLES
from bench.accuracy.simulators.feedback import SYSTEMS
from bench.accuracy.simulators.semisynthetic import treat
from bench.accuracy.simulators.tumour import oracle, tumour_task
from bench.accuracy.variants import Uncrossed
from bench.shapes import SHAPES, Shape, new_trainer, random_batch, train_step
from ctfast.backends.cpu import Cpu
from ctfast.nn.layout import layout_of


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """With made-up stays that have the columns of the real ones."""
    folder, rng = tmp_path_factory.mktemp("experiments"), np.random.default_rng(0)
    stay, hour = np.indices((12, 48)).reshape(2, -1)
    columns = {name: rng.normal(80, 9, len(stay)) for name in ("dbp", *ROLES["covariates"])}
    columns |= dict.fromkeys(ROLES["static"], stay % 3) | {"vent": rng.integers(0, 2, len(stay))}
    pd.DataFrame({"stay_id": stay, "hour": hour} | columns).to_csv(folder / "t.csv", index=False)
    return ["--tiny", "--seeds=1", f"--table={folder}/t.csv", f"--test-table={folder}/t.csv"]


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_gives_numbers_and_is_not_run_twice(name, options, tmp_path, capsys):
    main([name, *options, f"--results={tmp_path}"])
    first = capsys.readouterr()
    results = pd.json_normalize([json.loads(x.read_text()) for x in tmp_path.glob("*.json")])
    assert len(results) == first.err.count("done:") > 0
    assert "|---|" in first.out
    assert "nan" not in first.out
    main([name, *options, f"--results={tmp_path}"])
    assert capsys.readouterr() == (first.out, "")


def test_the_feedback_system_has_the_effects_that_its_equations_give():
    effect = SYSTEMS["linear"].effect(SYSTEMS["linear"].table(5, 0, 1))
    assert effect == pytest.approx([0.8, 0.2, -0.8, -1.79, -2.628])


def test_the_oracle_is_far_below_carrying_forward():
    task, cohort = tumour_task(4, 0, units=2200)
    best, carried = task.scores(oracle(cohort)), task.scores(task.carry_forward)
    assert best["sliding 6"] < 0.5 * carried["sliding 6"]


def test_of_two_semisynthetic_treatments_on_one_outcome_the_stronger_counts():
    y = np.zeros((1, 5, 2))
    treat(y, 0, np.array([[1, 1, 0]]), np.array([[0.9, 0.4, 1.0]]))
    np.testing.assert_allclose(y[0, 1:], -np.outer(np.arange(1, 5) ** -0.5, [0.9, 0.4]))


def test_without_cross_attention_no_stream_reads_another():
    shape = Shape(3, 9, SHAPES["icu"].config, dropout=0)
    trainer = new_trainer(shape, Cpu(), kind=Uncrossed)
    train_step(trainer, random_batch(shape))
    weights = layout_of(shape.config).backbone.views(trainer.backbone.average)
    zero = {name for name, x in weights.items() if torch.equal(x, 0 * x) and "norm" not in name}
    assert len(zero) == 2 * 6 * 4  # layers, pairs of streams, and keys and values with biases
    assert "blocks.1.outcomes.reads_covariates.value.weight" in zero
