"""Reads a column's cells as numbers or as levels."""

import re
from collections.abc import Callable, Collection
from typing import TypeAlias

import numpy as np
import pandas as pd

from ctfast.errors import InputError

# "none" is not among these: it is a common level of a treatment.
MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "."})
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-]?inf(inity)?", re.ASCII)
# Such as "1,200", "<5" or "12 %": never levels, unless the user says so.
_LIKE_A_NUMBER = re.compile(r"[<>=≤≥~$€£+\u2212\s(-]*[.,]?\d[\d.,'\s]*[%$€£)]?")

Column: TypeAlias = pd.Series | np.ndarray
Where = Callable[[int], str]  # names a row, for a message


def value_of(cell: object) -> float | str:
    """A cell as a number, NaN if it is missing, or else as text without case or outer spaces."""
    if isinstance(cell, int | float | np.number | np.bool_):
        return float(cell)
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return np.nan
    text = str(cell).strip().casefold()
    if text in MISSING:
        return np.nan
    return float(text) if NUMBER.fullmatch(text) else _TRUTH.get(text, text)


def level_of(cell: object) -> str | None:
    """One spelling for each level: 1, 1.0, "1" and "yes" are one, as are "Low" and "low"."""
    value = value_of(cell)
    if isinstance(value, str):
        return value
    return None if np.isnan(value) else repr(value + 0.0).removesuffix(".0")


def _is_numeric(column: Column) -> bool:
    return column.dtype.kind in "biuf"


def distinct(column: Column, name: str) -> tuple[np.ndarray, list]:
    """Each cell's index among the distinct cells, -1 if it is empty, and those cells."""
    try:
        codes, cells = pd.factorize(column)
    except TypeError as error:
        raise InputError(f"the column {name!r} must hold single values ({error})") from error
    return codes, cells.tolist()


def holds_levels(column: pd.Series, name: str) -> bool:
    """Whether a column is categorical. A few words among numbers are errors, not levels."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    if _is_numeric(column):
        return False
    if column.dtype.kind in "mM":
        raise InputError(f"the column {name!r} holds times; turn them into numbers, such as days")
    values = {value for value in map(value_of, distinct(column, name)[1]) if value == value}
    words = sum(isinstance(x, str) and not _LIKE_A_NUMBER.fullmatch(x) for x in values)
    return words > len(values) - words


def numbers(column: Column, name: str, where: Where, remedy: str = "") -> np.ndarray:
    """float64, with NaN for missing cells."""
    if _is_numeric(column):
        if isinstance(column, np.ndarray):
            return column.astype(np.float64)
        return column.to_numpy(np.float64, na_value=np.nan, copy=True)
    codes, cells = distinct(column, name)
    values = [value_of(cell) for cell in cells]
    for code, value in enumerate(values):
        if isinstance(value, str):
            raise InputError(
                f"the column {name!r} must hold numbers, but has {cells[code]!r} "
                f"{where(int(np.argmax(codes == code)))}; correct that cell{remedy}"
            )
    return np.array([*values, np.nan], dtype=np.float64)[codes]


def levels_in(column: Column, name: str) -> tuple[str, ...]:
    found = {level_of(cell) for cell in distinct(column, name)[1]}
    return tuple(sorted(level for level in found if level is not None))


def zero_level(levels: Collection[str]) -> str:
    """The level that stands for no treatment."""
    return "none" if "none" in levels and "0" not in levels else "0"


UNSEEN = -1.0


def level_codes(column: Column, name: str, levels: tuple[str, ...]) -> np.ndarray:
    """Each cell's index in `levels` as float64: NaN if it is missing, UNSEEN if it is not there."""
    codes, cells = distinct(column, name)
    index: dict[str | None, float] = {level: code for code, level in enumerate(levels)}
    index[None] = np.nan
    return np.array([*(index.get(level_of(cell), UNSEEN) for cell in cells), np.nan])[codes]


def unit_key(unit: object) -> str:
    """What identifies a unit across tables: 7, 7.0 and "7" are the same, and "007" is another."""
    if isinstance(unit, float) and unit.is_integer():
        return str(int(unit))
    return str(unit).strip()
