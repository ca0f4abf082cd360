"""Intervals for a unit's outcome."""

import numpy as np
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
