"""Parses a table's rows in the order given: their units, their times and their values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError, listing, warn
from ctfast.data import cells
from ctfast.data.cells import RawColumns, Wanted, locate
from ctfast.data.files import Table, read_columns
from ctfast.data.table.roles import Roles
from ctfast.data.time.times import Times, as_numbers, read_times, typed_times

Label = tuple  # a unit's value in each of the columns that name it
FILE = "\x1ffile"  # the column that names each row's file, in a table that is read in parts
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")
_Cell = float | str | bytes | date | timedelta | Decimal | UUID | np.generic | pd.Period | None
Levels = Mapping[str, tuple[str, ...]]  # of the columns that are categorical


def _read_part(column: pd.Series, name: str) -> tuple[pd.Index, np.ndarray]:
    if column.dtype.kind in "iu" and not column.hasnans:
        codes, units = pd.factorize(column.to_numpy(), sort=True)
        return pd.Index(units), codes
    codes, found = cells.distinct(column, name)
    keys = [cells.unit_key(unit) for unit in found]
    # Among numbers, "NA" is a missing unit. Among words it may be a name.
    marks = {key for key in keys if key.casefold() in cells.MISSING}
    numbered = len(marks) < len(keys) and all(key.isdigit() or key in marks for key in keys)
    blank = [not key or (numbered and key in marks) for key in keys]
    if (empty := np.array([*blank, True])[codes]).any():
        place = cells.by_position(int(empty.argmax()))
        raise InputError(f"the unit column {name!r} is empty {place}; give every row a unit")
    words = [key for key in keys if not key.isdigit()]
    if len(words) == 1 < len(keys) and words[0].casefold().rstrip(":") in _SUMMARIES:
        raise InputError(
            f"the unit column {name!r} has {words[0]!r} among numbers; delete that summary row"
        )
    spelling = dict(zip(keys, found, strict=True))
    if len(spelling) < len(keys):  # the plainest of a unit's spellings stands for it
        plainest = sorted(found, key=lambda unit: (str(unit) == cells.unit_key(unit), repr(unit)))
        spelling = {cells.unit_key(unit): unit for unit in plainest}
    ordered = sorted(spelling, key=lambda key: (len(key), key))  # so "9" comes before "10"
    rank = {key: index for index, key in enumerate(ordered)}
    units = pd.Index([spelling[key] for key in ordered], tupleize_cols=False)
    return units, np.array([rank[key] for key in keys])[codes]


def read_units(columns: Mapping[str, pd.Series], roles: Roles) -> tuple[pd.Index, np.ndarray]:
    """Gives the distinct units, and each row's index among them, whatever the order of the rows.
    Units of several columns are a MultiIndex."""
    parts = [_read_part(columns[name], name) for name in roles.unit_columns]
    if len(parts) == 1:
        return parts[0]
    unit = np.zeros(len(parts[0][1]), np.int64)
    for values, codes in parts:
        unit, _ = pd.factorize(unit * len(values) + codes, sort=True)
    row = np.empty(unit.max() + 1, np.int64)
    row[unit] = np.arange(len(unit))
    return pd.MultiIndex([x for x, _ in parts], [codes[row] for _, codes in parts]), unit


def unit_parts(units: pd.Index) -> list[pd.Index]:
    """Gives the units' values in each of the columns that name them."""
    if not isinstance(units, pd.MultiIndex):
        return [units]
    return [units.get_level_values(level) for level in range(units.nlevels)]


def labels_of(units: pd.Index) -> list[Label]:
    """Gives each unit's label. NumPy's numbers keep their type, which answers have too."""
    parts = (list(x.values) if x.dtype.kind in "iu" else x.tolist() for x in unit_parts(units))
    return list(zip(*parts, strict=True))


def plain_label(label: Label) -> Any:
    """Gives a label as a user writes it: in Python's types, and as a tuple only if it has parts."""
    parts = tuple(x.item() if isinstance(x, np.generic) else x for x in label)
    return parts if len(parts) > 1 else parts[0]


def _part_index(values: tuple) -> pd.Index:
    if all(isinstance(x, np.integer) for x in values):
        return pd.Index(np.array(values))
    return pd.Index([plain_label((x,)) for x in values], tupleize_cols=False)


def as_index(labels: list[Label]) -> pd.Index:
    parts = [_part_index(values) for values in zip(*labels, strict=True)]
    return pd.MultiIndex.from_arrays(parts) if len(parts) > 1 else parts[0]


def in_order(labels: dict[str, Label]) -> list[str]:
    """Sorts the keys of these units into the order of `read_units`."""
    if len(labels) < 2:
        return list(labels)
    parts: list[Any] = []
    for values in zip(*labels.values(), strict=True):
        if all(isinstance(x, int | np.integer) for x in values):
            parts.append(values)
        else:
            parts.append([(len(key), key) for key in map(cells.unit_key, values)])
    return [key for *_, key in sorted(zip(*parts, labels, strict=True))]


def _spellings(keys: tuple, columns: tuple, optional: Collection, number: int) -> dict | None:
    """Finds each column's key in a row, or gives None if all its keys are exact. A row may leave
    columns out, but not if it has a key that the model does not know, which may be misspelled."""
    if set(columns).issuperset(keys):
        return None
    found = locate(keys, (), f"row {number}", columns)
    unknown = [key for place, key in enumerate(keys) if place not in found.values()]
    lacking = [name for name in columns if name not in found and name not in optional]
    if unknown and lacking:
        raise InputError(
            f"row {number} has {unknown[0]!r}, which the model does not know, and lacks "
            f"{lacking[0]!r}; correct that name, or leave it out"
        )
    return {name: keys[place] for name, place in found.items()}


def named_rows(rows: list, columns: tuple[str, ...], optional: Collection[str] = ()) -> list[dict]:
    """Checks a list of rows, and gives each with only these `columns`, under their exact names."""
    if not rows:
        raise InputError("the table has no rows")
    known: dict[tuple, dict | None] = {}
    named = []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict | Mapping):
            raise InputError(
                f"row {number} must map columns to values, not be {type(row).__name__}"
            )
        if (keys := tuple(row)) not in known:
            known[keys] = _spellings(keys, columns, optional, number)
        if (spellings := known[keys]) is None:
            named.append(dict(row))
        else:
            named.append({name: row[key] for name, key in spellings.items()})
        for name, cell in named[-1].items():
            if type(cell) is float:
                continue
            if isinstance(cell, int):
                if not -(2**63) <= cell < 2**63:
                    raise InputError(f"the column {name!r} has too long a number in row {number}")
            elif not isinstance(cell, _Cell) and cell is not pd.NA:
                raise InputError(
                    f"the column {name!r} must hold single values, but has {type(cell).__name__} "
                    f"in row {number}"
                )
    return named


def _place(columns: RawColumns, row: int) -> str:
    return f"in {columns[FILE].iloc[row]}" if FILE in columns else cells.by_position(row)


@dataclass(frozen=True)
class ParsedRows:
    roles: Roles
    levels: Levels
    units: pd.Index  # distinct, in their natural order, as the user gave them
    unit: np.ndarray  # per row, an index into `units`
    times: Times
    values: dict[str, np.ndarray]  # float64; NaN where missing, cells.UNSEEN for an unknown level
    columns: RawColumns  # the cells as given, for messages
    last_seen: np.ndarray | None = None  # per unit of spells, the share seen of its last period
    files: pd.Series | None = None  # per row, in a table that is read in parts

    def where(self, row: int) -> str:
        unit = spell(self.units[self.unit[row]])
        file = "" if self.files is None else f" in {self.files.iloc[row]}"
        return f"for unit {unit} at time {self.times[row]}{file}"

    def set_aside_unseen(self) -> None:
        """Counts covariate and static levels that training never saw as not measured, and warns."""
        for name in (*self.roles.covariates, *self.roles.static):
            if name in self.levels and (unseen := self.values[name] == cells.UNSEEN).any():
                found = listing(self.columns[name][unseen].unique().tolist(), 5)
                warn(
                    f"the column {name!r} has levels that training did not see ({found}); they "
                    "count as not measured"
                )
                self.values[name][unseen] = np.nan


def is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())


def spell(cell: object) -> str:
    if isinstance(cell, tuple):
        return f"({', '.join(map(spell, cell))})"
    return repr(cell.item() if isinstance(cell, np.generic) else cell)


def wanted_columns(roles: Roles, levels: Levels | None, dotted: set[str]) -> Wanted:
    """Says how to read the columns that have a role. `levels` is None in training, which has yet to
    find them. Reading adds to `dotted` the columns that have points between thousands."""
    categorical = roles.categorical if levels is None else levels
    undecided = roles.inputs if levels is None else ()
    labels = (*roles.unit_columns, *roles.time_columns, *categorical)
    numeric = (*roles.time_columns, *roles.results)
    return Wanted(roles.columns, labels, (), numeric, undecided, dotted)


def read_table(table: Table, roles: Roles, levels: Levels | None, dotted: set[str]) -> RawColumns:
    columns = read_columns(table, wanted_columns(roles, levels, dotted))
    return columns | {roles.time: typed_times(columns[roles.time])}


def _read_values(rows: ParsedRows, name: str) -> np.ndarray:
    if name in rows.levels:
        return cells.level_codes(rows.columns[name], name, rows.levels[name])
    roles = rows.roles
    if name == roles.time:
        return as_numbers(rows.times)
    remedy = "" if name in roles.results else ", or name the column in categorical"
    values = cells.numbers(rows.columns[name], name, rows.where, remedy)
    if name in roles.endings and (other := ~np.isin(values, (0, 1)) & ~np.isnan(values)).any():
        row = int(other.argmax())
        raise InputError(
            f"the column {name!r} must hold 0 or 1, but has {values[row]:g} {rows.where(row)}; if "
            "its codes are kinds of ending, give each event a column of its own"
        )
    if name in roles.valid:
        outside = roles.invalid(name, values)
        if outside.any() and name in roles.treatments and roles.missing_treatment != "error":
            warn(
                f"the treatment {name!r} is outside its valid range on {outside.sum()} rows, first "
                f"{rows.where(int(outside.argmax()))}; they are filled as missing ones are "
                f"({roles.missing_treatment})"
            )
        values[outside] = np.nan
    if (endless := np.abs(values) > cells.LARGEST).any():
        row = int(endless.argmax())
        raise InputError(
            f"the column {name!r} has {values[row]} {rows.where(row)}; empty that cell, or give "
            "the column a range in valid"
        )
    return values


def parse_rows(columns: RawColumns, roles: Roles, levels: Levels) -> ParsedRows:
    units, unit = read_units(columns, roles)
    times = read_times(
        columns[roles.time],
        roles.time,
        roles.date_format,
        lambda row: f"for unit {spell(units[unit[row]])} {_place(columns, row)}",
        rounded_up=roles.every is not None,
    )
    rows = ParsedRows(roles, levels, units, unit, times, {}, columns, files=columns.get(FILE))
    for name in (*roles.variables, *roles.censored):
        rows.values[name] = _read_values(rows, name)
    return rows
