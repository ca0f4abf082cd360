// One step of a rollout for many branches, which take the place of a sequence's steps in the trunk.
#pragma once

#include "decode.h"

namespace ctfast::CTFAST_VARIANT {

// A whole tile of branches, or fewer where that gives more threads a task.
inline Index tile_for(Index branches, int threads) {
  return std::min(kTile, round_up(std::max<Index>(branches / threads, 1), kLanes));
}

// The tables of a call, which all its workers read.
struct Tables {
  explicit Tables(const Origins& origins) : both(2, origins.layout) {
    both[0].fill(origins.layout, origins.weights + origins.layout.key_table);
    both[1].fill(origins.layout, origins.weights + origins.layout.value_table);
  }

  Scratch<ReversedTable> both;
};

// One worker's memory for advancing a tile of branches.
struct Stepper {
  Stepper(Arena& arena, const Origins& origins)
      : origins(origins), saved(arena, origins.layout, kTile, false), decoder(arena, origins) {}

  // Fills saved.phi from saved.inputs. With `covariates` false, that stream is not read.
  template <class Own>
  void decode_step(Tables& tables, const Tile& tile, bool covariates, const Own& own) {
    const Layout& layout = origins.layout;
    const Index count = tile.count;
    Pass pass{layout, origins.weights, saved, {count, count, covariates ? count : 0}, {},
              {},     Team{1}};
    pass.alone = tile.alone;
    for (Index i = 0; i < kTile; ++i) saved.has_covariates[i] = i < count && tile.has_covariates(i);
    const Index statics = layout.embed_static.inputs;
    to_columns(saved.statics, statics, count,
               [&](Index i) { return origins.statics + tile.unit[i] * statics; });
    decoder.start(tile, tables.both[0], tables.both[1]);

    auto attend = [&](const Site& site, int) {
      const Stream reader = saved.stream(site.layer, site.reader),
                   source = saved.stream(site.layer, site.source);
      const Index row = site.head * layout.head_width();
      decoder.attend(site, own, pass.columns[site.reader],
                     reader.query(site.reader, site.source).from_row(row),
                     source.key(site.reader).from_row(row), source.value(site.reader).from_row(row),
                     reader.out(site.source).from_row(row));
    };
    auto remember = [&](Index layer, Index a) {
      own.keep(layer, a, saved.stream(layer, a).key(0), pass.columns[a]);
    };
    trunk_forward(pass, attend, remember);
  }

  const Origins& origins;
  Activations saved;
  Decoder decoder;
};

// Computes phi, [futures, representation], for one new step of each future: trunk_forward on its
// inputs, [futures, width], with Decoder::attend for attention. The step's keys and values go to
// own[:, taken].
inline void decode_step(const DecodeStepCall& call) {
  const Origins& origins = call.origins;
  const Layout& layout = origins.layout;
  const Index group = tile_for(origins.futures, call.threads);
  const Schedule schedule(round_up(origins.futures, group) / group, 1, call.threads);
  Tables tables(origins);
  Scratch<Stepper> steppers(schedule.slots(), origins);

  schedule.run([&](Index task, int slot, Team) {
    const Activations& saved = steppers[slot].saved;
    const Index first = task * group, count = std::min(group, origins.futures - first);
    const Tile tile{origins.unit + first, origins.seen + first, call.split + first, count,
                    call.taken};
    for (Index a = 0; a < layout.streams && call.inputs[a]; ++a) {
      const Index width = layout.embed[a].inputs;
      to_columns(saved.inputs[a], width, count, [&](Index i) {
        return a != kCovariates || tile.has_covariates(i) ? call.inputs[a] + (first + i) * width
                                                          : nullptr;
      });
    }
    auto record = [&](Index i, Index step) {
      return call.own + ((first + i) * call.room + step) * layout.cached();
    };
    const OwnRecords<decltype(record)> own{layout, call.taken, record};
    steppers[slot].decode_step(tables, tile, call.inputs[kCovariates], own);
    to_records(call.phi + first * layout.phi.outputs, layout.phi.outputs, count, saved.phi);
  });
}

// Does the same for one step with all its streams, whose keys and values join the memory.
inline void extend(const ExtendCall& call) {
  const Origins& origins = call.origins;
  const Layout& layout = origins.layout;
  const bool covariates = layout.streams > kCovariates;
  const Index group = tile_for(origins.futures, call.threads);
  const Index tiles = round_up(origins.futures, group) / group;
  const Schedule schedule(tiles, 1, tiles > 1 ? call.threads : 1);
  Tables tables(origins);
  Scratch<Stepper> steppers(schedule.slots(), origins);

  schedule.run([&](Index task, int slot, Team) {
    const Activations& saved = steppers[slot].saved;
    const Index first = task * group, count = std::min(group, origins.futures - first);
    std::int64_t split[kTile];
    for (Index i = 0; i < count; ++i) split[i] = origins.seen[first + i] + covariates;
    const Tile tile{origins.unit + first, origins.seen + first, split, count, 0,
                    origins.futures == 1};
    const float* inputs = call.inputs + first * call.width;
    for (Index a = 0; a < layout.streams; ++a) {
      to_columns(saved.inputs[a], layout.embed[a].inputs, count,
                 [&](Index i) { return inputs + i * call.width; });
      inputs += layout.embed[a].inputs;
    }
    const OwnMemory own{layout, call.memory, origins.capacity, tile.unit, tile.seen};
    steppers[slot].decode_step(tables, tile, covariates, own);
    to_records(call.phi + first * layout.phi.outputs, layout.phi.outputs, count, saved.phi);
  });
}

}  // namespace ctfast::CTFAST_VARIANT
