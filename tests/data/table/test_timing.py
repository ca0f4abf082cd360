"""Tests irregular times that are binned, and treatments that precede their own row."""

import numpy as np
import pandas as pd
import pytest
from tables import PLANS, ROLES, quick_fit, same, training_table

import ctfast
from ctfast.data.table.roles import read_roles

START = pd.Timestamp("2024-03-01")


def jittered(table):
    """Moves each row up to an hour early."""
    early = np.random.default_rng(0).integers(0, 3600, len(table))
    return table.assign(hour=START + pd.to_timedelta(3600 * table["hour"] - early, "s"))


def test_irregular_times_name_the_option_that_bins_them(model, table):
    with pytest.raises(ctfast.InputError, match=r'irregular.*every="1h"'):
        quick_fit(jittered(table))
    got = quick_fit(jittered(table), every="1h").predict(jittered(table), PLANS, 4)
    want = model.predict(table, PLANS, 4)
    dates = {x: START + pd.to_timedelta(want[x], "h") for x in ("origin", "hour")}
    same(got, want.assign(**dates), check_dtype=False)


def test_a_bin_ends_at_its_time_and_keeps_the_last_value_or_the_sum():
    table = pd.DataFrame(
        {
            "u": 1,
            "t": [1.7, 0, 0.2, 1, 1.2, 4],
            "y": [np.nan, 1, 2, 3, 4, 5],
            "dose": [3, 0, 1, 2, 0.5, 0],
        }
    )
    roles = {"unit": "u", "time": "t", "treatments": "dose", "outcomes": "y", "every": 1}

    def read(**more):
        given = read_roles(**roles, **more, missing_treatment="zero")
        return training_table(table, given, encoding="level", validation=0).panel

    np.testing.assert_equal(read(summed="dose").values["y"], [1, 3, 4, np.nan, 5])
    np.testing.assert_equal(read(summed="dose").values["dose"], [0, 3, 3.5, np.nan, 0])
    with pytest.warns(UserWarning, match="'dose' changes within 2 of 4 bins.*summed"):
        np.testing.assert_equal(read().values["dose"], [0, 2, 3, np.nan, 0])


def test_no_row_after_an_origin_reaches_it_through_a_bin(table):
    rows, origin = jittered(table), START + pd.Timedelta(6, "h")
    with pytest.warns(UserWarning, match="changes within"):
        model = quick_fit(rows, every="3h", summed="dose")
        changed = rows.assign(bp=rows["bp"].mask(rows["hour"] > origin, 0))
        got, want = (model.predict(x, PLANS, 4, origins=[origin]) for x in (changed, rows))
    assert got.equals(want)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": "1M"}, "every must be a length of time"),
        ({"every": 2}, "every is 2, but the column 'hour' holds dates"),
        ({"every": "1us"}, "past the limit"),
        ({"summed": "dose"}, "goes with every"),
        ({"every": "1h", "summed": "drug"}, "categorical"),
        ({"every": "1h", "treatment_timing": "same-row"}, "cannot go with"),
    ],
)
def test_bad_binning_names_its_cause(table, options, message):
    with pytest.raises(ctfast.InputError, match=message):
        quick_fit(jittered(table), **options)


@pytest.mark.parametrize("method", ["paper", "g-computation"])
def test_a_same_row_panel_gives_the_result_of_its_shifted_table(table, method):
    panel = table.assign(**table.groupby("id")[ROLES["treatments"]].shift())
    model = quick_fit(panel, treatment_timing="same-row", method=method, crop=0)
    want = quick_fit(table, method=method, crop=0).predict(table, PLANS, 4)
    same(model.predict(panel, PLANS, 4), want)
    state = model.start(panel[panel["hour"] <= 3])
    state.append(panel[panel["hour"] > 3])
    same(state.predict(PLANS, 4), want)
