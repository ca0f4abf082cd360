"""Reads a time column as whole numbers or as dates."""

import re
import warnings
from contextlib import suppress
from datetime import date
from typing import TypeAlias

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from ctfast.base.errors import InputError
from ctfast.table.cells import Where, by_position, distinct, numbers, unit_key, value_of

Times: TypeAlias = np.ndarray | pd.DatetimeIndex  # int64, or dates

_OFFSET = re.compile(r"(?<=:\d\d)(\.\d+)?\s?(Z|[+-]\d\d:?\d\d)$")
_YEAR = r"(?P<year>\d{4})"
_PERIOD = r"(?P<kind>[QqWw])(?P<number>\d\d?)"
# Usual spellings that pandas does not guess.
_DAY_FIRST = ["%d/%m/%y", "%d.%m.%y", "%d-%m-%y", "%d-%b-%y", "%d %b %y", "%d/%m/%Y", "%d%b%Y"]
_MONTH_FIRST = ["%m/%d/%y", "%m-%d-%y", "%m/%d/%Y"]
_HOURS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_UNGUESSED = [day + hour for day in ("%Y-%m-%d", *_DAY_FIRST, *_MONTH_FIRST) for hour in _HOURS]
_UNGUESSED += ["%b-%y", "%b %Y", "%B %Y", "%m/%Y"]


def _parse(cells: list[str], spelling: str) -> pd.DatetimeIndex:
    """The cells as dates, with NaT where one has another spelling.

    Times with differing UTC offsets become UTC, unless they are days: all at one hour on the wall.
    """
    if len({match[2] for cell in cells if (match := _OFFSET.search(cell))}) < 2:
        return pd.DatetimeIndex(pd.to_datetime(cells, format=spelling, errors="coerce"))
    wall = _parse([_OFFSET.sub(r"\1", cell) for cell in cells], spelling.removesuffix("%z").strip())
    if (wall - wall.normalize()).nunique() == 1:
        return wall
    return pd.DatetimeIndex(pd.to_datetime(cells, format=spelling, errors="coerce", utc=True))


def _order(spelling: str | None) -> str | None:
    """Which of day and month comes first, where both are numbers before the year."""
    match = re.match(r"(%[dm]).?%[dm]", spelling or "")
    return match[1] if match else None


def _spellings(cells: list[str]) -> list[str]:
    if re.match(r"\d{4}-\d", cells[0]) and not _parse(cells[:1], "ISO8601").hasnans:
        return ["ISO8601"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns when it cannot honour `dayfirst`
        guesses = {
            guess_datetime_format(cell, dayfirst=first)
            for cell in (*cells[:24], cells[-1])
            for first in (False, True)
        }
    guesses |= {spelling for spelling in _UNGUESSED if not _parse(cells[:1], spelling).hasnans}
    # Nobody writes the year, then the day, then the month.
    return sorted(guess for guess in guesses if guess and not re.match(r"%Y.?%d", guess))


def _dates(
    codes: np.ndarray, cells: list[str], name: str, date_format: str | None, where: Where
) -> tuple[pd.DatetimeIndex, str]:
    """Each cell's date, and their spelling: `date_format` or another, but never its reverse."""
    readings = {}
    try:
        if date_format:
            readings[date_format] = _parse(cells, date_format)
        if not date_format or readings[date_format].hasnans:
            allowed = (None, _order(date_format)) if _order(date_format) else (None, "%d", "%m")
            readings |= {x: _parse(cells, x) for x in _spellings(cells) if _order(x) in allowed}
    except (ValueError, re.error) as error:
        raise InputError(f"cannot read the dates in the column {name!r}: {error}") from error
    complete = {spelling: dates for spelling, dates in readings.items() if not dates.hasnans}
    if not complete:
        failures = min((dates.isna() for dates in readings.values()), key=np.sum, default=[True])
        bad = int(np.argmax(failures))
        wanted = "whole numbers or dates of one spelling"
        if date_format:
            wanted = f"dates spelled {date_format!r}"
        raise InputError(
            f"the time column {name!r} must hold {wanted}, but has {cells[bad]!r} "
            f"{where(int(np.argmax(codes == bad)))}; correct that cell, or fit with the spelling "
            "as date_format"
        )
    (spelling, dates), *others = complete.items()
    for other, other_dates in others:
        if (differs := dates != other_dates).any():
            raise InputError(
                f"the date {cells[int(differs.argmax())]!r} in the column {name!r} is ambiguous; "
                f"write dates as YYYY-MM-DD, or fit with date_format={spelling!r} or "
                f"date_format={other!r}"
            )
    if "%y" in spelling and dates.year.max() - dates.year.min() > 80:
        raise InputError(
            f"the column {name!r} has years of two digits, which would be read as "
            f"{dates.year.min()} and {dates.year.max()}; write them with four"
        )
    return dates, spelling


def without_decimal_commas(column: pd.Series) -> pd.Series:
    """Writes times such as "1,5" with a point. Alone, "1,500" could be a thousand and more."""
    if isinstance(first := column.iloc[0], str) and re.fullmatch(r"[+-]?\d+(,\d+)?", first):
        text = column.astype(str)
        if text.str.fullmatch(r"[+-]?\d+,(\d\d?|\d{4,})").any():
            return text.str.replace(",", ".")
    return column


def _first_day(cell: str) -> str:
    """The first day of a quarter or an ISO week, which have no date format. Other cells stay."""
    for pattern in (rf"{_YEAR}[ /-]?{_PERIOD}", rf"{_PERIOD}[ /-]{_YEAR}"):
        if match := re.fullmatch(pattern, cell):
            year = int(match["year"])
            number = int(match["number"])
            with suppress(ValueError):
                if match["kind"] in "Qq":
                    return str(date(year, 3 * number - 2, 1))
                return str(date.fromisocalendar(year, number, 1))
    return cell


def _date_cells(
    column: pd.Series, name: str, date_format: str | None
) -> tuple[np.ndarray, list[str]] | None:
    """The column's distinct cells as text, if they spell dates."""
    digits_only = bool(date_format and re.fullmatch(r"(%[YymdHMSj])+", date_format))
    if column.dtype.kind in "mMb" or (column.dtype.kind in "iuf" and not digits_only):
        return None
    codes, cells = distinct(column, name)
    if digits_only or 2 * sum(isinstance(value_of(cell), str) for cell in cells) > len(cells):
        texts = [unit_key(cell) for cell in cells]  # date objects print as ISO 8601
        return codes, texts if _first_day(texts[0]) == texts[0] else list(map(_first_day, texts))
    return None


def training_date_format(column: pd.Series, name: str, date_format: str | None) -> str | None:
    """What the model keeps, so that any history has the training table's order of day and month."""
    if date_format or column.hasnans:
        return date_format
    if found := _date_cells(column, name, None):
        _, spelling = _dates(*found, name, None, by_position)
        return spelling if _order(spelling) else None
    for spelling, size in (("%Y%m%d", 10_000), ("%Y%m", 100)):
        if column.dtype.kind in "iuf" and column.between(1900 * size, 2101 * size).all():
            cells = [unit_key(cell) for cell in distinct(column, name)[1]]
            # Within one year, months step alike as numbers and as dates.
            matters = size > 100 or column.min() // size < column.max() // size
            if matters and not _parse(cells, spelling).hasnans:
                raise InputError(
                    f"the time {cells[0]} in the column {name!r} may be a number or a date; give "
                    f"date_format={spelling!r}, or count time from a smaller number"
                )
    return None


def read_times(
    column: pd.Series, name: str, date_format: str | None, where: Where, rounded_up: bool = False
) -> Times:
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
    if found := _date_cells(column, name, date_format):
        codes, cells = found
        dates, _ = _dates(codes, cells, name, date_format, where)
        return dates[codes]
    values = column.to_numpy() if column.dtype.kind in "iu" else numbers(column, name, where)
    values = np.ceil(values) if rounded_up and values.dtype.kind == "f" else values
    exact = 2**53 if values.dtype.kind == "f" else 2**62
    if (bad := ~((np.abs(values) < exact) & (values == np.round(values)))).any():
        row = int(bad.argmax())
        raise InputError(
            f"the time column {name!r} must hold whole numbers or dates, but has {values[row]} "
            f"{where(row)}; count time in a unit that makes all times whole, or fit with every=1 "
            "to bin them"
        )
    return values.astype(np.int64)
