"""Reads the usual rows of a serving state without pandas, which would take ten predictions' time.

A usual row is a dict for a known unit's next step, whose cells need no filling, warning or error.
Any other is left to appending.py, which defines what this must equal.
"""

import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from math import isnan
from typing import Any

import numpy as np

from ctfast.data.cells import level_coder, unit_key
from ctfast.data.table.schema import Schema
from ctfast.serving.appending import LastValuesLayout, has_offset
from ctfast.stored.state_file import Calendar, UnitRecord, Update

_NUMBERS = {int, float, bool, type(None), np.float64, np.int64}
_LABELS = {*_NUMBERS, str, np.str_}
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d)?(Z|[+-]\d\d:\d\d)?)?", re.ASCII)
_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)


def _tick(time: Any, calendar: Calendar, date_format: str | None) -> int | None:
    """Gives the tick of a whole number, a datetime or an ISO 8601 date. Others need pandas."""
    clock = calendar.clock
    if clock.kind == "number":
        return time if type(time) in (int, np.int64) and not date_format else None
    if date_format or clock.zone or clock.kind not in ("elapsed", "days"):
        return None
    if isinstance(time, str) and _ISO.fullmatch(time):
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

    def _cells(self, row: dict) -> np.ndarray | None:
        """Gives a row's cells as numbers and codes, or None unless they are usual."""
        cells = list(map(row.get, self._names))
        for k, levels in self._levels:
            if type(cells[k]) not in _LABELS:
                return None
            cells[k] = level_coder(levels)(cells[k])
        if not set(map(type, cells)) <= _NUMBERS:
            return None
        x = np.array(cells, float)
        if np.count_nonzero((x < self._low) | (x > self._high)):
            return None
        return None if any(x[k] * (1 - x[k]) > 0 for k in self._binary) else x

    def _after(self, record: UnitRecord, x: np.ndarray) -> UnitRecord | None:
        """Gives the unit after a usual row with the cells x, with its new step's inputs alone."""
        schema = self._schema
        roles = schema.roles
        values, pending, _, _ = self._layout.slices
        last = record.last_row[values]
        given = x[self._given]
        before = given if roles.same_row else last[self._given]
        fills = roles.missing_treatment != "error"
        if isnan(sum(before.tolist())) or (fills and isnan(sum(given.tolist()))):
            return None
        for now, first in zip(x[self._static].tolist(), last[self._static].tolist(), strict=True):
            if now != first and not isnan(now):
                return None
        step = x
        if roles.within_row:  # the step has the results of the row before
            step = x.copy()
            step[self._results] = record.last_row[pending]
        for k in self._endings:
            if 1 in (step[k], last[k]) or (k in self._events and step[k] != 0):
                return None

        missing = np.isnan(step)
        carried = np.where(missing, last, step)
        measured = self._measured
        streams = schema.step_inputs(before, carried[measured], missing[measured], last[measured])
        static = record.inputs[-1, sum(map(len, streams)) :]
        inputs = np.concatenate([*streams, static])[None]
        last_row = self._layout.packed(carried, x, given, before)
        return UnitRecord(
            record.label, record.first, record.length + 1, last_row, inputs, record.index
        )

    def read(
        self, calendar: Calendar, records: Mapping[str, UnitRecord], rows: list
    ) -> Update | None:
        """Gives the update that the rows make, or None unless they are all usual."""
        roles = self._schema.roles
        updated: dict[str, UnitRecord] = {}
        clock, form, latest = calendar
        if roles.stop or not rows:
            return None
        for row in rows:
            if not isinstance(row, dict):
                return None
            label = tuple(map(row.get, roles.unit_columns))
            if not (row.keys() <= self._columns or row.keys() >= self._columns) or None in label:
                return None
            earlier = updated.get(key := unit_key(label))
            if (record := earlier or records.get(key)) is None:
                return None
            try:
                tick = _tick(row.get(roles.time), calendar, roles.date_format)
                if tick is not None and roles.every is not None:
                    tick = clock.ceiling(tick)  # type: ignore[arg-type,assignment]
                if tick is None or tick != clock.after(record.first, record.length):  # type: ignore[arg-type]
                    return None
                if (x := self._cells(row)) is None or (record := self._after(record, x)) is None:
                    return None
            except (ValueError, OverflowError):  # such as the 30th of February
                return None
            updated[key] = record
            latest = max(latest, int(tick))
            if earlier:
                record.inputs = np.concatenate([earlier.inputs, record.inputs])
        return Update(Calendar(clock, form, latest), updated)
