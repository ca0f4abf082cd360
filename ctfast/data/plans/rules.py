"""Reads treatments that depend on the state: functions, shifts such as "dose + 10", and rules.

Text is parsed and never run. A function sees words that compare as they do in a table.

rule      = branch | branch "if" condition "else" rule
branch    = a value, a shift or "natural"
condition = comparisons joined by "and" and "or", where "and" binds tighter
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from ctfast.base import limits
from ctfast.base.errors import InputError, listing
from ctfast.data import cells
from ctfast.data.cells import fold, locate
from ctfast.data.table.schema import Schema, planned_values
from ctfast.engine.nn.columns import Treatment
from ctfast.engine.nn.regimes import SIGNS, Comparison, Rule, TextRule

Values = Mapping[str, np.ndarray]  # by column: numbers or level codes, NaN where never measured
_NUMBER = r"[+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[+-]?\d{1,2})?"
NATURAL = "natural"
_TOKEN = re.compile(r'"[^"]*"|[<>=!]=|[<>=]|[^\s"<>=!]+|\S')
NATURAL_COURSE = TextRule(NATURAL, (np.nan,))


def compared(name: str, levels: tuple[str, ...] | None, cell: object) -> float:
    """Gives the level's code, or the number, that a rule compares a column with."""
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
    """Holds a level's text, and equals any other spelling of that level."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return cells.level_of(self) == cells.level_of(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


@dataclass(frozen=True, eq=False)
class Words:
    """Shows a categorical column to a function. Comparing it with an unknown level is an error."""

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
    """Shows a numeric column to a function. Its 1 equals "yes", which NumPy would silently deny."""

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


class Shift(NamedTuple):
    """Changes a dose to factor × dose + added, within the bounds."""

    factor: float
    added: float
    bounds: tuple[float, float]


@dataclass(frozen=True)
class Modification:
    """Holds a rule that reads or shifts the treatment that would have been given. Such a modified
    treatment policy is for estimates alone."""

    text: str
    branch: TextRule  # chooses an index of `branches`
    branches: tuple[float | Shift, ...]  # NaN leaves the treatment as it is
    choices = ()  # a model is never asked for them

    def choose(self, values: Values) -> np.ndarray:
        """Leaves the treatment to the natural course, which an estimate then modifies."""
        return np.full(len(next(iter(values.values()))), np.nan)


def _dose_names(treatment: Treatment, schema: Schema) -> list[str]:
    """Gives the treatment's name, and the word "dose" too unless that is a column's."""
    is_free = "dose" not in map(fold, schema.roles.columns)
    return [fold(treatment.name), "dose"] if is_free else [fold(treatment.name)]


def _read_shift(cell: str, treatment: Treatment, schema: Schema, where: str) -> Shift | None:
    """Reads a shift, or gives None unless the text has the dose's name beside a sign, at an end."""
    dose = f"(?:{'|'.join(map(re.escape, [*_dose_names(treatment, schema), NATURAL]))})"
    text = cells.visible(cell).casefold().replace("×", "*")
    is_level = cells.level_of(cell) in treatment.levels
    if is_level or not re.search(rf"^{dose} ?[-+*/]|[-+*/] ?{dose}$", text):
        return None
    if treatment.levels:
        raise InputError(
            f"the shift {cell!r} {where} needs a dose, but {treatment.name!r} has levels; give one "
            "of them, or a rule"
        )
    after = re.fullmatch(rf"{dose} ?(?P<sign>[-+*/]) ?(?P<number>{_NUMBER})", text)
    found = after or re.fullmatch(rf"(?P<number>{_NUMBER}) ?(?P<sign>[+*]) ?{dose}", text)
    if not found or (found["sign"] in "*/" and float(found["number"]) <= 0):
        raise InputError(
            f"the shift {cell!r} {where} must add one number, as in '{treatment.name} + 10', or "
            f"multiply by one above 0, as in '{treatment.name} * 0.8'"
        )
    number = float(found["number"])
    factor = 1 / number if found["sign"] == "/" else number if found["sign"] == "*" else 1.0
    added = {"+": number, "-": -number}.get(found["sign"], 0.0)
    low, high = schema.roles.valid_range(treatment.name)
    if low == -np.inf and min(treatment.given, default=-1) >= 0:
        low = 0.0  # a dose that was never below 0 does not go there either
    return Shift(factor, added, (low, high))


def _is_natural(cell: object, treatment: Treatment) -> bool:
    return isinstance(cell, str) and cells.level_of(cell) == NATURAL not in treatment.levels


def _choices(given: list, treatment: Treatment, schema: Schema, where: str) -> np.ndarray:
    fixed = [k for k, cell in enumerate(given) if not _is_natural(cell, treatment)]
    values = np.full(len(given), np.nan)
    if fixed:
        values[fixed] = planned_values(
            schema, treatment, [given[k] for k in fixed], lambda _: where
        )
    return values


@dataclass(frozen=True, eq=False)
class FunctionRule:
    """Holds a user's function of the simulated state. It is code, so it runs a step at a time."""

    function: Callable
    treatment: Treatment
    schema: Schema
    where: str
    text = "a function of the state"
    choices = ()  # not known before it runs

    def choose(self, values: Values) -> np.ndarray:
        count = len(next(iter(values.values())))
        rule = f"the rule for {self.treatment.name!r} {self.where}"
        try:
            result = np.asarray(self.function(RuleState(values, self.schema)))
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{rule} failed ({error}); it gets an array for each column, so write np.where, "
                "& and | in place of if, and and or"
            ) from error
        if result.shape not in ((), (count,)):
            raise InputError(
                f"{rule} must return one value, or one for each of the {count} futures in its "
                f"state, not the shape {list(result.shape)}"
            )
        codes, given = cells.distinct(result.ravel(), self.treatment.name)
        if (codes < 0).any():
            raise InputError(
                f"{rule} returned a missing value; a column that has not been measured yet is NaN "
                "in its state"
            )
        choices = _choices(given, self.treatment, self.schema, self.where)
        return np.broadcast_to(choices[codes], count)


def _split(tokens: list[str], word: str) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for token in tokens:
        if token.lower() == word:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _text(tokens: list[str]) -> str:
    return " ".join(token.strip('"') for token in tokens)


def _compared_column(text: str, treatment: Treatment, schema: Schema) -> str:
    """Finds what a condition reads. A treatment, also after "previous", is its last value."""
    roles = schema.roles
    names = (*roles.variables, roles.own_name("step"), roles.own_name(NATURAL))
    previous = {f"previous {name}": treatment.name for name in _dose_names(treatment, schema)}
    previous |= {f"previous {fold(name)}": name for name in roles.treatments}
    if fold(text) in previous and fold(text) not in map(fold, names):
        return previous[fold(text)]
    return names[locate(names, [text], "a rule's state")[text]]


def _comparison(
    tokens: list[str], treatment: Treatment, schema: Schema, fault: InputError
) -> Comparison:
    signs = [i for i, token in enumerate(tokens) if token in SIGNS]
    if len(signs) != 1 or signs[0] in (0, len(tokens) - 1):
        raise fault
    column = _compared_column(_text(tokens[: signs[0]]), treatment, schema)
    sign = tokens[signs[0]]
    name = treatment.name if column == schema.roles.own_name(NATURAL) else column
    if name in schema.levels and sign not in ("=", "==", "!="):
        raise InputError(f"a rule uses {sign} on {name!r}, which has levels; use = or !=")
    bound = compared(name, schema.levels.get(name), _text(tokens[signs[0] + 1 :]))
    return Comparison(column, sign, bound)


def _check_bare_name(tests: list[list[str]], treatment: Treatment, text: str, where: str) -> None:
    """Refuses the treatment's bare name in a comparison, where it could be either of two doses."""
    name = treatment.name
    for tokens in tests:
        if fold(_text(list(takewhile(lambda x: x not in SIGNS, tokens)))) == fold(name):
            raise InputError(
                f"in the rule {text!r} {where}, {name!r} in a condition could mean two things; "
                f"write 'natural' for what would be given now, or 'previous {name}' for the last"
            )


def _from_text(text: str, treatment: Treatment, schema: Schema, where: str) -> Rule:
    if len(text) > limits.RULE_LENGTH:
        raise InputError(f"the rule {where} is longer than {limits.RULE_LENGTH:,} characters")
    fault = InputError(
        f"the rule {text!r} {where} must look like '1 if dbp < 55 and hr > 90 else 0'"
    )
    clauses = [_split(part, "if") for part in _split(_TOKEN.findall(text), "else")]
    if [len(clause) for clause in clauses] != [2] * (len(clauses) - 1) + [1]:
        raise fault
    written = [_text(clause[0]) for clause in clauses]
    shifts = [_read_shift(cell, treatment, schema, where) for cell in written]
    plain = [NATURAL if shift else cell for shift, cell in zip(shifts, written, strict=True)]
    choices = _choices(plain, treatment, schema, where)
    tests = [[_split(x, "and") for x in _split(tokens, "or")] for _, tokens in clauses[:-1]]
    conditions = tuple(
        tuple(tuple(_comparison(x, treatment, schema, fault) for x in each) for each in condition)
        for condition in tests
    )
    if np.isnan(choices).any() and not treatment.binary:
        _check_bare_name(
            [x for test in tests for each in test for x in each], treatment, text, where
        )
    rule = TextRule(text, tuple(choices), conditions)
    if not any(shifts) and not rule.reads(schema.roles.own_name(NATURAL)):
        return rule
    branches = tuple(shift or choice for shift, choice in zip(shifts, choices, strict=True))
    return Modification(text, replace(rule, choices=tuple(range(len(branches)))), branches)


def read_rule(cell: object, treatment: Treatment, schema: Schema, where: str) -> Rule | None:
    """Reads a rule, or gives None for a plain value. Text that spells a level is that level."""
    if isinstance(cell, TextRule):
        return cell
    if callable(cell):
        return FunctionRule(cell, treatment, schema, where)
    if not isinstance(cell, str) or cells.level_of(cell) in treatment.levels:
        return None
    if _is_natural(cell, treatment) or re.search(r"\b(if|else)\b", cell, re.IGNORECASE):
        return _from_text(cell, treatment, schema, where)
    shift = _read_shift(cell, treatment, schema, where)
    return shift and Modification(cell, TextRule(cell, (0,)), (shift,))
