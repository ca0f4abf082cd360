"""Holds treatments over a horizon, as fixed values and as rules that read the simulated state."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ctfast.engine.nn.encodings import Array, library_of

SIGNS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}


@dataclass(frozen=True)
class Comparison:
    """Compares a column with a number or a level's code. It is false where that is unmeasured."""

    column: str
    sign: str
    bound: float

    def holds(self, values: Mapping[str, Array]) -> Array:
        column = values[self.column]
        return SIGNS[self.sign](column, self.bound) & ~library_of(column).isnan(column)


@dataclass(frozen=True)
class TextRule:
    """Gives the choice of the first condition that holds, or else the last choice."""

    text: str
    choices: tuple[float, ...]  # doses or level codes; NaN leaves it to the natural course
    conditions: tuple[tuple[tuple[Comparison, ...], ...], ...] = ()  # each an "or" of "and"s

    def reads(self, column: str) -> bool:
        return any(x.column == column for test in self.conditions for each in test for x in each)

    def choose(self, values: Mapping[str, Array]) -> Array:
        """Chooses the treatment of each future, from each column's values in those futures."""
        column = next(iter(values.values()))
        library = library_of(column)
        chosen = library.full_like(column, self.choices[-1], dtype=library.float64)
        for choice, condition in zip(self.choices[-2::-1], self.conditions[::-1], strict=True):
            for comparisons in condition:
                holds = library.stack([x.holds(values) for x in comparisons]).all(0)
                chosen = library.where(holds, choice, chosen)
        return chosen


class Rule(Protocol):
    """Chooses a treatment from the simulated state, as a TextRule or a user's function does."""

    @property
    def text(self) -> str: ...

    @property
    def choices(self) -> tuple[float, ...]: ...  # what it may give, as far as that is known

    def choose(self, values: Mapping[str, Array]) -> Array: ...


@dataclass(frozen=True)
class Regimes:
    """Holds the treatments that some regimes give at each step of a horizon."""

    values: np.ndarray  # [regimes, horizon, treatments]: doses or level codes; NaN under a rule
    rule: np.ndarray | None = None  # the same shape: an index into `rules`, or -1
    rules: tuple[Rule, ...] = ()

    def __getitem__(self, index: Any) -> "Regimes":
        rule = None if self.rule is None else self.rule[index]
        return Regimes(self.values[index], rule, self.rules)

    def at(self, step: int, regime: np.ndarray, state: Mapping[str, Array]) -> np.ndarray:
        """Gives each future's treatments at a step, as [futures, treatments], NaN if natural."""
        values = self.values[regime, step]
        if self.rule is not None:
            for treatment, rule in enumerate(self.rule[regime, step].T):
                for index in np.unique(rule[rule >= 0]):
                    mine = rule == index
                    seen = {name: x[mine] for name, x in state.items()}
                    values[mine, treatment] = self.rules[index].choose(seen)
        return values
