"""Makes a row for each period, from irregular rows or from spells with a start and a stop.

An irregular row goes to the first grid time at or after its own. With spells, a unit's periods
begin at its first start. A period has the treatments and covariates of the spell in force at its
beginning, and the outcomes and events of those that stop within it or at its end. A unit's last
period may be seen only in part.
"""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from ctfast.base import limits
from ctfast.base.errors import InputError, warn
from ctfast.data import cells
from ctfast.data.table.panel import Timeline
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import ParsedRows, is_binary, spell
from ctfast.data.time.calendars import local_zone
from ctfast.data.time.clock import DAY, MONTHS_IN, Clock, are_years
from ctfast.data.time.times import Times, as_numbers, duration, read_times, typed_times
from ctfast.engine.nn.batches import ranges

_MONDAY = 4 * DAY  # the first of 1970
Known = Callable[[pd.Index], Timeline]  # some units so far, with a length of 0 if they are new
_INCLUSIVE = "If each stop is inclusive, the last day or number in its spell, add one to them all"
_DECIMALS = 9  # so that a rounding error at a period's end does not open another period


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


def bin_clock(rows: ParsedRows) -> Clock:
    """Gives the clock that `every` names. Bins of several days end where most rows lie, if they
    agree. Other weeks end on Mondays."""
    roles = rows.roles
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
    """Gives the bins' ends in the given form, but as dates if one is in the middle of a period."""
    times = clock.times(ticks, given.dtype)
    if isinstance(given, pd.PeriodIndex) and (clock.ticks(times, "") != ticks).any():
        return clock.times(ticks, np.dtype("M8[us]"))
    return times


def _merged(column: np.ndarray, bins: np.ndarray, name: str, roles: Roles) -> np.ndarray:
    """Gives each bin's last value, but a summed treatment adds up, and what happened stays."""
    grouped = pd.Series(column).groupby(bins)
    if name in roles.summed:
        return grouped.sum(min_count=1).to_numpy(copy=True)
    stays = name in roles.endings or name in roles.recurrent
    return (grouped.max() if stays else grouped.last()).to_numpy(copy=True)


def _binned(rows: ParsedRows, clock: Clock) -> ParsedRows:
    """Merges the rows within each bin into one."""
    roles = rows.roles
    if isinstance(rows.times, np.ndarray):  # they were rounded up, so their fractions break ties
        fractions = cells.numbers(rows.columns[roles.time], roles.time, rows.where)
        order = np.lexsort((fractions, rows.times, rows.unit))
    else:
        order = np.lexsort((rows.times.asi8, rows.unit))
    unit = rows.unit[order]
    ticks = clock.ceiling(clock.ticks(rows.times[order], f"the column {roles.time!r}"))
    opens = np.append(True, (unit[1:] != unit[:-1]) | (ticks[1:] != ticks[:-1]))
    bins = opens.cumsum() - 1
    times = _bin_times(clock, ticks[opens], rows.times)
    result = replace(rows, unit=unit[opens], times=times, values={}, files=None)
    for name, column in rows.values.items():
        column = column[order]
        if name in roles.summed and name in rows.levels and rows.levels[name] != ("0", "1"):
            raise InputError(f"summed names {name!r}, which is categorical")
        result.values[name] = kept = _merged(column, bins, name, roles)
        if name in roles.summed and name in rows.levels and (kept > 1).any():
            raise InputError(
                f"the treatment {name!r} was 0 or 1 in training, but its sum is "
                f"{np.nanmax(kept):g} {result.where(int(np.nanargmax(kept)))}"
            )
        replaced = np.abs(column - kept[bins]) > 0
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


def _sorted_spells(rows: ParsedRows, clock: Clock) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives the rows' order by unit and start, and in that order their starts and stops as ticks.
    Numbers keep their fractions. It refuses spells that are empty, overlap or follow an ending."""
    roles = rows.roles
    assert roles.stop is not None
    column = typed_times(rows.columns[roles.stop])
    stops = read_times(column, roles.stop, roles.date_format, rows.where, rounded_up=True)
    start = clock.ticks(rows.times, f"the column {roles.time!r}")
    stop = clock.ticks(stops, f"the column {roles.stop!r}")
    if clock.kind == "number":
        start = cells.numbers(rows.columns[roles.time], roles.time, rows.where).round(_DECIMALS)
        stop = cells.numbers(rows.columns[roles.stop], roles.stop, rows.where).round(_DECIMALS)
    order = np.lexsort((start, rows.unit))
    start = start[order]
    stop = stop[order]
    if (empty := stop <= start).any():
        raise InputError(
            f"the row {rows.where(int(order[empty.argmax()]))} does not stop after it starts; "
            f"make {roles.stop!r} later than {roles.time!r}. {_INCLUSIVE}"
        )
    continues = np.diff(rows.unit[order]) == 0
    if (overlaps := continues & (start[1:] < stop[:-1])).any():
        raise InputError(
            f"the row {rows.where(int(order[overlaps.argmax() + 1]))} starts before the one before "
            "it stops; a unit's rows must not overlap"
        )
    for name in roles.endings:
        if (followed := continues & (rows.values[name][order[:-1]] == 1)).any():
            raise InputError(
                f"{name!r} is 1 on the row {rows.where(int(order[followed.argmax()]))}, which ends "
                "that unit, but it has later rows; mark only the row at whose stop it happened"
            )
    return order, start, stop


def _first_starts(rows: ParsedRows, earliest: np.ndarray, known: Known | None) -> np.ndarray:
    """Gives the tick at which each unit's periods begin: its `earliest`, unless it is `known`."""
    if known:
        so_far = known(rows.units)
        earliest = np.where(so_far.lengths > 0, so_far.first, earliest)
    if (broken := earliest % 1 != 0).any():
        raise InputError(
            f"the unit {spell(rows.units[broken.argmax()])} first starts at "
            f"{earliest[broken.argmax()]:g}, but periods begin at whole numbers; count time from "
            "each unit's entry, or in a unit that makes those starts whole"
        )
    return earliest.astype(np.int64)


def _periods_before(clock: Clock, first: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    """Counts the periods from `first` that begin before each tick."""
    ticks = np.ceil(ticks).astype(np.int64) if ticks.dtype.kind == "f" else ticks
    steps, on_grid = clock.steps(first, ticks)
    return steps + (~on_grid & (clock.after(first, steps) < ticks))


def _expanded(rows: ParsedRows, clock: Clock, known: Known | None) -> ParsedRows:
    """Cuts spells into a row for each period. `known` units go on with the periods they have."""
    roles = rows.roles
    order, start, stop = _sorted_spells(rows, clock)
    unit = rows.unit[order]
    first = _first_starts(rows, start[np.flatnonzero(np.diff(unit, prepend=-1))], known)
    begin = _periods_before(clock, first[unit], start)
    end = _periods_before(clock, first[unit], stop)

    # A spell in which no period begins gets a row in the one that holds it, for its outcomes.
    counts = np.maximum(end - begin, 1)
    if counts.sum(dtype=float) > (most := limits.on_grid(limits.PERIODS)):
        raise InputError(
            f"these rows span {counts.sum(dtype=float):,.0f} periods of {clock}, past the limit of "
            f"{most:,}; look for a mistyped time, as on the row "
            f"{rows.where(int(order[counts.argmax()]))}, or give every a longer step"
        )
    source = np.repeat(np.arange(len(order)), counts)
    period = ranges(end - counts, counts)
    in_force = period >= begin[source]
    stops = period == end[source] - 1
    opens = np.append(True, (np.diff(unit[source]) != 0) | (np.diff(period) != 0))

    values = {}
    for name, column in rows.values.items():
        column = column[order][source]
        if name in roles.recurrent:  # it did not happen before the stop, unless that is unknown
            column = column * stops
        elif name in roles.results:
            column = np.where(stops, column, 0 if name in roles.endings else np.nan)
        elif name not in roles.static:
            column = np.where(in_force, column, np.nan)
        values[name] = _merged(column, opens.cumsum() - 1, name, roles)
    last = np.flatnonzero(np.diff(unit, append=-1))
    began, due = (clock.after(first, end[last] - k) for k in (1, 0))
    seen = ((stop[last] - began) / (due - began)).round(4).clip(1e-4, 1)
    unit = unit[source][opens]
    times = clock.times(clock.after(first[unit], period[opens]), rows.times.dtype)
    return replace(rows, unit=unit, times=times, values=values, files=None, last_seen=seen)


def in_periods(rows: ParsedRows, clock: Clock, known: Known | None = None) -> ParsedRows:
    """Gives a row for each period, from spells or irregular rows. Regular ones stay as they are."""
    roles = rows.roles
    if roles.every is None:
        return rows
    rows = _expanded(rows, clock, known) if roles.stop else _binned(rows, clock)
    if roles.time in roles.covariates and roles.time not in rows.levels:
        rows.values[roles.time] = as_numbers(rows.times)
    return rows


def learn_spells(rows: ParsedRows, clock: Clock) -> Roles:
    """Finds the outcomes that recur in a training table's spells, and refuses inclusive stops."""
    roles = rows.roles
    order, start, stop = _sorted_spells(rows, clock)
    continues = np.flatnonzero(np.diff(rows.unit[order]) == 0)
    gaps = start[continues + 1] - stop[continues]
    one = gaps == 1 if clock.kind == "number" else np.abs(gaps - DAY) <= clock.slack
    if 2 * one.sum() > len(gaps) and gaps.all():
        raise InputError(
            f"most spells start the day, or the number, after the last one stops, as "
            f"{rows.where(int(order[continues[one.argmax()] + 1]))}, which leaves gaps. "
            f"{_INCLUSIVE}"
        )
    binary = [name for name in roles.outcomes if is_binary(rows.values[name])]
    recurrent = [name for name in binary if (rows.values[name][order[continues]] == 1).any()]
    return replace(roles, recurrent=tuple(recurrent))
