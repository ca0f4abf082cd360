"""Bins irregular rows. Each goes to the first grid time at or after its own."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError
from ctfast.table import cells
from ctfast.table.clock import Clock
from ctfast.table.roles import Roles
from ctfast.table.rows import Levels, Rows


def _in_order(rows: Rows, roles: Roles) -> np.ndarray:
    if isinstance(rows.times, pd.DatetimeIndex):
        return np.lexsort((rows.times.asi8, rows.unit))
    fractions = cells.numbers(rows.columns[roles.time], roles.time, rows.where)
    return np.lexsort((fractions, rows.times, rows.unit))


def binned(rows: Rows, roles: Roles, levels: Levels) -> Rows:
    """A bin keeps each column's last value, or the sum of a treatment in `roles.summed`."""
    if roles.every is None:
        return rows
    order = _in_order(rows, roles)
    unit = rows.unit[order]
    times = Clock.of(roles.every).ceiling(rows.times[order], f"the column {roles.time!r}")
    opens = np.append(True, (unit[1:] != unit[:-1]) | (times[1:] != times[:-1]))
    bins = opens.cumsum() - 1
    result = replace(rows, unit=unit[opens], times=times[opens], values={})
    for name, column in rows.values.items():
        column = column[order]
        grouped = pd.Series(column).groupby(bins)
        if name in roles.summed and name in levels and levels[name] != ("0", "1"):
            raise InputError(f"summed names {name!r}, which is categorical")
        kept = grouped.sum(min_count=1) if name in roles.summed else grouped.last()
        result.values[name] = kept.to_numpy(copy=True)
        if name in roles.summed and name in levels and (kept > 1).any():
            raise InputError(
                f"the treatment {name!r} was 0 or 1 in training, but its sum is {kept.max():g} "
                f"{result.where(int(kept.idxmax()))}"
            )
        replaced = np.abs(column - result.values[name][bins]) > 0
        if name in roles.static and replaced.any():
            raise InputError(
                f"the static column {name!r} changes {rows.where(int(order[replaced.argmax()]))}; "
                "correct that cell, or name the column in covariates"
            )
        if name in roles.treatments and name not in roles.summed and replaced.any():
            warnings.warn(
                f"the treatment {name!r} changes within {len(np.unique(bins[replaced])):,} of "
                f"{len(kept):,} bins, which keep its last value; if it is an amount, name it in "
                "summed, and otherwise consider a shorter step",
                stacklevel=2,
            )
    return result
