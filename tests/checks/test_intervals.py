"""Conformal intervals for an outcome, and confidence intervals for an average effect."""

import numpy as np
import pandas as pd
import pytest
from tables import PLANS, clinic, same

import ctfast


def test_conformal_intervals_cover_new_units_at_every_horizon(model):
    calibrated = model.calibrate(clinic(300, seed=1), 4)
    coverage = calibrated.evaluate(clinic(300, seed=2), 4, interval=0.8)["coverage"]
    assert list(coverage) == pytest.approx([0.8] * 8, abs=0.04)


def test_an_interval_adds_bounds_and_changes_no_mean(either, table):
    plain, narrow, wide = (either.predict(table, PLANS, 4, interval=x) for x in (None, 0.5, 0.8))
    assert list(wide)[5:] == ["bp", "bp_low", "bp_high", "size", "size_low", "size_high"]
    assert wide[list(plain)].equals(plain)
    ends = np.array([wide["bp_low"], narrow["bp_low"], narrow["bp_high"], wide["bp_high"]])
    assert (np.diff(ends, axis=0) > 0).all()
    assert (wide["size_low"] >= 0).all()


def test_an_interval_that_too_few_errors_or_draws_would_give_is_refused(model, sampler, table):
    with pytest.raises(ctfast.InputError, match=r"too few for a 0\.999 interval.*calibrate"):
        model.predict(table, PLANS, 4, interval=0.999)
    with pytest.raises(ctfast.InputError, match="draws must be a whole number from 19"):
        sampler.predict(table, PLANS, 4, interval=0.9, draws=10)
    for interval in (0, 1, 90, "wide"):
        with pytest.raises(ctfast.InputError, match="interval must be"):
            model.predict(table, PLANS, 4, interval=interval)


def test_calibrating_on_the_training_table_uses_only_its_held_out_units(model, table):
    got = model.calibrate(table, 4).predict(table, PLANS, 4, interval=0.5)
    same(got, model.predict(table, PLANS, 4, interval=0.5))


def test_an_average_effect_is_the_mean_of_the_units_effects(either, table):
    each = either.effect(table, PLANS, 4, baseline="on")
    each["ward"] = each["id"].map(table.groupby("id")["ward"].first())
    for by in ([], ["ward"]):
        groups = each.groupby(["plan", *by, "step"])
        want = groups.agg(n=("bp", "size"), bp=("bp", "mean"), size=("size", "mean")).reset_index()
        same(either.average_effect(table, PLANS, 4, baseline="on", by=(by or [None])[0]), want)


def test_numbers_make_subgroups_by_quartile(model, table):
    found = model.average_effect(table, PLANS, 4, baseline="on", by="age").query("step == 1")
    assert list(found["n"]) == [7, 6, 6, 7, 4]
    assert found["age"].iloc[-1] == "(not measured)"


def test_a_confidence_interval_has_about_the_width_that_theory_gives(model, table):
    """A randomised treatment, 900 outcomes with noise of 1: the standard error is 2 / 30."""
    with pytest.raises(ctfast.InputError, match="refits=20"):
        model.average_effect(table, PLANS, 4, baseline="on", interval=0.9)
    rng, (unit, time) = np.random.default_rng(0), np.indices((1000, 2)).reshape(2, -1)
    a = rng.integers(0, 2, len(unit))
    trial = pd.DataFrame(
        {"u": unit, "t": time, "a": a, "y": time * np.roll(a, 1) + rng.normal(size=len(a))}
    )
    roles = {"unit": "u", "time": "t", "treatments": "a", "outcomes": "y"}
    fitted = ctfast.fit(trial, **roles, refits=10, epochs=8, layers=1, validation=0, progress=False)
    plans = {"on": {"a": 1}, "off": {"a": 0}}
    found = fitted.average_effect(trial, plans, 1, baseline="off", origins=[0], interval=0.95)
    low, high = found.loc[0, ["y_low", "y_high"]]
    assert low < 1 < high
    assert 0.5 < (high - low) / (2 * 1.96 * 2 / 30) < 2
