"""These kernels take attention's far tiles, which need neither a mask nor the relative tables.

That is ordinary flash attention. Each kernel goes on from the results of its namesake in near.py,
which has the formulas. As launches of their own they need few registers, so their tiles are large.
"""

import triton.language as tl

from ctfast.kernels.band import dot, pairwise, probabilities, score_grads, softmax_step
from ctfast.kernels.dropout import Noise, dropped, keeps, row_hash
from ctfast.kernels.launching import Kernel
from ctfast.kernels.tiling import (
    Call,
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
    """Takes the far keys into a tile of results. The near keys count as one, whose score is their
    log-sum-exp and whose value is their result."""
    call = opened(call, S)
    m, head = locate_queries(call, noise, S)
    first, end = far_keys(m, head, call, S)
    if first == end:
        return
    Q, K, V = of_inputs(Q, K, V, head, call, S)
    Out = of_head(Out, head, 1, S, False)
    t = m + tl.arange(0, S.queries)
    q = load_tile(Q, m, head.queries, S, False)
    top = per_query(Lse, m, head.queries, head, S)
    total = tl.full([S.queries], 1.0, tl.float32)
    out = load_tile(Out, m, head.queries, S, False).to(tl.float32)
    if noise is not None:
        rows = row_hash(head.state, head.start + t)[:, None]
        out /= noise.scale

    for n in range(first, end, S.keys):
        scores = pairwise(q, load_tile(K, n, None, S, True), S, 0)
        weights, fade, top, total = softmax_step(scores, top, total, S)
        if noise is not None:
            keep = keeps(noise, rows, column_hashes(call, n, S)[None, :])
            weights = dropped(noise, weights, keep)
        out = dot(weights, load_tile(V, n, None, S, True), out * fade[:, None], S)

    scale = 1 / total
    if noise is not None:
        scale *= noise.scale
    store_tile(Out, out * scale[:, None], m, head.queries, S, False)
    tl.store(Lse + head.first + t, top + tl.log2(total), t < head.queries)


@Kernel
def queries(
    Q: tl.tuple,
    K: tl.tuple,
    V: tl.tuple,
    Dout: tl.tuple,
    Lse: tl.tensor,
    Delta: tl.tensor,
    Rows: tl.tensor,
    Dq: tl.tuple,
    call: Call,
    noise: Noise,
    S: tl.constexpr,
) -> None:
    """Adds the far keys' share to the gradient of a tile of queries."""
    call = opened(call, S)
    m, head = locate_queries(call, noise, S)
    first, end = far_keys(m, head, call, S)
    if first == end:
        return
    Q, K, V = of_inputs(Q, K, V, head, call, S)
    q = load_tile(Q, m, head.queries, S, False)
    dout = load_tile(of_head(Dout, head, 1, S, False), m, head.queries, S, False)
    lse = per_query(Lse, m, head.queries, head, S)[:, None]
    delta = per_query(Delta, m, head.queries, head, S)[:, None]
    if noise is not None:
        rows = per_query(Rows, m, head.queries, head, S)[:, None]
    dq = tl.full([S.queries, S.padded], 0.0, tl.float32)

    for n in range(first, end, S.keys):
        k, v = load_tile(K, n, None, S, True), load_tile(V, n, None, S, True)
        p = probabilities(pairwise(q, k, S, 0), lse, S)
        keep = None
        if noise is not None:
            keep = keeps(noise, rows, column_hashes(call, n, S)[None, :])
        dq = dot(score_grads(p, keep, pairwise(dout, v, S, 0), delta)[1], k, dq, S)

    dq *= S.scale
    if noise is not None:
        dq *= noise.scale
    Dq = of_head(Dq, head, 1, S, False)
    store_tile(Dq, dq + load_tile(Dq, m, head.queries, S, False), m, head.queries, S, False)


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
    """Adds the far queries' share to the gradients of a tile of keys and values."""
    call = opened(call, S)
    tile, head = locate(tiles_in(call.steps, S.keys), call, noise)
    n = tile * S.keys
    first, end = far_rows(n, head, call, S)
    if first == end:
        return
    Q, K, V = of_inputs(Q, K, V, head, call, S)
    Dout = of_head(Dout, head, 1, S, False)
    k, v = load_tile(K, n, head.keys, S, True), load_tile(V, n, head.keys, S, True)
    if noise is not None:
        columns = column_hashes(call, n, S)[:, None]
    dk = tl.full([S.keys, S.padded], 0.0, tl.float32)
    dv = tl.full([S.keys, S.padded], 0.0, tl.float32)

    for m in range(first, end, S.queries):
        q, dout = load_tile(Q, m, None, S, False), load_tile(Dout, m, None, S, False)
        p = probabilities(pairwise(q, k, S, 1), per_query(Lse, m, None, head, S)[None, :], S)
        keep = None
        if noise is not None:
            keep = keeps(noise, per_query(Rows, m, None, head, S)[None, :], columns)
        delta = per_query(Delta, m, None, head, S)[None, :]
        kept, ds = score_grads(p, keep, pairwise(dout, v, S, 1), delta)
        dk, dv = dot(ds, q, dk, S), dot(kept, dout, dv, S)

    dk *= S.scale
    if noise is not None:
        dk, dv = dk * noise.scale, dv * noise.scale
    Dk, Dv = of_head(Dk, head, 1, S, True), of_head(Dv, head, 1, S, True)
    store_tile(Dk, dk + load_tile(Dk, n, head.keys, S, True), n, head.keys, S, True)
    store_tile(Dv, dv + load_tile(Dv, n, head.keys, S, True), n, head.keys, S, True)
