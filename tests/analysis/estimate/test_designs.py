"""The questions that an estimate takes: point treatments, eligibility, policies and contrasts."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from tables import BOTH_PLANS, PANEL_PLANS, followed, panel, panel_fit, quick_estimate, same

from bench.accuracy.simulators import cohort, hidden
from ctfast import InputError
from ctfast.analysis.estimate import study

WITHIN = {"treatment_timing": "within-row"}


def last_effect(table, truth, widest, **options):
    found = quick_estimate(table, **options).effects.query("scale == 'difference'").iloc[-1]
    assert abs(found["estimate"] - truth) < 3 * found["se"] < 3 * widest


@pytest.mark.parametrize("times", [[0], pd.to_datetime(["2024-03-01"])])
@pytest.mark.parametrize("role", ["number", "flag", "event"])
def test_units_of_one_row(times, role):
    rng = np.random.default_rng(1)
    table = panel(times, 2000)
    table["a"] = 1 * (rng.random(2000) < expit(table["x"]))
    chance = 0.2 * table["a"] + 0.6 * expit(2 * table["x"])
    table["y"] = (
        chance + rng.normal(0, 0.3, 2000) if role == "number" else rng.random(2000) < chance
    )
    last_effect(table, 0.2, 0.03, **WITHIN, horizon=1, events="y" if role == "event" else None)
    with pytest.raises(InputError, match=r"no unit has rows at two times.*within-row"):
        quick_estimate(table, horizon=1)


def test_a_column_marks_the_origins():
    table = panel(units=400)
    table["y"] = (table["a"] * (1 + (table["x"] > 0))).shift(fill_value=0) + table["y"] / 9
    table["eligible"] = np.where(table["x"] > 0, "yes", "no")
    last_effect(table, 2 + 1 / 9, 0.03, origins="eligible", horizon=1)
    usual = quick_estimate(table, plans={"usual": "natural"}, origins="eligible", horizon=2)
    assert usual.support["followers"][0] == len(table.query("x > 0 and t < 6"))

    model = panel_fit(table)
    every = model.predict(table, PANEL_PLANS, 1, origins="all")
    same(model.predict(table, PANEL_PLANS, 1, origins="eligible"), every[table["x"] > 0])
    for name, message in (("x", "must hold 0 and 1"), ("absent", "name a 0/1 column")):
        with pytest.raises(InputError, match=message):
            quick_estimate(table, origins=name)


def test_a_spell_marks_each_period_that_begins_in_it():
    table = panel([0, 30], 100).assign(stop=lambda x: x["t"] + 30, new=lambda x: x["t"] == 0)
    options = {"time": ("t", "stop"), "every": 10, "origins": "new", "horizon": 1}
    assert quick_estimate(table, **options).support["followers"].sum() == 300


@pytest.mark.parametrize("dates", [False, True])
def test_the_time_may_be_a_covariate(dates):
    rng = np.random.default_rng(1)
    table = panel(range(2), 1500).eval("t = t + id % 40")
    trend = table["t"] / 10 - 2
    table["a"] = 1 * (rng.random(len(table)) < expit(trend))
    table["y"] = table["a"] + trend + rng.normal(size=len(table))
    if dates:
        table["t"] = (pd.Timestamp("2024-01-01") + pd.to_timedelta(table["t"], "D")).astype(str)
    last_effect(table, 1, 0.08, **WITHIN, covariates=["x", "t"], horizon=1)

    model = panel_fit(table, **WITHIN, covariates=["x", "t"], batch_size=999)
    state = model.start(table[:10:2])
    state.append(table[1:10:2].to_dict("records"))
    same(state.predict(PANEL_PLANS, 1), model.predict(table[:10], PANEL_PLANS, 1))


def test_a_cluster_may_be_several_columns():
    table = panel(units=120).eval("stratum = id % 15").eval("psu = id % 2").eval("pair = id % 30")
    want = quick_estimate(table, cluster="pair").effects
    same(quick_estimate(table, cluster=["stratum", "psu"]).effects, want)


DOSES = {
    "whole": lambda rng, n: rng.integers(0, 4, n).astype(float),
    "smooth": lambda rng, n: rng.gamma(4, 0.5, n),
    "often 0": lambda rng, n: rng.uniform(-1, 4, n).clip(0),
}


@pytest.mark.parametrize(
    ("doses", "text", "policy"),
    [
        ("whole", "2 if natural > 2 else natural", lambda a, x: a.clip(max=2)),
        (
            "whole",
            "a + 1 if natural < 3 and x > 0 else natural",
            lambda a, x: a + (a < 3) * (x > 0),
        ),
        ("smooth", "2 if natural > 2 else natural", lambda a, x: a.clip(max=2)),
        ("smooth", "dose + 0.3 if x > 0 else natural", lambda a, x: a + 0.3 * (x > 0)),
        ("often 0", "0 if x < 0 else a * 0.5", lambda a, x: a / 2 * (x >= 0)),
        ("often 0", "a + 0.5 if natural < 3 else natural", lambda a, x: a + (a < 3) / 2),
        ("often 0", "a - 1", lambda a, x: (a - 1).clip(0)),
    ],
)
def test_a_policy_on_the_natural_dose(doses, text, policy):
    rng = np.random.default_rng(1)
    table = panel([0], 4000).assign(a=DOSES[doses](rng, 4000))
    a, x = table["a"].to_numpy(), table["x"].to_numpy()
    table["y"] = 2 * np.sqrt(a) + x / 2 + rng.normal(0, 0.5, 4000)
    truth = 2 * (np.sqrt(policy(a, x)) - np.sqrt(a)).mean()
    result = quick_estimate(
        table, **WITHIN, plans={"usual": "natural", "p": {"a": text}}, horizon=1
    )
    found = result.effects.iloc[0]
    assert abs(found["estimate"] - truth) < 3 * found["se"] < 0.1
    assert found["ipw"] == pytest.approx(truth, abs=0.06)
    np.testing.assert_allclose(result.support["represented"], 1, atol=0.06)


@pytest.mark.parametrize("text", ["a + 1", "a * 0.8", "1.5 if natural > 2 else natural"])
def test_a_common_dose_is_not_moved_to_where_there_is_none(text):
    table = panel(units=50).assign(a=DOSES["whole"](np.random.default_rng(1), 400))
    with pytest.raises(InputError, match=r"moves .* where the records have next to none"):
        quick_estimate(table, plans={"p": {"a": text}})


def test_plans_that_vary_have_their_true_effects():
    table = hidden.table(4000, 2, 0).rename(columns={"unit": "id", "time": "t"})
    plans = {"never": {"a": 0}, "p": {"a": [0, 1, 0, 1]}, "q": {"a": [1, 1, 0, 1]}}
    effects = quick_estimate(table, plans=plans, horizon=4).effects
    # A dose adds 1, and then takes half of what is left of that away at each step.
    truth = [np.convolve(plans[x]["a"], 0.5 ** np.arange(4))[:4] for x in "pq"]
    np.testing.assert_allclose(effects["plug_in"], np.ravel(truth), atol=0.2)
    assert (np.abs(effects["estimate"] - np.ravel(truth)) <= 3 * effects["se"] + 1e-9).all()


def test_the_influence_values_give_the_standard_errors():
    table = followed(1500).assign(w=lambda x: 1 + x["id"] % 3, v=lambda x: 1 * (x["v"] > 0))
    result = quick_estimate(table, **cohort.ROLES, weights="w", by="v", horizon=2)
    assert list(result.influence) == ["plan", "v", "id", "outcome", "step", "influence"]
    keys = ["plan", "v", "outcome", "step"]
    wide = result.influence.pivot(index="id", columns=keys, values="influence")
    assert len(wide) == 1500
    np.testing.assert_allclose(wide.mean(), 0, atol=1e-9)
    want = result.effects.query("scale == 'difference' and outcome != 'other'").set_index(keys[1:])
    got = (wide["always"] - wide["never"]).sem()
    np.testing.assert_allclose(got[want.index], want["se"], rtol=1e-3)


def test_too_large_an_estimate_is_refused_before_its_transitions_are_made(monkeypatch):
    monkeypatch.setattr(study, "find_transitions", None)
    with pytest.raises(InputError, match="limit of 4 GB"):
        quick_estimate(panel(range(600), 300), plans=BOTH_PLANS, origins="all", horizon=250)
