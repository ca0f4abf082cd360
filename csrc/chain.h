// Where the weights of G-computation's chain lie. ctfast/engine/nn/joint.py defines it.
#pragma once

#include <stdexcept>
#include <tuple>
#include <vector>

#include "layout.h"

namespace ctfast {

struct Link {
  Index width, classes;  // of the inputs that it gives the later links; and 0 for a number
  bool gated, rounded;
  Linear out;
  Index in, slopes;        // its [hidden, width] weights, and those of its anchor
  Index first_input, top;  // among all links' inputs; and among the rounded ones
};

struct Chain {
  static constexpr Index kHidden = 48, kComponents = 3;
  static constexpr float kNarrowest = 0.03f;

  // Each link's width and classes, and whether it is gated and rounded.
  Chain(Index seen, const std::vector<std::tuple<Index, Index, bool, bool>>& described) {
    auto check = [](Index count, Index least) {
      if (count < least || count > 1 << 20) throw std::invalid_argument("a chain's size is wrong");
    };
    check(seen, 1);
    check(std::ssize(described), 1);
    context = next(kHidden, seen);
    for (const auto& [width, classes, gated, rounded] : described) {
      check(width, 1);
      check(classes, 0);
      const Linear out = next(gated + (classes ? classes : 3 * kComponents), kHidden);
      links.push_back({width, classes, gated, rounded, out, size, 0, inputs, tops});
      size += kHidden * width;
      inputs += width;
      tops += rounded;
      outputs += out.outputs;
    }
    for (Link& link : links) {
      link.slopes = size;
      size += kComponents;
    }
  }

  Index size = 0, inputs = 0, outputs = 0, tops = 0;  // of all links
  Linear context;
  std::vector<Link> links;

 private:
  Linear next(Index rows, Index columns) {
    const Linear map{size, size + rows * columns, rows, columns};
    size = map.bias + rows;
    return map;
  }
};

}  // namespace ctfast
