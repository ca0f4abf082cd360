// The losses of G-computation's chain, and their backward pass. Rows fill the lanes.
// See Chain.losses in ctfast/engine/nn/joint.py.
#pragma once

#include <cmath>
#include <numbers>

#include "links.h"
#include "parts.h"

namespace ctfast::CTFAST_VARIANT {

constexpr double kLogRootTau = 0.9189385332046727;

// The logarithm of a standard normal's distribution function.
inline double log_below(double x) {
  if (x > -30) return std::log(std::erfc(-x / std::numbers::sqrt2) / 2);
  return -x * x / 2 - std::log(-x) - kLogRootTau + std::log1p((3 / (x * x) - 1) / (x * x));
}

// How well a normal fits a value: its log density or mass, and how that changes with the normal's
// mean and standard deviation (its `spread`), each measured in standard deviations.
template <class Number>
struct Fit {
  Number value, by_mean, by_spread;
};

// Of the range between two standardised ends. It is mirrored into the left tail, where no digits
// cancel.
inline Fit<double> range_fit(double low, double high) {
  const double side = low + high > 0 ? -1 : 1;
  const double far = std::min(low, -high), near = std::min(high, -low);
  const double within = log_below(near), gap = log_below(far) - within;
  const bool narrow = gap > -1e-9;
  const double value = within + std::log(-std::expm1(narrow ? -1e-9 : gap));
  auto density = [](double x, double mass) { return std::exp(-x * x / 2 - kLogRootTau - mass); };
  const double at_near = density(near, narrow ? within : value);
  const double at_far = narrow ? 0 : density(far, value);
  return {value, side * (at_far - at_near), far * at_far - near * at_near};
}

// Replaces logits by their softmax, and returns the logarithm of its denominator.
inline Vec normalise(Rows z, Index size) {
  Vec top = load(z[0]), sum{};
  for (Index k = 1; k < size; ++k) top = max(top, load(z[k]));
  for (Index k = 0; k < size; ++k) {
    const Vec weight = exp2((load(z[k]) - top) * kLog2E);
    sum += weight;
    store(z[k], weight);
  }
  const Vec inverse = 1.0f / sum;
  for (Index k = 0; k < size; ++k) store(z[k], load(z[k]) * inverse);
  return top + log2(sum) * kLn2;
}

// One worker's scratch memory for a tile of rows. Each loss below replaces a link's results by its
// gradient.
class ChainScorer {
  static constexpr Index kComponents = Chain::kComponents;

 public:
  static constexpr Index kRows = 48;

  ChainScorer(Arena& arena, const ChainCall& call)
      : call_(call),
        chain_(call.chain),
        links_(std::ssize(chain_.links)),
        context_(arena.rows(chain_.context.inputs, kRows)),
        inputs_(arena.rows(chain_.inputs, kRows)),
        values_(arena.rows(links_, kRows)),
        anchors_(arena.rows(links_, kRows)),
        tops_(arena.rows(chain_.tops, kRows)),
        hidden_(arena.rows(Chain::kHidden, kRows)),
        active_(arena.rows(links_ * Chain::kHidden, kRows)),
        out_(arena.rows(chain_.outputs, kRows)),
        losses_(arena.rows(2, kRows)) {}

  void forward(Index first, Index count) const {
    read(first, count);
    Rows out = out_;
    for (Index i = 0; i < links_; out = out.from_row(chain_.links[i++].out.outputs)) {
      score(i, out, count);
      std::copy_n(losses_[0], count, call_.losses + i * call_.rows + first);
      std::copy_n(losses_[1], count, call_.discrete + i * call_.rows + first);
    }
  }

  // Adds to `grads`, and writes the context's gradient.
  void backward(Index first, Index count, float* grads) const {
    read(first, count);
    const Rows hidden_grad = hidden_;
    clear(hidden_grad, Chain::kHidden, count);
    for (Index i = links_ - 1; i >= 0; --i) {
      const Link& link = chain_.links[i];
      add_dots({grads + link.in, link.width}, hidden_grad, Chain::kHidden,
               inputs_.from_row(link.first_input), link.width, count);
      score(i, out_, count);
      float* factor = losses_[0];
      std::fill_n(factor, kRows, 0.0f);
      std::copy_n(call_.losses_grad + i * call_.rows + first, count, factor);
      assign(out_, link.out.outputs, count,
             [&](Index k, Index t) { return load(out_[k] + t) * load(factor + t); });
      add_row_sums(grads + link.slopes, link.classes ? 0 : kComponents, count,
                   [&](Index k, Index t) {
                     return load(out_[link.gated + kComponents + k] + t) * load(anchors_[i] + t);
                   });
      linear_weights_backward(grads, link.out, active(i), out_, count);
      linear_input_backward(call_.weights, link.out, out_, hidden_grad, count,
                            [=, y = active(i)](Index f, Index t, Vec x) {
                              return load(hidden_grad[f] + t) + only(load(y[f] + t) > 0.0f, x);
                            });
    }
    linear_weights_backward(grads, chain_.context, context_, hidden_grad, count);
    linear_input_backward(call_.weights, chain_.context, hidden_grad, context_, count);
    const Index width = chain_.context.inputs;
    to_records(call_.context_grad + first * width, width, count, context_);
  }

 private:
  Rows active(Index link) const { return active_.from_row(link * Chain::kHidden); }

  // Takes in some rows, and computes what each link sees.
  void read(Index first, Index count) const {
    auto take = [&](Rows to, const float* from, Index width) {
      to_columns(to, width, count, [&](Index t) { return from + (first + t) * width; });
    };
    take(context_, call_.context, chain_.context.inputs);
    take(inputs_, call_.inputs, chain_.inputs);
    take(values_, call_.values, links_);
    take(anchors_, call_.anchors, links_);
    take(tops_, call_.tops, chain_.tops);
    Walk{hidden_, active(0)}.start(call_.weights, chain_, context_, count);
    for (Index i = 0; i + 1 < links_; ++i) {
      const Link& link = chain_.links[i];
      Walk{hidden_, active(i + 1)}.settle(call_.weights, link, inputs_.from_row(link.first_input),
                                          count);
    }
  }

  // Leaves a link's loss and its discrete part in losses_, and the first one's gradient in `out`.
  CTFAST_KERNEL void score(Index i, Rows out, Index count) const {
    const Link& link = chain_.links[i];
    linear_forward(call_.weights, link.out, active(i), out, count);
    for (Index t = 0; t < count; t += kLanes) {
      const Vec given = load(values_[i] + t);
      const Ints present = given == given;
      const Vec value = only(present, given);
      const Rows z = out.from_row(link.gated).from_column(t);
      const Vec loss =
          link.classes ? class_loss(z, link.classes, value) : number_loss(i, t, z, value, present);
      for (Index k = 0; k < link.out.outputs - link.gated; ++k)
        store(z[k], only(present, load(z[k])));
      Vec presence{};
      if (link.gated) {
        const Vec gate = load(out[0] + t);
        presence = softplus(gate) - only(present, gate);
        store(out[0] + t, sigmoid(gate) - only(present, splat(1)));
      }
      const Vec whole = only(present, loss) + presence;
      store(losses_[0] + t, whole);
      store(losses_[1] + t, link.classes ? whole : presence);
    }
  }

  static Vec class_loss(Rows z, Index classes, Vec label) {
    Vec chosen{};
    for (Index k = 0; k < classes; ++k) chosen += only(label == float(k), load(z[k]));
    const Vec loss = normalise(z, classes) - chosen;
    for (Index k = 0; k < classes; ++k) store(z[k], load(z[k]) - only(label == float(k), splat(1)));
    return loss;
  }

  static Fit<Vec> density_fit(Vec value, Vec mean, Vec spread) {
    const Vec z = (value - mean) / spread;
    return {-0.5f * z * z - float(kLogRootTau) - log2(spread) * kLn2, z, z * z - 1.0f};
  }

  static Fit<Vec> cell_fit(Vec bottom, Vec top, Vec mean, Vec spread, Ints present) {
    constexpr float kFarthest = 1e4;
    const Vec low = (clamp(bottom, kFarthest) - mean) / spread;
    const Vec high = (clamp(top, kFarthest) - mean) / spread;
    Fit<Vec> fit{};
    for (Index lane = 0; lane < kLanes; ++lane) {
      if (!present[lane]) continue;
      const Fit<double> own = range_fit(low[lane], high[lane]);
      fit.value[lane] = own.value;
      fit.by_mean[lane] = own.by_mean;
      fit.by_spread[lane] = own.by_spread;
    }
    return fit;
  }

  // Gives a number's loss under a mixture of normals. z holds the components' logits, shifts and
  // raw deviations: mean = shift + slope * anchor, and deviation = softplus(raw) + kNarrowest.
  Vec number_loss(Index i, Index t, Rows z, Vec value, Ints present) const {
    const Link& link = chain_.links[i];
    const Rows shifts = z.from_row(kComponents), spreads = z.from_row(2 * kComponents);
    float joint[kComponents * kLanes];
    const Rows posterior{joint, kLanes};
    for (Index k = 0; k < kComponents; ++k) {
      const Vec mean = load(shifts[k]) + call_.weights[link.slopes + k] * load(anchors_[i] + t);
      const Vec raw = load(spreads[k]), spread = softplus(raw) + Chain::kNarrowest;
      const Fit<Vec> fit = link.rounded
                               ? cell_fit(value, load(tops_[link.top] + t), mean, spread, present)
                               : density_fit(value, mean, spread);
      store(posterior[k], load(z[k]) + fit.value);
      store(shifts[k], -fit.by_mean / spread);
      store(spreads[k], -fit.by_spread / spread * sigmoid(raw));
    }
    const Vec loss = normalise(z, kComponents) - normalise(posterior, kComponents);
    for (Index k = 0; k < kComponents; ++k) {
      const Vec share = load(posterior[k]);
      store(z[k], load(z[k]) - share);
      for (Rows x : {shifts, spreads}) store(x[k], load(x[k]) * share);
    }
    return loss;
  }

  const ChainCall& call_;
  const Chain& chain_;
  Index links_;
  Rows context_, inputs_, values_, anchors_, tops_, hidden_, active_, out_, losses_;
};

// Computes each link's negative log likelihood or, given losses_grad, the gradients of
// sum(losses_grad * losses). From the hidden layer h = W context + b, for link i in turn:
//   gate, z = W_out[i] relu(h) + b[i]
//   presence = softplus(gate) - gate * present, or 0 for a link with no gate
//   loss of a class = -log softmax(z)[value]
//   loss of a number = -log sum_c softmax(logits)[c] * N(value; mean[c], deviation[c])
//   losses[i] = presence + loss where the value is present, and presence where it is NaN
//   h += W_in[i] inputs[i]
// For a rounded number, N is the mass from its value to its top. The inputs are [rows, width].
// `discrete` is `losses` without the loss of a number, and both are [links, rows].
inline void chain_losses(const ChainCall& call) {
  constexpr Index kRows = ChainScorer::kRows;
  const Index tiles = round_up(call.rows, kRows) / kRows;
  const Parts parts(tiles, call.threads, nullptr, call.losses_grad ? call.chain.size : 0);
  const Schedule schedule(parts.count, 1, call.threads);
  Scratch<ChainScorer> scorers(schedule.slots(), call);
  schedule.run([&](Index part, int slot, Team) {
    parts.each_item(part, [&](Index tile) {
      const Index first = tile * kRows, count = std::min(kRows, call.rows - first);
      if (call.losses_grad) return scorers[slot].backward(first, count, parts.own(part));
      scorers[slot].forward(first, count);
    });
  });
  if (call.losses_grad) parts.total(parts.own(0), call.chain.size, call.weights_grad);
}

}  // namespace ctfast::CTFAST_VARIANT
