"""Residual, dropout, Norm and the sum over streams, as one kernel each way.

    y[a] = static + the sum over c of Norm(x[a] + dropout(z[a, c]))

x and y are [streams, batch, steps, hidden] and z is [streams, batch, steps, others, hidden], all
contiguous. `weights` is [streams, slots, weight or bias, hidden], in float32.
"""

from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.kernels.dropout import Noise, feature_scales
from ctfast.kernels.tiles import FUSED

# Which of a stream's norms applies: that for reading itself, those for the others, or its only one.
Slot = Literal["self", "cross", "only"]


class _Sizes(NamedTuple):
    rows: int
    padded: int
    hidden: int
    streams: int
    others: int
    slot: str


def _sizes(z: Tensor, slot: Slot) -> Any:
    padded = triton.next_power_of_2(z.shape[-1])
    rows = max(2048 // padded, 1)  # 16 cells a thread
    return _Sizes(rows, padded, z.shape[-1], len(z), z.shape[3], slot)


@triton.jit
def _rows(tokens: tl.tensor, S: tl.constexpr) -> Any:
    token = tl.program_id(0).to(tl.int64) * S.rows + tl.arange(0, S.rows)
    f = tl.arange(0, S.padded)
    row = (tl.program_id(1).to(tl.int64) * tokens + token)[:, None]
    return token, f, row, (token < tokens)[:, None] & (f < S.hidden)[None, :]


@triton.jit
def _slot(other: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    stream = tl.program_id(1)
    if S.slot == "self":
        slot = stream
    elif S.slot == "cross":
        slot = other + (stream <= other).to(tl.int32)
    else:
        slot = stream * 0
    return slot


@triton.jit
def _standardise(x: tl.tensor, inside: tl.tensor, S: tl.constexpr) -> Any:
    """With the unbiased deviation, and 1e-6 outside the root."""
    centred = tl.where(inside, x - tl.sum(x, 1)[:, None] / S.hidden, 0.0)
    deviation = tl.sqrt(tl.sum(centred * centred, 1)[:, None] / (S.hidden - 1))
    return centred / (deviation + 1e-6), deviation


@triton.jit(do_not_specialize=["tokens", "steps"])
def _forward(
    X: tl.tensor,
    Z: tl.tensor,
    Weights: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    steps: tl.tensor,
    noise: Noise,
    Static: tl.tensor,
    Y: tl.tensor,
    S: tl.constexpr,
) -> None:
    token, f, row, inside = _rows(tokens, S)
    x = tl.load(X + row * S.hidden + f, inside, 0.0).to(tl.float32)
    y = tl.full([S.rows, S.padded], 0.0, tl.float32)
    if Static is not None:
        y += tl.load(Static + (token // steps)[:, None] * S.hidden + f, inside, 0.0)
    for other in tl.static_range(tl.constexpr(S.others)):
        z = tl.load(Z + (row * S.others + other) * S.hidden + f, inside, 0.0).to(tl.float32)
        if noise is not None:
            z *= feature_scales(noise, tl.program_id(1) * (S.streams + 2), token, steps, f)
        weight = Weights + tl.program_id(1) * stride + _slot(other, S) * 2 * S.hidden + f
        standard = _standardise(x + z, inside, S)[0]
        y += standard * tl.load(weight, f < S.hidden, 0.0) + tl.load(
            weight + S.hidden, f < S.hidden, 0.0
        )
    tl.store(Y + row * S.hidden + f, y, inside)


@triton.jit(do_not_specialize=["tokens", "steps"])
def _backward(
    X: tl.tensor,
    Z: tl.tensor,
    Weights: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    steps: tl.tensor,
    noise: Noise,
    Dy: tl.tensor,
    Dx: tl.tensor,
    Dz: tl.tensor,
    Sums: tl.tensor,
    slots: tl.constexpr,
    S: tl.constexpr,
) -> None:
    token, f, row, inside = _rows(tokens, S)
    x = tl.load(X + row * S.hidden + f, inside, 0.0).to(tl.float32)
    dy = tl.load(Dy + row * S.hidden + f, inside, 0.0).to(tl.float32)
    dx = tl.full([S.rows, S.padded], 0.0, tl.float32)
    for other in tl.static_range(tl.constexpr(S.others)):
        cell, slot, scales = (row * S.others + other) * S.hidden + f, _slot(other, S), 1.0
        if noise is not None:
            scales = feature_scales(noise, tl.program_id(1) * (S.streams + 2), token, steps, f)
        standard, deviation = _standardise(
            x + tl.load(Z + cell, inside, 0.0).to(tl.float32) * scales, inside, S
        )
        g = dy * tl.load(
            Weights + tl.program_id(1) * stride + slot * 2 * S.hidden + f, f < S.hidden, 0.0
        )
        spread = tl.where(deviation == 0, 1.0, deviation * (S.hidden - 1))
        grad = (g - tl.sum(g, 1)[:, None] / S.hidden) / (deviation + 1e-6)
        grad -= standard * (tl.sum(g * standard, 1)[:, None] / spread)
        dx += grad
        tl.store(Dz + cell, grad * scales, inside)
        program = tl.program_id(0).to(tl.int64) * S.streams + tl.program_id(1)
        sums = Sums + (program * slots + slot) * 2 * S.hidden + f
        tl.store(sums, tl.sum(dy * standard, 0), f < S.hidden)
        tl.store(sums + S.hidden, tl.sum(dy, 0), f < S.hidden)
    tl.store(Dx + row * S.hidden + f, dx, inside)


def norm_forward(
    x: Tensor,
    z: Tensor,
    weights: Tensor,
    slot: Slot,
    *,
    static: Tensor | None = None,
    noise: Noise | None = None,
) -> Tensor:
    streams, batch, steps, _ = x.shape
    sizes = _sizes(z, slot)
    y = torch.empty_like(x)
    grid = triton.cdiv(batch * steps, sizes.rows), streams
    _forward[grid](
        x, z, weights, weights.stride(0), batch * steps, steps, noise, static, y, sizes, **FUSED
    )
    return y


def norm_backward(
    x: Tensor, z: Tensor, weights: Tensor, slot: Slot, dy: Tensor, *, noise: Noise | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, z and weights. The last is 0 in the slots that did not apply."""
    streams, batch, steps, _ = x.shape
    sizes = _sizes(z, slot)
    dx = torch.empty_like(x)
    dz = torch.empty_like(z)
    grid = triton.cdiv(batch * steps, sizes.rows), streams
    sums = weights.new_zeros(grid[0], *weights.shape)
    _backward[grid](
        x,
        z,
        weights,
        weights.stride(0),
        batch * steps,
        steps,
        noise,
        dy,
        dx,
        dz,
        sums,
        weights.shape[1],
        sizes,
        **FUSED,
    )
    return dx, dz, sums.sum(0)
