// How attention walks over its scores. Queries fill the lanes, and a row of scores is either one
// distance within the band or one key beyond it.
#pragma once

#include "dropout.h"
#include "simd.h"

namespace ctfast::CTFAST_VARIANT {

// The backward pass holds two tiles of kChunk by kBlock scores: 20 KiB with margins, within L1.
constexpr Index kBlock = 64, kChunk = 32;

// A relative-position table, both ways round, so that either loop reads it in order.
struct Table {
  const float* by_distance;  // [max_distance + 1][width]
  const float* by_feature;   // [width][max_distance + 1]
};

// What all the heads of a call share.
class Positions {
  Buffer transposed_;

 public:
  Positions(const float* key_table, const float* value_table, Index width, Index max_distance,
            Index context)
      : transposed_(2 * width * (max_distance + 1)),
        width(width),
        max_distance(max_distance),
        context(context),
        keys(transpose(key_table, transposed_.data())),
        values(transpose(value_table, transposed_.data() + width * (max_distance + 1))) {}

  Index width, max_distance, context;
  Table keys, values;

 private:
  Table transpose(const float* table, float* to) const {
    for (Index r = 0; r <= max_distance; ++r) {
      for (Index f = 0; f < width; ++f) to[f * (max_distance + 1) + r] = table[r * width + f];
    }
    return {table, to};
  }
};

// One head of one sequence. Matrices are [width][steps], finite to the end of their last vector.
struct Head {
  Index queries, keys;
  Rows q, k, v, out;
  float* lse;  // per query: log2 of the softmax's denominator
  Dropout dropout;
};

// A head's keys or values, copied so that they can be read at any distance from any query.
struct Source {
  Source(Arena& arena, Index width, Index steps)
      : near(arena.rows(width, stride_for(steps + kLanes))),
        far(arena.rows(width, stride_for(steps))) {}

  void fill(Rows from, Table with, const Positions& positions, const Head& head) {
    table = with;
    width = positions.width;
    distances = positions.max_distance + 1;
    const Index queries = head.queries, keys = std::min(head.keys, queries);
    const Index far_keys = std::min(keys, queries - positions.max_distance);
    const float* last = with.by_distance + positions.max_distance * width;
    for (Index f = 0; f < width; ++f) {
      const float* x = from[f];
      float *to_near = near[f], *to_far = far[f];
      const Vec position = splat(last[f]);
      store(to_near, Vec{});
      Index j = 0;
      for (; j < far_keys; j += kLanes) store(to_far + j, load(x + j) + position);
      for (j = 0; j < keys; j += kLanes) store(to_near + kLanes + j, load(x + j));
      for (; j < queries; j += kLanes) store(to_near + kLanes + j, Vec{});
    }
  }

  Rows near;  // after a margin of kLanes zeros
  Rows far;   // with the table's last row added
  Table table{};
  Index width = 0, distances = 0;
};

// Walks through a Source, a feature or a row at a time.
struct Cursor {
  const float *data, *table;
  Index data_step, table_step;

  void advance() {
    data += data_step;
    table += table_step;
  }
};

// Row n is the distance begin + n. For the queries from i, its keys are one load at i - distance.
struct Band {
  Index begin, size, keys;

  Index rows_seen_from(Index i) const { return std::clamp<Index>(i + kLanes - begin, 0, size); }
  Index first_query(Index n) const { return begin + n; }
  Ints visible(Index i, Index n) const { return within(i - begin - n, keys); }
  Bits column(const Dropout& dropout, Index i, Index n) const {
    return dropout.columns_from(i - begin - n);
  }
  Cursor by_feature(const Source& from, Index i, Index n) const {
    return {from.near.data + kLanes + i - begin - n, from.table.by_feature + begin + n,
            from.near.stride, from.distances};
  }
  static Vec row(const Cursor& at, Index n) { return load(at.data - n) + at.table[n]; }
  Cursor by_row(const Source& from, Index i, Index f) const {
    return {from.near[f] + kLanes + i - begin, from.table.by_distance + begin * from.width + f, -1,
            from.width};
  }
  static Vec feature(const Source& from, const Cursor& at, Index f) {
    return load(at.data + f * from.near.stride) + at.table[f];
  }
};

// Row n is the key begin + n, broadcast to all queries.
struct Far {
  Index begin, size, max_distance, context;

  Index rows_seen_from(Index i) const {
    return std::clamp<Index>(i + kLanes - max_distance - begin, 0, size);
  }
  Index first_query(Index n) const { return begin + n + max_distance; }
  Ints visible(Index i, Index n) const {
    return within(i - first_query(n), context - max_distance);
  }
  Bits column(const Dropout& dropout, Index, Index n) const { return dropout.column(begin + n); }
  Cursor by_feature(const Source& from, Index, Index n) const {
    return {from.far.data + begin + n, nullptr, from.far.stride, 0};
  }
  static Vec row(const Cursor& at, Index n) { return splat(at.data[n]); }
  Cursor by_row(const Source& from, Index, Index f) const {
    return {from.far[f] + begin, nullptr, 1, 0};
  }
  static Vec feature(const Source& from, const Cursor& at, Index f) {
    return splat(at.data[f * from.far.stride]);
  }
};

// Calls visit(chunk) for the chunks of rows that the queries from `first` to `last` can see.
template <class Visit>
void each_chunk(const Positions& positions, Index keys, Index first, Index last, Visit visit) {
  const Index band = std::min({positions.max_distance, positions.context, last});
  for (Index r = 0; r < band; r += kChunk) visit(Band{r, std::min(kChunk, band - r), keys});
  if (positions.context <= positions.max_distance) return;
  const Index end = std::min(keys, last - positions.max_distance);
  for (Index j = std::max<Index>(0, first - positions.context + 1); j < end; j += kChunk) {
    visit(Far{j, std::min(kChunk, end - j), positions.max_distance, positions.context});
  }
}

// finish(n, the sum over f of x[f] * source(n, f)), for n < rows and the queries from i.
// A row may be finished twice.
template <class Chunk, class Finish>
CTFAST_INLINE void score(const Chunk& chunk, const Source& source, Index i, Index rows, Rows x,
                         Finish finish) {
  auto group = [&]<int Size>(Index n) {
    Vec sum[Size] = {};
    Cursor at = chunk.by_feature(source, i, n);
    for (Index f = 0; f < source.width; ++f, at.advance()) {
      const Vec feature = load(x[f]);
#pragma GCC unroll 8
      for (int k = 0; k < Size; ++k) sum[k] += feature * Chunk::row(at, k);
    }
#pragma GCC unroll 8
    for (int k = 0; k < Size; ++k) finish(n + k, sum[k]);
  };
  // Small groups wait on their own sums, so the last one overlaps its neighbour instead.
  Index n = 0;
  if (rows >= 8) {
    for (; n + 4 < rows; n += 8) group.template operator()<8>(std::min(n, rows - 8));
  }
  if (rows >= 4) {
    for (; n + 1 < rows; n += 4) group.template operator()<4>(std::min(n, rows - 4));
  }
  for (; n < rows; ++n) group.template operator()<1>(n);
}

// finish(f, the sum over n < rows of weights[n] * source(n, f)), for the queries from i.
template <class Chunk, class Finish>
CTFAST_INLINE void blend(const Chunk& chunk, const Source& source, Index i, Index rows,
                         Rows weights, Finish finish) {
  in_groups<8>(source.width, [&]<int Size>(Index f) {
    Vec sum[Size] = {};
    Cursor at = chunk.by_row(source, i, f);
    for (Index n = 0; n < rows; ++n, at.advance()) {
      const Vec weight = load(weights[n]);
#pragma GCC unroll 8
      for (int k = 0; k < Size; ++k) sum[k] += weight * Chunk::feature(source, at, k);
    }
#pragma GCC unroll 8
    for (int k = 0; k < Size; ++k) finish(f + k, sum[k]);
  });
}

// finish(n, 2^(scores[n] - shift)), for n < rows. Four at a time, since each is one long chain.
template <class Finish>
CTFAST_INLINE void exponentials(Rows scores, Index rows, Vec shift, Finish finish) {
  in_groups<4>(rows, [&]<int Size>(Index n) {
    Vec x[Size];
    for (int k = 0; k < Size; ++k) x[k] = load(scores[n + k]) - shift;
    exp2(x);
    for (int k = 0; k < Size; ++k) finish(n + k, x[k]);
  });
}

}  // namespace ctfast::CTFAST_VARIANT
