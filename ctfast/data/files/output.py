"""Writes a table of results, in such a way that a spreadsheet shows users' text as text."""

import csv
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from ctfast.base.atomic import replacing
from ctfast.base.errors import InputError, listing
from ctfast.data.cells import NUMBER

_TEXT = (".csv", ".tsv", ".txt")
_BINARY = (".parquet", ".pq", ".xlsx")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
_OTHERS = (".xls", ".dta", ".sav", ".xpt", ".rds", ".rdata", ".json", ".feather", ".arrow", ".tar")
_EXCEL_ROWS = 1_048_575
_EXCEL_DIGITS = 15
# What XML cannot hold, and what would be taken for a workbook's escape of that.
_UNFIT_FOR_XML = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_SPLITS_A_ROW = re.compile("[\r\t;]")  # in some program, unless it is quoted


def _not_a_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run."""
    risky = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if risky and not NUMBER.fullmatch(text) else text


def _fit_for_xml(text: str) -> str:
    return _UNFIT_FOR_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _texts(frame: pd.DataFrame) -> set[str]:
    columns = (column.unique() for _, column in frame.items() if column.dtype.kind in "OU")
    return {cell for cells in (frame.columns, *columns) for cell in cells if isinstance(cell, str)}


def _escaped(frame: pd.DataFrame, escape: Callable[[str], str]) -> pd.DataFrame:
    changes = {text: new for text in _texts(frame) if (new := escape(text)) != text}
    if not changes:
        return frame
    columns = dict(frame.items())
    for name, column in frame.items():
        if column.dtype.kind in "OU":
            columns[name] = column.astype(object).map(lambda cell: changes.get(cell, cell))
    return pd.DataFrame(columns).rename(columns=changes)


def _write_text(frame: pd.DataFrame, target: Any, separator: str) -> None:
    fragile = any(map(_SPLITS_A_ROW.search, _texts(frame)))
    quoting = csv.QUOTE_NONNUMERIC if fragile else csv.QUOTE_MINIMAL
    _escaped(frame, _not_a_formula).to_csv(target, index=False, sep=separator, quoting=quoting)


def _for_excel(column: pd.Series) -> pd.Series:
    """Makes text of what Excel would change: time zones, periods, durations and long integers."""
    kind = column.dtype.kind
    if kind == "m" or isinstance(column.dtype, pd.DatetimeTZDtype | pd.PeriodDtype):
        return column.astype(str)
    if kind == "f" and (column.abs() >= 10**_EXCEL_DIGITS).any() and (column % 1 == 0).all():
        return column.map(int).astype(str)  # SPSS, SAS and R keep ids as floats
    cells = column.unique().tolist() if kind in "iuO" else []
    is_long = any(isinstance(cell, int) and abs(cell) >= 10**_EXCEL_DIGITS for cell in cells)
    return column.astype(str) if is_long else column


def _write_excel(frame: pd.DataFrame, path: Path) -> None:
    if len(frame) > _EXCEL_ROWS:
        raise InputError(f"{len(frame):,} rows do not fit an Excel sheet; write CSV or Parquet")
    frame = pd.DataFrame({name: _for_excel(column) for name, column in frame.items()})
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        _escaped(frame, _fit_for_xml).to_excel(writer, index=False)
        for row in writer.book.active.iter_rows():
            for cell in row:
                if cell.data_type in "fe":  # openpyxl took text for a formula or an error
                    cell.data_type = "s"


def _write_parquet(frame: pd.DataFrame, path: Path) -> None:
    """Writes mixed columns, such as a workbook's ids, as text: a Parquet column has one type."""
    kinds = {name: pd.api.types.infer_dtype(column) for name, column in frame.items()}
    mixed = {name: str for name, kind in kinds.items() if kind.startswith("mixed")}
    frame.astype(mixed).to_parquet(path, index=False)


def file_format(path: Path) -> str:
    """Gives the ending that names a file's format, which may stand before that of a compression."""
    ending = path.suffix.lower()
    if ending in _COMPRESSED:
        inner = Path(path.stem).suffix.lower()
        if inner in (*_BINARY, *_OTHERS, *_COMPRESSED):
            raise InputError(
                f"cannot write {path.name}: only text is compressed; end the name with "
                f".csv{ending}, or with one of {listing(_BINARY)}"
            )
        return inner
    if ending not in ("", *_TEXT, *_BINARY):
        known = listing((*_TEXT, *_COMPRESSED, *_BINARY))
        raise InputError(f"cannot write the format {path.suffix!r}; use one of {known}")
    return ending


def write_table(frame: pd.DataFrame, path: Path | None) -> None:
    """Writes CSV to standard output, or the format that the path's ending names."""
    if path is None:
        _write_text(frame, sys.stdout, ",")
        return
    ending = file_format(path)
    with replacing(path) as temporary:
        if ending in (".parquet", ".pq"):
            _write_parquet(frame, temporary)
        elif ending == ".xlsx":
            _write_excel(frame, temporary)
        else:
            _write_text(frame, temporary, "\t" if ending == ".tsv" else ",")
