// Attention for short sequences that lie abreast, with the formulas of attention.h. A pair of steps
// is one vector of scores, so no lane is spent on the future, and only the covariates need a mask.
#pragma once

#include "attention.h"

namespace ctfast::CTFAST_VARIANT {

// One worker's scratch memory, and the two passes that use it.
class AttentionAbreast {
 public:
  AttentionAbreast(Arena& arena, const Layout& layout, const float* weights, Index steps)
      : width_(layout.head_width()),
        max_distance_(layout.max_distance),
        context_(layout.context),
        scale_(1 / std::sqrt(static_cast<float>(width_))),
        key_table_(weights + layout.key_table),
        value_table_(weights + layout.value_table),
        p_(arena.rows(steps, stride_for(steps * kLanes))),
        ds_(arena.rows(steps, stride_for(steps * kLanes))) {}

  // `counts` are each lane's number of keys.
  CTFAST_KERNEL void forward(const Head& head, Ints counts) const {
    const Index queries = head.queries / kLanes;
    const Dropout dropout = head.dropout;
    pair_products(head, head.q, head.k, key_table_, scale_ * kLog2E, p_);
    Vec scales[Groups::kShort];
    for (Index i = 0; i < queries; ++i) {
      const Span seen = keys_of(head, i);
      const Rows p = by_key(p_, i);
      Vec top = splat(kLowest), total{};
      for (Index j = seen.begin; j < seen.end; ++j) top = max(top, hidden(p, j, counts));
      each_weight(dropout, i, seen, p, top, [&](Index j, Vec weight, Vec kept) {
        total += weight;
        store(p[j], kept);
      });
      scales[i] = only(total != 0.0f, dropout.scale / total);
      store(head.lse + i * kLanes, only(total != 0.0f, top + log2(total)));
    }
    blend(head, p_, head.v, value_table_, head.out, [&](Index i) { return scales[i]; });
  }

  CTFAST_KERNEL void backward(const Head& head, Ints counts, const HeadGrads& grads) const {
    const Index queries = head.queries / kLanes;
    const Dropout dropout = head.dropout;
    pair_products(head, head.q, head.k, key_table_, scale_ * kLog2E, p_);
    pair_products(head, grads.out, head.v, value_table_, 1.0f, ds_);
    for (Index i = 0; i < queries; ++i) {
      const Span seen = keys_of(head, i);
      const Rows p = by_key(p_, i), ds = by_key(ds_, i);
      Vec delta{};
      for (Index f = 0; f < width_; ++f) delta += at(grads.out, f, i) * at(head.out, f, i);
      for (Index j = seen.begin; j < seen.end; ++j) hidden(p, j, counts);
      const Vec lse = load(head.lse + i * kLanes);
      each_weight(dropout, i, seen, p, lse, [&](Index j, Vec weight, Vec kept) {
        kept *= dropout.scale;
        store(p[j], kept);
        store(ds[j], (kept * load(ds[j]) - weight * delta) * scale_);
      });
    }
    blend(head, ds_, head.k, key_table_, grads.q, [](Index) { return splat(1.0f); });
    to_sources(head, ds_, head.q, grads.k, grads.key_table);
    to_sources(head, p_, grads.out, grads.v, grads.value_table);
  }

 private:
  static Vec at(Rows x, Index row, Index step) { return load(x[row] + step * kLanes); }
  // Query i's vectors in a matrix of pairs, as a row for each key.
  static Rows by_key(Rows pairs, Index i) { return {pairs[i], kLanes}; }

  Span keys_of(const Head& head, Index i) const {
    return Span::of(i - context_ + 1, i + 1, head.keys / kLanes);
  }

  // Hides key j from the lanes that lack it, and gives its scores.
  static Vec hidden(Rows scores, Index j, Ints counts) {
    const Vec x = static_cast<std::int32_t>(j) < counts ? load(scores[j]) : splat(kHidden);
    store(scores[j], x);
    return x;
  }

  // Calls finish(j, weight, kept) with 2^(score - shift), before and after dropout.
  template <class Finish>
  static void each_weight(const Dropout& dropout, Index i, Span seen, Rows scores, Vec shift,
                          Finish finish) {
    if (!dropout.on) {
      return exponentials(scores, seen, shift, [&](Index j, Vec x) { finish(j, x, x); });
    }
    const Bits rows = dropout.rows_from(i * kLanes);
    exponentials(scores, seen, shift, [&](Index j, Vec x) {
      finish(j, x, only(dropout.keeps(rows, dropout.column(j)), x));
    });
  }

  const float* table_row(const float* table, Index distance, Index f) const {
    return table + distance * width_ + f;
  }

  // Query i's first key in the band. Those before it all take the tables' last row.
  Index band_of(Index i, Span seen) const {
    return std::clamp(i - max_distance_ + 1, seen.begin, std::max(seen.begin, seen.end));
  }

  // to[i][j] = scale * x[i] . (source[j] + table[r]), for each query i and the keys that it sees.
  void pair_products(const Head& head, Rows x, Rows source, const float* table, float scale,
                     Rows to) const {
    in_groups<8>(width_, [&]<int Size>(Index first) {
      const Rows keys = source.from_row(first);
      const float* last_row = table_row(table, max_distance_, first);
      for (Index i = 0; i < head.queries / kLanes; ++i) {
        Vec query[Size], shared{};
        for (int f = 0; f < Size; ++f) query[f] = at(x, first + f, i) * scale;
        auto put = [&](Index j, Vec start, auto key) {
          Vec sum[] = {first ? at(to, i, j) : Vec{}, start};
#pragma GCC unroll 8
          for (int f = 0; f < Size; ++f) sum[f % 2] += query[f] * key(f);
          store(to[i] + j * kLanes, sum[0] + sum[1]);
        };
        const Span seen = keys_of(head, i);
        const Index band = band_of(i, seen);
        for (int f = 0; band > seen.begin && f < Size; ++f) shared += query[f] * last_row[f];
        for (Index j = seen.begin; j < band; ++j) {
          put(j, shared, [&](int f) { return at(keys, f, j); });
        }
        for (Index j = band; j < seen.end; ++j) {
          const float* row = table_row(table, i - j, first);
          put(j, Vec{}, [&](int f) { return at(keys, f, j) + row[f]; });
        }
      }
    });
  }

  // to[i] = scale(i) * the sum over its keys j of weights[i][j] * (source[j] + table[r]).
  template <class Scale>
  void blend(const Head& head, Rows weights, Rows source, const float* table, Rows to,
             Scale scale) const {
    in_groups<8>(width_, [&]<int Size>(Index first) {
      const Rows values = source.from_row(first);
      const float* last_row = table_row(table, max_distance_, first);
      for (Index i = 0; i < head.queries / kLanes; ++i) {
        Vec sum[Size] = {}, far{};
        const Span seen = keys_of(head, i);
        const Index band = band_of(i, seen);
        for (Index j = seen.begin; j < band; ++j) {
          const Vec weight = at(weights, i, j);
          far += weight;
#pragma GCC unroll 8
          for (int f = 0; f < Size; ++f) sum[f] += weight * at(values, f, j);
        }
        for (int f = 0; f < Size; ++f) sum[f] += far * last_row[f];
        for (Index j = band; j < seen.end; ++j) {
          const float* row = table_row(table, i - j, first);
          const Vec weight = at(weights, i, j);
#pragma GCC unroll 8
          for (int f = 0; f < Size; ++f) sum[f] += weight * (at(values, f, j) + row[f]);
        }
        for (int f = 0; f < Size; ++f) store(to[first + f] + i * kLanes, sum[f] * scale(i));
      }
    });
  }

  // Sums weights[i][j] * x[i] for each key j into `to`, and adds those at each distance to `table`.
  void to_sources(const Head& head, Rows weights, Rows x, Rows to, float* table) const {
    const Index queries = head.queries / kLanes, keys = head.keys / kLanes;
    in_groups<8>(width_, [&]<int Size>(Index first) {
      const Rows features = x.from_row(first);
      Vec sum[Size], far[Size] = {};
      auto add = [&](Index i, Index j) {
        const Vec weight = at(weights, i, j);
#pragma GCC unroll 8
        for (int f = 0; f < Size; ++f) sum[f] += weight * at(features, f, i);
      };
      auto add_to_table = [&](Index distance, const Vec(&terms)[Size]) {
        in_groups<4>(Size, [&]<int Count>(Index f) {
          Vec some[Count];
          for (int k = 0; k < Count; ++k) some[k] = terms[std::min<Index>(f + k, Size - 1)];
          add_sums(table + distance * width_ + first + f, some);
        });
      };
      for (Index j = 0; j < keys; ++j) {
        const Index end = std::min(queries, j + context_);
        for (Vec& each : sum) each = Vec{};
        for (Index i = j + max_distance_; i < end; ++i) add(i, j);
        for (int f = 0; f < Size; ++f) far[f] += sum[f];
        for (Index i = j; i < std::min(end, j + max_distance_); ++i) add(i, j);
        for (int f = 0; f < Size; ++f) store(to[first + f] + j * kLanes, sum[f]);
      }
      add_to_table(max_distance_, far);
      for (Index r = 0; r < std::min({queries, context_, max_distance_}); ++r) {
        for (Vec& each : sum) each = Vec{};
        for (Index j = 0; j < std::min(keys, queries - r); ++j) add(j + r, j);
        add_to_table(r, sum);
      }
    });
  }

  Index width_, max_distance_, context_;
  float scale_;
  const float *key_table_, *value_table_;
  Rows p_, ds_;  // [query][key], a vector for each
};

}  // namespace ctfast::CTFAST_VARIANT
