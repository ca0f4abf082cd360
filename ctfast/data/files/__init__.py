"""Reads the wanted columns of a frame or a file, whatever its format."""

import csv
import lzma
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from ctfast.base.errors import EmptyInput, InputError
from ctfast.data.cells import RawColumns, Wanted
from ctfast.data.files import frames
from ctfast.data.files.numerals import with_plain_numbers
from ctfast.data.files.text import read_delimited


class ArrowFrame(Protocol):
    """Describes any frame that Arrow can read, such as a Polars frame or an Arrow table."""

    def __arrow_c_stream__(self) -> object: ...


Table: TypeAlias = pd.DataFrame | ArrowFrame | str | os.PathLike
History: TypeAlias = Table | list  # for a fitted model, also a list of dicts

SOURCE = "ctfast-source.json"  # the first file of a prepared folder

# What the readers raise for a damaged file. A SyntaxError is that of a workbook's XML.
_BAD_FILE = (OSError, EOFError, ValueError, KeyError, OverflowError, SyntaxError, csv.Error)
_BAD_ARCHIVE = (struct.error, lzma.LZMAError, zlib.error, zipfile.BadZipFile)


def is_prepared(table: object) -> bool:
    """Tells whether this is the path of a folder that `prepare` has begun."""
    return isinstance(table, str | os.PathLike) and (Path(table).expanduser() / SOURCE).is_file()


def _read_typed(path: Path, wanted: Wanted) -> RawColumns | None:
    """Chooses the reader by the file's ending, or gives None for text. A new format is a case."""
    name = re.sub(r"(?<=\.parquet)\.(gzip|snappy|zstd)$", "", path.name.lower())  # within it
    match Path(name).suffix:
        case _ if is_prepared(path):
            raise InputError(
                f"{path} is a prepared folder, which only fit, predict and evaluate take by its "
                "path; give the table itself or, in Python, ctfast.Dataset.open(path)"
            )
        case _ if path.is_dir():
            folder, read = frames.open_parquet_folder(path, wanted)
            return read(folder)
        case ".parquet" | ".pq":
            with path.open("rb") as file:
                return frames.from_pandas(pd.read_parquet(file), wanted, str(path))
        case ".xlsx" | ".xlsm":
            from ctfast.data.files.excel import read_excel  # here, since only it needs openpyxl

            return read_excel(path, wanted)
        case ".xls":
            raise InputError(f"{path} is in Excel's old format; save it as .xlsx or CSV")
        case ".dta":
            return frames.read_stata(path, wanted)
        case ".rds" | ".rda" | ".rdata":
            return frames.read_r(path, wanted)
        case ending if ending in frames.READSTAT:
            return frames.read_spss_or_sas(path, wanted)
    return None


@contextmanager
def naming_faults(path: object) -> Iterator[None]:
    """Words what the readers raise for a damaged file."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (*_BAD_FILE, *_BAD_ARCHIVE, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the table {path}: {cause}") from error


def _read_file(path: Path, wanted: Wanted) -> RawColumns:
    with naming_faults(path):
        if (columns := _read_typed(path, wanted)) is None:
            return read_delimited(path, wanted)
    return with_plain_numbers(columns, wanted, str(path))


def read_columns(table: Table, wanted: Wanted) -> RawColumns:
    """Reads the wanted columns by name, without the rows that are empty in all of them."""
    if isinstance(table, str | os.PathLike):
        columns = _read_file(Path(table).expanduser(), wanted)
    else:
        columns = with_plain_numbers(frames.from_frame(table, wanted), wanted, "the table")
    return without_empty_rows(columns, wanted)


def without_empty_rows(columns: RawColumns, wanted: Wanted) -> RawColumns:
    empty = _blank(columns[wanted.names[0]])
    if empty.any():
        for column in columns.values():
            empty &= _blank(column)
        columns = {name: column[~empty] for name, column in columns.items()}
    if not len(columns[wanted.names[0]]):
        raise EmptyInput("the table has no rows")
    return columns


def _blank(column: pd.Series) -> np.ndarray:
    blank = column.isna().to_numpy(copy=True)
    if pd.api.types.is_string_dtype(column.dtype):
        blank |= column.isin([""]).to_numpy()
    return blank
