"""Attention alone on the Triton kernels, as a launch with one stream; and what launches share."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from ctfast.backends.seam import Dropout, Mask
from ctfast.kernels.arguments import strides_of
from ctfast.kernels.attention import Attention, attention_forward
from ctfast.kernels.attention_backward import attention_backward
from ctfast.kernels.band import fold, unfold_grads, unit_for
from ctfast.kernels.dropout import Noise, noise_at


@contextmanager
def launching(x: Tensor) -> Iterator[None]:
    """Triton launches on the current device. The precision is ours, not an autocast's."""
    with (
        torch.cuda.device(x.device) if x.is_cuda else nullcontext(),
        torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False),
    ):
        yield


def noise_of(dropout: Dropout | None) -> Noise | None:
    """At the first site."""
    return None if dropout is None else noise_at(dropout.rate, dropout.counter, 0)


def _one_stream(x: Tensor) -> Tensor:
    """A copy, if the kernels cannot take its strides."""
    *strides, of_features = strides_of(x)
    fits = 128 * (strides[-1] + 1) < 2**31  # offsets within a tile are 32-bit
    whole = not any(stride % unit_for(x) for stride in strides)
    adjacent = of_features == 1 or x.shape[-1] == 1
    return (x if fits and whole and adjacent else x.contiguous())[None, None]


def _arguments(inputs: tuple[Tensor, ...], mask: Mask, dropout: Dropout | None) -> tuple:
    q, k, v, tables = inputs
    counts = mask.queries.contiguous(), mask.keys.contiguous()
    folded = fold(tables).to(q.dtype).contiguous()
    attention = Attention(folded, *counts, mask.context, noise_of(dropout), False, mask.first)
    folded_values = torch.add(v, tables[1, -1], out=v.new_empty(v.shape))
    return attention, *map(_one_stream, (q, k, folded_values))


def attend_forward(
    inputs: tuple[Tensor, ...], mask: Mask, dropout: Dropout | None
) -> tuple[Tensor, Tensor]:
    """Native.attention_forward."""
    attention, q, k, v = _arguments(inputs, mask, dropout)
    out = attention.fresh(q.shape[2:], q.dtype)
    with launching(out):
        return out, attention_forward(attention, q, k, v, out[None, None])[0, 0]


def attend_backward(
    saved: tuple[Tensor, ...], mask: Mask, dropout: Dropout | None, out_grad: Tensor
) -> tuple[Tensor, ...]:
    """Native.attention_backward."""
    *inputs, out, lse = saved
    attention, q, k, v = _arguments(tuple(inputs), mask, dropout)
    grads = [attention.fresh(out.shape, out.dtype) for _ in range(3)]
    band = lse.new_empty(1, attention.band(out.shape[2]), 2, out.shape[3])
    tables = lse.new_zeros(inputs[3].shape)
    with launching(out):
        results = _one_stream(out), lse.contiguous(), _one_stream(out_grad)
        targets = tuple(x[None, None] for x in grads)
        attention_backward(attention, q, k, v, *results, targets, band[0])
    unfold_grads(tables, band, grads[2])
    return *grads, tables.to(inputs[3].dtype)
