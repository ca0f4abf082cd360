// The rollout of means under fixed plans. The futures form a tree, in which a node is one step of
// all the plans that begin alike from one origin. A level of nodes fills the lanes.
#pragma once

#include "../prefixes.h"
#include "decode_step.h"
#include "heads.h"

namespace ctfast::CTFAST_VARIANT {

struct Tree {
  explicit Tree(const RolloutCall& call) : horizon(call.horizon), levels{0} {
    const Origins& origins = call.origins;
    const Prefixes prefixes(origins.futures, horizon,
                            {{origins.unit, 1},
                             {origins.seen, 1},
                             {call.phi, origins.layout.phi.outputs},
                             {call.level, call.head.out.outputs}},
                            {{call.plans, origins.layout.embed[0].inputs}});
    nodes.resize(origins.futures * horizon);
    for (Index step = 0; step < horizon; ++step) {
      for (Index i = 0; i < origins.futures; ++i) {
        if (prefixes.shared[i] <= step) futures.push_back(prefixes.order[i]);
        nodes[prefixes.order[i] * horizon + step] = std::ssize(futures) - 1;
      }
      levels.push_back(std::ssize(futures));
    }
  }

  // The node at an earlier step, on the way to this one.
  Index ancestor(Index node, Index step) const { return nodes[futures[node] * horizon + step]; }

  Index horizon;
  std::vector<Index> levels;   // where each step's nodes begin, and where the last end
  std::vector<Index> futures;  // for each node, one that passes through it
  std::vector<Index> nodes;    // [futures, horizon]
};

// Takes each predicted outcome as if it had been seen. From the origin's phi and level, at step t:
//   level = decode(head([phi, plans[t]]), level), which is out[t]
//   phi = the trunk's next step, on plans[t] and the encoding of that level, without covariates
// `plans` is [futures, horizon, width], and `out` is [futures, horizon, outcomes].
inline void roll_out(const RolloutCall& call) {
  const Origins& origins = call.origins;
  const Layout& layout = origins.layout;
  const Index phi_width = layout.phi.outputs, treatments = layout.embed[0].inputs;
  const Index outcomes = call.head.out.outputs;
  const Tree tree(call);
  const Index advanced = tree.levels[call.horizon - 1];  // the last step's nodes are only predicted
  const Buffer own(advanced * layout.cached()), phi(advanced * phi_width);
  std::vector<double> levels(tree.futures.size() * outcomes);
  Tables tables(origins);
  Scratch<Stepper> steppers(call.threads, origins);
  Scratch<Predictor> predictors(call.threads, call.head, kTile);

  auto take_step = [&](Index step, Index first, Index count, int slot) {
    const Activations& saved = steppers[slot].saved;
    const Predictor& head = predictors[slot];
    const Index* futures = tree.futures.data() + first;
    auto planned = [&](Index i) {
      return call.plans + (futures[i] * call.horizon + step) * treatments;
    };
    to_columns(head.in, phi_width, count, [&](Index i) -> const float* {
      return step ? phi.data() + tree.ancestor(first + i, step - 1) * phi_width
                  : call.phi + futures[i] * phi_width;
    });
    to_columns(head.in.from_row(phi_width), treatments, count, planned);
    head.forward(count);

    std::int64_t unit[kTile], seen[kTile];
    clear(saved.inputs[1], layout.embed[1].inputs, count);
    for (Index i = 0; i < count; ++i) {
      const double* before = step ? &levels[tree.ancestor(first + i, step - 1) * outcomes]
                                  : call.level + futures[i] * outcomes;
      Rows inputs = saved.inputs[1].from_column(i);
      for (Index k = 0; k < outcomes; ++k) {
        const Outcome& outcome = call.outcomes[k];
        const double level = outcome.decode(head.out[k][i], before[k]);
        levels[(first + i) * outcomes + k] = level;
        outcome.write(inputs.data, inputs.stride, level, before[k], false);
        inputs = inputs.from_row(outcome.width());
      }
      unit[i] = origins.unit[futures[i]];
      seen[i] = origins.seen[futures[i]];
    }
    if (first >= advanced) return;

    to_columns(saved.inputs[0], treatments, count, planned);
    auto record = [&](Index i, Index earlier) {
      return own.data() + tree.ancestor(first + i, earlier) * layout.cached();
    };
    steppers[slot].decode_step(tables, Tile{unit, seen, seen, count, step}, false,
                               OwnRecords<decltype(record)>{layout, step, record});
    to_records(phi.data() + first * phi_width, phi_width, count, saved.phi);
  };

  for (Index step = 0; step < call.horizon; ++step) {
    const Index begin = tree.levels[step], count = tree.levels[step + 1] - begin;
    const Index group = tile_for(count, call.threads);
    Schedule(round_up(count, group) / group, 1, call.threads).run([&](Index task, int slot, Team) {
      take_step(step, begin + task * group, std::min(group, count - task * group), slot);
    });
  }
  for (Index i = 0; i < std::ssize(tree.nodes); ++i) {
    std::copy_n(&levels[tree.nodes[i] * outcomes], outcomes, call.out + i * outcomes);
  }
}

}  // namespace ctfast::CTFAST_VARIANT
