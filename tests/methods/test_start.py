"""On a small table the plan head starts as a regression, and stays one unless it can do better."""

from dataclasses import replace

import numpy as np
import pytest
from tables import same

import ctfast
from bench.accuracy.simulators.feedback import PLANS, ROLES, SYSTEMS
from ctfast.train import job
from ctfast.train.settings import Settings


def iterated_least_squares(table, names, steps):
    """The effect of always against never, from regressions of each column on the last step."""
    by_unit = table.groupby("unit")
    table = table.assign(
        before=by_unit["a"].shift(fill_value=0), change=by_unit["y"].diff().fillna(0)
    )
    following = table.groupby("unit")[names].shift(-1).dropna()
    x = table.loc[following.index].assign(one=1)[[*names, "a", "one"]]
    *on_state, on_treatment, _ = np.linalg.lstsq(x, following, rcond=None)[0]
    states = [np.zeros(len(names))]
    for _ in range(steps):
        states.append(states[-1] @ on_state + on_treatment)
    return np.array(states)[1:, names.index("y")]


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
    trained_on = table[model._fitted.held_out.kept[table["unit"]] > 0]
    state = ["y", "x", "before", *names] + ["change"] * (encoding == "change")
    want = iterated_least_squares(trained_on, state, 4)
    errors = effects["y"].to_numpy().reshape(-1, 4) - want
    assert np.abs(errors).max() < 0.025 * np.abs(want).max()  # the ridge takes 1% of each step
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
