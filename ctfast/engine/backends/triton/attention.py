"""Runs attention alone on the Triton kernels."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from ctfast.engine.backends.interface import Dropout, Mask
from ctfast.kernels.arguments import strides_of
from ctfast.kernels.attention import Attention, attention_backward, attention_forward
from ctfast.kernels.band import LOWEST, fold, unfold_grads, unit_for
from ctfast.kernels.dropout import Noise, noise_at
from ctfast.kernels.tiles import LARGEST


@contextmanager
def launching(x: Tensor) -> Iterator[None]:
    """Makes x's device current, since Triton launches there, and turns any autocast off."""
    with (
        torch.cuda.device(x.device) if x.is_cuda else nullcontext(),
        torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False),
    ):
        yield


def noise_of(dropout: Dropout | None) -> Noise | None:
    """Describes dropout to the kernels, at the first site."""
    return None if dropout is None else noise_at(dropout.rate, dropout.counter, 0)


def _one_stream(x: Tensor) -> Tensor:
    """Adds the kernels' two leading axes to x, or to a copy if they cannot take its strides."""
    *strides, of_features = strides_of(x)
    fits = LARGEST * (strides[-1] + 1) < 2**31  # offsets within a tile are 32-bit
    whole = not any(stride % unit_for(x) for stride in strides)
    adjacent = of_features == 1 or x.shape[-1] == 1
    return (x if fits and whole and adjacent else x.contiguous())[None, None]


def _attention(tables: Tensor, dtype: torch.dtype, mask: Mask) -> Attention:
    counts = mask.queries.contiguous(), mask.keys.contiguous()
    starts = None if mask.starts is None else mask.starts.contiguous()
    folded = fold(tables).to(dtype).contiguous()
    return Attention(folded, *counts, mask.context, noise_of(mask.dropout), False, starts)


def _folded(v: Tensor, tables: Tensor) -> Tensor:
    return torch.add(v, tables[1, -1], out=v.new_empty(v.shape))


def attend_forward(inputs: tuple[Tensor, ...], mask: Mask) -> tuple[Tensor, Tensor]:
    """Implements Native.attention_forward, without checking its arguments or the card."""
    q, k, v, tables = inputs
    out = q.new_empty(q.shape)
    # Without dropout a query's weights sum to 1, so the result can take a cache's fold.
    folds_result = mask.starts is not None and not mask.dropout
    q, k, v = map(_one_stream, (q, k, v if folds_result else _folded(v, tables)))
    attention = _attention(tables, q.dtype, mask)
    with launching(out):
        lse = attention_forward(attention, q, k, v, out[None, None])[0, 0]
        if folds_result:
            out.addcmul_(lse[..., None] != LOWEST.value, tables[1, -1])
    return out, lse


def attend_backward(saved: tuple[Tensor, ...], mask: Mask) -> tuple[Tensor, ...]:
    """Implements Native.attention_backward, without checking its arguments or the card."""
    q, k, v, tables, out, lse, out_grad = saved
    batch, heads, _, width = q.shape
    shared, steps = k.shape[1:3]
    attention = _attention(tables, q.dtype, mask)
    dq = q.new_empty(q.shape)
    dk, dv = (q.new_empty(batch, heads, steps, width) for _ in range(2))
    band = lse.new_empty(1, attention.band(steps), 2, width)
    with launching(out):
        q, k, v, out, dout = map(_one_stream, (q, k, _folded(v, tables), out, out_grad))
        grads = tuple(x[None, None] for x in (dq, dk, dv))
        attention_backward(attention, q, k, v, out, lse.contiguous(), dout, grads, band[0])
    dtables = lse.new_zeros(tables.shape)
    unfold_grads(dtables, band, dv)
    if heads != shared:
        dk, dv = (x.unflatten(1, (shared, -1)).sum(2) for x in (dk, dv))
    return dq, dk, dv, dtables.to(tables.dtype)
