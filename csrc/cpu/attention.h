// Causal attention with relative positions for one head, forward and backward, with an online
// softmax. Scores are in units of log 2, and only one chunk of them exists at a time.
#pragma once

#include <limits>

#include "attention_tiles.h"
#include "linear.h"

namespace ctfast::CTFAST_VARIANT {

constexpr float kHidden = -std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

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
        far_dk_(arena.rows(width, stride_for(steps))),
        far_dv_(arena.rows(width, stride_for(steps))),
        q_(block(arena, width)),
        dout_(block(arena, width)),
        p_(block(arena, kChunk)),
        ds_(block(arena, kChunk)) {}

  // Writes head.out and head.lse. A query that sees no key gets 0.
  void forward(const Positions& positions, const Head& head) {
    start(positions, head);
    for (Index first = 0; first < head.queries; first += kBlock) {
      const Index columns = start_block(head, first);
      const Rows out = head.out.from_column(first);
      Vec top[kBlock / kLanes], total[kBlock / kLanes] = {};
      std::ranges::fill(top, splat(kLowest));
      clear(out, width_, columns);
      each_chunk(positions, head.keys, first, std::min(first + kBlock, head.queries),
                 [&](auto chunk) {
                   for (Index t = 0; t < columns; t += kLanes) {
                     forward_tile(chunk, head.dropout, first + t, t, out.from_column(t),
                                  top[t / kLanes], total[t / kLanes]);
                   }
                 });
      for (Index t = 0; t < columns; t += kLanes) {
        const Vec sum = total[t / kLanes], scale = only(sum != 0.0f, head.dropout.scale / sum);
        for (Index f = 0; f < width_; ++f) store(out[f] + t, load(out[f] + t) * scale);
        store(head.lse + first + t, top[t / kLanes] + log2(max(splat(1.0f), sum)));
      }
    }
  }

  // Writes the gradients of q, k and v. grads.out must be 0 past the last query.
  void backward(const Positions& positions, const Head& head, const HeadGrads& grads) {
    start(positions, head);
    const Index keys = std::min(head.keys, head.queries);
    clear(grads.q, width_, head.queries);
    for (Rows dx : {grads.k, grads.v}) clear(dx, width_, head.keys);
    for (Rows dx : {far_dk_, far_dv_}) clear(dx, width_, keys);

    for (Index first = 0; first < head.queries; first += kBlock) {
      const Index columns = start_block(head, first);
      Vec delta[kBlock / kLanes] = {};
      for (Index f = 0; f < width_; ++f) {
        for (Index t = 0; t < columns; t += kLanes) {
          const Vec dout = load(grads.out[f] + first + t);
          delta[t / kLanes] += dout * load(head.out[f] + first + t);
          store(dout_[f] + kLanes + t, dout * head.dropout.scale);
        }
      }
      for (Rows x : {q_, dout_}) clear_margins(x, width_, columns);
      each_chunk(positions, keys, first, std::min(first + kBlock, head.queries), [&](auto chunk) {
        for (Index t = 0; t < columns; t += kLanes) {
          backward_tile(chunk, head.dropout, first + t, t, load(head.lse + first + t),
                        delta[t / kLanes], grads.q.from_column(first + t));
        }
        backward_sources(chunk, first, columns, grads);
      });
    }
    const Index last_row = positions.max_distance * width_;
    add_far(far_dk_, keys, grads.k, grads.key_table + last_row);
    add_far(far_dv_, keys, grads.v, grads.value_table + last_row);
  }

 private:
  // A block's columns, with a margin of kLanes on either side. Neighbouring rows share a margin.
  static Rows block(Arena& arena, Index rows) {
    return {arena.floats(rows * (kBlock + kLanes) + kLanes), kBlock + kLanes};
  }
  static Rows inner(Rows x) { return x.from_column(kLanes); }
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

  // Scales the block's queries, and returns their number in whole vectors.
  Index start_block(const Head& head, Index first) const {
    const Index columns = std::min(kBlock, round_up(head.queries - first, kLanes));
    const Rows q = head.q.from_column(first);
    const float scale = scale_ * kLog2E;
    assign(inner(q_), width_, columns, [=](Index f, Index t) { return load(q[f] + t) * scale; });
    return columns;
  }

  // One chunk for the vector of queries from i, which is column t of its block.
  template <class Chunk>
  CTFAST_KERNEL void forward_tile(const Chunk chunk, const Dropout& dropout, Index i, Index t,
                                  Rows out, Vec& top, Vec& total) const {
    const Index rows = chunk.rows_seen_from(i);
    if (rows == 0) return;
    const Rows p{p_.data, kLanes};
    Vec new_top = top;
    score(chunk, keys_, i, rows, inner(q_).from_column(t), [&](Index n, Vec s) {
      s = chunk.visible(i, n) ? s : splat(kHidden);
      new_top = max(s, new_top);
      store(p[n], s);
    });
    const Vec fade = exp2(top - new_top);
    const Bits queries = dropout.rows_from(i);
    Vec sum = total * fade;
    exponentials(p, rows, new_top, [&](Index n, Vec weight) {
      sum += weight;
      store(p[n], dropout.on ? only(dropout.keeps(queries, chunk.column(dropout, i, n)), weight)
                             : weight);
    });
    top = new_top;
    total = sum;
    blend(chunk, values_, i, rows, p,
          [&](Index f, Vec x) { store(out[f], load(out[f]) * fade + x); });
  }

  // Leaves the kept probabilities in p_ and the scores' gradients in ds_, and adds to dq.
  template <class Chunk>
  CTFAST_KERNEL void backward_tile(const Chunk chunk, const Dropout& dropout, Index i, Index t,
                                   Vec lse, Vec delta, Rows dq) const {
    const Index rows = chunk.rows_seen_from(i);
    const Rows p = inner(p_).from_column(t), ds = inner(ds_).from_column(t);
    for (Rows x : {p, ds}) clear(x.from_row(rows), chunk.size - rows, kLanes);
    if (rows == 0) return;
    score(chunk, keys_, i, rows, inner(q_).from_column(t), [&](Index n, Vec s) { store(p[n], s); });
    score(chunk, values_, i, rows, inner(dout_).from_column(t),
          [&](Index n, Vec dp) { store(ds[n], dp); });
    const Bits queries = dropout.rows_from(i);
    exponentials(p, rows, lse, [&](Index n, Vec weight) {
      weight = only(chunk.visible(i, n), weight);
      const Vec kept =
          dropout.on ? only(dropout.keeps(queries, chunk.column(dropout, i, n)), weight) : weight;
      store(p[n], kept);
      store(ds[n], kept * load(ds[n]) - weight * delta);
    });
    const float scale = scale_;
    blend(chunk, keys_, i, rows, ds,
          [&](Index f, Vec x) { store(dq[f], load(dq[f]) + x * scale); });
  }

  // Calls add(n, rows, t) for groups of a chunk's rows, whose cells are all 0 before column t.
  template <class Chunk, class Add>
  static void each_group(const Chunk& chunk, Index first, Index columns, Add add) {
    constexpr Index kGroup = 12;  // whole register tiles, whichever side of add_dots they are on
    for (Index n = 0; n < chunk.size; n += kGroup) {
      const Index t = std::max<Index>(chunk.first_query(n) - first, 0) / kLanes * kLanes;
      if (t < columns) add(n, std::min(kGroup, chunk.size - n), t);
    }
  }

  // The queries in q_ carry a factor of log2(e), hence kLn2 wherever they enter a gradient.
  void backward_sources(const Far& chunk, Index first, Index columns, const HeadGrads&) const {
    each_group(chunk, first, columns, [&](Index n, Index rows, Index t) {
      add_dots(far_dk_.from_column(chunk.begin + n), inner(q_).from_column(t), width_,
               inner(ds_).from_row(n).from_column(t), rows, columns - t, kLn2);
      add_dots(far_dv_.from_column(chunk.begin + n), inner(dout_).from_column(t), width_,
               inner(p_).from_row(n).from_column(t), rows, columns - t);
    });
  }

  void backward_sources(const Band& chunk, Index first, Index columns,
                        const HeadGrads& grads) const {
    each_group(chunk, first, columns, [&](Index n, Index rows, Index t) {
      const Index row = (chunk.begin + n) * width_;
      add_dots({grads.key_table + row, width_}, inner(ds_).from_row(n).from_column(t), rows,
               inner(q_).from_column(t), width_, columns - t, kLn2);
      add_dots({grads.value_table + row, width_}, inner(p_).from_row(n).from_column(t), rows,
               inner(dout_).from_column(t), width_, columns - t);
    });
    for (Rows x : {p_, ds_}) clear_margins(x, chunk.size, columns);
    add_diagonals(chunk, first, columns, inner(ds_), inner(q_), kLn2, grads.k);
    add_diagonals(chunk, first, columns, inner(p_), inner(dout_), 1.0f, grads.v);
  }

  // to[f][j] += scale * (the sum over the distances r of weights[r][j + r] * x[f][j + r]).
  // Here keys fill the lanes, and the margins stand in for the queries outside the block.
  CTFAST_KERNEL void add_diagonals(const Band chunk, Index first, Index columns, Rows weights,
                                   Rows x, float scale, Rows to) const {
    const Index lowest = std::max<Index>(first - chunk.begin - chunk.size + 1, 0) / kLanes * kLanes;
    for (Index j = lowest; j < std::min(chunk.keys, first + columns - chunk.begin); j += kLanes) {
      const Index t = j + chunk.begin - first;  // the column of row 0's query
      const Index begin = std::max<Index>(1 - kLanes - t, 0),
                  end = std::min(chunk.size, columns - t);
      in_groups<8>(width_, [&]<int Size>(Index f) {
        Vec sum[Size] = {};
        for (Index n = begin; n < end; ++n) {
          const Vec weight = load(weights[n] + t + n);
#pragma GCC unroll 8
          for (int k = 0; k < Size; ++k) sum[k] += weight * load(x[f + k] + t + n);
        }
#pragma GCC unroll 8
        for (int k = 0; k < Size; ++k) store(to[f + k] + j, load(to[f + k] + j) + sum[k] * scale);
      });
    }
  }

  // Beyond the band a key and the table's last row enter as one sum, so they share a gradient.
  void add_far(Rows far, Index keys, Rows to, float* last_row) const {
    add_row_sums(last_row, width_, keys, [=](Index f, Index j) { return load(far[f] + j); });
    assign(to, width_, keys, [=](Index f, Index j) { return load(to[f] + j) + load(far[f] + j); });
  }

  Source keys_, values_;
  Rows far_dk_, far_dv_;
  Rows q_, dout_, p_, ds_;
  Index width_ = 0;
  float scale_ = 1;
};

}  // namespace ctfast::CTFAST_VARIANT
