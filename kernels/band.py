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
    distances: int  # in a chunk of the tables
    width: int
    padded: int
    scale: float
    unit: int  # of strides
    precision: str


def sizes_for(q: Tensor, tables: Tensor, tile: Tile) -> Any:
    """Gives the sizes to compile an attention kernel for."""
    width = q.shape[-1]
    distances = 16 if tables.shape[1] <= 17 else 32
    head = width, padded(width), width**-0.5
    return Sizes(tile.queries, tile.keys, distances, *head, unit_for(q), precision_for(q.dtype))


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
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Gives a @ b, summed in float32 and added to `total` unless that is None."""
    return tl.dot(a.to(b.dtype), b, total, input_precision=S.precision)


@triton.jit
def pairwise(
    by_query: tl.tensor, other: tl.tensor, S: tl.constexpr, QUERY_AXIS: tl.constexpr
) -> tl.tensor:
    """Gives by_query[i] . other[j] for all pairs, with i along QUERY_AXIS."""
    rows, columns = (by_query, other) if QUERY_AXIS == 0 else (other, by_query)
    return dot(rows, tl.trans(columns), None, S)


@triton.jit
def table_chunk(table: tl.tensor, first: tl.tensor, rows: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Loads S.distances rows of a table from `first`. Those from `rows` on are read as 0."""
    r, f = first + tl.arange(0, S.distances)[:, None], tl.arange(0, S.padded)[None, :]
    return tl.load(table + r * S.width + f, (r < rows) & (f < S.width), 0.0)


@triton.jit
def add_band(
    x: tl.tensor,
    by_query: tl.tensor,
    table: tl.tensor,
    distance: tl.tensor,
    nearest: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
    QUERY_AXIS: tl.constexpr,
) -> tl.tensor:
    """Gives x + by_query[i] . table[distance[i, j]] where `nearest` <= distance < `end`, else x."""
    for first in tl.range(nearest, end, S.distances, num_stages=1):
        terms = pairwise(by_query, table_chunk(table, first, end, S), S, QUERY_AXIS)
        index = distance - first
        moved = tl.gather(terms, index & (S.distances - 1), 1 - QUERY_AXIS)
        x += tl.where((index >= 0) & (index < S.distances), moved, 0.0)
    return x


@triton.jit
def diagonals(x: tl.tensor, lead: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Gives y[i, r] = x[i, lead[i] - r] for a chunk of distances r, or 0 outside the tile."""
    column = lead[:, None] - tl.arange(0, S.distances)[None, :]
    moved = tl.gather(x, column & (S.keys - 1), 1)
    return tl.where((column >= 0) & (column < S.keys), moved, 0.0)


@triton.jit
def blend_band(
    total: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    lead: tl.tensor,
    nearest: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Gives total[i] + sum_j weights[i, j] * table[lead[i] - j], over the distances lead[i] - j
    from `nearest` up to `end`."""
    for first in tl.range(nearest, end, S.distances, num_stages=1):
        total = dot(
            diagonals(weights, lead - first, S), table_chunk(table, first, end, S), total, S
        )
    return total


@triton.jit
def softmax_step(scores: tl.tensor, top: tl.tensor, total: tl.tensor, S: tl.constexpr) -> Any:
    """Takes one tile of scores into an online softmax in base 2. It gives the tile's weights, the
    factor by which the earlier ones fade, and the new running maximum and sum."""
    new_top = tl.maximum(top, tl.max(scores, 1) * (S.scale * LOG2_E))
    weights = tl.exp2(scores * (S.scale * LOG2_E) - new_top[:, None])
    fade = tl.exp2(top - new_top)
    return weights, fade, new_top, total * fade + tl.sum(weights, 1)
