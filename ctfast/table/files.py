"""Reads the wanted columns of a DataFrame, or of a CSV, TSV, Parquet, Excel or Stata file."""

import bz2
import csv
import gzip
import lzma
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from ctfast.base.errors import InputError
from ctfast.table.cells import MISSING
from ctfast.table.names import fold, locate

Table: TypeAlias = pd.DataFrame | str | os.PathLike
Columns = dict[str, pd.Series]

_HEADER_ROWS = 50  # a header is looked for this far down, below titles and notes
_SAMPLE_BYTES = 1 << 20
_DECIMAL = r"^[+-]?\d*{}\d+([eE][+-]?\d+)?$"
_GROUPED = r"^[+-]?[1-9]\d{{0,2}}({}\d{{3}})+$"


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


def _match(row: Iterable[object], names: Sequence[str]) -> tuple[int, int]:
    """How well a row serves as the header: the names that it has, then its filled cells."""
    cells = {fold(cell) for cell in row if not pd.isna(cell)} - {""}
    return len(cells & {fold(name) for name in names}), len(cells)


def _header_row(rows: Sequence[Sequence[object]], names: Sequence[str]) -> int:
    return max(range(len(rows)), key=lambda i: _match(rows[i], names))


def _has(cells: Any, pattern: str, *, unless: str = "^$") -> bool:
    matches = cells.filter(pc.match_substring_regex(cells, pattern))
    return not pc.all(pc.match_substring_regex(matches, unless), min_count=0).as_py()


def _with_decimal_points(columns: dict[str, Any], separator: str, path: Path) -> dict[str, Any]:
    """Reads "1,5" as 1.5. "1,500" and "1.500" say nothing by themselves, so other cells decide."""
    commas = [name for name, x in columns.items() if pc.any(pc.match_substring(x, ",")).as_py()]
    proven = [
        name
        for name in commas
        if _has(columns[name], _DECIMAL.format(","), unless=_GROUPED.format(","))
    ]
    if not proven and separator != ";":
        return columns
    points = any(
        _has(x, _DECIMAL.format(r"\."), unless=_GROUPED.format(r"\.")) for x in columns.values()
    )
    for name, x in columns.items():
        if not points and len(
            dotted := x.filter(pc.match_substring_regex(x, _GROUPED.format(r"\.")))
        ):
            raise InputError(
                f"{dotted[0].as_py()!r} in the column {name!r} of {path} is ambiguous, since such "
                "a file may separate thousands with points; save it with commas between the "
                "cells, and without thousands separators"
            )
    for name in commas if proven and not points and separator != "," else proven:
        x = columns[name]
        columns[name] = pc.if_else(
            pc.match_substring_regex(x, _DECIMAL.format(",")), pc.replace_substring(x, ",", "."), x
        )
    return columns


def _as_numbers(cells: Any) -> Any | None:
    missing = pc.is_in(pc.utf8_lower(cells), pa.array(sorted(MISSING)))
    try:
        return pc.if_else(missing, None, cells).cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _as_given(cells: Any) -> pd.Series:
    """Text stays text, unless it is all integers that would be written the same way again."""
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    if pc.all(pc.match_substring_regex(cells, r"^(0|-?[1-9]\d{0,17})$")).as_py():
        return cells.cast(pa.int64()).to_pandas(
            types_mapper={pa.int64(): pd.Int64Dtype()}.get if cells.null_count else None
        )
    return cells.to_pandas()


def _utf8(path: Path) -> bytes:
    from bs4.dammit import UnicodeDammit  # here, since only text files need it

    with _OPENERS.get(path.suffix.lower(), Path.open)(path, "rb") as file:
        text = UnicodeDammit(file.read(), user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise InputError(f"{path} is not text in a known encoding; save it as CSV in UTF-8")
    return text.encode()


def _read_text(
    path: Path, names: Sequence[str], optional: Sequence[str], labels: Sequence[str]
) -> Columns:
    data = _utf8(path)
    lines = re.findall(rb"[^\r\n]*(?:\r\n?|\n|$)", data[:_SAMPLE_BYTES])[:_HEADER_ROWS]
    text = [line.decode(errors="ignore") for line in lines]  # the sample may end inside a letter
    splits = {
        mark: [next(csv.reader([line], delimiter=mark), []) for line in text] for mark in ",;\t|"
    }
    mark = max(splits, key=lambda mark: max(_match(row, names) for row in splits[mark]))
    top = _header_row(splits[mark], names)
    # The header is split again from the lines on, since a quoted name may span several.
    reader = csv.reader(islice(text, top, None), delimiter=mark, skipinitialspace=True)
    header = next(reader, [])
    if not header:
        raise InputError(f"{path} is empty")
    found = locate(header, names, str(path), optional)
    # Trailing empty columns may be only in the header, or only in the rows.
    named = max(i for i, name in enumerate(header) if name.strip()) + 1
    first = next((row for row in splits[mark][top + reader.line_num :] if any(row)), header)
    width = len(first) if len(first) >= named and not any(first[len(header) :]) else len(header)
    spare = [str(i) for i in range(len(header), width)]
    wanted = [*map(str, found.values()), *spare]

    with pa.BufferReader(memoryview(data)[sum(map(len, lines[: top + reader.line_num])) :]) as file:
        table = pyarrow.csv.read_csv(
            file,
            pyarrow.csv.ReadOptions(
                column_names=[str(i) for i in range(width)], block_size=1 << 22
            ),
            pyarrow.csv.ParseOptions(
                delimiter=mark,
                newlines_in_values=True,
                invalid_row_handler=lambda row: (
                    "error" if row.text.strip(f'{mark}" \t') else "skip"
                ),
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string())
            ),
        )
    if any(_has(table[i], r"\S") for i in spare):
        raise InputError(f"the rows of {path} have more cells than its header has names")
    cells = {
        name: pc.utf8_trim_whitespace(table[str(position)]) for name, position in found.items()
    }
    del table, data, file
    columns = {name: _as_given(cells.pop(name)) for name in labels if name in cells}
    cells = _with_decimal_points(cells, mark, path)
    for name in list(cells):
        values = _as_numbers(x := cells.pop(name))
        columns[name] = (x if values is None else values).to_pandas()
    return columns


def _read_excel(path: Path, names: Sequence[str]) -> pd.DataFrame:
    """The first sheet that has the most of the names."""
    options = {"header": None, "dtype": object, "keep_default_na": False, "na_values": [""]}
    with pd.ExcelFile(path, engine="openpyxl") as book:
        tops = {
            name: pd.read_excel(book, name, nrows=_HEADER_ROWS, **options).to_numpy().tolist()
            or [[]]
            for name in book.sheet_names
        }
        best = max(tops, key=lambda name: max(_match(row, names)[0] for row in tops[name]))
        sheet = pd.read_excel(book, best, **options)
    if sheet.empty:
        raise InputError(f"{path} is empty")
    top = _header_row(tops[best], names)
    return sheet.iloc[top + 1 :].set_axis(sheet.iloc[top], axis=1).dropna(how="all").infer_objects()


def _read_stata(
    path: Path, names: Sequence[str], optional: Sequence[str], numeric: Sequence[str]
) -> Columns:
    """A column with value labels is read as its labels, and then judged as text would be. A
    `numeric` one keeps its codes if they are evenly spaced, so that none can be a mark like 99."""
    columns = _select(pd.read_stata(path, convert_categoricals=False), names, optional, str(path))
    labelled = {}
    for name, x in columns.items():
        codes = x.dropna().drop_duplicates().sort_values()
        if not (
            name in numeric and x.dtype.kind in "if" and x.min() >= 0 and codes.diff().nunique() < 2
        ):
            labelled[name] = x.name
    frame = pd.read_stata(path, columns=list(labelled.values()))
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("category"), object))
    return columns | {name: frame[own] for name, own in labelled.items()}


def _select(
    frame: pd.DataFrame, names: Sequence[str], optional: Sequence[str], where: str
) -> Columns:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    found = locate(frame.columns.tolist(), names, where, optional)
    return {name: frame.iloc[:, position] for name, position in found.items()}


def read_columns(
    table: Table,
    names: Sequence[str],
    *,
    labels: Sequence[str],
    optional: Sequence[str] = (),
    numeric: Sequence[str] = (),
) -> Columns:
    """The columns by the names asked for, without the rows that are empty in all of them.

    `labels` are the columns that a text file must give as they are written, such as "007".
    `numeric` ones are never categorical.
    """
    if isinstance(table, pd.DataFrame):
        columns = _select(table, names, optional, "the table")
    elif isinstance(table, str | os.PathLike):
        path = Path(table).expanduser()
        try:
            if path.suffix.lower() in (".parquet", ".pq"):
                with path.open("rb") as file:
                    columns = _select(pd.read_parquet(file), names, optional, str(path))
            elif path.suffix.lower() == ".dta":
                columns = _read_stata(path, names, optional, numeric)
            elif path.suffix.lower() == ".xls":
                raise InputError(f"{path} is in Excel's old format; save it as .xlsx or CSV")
            elif path.suffix.lower() in (".xlsx", ".xlsm"):
                columns = _select(_read_excel(path, names), names, optional, str(path))
            else:
                columns = _read_text(path, names, optional, labels)
        except InputError:
            raise
        except (
            OSError,
            EOFError,
            ValueError,
            KeyError,
            SyntaxError,  # of a workbook's XML
            csv.Error,
            struct.error,
            lzma.LZMAError,
            zlib.error,
            zipfile.BadZipFile,
        ) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"cannot read the table {path}: {cause}") from error
    else:
        raise InputError(f"a table must be a DataFrame or a path, not {type(table).__name__}")

    empty = _blank(columns[names[0]])
    if empty.any():
        for column in columns.values():
            empty &= _blank(column)
        columns = {name: column[~empty] for name, column in columns.items()}
    if not len(columns[names[0]]):
        raise InputError("the table has no rows")
    return columns


def _blank(column: pd.Series) -> Any:
    blank = column.isna().to_numpy(copy=True)
    return (
        blank | column.isin([""]).to_numpy()
        if pd.api.types.is_string_dtype(column.dtype)
        else blank
    )
