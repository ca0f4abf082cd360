"""Tests the linear term, which lets G-computation extrapolate beyond the records."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from tables import same

import ctfast
from bench.accuracy.simulators.feedback import SYSTEMS

pytestmark = pytest.mark.filterwarnings("ignore:the plan .* leaves the support")
ROLES = {"unit": "unit", "time": "time", "treatments": ["a"], "covariates": ["x"]}
OPTIONS = ROLES | {"method": "g-computation", "epochs": 1, "layers": 1, "progress": False}
OUTCOMES = ["level", "straight", "flag", "bent", "drifting"]


def records(units=500):
    rng = np.random.default_rng(0)
    a, x = rng.integers(0, 2, (units, 6)), rng.uniform(-2, 2, (units, 6))
    cause, noise = np.roll(x, 1, 1), rng.normal(0, 0.1, (4, units, 6))
    columns = {
        "level": noise[0],
        "straight": np.where(noise[0] > 0.1, np.nan, 3 * cause - np.roll(a, 1, 1) + noise[1]),
        "flag": cause > 0,
        "bent": np.tanh(2 * cause) + noise[2],
        "drifting": rng.normal(0, 20, (units, 1)) + np.cumsum(cause + noise[3], 1),
    }
    columns |= dict(zip(("unit", "time"), np.indices(x.shape), strict=True)) | {"a": a, "x": x}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()})


@pytest.fixture(scope="module")
def with_terms():
    return ctfast.fit(records(), outcomes=OUTCOMES, **OPTIONS)


def test_only_numbers_that_look_linear_get_a_linear_term(with_terms):
    assert with_terms.settings["lines"] == ["level", "straight", "drifting", "x"]


@pytest.mark.filterwarnings("ignore:.*far from its other values")
def test_a_few_outliers_are_not_taken_for_a_non_linear_effect():
    table = SYSTEMS["linear"].table(600, 0, 6)
    clean = ctfast.fit(table, outcomes=["y"], **OPTIONS)
    table.loc[np.random.default_rng(0).choice(len(table), 8), "x"] = 999
    with_outliers = ctfast.fit(table, outcomes=["y"], **OPTIONS)
    assert with_outliers.settings["lines"] == clean.settings["lines"] == ["y", "x"]


@pytest.mark.parametrize("kept", [0, 0.9])
def test_a_spike_beyond_the_cap_fades_at_its_covariates_own_rate(kept):
    table, seen = records(1000), []
    x = np.random.default_rng(1).normal(size=(1000, 30))
    for step in range(1, 30):
        x[:, step] += kept * x[:, step - 1]
    table["x"] = x[:, -6:].ravel() / x[:, -6:].std()
    model = ctfast.fit(table, outcomes=["level"], **OPTIONS)

    def treating(state):
        seen.append(np.median(state["x"]))
        return 1

    model.predict(table[:6].assign(x=20.0), {"p": {"a": treating}}, 2, draws=500)
    assert seen == pytest.approx([20, kept * 20], abs=2)


def test_a_table_without_covariates_has_a_linear_term_for_its_outcome():
    model = ctfast.fit(records(), outcomes=["level"], **OPTIONS | {"covariates": []})
    assert model.settings["lines"] == ["level"]
    assert model.predict(records(9), {"p": {"a": 1}}, 2)["level"].abs().max() < 0.1


def test_a_straight_outcome_is_followed_to_twice_the_range_of_the_records(with_terms):
    history = records(40).fillna(0).assign(drifting=0.0)
    high, low = (with_terms.predict(history.assign(x=x), {"p": {"a": 1}}, 1) for x in (4.0, -4.0))
    rise = (high[OUTCOMES] - low[OUTCOMES]).mean()
    assert list(rise[["straight", "drifting"]]) == pytest.approx([24, 8], rel=0.05)
    assert abs(rise["bent"]) < 2.5


def test_a_straight_covariate_is_followed_far_beyond_the_records():
    table, seen = SYSTEMS["linear"].table(1000, 0, 6), []
    table.loc[(table["time"] == 5) & (table["unit"] % 3 == 0), "x"] = np.nan
    model = ctfast.fit(table, outcomes=["y"], **OPTIONS)

    def treating(state):
        seen.append(state["x"].mean())
        return 1

    model.predict(table[:6].assign(x=-5.0), {"p": {"a": treating}}, 2, draws=2000)
    assert seen == pytest.approx([-5, 0.7 * -5 - 1], abs=0.3)


def test_a_table_too_small_to_tell_gets_none():
    assert ctfast.fit(records(12), outcomes=["straight"], **OPTIONS).settings["lines"] == []


def test_search_expects_what_predict_does(with_terms):
    history = records(5)
    found = with_terms.search(history, 2, minimise="straight", best=1, draws=3, supported=False)
    assert list(found["a"].iloc[1::2]) == [1] * 5
    for unit, rows in found.groupby("unit"):
        plan = {"p": {"a": list(rows["a"])}}
        want = with_terms.predict(history[history["unit"] == unit], plan, 2, draws=3)
        same(rows[["straight"]], want[["straight"]])


def test_each_refit_has_its_own_linear_term_and_a_checkpoint_keeps_them(tmp_path):
    options = OPTIONS | {"outcomes": ["straight"], "refits": 5}
    first = ctfast.fit(records(60), **options, checkpoint=tmp_path / "kept")._fitted.networks
    again = ctfast.fit(records(60), **options, resume=tmp_path / "kept")._fitted.networks
    assert len({float(x.constants["lines"].sum()) for x in first}) == 6
    assert all(
        a.constants["lines"].equal(b.constants["lines"]) for a, b in zip(first, again, strict=True)
    )


@pytest.mark.parametrize("seed", range(3))
def test_refits_have_linear_terms_for_the_same_numbers_as_the_model(seed):
    table = SYSTEMS["linear"].table(40, seed, 12)
    first, *refits = ctfast.fit(table, outcomes=["y"], **OPTIONS, refits=5)._fitted.networks
    assert all(x.constants["lines"].any(1).equal(first.constants["lines"].any(1)) for x in refits)


def test_a_linear_term_of_the_wrong_size_is_refused(with_terms, tmp_path):
    network = with_terms._fitted.networks[0]
    fitted = replace(
        with_terms._fitted,
        networks=(replace(network, constants={"lines": network.constants["lines"][1:]}),),
    )
    ctfast.Model(fitted, "cpu", "cpu").save(tmp_path / "model")
    with pytest.raises(ctfast.InputError, match="damaged"):
        ctfast.load(tmp_path / "model")
