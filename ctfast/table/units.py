"""Reads whose rows they are, from one column or several."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError
from ctfast.table import cells
from ctfast.table.roles import Roles

Label = tuple  # a unit's value in each of the columns that name it
_SUMMARIES = ("total", "totals", "grand total", "sum", "mean", "average")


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
    """The distinct units, and each row's index among them, whatever the order of the rows. Units
    of several columns are a MultiIndex."""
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
    """The values in each of the columns that name them."""
    if not isinstance(units, pd.MultiIndex):
        return [units]
    return [units.get_level_values(level) for level in range(units.nlevels)]


def labels_of(units: pd.Index) -> list[Label]:
    """NumPy's numbers keep their type, which answers have too."""
    parts = (list(x.values) if x.dtype.kind in "iu" else x.tolist() for x in unit_parts(units))
    return list(zip(*parts, strict=True))


def plain_label(label: Label) -> Any:
    """As a user names that unit."""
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
    """The keys of these units, in the order of `read_units`."""
    if len(labels) < 2:
        return list(labels)
    parts: list[Any] = []
    for values in zip(*labels.values(), strict=True):
        if all(isinstance(x, int | np.integer) for x in values):
            parts.append(values)
        else:
            parts.append([(len(key), key) for key in map(cells.unit_key, values)])
    return [key for *_, key in sorted(zip(*parts, labels, strict=True))]
