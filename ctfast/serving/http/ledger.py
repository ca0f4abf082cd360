"""Decides which of a request's rows are new, and which are retries or corrections of stored ones.

docs/serving.md states the rule. A unit's stored rows are always the table that its answers are of.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import pandas as pd

from ctfast.base.errors import InputError, listing
from ctfast.data import cells
from ctfast.data.table.rows import named_rows
from ctfast.data.table.schema import Schema
from ctfast.data.time.times import read_times
from ctfast.serving.http.store import Change, Row


def sent_rows(schema: Schema, given: list, label: dict[str, Any]) -> dict[str, list[Row]]:
    """Checks a request's rows, and gives them by unit. Any `label` is the unit that all are of."""
    roles = schema.roles
    key = roles.own_name("key")
    columns = (*roles.columns, key)
    numeric = set(roles.variables) - set(schema.levels)
    route = cells.unit_key(tuple(label.values()))
    found: dict[str, list[Row]] = {}
    for number, (sent, own) in enumerate(
        zip(given, named_rows(given, columns, (*label, key)), strict=True), 1
    ):
        dropped: Any = ()
        if len(own) < len(sent):
            known = set(map(cells.fold, own))
            dropped = [
                x for x, cell in sent.items() if cell is not None and cells.fold(x) not in known
            ]
        row = Row(
            label | {name: x for name, x in own.items() if x is not None and name != key},
            own.get(key),
            dropped,
        )
        names = tuple(map(row.cells.get, roles.unit_columns))
        if None in names:
            raise InputError(f"row {number} lacks its unit, {listing(roles.unit_columns)}")
        unit = cells.unit_key(names)
        if label and unit != route:
            raise InputError(
                f"row {number} is of the unit {listing(names)}, not {listing(label.values())}"
            )
        # Its mark would be guessed from the other rows, and so differently after a restart.
        for name, cell in own.items():
            if type(cell) is str and "," in cell and name in numeric:
                raise InputError(f"the column {name!r} has {cell!r} in row {number}; send a number")
        found.setdefault(unit, []).append(row)
    return found


def as_table(schema: Schema, rows: list[Row]) -> list[dict]:
    """Gives stored rows with this model's columns. It refuses if one of those was not kept."""
    columns = schema.roles.columns
    for dropped, kept in {(tuple(x.dropped), x.kept and tuple(x.kept)) for x in rows}:
        gone, safe = ({cells.fold(name) for name in x} for x in (dropped, kept or columns))
        if lacking := [x for x in columns if cells.fold(x) in gone or cells.fold(x) not in safe]:
            raise InputError(
                f"this unit's stored rows lack {listing(lacking)}, which an earlier model did not "
                "read; replace its history with PUT"
            )
    return named_rows([x.cells for x in rows], columns, columns)


def _ticks(schema: Schema, table: list[dict]) -> list[tuple]:
    """Parses each row's time, and its stop if it has one."""
    roles = schema.roles
    parsed = []
    for name in roles.time_columns:
        column = pd.Series([row.get(name) for row in table])
        times = read_times(
            column, name, roles.date_format, cells.by_position, roles.every is not None
        )
        ticks = schema.clock.ticks(times, f"the column {name!r}")
        if not isinstance(times, pd.Index):  # numbers keep their fractions
            ticks = cells.numbers(column, name, cells.by_position)
        parsed.append(ticks.tolist())
    return list(zip(*parsed, strict=True))


def _values(schema: Schema, row: dict) -> dict[str, Any]:
    """Parses a row's measured cells, so that every spelling of a value is equal."""
    roles = schema.roles
    values: dict[str, Any] = {}
    for name in (*roles.variables, *roles.censored):
        if name != roles.time and (level := cells.level_of(row.get(name))) is not None:
            code = (
                cells.level_coder(schema.levels[name])(row[name]) if name in schema.levels else None
            )
            values[name] = cells.value_of(level) if code is None else level if code < 0 else code
    return values


class _Entry(NamedTuple):
    row: Row
    values: dict[str, Any]


def _is_about(entry: _Entry, new: _Entry, summed: Iterable[str]) -> bool:
    """Tells whether a row is about a stored one of the same time. Another dose is a further one."""
    if new.row.key is not None:
        return str(new.row.key) == str(entry.row.key)
    both = (x for x in summed if x in entry.values and x in new.values)
    return all(entry.values[x] == new.values[x] for x in both)


def _is_retry(stored: list[_Entry], about: list[int], new: _Entry, summed: Iterable[str]) -> bool:
    """Tells whether one of those stored rows has all the new cells, and no later one differs."""
    for index in about:
        standing = dict(stored[index].values)
        for later in stored[index + 1 :]:
            standing |= {x: y for x, y in later.values.items() if x in standing and x not in summed}
        names_known = set(new.row.dropped) <= set(stored[index].row.dropped)
        if new.values.items() <= standing.items() and names_known:
            return True
    return False


class Merged(NamedTuple):
    """Holds a unit's rows after some requests, and what those changed."""

    rows: list[Row]
    change: Change
    added: int
    corrected: int
    columns: set[str]  # in which the corrections lie
    earliest: float  # the first tick of a row that was added


def merged(schema: Schema, stored: list[Row], requests: list[list[Row]]) -> Merged:
    """Applies requests in turn to a unit's stored rows. A corrected row moves to the end."""
    sent = [row for rows in requests for row in rows]
    table = as_table(schema, stored + sent)
    ticks = _ticks(schema, table)
    asked = set(ticks[len(stored) :])
    parsed = [
        _Entry(row, _values(schema, x) if tick in asked else {})
        for row, x, tick in zip(stored + sent, table, ticks, strict=True)
    ]
    by_time: dict[tuple, list[_Entry]] = {}
    for tick, entry in zip(ticks, parsed[: len(stored)], strict=False):
        by_time.setdefault(tick, []).append(entry)
    new = iter(zip(ticks[len(stored) :], parsed[len(stored) :], strict=True))
    summed = schema.roles.summed
    added: list[float] = []
    corrected = 0
    columns: set[str] = set()
    for rows in requests:
        further = []
        for _, (tick, entry) in zip(rows, new, strict=False):
            earlier = by_time.setdefault(tick, [])
            about = [k for k, x in enumerate(earlier) if _is_about(x, entry, summed)]
            if not about:
                further.append((tick, entry))
            elif not _is_retry(earlier, about, entry, summed):
                old, values = earlier.pop(about[-1])
                given = {name: x for name, x in entry.row.cells.items() if cells.level_of(x)}
                dropped = sorted({*old.dropped, *entry.row.dropped})
                row = old._replace(cells=old.cells | given, dropped=dropped, id=None)
                earlier.append(_Entry(row, values | entry.values))
                corrected += 1
                columns |= {name for name, _ in entry.values.items() - values.items()}
        for tick, entry in further:
            by_time[tick].append(entry._replace(row=entry.row._replace(id=None)))
            added.append(tick[0])
    rows = [x.row for entries in by_time.values() for x in entries]
    removed = {x.id for x in stored} - {x.id for x in rows}
    change = Change([x for x in rows if x.id is None], removed)
    return Merged(rows, change, len(added), corrected, columns, min(added, default=math.inf))
