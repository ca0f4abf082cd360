// One step of a rollout for many branches. Branches fill the lanes of the linear maps. In attention
// a branch's keys fill them, so neighbours need share neither a unit nor an origin.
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

// Keys `begin` to `end` of a matrix whose column 0 is `distance` steps before the query.
struct Segment {
  const float *k, *v;
  Index stride, begin, end, distance;

  Index first_vector() const { return begin < end ? begin / kLanes * kLanes : end; }
};

// One worker's attention for single queries.
class Decoder {
 public:
  Decoder(Arena& arena, const AdvanceCall& call)
      : call_(call),
        width_(call.layout.head_width()),
        own_k_(arena.rows(width_, stride_for(call.taken + 1))),
        own_v_(arena.rows(width_, stride_for(call.taken + 1))),
        scores_(arena.floats(call.capacity + call.taken + 1 + kLanes)),
        q_(arena.floats(width_)),
        out_(arena.floats(width_)) {}

  // One head for `count` branches from `first`. q and out are [width][count].
  void attend(const ReversedTable& keys, const ReversedTable& values, const Site& site, Index first,
              Index count, Rows q, Rows out) const {
    const Layout& layout = call_.layout;
    const Index d = layout.hidden, cached = layout.cached();
    const Index row =
        ((site.layer * layout.streams + site.source) * layout.streams + site.reader) * 2 * d +
        site.head * width_;
    const float scale = kLog2E / std::sqrt(static_cast<float>(width_));
    for (Rows x : {own_k_, own_v_}) clear(x, width_, call_.taken + 1);
    clear(out, width_, count);

    for (Index column = 0; column < count; ++column) {
      const Index branch = first + column, seen = call_.seen[branch], now = seen + call_.taken;
      const Index present =
          site.source == kCovariates ? std::min<Index>(call_.split[branch], now + 1) : now + 1;
      const Index oldest = std::max<Index>(now - layout.context + 1, 0);
      const float* memory = call_.memory + (call_.unit[branch] * cached + row) * call_.capacity;
      const Segment shared{memory, memory + d * call_.capacity, call_.capacity,
                           oldest, std::min(seen, present),     now};
      const Segment own{own_k_.data,    own_v_.data,
                        own_k_.stride,  std::max<Index>(oldest - seen, 0),
                        present - seen, call_.taken};
      for (Index j = own.begin; j < own.end; ++j) {
        const float* step = call_.own + (branch * call_.room + j) * cached + row;
        for (Index f = 0; f < width_; ++f) {
          own_k_[f][j] = step[f];
          own_v_[f][j] = step[d + f];
        }
      }
      for (Index f = 0; f < width_; ++f) q_[f] = q[f][column] * scale;
      query(keys, values, {shared, own});
      for (Index f = 0; f < width_; ++f) out[f][column] = out_[f];
    }
  }

 private:
  // From q_ to out_. Keys outside a segment but within its vectors are finite, and get weight 0.
  CTFAST_KERNEL void query(const ReversedTable& keys, const ReversedTable& values,
                           const std::array<Segment, 2>& segments) const {
    Vec top = splat(kLowest), total{};
    float* end = scores_;
    for (const Segment& part : segments) {
      for (Index j = part.first_vector(); j < part.end; j += kLanes, end += kLanes) {
        const Rows table = keys.at(part.distance - j);
        Vec s{};
        for (Index f = 0; f < width_; ++f)
          s += q_[f] * (load(part.k + f * part.stride + j) + load(table[f]));
        s = within(j - part.begin, part.end - part.begin) ? s : splat(kHidden);
        top = max(s, top);
        store(end, s);
      }
    }
    top = across(top, [](Vec a, Vec b) { return max(a, b); });
    for (float* s = scores_; s < end; s += kLanes) {
      const Vec weight = exp2(load(s) - top);
      total += weight;
      store(s, weight);
    }
    const float sum = across(total, [](Vec a, Vec b) { return a + b; })[0];

    std::fill_n(out_, width_, 0.0f);
    in_groups<4>(width_, [&]<int Size>(Index f) {
      Vec mixed[Size] = {};
      const float* weights = scores_;
      for (const Segment& part : segments) {
        for (Index j = part.first_vector(); j < part.end; j += kLanes, weights += kLanes) {
          const Rows table = values.at(part.distance - j);
          for (int k = 0; k < Size; ++k) {
            mixed[k] +=
                load(weights) * (load(part.v + (f + k) * part.stride + j) + load(table[f + k]));
          }
        }
      }
      add_sums(out_ + f, mixed, sum == 0 ? 0.0f : 1 / sum);
    });
  }

  const AdvanceCall& call_;
  Index width_;
  Rows own_k_, own_v_;
  float *scores_, *q_, *out_;
};

inline void advance(const AdvanceCall& call) {
  const Layout& layout = call.layout;
  // A register tile of branches for each task, or fewer where that gives more threads a task.
  const Index group = std::min(
      3 * kLanes, round_up(call.branches / call.threads + (call.branches < call.threads), kLanes));
  const Index groups = round_up(call.branches, group) / group;
  const Schedule schedule(groups, 1, call.threads);
  Scratch<ReversedTable> tables(2, layout);
  tables[0].fill(layout, call.weights + layout.key_table);
  tables[1].fill(layout, call.weights + layout.value_table);
  Scratch<Activations> activations(schedule.slots(), layout, group, false);
  Scratch<Decoder> decoders(call.threads, call);

  schedule.run([&](Index task, int slot, Team team) {
    const Activations& saved = activations[slot];
    const Index first = task * group, count = std::min(group, call.branches - first);
    const Index covariates = call.inputs[kCovariates] ? count : 0;
    const Pass pass{layout, call.weights, saved, {count, count, covariates}, {}, 0, team};
    auto has_covariates = [&](Index i) {
      return i < covariates && call.split[first + i] > call.seen[first + i] + call.taken;
    };
    for (Index i = 0; i < group; ++i) saved.has_covariates[i] = has_covariates(i);
    for (Index a = 0; a < layout.streams; ++a) {
      const Index width = layout.embed[a].inputs;
      to_columns(saved.inputs[a], width, pass.columns[a], [&](Index i) {
        return a != kCovariates || has_covariates(i) ? call.inputs[a] + (first + i) * width
                                                     : nullptr;
      });
    }
    const Index statics = layout.embed_static.inputs;
    to_columns(saved.statics, statics, count,
               [&](Index i) { return call.statics + call.unit[first + i] * statics; });

    auto attend = [&](const Site& site, int worker) {
      const Stream reader = saved.stream(site.layer, site.reader);
      const Index row = site.head * layout.head_width();
      decoders[worker].attend(tables[0], tables[1], site, first, pass.columns[site.reader],
                              reader.query(site.reader, site.source).from_row(row),
                              reader.out(site.source).from_row(row));
    };
    auto remember = [&](Index layer, Index a) {
      const Index rows = 2 * layout.streams * layout.hidden;
      const Rows from = saved.stream(layer, a).key(0);
      for (Index i = 0; i < pass.columns[a]; ++i) {
        float* step = call.own + ((first + i) * call.room + call.taken) * layout.cached();
        to_records(step + (layer * layout.streams + a) * rows, rows, 1, from.from_column(i));
      }
    };
    trunk_forward(pass, attend, remember);
    to_records(call.phi + first * layout.phi.outputs, layout.phi.outputs, count, saved.phi);
  });
}

}  // namespace ctfast::CTFAST_VARIANT
