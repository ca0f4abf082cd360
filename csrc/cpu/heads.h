// A head on the representation, its loss and their backward pass, for one sequence.
#pragma once

#include <cmath>

#include "linear.h"
#include "team.h"

namespace ctfast::CTFAST_VARIANT {

// One worker's scratch memory for one term of an objective.
class Scorer {
 public:
  Scorer(Arena& arena, const Term& term, Index phi_width, Index steps)
      : term_(term),
        phi_width_(phi_width),
        in_(arena.rows(term.hidden.inputs, stride_for(steps))),
        hidden_(arena.rows(term.hidden.outputs, stride_for(steps))),
        hidden_grad_(arena.rows(term.hidden.outputs, stride_for(steps))),
        out_(arena.rows(term.out.outputs, stride_for(steps))),
        labels_(arena.rows(std::ssize(term.groups), stride_for(steps))),
        row_weights_(arena.rows(1, stride_for(steps))) {}

  // The results of `count` rows from `first`.
  void apply(const HeadCall& call, Index first, Index count) const {
    to_columns(in_, phi_width_, count,
               [&](Index t) { return call.phi + (first + t) * phi_width_; });
    forward(first, count);
    to_records(call.out + first * term_.out.outputs, term_.out.outputs, count, out_);
  }

  // The loss of `count` steps from `first`, an index into [batch, steps]. Adds the gradient of
  // factor * loss to `phi_grad` and to `weights_grad`, where those are not null.
  float score(Rows phi, Index first, Index count, const bool* scored, Rows phi_grad,
              float* weights_grad) const {
    const Index groups = std::ssize(term_.groups);
    assign(in_, phi_width_, count, [=](Index f, Index t) { return load(phi[f] + t); });
    // A step that is not scored is treated as a label that was not measured.
    for (Index t = 0; t < round_up(count, kLanes); ++t) {
      const bool counts = t < count && scored[first + t];
      row_weights_[0][t] = counts && term_.row_weights ? term_.row_weights[first + t] : 1.0f;
      for (Index g = 0; g < groups; ++g) {
        labels_[g][t] = !counts        ? NAN
                        : term_.labels ? term_.labels[(first + t) * groups + g]
                                       : 0.5f;
      }
    }
    forward(first, count);
    const float loss = losses(count);
    if (!phi_grad.data && !weights_grad) return loss;

    linear_input_backward(
        term_.weights, term_.out, out_, hidden_grad_, count,
        [y = hidden_](Index f, Index t, Vec dy) { return Elu::backward(load(y[f] + t), dy); });
    if (weights_grad) {
      linear_weights_backward(weights_grad, term_.out, hidden_, out_, count);
      linear_weights_backward(weights_grad, term_.hidden, in_, hidden_grad_, count);
    }
    if (phi_grad.data) {
      product(term_.weights + term_.hidden.weight, 1, term_.hidden.inputs, phi_width_,
              term_.hidden.outputs, hidden_grad_, count,
              [=](Index f, Index t, Vec x) { store(phi_grad[f] + t, load(phi_grad[f] + t) + x); });
    }
    return loss;
  }

 private:
  // From the representation in in_ to out_.
  void forward(Index first, Index count) const {
    const Index extra = term_.hidden.inputs - phi_width_;
    if (extra > 0) {
      to_columns(in_.from_row(phi_width_), extra, count,
                 [&](Index t) { return term_.extra + (first + t) * extra; });
    }
    linear_forward(term_.weights, term_.hidden, in_, hidden_, count, Elu{});
    linear_forward(term_.weights, term_.out, hidden_, out_, count);
  }

  // Sums the loss, and replaces out_ by its gradient.
  CTFAST_KERNEL float losses(Index count) const {
    Vec total{};
    Rows z = out_;
    for (Index g = 0; g < std::ssize(term_.groups); ++g) {
      const Index size = term_.groups[g];
      for (Index t = 0; t < count; t += kLanes) {
        const Vec label = load(labels_[g] + t);
        const Vec weight = load(row_weights_[0] + t);
        const Rows column = z.from_column(t);
        const Vec loss = size == 0   ? squared(column, label)
                         : size == 1 ? logistic(column, label)
                                     : softmax(column, size, label);
        total += only(label == label, loss * weight);
        for (Index k = 0; k < std::max<Index>(size, 1); ++k) {
          store(column[k], only(label == label, load(column[k]) * (weight * term_.factor)));
        }
      }
      z = z.from_row(std::max<Index>(size, 1));
    }
    return across(total, [](Vec a, Vec b) { return a + b; })[0];
  }

  static Vec squared(Rows z, Vec label) {
    const Vec error = load(z[0]) - label;
    store(z[0], 2.0f * error);
    return error * error;
  }

  static Vec logistic(Rows z, Vec label) {
    const Vec x = load(z[0]);
    store(z[0], sigmoid(x) - label);
    return softplus(x) - x * label;
  }

  Vec softmax(Rows z, Index size, Vec label) const {
    auto target = [&](Index k) {
      return term_.labels ? only(label == float(k), splat(1.0f)) : splat(1.0f / size);
    };
    Vec top = load(z[0]), sum{}, chosen{};
    for (Index k = 1; k < size; ++k) top = max(top, load(z[k]));
    for (Index k = 0; k < size; ++k) {
      const Vec x = load(z[k]) - top, weight = exp2(x * kLog2E);
      chosen += x * target(k);
      sum += weight;
      store(z[k], weight);
    }
    for (Index k = 0; k < size; ++k) store(z[k], load(z[k]) / sum - target(k));
    return log2(sum) * kLn2 - chosen;
  }

  const Term& term_;
  Index phi_width_;
  Rows in_, hidden_, hidden_grad_, out_, labels_, row_weights_;
};

inline void head(const HeadCall& call) {
  constexpr Index kRows = 96;
  [[maybe_unused]] const FlushDenormals flush;
  Scratch<Scorer> scorer(1, call.term, call.phi_width, std::min(call.rows, kRows));
  for (Index first = 0; first < call.rows; first += kRows) {
    scorer[0].apply(call, first, std::min(kRows, call.rows - first));
  }
}

}  // namespace ctfast::CTFAST_VARIANT
