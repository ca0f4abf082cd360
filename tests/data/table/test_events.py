"""Tests how events, censoring and within-row timing turn rows into steps, and what is refused."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from tables import BOTH_PLANS, followed, followed_fit, same, training_table

import ctfast
from bench.accuracy.simulators.cohort import ROLES, on_next_rows
from ctfast.data.table.roles import read_roles


def steps_of(rows, **options):
    table = pd.DataFrame(rows, columns=["id", "t", "x", "a", "y", "event", "other", "lost"])
    roles = read_roles(**ROLES | {"static": None, "outcomes": "y"} | options)
    return training_table(table, roles, "level", validation=0)


ROWS = [
    (1, 0, 0.5, 0, 7, nan, 0, 0),  # a blank before a later row
    (1, 1, 1.5, 1, nan, 1, nan, 0),  # a blank beside an event
    (2, 0, 2.5, 1, 8, 0, 0, 1),  # censored, whatever else the row says
    (3, 0, 3.5, 0, 9, 0, 0, nan),  # its rows stop
    (4, 0, 4.5, 1, 6, 0, 1, 0),
    (5, 0, 5.5, nan, nan, nan, nan, nan),  # not treated yet
]


def test_a_rows_outcomes_belong_to_the_next_step():
    data = steps_of(ROWS)
    values = data.panel.values
    assert list(data.panel.timeline.lengths) == [3, 2, 2, 2, 1]
    np.testing.assert_equal(values["x"], [0.5, 1.5, nan, 2.5, nan, 3.5, nan, 4.5, nan, 5.5])
    np.testing.assert_equal(values["y"], [nan, 7, nan, nan, nan, nan, 9, nan, 6, nan])
    np.testing.assert_equal(values["event"], [0, 0, 1, 0, nan, 0, 0, 0, 0, 0])
    np.testing.assert_equal(values["other"], [0, 0, 0, 0, nan, 0, 0, 0, 1, 0])
    assert not data.schema.covariates[0].flagged  # it is blank only where no future goes on


def test_an_event_is_not_lost_in_a_bin():
    rows = [(1, 0, 1, 0, 1, 0, 0, 0), (1, 1, 2, 1, 2, 1, 0, 0), (1, 2, 3, 1, 3, 0, 0, 0)]
    rows += [(2, 0, 1, 1, 1, 0, 0, 0), (2, 2, 1, 1, 2, 0, 1, 0)]
    data = steps_of(rows, treatment_timing="next-row", every=2)
    np.testing.assert_equal(data.panel.values["event"], [0, 1, 0, 0])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((4, 1, 0, 0, 0, 0, 0, 0), "'other' is 1 for unit 4 at time 0, which ends that unit"),
        ((2, 1, 0, nan, nan, nan, nan, nan), "'lost' is 1 for unit 2 at time 0, which ends"),
        ((6, 3, 0, 0, 0, 1, 1, 0), "'event', 'other' are each 1 for unit 6 at time 3"),
        ((6, 3, 0, 0, 0, 1, 0, 1), "'event', 'lost' are each 1 for unit 6"),
        ((6, 0, 0, 0, 0, 2, 0, 0), "'event' must hold 0 or 1, but has 2 for unit 6"),
        ((6, 0, 0, 0, 0, 0, 0, -1), "'lost' must hold 0 or 1"),
        ((6, 0, 0, nan, 0, 1, 0, 0), "treatment 'a' is missing for unit 6 at time 0"),
    ],
)
def test_a_bad_ending_is_refused_by_name(row, message):
    with pytest.raises(ctfast.InputError, match=message):
        steps_of([*ROWS, row])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"outcomes": None, "events": None}, "one in outcomes or events"),
        ({}, {"censored": "event"}, "'event' is named in events and in censored"),
        ({}, {"every": 2}, 'every cannot go with treatment_timing="within-row"'),
        ({"other": 0}, {}, "'other' never happens"),
        ({"other": lambda rows: rows["other"].replace(0, nan)}, {}, "'other' is never 0"),
    ],
)
def test_bad_roles_are_refused(change, options, message):
    with pytest.raises(ctfast.InputError, match=message):
        followed_fit(followed().assign(**change), **options)


@pytest.mark.parametrize("method", ["iterated", "paper", "g-computation"])
def test_within_row_timing_gives_the_result_of_its_shifted_table(method):
    table = followed()
    table = table[table.groupby("id")[["event", "other", "lost"]].transform("sum").any(axis=1)]
    shifted = on_next_rows(table.drop(columns="y"))
    options = {"outcomes": None, "method": method}
    got = followed_fit(table, **options).predict(table, BOTH_PLANS, 3, origins=[1])
    model = followed_fit(shifted, **options, treatment_timing="next-row")
    want = model.predict(shifted.dropna(subset="a"), BOTH_PLANS, 3, origins=[1])
    same(got, want.assign(t=want["t"] - 1))


def test_blanks_on_closing_rows_change_nothing():
    table = followed()
    closing = table[["event", "other", "lost"]].any(axis=1)
    blanks = {name: table[name].mask(closing & (table[name] == 0)) for name in ROLES["events"]}
    got, want = (
        followed_fit(rows).predict(rows, BOTH_PLANS, 3, origins="first")
        for rows in (table.assign(**blanks), table)
    )
    assert got.equals(want)
