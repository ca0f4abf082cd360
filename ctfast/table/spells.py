"""Expands spells, which are rows with a start and a stop, to a row for each period.

A unit's periods begin at its first start. A period has the treatments and covariates of the spell
in force at its beginning, and the outcomes and events of those that stop within it or at its end.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from ctfast.base import limits
from ctfast.base.errors import InputError
from ctfast.nn.series import ranges
from ctfast.table import cells
from ctfast.table.binning import merged_values
from ctfast.table.clock import Clock
from ctfast.table.records import Timeline
from ctfast.table.roles import Roles
from ctfast.table.rows import Rows, spell
from ctfast.table.times import read_times, typed_times

Known = Callable[[pd.Index], Timeline]  # some units so far, with a length of 0 if they are new
_DECIMALS = 9  # so that a rounding error at a period's end does not open another period


def _ends(rows: Rows, roles: Roles, clock: Clock) -> tuple[np.ndarray, np.ndarray]:
    """Each spell's start and stop, as ticks. Numbers keep their fractions."""
    assert roles.stop is not None
    column = typed_times(rows.columns[roles.stop])
    stops = read_times(column, roles.stop, roles.date_format, rows.where, rounded_up=True)
    start = clock.ticks(rows.times, f"the column {roles.time!r}")
    stop = clock.ticks(stops, f"the column {roles.stop!r}")
    if clock.kind != "number":
        return start, stop
    start, stop = (cells.numbers(rows.columns[x], x, rows.where) for x in (roles.time, roles.stop))
    return start.round(_DECIMALS), stop.round(_DECIMALS)


def _check(
    rows: Rows, roles: Roles, order: np.ndarray, start: np.ndarray, stop: np.ndarray
) -> None:
    """`start` and `stop` are in that `order` of the rows."""
    if (empty := stop <= start).any():
        raise InputError(
            f"the row {rows.where(int(order[empty.argmax()]))} does not stop after it starts; "
            f"make {roles.stop!r} later than {roles.time!r}"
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


def _first_starts(rows: Rows, earliest: np.ndarray, known: Known | None) -> np.ndarray:
    """Where each unit's periods begin: at its `earliest` start here, unless it is already known."""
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
    """How many periods from `first` begin before each tick."""
    ticks = np.ceil(ticks).astype(np.int64) if ticks.dtype.kind == "f" else ticks
    steps, on_grid = clock.steps(first, ticks)
    return steps + (~on_grid & (clock.after(first, steps) < ticks))


def expanded(rows: Rows, roles: Roles, clock: Clock, known: Known | None = None) -> Rows:
    """Units that are `known` go on with the periods that they have."""
    start, stop = _ends(rows, roles, clock)
    order = np.lexsort((start, rows.unit))
    start = start[order]
    stop = stop[order]
    unit = rows.unit[order]
    _check(rows, roles, order, start, stop)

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
        if name in roles.results:
            column = np.where(stops, column, 0 if name in roles.endings else np.nan)
        elif name not in roles.static:
            column = np.where(in_force, column, np.nan)
        values[name] = merged_values(column, opens.cumsum() - 1, name, roles)
    unit = unit[source][opens]
    times = clock.times(clock.after(first[unit], period[opens]), rows.times.dtype)
    return replace(rows, unit=unit, times=times, values=values)
