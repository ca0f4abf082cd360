// The trunk's forward pass, from inputs to the representation, on one matrix of columns: the steps
// of a group of sequences, or many branches' newest step. Only attention tells the two apart.
#pragma once

#include "dropout.h"
#include "folded.h"
#include "linear.h"
#include "norm.h"
#include "team.h"

namespace ctfast::CTFAST_VARIANT {

// Work on each column alone goes a span at a time, so that it stays in cache on long sequences.
constexpr Index kSpan = 192;

template <class Body>
void each_span(Index columns, Body body) {
  for (Index t = 0; t < columns; t += kSpan) body(t, std::min(kSpan, columns - t));
}

// The matrices that attention reads and writes for one stream, or their gradients.
struct Projections {
  Projections(Arena& arena, const Layout& layout, Index stride)
      : own(arena.rows((1 + 2 * layout.streams) * layout.hidden, stride)),
        cross(arena.rows((layout.streams - 1) * layout.hidden, stride)),
        attended(arena.rows(layout.streams * layout.hidden, stride)),
        hidden(layout.hidden) {}

  // This stream is `self`. It reads `other`, and is read by `reader`.
  Rows query(Index self, Index other) const {
    return other == self ? own : cross.from_row((other - (other > self)) * hidden);
  }
  Rows key(Index reader) const { return own.from_row((1 + 2 * reader) * hidden); }
  Rows value(Index reader) const { return own.from_row((2 + 2 * reader) * hidden); }
  Rows out(Index other) const { return attended.from_row(other * hidden); }

  Rows own, cross, attended;
  Index hidden;
};

// One stream's activations in one block.
struct Stream : Projections {
  Stream(Arena& arena, const Layout& layout, Index stride)
      : Projections(arena, layout, stride),
        lse(arena.rows(layout.streams * layout.heads, stride)),
        u(arena.rows(layout.hidden, stride)),
        w(arena.rows(layout.hidden, stride)),
        wide(arena.rows(4 * layout.hidden, stride)),
        fed(arena.rows(layout.hidden, stride)) {}

  Rows lse, u, w, wide, fed;
};

// All the activations of `columns` columns. Unless they are kept, the blocks share theirs.
class Activations {
 public:
  Activations(Arena& arena, const Layout& layout, Index columns, bool kept)
      : layout_(layout), stride_(stride_for(columns)), kept_(kept) {
    for (Index a = 0; a < layout.streams; ++a)
      inputs[a] = arena.rows(layout.embed[a].inputs, stride_);
    statics = arena.rows(layout.embed_static.inputs, stride_);
    embedded_statics = arena.rows(layout.hidden, stride_);
    has_covariates = arena.floats(stride_);
    mean = arena.rows(layout.hidden, stride_);
    phi = arena.rows(layout.phi.outputs, stride_);
    x_ = arena.rows((kept ? layout.layers + 1 : 2) * layout.streams * layout.hidden, stride_);
    stream_size_ = floats_for<Stream>(layout, stride_);
    streams_ = arena.floats((kept ? layout.layers : 1) * layout.streams * stream_size_);
  }

  // The input of a block. That of block `layers` is the last one's output.
  Rows x(Index layer, Index a) const {
    return x_.from_row(((kept_ ? layer : layer % 2) * layout_.streams + a) * layout_.hidden);
  }
  Stream stream(Index layer, Index a) const {
    Arena arena{streams_ + ((kept_ ? layer : 0) * layout_.streams + a) * stream_size_};
    return Stream(arena, layout_, stride_);
  }

  std::array<Rows, kMaxStreams> inputs{};
  Rows statics, embedded_statics, mean, phi;
  float* has_covariates;  // per column, 1 or 0

 private:
  const Layout& layout_;
  Index stride_, stream_size_;
  bool kept_;
  Rows x_;
  float* streams_;
};

// One attention head: `reader` reads `source`.
struct Site {
  Index layer, reader, source, head;
  Index slice = 0;  // of its queries
};

// What the forward and the backward pass over some columns share.
struct Pass {
  const Layout& layout;
  const float* weights;
  const Activations& saved;
  std::array<Index, kMaxStreams> columns;  // per stream
  Dropout dropout;
  Group group;
  Team team;
  const Folded* folded = nullptr;
  Index slices = 1;    // of each head
  bool alone = false;  // whether the whole call has one column

  // Applies one of the trunk's linear maps.
  template <class Then = Unchanged>
  void linear(const Linear& map, Rows x, Rows y, Index count, Then then = {}) const {
    if (alone) return linear_alone(weights, map, x, y, then);
    linear_forward(weights, map, x, y, count, then);
  }

  const Records& records(Index a) const { return a == kCovariates ? group.covered : group.all; }
  bool is_folded(Index layer, Index a) const { return layer == 0 && folded && folded->has(a); }

  // A stream has a dropout site for each stream that it reads, then two in its feed-forward net.
  Dropout dropout_at(Index layer, Index a, Index place, Index head = 0) const {
    return dropout.at((layer * layout.streams + a) * (layout.streams + 2) + place)
        .at(group.all)
        .at(head);
  }
  Dropout wide_dropout(Index layer, Index a) const { return dropout_at(layer, a, layout.streams); }
  Dropout fed_dropout(Index layer, Index a) const {
    return dropout_at(layer, a, layout.streams + 1);
  }
  Dropout mean_dropout() const { return dropout_at(layout.layers, 0, 0); }

  // Calls body(a, first column, columns) for every span of every stream.
  template <class Body>
  void each_stream(Body body) const {
    team.each(layout.streams, [&](Index a, int) {
      each_span(columns[a], [&](Index t, Index count) { body(a, t, count); });
    });
  }

  // The slices of all the heads of a block's self-attentions, or of its cross-attentions.
  Index sites(bool cross) const {
    return layout.streams * (cross ? layout.streams - 1 : 1) * layout.heads * slices;
  }
  Site site(Index layer, bool cross, Index i) const {
    const Index others = cross ? layout.streams - 1 : 1;
    const Index head = i / slices, pair = head / layout.heads, a = pair / others,
                other = pair % others;
    return {layer, a, cross ? other + (other >= a) : a, head % layout.heads, i % slices};
  }

  // Calls body(site, worker) for each of those.
  template <class Body>
  void each_head(Index layer, bool cross, Body body) const {
    team.each(sites(cross), [&](Index i, int worker) { body(site(layer, cross, i), worker); });
  }

  // The weight of each stream that is present, in the mean over streams.
  Vec share(Index t) const { return 1.0f / (2.0f + load(saved.has_covariates + t)); }
};

// Goes from the results of stream a's cross-attentions to its output, for one span:
//   w = the static embedding + the sum over the other streams b of Norm(u + out(b))
//   x = Norm(w + dropout(down(dropout(relu(up(w))))))
// All are [hidden][count], but the result of `up` is four times as wide.
inline void feed_forward(const Pass& pass, Index layer, Index a, Index t, Index count) {
  const Index d = pass.layout.hidden;
  const StreamWeights& block = pass.layout.block(layer, a);
  const Stream stream = pass.saved.stream(layer, a);
  const Rows w = stream.w.from_column(t), wide = stream.wide.from_column(t),
             fed = stream.fed.from_column(t);
  Rows sum = pass.saved.embedded_statics.from_column(t);
  for (Index b = 0; b < pass.layout.streams; ++b) {
    if (b == a) continue;
    norm_forward(pass.weights, block.reads[b], d, stream.u.from_column(t),
                 stream.out(b).from_column(t), w, count, Plus{sum});
    sum = w;
  }
  pass.linear(block.up, w, wide, count, [](Index, Index, Vec x) { return max(Vec{}, x); });
  drop(pass.wide_dropout(layer, a), wide, 4 * d, t, count);
  pass.linear(block.down, wide, fed, count);
  drop(pass.fed_dropout(layer, a), fed, d, t, count);
  norm_forward(pass.weights, block.out, d, w, fed, pass.saved.x(layer + 1, a).from_column(t),
               count);
}

// phi = elu(W dropout(the mean of the present streams' last outputs) + b), for one span. The mean
// is [hidden][count], and phi is [representation][count].
inline void represent(const Pass& pass, Index t, Index count) {
  const Layout& layout = pass.layout;
  const Activations& saved = pass.saved;
  const Rows mean = saved.mean.from_column(t);
  assign(mean, layout.hidden, count, [&](Index f, Index offset) {
    const Index i = t + offset;
    Vec sum = load(saved.x(layout.layers, 0)[f] + i) + load(saved.x(layout.layers, 1)[f] + i);
    if (i < pass.columns[kCovariates]) {
      sum += load(saved.x(layout.layers, kCovariates)[f] + i) * load(saved.has_covariates + i);
    }
    return sum * pass.share(i);
  });
  drop(pass.mean_dropout(), mean, layout.hidden, t, count);
  pass.linear(layout.phi, mean, saved.phi.from_column(t), count, Elu{});
}

// Fills saved.phi from saved.inputs, saved.statics and saved.has_covariates. It starts from
// x[a] = embed[a](inputs[a]), and each block then computes, for each stream a:
//   u = Norm(x[a] + attention(queries from x[a], keys and values from x[a]))
//   out(b) = attention(queries from u, keys and values from x[b]), for each other stream b
//   the next x[a], by feed_forward
// These are [hidden][columns], and `represent` gives phi from the last x.
// attend(site, worker) runs one head; projected(layer, a) is told of a stream's keys and values.
template <class Attend, class Projected>
void trunk_forward(const Pass& pass, Attend attend, Projected projected) {
  const Layout& layout = pass.layout;
  const Activations& saved = pass.saved;
  pass.linear(layout.embed_static, saved.statics, saved.embedded_statics, pass.columns[0]);
  for (Index layer = 0; layer < layout.layers; ++layer) {
    pass.each_stream([&](Index a, Index t, Index count) {
      const Rows x = saved.x(layer, a).from_column(t);
      const Rows inputs = saved.inputs[a].from_column(t),
                 own = saved.stream(layer, a).own.from_column(t);
      if (layer == 0) pass.linear(layout.embed[a], inputs, x, count);
      if (pass.is_folded(layer, a)) {
        linear_forward(pass.folded->weights(a), pass.folded->map(a), inputs, own, count);
      } else {
        pass.linear(layout.block(layer, a).project, x, own, count);
      }
    });
    for (Index a = 0; a < layout.streams; ++a) projected(layer, a);
    pass.each_head(layer, false, attend);
    pass.each_stream([&](Index a, Index t, Index count) {
      const StreamWeights& block = layout.block(layer, a);
      const Stream stream = saved.stream(layer, a);
      const Rows u = stream.u.from_column(t);
      norm_forward(pass.weights, block.reads[a], layout.hidden, saved.x(layer, a).from_column(t),
                   stream.out(a).from_column(t), u, count);
      pass.linear(block.cross, u, stream.cross.from_column(t), count);
    });
    pass.each_head(layer, true, attend);
    pass.each_stream(
        [&](Index a, Index t, Index count) { feed_forward(pass, layer, a, t, count); });
  }
  each_span(pass.columns[0], [&](Index t, Index count) { represent(pass, t, count); });
}

}  // namespace ctfast::CTFAST_VARIANT
