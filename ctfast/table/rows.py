"""A table's rows, in the order given, with every cell read as a number or as a level's code."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError, listing
from ctfast.base.notices import warn
from ctfast.table import cells
from ctfast.table.files import Table, read_columns
from ctfast.table.names import Wanted
from ctfast.table.roles import Roles
from ctfast.table.times import Times, read_times, typed_times
from ctfast.table.units import read_units

LARGEST_CELL = 1e100  # squares of larger ones would overflow
Levels = Mapping[str, tuple[str, ...]]  # of the columns that are categorical


@dataclass(frozen=True)
class Rows:
    units: pd.Index  # distinct, in their natural order, as the user gave them
    unit: np.ndarray  # per row, an index into `units`
    times: Times
    values: dict[str, np.ndarray]  # float64; NaN where missing, cells.UNSEEN for an unknown level
    columns: cells.RawColumns  # the cells as given, for messages

    def where(self, row: int) -> str:
        return f"for unit {spell(self.units[self.unit[row]])} at time {self.times[row]}"


def spell(cell: object) -> str:
    if isinstance(cell, tuple):
        return f"({', '.join(map(spell, cell))})"
    return repr(cell.item() if isinstance(cell, np.generic) else cell)


def read_table(
    table: Table,
    roles: Roles,
    categorical: Iterable[str],
    dotted: set[str],
    undecided: Sequence[str] = (),
) -> cells.RawColumns:
    """See Wanted."""
    labels = (*roles.unit_columns, *roles.time_columns, *categorical)
    numeric = (*roles.time_columns, *roles.results)
    columns = read_columns(table, Wanted(roles.columns, labels, (), numeric, undecided, dotted))
    return columns | {roles.time: typed_times(columns[roles.time])}


def read_values(
    column: cells.Column, name: str, roles: Roles, levels: Levels, where: cells.Where
) -> np.ndarray:
    if name in levels:
        return cells.level_codes(column, name, levels[name])
    remedy = "" if name in roles.results else ", or name the column in categorical"
    values = cells.numbers(column, name, where, remedy)
    if name in roles.endings and (other := ~np.isin(values, (0, 1)) & ~np.isnan(values)).any():
        row = int(other.argmax())
        raise InputError(
            f"the column {name!r} must hold 0 or 1, but has {values[row]:g} {where(row)}; if its "
            "codes are kinds of ending, give each event a column of its own"
        )
    if name in roles.valid:
        outside = roles.invalid(name, values)
        if outside.any() and name in roles.treatments and roles.missing_treatment != "error":
            warn(
                f"the treatment {name!r} is outside its valid range on {outside.sum()} rows, first "
                f"{where(int(outside.argmax()))}; they are filled as missing ones are "
                f"({roles.missing_treatment})"
            )
        values[outside] = np.nan
    if (endless := np.abs(values) > LARGEST_CELL).any():
        row = int(endless.argmax())
        raise InputError(
            f"the column {name!r} has {values[row]} {where(row)}; empty that cell, or give the "
            "column a range in valid"
        )
    return values


def parse_rows(columns: cells.RawColumns, roles: Roles, levels: Levels) -> Rows:
    units, unit = read_units(columns, roles)
    times = read_times(
        columns[roles.time],
        roles.time,
        roles.date_format,
        lambda row: f"for unit {spell(units[unit[row]])} {cells.by_position(row)}",
        rounded_up=roles.every is not None,
    )
    rows = Rows(units, unit, times, {}, columns)
    for name in (*roles.variables, *roles.censored):
        rows.values[name] = read_values(columns[name], name, roles, levels, rows.where)
    return rows


def set_aside_unseen(rows: Rows, roles: Roles, levels: Levels) -> None:
    """Counts covariate and static levels that training never saw as not measured, and warns."""
    for name in (*roles.covariates, *roles.static):
        if name in levels and (unseen := rows.values[name] == cells.UNSEEN).any():
            found = rows.columns[name][unseen].unique().tolist()
            warn(
                f"the column {name!r} has levels that training did not see ({listing(found, 5)}); "
                "they count as not measured"
            )
            rows.values[name][unseen] = np.nan
