"""Triton lacks these functions, or has them only in a form that its interpreter cannot run."""

import triton
import triton.language as tl

LOG_ROOT_TAU = tl.constexpr(0.9189385332046727)


@triton.jit
def where_also(mask: tl.tensor, flag: tl.tensor) -> tl.tensor:
    """Gives mask & flag for a scalar flag, which the interpreter would broadcast as a number."""
    return tl.where(flag, mask, False)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """Gives log(1 + x) for x above -1. The quotient corrects for what the sum rounded away."""
    kept = (1 + x) - 1
    return tl.where(kept == 0, x, tl.log(1 + x) * x / tl.where(kept == 0, 1.0, kept))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Gives log(1 + exp(x)), without overflow."""
    return tl.where(x > 0, x, 0.0) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Gives 1 / (1 + exp(-x)), without overflow."""
    small = tl.exp(-tl.abs(x))
    return tl.where(x > 0, 1.0, small) / (1 + small)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Limits x to the range from `low` to `high`. NaN stays NaN, so that a fault shows."""
    return tl.where(x > high, high, tl.where(x < low, low, x))


@triton.jit
def sinh(x: tl.tensor) -> tl.tensor:
    return (tl.exp(x) - tl.exp(-x)) / 2


@triton.jit
def asinh(x: tl.tensor) -> tl.tensor:
    size = tl.log(tl.abs(x) + tl.sqrt(x * x + 1))
    return tl.where(x < 0, -size, size)


@triton.jit
def log_below(x: tl.tensor) -> tl.tensor:
    """Gives the logarithm of a standard normal's distribution function, in float64. Far down, the
    error function has no digits left, and a continued fraction gives the ratio to the density."""
    near = tl.log((1 + tl.erf(tl.maximum(x, -4.0) * 0.7071067811865476)) / 2)
    depth = tl.maximum(-x, 4.0)
    fraction = depth
    for k in range(20):
        fraction = depth + (20 - k) / fraction
    return tl.where(x > -4, near, -depth * depth / 2 - LOG_ROOT_TAU - tl.log(fraction))
