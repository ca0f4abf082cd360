// Norm(a + b) = weight * (x - mean) / (unbiased standard deviation + 1e-6) + bias, and its
// backward.
#pragma once

#include "linear.h"

namespace ctfast::CTFAST_VARIANT {

// The statistics of x = a + b over the features, for a few vectors of columns at once, which hides
// the latency of the sums. They are cheaper to compute again than to save.
template <int Vectors>
struct Moments {
  Vec mean[Vectors] = {}, deviation[Vectors] = {}, inverse[Vectors];
  Rows a, b;

  Moments(Rows a, Rows b, Index width) : a(a), b(b) {
    for (Index f = 0; f < width; ++f) {
      for (int j = 0; j < Vectors; ++j) mean[j] += x(f, j);
    }
    for (int j = 0; j < Vectors; ++j) mean[j] /= static_cast<float>(width);
    for (Index f = 0; f < width; ++f) {
      for (int j = 0; j < Vectors; ++j) deviation[j] += (x(f, j) - mean[j]) * (x(f, j) - mean[j]);
    }
    for (int j = 0; j < Vectors; ++j) {
      deviation[j] = sqrt(deviation[j] / static_cast<float>(width - 1));
      inverse[j] = 1.0f / (deviation[j] + 1e-6f);
    }
  }

  Vec x(Index f, int j) const { return load(a[f] + j * kLanes) + load(b[f] + j * kLanes); }
  Vec standard(Index f, int j) const { return (x(f, j) - mean[j]) * inverse[j]; }
};

// y = then(row, column, Norm(a + b)).  All are [width][columns].
template <class Then = Unchanged>
CTFAST_KERNEL void norm_forward(const float* weights, const Norm norm, Index width, Rows a, Rows b,
                                Rows y, Index columns, Then then = {}) {
  in_groups<3>(round_up(columns, kLanes) / kLanes, [&]<int Vectors>(Index vector) {
    const Index first = vector * kLanes;
    const Moments<Vectors> moments(a.from_column(first), b.from_column(first), width);
    for (Index f = 0; f < width; ++f) {
      const float weight = weights[norm.weight + f], bias = weights[norm.bias + f];
      for (int j = 0; j < Vectors; ++j) {
        const Index t = first + j * kLanes;
        store(y[f] + t, then(f, t, moments.standard(f, j) * weight + bias));
      }
    }
  });
}

// Writes dx, the gradient of both a and b, and adds to the gradients of weight and bias. With
// standard = (x - mean) / (std + 1e-6) and g = dy * weight:
//   dx = (g - mean(g)) / (std + 1e-6) - standard * (g . standard) / ((width - 1) * std)
//   dweight += the sum over columns of dy * standard, and dbias += that of dy
// All are [width][columns]. `spare` is overwritten. dx must not be dy.
CTFAST_KERNEL inline void norm_backward(const float* weights, float* grads, const Norm norm,
                                        Index width, Rows a, Rows b, Rows dy, Rows dx, Rows spare,
                                        Index columns) {
  in_groups<2>(round_up(columns, kLanes) / kLanes, [&]<int Vectors>(Index vector) {
    const Index first = vector * kLanes;
    const Moments<Vectors> moments(a.from_column(first), b.from_column(first), width);
    Vec shift[Vectors] = {}, stretch[Vectors] = {};
    for (Index f = 0; f < width; ++f) {
      for (int j = 0; j < Vectors; ++j) {
        const Index t = first + j * kLanes;
        const Vec standard = moments.standard(f, j), g = load(dy[f] + t) * weights[norm.weight + f];
        store(spare[f] + t, standard);
        shift[j] += g;
        stretch[j] += g * standard;
      }
    }
    for (int j = 0; j < Vectors; ++j) {
      const Vec spread = moments.deviation[j] * static_cast<float>(width - 1);
      shift[j] /= static_cast<float>(width);
      stretch[j] = only(spread != 0.0f, stretch[j] / spread);
    }
    for (Index f = 0; f < width; ++f) {
      for (int j = 0; j < Vectors; ++j) {
        const Index t = first + j * kLanes;
        const Vec g = load(dy[f] + t) * weights[norm.weight + f];
        store(dx[f] + t, (g - shift[j]) * moments.inverse[j] - load(spare[f] + t) * stretch[j]);
      }
    }
  });
  add_row_sums(grads + norm.weight, width, columns,
               [=](Index f, Index t) { return load(dy[f] + t) * load(spare[f] + t); });
  add_row_sums(grads + norm.bias, width, columns,
               [=](Index f, Index t) { return load(dy[f] + t); });
}

}  // namespace ctfast::CTFAST_VARIANT
