"""These kernels take all of attention's tiles but the far ones: the band, and the masks' edges.

    r = min(i - j, L)
    s[i, j] = q[i] . (k[j] + RK[r]) / sqrt(width)
    p[i, j] = softmax of s[i, j] over the j with 0 <= i - j < context
    out[i] = sum_j D[i, j] * p[i, j] * (v[j] + RV[r])
    ds[i, j] = p[i, j] * (D[i, j] * dout[i] . (v[j] + RV[r]) - dout[i] . out[i])

RK and RV are the folded tables, and D is dropout's factor, which is 0 or 1 / (1 - rate). The loops
leave that scale out, and it is applied to their sums. A kernel takes the distances a chunk at a
time, and hides the others, so that a tile needs one chunk of each table. Usually there is only one.
Each program owns what it writes, so there are no atomics and gradients are deterministic.
"""

from typing import Any

import triton
import triton.language as tl

from ctfast.kernels.arguments import plain
from ctfast.kernels.band import (
    LOWEST,
    by_key,
    diagonals,
    dot,
    pairwise,
    probabilities,
    score_grads,
    softmax_step,
    table_chunk,
)
from ctfast.kernels.dropout import Noise, dropped, keeps, row_hash
from ctfast.kernels.launching import Kernel
from ctfast.kernels.tiling import (
    Call,
    Head,
    column_hashes,
    far_keys,
    far_rows,
    load_tile,
    locate,
    locate_queries,
    of_head,
    of_inputs,
    opened,
    per_query,
    store_tile,
    tiles_in,
)


@triton.jit
def _last_distance(call: Call) -> tl.tensor:
    """Gives the tables' last row that a query reads."""
    return tl.minimum(call.max_distance, tl.minimum(call.context, call.steps) - 1)


@triton.jit
def _chunk(nearest: tl.tensor, call: Call, S: tl.constexpr) -> Any:
    """Gives the end of the chunk of distances from `nearest`, and its rows of the two tables. The
    last chunk takes all the further distances too, since their rows are 0."""
    end = nearest + S.distances
    return (
        tl.where(end > _last_distance(call), call.context, end),
        table_chunk(call.key_table, nearest, call.max_distance, S),
        table_chunk(call.value_table, nearest, call.max_distance, S),
    )


@triton.jit
def _around(begin: tl.tensor, end: tl.tensor, far: tl.tuple, SIZE: tl.constexpr) -> Any:
    """Plans a loop over the tiles that cover the places from `begin` to `end`, but for the far
    ones. Gives its bounds, and the jump for `_place`."""
    end = tiles_in(end, SIZE)
    begin = tl.minimum(tl.maximum(begin, 0) // SIZE, end)
    gap = tl.minimum(tl.maximum(far[0] // SIZE, begin), end)
    skipped = tl.minimum(tl.maximum(far[1] // SIZE, gap), end) - gap
    return begin, end - skipped, (gap, skipped)


@triton.jit
def _place(index: tl.tensor, jump: tl.tuple, SIZE: tl.constexpr) -> tl.tensor:
    """Gives the first place of a tile, from its index in a loop that `_around` planned."""
    gap, skipped = jump
    return tl.where(index < gap, index, index + skipped) * SIZE


@triton.jit
def _key_tiles(
    m: tl.tensor, nearest: tl.tensor, end: tl.tensor, head: Head, call: Call, S: tl.constexpr
) -> Any:
    """Plans the loop over the keys that the rows from m see at the distances of a chunk."""
    last = head.start + tl.minimum(m + S.queries, head.queries) - nearest
    last = tl.where(m < head.queries, tl.minimum(last, head.keys), 0)
    return _around(head.start + m - end + 1, last, far_keys(m, head, call, S), S.keys)


@triton.jit
def _seen(lead: tl.tensor, count: tl.tensor, head: Head) -> Any:
    """Gives the first key that each query sees in a chunk of `count` distances, and how many it
    sees. `lead` is its key at the nearest distance."""
    oldest = lead - count + 1
    return oldest, tl.maximum(tl.minimum(lead + 1, head.keys) - oldest, 0)


@triton.jit
def _hidden(scores: tl.tensor, place: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Hides the scores whose place is not from 0 up to `count`, by one unsigned comparison."""
    return tl.where(place.to(tl.uint32) < count.to(tl.uint32), scores, float("-inf"))


@Kernel
def forward(
    Q: tl.tuple,
    K: tl.tuple,
    V: tl.tuple,
    Out: tl.tuple,
    Lse: tl.tensor,
    call: Call,
    noise: Noise,
    S: tl.constexpr,
) -> None:
    """Computes a tile of results by an online softmax, and lse[i] = log2 sum_j exp(s[i, j]). A
    query that sees no key, or is past the count, gets 0 and LOWEST."""
    call = opened(call, S)
    m, head = locate_queries(call, noise, S)
    Q, K, V = of_inputs(Q, K, V, head, call, S)
    t = m + tl.arange(0, S.queries)
    column = tl.arange(0, S.keys)[None, :]
    q = load_tile(Q, m, head.queries, S, False)
    if noise is not None:
        rows = row_hash(head.state, head.start + t)[:, None]
    top = tl.full([S.queries], LOWEST, tl.float32)
    total = tl.full([S.queries], 0.0, tl.float32)
    out = tl.full([S.queries, S.padded], 0.0, tl.float32)

    for nearest in tl.range(0, _last_distance(call) + 1, S.distances, num_stages=1):
        end, key_rows, value_rows = _chunk(nearest, call, S)
        terms = pairwise(q, key_rows, S, 0)
        lead = head.start + t - nearest
        oldest, count = _seen(lead, end - nearest, head)
        first, last, jump = _key_tiles(m, nearest, end, head, call, S)
        for index in range(first, last):
            n = _place(index, jump, S.keys)
            in_band = head.start + m - (n + S.keys) + 1 < call.max_distance
            scores = tl.full([S.queries, S.keys], 0.0, tl.float32)
            if in_band:
                scores = by_key(terms, (lead - n)[:, None] - column, S)
            scores = pairwise(q, load_tile(K, n, head.keys, S, True), S, 0, scores)
            scores = _hidden(scores, (n - oldest)[:, None] + column, count[:, None])
            weights, fade, top, total = softmax_step(scores, top, total, S)
            if noise is not None:
                keep = keeps(noise, rows, column_hashes(call, n, S)[None, :])
                weights = dropped(noise, weights, keep)
            weights = weights.to(q.dtype)
            out = dot(weights, load_tile(V, n, head.keys, S, True), out * fade[:, None], S)
            if in_band:
                out = dot(diagonals(weights, lead - n, S), value_rows, out, S)

    answered = (t < head.queries) & (total != 0)
    total = tl.where(answered, total, 1.0)
    scale = tl.where(answered, 1 / total, 0.0)
    if noise is not None:
        scale *= noise.scale
    store_tile(of_head(Out, head, 1, S, False), out * scale[:, None], m, call.rows, S, False)
    tl.store(Lse + head.first + t, tl.where(answered, top + tl.log2(total), LOWEST), t < call.rows)


@triton.jit
def _add_sums(
    Sums: tl.tensor, weights: tl.tensor, x: tl.tensor, scale: tl.tensor, S: tl.constexpr
) -> None:
    """Adds scale * sum_i weights[i, r] * x[i] to a chunk of sums, with rows two widths apart."""
    r, f = tl.arange(0, S.distances)[:, None], tl.arange(0, S.padded)[None, :]
    sums = Sums + r * 2 * S.width + f
    added = dot(tl.trans(weights), x, None, S) * scale
    tl.store(sums, tl.load(sums, f < S.width, 0.0) + added, f < S.width)


@triton.jit
def _in_one_word(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Packs two tiles of 16-bit numbers, so that one gather moves both."""
    low, high = low.to(tl.uint16, bitcast=True), high.to(tl.uint16, bitcast=True)
    return low.to(tl.uint32) | (high.to(tl.uint32) << 16)


@triton.jit
def _half(words: tl.tensor, SHIFT: tl.constexpr, like: tl.tensor) -> tl.tensor:
    return (words >> SHIFT).to(tl.uint16).to(like.dtype, bitcast=True)


@Kernel
def queries(
    Q: tl.tuple,
    K: tl.tuple,
    V: tl.tuple,
    Dout: tl.tuple,
    Lse: tl.tensor,
    Delta: tl.tensor,
    Rows: tl.tensor,
    Out: tl.tuple,
    Dq: tl.tuple,
    Sums: tl.tensor,
    programs: tl.tensor,
    call: Call,
    noise: Noise,
    S: tl.constexpr,
) -> None:
    """Computes the gradients of the queries and of the folded tables.

        dq[i] = sum_j ds[i, j] * (k[j] + RK[r]) / sqrt(width)
        dRK[r] = sum_i ds[i, i - r] * q[i] / sqrt(width)
        dRV[r] = sum_i D[i, i - r] * p[i, i - r] * dout[i]

    A head's `programs`, an opaque number, take its tiles of queries in turn. Each adds to its own
    `Sums`, which are [distances, 2, width]. For the other kernels it also writes each query's
    `Delta`, which is dout . out over dropout's scale, and its hash in `Rows`.
    """
    call = opened(call, S)
    programs = plain(programs)
    task, head = locate(programs, call, noise)
    Q, K, V = of_inputs(Q, K, V, head, call, S)
    Dout = of_head(Dout, head, 1, S, False)
    Out = of_head(Out, head, 1, S, False)
    Dq = of_head(Dq, head, 1, S, False)
    distances = tiles_in(_last_distance(call) + 1, S.distances) * S.distances
    Sums += tl.program_id(0).to(tl.int64) * distances * 2 * S.width
    column = tl.arange(0, S.keys)[None, :]
    scale = 1.0
    if noise is not None:
        scale = noise.scale

    for m in tl.range(task * S.queries, call.rows, programs * S.queries, num_stages=1):
        t = m + tl.arange(0, S.queries)
        # A row past the count has q = 0, dout = 0 and lse = 0, so it adds to nothing.
        q = load_tile(Q, m, head.queries, S, False)
        dout = load_tile(Dout, m, head.queries, S, False)
        lse = per_query(Lse, m, head.queries, head, S)[:, None]
        delta = tl.sum(dout.to(tl.float32) * load_tile(Out, m, head.queries, S, False), 1) / scale
        tl.store(Delta + head.first + t, delta, t < call.rows)
        if noise is not None:
            rows = row_hash(head.state, head.start + t)
            tl.store(Rows + head.first + t, rows, t < call.rows)
        dq = tl.full([S.queries, S.padded], 0.0, tl.float32)

        reached = tl.where(m < head.queries, _last_distance(call) + 1, 0)
        for nearest in tl.range(0, reached, S.distances, num_stages=1):
            end, key_rows, value_rows = _chunk(nearest, call, S)
            key_terms, value_terms = pairwise(q, key_rows, S, 0), pairwise(dout, value_rows, S, 0)
            lead = head.start + t - nearest
            oldest, count = _seen(lead, end - nearest, head)
            ds_band = tl.full([S.queries, S.distances], 0.0, tl.float32)
            kept_band = tl.full([S.queries, S.distances], 0.0, tl.float32)
            both = tl.full([S.queries, S.distances], 0, tl.uint32)
            first, last, jump = _key_tiles(m, nearest, end, head, call, S)
            for index in range(first, last):
                n = _place(index, jump, S.keys)
                in_band = head.start + m - (n + S.keys) + 1 < call.max_distance
                k, v = load_tile(K, n, head.keys, S, True), load_tile(V, n, head.keys, S, True)
                scores = tl.full([S.queries, S.keys], 0.0, tl.float32)
                dp = tl.full([S.queries, S.keys], 0.0, tl.float32)
                if in_band:
                    scores = by_key(key_terms, (lead - n)[:, None] - column, S)
                    dp = by_key(value_terms, (lead - n)[:, None] - column, S)
                scores, dp = pairwise(q, k, S, 0, scores), pairwise(dout, v, S, 0, dp)
                scores = _hidden(scores, (n - oldest)[:, None] + column, count[:, None])
                keep = None
                if noise is not None:
                    keep = keeps(noise, rows[:, None], column_hashes(call, n, S)[None, :])
                kept, ds = score_grads(probabilities(scores, lse, S), keep, dp, delta[:, None])
                kept, ds = kept.to(q.dtype), ds.to(q.dtype)
                dq = dot(ds, k, dq, S)
                if in_band:
                    if q.dtype == tl.float32:
                        ds_band += diagonals(ds, lead - n, S)
                        kept_band += diagonals(kept, lead - n, S)
                    else:
                        both |= diagonals(_in_one_word(ds, kept), lead - n, S)

            if q.dtype != tl.float32:
                ds_band, kept_band = _half(both, 0, q), _half(both, 16, q)
            dq = dot(ds_band, key_rows, dq, S)
            tl.debug_barrier()  # the last tile's sums must have been stored
            _add_sums(Sums + nearest * 2 * S.width, ds_band, q, scale * S.scale, S)
            _add_sums(Sums + (nearest * 2 + 1) * S.width, kept_band, dout, scale, S)
        store_tile(Dq, dq * (scale * S.scale), m, call.rows, S, False)


@Kernel
def keys(
    Q: tl.tuple,
    K: tl.tuple,
    V: tl.tuple,
    Dout: tl.tuple,
    Lse: tl.tensor,
    Delta: tl.tensor,
    Rows: tl.tensor,
    Dk: tl.tuple,
    Dv: tl.tuple,
    call: Call,
    noise: Noise,
    S: tl.constexpr,
) -> None:
    """Computes the gradients of a tile of keys and values, from the queries that see them.

    dk[j] = sum_i ds[i, j] * q[i] / sqrt(width)
    dv[j] = sum_i D[i, j] * p[i, j] * dout[i]
    """
    call = opened(call, S)
    tile, head = locate(tiles_in(call.steps, S.keys), call, noise)
    Q, K, V = of_inputs(Q, K, V, head, call, S)
    Dout = of_head(Dout, head, 1, S, False)
    n = tile * S.keys
    j = n + tl.arange(0, S.keys)[:, None]
    k, v = load_tile(K, n, head.keys, S, True), load_tile(V, n, head.keys, S, True)
    if noise is not None:
        columns = column_hashes(call, n, S)[:, None]
    dk = tl.full([S.keys, S.padded], 0.0, tl.float32)
    dv = tl.full([S.keys, S.padded], 0.0, tl.float32)

    for nearest in tl.range(0, _last_distance(call) + 1, S.distances, num_stages=1):
        end, key_rows, value_rows = _chunk(nearest, call, S)
        count = tl.where(j < head.keys, end - nearest, 0)
        row = n - head.start
        last_row = tl.where(n < head.keys, tl.minimum(row + S.keys - 1 + end, head.queries), 0)
        first, last, jump = _around(row + nearest, last_row, far_rows(n, head, call, S), S.queries)
        for index in range(first, last):
            m = _place(index, jump, S.queries)
            q = load_tile(Q, m, head.queries, S, False)
            dout = load_tile(Dout, m, head.queries, S, False)
            distance = (head.start + m - nearest - j) + tl.arange(0, S.queries)[None, :]
            scores = tl.full([S.keys, S.queries], 0.0, tl.float32)
            dp = tl.full([S.keys, S.queries], 0.0, tl.float32)
            if m - (row + S.keys) + 1 < call.max_distance:
                scores = tl.trans(by_key(pairwise(q, key_rows, S, 0), tl.trans(distance), S))
                dp = tl.trans(by_key(pairwise(dout, value_rows, S, 0), tl.trans(distance), S))
            scores, dp = pairwise(q, k, S, 1, scores), pairwise(dout, v, S, 1, dp)
            lse = per_query(Lse, m, head.queries, head, S)[None, :]
            p = probabilities(_hidden(scores, distance, count), lse, S)
            keep = None
            if noise is not None:
                keep = keeps(noise, per_query(Rows, m, head.queries, head, S)[None, :], columns)
            delta = per_query(Delta, m, head.queries, head, S)[None, :]
            kept, ds = score_grads(p, keep, dp, delta)
            dk, dv = dot(ds, q, dk, S), dot(kept, dout, dv, S)

    dk *= S.scale
    if noise is not None:
        dk, dv = dk * noise.scale, dv * noise.scale
    store_tile(of_head(Dk, head, 1, S, True), dk, n, call.steps, S, True)
    store_tile(of_head(Dv, head, 1, S, True), dv, n, call.steps, S, True)
