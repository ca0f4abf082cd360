"""Attention for one new step of many branches, over a shared cache and each branch's own steps.

A tile of branches reads each history that it has once, whatever their origins. A long history is
split among several programs, whose softmaxes are merged afterwards.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.kernels.arguments import plain, strided, unspecialised
from ctfast.kernels.band import (
    LOWEST,
    add_band,
    blend_band,
    dot,
    pair_of,
    sizes_for,
    softmax_step,
)
from ctfast.kernels.tiles import FUSED, tile_for

_PROGRAMS = 512  # about four for each multiprocessor of a large card
_SHORTEST_SPLIT = 256  # keys
_NONE = tl.constexpr(1 << 30)
_STEPS = tl.constexpr(16)  # a cache has room for a multiple of this many


@unspecialised
def _decode(
    Q: tl.tuple,
    Memory: tl.tuple,
    Own: tl.tuple,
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
    q = Q[0] + reader * plain(Q[1]) + other * plain(Q[2]) + head * plain(Q[4])
    q = tl.load(q + branch[:, None] * plain(Q[3]) + f[None, :], cells, 0.0)
    value_table = Tables + (max_distance + 1) * S.width

    seen = tl.load(Seen + branch, real, 0).to(tl.int32)
    now = seen + taken
    present = tl.where(source == 2, tl.load(Split + branch, real, 0).to(tl.int32), now + 1)
    oldest = tl.maximum(now - context + 1, tl.program_id(2) * span)
    stop = tl.minimum(tl.minimum(seen, present), (tl.program_id(2) + 1) * span)
    top = tl.full([S.queries], LOWEST, tl.float32)
    total = tl.full([S.queries], 0.0, tl.float32)
    out = tl.full([S.queries, S.padded], 0.0, tl.float32)

    offset = source * plain(Memory[2]) + reader * plain(Memory[3]) + head * plain(Memory[5])
    pair_memory = Memory[0] + (offset + f[:, None] * plain(Memory[6])) * _STEPS
    to_values = plain(Memory[4]) * _STEPS
    waiting = tl.where(real & (oldest < stop), tl.load(Unit + branch, real, 0), _NONE)
    unit = tl.min(waiting)
    while unit < _NONE:
        mine = waiting == unit
        history = pair_memory + unit * plain(Memory[1]) * _STEPS
        last = tl.max(tl.where(mine, stop, 0))
        earliest, latest = tl.min(tl.where(mine, now, _NONE)), tl.max(tl.where(mine, now, 0))
        for n in range(tl.min(tl.where(mine, oldest, _NONE)) // S.keys * S.keys, last, S.keys):
            j = n + tl.arange(0, S.keys)[None, :]
            keys, inside = history + j, (f < S.width)[:, None] & (j < last)
            nearest, end = (
                tl.maximum(earliest - n - S.keys + 1, 0),
                tl.minimum(latest - n + 1, max_distance),
            )
            scores = dot(q, tl.load(keys, inside, 0.0), None, S)
            scores = add_band(scores, q, Tables, now[:, None] - j, nearest, end, S, 0)
            scores = tl.where(
                mine[:, None] & (j >= oldest[:, None]) & (j < stop[:, None]), scores, float("-inf")
            )
            weights, fade, top, total = softmax_step(scores, top, total, S)
            out = dot(
                weights, tl.trans(tl.load(keys + to_values, inside, 0.0)), out * fade[:, None], S
            )
            out = blend_band(out, weights, value_table, now - n, nearest, end, S)
        waiting = tl.where(mine, _NONE, waiting)
        unit = tl.min(waiting)

    # The first split also takes the branches' own steps, which no two of them share.
    own = (
        Own[0]
        + source * plain(Own[3])
        + reader * plain(Own[4])
        + head * plain(Own[6])
        + branch[:, None] * plain(Own[1])
        + f[None, :]
    )
    steps = tl.where(tl.program_id(2) == 0, taken + 1, 0)
    for step in range(tl.maximum(steps - context, 0), steps):
        row = tl.minimum(taken - step, max_distance) * S.width + f[None, :]
        has = (seen + step < present)[:, None]
        key = own + tl.cast(step, tl.int64) * plain(Own[2])
        k = tl.load(key, cells & has, 0.0) + tl.load(Tables + row, (f < S.width)[None, :], 0.0)
        v = tl.load(key + plain(Own[5]), cells & has, 0.0) + tl.load(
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
    """One block's view of a cache and of some branches. All is float32, and values are folded."""

    tables: Tensor  # folded, [2, L + 1, width]
    memory: Tensor  # [units, source, reader, key or value, heads, width, capacity]; steps adjacent
    own: Tensor  # [branches, room, source, reader, key or value, heads, width]; features adjacent
    unit: Tensor  # these three are contiguous, [branches]
    seen: Tensor
    split: Tensor
    taken: int  # own[:, taken] is this step
    context: int | None

    def __call__(self, q: Tensor, cross: bool) -> Tensor:
        """Takes [reader, other, branches, heads, width]; gives [reader, branches, other, ...]."""
        streams, others, branches, heads, width = q.shape
        tile = tile_for("decode", q)
        capacity = self.memory.shape[-1]
        grid = triton.cdiv(branches, tile.queries), streams * others * heads
        splits = max(min(_PROGRAMS // (grid[0] * grid[1]), capacity // _SHORTEST_SPLIT), 1)
        span = triton.cdiv(capacity, splits * tile.keys) * tile.keys
        out = q.new_empty(splits, streams, branches, others, heads, width)
        lse = q.new_empty(out.shape[:-1])
        _decode[(*grid, splits)](
            *(strided(q), strided(self.memory, _STEPS.value), strided(self.own), out, lse),
            *(self.tables, self.unit, self.seen, self.split),
            *(streams, branches, heads, self.taken, span),
            *(self.tables.shape[1] - 1, self.context or _NONE.value, int(cross)),
            sizes_for(q, self.tables, tile),
            num_warps=tile.warps,
            num_stages=tile.stages,
            **FUSED,
        )
        if splits == 1:
            return out[0]
        share = torch.exp2(lse - lse.amax(0))
        return (out * (share / share.sum(0))[..., None]).sum(0)
