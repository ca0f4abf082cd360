"""A plan that changes the dose really given, such as "dose + 10". It is parsed, never run."""

import re
from dataclasses import dataclass

import numpy as np

from ctfast.base.errors import InputError
from ctfast.nn.features import Treatment
from ctfast.table import cells
from ctfast.table.names import fold
from ctfast.table.rule_state import Values
from ctfast.table.schema import Schema

_NUMBER = r"[+-]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[+-]?\d{1,2})?"


@dataclass(frozen=True)
class Shift:
    """It gives factor × dose + added, within the bounds."""

    text: str
    factor: float
    added: float
    bounds: tuple[float, float]
    choices = ()  # it has no fixed values

    def choose(self, values: Values) -> np.ndarray:
        """As a rule it leaves the dose to the natural course, which `shifted` then changes."""
        return np.full(len(next(iter(values.values()))), np.nan)

    def shifted(self, doses: np.ndarray) -> np.ndarray:
        return (self.factor * doses + self.added).clip(*self.bounds)


def _bounds(treatment: Treatment, schema: Schema) -> tuple[float, float]:
    """Its valid range. A dose that was never below 0 does not go there either."""
    low, high = schema.roles.valid.get(treatment.name, (None, None))
    if low is None:
        low = 0.0 if min(treatment.given, default=-1) >= 0 else -np.inf
    return low, np.inf if high is None else high


def read_shift(cell: str, treatment: Treatment, schema: Schema, where: str) -> Shift | None:
    """None unless the text begins or ends with the treatment's name, beside a sign. The word
    "dose" may stand for that name, unless it is a column's."""
    names = [fold(treatment.name)]
    if "dose" not in map(fold, schema.roles.columns):
        names.append("dose")
    dose = f"(?:{'|'.join(map(re.escape, names))})"
    text = cells.visible(cell).casefold().replace("×", "*")
    if not re.search(rf"^{dose} ?[-+*/]|[-+*/] ?{dose}$", text):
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
    return Shift(cell, factor, added, _bounds(treatment, schema))
