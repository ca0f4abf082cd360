"""A table's columns, as the kernels of draws read them. These mirror engine/nn/: encodings.py,
features.py and grid.py. Values are float64, and NaN if they have not been measured."""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.engine.nn import columns as features
from ctfast.engine.nn import encodings
from ctfast.engine.nn import encodings as grid
from ctfast.engine.nn.columns import Columns
from ctfast.kernels.arguments import constants
from ctfast.kernels.special import asinh, clamp, sigmoid, sinh, where_also

# The fields of a column's row. It lacks some, which are 0. The few values that it may take follow.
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
ROW = tl.constexpr(len(_FIELDS) + grid.FEW)
_PARTS = tl.constexpr(grid.PARTS)
_BEND = tl.constexpr(features.KNEE)
_LARGEST = tl.constexpr(features.LARGEST)
_BOUND = tl.constexpr(encodings.BOUND)


def _row(column: Any) -> tuple[float, ...]:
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
    """A row for each link."""
    linked = (*columns.treatments, *columns.outcomes, *columns.covariates)
    return constants(tuple(map(_row, linked)), device, torch.float64)


@triton.jit
def has(column: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(column + FIELD) != 0


@triton.jit
def of_class(column: tl.tensor, code: tl.tensor) -> tl.tensor:
    """The value that a class stands for: a listed number, or the code itself."""
    listed = code < tl.load(column + LISTED)
    return tl.where(listed, tl.load(column + VALUES + code.to(tl.int32), listed, 0.0), code)


@triton.jit
def on_grid(column: tl.tensor, x: tl.tensor) -> tl.tensor:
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
    """As an input."""
    return tl.where(x == x, x, 0.0).to(tl.float32)


@triton.jit
def compressed(column: tl.tensor, value: tl.tensor) -> tl.tensor:
    z = (value - tl.load(column + CENTRE)) / (tl.load(column + SCALE) * _BEND)
    return or_zero(asinh(clamp(z, -_LARGEST, _LARGEST)) * _BEND)


@triton.jit
def expanded(column: tl.tensor, x: tl.tensor) -> tl.tensor:
    z = clamp(sinh(clamp(x / _BEND, -_LARGEST, _LARGEST)), -_LARGEST, _LARGEST)
    return tl.load(column + CENTRE) + tl.load(column + SCALE) * _BEND * z


@triton.jit
def _unit(column: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Of an outcome's change."""
    size = tl.where(has(column, FLOOR), tl.abs(level) + tl.load(column + FLOOR), 1.0)
    return size * tl.load(column + USUAL_CHANGE)


@triton.jit
def decoded(column: tl.tensor, result: tl.tensor, level: tl.tensor) -> tl.tensor:
    """An outcome's next level, from a head's result."""
    from_level = where_also(level == level, has(column, USUAL_CHANGE))
    base = tl.where(from_level, level, tl.load(column + MEAN))
    unit = tl.where(from_level, _unit(column, level), tl.load(column + DEVIATION))
    following = tl.where(has(column, LOGITS), sigmoid(result), base + unit * result)
    return tl.where(where_also(following < 0, has(column, NONNEGATIVE)), 0.0, following)


@triton.jit
def level_input(column: tl.tensor, level: tl.tensor) -> tl.tensor:
    if has(column, FLOOR):
        log = asinh(level / tl.load(column + FLOOR))
        x = (log - tl.load(column + LOG_MEAN)) / tl.load(column + LOG_DEVIATION)
    else:
        seen = tl.where(has(column, FINAL), 0 * level, level)
        x = (seen - tl.load(column + MEAN)) / tl.load(column + DEVIATION)
    return or_zero(clamp(x, -_BOUND, _BOUND))


@triton.jit
def change_input(column: tl.tensor, level: tl.tensor, previous: tl.tensor) -> tl.tensor:
    return or_zero(clamp((level - previous) / _unit(column, previous), -_BOUND, _BOUND))
