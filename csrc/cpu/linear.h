// Linear maps, forward and backward.
#pragma once

#include "simd.h"

namespace ctfast::CTFAST_VARIANT {

// A tile of rows by three vectors fills the register file: 16 registers, or 32 with AVX-512.
// Narrower tiles are taller, so that enough sums are under way to hide their latency.
constexpr int kTileRows = kLanes == 16 ? 8 : 4;

// finish(m, t, the sum over k of weight[m * down + k * along] * x[k][t]), for m < rows.
// x is [depth][columns].
template <class Finish>
CTFAST_KERNEL void product(const float* weight, Index down, Index along, Index rows, Index depth,
                           Rows x, Index columns, Finish finish) {
  in_groups<3>(round_up(columns, kLanes) / kLanes, [&]<int Vectors>(Index vector) {
    constexpr int kHeight = Vectors == 1 ? 8 : std::max(Vectors == 2 ? 6 : 0, kTileRows);
    const Index t = vector * kLanes;
    in_groups<kHeight>(rows, [&]<int Height>(Index m) {
      Vec sum[Height][Vectors] = {};
      const float *w = weight + m * down, *in = x.data + t;
      for (Index k = 0; k < depth; ++k) {
#pragma GCC unroll 8
        for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 8
          for (int j = 0; j < Vectors; ++j) {
            sum[i][j] += w[i * down + k * along] * load(in + k * x.stride + j * kLanes);
          }
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 8
        for (int j = 0; j < Vectors; ++j) finish(m + i, t + j * kLanes, sum[i][j]);
      }
    });
  });
}

// to[m][k] += scale * (the sum over t of a[m][t] * b[k][t]).
// a is [a_rows][columns], and b is [b_rows][columns].
CTFAST_KERNEL inline void add_dots(Rows to, Rows a, Index a_rows, Rows b, Index b_rows,
                                   Index columns, float scale = 1.0f) {
  in_groups<kLanes == 16 ? 4 : 3>(a_rows, [&]<int Height>(Index m) {
    in_groups<4>(b_rows, [&]<int Width>(Index k) {
      Vec sum[Height][Width] = {};
      for (Index t = 0; t < columns; t += kLanes) {
#pragma GCC unroll 4
        for (int j = 0; j < Width; ++j) {
#pragma GCC unroll 4
          for (int i = 0; i < Height; ++i) sum[i][j] += load(a[m + i] + t) * load(b[k + j] + t);
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < Height; ++i) add_sums(to[m + i] + k, sum[i], scale);
    });
  });
}

// The same, for `b` already transposed. Its rows fill the lanes, so no sum goes across them.
inline void add_products(Rows to, Rows a, Index a_rows, Rows transposed, Index b_rows,
                         Index columns, float scale = 1.0f) {
  product(a.data, a.stride, 1, a_rows, columns, transposed, b_rows,
          [=](Index m, Index k, Vec sum) { store(to[m] + k, load(to[m] + k) + sum * scale); });
}

struct Unchanged {
  Vec operator()(Index, Index, Vec x) const { return x; }
};

// y = then(row, column, W x + b).  x: [inputs][columns], y: [outputs][columns].
template <class Then = Unchanged>
void linear_forward(const float* weights, const Linear& map, Rows x, Rows y, Index columns,
                    Then then = {}) {
  const float* bias = weights + map.bias;
  product(weights + map.weight, map.inputs, 1, map.outputs, map.inputs, x, columns,
          [=](Index m, Index t, Vec sum) { store(y[m] + t, then(m, t, sum + bias[m])); });
}

// The same for a single column, whose features fill the lanes. Each lane of y gets the result.
template <class Then = Unchanged>
CTFAST_KERNEL void linear_alone(const float* weights, const Linear& map, Rows x, Rows y,
                                Then then = {}) {
  constexpr Index kMostInputs = 1024;
  // A row's last vector reaches into the next row, or at most into the biases, and meets zeros.
  if (map.inputs > kMostInputs || map.outputs < kLanes) {
    return linear_forward(weights, map, x, y, 1, then);
  }
  const Index inputs = map.inputs, padded = round_up(inputs, kLanes);
  alignas(64) float column[kMostInputs];
  for (Index k = 0; k < padded; ++k) column[k] = k < inputs ? x[k][0] : 0.0f;
  const float *weight = weights + map.weight, *bias = weights + map.bias;
  in_groups<4>(map.outputs, [&]<int Height>(Index m) {
    Vec sum[Height] = {};
    for (Index k = 0; k < padded; k += kLanes) {
      for (int i = 0; i < Height; ++i)
        sum[i] += load(weight + (m + i) * inputs + k) * load(column + k);
    }
    const Quad total = sums(sum[0], sum[1 % Height], sum[2 % Height], sum[3 % Height]);
    for (int i = 0; i < Height; ++i) store(y[m + i], then(m + i, 0, splat(total[i] + bias[m + i])));
  });
}

// dW += dy x^T and db += the sums of dy's rows.  x: [inputs][columns], dy: [outputs][columns].
inline void linear_weights_backward(float* grads, const Linear& map, Rows x, Rows dy,
                                    Index columns) {
  constexpr Index kColumns = 64, kInputs = 3 * kLanes;
  const Rows to{grads + map.weight, map.inputs};
  const Index whole = map.inputs / kLanes * kLanes;
  alignas(64) float piece[kColumns * kInputs];
  for (Index k = 0, inputs; k < whole; k += inputs) {
    inputs = whole - k == 4 * kLanes ? 2 * kLanes : std::min(kInputs, whole - k);
    for (Index t = 0; t < columns; t += kColumns) {
      const Index count = std::min(kColumns, columns - t);
      transpose({piece, kInputs}, x.from_row(k).from_column(t), inputs, count);
      add_products(to.from_column(k), dy.from_column(t), map.outputs, {piece, kInputs}, inputs,
                   count);
    }
  }
  add_dots(to.from_column(whole), dy, map.outputs, x.from_row(whole), map.inputs - whole, columns);
  add_row_sums(grads + map.bias, map.outputs, columns,
               [=](Index m, Index t) { return load(dy[m] + t); });
}

// dx = then(row, column, W^T dy).  dy: [outputs][columns], dx: [inputs][columns].
template <class Then = Unchanged>
void linear_input_backward(const float* weights, const Linear& map, Rows dy, Rows dx, Index columns,
                           Then then = {}) {
  product(weights + map.weight, 1, map.inputs, map.inputs, map.outputs, dy, columns,
          [=](Index k, Index t, Vec sum) { store(dx[k] + t, then(k, t, sum)); });
}

// A `then`, and its derivative in terms of its result.
struct Elu {
  Vec operator()(Index, Index, Vec x) const { return x > 0.0f ? x : exp2(x * kLog2E) - 1.0f; }
  static Vec backward(Vec y, Vec dy) { return y > 0.0f ? dy : dy * (y + 1.0f); }
};

// A `then` that adds another matrix.
struct Plus {
  Rows other;
  Vec operator()(Index row, Index column, Vec x) const { return x + load(other[row] + column); }
};

}  // namespace ctfast::CTFAST_VARIANT
