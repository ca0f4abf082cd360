// Sums over a batch in a fixed order. Sequences are dealt into parts that depend on the shapes
// alone, never on the threads. Each part has its own sums, and in it each head those of the tables.
#pragma once

#include "team.h"

namespace ctfast::CTFAST_VARIANT {

class Parts {
  static constexpr Index kMostParts = 32, kMostFloats = 1 << 26;

  const StackCall& call_;
  const Index sites_, tables_, own_, trunk_, stride_;

 public:
  // A part holds `own` floats for the caller and, if `with_trunk`, the trunk's gradient.
  Parts(const StackCall& call, bool with_trunk, Index own)
      : call_(call),
        sites_(with_trunk ? call.layout.streams * call.layout.streams * call.layout.heads : 0),
        tables_(2 * call.layout.table_size()),
        own_(round_up(own, kMaxLanes)),
        trunk_(with_trunk ? call.layout.size : 0),
        stride_(round_up(own_ + trunk_ + sites_ * tables_, kMaxLanes)),
        count(std::max<Index>(
            1, std::min({call.batch, kMostParts, kMostFloats / std::max<Index>(stride_, 1)}))),
        buffer_(count * stride_) {}

  float* own(Index part) const { return buffer_.data() + part * stride_; }
  float* trunk(Index part) const { return own(part) + own_; }
  // The key table's gradient, then the value table's, as they lie in the flat buffer.
  float* tables(Index part, Index site) const { return trunk(part) + trunk_ + site * tables_; }

  // Starts a part's sums at 0, and calls body(sequence) for each of its sequences.
  template <class Body>
  void each_sequence(Index part, Body body) const {
    std::fill_n(own(part), stride_, 0.0f);
    for (Index b = part; b < call_.batch; b += count) body(b);
    for (Index site = 0; site < sites_; ++site) {
      float* to = trunk(part) + call_.layout.key_table;
      for (Index i = 0; i < tables_; ++i) to[i] += tables(part, site)[i];
    }
  }

  // Adds up `size` floats over the parts. `first` is their place in part 0.
  void total(const float* first, Index size, float* to) const {
    constexpr Index kSlice = 4096;
    Team{call_.threads}.each(round_up(size, kSlice) / kSlice, [&](Index slice, int) {
      const Index begin = slice * kSlice, end = std::min(begin + kSlice, size);
      std::copy(first + begin, first + end, to + begin);
      for (Index part = 1; part < count; ++part) {
        for (Index i = begin; i < end; ++i) to[i] += first[part * stride_ + i];
      }
    });
  }

  const Index count;

 private:
  const Buffer buffer_;
};

}  // namespace ctfast::CTFAST_VARIANT
