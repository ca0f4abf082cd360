"""Attention's forward pass is flash style: it runs an online softmax and saves its log-sum-exp.

One launch covers all of a block's self-attentions, or all its cross-attentions. Queries and results
are [reader, other, batch, heads, steps, width], where `other` counts the streams that are read.
Keys and values are [source, reader, batch, heads, steps, width]. Features are adjacent, and
the other strides are multiples of `unit_for`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.kernels.arguments import opaque, plain, strided
from ctfast.kernels.band import (
    LOWEST,
    add_band,
    blend_band,
    dot,
    pair_of,
    pairwise,
    sizes_for,
    softmax_step,
    unit_for,
)
from ctfast.kernels.dropout import Noise, absorb, column_hash, head_state, keeps
from ctfast.kernels.tiles import FUSED, tile_for


class Call(NamedTuple):
    """Both passes take this kernel argument. Its integers are opaque until it is `opened`."""

    key_table: Any
    value_table: Any
    query_counts: Any
    key_counts: Any
    streams: Any
    batch: Any
    heads: Any
    steps: Any
    first: Any
    max_distance: Any
    context: Any
    site: Any
    cross: Any


@dataclass(frozen=True)
class Attention:
    """This holds all that a launch needs besides q, k and v."""

    tables: Tensor  # folded, [2, L + 1, width], contiguous and of q's type
    queries: Tensor  # [streams, batch], contiguous: how many steps ask
    keys: Tensor  # the same: how many can be read
    context: int | None
    noise: Noise | None
    cross: bool
    first: int = 0  # queries before this one may be skipped, and must be 0

    def reach(self, steps: int) -> int:
        """Gives the most keys that one query can see, in sequences of that many steps."""
        return min(self.context or steps, steps)

    def band(self, steps: int) -> int:
        """Counts the rows of the folded tables that have a gradient."""
        return min(self.tables.shape[1] - 1, self.reach(steps))

    def query_tiles(self, steps: int, size: int) -> int:
        """Counts a head's tiles of `size` queries, without those that are skipped."""
        return triton.cdiv(steps, size) - self.first // size

    def fresh(self, shape: torch.Size, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocates a result for each query. Those of skipped queries are 0."""
        make = torch.zeros if self.first else torch.empty
        return make(shape, dtype=dtype, device=self.tables.device)

    def launch(self, kernel: Any, name: str, q: Tensor, tasks: Any, *arguments: Any) -> None:
        """Runs tasks(sizes) programs for each head, with the tile that is listed for `name`."""
        tile = tile_for(name, q)
        sizes = sizes_for(q, self.tables, tile)
        batch, heads, steps = q.shape[2:5]
        limits = self.first, self.tables.shape[1] - 1, self.reach(steps)
        numbers = len(q), batch, heads, steps, *limits, self.noise.site if self.noise else 0
        arrays = self.tables, self.tables, self.queries, self.keys
        call = Call._make([*arrays, *map(opaque, (*numbers, self.cross))])
        kernel[(q.shape[:4].numel() * tasks(sizes),)](
            *arguments,
            call,
            self.noise and self.noise._replace(site=0),
            sizes,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **FUSED,
        )


class Head(NamedTuple):
    """This describes the head of one sequence that a program works on."""

    number: Any
    reader: Any
    other: Any
    source: Any
    sequence: Any
    head: Any
    queries: Any
    keys: Any
    state: Any  # of the dropout hash


@triton.jit
def opened(call: Call, S: tl.constexpr) -> Call:
    """Decodes the call's integers, and points `value_table` at the second of the two tables."""
    max_distance = plain(call.max_distance)
    return Call(
        call.key_table,
        call.value_table + (max_distance + 1) * S.width,
        call.query_counts,
        call.key_counts,
        plain(call.streams),
        plain(call.batch),
        plain(call.heads),
        plain(call.steps),
        plain(call.first),
        max_distance,
        plain(call.context),
        plain(call.site),
        plain(call.cross) != 0,
    )


@triton.jit
def locate(tasks: tl.tensor, call: Call, noise: Noise) -> Any:
    """Gives this program's task among the `tasks` of its head, and that head."""
    number = tl.program_id(0) // tasks
    head, sequence = number % call.heads, number // call.heads % call.batch
    reader, other, source = pair_of(number // call.heads // call.batch, call.cross, call.streams)
    queries = tl.load(call.query_counts + reader * call.batch + sequence).to(tl.int32)
    keys = tl.load(call.key_counts + source * call.batch + sequence).to(tl.int32)
    state = number
    if noise is not None:
        state = head_state(noise, call.site + reader * (call.streams + 2) + source, sequence, head)
    return tl.program_id(0) % tasks, Head(
        number.to(tl.int64), reader, other, source, sequence, head, queries, keys, state
    )


@triton.jit
def locate_queries(call: Call, noise: Noise, S: tl.constexpr) -> Any:
    """Gives the first query of this program's tile, and its head. The longest rows start first."""
    last = (call.steps - 1) // S.queries
    block, head = locate(last + 1 - call.first // S.queries, call, noise)
    return (last - block) * S.queries, head


@triton.jit
def of_head(x: tl.tuple, head: Head, S: tl.constexpr, KEYS: tl.constexpr) -> Any:
    """Gives the head's first address in a `strided` tensor, and the stride of a step. The first two
    axes are [source, reader] for KEYS, and [reader, other] for queries."""
    start, by_first, by_second, by_sequence, by_head, by_step = x
    first, second = (head.source, head.reader) if KEYS else (head.reader, head.other)
    offset = first.to(tl.int64) * plain(by_first) + second.to(tl.int64) * plain(by_second)
    offset += head.sequence.to(tl.int64) * plain(by_sequence) + head.head.to(tl.int64) * plain(
        by_head
    )
    return start + offset * S.unit, plain(by_step) * S.unit


@triton.jit
def addresses(x: tl.tuple, start: tl.tensor, S: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Gives the addresses of a head's tile of steps from `start`, for an x from `of_head`. Offsets
    within a tile fit 32 bits, and the rest may not."""
    base, stride = x
    rows = tl.arange(0, S.keys if KEYS else S.queries)
    within = rows[:, None] * stride + tl.arange(0, S.padded)[None, :]
    return base + tl.cast(start, tl.int64) * stride + within


@triton.jit
def load_tile(
    x: tl.tuple,
    head: Head,
    start: tl.tensor,
    S: tl.constexpr,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """Loads a tile of steps. Rows past the count are read as 0; only a tile at an EDGE has any."""
    inside = tl.arange(0, S.padded)[None, :] < S.width
    if EDGE:
        rows = start + tl.arange(0, S.keys if KEYS else S.queries)
        inside = inside & (rows[:, None] < (head.keys if KEYS else head.queries))
    return tl.load(addresses(x, start, S, KEYS), inside, 0.0)


@triton.jit
def store_tile(
    x: tl.tuple,
    tile: tl.tensor,
    start: tl.tensor,
    call: Call,
    S: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Stores a tile of steps from `start`, without its padding."""
    rows = start + tl.arange(0, S.keys if KEYS else S.queries)
    inside = (rows[:, None] < call.steps) & (tl.arange(0, S.padded)[None, :] < S.width)
    tl.store(addresses(x, start, S, KEYS), tile, inside)


@triton.jit
def key_tiles(m: tl.tensor, head: Head, call: Call, S: tl.constexpr) -> Any:
    """Gives the tiles of keys that the queries from m read. They run from `begin` to `end`, and the
    plain ones, from `inner` to `outer`, need neither a mask nor the tables."""
    end = tl.where(
        m < head.queries, tl.minimum(tl.minimum(m + S.queries, head.queries), head.keys), 0
    )
    end = (end + S.keys - 1) // S.keys
    begin = tl.minimum(tl.maximum(m - call.context + 1, 0) // S.keys, end)
    inner = tl.minimum((tl.maximum(m + S.queries - call.context, 0) + S.keys - 1) // S.keys, end)
    outer = tl.minimum(tl.maximum(m - call.max_distance + 1, 0), head.keys) // S.keys
    return begin, inner, tl.minimum(tl.maximum(outer, inner), end), end


@triton.jit
def tile_range(tiles: tl.tuple, EDGE: tl.constexpr) -> Any:
    """Gives the bounds of the loop over the plain tiles, or over the edges on their two sides."""
    begin, inner, outer, end = tiles
    return (begin, end - (outer - inner)) if EDGE else (inner, outer)


@triton.jit
def tile_at(index: tl.tensor, tiles: tl.tuple, EDGE: tl.constexpr) -> tl.tensor:
    """Gives the tile for an index of `tile_range`. The edges' loop jumps over the plain tiles."""
    _, inner, outer, _ = tiles
    return tl.where(index < inner, index, index + outer - inner) if EDGE else index


@triton.jit
def band_range(m: tl.tensor, n: tl.tensor, call: Call, S: tl.constexpr) -> Any:
    """Gives the range of the band's distances in the tile of queries from m and keys from n."""
    return tl.maximum(m - n - S.keys + 1, 0), tl.minimum(m - n + S.queries, call.max_distance)


@triton.jit
def visible(i: tl.tensor, j: tl.tensor, head: Head, call: Call) -> tl.tensor:
    """Tells whether query i sees key j: both exist, and j is at or before i, within the context."""
    return (j <= i) & (i - j < call.context) & (j < head.keys) & (i < head.queries)


@triton.jit
def _forward(
    Q: tl.tuple,
    K: tl.tuple,
    V: tl.tuple,
    Out: tl.tuple,
    Lse: tl.tensor,
    call: Call,
    noise: Noise,
    S: tl.constexpr,
) -> None:
    """Computes causal attention with relative positions, from the folded tables RK and RV.

        r = min(i - j, L)
        s[i, j] = q[i] . (k[j] + RK[r]) / sqrt(width)
        p[i, j] = softmax of s[i, j] over the `visible` j
        out[i] = sum_j dropout(p[i, j]) * (v[j] + RV[r])
        lse[i] = log2 sum_j exp(s[i, j])

    For one head, q, k, v and out are [steps, width], lse is [steps] and the tables are
    [L + 1, width]. A query that sees no key gets out = 0. One program handles S.queries queries of
    one head, and walks over their keys S.keys at a time.
    """
    call = opened(call, S)
    m, head = locate_queries(call, noise, S)
    Q = of_head(Q, head, S, False)
    K = of_head(K, head, S, True)
    V = of_head(V, head, S, True)
    i = m + tl.arange(0, S.queries)
    q = load_tile(Q, head, m, S, False, True)
    if noise is not None:
        rows = absorb(head.state, i)[:, None]
    top = tl.full([S.queries], LOWEST, tl.float32)
    total = tl.full([S.queries], 0.0, tl.float32)
    out = tl.full([S.queries, S.padded], 0.0, tl.float32)

    tiles = key_tiles(m, head, call, S)
    for EDGE in tl.static_range(2):
        first, last = tile_range(tiles, EDGE)
        for index in range(first, last):
            n = tile_at(index, tiles, EDGE) * S.keys
            j = n + tl.arange(0, S.keys)[None, :]
            scores = pairwise(q, load_tile(K, head, n, S, True, EDGE), S, 0)
            if EDGE:
                nearest, end = band_range(m, n, call, S)
                scores = add_band(scores, q, call.key_table, i[:, None] - j, nearest, end, S, 0)
                scores = tl.where(visible(i[:, None], j, head, call), scores, float("-inf"))
            weights, fade, top, total = softmax_step(scores, top, total, S)
            if noise is not None:
                weights = tl.where(keeps(noise, rows, column_hash(j)), weights, 0.0)
            out = dot(weights, load_tile(V, head, n, S, True, EDGE), out * fade[:, None], S)
            if EDGE:
                out = blend_band(out, weights, call.value_table, i - n, nearest, end, S)

    total = tl.where(total == 0, 1.0, total)  # a query with no key
    scale = tl.where(i < head.queries, 1 / total, 0.0)
    if noise is not None:
        scale *= noise.scale
    store_tile(of_head(Out, head, S, False), out * scale[:, None], m, call, S, False)
    tl.store(Lse + head.number * call.steps + i, top + tl.log2(total), i < call.steps)


def attention_forward(attention: Attention, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
    """Fills `out`, with 0 past each count, and returns the log-sum-exp in base 2."""
    lse = attention.fresh(q.shape[:-1])
    tensors = (strided(x, unit_for(q)) for x in (q, k, v, out))
    steps = q.shape[4]
    attention.launch(
        _forward, "forward", q, lambda s: attention.query_tiles(steps, s.queries), *tensors, lse
    )
    return lse
