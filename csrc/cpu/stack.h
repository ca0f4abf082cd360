// The trunk over a batch of sequences, forward and backward. A sequence goes from its first
// projection to its last norm while it is in cache, and steps past its length cost nothing.
#pragma once

#include "attention.h"
#include "trunk_backward.h"

namespace ctfast::CTFAST_VARIANT {

// Where each sequence's activations start on the tape, and where the tape ends.
inline std::vector<Index> tape_offsets(const StackCall& call) {
  std::vector<Index> offsets(call.batch + 1);
  for (Index b = 0; b < call.batch; ++b) {
    offsets[b + 1] = offsets[b] + floats_for<Activations>(call.layout, call.lengths[b], true);
  }
  return offsets;
}

inline Index tape_size(const StackCall& call) { return tape_offsets(call).back(); }

// What all the sequences of a call share.
struct Stack {
  explicit Stack(const StackCall& call)
      : call(call),
        layout(call.layout),
        offsets(tape_offsets(call)),
        positions(call.weights + layout.key_table, call.weights + layout.value_table,
                  layout.head_width(), layout.max_distance, layout.context),
        masks(call.noise, std::max(call.steps, 4 * layout.hidden)),
        attention(call.threads, layout.head_width(), call.steps) {}

  Activations taped(float* tape, Index b) const {
    Arena arena{tape + offsets[b]};
    return Activations(arena, layout, call.lengths[b], true);
  }

  Pass pass(const Activations& saved, Index b, Team team) const {
    const Index length = call.lengths[b], split = layout.streams > kCovariates ? call.splits[b] : 0;
    return {layout, call.weights, saved, {length, length, split}, masks.dropout, b, team};
  }

  Head head(const Pass& pass, const Site& site) const {
    const Stream reader = pass.saved.stream(site.layer, site.reader),
                 source = pass.saved.stream(site.layer, site.source);
    const Index row = site.head * layout.head_width();
    return {.queries = pass.columns[site.reader],
            .keys = pass.columns[site.source],
            .q = reader.query(site.reader, site.source).from_row(row),
            .k = source.key(site.reader).from_row(row),
            .v = source.value(site.reader).from_row(row),
            .out = reader.out(site.source).from_row(row),
            .lse = reader.lse[site.source * layout.heads + site.head],
            .dropout = pass.dropout_at(site.layer, site.reader, site.source, site.head)};
  }

  // Writes sequence b of a [batch, steps, width] array: `count` columns of x, then zeros.
  void write(float* array, Index width, Index b, Index count, Rows x) const {
    float* to = array + b * call.steps * width;
    to_records(to, width, count, x);
    std::fill(to + count * width, to + call.steps * width, 0.0f);
  }

  void read(const float* array, Index width, Index b, Index count, Rows x) const {
    to_columns(x, width, count, [&](Index t) { return array + (b * call.steps + t) * width; });
  }

  const StackCall& call;
  const Layout& layout;
  const std::vector<Index> offsets;
  const Positions positions;
  const Masks masks;
  Scratch<Attention> attention;
};

inline void stack_forward(const StackCall& call, const StackForward& io) {
  const Layout& layout = call.layout;
  const Schedule schedule(call.batch, call.steps, call.threads);
  Stack stack(call);
  Scratch<Activations> untaped(io.tape ? 0 : schedule.slots(), layout, call.steps, false);

  schedule.run([&](Index b, int slot, Team team) {
    const Activations saved = io.tape ? stack.taped(io.tape, b) : untaped[slot];
    const Pass pass = stack.pass(saved, b, team);
    const Index length = pass.columns[0], statics = layout.embed_static.inputs;
    for (Index a = 0; a < layout.streams; ++a) {
      stack.read(io.inputs[a], layout.embed[a].inputs, b, pass.columns[a], saved.inputs[a]);
    }
    assign(saved.statics, statics, length,
           [&](Index f, Index) { return splat(io.statics[b * statics + f]); });
    for (Index t = 0; t < length; t += kLanes) {
      store(saved.has_covariates + t, only(within(t, pass.columns[kCovariates]), splat(1.0f)));
    }

    auto attend = [&](const Site& site, int worker) {
      stack.attention[worker].forward(stack.positions, stack.head(pass, site));
    };
    auto remember = [&](Index layer, Index a) {
      if (!io.memory) return;
      const Index rows = 2 * layout.streams * layout.hidden, count = pass.columns[a];
      const Rows memory{io.memory + b * layout.cached() * io.capacity, io.capacity},
          from = saved.stream(layer, a).key(0);
      assign(memory.from_row((layer * layout.streams + a) * rows), rows, io.capacity,
             [=](Index f, Index t) {
               return t < count ? only(within(t, count), load(from[f] + t)) : Vec{};
             });
    };
    trunk_forward(pass, attend, remember);
    stack.write(io.phi, layout.phi.outputs, b, length, saved.phi);
  });
}

inline void inputs_backward(const Stack& stack, const Pass& pass, const Gradients& grads,
                            const StackBackward& io) {
  const Layout& layout = pass.layout;
  for (Index a = 0; a < layout.streams; ++a) {
    if (!io.input_grads[a]) continue;
    linear_input_backward(pass.weights, layout.embed[a], grads.streams[a].x, grads.ends,
                          pass.columns[a]);
    stack.write(io.input_grads[a], layout.embed[a].inputs, pass.sequence, pass.columns[a],
                grads.ends);
  }
  if (!io.statics_grad) return;
  const Index width = layout.embed_static.inputs;
  float* to = io.statics_grad + pass.sequence * width;
  linear_input_backward(pass.weights, layout.embed_static, grads.streams[0].statics, grads.ends,
                        pass.columns[0]);
  std::fill_n(to, width, 0.0f);
  add_row_sums(to, width, pass.columns[0],
               [&](Index f, Index t) { return load(grads.ends[f] + t); });
}

inline void stack_backward(const StackCall& call, const StackBackward& io) {
  // Sequences are dealt into parts, each with its own sum of gradients, and within a part each
  // head has its own for the tables. The parts depend on the shapes alone, never on the threads.
  constexpr Index kMostParts = 32, kMostFloats = 1 << 26;
  const Layout& layout = call.layout;
  const Index sites = layout.streams * layout.streams * layout.heads,
              tables = 2 * layout.table_size();
  const Index part_size = round_up(layout.size + sites * tables, kMaxLanes);
  const Index parts =
      std::max<Index>(1, std::min({call.batch, kMostParts, kMostFloats / part_size}));
  const Buffer buffer(parts * part_size);
  const Rows sums{buffer.data(), part_size};
  const Schedule schedule(parts, call.steps, call.threads);
  Stack stack(call);
  Scratch<Gradients> gradients(schedule.slots(), layout, call.steps);

  schedule.run([&](Index part, int slot, Team team) {
    const Gradients& grads = gradients[slot];
    const Rows table_sums{sums[part] + layout.size, tables};
    std::fill_n(sums[part], part_size, 0.0f);
    for (Index b = part; b < call.batch; b += parts) {
      const Activations saved = stack.taped(io.tape, b);
      const Pass pass = stack.pass(saved, b, team);
      stack.read(io.phi_grad, layout.phi.outputs, b, pass.columns[0], grads.ends);
      trunk_backward(pass, grads, sums[part], [&](const Site& site, int worker) {
        const StreamGrads &reader = grads.streams[site.reader],
                          &source = grads.streams[site.source];
        const Index row = site.head * layout.head_width();
        float* own =
            table_sums[(site.reader * layout.streams + site.source) * layout.heads + site.head];
        stack.attention[worker].backward(stack.positions, stack.head(pass, site),
                                         {.out = reader.out(site.source).from_row(row),
                                          .q = reader.query(site.reader, site.source).from_row(row),
                                          .k = source.key(site.reader).from_row(row),
                                          .v = source.value(site.reader).from_row(row),
                                          .key_table = own,
                                          .value_table = own + layout.table_size()});
      });
      inputs_backward(stack, pass, grads, io);
    }
    // The value table follows the key table in the flat buffer, as it does here.
    for (Index site = 0; site < sites; ++site) {
      for (Index i = 0; i < tables; ++i) sums[part][layout.key_table + i] += table_sums[site][i];
    }
  });

  constexpr Index kSlice = 4096;
  Team{call.threads}.each(round_up(layout.size, kSlice) / kSlice, [&](Index slice, int) {
    const Index begin = slice * kSlice, end = std::min(begin + kSlice, layout.size);
    std::copy(sums[0] + begin, sums[0] + end, io.weights_grad + begin);
    for (Index part = 1; part < parts; ++part) {
      for (Index i = begin; i < end; ++i) io.weights_grad[i] += sums[part][i];
    }
  });
}

}  // namespace ctfast::CTFAST_VARIANT
