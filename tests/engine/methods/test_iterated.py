"""Tests iterated regression under feedback, on every encoding, and as the default."""

import numpy as np
import pandas as pd
import pytest
import torch
from tables import PLANS, clinic, quick_fit, same

import ctfast
from bench.accuracy.simulators import feedback as systems
from ctfast.engine.methods.iterated.targets import random_regimes

COLUMNS = {"unit": "unit", "time": "time", "treatments": ["a"], "outcomes": ["y"]}
QUICK = {"method": "iterated", "layers": 1, "horizon": 4, "progress": False}


def as_table(**columns):
    """Makes a table from [units, steps] arrays."""
    unit, time = np.indices(columns["y"].shape)
    cells = {"unit": unit, "time": time} | columns
    return pd.DataFrame({name: x.ravel() for name, x in cells.items()})


@pytest.fixture(scope="module")
def linear():
    system = systems.SYSTEMS["linear"]
    options = {"epochs": 12, "layers": 1, "horizon": 5, "progress": False}
    return system, ctfast.fit(system.table(5000, 0, 10), **systems.ROLES, **options)


@pytest.mark.filterwarnings("ignore:the plan .* leaves the support")
def test_the_default_follows_an_effect_that_changes_sign(linear):
    system, model = linear
    history = system.table(400, 1, 4)
    found = model.average_effect(history, systems.PLANS, 5, baseline="never")["y"]
    assert found.tolist() == pytest.approx([0.8, 0.2, -0.8, -1.79, -2.63], abs=0.25)


@pytest.mark.filterwarnings("ignore:the plan .* leaves the support")
def test_intervals_cover_true_counterfactual_outcomes(linear):
    system, model = linear
    history = system.table(400, 1, 4)
    found = model.predict(history, {"always": {"a": 1}}, 5, interval=0.9)
    low, high = (found[end].to_numpy().reshape(-1, 1, 5) for end in ("y_low", "y_high"))
    truth = system.futures(history[history["time"] == 3], lambda x, y: 1, 20, 1)
    assert ((low <= truth) & (truth <= high)).mean((0, 1)) == pytest.approx([0.9] * 5, abs=0.04)


@pytest.mark.parametrize("encoding", ["level", "change", "relative"])
def test_each_encoding_gives_the_mean_on_the_outcomes_own_scale(encoding):
    """Treatment takes a fifth off, and the noise has a mean of 1 but a median of 0.96."""
    rng = np.random.default_rng(0)
    a = rng.integers(2, size=(3000, 6))
    factors = (1 - 0.2 * np.roll(a, 1, 1)) * rng.lognormal(-0.045, 0.3, a.shape)
    table = as_table(a=a, y=10 * factors.cumprod(1))
    table["y"] = table["y"].mask((table["time"] > 0) & (rng.random(len(table)) < 0.2))
    model = ctfast.fit(table, **COLUMNS, **QUICK, encoding=encoding, epochs=12)
    found = model.predict(table, {"p": {"a": [0, 1, 0, 1]}}, 4, origins="first")
    shares = found.groupby("step")["y"].mean() / table.loc[table["time"] == 0, "y"].mean()
    assert shares.tolist() == pytest.approx([1, 0.8, 0.8, 0.64], rel=0.05)


@pytest.mark.parametrize(("sign", "rate"), [(1, 2), (-1, 1.15)])
def test_a_relative_outcome_grows_at_its_rate(sign, rate):
    """It is multiplied by the rate without treatment, and divided by it with."""
    rng = np.random.default_rng(0)
    a = rng.integers(2, size=(300, 10))
    factors = np.where(np.roll(a, 1, 1), 1 / rate, rate) * rng.lognormal(0, 0.05, a.shape)
    table = as_table(a=a, y=sign * rng.lognormal(0, 2, (300, 1)) * factors.cumprod(1))
    model = ctfast.fit(table, **COLUMNS, **QUICK | {"horizon": 12}, encoding="relative", epochs=50)
    found = model.predict(table, {"p": {"a": 0}}, 8, origins="first")["y"].to_numpy()
    growth = np.median(found.reshape(-1, 8) / table.loc[table["time"] == 0, ["y"]].to_numpy(), 0)
    assert growth == pytest.approx(rate ** np.arange(1, 9), rel=0.15)


def test_a_hazard_is_among_those_still_at_risk():
    """Half of the units are frail, which shows only after the origin. They die sooner."""
    rng = np.random.default_rng(0)
    a = rng.integers(2, size=(6000, 5))
    frail = (rng.random((6000, 1)) < 0.5) & (np.arange(5) > 0)
    x = (2 * frail - 1) * (np.arange(5) > 0)
    hazards = np.array([0.05, 0.22, 0.6])[x + 1]
    y = np.roll(rng.random(a.shape) < hazards, 1, 1) & (np.arange(5) > 0)
    table = as_table(a=a, x=x, y=y * 1)[(y.cumsum(1) - y == 0).ravel()]
    with pytest.warns(UserWarning, match="its figures are hazards"):
        model = ctfast.fit(table, **COLUMNS, **QUICK, covariates=["x"], epochs=24)
    found = model.predict(table, {"p": {"a": 0}}, 4, origins="first").groupby("step")["y"].mean()
    alive = np.array([0.4, 0.95]) ** np.arange(3)[:, None]
    later = alive @ [0.6, 0.05] / alive.sum(1)
    assert found.tolist() == pytest.approx([0.22, *later], abs=0.04)


def test_random_regimes_cover_what_was_given(model):
    schema = model._schema
    courses = random_regimes(schema, 500, 6, {})
    vent, dose = courses[..., 0], courses[..., -1] * schema.treatments[2].scale
    switches = np.abs(np.diff(vent)).sum(1)
    assert min((vent.sum(1) == count).mean() for count in (0, 1, 6)) > 0.05
    assert (switches >= 3).mean() > 0.05
    assert np.unique(dose.round(2)).tolist() == [0, 0.5, 1.25, 2.5, 4]


def test_a_far_horizon_warns_and_stays_finite(model, table):
    table, plan = table.head(10), {"on": PLANS["on"]}
    near = model.predict(table, plan, 18)
    with pytest.warns(UserWarning, match="10,000 is far past the 12 that"):
        far = model.predict(table, plan, 10_000)
    assert np.isfinite(far[["bp", "size"]]).all(axis=None)
    same(far.head(18), near)
    with pytest.warns(UserWarning, match="far past"):
        model.start(table).predict(plan, 19)
    with pytest.warns(UserWarning, match="far past"):
        model.search(table, 19, minimise="bp", beam=3, supported=False)


def test_the_horizon_sets_the_depth_that_is_trained(model, table):
    shallow = quick_fit(table, horizon=1)
    assert (shallow.settings["horizon"], model.settings["horizon"]) == (1, 12)
    assert not torch.equal(*(x._fitted.networks[0].heads for x in (shallow, model)))
    with pytest.warns(UserWarning, match="2 is far past the 1 that"):
        shallow.predict(table, {"on": PLANS["on"]}, 2)
    for horizon in (0, 257, 2.5):
        with pytest.raises(ctfast.InputError, match="horizon"):
            quick_fit(table, horizon=horizon)


def test_a_rule_is_refused_with_a_method_that_takes_it(model, table):
    with pytest.raises(ctfast.InputError, match=r'a rule.*method="g-computation"'):
        model.predict(table, {"p": PLANS["on"] | {"vent": "1 if bp < 70 else 0"}}, 2)


@pytest.mark.filterwarnings("ignore:some covariates drive")
@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({}, "iterated"),
        ({"covariates": None}, "paper"),
        ({"covariates": ["age"], "static": None}, "paper"),  # it never changes within a unit
        ({"covariates": None, "method": "iterated"}, "iterated"),
        ({"covariates": None, "context": 3}, "iterated"),
        ({"preset": "paper"}, "paper"),
        ({"alpha": 0}, "paper"),
        ({"balancing": "confusion"}, "paper"),
    ],
)
def test_the_automatic_choice(options, method, capsys):
    model = quick_fit(clinic(8), **{"epochs": 1, "progress": True} | options)
    assert model.settings["method"] == method
    assert f"method {method};" in capsys.readouterr().err


def test_it_does_not_balance(table):
    with pytest.raises(ctfast.InputError, match="does not balance"):
        quick_fit(table, method="iterated", alpha=0.1)
