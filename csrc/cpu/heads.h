// A head on the representation, its loss and their backward pass, for one group of sequences.
#pragma once

#include <cmath>

#include "linear.h"
#include "records.h"
#include "team.h"

namespace ctfast::CTFAST_VARIANT {

// One worker's scratch memory for a head's results.
struct Predictor {
  Predictor(Arena& arena, const Term& term, Index columns)
      : term(term),
        in(arena.rows(term.hidden.inputs, stride_for(columns))),
        hidden(arena.rows(term.hidden.outputs, stride_for(columns))),
        out(arena.rows(term.out.outputs, stride_for(columns))) {}

  // out = W2 elu(W1 in + b1) + b2, where `in` holds the representation and any extra inputs. All
  // are [width][count].
  void forward(Index count) const {
    linear_forward(term.weights, term.hidden, in, hidden, count, Elu{});
    linear_forward(term.weights, term.out, hidden, out, count);
  }

  const Term& term;
  Rows in, hidden, out;
};

// One worker's scratch memory for one term of an objective.
class Scorer {
 public:
  Scorer(Arena& arena, const Term& term, Index phi_width, Index steps)
      : term_(term),
        phi_width_(phi_width),
        head_(arena, term, steps),
        hidden_grad_(arena.rows(term.hidden.outputs, stride_for(steps))),
        labels_(arena.rows(std::ssize(term.groups), stride_for(steps))),
        row_weights_(arena.rows(1, stride_for(steps))) {}

  // The loss of the scored steps among those records. Adds the gradient of
  // factor * loss to `phi_grad` and to `weights_grad`, where those are not null.
  float score(Rows phi, const Records& records, const bool* scored, Rows phi_grad,
              float* weights_grad) const {
    const Index groups = std::ssize(term_.groups), count = records.columns;
    const Index extra = term_.hidden.inputs - phi_width_;
    copy(head_.in, phi, phi_width_, count);
    records.read(head_.in.from_row(phi_width_), term_.extra, extra);
    // A step that is not scored is treated as a label that was not measured.
    for (Index t = 0; t < round_up(count, kLanes); ++t) {
      const Index index = records[t];
      const bool counts = index >= 0 && scored[index];
      row_weights_[0][t] = counts && term_.row_weights ? term_.row_weights[index] : 1.0f;
      for (Index g = 0; g < groups; ++g) {
        labels_[g][t] = !counts ? NAN : term_.labels ? term_.labels[index * groups + g] : 0.5f;
      }
    }
    head_.forward(count);
    const float loss = losses(count);
    if (!phi_grad.data && !weights_grad) return loss;

    linear_input_backward(
        term_.weights, term_.out, head_.out, hidden_grad_, count,
        [y = head_.hidden](Index f, Index t, Vec dy) { return Elu::backward(load(y[f] + t), dy); });
    if (weights_grad) {
      linear_weights_backward(weights_grad, term_.out, head_.hidden, head_.out, count);
      linear_weights_backward(weights_grad, term_.hidden, head_.in, hidden_grad_, count);
    }
    if (phi_grad.data && !term_.detached) {
      product(term_.weights + term_.hidden.weight, 1, term_.hidden.inputs, phi_width_,
              term_.hidden.outputs, hidden_grad_, count,
              [=](Index f, Index t, Vec x) { store(phi_grad[f] + t, load(phi_grad[f] + t) + x); });
    }
    return loss;
  }

 private:
  // Sums row weight * loss over the steps and groups, and replaces the results, [outputs][count],
  // by the gradient of factor times that sum. For a group's results z and label y, the loss is
  //   (z - y)^2 for a number, softplus(z) - z * y for a logit, and logsumexp(z) - z[y] for classes.
  // Without labels, y is 0.5 or the uniform distribution. A label of NaN adds nothing.
  CTFAST_KERNEL float losses(Index count) const {
    Vec total{};
    Rows z = head_.out;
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
  Predictor head_;
  Rows hidden_grad_, labels_, row_weights_;
};

}  // namespace ctfast::CTFAST_VARIANT
