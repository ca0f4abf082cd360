"""Reads the wanted columns of a DataFrame, or of a CSV, TSV, Parquet, Excel or Stata file."""

import csv
import lzma
import os
import struct
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError
from ctfast.table.cells import Columns
from ctfast.table.delimited import read_delimited
from ctfast.table.names import HEADER_ROWS, Wanted, header_row, header_scores, locate

Table: TypeAlias = pd.DataFrame | str | os.PathLike

# What the readers raise for a damaged file. A SyntaxError is that of a workbook's XML.
_BAD_FILE = (OSError, EOFError, ValueError, KeyError, SyntaxError, csv.Error, struct.error)
_BAD_ARCHIVE = (lzma.LZMAError, zlib.error, zipfile.BadZipFile)


def _read_excel(path: Path, names: Sequence[str]) -> pd.DataFrame:
    """Reads the first sheet that has the most of the names."""
    options = {"header": None, "dtype": object, "keep_default_na": False, "na_values": [""]}
    with pd.ExcelFile(path, engine="openpyxl") as book:
        sheets = pd.read_excel(book, book.sheet_names, nrows=HEADER_ROWS, **options)
        tops = {name: sheet.to_numpy() for name, sheet in sheets.items()}
        best = max(tops, key=lambda name: max(header_scores(tops[name], names))[0])
        sheet = pd.read_excel(book, best, **options)
    if sheet.empty:
        raise InputError(f"{path} is empty")
    top = header_row(tops[best], names)
    return sheet.iloc[top + 1 :].set_axis(sheet.iloc[top], axis=1).dropna(how="all").infer_objects()


def _evenly_spaced(column: pd.Series) -> bool:
    """Whether a column's codes are evenly spaced, so that none can be a mark like 99 or -1."""
    codes = column.dropna().drop_duplicates().sort_values()
    return column.dtype.kind in "if" and codes.min() >= 0 and codes.diff().nunique() < 2


def _read_stata(path: Path, wanted: Wanted) -> Columns:
    """A column with value labels is read as its labels, and then judged as text would be. A
    `numeric` one keeps its codes if they are evenly spaced."""
    columns = _select(pd.read_stata(path, convert_categoricals=False), wanted, str(path))
    coded = [x for x in wanted.numeric if x in columns and _evenly_spaced(columns[x])]
    labelled = {name: column.name for name, column in columns.items() if name not in coded}
    frame = pd.read_stata(path, columns=list(labelled.values()))
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("category"), object))
    return columns | {name: frame[own] for name, own in labelled.items()}


def _select(frame: pd.DataFrame, wanted: Wanted, where: str) -> Columns:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels:
        frame = frame.reset_index(levels)
    found = locate(frame.columns.tolist(), wanted.names, where, wanted.optional)
    return {name: frame.iloc[:, position] for name, position in found.items()}


def _read_file(path: Path, wanted: Wanted) -> Columns:
    """Chooses the reader by the file's ending. A new format is one more case here."""
    match path.suffix.lower():
        case ".parquet" | ".pq":
            with path.open("rb") as file:
                return _select(pd.read_parquet(file), wanted, str(path))
        case ".xlsx" | ".xlsm":
            return _select(_read_excel(path, wanted.names), wanted, str(path))
        case ".xls":
            raise InputError(f"{path} is in Excel's old format; save it as .xlsx or CSV")
        case ".dta":
            return _read_stata(path, wanted)
        case _:
            return read_delimited(path, wanted)


def read_columns(table: Table, wanted: Wanted) -> Columns:
    """The columns by the names asked for, without the rows that are empty in all of them."""
    if isinstance(table, pd.DataFrame):
        columns = _select(table, wanted, "the table")
    elif isinstance(table, str | os.PathLike):
        path = Path(table).expanduser()
        try:
            columns = _read_file(path, wanted)
        except InputError:
            raise
        except (*_BAD_FILE, *_BAD_ARCHIVE) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"cannot read the table {path}: {cause}") from error
    else:
        raise InputError(f"a table must be a DataFrame or a path, not {type(table).__name__}")

    empty = _blank(columns[wanted.names[0]])
    if empty.any():
        for column in columns.values():
            empty &= _blank(column)
        columns = {name: column[~empty] for name, column in columns.items()}
    if not len(columns[wanted.names[0]]):
        raise InputError("the table has no rows")
    return columns


def _blank(column: pd.Series) -> np.ndarray:
    blank = column.isna().to_numpy(copy=True)
    if pd.api.types.is_string_dtype(column.dtype):
        blank |= column.isin([""]).to_numpy()
    return blank
