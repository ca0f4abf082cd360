// Batches of sequences of similar length, and their packing into padded arrays.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "layout.h"

namespace ctfast {

// Batch b is order[bounds[b]] up to order[bounds[b + 1]].
struct Buckets {
  std::vector<std::int64_t> order, bounds;
};

// Uses every sequence once. A batch holds at most `batch_size` sequences and, padding included,
// at most `token_budget` steps; a sequence longer than the budget gets a batch to itself.
Buckets bucket(std::span<const std::int64_t> lengths, Index batch_size, Index token_budget,
               std::uint32_t seed, std::uint32_t epoch);

// out[b, t] = rows[starts[b] + t] for t < lengths[b], and 0 up to `steps`. Rows are `width` wide.
void pack(const float* rows, Index width, std::span<const std::int64_t> starts,
          std::span<const std::int64_t> lengths, Index steps, float* out);

}  // namespace ctfast
