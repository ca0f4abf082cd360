"""These helpers add the relative tables' share of attention, which lies on the first L diagonals.

The tables are *folded*: their last row has been subtracted from every row, and the values' has been
added to the values. That changes no result, and leaves nothing to do beyond that band. Within it,
products with a chunk of table rows are gathered between [query, distance] and [query, key].
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.kernels.tiles import Tile, padded, precision_for

LOWEST = tl.constexpr(-1e30)  # a running maximum before any key; finite, so differences are not NaN
LOG2_E = tl.constexpr(1.4426950408889634)


def fold(tables: Tensor) -> Tensor:
    """Folds the tables, [2, L + 1, width], in float32. The caller adds tables[1, -1] to values."""
    return tables.float() - tables[:, -1:].float()


def unfold_grads(tables_grad: Tensor, band_grads: Tensor, values_grad: Tensor) -> None:
    """Fills the tables' gradient, which comes as 0, from [launches, band, 2, width] of the folded
    ones and [..., width] of the values. The last rows' come from a cancellation, so all is float32.
    """
    band = tables_grad[:, : band_grads.shape[1]]
    torch.sum(band_grads.transpose(1, 2), 0, out=band)
    tables_grad[:, -1].sub_(band.sum(1))
    tables_grad[1, -1].add_(values_grad.sum(list(range(values_grad.ndim - 1)), dtype=band.dtype))


class Sizes(NamedTuple):
    """A kernel is compiled for these sizes. Triton 3.6 cannot pass them to tl.zeros, so the kernels
    use tl.full."""

    queries: int  # in a tile
    keys: int
    far_queries: int  # in a tile of the far launch
    far_keys: int
    distances: int  # in a chunk of the tables
    width: int
    padded: int
    scale: float
    unit: int  # of strides
    precision: str


def chunk_size(tables: Tensor) -> int:
    """Counts the distances in a chunk. One chunk holds most tables, with their last row of 0."""
    return 16 if tables.shape[1] <= 16 else 32


def sizes_for(q: Tensor, tables: Tensor, tile: Tile, far: Tile) -> Any:
    """Gives the sizes to compile an attention kernel for."""
    width = q.shape[-1]
    head = width, padded(width), width**-0.5, unit_for(q), precision_for(q.dtype)
    return Sizes(tile.queries, tile.keys, far.queries, far.keys, chunk_size(tables), *head)


def unit_for(q: Tensor) -> int:
    """Counts the elements in the widest load that the heads' width allows."""
    return math.gcd(q.shape[-1], 16 // q.element_size())


@triton.jit
def pair_of(pair: tl.tensor, cross: tl.tensor, streams: tl.tensor) -> Any:
    """Turns a pair's number into its reader, its index among the streams that this reads, and its
    source. Without `cross`, a stream reads only itself."""
    others = tl.where(cross, streams - 1, 1)
    reader, other = pair // others, pair % others
    return reader, other, tl.where(cross, other + (other >= reader).to(pair.dtype), reader)


@triton.jit
def _halves(x: tl.tensor) -> Any:
    """Splits float32 numbers into the nearest TF32 ones and what is left."""
    high = ((x.to(tl.uint32, bitcast=True) + 0x1000) & 0xFFFFE000).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Gives a @ b, summed in float32 onto any `total`. In halves it is Triton's "tf32x3", but for
    that one's care for infinities, which costs more than the products."""
    if S.precision == "halves":
        a_high, a_low = _halves(a)
        b_high, b_low = _halves(b)
        total = tl.dot(a_low, b_high, total, input_precision="tf32")
        total = tl.dot(a_high, b_low, total, input_precision="tf32")
        total = tl.dot(a_high, b_high, total, input_precision="tf32")
    else:
        total = tl.dot(a.to(b.dtype), b, total, input_precision=S.precision)
    return total


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Gives a @ b, added to `total` unless that is None. Tensor cores round their sums towards 0,
    which a long sum in halves would show, so its parts are added outside them."""
    if S.precision == "halves" and total is not None:
        total += _product(a, b, None, S)
    else:
        total = _product(a, b, total, S)
    return total


@triton.jit
def pairwise(
    by_query: tl.tensor,
    other: tl.tensor,
    S: tl.constexpr,
    QUERY_AXIS: tl.constexpr,
    total: tl.tensor = None,
) -> tl.tensor:
    """Gives by_query[i] . other[j] for all pairs, with i along QUERY_AXIS, plus any `total`. A
    gather comes in as `total`, which keeps its layout from spreading to the softmax."""
    rows, columns = (by_query, other) if QUERY_AXIS == 0 else (other, by_query)
    return _product(rows, tl.trans(columns), total, S)


@triton.jit
def table_chunk(table: tl.tensor, first: tl.tensor, rows: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Loads S.distances rows of a table from `first`. Those from `rows` on are read as 0."""
    r, f = first + tl.arange(0, S.distances)[:, None], tl.arange(0, S.padded)[None, :]
    return tl.load(table + r * S.width + f, (r < rows) & (f < S.width), 0.0)


@triton.jit
def by_key(terms: tl.tensor, distance: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Gives y[i, j] = terms[i, distance[i, j]], or the chunk's last term for a distance outside."""
    index = tl.minimum(distance.to(tl.uint32), S.distances - 1)
    return tl.gather(terms, index.to(tl.int32), 1)


@triton.jit
def diagonals(x: tl.tensor, lead: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Gives y[i, r] = x[i, lead[i] - r] for a chunk of distances r, or 0 outside the tile."""
    column = lead[:, None] - tl.arange(0, S.distances)[None, :]
    return tl.where(column.to(tl.uint32) < S.keys, tl.gather(x, column & (S.keys - 1), 1), 0)


@triton.jit
def softmax_step(scores: tl.tensor, top: tl.tensor, total: tl.tensor, S: tl.constexpr) -> Any:
    """Takes one tile of scores into an online softmax in base 2. It gives the tile's weights, the
    factor by which the earlier ones fade, and the new running maximum and sum."""
    new_top = tl.maximum(top, tl.max(scores, 1) * (S.scale * LOG2_E))
    weights = tl.exp2(scores * (S.scale * LOG2_E) - new_top[:, None])
    fade = tl.exp2(top - new_top)
    return weights, fade, new_top, total * fade + tl.sum(weights, 1)


@triton.jit
def probabilities(scores: tl.tensor, lse: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Computes a tile of the softmax again, from its queries' log-sum-exp."""
    return tl.exp2(scores * (S.scale * LOG2_E) - lse)


@triton.jit
def score_grads(p: tl.tensor, keep: tl.tensor, dp: tl.tensor, delta: tl.tensor) -> Any:
    """Gives the probabilities that dropout keeps, and the scores' gradient, both without dropout's
    scale. `keep` is None without dropout."""
    if keep is None:
        kept, ds = p, p * (dp - delta)
    else:
        kept = tl.where(keep, p, 0.0)
        ds = kept * dp - p * delta
    return kept, ds
