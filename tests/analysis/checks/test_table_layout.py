"""Signs of a wrong timing, or of endings that are marked in a misleading way."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from tables import followed, followed_fit, panel, panel_fit, quick_estimate, training_table

from bench.accuracy.simulators import cohort
from bench.accuracy.simulators.feedback import SYSTEMS
from ctfast import InputError
from ctfast.analysis.checks.layout import check_layout
from ctfast.data.table.roles import read_roles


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
        fit(table, treatment_timing="next-row")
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


def test_an_estimate_refuses_that_blank():
    table = followed()
    with pytest.raises(InputError, match="'x' is blank mostly on rows with an event"):
        quick_estimate(table.assign(x=table["x"].mask(table["event"] == 1)), **cohort.ROLES)


both = pytest.mark.parametrize("run", [partial(panel_fit, unit="id"), quick_estimate])


@both
@pytest.mark.parametrize("staggered", [False, True])
def test_censoring_all_who_come_through_is_refused(run, staggered):
    table = followed(300)
    if staggered:  # only the first unit could be followed for long
        table = table.assign(t=table["t"] + (table["id"] > 0) * (2 + table["id"] % 3)).query(
            "t < 6"
        )
    through = (table["t"] == 5) & (table["event"] + table["other"] == 0)
    with pytest.raises(InputError, match="makes an event look certain"):
        run(table.assign(lost=table["lost"] | through), **cohort.ROLES)


@both
def test_a_plainly_wrong_timing_is_refused_unless_it_is_named(run):
    table = panel(units=100)
    table["y"] = table["a"] + np.random.default_rng(1).normal(size=len(table))
    with pytest.raises(InputError, match=r"tied more closely.*within-row.*name it as \"next-row"):
        run(table)
    with pytest.warns(UserWarning, match="tied more closely"):
        run(table, treatment_timing="next-row")
    with pytest.raises(InputError, match=r"have 'event' on their first row.*within-row"):
        run(followed(), **cohort.ROLES | {"treatment_timing": None})


@both
def test_an_outcome_that_never_changes_is_refused(run):
    table = panel().assign(y=lambda rows: rows.groupby("id")["y"].transform("last"))
    with pytest.raises(InputError, match="'y' never changes within a unit"):
        run(table)


def reacting(seed):
    """A right table. Treatment follows the outcome's level or its change, and may do nothing."""
    rng = np.random.default_rng(seed)
    units, memory = rng.integers(50, 800), rng.uniform(0.3, 0.9)
    level, change, effect, of_x = rng.normal(size=4) * [
        seed % 2,
        1 - seed % 2,
        *rng.integers(2, size=2),
    ]
    y, before, x = rng.normal(size=(3, units))
    rows = []
    for time in range(rng.integers(3, 10)):
        a = level * y + change * (y - before) + of_x * x + rng.logistic(size=units) > 0
        rows.append(pd.DataFrame({"id": range(units), "t": time, "a": a, "x": x, "y": y}))
        before, y = y, memory * y + effect * a + 0.5 * of_x * x + rng.normal(size=units)
        x = 0.6 * x + 0.8 * rng.normal(size=units)
    return pd.concat(rows)


@pytest.mark.filterwarnings("ignore:'y' is tied")
def test_right_tables_are_not_refused():
    roles = read_roles(unit="id", time="t", treatments="a", outcomes="y", covariates="x")
    for seed in range(100):
        histories = training_table(reacting(seed), roles, "auto", validation=0).histories
        assert check_layout(histories, {}, for_estimate=True) is None
