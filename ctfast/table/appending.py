"""Joins new rows to histories of which only the last step is still at hand."""

from dataclasses import dataclass, replace

import numpy as np

from ctfast.base.errors import InputError
from ctfast.table import records as placing
from ctfast.table.clock import Clock
from ctfast.table.holidays import with_holidays
from ctfast.table.records import Records, Timeline, carried_forward
from ctfast.table.rows import Rows
from ctfast.table.schema import Schema
from ctfast.table.steps import as_steps
from ctfast.table.units import together


@dataclass(frozen=True)
class Ends:
    """All that the next rows of some histories depend on."""

    timeline: Timeline
    values: dict[str, np.ndarray]  # per unit: what each column stood at on its last step
    pending: dict[str, np.ndarray]  # per unit: its last row's results, if they follow that step
    undecided: dict[str, np.ndarray]  # per unit: whether a treatment or such a result may yet come
    before: dict[str, np.ndarray]  # per unit: each treatment just before its last step

    @staticmethod
    def of(as_given: Records, records: Records, schema: Schema) -> "Ends":
        """From the same rows as the table has them, and as steps."""
        roles = schema.roles
        timeline = records.timeline
        last = timeline.last
        values = {
            name: carried_forward(x, timeline.starts)[last] for name, x in records.values.items()
        }
        given = dict(zip(schema.roles.treatments, schema.given(records), strict=True))
        values |= {name: x[last] for name, x in given.items()}
        undecided = {
            name: np.isnan(records.values[name][last]) & (not schema.roles.same_row)
            for name in given
        }
        before = {name: x[last] for name, x in zip(given, schema.before(records), strict=True)}
        pending = {name: as_given.values[name][last] for name in roles.results if roles.within_row}
        # The next spell may still stop within the last period.
        undecided |= {name: np.isnan(x) | (roles.stop is not None) for name, x in pending.items()}
        return Ends(timeline, values | records.static, pending, undecided, before)


@dataclass(frozen=True)
class Continuation:
    """New rows as records, and how their units relate to those that were there before."""

    records: Records  # as steps; a known unit starts with its last step again
    known: np.ndarray  # per unit of the records
    unit: np.ndarray  # per unit of the records, its index in `ends`
    moved: np.ndarray  # per unit that was there before, its index in `ends`
    ends: Ends  # of all units, afterwards


def _with_new_holidays(old: Timeline, rows: Rows, unit: np.ndarray, ticks: np.ndarray) -> Clock:
    """Those between the old rows and the new. `unit` is each new one's index in `old`, or -1."""
    last = old.clock.after(old.first, old.lengths - 1)
    known = np.flatnonzero(unit >= 0)
    joined = np.append(ticks, last[unit[known]])
    return with_holidays(old.clock, joined, np.append(rows.unit, known), int(last.max()))


def continue_with(ends: Ends, rows: Rows, schema: Schema) -> Continuation:
    """A unit's last row may come again, to supply what was not known at the time."""
    old = ends.timeline
    unit = old.find(rows.units)
    known = unit >= 0
    time = schema.roles.time
    if old.has_quarters and schema.roles.every is None:
        ticks = old.read_ticks(rows.columns[time], time, schema.roles, rows.where)
    else:
        ticks = old.ticks(rows.times, f"the column {time!r}")
    if placing.may_have_holidays(old.clock, schema.roles):
        old = replace(old, clock=_with_new_holidays(old, rows, unit, ticks))
    first = np.where(known, old.first[unit], placing.first_ticks(rows, ticks))
    offset = np.where(known, old.lengths[unit] - 1, 0)
    steps = placing.steps_of(rows, old.clock, first, ticks) - offset[rows.unit]
    again = known[rows.unit] & (steps == 0)
    undecided = np.any([x[unit] for x in ends.undecided.values()], axis=0)
    if (late := (steps < 0) | (again & ~undecided[rows.unit])).any():
        raise InputError(
            f"the row {rows.where(int(late.argmax()))} is not later than the rows that were "
            "already read; append only new rows, or start again from the corrected history"
        )

    lengths = placing.grid_lengths(rows, steps, old.clock)
    timeline = replace(old, units=rows.units, first=old.clock.after(first, offset), lengths=lengths)
    values = placing.scatter(rows, steps, timeline)
    heads = timeline.starts[known]
    for name, column in values.items():
        before = ends.pending.get(name, ends.values[name])[unit[known]]
        given = column[heads]
        awaited = name in ends.undecided and ends.undecided[name][unit[known]]
        supplied = awaited & ~np.isnan(given)
        if name in schema.roles.endings:
            supplied &= before != 1
        if name in schema.roles.static:
            given = np.where(np.isnan(before), np.nan, given)  # only a first row's value counts
        if (differs := ~np.isnan(given) & (given != before) & ~supplied).any():
            later = "treatment or outcome" if schema.roles.within_row else "treatment"
            raise InputError(
                f"the column {name!r} {timeline.where(int(heads[differs.argmax()]))} differs from "
                f"what was already read; only a missing {later} can be supplied later"
            )
        column[heads] = np.where(supplied, given, before)
    as_given = placing.split_off_static(values, timeline, schema.roles)
    records = as_steps(as_given, schema.roles, lengths)
    for name in schema.roles.outcomes:
        records.values[name][heads] = ends.values[name][unit[known]]

    units = old.units
    place = np.arange(len(units))
    if not known.all():
        units, place = together(units, rows.units[~known], schema.roles)
    moved = place[: len(old.units)]
    mine = place[np.where(known, unit, len(old.units) + np.cumsum(~known) - 1)]

    def merged(before: np.ndarray, now: np.ndarray) -> np.ndarray:
        joined = np.empty(len(units), before.dtype)
        joined[moved] = before
        joined[mine] = now
        return joined

    latest = Ends.of(as_given, records, schema)
    unmoved = known & (lengths == 1)
    for name, x in latest.before.items():
        x[unmoved] = ends.before[name][unit[unmoved]]
    all_lengths = merged(old.lengths, offset + lengths)
    after = Ends(
        replace(old, units=units, first=merged(old.first, first), lengths=all_lengths),
        {name: merged(x, latest.values[name]) for name, x in ends.values.items()},
        {name: merged(x, latest.pending[name]) for name, x in ends.pending.items()},
        {name: merged(x, latest.undecided[name]) for name, x in ends.undecided.items()},
        {name: merged(x, latest.before[name]) for name, x in ends.before.items()},
    )
    return Continuation(records, known, mine, moved, after)
