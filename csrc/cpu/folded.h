// The first block projects a stream's embedding, which is itself linear in the stream's inputs.
// Where those are few, the two maps are folded into one, which is much cheaper both ways:
//   P (E x + e) + p = (P E) x + (P e + p), for E [hidden, inputs] and P [outputs, hidden].
#pragma once

#include <vector>

#include "simd.h"

namespace ctfast::CTFAST_VARIANT {

class Folded {
 public:
  Folded(const Layout& layout, const float* weights) : layout_(layout), weights_(weights) {
    for (Index a = 0; a < layout.streams; ++a) {
      if (!has(a)) continue;
      const Linear &embed = layout.embed[a], &project = layout.block(0, a).project;
      folded_[a].resize((embed.inputs + 1) * project.outputs);
      for (Index m = 0; m < project.outputs; ++m) {
        const float* row = weights + project.weight + m * layout.hidden;
        for (Index k = 0; k < embed.inputs; ++k) {
          folded_[a][m * embed.inputs + k] =
              dot(row, 1, weights + embed.weight + k, embed.inputs, layout.hidden);
        }
        folded_[a][map(a).bias + m] =
            weights[project.bias + m] + dot(row, 1, weights + embed.bias, 1, layout.hidden);
      }
    }
  }

  bool has(Index a) const { return 2 * layout_.embed[a].inputs <= layout_.hidden; }
  const float* weights(Index a) const { return folded_[a].data(); }
  Linear map(Index a) const {
    const Index outputs = layout_.block(0, a).project.outputs, inputs = layout_.embed[a].inputs;
    return {0, outputs * inputs, outputs, inputs};
  }

  // Where its gradient is summed: in the place of the projection's own.
  Linear gradient_map(Index a) const {
    Linear map = layout_.block(0, a).project;
    map.inputs = layout_.embed[a].inputs;
    return map;
  }

  // Turns those sums into the gradients of the two maps.
  void unfold(float* grads) const {
    for (Index a = 0; a < layout_.streams; ++a) {
      if (!has(a)) continue;
      const Linear &embed = layout_.embed[a], &project = layout_.block(0, a).project;
      const Index d = layout_.hidden, inputs = embed.inputs, outputs = project.outputs;
      const std::vector<float> sums(grads + project.weight,
                                    grads + project.weight + outputs * inputs);
      const float* bias_sums = grads + project.bias;
      for (Index f = 0; f < d; ++f) {
        const float* column = weights_ + project.weight + f;
        for (Index k = 0; k < inputs; ++k) {
          grads[embed.weight + f * inputs + k] += dot(column, d, &sums[k], inputs, outputs);
        }
        grads[embed.bias + f] += dot(column, d, bias_sums, 1, outputs);
        for (Index m = 0; m < outputs; ++m) {
          grads[project.weight + m * d + f] =
              bias_sums[m] * weights_[embed.bias + f] +
              dot(&sums[m * inputs], 1, weights_ + embed.weight + f * inputs, 1, inputs);
        }
      }
    }
  }

 private:
  static float dot(const float* a, Index a_step, const float* b, Index b_step, Index count) {
    float sum = 0;
    for (Index i = 0; i < count; ++i) sum += a[i * a_step] * b[i * b_step];
    return sum;
  }

  const Layout& layout_;
  const float* weights_;
  std::array<std::vector<float>, kMaxStreams> folded_;
};

}  // namespace ctfast::CTFAST_VARIANT
