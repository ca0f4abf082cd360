// Attention for the newest step of many branches, which fill the lanes. Neighbours with one history
// and origin read it together. For a branch that is alone in that, its keys fill the lanes instead.
#pragma once

#include "attention.h"
#include "own_steps.h"

namespace ctfast::CTFAST_VARIANT {

// A table as rows of falling distance, so that consecutive keys read consecutive floats.
struct ReversedTable {
  ReversedTable(Arena& arena, const Layout& layout)
      : farthest(layout.max_distance + kLanes - 1),
        rows(arena.rows(layout.head_width(), stride_for(farthest + kLanes))) {}

  void fill(const Layout& layout, const float* table) const {
    const Index width = layout.head_width();
    for (Index f = 0; f < width; ++f) {
      for (Index k = 0; k < farthest + kLanes; ++k) {
        rows[f][k] = table[std::clamp<Index>(farthest - k, 0, layout.max_distance) * width + f];
      }
    }
  }

  // For a vector of keys whose first is `distance` steps back.
  Rows at(Index distance) const {
    return rows.from_column(std::max<Index>(farthest - distance, 0));
  }

  Index farthest;
  Rows rows;
};

// A register tile of branches: the most that advance together.
constexpr Index kTile = 3 * kLanes;

// Some such branches. Their first `split` steps have covariates.
struct Tile {
  bool has_covariates(Index i) const { return split[i] > seen[i] + taken; }

  const std::int64_t *unit, *seen, *split;
  Index count, taken;
  bool alone = false;  // whether the whole call has one branch
};

// One worker's scratch memory, and attention for one vector of branches at a time.
class alignas(64) Decoder {
  static constexpr int kSteps = 4;  // of the branches' own, which are read at once

 public:
  Decoder(Arena& arena, const Origins& origins)
      : origins_(origins),
        layout_(origins.layout),
        width_(layout_.head_width()),
        keys_(arena, width_, origins.capacity),
        values_(arena, width_, origins.capacity),
        q_(arena.rows(width_, kLanes)),
        spare_(arena.rows(kSteps, 2 * width_ * kLanes)),
        scores_(arena.rows(std::max<Index>(origins.capacity, 1), kLanes)),
        alone_(arena.floats(width_)) {
    keys_.width = values_.width = width_;
  }

  // Finds what each vector of these branches reads, which is the same for all heads.
  void start(const Tile& tile, const ReversedTable& keys, const ReversedTable& values) {
    taken_ = tile.taken;
    key_table_ = &keys;
    value_table_ = &values;
    for (const bool covariates : {false, true}) {
      for (Index t = 0; t < tile.count; t += kLanes) {
        Reach& reach = reaches_[covariates][t / kLanes];
        reach.runs = reach.most = 0;
        reach.steps = Ints{};
        for (Index lane = 0, i = t; lane < kLanes && i < tile.count; ++lane, ++i) {
          const Index seen = tile.seen[i], now = seen + tile.taken;
          const Index present = covariates ? tile.split[i] : now + 1;
          const History history{tile.unit[i], std::max<Index>(now - layout_.context + 1, 0),
                                std::min(seen, present), now};
          if (!lane || history != reach.run[reach.runs - 1].history) {
            reach.run[reach.runs++] = {history, lane, 0};
          }
          ++reach.run[reach.runs - 1].lanes;
          reach.steps[lane] = present - seen;
          reach.most = std::max(reach.most, present - seen);
        }
      }
    }
  }

  // Runs one head for `count` branches, each at its step now = seen + taken:
  //   r = min(now - j, max_distance)
  //   out = sum_j softmax(q . (k[j] + RK[r]) / sqrt(width)) * (v[j] + RV[r])
  // Steps j before `seen` come from the cache, and the rest from `own`. Only those within the
  // context count, and of the covariates only those before `split`. q, out and the new step's k and
  // v are [width][count].
  template <class Own>
  void attend(const Site& site, const Own& own, Index count, Rows q, Rows k, Rows v, Rows out) {
    const float scale = kLog2E / std::sqrt(static_cast<float>(width_));
    const History* placed = nullptr;
    for (Index t = 0; t < count; t += kLanes) {
      const Reach& reach = reaches_[site.source == kCovariates][t / kLanes];
      out_ = out.from_column(t);
      top_ = splat(kLowest);
      total_ = Vec{};
      clear(out_, width_, kLanes);
      for (Index f = 0; f < width_; ++f) store(q_[f], load(q[f] + t) * scale);
      const Index row = cached_row(layout_, site);
      for (Index r = 0; r < reach.runs; ++r) {
        const auto& [history, first, lanes] = reach.run[r];
        if (history.begin >= history.end) continue;
        // After the last history, the next head most likely reads the first.
        const float* next = r + 1 < reach.runs ? cached(reach.run[r + 1].history, row)
                                               : cached(reach.run[0].history, row + width_);
        if (!placed || *placed != history) place(history, cached(history, row), next);
        placed = &history;
        if (lanes > 1) {
          read_together(history, within(-first, lanes));
        } else {
          read_alone(history, first);
        }
      }
      read_own(own, {site, t, k.from_column(t), v.from_column(t)}, reach);
    }
  }

 private:
  // The steps from `begin` to `end` of a unit's cache, for a query at step `now`.
  struct History {
    Index unit, begin, end, now;
    bool operator==(const History&) const = default;
  };

  // What a vector of branches reads of a stream.
  struct Reach {
    struct {
      History history;
      Index first, lanes;
    } run[kLanes];
    Index runs;
    Ints steps;  // how many of its own each has, and the most of those
    Index most;
  };

  const float* cached(const History& history, Index row) const {
    return origins_.memory + (history.unit * layout_.cached() + row) * origins_.capacity;
  }

  // Adds the tables to a history's keys and values. Those around it in its vectors are finite.
  // It also starts to fetch the `next` ones, since a serving state's are seldom in any cache.
  CTFAST_KERNEL void place(const History history, const float* cached, const float* next) const {
    const Index stride = origins_.capacity, to_values = layout_.hidden * stride;
    for (Index j = history.begin / kLanes * kLanes; j < history.end; j += kLanes) {
      const Rows key_table = key_table_->at(history.now - j),
                 value_table = value_table_->at(history.now - j);
      for (Index f = 0; f < width_; ++f) {
        __builtin_prefetch(next + f * stride + j);
        __builtin_prefetch(next + to_values + f * stride + j);
        store(keys_.far[f] + j, load(cached + f * stride + j) + load(key_table[f]));
        store(values_.far[f] + j, load(cached + to_values + f * stride + j) + load(value_table[f]));
      }
    }
  }

  // Starts the softmax of some lanes.
  CTFAST_KERNEL void read_together(const History history, Ints lanes) {
    const Far keys{history.begin, history.end - history.begin, 0, 0};
    const Span rows{0, keys.size};
    const Rows scores = scores_, out = out_;
    Vec top = splat(kLowest), total{};
    keys.score(keys_, 0, rows, q_, [&](Index n, Vec s) {
      top = max(s, top);
      store(scores[n], s);
    });
    exponentials(scores, rows, top, [&](Index n, Vec weight) {
      total += weight;
      store(scores[n], only(lanes, weight));
    });
    keys.blend(values_, 0, rows, scores, out);
    top_ = lanes ? top : top_;
    total_ = lanes ? total : total_;
  }

  // Starts the softmax of one lane, with the history's keys across the lanes.
  CTFAST_KERNEL void read_alone(const History history, Index lane) {
    const Index first = history.begin / kLanes * kLanes;
    float* scores = scores_.data;
    Vec top = splat(kLowest), total{};
    for (Index j = first; j < history.end; j += kLanes) {
      Vec s{};
      for (Index f = 0; f < width_; ++f) s += q_[f][lane] * load(keys_.far[f] + j);
      s = within(j - history.begin, history.end - history.begin) ? s : splat(kHidden);
      top = max(s, top);
      store(scores + j, s);
    }
    top = across(top, [](Vec a, Vec b) { return max(a, b); });
    for (Index j = first; j < history.end; j += kLanes) {
      const Vec weight = exp2(load(scores + j) - top);
      total += weight;
      store(scores + j, weight);
    }
    std::fill_n(alone_, width_, 0.0f);
    add_row_sums(alone_, width_, history.end - first, [&](Index f, Index j) {
      return load(scores + first + j) * load(values_.far[f] + first + j);
    });
    for (Index f = 0; f < width_; ++f) out_[f][lane] = alone_[f];
    top_[lane] = top[0];
    total_[lane] = across(total, [](Vec a, Vec b) { return a + b; })[0];
  }

  // Goes on with the softmax over the branches' own steps, and finishes it.
  template <class Own>
  CTFAST_KERNEL void read_own(const Own& own, const Newest newest, const Reach& reach) {
    const Index width = width_, first = std::max<Index>(taken_ - layout_.context + 1, 0);
    const Rows q = q_, out = out_;
    Vec top = top_, total = total_;
    in_groups<kSteps>(
        reach.most,
        [&]<int Size>(Index step) {
          const float *kept[Size], *positions[Size];
          Vec s[Size + 1] = {};
          for (int n = 0; n < Size; ++n) {
            kept[n] = own.read(newest, step + n, reach.steps > std::int32_t(step + n), spare_[n]);
            positions[n] =
                origins_.weights + std::min(taken_ - step - n, layout_.max_distance) * width;
          }
          const Index keys = layout_.key_table, values = layout_.value_table;
          for (Index f = 0; f < width; ++f) {
            const Vec query = load(q[f]);
            for (int n = 0; n < Size; ++n)
              s[n] += query * (load(kept[n] + f * kLanes) + positions[n][keys + f]);
          }
          s[Size] = top;  // so that the factor by which the sums fade is one more weight
          for (int n = 0; n < Size; ++n) {
            s[n] = reach.steps > std::int32_t(step + n) ? s[n] : splat(kHidden);
            top = max(s[n], top);
          }
          for (Vec& x : s) x -= top;
          exp2(s);
          total *= s[Size];
          for (int n = 0; n < Size; ++n) total += s[n];
          for (Index f = 0; f < width; ++f) {
            Vec sum = load(out[f]) * s[Size];
            for (int n = 0; n < Size; ++n) {
              sum += s[n] * (load(kept[n] + (width + f) * kLanes) + positions[n][values + f]);
            }
            store(out[f], sum);
          }
        },
        first);
    const Vec inverse = only(total != 0.0f, 1.0f / total);
    for (Index f = 0; f < width; ++f) store(out[f], load(out[f]) * inverse);
  }

  const Origins& origins_;
  const Layout& layout_;
  Index width_;
  Source keys_, values_;
  Rows q_, spare_, scores_;
  float* alone_;
  // Of the tile at hand.
  Index taken_ = 0;
  const ReversedTable *key_table_ = nullptr, *value_table_ = nullptr;
  Reach reaches_[2][kTile / kLanes];  // for the other streams, and for the covariates
  // Of the vector of branches at hand.
  Rows out_{};
  Vec top_{}, total_{};
};

}  // namespace ctfast::CTFAST_VARIANT
