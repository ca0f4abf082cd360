// Dropout masks from a hash of (seed, step, site, sequence, head, i, j). Mirrors
// ctfast/base/hashing.py.
#pragma once

#include <cmath>

#include "../buffers.h"
#include "../hash.h"
#include "records.h"

namespace ctfast::CTFAST_VARIANT {

// Row i and column j are hashed apart, to odd words. A cell costs their product and a comparison.
struct Dropout {
  bool on = false;
  float scale = 1.0f;  // of what is kept
  std::int32_t threshold = INT32_MIN;
  Bits state = {};  // for each lane
  Ints first = counting(0);
  Index pace = kLanes;             // these two place the steps, as in Records
  const float* columns = nullptr;  // the bits of each column's hash, from column -kLanes

  // Narrows the state by the next counter: the site, then the sequences, then the head.
  Dropout at(Index counter) const {
    Dropout narrowed = *this;
    narrowed.state = absorb(state, static_cast<std::uint32_t>(counter));
    return narrowed;
  }

  Dropout at(const Records& records) const {
    Dropout narrowed = *this;
    narrowed.state = absorb(state, Bits(records.sequences));
    narrowed.first = records.first;
    narrowed.pace = records.pace;
    return narrowed;
  }

  // The hashes of the steps in the vector at that column.
  Bits rows_from(Index column) const {
    return absorb(state, Bits(first + static_cast<std::int32_t>(column / kLanes * pace))) | 1u;
  }
  Bits columns_from(Index j) const { return Bits(load(columns + j)); }
  Bits column(Index j) const { return Bits{} + std::bit_cast<std::uint32_t>(columns[j]); }
  Ints keeps(Bits rows, Bits columns) const { return Ints(rows * columns) >= threshold; }
};

// The dropout of one call, and the table of column hashes that it points to.
class Masks {
 public:
  Masks(const Noise& noise, Index columns) : table_(round_up(columns, kLanes) + kLanes) {
    if (noise.rate == 0) return;
    for (Index j = -kLanes; j < columns; j += kLanes) {
      store(table_.data() + kLanes + j, Vec(absorb(0x5bd1e995u, Bits(counting(j))) | 1u));
    }
    dropout = {.on = true,
               .scale = static_cast<float>(1 / (1 - noise.rate)),
               .threshold = static_cast<std::int32_t>(std::floor(noise.rate * 0x1p32) - 0x1p31),
               .state = Bits{} + hash(noise.seed, noise.step),
               .columns = table_.data() + kLanes};
  }

  Dropout dropout;

 private:
  Buffer table_;
};

// Drops features in place: a kept cell is multiplied by the scale, and the others become 0.
// x is [features][columns], and its first column is the sequences' column `first`.
inline void drop(const Dropout& whole, Rows x, Index features, Index first, Index columns) {
  if (!whole.on) return;
  const Dropout dropout = whole;
  for (Index t = 0; t < columns; t += kLanes) {
    const Bits steps = dropout.rows_from(first + t);
    for (Index f = 0; f < features; ++f) {
      store(x[f] + t,
            only(dropout.keeps(steps, dropout.column(f)), load(x[f] + t) * dropout.scale));
    }
  }
}

}  // namespace ctfast::CTFAST_VARIANT
