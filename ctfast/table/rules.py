"""Treatments that depend on the simulated state: functions, or text that is parsed, never run.

rule      = value | value "if" condition "else" rule
condition = comparisons joined by "and" and "or", where "and" binds tighter
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import numpy as np

from ctfast.base import limits
from ctfast.base.errors import InputError
from ctfast.nn.features import Treatment
from ctfast.nn.rules import SIGNS, Comparison, Rule, TextRule
from ctfast.table import cells
from ctfast.table.names import locate
from ctfast.table.rule_state import RuleState, Values, compared
from ctfast.table.schema import Schema, planned_values
from ctfast.table.shifts import read_shift

NATURAL = "natural"
_TOKEN = re.compile(r'"[^"]*"|[<>=!]=|[<>=]|[^\s"<>=!]+|\S')
NATURAL_COURSE = TextRule(NATURAL, (np.nan,))


def _is_natural(cell: object, treatment: Treatment) -> bool:
    return isinstance(cell, str) and cells.level_of(cell) == NATURAL not in treatment.levels


def _choices(given: list, treatment: Treatment, schema: Schema, where: str) -> np.ndarray:
    fixed = np.array([not _is_natural(cell, treatment) for cell in given])
    values = np.full(len(given), np.nan)
    column = list(compress(given, fixed))
    if column:
        values[fixed] = planned_values(schema, treatment, column, lambda row: where)
    return values


@dataclass(frozen=True, eq=False)
class FunctionRule:
    """A user's function of the simulated state. It is code, so it runs a step at a time."""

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


def _comparison(tokens: list[str], schema: Schema, fault: InputError) -> Comparison:
    signs = [i for i, token in enumerate(tokens) if token in SIGNS]
    if len(signs) != 1 or signs[0] in (0, len(tokens) - 1):
        raise fault
    column = _text(tokens[: signs[0]])
    sign = tokens[signs[0]]
    cell = _text(tokens[signs[0] + 1 :])
    names = (*schema.roles.variables, schema.roles.own_name("step"))
    name = names[locate(names, [column], "a rule's state")[column]]
    if name in schema.levels and sign not in ("=", "==", "!="):
        raise InputError(f"a rule uses {sign} on {name!r}, which has levels; use = or !=")
    return Comparison(name, sign, compared(name, schema.levels.get(name), cell))


def _condition(tokens: list[str], schema: Schema, fault: InputError) -> tuple:
    return tuple(
        tuple(_comparison(x, schema, fault) for x in _split(alternative, "and"))
        for alternative in _split(tokens, "or")
    )


def _from_text(text: str, treatment: Treatment, schema: Schema, where: str) -> TextRule:
    if len(text) > limits.RULE_LENGTH:
        raise InputError(f"the rule {where} is longer than {limits.RULE_LENGTH:,} characters")
    fault = InputError(
        f"the rule {text!r} {where} must look like '1 if dbp < 55 and hr > 90 else 0'"
    )
    clauses = [_split(part, "if") for part in _split(_TOKEN.findall(text), "else")]
    if [len(clause) for clause in clauses] != [2] * (len(clauses) - 1) + [1]:
        raise fault
    choices = _choices([_text(clause[0]) for clause in clauses], treatment, schema, where)
    conditions = tuple(_condition(tokens, schema, fault) for _, tokens in clauses[:-1])
    return TextRule(text, tuple(choices), conditions)


def read_rule(cell: object, treatment: Treatment, schema: Schema, where: str) -> Rule | None:
    """None for a plain value. Text that spells one of the treatment's levels is that level."""
    if isinstance(cell, TextRule):
        return cell
    if callable(cell):
        return FunctionRule(cell, treatment, schema, where)
    if not isinstance(cell, str) or cells.level_of(cell) in treatment.levels:
        return None
    if _is_natural(cell, treatment) or re.search(r"\b(if|else)\b", cell, re.IGNORECASE):
        return _from_text(cell, treatment, schema, where)
    return read_shift(cell, treatment, schema, where)
