"""Runs attention alone on the Triton kernels, and checks a card's at their first use.
A compiler's fault would otherwise be a silent wrong number."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ctfast.base.errors import BackendError
from ctfast.engine.backends.interface import Dropout, Mask
from ctfast.engine.backends.reference import Reference
from ctfast.kernels.arguments import strides_of
from ctfast.kernels.attention import Attention, attention_forward
from ctfast.kernels.attention_backward import attention_backward
from ctfast.kernels.band import fold, unfold_grads, unit_for
from ctfast.kernels.dropout import Noise, noise_at

_STEPS = 300  # enough for tiles with edges and without, at every size of tile
_FARTHEST = 40  # a longer band compiles to the same kernels
_EXACT = 1e-3  # of the error's norm, as a share of the result's
_ROUNDED = 0.05  # the same, where products have fewer bits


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
    fits = 128 * (strides[-1] + 1) < 2**31  # offsets within a tile are 32-bit
    whole = not any(stride % unit_for(x) for stride in strides)
    adjacent = of_features == 1 or x.shape[-1] == 1
    return (x if fits and whole and adjacent else x.contiguous())[None, None]


def _arguments(inputs: tuple[Tensor, ...], mask: Mask) -> tuple:
    q, k, v, tables = inputs
    counts = mask.queries.contiguous(), mask.keys.contiguous()
    folded = fold(tables).to(q.dtype).contiguous()
    attention = Attention(folded, *counts, mask.context, noise_of(mask.dropout), False, mask.first)
    folded_values = torch.add(v, tables[1, -1], out=v.new_empty(v.shape))
    return attention, *map(_one_stream, (q, k, folded_values))


def attend_forward(inputs: tuple[Tensor, ...], mask: Mask) -> tuple[Tensor, Tensor]:
    """Implements Native.attention_forward, without checking its arguments or the card."""
    attention, q, k, v = _arguments(inputs, mask)
    out = attention.fresh(q.shape[2:], q.dtype)
    with launching(out):
        return out, attention_forward(attention, q, k, v, out[None, None])[0, 0]


def attend_backward(saved: tuple[Tensor, ...], mask: Mask) -> tuple[Tensor, ...]:
    """Implements Native.attention_backward, without checking its arguments or the card."""
    *inputs, out, lse, out_grad = saved
    attention, q, k, v = _arguments(tuple(inputs), mask)
    grads = [attention.fresh(out.shape, out.dtype) for _ in range(3)]
    band = lse.new_empty(1, attention.band(out.shape[2]), 2, out.shape[3])
    tables = lse.new_zeros(inputs[3].shape)
    with launching(out):
        results = _one_stream(out), lse.contiguous(), _one_stream(out_grad)
        targets = tuple(x[None, None] for x in grads)
        attention_backward(attention, q, k, v, *results, targets, band[0])
    unfold_grads(tables, band, grads[2])
    return *grads, tables.to(inputs[3].dtype)


class Use(NamedTuple):
    """Holds what decides which binaries run."""

    device: torch.device
    dtype: torch.dtype
    precision: str
    width: int
    max_distance: int
    rate: float
    backward: bool


def _mask(use: Use, device: torch.device) -> Mask:
    counts = (torch.tensor([_STEPS, _STEPS // share], device=device) for share in (4, 7))
    dropout = Dropout(use.rate, torch.tensor([1, 2], device=device)) if use.rate else None
    return Mask(next(counts), next(counts), context=None, dropout=dropout)


def _of_kernels(use: Use, inputs: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    """Gives the kernels' result, and perhaps its gradients."""
    there = tuple(x.to(use.device) for x in inputs)
    mask = _mask(use, use.device)
    out, lse = attend_forward(there, mask)
    if not use.backward:
        return (out,)
    return out, *attend_backward((*there, out, lse, grad.to(use.device)), mask)


def _of_reference(use: Use, inputs: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    q, k, v, tables = exact = [x.double().requires_grad_() for x in inputs]
    out = Reference().attention(q, k, v, tables, _mask(use, grad.device))
    return out.detach(), *(torch.autograd.grad(out, exact, grad.double()) if use.backward else ())


def largest_error(use: Use) -> float:
    generator = torch.Generator().manual_seed(0)
    shape = 2, 1, _STEPS, use.width
    *qkv, grad = torch.randn(4, *shape, generator=generator, dtype=torch.float32).to(use.dtype)
    rows = min(use.max_distance, _FARTHEST) + 1
    tables = torch.randn(2, rows, use.width, generator=generator, dtype=torch.float32)
    inputs = [*qkv, tables]
    pairs = zip(_of_kernels(use, inputs, grad), _of_reference(use, inputs, grad), strict=True)
    errors = [(got.cpu() - want).norm() / want.norm() for got, want in pairs]
    return float(torch.stack(errors).max())


@cache
def _error_once(use: Use) -> float:
    # Another thread is free of the caller's autocast, inference mode and function transforms.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(largest_error, use).result()


def check_first_use(use: Use) -> None:
    exact = use.dtype == torch.float32 and use.precision == "ieee"
    error = _error_once(use)
    if not error < (_EXACT if exact else _ROUNDED):
        raise BackendError(
            f"on {use.device}, Triton {triton.__version__} computes attention wrongly in "
            f"{use.dtype} with heads of width {use.width}: a small case is off by {error:.1%}. Try "
            'another version of Triton, another precision, or backend="reference"'
        )
