"""These helpers make dropout masks, from the same hash as the C++ kernels and the reference."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.base.hashing import COLUMN_STATE, threshold

_COLUMN_STATE = tl.constexpr(COLUMN_STATE)


class Noise(NamedTuple):
    """This describes dropout to a kernel. The seed and step stay on the device, so that a CUDA
    graph can replay the launch."""

    counter: Any
    site: Any  # the first stream's; each further stream's is `streams + 2` later
    threshold: Any
    scale: Any  # of what is kept


def noise_at(rate: float, counter: Tensor, site: int) -> Noise:
    """Describes dropout at that rate and site. `counter` holds the seed and the step."""
    return Noise(counter, site, threshold(rate), 1 / (1 - rate))


@cache
def silent(device: torch.device) -> Noise:
    """Gives the noise that drops nothing, for kernels that look at the scale and so serve with
    dropout and without. Its counter is not read."""
    return Noise(torch.empty(2, dtype=torch.int64, device=device), 0, 0, 1.0)


def later(noise: Noise | None, sites: int) -> Noise | None:
    """Gives the same noise, that many dropout sites further on."""
    return noise and noise._replace(site=noise.site + sites)


@triton.jit
def absorb(state: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Mixes a value into a 32-bit hash, as `absorb` in ctfast/base/hashing.py does."""
    x = (state ^ value.to(tl.uint32)) + 0x9E3779B9
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def head_state(noise: Noise, site: tl.tensor, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Hashes the seed, step, site, sequence and head."""
    state = absorb(absorb(0, tl.load(noise.counter)), tl.load(noise.counter + 1))
    return absorb(absorb(absorb(state, site), sequence), head)


@triton.jit
def row_hash(state: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Hashes row i of a head's mask, to an odd signed word."""
    return (absorb(state, i) | 1).to(tl.int32, bitcast=True)


@triton.jit
def keeps(noise: Noise, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Tells which cells dropout keeps, from the hashes of their rows and columns."""
    return tl.mul(rows, columns, sanitize_overflow=False) >= noise.threshold


@triton.jit
def dropped(noise: Noise, x: tl.tensor, keep: tl.tensor) -> tl.tensor:
    """Sets what is not kept to 0. Given a constant 0, the compiler would first round x to half
    precision, and then spend instructions on taking its pairs apart."""
    return tl.where(keep, x, noise.scale * 0.0)


@triton.jit
def feature_scales(
    noise: Noise,
    stream: tl.tensor,
    streams: tl.tensor,
    token: tl.tensor,
    steps: tl.tensor,
    f: tl.tensor,
) -> tl.tensor:
    """Gives dropout's factors, [tokens, features]: 0 where it drops, and else the scale. Tokens run
    over [batch, steps]."""
    site = noise.site + stream * (streams + 2)
    rows = row_hash(head_state(noise, site, token // steps, tl.zeros_like(token)), token % steps)
    columns = row_hash(_COLUMN_STATE, f)
    return tl.where(keeps(noise, rows[:, None], columns[None, :]), noise.scale, 0.0)
