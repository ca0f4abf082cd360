"""One kernel takes the mean over the streams that are present at each step, and its dropout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.kernels.dropout import Noise, feature_scales, silent
from ctfast.kernels.launching import specialised
from ctfast.kernels.special import where_also

_VARYING = ["Splits", "streams", "tokens", "steps", "backward", "Counter", "site", "threshold"]


@specialised(but=_VARYING)
def _stream_mean(
    X: tl.tensor,
    Mean: tl.tensor,
    Splits: tl.tensor,
    streams: tl.tensor,
    tokens: tl.tensor,
    steps: tl.tensor,
    backward: tl.tensor,
    Counter: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Computes the mean over the streams, or with `backward` its gradient.

        share = dropout's factor / the number of streams that are present
        forward: mean = share * sum of x[a] over the present streams a
        backward: x[a] = share * mean where stream a is present, else 0

    The third stream, the covariates, is present only at the steps before a sequence's split. `X` is
    [streams, tokens, WIDTH], `Mean` is [tokens, WIDTH] and `Splits` is [batch]. One program handles
    ROWS tokens by COLUMNS features.
    """
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    f = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    cell = token[:, None] * WIDTH + f[None, :]
    inside = (token < tokens)[:, None] & (f < WIDTH)[None, :]
    split = tl.load(Splits + token // steps, token < tokens, 0)
    third = where_also((token % steps < split)[:, None], streams == 3)
    share = tl.broadcast_to(tl.where(third, 1 / 3, 1 / 2), [ROWS, COLUMNS])
    if scale != 1:
        share *= feature_scales(Noise(Counter, site, threshold, scale), 0, streams, token, steps, f)
    size = tokens.to(tl.int64) * WIDTH
    if backward:
        grad = tl.load(Mean + cell, inside, 0.0) * share
        for stream in range(streams):
            present = tl.where(stream < 2, True, third)
            tl.store(X + size * stream + cell, tl.where(present, grad, 0.0), inside)
    else:
        total = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
        for stream in range(streams):
            present = inside & tl.where(stream < 2, True, third)
            total += tl.load(X + size * stream + cell, present, 0.0).to(tl.float32)
        tl.store(Mean + cell, total * share, inside)


def _launch(x: Tensor, mean: Tensor, splits: Tensor, backward: bool, noise: Noise | None) -> None:
    streams, batch, steps, width = x.shape
    columns = min(triton.next_power_of_2(width), 128)
    rows = 2048 // columns
    _stream_mean[triton.cdiv(batch * steps, rows), triton.cdiv(width, columns)](
        *(x, mean, splits, streams, batch * steps, steps, int(backward)),
        *(noise or silent(x.device)),
        *(width, rows, columns),
    )


def stream_mean(x: Tensor, splits: Tensor, noise: Noise | None) -> Tensor:
    """Averages [streams, batch, steps, hidden] into float32 [1, batch, steps, hidden]."""
    mean = x.new_empty(1, *x.shape[1:], dtype=torch.float32)
    _launch(x, mean, splits, False, noise)
    return mean


def stream_mean_backward(like: Tensor, grad: Tensor, splits: Tensor, noise: Noise | None) -> Tensor:
    """Gives the gradient of the x of `stream_mean`, with the shape and type of `like`."""
    dx = torch.empty_like(like)
    _launch(dx, grad, splits, True, noise)
    return dx
