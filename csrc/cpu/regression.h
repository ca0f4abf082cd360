// The plan head's loss and its backward pass, for one sequence. The teacher rolls out from each
// next step, and the student from the step itself. See ctfast/backends/definitions.py.
#pragma once

#include <functional>

#include "plan_head.h"

namespace ctfast::CTFAST_VARIANT {

// One worker's scratch memory. A tile's depths lie side by side, each `span` columns wide, so that
// a weight's gradient is one long product.
class Regressor {
 public:
  Regressor(Arena& arena, const Regression& call, Index steps)
      : call_(call),
        head_(call.head),
        steps_(steps),
        stride_(stride_for((call.depth + 1) * kPlanRows)),
        teacher_(arena, head_),
        summary_(arena.rows(head_.start.inputs, kPlanRows)),
        cells_(arena.rows(head_.step.inputs, stride_)),
        state_grads_(arena.rows(head_.width(), stride_)),
        bend_grads_(arena.rows(head_.bend.outputs, stride_)),
        readings_(arena.rows(head_.read.outputs, stride_)),
        results_(arena.rows(head_.read.outputs, stride_)),
        targets_(arena.rows(head_.read.outputs, stride_)),
        shifts_(arena.rows(head_.read.outputs, kPlanRows)),
        ratios_(arena.rows(head_.read.outputs, kPlanRows)),
        row_weights_(arena.rows(1, kPlanRows)) {}

  // Adds the losses of a sequence's `length` steps to losses[depth]. Adds their gradients to
  // `phi_grad` and `weights_grad`, unless those are null.
  void score(Rows phi, Index sequence, Index length, const bool* scored, Rows phi_grad,
             float* losses, float* weights_grad) const {
    for (Index begin = 0; begin < length; begin += kPlanRows) {
      const Index first = sequence * steps_ + begin, count = std::min(kPlanRows, length - begin);
      if (std::none_of(scored + first, scored + first + count, std::identity{})) continue;
      const Tile tile{first, count, round_up(count, kLanes), scored + first};
      gather(tile, phi.from_column(begin));
      teach(tile);
      forward(tile);
      add_losses(tile, losses);
      if (weights_grad) backward(tile, phi_grad.from_column(begin), weights_grad);
    }
  }

 private:
  struct Tile {
    Index first, count, span;  // `first` is an index into [batch, steps]
    const bool* scored;

    Rows at(Rows matrix, Index depth) const { return matrix.from_column(depth * span); }
  };

  // Each scored step's record in a [batch, steps, stride] array, or that of the step `ahead` of it.
  // Other columns are 0.
  void read(const Tile& tile, Rows to, const float* array, Index width, Index stride,
            Index ahead = 0) const {
    const Index remaining = steps_ - tile.first % steps_;
    to_columns(to, width, tile.count, [&](Index t) {
      const bool exists = tile.scored[t] && t + ahead < remaining;
      return exists ? array + (tile.first + t + ahead) * stride : nullptr;
    });
  }

  void gather(const Tile& tile, Rows phi) const {
    const Index values = head_.start.inputs - head_.phi_width;
    const Index treatments = head_.treatments(), outcomes = head_.read.outputs;
    assign(summary_, head_.phi_width, tile.count,
           [&](Index f, Index t) { return only(within(t, tile.count), load(phi[f] + t)); });
    read(tile, summary_.from_row(head_.phi_width), call_.values, values, values);
    for (Index depth = 0; depth < call_.depth; ++depth) {
      read(tile, tile.at(cells_, depth).from_row(head_.width()), call_.plans + depth * treatments,
           treatments, call_.depth * treatments);
    }
    read(tile, targets_, call_.labels, outcomes, outcomes);
    read(tile, shifts_, call_.shifts, outcomes, outcomes);
    read(tile, ratios_, call_.ratios, outcomes, outcomes);
    read(tile, row_weights_, call_.row_weights, 1, 1);
  }

  // Fills in the targets past the first depth.
  void teach(const Tile& tile) const {
    if (call_.depth == 1) return;
    const Index values = head_.start.inputs - head_.phi_width;
    read(tile, teacher_.summary, call_.teacher_phi, head_.phi_width, head_.phi_width, 1);
    read(tile, teacher_.summary.from_row(head_.phi_width), call_.values, values, values, 1);
    auto plan = [&](Index step, Rows to) {
      const Rows from = tile.at(cells_, step + 1).from_row(head_.width());
      assign(to, head_.treatments(), tile.count,
             [&](Index f, Index t) { return load(from[f] + t); });
    };
    auto emit = [&](Index step, Rows results) {
      assign(tile.at(targets_, step + 1), head_.read.outputs, tile.count, [&](Index k, Index t) {
        const Vec result = load(results[k] + t);
        const Vec mean = head_.forms[k].logit ? sigmoid(result) : result;
        return load(shifts_[k] + t) + load(ratios_[k] + t) * mean;
      });
    };
    teacher_.run(call_.teacher, tile.count, call_.depth - 1, plan, emit);
  }

  // Fills in the cells and the readings. results_ begins with one span of zeros.
  void forward(const Tile& tile) const {
    const float* weights = head_.weights;
    linear_forward(weights, head_.start, summary_, cells_, tile.count);
    for (Index depth = 0; depth < call_.depth; ++depth) {
      plan_step(head_, weights, tile.at(cells_, depth), tile.at(cells_, depth + 1), tile.count);
    }
    const Index columns = call_.depth * tile.span;
    linear_forward(weights, head_.read, tile.at(cells_, 1), readings_, columns);
    clear(results_, head_.read.outputs, tile.count);
    assign(tile.at(results_, 1), head_.read.outputs, columns, [&](Index k, Index t) {
      return accumulated(head_.forms[k], load(results_[k] + t), load(readings_[k] + t));
    });
  }

  // Replaces the targets by the results' gradients.
  CTFAST_KERNEL void add_losses(const Tile& tile, float* losses) const {
    for (Index depth = 0; depth < call_.depth; ++depth) {
      const Rows results = tile.at(results_, depth + 1), targets = tile.at(targets_, depth);
      const Rows before = tile.at(results_, depth);
      Vec total{};
      for (Index t = 0; t < tile.count; t += kLanes) {
        const Vec weight = load(row_weights_[0] + t);
        Vec ended{};
        for (Index k = 0; k < head_.read.outputs; ++k) {
          const Form& form = head_.forms[k];
          const Vec result = load(results[k] + t), target = load(targets[k] + t);
          const Ints measured = target == target;
          const Vec reached = max(splat(1.0f), 1.0f + form.growth * load(before[k] + t));
          const Vec error = ((form.logit ? sigmoid(result) : result) - target) / reached;
          const Vec loss = form.logit ? softplus(result) - result * target : error * error;
          const float factor = call_.factors[depth] * (form.logit ? 1.0f : 2.0f);
          total += only(measured, weight * loss);
          store(targets[k] + t, only(measured, weight * error * factor / reached));
          if (form.final) ended += only(measured, target);
        }
        store(row_weights_[0] + t, weight * max(Vec{}, 1.0f - ended));
      }
      losses[depth] += across(total, [](Vec a, Vec b) { return a + b; })[0];
    }
  }

  // Replaces the readings by their gradients.
  CTFAST_KERNEL void readings_backward(const Tile& tile) const {
    for (Index k = 0; k < head_.read.outputs; ++k) {
      const Form& form = head_.forms[k];
      for (Index t = 0; t < tile.count; t += kLanes) {
        Vec carried{};
        for (Index depth = call_.depth - 1; depth >= 0; --depth) {
          const Index column = depth * tile.span + t;
          const Ints free = is_inside(load(results_[k] + column + tile.span), kResultBound);
          const Vec grad = only(free, load(targets_[k] + column) + carried);
          carried = grad * (form.keep + form.growth * load(readings_[k] + column));
          store(readings_[k] + column, grad * (1.0f + form.growth * load(results_[k] + column)));
        }
      }
    }
  }

  // to[m] = then(m, t, the gradient of input `first` + m of a map), for m < rows.
  template <class Then>
  void inputs_backward(const Linear& map, Index first, Index rows, Rows grad, Rows to,
                       Index columns, Then then) const {
    product(head_.weights + map.weight + first, 1, map.inputs, rows, map.outputs, grad, columns,
            [=](Index m, Index t, Vec sum) { store(to[m] + t, then(m, t, sum)); });
  }

  void backward(const Tile& tile, Rows phi_grad, float* grads) const {
    const Index width = head_.width(), columns = call_.depth * tile.span;
    const Rows later_grads = tile.at(state_grads_, 1);
    readings_backward(tile);
    clear(state_grads_, width, tile.count);
    linear_input_backward(head_.weights, head_.read, readings_, later_grads, columns);
    for (Index depth = call_.depth - 1; depth >= 0; --depth) {
      const Rows next = tile.at(cells_, depth + 1), next_grad = tile.at(later_grads, depth);
      const Rows bend = tile.at(cells_, depth).from_row(head_.bend.inputs);
      const Rows bend_grad = tile.at(bend_grads_, depth), grad = tile.at(state_grads_, depth);
      assign(next_grad, width, tile.count, [&](Index f, Index t) {
        return only(is_inside(load(next[f] + t), kStateBound), load(next_grad[f] + t));
      });
      inputs_backward(
          head_.step, head_.bend.inputs, head_.bend.outputs, next_grad, bend_grad, tile.count,
          [=](Index f, Index t, Vec dy) { return Elu::backward(load(bend[f] + t), dy); });
      inputs_backward(head_.step, 0, width, next_grad, grad, tile.count, Plus{grad});
      inputs_backward(head_.bend, 0, width, bend_grad, grad, tile.count, Plus{grad});
    }
    linear_weights_backward(grads, head_.read, tile.at(cells_, 1), readings_, columns);
    linear_weights_backward(grads, head_.step, cells_, later_grads, columns);
    linear_weights_backward(grads, head_.bend, cells_, bend_grads_, columns);
    linear_weights_backward(grads, head_.start, summary_, state_grads_, tile.count);
    inputs_backward(head_.start, 0, head_.phi_width, state_grads_, phi_grad, tile.count,
                    Plus{phi_grad});
  }

  const Regression& call_;
  const PlanHead& head_;
  const Index steps_, stride_;
  const Unroller teacher_;
  const Rows summary_, cells_, state_grads_, bend_grads_, readings_, results_, targets_, shifts_,
      ratios_, row_weights_;
};

}  // namespace ctfast::CTFAST_VARIANT
