"""Reads the columns that say how the units were sampled: their weights and their clusters."""

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError
from ctfast.data import cells
from ctfast.data.files import Table, read_columns
from ctfast.data.table.panel import Timeline
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import read_units, spell


def _column(
    table: Table, roles: Roles, timeline: Timeline, option: str, name: str, *, numeric: bool
) -> tuple[pd.Series, np.ndarray]:
    """Reads the column that an option names, and gives its cells and the unit of each."""
    if not isinstance(name, str):
        raise InputError(f"{option} must name one column as text, not {type(name).__name__}")
    names = tuple(dict.fromkeys((*roles.unit_columns, name)))
    labels = roles.unit_columns if numeric else names
    columns = read_columns(table, cells.Wanted(names, labels, numeric=[name] if numeric else []))
    units, unit = read_units(columns, roles)
    return columns[name], timeline.find(units)[unit]


def _of_units(values: np.ndarray, unit: np.ndarray, timeline: Timeline, what: str) -> np.ndarray:
    """Gives each unit's one value, which some of its rows may leave empty."""
    by_unit = pd.Series(values).groupby(unit).agg(["min", "max"])
    low, high = by_unit.reindex(range(len(timeline.units))).to_numpy().T
    if (faulty := low != high).any():
        first = faulty.argmax()
        fault = "is empty" if np.isnan(low[first]) else "has several values"
        raise InputError(
            f"{what} {fault} for unit {spell(timeline.units[first])}; give each unit one value"
        )
    return low


def read_weights(table: Table, roles: Roles, timeline: Timeline, name: str) -> np.ndarray:
    """Reads each unit's survey weight. They are scaled to sum to the effective number of units."""
    column, unit = _column(table, roles, timeline, "weights", name, numeric=True)
    values = cells.numbers(column, name, cells.by_position)
    if (bad := (values < 0) | np.isinf(values)).any():
        row = int(bad.argmax())
        raise InputError(
            f"the weight {name!r} is {values[row]:g} {cells.by_position(row)}; a weight must be a "
            "number of at least 0"
        )
    weights = _of_units(values, unit, timeline, f"the weight {name!r}")
    if not weights.any():
        raise InputError(f"the weight {name!r} is 0 for every unit; give some a weight above 0")
    weights = weights / weights.max()
    return weights * weights.sum() / np.square(weights).sum()


def read_clusters(table: Table, roles: Roles, timeline: Timeline, name: str) -> np.ndarray:
    """Reads each unit's cluster. They are numbered from 0, in the order of their first units."""
    column, unit = _column(table, roles, timeline, "cluster", name, numeric=False)
    codes = cells.level_codes(column, name, tuple(cells.levels_in(column, name)))
    return pd.factorize(_of_units(codes, unit, timeline, f"the cluster {name!r}"))[0]
