"""Tests rows with a start and a stop."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from tables import (
    BOTH_PLANS,
    followed,
    followed_fit,
    quick_estimate,
    quick_fit,
    same,
    training_table,
)

import ctfast
from ctfast.data.table.roles import read_roles

COLUMNS = ["id", "start", "stop", "a", "x", "dead"]
SPELLS = [
    (1, 0, 25, 0, 1.0, 0),
    (1, 25, 28, 1, 2.0, 0),  # no period begins in it
    (1, 28, 40, 1, 3.0, 1),  # it stops at the very end of a period
    (2, 5, 17, 1, 4.0, 0),
    (2, 17, 19, 0, 5.0, 1),  # its event belongs to the period that began under the one before
    (3, 0, 1, 0, 6.0, 0),
]


def read(table, **options):
    roles = {"unit": "id", "time": ("start", "stop"), "treatments": "a", "covariates": "x"}
    roles = read_roles(**roles | {"events": "dead", "every": 10} | options)
    return training_table(table, roles, "auto", validation=0).panel


@pytest.mark.parametrize("form", ["numbers", "fractions", "dates", "text", "durations"])
def test_a_period_has_the_treatment_at_its_start_and_the_events_within_it(form):
    table = pd.DataFrame(SPELLS, columns=COLUMNS)[::-1]
    for name in ("start", "stop"):
        days = pd.to_timedelta(table[name], "D")
        dates = pd.Timestamp("2024-03-20") + days
        forms = {"dates": dates, "text": dates.dt.strftime("%d.%m.%Y"), "durations": days}
        forms["fractions"] = table[name].mask(table["id"] == 2, table[name] - 5) / 10
        table[name] = forms.get(form, table[name])
    steps = read(table, every={"numbers": 10, "fractions": 1}.get(form, "10D"))
    assert list(steps.timeline.lengths) == [5, 3, 2]
    np.testing.assert_equal(steps.values["a"], [0, 0, 0, 1, nan, 1, 1, nan, 0, nan])
    np.testing.assert_equal(steps.values["x"], [1, 1, 1, 3, nan, 4, 4, nan, 6, nan])
    np.testing.assert_equal(steps.values["dead"], [0, 0, 0, 0, 1, 0, 0, 1, 0, 0])


def test_months_follow_the_calendar_from_each_units_own_start():
    spells = [(1, "2024-01-31", "2024-03-31", 0, 1, 1), (2, "2024-01-15", "2024-03-16", 1, 2, 0)]
    steps = read(pd.DataFrame(spells, columns=COLUMNS), every="1 month")
    np.testing.assert_equal(steps.values["dead"], [0, 0, 1, 0, 0, 0, 0])


@pytest.mark.parametrize(
    ("spell", "options", "message"),
    [
        ((4, 3, 3, 0, 0, 0), {}, "unit 4 at time 3 does not stop after it starts"),
        ((3, 0.5, 9, 0, 0, 0), {}, "unit 3 at time 1 starts before the one before it stops"),
        ((2, 19, 20, 0, 0, 0), {}, "'dead' is 1 on the row for unit 2 at time 17"),
        ((3, 30, 40, 0, 0, 0), {}, "treatment 'a' is missing for unit 3 at time 10"),
        ((4, 48.5, 50, 0, 0, 0), {}, "unit 4 first starts at 48.5"),
        (
            (4, 0, 1, 0, 0, 0),
            {"every": "7D"},
            "every is '7D', but the column 'start' holds numbers",
        ),
        ((4, 0, nan, 0, 0, 0), {}, "'stop' is empty"),
        ((4, 0, 1e12, 0, 0, 0), {}, "past the limit.*unit 4"),
        ((4, 0, 1, 0, 0, 0), {"every": None}, "need every"),
        ((4, 0, 1, 0, 0, 0), {"treatment_timing": "next-row"}, "leave treatment_timing out"),
        ((4, 0, 1, 0, 0, 0), {"summed": "a"}, "summed cannot go with"),
        ((4, 0, 1, 0, 0, 0), {"time": ("start", "start")}, "named in time and in time"),
    ],
)
def test_bad_spells_name_their_cause(spell, options, message):
    with pytest.raises(ctfast.InputError, match=message):
        read(pd.DataFrame([*SPELLS, spell], columns=COLUMNS), **options)


def test_spells_give_the_result_of_their_periods_also_in_a_state(tmp_path):
    table = followed().assign(t=lambda rows: 10 * rows["t"])
    table.loc[table["lost"] == 1, ["event", "other", "y"]] = nan  # or a spell was seen to its stop
    spells = table.assign(stop=table["t"] + 10)
    followed_fit(spells, time=("t", "stop"), every=10).save(tmp_path / "model")
    model = ctfast.load(tmp_path / "model")
    want = followed_fit(table).predict(table, BOTH_PLANS, 3, origins="first")
    assert model.predict(spells, BOTH_PLANS, 3, origins="first").equals(want)

    living = spells[spells.groupby("id")[["event", "other"]].transform("sum").sum(axis=1) == 0]
    begun = living[living["t"] == 0]
    state = model.start(begun.assign(stop=4, y=nan, lost=0))
    state.append(pd.concat([begun.assign(t=4), living[living["t"] > 0]]))
    same(state.predict(BOTH_PLANS, 3), model.predict(living, BOTH_PLANS, 3))


SPELL_ROLES = {"time": ("start", "stop"), "covariates": None}


def unequal_loss(units):
    """Treatment does nothing to a rate of 0.3, and the treated are lost much sooner."""
    rng = np.random.default_rng(0)
    a = np.arange(units) % 2
    event, lost = rng.exponential(1 / 0.3, units), rng.exponential(1 / (0.05 + 1.5 * a))
    stop = np.minimum(event, lost).clip(max=2)
    table = pd.DataFrame({"id": range(units), "start": 0, "stop": stop, "a": a})
    return table.assign(dead=event == stop, lost=event != stop)


@pytest.mark.parametrize("censored", [None, "lost"])
def test_an_estimate_counts_a_period_for_the_time_that_was_seen(censored):
    roles = SPELL_ROLES | {"outcomes": None, "events": "dead", "censored": censored, "every": 1}
    means = quick_estimate(unequal_loss(8000), **roles, horizon=2).means
    assert (np.abs(means["estimate"] + np.expm1(-0.3 * means["step"])) < 2.5 * means["se"]).all()
    assert (means["se"] < 0.02).all()


def test_a_part_counts_by_its_own_arms_rate():
    rng = np.random.default_rng(0)
    a = np.arange(30_000) % 2
    event, lost = rng.exponential(np.where(a, 1 / 0.3, 1 / 1.5)), rng.uniform(0, 1.3, len(a))
    table = pd.DataFrame({"id": range(len(a)), "start": 0, "stop": np.minimum(event, lost), "a": a})
    roles = SPELL_ROLES | {"outcomes": None, "events": "dead", "every": 1}
    means = quick_estimate(table.assign(dead=event < lost), **roles, horizon=1).means
    np.testing.assert_allclose(means["estimate"], -np.expm1([-1.5, -0.3]), atol=0.01)


@pytest.mark.parametrize("method", ["iterated", "paper", "g-computation"])
def test_so_do_every_method_and_the_checks(method):
    table = unequal_loss(6000)
    roles = SPELL_ROLES | {"treatments": "a", "outcomes": None, "events": "dead", "static": None}
    model = quick_fit(table, **roles, every=1, method=method, layers=1, epochs=6, validation=0)
    risks = model.predict(table[:2], BOTH_PLANS, 1, origins="first")["dead"]
    np.testing.assert_allclose(risks, 1 - np.exp(-0.3), atol=0.03)  # 0.14 if it counted as whole
    treated = table[table["a"] == 1]
    for check in (model.evaluate, model.natural_course):
        observed = check(treated, 1, origins="first")["observed"][0]
        assert observed == pytest.approx(1 - np.exp(-0.3), abs=0.02)


def test_a_recurrence_counts_in_its_period_and_in_no_other(tmp_path):
    spells = [(1, 0, 4, 0, 0, 1), (1, 4, 35, 1, 1, 0), (1, 35, 38, 1, 2, 1), (1, 38, 45, 0, 3, 0)]
    table = pd.DataFrame(spells, columns=COLUMNS)
    steps = read(table, events=None, outcomes="dead")
    np.testing.assert_equal(steps.values["dead"], [nan, 1, 0, 0, 1, nan])

    table = pd.concat([table.assign(id=k) for k in range(4)])
    roles = {"time": ("start", "stop"), "treatments": "a", "outcomes": "dead", "covariates": "x"}
    quick_fit(table, **roles, static=None, every=10).save(tmp_path / "model")
    model = ctfast.load(tmp_path / "model")
    state = model.start(table[table["start"] == 0])
    for start in (4, 35, 38):
        state.append(table[table["start"] == start])
    same(state.predict(BOTH_PLANS, 2), model.predict(table, BOTH_PLANS, 2))


@pytest.mark.parametrize("dates", [False, True])
def test_inclusive_stops_are_refused_as_that(dates):
    table = pd.DataFrame(SPELLS[:5], columns=COLUMNS).eval("stop = stop - 1")
    for name in ("start", "stop") if dates else ():
        table[name] = pd.Timestamp("2024-03-20") + pd.to_timedelta(table[name], "D")
    with pytest.raises(ctfast.InputError, match=r"If each stop is inclusive.* add one"):
        read(table, every="10D" if dates else 10)
