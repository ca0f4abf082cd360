"""Finds a header and its columns, ignoring case and outer spaces where that is unambiguous."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import NamedTuple

import pandas as pd

from ctfast.base.errors import InputError, listing
from ctfast.table.cells import visible

HEADER_ROWS = 50  # a header is looked for this far down, below titles and notes


def fold(name: object) -> str:
    return visible(str(name)).casefold()


def header_scores(rows: Iterable[Iterable[object]], names: Sequence[str]) -> list[tuple[int, int]]:
    """How well each row serves as the header: the names that it has, then its filled cells."""
    wanted = {fold(name) for name in names}
    filled = [{fold(cell) for cell in row if not pd.isna(cell)} - {""} for row in rows]
    return [(len(cells & wanted), len(cells)) for cells in filled] or [(0, 0)]


def header_row(rows: Iterable[Iterable[object]], names: Sequence[str]) -> int:
    scores = header_scores(rows, names)
    return scores.index(max(scores))


def locate(
    header: Sequence[object], names: Iterable[str], where: str, optional: Iterable[str] = ()
) -> dict[str, int]:
    """The position of each name in the header. `where` names the table in messages."""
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
    """The columns to read from a table."""

    names: Sequence[str]
    labels: Sequence[str]  # those that a text file must give as they are written, such as "007"
    optional: Sequence[str] = ()
    numeric: Sequence[str] = ()  # those that are never categorical
    undecided: Sequence[str] = ()  # those that training may yet find to be categorical
    dotted: set[str] | None = None  # those known to have points between thousands; reading adds

    def may_be_numbers(self, name: str) -> bool:
        return name in self.numeric or name not in self.labels
