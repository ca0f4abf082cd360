"""Computes the hash behind dropout and shuffling, as csrc/hash.h and csrc/cpu/dropout.h do."""

import math
from typing import Any

import torch
from torch import Tensor

WORD = 0xFFFFFFFF
COLUMN_STATE = 0x5BD1E995


def absorb(state: Any, *counters: Any) -> Any:
    """Folds counters into a 32-bit state. Takes ints, and int64 arrays or tensors."""
    for counter in counters:
        x = ((state ^ counter) + 0x9E3779B9) & WORD
        x = ((x ^ (x >> 16)) * 0x85EBCA6B) & WORD
        x = ((x ^ (x >> 13)) * 0xC2B2AE35) & WORD
        state = x ^ (x >> 16)
    return state


def threshold(rate: float) -> int:
    """Gives the least hash, as a signed word, at which dropout keeps a cell."""
    return math.floor(rate * 2**32) - 2**31


def column_hashes(count: int, device: torch.device) -> Tensor:
    """Hashes a mask's first columns, which are keys or features, to odd signed words."""
    return absorb(COLUMN_STATE, torch.arange(count, device=device)).int() | 1


def keep_mask(
    rate: float, counter: Tensor, site: int, shape: tuple[int, ...], starts: Tensor | int = 0
) -> Tensor:
    """Marks what dropout keeps of [sequence, head, i, j], where i counts from `starts`. `counter`
    holds the seed and step. An odd factor permutes the odd words, so the cells of a row are as
    independent as the columns' hashes, and likewise those of a column."""
    sequence, head, i = (torch.arange(size, device=counter.device) for size in shape[:3])
    state = absorb(0, counter[0], counter[1], site, sequence[:, None, None], head[:, None])
    rows = absorb(state, starts + i).int() | 1
    return rows[..., None] * column_hashes(shape[3], counter.device) >= threshold(rate)
