// The trunk over a batch of sequences, forward and backward. A sequence goes from its first
// projection to its last norm while it is in cache, and steps past its length cost nothing.
#pragma once

#include "attention.h"
#include "parts.h"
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

// A worker's scratch memory for what one slice of a head adds to the gradients.
class SliceSums {
 public:
  SliceSums(Arena& arena, const Layout& layout, Index steps)
      : width_(layout.head_width()),
        table_(layout.table_size()),
        k_(arena.rows(width_, stride_for(steps))),
        v_(arena.rows(width_, stride_for(steps))),
        tables_(arena.floats(2 * table_)) {}

  HeadGrads instead_of(const HeadGrads& grads) const {
    std::fill_n(tables_, 2 * table_, 0.0f);
    return {grads.out, grads.q, k_, v_, tables_, tables_ + table_};
  }

  void add_to(const HeadGrads& grads, const Head& head) const {
    for (auto pair : {std::pair{grads.k, k_}, std::pair{grads.v, v_}}) {
      const Rows to = pair.first, from = pair.second;
      if (head.slice.index == 0) clear(to, width_, head.keys);
      assign(to, width_, head.keys,
             [=](Index f, Index t) { return load(to[f] + t) + load(from[f] + t); });
    }
    for (Index i = 0; i < table_; ++i) {
      grads.key_table[i] += tables_[i];
      grads.value_table[i] += tables_[table_ + i];
    }
  }

 private:
  Index width_, table_;
  Rows k_, v_;
  float* tables_;
};

// What all the sequences of a call share.
struct Stack {
  explicit Stack(const StackCall& call)
      : call(call),
        layout(call.layout),
        offsets(tape_offsets(call)),
        positions(call.weights + layout.key_table, call.weights + layout.value_table,
                  layout.head_width(), layout.max_distance, layout.context, call.steps),
        masks(call.noise, std::max(call.steps, 4 * layout.hidden)),
        folded(layout, call.weights),
        attention(call.threads, layout.head_width(), call.steps),
        slice_sums(Slice::count_for(call.steps, layout.context) > 1 ? call.threads : 0, layout,
                   call.steps) {}

  Activations taped(float* tape, Index b) const {
    Arena arena{tape + offsets[b]};
    return Activations(arena, layout, call.lengths[b], true);
  }

  Pass pass(const Activations& saved, Index b, Team team) const {
    const Index length = call.lengths[b], split = layout.streams > kCovariates ? call.splits[b] : 0;
    return {layout,
            call.weights,
            saved,
            {length, length, split},
            masks.dropout,
            b,
            team,
            &folded,
            Slice::count_for(length, layout.context)};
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
            .dropout = pass.dropout_at(site.layer, site.reader, site.source, site.head),
            .slice = {site.slice, pass.slices}};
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

  // Fills pass.saved.phi.
  template <class Projected>
  void forward(const Pass& pass, const StackInputs& inputs, Projected projected) {
    const Activations& saved = pass.saved;
    const Index b = pass.sequence, length = pass.columns[0], statics = layout.embed_static.inputs;
    for (Index a = 0; a < layout.streams; ++a) {
      read(inputs.streams[a], layout.embed[a].inputs, b, pass.columns[a], saved.inputs[a]);
    }
    assign(saved.statics, statics, length,
           [&](Index f, Index) { return splat(inputs.statics[b * statics + f]); });
    for (Index t = 0; t < length; t += kLanes) {
      store(saved.has_covariates + t, only(within(t, pass.columns[kCovariates]), splat(1.0f)));
    }
    auto attend = [&](const Site& site, int worker) {
      attention[worker].forward(positions, head(pass, site));
    };
    trunk_forward(pass, attend, projected);
  }

  // From the representation's gradient in grads.ends to a part's sums.
  void backward(const Pass& pass, const Gradients& grads, const Parts& parts, Index part) {
    auto head_grads = [&](const Site& site) -> HeadGrads {
      const StreamGrads &reader = grads.streams[site.reader], &source = grads.streams[site.source];
      const Index row = site.head * layout.head_width();
      float* tables = parts.tables(
          part, (site.reader * layout.streams + site.source) * layout.heads + site.head);
      return {.out = reader.out(site.source).from_row(row),
              .q = reader.query(site.reader, site.source).from_row(row),
              .k = source.key(site.reader).from_row(row),
              .v = source.value(site.reader).from_row(row),
              .key_table = tables,
              .value_table = tables + layout.table_size()};
    };
    trunk_backward(pass, grads, parts.trunk(part), [&](Index layer, bool cross) {
      if (pass.slices == 1) {
        return pass.each_head(layer, cross, [&](const Site& site, int worker) {
          attention[worker].backward(positions, head(pass, site), head_grads(site));
        });
      }
      pass.team.each_in_turn(pass.sites(cross), [&](Index i, int worker) {
        const Site site = pass.site(layer, cross, i);
        const Head slice = head(pass, site);
        const HeadGrads to = head_grads(site);
        const SliceSums* sums = &slice_sums[worker];
        attention[worker].backward(positions, slice, sums->instead_of(to));
        return [=] { sums->add_to(to, slice); };
      });
    });
  }

  const StackCall& call;
  const Layout& layout;
  const std::vector<Index> offsets;
  const Positions positions;
  const Masks masks;
  const Folded folded;
  Scratch<Attention> attention;
  Scratch<SliceSums> slice_sums;
};

// Runs trunk_forward, which has the formula, on each sequence of inputs of [batch, steps, width].
// phi is [batch, steps, representation], and 0 past each length. It also fills any tape, and any
// memory with the keys and values, [batch, layout.cached(), capacity].
inline void stack_forward(const StackCall& call, const StackInputs& inputs,
                          const StackForward& io) {
  const Layout& layout = call.layout;
  const Schedule schedule(call.batch, call.steps, call.threads);
  Stack stack(call);
  Scratch<Activations> untaped(io.tape ? 0 : schedule.slots(), layout, call.steps, false);

  schedule.run([&](Index b, int slot, Team team) {
    const Activations saved = io.tape ? stack.taped(io.tape, b) : untaped[slot];
    const Pass pass = stack.pass(saved, b, team);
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
    stack.forward(pass, inputs, remember);
    stack.write(io.phi, layout.phi.outputs, b, pass.columns[0], saved.phi);
  });
}

// Writes one sequence's gradients of the inputs that want them: dinput = W_embed^T dembedding.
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

// Computes the gradients of sum(phi_grad * phi), from the tape of stack_forward: in the flat
// weights, and in any inputs that want one. phi_grad is [batch, steps, representation].
inline void stack_backward(const StackCall& call, const StackBackward& io) {
  const Layout& layout = call.layout;
  const Parts parts(call.batch, call.threads, &layout, 0);
  const Schedule schedule(parts.count, call.steps, call.threads);
  Stack stack(call);
  Scratch<Gradients> gradients(schedule.slots(), layout, call.steps);
  const bool of_inputs = std::ranges::any_of(io.input_grads, [](float* x) { return x != nullptr; });

  schedule.run([&](Index part, int slot, Team team) {
    parts.each_item(part, [&](Index b) {
      const Activations saved = stack.taped(io.tape, b);
      Pass pass = stack.pass(saved, b, team);
      if (of_inputs) pass.folded = nullptr;
      stack.read(io.phi_grad, layout.phi.outputs, b, pass.columns[0], gradients[slot].ends);
      stack.backward(pass, gradients[slot], parts, part);
      inputs_backward(stack, pass, gradients[slot], io);
    });
  });
  parts.total(parts.trunk(0), layout.size, io.weights_grad);
  if (!of_inputs) stack.folded.unfold(io.weights_grad);
}

}  // namespace ctfast::CTFAST_VARIANT
