"""Decides which of a request's rows are new, and which are retries or corrections of stored ones.

docs/serving.md states the rule. A unit's stored rows are always the table that its answers are of.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import pandas as pd

from ctfast.base.errors import InputError, listing
from ctfast.data import cells
from ctfast.data.table.rows import named_rows
from ctfast.data.table.schema import Schema
from ctfast.data.time.times import read_times
from ctfast.serving.http.store import Change, Row


def _plain_number(name: str, text: str, number: int) -> object:
    """Settles what text in a column of numbers means, where that would depend on the other rows."""
    if "," in text:
        raise InputError(f"the column {name!r} has {text!r} in row {number}; send a number")
    if not isinstance(cells.value_of(text), str):
        return text
    return float(cells.numbers([text], name, lambda _: f"in row {number}")[0])  # such as "yes"


@lru_cache(maxsize=4)
def _numeric(schema: Schema) -> set[str]:
    roles = schema.roles
    return {*roles.variables, *roles.censored} - {*schema.levels, roles.time}


def sent_rows(schema: Schema, given: list, label: dict[str, Any]) -> dict[str, list[Row]]:
    """Checks a request's rows, and gives them by unit. Any `label` is the unit that all are of."""
    roles = schema.roles
    key_name = roles.own_name("key")
    named = named_rows(given, (*roles.columns, key_name), (*label, key_name))
    found: dict[str, list[Row]] = {}
    for number, (sent, own) in enumerate(zip(given, named, strict=True), 1):
        known = set(map(cells.fold, own)) if len(own) < len(sent) else None
        dropped = known and [x for x in sent if sent[x] is not None and cells.fold(x) not in known]
        key = own.pop(key_name, None)
        key = cells.unit_key(key) if key is not None and cells.level_of(key) else None
        for name, cell in [x for x in own.items() if type(x[1]) is not float]:
            if cell is None:
                del own[name]
            elif type(cell) is str and name in _numeric(schema):
                own[name] = _plain_number(name, cell, number)
        own = label | own if label else own
        names = tuple(map(own.get, roles.unit_columns))
        if None in names or "," in "".join(map(str, names[:-1])):
            raise InputError(
                f"row {number} must name its unit by {listing(roles.unit_columns)}, with no comma "
                "but in the last"
            )
        unit = cells.unit_key(names)
        if label and unit != cells.unit_key(tuple(label.values())):
            raise InputError(
                f"row {number} is of the unit {listing(names)}, not {listing(label.values())}"
            )
        found.setdefault(unit, []).append(Row(own, key, dropped or ()))
    return found


def as_table(schema: Schema, rows: list[Row]) -> list[dict]:
    """Gives stored rows with this model's columns. It refuses if one of those was not kept."""
    columns = schema.roles.columns
    for dropped, kept in {(tuple(x.dropped), x.kept and tuple(x.kept)) for x in rows}:
        gone, safe = ({cells.fold(name) for name in x} for x in (dropped, kept or columns))
        if lacking := [x for x in columns if cells.fold(x) in gone or cells.fold(x) not in safe]:
            raise InputError(
                f"its stored rows lack {listing(lacking)}, which an earlier model did not "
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
        return new.row.key == entry.row.key
    both = (x for x in summed if x in entry.values and x in new.values)
    return all(entry.values[x] == new.values[x] for x in both)


def _is_retry(about: list[_Entry], new: _Entry) -> bool:
    """Tells whether one of the rows that it is about has all its cells, and none later differs."""
    for index, (row, values) in enumerate(about):
        standing = dict(values)
        for later in about[index + 1 :]:
            standing |= {name: x for name, x in later.values.items() if name in values}
        if new.values.items() <= standing.items() and set(new.row.dropped) <= set(row.dropped):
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
                further.append((tick, _Entry(entry.row._replace(id=None), entry.values)))
                added.append(tick[0])
            elif not _is_retry([earlier[k] for k in about], entry):
                old, values = earlier.pop(about[-1])
                given = {name: x for name, x in entry.row.cells.items() if cells.level_of(x)}
                dropped = sorted({*old.dropped, *entry.row.dropped})
                row = old._replace(cells=old.cells | given, dropped=dropped, id=None)
                if (entry.values.keys() - values.keys()).isdisjoint(summed):
                    earlier.append(_Entry(row, values | entry.values))
                else:  # it brought a dose, so an equal one in this request is a further one
                    further.append((tick, _Entry(row, values | entry.values)))
                corrected += 1
                columns |= {name for name, _ in entry.values.items() - values.items()}
        for tick, entry in further:
            by_time[tick].append(entry)
    rows = [x.row for entries in by_time.values() for x in entries]
    removed = {x.id for x in stored} - {x.id for x in rows}
    change = Change([x for x in rows if x.id is None], removed)
    return Merged(rows, change, len(added), corrected, columns, min(added, default=math.inf))
