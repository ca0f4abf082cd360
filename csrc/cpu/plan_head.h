// The plan head's rollout. Rows fill the lanes, and take their steps in tiles that stay in cache.
// See ctfast/nn/plan_head.py.
#pragma once

#include "linear.h"
#include "team.h"

namespace ctfast::CTFAST_VARIANT {

constexpr Index kPlanRows = 48;  // three of the widest vectors, as `product` likes them
constexpr float kStateBound = 1e3f, kResultBound = 1e6f;

// NaN stays NaN.
CTFAST_INLINE Vec bounded(Vec x, float bound) {
  return -max(splat(-bound), -max(splat(-bound), x));
}

CTFAST_INLINE Ints is_inside(Vec x, float bound) { return (x < bound) & (x > -bound); }

// A `then` for a new state.
struct Bounded {
  Vec operator()(Index, Index, Vec x) const { return bounded(x, kStateBound); }
};

// An outcome's result, from the one before and this step's reading.
CTFAST_INLINE Vec accumulated(const Form& form, Vec before, Vec reading) {
  return bounded(form.keep * before + (1.0f + form.growth * before) * reading, kResultBound);
}

// A cell's rows are the state, the treatments and the bend. From the first two of `now`, this
// fills in its bend, and the state of `next`.
inline void plan_step(const PlanHead& head, const float* weights, Rows now, Rows next,
                      Index count) {
  linear_forward(weights, head.bend, now, now.from_row(head.bend.inputs), count, Elu{});
  linear_forward(weights, head.step, now, next, count, Bounded{});
}

// One worker's scratch memory for rolling out a tile, with nothing kept for a backward pass.
class Unroller {
 public:
  Unroller(Arena& arena, const PlanHead& head)
      : summary(arena.rows(head.start.inputs, kPlanRows)),
        head_(head),
        cells_{arena.rows(head.step.inputs, kPlanRows), arena.rows(head.step.inputs, kPlanRows)},
        results_(arena.rows(head.read.outputs, kPlanRows)) {}

  // From `summary`. plan(step, to) writes a step's treatments, and emit(step, results) follows it.
  template <class Plan, class Emit>
  void run(const float* weights, Index count, Index steps, Plan plan, Emit emit) const {
    linear_forward(weights, head_.start, summary, cells_[0], count);
    clear(results_, head_.read.outputs, count);
    for (Index step = 0; step < steps; ++step) {
      const Rows now = cells_[step % 2], next = cells_[1 - step % 2];
      plan(step, now.from_row(head_.width()));
      plan_step(head_, weights, now, next, count);
      linear_forward(weights, head_.read, next, results_, count,
                     [forms = head_.forms, before = results_](Index k, Index t, Vec reading) {
                       return accumulated(forms[k], load(before[k] + t), reading);
                     });
      emit(step, results_);
    }
  }

  const Rows summary;  // the representation, then the step's values

 private:
  const PlanHead& head_;
  const Rows cells_[2], results_;
};

inline void unroll(const UnrollCall& call) {
  const PlanHead& head = call.head;
  const Index tiles = round_up(call.rows, kPlanRows) / kPlanRows;
  const Index values = head.start.inputs - head.phi_width;
  const Index treatments = head.treatments(), outcomes = head.read.outputs;
  const Schedule schedule(tiles, 1, tiles > 1 ? call.threads : 1);
  Scratch<Unroller> unrollers(schedule.slots(), head);

  schedule.run([&](Index tile, int slot, Team) {
    const Unroller& unroller = unrollers[slot];
    const Index first = tile * kPlanRows, count = std::min(kPlanRows, call.rows - first);
    to_columns(unroller.summary, head.phi_width, count,
               [&](Index t) { return call.phi + (first + t) * head.phi_width; });
    to_columns(unroller.summary.from_row(head.phi_width), values, count,
               [&](Index t) { return call.values + (first + t) * values; });
    auto place = [&](Index t, Index step) { return (first + t) * call.horizon + step; };
    auto plan = [&](Index step, Rows to) {
      to_columns(to, treatments, count,
                 [&](Index t) { return call.plans + place(t, step) * treatments; });
    };
    auto emit = [&](Index step, Rows results) {
      for (Index t = 0; t < count; ++t) {
        for (Index k = 0; k < outcomes; ++k)
          call.out[place(t, step) * outcomes + k] = results[k][t];
      }
    };
    unroller.run(head.weights, count, call.horizon, plan, emit);
  });
}

}  // namespace ctfast::CTFAST_VARIANT
