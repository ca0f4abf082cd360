// Checks on the heads and losses that come from Python, and their records for the kernels.
#pragma once

#include <optional>
#include <tuple>

#include "checks.h"
#include "variants.h"

namespace ctfast {

using MaybeArray = std::optional<Array>;

// A head's weights and hidden width, then the groups, extra inputs, labels, row weights and factor;
// whether it is detached; and its gradient.
using TermArrays = std::tuple<Array, Index, std::vector<Index>, MaybeArray, MaybeArray, MaybeArray,
                              float, bool, MaybeArray>;

inline Term checked_head(const Array& weights, Index inputs, Index hidden, Index outputs) {
  for (Index width : {inputs, hidden, outputs}) {
    require(width >= 1 && width <= kMostSteps, "a head's widths must be from 1 to 2^30");
  }
  const Index second = (inputs + 1) * hidden;
  Term term{};
  term.hidden = {0, inputs * hidden, hidden, inputs};
  term.out = {second, second + outputs * hidden, outputs, hidden};
  term.weights = input("a head's weights", weights, {term.size()});
  return term;
}

inline Term checked_term(const StackCall& call, const TermArrays& arrays) {
  const auto& [weights, hidden, groups, extra, labels, row_weights, factor, detached, grad] =
      arrays;
  Index outputs = 0;
  for (Index size : groups) {
    require(size >= 0 && size <= 1 << 20, "a group's size must be from 0 to 2^20");
    outputs += std::max<Index>(size, 1);
  }
  const float* beside = extra ? input("extra", *extra, {call.batch, call.steps, kAny}) : nullptr;
  Term term = checked_head(weights, call.layout.phi.outputs + (extra ? extra->shape(2) : 0), hidden,
                           outputs);
  term.extra = beside;
  term.groups = groups;
  term.factor = factor;
  term.detached = detached;
  if (labels) term.labels = input("labels", *labels, {call.batch, call.steps, std::ssize(groups)});
  if (row_weights) term.row_weights = input("row weights", *row_weights, {call.batch, call.steps});
  if (grad) term.weights_grad = output("a head's gradient", *grad, {term.size()});
  return term;
}

// The plan head's weights and the linear model's, the outcomes' forms, and then three sizes: the
// width of the cell's state, the linear model's states, and the fading sums among a step's values.
using PlanHeadArrays = std::tuple<Array, Array, Array, Index, Index, Index>;

inline PlanHead checked_plan_head(const PlanHeadArrays& arrays, Index phi_width, Index values,
                                  Index treatments) {
  const auto& [weights, linear_weights, forms, width, states, sums] = arrays;
  PlanHead head{};
  head.forms = reinterpret_cast<const Form*>(input("forms", forms, {kAny, 5}));
  head.phi_width = phi_width;
  const Index outcomes = forms.shape(0);
  for (Index size : {width, phi_width, values, treatments, outcomes}) {
    require(size >= 1 && size <= 1 << 20, "the plan head's widths must be from 1 to 2^20");
  }
  require(states >= 0 && states <= width, "the linear model must be no wider than the cell");
  require(sums >= 0 && sums < values, "the fading sums must be among a step's values");
  Index used = 0;
  auto next = [&](Index outputs, Index inputs) {
    const Linear map{used, used + outputs * inputs, outputs, inputs};
    used = map.bias + outputs;
    return map;
  };
  head.start = next(width, phi_width + values - sums);
  head.bend = next(width, states + width + treatments);
  head.step = next(width, 2 * width + treatments);
  head.read = next(outcomes, width);
  head.weights = input("the plan head's weights", weights, {used});
  used = 0;
  head.linear_start = next(states, values);
  head.linear_step = next(outcomes + states, states + treatments);
  head.linear_weights = input("the linear model's weights", linear_weights, {used});
  return head;
}

// The head and the teacher's weights, then the values, the next steps' representation and values,
// the plans, labels, shifts, ratios, row weights, factors and gradient.
using RegressionArrays = std::tuple<PlanHeadArrays, Array, Array, MaybeArray, MaybeArray, Array,
                                    Array, Array, Array, Array, Array, MaybeArray>;

inline Regression checked_regression(Index batch, Index steps, Index phi_width,
                                     const RegressionArrays& arrays) {
  const auto& [head, teacher, values, next_phi, next_values, plans, labels, shifts, ratios,
               row_weights, factors, grad] = arrays;
  Regression io{};
  io.values = input("values", values, {batch, steps, kAny});
  io.plans = input("plans", plans, {batch, steps, kAny, kAny});
  io.head = checked_plan_head(head, phi_width, values.shape(2), plans.shape(3));
  io.depth = plans.shape(2);
  require(io.depth >= 1 && io.depth <= 1 << 16, "the depth must be from 1 to 2^16");
  io.teacher = input("the teacher's weights", teacher, {io.head.size()});
  require(next_phi.has_value() == next_values.has_value(), "next_values comes with next_phi");
  if (next_phi) {
    io.next_phi = input("next_phi", *next_phi, {batch, steps, phi_width});
    io.next_values = input("next_values", *next_values, {batch, steps, io.head.values()});
  }
  const Index outcomes = io.head.outcomes();
  io.labels = input("labels", labels, {batch, steps, outcomes});
  io.shifts = input("shifts", shifts, {batch, steps, outcomes});
  io.ratios = input("ratios", ratios, {batch, steps, outcomes});
  io.row_weights = input("row weights", row_weights, {batch, steps});
  io.factors = input("factors", factors, {io.depth});
  if (grad) io.weights_grad = output("the plan head's gradient", *grad, {io.head.size()});
  return io;
}

}  // namespace ctfast
