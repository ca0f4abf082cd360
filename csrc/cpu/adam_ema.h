// One update of Adam, with PyTorch's defaults, and of the weights' moving average, in one pass.
#pragma once

#include <cmath>

#include "team.h"

namespace ctfast::CTFAST_VARIANT {

// Makes update number t in place. All arrays are [size].
//   mean = 0.9 mean + 0.1 grad
//   square = 0.999 square + 0.001 grad^2
//   weights -= rate * mean / (1 - 0.9^t) / (sqrt(square / (1 - 0.999^t)) + 1e-8)
//   average += (1 - decay) * (weights - average)
inline void adam_ema(const AdamCall& call) {
  constexpr double kMeanDecay = 0.9, kSquareDecay = 0.999;
  constexpr Index kSlice = 1 << 15;  // enough work to be worth a thread
  const float step = call.rate / (1 - std::pow(kMeanDecay, call.update));
  const float unbias = 1 / std::sqrt(1 - std::pow(kSquareDecay, call.update));
  const float pull = 1 - call.decay;

  Schedule(round_up(call.size, kSlice) / kSlice, 1, call.threads).run([=](Index slice, int, Team) {
    float *weights = call.weights, *means = call.mean, *squares = call.square,
          *averages = call.average;
    const float* grads = call.grad;
    const Index end = std::min((slice + 1) * kSlice, call.size);
#ifdef _OPENMP
#pragma omp simd
#endif
    for (Index i = slice * kSlice; i < end; ++i) {
      const float grad = grads[i];
      const float mean = means[i] + float(1 - kMeanDecay) * (grad - means[i]);
      const float square = float(kSquareDecay) * squares[i] + float(1 - kSquareDecay) * grad * grad;
      const float weight = weights[i] - step * mean / (std::sqrt(square) * unbias + 1e-8f);
      means[i] = mean;
      squares[i] = square;
      weights[i] = weight;
      averages[i] += pull * (weight - averages[i]);
    }
  });
}

}  // namespace ctfast::CTFAST_VARIANT
