// Which steps of a batch the columns of a matrix hold. A long sequence fills the lanes with its own
// steps. Short ones lie abreast: each has a lane, and a vector holds one step of them all.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "simd.h"

namespace ctfast::CTFAST_VARIANT {

// The first `counts` steps of the lanes' sequences, in arrays of [batch, steps, width].
struct Records {
  // Those of one sequence, along the lanes.
  static Records along(Index sequence, Index steps, Index count) {
    return {Ints{} + static_cast<std::int32_t>(sequence),
            counting(0),
            Ints{} + static_cast<std::int32_t>(count),
            kLanes,
            steps,
            count};
  }

  bool abreast() const { return pace == 1; }
  // The steps in the vector at that column, and which of them are real.
  Ints times(Index column) const {
    return first + static_cast<std::int32_t>(column / kLanes * pace);
  }
  Ints present(Index column) const { return times(column) < counts; }
  // The column of the same sequence's next step.
  Index next(Index column) const { return column + kLanes / pace; }

  // A column's index into [batch, steps], or -1 if it is padding.
  Index operator[](Index column) const {
    const Index lane = column % kLanes, t = first[lane] + column / kLanes * pace;
    return t < counts[lane] ? sequences[lane] * steps + t : -1;
  }

  // Fills `width` rows from an array, and the padding with 0.
  void read(Rows to, const float* array, Index width) const {
    to_columns(to, width, columns, [&](Index column) {
      const Index index = (*this)[column];
      return index < 0 ? nullptr : array + index * width;
    });
  }

  void write(float* array, Index width, Rows from) const {
    to_records(width, columns, from, [&](Index column) {
      const Index index = (*this)[column];
      return index < 0 ? nullptr : array + index * width;
    });
  }

  Ints sequences, first, counts;  // for each lane
  Index pace;                     // steps from one vector to the next
  Index steps, columns;
};

// The sequences that go through the trunk together: their steps, and those with covariates.
struct Group {
  Records all, covered;
};

// Deals a batch into groups, by its lengths alone.
class Groups {
 public:
  // Abreast, a group's activations are kLanes times as many, and leave the cache past this length.
  static constexpr Index kShort = std::min<Index>(512 / kLanes, 64);

  Groups(const StackCall& call, bool may_be_abreast) : call_(call) {
    for (Index b = 0; b < call.batch; ++b) {
      if (call.lengths[b]) order_.push_back(b);
      columns = std::max<Index>(columns, call.lengths[b]);
    }
    count = std::ssize(order_);
    if (!may_be_abreast || columns > kShort) return;

    auto by_length = [&](Index b) { return std::pair{call.lengths[b], call.splits[b]}; };
    std::ranges::stable_sort(order_, std::greater{}, by_length);
    Index along = 0, abreast = 0;
    for (Index i = 0; i < count; ++i) {
      along += round_up(call.lengths[order_[i]], kLanes);
      if (i % kLanes == 0) abreast += call.lengths[order_[i]] * kLanes;
    }
    // Attention abreast wastes no lane on the future, which is worth a little padding.
    if (!(abreast_ = 4 * abreast <= 5 * along)) return;
    count = round_up(count, kLanes) / kLanes;
    columns *= kLanes;
  }

  Group operator[](Index group) const {
    const bool covariates = call_.layout.streams > kCovariates;
    if (!abreast_) {
      const Index b = order_[group];
      return {Records::along(b, call_.steps, call_.lengths[b]),
              Records::along(b, call_.steps, covariates ? call_.splits[b] : 0)};
    }
    Records all{
        .sequences = {}, .first = {}, .counts = {}, .pace = 1, .steps = call_.steps, .columns = 0};
    Records covered = all;
    for (Index lane = 0; lane < kLanes && group * kLanes + lane < std::ssize(order_); ++lane) {
      const Index b = order_[group * kLanes + lane];
      place(all, lane, b, call_.lengths[b]);
      place(covered, lane, b, covariates ? call_.splits[b] : 0);
    }
    return {all, covered};
  }

  bool abreast() const { return abreast_; }

  Index count = 0;
  Index columns = 0;  // of the widest group

 private:
  static void place(Records& records, Index lane, Index sequence, Index count) {
    records.sequences[lane] = static_cast<std::int32_t>(sequence);
    records.counts[lane] = static_cast<std::int32_t>(count);
    records.columns = std::max(records.columns, count * kLanes);
  }

  const StackCall& call_;
  std::vector<Index> order_;  // of the sequences that have steps
  bool abreast_ = false;
};

}  // namespace ctfast::CTFAST_VARIANT
