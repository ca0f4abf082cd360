"""These helpers give each of attention's programs its head and its tiles.

One launch covers all of a block's self-attentions, or all its cross-attentions. Queries and results
are [reader, other, batch, heads, rows, width], where `other` counts the streams that are read.
Keys and values are [source, reader, batch, heads, steps, width]. Features are adjacent, and
the other strides are multiples of `unit_for`. The query in row t stands at the step start + t.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ctfast.kernels.arguments import plain
from ctfast.kernels.band import pair_of
from ctfast.kernels.dropout import Noise, head_state


class Call(NamedTuple):
    """All of attention's kernels take this. Its integers are opaque until it is `opened`."""

    key_table: Any
    value_table: Any
    query_counts: Any
    key_counts: Any
    starts: Any  # read only if `placed`
    columns: Any  # dropout's hash of each key; read only with dropout
    streams: Any
    batch: Any
    heads: Any
    group: Any  # so many neighbouring heads read the same keys and values
    rows: Any
    steps: Any
    max_distance: Any
    context: Any
    site: Any
    cross: Any
    placed: Any  # whether the queries have `starts`, or else start at 0
    far: Any  # whether the far tiles have a launch of their own


class Head(NamedTuple):
    """This describes the head of one sequence that a program works on."""

    first: Any  # the place of its first query, in an array with a number for each query
    reader: Any
    other: Any
    source: Any
    sequence: Any
    head: Any
    start: Any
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
        call.starts,
        call.columns,
        plain(call.streams),
        plain(call.batch),
        plain(call.heads),
        plain(call.group),
        plain(call.rows),
        plain(call.steps),
        max_distance,
        plain(call.context),
        plain(call.site),
        plain(call.cross) != 0,
        plain(call.placed) != 0,
        plain(call.far) != 0,
    )


@triton.jit
def tiles_in(count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Counts the tiles that cover the first `count` places, which may be below 0."""
    return (tl.maximum(count, 0) + SIZE - 1) // SIZE


@triton.jit
def locate(tasks: tl.tensor, call: Call, noise: Noise) -> Any:
    """Gives this program's task among the `tasks` of its head, and that head."""
    number = tl.program_id(0) // tasks
    head, sequence = number % call.heads, number // call.heads % call.batch
    reader, other, source = pair_of(number // call.heads // call.batch, call.cross, call.streams)
    queries = tl.load(call.query_counts + reader * call.batch + sequence).to(tl.int32)
    keys = tl.load(call.key_counts + source * call.batch + sequence).to(tl.int32)
    start = tl.load(call.starts + sequence, call.placed, 0).to(tl.int32)
    state = number
    if noise is not None:
        state = head_state(noise, call.site + reader * (call.streams + 2) + source, sequence, head)
    first = number.to(tl.int64) * call.rows
    found = Head(first, reader, other, source, sequence, head, start, queries, keys, state)
    return tl.program_id(0) % tasks, found


@triton.jit
def locate_queries(call: Call, noise: Noise, S: tl.constexpr) -> Any:
    """Gives the first row of this program's tile, and its head. The longest rows start first."""
    tiles = tiles_in(call.rows, S.queries)
    tile, head = locate(tiles, call, noise)
    return (tiles - 1 - tile) * S.queries, head


@triton.jit
def of_head(x: tl.tuple, head: Head, group: tl.tensor, S: tl.constexpr, KEYS: tl.constexpr) -> Any:
    """Gives the head's first address in a `strided` tensor, and the stride of a step. The first two
    axes are [source, reader] for KEYS, and [reader, other] for queries."""
    start, by_first, by_second, by_sequence, by_head, by_step = x
    first, second = (head.source, head.reader) if KEYS else (head.reader, head.other)
    offset = first.to(tl.int64) * plain(by_first) + second.to(tl.int64) * plain(by_second)
    offset += head.sequence.to(tl.int64) * plain(by_sequence)
    offset += (head.head // group).to(tl.int64) * plain(by_head)
    return start + offset * S.unit, plain(by_step) * S.unit


@triton.jit
def of_inputs(
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, head: Head, call: Call, S: tl.constexpr
) -> Any:
    """Applies `of_head` to the queries, the keys and the values."""
    return (
        of_head(Q, head, 1, S, False),
        of_head(K, head, call.group, S, True),
        of_head(V, head, call.group, S, True),
    )


@triton.jit
def _addresses(x: tl.tuple, start: tl.tensor, S: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Gives the addresses of a head's tile from `start`, for an x from `of_head`. Offsets within a
    tile fit 32 bits, and the rest may not."""
    base, stride = x
    rows = tl.arange(0, S.keys if KEYS else S.queries)
    within = rows[:, None] * stride + tl.arange(0, S.padded)[None, :]
    return base + tl.cast(start, tl.int64) * stride + within


@triton.jit
def _inside(start: tl.tensor, end: tl.tensor, S: tl.constexpr, KEYS: tl.constexpr) -> tl.tensor:
    """Marks a tile's real features, in its rows before `end`, or in all of them if that is None."""
    inside = tl.arange(0, S.padded)[None, :] < S.width
    if end is not None:
        inside = inside & (tl.arange(0, S.keys if KEYS else S.queries)[:, None] < end - start)
    return inside


@triton.jit
def load_tile(
    x: tl.tuple, start: tl.tensor, end: tl.tensor, S: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """Loads the tile of queries, or of KEYS, from `start`. Rows from any `end` on are read as 0."""
    return tl.load(_addresses(x, start, S, KEYS), _inside(start, end, S, KEYS), 0.0)


@triton.jit
def store_tile(
    x: tl.tuple,
    tile: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    S: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Stores a tile's rows before `end`, without its padding."""
    tl.store(_addresses(x, start, S, KEYS), tile, _inside(start, end, S, KEYS))


@triton.jit
def per_query(x: tl.tensor, m: tl.tensor, end: tl.tensor, head: Head, S: tl.constexpr) -> tl.tensor:
    """Loads the numbers of the rows from m, out of an array with one for each query. Those from any
    `end` on are read as 0."""
    addresses = x + head.first + m + tl.arange(0, S.queries)
    if end is None:
        numbers = tl.load(addresses)
    else:
        numbers = tl.load(addresses, tl.arange(0, S.queries) < end - m, 0)
    return numbers


@triton.jit
def column_hashes(call: Call, n: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Loads dropout's hashes of the keys from n."""
    return tl.load(call.columns + n + tl.arange(0, S.keys))


@triton.jit
def far_keys(m: tl.tensor, head: Head, call: Call, S: tl.constexpr) -> Any:
    """Gives the first and the end of the far keys, for the far launch's tile that holds row m. All
    its queries see them, from beyond the band."""
    i = head.start + m // S.far_queries * S.far_queries
    first = tiles_in(i + S.far_queries - call.context, S.far_keys)
    end = tl.minimum(tl.maximum(i - call.max_distance + 1, 0), head.keys) // S.far_keys
    end = tl.where(call.far & (m < head.queries), tl.maximum(end, first), first)
    return first * S.far_keys, end * S.far_keys


@triton.jit
def far_rows(n: tl.tensor, head: Head, call: Call, S: tl.constexpr) -> Any:
    """Gives the first and the end of the far rows, for the far launch's tile that holds key n. They
    see all its keys, from beyond the band."""
    row = n // S.far_keys * S.far_keys - head.start
    first = tiles_in(row + S.far_keys - 1 + call.max_distance, S.far_queries)
    end = tl.minimum(tl.maximum(row + call.context, 0), head.queries) // S.far_queries
    end = tl.where(call.far & (n < head.keys), tl.maximum(end, first), first)
    return first * S.far_queries, end * S.far_queries
