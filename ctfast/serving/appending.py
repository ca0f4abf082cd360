"""Joins a table's further rows to histories of which only the last step is still at hand."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import timezone
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError
from ctfast.data.cells import unit_key
from ctfast.data.files import History
from ctfast.data.table import panel
from ctfast.data.table.panel import Panel, Timeline, as_steps
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import labels_of
from ctfast.data.table.schema import Histories, Schema
from ctfast.data.time.clock import Clock
from ctfast.engine.nn.batches import carried_forward, ranges
from ctfast.stored.state_file import Calendar, UnitRecord, Update


class LastValues(NamedTuple):
    """Holds units' last steps. Each field maps a column to an array with a cell for each unit."""

    values: dict[str, np.ndarray]  # what each column stood at on the last step
    pending: dict[str, np.ndarray]  # the last row's results, if they follow that step
    undecided: dict[str, np.ndarray]  # 1 where a treatment or such a result may yet come
    before: dict[str, np.ndarray]  # each treatment just before the last step


class LastValuesLayout:
    """Says where the cells of LastValues lie, in one row of numbers for each unit."""

    def __init__(self, roles: Roles) -> None:
        pending = roles.results if roles.within_row else ()
        self.columns = (*roles.treatments, *roles.results, *roles.covariates, *roles.static)
        self.outcomes = slice(len(roles.treatments), len(roles.treatments + roles.outcomes))
        self.awaited = (*roles.treatments, *pending)
        self._names = [self.columns, pending, self.awaited, roles.treatments]  # of each field
        self.width = sum(map(len, self._names))
        # An awaited cell may still be supplied if it is blank. Some may be in any case, since the
        # next spell can stop within the last period.
        is_result = np.arange(len(self.awaited)) >= len(roles.treatments)
        self._if_blank = is_result | (not roles.same_row)
        self._in_any_case = is_result & (roles.stop is not None)

    def packed(
        self, carried: np.ndarray, row: np.ndarray, given: np.ndarray, before: np.ndarray
    ) -> np.ndarray:
        """Lays out units' last steps, from arrays of [units, columns].

        `carried` holds each column as last measured, and `row` the table's last row as it came.
        `given` and `before` hold the treatments after and before the step, with their gaps filled.
        """
        count = given.shape[-1]
        awaited = row[..., : len(self.awaited)]
        undecided = (np.isnan(awaited) & self._if_blank) | self._in_any_case
        parts = given, carried[..., count:], awaited[..., count:], undecided, before
        return np.concatenate(parts, -1)

    def unpacked(self, rows: np.ndarray) -> LastValues:
        columns = iter(rows.T)
        return LastValues._make(dict(zip(names, columns, strict=False)) for names in self._names)


def has_offset(clock: Clock, form: Any) -> bool:
    """Tells whether wall-clock times came with a fixed UTC offset, which a clock change ends."""
    return clock.kind != "elapsed" and isinstance(getattr(form, "tz", None), timezone)


def _last_values(histories: Histories, as_given: Panel) -> np.ndarray:
    """Lays out each unit's last step. `as_given` has the same rows as the table has them."""
    layout = LastValuesLayout(histories.schema.roles)
    last = histories.timeline.last
    each = {x: carried_forward(y, histories.starts)[last] for x, y in histories.measured.items()}
    each |= histories.static
    carried = np.stack([each[name] for name in layout.columns], 1)
    row = np.stack([as_given.values[name][last] for name in layout.awaited], 1)
    given = histories.schema.given(histories.panel)[last]
    return layout.packed(carried, row, given, histories.before[last])


def _update(
    timeline: Timeline, steps: Histories, last_values: np.ndarray, read: np.ndarray
) -> Update:
    """Makes the units' records. `timeline` covers whole histories; `read` counts old `steps`."""
    counts = steps.lengths - read
    unit = np.arange(len(counts)).repeat(counts)
    inputs = np.split(steps.encoded.inputs(unit, ranges(read, counts)), np.cumsum(counts)[:-1])
    rows = (x.copy() for x in last_values)  # so that each can be freed
    spans = timeline.first.tolist(), timeline.lengths.tolist()
    shifts = steps.timeline.shift(np.arange(len(counts)), steps.lengths - 1).tolist()
    records = map(UnitRecord, labels_of(timeline.units), *spans, rows, inputs, shifts)
    calendar = Calendar(timeline.clock, timeline.form)
    return Update(calendar, {unit_key(record.label): record for record in records})


def first_rows(schema: Schema, table: History) -> Update:
    """Reads the rows of a state that has no unit yet."""
    as_given = schema.read(table)
    steps = Histories.of(schema, as_steps(as_given, schema.roles, as_given.timeline.lengths))
    read = np.zeros_like(steps.lengths)
    last_values = _last_values(steps, as_given)
    return _update(steps.timeline, steps, last_values, read)


def _known(
    calendar: Calendar, records: Mapping[str, UnitRecord], units: pd.Index
) -> tuple[Timeline, list[UnitRecord]]:
    """Gives these units' timeline so far, where a new one has length 0, and the known records."""
    found = [records.get(unit_key(unit)) for unit in units.tolist()]
    first, lengths = np.array([(x.first, x.length) if x else (0, 0) for x in found]).T
    timeline = Timeline(calendar.clock, units, first, lengths, calendar.form)
    return timeline, [x for x in found if x]


def _fill_last_rows(rows: Panel, last_values: LastValues, heads: np.ndarray, roles: Roles) -> None:
    """Writes the known units' last rows at `heads`. Such a row may have come again, to supply what
    was not known at the time."""
    for name, column in rows.values.items():
        before = last_values.pending.get(name, last_values.values[name])
        given = column[heads]
        if name in roles.recurrent:  # a later 0 in the period does not erase a 1
            given = np.fmax(given, before)
        supplied = (last_values.undecided.get(name, 0) == 1) & ~np.isnan(given)
        if name in roles.endings:
            supplied &= before != 1
        if name in roles.static:
            given = np.where(np.isnan(before), np.nan, given)  # only a first row's value counts
        if (differs := ~np.isnan(given) & (given != before) & ~supplied).any():
            later = "treatment or outcome" if roles.within_row else "treatment"
            raise InputError(
                f"the column {name!r} {rows.timeline.where(int(heads[differs.argmax()]))} differs "
                f"from what was already read; only a missing {later} can be supplied later. To "
                "correct a unit, replace its history"
            )
        column[heads] = np.where(supplied, given, before)


def later_rows(
    schema: Schema, calendar: Calendar, records: Mapping[str, UnitRecord], table: History
) -> Update:
    """Reads later rows of the units in `records`, or rows of new units."""
    roles = schema.roles
    rows = schema.rows(table, lambda units: _known(calendar, records, units)[0])
    old, earlier = _known(calendar, records, rows.units)
    known = old.lengths > 0
    layout = LastValuesLayout(roles)
    last_values = layout.unpacked(np.array([x.last_row for x in earlier]).reshape(-1, layout.width))
    if old.has_quarters and roles.every is None:
        ticks = old.read_ticks(rows.columns[roles.time], roles.time, roles, rows.where)
    else:
        ticks = old.ticks(rows.times, f"the column {roles.time!r}")
    if has_offset(old.clock, old.form) and rows.times.dtype.kind == "M":
        old = replace(old, form=rows.times.dtype)

    # A known unit starts with its last step again.
    first = np.where(known, old.first, panel.first_ticks(rows, ticks))
    offset = old.lengths - known
    step = panel.steps_of(rows, old.clock, first, ticks) - offset[rows.unit]
    settled = known.copy()
    settled[known] = ~np.any(list(last_values.undecided.values()), axis=0)
    if (late := (step < 0) | ((step == 0) & settled[rows.unit])).any():
        raise InputError(
            f"the row {rows.where(int(late.argmax()))} is not later than the rows that were "
            "already read; append only new rows, or replace that unit's history"
        )
    lengths = panel.grid_lengths(rows, step, old.clock)
    timeline = replace(old, first=old.clock.after(first, offset), lengths=lengths)
    placed = panel.scatter(rows, step, timeline)
    heads = timeline.starts[known]
    _fill_last_rows(placed, last_values, heads, roles)
    as_given = panel.split_off_static(placed, roles)
    steps = as_steps(as_given, roles, lengths)
    for name in roles.outcomes:
        steps.values[name][heads] = last_values.values[name]

    histories = Histories.of(schema, steps)
    after = _last_values(histories, as_given)
    unmoved = known & (lengths == 1)
    for name, x in layout.unpacked(after).before.items():
        x[unmoved] = last_values.before[name][unmoved[known]]
    whole = replace(old, first=first, lengths=offset + lengths)
    return _update(whole, histories, after, known.astype(np.int64))
