"""Signs of a wrong timing, or of endings that are marked in a misleading way."""

import numpy as np
import pandas as pd
import pytest
from tables import followed, followed_fit, panel, panel_fit

from bench.accuracy.simulators.feedback import SYSTEMS


def fit(table, **options):
    return panel_fit(table, **{"unit": "unit", "time": "time", "batch_size": 999} | options)


@pytest.mark.parametrize("name", SYSTEMS)
def test_feedback_is_not_taken_for_another_timing(name):
    fit(SYSTEMS[name].table(300, 7, 10), covariates=SYSTEMS[name].roles["covariates"])


def test_a_treatment_that_reacts_to_the_outcome_is_not_either():
    rng = np.random.default_rng(0)
    y = rng.normal(size=400)
    rows = []
    for time in range(8):
        a = y + rng.logistic(size=400) > 0
        rows.append(pd.DataFrame({"unit": range(400), "time": time, "a": a, "y": y}))
        y = 0.7 * y + rng.normal(size=400)
    fit(pd.concat(rows), covariates=None)


@pytest.mark.parametrize(("timing", "moved", "by"), [("same-row", "a", 1), ("within-row", "y", -1)])
def test_an_outcome_that_follows_its_own_rows_treatment_is_noticed(timing, moved, by):
    table = SYSTEMS["linear"].table(300, 7, 10)
    table = table.assign(**{moved: table.groupby("unit")[moved].shift(by)}).dropna()
    with pytest.warns(UserWarning, match=f"'y' is tied more closely to 'a'.*{timing}"):
        fit(table)
    fit(table, treatment_timing=timing)


def test_an_event_on_a_first_row_points_to_within_row_timing():
    with pytest.warns(UserWarning, match="units have 'event' on their first row.*within-row"):
        followed_fit(followed(), treatment_timing="next-row", outcomes=None)


@pytest.mark.parametrize(
    ("timing", "sentence"),
    [(None, '"next-row": a row\'s treatment follows'), ("within-row", "covariates precede its")],
)
def test_the_summary_says_which_timing_is_assumed(timing, sentence, capsys):
    panel_fit(panel(), treatment_timing=timing, progress=True)
    assert sentence in capsys.readouterr().err


def test_a_blank_that_gives_the_event_away_is_noticed():
    table = followed()
    with pytest.warns(UserWarning, match="'x' is blank mostly on rows with an event"):
        followed_fit(table.assign(x=table["x"].mask(table["event"] == 1)))


def test_censoring_all_who_come_through_is_noticed():
    table = followed()
    through = (table["t"] == 5) & (table["event"] + table["other"] == 0)
    with pytest.warns(UserWarning, match="makes an event look certain"):
        followed_fit(table.assign(lost=table["lost"] | through))
