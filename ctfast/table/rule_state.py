"""What a user's function sees of the simulated state. Words compare as they do in a table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctfast.base.errors import InputError, listing
from ctfast.table import cells
from ctfast.table.schema import Schema

Values = Mapping[str, np.ndarray]  # by column: numbers or level codes, NaN where never measured


def compared(name: str, levels: tuple[str, ...] | None, cell: object) -> float:
    """The level's code, or the number, that a rule compares a column with."""
    if levels:
        if not (code := cells.level_codes([cell], name, levels)[0]) >= 0:
            raise InputError(
                f"a rule compares {name!r} with {cell!r}, but its levels are {listing(levels)}"
            )
        return code
    number = cells.value_of(cells.level_of(cell))  # which makes yes a 1
    if isinstance(number, str) or number != number:
        raise InputError(f"a rule compares {name!r} with {cell!r}, which is not a number")
    return number


class _Level(str):
    """A level that equals any spelling of itself."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return cells.level_of(self) == cells.level_of(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


@dataclass(frozen=True, eq=False)
class Words:
    """A categorical column. A level that does not exist is an error."""

    name: str
    schema: Schema
    codes: np.ndarray

    def __eq__(self, level: object) -> Any:
        return self.codes == compared(self.name, self.schema.levels[self.name], level)

    def __ne__(self, level: object) -> Any:
        return ~(self == level) & ~np.isnan(self.codes)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        levels = np.array([*map(_Level, self.schema.spellings[self.name]), None], object)
        return levels[np.nan_to_num(self.codes, nan=-1).astype(int)]


class Numbers(np.ndarray):
    """A numeric column whose 1 equals "yes". NumPy would find them unequal, and say nothing."""

    name = "a number"

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == self._number(other)

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != self._number(other)

    def _number(self, other: object) -> object:
        return compared(self.name, None, other) if isinstance(other, str) else other


@dataclass(frozen=True)
class RuleState(Mapping[str, Any]):
    codes: Values
    schema: Schema

    def __getitem__(self, name: str) -> Words | Numbers:
        if name not in self.codes:
            raise InputError(f"a rule reads {name!r}, but the state has {listing(self.codes, 40)}")
        values = self.codes[name]
        if levels := self.schema.levels.get(name):
            if not all(map(cells.NUMBER.fullmatch, levels)):
                return Words(name, self.schema, values)
            values = np.array([*levels, "nan"], float)[np.nan_to_num(values, nan=-1).astype(int)]
        numbers = values.copy().view(Numbers)
        numbers.name = name
        return numbers

    def __contains__(self, name: object) -> bool:
        return name in self.codes

    def __iter__(self) -> Iterator[str]:
        return iter(self.codes)

    def __len__(self) -> int:
        return len(self.codes)
