"""Reads a time column as whole numbers, dates, periods or durations."""

import re
from contextlib import suppress
from datetime import date
from typing import TypeAlias

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from ctfast.base.errors import InputError
from ctfast.data.cells import Where, by_position, distinct, numbers, unit_key, value_of

Times: TypeAlias = np.ndarray | pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex

_OFFSET = re.compile(r"(?<=:\d\d)(\.\d+)?\s?(Z|[+-]\d\d:?\d\d)$")
_YEAR = r"(?P<year>\d{4})"
_PERIOD = r"(?P<kind>[HQMW])(?P<number>\d\d?)"
_MONTHS = {"H": 6, "Q": 3, "M": 1}  # in a half, a quarter and a month
_WEEK = re.compile(r"%[VWU]")
_UNITS = "d|h|s|(week|day|hour|hr|minute|min|second|sec)s?"
_DURATION = re.compile(rf"-?(\d+:\d\d[\d:.]*|[\d.]+ ?({_UNITS})\b.*|P[\dT].*)", re.I)
_DAY_THEN_MONTH = re.compile(r"(?<![\d:])(1[3-9]|[23]\d)([-/. ]?)\d\d?\2(\d\d|\d{4})(?!\d)")
# Usual spellings that pandas does not guess.
_DAY_FIRST = ["%d/%m/%y", "%d.%m.%y", "%d-%m-%y", "%d-%b-%y", "%d %b %y", "%d/%m/%Y", "%d%b%Y"]
_MONTH_FIRST = ["%m/%d/%y", "%m-%d-%y", "%m/%d/%Y"]
_HOURS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_UNGUESSED = [day + hour for day in ("%Y-%m-%d", *_DAY_FIRST, *_MONTH_FIRST) for hour in _HOURS]
_UNGUESSED += ["%b-%y", "%b %Y", "%B %Y", "%m/%Y"]


def _parse(cells: list[str], spelling: str) -> pd.DatetimeIndex:
    """Reads the cells as dates, with NaT where one has another spelling.

    Times with differing UTC offsets become UTC, unless they are days: all at one hour on the wall.
    """
    if _WEEK.search(spelling) and not re.search(r"%[uwaAdj]", spelling):  # so its first day
        spelling = spelling.replace("%Y", "%G") if "%V" in spelling else spelling
        cells = [f"{cell} {0 if '%U' in spelling else 1}" for cell in cells]
        spelling += " %w"
    if len({match[2] for cell in cells if (match := _OFFSET.search(cell))}) < 2:
        return pd.DatetimeIndex(pd.to_datetime(cells, format=spelling, errors="coerce"))
    wall = _parse([_OFFSET.sub(r"\1", cell) for cell in cells], spelling.removesuffix("%z").strip())
    if (wall - wall.normalize()).nunique() == 1:
        return wall
    return pd.DatetimeIndex(pd.to_datetime(cells, format=spelling, errors="coerce", utc=True))


def _order(spelling: str | None) -> str | None:
    """Tells which of day and month comes first, where both are numbers before the year."""
    match = re.match(r"(%[dm]).?%[dm]", spelling or "")
    return match[1] if match else None


def _guesses(cell: str) -> set[str | None]:
    """Gives pandas's guess in both orders of day and month. It warns if asked for a wrong one."""
    day_first = not re.search(r"\d{4}[-/.]\d\d?[-/.]", cell) and bool(_DAY_THEN_MONTH.search(cell))
    guess = guess_datetime_format(cell, dayfirst=day_first)
    return {guess, guess and re.sub(r"%m(.?)%d", r"%d\1%m", guess)}


def _spellings(cells: list[str]) -> list[str]:
    if re.match(r"\d{4}-\d", cells[0]) and not _parse(cells[:1], "ISO8601").hasnans:
        return ["ISO8601"]
    guesses = {guess for cell in (*cells[:24], cells[-1]) for guess in _guesses(cell)}
    guesses |= {spelling for spelling in _UNGUESSED if not _parse(cells[:1], spelling).hasnans}
    # Nobody writes the year, then the day, then the month.
    return sorted(guess for guess in guesses if guess and not re.match(r"%Y.?%d", guess))


def _dates(
    codes: np.ndarray, cells: list[str], name: str, date_format: str | None, where: Where
) -> tuple[pd.DatetimeIndex, str]:
    """Gives the dates and their spelling: `date_format` or another, but never its reverse."""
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
            "as date_format, such as '%G-%V' for a year and a week"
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


def _first_day(cell: str) -> str:
    """Gives the first day of a span, or a period such as 2024Q1 or 2024-W05. Other cells stay."""
    if span := re.fullmatch(r"(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d", cell):
        return span[1]
    for pattern in (rf"{_YEAR}[ /-]?{_PERIOD}", rf"{_PERIOD}[ /-]{_YEAR}"):
        if match := re.fullmatch(pattern, cell.upper()):
            year = int(match["year"])
            number = int(match["number"])
            with suppress(ValueError):
                if months := _MONTHS.get(match["kind"]):
                    return str(date(year, months * (number - 1) + 1, 1))
                return str(date.fromisocalendar(year, number, 1))
    return cell


def duration(text: str) -> pd.Timedelta:
    """Reads text as a length of time, or gives NaT if it is not one."""
    if re.match(r"-?P[^T]*[YM]", text):  # pandas would take ISO 8601's months for minutes
        return pd.NaT
    if not text.lstrip("-").startswith("P"):  # ISO 8601's letters stay as they are
        # pandas warns of other spellings of these units, and wants a clock time's seconds.
        text = re.sub(r"(?<![a-z])(d|w|weeks?)\b", lambda x: x[0][0].upper(), text.lower())
        text = re.sub(r"(?<=hr|in|ec)s\b", "", text)
        text = re.sub(r"^-?\d+:\d\d$", r"\g<0>:00", text)
    if re.search(r"[a-zA-Z:]", text):  # a bare number has no unit
        with suppress(ValueError, OverflowError):
            return pd.Timedelta(text)
    return pd.NaT


def _durations(codes: np.ndarray, cells: list[str], name: str, where: Where) -> pd.TimedeltaIndex:
    lengths = pd.TimedeltaIndex([duration(cell) for cell in cells])
    if lengths.hasnans:
        bad = int(lengths.isna().argmax())
        raise InputError(
            f"the time column {name!r} holds durations such as {cells[0]!r}, but has "
            f"{cells[bad]!r} {where(int(np.argmax(codes == bad)))}; correct that cell"
        )
    return lengths[codes]


def typed_times(column: pd.Series) -> pd.Series:
    """Gives a column the dtype that its cells have, if they are held as objects or categories."""
    if isinstance(column.dtype, pd.CategoricalDtype) and not column.hasnans:
        return column.astype(column.dtype.categories.dtype)
    if isinstance(column.iloc[0], pd.Period):
        return column.infer_objects()
    return column


def as_numbers(times: Times) -> np.ndarray:
    """Gives times as a covariate has them: durations in days, and dates in days since 1970."""
    if isinstance(times, np.ndarray):
        return times.astype(float)
    times = times.start_time if isinstance(times, pd.PeriodIndex) else times
    return np.asarray(times.as_unit("s").asi8 / 86_400)


def _date_cells(
    column: pd.Series, name: str, date_format: str | None
) -> tuple[np.ndarray, list[str]] | None:
    """Gives each row's code and the distinct cells as text, if they spell dates or durations."""
    digits_only = bool(date_format and re.fullmatch(r"(%[YymdHMSjGVWUu])+", date_format))
    not_text = "mMb" if digits_only else "mMbiuf"  # kinds of dtype
    if column.dtype.kind in not_text or isinstance(column.dtype, pd.PeriodDtype):
        return None
    codes, cells = distinct(column, name)
    if digits_only or 2 * sum(isinstance(value_of(cell), str) for cell in cells) > len(cells):
        texts = [unit_key(cell) for cell in cells]  # date objects print as ISO 8601
        if _first_day(texts[0]) != texts[0] and not _WEEK.search(date_format or ""):
            texts = list(map(_first_day, texts))
        return codes, texts
    return None


def training_date_format(column: pd.Series, name: str, date_format: str | None) -> str | None:
    """Gives the format that a model keeps, so that any history has its order of day and month."""
    if date_format or column.hasnans:
        return date_format
    if found := _date_cells(column, name, None):
        if _DURATION.fullmatch(found[1][0]):
            return None
        _, spelling = _dates(*found, name, None, by_position)
        return spelling if _order(spelling) else None
    for spelling, size in (("%Y%m%d", 10_000), ("%Y%m", 100), ("%G%V", 100)):
        if column.dtype.kind in "iuf" and column.between(1900 * size, 2101 * size).all():
            cells = [unit_key(cell) for cell in distinct(column, name)[1]]
            # Within one year, months and weeks step alike as numbers and as dates.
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
        return pd.TimedeltaIndex(column)
    if isinstance(column.dtype, pd.PeriodDtype):
        return pd.PeriodIndex(column)
    if found := _date_cells(column, name, date_format):
        codes, cells = found
        if not date_format and _DURATION.fullmatch(cells[0]):
            return _durations(codes, cells, name, where)
        dates, _ = _dates(codes, cells, name, date_format, where)
        return dates[codes]
    values = column.to_numpy() if column.dtype.kind in "iu" else numbers(column, name, where)
    values = np.ceil(values) if rounded_up and values.dtype.kind == "f" else values
    exact = 2**53 if values.dtype.kind == "f" else 2**62
    if (bad := ~((-exact < values) & (values < exact) & (values == np.round(values)))).any():
        row = int(bad.argmax())
        remedy = "count time in a unit that makes all times whole, or fit with every=1 to bin them"
        raise InputError(
            f"the time column {name!r} must hold whole numbers or dates, but has {values[row]} "
            f"{where(row)}; {'correct that cell' if rounded_up else remedy}"
        )
    return values.astype(np.int64)
