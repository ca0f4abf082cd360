// The trunk over a batch of sequences, forward and backward. A group of them goes from its first
// projection to its last norm while it is in cache, and steps past its length cost nothing.
#pragma once

#include "attention_abreast.h"
#include "parts.h"
#include "trunk_backward.h"

namespace ctfast::CTFAST_VARIANT {

// Where each group's activations start on the tape, and where the tape ends.
inline std::vector<Index> tape_offsets(const Layout& layout, const Groups& groups) {
  std::vector<Index> offsets(groups.count + 1);
  for (Index i = 0; i < groups.count; ++i) {
    offsets[i + 1] = offsets[i] + floats_for<Activations>(layout, groups[i].all.columns, true);
  }
  return offsets;
}

inline Index tape_size(const StackCall& call) {
  return tape_offsets(call.layout, Groups(call, true)).back();
}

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
  Stack(const StackCall& call, const Groups& groups)
      : call(call),
        layout(call.layout),
        groups(groups),
        offsets(tape_offsets(layout, groups)),
        positions(call.weights + layout.key_table, call.weights + layout.value_table,
                  layout.head_width(), layout.max_distance, layout.context, call.steps),
        masks(call.noise, std::max(call.steps, 4 * layout.hidden)),
        folded(layout, call.weights),
        attention(groups.abreast() ? 0 : call.threads, layout.head_width(), call.steps),
        abreast(groups.abreast() ? call.threads : 0, layout, call.weights, groups.columns / kLanes),
        slice_sums(Slice::count_for(call.steps, layout.context) > 1 ? call.threads : 0, layout,
                   call.steps) {}

  Activations taped(float* tape, Index group) const {
    Arena arena{tape + offsets[group]};
    return Activations(arena, layout, groups[group].all.columns, true);
  }

  Pass pass(const Activations& saved, Index index, Team team) const {
    const Group group = groups[index];
    const Index columns = group.all.columns;
    return {layout,
            call.weights,
            saved,
            {columns, columns, group.covered.columns},
            masks.dropout,
            group,
            team,
            &folded,
            groups.abreast() ? 1 : Slice::count_for(columns, layout.context)};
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

  // Fills pass.saved.phi.
  template <class Projected>
  void forward(const Pass& pass, const StackInputs& inputs, Projected projected) {
    const Activations& saved = pass.saved;
    const Records& all = pass.group.all;
    const Index statics = layout.embed_static.inputs;
    for (Index a = 0; a < layout.streams; ++a) {
      pass.records(a).read(saved.inputs[a], inputs.streams[a], layout.embed[a].inputs);
    }
    to_columns(saved.statics, statics, kLanes,
               [&](Index lane) { return inputs.statics + all.sequences[lane] * statics; });
    assign(saved.statics, statics, all.columns,
           [&](Index f, Index) { return only(all.counts > 0, load(saved.statics[f])); });
    for (Index t = 0; t < all.columns; t += kLanes) {
      store(saved.has_covariates + t, only(pass.group.covered.present(t), splat(1.0f)));
    }
    auto attend = [&](const Site& site, int worker) {
      if (!all.abreast()) return attention[worker].forward(positions, head(pass, site));
      abreast[worker].forward(head(pass, site), pass.records(site.source).counts);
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
          const Head own = head(pass, site);
          if (!groups.abreast())
            return attention[worker].backward(positions, own, head_grads(site));
          abreast[worker].backward(own, pass.records(site.source).counts, head_grads(site));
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
  const Groups& groups;
  const std::vector<Index> offsets;
  const Positions positions;
  const Masks masks;
  const Folded folded;
  Scratch<Attention> attention;
  Scratch<AttentionAbreast> abreast;
  Scratch<SliceSums> slice_sums;
};

// Sets a [batch, steps, width] array to 0 past each count.
inline void clear_past(float* array, const StackCall& call, const std::int64_t* counts,
                       Index width) {
  for (Index b = 0; b < call.batch; ++b) {
    float* records = array + b * call.steps * width;
    std::fill(records + counts[b] * width, records + call.steps * width, 0.0f);
  }
}

// Runs trunk_forward, which has the formula, on each sequence of inputs of [batch, steps, width].
// phi is [batch, steps, representation], and 0 past each length. It also fills any tape, and any
// memory with the keys and values, [batch, layout.cached(), capacity].
inline void stack_forward(const StackCall& call, const StackInputs& inputs,
                          const StackForward& io) {
  const Layout& layout = call.layout;
  // A history's keys and values must not depend, even in their last bits, on the others in a call.
  const Groups groups(call, !io.memory);
  const Schedule schedule(groups.count, call.steps, call.threads);
  Stack stack(call, groups);
  Scratch<Activations> untaped(io.tape ? 0 : schedule.slots(), layout, groups.columns, false);
  clear_past(io.phi, call, call.lengths, layout.phi.outputs);
  for (Index b = 0, size = layout.cached() * io.capacity; io.memory && b < call.batch; ++b) {
    if (!call.lengths[b]) std::fill_n(io.memory + b * size, size, 0.0f);
  }

  schedule.run([&](Index group, int slot, Team team) {
    const Activations saved = io.tape ? stack.taped(io.tape, group) : untaped[slot];
    const Pass pass = stack.pass(saved, group, team);
    const Index b = pass.group.all.sequences[0];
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
    pass.group.all.write(io.phi, layout.phi.outputs, saved.phi);
  });
}

// Writes one group's gradients of the inputs that want them: dinput = W_embed^T dembedding.
inline void inputs_backward(const Pass& pass, const Gradients& grads, const StackBackward& io) {
  const Layout& layout = pass.layout;
  for (Index a = 0; a < layout.streams; ++a) {
    if (!io.input_grads[a]) continue;
    linear_input_backward(pass.weights, layout.embed[a], grads.streams[a].x, grads.ends,
                          pass.columns[a]);
    pass.records(a).write(io.input_grads[a], layout.embed[a].inputs, grads.ends);
  }
  if (!io.statics_grad) return;
  const Records& all = pass.group.all;
  const Index width = layout.embed_static.inputs;
  linear_input_backward(pass.weights, layout.embed_static, grads.streams[0].statics, grads.ends,
                        all.columns);
  for (Index f = 0; f < width; ++f) {
    Vec sum{};
    for (Index t = 0; t < all.columns; t += kLanes) sum += load(grads.ends[f] + t);
    for (Index lane = 0; lane < kLanes && all.counts[lane]; ++lane) {
      io.statics_grad[all.sequences[lane] * width + f] += sum[lane];
    }
  }
}

// Computes the gradients of sum(phi_grad * phi), from the tape of stack_forward: in the flat
// weights, and in any inputs that want one. phi_grad is [batch, steps, representation].
inline void stack_backward(const StackCall& call, const StackBackward& io) {
  const Layout& layout = call.layout;
  const Groups groups(call, true);
  const Parts parts(groups.count, call.threads, &layout, 0);
  const Schedule schedule(parts.count, call.steps, call.threads);
  Stack stack(call, groups);
  Scratch<Gradients> gradients(schedule.slots(), layout, groups.columns);
  const bool of_inputs = std::ranges::any_of(io.input_grads, [](float* x) { return x != nullptr; });
  for (Index a = 0; a < layout.streams; ++a) {
    const std::int64_t* counts = a == kCovariates ? call.splits : call.lengths;
    if (io.input_grads[a]) clear_past(io.input_grads[a], call, counts, layout.embed[a].inputs);
  }
  if (io.statics_grad) std::fill_n(io.statics_grad, call.batch * layout.embed_static.inputs, 0.0f);

  schedule.run([&](Index part, int slot, Team team) {
    parts.each_item(part, [&](Index group) {
      const Activations saved = stack.taped(io.tape, group);
      Pass pass = stack.pass(saved, group, team);
      if (of_inputs) pass.folded = nullptr;
      pass.group.all.read(gradients[slot].ends, io.phi_grad, layout.phi.outputs);
      stack.backward(pass, gradients[slot], parts, part);
      inputs_backward(pass, gradients[slot], io);
    });
  });
  parts.total(parts.trunk(0), layout.size, io.weights_grad);
  if (!of_inputs) stack.folded.unfold(io.weights_grad);
}

}  // namespace ctfast::CTFAST_VARIANT
