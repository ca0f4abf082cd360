"""Bins irregular rows. Each goes to the first grid time at or after its own."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError
from ctfast.base.notices import warn
from ctfast.table import cells
from ctfast.table.calendars import local_zone
from ctfast.table.clock import DAY, MONTHS_IN, Clock, are_years
from ctfast.table.roles import Roles
from ctfast.table.rows import Levels, Rows
from ctfast.table.times import Times, duration

_MONDAY = 4 * DAY  # the first of 1970


def _named_clock(every: str | int) -> Clock:
    if isinstance(every, int):
        return Clock("number", every)
    if named := re.fullmatch(r"([1-9]\d{0,3})\s*(month|quarter|year)s?", every.strip().lower()):
        return Clock("months", int(named[1]) * MONTHS_IN[named[2]])
    step = duration(every) / pd.Timedelta(1, "us")
    if not step >= 1 or re.search(r"\d\s*M\b", every):  # "1M" could be a minute or a month
        raise InputError(
            'every must be a length of time such as "15min", "1h", "7D" or "1 month", or a '
            f"whole number where times are numbers, not {every!r}"
        )
    return Clock("elapsed" if step % DAY else "days", int(step))


def bin_clock(rows: Rows, roles: Roles) -> Clock:
    """Bins of several days end where most rows lie, if they agree. Other weeks end on Mondays."""
    assert roles.every is not None
    clock = _named_clock(roles.every)
    has_numbers = isinstance(rows.times, np.ndarray)
    if has_numbers != (clock.kind == "number") and not are_years(rows.times):
        held = "numbers" if has_numbers else "dates or durations"
        wanted = "a whole number" if has_numbers else 'a length of time, such as "30D"'
        raise InputError(
            f"every is {roles.every!r}, but the column {roles.time!r} holds {held}; give {wanted}"
        )
    if clock.kind == "days" and isinstance(rows.times, pd.TimedeltaIndex):
        return replace(clock, kind="elapsed")
    if clock.kind in ("days", "months"):
        clock = replace(clock, zone=local_zone(rows.times))
    if clock.kind != "days" or clock.step == DAY:
        return clock
    ticks = clock.ticks(rows.times, f"the column {roles.time!r}")
    for period in (clock.step, int(np.gcd(clock.step, 7 * DAY))):
        phases, counts = np.unique(ticks % period, return_counts=True)
        if period > DAY and 2 * counts.max() > len(ticks):
            return replace(clock, anchor=int(phases[counts.argmax()]))
    return clock if clock.step % (7 * DAY) else replace(clock, anchor=_MONDAY)


def _bin_times(clock: Clock, ticks: np.ndarray, given: Times) -> Times:
    """In the given form, but as dates where a bin ends in the middle of a period."""
    times = clock.times(ticks, given.dtype)
    if isinstance(given, pd.PeriodIndex) and (clock.ticks(times, "") != ticks).any():
        return clock.times(ticks, np.dtype("M8[us]"))
    return times


def _in_order(rows: Rows, roles: Roles) -> np.ndarray:
    if not isinstance(rows.times, np.ndarray):
        return np.lexsort((rows.times.asi8, rows.unit))
    fractions = cells.numbers(rows.columns[roles.time], roles.time, rows.where)
    return np.lexsort((fractions, rows.times, rows.unit))


def merged_values(column: np.ndarray, bins: np.ndarray, name: str, roles: Roles) -> np.ndarray:
    """Each bin's last value. But a treatment in `roles.summed` adds up, and an event stays."""
    grouped = pd.Series(column).groupby(bins)
    if name in roles.summed:
        return grouped.sum(min_count=1).to_numpy(copy=True)
    return (grouped.max() if name in roles.endings else grouped.last()).to_numpy(copy=True)


def binned(rows: Rows, roles: Roles, levels: Levels, clock: Clock) -> Rows:
    """A row for each bin that has any."""
    if roles.every is None:
        return rows
    order = _in_order(rows, roles)
    unit = rows.unit[order]
    ticks = clock.ceiling(clock.ticks(rows.times[order], f"the column {roles.time!r}"))
    opens = np.append(True, (unit[1:] != unit[:-1]) | (ticks[1:] != ticks[:-1]))
    bins = opens.cumsum() - 1
    times = _bin_times(clock, ticks[opens], rows.times)
    result = replace(rows, unit=unit[opens], times=times, values={})
    for name, column in rows.values.items():
        column = column[order]
        if name in roles.summed and name in levels and levels[name] != ("0", "1"):
            raise InputError(f"summed names {name!r}, which is categorical")
        result.values[name] = kept = merged_values(column, bins, name, roles)
        if name in roles.summed and name in levels and (kept > 1).any():
            raise InputError(
                f"the treatment {name!r} was 0 or 1 in training, but its sum is "
                f"{np.nanmax(kept):g} {result.where(int(np.nanargmax(kept)))}"
            )
        replaced = np.abs(column - result.values[name][bins]) > 0
        if name in roles.static and replaced.any():
            raise InputError(
                f"the static column {name!r} changes {rows.where(int(order[replaced.argmax()]))}; "
                "correct that cell, or name the column in covariates"
            )
        if name in roles.treatments and name not in roles.summed and replaced.any():
            warn(
                f"the treatment {name!r} changes within {len(np.unique(bins[replaced])):,} of "
                f"{len(kept):,} bins, which keep its last value; if it is an amount, name it in "
                "summed, and otherwise consider a shorter step"
            )
    return result
