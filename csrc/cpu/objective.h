// A whole loss and its gradients in one visit to each group, so that no activation leaves cache.
#pragma once

#include "heads.h"
#include "regression.h"
#include "stack.h"

namespace ctfast::CTFAST_VARIANT {

struct Scorers {
  Scorers(Arena& arena, const Objective& objective, const Layout& layout, Index columns) {
    for (const Term& term : objective.terms)
      terms.emplace_back(arena, term, layout.phi.outputs, columns);
    if (objective.regression) regressor.emplace(arena, *objective.regression);
  }

  std::vector<Scorer> terms;
  std::optional<Regressor> regressor;
};

// A call whose sequences end at their last scored steps, since no loss depends on a later one. A
// teacher reads one step more.
struct ScoredCall {
  ScoredCall(const StackCall& whole, const Objective& objective)
      : lengths(whole.lengths, whole.lengths + whole.batch), splits(whole.batch), call(whole) {
    const bool is_taught = objective.regression && objective.regression->depth > 1;
    for (Index b = 0; b < whole.batch; ++b) {
      while (lengths[b] && !objective.scored[b * whole.steps + lengths[b] - 1]) --lengths[b];
      if (is_taught && lengths[b]) lengths[b] = std::min(lengths[b] + 1, whole.lengths[b]);
      splits[b] = std::min(whole.splits[b], lengths[b]);
    }
    call.lengths = lengths.data();
    call.splits = splits.data();
  }

  std::vector<std::int64_t> lengths, splits;
  StackCall call;
};

// Computes the losses, [terms + depth], from inputs of [batch, steps, width], and the gradients of
//   sum_i factor[i] * (term i's loss) + sum_d factors[d] * (the regression's loss at depth d)
// in the weights that want one. Each loss is a sum over the scored steps, of a function
// of the trunk's phi. Scorer::losses and Regressor::score have their formulas.
inline void objective(const StackCall& whole, const StackInputs& inputs,
                      const Objective& objective) {
  const ScoredCall scored(whole, objective);
  const StackCall& call = scored.call;
  const Layout& layout = call.layout;
  const Groups groups(call, true);
  const Index terms = std::ssize(objective.terms);
  const bool backward = objective.weights_grad != nullptr;
  const std::optional<Regression>& regression = objective.regression;
  const Index losses = terms + (regression ? regression->depth : 0);
  // A part's own sums are the losses, then each term's gradient, then the plan head's.
  std::vector<Index> offsets{losses};
  for (const Term& term : objective.terms) offsets.push_back(offsets.back() + term.size());
  const Parts parts(groups.count, call.threads, backward ? &layout : nullptr,
                    offsets.back() + (regression ? regression->head.size() : 0));
  const Schedule schedule(parts.count, call.steps, call.threads);
  Stack stack(call, groups);
  Scratch<Activations> activations(schedule.slots(), layout, groups.columns, backward);
  Scratch<Gradients> gradients(backward ? schedule.slots() : 0, layout, groups.columns);
  Scratch<Scorers> scorers(schedule.slots(), objective, layout, groups.columns);

  schedule.run([&](Index part, int slot, Team team) {
    parts.each_item(part, [&](Index group) {
      const Pass pass = stack.pass(activations[slot], group, team);
      const Records& records = pass.group.all;
      const Rows phi_grad = backward ? gradients[slot].ends : Rows{};
      stack.forward(pass, inputs, [](Index, Index) {});
      if (objective.phi) records.write(objective.phi, layout.phi.outputs, pass.saved.phi);
      if (backward) clear(phi_grad, layout.phi.outputs, records.columns);
      float* sums = parts.own(part);
      for (Index i = 0; i < terms; ++i) {
        float* head_grad = objective.terms[i].weights_grad ? sums + offsets[i] : nullptr;
        sums[i] += scorers[slot].terms[i].score(pass.saved.phi, records, objective.scored, phi_grad,
                                                head_grad);
      }
      if (regression) {
        scorers[slot].regressor->score(pass.saved.phi, records, objective.scored, phi_grad,
                                       sums + terms, backward ? sums + offsets.back() : nullptr);
      }
      if (backward) stack.backward(pass, gradients[slot], parts, part);
    });
  });

  if (backward) {
    parts.total(parts.trunk(0), layout.size, objective.weights_grad);
    stack.folded.unfold(objective.weights_grad);
  }
  parts.total(parts.own(0), losses, objective.losses);
  if (regression && backward) {
    parts.total(parts.own(0) + offsets.back(), regression->head.size(), regression->weights_grad);
  }
  for (Index i = 0; i < terms; ++i) {
    const Term& term = objective.terms[i];
    if (term.weights_grad) parts.total(parts.own(0) + offsets[i], term.size(), term.weights_grad);
  }
}

}  // namespace ctfast::CTFAST_VARIANT
