"""Reads the usual rows of a serving state without pandas, which would take the time of ten
predictions. Those are dicts for known units' next steps, whose cells need no filling, warning or
error. csrc/next_row.cpp reads the cells, and must equal `later_rows`, which takes any table."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from ctfast.data.cells import level_coder, unit_key
from ctfast.data.table.schema import Schema
from ctfast.engine.backends.interface import Runner
from ctfast.engine.nn.memory import memory_of
from ctfast.serving.appending import LastValuesLayout, has_offset
from ctfast.stored.state_file import Calendar, UnitRecord, Update

_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d)?(Z|[+-]\d\d:\d\d)?)?", re.ASCII)
_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)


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


def _cell_reader(schema: Schema, runner: Runner) -> Any:
    """Makes the C++ reader of a row's cells, or None if no row of this model can be usual."""
    roles = schema.roles
    if roles.stop or (roles.every and roles.time in roles.covariates):
        return None
    if runner.backend.name == "reference":  # which must run without the extension
        return None
    from ctfast.engine.backends.cpu import native_columns
    from ctfast.engine.backends.native import native

    binary = {*roles.endings, *(y.name for y in schema.outcomes if y.encoding.logits)}
    cells = []
    for name in LastValuesLayout(roles).columns:
        coder = level_coder(schema.levels[name]) if name in schema.levels else None
        kind = name in binary, name in roles.endings, name in roles.events
        cells.append(native.Cell(name, coder, *schema.usual_range(name), *kind))
    memory = memory_of(schema, runner.config)
    sums = native.Memory(memory.doses, memory.others, memory.rates)
    pending = len(roles.results) if roles.within_row else 0
    fills = roles.missing_treatment != "error"
    return native.NextRow(native_columns(schema), cells, sums, pending, roles.same_row, fills)


class NextRows:
    """Reads one model's usual rows."""

    def __init__(self, schema: Schema, runner: Runner) -> None:
        self._roles = schema.roles
        self._units = schema.roles.unit_columns
        self._columns = frozenset(schema.roles.columns)
        self._cells = _cell_reader(schema, runner)

    def _after(self, record: UnitRecord, row: dict, calendar: Calendar) -> UnitRecord | None:
        """Gives a unit after one more row, with only that step's inputs, if the row is usual."""
        roles = self._roles
        clock: Any = calendar.clock  # it takes single numbers too
        tick = _tick(row.get(roles.time), calendar, roles.date_format)
        if tick is not None and roles.every is not None:
            tick = clock.ceiling(tick)
        if tick is None or tick != clock.after(record.first, record.length):
            return None
        if not (self._columns.issuperset(row) or row.keys() >= self._columns):
            return None
        if not (found := self._cells.after(row, record.last_row, record.inputs, record.sums)):
            return None
        last_row, inputs, sums, values = found
        span = record.first, record.length + 1
        return UnitRecord(record.label, *span, last_row, inputs, 0, record.index, sums, values)

    def read(
        self, calendar: Calendar, records: Mapping[str, UnitRecord], rows: list
    ) -> Update | None:
        """Gives the update that the rows make, or None unless they are all usual."""
        if not (self._cells and rows):
            return None
        updated: dict[str, UnitRecord] = {}
        earlier: dict[str, list[np.ndarray]] = {}  # the inputs of units that have several rows
        for row in rows:
            if not isinstance(row, dict) or None in (label := tuple(map(row.get, self._units))):
                return None
            key = unit_key(label if len(label) > 1 else label[0])
            record = updated.get(key) or records.get(key)
            try:
                after = record and self._after(record, row, calendar)
            except (TypeError, ValueError, OverflowError):  # such as the 30th of February
                return None
            if not after:
                return None
            if key in updated:
                earlier.setdefault(key, []).append(updated[key].inputs)
            updated[key] = after
        for key, inputs in earlier.items():
            updated[key].inputs = np.concatenate([*inputs, updated[key].inputs])
        return Update(calendar, updated)
