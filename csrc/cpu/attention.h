// Causal attention with relative positions for one head, forward and backward, a chunk of
// scores at a time. Scores are in units of log 2.
#pragma once

#include <type_traits>

#include "attention_tiles.h"
#include "linear.h"

namespace ctfast::CTFAST_VARIANT {

struct HeadGrads {
  Rows out, q, k, v;
  float *key_table, *value_table;  // added to
};

// One worker's scratch memory, and the two passes that use it.
class alignas(64) Attention {
 public:
  Attention(Arena& arena, Index width, Index steps)
      : keys_(arena, width, steps),
        values_(arena, width, steps),
        far_dk_(arena.rows(round_up(steps, kLanes), round_up(width, kLanes))),
        far_dv_(arena.rows(round_up(steps, kLanes), round_up(width, kLanes))),
        q_by_query_(arena.rows(kBlock, round_up(width, kLanes))),
        dout_by_query_(arena.rows(kBlock, round_up(width, kLanes))),
        q_(block(arena, width)),
        dout_(block(arena, width)),
        p_(block(arena, kChunk)),
        ds_(block(arena, kChunk)) {}

  // Writes head.out and head.lse. With the tables RK and RV, and r = min(i - j, max_distance):
  //   s[i, j] = q[i] . (k[j] + RK[r]) / sqrt(width)
  //   p[i, j] = softmax of s[i, j] over the keys j with 0 <= i - j < context
  //   out[i] = sum_j dropout(p[i, j]) * (v[j] + RV[r])
  //   lse[i] = log2 sum_j exp(s[i, j])
  // q, k, v and out are [width][steps], and lse is [steps]. A query that sees no key gets 0.
  void forward(const Positions& positions, const Head& head) {
    start(positions, head);
    for (Index first = head.slice.first(); first < head.queries; first += head.slice.step()) {
      const Index columns = start_block(head, first);
      const Rows out = head.out.from_column(first);
      std::ranges::fill(shift_, Vec{});
      forward_block(positions, head, first, columns);
      if (shift_extremes(columns)) forward_block(positions, head, first, columns);
      for (Index t = 0; t < columns; t += kLanes) {
        const Vec sum = total_[t / kLanes], scale = only(sum != 0.0f, head.dropout.scale / sum);
        for (Index f = 0; f < width_; ++f) store(out[f] + t, load(out[f] + t) * scale);
        store(head.lse + first + t, shift_[t / kLanes] + only(sum != 0.0f, log2(sum)));
      }
    }
  }

  // Writes the gradients of the slice's q, and its share of those of k and v, and adds to those of
  // the tables. With D[i, j] for dropout's factor, and the names and shapes of `forward`:
  //   ds[i, j] = p[i, j] * (D[i, j] * dout[i] . (v[j] + RV[r]) - dout[i] . out[i])
  //   dq[i] = sum_j ds[i, j] * (k[j] + RK[r]) / sqrt(width)
  //   dk[j] = sum_i ds[i, j] * q[i] / sqrt(width)
  //   dv[j] = sum_i D[i, j] * p[i, j] * dout[i]
  // dRK[r] and dRV[r] sum the terms of dk and dv over the pairs with that r. grads.out must be 0
  // past the last query.
  void backward(const Positions& positions, const Head& head, const HeadGrads& grads) {
    start(positions, head);
    const Index keys = std::min(head.keys, head.queries);
    for (Rows dx : {grads.k, grads.v}) clear(dx, width_, head.keys);
    const Index far_keys = std::min(keys, head.queries - positions.max_distance);
    for (Rows dx : {far_dk_, far_dv_}) clear(dx, round_up(far_keys, kLanes), width_);

    for (Index first = head.slice.first(); first < head.queries; first += head.slice.step()) {
      const Index columns = start_block(head, first);
      for (Index t = 0; t < columns; t += kLanes) {
        Vec delta{};
        for (Index f = 0; f < width_; ++f) {
          const Vec dout = load(grads.out[f] + first + t);
          delta += dout * load(head.out[f] + first + t);
          store(dout_[f] + kLanes + t, dout * head.dropout.scale);
        }
        delta_[t / kLanes] = delta;
        shift_[t / kLanes] = load(head.lse + first + t);
      }
      for (Rows x : {q_, dout_}) clear_margins(x, width_, columns);
      if (width_ % kLanes == 0) {
        transpose(q_by_query_, inner(q_), width_, columns);
        transpose(dout_by_query_, inner(dout_), width_, columns);
      }
      const Rows dq = grads.q.from_column(first);
      clear(dq, width_, columns);
      each_chunk(positions, keys, first, std::min(first + kBlock, head.queries), [&](auto chunk) {
        backward_chunk(chunk, head.dropout, first, columns, dq);
        backward_sources(chunk, first, columns, grads);
      });
      assign(dq, width_, columns,
             [dq, scale = scale_](Index f, Index t) { return load(dq[f] + t) * scale; });
    }
    const Index last_row = positions.max_distance * width_;
    add_far(far_dk_, far_keys, grads.k, grads.key_table + last_row);
    add_far(far_dv_, far_keys, grads.v, grads.value_table + last_row);
  }

 private:
  // A block's columns, with a margin of kLanes on either side. Neighbouring rows share a margin.
  static Rows block(Arena& arena, Index rows) {
    return {arena.floats(rows * (kBlock + kLanes) + kLanes), kBlock + kLanes};
  }
  // With their stride as a constant, which saves the kernels their registers.
  static Rows inner_stride(Rows x) { return {x.data, kBlock + kLanes}; }
  static Rows inner(Rows x) { return inner_stride(x.from_column(kLanes)); }
  static void clear_margins(Rows x, Index rows, Index columns) {
    clear(x, rows, kLanes);
    clear(inner(x).from_column(columns), rows, kLanes);
  }

  void start(const Positions& positions, const Head& head) {
    width_ = positions.width;
    scale_ = 1 / std::sqrt(static_cast<float>(width_));
    keys_.fill(head.k, positions.keys, positions, head);
    values_.fill(head.v, positions.values, positions, head);
  }

  // Scales and hashes the block's queries, and returns their number in whole vectors.
  Index start_block(const Head& head, Index first) {
    const Index columns = std::min(kBlock, round_up(head.queries - first, kLanes));
    const Rows q = head.q.from_column(first);
    const float scale = scale_ * kLog2E;
    assign(inner(q_), width_, columns, [=](Index f, Index t) { return load(q[f] + t) * scale; });
    for (Index t = 0; head.dropout.on && t < columns; t += kLanes) {
      hashes_[t / kLanes] = head.dropout.rows_from(first + t);
    }
    return columns;
  }

  // Sums the block's weights and its weighted values, and finds each query's largest score.
  void forward_block(const Positions& positions, const Head& head, Index first, Index columns) {
    const Rows out = head.out.from_column(first);
    std::ranges::fill(top_, splat(kHidden));
    std::ranges::fill(total_, Vec{});
    clear(out, width_, columns);
    each_chunk(positions, head.keys, first, std::min(first + kBlock, head.queries),
               [&](auto chunk) { forward_chunk(chunk, head.dropout, first, columns, out); });
  }

  // A softmax subtracts the largest score only to keep its weights within a float's range. Most are
  // within it anyway, and so need no pass to find that score first. Says whether any were not.
  bool shift_extremes(Index columns) {
    constexpr float kSafe = 32;
    Vec most{};
    for (Index i = 0; i < columns / kLanes; ++i) {
      const Vec size = max(top_[i], -top_[i]);
      shift_[i] = only((size > kSafe) & (top_[i] != kHidden), top_[i]);
      most = max(most, max(shift_[i], -shift_[i]));
    }
    return across(most, [](Vec a, Vec b) { return max(a, b); })[0] != 0;
  }

  // Calls body(i, t, rows) for the vector of queries from i, which is column t of its block, if it
  // sees any rows. A chunk goes stage by stage, since one vector's stages would wait for each
  // other.
  template <class Chunk, class Body>
  static void each_vector(const Chunk& chunk, Index first, Index columns, Body body) {
    for (Index t = 0; t < columns; t += kLanes) {
      const Span rows = chunk.seen_by_any(first + t);
      if (rows.begin < rows.end) body(first + t, t, rows);
    }
  }

  // Calls finish(n, weight, kept) with 2^(score - shift_), before and after dropout.
  template <class Chunk, class Finish>
  void each_weight(const Chunk& chunk, const Dropout dropout, Index i, Index t, Span rows,
                   Finish finish) const {
    const Rows p = inner(p_).from_column(t);
    const Bits queries = hashes_[t / kLanes];
    if (!dropout.on) {
      return exponentials(p, rows, shift_[t / kLanes],
                          [&](Index n, Vec weight) { finish(n, weight, weight); });
    }
    exponentials(p, rows, shift_[t / kLanes], [&](Index n, Vec weight) {
      finish(n, weight, only(dropout.keeps(queries, chunk.column(dropout, i, n)), weight));
    });
  }

  // Whether every query of the block sees every key of the chunk, so that its products are plain.
  static bool is_whole(const Far& chunk, Index first, Index columns) {
    return chunk.seen_by_all(first).end == chunk.size &&
           chunk.seen_by_all(first + columns - kLanes).begin == 0;
  }

  // Chunk::blend for the whole block.
  template <class Chunk>
  CTFAST_KERNEL static void blend(const Chunk chunk, const Source source, Index first,
                                  Index columns, Rows weights, Rows to) {
    if constexpr (std::is_same_v<Chunk, Far>) {
      if (is_whole(chunk, first, columns)) {
        return product(source.far.data + chunk.begin, source.far.stride, 1, source.width,
                       chunk.size, weights, columns,
                       [=](Index f, Index t, Vec x) { store(to[f] + t, load(to[f] + t) + x); });
      }
    }
    weights = inner_stride(weights);
    each_vector(chunk, first, columns, [&](Index i, Index t, Span rows) {
      chunk.blend(source, i, rows, weights.from_column(t), to.from_column(t));
    });
  }

  // Chunk::score for the whole block.
  template <class Chunk>
  CTFAST_KERNEL static void score(const Chunk chunk, const Source source, Index first,
                                  Index columns, Rows x, Rows to) {
    if constexpr (std::is_same_v<Chunk, Far>) {
      if (is_whole(chunk, first, columns)) {
        return product(source.far.data + chunk.begin, 1, source.far.stride, chunk.size,
                       source.width, x, columns,
                       [=](Index n, Index t, Vec s) { store(to[n] + t, s); });
      }
    }
    x = inner_stride(x);
    to = inner_stride(to);
    each_vector(chunk, first, columns, [&](Index i, Index t, Span rows) {
      chunk.score(source, i, rows, x.from_column(t), [&](Index n, Vec s) { store(to[n] + t, s); });
    });
  }

  // For one chunk of keys: with w[i, j] = 2^(score - shift_[i]), adds sum_j w to total_ and
  // sum_j w * (v[j] + RV[r]), over the kept j, to `out`, which is [width][columns].
  template <class Chunk>
  CTFAST_KERNEL void forward_chunk(const Chunk chunk, const Dropout dropout, Index first,
                                   Index columns, Rows out) {
    const Rows p = inner(p_);
    score(chunk, keys_, first, columns, inner(q_), p);
    each_vector(chunk, first, columns,
                [&](Index i, Index t, Span) { hide(chunk, i, p.from_column(t)); });
    each_vector(chunk, first, columns, [&](Index i, Index t, Span rows) {
      Vec sum{}, top = top_[t / kLanes];
      each_weight(chunk, dropout, i, t, rows, [&](Index n, Vec weight, Vec kept) {
        top = max(top, load(p[n] + t));
        sum += weight;
        store(p[n] + t, kept);
      });
      top_[t / kLanes] = top;
      total_[t / kLanes] += sum;
    });
    blend(chunk, values_, first, columns, p, out);
  }

  // Leaves the kept probabilities in p_ and the scores' gradients in ds_, and adds to dq.
  template <class Chunk>
  CTFAST_KERNEL void backward_chunk(const Chunk chunk, const Dropout dropout, Index first,
                                    Index columns, Rows dq) const {
    const Rows p = inner(p_), ds = inner(ds_);
    score(chunk, keys_, first, columns, inner(q_), p);
    score(chunk, values_, first, columns, inner(dout_), ds);
    for (Index t = 0; t < columns; t += kLanes) {
      const Span rows = chunk.seen_by_any(first + t);
      hide(chunk, first + t, p.from_column(t));
      for (Rows x : {p.from_column(t), ds.from_column(t)}) {
        clear(x, rows.begin, kLanes);
        clear(x.from_row(rows.end), chunk.padded() - rows.end, kLanes);
      }
    }
    each_vector(chunk, first, columns, [&](Index i, Index t, Span rows) {
      const Vec delta = delta_[t / kLanes];
      each_weight(chunk, dropout, i, t, rows, [&](Index n, Vec weight, Vec kept) {
        store(p[n] + t, kept);
        store(ds[n] + t, kept * load(ds[n] + t) - weight * delta);
      });
    });
    blend(chunk, keys_, first, columns, ds, dq);
  }

  // to[n][f] += scale * (the sum over the block's queries of weights[n] * x[f]).
  template <class Chunk>
  void add_rows(const Chunk& chunk, Index first, Index columns, Rows weights, Rows x, Rows by_query,
                float scale, Rows to) const {
    // Whole register tiles. The cells of a group of rows are all 0 before column t.
    const Index group = width_ == kLanes ? 8 : 12;
    for (Index n = 0, rows; n < chunk.size; n += rows) {
      const Index t = std::max<Index>(chunk.first_query(n) - first, 0) / kLanes * kLanes;
      rows = chunk.first_query(chunk.size) <= first ? chunk.size : std::min(group, chunk.size - n);
      if (t >= columns) return;
      const Rows own = weights.from_row(n).from_column(t);
      if (width_ % kLanes == 0) {
        add_products(to.from_row(n), own, rows, by_query.from_row(t), width_, columns - t, scale);
      } else {
        add_dots(to.from_row(n), own, rows, x.from_column(t), width_, columns - t, scale);
      }
    }
  }

  // The queries in q_ carry a factor of log2(e), hence kLn2 wherever they enter a gradient.
  template <class Chunk>
  void add_both(const Chunk& chunk, Index first, Index columns, Rows of_keys,
                Rows of_values) const {
    add_rows(chunk, first, columns, inner(ds_), inner(q_), q_by_query_, kLn2,
             of_keys.from_row(chunk.begin));
    add_rows(chunk, first, columns, inner(p_), inner(dout_), dout_by_query_, 1.0f,
             of_values.from_row(chunk.begin));
  }

  void backward_sources(const Far& chunk, Index first, Index columns, const HeadGrads&) const {
    add_both(chunk, first, columns, far_dk_, far_dv_);
  }

  void backward_sources(const Band& chunk, Index first, Index columns,
                        const HeadGrads& grads) const {
    add_both(chunk, first, columns, {grads.key_table, width_}, {grads.value_table, width_});
    for (Rows x : {p_, ds_}) clear_margins(x, chunk.padded(), columns);
    add_diagonals(chunk, first, columns, inner(ds_), inner(q_), kLn2, grads.k);
    add_diagonals(chunk, first, columns, inner(p_), inner(dout_), 1.0f, grads.v);
  }

  // to[f][j] += scale * (the sum over the distances r of weights[r][j + r] * x[f][j + r]).
  // Here keys fill the lanes, and the margins stand in for the queries outside the block.
  CTFAST_KERNEL void add_diagonals(const Band chunk, Index first, Index columns, Rows weights,
                                   Rows x, float scale, Rows to) const {
    const Index width = width_;
    const Index lowest = std::max<Index>(first - chunk.begin - chunk.size + 1, 0) / kLanes * kLanes;
    weights = inner_stride(weights);
    x = inner_stride(x);
    for (Index j = lowest; j < std::min(chunk.keys, first + columns - chunk.begin); j += kLanes) {
      const Index t = j + chunk.begin - first;  // the column of row 0's query
      const Index end = std::min(chunk.size, columns - t);
      for (Index n = std::max<Index>(-kLanes - t, 0); n < end; n += kWindows) {
        Vec weight[kWindows];
#pragma GCC unroll 8
        for (int k = 0; k < kWindows; ++k) weight[k] = load(weights[n + k] + t + n + k) * scale;
        for (Index f = 0; f < width; ++f) {
          Vec sum[] = {load(to[f] + j), Vec{}};
          each_window<1>(x[f] + t + n, [&](int k, Vec y) { sum[k % 2] += weight[k] * y; });
          store(to[f] + j, sum[0] + sum[1]);
        }
      }
    }
  }

  // Beyond the band a key and the table's last row enter as one sum, so they share a gradient.
  CTFAST_KERNEL void add_far(Rows far, Index keys, Rows to, float* last_row) const {
    for (Index f = 0; f < width_; f += kLanes) {
      const Index features = std::min(kLanes, width_ - f);
      Vec total{};
      for (Index j = 0; j < keys; j += kLanes) {
        Vec x[kLanes];
        for (int k = 0; k < kLanes; ++k) total += x[k] = load(far[j + k] + f);
        transpose(x);
        for (Index k = 0; k < features; ++k) store(to[f + k] + j, load(to[f + k] + j) + x[k]);
      }
      for (Index k = 0; k < features; ++k) last_row[f + k] += total[k];
    }
  }

  Source keys_, values_;
  Rows far_dk_, far_dv_;             // [keys][width]
  Rows q_by_query_, dout_by_query_;  // [queries][width], if the width fills whole vectors
  Rows q_, dout_, p_, ds_;
  // For each vector of the block's queries. In the backward pass shift_ holds their `lse`.
  Vec shift_[kBlock / kLanes], top_[kBlock / kLanes], total_[kBlock / kLanes],
      delta_[kBlock / kLanes];
  Bits hashes_[kBlock / kLanes];
  Index width_ = 0;
  float scale_ = 1;
};

}  // namespace ctfast::CTFAST_VARIANT
