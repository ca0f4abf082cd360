"""Reads a text table such as a CSV, which may be compressed, finding its separator and header."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from ctfast.base.errors import EmptyInput, InputError, listing, warn
from ctfast.data.cells import HEADER_ROWS, RawColumns, Wanted, header_scores, locate
from ctfast.data.files.numerals import (
    matching,
    may_have_thousands,
    mostly_numerals,
    plain_numbers,
    without_missing,
)

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SEPARATORS = ",;\t|"
_SAMPLE_BYTES = 1 << 20
# A quoted cell; blanks at either end of a line; blanks between cells.
_BLANKS = re.compile(rb'("[^"]*")|^[ \t]+|[ \t]+(?=\r?$)|([ \t])[ \t]*', re.MULTILINE)


def _open_zip(path: Path, mode: str) -> IO[bytes]:
    archive = zipfile.ZipFile(path)
    files = [entry.filename for entry in archive.infolist() if not entry.is_dir()]
    names = [name for name in files if not PurePosixPath(name).name.startswith(".")]
    if len(names) != 1:
        raise InputError(f"{path} holds {len(names)} files ({listing(names, 5)}); keep one table")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method such as Deflate64
        raise InputError(f"cannot read {path}: {error}; unpack it first") from error


_OPENERS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
    ".zst": lambda path, mode: io.BufferedReader(pa.input_stream(path, compression="zstd")),
}


def opened(path: Path) -> IO[bytes]:
    return _OPENERS.get(path.suffix.lower(), Path.open)(path, "rb")


def _decoded(path: Path, data: bytes | None) -> tuple[bytes, bool]:
    """Gives the file's text in UTF-8, and tells whether it was taken for Windows-1252."""
    from charset_normalizer import from_bytes  # here, since only text files need it

    if data is None:
        with opened(path) as file:
            data = file.read()
    data = data.removeprefix(codecs.BOM_UTF8)
    # A table is not prose, so the library gets no chunk to judge and heeds no "charset=" in a cell.
    # It then takes the first that fits every byte: a byte-order mark's, UTF-8, or Windows-1252.
    match = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is not text in a known encoding; save it as CSV in UTF-8")
    return str(match).encode(), match.encoding == "cp1252"


@dataclass(frozen=True)
class _Layout:
    separator: str
    header: list[str]
    width: int  # cells in each row
    start: int  # the first byte below the header
    found: int  # how many of the wanted names the header has


def _split(lines: list[str], separator: str) -> list[list[str]]:
    """Splits each line by itself, so that a stray quote in a title cannot swallow the header."""
    return [next(csv.reader([line], delimiter=separator), []) for line in lines]


def _width(header: list[str], row: list[str]) -> int:
    """Counts the cells that a row must have. Empty ones may trail only the header or the rows."""
    lacks_cells = any(name.strip() for name in header[len(row) :])
    lacks_names = any(row[len(header) :])
    return len(header) if lacks_cells or lacks_names else len(row)


def _has_row_names(header: list[str], rows: list[list[str]]) -> bool:
    """Tells whether each row begins with a name of its own that has no header, as R writes them."""
    one_more = all(len(row) == len(header) + 1 for row in rows) and any(row[-1] for row in rows)
    return one_more and len({row[0] for row in rows}) == len(rows) > 1


def _find_layout(data: bytes, names: Sequence[str], separators: str) -> _Layout:
    """Takes the separator and the line that give the best header."""
    sample = data[:_SAMPLE_BYTES].splitlines(keepends=True)[:HEADER_ROWS]
    lines = [line.decode(errors="ignore") for line in sample]  # the sample may end inside a letter
    scores = {mark: header_scores(_split(lines, mark), names) for mark in separators}
    separator = max(separators, key=lambda mark: max(scores[mark]))
    top = scores[separator].index(max(scores[separator]))
    # The header is split again from its line on, since a quoted name may span several.
    reader = csv.reader(lines[top:], delimiter=separator, skipinitialspace=separator != " ")
    header = next(reader, [])
    below = top + reader.line_num
    body = list(filter(any, _split(lines[below:], separator)))
    if separator == " " and header[:1] == ["#"] and body and len(body[0]) < len(header):
        header = header[1:]  # NumPy writes it as a comment
    elif separator in " \t" and _has_row_names(header, body):
        header = ["", *header]
    width = _width(header, body[0] if body else header)
    found, _ = header_scores([header], names)[0]
    return _Layout(separator, header, width, sum(map(len, sample[:below])), found)


def _single_spaced(data: bytes) -> bytes:
    return _BLANKS.sub(lambda match: match[1] or (b" " if match[2] else b""), data)


def _spaced_cells(data: bytes, spaced: _Layout, wanted: Wanted, path: Path) -> dict[str, Any]:
    """Reads cells between spaces, whose runs line up columns or, failing that, are empty cells."""
    with suppress(pa.ArrowInvalid):
        return _cells_at(_single_spaced(data), spaced, wanted, path)
    strict = _find_layout(data, wanted.names, " ")
    if "" not in strict.header[1:] and strict.width == len(strict.header):
        with suppress(pa.ArrowInvalid):
            return _cells_at(data, strict, wanted, path)
    raise InputError(
        f"{path} has spaces between its cells, but its rows differ in their number of cells; "
        "write NA in empty cells and quote those with spaces, or save it as CSV"
    )


def _read_cells(data: bytes, wanted: Wanted, path: Path) -> tuple[str, dict[str, Any]]:
    """Gives the separator and the cells. A space separates only if that finds the most names."""
    layout = _find_layout(data, wanted.names, _SEPARATORS)
    if not layout.header:
        raise InputError(f"{path} is empty")
    if layout.found < len(wanted.names):
        spaced = _find_layout(_single_spaced(data[:_SAMPLE_BYTES]), wanted.names, " ")
        if spaced.found > layout.found:
            return " ", _spaced_cells(data, spaced, wanted, path)
    return layout.separator, _cells_at(data, layout, wanted, path)


def _cells_at(data: bytes, layout: _Layout, wanted: Wanted, path: Path) -> dict[str, Any]:
    """Reads the wanted columns, as Arrow text without outer spaces."""
    found = locate(layout.header, wanted.names, str(path), wanted.optional)
    mark = layout.separator

    def skip_if_empty(uneven_row: Any) -> str:
        return "error" if uneven_row.text.strip(f'{mark}" \t') else "skip"

    positions = [str(position) for position in range(layout.width)]
    unnamed = positions[len(layout.header) :]
    kept = [*map(str, found.values()), *unnamed]
    types = dict.fromkeys(kept, pa.string())
    if layout.start >= len(data):  # Arrow's threads could outlive its error, and abort the exit
        raise EmptyInput("the table has no rows")
    table = read_csv(
        pa.BufferReader(memoryview(data)[layout.start :]),
        ReadOptions(column_names=positions, block_size=1 << 22),
        ParseOptions(delimiter=mark, newlines_in_values=True, invalid_row_handler=skip_if_empty),
        ConvertOptions(
            column_types=types, null_values=[""], strings_can_be_null=True, include_columns=kept
        ),
    )
    if any(len(matching(table[position], r"\S")) for position in unnamed):
        raise InputError(f"the rows of {path} have more cells than its header has names")
    return {name: pc.utf8_trim_whitespace(table[str(position)]) for name, position in found.items()}


def _as_numbers(cells: Any) -> pd.Series | None:
    """Reads the cells as float64, or gives None unless each is a plain number or is missing."""
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.float64()).to_pandas()
    with suppress(pa.ArrowInvalid):
        return without_missing(cells).cast(pa.float64()).to_pandas()
    return None


def as_given(cells: Any) -> pd.Series:
    """Keeps text as text, unless it is all integers that would be written the same way again."""
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    if not pc.all(pc.match_substring_regex(cells, r"^(0|-?[1-9]\d{0,17})$")).as_py():
        return cells.to_pandas()
    nullable = {pa.int64(): pd.Int64Dtype()}.get if cells.null_count else None
    return cells.cast(pa.int64()).to_pandas(types_mapper=nullable)


def _warn_of_encoding(columns: dict[str, Any], path: Path) -> None:
    """Warns of letters outside ASCII, which are right only if the guess of Windows-1252 is."""
    for name, cells in columns.items():
        if len(foreign := matching(cells, r"[^\x00-\x7f]")):
            warn(
                f"{path} is not valid UTF-8, so it was read as Windows-1252, which gives "
                f"{foreign[0].as_py()!r} in the column {name!r}; if that is garbled, save the file "
                "in UTF-8"
            )
            return


def header_of(data: bytes, wanted: Wanted) -> bytes:
    """Gives the lines above a text's first row."""
    return data[: _find_layout(data, wanted.names, _SEPARATORS + " ").start]


def read_delimited(path: Path, wanted: Wanted, block: bytes | None = None) -> RawColumns:
    """Reads the wanted columns: labels as they are written, and others as numbers if possible.
    A `block` of the file's rows, below its header, is read in the file's place."""
    data, guessed = _decoded(path, block)
    try:
        separator, cells = _read_cells(data, wanted, path)
    except InputError as error:
        if guessed and not "".join(wanted.names).isascii():
            raise InputError(f"{error} (it is not UTF-8, and was read as Windows-1252)") from error
        raise
    del data

    def converted(name: str) -> pd.Series | None:
        """Gives None for a column with words where numbers may be meant."""
        return as_given(cells[name]) if name in wanted.labels else _as_numbers(cells[name])

    columns = {name: converted(name) for name in cells}
    # Whole numbers have no mark to rewrite, and prove nothing of others.
    texts = {
        name: cells[name]
        for name, column in columns.items()
        if wanted.may_be_numbers(name) and (column is None or column.dtype.kind != "i")
    }
    numbers = {x: _as_numbers(texts[x]) if x in wanted.labels else columns[x] for x in texts}
    unread = (texts[name] for name, column in numbers.items() if column is None)
    suspect = separator == ";" or wanted.dotted or any(map(may_have_thousands, texts.values()))
    if suspect or any(map(mostly_numerals, unread)):
        plain = plain_numbers(texts, wanted, separator, str(path))
        cells |= plain
        columns |= {name: converted(name) for name in plain}
    if guessed:
        words = (name for name, x in columns.items() if x is None or x.dtype.kind == "O")
        _warn_of_encoding({name: cells[name] for name in words}, path)
    return {name: cells[name].to_pandas() if x is None else x for name, x in columns.items()}
