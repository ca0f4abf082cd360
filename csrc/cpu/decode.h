// Attention for the newest step of many branches, which fill the lanes. Neighbours with one history
// and origin read it together. For a branch that is alone in that, its keys fill the lanes instead.
#pragma once

#include "attention.h"
#include "trunk.h"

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

// One worker's scratch memory, and attention for one vector of branches at a time.
class alignas(64) Decoder {
 public:
  Decoder(Arena& arena, const AdvanceCall& call)
      : call_(call),
        width_(call.layout.head_width()),
        keys_(arena, width_, call.capacity),
        values_(arena, width_, call.capacity),
        q_(arena.rows(width_, kLanes)),
        own_(arena.rows(2 * width_, kLanes)),
        scores_(arena.rows(std::max<Index>(call.capacity, 1), kLanes)),
        alone_(arena.floats(width_)) {
    keys_.width = values_.width = width_;
  }

  // One head for `count` branches from `first`. q, and the new step's k and v, are [width][count].
  void attend(const ReversedTable& keys, const ReversedTable& values, const Site& site, Index first,
              Index count, Rows q, Rows k, Rows v, Rows out) {
    const Layout& layout = call_.layout;
    const float scale = kLog2E / std::sqrt(static_cast<float>(width_));
    row_ = ((site.layer * layout.streams + site.source) * layout.streams + site.reader) * 2 *
               layout.hidden +
           site.head * width_;
    covariates_ = site.source == kCovariates;
    for (Index t = 0; t < count; t += kLanes) {
      const Index branch = first + t, lanes = std::min(kLanes, count - t);
      out_ = out.from_column(t);
      top_ = splat(kLowest);
      total_ = Vec{};
      clear(out_, width_, kLanes);
      for (Index f = 0; f < width_; ++f) store(q_[f], load(q[f] + t) * scale);
      for (Index lane = 0, end; lane < lanes; lane = end) {
        const History history = history_of(branch + lane);
        for (end = lane + 1; end < lanes && history_of(branch + end) == history;) ++end;
        if (history.begin >= history.end) continue;
        place(history, keys, values);
        if (end - lane > 1) {
          read_together(history, within(-lane, end - lane));
        } else {
          read_alone(history, lane);
        }
      }
      read_own(branch, lanes, k.from_column(t), v.from_column(t));
      const Vec inverse = only(total_ != 0.0f, 1.0f / total_);
      for (Index f = 0; f < width_; ++f) store(out_[f], load(out_[f]) * inverse);
    }
  }

 private:
  // The steps from `begin` to `end` of a unit's cache, for a query at step `now`.
  struct History {
    Index unit, begin, end, now;
    bool operator==(const History&) const = default;
  };

  // How many steps of a branch, its history's included, the source stream has.
  Index present(Index branch) const {
    return covariates_ ? call_.split[branch] : call_.seen[branch] + call_.taken + 1;
  }

  History history_of(Index branch) const {
    const Index seen = call_.seen[branch], now = seen + call_.taken;
    return {call_.unit[branch], std::max<Index>(now - call_.layout.context + 1, 0),
            std::min(seen, present(branch)), now};
  }

  // Adds the tables to a history's keys and values. Those around it in its vectors are finite.
  CTFAST_KERNEL void place(const History history, const ReversedTable& keys,
                           const ReversedTable& values) const {
    const float* cached =
        call_.memory + (history.unit * call_.layout.cached() + row_) * call_.capacity;
    const Index stride = call_.capacity, to_values = call_.layout.hidden * stride;
    for (Index j = history.begin / kLanes * kLanes; j < history.end; j += kLanes) {
      const Rows key_table = keys.at(history.now - j), value_table = values.at(history.now - j);
      for (Index f = 0; f < width_; ++f) {
        store(keys_.far[f] + j, load(cached + f * stride + j) + load(key_table[f]));
        store(values_.far[f] + j, load(cached + to_values + f * stride + j) + load(value_table[f]));
      }
    }
  }

  // Starts the softmax of some lanes.
  CTFAST_KERNEL void read_together(const History history, Ints lanes) {
    const Far keys{history.begin, history.end - history.begin, 0, 0};
    const Rows scores = scores_, out = out_;
    Vec top = splat(kLowest), total{};
    score(keys, keys_, 0, keys.size, q_, [&](Index n, Vec s) {
      top = max(s, top);
      store(scores[n], s);
    });
    exponentials(scores, keys.size, top, [&](Index n, Vec weight) {
      total += weight;
      store(scores[n], weight);
    });
    blend(keys, values_, 0, keys.size, scores,
          [&](Index f, Vec x) { store(out[f], lanes ? x : load(out[f])); });
    top_ = lanes ? top : top_;
    total_ = lanes ? total : total_;
  }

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

  // Goes on with the softmax over the branches' own steps, of which k and v are the newest.
  CTFAST_KERNEL void read_own(Index first, Index lanes, Rows k, Rows v) {
    const Layout& layout = call_.layout;
    Ints steps{};
    Index most = 0;
    for (Index lane = 0; lane < lanes; ++lane) {
      steps[lane] = present(first + lane) - call_.seen[first + lane];
      most = std::max<Index>(most, steps[lane]);
    }
    for (Index step = most - 1; step >= 0 && call_.taken - step < layout.context; --step) {
      const Ints has = steps > static_cast<std::int32_t>(step);
      if (step < call_.taken) {
        k = own_;
        v = own_.from_row(width_);
        for (Index lane = 0; lane < kLanes; ++lane) {
          // A lane without this step gets a copy of some finite floats, and then weight 0.
          const float* from =
              has[lane] ? call_.own + ((first + lane) * call_.room + step) * layout.cached() + row_
                        : call_.weights;
          // Steps lie a page or so apart, where the processor does not look ahead by itself.
          const float* next = has[lane] && step ? from - layout.cached() : from;
          __builtin_prefetch(next);
          __builtin_prefetch(next + layout.hidden);
          for (Index f = 0; f < width_; ++f) {
            k[f][lane] = from[f];
            v[f][lane] = from[layout.hidden + f];
          }
        }
      }
      const Index row = std::min(call_.taken - step, layout.max_distance) * width_;
      const float *key_row = call_.weights + layout.key_table + row,
                  *value_row = call_.weights + layout.value_table + row;
      Vec s{};
      for (Index f = 0; f < width_; ++f) s += load(q_[f]) * (load(k[f]) + key_row[f]);
      s = has ? s : splat(kHidden);
      const Vec top = max(s, top_), fade = exp2(top_ - top), weight = exp2(s - top);
      for (Index f = 0; f < width_; ++f)
        store(out_[f], load(out_[f]) * fade + weight * (load(v[f]) + value_row[f]));
      top_ = top;
      total_ = total_ * fade + weight;
    }
  }

  const AdvanceCall& call_;
  Index width_;
  Source keys_, values_;
  Rows q_, own_, scores_;
  float* alone_;
  // Of the vector of branches at hand.
  Index row_ = 0;
  bool covariates_ = false;
  Rows out_{};
  Vec top_{}, total_{};
};

}  // namespace ctfast::CTFAST_VARIANT
