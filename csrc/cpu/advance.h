// One step of a rollout for many branches, which take the place of a sequence's steps in the trunk.
#pragma once

#include "decode.h"

namespace ctfast::CTFAST_VARIANT {

inline void advance(const AdvanceCall& call) {
  const Layout& layout = call.layout;
  // A register tile of branches for each task, or fewer where that gives more threads a task.
  const Index group = std::min(
      3 * kLanes, round_up(call.branches / call.threads + (call.branches < call.threads), kLanes));
  const Index groups = round_up(call.branches, group) / group;
  const Schedule schedule(groups, 1, call.threads);
  Scratch<ReversedTable> tables(2, layout);
  tables[0].fill(layout, call.weights + layout.key_table);
  tables[1].fill(layout, call.weights + layout.value_table);
  Scratch<Activations> activations(schedule.slots(), layout, group, false);
  Scratch<Decoder> decoders(call.threads, call);

  schedule.run([&](Index task, int slot, Team team) {
    const Activations& saved = activations[slot];
    const Index first = task * group, count = std::min(group, call.branches - first);
    const Index covariates = call.inputs[kCovariates] ? count : 0;
    const Pass pass{layout, call.weights, saved, {count, count, covariates}, {}, 0, team};
    auto has_covariates = [&](Index i) {
      return i < covariates && call.split[first + i] > call.seen[first + i] + call.taken;
    };
    for (Index i = 0; i < group; ++i) saved.has_covariates[i] = has_covariates(i);
    for (Index a = 0; a < layout.streams; ++a) {
      const Index width = layout.embed[a].inputs;
      to_columns(saved.inputs[a], width, pass.columns[a], [&](Index i) {
        return a != kCovariates || has_covariates(i) ? call.inputs[a] + (first + i) * width
                                                     : nullptr;
      });
    }
    const Index statics = layout.embed_static.inputs;
    to_columns(saved.statics, statics, count,
               [&](Index i) { return call.statics + call.unit[first + i] * statics; });

    auto attend = [&](const Site& site, int worker) {
      const Stream reader = saved.stream(site.layer, site.reader),
                   source = saved.stream(site.layer, site.source);
      const Index row = site.head * layout.head_width();
      decoders[worker].attend(tables[0], tables[1], site, first, pass.columns[site.reader],
                              reader.query(site.reader, site.source).from_row(row),
                              source.key(site.reader).from_row(row),
                              source.value(site.reader).from_row(row),
                              reader.out(site.source).from_row(row));
    };
    auto remember = [&](Index layer, Index a) {
      const Index rows = 2 * layout.streams * layout.hidden;
      const Rows from = saved.stream(layer, a).key(0);
      for (Index i = 0; i < pass.columns[a]; ++i) {
        float* step = call.own + ((first + i) * call.room + call.taken) * layout.cached();
        to_records(step + (layer * layout.streams + a) * rows, rows, 1, from.from_column(i));
      }
    };
    trunk_forward(pass, attend, remember);
    to_records(call.phi + first * layout.phi.outputs, layout.phi.outputs, count, saved.phi);
  });
}

}  // namespace ctfast::CTFAST_VARIANT
