"""Tests scores, counts, words and final events in G-computation's futures and rules."""

import numpy as np
import pandas as pd
import pytest
from tables import clinic, quick_fit, same

import ctfast
from ctfast.engine.nn.encodings import on_grid, tick_of


def fit(table, **options):
    roles = {"unit": "id", "time": "t", "treatments": "a", "covariates": "x"}
    return ctfast.fit(table, **roles, **options, method="g-computation", layers=1, progress=False)


def chance_of_death(x, a):
    return 1 / (1 + np.exp(1 - 2 * x + 1.5 * a))


def deaths(units, seed):
    """A frailty shows itself at step 1, so the survivors are ever less frail."""
    rng, rows = np.random.default_rng(seed), []
    frailty, x = rng.normal(size=units), np.zeros(units)
    dead, gone = np.zeros((2, units), bool)
    for t in range(5):
        a = rng.integers(0, 2, units)
        rows.append(pd.DataFrame({"id": range(units), "t": t, "x": x, "a": a, "dead": dead})[~gone])
        gone, dead = gone | dead, rng.random(units) < chance_of_death(x, a)
        x = frailty + rng.normal(0, 0.5, units)
    return pd.concat(rows)


def hazards(regime):
    """Gives the true hazards, by Gauss-Hermite quadrature over survivors' frailty and x's noise."""
    z, weights = np.polynomial.hermite_e.hermegauss(60)
    alive, found = weights, []
    for t, a in enumerate(regime):
        x = (t > 0) * (z[:, None] + 0.5 * z)
        dying = np.average(chance_of_death(x, a), 1, weights)
        found.append(np.average(dying, weights=alive))
        alive = alive * (1 - dying)
    return found


def test_a_final_event_has_the_hazard_of_those_who_survive():
    table, regimes = deaths(6000, 0), {"never": [0] * 4, "always": [1] * 4, "stop": [1, 1, 0, 0]}
    with pytest.warns(UserWarning, match="its figures are hazards"):
        model = fit(table, outcomes="dead", epochs=20, validation=0)
    plans = {name: {"a": regime} for name, regime in regimes.items()}
    found = model.predict(table.query("t == 0")[:20], plans, 4, draws=400)
    for name, regime in regimes.items():
        hazard = found[found["plan"] == name].groupby("step")["dead"].mean()
        # Five seeds erred by 0.018 to 0.035. If ended futures go on, the error is over 0.14.
        np.testing.assert_allclose(hazard, hazards(regime), atol=0.045)
    with pytest.warns(UserWarning, match=f"{table['dead'].sum():,} units already have 'dead'"):
        model.predict(table, {"never": {"a": 0}}, 1, draws=1)


def scores(units, policy):
    rng, rows = np.random.default_rng(0), []
    y, x = rng.integers(0, 5, units), rng.integers(3, 16, units)
    for t in range(5):
        a = policy(y, x, rng.random(units))
        rows.append(pd.DataFrame({"id": range(units), "t": t, "y": y, "x": x, "a": a}))
        y = np.rint(0.5 * y + 1.6 - 1.5 * a + rng.normal(0, 0.8, units)).clip(0, 4)
        x = np.rint(0.5 * x + 6 + rng.normal(0, 2, units)).clip(3, 15)
    return pd.concat(rows)


def test_rules_on_scores_agree_with_the_simulator():
    table = scores(3000, lambda y, x, chance: chance < 0.5)
    model, history = fit(table, outcomes="y", epochs=40), table.query("t == 0")[:500]
    rules = {
        "y = 2": lambda y, x, _: y == 2,
        "y >= 2": lambda y, x, _: y >= 2,
        "x < 12": lambda y, x, _: x < 12,
        "x <= 11": lambda y, x, _: x < 12,
    }
    for text, rule in rules.items():
        found = model.predict(history, {"r": {"a": f"1 if {text} else 0"}}, 4, interval=0.9)
        truth = scores(50_000, rule).query("t == 4")["y"].mean()
        assert found.query("step == 4")["y"].mean() == pytest.approx(truth, abs=0.1)
        assert 0 <= found["y_low"].min() <= found["y_high"].max() <= 4


@pytest.mark.parametrize(
    ("values", "scale", "want"),
    [([0.3, 0.7, 1.1], 1, 0.3), ([5, 20, 35], 10, 0), ([0.3, 0.7], 10, 0.33), ([1 / 3], 1, 0.33)],
)
def test_a_draw_goes_to_a_coarse_grid_exactly(values, scale, want):
    assert on_grid(np.array(0.33), (), tick_of(np.array(values, float), scale)) == want


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda s: s["smoker"] == "Yes", "smoker = yes"),
        (lambda s: s["smoker"] != "no", "smoker = 1"),
        (lambda s: np.isin(s["ward"], ["EAST"]), "ward = east"),
        (lambda s: np.asarray(s["ward"]) != "West", "ward = east"),
    ],
)
def test_a_function_may_use_the_tables_own_words(function, text):
    table = clinic(8).assign(smoker=lambda t: np.where(t["id"] < "004", "Yes", "No"))
    options = {"treatments": "vent", "static": ["ward", "smoker"], "layers": 1}
    model = quick_fit(table, **options, method="g-computation")
    got, want, never = (
        model.predict(table, {"r": {"vent": rule}}, 2, draws=2)
        for rule in (function, f"1 if {text} else 0", 0)
    )
    same(got, want)
    assert not want.equals(never)


def test_a_function_for_one_unit_is_told_of_arrays(sampler, table):
    plan = {"vent": lambda s: 1 if s["bp"] < 60 else 0, "drug": "low", "dose": 0}
    with pytest.raises(ctfast.InputError, match=r"'vent'.*'mine'.*np\.where"):
        sampler.predict(table, {"mine": plan}, 2)


@pytest.mark.parametrize(("dose", "shown"), [("50 if bp < 60 else 0", 50), (3.2, 3.2)])
def test_a_dose_never_given_is_warned_of_in_a_rule_or_between_others(sampler, table, dose, shown):
    with pytest.warns(UserWarning, match=f"'dose' {shown}, and training had 0, 0.5, 1.25, 2.5, 4"):
        sampler.predict(table, {"p": {"vent": 1, "drug": "low", "dose": dose}}, 2, draws=1)
