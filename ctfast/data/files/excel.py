"""Reads a workbook's sheet. A cell that Excel could not compute is never silently missing."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from openpyxl import load_workbook
from openpyxl.cell.read_only import EMPTY_CELL

from ctfast.base.errors import InputError, warn
from ctfast.data.cells import HEADER_ROWS, RawColumns, Wanted, header_scores, locate

# The escapes of what XML cannot hold, and of an underscore. Any other is a part of the text.
_ESCAPE = re.compile("_x(00[01][0-9A-F]|FFF[EF]|005F)_")
_RECALCULATE = "open the workbook in a spreadsheet program, recalculate it and save it"


@contextmanager
def _sheets(path: Path, *, formulas: bool) -> Iterator[list[Any]]:
    """Opens a workbook's sheets, with each formula itself or else with its stored value."""
    with closing(load_workbook(path, read_only=True, data_only=not formulas)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs state too few rows
        yield book.worksheets


def _cells(sheet: Any, top: int, found: dict[str, int]) -> dict[str, list]:
    columns: dict[str, list] = {name: [] for name in found}
    for row in sheet.iter_rows(min_row=top + 2):
        for name, position in found.items():
            columns[name].append(row[position] if position < len(row) else EMPTY_CELL)
    return columns


def _value(cell: Any) -> object:
    value = cell.value
    if value in (None, "") or cell.data_type == "e":
        return np.nan
    return _ESCAPE.sub(lambda x: chr(int(x[1], 16)), value) if isinstance(value, str) else value


def _check_formulas(results: list, place: str) -> None:
    for cell in results:
        if cell.value is None and cell.data_type == "n":
            raise InputError(
                f"the formula in {cell.coordinate} of {place} has no stored value; {_RECALCULATE}"
            )
    if len(results) > 1 and all(cell.value == 0 for cell in results):
        warn(f"every formula of {place} gives 0; if they were never computed, {_RECALCULATE}")


def _check_errors(cells: list, place: str) -> None:
    """Refuses cells with errors, but only warns of #N/A, which people write for a missing value."""
    errors = [cell for cell in cells if cell.data_type == "e"]
    for cell in errors:
        if cell.value != "#N/A":
            raise InputError(
                f"the cell {cell.coordinate} of {place} has the error {cell.value}; correct or "
                "empty it"
            )
    if errors:
        warn(
            f"{place} has #N/A in {len(errors):,} cells, first in {errors[0].coordinate}; they "
            "count as missing"
        )


def read_excel(path: Path, wanted: Wanted) -> RawColumns:
    """Reads the first sheet that has the most of the names."""
    with _sheets(path, formulas=False) as computed, _sheets(path, formulas=True) as written:
        tops = [
            [list(map(_value, row)) for row in sheet.iter_rows(max_row=HEADER_ROWS)]
            for sheet in computed
        ]
        scores = [header_scores(rows, wanted.names) for rows in tops]
        highest = [max(of_rows) for of_rows in scores]
        if not any(filled for _, filled in highest):
            raise InputError(f"{path} is empty")
        best = max(range(len(tops)), key=lambda index: highest[index][0])
        top = scores[best].index(highest[best])
        header = ["" if pd.isna(name) else name for name in tops[best][top]]
        found = locate(header, wanted.names, str(path), wanted.optional)
        cells = _cells(written[best], top, found)
        formulas = {
            name: [row for row, cell in enumerate(column) if cell.data_type == "f"]
            for name, column in cells.items()
        }
        if any(formulas.values()):
            cells = _cells(computed[best], top, found)
    for name, column in cells.items():
        place = f"the column {name!r} in {path}"
        _check_formulas([column[row] for row in formulas[name]], place)
        _check_errors(column, place)
    frame = pd.DataFrame({name: list(map(_value, x)) for name, x in cells.items()}, dtype=object)
    return dict(frame.dropna(how="all").infer_objects().items())
