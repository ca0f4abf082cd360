"""Joins a table's rows to histories of which only the last step is still at hand."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError
from ctfast.nn.series import carried_forward, ranges
from ctfast.table.cells import unit_key
from ctfast.table.ends import Calendar, EndLayout, Ends, Stay, has_offset
from ctfast.table.files import History
from ctfast.table.histories import Histories
from ctfast.table.holidays import with_holidays
from ctfast.table.records import (
    Records,
    Timeline,
    first_ticks,
    grid_lengths,
    may_have_holidays,
    scatter,
    split_off_static,
    steps_of,
)
from ctfast.table.rows import Rows
from ctfast.table.schema import Schema
from ctfast.table.steps import as_steps
from ctfast.table.units import labels_of


class Arrival(NamedTuple):
    """Some units after new rows. The `inputs` of each are those of its new steps alone."""

    calendar: Calendar
    stays: dict[str, Stay]  # by unit_key


def _ends(histories: Histories, as_given: Records) -> np.ndarray:
    """Lays out each unit's last step. `as_given` has the same rows as the table has them."""
    layout = EndLayout(histories.schema.roles)
    last = histories.timeline.last
    each = {x: carried_forward(y, histories.starts)[last] for x, y in histories.measured.items()}
    each |= histories.static
    carried = np.stack([each[name] for name in layout.names[0]], 1)
    row = np.stack([as_given.values[name][last] for name in layout.names[2]], 1)
    given = histories.schema.given(histories.records)[last]
    return layout.packed(carried, row, given, histories.before[last])


def _arrival(
    timeline: Timeline, steps: Histories, ends: np.ndarray, read: np.ndarray, latest: int
) -> Arrival:
    """`timeline` is of the whole histories, and `read` counts the `steps` that are not new."""
    counts = steps.lengths - read
    unit = np.arange(len(counts)).repeat(counts)
    inputs = np.split(steps.series.inputs(unit, ranges(read, counts)), np.cumsum(counts)[:-1])
    rows = (x.copy() for x in ends)  # so that each can be freed
    places = timeline.first.tolist(), timeline.lengths.tolist()
    stays = map(Stay, labels_of(timeline.units), *places, rows, inputs)
    last = timeline.clock.after(timeline.first, timeline.lengths - 1)
    calendar = Calendar(timeline.clock, timeline.form, max(latest, int(last.max())))
    return Arrival(calendar, {unit_key(stay.label): stay for stay in stays})


def first_rows(schema: Schema, table: History) -> Arrival:
    """Those of a state that has no unit."""
    as_given = schema.read(table)
    steps = Histories.of(schema, as_steps(as_given, schema.roles, as_given.timeline.lengths))
    read = np.zeros_like(steps.lengths)
    return _arrival(steps.timeline, steps, _ends(steps, as_given), read, np.iinfo(np.int64).min)


def _known(
    calendar: Calendar, stays: Mapping[str, Stay], units: pd.Index
) -> tuple[Timeline, list[Stay]]:
    """These units as they are so far, with a length of 0 for a new one; and the known ones."""
    found = [stays.get(unit_key(unit)) for unit in units.tolist()]
    first, lengths = np.array([(x.first, x.length) if x else (0, 0) for x in found]).T
    timeline = Timeline(calendar.clock, units, first, lengths, calendar.form)
    return timeline, [x for x in found if x]


def _with_new_holidays(old: Timeline, rows: Rows, ticks: np.ndarray, settled: int) -> Timeline:
    """Those between the old rows and the new."""
    known = np.flatnonzero(old.lengths)
    joined = np.append(ticks, old.clock.after(old.first[known], old.lengths[known] - 1))
    clock = with_holidays(old.clock, joined, np.append(rows.unit, known), settled)
    return replace(old, clock=clock)


def _fill_last_rows(
    values: dict[str, np.ndarray], ends: Ends, heads: np.ndarray, timeline: Timeline, schema: Schema
) -> None:
    """Writes the known units' last rows at `heads`. Such a row may have come again, to supply what
    was not known at the time."""
    roles = schema.roles
    for name, column in values.items():
        before = ends.pending.get(name, ends.values[name])
        given = column[heads]
        supplied = (ends.undecided.get(name, 0) == 1) & ~np.isnan(given)
        if name in roles.endings:
            supplied &= before != 1
        if name in roles.static:
            given = np.where(np.isnan(before), np.nan, given)  # only a first row's value counts
        if (differs := ~np.isnan(given) & (given != before) & ~supplied).any():
            later = "treatment or outcome" if roles.within_row else "treatment"
            raise InputError(
                f"the column {name!r} {timeline.where(int(heads[differs.argmax()]))} differs from "
                f"what was already read; only a missing {later} can be supplied later. To correct "
                "a unit, replace its history"
            )
        column[heads] = np.where(supplied, given, before)


def later_rows(
    schema: Schema, calendar: Calendar, stays: Mapping[str, Stay], table: History
) -> Arrival:
    """Later rows of these `stays`, or rows of new units."""
    roles = schema.roles
    rows = schema.rows(table, lambda units: _known(calendar, stays, units)[0])
    old, earlier = _known(calendar, stays, rows.units)
    known = old.lengths > 0
    layout = EndLayout(roles)
    ends = layout.unpacked(np.array([x.end for x in earlier]).reshape(-1, layout.width))
    if old.has_quarters and roles.every is None:
        ticks = old.read_ticks(rows.columns[roles.time], roles.time, roles, rows.where)
    else:
        ticks = old.ticks(rows.times, f"the column {roles.time!r}")
    if may_have_holidays(old.clock, roles):
        old = _with_new_holidays(old, rows, ticks, calendar.latest)

    if has_offset(old.clock, old.form) and rows.times.dtype.kind == "M":
        old = replace(old, form=rows.times.dtype)

    # A known unit starts with its last step again.
    first = np.where(known, old.first, first_ticks(rows, ticks))
    offset = old.lengths - known
    step = steps_of(rows, old.clock, first, ticks) - offset[rows.unit]
    settled = known.copy()
    settled[known] = ~np.any(list(ends.undecided.values()), axis=0)
    if (late := (step < 0) | ((step == 0) & settled[rows.unit])).any():
        raise InputError(
            f"the row {rows.where(int(late.argmax()))} is not later than the rows that were "
            "already read; append only new rows, or replace that unit's history"
        )
    lengths = grid_lengths(rows, step, old.clock)
    timeline = replace(old, first=old.clock.after(first, offset), lengths=lengths)
    values = scatter(rows, step, timeline)
    heads = timeline.starts[known]
    _fill_last_rows(values, ends, heads, timeline, schema)
    as_given = split_off_static(values, timeline, roles)
    steps = as_steps(as_given, roles, lengths)
    for name in roles.outcomes:
        steps.values[name][heads] = ends.values[name]

    histories = Histories.of(schema, steps)
    after = _ends(histories, as_given)
    unmoved = known & (lengths == 1)
    for name, x in layout.unpacked(after).before.items():
        x[unmoved] = ends.before[name][unmoved[known]]
    whole = replace(old, first=first, lengths=offset + lengths)
    return _arrival(whole, histories, after, known.astype(np.int64), calendar.latest)
