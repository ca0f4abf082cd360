"""Computes the hash behind dropout and shuffling, as csrc/hash.h and csrc/cpu/dropout.h do."""

import math
from typing import Any

import torch
from torch import Tensor

WORD = 0xFFFFFFFF
COLUMN_STATE = 0x5BD1E995
CELL_FACTOR = 0x9E3779B1 - (1 << 32)  # as a signed word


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


def keep_mask(rate: float, counter: Tensor, site: int, shape: tuple[int, ...]) -> Tensor:
    """Marks what dropout keeps of [sequence, head, i, j]. `counter` holds the seed and step."""
    sequence, head, i, j = (torch.arange(size, device=counter.device) for size in shape)
    rows = absorb(0, counter[0], counter[1], site, sequence[:, None, None], head[:, None], i)
    cells = rows.int()[..., None] ^ absorb(COLUMN_STATE, j).int()
    return cells * CELL_FACTOR >= threshold(rate)
