"""These helpers pass arguments to kernels so that they cause neither a compile nor a copy.

Triton compiles a kernel again when an integer becomes 1 or a multiple of 16, or stops being one.
`do_not_specialize` prevents that for a plain argument, but not within a tuple. There, an integer
travels as an odd number above 1. Flags are integers too, since Triton 3.6 interprets no bool.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor


def opaque(number: int) -> int:
    """Encodes an integer as an odd number above 1, on which Triton does not specialise."""
    return 2 * number + 3


@triton.jit
def plain(number: tl.tensor) -> tl.tensor:
    """Decodes an integer that `opaque` encoded."""
    return (number >> 1) - 1


def strides_of(x: Tensor) -> list[int]:
    """Gives the strides of x, with 0 for an axis of size one, whose stride is arbitrary."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def strided(x: Tensor, unit: int = 1) -> tuple:
    """Gives x, whose last axis is adjacent, and then its other strides, opaque and counted in
    units. A kernel that multiplies them by the unit thereby knows how wide its loads may be."""
    return (x, *(opaque(stride // unit) for stride in strides_of(x)[:-1]))


@cache
def constants(numbers: tuple, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """Puts a small table on the device. It is never freed, since a CUDA graph may read it."""
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=dtype, device=device)
