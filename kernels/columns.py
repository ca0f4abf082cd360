"""These helpers encode and decode a table's columns for the kernels of draws.py.

They mirror ctfast/engine/nn/encodings.py and ctfast/engine/nn/columns.py. Values are float64, and
NaN if they have not been measured.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.engine.nn import encodings
from ctfast.engine.nn.columns import KNEE, LARGEST, Columns
from ctfast.kernels.arguments import constants
from ctfast.kernels.special import asinh, clamp, sigmoid, sinh, where_also

# The fields of a column's row. Those that a column lacks are 0. Its listed values follow them.
_FIELDS = (
    *("centre", "scale", "lowest", "highest", "levels", "tick", "listed"),
    *("mean", "deviation", "usual_change", "floor", "log_mean", "log_deviation"),
    *("logits", "late", "nonnegative", "final"),
)
(
    CENTRE, SCALE, LOWEST, HIGHEST, LEVELS, TICK, LISTED,
    MEAN, DEVIATION, USUAL_CHANGE, FLOOR, LOG_MEAN, LOG_DEVIATION,
    LOGITS, LATE, NONNEGATIVE, FINAL,
    VALUES,
) = map(tl.constexpr, range(len(_FIELDS) + 1))  # fmt: skip
ROW = tl.constexpr(len(_FIELDS) + encodings.FEW)
_PARTS = tl.constexpr(encodings.PARTS)
_KNEE = tl.constexpr(KNEE)
_LARGEST = tl.constexpr(LARGEST)
_BOUND = tl.constexpr(encodings.BOUND)


def _row(column: Any) -> tuple[float, ...]:
    """Gives a column's `_FIELDS` and then its listed values, padded to ROW numbers."""
    named = vars(column) | {"listed": len(column.values)}
    if isinstance(column, encodings.Outcome):
        named |= vars(column.encoding) | {"logits": column.encoding.logits}
    else:
        named["levels"] = len(column.levels or ())
        named |= zip(("lowest", "highest"), named.get("given", ()), strict=False)
    row = *(float(named.get(name, 0)) for name in _FIELDS), *column.values
    return row + (0.0,) * (ROW.value - len(row))


@lru_cache(maxsize=64)
def column_table(columns: Columns, device: torch.device) -> Tensor:
    """Puts a table on the device, with a row for the column of each link."""
    linked = (*columns.treatments, *columns.outcomes, *columns.covariates)
    return constants(tuple(map(_row, linked)), device, torch.float64)


@triton.jit
def has(column: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """Tells whether that field of the column's row is not 0."""
    return tl.load(column + FIELD) != 0


@triton.jit
def of_class(column: tl.tensor, code: tl.tensor) -> tl.tensor:
    """Gives the value that a class stands for: a listed number, or the code itself."""
    listed = code < tl.load(column + LISTED)
    return tl.where(listed, tl.load(column + VALUES + code.to(tl.int32), listed, 0.0), code)


@triton.jit
def on_grid(column: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Rounds x to the column's nearest listed value or multiple of its tick, if it has either."""
    tick = tl.load(column + TICK)
    nearest = x
    if has(column, LISTED):
        nearest = tl.broadcast_to(tl.load(column + VALUES), x.shape)
        for k in range(1, tl.load(column + LISTED).to(tl.int32)):
            value = tl.load(column + VALUES + k)
            nearest = tl.where(x <= (value + tl.load(column + VALUES + k - 1)) / 2, nearest, value)
    elif tick != 0:
        nearest = tl.floor(x * _PARTS / tick + 0.5) * tick / _PARTS
    return nearest


@triton.jit
def or_zero(x: tl.tensor) -> tl.tensor:
    """Gives x as a network input: in float32, with 0 for NaN."""
    return tl.where(x == x, x, 0.0).to(tl.float32)


@triton.jit
def compressed(column: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Gives a covariate's input, KNEE * asinh(z / KNEE), for its bounded standard score z."""
    z = (value - tl.load(column + CENTRE)) / (tl.load(column + SCALE) * _KNEE)
    return or_zero(asinh(clamp(z, -_LARGEST, _LARGEST)) * _KNEE)


@triton.jit
def expanded(column: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Turns a covariate's input back into its value, as the inverse of `compressed`."""
    z = clamp(sinh(clamp(x / _KNEE, -_LARGEST, _LARGEST)), -_LARGEST, _LARGEST)
    return tl.load(column + CENTRE) + tl.load(column + SCALE) * _KNEE * z


@triton.jit
def _unit(column: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Gives the unit in which an outcome's change from that level is measured."""
    size = tl.where(has(column, FLOOR), tl.abs(level) + tl.load(column + FLOOR), 1.0)
    return size * tl.load(column + USUAL_CHANGE)


@triton.jit
def decoded(column: tl.tensor, result: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Gives an outcome's next level, from a head's result and the last level."""
    from_level = where_also(level == level, has(column, USUAL_CHANGE))
    base = tl.where(from_level, level, tl.load(column + MEAN))
    unit = tl.where(from_level, _unit(column, level), tl.load(column + DEVIATION))
    following = tl.where(has(column, LOGITS), sigmoid(result), base + unit * result)
    return tl.where(where_also(following < 0, has(column, NONNEGATIVE)), 0.0, following)


@triton.jit
def level_input(column: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Gives the input for an outcome's level: standardised, after an asinh if it has a floor."""
    if has(column, FLOOR):
        log = asinh(level / tl.load(column + FLOOR))
        x = (log - tl.load(column + LOG_MEAN)) / tl.load(column + LOG_DEVIATION)
    else:
        seen = tl.where(has(column, FINAL), 0 * level, level)  # the product keeps a NaN
        x = (seen - tl.load(column + MEAN)) / tl.load(column + DEVIATION)
    return or_zero(clamp(x, -_BOUND, _BOUND))


@triton.jit
def change_input(column: tl.tensor, level: tl.tensor, previous: tl.tensor) -> tl.tensor:
    """Gives the input for an outcome's change, in the unit at the previous level."""
    return or_zero(clamp((level - previous) / _unit(column, previous), -_BOUND, _BOUND))
