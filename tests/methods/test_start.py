"""On a small table the plan head starts as a regression, and stays one unless it can do better."""

from dataclasses import replace

import numpy as np
import pytest
from tables import same

import ctfast
from bench.accuracy.simulators.feedback import PLANS, ROLES, SYSTEMS
from ctfast.train import job
from ctfast.train.settings import Settings

EFFECT = [0.8, 0.2, -0.8, -1.79]  # in the linear system, from its equations


@pytest.fixture
def brief(monkeypatch):
    """Training takes one epoch, and the regression is kept whatever that gains."""
    monkeypatch.setattr(Settings, "with_duration", lambda x, _: replace(x, epochs=1, patience=1))
    monkeypatch.setattr(job, "_BY_CHANCE", 1e9)


@pytest.mark.filterwarnings("ignore:the plan")
@pytest.mark.parametrize("idle", [0, 40])  # with 40, the state is wider than the cell's
@pytest.mark.parametrize("encoding", ["level", "change"])
def test_the_start_is_the_linear_g_formula(brief, idle, encoding, tmp_path):
    table = SYSTEMS["linear"].table(400, 0, 12)
    names = [f"idle{k}" for k in range(idle)]
    table[names] = np.random.default_rng(0).normal(size=(len(table), idle))
    roles = ROLES | {"covariates": [*names, "x"]}
    model = ctfast.fit(table, **roles, encoding=encoding, progress=False)
    assert (model.settings["start"], model.settings["best_epoch"]) == ("regression", 0)
    assert "kept a linear regression" in model._repr_html_()
    history = table[table["time"] < 2]
    effects = model.effect(history, PLANS, 4, baseline="never")
    assert np.abs(effects["y"].to_numpy().reshape(-1, 4) - EFFECT).max() < 0.12
    model.save(tmp_path / "model")
    same(ctfast.load(tmp_path / "model").effect(history, PLANS, 4, baseline="never"), effects)


@pytest.mark.parametrize(
    ("units", "options", "chosen"),
    [
        (30, {}, ("iterated", "regression")),
        (30, {"alpha": 0.1}, ("paper", "random")),
        (30, {"method": "g-computation"}, ("g-computation", "random")),
        (30, {"epochs": 1}, ("paper", "random")),
        (501, {}, ("paper", "random")),
    ],
)
@pytest.mark.filterwarnings("ignore:.*timing")
def test_which_fits_start_so(brief, units, options, chosen):
    table = SYSTEMS["linear"].table(units, 0, 4)
    model = ctfast.fit(table, **ROLES | {"covariates": None}, **options, progress=False)
    assert (model.settings["method"], model.settings["start"]) == chosen


def test_a_network_that_clearly_beats_the_regression_is_kept():
    table = SYSTEMS["non-linear"].table(100, 0, 10)
    model = ctfast.fit(table, **ROLES, layers=1, horizon=2, batch_size=45, progress=False)
    assert model.settings["start"] == "regression"
    assert model.settings["best_epoch"] > 0


def test_a_checkpoint_resumes_with_its_start(brief, tmp_path):
    table = SYSTEMS["linear"].table(30, 0, 6)
    options = ROLES | {"checkpoint": tmp_path / "checkpoint", "progress": False}
    first = ctfast.fit(table, **options)
    again = ctfast.fit(table, **options, resume=True)
    assert again.settings == first.settings
    same(*(x.predict(table, {"on": {"a": 1}}, 1, origins="first") for x in (again, first)))
