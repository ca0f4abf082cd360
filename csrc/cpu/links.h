// A walk along the chain for a tile of columns, and a draw from each link.
// See ctfast/engine/nn/joint.py.
#pragma once

#include "../hash.h"
#include "linear.h"

namespace ctfast::CTFAST_VARIANT {

// The chain's hidden layer, and the same after its ReLU, which a link's results read.
struct Walk {
  // hidden = W context + b.  context: [width][count], hidden: [kHidden][count].
  void start(const float* weights, const Chain& chain, Rows context, Index count) const {
    linear_forward(weights, chain.context, context, hidden, count,
                   [to = active](Index f, Index t, Vec x) {
                     store(to[f] + t, max(Vec{}, x));
                     return x;
                   });
  }

  // Moves on from a link, whose value gives these inputs, [width][count]: hidden += W_in inputs.
  void settle(const float* weights, const Link& link, Rows inputs, Index count) const {
    product(weights + link.in, link.width, 1, Chain::kHidden, link.width, inputs, count,
            [*this](Index f, Index t, Vec x) {
              x += load(hidden[f] + t);
              store(hidden[f] + t, x);
              store(active[f] + t, max(Vec{}, x));
            });
  }

  Rows hidden, active;
};

// The number of a class, by the inverse of its distribution. The logits are overwritten.
inline Vec pick(Rows logits, Index classes, Vec uniform) {
  Vec top = load(logits[0]), below{}, picked{};
  for (Index k = 1; k < classes; ++k) top = max(top, load(logits[k]));
  for (Index k = 0; k < classes; ++k) {
    below += exp2((load(logits[k]) - top) * kLog2E);
    store(logits[k], below);
  }
  for (Index k = 0; k + 1 < classes; ++k)
    picked += only(load(logits[k]) < uniform * below, splat(1));
  return picked;
}

struct Sample {
  Vec value;  // a number, or that of a class
  Ints present;
};

// Samples one vector of draws from `out`, the results of the link with that `index`. It is present
// with probability sigmoid(gate). A class is drawn from softmax(logits). For a number that picks a
// component c, and value = shift[c] + slope[c] * anchor + (softplus(raw[c]) + kNarrowest) * normal.
inline Sample sample(const float* weights, const Link& link, Index index, Rows out, Bits keys,
                     Vec anchor) {
  auto uniform = [&](Index k) {
    const Bits word = absorb(static_cast<std::uint32_t>(4 * index + k), keys);
    return (__builtin_convertvector(Ints(word >> 9), Vec) + 0.5f) * 0x1p-23f;
  };
  const Ints present = link.gated ? sigmoid(load(out[0])) > uniform(0) : ~Ints{};
  out = out.from_row(link.gated);
  if (link.classes) return {pick(out, link.classes, uniform(1)), present};

  const Vec picked = pick(out, Chain::kComponents, uniform(1));
  Vec mean{}, spread{};
  for (Index k = 0; k < Chain::kComponents; ++k) {
    const Vec own = load(out[Chain::kComponents + k]) + weights[link.slopes + k] * anchor;
    mean = picked == float(k) ? own : mean;
    spread = picked == float(k) ? load(out[2 * Chain::kComponents + k]) : spread;
  }
  const Vec normal = sqrt(-2 * kLn2 * log2(uniform(2))) * cos_of_turns(uniform(3));
  return {mean + (softplus(spread) + Chain::kNarrowest) * normal, present};
}

}  // namespace ctfast::CTFAST_VARIANT
