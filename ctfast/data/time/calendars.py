"""Finds the clock that a table's times follow, and tells weekends and holidays from chance gaps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import time
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError, listing, warn
from ctfast.data.time.clock import DAY, HOUR, MONTHS_IN, Clock, are_years
from ctfast.data.time.times import Times

_CHANCE = 0.05  # a gap that chance would leave more often than this is absent rows
_LONGEST_SPAN = 1_000_000  # steps from a table's first time to its last; a longer one has a typo
_LONG_WEEKEND = 3  # holidays that even a few rows of working days may have
_SATURDAY = 5
_MOSTLY = 0.7  # the share of gaps that must be one step, before a special calendar is believed
_MONTH = 30.44 * DAY
_DRIFT = 0.1


def _attendance(slot: np.ndarray, unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Counts, for each slot from the first, its rows and the units that had begun and not ended."""
    slot = slot - slot.min()
    present = np.bincount(slot)
    by_unit = pd.Series(slot).groupby(unit)
    begun = np.bincount(by_unit.min(), minlength=len(present) + 1)
    ended = np.bincount(by_unit.max() + 1, minlength=len(present) + 1)
    return present, np.cumsum(begun - ended)[:-1]


def _chance_of_absence(present: np.ndarray, enrolled: np.ndarray) -> float:
    """Estimates how often a row is absent. It adds one absence, so few full days prove little."""
    return ((enrolled - present).clip(0).sum() + 1) / (enrolled.sum() + 2)


def closed_weekdays(ticks: np.ndarray, unit: np.ndarray) -> tuple[int, ...]:
    """Finds the weekdays that never have a row. One empty Wednesday is a holiday, two a pattern."""
    days = ticks // DAY
    if np.ptp(days) > _LONGEST_SPAN:
        return ()
    present, enrolled = _attendance(days, unit)
    weekday = (days.min() + np.arange(len(present)) + 3) % 7  # 1970 began on a Thursday
    dates = np.bincount(weekday, enrolled > 0, 7)
    needed = np.where(np.arange(7) < _SATURDAY, 2, 1)
    closed = (np.bincount(weekday, present, 7) == 0) & (dates >= needed)
    shut = closed[weekday]
    chance = _chance_of_absence(present[~shut], enrolled[~shut]) ** enrolled[shut].sum()
    return tuple(np.flatnonzero(closed).tolist()) if chance < _CHANCE else ()


def with_holidays(clock: Clock, ticks: np.ndarray, unit: np.ndarray) -> Clock:
    """Makes a clock of days skip the few steps that several units span and none has a row on."""
    days = clock.step // DAY
    slot, phase = np.divmod(clock.position(ticks), clock.step)
    if np.ptp(phase // DAY) or np.ptp(slot) > _LONGEST_SPAN:
        return clock
    present, enrolled = _attendance(slot, unit)
    shared = enrolled > 1
    attended = shared & (present > 0)
    chance = _chance_of_absence(present[attended], enrolled[attended]) ** enrolled
    empty = np.flatnonzero(shared & (present == 0) & (chance * shared.sum() < _CHANCE))
    starts = clock.after(ticks.min(keepdims=True), empty)
    most = max(np.count_nonzero(enrolled) / 3, _LONG_WEEKEND * bool(clock.closed))
    if not 0 < len(starts) <= most:
        return clock
    steps = clock.position(starts) // clock.step
    long_break = (steps[_LONG_WEEKEND:] - steps[:-_LONG_WEEKEND] == _LONG_WEEKEND).any()
    if len(clock.closed) not in (1, 2) or long_break:  # not those of a usual working week
        dates = listing(starts.astype("M8[us]").astype("M8[D]"), 3, str)
        warn(
            f"no unit has a row on {dates}, so such steps are skipped as holidays; to count them, "
            f'give them rows, or fit with every="{days}D" and missing_treatment'
        )
    skipped = replace(clock, step=DAY).after(starts[:, None], np.arange(days)) // DAY
    return replace(clock, holidays=tuple(np.unique(skipped).tolist()))


def _usual_gap(gaps: np.ndarray) -> int:
    """Gives the step that the gaps between a unit's rows suggest, unmoved by a few stray times."""
    values, counts = np.unique(gaps, return_counts=True)
    return int(values[counts >= counts.max() / 10].min())


def local_zone(times: Times) -> str | None:
    """Finds a zone in which times that move by an hour with the seasons stand still. One in which
    they are midnights comes first, and only such a one shows that times without a zone are UTC."""
    if not isinstance(times, pd.DatetimeIndex):
        return None
    of_day = Clock("days", DAY).ticks(times, "") % DAY
    ends = of_day.min(), of_day.max()
    if ends[1] - ends[0] not in (HOUR, DAY - HOUR) or not np.isin(of_day, ends).all():
        return None
    instants = (times if times.tz else times.tz_localize("UTC")).unique().to_pydatetime()
    found = []
    for name in sorted(available_timezones()):
        zone = ZoneInfo(name)
        usual = instants[0].astimezone(zone).time()
        steady = (instant.astimezone(zone).time() == usual for instant in instants)
        if (times.tz or usual == time.min) and all(steady):
            found.append((usual, name))
    return min(found)[1] if found else None


@dataclass(frozen=True)
class _Sorted:
    """Holds a table's times, in order within each unit."""

    times: Times
    unit: np.ndarray

    def ticks(self, clock: Clock) -> np.ndarray:
        return clock.ticks(self.times, "")

    def differences(self, values: np.ndarray) -> np.ndarray:
        """Gives the differences between neighbouring rows of a unit, leaving out those of 0."""
        differences = np.diff(values)
        return differences[(np.diff(self.unit) == 0) & (differences != 0)]

    def gaps(self, clock: Clock) -> np.ndarray:
        return self.differences(clock.position(self.ticks(clock)))

    def with_step(self, clock: Clock) -> Clock:
        gaps = self.gaps(clock)
        return replace(clock, step=_usual_gap(gaps)) if len(gaps) else clock

    def share_of_single_steps(self, clock: Clock) -> float:
        """Gives the share of gaps that are one step, or 0 unless each time has its own step."""
        ticks = self.ticks(clock)
        opens = np.diff(self.unit, prepend=-1) != 0
        steps, on_grid = clock.steps(ticks[opens][opens.cumsum() - 1], ticks)
        gaps = self.differences(steps)
        if not on_grid.all() or len(gaps) < len(self.differences(pd.Index(self.times).asi8)):
            return 0.0
        return float(np.mean(gaps == 1))


def _plain_clock(rows: _Sorted, days: Clock) -> Clock:
    """Gives a clock with a fixed step, or of months. `days` has the usual gap on the wall clock."""
    if days.step % DAY:
        return rows.with_step(Clock("elapsed", 1))
    months = Clock("months", 1, zone=days.zone)
    if days.step >= 28 * DAY and len(rows.gaps(months)):
        dates = pd.DatetimeIndex(rows.ticks(days).astype("M8[us]"))
        if dates.is_month_end.all():
            return rows.with_step(replace(months, kind="month ends"))
        if (rows.gaps(days) % days.step).any() or not len(rows.differences(dates.day.to_numpy())):
            return rows.with_step(months)
    return days


def _special_clocks(rows: _Sorted, days: Clock) -> Iterator[Clock]:
    ticks = rows.ticks(days)
    if days.step % DAY == 0 and (closed := closed_weekdays(ticks, rows.unit)):
        working = rows.with_step(replace(days, closed=closed))
        if working.step % DAY == 0:
            yield with_holidays(working, ticks, rows.unit)
    yield rows.with_step(Clock("year weeks", 1))
    for within in reversed(MONTHS_IN):
        months = rows.with_step(Clock("months", 1, zone=days.zone, within=within))
        # Visits every five weeks also fall in different months, but drift through them.
        drift = np.median(rows.gaps(days)) / (months.step * _MONTH) - 1
        if abs(drift) < _DRIFT or rows.share_of_single_steps(months) == 1:
            yield months


def _is_regular(clock: Clock, rows: _Sorted) -> bool:
    """Tells whether rows fill the grid. Any times lie on some fine grid, but a nearly empty one."""
    return clock.kind.startswith("month") or np.median(rows.gaps(clock)) <= 4 * clock.step


def infer_clock(times: Times, unit: np.ndarray) -> Clock:
    """Finds the plainest clock that fits, or else the likeliest, so that a row can be blamed. If no
    unit has two times, a step is one number, microsecond or day."""
    if isinstance(times, np.ndarray) or are_years(times):
        clock = Clock("number", 1)
    elif isinstance(times, pd.TimedeltaIndex):
        clock = Clock("elapsed", 1)
    else:
        clock = Clock("days", DAY, zone=local_zone(times))
    order = np.lexsort((clock.ticks(times, ""), unit))
    rows = _Sorted(times[order], unit[order])
    if not len(gaps := rows.gaps(clock)):
        return clock
    clock = replace(clock, step=_usual_gap(gaps))
    if clock.kind == "days":
        plain = _plain_clock(rows, clock)
        share = rows.share_of_single_steps(plain) if _is_regular(plain, rows) else 0
        if not share or (share < 1 and plain.step == DAY):  # whose gaps may be weekends
            special = max(_special_clocks(rows, clock), key=rows.share_of_single_steps)
            if rows.share_of_single_steps(special) >= _MOSTLY:
                return special
        clock = plain
    if clock.kind == "number" or _is_regular(clock, rows):
        return clock
    gaps = rows.gaps(clock)
    raise InputError(
        f"the times are irregular: a unit's rows are anything from "
        f"{pd.Timedelta(gaps.min(), 'us')} to {pd.Timedelta(gaps.max(), 'us')} apart; fit with "
        'every="1h", or another step, to bin them'
    )
