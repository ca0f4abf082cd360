"""Tests tables of the kinds that break similar tools."""

import numpy as np
import pandas as pd
import pytest
from tables import PLANS, clinic, quick_fit, same

import ctfast

METHODS = ["paper", "g-computation"]


def trial(units=240, steps=4):
    """Makes a table in which a randomised treatment raises the next outcome by 2."""
    rng, (unit, time) = np.random.default_rng(0), np.indices((units, steps)).reshape(2, -1)
    table = pd.DataFrame({"u": unit, "t": time, "a": rng.integers(0, 2, len(unit))})
    return with_outcome(table.assign(x=rng.normal(size=len(unit))))


def with_outcome(table):
    noise = np.random.default_rng(1).normal(0, 0.3, len(table))
    return table.assign(y=2 * table.groupby("u")["a"].shift(fill_value=0) + noise)


def fit(table, **options):
    covariates = [name for name in table if name[0] == "x"]
    roles = {"unit": "u", "time": "t", "treatments": "a", "outcomes": "y", "covariates": covariates}
    return ctfast.fit(table, **roles | {"epochs": 12, "layers": 1, "progress": False} | options)


def wide():
    noise = np.random.default_rng(2).normal(size=(600, 200))
    return trial(150).join(pd.DataFrame(noise).add_prefix("x"))


AWKWARD = {
    "constant and duplicate covariates": lambda: trial().assign(x1=7, x2=lambda t: t["x"], x3="k"),
    "two time points": lambda: trial(steps=2),
    "units of one row": lambda: trial().query("u % 2 == 0 or t == 0"),
    "a treatment fixed at baseline": lambda: with_outcome(trial().assign(a=lambda t: t["u"] % 2)),
    "fifty units": lambda: trial(50),
    "hundreds of covariates": wide,
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", AWKWARD)
def test_the_effect_is_found(name, method):
    table = AWKWARD[name]()
    model = fit(table, method=method, epochs=4 if len(table.columns) > 99 else 12)
    plans = {"on": {"a": 1}, "off": {"a": 0}}
    effect = model.average_effect(table[:40], plans, 1, baseline="off", origins="first")
    assert effect["y"][0] == pytest.approx(2, abs=0.3)


TYPED = {
    "nullable": lambda t: t.convert_dtypes(),
    "Arrow": lambda t: t.convert_dtypes(dtype_backend="pyarrow"),
    "boolean": lambda t: t.astype({"vent": "boolean"}),
    "object": lambda t: t.astype(object),
    "a repeated index": lambda t: t.set_axis(t["hour"].to_numpy()),
    "levels in another order": lambda t: t.astype(
        {"drug": pd.CategoricalDtype(["none", "unused", "low", "high"]), "ward": "category"}
    ),
}


@pytest.mark.parametrize("name", TYPED)
def test_other_types_give_the_clean_result(model, table, name):
    other, want = TYPED[name](table), model.predict(table, PLANS, 4)
    same(model.predict(other, PLANS, 4), want)
    same(quick_fit(other).predict(table, PLANS, 4), want)


@pytest.mark.parametrize("method", METHODS)
def test_a_level_of_one_unit_works_wherever_that_unit_falls(method):
    table = clinic(8)
    for unit in table.loc[table.duplicated("id"), "id"].unique():
        mine = table["id"] == unit
        rare = table.assign(
            drug=table["drug"].mask(mine, "new"), ward=table["ward"].mask(mine, "hut")
        )
        model = quick_fit(rare, method=method, validation=0.5, epochs=1)
        found = model.predict(table[~mine], {"p": PLANS["on"] | {"drug": "new"}}, 1)
        assert np.isfinite(found["bp"]).all()


@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_sampled_outcomes_are_in_their_own_units(sampler, table, factor):
    scaled = table.assign(bp=table["bp"] * factor, size=table["size"] * factor)
    result = quick_fit(scaled, method="g-computation").predict(scaled, PLANS, 4, draws=3)
    result[["bp", "size"]] /= factor
    same(result, sampler.predict(table, PLANS, 4, draws=3))


def test_an_outcome_that_barely_moves_around_1e12_keeps_its_digits(model, table):
    shifted = table.assign(bp=table["bp"] + 1e12)
    got = quick_fit(shifted).predict(shifted, PLANS, 4)["bp"] - 1e12
    np.testing.assert_allclose(got, model.predict(table, PLANS, 4)["bp"], atol=0.01)


@pytest.mark.parametrize("method", METHODS)
def test_a_binary_outcome_gets_a_probability_by_cross_entropy(method):
    table = trial(1000)
    chance = 0.1 + 0.6 * table.groupby("u")["a"].shift(fill_value=0)
    table["y"] = np.where(np.random.default_rng(5).random(len(table)) < chance, "yes", "no")
    model = fit(table, method=method, epochs=8)
    found = model.predict(table[:200], {"on": {"a": 1}, "off": {"a": 0}}, 2)
    assert model.settings["encoding"] == {"y": "binary"}
    assert found["y"].between(0, 1, "neither").all()
    assert list(found.groupby("plan")["y"].mean()) == pytest.approx([0.1, 0.7], abs=0.06)
    entropy = -np.mean([p * np.log(p) + (1 - p) * np.log(1 - p) for p in (0.1, 0.7)])
    assert model.training_log["outcome_loss"].iloc[-1] == pytest.approx(entropy, abs=0.03)
    with pytest.raises(ctfast.InputError, match="was 0 or 1 in training, but is 2"):
        model.predict(table.assign(y=2), {"on": {"a": 1}}, 1)
