// A whole loss and its gradients in one visit to each sequence, so that no activation leaves cache.
#pragma once

#include "heads.h"
#include "stack.h"

namespace ctfast::CTFAST_VARIANT {

struct Scorers {
  Scorers(Arena& arena, const Objective& objective, const Layout& layout, Index steps) {
    for (const Term& term : objective.terms)
      terms.emplace_back(arena, term, layout.phi.outputs, steps);
  }

  std::vector<Scorer> terms;
};

inline void objective(const StackCall& call, const StackInputs& inputs,
                      const Objective& objective) {
  const Layout& layout = call.layout;
  const Index terms = std::ssize(objective.terms);
  const bool backward = objective.weights_grad != nullptr;
  // A part's own sums are each term's loss, then each head's gradient.
  std::vector<Index> offsets{terms};
  for (const Term& term : objective.terms) offsets.push_back(offsets.back() + term.size());
  const Parts parts(call, backward, offsets.back());
  const Schedule schedule(parts.count, call.steps, call.threads);
  Stack stack(call);
  Scratch<Activations> activations(schedule.slots(), layout, call.steps, backward);
  Scratch<Gradients> gradients(backward ? schedule.slots() : 0, layout, call.steps);
  Scratch<Scorers> scorers(schedule.slots(), objective, layout, call.steps);

  schedule.run([&](Index part, int slot, Team team) {
    parts.each_sequence(part, [&](Index b) {
      const Pass pass = stack.pass(activations[slot], b, team);
      const Index length = pass.columns[0];
      const Rows phi_grad = backward ? gradients[slot].ends : Rows{};
      stack.forward(pass, inputs, [](Index, Index) {});
      if (backward) clear(phi_grad, layout.phi.outputs, length);
      float* sums = parts.own(part);
      for (Index i = 0; i < terms; ++i) {
        float* head_grad = objective.terms[i].weights_grad ? sums + offsets[i] : nullptr;
        sums[i] += scorers[slot].terms[i].score(pass.saved.phi, b * call.steps, length,
                                                objective.scored, phi_grad, head_grad);
      }
      if (backward) stack.backward(pass, gradients[slot], parts, part);
    });
  });

  if (backward) parts.total(parts.trunk(0), layout.size, objective.weights_grad);
  parts.total(parts.own(0), terms, objective.losses);
  for (Index i = 0; i < terms; ++i) {
    const Term& term = objective.terms[i];
    if (term.weights_grad) parts.total(parts.own(0) + offsets[i], term.size(), term.weights_grad);
  }
}

}  // namespace ctfast::CTFAST_VARIANT
