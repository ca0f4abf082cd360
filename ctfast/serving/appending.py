"""Joins further rows to histories of which only the last step is still at hand.

`later_rows` takes any table. `NextRows` must equal it, and takes only the usual rows: dicts for
known units' next steps, whose cells need no filling, warning or error. It does without pandas,
which would take the time of ten predictions.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from functools import lru_cache
from itertools import accumulate, pairwise, repeat
from math import isnan
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError
from ctfast.data.cells import level_coder, unit_key
from ctfast.data.files import History
from ctfast.data.table import panel
from ctfast.data.table.panel import Panel, Timeline, as_steps
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import labels_of
from ctfast.data.table.schema import Histories, Schema
from ctfast.data.time.clock import Clock
from ctfast.engine.nn.batches import carried_forward, ranges
from ctfast.stored.state_file import Calendar, UnitRecord, Update

_NUMBERS = {int, float, bool, type(None), np.float64, np.int64}
_LABELS = {*_NUMBERS, str, np.str_}
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d)?(Z|[+-]\d\d:\d\d)?)?", re.ASCII)
_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)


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
        self.awaited = (*roles.treatments, *pending)
        self._names = [self.columns, pending, self.awaited, roles.treatments]  # of each field
        edges = [0, *accumulate(map(len, self._names))]
        self.slices = [slice(*x) for x in pairwise(edges)]  # of each field
        self.width = edges[-1]
        # An awaited cell may still be supplied if it is blank. Some may be in any case, since the
        # next spell can stop within the last period.
        is_result = np.arange(len(self.awaited)) >= len(roles.treatments)
        self._if_blank = is_result | (not roles.same_row)
        self._in_any_case = is_result & (roles.stop is not None)

    def packed(
        self, carried: np.ndarray, row: np.ndarray, given: np.ndarray, before: np.ndarray
    ) -> np.ndarray:
        """Lays out one unit's last step, or many units'. Columns are on the last axis.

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


def is_usual_time(time: object) -> bool:
    return not isinstance(time, str) or bool(_ISO.fullmatch(time))


def _tick(time: Any, calendar: Calendar, date_format: str | None) -> int | None:
    """Gives the tick of a whole number, a datetime or an ISO 8601 date. Others need pandas."""
    clock = calendar.clock
    if clock.kind == "number":
        return time if type(time) in (int, np.int64) and not date_format else None
    if date_format or clock.zone or clock.kind not in ("elapsed", "days"):
        return None
    if isinstance(time, str) and is_usual_time(time):
        time = datetime.fromisoformat(time)
    if not isinstance(time, datetime) or calendar.form.kind != "M":
        return None
    if (time.tzinfo is None) != (getattr(calendar.form, "tz", None) is None):
        return None
    if has_offset(clock, calendar.form) and time.tzinfo != calendar.form.tz:
        return None
    if time.tzinfo and clock.kind == "elapsed":
        time = time.astimezone(UTC)
    tick, rest = divmod(time.replace(tzinfo=None) - _EPOCH, _MICROSECOND)
    return None if rest else tick


class NextRows:
    """Reads usual rows as vectors, whose columns are in the order of LastValues.values."""

    def __init__(self, schema: Schema) -> None:
        roles = schema.roles
        self._schema = schema
        self._layout = LastValuesLayout(roles)
        self._names = names = self._layout.columns
        self._columns = set(roles.columns)
        self._levels = [(names.index(name), x) for name, x in schema.levels.items()]
        self._low, self._high = np.array([schema.usual_range(name) for name in names]).T

        def indices(some: Any) -> list[int]:
            return [names.index(name) for name in some]

        self._given = slice(len(roles.treatments))
        self._results = slice(self._given.stop, self._given.stop + len(roles.results))
        self._static = slice(len(names) - len(roles.static), None)
        self._measured = np.array(indices(roles.outcomes + roles.covariates))
        self._endings = indices(roles.endings)
        self._events = indices(roles.events)
        logits = (y.name for y in schema.outcomes if y.encoding.logits)
        self._binary = indices({*roles.endings, *logits})

    def _cells(self, rows: list[dict]) -> np.ndarray | None:
        """Gives the rows' cells as numbers and codes, or None unless they are usual."""
        cells = [row.get(name) for row in rows for name in self._names]
        width = len(self._names)
        for k, levels in self._levels:
            if not set(map(type, cells[k::width])) <= _LABELS:
                return None
            cells[k::width] = map(level_coder(levels), cells[k::width])
        if not set(map(type, cells)) <= _NUMBERS:
            return None
        x = np.array(cells, float).reshape(-1, width)
        if np.count_nonzero((x < self._low) | (x > self._high)):
            return None
        return None if self._binary and (x[:, self._binary] % 1 > 0).any() else x

    def _after(self, records: list[UnitRecord], x: np.ndarray) -> list[UnitRecord] | None:
        """Gives units after a usual row each, with the cells x. They have only their new inputs."""
        schema = self._schema
        roles = schema.roles
        values, pending, _, _ = self._layout.slices
        last_rows = np.array([record.last_row for record in records])
        last = last_rows[:, values]
        given = x[:, self._given]
        before = given if roles.same_row else last[:, self._given]
        fills = roles.missing_treatment != "error"
        if isnan(before.sum()) or (fills and isnan(given.sum())):
            return None
        if np.count_nonzero(before < self._low[self._given]):  # a last row may have an unseen level
            return None
        static = x[:, self._static]
        if roles.static and np.count_nonzero(
            (static != last[:, self._static]) & (static == static)
        ):
            return None
        step = x
        if roles.within_row:  # the step has the results of the row before
            step = x.copy()
            step[:, self._results] = last_rows[:, pending]
        if self._endings:
            ended = (step[:, self._endings] == 1) | (last[:, self._endings] == 1)
            if ended.any() or step[:, self._events].any():
                return None

        missing = np.isnan(step)
        carried = np.where(missing, last, step)
        measured = self._measured
        streams = schema.step_inputs(
            before, carried[:, measured], missing[:, measured], last[:, measured]
        )
        inputs = np.array([record.inputs[-1:] for record in records])  # the static ones stay
        np.concatenate(streams, 1, out=inputs[:, 0, : sum(x.shape[1] for x in streams)])
        rows = zip(records, self._layout.packed(carried, x, given, before), inputs, strict=True)
        return [
            UnitRecord(x.label, x.first, x.length + 1, row.copy(), own, index=x.index)
            for x, row, own in rows
        ]

    def _is_next(self, row: dict, calendar: Calendar, record: UnitRecord) -> bool:
        roles = self._schema.roles
        clock: Any = calendar.clock  # it takes single numbers too
        tick = _tick(row.get(roles.time), calendar, roles.date_format)
        if tick is not None and roles.every is not None:
            tick = clock.ceiling(tick)
        return tick is not None and tick == clock.after(record.first, record.length)

    def read(
        self, calendar: Calendar, records: Mapping[str, UnitRecord], rows: list
    ) -> Update | None:
        """Gives the update that the rows make, or None unless they are all usual. It reads every
        unit's first row at once, then every second row, and so on."""
        roles = self._schema.roles
        if roles.stop or (roles.every and roles.time in roles.covariates) or not rows:
            return None
        by_unit: dict[str, list[dict]] = {}
        for row in rows:
            if not isinstance(row, dict):
                return None
            label = tuple(map(row.get, roles.unit_columns))
            if not (row.keys() <= self._columns or row.keys() >= self._columns) or None in label:
                return None
            by_unit.setdefault(unit_key(label), []).append(row)
        if not all(map(records.__contains__, by_unit)):
            return None
        updated: dict[str, UnitRecord] = {}
        turn = 0
        while by_unit:
            now = [own[turn] for own in by_unit.values()]
            earlier = list(map((updated if turn else records).__getitem__, by_unit))
            try:
                follow = all(map(self._is_next, now, repeat(calendar), earlier))
                x = self._cells(now) if follow else None
            except (ValueError, OverflowError):  # such as the 30th of February
                return None
            if x is None or (after := self._after(earlier, x)) is None:
                return None
            for record, before in zip(after, earlier if turn else (), strict=False):
                record.inputs = np.concatenate([before.inputs, record.inputs])
            updated.update(zip(by_unit, after, strict=True))
            turn += 1
            by_unit = {key: own for key, own in by_unit.items() if len(own) > turn}
        return Update(calendar, updated)


next_rows_of = lru_cache(maxsize=64)(NextRows)
