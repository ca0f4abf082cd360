"""The two other places with dropout: after the ReLU, and after the mean over streams."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctfast.kernels.dropout import Noise, feature_scales
from ctfast.kernels.tiles import FUSED


def _launch(kernel: Any, layers: int, tokens: int, width: int, *arguments: Any) -> None:
    columns = min(triton.next_power_of_2(width), 128)
    rows = 4096 // columns
    grid = triton.cdiv(tokens, rows), triton.cdiv(width, columns), layers
    kernel[grid](*arguments, tokens, width, rows, columns, **FUSED)


@triton.jit
def _cells(
    tokens: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Any:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    f = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cell = (tl.program_id(2).to(tl.int64) * tokens + token)[:, None] * WIDTH + f[None, :]
    return token, f, cell, (token < tokens)[:, None] & (f < WIDTH)[None, :]


@triton.jit(do_not_specialize=["tokens", "steps"])
def _relu_dropout(
    X: tl.tensor,
    steps: tl.tensor,
    noise: Noise,
    STREAMS: tl.constexpr,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, f, cell, inside = _cells(tokens, WIDTH, ROWS, COLUMNS)
    x = tl.load(X + cell, inside, 0.0).to(tl.float32)
    x = tl.where(x < 0, 0.0, x)
    if noise is not None:
        x *= feature_scales(noise, tl.program_id(2) * (STREAMS + 2), token, steps, f)
    tl.store(X + cell, x, inside)


@triton.jit(do_not_specialize=["tokens"])
def _relu_dropout_backward(
    Y: tl.tensor,
    Dy: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    _, _, cell, inside = _cells(tokens, WIDTH, ROWS, COLUMNS)
    dy = tl.load(Dy + cell, inside, 0.0).to(tl.float32)
    tl.store(Dy + cell, tl.where(tl.load(Y + cell, inside, 0.0) > 0, dy * scale, 0.0), inside)


def relu_dropout_(x: Tensor, noise: Noise | None) -> Tensor:
    """ReLU and then dropout, in place, on contiguous [streams, batch, steps, width]."""
    streams, batch, steps, width = x.shape
    _launch(_relu_dropout, streams, batch * steps, width, x, steps, noise, streams)
    return x


def relu_dropout_backward_(y: Tensor, dy: Tensor, noise: Noise | None) -> Tensor:
    """The gradient through ReLU and dropout, in place on dy. y is positive exactly where it
    passed both, so no hash is needed."""
    scale = noise.scale if noise else 1.0
    _launch(_relu_dropout_backward, 1, y.shape[:-1].numel(), y.shape[-1], y, dy, scale)
    return dy


@triton.jit(do_not_specialize=["tokens", "steps"])
def _stream_mean(
    X: tl.tensor,
    Mean: tl.tensor,
    Splits: tl.tensor,
    steps: tl.tensor,
    noise: Noise,
    STREAMS: tl.constexpr,
    BACKWARD: tl.constexpr,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The map is linear, so going backward only swaps what is read and what is written."""
    token, f, cell, inside = _cells(tokens, WIDTH, ROWS, COLUMNS)
    third = (token % steps < tl.load(Splits + token // steps, token < tokens, 0))[:, None] & (
        STREAMS == 3
    )
    share = tl.where(third, 1 / 3, 1 / 2)
    if noise is not None:
        share = share * feature_scales(noise, tl.program_id(2), token, steps, f)
    mean = (
        tl.load(Mean + cell, inside, 0.0) if BACKWARD else tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    )
    for stream in tl.static_range(STREAMS):
        x, present = X + tl.cast(tokens, tl.int64) * WIDTH * stream + cell, third | (stream < 2)
        if BACKWARD:
            tl.store(x, tl.where(present, mean * share, 0.0), inside)
        else:
            mean += tl.load(x, inside & present, 0.0).to(tl.float32)
    if not BACKWARD:
        tl.store(Mean + cell, mean * share, inside)


class StreamMean(torch.autograd.Function):
    """dropout(mean of the streams present), from [streams, batch, steps, hidden] into float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, splits: Tensor, noise: Noise | None) -> Tensor:
        streams, batch, steps, width = ctx.shape = x.shape
        ctx.dtype = x.dtype
        ctx.rest = splits, steps, noise, streams
        mean = x.new_empty(x.shape[1:], dtype=torch.float32)
        _launch(_stream_mean, 1, batch * steps, width, x, mean, *ctx.rest, False)
        return mean

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        _, batch, steps, width = ctx.shape
        dx = grad.new_empty(ctx.shape, dtype=ctx.dtype)
        _launch(_stream_mean, 1, batch * steps, width, dx, grad.contiguous(), *ctx.rest, True)
        return dx, None, None
