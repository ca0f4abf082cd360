// The plan head's loss and its backward pass, for one group of sequences. The teacher rolls out
// from each next step, and the student from the step itself. See
// ctfast/engine/backends/definitions.py.
#pragma once

#include "parts.h"
#include "plan_head.h"
#include "records.h"

namespace ctfast::CTFAST_VARIANT {

// One worker's scratch memory. A tile's depths lie side by side, each `count` columns wide, so that
// a weight's gradient is one long product.
class Regressor {
 public:
  Regressor(Arena& arena, const Regression& call)
      : call_(call),
        head_(call.head),
        stride_(stride_for((call.depth + 1) * kPlanRows)),
        teacher_(arena, head_),
        stepper_(arena, head_),
        summary_(arena.rows(head_.phi_width + head_.values(), kPlanRows)),
        cells_(arena.rows(cell_rows(head_), stride_)),
        state_grads_(arena.rows(head_.width(), stride_)),
        bend_grads_(arena.rows(head_.bend.outputs, stride_)),
        readings_(arena.rows(head_.outcomes(), stride_)),
        results_(arena.rows(head_.outcomes(), stride_)),
        targets_(arena.rows(head_.outcomes(), stride_)),
        shifts_(arena.rows(head_.outcomes(), kPlanRows)),
        ratios_(arena.rows(head_.outcomes(), kPlanRows)),
        row_weights_(arena.rows(1, kPlanRows)) {}

  // Adds the losses of some records to losses[depth]. For a scored step, with the
  // student's results z[d] under its plan and m = max(1, 1 + growth * z[d - 1]):
  //   y[0] = label, and y[d] = shift + ratio * (the teacher's mean d - 1 from the next step)
  //   at_risk[d] = the product over earlier depths of max(0, 1 - the sum of the final outcomes' y)
  //   loss = softplus(z) - z * y for a logit, and else ((z - y) / m)^2
  //   losses[d] += row weight * at_risk[d] * the sum of loss over the outcomes whose y is not NaN
  // Adds the gradients of sum_d factors[d] * losses[d], with y and m held fixed, to `phi_grad` and
  // `weights_grad`, unless those are null. phi and its gradient are [representation][columns].
  void score(Rows phi, const Records& records, const bool* scored, Rows phi_grad, float* losses,
             float* weights_grad) const {
    for (Index begin = 0, end = 0; end < records.columns; begin = end) {
      Tile tile;
      for (; end < records.columns && tile.count < kPlanRows; end += kLanes) {
        if (!tile.add(records, end, scored)) {
          if (tile.count) break;
          begin += kLanes;
        }
      }
      if (!tile.count) continue;
      gather(tile, phi.from_column(begin));
      if (call_.depth > 1) {
        gather_next(tile, phi, records, begin);
        teach(tile);
      }
      forward(tile);
      add_losses(tile, losses);
      if (weights_grad) backward(tile, phi_grad.from_column(begin), weights_grad);
    }
  }

 private:
  // Neighbouring vectors of columns, each of which has a scored step.
  struct Tile {
    // Adds the vector at that column, unless it has none.
    bool add(const Records& records, Index column, const bool* scored) {
      bool any = false;
      for (Index lane = 0; lane < kLanes; ++lane) {
        const Index index = records[column + lane];
        indices[count + lane] = index >= 0 && scored[index] ? index : -1;
        any |= indices[count + lane] >= 0;
      }
      if (any) count += kLanes;
      return any;
    }

    Rows at(Rows matrix, Index depth) const { return matrix.from_column(depth * count); }

    Index count = 0;
    Index indices[kPlanRows];  // into [batch, steps], or -1 for a column that is not scored
  };

  Cell cell(const Tile& tile, Index depth) const { return {head_, tile.at(cells_, depth)}; }

  // Each scored step's record in a [batch, steps, stride] array. Other columns are 0.
  void read(const Tile& tile, Rows to, const float* array, Index width, Index stride) const {
    to_columns(to, width, tile.count, [&](Index t) {
      return tile.indices[t] < 0 ? nullptr : array + tile.indices[t] * stride;
    });
  }

  void gather(const Tile& tile, Rows phi) const {
    const Index values = head_.values();
    const Index treatments = head_.treatments(), outcomes = head_.outcomes();
    copy(summary_, phi, head_.phi_width, tile.count);
    read(tile, summary_.from_row(head_.phi_width), call_.values, values, values);
    for (Index depth = 0; depth < call_.depth; ++depth) {
      read(tile, cell(tile, depth).treatments, call_.plans + depth * treatments, treatments,
           call_.depth * treatments);
    }
    read(tile, targets_, call_.labels, outcomes, outcomes);
    read(tile, shifts_, call_.shifts, outcomes, outcomes);
    read(tile, ratios_, call_.ratios, outcomes, outcomes);
    read(tile, row_weights_, call_.row_weights, 1, 1);
  }

  // Fills in what the teacher starts from. The tile begins at that column of `phi`.
  void gather_next(const Tile& tile, Rows phi, const Records& records, Index begin) const {
    const Index width = head_.phi_width, values = head_.values();
    const Rows next_values = teacher_.summary.from_row(width);
    if (call_.next_phi) {
      read(tile, teacher_.summary, call_.next_phi, width, width);
      return read(tile, next_values, call_.next_values, values, values);
    }
    Tile next = tile;
    for (Index t = 0; t < tile.count; ++t) {
      const Index column = records.next(begin + t);
      const Index index = next.indices[t] = tile.indices[t] < 0 ? -1 : records[column];
      for (Index f = 0; f < width; ++f) teacher_.summary[f][t] = index < 0 ? 0.0f : phi[f][column];
    }
    read(next, next_values, call_.values, values, values);
  }

  // Fills in the targets past the first depth.
  void teach(const Tile& tile) const {
    auto plan = [&](Index step, Rows to) {
      copy(to, cell(tile, step + 1).treatments, head_.treatments(), tile.count);
    };
    auto emit = [&](Index step, Rows results) {
      assign(tile.at(targets_, step + 1), head_.outcomes(), tile.count, [&](Index k, Index t) {
        const Vec result = load(results[k] + t);
        const Vec mean = head_.forms[k].logit ? sigmoid(result) : result;
        return load(shifts_[k] + t) + load(ratios_[k] + t) * mean;
      });
    };
    teacher_.run(call_.teacher, tile.count, call_.depth - 1, plan, emit);
  }

  // Fills in the cells, the readings and the results, which begin with one depth of zeros.
  void forward(const Tile& tile) const {
    stepper_.start(head_.weights, summary_, cell(tile, 0), results_, tile.count);
    for (Index depth = 0; depth < call_.depth; ++depth) {
      stepper_.step(head_.weights, cell(tile, depth), cell(tile, depth + 1),
                    tile.at(results_, depth), tile.at(readings_, depth),
                    tile.at(results_, depth + 1), tile.count);
    }
  }

  // Adds to the losses of `score`, and replaces the targets by the results' gradients.
  CTFAST_KERNEL void add_losses(const Tile& tile, float* losses) const {
    for (Index depth = 0; depth < call_.depth; ++depth) {
      const Rows results = tile.at(results_, depth + 1), targets = tile.at(targets_, depth);
      const Rows before = tile.at(results_, depth);
      Vec total{};
      for (Index t = 0; t < tile.count; t += kLanes) {
        const Vec weight = load(row_weights_[0] + t);
        Vec ended{};
        for (Index k = 0; k < head_.outcomes(); ++k) {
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

  // Replaces the readings by the gradients of what was read from the state. From the last depth:
  //   g[d] = dresult[d] + g[d + 1] * (keep + growth * reading[d + 1]), or 0 if d was clamped
  //   dreading[d] = g[d] * (1 + growth * result[d - 1])
  //   daddition[d] = dreading[d] + persistence * daddition[d + 1] - keep * dreading[d + 1]
  CTFAST_KERNEL void readings_backward(const Tile& tile) const {
    for (Index k = 0; k < head_.outcomes(); ++k) {
      const Form& form = head_.forms[k];
      for (Index t = 0; t < tile.count; t += kLanes) {
        Vec to_result{}, to_addition{};  // the gradients that later depths pass back
        for (Index depth = call_.depth - 1; depth >= 0; --depth) {
          const Index column = depth * tile.count + t;
          const Ints free = is_inside(load(results_[k] + column + tile.count), kResultBound);
          const Vec grad = only(free, load(targets_[k] + column) + to_result);
          const Vec reading_grad = grad * (1.0f + form.growth * load(results_[k] + column));
          const Vec addition_grad = reading_grad + to_addition;
          to_result = grad * (form.keep + form.growth * load(readings_[k] + column));
          to_addition = form.persistence * addition_grad - form.keep * reading_grad;
          store(readings_[k] + column, addition_grad);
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
    const Index width = head_.width(), columns = call_.depth * tile.count;
    const Rows later_grads = tile.at(state_grads_, 1);
    readings_backward(tile);
    clear(state_grads_, width, tile.count);
    linear_input_backward(head_.weights, head_.read, readings_, later_grads, columns);
    for (Index depth = call_.depth - 1; depth >= 0; --depth) {
      const Rows next = cell(tile, depth + 1).state, next_grad = tile.at(later_grads, depth);
      const Rows bend = cell(tile, depth).bend;
      const Rows bend_grad = tile.at(bend_grads_, depth), grad = tile.at(state_grads_, depth);
      assign(next_grad, width, tile.count, [&](Index f, Index t) {
        return only(is_inside(load(next[f] + t), kStateBound), load(next_grad[f] + t));
      });
      inputs_backward(
          head_.step, width + head_.treatments(), width, next_grad, bend_grad, tile.count,
          [=](Index f, Index t, Vec dy) { return Elu::backward(load(bend[f] + t), dy); });
      inputs_backward(head_.step, 0, width, next_grad, grad, tile.count, Plus{grad});
      inputs_backward(head_.bend, head_.linear_states(), width, bend_grad, grad, tile.count,
                      Plus{grad});
    }
    linear_weights_backward(grads, head_.read, cell(tile, 1).state, readings_, columns);
    linear_weights_backward(grads, head_.step, cell(tile, 0).state, later_grads, columns);
    linear_weights_backward(grads, head_.bend, cells_, bend_grads_, columns);
    linear_weights_backward(grads, head_.start, summary_, state_grads_, tile.count);
    inputs_backward(head_.start, 0, head_.phi_width, state_grads_, phi_grad, tile.count,
                    Plus{phi_grad});
  }

  const Regression& call_;
  const PlanHead& head_;
  const Index stride_;
  const Unroller teacher_;
  const PlanStepper stepper_;
  const Rows summary_, cells_, state_grads_, bend_grads_, readings_, results_, targets_, shifts_,
      ratios_, row_weights_;
};

// A regressor for a representation that comes as records.
struct RecordRegressor {
  RecordRegressor(Arena& arena, const RegressCall& call)
      : regressor(arena, call.regression),
        phi(arena.rows(call.regression.head.phi_width, stride_for(call.steps))),
        phi_grad(arena.rows(call.regression.head.phi_width, stride_for(call.steps))) {}

  const Regressor regressor;
  const Rows phi, phi_grad;
};

// Sums Regressor::score over a batch, for a fixed phi of [batch, steps, representation]. It writes
// the losses, [depth], and the gradient of the plan head's weights.
inline void regress(const RegressCall& call) {
  const Regression& regression = call.regression;
  const Index width = regression.head.phi_width, depth = regression.depth;
  // A part's own sums are the losses, then the gradient.
  const Parts parts(call.batch, call.threads, nullptr, depth + regression.head.size());
  const Schedule schedule(parts.count, 1, call.threads);
  Scratch<RecordRegressor> workers(schedule.slots(), call);
  schedule.run([&](Index part, int slot, Team) {
    const RecordRegressor& worker = workers[slot];
    parts.each_item(part, [&](Index b) {
      const Records records = Records::along(b, call.steps, call.steps);
      records.read(worker.phi, call.phi, width);
      clear(worker.phi_grad, width, call.steps);
      worker.regressor.score(worker.phi, records, call.scored, worker.phi_grad, parts.own(part),
                             parts.own(part) + depth);
    });
  });
  parts.total(parts.own(0), depth, call.losses);
  parts.total(parts.own(0) + depth, regression.head.size(), regression.weights_grad);
}

}  // namespace ctfast::CTFAST_VARIANT
