// The trunk's backward pass over one group of sequences: trunk.h in reverse.
#pragma once

#include "trunk.h"

namespace ctfast::CTFAST_VARIANT {

// The gradients of one stream's activations, in whichever block is being worked on.
struct StreamGrads : Projections {
  StreamGrads(Arena& arena, const Layout& layout, Index stride)
      : Projections(arena, layout, stride),
        x(arena.rows(layout.hidden, stride)),
        statics(arena.rows(layout.hidden, stride)),
        w(arena.rows(layout.hidden, std::min(stride, kSpan))),
        wide(arena.rows(4 * layout.hidden, std::min(stride, kSpan))),
        spare(arena.rows(layout.hidden, std::min(stride, kSpan))) {}

  Rows x;               // of the block's output, then of u, then of the block's input
  Rows statics;         // of the static embedding, summed over the blocks
  Rows w, wide, spare;  // these hold one span
};

struct Gradients {
  Gradients(Arena& arena, const Layout& layout, Index columns) {
    const Index stride = stride_for(columns);
    Index widest = std::max(layout.phi.outputs, layout.embed_static.inputs);
    for (Index a = 0; a < layout.streams; ++a) {
      streams.emplace_back(arena, layout, stride);
      widest = std::max(widest, layout.embed[a].inputs);
    }
    ends = arena.rows(widest, stride);
  }

  std::vector<StreamGrads> streams;
  Rows ends;  // of the representation at first, and of an input at last
};

// Goes back through `represent`, for one span. From dphi, [representation][count], in grads.ends:
//   dx[a] = dropout's factor * share * W^T (dphi * elu'), where stream a is present, and else 0
inline void represent_backward(const Pass& pass, const Gradients& grads, float* weights_grad,
                               Index t, Index count) {
  const Layout& layout = pass.layout;
  const Rows phi = pass.saved.phi.from_column(t), dphi = grads.ends.from_column(t),
             dmean = grads.streams[0].w;
  assign(dphi, layout.phi.outputs, count,
         [=](Index f, Index i) { return Elu::backward(load(phi[f] + i), load(dphi[f] + i)); });
  linear_weights_backward(weights_grad, layout.phi, pass.saved.mean.from_column(t), dphi, count);
  linear_input_backward(pass.weights, layout.phi, dphi, dmean, count,
                        [&](Index, Index i, Vec x) { return x * pass.share(t + i); });
  drop(pass.mean_dropout(), dmean, layout.hidden, t, count);
  for (Index a = 0; a < layout.streams; ++a) {
    const Records records = pass.records(a);
    assign(grads.streams[a].x.from_column(t), layout.hidden, count,
           [&](Index f, Index i) { return only(records.present(t + i), load(dmean[f] + i)); });
  }
}

// From the gradient of stream a's output to those of its cross-attentions' results and of u.
inline void feed_forward_backward(const Pass& pass, const StreamGrads& grads, float* weights_grad,
                                  Index layer, Index a, Index t, Index count) {
  const Index d = pass.layout.hidden;
  const StreamWeights& block = pass.layout.block(layer, a);
  const Stream stream = pass.saved.stream(layer, a);
  const Rows w = stream.w.from_column(t), wide = stream.wide.from_column(t),
             dx = grads.x.from_column(t), dstatics = grads.statics.from_column(t), dw = grads.w,
             dfed = grads.spare;
  norm_backward(pass.weights, weights_grad, block.out, d, w, stream.fed.from_column(t), dx, dw,
                grads.spare, count);
  assign(dfed, d, count, [=](Index f, Index i) { return load(dw[f] + i); });
  drop(pass.fed_dropout(layer, a), dfed, d, t, count);
  linear_weights_backward(weights_grad, block.down, wide, dfed, count);
  // A cell of `wide` is positive exactly where it passed both the ReLU and dropout.
  linear_input_backward(pass.weights, block.down, dfed, grads.wide, count,
                        [wide, scale = pass.dropout.scale](Index f, Index i, Vec x) {
                          return only(load(wide[f] + i) > 0.0f, x * scale);
                        });
  linear_weights_backward(weights_grad, block.up, w, grads.wide, count);
  linear_input_backward(pass.weights, block.up, grads.wide, dw, count, Plus{dw});
  assign(dstatics, d, count,
         [=](Index f, Index i) { return load(dstatics[f] + i) + load(dw[f] + i); });

  clear(dx, d, count);
  for (Index b = 0; b < pass.layout.streams; ++b) {
    if (b == a) continue;
    const Rows dout = grads.out(b).from_column(t);
    norm_backward(pass.weights, weights_grad, block.reads[b], d, stream.u.from_column(t),
                  stream.out(b).from_column(t), dw, dout, grads.spare, count);
    assign(dx, d, count, [=](Index f, Index i) { return load(dx[f] + i) + load(dout[f] + i); });
  }
}

// Takes the representation's gradient from grads.ends and adds to weights_grad. Leaves the
// gradients of the embeddings in each stream's `x` unless it is folded, and in the first stream's
// `statics`. attend_backward(layer, cross) goes back through those attentions.
template <class AttendBackward>
void trunk_backward(const Pass& pass, const Gradients& grads, float* weights_grad,
                    AttendBackward attend_backward) {
  const Layout& layout = pass.layout;
  const Activations& saved = pass.saved;
  const Index d = layout.hidden;
  each_span(pass.columns[0],
            [&](Index t, Index count) { represent_backward(pass, grads, weights_grad, t, count); });
  for (Index a = 0; a < layout.streams; ++a) clear(grads.streams[a].statics, d, pass.columns[a]);

  for (Index layer = layout.layers - 1; layer >= 0; --layer) {
    pass.each_stream([&](Index a, Index t, Index count) {
      feed_forward_backward(pass, grads.streams[a], weights_grad, layer, a, t, count);
    });
    attend_backward(layer, true);
    pass.each_stream([&](Index a, Index t, Index count) {
      const StreamWeights& block = layout.block(layer, a);
      const Stream stream = saved.stream(layer, a);
      const StreamGrads& mine = grads.streams[a];
      const Rows du = mine.x.from_column(t), dq = mine.cross.from_column(t);
      linear_weights_backward(weights_grad, block.cross, stream.u.from_column(t), dq, count);
      linear_input_backward(pass.weights, block.cross, dq, du, count, Plus{du});
      norm_backward(pass.weights, weights_grad, block.reads[a], d, saved.x(layer, a).from_column(t),
                    stream.out(a).from_column(t), du, mine.out(a).from_column(t), mine.spare,
                    count);
    });
    attend_backward(layer, false);
    pass.each_stream([&](Index a, Index t, Index count) {
      const Linear& project = layout.block(layer, a).project;
      const StreamGrads& mine = grads.streams[a];
      const Rows dx = mine.x.from_column(t), dy = mine.own.from_column(t);
      const Rows inputs = saved.inputs[a].from_column(t), residual = mine.out(a).from_column(t);
      if (pass.is_folded(layer, a)) {
        linear_weights_backward(weights_grad, pass.folded->gradient_map(a), inputs, dy, count);
        linear_weights_backward(weights_grad, layout.embed[a], inputs, residual, count);
        return;
      }
      linear_weights_backward(weights_grad, project, saved.x(layer, a).from_column(t), dy, count);
      linear_input_backward(pass.weights, project, dy, dx, count, Plus{residual});
      if (layer == 0) linear_weights_backward(weights_grad, layout.embed[a], inputs, dx, count);
    });
  }

  const Rows total = grads.streams[0].statics;
  for (Index a = 1; a < layout.streams; ++a) {
    const Rows part = grads.streams[a].statics;
    assign(total, d, pass.columns[a],
           [=](Index f, Index i) { return load(total[f] + i) + load(part[f] + i); });
  }
  linear_weights_backward(weights_grad, layout.embed_static, saved.statics, total, pass.columns[0]);
}

}  // namespace ctfast::CTFAST_VARIANT
