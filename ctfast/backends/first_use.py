"""Holds a card's attention kernels against the reference, when they are first used. A compiler's
fault would otherwise be a silent wrong number, and attention is the likeliest place for one."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ctfast.backends.gpu_attention import attend_backward, attend_forward
from ctfast.backends.reference import Reference
from ctfast.backends.seam import Dropout, Mask
from ctfast.base.errors import BackendError

_STEPS = 300  # enough for tiles with edges and without, at every size of tile
_FARTHEST = 40  # a longer band compiles to the same kernels
_EXACT = 1e-3  # of the error's norm, as a share of the result's
_ROUNDED = 0.05  # the same, where products have fewer bits


class Use(NamedTuple):
    """What decides which binaries run."""

    device: torch.device
    dtype: torch.dtype
    precision: str
    width: int
    max_distance: int
    rate: float
    backward: bool


def _options(use: Use, device: torch.device) -> tuple[Mask, Dropout | None]:
    counts = (torch.tensor([_STEPS, _STEPS // share], device=device) for share in (4, 7))
    dropout = Dropout(use.rate, torch.tensor([1, 2], device=device)) if use.rate else None
    return Mask(next(counts), next(counts), None), dropout


def _of_kernels(use: Use, inputs: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    """The result, and perhaps its gradients."""
    there = tuple(x.to(use.device) for x in inputs)
    options = _options(use, use.device)
    out, lse = attend_forward(there, *options)
    if not use.backward:
        return (out,)
    return out, *attend_backward((*there, out, lse), *options, grad.to(use.device))


def _of_reference(use: Use, inputs: list[Tensor], grad: Tensor) -> tuple[Tensor, ...]:
    q, k, v, tables = exact = [x.double().requires_grad_() for x in inputs]
    out = Reference().attention(q, k, v, tables, *_options(use, grad.device))
    return out.detach(), *(torch.autograd.grad(out, exact, grad.double()) if use.backward else ())


def largest_error(use: Use) -> float:
    generator = torch.Generator().manual_seed(0)
    shape = 2, 1, _STEPS, use.width
    *qkv, grad = torch.randn(4, *shape, generator=generator, dtype=torch.float32).to(use.dtype)
    rows = min(use.max_distance, _FARTHEST) + 1
    tables = torch.randn(2, rows, use.width, generator=generator, dtype=torch.float32)
    pairs = zip(
        *(run(use, [*qkv, tables], grad) for run in (_of_kernels, _of_reference)), strict=True
    )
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
