"""Tile sizes come from tables, and not from autotuning, which would make results depend on timing.

A tile's entry is named "kernel/bits/padded width". It is looked for in the table that `ctfast tune`
wrote for this card, then in the section of tiles.json for its architecture, such as "sm_90", and
last under "default". Those in tiles.json were chosen by their instructions and registers, and to
fit the shared memory of every card. None of them comes from timing.
"""

import json
import os
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from ctfast.base.errors import BackendError

LARGEST = 256  # no tile has more queries or keys
Table = dict[str, list[int]]
TILES: dict[str, Table] = json.loads(Path(__file__).with_name("tiles.json").read_text())


class Tile(NamedTuple):
    """This gives an attention kernel's tile of queries and keys, and its launch options."""

    queries: int
    keys: int
    warps: int
    stages: int


def padded(width: int) -> int:
    """Rounds a width up to a power of two, and to at least the 16 that tl.dot needs. The padding
    exists only in registers."""
    return max(16, 1 << (width - 1).bit_length())


def architecture(device: torch.device) -> str:
    """Names the device's section of tiles.json, such as "sm_90"."""
    if device.type != "cuda":
        return "default"
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def tuned_file(device: torch.device) -> Path:
    """Gives the place of the table for this kind of card and this version of Triton."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    name = re.sub(r"[^\w.]+", "-", f"{card} triton {triton.__version__}")
    return Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ctfast", f"{name}.json"
    )


def _is_valid(name: str, numbers: object) -> bool:
    if name.startswith("product/"):
        return numbers in ([0], [1])
    sides = 16, 32, 64, 128, LARGEST
    allowed = sides, sides, (1, 2, 4, 8, 16), range(1, 9)
    if not isinstance(numbers, list) or len(numbers) != len(allowed):
        return False
    return all(type(x) is int and x in own for x, own in zip(numbers, allowed, strict=True))


def tuned(device: torch.device) -> Table:
    """Reads the entries that `ctfast tune` has kept for this card, if any."""
    path = tuned_file(device)
    if not path.exists():
        return {}
    try:
        table = json.loads(path.read_bytes())
    except (OSError, ValueError):
        table = None
    if not (isinstance(table, dict) and all(_is_valid(*x) for x in table.items())):
        raise BackendError(
            f"{path} is not a table of tiles; delete it, and run `ctfast tune` again"
        )
    return table


@cache
def table_for(device: torch.device) -> Table:
    """Gives the entries in use on a device. They are read once for each process."""
    return TILES["default"] | TILES.get(architecture(device), {}) | tuned(device)


def described(device: torch.device) -> str:
    """Says which tables are in use on a device."""
    section = architecture(device) if architecture(device) in TILES else "default"
    try:
        entries = tuned(device)
    except BackendError as error:
        return str(error)
    if entries:
        return f"{len(entries)} tuned, from {tuned_file(device)}; the rest built in ({section})"
    return f"built in ({section}); `ctfast tune` finds the best for this card"


def precision_for(dtype: torch.dtype) -> str:
    """Gives the precision of products. float32 goes to the tensor cores where PyTorch's does."""
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and dtype == torch.float32 else "ieee"


def attention_precision(dtype: torch.dtype) -> str:
    """Gives the precision of attention's products. On NVIDIA's cards, float32 is split into two
    TF32 halves, whose three products on the tensor cores keep 21 of its 24 bits."""
    precision = precision_for(dtype)
    splits = dtype == torch.float32 and precision == "ieee" and torch.version.hip is None
    return "halves" if splits else precision


def entry(kernel: str, q: torch.Tensor) -> str:
    """Names a kernel's entry, for the type and head width of q."""
    return f"{kernel}/{8 * q.element_size()}/{padded(q.shape[-1])}"


def tile_for(kernel: str, q: torch.Tensor) -> Tile:
    """Gives a kernel's tile on the device of q."""
    return Tile(*table_for(q.device)[entry(kernel, q)])


def product_entry(weight: torch.Tensor) -> str:
    """Names the entry of a linear map, which is also that of its transpose."""
    narrower, wider = sorted(weight.shape[-2:])
    return f"product/{8 * weight.element_size()}/{narrower}/{wider}"


def fuses_product(weight: torch.Tensor) -> bool:
    """Tells whether `ctfast tune` found the kernels faster than PyTorch, for this wide map."""
    return table_for(weight.device).get(product_entry(weight)) == [1]
