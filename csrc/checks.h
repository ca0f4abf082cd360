// Checks on the arrays that come from Python. A wrong one raises here and never reaches a kernel.
#pragma once

#include <pybind11/numpy.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>

#include "layout.h"

namespace ctfast {

using Array = pybind11::array;
using Shape = std::initializer_list<Index>;

constexpr Index kAny = -1;
constexpr Index kMostSteps = 1 << 30;  // kernels count steps in 32-bit lanes

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Sizes>
std::string spell(const Sizes& sizes) {
  std::string text;
  for (Index size : sizes)
    text += (text.empty() ? "" : ", ") + (size == kAny ? "any" : std::to_string(size));
  return "[" + text + "]";
}

template <class Element = float>
const Element* input(const char* name, const Array& array, Shape shape) {
  if (!pybind11::array_t<Element, Array::c_style>::check_(array) ||
      reinterpret_cast<std::uintptr_t>(array.data()) % alignof(Element) != 0) {
    throw std::invalid_argument(std::string(name) + " must be a contiguous array of " +
                                std::string(pybind11::str(pybind11::dtype::of<Element>())));
  }
  const std::span<const Index> found(array.shape(), array.ndim());
  if (!std::ranges::equal(shape, found,
                          [](Index want, Index got) { return want == kAny || want == got; })) {
    throw std::invalid_argument(std::string(name) + " must have the shape " + spell(shape) +
                                ", not " + spell(found));
  }
  return static_cast<const Element*>(array.data());
}

template <class Element = float>
Element* output(const char* name, Array array, Shape shape) {
  input<Element>(name, array, shape);
  return static_cast<Element*>(array.mutable_data());
}

inline int checked_threads(int threads) {
  require(threads >= 1 && threads <= 4096, "threads must be from 1 to 4096");
  return threads;
}

// `size` integers, the i-th from 0 to most(i).
template <class Most>
const std::int64_t* counts(const char* name, const Array& array, Index size, Most most) {
  const std::int64_t* values = input<std::int64_t>(name, array, {size});
  for (Index i = 0; i < array.size(); ++i) {
    if (values[i] < 0 || values[i] > most(i)) {
      throw std::invalid_argument(std::string(name) + "[" + std::to_string(i) +
                                  "] must be from 0 to " + std::to_string(most(i)) + ", not " +
                                  std::to_string(values[i]));
    }
  }
  return values;
}

inline const std::int64_t* counts(const char* name, const Array& array, Index size, Index most) {
  return counts(name, array, size, [=](Index) { return most; });
}

}  // namespace ctfast
