"""Reads a table's header and its cells, as names, numbers and levels, however they are spelled."""

import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError, listing

# "none" is not among these: it is a common level of a treatment.
MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "."})
_TRUTH: dict[float | str, int] = dict.fromkeys(("true", "yes", "checked"), 1)
_TRUTH |= dict.fromkeys(("false", "no", "unchecked"), 0)
_LETTERS: dict[float | str, int] = {"t": 1, "y": 1, "f": 0, "n": 0}  # as levels, they may be others
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-]?inf(inity)?", re.ASCII)
# Such as "1,200", "<5" or "12 %": never levels, unless the user says so.
_LIKE_A_NUMBER = re.compile(r"[<>=≤≥~$€£+\u2212\s(-]*[.,]?\d[\d.,'\s]*[%$€£)]?")
# Such as "10 mg". A few of these are levels, and more are measurements.
_WITH_A_UNIT = re.compile(r"[+-]?[\d.,]+\s*[^\d\s.,+-][^\d]*\d?")
_FEW = 12
_STRAY = 0.05  # words for each other cell
LARGEST = 1e100  # the squares of larger cells would overflow
UNSEEN = -1.0  # the code of a level that training did not see

Column: TypeAlias = pd.Series | list
RawColumns = dict[str, pd.Series]
Where = Callable[[int], str]  # names a row, for a message
HEADER_ROWS = 50  # a header is looked for this far down, below titles and notes


def by_position(row: int) -> str:
    return f"in data row {row + 1}"


@lru_cache(maxsize=4096)
def _seen_as(letter: str) -> str:
    kind = unicodedata.category(letter)
    if kind == "Pd" or letter == "\u2212":
        return "-"
    if (kind in ("Cc", "Cf") and not letter.isspace()) or "\ufe00" <= letter <= "\ufe0f":
        return ""
    if unicodedata.decomposition(letter).startswith(("<sup", "<sub", "<circle", "<fraction")):
        return letter  # 10² is not 102
    return unicodedata.normalize("NFKC", letter)


def visible(text: str) -> str:
    """Gives one spelling for texts that look the same, whatever their Unicode form, kinds of space
    and dash, and invisible marks."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", "".join(map(_seen_as, text)))
    return " ".join(text.split())


def _written(cell: object) -> str:
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else str(cell)


def _text(cell: object) -> str:
    return visible(unicodedata.normalize("NFKC", _written(cell))).casefold()


def value_of(cell: object) -> float | str:
    """Reads a cell as a number, as NaN if missing, or else as text without case or outer spaces."""
    if isinstance(cell, int):  # which may be too large for a float
        return float(min(max(cell, -sys.float_info.max), sys.float_info.max))
    if isinstance(cell, float | np.number | np.bool_):
        return float(cell)
    if cell is None or cell is pd.NA or cell is pd.NaT or (text := _text(cell)) in MISSING:
        return np.nan
    return float(text) if NUMBER.fullmatch(text) else text


def level_of(cell: object) -> str | None:
    """Gives one spelling for each level: 1, 1.0, "1" and "yes" are one, as are "Low" and "low".

    Other numbers keep their spelling, since "038.1", "38.1" and "38.10" may be different codes.
    """
    if (value := value_of(cell)) != value:
        return None
    if re.fullmatch(r"\d+,0", text := _text(cell)):  # a whole number, with a decimal comma
        return text[:-2]
    return str(_TRUTH.get(text, text if isinstance(value, str) else text.removesuffix(".0")))


def is_numeric(column: Column) -> bool:
    """Tells whether the types alone show that every cell is a number."""
    if isinstance(column, list):
        return {type(cell) for cell in column} <= {int, float}
    return column.dtype.kind in "biuf"


def distinct(column: Column, name: str) -> tuple[np.ndarray, list]:
    """Gives each cell's index among the distinct cells (-1 if it is empty), and those cells."""
    array = np.fromiter(column, object) if isinstance(column, list) else column
    try:
        codes, cells = pd.factorize(array)
    except TypeError as error:
        raise InputError(f"the column {name!r} must hold single values ({error})") from error
    if cells.dtype == np.float32:
        return codes, [float(str(cell)) for cell in np.asarray(cells)]  # 0.1, not 0.10000000149
    return codes, cells.tolist()


def holds_levels(column: pd.Series, name: str) -> bool:
    """Tells whether a column is categorical. A few words among numbers are errors, not levels."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    if is_numeric(column):
        return False
    if column.dtype.kind in "mM":
        raise InputError(f"the column {name!r} holds times; turn them into numbers, such as days")
    values = {value for value in map(value_of, distinct(column, name)[1]) if value == value}
    words = {x for x in values if isinstance(x, str) and not _LIKE_A_NUMBER.fullmatch(x)}
    if words <= _TRUTH.keys():
        return False
    measurements = {word for word in words if _WITH_A_UNIT.fullmatch(word)}
    return 2 * len(words - measurements if len(measurements) > _FEW else words) > len(values)


def numbers(column: Column, name: str, where: Where, remedy: str = "") -> np.ndarray:
    """Reads the cells as float64, with NaN for missing ones. A word is an error."""
    if is_numeric(column):
        if isinstance(column, list):
            with suppress(OverflowError):
                return np.array(column, np.float64)
            return np.array(list(map(value_of, column)))
        return column.to_numpy(np.float64, na_value=np.nan, copy=True)
    codes, cells = distinct(column, name)
    values = [value_of(cell) for cell in cells]
    if all(x in (0, 1) or x != x for x in values if not isinstance(x, str)):
        values = [_TRUTH.get(x, _LETTERS.get(x, x)) for x in values]
    for code, value in enumerate(values):
        if isinstance(value, str):
            raise InputError(
                f"the column {name!r} must hold numbers, but has {cells[code]!r} "
                f"{where(int(np.argmax(codes == code)))}; correct that cell{remedy}"
            )
    return np.array([*values, np.nan], dtype=np.float64)[codes]


def levels_in(column: Column, name: str) -> dict[str, str]:
    """Maps each level to one of its spellings in the column."""
    written = sorted((_written(x).strip(), level_of(x) or "") for x in distinct(column, name)[1])
    return {level: text for text, level in reversed(written) if level}


def stray_words(column: Column, name: str) -> list:
    """Gives the cells with words, if they are rare among numbers, or among yes and no."""
    codes, cells = distinct(column, name)
    counts = np.bincount(codes + 1, minlength=len(cells) + 1)[1:]
    values = [_TRUTH.get(x, x) for x in map(value_of, cells)]
    words = [k for k, x in enumerate(values) if isinstance(x, str)]
    others = [k for k, x in enumerate(values) if not isinstance(x, str) and x == x]
    rare = counts[words].sum() <= counts[others].sum() * _STRAY
    return [cells[k] for k in words] if rare and len({values[k] for k in others}) > 1 else []


def zero_level(levels: Collection[str]) -> str:
    """Gives the level that stands for no treatment."""
    return "none" if "none" in levels and "0" not in levels else "0"


@lru_cache(maxsize=256)
def level_coder(levels: tuple[str, ...]) -> Callable[[object], float]:
    """Makes a function that gives one cell's index in `levels`, or NaN, or UNSEEN."""
    index: dict[str | None, float] = {visible(level): code for code, level in enumerate(levels)}
    index[None] = np.nan
    by_value: dict[float | str, float] = {}
    for code, value in enumerate(map(value_of, levels)):
        by_value[value] = UNSEEN if value in by_value else code

    @lru_cache(maxsize=1024, typed=True)
    def code_of(cell: object) -> float:
        if (level := level_of(cell)) in index:
            return index[level]
        # "3.00" is "3". A model from before version 0.3 has bytes as Python prints them.
        return by_value.get(value_of(cell), by_value.get(value_of(str(cell)), UNSEEN))

    return code_of


def level_codes(column: Column, name: str, levels: tuple[str, ...]) -> np.ndarray:
    """Gives each cell's index in `levels` as float64: NaN if it is missing, UNSEEN if unknown."""
    if isinstance(column, list):
        with suppress(TypeError):  # `distinct` names the fault
            code_of = level_coder(levels)
            known = {cell: code_of(cell) for cell in set(column)}
            return np.fromiter((known[cell] for cell in column), np.float64, len(column))
    codes, cells = distinct(column, name)
    return np.array([*map(level_coder(levels), cells), np.nan])[codes]


def unit_key(unit: object) -> str:
    """Gives the text that identifies a unit in any table: 7, 7.0 and "7" are one, but not "007"."""
    if type(unit) is int:
        return str(unit)
    if isinstance(unit, tuple):  # of several columns
        return "\x1f".join(map(unit_key, unit))
    if isinstance(unit, float) and unit.is_integer():
        return str(int(unit))
    text = visible(str(unit))
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def fold(name: object) -> str:
    return visible(str(name)).casefold()


def header_scores(rows: Iterable[Iterable[object]], names: Sequence[str]) -> list[tuple[int, int]]:
    """Scores each row as a header: by the names that it has, then by its filled cells."""
    wanted = {fold(name) for name in names}
    filled = [{fold(cell) for cell in row if not pd.isna(cell)} - {""} for row in rows]
    return [(len(cells & wanted), len(cells)) for cells in filled] or [(0, 0)]


def locate(
    header: Sequence[object], names: Iterable[str], where: str, optional: Iterable[str] = ()
) -> dict[str, int]:
    """Finds the position of each name in the header. `where` names the table in messages."""
    exact: dict[str, list[int]] = {}
    folded: dict[str, list[int]] = {}
    for position, cell in enumerate(header):
        exact.setdefault(str(cell).strip(), []).append(position)
        folded.setdefault(fold(cell), []).append(position)
    required = list(names)
    wanted = [*required, *optional]
    found: dict[str, int] = {}
    for name in wanted:
        # A column that spells another wanted name exactly is that name's alone.
        positions = exact.get(name.strip()) or [
            position for position in folded.get(fold(name), []) if header[position] not in wanted
        ]
        if len(positions) > 1:
            raise InputError(f"{where} has {len(positions)} columns called {name!r}; keep one")
        if positions and positions[0] in found.values():
            raise InputError(f"the column {name!r} is named twice; a column can have only one role")
        if positions:
            found[name] = positions[0]
        elif name in required:
            near = get_close_matches(name, list(exact), n=1)
            hint = f"did you mean {near[0]!r}? " if near else ""
            raise InputError(
                f"{where} has no column {name!r}; {hint}its columns are {listing(exact, 40)}"
            )
    return found


class Wanted(NamedTuple):
    """Says which columns to read from a table, and how."""

    names: Sequence[str]
    labels: Sequence[str]  # those that a text file must give as they are written, such as "007"
    optional: Sequence[str] = ()
    numeric: Sequence[str] = ()  # those that are never categorical
    undecided: Sequence[str] = ()  # those that training may yet find to be categorical
    dotted: set[str] | None = None  # those known to have points between thousands; reading adds
    commas: set[str] | None = None  # reading adds those that it finds to have decimal commas

    def may_be_numbers(self, name: str) -> bool:
        return name in self.numeric or name not in self.labels
