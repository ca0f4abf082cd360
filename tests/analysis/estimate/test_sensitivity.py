"""The sensitivity of an estimate to hidden confounding."""

import numpy as np
import pytest
from tables import followed, panel, quick_estimate

from bench.accuracy.simulators import cohort, hidden
from ctfast import InputError


def test_the_true_strength_gives_the_true_effect():
    table = hidden.table(3000, 1, 0.5).assign(idle=np.random.default_rng(0).normal(size=18_000))
    result = quick_estimate(table, unit="unit", time="time", covariates=["x", "idle"])
    found = result.sensitivity(0.5)
    truth = hidden.effects(3)
    assert (result.effects["low"] > truth + 0.3).all()
    assert (np.abs(found["adjusted"] - truth) < 3 * result.effects["se"]).all()
    assert found["without_idle"].abs().max() < 0.02 < 0.5 < found["without_x"].min()
    last = found.iloc[-1]
    for strength, column in (("vanishes_at", "adjusted"), ("interval_vanishes_at", "adjusted_low")):
        assert result.sensitivity(last[strength])[column].iloc[-1] == pytest.approx(0, abs=1e-9)


def test_e_values():
    table = followed(600)
    result = quick_estimate(table, **cohort.ROLES, horizon=1)
    found = result.sensitivity().set_index("outcome")
    ratios = result.effects.query("scale == 'ratio'").set_index("outcome")
    survivors = table.query("t == 0 and lost + event + other == 0")
    converted = np.exp(0.91 * found["estimate"]["y"] / survivors["y"].std())
    for name, ratio in (("event", ratios["estimate"]["event"]), ("y", converted)):
        ratio = max(ratio, 1 / ratio)
        assert found["e_value"][name] == pytest.approx(ratio + (ratio * (ratio - 1)) ** 0.5)
    holds_one = (ratios["low"] < 1) & (ratios["high"] > 1)
    assert holds_one.any()
    assert (found["e_value_interval"][ratios.index] == 1).equals(holds_one)


def test_the_strength_is_for_one_unit_of_a_dose():
    table = panel(units=200).eval("a = 100 * a")
    result = quick_estimate(table, plans={"none": {"a": 0}, "full": {"a": 100}}, horizon=1)
    found = result.sensitivity().iloc[0]
    assert found["vanishes_at"] == pytest.approx(found["estimate"] / 100)


def test_one_plan_has_no_effect_to_explain():
    result = quick_estimate(panel(), plans={"usual": "natural"})
    assert result.effects.empty
    with pytest.raises(InputError, match="at least two plans"):
        result.sensitivity()
