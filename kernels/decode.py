"""This is attention for one new step of many branches, over a shared cache and their own steps.

A tile of branches reads each history that it has once, whatever their origins. A long history is
split among several programs, whose softmaxes are merged afterwards.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.kernels.arguments import plain, strided
from ctfast.kernels.band import (
    LOWEST,
    by_key,
    diagonals,
    dot,
    pair_of,
    pairwise,
    sizes_for,
    softmax_step,
    table_chunk,
)
from ctfast.kernels.launching import unspecialised
from ctfast.kernels.tiles import tile_for

_PROGRAMS = 512  # about four for each multiprocessor of a large card
_SHORTEST_SPLIT = 256  # keys
_NONE = tl.constexpr(1 << 30)
_STEPS = tl.constexpr(16)  # a cache has room for a multiple of this many


class _Queries(NamedTuple):
    """These are the queries and their opaque strides, as `strided` gives them."""

    start: Any
    by_reader: Any
    by_other: Any
    by_branch: Any
    by_head: Any


class _Cache(NamedTuple):
    """These are the cache and its opaque strides, which are counted in units of `_STEPS`."""

    start: Any
    by_unit: Any
    by_source: Any
    by_reader: Any
    by_key_or_value: Any
    by_head: Any
    by_feature: Any


class _OwnSteps(NamedTuple):
    """These are the branches' own keys and values, and their opaque strides."""

    start: Any
    by_branch: Any
    by_step: Any
    by_source: Any
    by_reader: Any
    by_key_or_value: Any
    by_head: Any


@unspecialised
def _decode(
    Q: _Queries,
    Memory: _Cache,
    Own: _OwnSteps,
    Out: tl.tensor,
    Lse: tl.tensor,
    Tables: tl.tensor,
    Unit: tl.tensor,
    Seen: tl.tensor,
    Split: tl.tensor,
    streams: tl.tensor,
    branches: tl.tensor,
    heads: tl.tensor,
    taken: tl.tensor,
    span: tl.tensor,  # keys in a split
    max_distance: tl.tensor,
    context: tl.tensor,
    cross: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Computes attention for each branch's newest step, now = seen + taken.

        r = min(now - j, L)
        s[j] = q . (k[j] + RK[r]) / sqrt(width)
        out = sum_j softmax(s)[j] * (v[j] + RV[r])
        lse = log2 sum_j exp(s[j])

    RK and RV are the folded tables. Steps j before `seen` come from the cache of the branch's unit,
    and the rest from its own steps. Only those within the context count, and of the covariates only
    those before the branch's `Split`. `Decoder` gives the inputs' shapes. `Out` is
    [splits, reader, branches, other, heads, width], and `Lse` lacks the last axis. One program
    handles S.queries branches, for one head of one pair of streams and one split of `span` cached
    steps.
    """
    cross = cross != 0
    branch = tl.program_id(0).to(tl.int64) * S.queries + tl.arange(0, S.queries)
    pair, head = (
        tl.program_id(1).to(tl.int64) // heads,
        tl.program_id(1).to(tl.int64) % heads,
    )
    reader, other, source = pair_of(pair, cross, streams)
    f = tl.arange(0, S.padded).to(tl.int64)
    real = branch < branches
    cells = real[:, None] & (f < S.width)[None, :]
    q = Q.start + reader * plain(Q.by_reader) + other * plain(Q.by_other) + head * plain(Q.by_head)
    q = tl.load(q + branch[:, None] * plain(Q.by_branch) + f[None, :], cells, 0.0)
    value_table = Tables + (max_distance + 1) * S.width

    seen = tl.load(Seen + branch, real, 0).to(tl.int32)
    now = seen + taken
    present = tl.where(source == 2, tl.load(Split + branch, real, 0).to(tl.int32), now + 1)
    oldest = tl.maximum(now - context + 1, tl.program_id(2) * span)
    stop = tl.minimum(tl.minimum(seen, present), (tl.program_id(2) + 1) * span)
    top = tl.full([S.queries], LOWEST, tl.float32)
    total = tl.full([S.queries], 0.0, tl.float32)
    out = tl.full([S.queries, S.padded], 0.0, tl.float32)

    offset = (
        source * plain(Memory.by_source)
        + reader * plain(Memory.by_reader)
        + head * plain(Memory.by_head)
    )
    pair_memory = Memory.start + (offset + f[:, None] * plain(Memory.by_feature)) * _STEPS
    to_values = plain(Memory.by_key_or_value) * _STEPS
    waiting = tl.where(real & (oldest < stop), tl.load(Unit + branch, real, 0), _NONE)
    unit = tl.min(waiting)
    while unit < _NONE:
        mine = waiting == unit
        history = pair_memory + unit * plain(Memory.by_unit) * _STEPS
        last = tl.max(tl.where(mine, stop, 0))
        earliest, latest = tl.min(tl.where(mine, now, _NONE)), tl.max(tl.where(mine, now, 0))
        for n in range(tl.min(tl.where(mine, oldest, _NONE)) // S.keys * S.keys, last, S.keys):
            j = n + tl.arange(0, S.keys)[None, :]
            keys, inside = history + j, (f < S.width)[:, None] & (j < last)
            nearest = tl.maximum(earliest - n - S.keys + 1, 0)
            end = tl.minimum(latest - n + 1, max_distance)
            scores = dot(q, tl.load(keys, inside, 0.0), None, S)
            for first in tl.range(nearest, end, S.distances, num_stages=1):
                terms = pairwise(q, table_chunk(Tables, first, end, S), S, 0)
                distance = now[:, None] - j - first
                in_chunk = distance.to(tl.uint32) < S.distances
                scores += tl.where(in_chunk, by_key(terms, distance, S), 0.0)
            scores = tl.where(
                mine[:, None] & (j >= oldest[:, None]) & (j < stop[:, None]), scores, float("-inf")
            )
            weights, fade, top, total = softmax_step(scores, top, total, S)
            out = dot(
                weights, tl.trans(tl.load(keys + to_values, inside, 0.0)), out * fade[:, None], S
            )
            for first in tl.range(nearest, end, S.distances, num_stages=1):
                by_distance = diagonals(weights, now - n - first, S)
                out = dot(by_distance, table_chunk(value_table, first, end, S), out, S)
        waiting = tl.where(mine, _NONE, waiting)
        unit = tl.min(waiting)

    # The first split also takes the branches' own steps, which no two of them share.
    own = (
        Own.start
        + source * plain(Own.by_source)
        + reader * plain(Own.by_reader)
        + head * plain(Own.by_head)
        + branch[:, None] * plain(Own.by_branch)
        + f[None, :]
    )
    steps = tl.where(tl.program_id(2) == 0, taken + 1, 0)
    for step in range(tl.maximum(steps - context, 0), steps):
        row = tl.minimum(taken - step, max_distance) * S.width + f[None, :]
        has = (seen + step < present)[:, None]
        key = own + tl.cast(step, tl.int64) * plain(Own.by_step)
        k = tl.load(key, cells & has, 0.0) + tl.load(Tables + row, (f < S.width)[None, :], 0.0)
        v = tl.load(key + plain(Own.by_key_or_value), cells & has, 0.0) + tl.load(
            value_table + row, (f < S.width)[None, :], 0.0
        )
        score = tl.where(has, tl.sum(q * k, 1)[:, None], float("-inf"))
        weight, faded, top, total = softmax_step(score, top, total, S)
        out = out * faded[:, None] + weight * v

    total = tl.where(total == 0, 1.0, total)
    slot = (tl.program_id(2) * streams + reader) * branches + branch
    slot = (slot * tl.where(cross, streams - 1, 1) + other) * heads + head
    tl.store(Out + slot[:, None] * S.width + f[None, :], out / total[:, None], cells)
    tl.store(Lse + slot, top + tl.log2(total), real)


@dataclass(frozen=True)
class Decoder:
    """This is one block's view of a cache and some branches. All is float32; values are folded."""

    tables: Tensor  # folded, [2, L + 1, width]
    memory: Tensor  # [units, source, reader, key or value, heads, width, capacity]; steps adjacent
    own: Tensor  # [branches, room, source, reader, key or value, heads, width]; features adjacent
    unit: Tensor  # these three are contiguous, [branches]
    seen: Tensor
    split: Tensor
    taken: int  # own[:, taken] is this step
    context: int | None

    def __call__(self, q: Tensor, cross: bool) -> Tensor:
        """Attends from q, [reader, other, branches, heads, width], and merges the splits'
        softmaxes. It gives [reader, branches, other, heads, width]."""
        streams, others, branches, heads, width = q.shape
        tile = tile_for("decode", q)
        capacity = self.memory.shape[-1]
        grid = triton.cdiv(branches, tile.queries), streams * others * heads
        splits = max(min(_PROGRAMS // (grid[0] * grid[1]), capacity // _SHORTEST_SPLIT), 1)
        span = triton.cdiv(capacity, splits * tile.keys) * tile.keys
        out = q.new_empty(splits, streams, branches, others, heads, width)
        lse = q.new_empty(out.shape[:-1])
        _decode[(*grid, splits)](
            _Queries(*strided(q)),
            _Cache(*strided(self.memory, _STEPS.value)),
            _OwnSteps(*strided(self.own)),
            *(out, lse, self.tables, self.unit, self.seen, self.split),
            *(streams, branches, heads, self.taken, span),
            *(self.tables.shape[1] - 1, self.context or _NONE.value, int(cross)),
            sizes_for(q, self.tables, tile, tile),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if splits == 1:
            return out[0]
        share = torch.exp2(lse - lse.amax(0))
        return (out * (share / share.sum(0))[..., None]).sum(0)
