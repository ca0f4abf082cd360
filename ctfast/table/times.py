"""Reads a time column as whole numbers or as dates."""

import re
import warnings
from typing import TypeAlias

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from ctfast.errors import InputError
from ctfast.table.cells import Where, distinct, numbers, value_of

Times: TypeAlias = np.ndarray | pd.DatetimeIndex  # int64, or dates


def _parse(cells: list[str], spelling: str) -> pd.DatetimeIndex:
    """NaT where a cell has another spelling. Times with differing offsets become UTC."""
    offsets = {
        match[0]
        for cell in cells
        if (match := re.search(r"(?<=\d)\s?(Z|[+-]\d\d:?\d\d)$", cell)) and ":" in cell
    }
    return pd.DatetimeIndex(
        pd.to_datetime(cells, format=spelling, errors="coerce", utc=len(offsets) > 1)
    )


def _spellings(cells: list[str]) -> list[str]:
    if re.match(r"\d{4}-\d", cells[0]):
        return ["ISO8601"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns when it cannot honour `dayfirst`
        guesses = {
            guess_datetime_format(cell, dayfirst=first)
            for cell in (*cells[:24], cells[-1])
            for first in (False, True)
        }
    # Nobody writes the year, then the day, then the month.
    return sorted(guess for guess in guesses if guess and not re.match(r"%Y.?%d", guess))


def _dates(cells: list[str], name: str, date_format: str | None, where: Where) -> pd.DatetimeIndex:
    """`date_format` is tried first, and settles what the cells leave open."""
    try:
        if date_format and not (stated := _parse(cells, date_format)).hasnans:
            return stated
        readings = {spelling: _parse(cells, spelling) for spelling in _spellings(cells)}
    except (ValueError, re.error) as error:
        raise InputError(f"cannot read the dates in the column {name!r}: {error}") from error
    complete = {spelling: dates for spelling, dates in readings.items() if not dates.hasnans}
    if not complete:
        nearest = min((dates.isna() for dates in readings.values()), key=np.sum, default=[True])
        bad = int(np.argmax(nearest))
        raise InputError(
            f"the time column {name!r} must hold whole numbers or dates of one spelling, but has "
            f"{cells[bad]!r} {where(bad)}; correct that cell, or give the spelling as date_format"
        )
    (spelling, dates), *others = complete.items()
    for other, other_dates in others:
        if (differs := dates != other_dates).any():
            raise InputError(
                f"the date {cells[int(differs.argmax())]!r} in the column {name!r} is ambiguous; "
                f"give date_format={spelling!r} or date_format={other!r}"
            )
    return dates


def read_times(column: pd.Series, name: str, date_format: str | None, where: Where) -> Times:
    if (empty := column.isna().to_numpy()).any():
        raise InputError(
            f"the time column {name!r} is empty {where(int(empty.argmax()))}; give every row a time"
        )
    if column.dtype.kind == "M":
        return pd.DatetimeIndex(column)
    if column.dtype.kind == "m":
        raise InputError(
            f"the time column {name!r} holds durations; divide them by the step, to get whole "
            "numbers"
        )
    if column.dtype.kind in "iu":
        values = column.to_numpy()
    else:
        if column.dtype.kind not in "fb":
            codes, cells = distinct(column, name)
            if 2 * sum(isinstance(value_of(cell), str) for cell in cells) > len(cells):
                text = [str(cell).strip() for cell in cells]  # date objects print as ISO 8601
                return _dates(
                    text, name, date_format, lambda cell: where(int(np.argmax(codes == cell)))
                )[codes]
        values = numbers(column, name, where)
    exact = 2**53 if values.dtype.kind == "f" else 2**62
    if (bad := ~((np.abs(values) < exact) & (values == np.round(values)))).any():
        row = int(bad.argmax())
        raise InputError(
            f"the time column {name!r} must hold whole numbers or dates, but has {values[row]} "
            f"{where(row)}; count time in a unit that makes every time whole"
        )
    return values.astype(np.int64)
