"""Writes a table of results, in such a way that a spreadsheet shows users' text as text."""

import sys
from pathlib import Path

import pandas as pd

from ctfast.base.atomic import replacing
from ctfast.base.errors import InputError, listing
from ctfast.table.cells import NUMBER

_ENDINGS = ("", ".csv", ".tsv", ".txt", ".gz", ".bz2", ".xz", ".zip", ".parquet", ".pq", ".xlsx")
_EXCEL_ROWS = 1_048_575


def _as_text(cell: object) -> object:
    """An apostrophe goes before text that a spreadsheet would run as a formula."""
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky and not NUMBER.fullmatch(str(cell)) else cell


def _escaped(frame: pd.DataFrame) -> pd.DataFrame:
    columns = dict(frame.items())
    for name, column in frame.items():
        if column.dtype.kind in "OU":
            columns[name] = column.map({cell: _as_text(cell) for cell in column.unique()})
    return pd.DataFrame(columns).rename(columns=_as_text)


def _write_excel(frame: pd.DataFrame, path: Path) -> None:
    if len(frame) > _EXCEL_ROWS:
        raise InputError(f"{len(frame):,} rows do not fit an Excel sheet; write CSV or Parquet")
    zoned = dict.fromkeys(frame.select_dtypes("datetimetz"), str)
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        frame.astype(zoned).to_excel(writer, index=False)
        for row in writer.book.active.iter_rows():
            for cell in row:
                if cell.data_type in "fe":  # openpyxl took text for a formula or an error
                    cell.data_type = "s"


def check_format(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in _ENDINGS:
        known = listing(_ENDINGS[1:])
        raise InputError(f"cannot write the format {path.suffix!r}; use one of {known}")


def write_table(frame: pd.DataFrame, path: Path | None) -> None:
    """Writes CSV to standard output, or the format that the path's ending names."""
    if path is None:
        _escaped(frame).to_csv(sys.stdout, index=False)
        return
    endings = [ending.lower() for ending in path.suffixes] or [""]
    with replacing(path) as temporary:
        if endings[-1] in (".parquet", ".pq"):
            frame.to_parquet(temporary, index=False)
        elif endings[-1] == ".xlsx":
            _write_excel(frame, temporary)
        else:
            _escaped(frame).to_csv(temporary, index=False, sep="\t" if ".tsv" in endings else ",")
