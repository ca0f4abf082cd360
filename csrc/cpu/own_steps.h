// Three ways to keep the keys and values of the steps that branches have taken themselves.
//
// Each keeps the newest step of a stream with keep(), and gives one head's step for a vector of
// branches with read(): its keys and then its values, as rows of kLanes floats.
#pragma once

#include "trunk.h"

namespace ctfast::CTFAST_VARIANT {

// Where a head's keys begin among the floats that a step leaves in a cache.
inline Index cached_row(const Layout& layout, const Site& site) {
  const Index pair = (site.layer * layout.streams + site.source) * layout.streams + site.reader;
  return pair * 2 * layout.hidden + site.head * layout.head_width();
}

// One head at the newest step, for the vector of branches from `first`.
struct Newest {
  Site site;
  Index first;
  Rows k, v;
};

// A record for each branch and step, at record(branch, step). So branches can fork.
template <class Record>
struct OwnRecords {
  void keep(Index layer, Index a, Rows from, Index count) const {
    const Index rows = 2 * layout.streams * layout.hidden;
    for (Index i = 0; i < count; ++i) {
      to_records(record(i, taken) + (layer * layout.streams + a) * rows, rows, 1,
                 from.from_column(i));
    }
  }

  // Only the lanes that `have` the step are read. The others get 0.
  const float* read(const Newest& newest, Index step, Ints have, float* spare) const {
    const Index width = layout.head_width(), row = cached_row(layout, newest.site);
    const Rows k{spare, kLanes}, v = k.from_row(width);
    for (Index f = 0; f < width; ++f) {
      store(k[f], step == taken ? load(newest.k[f]) : Vec{});
      store(v[f], step == taken ? load(newest.v[f]) : Vec{});
    }
    for (Index lane = 0; step < taken && lane < kLanes; ++lane) {
      if (!have[lane]) continue;
      const float* from = record(newest.first + lane, step) + row;
      // The next head's are wanted soon, and the processor does not look ahead across records.
      __builtin_prefetch(from + 2 * layout.hidden);
      __builtin_prefetch(from + 3 * layout.hidden);
      for (Index f = 0; f < width; ++f) {
        k[f][lane] = from[f];
        v[f][lane] = from[layout.hidden + f];
      }
    }
    return spare;
  }

  const Layout& layout;
  Index taken;
  Record record;
};

// The histories' own memory, for branches that take one step and each have a row of it. A head's
// step is written as it is read, while that part of the memory is in cache.
struct OwnMemory {
  void keep(Index, Index, Rows, Index) const {}

  const float* read(const Newest& newest, Index, Ints have, float* spare) const {
    const Index width = layout.head_width(), row = cached_row(layout, newest.site);
    const Rows k{spare, kLanes}, v = k.from_row(width);
    copy(k, newest.k, width, kLanes);
    copy(v, newest.v, width, kLanes);
    for (Index lane = 0, i = newest.first; lane < kLanes; ++lane, ++i) {
      if (!have[lane]) continue;
      const Rows to{memory + (unit[i] * layout.cached() + row) * capacity + seen[i], capacity};
      for (Index f = 0; f < width; ++f) {
        *to[f] = k[f][lane];
        *to[layout.hidden + f] = v[f][lane];
      }
    }
    return spare;
  }

  const Layout& layout;
  float* memory;
  Index capacity;
  const std::int64_t *unit, *seen;
};

// Whole vectors of branches, as [vectors, heads of all attentions, room, k or v, width, lanes].
// Attention then streams through them.
struct OwnLanes {
  static Index floats(const Layout& layout, Index branches, Index room) {
    return round_up(branches, kLanes) * layout.cached() * room;
  }
  OwnLanes from_branch(Index first) const {
    return {layout, taken, room, data + floats(layout, first, room)};
  }

  void keep(Index layer, Index a, Rows from, Index count) const {
    const Index width = layout.head_width();
    for (Index first = 0; first < count; first += kLanes) {
      for (Index reader = 0; reader < layout.streams; ++reader) {
        for (Index head = 0; head < layout.heads; ++head) {
          const Rows k = from.from_row(2 * reader * layout.hidden + head * width);
          const Rows to{at({layer, reader, a, head}, first, taken), kLanes};
          for (Index f = 0; f < width; ++f) {
            store(to[f], load(k[f] + first));
            store(to[width + f], load(k[layout.hidden + f] + first));
          }
        }
      }
    }
  }

  const float* read(const Newest& newest, Index step, Ints, float*) const {
    return at(newest.site, newest.first, step);
  }

  // Gives one branch another's steps, through the newest.
  void copy(Index to, Index from) const {
    auto lane = [&](Index branch) {
      return from_branch(branch / kLanes * kLanes).data + branch % kLanes;
    };
    const Index step = 2 * layout.head_width() * kLanes;
    float *target = lane(to), *source = lane(from);
    for (Index head = 0; head < floats(layout, 1, room); head += room * step) {
      for (Index i = head; i < head + (taken + 1) * step; i += kLanes) target[i] = source[i];
    }
  }

  float* at(const Site& site, Index first, Index step) const {
    const Index pair = (site.layer * layout.streams + site.source) * layout.streams + site.reader;
    const Index head = pair * layout.heads + site.head;
    return from_branch(first).data + (head * room + step) * 2 * layout.head_width() * kLanes;
  }

  const Layout& layout;
  Index taken, room;
  float* data;
};

}  // namespace ctfast::CTFAST_VARIANT
