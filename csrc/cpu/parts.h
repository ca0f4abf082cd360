// Sums over a batch in a fixed order. Its items are dealt into parts that depend on the shapes
// alone, never on the threads. Each part has its own sums, and in it each head those of the tables.
#pragma once

#include "team.h"

namespace ctfast::CTFAST_VARIANT {

class Parts {
  static constexpr Index kMostFloats = 1 << 26;

  // A part is the most that one thread takes. Large sums are slow to clear and add, so they get
  // fewer.
  static Index most_parts(Index floats) {
    return std::min(floats <= 1 << 16 ? Index{64} : 32, kMostFloats / std::max<Index>(floats, 1));
  }

  const Index items_;
  const int threads_;
  const Layout* layout_;
  const Index sites_, tables_, own_, trunk_, stride_;

 public:
  // A part holds `own` floats for the caller and, with a `layout`, the trunk's gradient.
  Parts(Index items, int threads, const Layout* layout, Index own)
      : items_(items),
        threads_(threads),
        layout_(layout),
        sites_(layout ? layout->streams * layout->streams * layout->heads : 0),
        tables_(layout ? 2 * layout->table_size() : 0),
        own_(round_up(own, kMaxLanes)),
        trunk_(layout ? layout->size : 0),
        stride_(round_up(own_ + trunk_ + sites_ * tables_, kMaxLanes)),
        count(std::max<Index>(1, std::min(items, most_parts(stride_)))),
        buffer_(count * stride_) {}

  float* own(Index part) const { return buffer_.data() + part * stride_; }
  float* trunk(Index part) const { return own(part) + own_; }
  // The key table's gradient, then the value table's, as they lie in the flat buffer.
  float* tables(Index part, Index site) const { return trunk(part) + trunk_ + site * tables_; }

  // Starts a part's sums at 0, and calls body(item) for each of its items.
  template <class Body>
  void each_item(Index part, Body body) const {
    std::fill_n(own(part), stride_, 0.0f);
    for (Index b = part; b < items_; b += count) body(b);
    for (Index site = 0; site < sites_; ++site) {
      float* to = trunk(part) + layout_->key_table;
      for (Index i = 0; i < tables_; ++i) to[i] += tables(part, site)[i];
    }
  }

  // Adds up `size` floats over the parts. `first` is their place in part 0.
  void total(const float* first, Index size, float* to) const {
    constexpr Index kSlice = 1024;
    Team{threads_}.each(round_up(size, kSlice) / kSlice, [&](Index slice, int) {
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
