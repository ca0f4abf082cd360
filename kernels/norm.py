"""The residual, dropout, Norm and the sum over streams take one kernel each way.

    y[a] = static + the sum over c of Norm(x[a] + dropout(z[a, c]))

x and y are [streams, batch, steps, hidden] and z is [streams, batch, steps, others, hidden], all
contiguous. `weights` is [streams, slots, weight or bias, hidden], in float32.
A stream has one slot, or one for each stream that it reads: itself, or with `cross` the others.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.kernels.dropout import Noise, feature_scales, silent
from ctfast.kernels.launching import specialised

_VARYING = [
    "Weights",
    "stride",
    "tokens",
    "steps",
    "slots",
    "others",
    "cross",
    "Counter",
    "site",
    "threshold",
]


class _Sizes(NamedTuple):
    """A tile has `rows` tokens of `hidden` features, which are padded to a power of two."""

    rows: int
    padded: int
    hidden: int


def _sizes(z: Tensor) -> Any:
    padded = triton.next_power_of_2(z.shape[-1])
    rows = max(2048 // padded, 1)  # 16 cells a thread
    return _Sizes(rows, padded, z.shape[-1])


@triton.jit
def _rows(tokens: tl.tensor, S: tl.constexpr) -> Any:
    """Gives this program's tokens, its features, the tokens' rows in x, and which cells exist."""
    token = tl.program_id(0).to(tl.int64) * S.rows + tl.arange(0, S.rows)
    f = tl.arange(0, S.padded)
    row = (tl.program_id(1).to(tl.int64) * tokens + token)[:, None]
    return token, f, row, (token < tokens)[:, None] & (f < S.hidden)[None, :]


@triton.jit
def _slot(other: tl.tensor, slots: tl.tensor, cross: tl.tensor) -> tl.tensor:
    """Gives the slot of the norm that this program's stream applies to z[other]."""
    stream = tl.program_id(1)
    return tl.where(cross != 0, other + (stream <= other).to(tl.int32), stream % slots)


@triton.jit
def _standardise(x: tl.tensor, inside: tl.tensor, S: tl.constexpr) -> Any:
    """Gives (x - mean) / (deviation + 1e-6) for each row, and its unbiased standard deviation."""
    centred = tl.where(inside, x - tl.sum(x, 1)[:, None] / S.hidden, 0.0)
    deviation = tl.sqrt(tl.sum(centred * centred, 1)[:, None] / (S.hidden - 1))
    return centred / (deviation + 1e-6), deviation


@specialised(but=[*_VARYING, "has_static"])
def _forward(
    X: tl.tensor,
    Z: tl.tensor,
    Weights: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    steps: tl.tensor,
    slots: tl.tensor,
    others: tl.tensor,
    cross: tl.tensor,
    Counter: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    Static: tl.tensor,
    has_static: tl.tensor,
    Y: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Computes a stream's sum of norms, with the shapes that the module's docstring gives.

        u[c] = x + dropout(z[c])
        standard[c] = (u[c] - mean(u[c])) / (std(u[c]) + 1e-6)
        y = static + sum_c (weight[c] * standard[c] + bias[c])

    The mean and the unbiased std are over the features. `Static` is [batch, hidden], and counts
    only with `has_static`. One program handles S.rows tokens of one stream.
    """
    noise = Noise(Counter, site, threshold, scale)
    token, f, row, inside = _rows(tokens, S)
    x = tl.load(X + row * S.hidden + f, inside, 0.0).to(tl.float32)
    y = tl.full([S.rows, S.padded], 0.0, tl.float32)
    if has_static:
        y += tl.load(Static + (token // steps)[:, None] * S.hidden + f, inside, 0.0)
    for other in range(others):
        z = tl.load(Z + (row * others + other) * S.hidden + f, inside, 0.0).to(tl.float32)
        if scale != 1:
            z *= feature_scales(noise, tl.program_id(1), tl.num_programs(1), token, steps, f)
        weight = Weights + tl.program_id(1) * stride + _slot(other, slots, cross) * 2 * S.hidden + f
        standard = _standardise(x + z, inside, S)[0]
        y += standard * tl.load(weight, f < S.hidden, 0.0) + tl.load(
            weight + S.hidden, f < S.hidden, 0.0
        )
    tl.store(Y + row * S.hidden + f, y, inside)


@specialised(but=_VARYING)
def _backward(
    X: tl.tensor,
    Z: tl.tensor,
    Weights: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    steps: tl.tensor,
    slots: tl.tensor,
    others: tl.tensor,
    cross: tl.tensor,
    Counter: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    Dy: tl.tensor,
    Dx: tl.tensor,
    Dz: tl.tensor,
    Sums: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Computes the gradients of `_forward`, whose statistics it computes again.

        g = dy * weight[c]
        du[c] = (g - mean(g)) / (std + 1e-6) - standard[c] * (g . standard[c]) / ((hidden - 1) std)
        dx = sum_c du[c]
        dz[c] = du[c] * dropout's factors
        dweight[c] = sum over tokens of dy * standard[c]
        dbias[c] = sum over tokens of dy

    One program handles S.rows tokens of one stream, and writes its share of the last two to `Sums`,
    [tiles, streams, slots, 2, hidden].
    """
    noise = Noise(Counter, site, threshold, scale)
    token, f, row, inside = _rows(tokens, S)
    x = tl.load(X + row * S.hidden + f, inside, 0.0).to(tl.float32)
    dy = tl.load(Dy + row * S.hidden + f, inside, 0.0).to(tl.float32)
    dx = tl.full([S.rows, S.padded], 0.0, tl.float32)
    for other in range(others):
        cell = (row * others + other) * S.hidden + f
        slot = _slot(other, slots, cross)
        scales = tl.full([S.rows, S.padded], 1.0, tl.float32)
        if scale != 1:
            scales = feature_scales(noise, tl.program_id(1), tl.num_programs(1), token, steps, f)
        standard, deviation = _standardise(
            x + tl.load(Z + cell, inside, 0.0).to(tl.float32) * scales, inside, S
        )
        g = dy * tl.load(
            Weights + tl.program_id(1) * stride + slot * 2 * S.hidden + f, f < S.hidden, 0.0
        )
        divisor = tl.where(deviation == 0, 1.0, deviation * (S.hidden - 1))
        grad = (g - tl.sum(g, 1)[:, None] / S.hidden) / (deviation + 1e-6)
        grad -= standard * (tl.sum(g * standard, 1)[:, None] / divisor)
        dx += grad
        tl.store(Dz + cell, grad * scales, inside)
        program = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
        sums = Sums + (program * slots + slot) * 2 * S.hidden + f
        tl.store(sums, tl.sum(dy * standard, 0), f < S.hidden)
        tl.store(sums + S.hidden, tl.sum(dy, 0), f < S.hidden)
    tl.store(Dx + row * S.hidden + f, dx, inside)


def _launch(
    kernel: Any, x: Tensor, z: Tensor, weights: Tensor, cross: bool, noise: Noise | None, *rest: Any
) -> None:
    streams, batch, steps, others, _ = z.shape
    sizes = _sizes(z)
    kernel[triton.cdiv(batch * steps, sizes.rows), streams](
        *(
            x,
            z,
            weights,
            weights.stride(0),
            batch * steps,
            steps,
            weights.shape[1],
            others,
            int(cross),
        ),
        *(noise or silent(x.device)),
        *rest,
        sizes,
    )


def norm_forward(
    x: Tensor,
    z: Tensor,
    weights: Tensor,
    *,
    cross: bool = False,
    static: Tensor | None = None,
    noise: Noise | None = None,
) -> Tensor:
    """Gives y = static + the sum over c of Norm(x + dropout(z[c])), for each stream."""
    y = torch.empty_like(x)
    added = weights.new_empty(1) if static is None else static
    _launch(_forward, x, z, weights, cross, noise, added, int(static is not None), y)
    return y


def norm_sums(x: Tensor, weights: Tensor) -> Tensor:
    """Allocates the parts of the weights' gradient, with one for each tile along a first axis."""
    return weights.new_empty(triton.cdiv(x.shape[1:3].numel(), _sizes(x).rows), *weights.shape)


def norm_backward(
    x: Tensor,
    z: Tensor,
    weights: Tensor,
    dy: Tensor,
    sums: Tensor,
    *,
    cross: bool = False,
    noise: Noise | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives the gradients of x and z, and fills the slots of `sums` whose norms were applied."""
    dx = torch.empty_like(x)
    dz = torch.empty_like(z)
    _launch(_backward, x, z, weights, cross, noise, dy, dx, dz, sums)
    return dx, dz
