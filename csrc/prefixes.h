// Finds the futures that begin alike, so that a common beginning is computed once.
#pragma once

#include <initializer_list>
#include <vector>

#include "layout.h"

namespace ctfast {

// An array with the same number of bytes for each future, or for each of its steps.
struct Field {
  template <class Element>
  Field(const Element* data, Index width)
      : data(reinterpret_cast<const char*>(data)), bytes(width * sizeof(Element)) {}

  const char* data;
  Index bytes;
};

struct Prefixes {
  static constexpr Index kOtherOrigin = -1;

  // Futures are alike for as long as their `origin` and their `steps` have the same bytes.
  Prefixes(Index futures, Index horizon, std::initializer_list<Field> origin,
           std::initializer_list<Field> steps);

  std::vector<Index> order;   // the futures, with those that are most alike side by side
  std::vector<Index> shared;  // the steps that each of those shares with the one before it
};

}  // namespace ctfast
