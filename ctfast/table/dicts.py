"""Takes rows as a list of dicts, as JSON brings them."""

from collections.abc import Collection, Mapping
from datetime import date, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError
from ctfast.table.names import locate
from ctfast.table.roles import Roles

_CELLS = (
    float,
    str,
    type(None),
    date,
    timedelta,
    Decimal,
    UUID,
    np.generic,
    pd.Period,
    type(pd.NA),
)


def _spellings(keys: tuple, columns: tuple, optional: Collection, number: int) -> dict:
    """Each column's key. A row may leave columns out, but not if it also has a key that the model
    does not know, since that may be a misspelling."""
    if set(keys) <= set(columns):
        return {name: name for name in keys}
    found = locate(keys, (), f"row {number}", columns)
    unknown = [key for place, key in enumerate(keys) if place not in found.values()]
    lacking = [name for name in columns if name not in found and name not in optional]
    if unknown and lacking:
        raise InputError(
            f"row {number} has {unknown[0]!r}, which the model does not know, and lacks "
            f"{lacking[0]!r}; correct that name, or leave it out"
        )
    return {name: keys[place] for name, place in found.items()}


def _check_cell(cell: object, name: str, number: int) -> None:
    if not isinstance(cell, int):
        raise InputError(
            f"the column {name!r} must hold single values, but has {type(cell).__name__} in row "
            f"{number}"
        )
    if not -(2**63) <= cell < 2**63:
        raise InputError(f"the column {name!r} has too long a number in row {number}")


def named_rows(rows: list, columns: tuple[str, ...], optional: Collection[str] = ()) -> list[dict]:
    """With only those columns, spelled as they are there."""
    if not rows:
        raise InputError("the table has no rows")
    known: dict[tuple, dict] = {}
    named = []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict | Mapping):
            raise InputError(
                f"row {number} must map columns to values, not be {type(row).__name__}"
            )
        if (keys := tuple(row)) not in known:
            known[keys] = _spellings(keys, columns, optional, number)
        named.append({name: row[key] for name, key in known[keys].items()})
        for name, cell in named[-1].items():
            if not isinstance(cell, _CELLS):
                _check_cell(cell, name, number)
    return named


def frame_of(rows: list, roles: Roles) -> pd.DataFrame:
    """A column that a row leaves out was not measured there."""
    named = named_rows(rows, roles.columns)
    return pd.DataFrame({name: [row.get(name) for row in named] for name in roles.columns})
