"""Attention for one new step of many branches, over a shared cache and each branch's own steps.

A tile of branches reads each history that it has once, whatever their origins. A long history is
split among several programs, whose softmaxes are merged afterwards.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.kernels.attention import NO_CONTEXT
from ctfast.kernels.band import (
    LOWEST,
    add_band,
    blend_band,
    dot,
    pair_of,
    sizes_for,
    softmax_step,
    strided,
)
from ctfast.kernels.tiles import FUSED, tile_for

_PROGRAMS = 512  # about four for each multiprocessor of a large card
_SHORTEST_SPLIT = 256  # keys
_NONE = tl.constexpr(1 << 30)


class _Call(NamedTuple):
    key_table: Any
    value_table: Any
    unit: Any
    seen: Any
    split: Any
    branches: Any
    heads: Any
    taken: Any
    span: Any  # keys in a split
    max_distance: Any
    context: Any
    cross: Any


@triton.jit
def _decode(
    Q: tl.tuple,
    Memory: tl.tuple,
    Own: tl.tuple,
    Out: tl.tensor,
    Lse: tl.tensor,
    call: _Call,
    S: tl.constexpr,
) -> None:
    branch = tl.program_id(0).to(tl.int64) * S.queries + tl.arange(0, S.queries)
    pair, head = (
        tl.program_id(1).to(tl.int64) // call.heads,
        tl.program_id(1).to(tl.int64) % call.heads,
    )
    reader, other, source = pair_of(pair, call.cross, S)
    f = tl.arange(0, S.padded).to(tl.int64)
    real = branch < call.branches
    cells = real[:, None] & (f < S.width)[None, :]
    q = Q[0] + reader * Q[1] + other * Q[2] + head * Q[4]
    q = tl.load(q + branch[:, None] * Q[3] + f[None, :] * Q[5], cells, 0.0)

    seen = tl.load(call.seen + branch, real, 0).to(tl.int32)
    now = seen + call.taken
    present = tl.where(source == 2, tl.load(call.split + branch, real, 0).to(tl.int32), now + 1)
    oldest = tl.maximum(now - call.context + 1, tl.program_id(2) * call.span)
    stop = tl.minimum(tl.minimum(seen, present), (tl.program_id(2) + 1) * call.span)
    top = tl.full([S.queries], LOWEST, tl.float32)
    total = tl.full([S.queries], 0.0, tl.float32)
    out = tl.full([S.queries, S.padded], 0.0, tl.float32)

    waiting = tl.where(real & (oldest < stop), tl.load(call.unit + branch, real, 0), _NONE)
    unit = tl.min(waiting)
    while unit < _NONE:
        mine = waiting == unit
        history = (
            Memory[0]
            + unit * Memory[1]
            + source * Memory[2]
            + reader * Memory[3]
            + head * Memory[5]
        )
        last = tl.max(tl.where(mine, stop, 0))
        earliest, latest = tl.min(tl.where(mine, now, _NONE)), tl.max(tl.where(mine, now, 0))
        for n in range(tl.min(tl.where(mine, oldest, _NONE)) // S.keys * S.keys, last, S.keys):
            j = n + tl.arange(0, S.keys)[None, :]
            keys, inside = history + f[:, None] * Memory[6] + j, (f < S.width)[:, None] & (j < last)
            nearest, end = (
                tl.maximum(earliest - n - S.keys + 1, 0),
                tl.minimum(latest - n + 1, call.max_distance),
            )
            scores = dot(q, tl.load(keys, inside, 0.0))
            scores = add_band(scores, q, call.key_table, now[:, None] - j, nearest, end, S, 0)
            scores = tl.where(
                mine[:, None] & (j >= oldest[:, None]) & (j < stop[:, None]), scores, float("-inf")
            )
            weights, fade, top, total = softmax_step(scores, top, total, S)
            out = dot(
                weights, tl.trans(tl.load(keys + Memory[4], inside, 0.0)), out * fade[:, None]
            )
            out = blend_band(out, weights, call.value_table, now - n, nearest, end, S)
        waiting = tl.where(mine, _NONE, waiting)
        unit = tl.min(waiting)

    # The first split also takes the branches' own steps, which no two of them share.
    own = (
        Own[0]
        + source * Own[3]
        + reader * Own[4]
        + head * Own[6]
        + branch[:, None] * Own[1]
        + f[None, :]
    )
    steps = tl.where(tl.program_id(2) == 0, call.taken + 1, 0)
    for step in range(tl.maximum(steps - call.context, 0), steps):
        row = tl.minimum(call.taken - step, call.max_distance) * S.width + f[None, :]
        has = (seen + step < present)[:, None]
        key = own + tl.cast(step, tl.int64) * Own[2]
        k = tl.load(key, cells & has, 0.0) + tl.load(
            call.key_table + row, (f < S.width)[None, :], 0.0
        )
        v = tl.load(key + Own[5], cells & has, 0.0) + tl.load(
            call.value_table + row, (f < S.width)[None, :], 0.0
        )
        score = tl.where(has, tl.sum(q * k, 1)[:, None], float("-inf"))
        weight, faded, top, total = softmax_step(score, top, total, S)
        out = out * faded[:, None] + weight * v

    total = tl.where(total == 0, 1.0, total)
    slot = (tl.program_id(2) * S.streams + reader) * call.branches + branch
    slot = (slot * tl.where(call.cross, S.streams - 1, 1) + other) * call.heads + head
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
        limits = self.tables.shape[1] - 1, self.context or NO_CONTEXT, cross
        call = _Call(
            self.tables[0],
            self.tables[1],
            self.unit,
            self.seen,
            self.split,
            branches,
            heads,
            self.taken,
            span,
            *limits,
        )
        _decode[(*grid, splits)](
            *map(strided, (q, self.memory, self.own)),
            out,
            lse,
            call,
            sizes_for(q, self.tables, tile),
            num_warps=tile.warps,
            num_stages=tile.stages,
            **FUSED,
        )
        if splits == 1:
            return out[0]
        share = torch.exp2(lse - lse.amax(0))
        return (out * (share / share.sum(0))[..., None]).sum(0)
