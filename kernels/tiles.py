"""Tile sizes come from a table, and not from autotuning.

Autotuning would make results depend on timing, and cannot be captured in a CUDA graph. tiles.json
maps an architecture, such as "sm_90", to entries named "kernel/bits/padded width", and "default"
serves the rest. The entries were chosen to fit shared memory and, in half precision at width 64,
not to spill. None comes from timing; `python -m bench.gpu --sweep` measures them.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    """This gives an attention kernel's tile of queries and keys, and its launch options."""

    queries: int
    keys: int
    warps: int
    stages: int


# Options of every launch. Triton is changing its default for fused multiply-adds.
FUSED = {"enable_fp_fusion": True}

TABLE = Path(__file__).with_name("tiles.json")
TILES: dict[str, dict[str, list[int]]] = json.loads(TABLE.read_text())


def padded(width: int) -> int:
    """Rounds a width up to a power of two, and to at least the 16 that tl.dot needs. The padding
    exists only in registers."""
    return max(16, 1 << (width - 1).bit_length())


@cache
def architecture(device: torch.device) -> str:
    """Names the device's section of tiles.json, such as "sm_90"."""
    if device.type != "cuda":
        return "default"
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def precision_for(dtype: torch.dtype) -> str:
    """Gives the precision of products. float32 goes to the tensor cores where PyTorch's does."""
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and dtype == torch.float32 else "ieee"


def entry(kernel: str, q: torch.Tensor) -> str:
    """Names a kernel's entry in tiles.json, for the type and head width of q."""
    return f"{kernel}/{8 * q.element_size()}/{padded(q.shape[-1])}"


def tile_for(kernel: str, q: torch.Tensor) -> Tile:
    """Gives a kernel's tile on the device of q, or the default one if that has no entry."""
    name = entry(kernel, q)
    return Tile(*TILES.get(architecture(q.device), {}).get(name, TILES["default"][name]))
