"""Attention's backward pass is three kernels: for the queries, the keys and values, and the tables.

Each computes the scores again and owns what it writes, so there are no atomics and gradients are
deterministic. With the names and shapes of `_forward` in attention.py, and with D[i, j] for
dropout's factor, which is 0 or 1 / (1 - rate), all three start from

    delta[i] = dout[i] . out[i]
    ds[i, j] = p[i, j] * (D[i, j] * dout[i] . (v[j] + RV[r]) - delta[i])
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.kernels.arguments import strided
from ctfast.kernels.attention import (
    Attention,
    Call,
    Head,
    band_range,
    key_tiles,
    load_tile,
    locate,
    locate_queries,
    of_head,
    opened,
    store_tile,
    tile_at,
    tile_range,
    visible,
)
from ctfast.kernels.band import (
    LOG2_E,
    add_band,
    blend_band,
    diagonals,
    dot,
    pairwise,
    sizes_for,
    unit_for,
)
from ctfast.kernels.dropout import Noise, absorb, column_hash, keeps
from ctfast.kernels.tiles import tile_for


class _Asking(NamedTuple):
    """This holds what the gradients need from a tile of queries."""

    q: Any  # [queries, width]
    dout: Any  # [queries, width]
    lse: Any  # [queries]
    delta: Any  # [queries]


@triton.jit
def _per_query(x: tl.tensor, m: tl.tensor, head: Head, call: Call, S: tl.constexpr) -> tl.tensor:
    """Loads the numbers of the queries from m, out of an array with one for each query."""
    i = m + tl.arange(0, S.queries)
    return tl.load(x + head.number * call.steps + i, i < head.queries, 0.0)


@triton.jit
def _tile_gradients(
    asking: _Asking,
    k: tl.tensor,
    v: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    head: Head,
    call: Call,
    noise: Noise,
    S: tl.constexpr,
    EDGE: tl.constexpr,
    QUERY_AXIS: tl.constexpr,
) -> Any:
    """Gives two tiles for the queries from m and the keys from n: the probabilities that dropout
    kept, unscaled, and ds. Their queries lie along QUERY_AXIS."""
    q, dout, lse, delta = asking
    i = tl.expand_dims(m + tl.arange(0, S.queries), 1 - QUERY_AXIS)
    j = tl.expand_dims(n + tl.arange(0, S.keys), QUERY_AXIS)
    scores = pairwise(q, k, S, QUERY_AXIS)
    if EDGE:
        nearest, end = band_range(m, n, call, S)
        scores = add_band(scores, q, call.key_table, i - j, nearest, end, S, QUERY_AXIS)
        scores = tl.where(visible(i, j, head, call), scores, float("-inf"))
    p = tl.exp2(scores * (S.scale * LOG2_E) - tl.expand_dims(lse, 1 - QUERY_AXIS))
    dp = pairwise(dout, v, S, QUERY_AXIS)
    if EDGE:
        dp = add_band(dp, dout, call.value_table, i - j, nearest, end, S, QUERY_AXIS)
    kept = p
    if noise is not None:
        keep = keeps(noise, absorb(head.state, i), column_hash(j))
        kept, dp = tl.where(keep, p, 0.0), tl.where(keep, dp * noise.scale, 0.0)
    return kept, p * (dp - tl.expand_dims(delta, 1 - QUERY_AXIS))


@triton.jit
def _queries(
    Q: tl.tuple,
    K: tl.tuple,
    V: tl.tuple,
    Dout: tl.tuple,
    Lse: tl.tensor,
    Delta: tl.tensor,
    Out: tl.tuple,
    Dq: tl.tuple,
    call: Call,
    noise: Noise,
    S: tl.constexpr,
) -> None:
    """Computes the queries' gradient, and writes delta for the other two kernels.

        dq[i] = sum_j ds[i, j] * (k[j] + RK[r]) / sqrt(width)

    For one head, dq is [steps, width] and delta is [steps]. One program handles S.queries queries
    of one head, and walks over their keys.
    """
    call = opened(call, S)
    m, head = locate_queries(call, noise, S)
    Q = of_head(Q, head, S, False)
    K = of_head(K, head, S, True)
    V = of_head(V, head, S, True)
    Dout = of_head(Dout, head, S, False)
    Out = of_head(Out, head, S, False)
    i = m + tl.arange(0, S.queries)
    dout = load_tile(Dout, head, m, S, False, True)
    delta = tl.sum(dout.to(tl.float32) * load_tile(Out, head, m, S, False, True), 1)
    tl.store(Delta + head.number * call.steps + i, delta, i < call.steps)
    # A query past the count has q = 0, dout = 0 and lse = 0, so even a plain tile gives it nothing.
    q = load_tile(Q, head, m, S, False, True)
    asking = _Asking(q, dout, _per_query(Lse, m, head, call, S), delta)
    dq = tl.full([S.queries, S.padded], 0.0, tl.float32)

    tiles = key_tiles(m, head, call, S)
    for EDGE in tl.static_range(2):
        first, last = tile_range(tiles, EDGE)
        for index in range(first, last):
            n = tile_at(index, tiles, EDGE) * S.keys
            k, v = load_tile(K, head, n, S, True, EDGE), load_tile(V, head, n, S, True, EDGE)
            ds = _tile_gradients(asking, k, v, m, n, head, call, noise, S, EDGE, 0)[1]
            dq = dot(ds, k, dq, S)
            if EDGE:
                nearest, end = band_range(m, n, call, S)
                dq = blend_band(dq, ds, call.key_table, i - n, nearest, end, S)
    store_tile(of_head(Dq, head, S, False), dq * S.scale, m, call, S, False)


@triton.jit
def _asking(
    Q: tl.tuple,
    Dout: tl.tuple,
    Lse: tl.tensor,
    Delta: tl.tensor,
    m: tl.tensor,
    head: Head,
    call: Call,
    S: tl.constexpr,
    EDGE: tl.constexpr,
) -> _Asking:
    """Loads what the gradients need from the tile of queries from m."""
    q, dout = load_tile(Q, head, m, S, False, EDGE), load_tile(Dout, head, m, S, False, EDGE)
    return _Asking(q, dout, _per_query(Lse, m, head, call, S), _per_query(Delta, m, head, call, S))


@triton.jit
def _query_tiles(n: tl.tensor, head: Head, call: Call, S: tl.constexpr) -> Any:
    """Gives the tiles of queries that read the keys from n, in the form that `key_tiles` gives."""
    end = tl.where(n < head.keys, tl.minimum(n + S.keys - 1 + call.context, head.queries), 0)
    end = (end + S.queries - 1) // S.queries
    begin = tl.minimum(tl.maximum(n, call.first) // S.queries, end)
    inner = tl.minimum((n + S.keys - 1 + call.max_distance + S.queries - 1) // S.queries, end)
    inner = tl.maximum(inner, begin)
    outer = (
        tl.where(n + S.keys <= head.keys, tl.minimum(n + call.context, head.queries), 0)
        // S.queries
    )
    return begin, inner, tl.maximum(outer, inner), end


@triton.jit
def _keys(
    Q: tl.tuple,
    K: tl.tuple,
    V: tl.tuple,
    Dout: tl.tuple,
    Lse: tl.tensor,
    Delta: tl.tensor,
    Dk: tl.tuple,
    Dv: tl.tuple,
    call: Call,
    noise: Noise,
    S: tl.constexpr,
) -> None:
    """Computes the gradients of the keys and the values.

        dk[j] = sum_i ds[i, j] * q[i] / sqrt(width)
        dv[j] = sum_i D[i, j] * p[i, j] * dout[i]

    For one head, both are [steps, width]. One program handles S.keys keys of one head, and walks
    over the queries that see them.
    """
    call = opened(call, S)
    block, head = locate((call.steps + S.keys - 1) // S.keys, call, noise)
    Q = of_head(Q, head, S, False)
    K = of_head(K, head, S, True)
    V = of_head(V, head, S, True)
    Dout = of_head(Dout, head, S, False)
    n = block * S.keys
    k, v = load_tile(K, head, n, S, True, True), load_tile(V, head, n, S, True, True)
    dk = tl.full([S.keys, S.padded], 0.0, tl.float32)
    dv = tl.full([S.keys, S.padded], 0.0, tl.float32)

    tiles = _query_tiles(n, head, call, S)
    for EDGE in tl.static_range(2):
        first, last = tile_range(tiles, EDGE)
        for index in range(first, last):
            m = tile_at(index, tiles, EDGE) * S.queries
            asking = _asking(Q, Dout, Lse, Delta, m, head, call, S, EDGE)
            kept, ds = _tile_gradients(asking, k, v, m, n, head, call, noise, S, EDGE, 1)
            dk, dv = dot(ds, asking.q, dk, S), dot(kept, asking.dout, dv, S)
    if noise is not None:
        dv *= noise.scale
    store_tile(of_head(Dk, head, S, True), dk * S.scale, n, call, S, True)
    store_tile(of_head(Dv, head, S, True), dv, n, call, S, True)


@triton.jit(do_not_specialize=["chunks", "groups"])
def _tables(
    Q: tl.tuple,
    K: tl.tuple,
    V: tl.tuple,
    Dout: tl.tuple,
    Lse: tl.tensor,
    Delta: tl.tensor,
    Sums: tl.tensor,
    chunks: tl.tensor,
    groups: tl.tensor,
    call: Call,
    noise: Noise,
    S: tl.constexpr,
) -> None:
    """Computes partial sums of the folded tables' gradients, for the distances r below L.

        dRK[r] = sum_i ds[i, i - r] * q[i] / sqrt(width)
        dRV[r] = sum_i D[i, i - r] * p[i, i - r] * dout[i]

    One program handles a chunk of S.distances distances of one head, over every `groups`-th tile of
    queries. `Sums` is [programs, S.distances, 2, width], and the host adds up each chunk's.
    """
    call = opened(call, S)
    task, head = locate(chunks * groups, call, noise)
    Q = of_head(Q, head, S, False)
    K = of_head(K, head, S, True)
    V = of_head(V, head, S, True)
    Dout = of_head(Dout, head, S, False)
    first = task % chunks * S.distances
    dkeys = tl.full([S.distances, S.padded], 0.0, tl.float32)
    dvalues = tl.full([S.distances, S.padded], 0.0, tl.float32)
    for m in range(task // chunks * S.queries, head.queries, groups * S.queries):
        asking = _asking(Q, Dout, Lse, Delta, m, head, call, S, True)
        begin = tl.maximum(m - first - S.distances + 1, 0)
        for n in range(begin, tl.minimum(m - first + S.queries, head.keys), S.keys):
            k, v = load_tile(K, head, n, S, True, True), load_tile(V, head, n, S, True, True)
            kept, ds = _tile_gradients(asking, k, v, m, n, head, call, noise, S, True, 0)
            lead = m - first - n + tl.arange(0, S.queries)
            dkeys = dot(tl.trans(diagonals(ds, lead, S)), asking.q, dkeys, S)
            dvalues = dot(tl.trans(diagonals(kept, lead, S)), asking.dout, dvalues, S)
    if noise is not None:
        dvalues *= noise.scale
    r, f = tl.arange(0, S.distances)[:, None], tl.arange(0, S.padded)[None, :]
    sums = Sums + (tl.program_id(0).to(tl.int64) * S.distances + r) * 2 * S.width + f
    tl.store(sums, dkeys * S.scale, f < S.width)
    tl.store(sums + S.width, dvalues, f < S.width)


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
    """Fills this launch's share of grads = (dq, dk, dv), and `band_grads`, which is float32
    [attention.band(steps), 2, width]: the gradient of those rows of the folded tables."""
    steps, width = q.shape[4:]
    unit = unit_for(q)
    shared = (*(strided(x, unit) for x in (q, k, v, dout)), lse, attention.fresh(lse.shape))
    result, dq, dk, dv = (strided(x, unit) for x in (out, *grads))
    attention.launch(
        _queries,
        "queries",
        q,
        lambda s: attention.query_tiles(steps, s.queries),
        *shared,
        result,
        dq,
    )
    attention.launch(_keys, "keys", q, lambda s: triton.cdiv(steps, s.keys), *shared, dk, dv)
    if band := len(band_grads):
        sizes = sizes_for(q, attention.tables, tile_for("tables", q))
        chunks = triton.cdiv(band, sizes.distances)
        # A wide band gets fewer groups, so that the partial sums stay linear in the steps.
        groups = triton.cdiv(steps, sizes.queries * max(chunks, 4))
        sums = lse.new_empty(q.shape[:4].numel() * groups, chunks * sizes.distances, 2, width)
        attention.launch(
            _tables, "tables", q, lambda _: chunks * groups, *shared, sums, chunks, groups
        )
        torch.sum(sums[:, :band], 0, out=band_grads)
