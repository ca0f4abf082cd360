// The plan head's rollout. Rows fill the lanes, and take their steps in tiles that stay in cache.
// See ctfast/engine/nn/plan_head.py.
#pragma once

#include "linear.h"
#include "team.h"

namespace ctfast::CTFAST_VARIANT {

constexpr Index kPlanRows = 48;  // three of the widest vectors, as `product` likes them
constexpr float kStateBound = 1e3f, kResultBound = 1e6f;

CTFAST_INLINE Ints is_inside(Vec x, float bound) { return (x < bound) & (x > -bound); }

// A `then` for a new state.
struct Bounded {
  Vec operator()(Index, Index, Vec x) const { return clamp(x, kStateBound); }
};

// A cell's rows are the linear model's state, its own state, the treatments and the hidden layer,
// which is named `bend` after its stored weights.
struct Cell {
  Cell(const PlanHead& head, Rows rows)
      : linear(rows),
        state(linear.from_row(head.linear_states())),
        treatments(state.from_row(head.width())),
        bend(treatments.from_row(head.treatments())) {}

  const Rows linear, state, treatments, bend;
};

// One worker's scratch memory for the part of a rollout that no backward pass reads.
class PlanStepper {
 public:
  PlanStepper(Arena& arena, const PlanHead& head)
      : head_(head),
        linear_inputs_(arena.rows(head.linear_step.inputs, kPlanRows)),
        linear_outputs_(arena.rows(head.linear_step.outputs, kPlanRows)),
        additions_(arena.rows(head.outcomes(), kPlanRows)) {}

  // From the representation and then the step's values, fills in the first cell's states, and the
  // results at the origin.
  void start(const float* weights, Rows summary, Cell first, Rows results, Index count) const {
    linear_forward(weights, head_.start, summary, first.state, count);
    linear_forward(head_.linear_weights, head_.linear_start, summary.from_row(head_.phi_width),
                   first.linear, count);
    clear(additions_, head_.outcomes(), count);
    clear(results, head_.outcomes(), count);
  }

  // From the states and treatments a of `now`, and the results `before`, fills in its hidden layer,
  // the states of `next`, and the readings and results of that step. A prime marks a next value:
  //   linear reading, linear' = linear_step([linear, a])
  //   hidden = elu(bend([linear, state, a]))
  //   state' = step([state, a, hidden])
  //   addition' = persistence * addition + read(state')
  //   reading = linear reading + addition' - keep * addition
  //   result' = keep * result + (1 + growth * result) * reading
  // States and results are clamped to their bounds. All are [width][count], and `results` may be
  // `before`.
  void step(const float* weights, Cell now, Cell next, Rows before, Rows readings, Rows results,
            Index count) const {
    const Index outcomes = head_.outcomes(), states = head_.linear_states();
    copy(linear_inputs_, now.linear, states, count);
    copy(linear_inputs_.from_row(states), now.treatments, head_.treatments(), count);
    linear_forward(head_.linear_weights, head_.linear_step, linear_inputs_, linear_outputs_, count);
    assign(next.linear, states, count, [&](Index f, Index t) {
      return clamp(load(linear_outputs_[outcomes + f] + t), kStateBound);
    });
    linear_forward(weights, head_.bend, now.linear, now.bend, count, Elu{});
    linear_forward(weights, head_.step, now.state, next.state, count, Bounded{});
    linear_forward(weights, head_.read, next.state, readings, count);
    assign(results, outcomes, count, [&](Index k, Index t) {
      const Form& form = head_.forms[k];
      const Vec added = load(additions_[k] + t), result = load(before[k] + t);
      const Vec addition = form.persistence * added + load(readings[k] + t);
      const Vec reading = load(linear_outputs_[k] + t) + (addition - form.keep * added);
      store(additions_[k] + t, addition);
      store(readings[k] + t, reading);
      return clamp(form.keep * result + (1.0f + form.growth * result) * reading, kResultBound);
    });
  }

 private:
  const PlanHead& head_;
  const Rows linear_inputs_;   // the linear model's state, then the treatments
  const Rows linear_outputs_;  // its readings, then its next state
  const Rows additions_;
};

inline Index cell_rows(const PlanHead& head) { return head.linear_states() + head.step.inputs; }

// One worker's scratch memory for rolling out a tile, with nothing kept for a backward pass.
class Unroller {
 public:
  Unroller(Arena& arena, const PlanHead& head)
      : summary(arena.rows(head.phi_width + head.values(), kPlanRows)),
        head_(head),
        stepper_(arena, head),
        cells_{arena.rows(cell_rows(head), kPlanRows), arena.rows(cell_rows(head), kPlanRows)},
        readings_(arena.rows(head.outcomes(), kPlanRows)),
        results_(arena.rows(head.outcomes(), kPlanRows)) {}

  // From `summary`. plan(step, to) writes a step's treatments, and emit(step, results) follows it.
  template <class Plan, class Emit>
  void run(const float* weights, Index count, Index steps, Plan plan, Emit emit) const {
    stepper_.start(weights, summary, {head_, cells_[0]}, results_, count);
    for (Index step = 0; step < steps; ++step) {
      const Cell now{head_, cells_[step % 2]}, next{head_, cells_[1 - step % 2]};
      plan(step, now.treatments);
      stepper_.step(weights, now, next, results_, readings_, results_, count);
      emit(step, results_);
    }
  }

  const Rows summary;  // the representation, then the step's values

 private:
  const PlanHead& head_;
  const PlanStepper stepper_;
  const Rows cells_[2], readings_, results_;
};

// Runs PlanStepper::step, which has the formula, from each origin along each of its regimes. Each
// such pair is a row.
inline void unroll(const UnrollCall& call) {
  const PlanHead& head = call.head;
  const Index rows = call.origins * call.regimes;
  const Index tiles = round_up(rows, kPlanRows) / kPlanRows;
  const Index values = head.values();
  const Index treatments = head.treatments(), outcomes = head.outcomes();
  const Schedule schedule(tiles, 1, tiles > 1 ? call.threads : 1);
  Scratch<Unroller> unrollers(schedule.slots(), head);

  schedule.run([&](Index tile, int slot, Team) {
    const Unroller& unroller = unrollers[slot];
    const Index first = tile * kPlanRows, count = std::min(kPlanRows, rows - first);
    Index origin[kPlanRows], regime[kPlanRows];
    for (Index t = 0; t < count; ++t) {
      origin[t] = (first + t) / call.regimes;
      regime[t] = call.shared ? (first + t) % call.regimes : first + t;
    }
    to_columns(unroller.summary, head.phi_width, count,
               [&](Index t) { return call.phi + origin[t] * head.phi_width; });
    to_columns(unroller.summary.from_row(head.phi_width), values, count,
               [&](Index t) { return call.values + origin[t] * values; });
    auto plan = [&](Index step, Rows to) {
      to_columns(to, treatments, count, [&](Index t) {
        return call.plans + (regime[t] * call.horizon + step) * treatments;
      });
    };
    auto emit = [&](Index step, Rows results) {
      for (Index t = 0; t < count; ++t) {
        for (Index k = 0; k < outcomes; ++k)
          call.out[((first + t) * call.horizon + step) * outcomes + k] = results[k][t];
      }
    };
    unroller.run(head.weights, count, call.horizon, plan, emit);
  });
}

}  // namespace ctfast::CTFAST_VARIANT
