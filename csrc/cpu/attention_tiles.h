// How attention walks over its scores. Queries fill the lanes, and a row of scores is either one
// distance within the band or one key beyond it.
#pragma once

#include <limits>

#include "dropout.h"
#include "simd.h"

namespace ctfast::CTFAST_VARIANT {

constexpr float kHidden = -std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

// The backward pass holds two tiles of kChunk by kBlock scores: 20 KiB with margins, within L1.
constexpr Index kBlock = 64, kChunk = 32;

// A relative-position table, as the band reads it: [width][distances][kCopies]. Only AVX-512 can
// broadcast an operand for free, so the others keep a whole vector of each entry.
struct Table {
  static constexpr Index kCopies = kLanes == 16 ? 1 : kLanes;

  const float* row(Index f, Index distance) const { return entries[f] + distance * kCopies; }
  static Vec at(const float* row, Index k) {
    return kCopies == 1 ? splat(row[k]) : load(row + k * kCopies);
  }

  Rows entries;
  const float* last;  // [width]: the row for all distances beyond the band
};

// What all the heads of a call share.
class Positions {
  Index distances_;
  Buffer buffer_;

 public:
  Positions(const float* key_table, const float* value_table, Index width, Index max_distance,
            Index context, Index steps)
      : distances_(round_up(std::min(max_distance, steps), kWindows)),
        buffer_(2 * width * stride()),
        width(width),
        max_distance(max_distance),
        context(context),
        keys(arrange(key_table, 0)),
        values(arrange(value_table, width)) {}

  Index width, max_distance, context;
  Table keys, values;

 private:
  Index stride() const { return stride_for(distances_ * Table::kCopies); }

  Table arrange(const float* table, Index first_row) const {
    const Rows to = Rows{buffer_.data(), stride()}.from_row(first_row);
    for (Index f = 0; f < width; ++f) {
      for (Index r = 0; r < distances_; ++r) {
        const float entry = table[std::min(r, max_distance) * width + f];
        std::fill_n(to[f] + r * Table::kCopies, Table::kCopies, entry);
      }
    }
    return {to, table + max_distance * width};
  }
};

// One of `count` shares of a head's queries. Their blocks are dealt in turn, which evens the work.
struct Slice {
  // A slice copies all the keys, so it needs many for each query to be worth that.
  static Index count_for(Index steps, Index context) {
    return std::clamp<Index>(std::min(steps, context) / 1024, 1, 8);
  }

  Index first() const { return skipped + index * kBlock; }
  Index step() const { return count * kBlock; }

  Index index = 0, count = 1;
  Index skipped = 0;  // whole vectors of first queries, which are in no slice
};

// One head of one sequence. Matrices are [width][steps], finite to the end of their last vector.
struct Head {
  Index queries, keys;
  Rows q, k, v, out;
  float* lse;  // per query: log2 of the softmax's denominator
  Dropout dropout;
  Slice slice = {};
};

// A head's keys or values, copied so that they can be read at any distance from any query.
struct Source {
  static constexpr Index kMargin = kMaxLanes;

  Source(Arena& arena, Index width, Index steps)
      : near(arena.rows(width, stride_for(steps + kMargin)).from_column(arena.data ? kMargin : 0)),
        far(arena.rows(width, stride_for(steps))) {}

  void fill(Rows from, Table with, const Positions& positions, const Head& head) {
    table = with;
    width = positions.width;
    const Index queries = head.queries, keys = std::min(head.keys, queries);
    const Index far_keys = std::min(keys, queries - positions.max_distance);
    for (Index f = 0; f < width; ++f) {
      const float* x = from[f];
      float *to_near = near[f], *to_far = far[f];
      const Vec position = splat(with.last[f]);
      for (Index j = -kMargin; j < 0; j += kLanes) store(to_near + j, Vec{});
      Index j = 0;
      for (; j < far_keys; j += kLanes) store(to_far + j, load(x + j) + position);
      for (j = 0; j < keys; j += kLanes) store(to_near + j, load(x + j));
      for (; j < queries; j += kLanes) store(to_near + j, Vec{});
    }
  }

  Rows near;  // after a margin of zeros
  Rows far;   // with the table's last row added
  Table table{};
  Index width = 0;
};

// Some of a chunk's rows.
struct Span {
  // Those from `begin` to `end`, among `size`.
  static Span of(Index begin, Index end, Index size) {
    end = std::clamp<Index>(end, 0, size);
    return {std::clamp<Index>(begin, 0, end), end};
  }

  Index begin, end;
};

// Each kind of chunk says which of its rows any of the queries from i sees, and which all of them
// see. It also has two products for those queries:
//   score: finish(n, the sum over f of x[f] * source(n, f)). A row may be finished twice.
//   blend: to[f] += the sum over n of weights[n] * source(n, f).

// Row n is the distance begin + n. For the queries from i, its keys are those from i - distance.
// Rows go kWindows at a time, so a few past the chunk's size may be computed, and are then hidden.
struct Band {
  Index begin, size, keys;

  Span seen_by_any(Index i) const {
    const Span rows = Span::of(i - begin - keys + 1, i + kLanes - begin, size);
    if (rows.begin == rows.end) return {0, 0};
    return {rows.begin / kWindows * kWindows, round_up(rows.end, kWindows)};
  }
  Span seen_by_all(Index i) const {
    return Span::of(i + kLanes - begin - keys, i + 1 - begin, size);
  }
  Index padded() const { return round_up(size, kWindows); }
  Index first_query(Index n) const { return begin + n; }
  Ints visible(Index i, Index n) const { return n < size ? within(i - begin - n, keys) : Ints{}; }
  Bits column(const Dropout& dropout, Index i, Index n) const {
    return dropout.columns_from(i - begin - n);
  }

  template <class Finish>
  CTFAST_INLINE void score(const Source& source, Index i, Span rows, Rows x, Finish finish) const {
    for (Index n = rows.begin; n < rows.end; n += kWindows) {
      Vec sum[kWindows] = {};
      for (Index f = 0; f < source.width; ++f) {
        const Vec feature = load(x[f]);
        const float* table = source.table.row(f, begin + n);
        each_window<-1>(source.near[f] + i - begin - n,
                        [&](int k, Vec key) { sum[k] += feature * (key + Table::at(table, k)); });
      }
#pragma GCC unroll 8
      for (int k = 0; k < kWindows; ++k) finish(n + k, sum[k]);
    }
  }

  CTFAST_INLINE void blend(const Source& source, Index i, Span rows, Rows weights, Rows to) const {
    for (Index n = rows.begin; n < rows.end; n += kWindows) {
      Vec weight[kWindows];
#pragma GCC unroll 8
      for (int k = 0; k < kWindows; ++k) weight[k] = load(weights[n + k]);
      for (Index f = 0; f < source.width; ++f) {
        Vec sum[] = {load(to[f]), Vec{}};
        const float* table = source.table.row(f, begin + n);
        each_window<-1>(source.near[f] + i - begin - n, [&](int k, Vec value) {
          sum[k % 2] += weight[k] * (value + Table::at(table, k));
        });
        store(to[f], sum[0] + sum[1]);
      }
    }
  }
};

// Row n is the key begin + n, broadcast to all queries.
struct Far {
  Index begin, size, max_distance, context;

  Span seen_by_any(Index i) const {
    return Span::of(i - context + 1 - begin, i + kLanes - max_distance - begin, size);
  }
  Span seen_by_all(Index i) const {
    return Span::of(i + kLanes - context - begin, i + 1 - max_distance - begin, size);
  }
  Index padded() const { return size; }
  Index first_query(Index n) const { return begin + n + max_distance; }
  Ints visible(Index i, Index n) const {
    return within(i - first_query(n), context - max_distance);
  }
  Bits column(const Dropout& dropout, Index, Index n) const { return dropout.column(begin + n); }

  template <class Finish>
  CTFAST_INLINE void score(const Source& source, Index, Span rows, Rows x, Finish finish) const {
    auto group = [&]<int Size>(Index n) {
      Vec sum[Size] = {};
      for (Index f = 0; f < source.width; ++f) {
        const Vec feature = load(x[f]);
        const float* keys = source.far[f] + begin + n;
#pragma GCC unroll 8
        for (int k = 0; k < Size; ++k) sum[k] += feature * keys[k];
      }
#pragma GCC unroll 8
      for (int k = 0; k < Size; ++k) finish(n + k, sum[k]);
    };
    // Small groups wait on their own sums, so the last one overlaps its neighbour instead.
    auto [n, end] = rows;
    if (end - rows.begin >= 8) {
      for (; n + 4 < end; n += 8) group.template operator()<8>(std::min(n, end - 8));
    }
    if (end - rows.begin >= 4) {
      for (; n + 1 < end; n += 4) group.template operator()<4>(std::min(n, end - 4));
    }
    for (; n < end; ++n) group.template operator()<1>(n);
  }

  CTFAST_INLINE void blend(const Source& source, Index, Span rows, Rows weights, Rows to) const {
    in_groups<8>(source.width, [&]<int Size>(Index f) {
      Vec sum[Size];
#pragma GCC unroll 8
      for (int k = 0; k < Size; ++k) sum[k] = load(to[f + k]);
      const Rows values = source.far.from_row(f).from_column(begin);
      for (Index n = rows.begin; n < rows.end; ++n) {
        const Vec weight = load(weights[n]);
#pragma GCC unroll 8
        for (int k = 0; k < Size; ++k) sum[k] += weight * values[k][n];
      }
#pragma GCC unroll 8
      for (int k = 0; k < Size; ++k) store(to[f + k], sum[k]);
    });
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

// finish(n, 2^(scores[n] - shift)), for those rows. Four at a time, since each is one long chain.
template <class Finish>
CTFAST_INLINE void exponentials(Rows scores, Span rows, Vec shift, Finish finish) {
  auto group = [&]<int Size>(Index n) {
    Vec x[Size];
    for (int k = 0; k < Size; ++k) x[k] = load(scores[n + k]) - shift;
    exp2(x);
    for (int k = 0; k < Size; ++k) finish(n + k, x[k]);
  };
  in_groups<4>(rows.end, group, rows.begin);
}

// Sets the scores that the queries from i must not see. Only rows at the edges have any.
template <class Chunk>
CTFAST_INLINE void hide(const Chunk& chunk, Index i, Rows scores) {
  const Span any = chunk.seen_by_any(i), all = chunk.seen_by_all(i);
  auto edge = [&](Index begin, Index end) {
    for (Index n = begin; n < end; ++n) {
      store(scores[n], chunk.visible(i, n) ? load(scores[n]) : splat(kHidden));
    }
  };
  edge(any.begin, std::max(all.begin, any.begin));
  edge(std::max(all.end, any.begin), any.end);
}

}  // namespace ctfast::CTFAST_VARIANT
