"""Reads a text table such as a CSV, finding its encoding, separator, header and decimal mark."""

import bz2
import codecs
import csv
import gzip
import lzma
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from ctfast.base.errors import InputError
from ctfast.table.cells import MISSING, Columns
from ctfast.table.names import HEADER_ROWS, Wanted, header_row, header_scores, locate

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SEPARATORS = ",;\t|"
_SAMPLE_BYTES = 1 << 20
_DECIMAL = r"^[+-]?\d*[{}]\d+([eE][+-]?\d+)?$"
_GROUPED = r"^[+-]?[1-9]\d{{0,2}}([{}]\d{{3}})+$"


def _open_zip(path: Path, mode: str) -> IO[bytes]:
    archive = zipfile.ZipFile(path)
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
    if len(names) != 1:
        raise InputError(f"{path} holds {len(names)} files; it must hold one table")
    return archive.open(names[0])


_OPENERS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
    ".zst": lambda path, mode: pa.input_stream(path, compression="zstd"),
}


def _decoded(path: Path) -> str:
    from charset_normalizer import from_bytes  # here, since only text files need it

    with _OPENERS.get(path.suffix.lower(), Path.open)(path, "rb") as file:
        data = file.read().removeprefix(codecs.BOM_UTF8)
    # A table is not prose, so the library gets no chunk to judge and heeds no "charset=" in a cell.
    # It then takes the first that fits every byte: a byte-order mark's, UTF-8, or Windows-1252.
    match = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is not text in a known encoding; save it as CSV in UTF-8")
    return str(match)


@dataclass(frozen=True)
class _Layout:
    separator: str
    header: list[str]
    width: int  # cells in each row
    start: int  # the first byte below the header


def _split(lines: list[str], separator: str) -> list[list[str]]:
    """Splits each line by itself, so that a stray quote in a title cannot swallow the header."""
    return [next(csv.reader([line], delimiter=separator), []) for line in lines]


def _width(header: list[str], row: list[str]) -> int:
    """The cells that a row must have. Empty ones may trail only the header, or only the rows."""
    lacks_cells = any(name.strip() for name in header[len(row) :])
    lacks_names = any(row[len(header) :])
    return len(header) if lacks_cells or lacks_names else len(row)


def _find_layout(data: bytes, names: Sequence[str]) -> _Layout:
    """Takes the separator and the line that give the best header."""
    sample = data[:_SAMPLE_BYTES].splitlines(keepends=True)[:HEADER_ROWS]
    lines = [line.decode(errors="ignore") for line in sample]  # the sample may end inside a letter
    separator = max(_SEPARATORS, key=lambda mark: max(header_scores(_split(lines, mark), names)))
    rows = _split(lines, separator)
    top = header_row(rows, names)
    # The header is split again from its line on, since a quoted name may span several.
    reader = csv.reader(lines[top:], delimiter=separator, skipinitialspace=True)
    header = next(reader, [])
    below = top + reader.line_num
    first_row = next(filter(any, rows[below:]), header)
    return _Layout(separator, header, _width(header, first_row), sum(map(len, sample[:below])))


def _matching(cells: Any, pattern: str) -> Any:
    return cells.filter(pc.match_substring_regex(cells, pattern))


def _cells_at(data: bytes, layout: _Layout, found: dict[str, int], path: Path) -> dict[str, Any]:
    """The columns at the found positions, as Arrow text without outer spaces."""
    mark = layout.separator

    def skip_if_empty(uneven_row: Any) -> str:
        return "error" if uneven_row.text.strip(f'{mark}" \t') else "skip"

    positions = [str(position) for position in range(layout.width)]
    unnamed = positions[len(layout.header) :]
    wanted = [*map(str, found.values()), *unnamed]
    table = read_csv(
        pa.BufferReader(memoryview(data)[layout.start :]),
        ReadOptions(column_names=positions, block_size=1 << 22),
        ParseOptions(delimiter=mark, newlines_in_values=True, invalid_row_handler=skip_if_empty),
        ConvertOptions(include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string())),
    )
    if any(len(_matching(table[position], r"\S")) for position in unnamed):
        raise InputError(f"the rows of {path} have more cells than its header has names")
    return {name: pc.utf8_trim_whitespace(table[str(position)]) for name, position in found.items()}


def _proves_decimal(cells: Any, mark: str) -> bool:
    """Whether a cell shows that this is the decimal mark, as "1,5" does and "1,500" does not."""
    decimals = _matching(cells, _DECIMAL.format(mark))
    return len(_matching(decimals, _GROUPED.format(mark))) < len(decimals)


def _with_decimal_commas(columns: dict[str, Any], separator: str, path: Path) -> list[str]:
    """The columns in which a comma is the decimal mark. Refuses a point that may mark thousands."""
    commas = [name for name, x in columns.items() if pc.any(pc.match_substring(x, ",")).as_py()]
    proven = [name for name in commas if _proves_decimal(columns[name], ",")]
    if not proven and separator != ";":
        return []
    if any(_proves_decimal(cells, ".") for cells in columns.values()):
        return proven
    for name, cells in columns.items():
        if len(dotted := _matching(cells, _GROUPED.format("."))):
            raise InputError(
                f"{dotted[0].as_py()!r} in the column {name!r} of {path} is ambiguous, since such "
                "a file may separate thousands with points; save it with commas between the "
                "cells, and without thousands separators"
            )
    return commas if proven and separator != "," else proven


def _commas_to_points(cells: Any) -> Any:
    decimal = pc.match_substring_regex(cells, _DECIMAL.format(","))
    return pc.if_else(decimal, pc.replace_substring(cells, ",", "."), cells)


def _as_numbers(cells: Any) -> pd.Series:
    """Text becomes numbers if every cell is one or is missing, and otherwise stays text."""
    missing = pc.is_in(pc.utf8_lower(cells), pa.array(sorted(MISSING)))
    with suppress(pa.ArrowInvalid):
        cells = pc.if_else(missing, None, cells).cast(pa.float64())
    return cells.to_pandas()


def _as_given(cells: Any) -> pd.Series:
    """Text stays text, unless it is all integers that would be written the same way again."""
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    if not pc.all(pc.match_substring_regex(cells, r"^(0|-?[1-9]\d{0,17})$")).as_py():
        return cells.to_pandas()
    nullable = {pa.int64(): pd.Int64Dtype()}.get if cells.null_count else None
    return cells.cast(pa.int64()).to_pandas(types_mapper=nullable)


def read_delimited(path: Path, wanted: Wanted) -> Columns:
    """The named columns: `labels` as they are written, and others as numbers where they can be."""
    data = _decoded(path).encode()
    layout = _find_layout(data, wanted.names)
    if not layout.header:
        raise InputError(f"{path} is empty")
    found = locate(layout.header, wanted.names, str(path), wanted.optional)
    cells = _cells_at(data, layout, found, path)
    del data  # this and each `pop` free text that has been converted

    columns = {name: _as_given(cells.pop(name)) for name in wanted.labels if name in cells}
    for name in _with_decimal_commas(cells, layout.separator, path):
        cells[name] = _commas_to_points(cells[name])
    return columns | {name: _as_numbers(cells.pop(name)) for name in list(cells)}
