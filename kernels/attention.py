"""These functions launch attention, forward and backward, on tensors as tiling.py describes them.

Each pass is a launch from near.py and, where queries see many keys, a second one from far.py.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from ctfast.base.errors import BackendError
from ctfast.base.hashing import column_hashes
from ctfast.engine.nn.config import FAR_FROM
from ctfast.kernels import far, near
from ctfast.kernels.arguments import opaque, strided
from ctfast.kernels.band import Sizes, chunk_size, sizes_for, unit_for
from ctfast.kernels.dropout import Noise
from ctfast.kernels.launching import Kernel
from ctfast.kernels.tiles import LARGEST, Tile, attention_precision, tile_for, tuned_file
from ctfast.kernels.tiling import Call

_NO_CONTEXT = 1 << 28
_MOST_REGISTERS = 168  # of far.forward on narrow heads, so that a multiprocessor holds 12 warps
_SUMMED = 8  # a program of near.queries takes this many queries for each distance, or all


@cache
def _columns(count: int, device: torch.device) -> Tensor:
    """Puts dropout's hashes of the keys on the device, for good, since a graph may read them."""
    # Another thread is outside any graph's pool of memory, and outside inference mode.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: column_hashes(count, torch.device("cpu")).to(device)).result()


@dataclass(frozen=True)
class Attention:
    """This holds all that a launch needs besides q, k and v."""

    tables: Tensor  # folded, [2, L + 1, width], contiguous and of q's type
    queries: Tensor  # [streams, batch], contiguous: how many rows ask
    keys: Tensor  # the same: how many steps can be read
    context: int | None
    noise: Noise | None
    cross: bool
    starts: Tensor | None = None  # [batch], contiguous: the step of each sequence's first query

    def reach(self, steps: int) -> int:
        """Gives the most keys that one query can see, in sequences of that many steps."""
        return min(self.context or steps, steps)

    def band(self, steps: int) -> int:
        """Counts the rows of the folded tables that have a gradient."""
        return min(self.tables.shape[1] - 1, self.reach(steps))


@dataclass(frozen=True)
class _Pass:
    """This launches the two kernels that have one name, each with its own tile."""

    name: str
    attention: Attention
    q: Tensor
    k: Tensor

    @property
    def has_far(self) -> bool:
        return self.attention.reach(self.k.shape[4]) > FAR_FROM

    @property
    def far_tile(self) -> Tile:
        return tile_for(f"far.{self.name}", self.q)

    @property
    def near_tile(self) -> Tile:
        """Gives a tile that divides the far one, so that it can be left out as a whole."""
        tile = tile_for(f"near.{self.name}", self.q)
        outer = self.far_tile
        return tile._replace(
            queries=min(tile.queries, outer.queries), keys=min(tile.keys, outer.keys)
        )

    def _call(self) -> Call:
        attention = self.attention
        noise = attention.noise
        streams, _, batch, heads, rows, _ = self.q.shape
        shared, steps = self.k.shape[3:5]
        columns = _columns(
            max(triton.next_power_of_2(steps), LARGEST) if noise else 1, self.q.device
        )
        placed = attention.starts is not None
        arrays = attention.queries, attention.keys, attention.starts if placed else attention.keys
        sizes = streams, batch, heads, heads // max(shared, 1), rows, steps
        limits = attention.tables.shape[1] - 1, attention.context or _NO_CONTEXT
        numbers = *sizes, *limits, noise.site if noise else 0, attention.cross, placed, self.has_far
        return Call._make(
            [attention.tables, attention.tables, *arrays, columns, *map(opaque, numbers)]
        )

    def _launch(self, kernel: Kernel, tile: Tile, arguments: tuple, programs: int | None) -> None:
        """Runs that many programs for each head, or else one for each tile."""
        q = self.q
        noise = self.attention.noise
        if programs is None and self.name == "keys":
            programs = triton.cdiv(self.k.shape[4], tile.keys)
        elif programs is None:
            programs = triton.cdiv(q.shape[4], tile.queries)
        sizes: Sizes = sizes_for(q, self.attention.tables, tile, self.far_tile)
        limits = {}
        if (
            kernel is far.forward
            and q.element_size() * sizes.padded <= 128
            and not torch.version.hip
        ):
            limits["maxnreg"] = _MOST_REGISTERS
        try:
            kernel[(q.shape[:4].numel() * programs,)](
                *arguments,
                self._call(),
                noise and noise._replace(site=0),
                sizes._replace(precision=attention_precision(q.dtype)),
                num_warps=tile.warps,
                num_stages=tile.stages,
                **limits,
            )
        except triton.OutOfResources as error:
            raise BackendError(
                f"the tile {tuple(tile)} of {kernel.name} does not fit this card at these sizes "
                f"({error}); run `ctfast tune` for this model, or delete {tuned_file(q.device)}"
            ) from error

    def near(self, *arguments: Any, programs: int | None = None) -> None:
        self._launch(getattr(near, self.name), self.near_tile, arguments, programs)

    def far(self, *arguments: Any) -> None:
        if self.has_far:
            self._launch(getattr(far, self.name), self.far_tile, arguments, None)


def attention_forward(attention: Attention, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
    """Fills `out`, with 0 past each count, and returns the log-sum-exp in base 2."""
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    arguments = *(strided(x, unit_for(q)) for x in (q, k, v, out)), lse
    forward = _Pass("forward", attention, q, k)
    forward.near(*arguments)
    forward.far(*arguments)
    return lse


def attention_backward(
    attention: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    grads: tuple[Tensor, ...],
    band_grads: Tensor,
) -> None:
    """Fills this launch's share of grads = (dq, dk, dv), which all have the heads of q. It also
    fills `band_grads`, which is float32 [attention.band(steps), 2, width]: the gradient of those
    rows of the folded tables."""
    rows, width = q.shape[4:]
    unit = unit_for(q)
    hashes = attention.noise and torch.empty_like(lse, dtype=torch.int32)
    shared = *(strided(x, unit) for x in (q, k, v, dout)), lse, torch.empty_like(lse), hashes
    result, dq, dk, dv = (strided(x, unit) for x in (out, *grads))
    queries, keys = (_Pass(name, attention, q, k) for name in ("queries", "keys"))

    chunk = chunk_size(attention.tables)
    read = min(attention.tables.shape[1], attention.reach(k.shape[4]))
    distances = triton.cdiv(read, chunk) * chunk
    # A wide band gets fewer programs, so that their sums stay linear in the steps.
    programs = triton.cdiv(rows, max(_SUMMED * distances, queries.near_tile.queries))
    sums = lse.new_zeros(q.shape[:4].numel() * programs, distances, 2, width)
    queries.near(*shared, result, dq, sums, opaque(programs), programs=programs)
    queries.far(*shared, dq)
    keys.near(*shared, dk, dv)
    keys.far(*shared, dk, dv)
    torch.sum(sums[:, : len(band_grads)], 0, out=band_grads)
