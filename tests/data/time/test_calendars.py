"""Times on any usual calendar give the answers of plain step numbers, at that calendar's times."""

import re

import numpy as np
import pandas as pd
import pytest
from tables import PANEL_PLANS, TESTS, panel, panel_fit, same

import ctfast
from ctfast.data.time.calendars import infer_clock

STEPS = 12
CHRISTMAS = ["2023-12-25", "2023-12-26", "2024-01-01"]


def dates(start, freq, **options):
    return pd.date_range(start, periods=STEPS + 3, freq=freq, **options)


def periods(start, freq):
    return pd.period_range(start, periods=STEPS + 3, freq=freq)


def stata_weeks():
    year, week = np.divmod(46 + np.arange(STEPS + 3), 52)
    return pd.to_datetime([f"{2023 + y}-01-01" for y in year]) + pd.to_timedelta(7 * week, "D")


CALENDARS = {
    "working days": dates("2024-01-03", "B"),
    "working days at nine": dates("2024-01-03 09:00", "B"),
    "working days with holidays": dates("2023-12-19", pd.offsets.CDay(holidays=CHRISTMAS)),
    "Sunday to Thursday": dates("2024-01-01", pd.offsets.CDay(weekmask="Sun Mon Tue Wed Thu")),
    "three days a week": dates("2024-01-01", pd.offsets.CDay(weekmask="Mon Wed Fri")),
    "midnights in Paris": dates("2024-03-25", "D", tz="Europe/Paris").tz_convert("UTC"),
    "midnights in Chicago": dates("2024-10-21", "7D", tz="America/Chicago").tz_convert("UTC"),
    "months in London": dates("2024-01-01", "MS", tz="Europe/London").tz_convert("UTC"),
    "hours since admission": pd.to_timedelta(range(STEPS + 3), "h"),
    "days around surgery": pd.to_timedelta(range(-4, STEPS - 1), "D"),
    "Stata's weeks": stata_weeks(),
    **{
        f"periods of {freq}": periods("2023-11-20", freq)
        for freq in ("h", "D", "W", "W-WED", "M", "2M", "Q", "Q-MAR", "Y", "Y-JUN")
    },
}


@pytest.fixture(scope="module")
def plain():
    table = panel(range(STEPS))
    return panel_fit(table).predict(table, PANEL_PLANS, 3)


@pytest.mark.parametrize("name", CALENDARS)
def test_answers_lie_on_the_tables_own_calendar(plain, tmp_path, name):
    times = CALENDARS[name]
    table = panel(times[:STEPS])
    panel_fit(table).save(tmp_path / "model")
    model = ctfast.load(tmp_path / "model")
    got = model.predict(table, PANEL_PLANS, 3)
    same(got[["y"]], plain[["y"]])
    assert list(got["t"][:3]) == list(times[STEPS:])
    assert list(model.predict(table, PANEL_PLANS, 3, origins=[times[4]])["t"][:3]) == [*times[5:8]]

    early = table["t"].isin(times[:4])
    state = model.start(table[early])
    state.append(table[~early])
    same(state.predict(PANEL_PLANS, horizon=3), got)


@pytest.mark.parametrize(
    ("times", "spelling"),
    [
        (dates("2020-11-16", "7D"), "%G-%V"),
        (dates("2020-11-16", "7D"), "%G%V"),
        (dates("2020-11-16", "7D"), "week %V of %G"),
    ],
)
def test_a_year_and_a_week_are_its_monday(plain, times, spelling):
    table = panel(times[:STEPS].strftime(spelling))
    got = panel_fit(table, date_format=spelling).predict(table, PANEL_PLANS, 3)
    same(got[["y"]], plain[["y"]])
    assert list(got["t"][:3]) == list(times[STEPS:])


@pytest.mark.parametrize("days", ["last working", "first working", "any"])
def test_one_row_a_month_may_be_on_any_day(plain, days):
    table = panel(dates("2024-01-01", {"last working": "BME"}.get(days, "BMS"))[:STEPS])
    if days == "any":
        table["t"] += pd.to_timedelta(np.random.default_rng(0).integers(0, 24, len(table)), "D")
    got = panel_fit(table).predict(table, PANEL_PLANS, 3)
    same(got[["y"]], plain[["y"]])
    assert list(got["t"][:3].dt.strftime("%Y-%m")) == ["2025-01", "2025-02", "2025-03"]


@pytest.mark.parametrize("spelling", ["{}:00", "0 days {:02d}:00:00", "{} h", "{} hrs", "PT{}H"])
def test_durations_may_be_text(plain, spelling):
    table = panel([spelling.format(hour) for hour in range(STEPS)])
    got = panel_fit(table).predict(table, PANEL_PLANS, 3)
    same(got[["y"]], plain[["y"]])
    assert got["t"][0] == pd.Timedelta(hours=STEPS)


def test_a_day_that_all_units_lack_is_a_holiday_and_one_that_some_lack_is_missing(plain):
    days = dates("2023-12-20", "D").drop("2023-12-25")
    table = panel(days[:STEPS])
    with pytest.warns(UserWarning, match="no unit has a row on 2023-12-25"):
        model = panel_fit(table)
    same(model.predict(table, PANEL_PLANS, 3)[["y"]], plain[["y"]])
    with pytest.raises(ctfast.InputError, match="'a' is missing for unit 0 at time 2024-01-04"):
        panel_fit(panel(CALENDARS["working days"][:STEPS]).drop(index=1))


@pytest.mark.parametrize(("start", "every"), [("2024-01-01", "7D"), ("2024-01-03", "14D")])
def test_weekly_bins_keep_the_weekday(plain, start, every):
    days = dates(start, every)
    table = panel(days[:STEPS])
    got = panel_fit(table, every=every).predict(table, PANEL_PLANS, 3)
    same(got[["y"]], plain[["y"]])
    assert list(got["t"][:3]) == list(days[STEPS:])


@pytest.mark.parametrize("seed", range(20))
def test_chance_gaps_make_no_calendar(seed):
    rng = np.random.default_rng(seed)
    table = panel(pd.date_range("2024-01-01", periods=40), units=rng.integers(2, 12))
    table = table[rng.random(len(table)) > 0.2]
    clock = infer_clock(pd.DatetimeIndex(table["t"]), table["id"].to_numpy())
    assert (clock.closed, clock.within) == ((), None)
    assert len(clock.holidays) <= 1


def test_iso_months_are_not_minutes():
    with pytest.raises(ctfast.InputError, match="'P1M'"):
        panel_fit(panel([f"P{k + 1}M" for k in range(STEPS)]))


def test_appended_quarters_in_text_are_the_states_own():
    table = panel(CALENDARS["periods of Q-MAR"][:STEPS])
    model = panel_fit(table, missing_treatment="zero")
    early = table["t"] < table["t"].max()
    state = model.start(table[early])
    state.append(table[~early].astype({"t": str}))
    same(state.predict(PANEL_PLANS, 2), model.predict(table, PANEL_PLANS, 2))


def test_a_history_may_cross_a_clock_change_that_training_did_not():
    days = CALENDARS["midnights in Paris"]
    got = panel_fit(panel(days[:6])).predict(panel(days[:STEPS]), PANEL_PLANS, 3)
    assert list(got["t"][:3]) == list(days[STEPS:])


def test_a_long_break_is_warned_of_and_a_daily_one_can_be_filled():
    with pytest.warns(UserWarning, match="no unit has a row on 2024-01-29"):
        panel_fit(panel(pd.bdate_range("2024-01-01", periods=80).delete(range(20, 30))))
    table = panel(pd.date_range("2024-01-01", periods=30).delete(10))
    assert panel_fit(table, missing_treatment="zero")._schema.clock.holidays == ()


def test_visits_every_five_weeks_are_not_monthly():
    table = panel(dates("2024-01-01", "35D"))
    table["t"] += pd.to_timedelta(np.random.default_rng(0).integers(-2, 3, len(table)), "D")
    with pytest.raises(ctfast.InputError, match="every="):
        panel_fit(table, missing_treatment="previous")


def test_a_row_a_quarter_gives_the_quarters_first_day():
    table = panel(dates("2021-01-01", "BQE")[:STEPS])
    assert panel_fit(table).predict(table, PANEL_PLANS, 1)["t"][0] == pd.Timestamp("2024-01-01")


def test_nothing_changes_the_warning_filters_that_all_threads_share():
    sources = list((TESTS.parent / "ctfast").rglob("*.py"))
    changes = re.compile("catch_warnings|simplefilter")
    assert sources
    assert [path.name for path in sources if changes.search(path.read_text())] == []


@pytest.mark.filterwarnings("ignore:no unit has a row")
def test_a_history_has_the_models_holidays_whatever_other_units_do():
    days = dates("2024-01-03", "B")
    model = panel_fit(panel(days[:STEPS]), missing_treatment="zero")
    history = panel(days[:STEPS].delete(5))
    alone = model.predict(history[history["id"] == 0], PANEL_PLANS, 3)
    same(model.predict(history, PANEL_PLANS, 3)[:3], alone)
    same(model.start(history).predict(PANEL_PLANS, 3)[:3], alone)


@pytest.mark.parametrize("kind", ["any day of a month", "after a clock change"])
def test_an_origin_comes_back_as_it_was_given(tmp_path, kind):
    table = trained = panel(CALENDARS["midnights in Paris"][:STEPS])
    if kind == "any day of a month":
        table["t"] = panel(dates("2024-01-01", "MS")[:STEPS])["t"]
        table["t"] += pd.to_timedelta(np.random.default_rng(0).integers(0, 24, len(table)), "D")
    else:
        trained = table.groupby("id").head(6)
    model = panel_fit(trained)
    assert list(model.predict(table, PANEL_PLANS, 1, origins="all")["origin"]) == list(table["t"])
    state = model.start(table.groupby("id").head(4))
    state.append(table.groupby("id").tail(STEPS - 4))
    state.save(tmp_path / "state")
    got = model.restore(tmp_path / "state").predict(PANEL_PLANS, 2)
    same(got, model.predict(table, PANEL_PLANS, 2))
