"""Places rows on the time grid, unit after unit, and turns them into the network's steps.

A step holds outcomes, then covariates, and the treatment that follows both. Under within-row timing
a row's outcomes therefore belong to the next step, and its last row's to a step of their own.
An event column is 0 or 1 at each step, and NaN only at a unit's last, if it was censored there.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ctfast.base import limits
from ctfast.base.errors import InputError, listing, warn
from ctfast.data.cells import Where, unit_key
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import ParsedRows, spell
from ctfast.data.time.clock import Clock
from ctfast.data.time.times import Times, read_times, typed_times
from ctfast.engine.nn.batches import carried_forward, delayed, ranges, starts_of


@dataclass(frozen=True)
class Timeline:
    """Says which units there are, and at which times each has steps."""

    clock: Clock
    units: pd.Index
    first: np.ndarray  # per unit, the tick of step 0
    lengths: np.ndarray  # per unit, the number of steps
    form: Any  # the dtype of the times as given, which results have too
    shifts: pd.Series | None = None  # by unit and step, the microseconds of a row off the grid

    @cached_property
    def starts(self) -> np.ndarray:
        """Gives the position of each unit's step 0 in an array of all steps."""
        return starts_of(self.lengths)

    @property
    def last(self) -> np.ndarray:
        """Gives the position of each unit's last step in an array of all steps."""
        return self.starts + self.lengths - 1

    @cached_property
    def _keys(self) -> dict[str, int]:
        return {unit_key(unit): index for index, unit in enumerate(self.units.tolist())}

    def find(self, units: pd.Index) -> np.ndarray:
        """Gives each unit's index in this timeline, or -1."""
        return np.array([self._keys.get(unit_key(unit), -1) for unit in units.tolist()], np.int64)

    def ticks(self, times: Times, name: str) -> np.ndarray:
        """Gives the ticks of times that refer to these units, such as origins."""
        ticks = self.clock.ticks(times, name)
        if (self.form.kind == "m") != (times.dtype.kind == "m"):
            raise InputError(f"only one of {name} and the history has durations, and one has dates")
        zoned = [isinstance(x, pd.DatetimeTZDtype) for x in (self.form, times.dtype)]
        if self.clock.kind == "elapsed" and zoned[0] != zoned[1]:
            raise InputError(
                f"only one of {name} and the history has a time zone, so the times are ambiguous; "
                "give both a zone or a UTC offset, or neither"
            )
        return ticks

    @property
    def has_quarters(self) -> bool:
        return isinstance(getattr(self.form, "freq", None), pd.offsets.QuarterEnd)

    def read_ticks(self, column: pd.Series, name: str, roles: Roles, where: Where) -> np.ndarray:
        """Reads times as ticks. A quarter in text is one of the history's, which may be fiscal."""
        column = typed_times(column)
        if self.has_quarters and column.astype(str).str.fullmatch(r"\d{4}-?[Qq][1-4]").all():
            column = column.astype(str).astype(self.form)
        return self.ticks(read_times(column, name, roles.date_format, where), repr(name))

    def times(self, unit: np.ndarray, step: np.ndarray) -> Times:
        return self.clock.times(self.clock.after(self.first[unit], step), self.form)

    def shift(self, unit: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Gives how many microseconds later than these steps' times their rows were dated."""
        if self.shifts is None:
            return np.zeros_like(unit)
        return self.shifts.reindex(pd.MultiIndex.from_arrays([unit, step]), fill_value=0).to_numpy()

    def steps_at(self, unit: np.ndarray, ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives the step at each tick, and whether that unit's history has it."""
        steps, on_grid = self.clock.steps(self.first[unit], ticks)
        return steps, on_grid & (steps >= 0) & (steps < self.lengths[unit])

    def where(self, position: int) -> str:
        """Names a step by its position in an array of all steps."""
        unit = np.searchsorted(self.starts, [position], side="right") - 1
        time = self.times(unit, position - self.starts[unit])[0]
        return f"for unit {spell(self.units[unit[0]])} at time {time}"


@dataclass(frozen=True)
class Panel:
    timeline: Timeline
    values: dict[str, np.ndarray]  # per step; NaN where nothing was measured
    static: dict[str, np.ndarray]  # per unit
    last_seen: np.ndarray | None = None  # per unit of spells, the share seen of its last period

    def head(self, lengths: np.ndarray) -> "Panel":
        """Keeps each unit's first steps, of which there must be at least one."""
        if np.array_equal(lengths, self.timeline.lengths):
            return self
        kept = ranges(self.timeline.starts, lengths)
        values = {name: x[kept] for name, x in self.values.items()}
        return Panel(replace(self.timeline, lengths=lengths), values, self.static)


def first_ticks(rows: ParsedRows, ticks: np.ndarray) -> np.ndarray:
    first = np.full(len(rows.units), np.iinfo(np.int64).max)
    np.minimum.at(first, rows.unit, ticks)
    return first


def steps_of(rows: ParsedRows, clock: Clock, first: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    steps, on_grid = clock.steps(first[rows.unit], ticks)
    if on_grid.all():
        return steps
    row = rows.where(int(on_grid.argmin()))
    if clock.kind == "month ends":
        raise InputError(
            f"the row {row} is off the model's grid, which has a month's last day every {clock}"
        )
    if clock.closed or clock.holidays:
        raise InputError(
            f"the row {row} is off the model's grid, whose step is {clock}; correct that time, or "
            'fit with every="1D" to count all days'
        )
    example = 1 if clock.kind == "number" else "1h"
    raise InputError(
        f"the row {row} is not a whole number of steps of {clock} after that unit's first row; "
        f"correct that time, or fit with every={example!r} (or another step) to bin the times"
    )


def grid_lengths(rows: ParsedRows, steps: np.ndarray, clock: Clock) -> np.ndarray:
    lengths = np.zeros(len(rows.units), np.int64)
    np.maximum.at(lengths, rows.unit, steps + 1)
    most = limits.on_grid(max(limits.GRID_FLOOR, limits.GRID_GROWTH * len(steps)))
    if lengths.max() > limits.STEPS or lengths.sum() > most:
        raise InputError(
            f"the row {rows.where(int(steps.argmax()))} lies {steps.max():,} steps of {clock} "
            f"after that unit's first, and the {len(steps):,} rows would fill "
            f"{lengths.sum(dtype=float):,.0f} steps, past the limit of {most:,} in all or "
            f"{limits.STEPS:,} a unit; look for a mistyped time, or bin the times with every"
        )
    return lengths


def _with_shifts(rows: ParsedRows, steps: np.ndarray, timeline: Timeline) -> Timeline:
    """Notes the rows that only stand for their steps: those on any day of a month, and those that
    a clock change has moved."""
    clock = timeline.clock
    if not (isinstance(rows.times, pd.DatetimeIndex) and (clock.within or clock.slack)):
        return timeline
    on_grid = replace(timeline, form=rows.times.dtype).times(rows.unit, steps)
    shifts = rows.times.as_unit("us").asi8 - pd.Index(on_grid).as_unit("us").asi8
    off = shifts != 0
    found = pd.Series(shifts[off], [rows.unit[off], steps[off]]) if off.any() else None
    return replace(timeline, shifts=found)


def scatter(rows: ParsedRows, steps: np.ndarray, timeline: Timeline) -> Panel:
    """Puts every column on the grid, the static ones too, with NaN for absent rows."""
    timeline = _with_shifts(rows, steps, timeline)
    total = int(timeline.lengths.sum())
    positions = timeline.starts[rows.unit] + steps
    if len(positions) == total and (np.diff(positions) == 1).all():
        return Panel(timeline, dict(rows.values), {}, rows.last_seen)
    if (repeated := np.bincount(positions) > 1).any():
        row = int(np.argmax(repeated[positions]))
        raise InputError(
            f"there is more than one row {rows.where(row)}; keep one row for each unit and time"
        )
    placed = {name: np.full(total, np.nan) for name in rows.values}
    for name, values in rows.values.items():
        placed[name][positions] = values
    return Panel(timeline, placed, {}, rows.last_seen)


def split_off_static(panel: Panel, roles: Roles) -> Panel:
    """Moves the static columns aside, as of each unit's first row: nothing is filled backward."""
    timeline = panel.timeline
    static = {}
    for name in roles.static:
        carried = carried_forward(panel.values.pop(name), timeline.starts)
        before = delayed(carried, timeline.starts, np.nan)
        if (changed := (carried != before) & ~np.isnan(before)).any():
            raise InputError(
                f"the static column {name!r} changes {timeline.where(int(changed.argmax()))}; "
                "correct that cell, or name the column in covariates"
            )
        static[name] = carried[timeline.starts]
        last = carried[timeline.last]
        if late := np.count_nonzero(np.isnan(static[name]) & ~np.isnan(last)):
            warn(
                f"the static column {name!r} is empty on the first row of {late} units that have "
                "it later; it counts as missing for them, since nothing is filled backward"
            )
    return replace(panel, static=static)


def place(rows: ParsedRows, clock: Clock) -> Panel:
    """Puts the rows on the clock's grid. Nothing of the calendar is learned from them."""
    roles = rows.roles
    ticks = clock.ticks(rows.times, f"the column {roles.time!r}")
    first = first_ticks(rows, ticks)
    steps = steps_of(rows, clock, first, ticks)
    lengths = grid_lengths(rows, steps, clock)
    timeline = Timeline(clock, rows.units, first, lengths, rows.times.dtype)
    return split_off_static(scatter(rows, steps, timeline), roles)


def any_is_one(values: Mapping[str, np.ndarray], names: Iterable[str], count: int) -> np.ndarray:
    """Tells, for each of `count` positions, whether one of these columns is 1 there."""
    found = np.zeros(count, bool)
    for name in names:
        found |= values[name] == 1
    return found


def _blank(panel: Panel, names: tuple[str, ...], rows: np.ndarray) -> np.ndarray:
    """Marks the empty cells of these columns on these rows, as [names, rows]."""
    return np.array([np.isnan(panel.values[name][rows]) for name in names], ndmin=2)


def _check_endings(panel: Panel, roles: Roles, read: np.ndarray) -> None:
    """Refuses a second event or censoring, or a row after one, in a unit's first `read` steps."""
    timeline = panel.timeline
    rows = ranges(timeline.starts, read - roles.within_row)
    marked = np.array([panel.values[name][rows] == 1 for name in roles.endings])
    if (several := marked.sum(0) > 1).any():
        at = several.argmax()
        names = [name for name, mark in zip(roles.endings, marked[:, at], strict=True) if mark]
        raise InputError(
            f"{listing(names)} are each 1 {timeline.where(int(rows[at]))}, but a unit ends in only "
            "one way; keep the one that came first"
        )
    last = timeline.starts + np.minimum(read, timeline.lengths) - 1
    followed = marked.any(0) & (rows < np.repeat(last, read - roles.within_row))
    if followed.any():
        at = followed.argmax()
        raise InputError(
            f"{roles.endings[marked[:, at].argmax()]!r} is 1 {timeline.where(int(rows[at]))}, "
            "which ends that unit, but it has later rows; delete them or, if it can happen again, "
            "name the column in outcomes"
        )


def _with_known_events(panel: Panel, roles: Roles) -> Panel:
    """Makes a blank event 0 if the unit went on, or had another event. Otherwise nothing is known
    of that period's events, and if the unit was censored in it, nothing of its outcomes either."""
    timeline = panel.timeline
    values = dict(panel.values)
    count = int(timeline.lengths.sum())
    censored = any_is_one(values, roles.hiding, count)
    unknown = np.zeros(count, bool)
    if roles.events:
        unknown[timeline.last] = _blank(panel, roles.events, timeline.last).any(0)
        unknown &= ~any_is_one(values, roles.events, count)
    for name in roles.events:
        values[name] = np.where(unknown, np.nan, np.nan_to_num(values[name]))
    for name in roles.outcomes:
        values[name] = np.where(censored, np.nan, values[name])
    return replace(panel, values=values)


def step_counts(panel: Panel, roles: Roles) -> np.ndarray:
    """Counts each unit's steps. Under within-row timing its last row brings a further step, if it
    tells of an outcome, or has its treatments and was measured."""
    timeline = panel.timeline
    if not roles.within_row:
        return timeline.lengths
    last = timeline.last
    last_rows = {name: panel.values[name][last] for name in roles.hiding}
    censored = any_is_one(last_rows, roles.hiding, len(last))
    tells = ~_blank(panel, roles.outcomes, last).all(0) & ~censored
    treated = ~_blank(panel, roles.treatments, last).any(0)
    if roles.covariates:
        treated &= ~_blank(panel, roles.covariates, last).all(0)
    return timeline.lengths + (tells | treated)


def _lagged(panel: Panel, roles: Roles, lengths: np.ndarray) -> Panel:
    """Moves the outcomes a step later. Each of `lengths` is its unit's own, or one more."""
    timeline = replace(panel.timeline, lengths=lengths)
    positions = ranges(timeline.starts, panel.timeline.lengths)
    values = {}
    for name, column in panel.values.items():
        values[name] = np.full(lengths.sum(), np.nan)
        values[name][positions] = column
    for name in roles.results:
        values[name] = delayed(values[name], timeline.starts, np.nan)
    return Panel(timeline, values, panel.static)


def as_steps(panel: Panel, roles: Roles, most: np.ndarray | None = None) -> Panel:
    """Gives all of each unit's steps, or its first `most`. What follows those is not checked."""
    lengths = step_counts(panel, roles)
    if most is not None:
        lengths = np.minimum(lengths, most)
    seen = panel.last_seen
    if seen is not None:  # it concerns only the step that holds the last period's outcomes
        seen = np.where(lengths > panel.timeline.lengths, seen, 1)
    if roles.endings:
        _check_endings(panel, roles, lengths)
        panel = _with_known_events(panel, roles)
    panel = panel.head(np.minimum(lengths, panel.timeline.lengths))
    if roles.within_row:
        panel = _lagged(panel, roles, lengths)
    for name in roles.events:
        first = panel.timeline.starts
        panel.values[name][first] = np.nan_to_num(panel.values[name][first])
    if seen is not None:
        # A 0 in part of a period would lower the chance, and keeping only a 1 would raise it.
        for name in roles.recurrent:
            panel.values[name][panel.timeline.last[seen < 1]] = np.nan
    return replace(panel, last_seen=seen)


def censored_steps(steps: Panel, roles: Roles) -> np.ndarray:
    """Marks the steps at which a unit was no longer seen, so that its outcomes are not known."""
    censored = any_is_one(steps.values, roles.hiding, int(steps.timeline.lengths.sum()))
    return censored | np.isnan(steps.values[roles.events[0]]) if roles.events else censored


def closing_steps(steps: Panel, roles: Roles, final: Iterable[str]) -> np.ndarray:
    """Marks the steps from which no future goes on: the unit had a `final` outcome or was censored,
    or the step has only the outcomes of a last row. Their covariates teach nothing."""
    timeline = steps.timeline
    closing = censored_steps(steps, roles)
    closing |= any_is_one(steps.values, final, len(closing))
    if roles.within_row and roles.covariates:
        closing[timeline.last] |= _blank(steps, roles.covariates, timeline.last).all(0)
    return closing
