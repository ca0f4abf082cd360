// Bucketing and packing. ctfast/engine/backends/reference/ gives the same batches in NumPy.
#include "bucketing.h"

#include <algorithm>
#include <utility>

#include "hash.h"

namespace ctfast {
namespace {

// The numbers below `count`, by rising key.
template <class Key>
std::vector<std::int64_t> sorted_by(Index count, Key key) {
  std::vector<std::pair<std::int64_t, std::int64_t>> keyed(count);
  for (Index i = 0; i < count; ++i) keyed[i] = {key(i), i};
  std::ranges::sort(keyed);
  std::vector<std::int64_t> order(count);
  for (Index i = 0; i < count; ++i) order[i] = keyed[i].second;
  return order;
}

}  // namespace

Buckets bucket(std::span<const std::int64_t> lengths, Index batch_size, Index token_budget,
               std::uint32_t seed, std::uint32_t epoch) {
  // Each length is stretched by a random 0 to 4% before the sort. That changes who shares a batch
  // from epoch to epoch, and costs about 2% in padding.
  const Index count = std::ssize(lengths);
  const std::uint32_t stretch = hash(seed, epoch, 0), shuffle = hash(seed, epoch, 1);
  const auto by_length = sorted_by(count, [&](Index i) {
    return lengths[i] * ((25 << 24) + (absorb(stretch, static_cast<std::uint32_t>(i)) >> 8));
  });

  std::vector<Index> cuts;
  Index longest = 0;
  for (Index i = 0; i < count; ++i) {
    const Index length = lengths[by_length[i]], size = cuts.empty() ? 0 : i - cuts.back() + 1;
    longest = std::max(longest, length);
    if (cuts.empty() || size > batch_size || size * longest > token_budget) {
      cuts.push_back(i);
      longest = length;
    }
  }
  const auto batches = sorted_by(
      std::ssize(cuts), [&](Index i) { return absorb(shuffle, static_cast<std::uint32_t>(i)); });
  cuts.push_back(count);

  Buckets buckets{{}, {0}};
  buckets.order.reserve(count);
  for (Index batch : batches) {
    buckets.order.insert(buckets.order.end(), by_length.begin() + cuts[batch],
                         by_length.begin() + cuts[batch + 1]);
    buckets.bounds.push_back(std::ssize(buckets.order));
  }
  return buckets;
}

void pack(const float* rows, Index width, std::span<const std::int64_t> starts,
          std::span<const std::int64_t> lengths, Index steps, float* out) {
  for (Index b = 0; b < std::ssize(starts); ++b) {
    float* padding = std::copy_n(rows + starts[b] * width, lengths[b] * width, out);
    out += steps * width;
    std::fill(padding, out, 0.0f);
  }
}

}  // namespace ctfast
