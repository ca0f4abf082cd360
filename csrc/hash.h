// The counter-based hash behind dropout and shuffling. Mirrors ctfast/base/hashing.py.
#pragma once

#include <cstdint>

namespace ctfast {

// Folds `value` into `state`, with MurmurHash3's finaliser. Words are uint32_t, or vectors of it.
template <class State, class Value>
[[gnu::always_inline]] inline auto absorb(State state, Value value) {
  auto x = (value ^ state) + 0x9e3779b9u;
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

template <class... Counters>
inline std::uint32_t hash(Counters... counters) {
  std::uint32_t state = 0;
  ((state = absorb(state, static_cast<std::uint32_t>(counters))), ...);
  return state;
}

}  // namespace ctfast
