"""Rewrites numbers that have decimal commas or thousands separators as plain ones.

A cell such as "1,392.13" or "2,5" proves which mark is the decimal one, and "1,500" does not. That
follows the proof in its own column, or else in the table's other columns of numbers.
"""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ctfast.base.errors import InputError, warn
from ctfast.data.cells import MISSING, RawColumns, Wanted, distinct

_SPACES = " \u00a0\u2009\u202f'\u2019"  # these only ever separate thousands
_MINUS = "\u2212"
_PAIR = re.compile(r"(0|[1-9]\d*),([1-9]\d*)")
_FEW_ANSWERS = 30


def _style(decimal: str, other: str) -> str:
    """Gives the pattern of numbers with this decimal mark. Groups of two digits are India's."""
    grouped = rf"[1-9]\d?\d?(([{other}]\d\d\d)+|([{_SPACES}]\d\d\d)+)"
    indian = rf"|[1-9]\d?([{other}]\d\d)+[{other}]\d\d\d" if other == "," else ""
    digits = rf"(\d+|{grouped}{indian})([{decimal}]\d*)?|[{decimal}]\d+"
    return rf"^[+{_MINUS}-]?({digits})([eE][+-]?\d+)?$"


_POINT = _style(".", ",")
_COMMA = _style(",", ".")
_NUMERAL = f"{_POINT}|{_COMMA}"


def without_missing(cells: Any) -> Any:
    """Replaces each spelling of a missing value in Arrow text with null."""
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(sorted(MISSING))), None, cells)


def _matches(cells: Any, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def matching(cells: Any, pattern: str) -> Any:
    return cells.filter(pc.match_substring_regex(cells, pattern))


def mostly_numerals(cells: Any) -> bool:
    found, counts = pc.value_counts(cells).flatten()
    filled = without_missing(found).is_valid().to_numpy(zero_copy_only=False)
    counts = counts.to_numpy()
    return 2 * counts[_matches(found, _NUMERAL)].sum() > counts[filled].sum()


def _like_lists(cells: Any) -> bool:
    """Tells whether each cell could be two answers to a question: small numbers, or rising ones."""
    pairs = (_PAIR.fullmatch(cell.as_py()) for cell in pc.unique(cells))
    return all(pair and int(pair[1]) < max(int(pair[2]), _FEW_ANSWERS) for pair in pairs)


def may_have_thousands(cells: Any) -> bool:
    """Tells whether cells are like 950 beside 1.050: hundreds have no point, and every point has
    three digits after it."""
    if not pc.any(pc.match_substring(cells, ".")).as_py():
        return False
    if any(len(matching(x, r"\.(\d?\d?|\d{4,})$|^-?0\.|\d{4}")) for x in (cells[:100], cells)):
        return False
    return bool(len(matching(cells, r"^-?\d{3}$")))


class _Column:
    """Holds a column of Arrow text, and what its cells show of the decimal mark."""

    def __init__(self, name: str, cells: Any, may_be_levels: bool) -> None:
        self.name = name
        self.cells = cells
        self.point = _matches(cells, _POINT)  # whether each is a number with a decimal point
        self.comma = _matches(cells, _COMMA)  # whether each is one with a decimal comma
        only = {".": self.point & ~self.comma, ",": self.comma & ~self.point}
        self.proven = {mark for mark, proves in only.items() if proves.any()}
        self.with_commas = pc.filter(cells, only[","])  # those that prove a decimal comma
        self.like_lists = may_be_levels and "," in self.proven and _like_lists(self.with_commas)

    @property
    def is_witness(self) -> bool:
        """Tells whether all cells are numbers, so that their decimal mark speaks for the table."""
        others = without_missing(pc.filter(self.cells, ~self.point & ~self.comma))
        return not self.like_lists and others.null_count == len(others)

    def decimal_mark(self, shown: set[str], suspect: bool, separator: str, where: str) -> str:
        """Decides the mark of cells that could have either. `shown` are the marks that the table
        proves. Without any, a point is the decimal mark unless it is `suspect`."""
        marks = self.proven or shown
        # Among cells with commas between them, one column's decimal comma is no rule for the rest.
        if len(marks) == 1 and (self.proven or marks == {"."} or separator != ","):
            return min(marks)
        cells = matching(pc.filter(self.cells, self.point & self.comma), "[.,]")
        usual = "." in marks or not (marks or suspect)
        commas = matching(cells, ",")
        if not len(cells) or (usual and not len(commas)):
            return "."
        raise InputError(
            f"{(commas or cells)[0].as_py()!r} in the column {self.name!r} of {where} is "
            "ambiguous, since its mark may separate thousands or decimals; write numbers without "
            "thousands separators, with a decimal point and with commas between the cells"
        )

    def plain(self, mark: str) -> Any:
        with_comma = self.comma & (~self.point | (mark == ","))
        bare = pc.replace_substring_regex(self.cells, f"[{_SPACES}]", "")
        bare = pc.replace_substring(bare, _MINUS, "-")
        from_point = pc.replace_substring(bare, ",", "")
        from_comma = pc.replace_substring(pc.replace_substring(bare, ".", ""), ",", ".")
        return pc.if_else(with_comma, from_comma, pc.if_else(self.point, from_point, self.cells))


def plain_numbers(
    texts: dict[str, Any], wanted: Wanted, separator: str, where: str
) -> dict[str, Any]:
    """Rewrites those columns of Arrow text that are mostly numbers, and gives only them."""
    columns = [
        _Column(name, cells, name in wanted.undecided)
        for name, cells in texts.items()
        if mostly_numerals(cells)
    ]
    shown = {mark for column in columns if column.is_witness for mark in column.proven}
    plain = {}
    for column in columns:
        suspect = separator == ";" or column.name in (wanted.dotted or ())
        suspect |= may_have_thousands(column.cells)
        mark = column.decimal_mark(shown, suspect, separator, where)
        plain[column.name] = column.plain(mark)
        if wanted.commas is not None and mark == ",":
            wanted.commas.add(column.name)
        if wanted.dotted is not None and mark == "," and _matches(column.cells, r"\.").any():
            wanted.dotted.add(column.name)
    usual = "," in shown or (separator == ";" and not shown)
    for column in columns:
        if column.like_lists and not usual:
            cell = column.with_commas[0].as_py()
            warn(
                f"{cell!r} in the column {column.name!r} is read as {cell.replace(',', '.')}; if "
                "such cells are lists, name the column in categorical"
            )
    return plain


def with_plain_numbers(columns: RawColumns, wanted: Wanted, where: str) -> RawColumns:
    """Rewrites the numbers that a frame or a workbook holds as text, and gives all its columns."""
    texts = {}
    for name, column in columns.items():
        if wanted.may_be_numbers(name) and pd.api.types.is_string_dtype(column.dtype):
            found = [cell for cell in distinct(column, name)[1] if isinstance(cell, str)]
            if any(re.match(_NUMERAL, cell.strip()) for cell in found):
                texts[name] = found
    stripped = {name: pa.array([x.strip() for x in found]) for name, found in texts.items()}
    for name, plain in plain_numbers(stripped, wanted, "", where).items():
        if plain.equals(stripped[name]):
            continue
        rewritten = dict(zip(texts[name], plain.to_pylist(), strict=True))
        cells = [rewritten.get(cell, cell) for cell in columns[name].tolist()]
        columns = columns | {name: pd.Series(cells, columns[name].index, object)}
    return columns
