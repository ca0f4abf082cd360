"""Treatments that depend on the simulated state: functions, or text that is parsed, never run.

rule      = value | value "if" condition "else" rule
condition = comparisons joined by "and" and "or", where "and" binds tighter
"""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ctfast.base import limits
from ctfast.base.errors import InputError
from ctfast.table import cells
from ctfast.table.features import Treatment
from ctfast.table.names import locate
from ctfast.table.rule_state import RuleState, Values, compared
from ctfast.table.schema import Schema, planned_values

NATURAL = "natural"
_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_TOKEN = re.compile(r'"[^"]*"|[<>=!]=|[<>=]|[^\s"<>=!]+|\S')

Test = Callable[[Values], np.ndarray]


@dataclass(frozen=True)
class Rule:
    text: str
    choose: Callable[[Values], np.ndarray]  # NaN leaves the treatment to the natural course
    choices: tuple[float, ...] = ()  # all that it may give, where its text says so


NATURAL_COURSE = Rule(NATURAL, lambda values: np.full(len(next(iter(values.values()))), np.nan))


def _is_natural(cell: object, treatment: Treatment) -> bool:
    return isinstance(cell, str) and cells.level_of(cell) == NATURAL not in treatment.levels


def _choices(given: list, treatment: Treatment, schema: Schema, where: str) -> np.ndarray:
    fixed = np.array([not _is_natural(cell, treatment) for cell in given])
    values, column = (
        np.full(len(given), np.nan),
        [x for x, f in zip(given, fixed, strict=True) if f],
    )
    if column:
        values[fixed] = planned_values(schema, treatment, column, lambda row: where)
    return values


def _from_function(function: Callable, treatment: Treatment, schema: Schema, where: str) -> Rule:
    def rule(values: Values) -> np.ndarray:
        count = len(next(iter(values.values())))
        try:
            result = np.asarray(function(RuleState(values, schema)))
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(
                f"the rule for {treatment.name!r} {where} failed ({error}); it gets an array for "
                "each column, so write np.where, & and | in place of if, and and or"
            ) from error
        if result.shape not in ((), (count,)):
            raise InputError(
                f"the rule for {treatment.name!r} {where} must return one value, or one for each "
                f"of the {count} futures in its state, not the shape {list(result.shape)}"
            )
        codes, given = cells.distinct(result.ravel(), treatment.name)
        if (codes < 0).any():
            raise InputError(
                f"the rule for {treatment.name!r} {where} returned a missing value; a column that "
                "has not been measured yet is NaN in its state"
            )
        return np.broadcast_to(_choices(given, treatment, schema, where)[codes], count)

    return Rule("a function of the state", rule)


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


def _comparison(tokens: list[str], schema: Schema, fault: InputError) -> Test:
    signs = [i for i, token in enumerate(tokens) if token in _COMPARISONS]
    if len(signs) != 1 or signs[0] in (0, len(tokens) - 1):
        raise fault
    column, sign, cell = _text(tokens[: signs[0]]), tokens[signs[0]], _text(tokens[signs[0] + 1 :])
    names = (*schema.roles.variables, schema.roles.own_name("step"))
    name = names[locate(names, [column], "a rule's state")[column]]
    if name in schema.levels and sign not in ("=", "==", "!="):
        raise InputError(f"a rule uses {sign} on {name!r}, which has levels; use = or !=")
    bound = compared(name, schema.levels.get(name), cell)
    return lambda values: _COMPARISONS[sign](values[name], bound) & ~np.isnan(values[name])


def _from_text(text: str, treatment: Treatment, schema: Schema, where: str) -> Rule:
    if len(text) > limits.RULE_LENGTH:
        raise InputError(f"the rule {where} is longer than {limits.RULE_LENGTH:,} characters")
    fault = InputError(
        f"the rule {text!r} {where} must look like '1 if dbp < 55 and hr > 90 else 0'"
    )
    clauses = [_split(part, "if") for part in _split(_TOKEN.findall(text), "else")]
    if [len(clause) for clause in clauses] != [2] * (len(clauses) - 1) + [1]:
        raise fault
    choices = _choices([_text(clause[0]) for clause in clauses], treatment, schema, where)
    conditions = [
        [
            [_comparison(x, schema, fault) for x in _split(part, "and")]
            for part in _split(test, "or")
        ]
        for _, test in clauses[:-1]
    ]

    def rule(values: Values) -> np.ndarray:
        result = np.full(len(next(iter(values.values()))), choices[-1])
        for choice, either in zip(choices[-2::-1], conditions[::-1], strict=True):
            holds = (reduce(operator.and_, (test(values) for test in both)) for both in either)
            result[reduce(operator.or_, holds)] = choice
        return result

    return Rule(text, rule, tuple(choices))


def read_rule(cell: object, treatment: Treatment, schema: Schema, where: str) -> Rule | None:
    """None for a plain value. Text that spells one of the treatment's levels is that level."""
    if isinstance(cell, Rule):
        return cell
    if callable(cell):
        return _from_function(cell, treatment, schema, where)
    if not isinstance(cell, str) or cells.level_of(cell) in treatment.levels:
        return None
    if _is_natural(cell, treatment) or re.search(r"\b(if|else)\b", cell, re.IGNORECASE):
        return _from_text(cell, treatment, schema, where)
    return None
