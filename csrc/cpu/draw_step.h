// One step of a tile of sampled futures, up to the trunk's inputs. Draws fill the lanes.
// See Draws.draw_step in ctfast/engine/backends/definitions.py.
#pragma once

#include "decode_step.h"
#include "heads.h"
#include "links.h"

namespace ctfast::CTFAST_VARIANT {

// A row of doubles for each column, and in it one for each draw.
using Values = Matrix<double>;

struct DrawnStep {
  Index count;
  Bits keys[kTile / kLanes];
  Rows phi, statics;
  Values before;
  Values after;         // comes with the planned treatments, which are NaN where they are drawn
  Values means, drawn;  // of the outcomes
  std::array<Rows, kMaxStreams> inputs;
};

class Drawer {
  // KNEE and LARGEST in ctfast/engine/nn/columns.py, and FARTHEST in ctfast/engine/nn/joint.py.
  static constexpr float kBend = 3, kLargest = 10, kFarthest = 6;

 public:
  Drawer(Arena& arena, const SimulateCall& call)
      : call_(call),
        columns_(call.columns),
        phi_width_(call.origins.layout.phi.outputs),
        treatments_(call.origins.layout.embed[0].inputs),
        outcomes_(std::ssize(columns_.outcomes)),
        head_(arena, call.head, kTile),
        walk_{arena.rows(Chain::kHidden, kTile), arena.rows(Chain::kHidden, kTile)},
        context_(arena.rows(call.chain.context.inputs, kTile)),
        out_(arena.rows(call.chain.outputs, kTile)),
        regressors_(arena.rows(call.regressors + call.origins.layout.embed_static.inputs, kTile)),
        anchors_(arena.rows(std::ssize(columns_.covariates), kTile)) {}

  // Draws one step. The chain's hidden layer h starts from phi and the last step's inputs. For link
  // i in turn, over the treatments, the outcomes and the covariates:
  //   x, present = a sample from the link's results, W_out[i] relu(h) + b[i]
  //   after[i] = x decoded; a planned treatment stays, and what is not measured keeps before[i]
  //   inputs[i] = the encoding of after[i]
  //   h += W_in[i] inputs[i]
  // The outcomes' anchors are their predicted means, given the treatments. Matrices are
  // [width][count].
  void draw(const DrawnStep& step) {
    count_ = step.count;
    link_ = 0;
    start(step);
    draw_treatments(step);
    predict(step);
    draw_outcomes(step);
    draw_covariates(step);
  }

 private:
  // Fills a row with value(draw), and the rest of its last vector with 0.
  template <class Value>
  void fill(float* row, Value value) const {
    for (Index i = 0; i < count_; ++i) row[i] = value(i);
    for (Index i = count_; i < round_up(count_, kLanes); ++i) row[i] = 0;
  }

  void write_levels(Rows to, Index levels, const double* codes) const {
    for (Index k = 0; k < levels; ++k) fill(to[k], [&](Index i) { return codes[i] == k; });
  }

  void write(Rows to, const Treatment& treatment, const double* values) const {
    if (treatment.width > 1) return write_levels(to, treatment.width, values);
    fill(to[0], [&](Index i) {
      return std::isnan(values[i]) ? 0 : (values[i] - treatment.centre) / treatment.scale;
    });
  }

  // All but the flag.
  void write(Rows to, const Covariate& covariate, const double* values) const {
    if (covariate.levels) return write_levels(to, covariate.levels, values);
    const double centre = covariate.centre, factor = 1 / (kBend * covariate.scale);
    fill(to[0], [&](Index i) { return (values[i] - centre) * factor; });
    assign(to, 1, count_, [=](Index, Index t) {
      const Vec z = load(to[0] + t);
      return only(z == z, kBend * asinh(clamp(z, kLargest)));
    });
  }

  // The chain starts from Φ, and the last step's treatments and covariates.
  void start(const DrawnStep& step) {
    copy(context_, step.phi, phi_width_, count_);
    Rows to = context_.from_row(phi_width_);
    Index column = 0;
    for (const Treatment& treatment : columns_.treatments) {
      write(to, treatment, step.before[column++]);
      to = to.from_row(treatment.width);
    }
    column += outcomes_;
    Index k = 0;
    for (const Covariate& covariate : columns_.covariates) {
      write(to, covariate, step.before[column++]);
      copy(anchors_.from_row(k++), to, 1, count_);
      to = to.from_row(covariate.remembered());
    }
    walk_.start(call_.weights, call_.chain, context_, count_);
  }

  // Fills drawn_ and present_ from the link at hand.
  void sample_link(const DrawnStep& step, const float* anchors) {
    const Link& link = call_.chain.links[link_];
    linear_forward(call_.weights, link.out, walk_.active, out_, count_);
    for (Index t = 0; t < count_; t += kLanes) {
      const Sample found = sample(call_.weights, link, link_, out_.from_column(t),
                                  step.keys[t / kLanes], load(anchors + t));
      store(drawn_ + t, found.value);
      store(present_ + t, only(found.present, splat(1)));
    }
  }

  // Returns the rows of the next link's inputs.
  Rows settle(Rows inputs) {
    const Link& link = call_.chain.links[link_++];
    if (link_ < std::ssize(call_.chain.links)) walk_.settle(call_.weights, link, inputs, count_);
    return inputs.from_row(link.width);
  }

  double drawn_value(const Treatment& treatment, Index i) const {
    if (treatment.levels) return drawn_[i];
    if (!treatment.values.empty()) return treatment.values[static_cast<Index>(drawn_[i])];
    const double dose = treatment.centre + treatment.scale * drawn_[i];
    return present_[i] * std::min(std::max(dose, treatment.lowest), treatment.highest);
  }

  void draw_treatments(const DrawnStep& step) {
    Rows inputs = step.inputs[0];
    for (const Treatment& treatment : columns_.treatments) {
      double* values = step.after[link_];
      if (std::any_of(values, values + count_, [](double x) { return std::isnan(x); })) {
        sample_link(step, context_[phi_width_ + call_.chain.links[link_].first_input]);
        for (Index i = 0; i < count_; ++i) {
          if (std::isnan(values[i])) values[i] = drawn_value(treatment, i);
        }
      }
      write(inputs, treatment, values);
      inputs = settle(inputs);
    }
  }

  // Leaves the outcomes' encoded means in head_.out.
  void predict(const DrawnStep& step) const {
    copy(head_.in, step.phi, phi_width_, count_);
    copy(head_.in.from_row(phi_width_), step.inputs[0], treatments_, count_);
    head_.forward(count_);
    if (!call_.lines && !call_.odds) return;
    write_regressors(step);
    auto add = [&](const float* weights, Index inputs) {
      product(weights, inputs, 1, outcomes_, inputs, regressors_, count_,
              [to = head_.out](Index k, Index t, Vec x) { store(to[k] + t, load(to[k] + t) + x); });
    };
    if (call_.odds) add(call_.odds, call_.regressors + call_.origins.layout.embed_static.inputs);
    if (!call_.lines) return;
    add(call_.lines, call_.regressors);
    move_anchors();
  }

  static Vec expanded(Vec x) { return kBend * sinh(x * (1 / kBend)); }

  // See LastStepInputs in ctfast/engine/nn/joint.py. The static inputs follow them.
  void write_regressors(const DrawnStep& step) const {
    const Rows x = regressors_, levels = x.from_row(2 * treatments_);
    const Rows remembered = context_.from_row(phi_width_ + treatments_);
    copy(x, step.inputs[0], treatments_, count_);
    copy(x.from_row(treatments_), context_.from_row(phi_width_), treatments_, count_);
    for (Index k = 0; k < outcomes_; ++k) {
      const double* level = step.before[std::ssize(columns_.treatments) + k];
      fill(levels[k], [&](Index i) { return columns_.outcomes[k].level_input(level[i]); });
    }
    assign(levels.from_row(outcomes_), call_.chain.context.inputs - phi_width_ - treatments_,
           count_, [=](Index f, Index t) { return expanded(load(remembered[f] + t)); });
    const Index last = call_.regressors - 1;
    assign(x, last, count_, [=](Index f, Index t) { return clamp(load(x[f] + t), kFarthest); });
    fill(x[last], [](Index) { return 1; });
    copy(x.from_row(call_.regressors), step.statics, call_.origins.layout.embed_static.inputs,
         count_);
  }

  // Each covariate's anchor goes from its last value to what its linear term expects.
  void move_anchors() const {
    const float* lines = call_.lines + outcomes_ * call_.regressors;
    const Index covariates = std::ssize(columns_.covariates);
    Index own = 2 * treatments_ + outcomes_;
    for (Index k = 0; k < covariates; own += columns_.covariates[k++].remembered()) {
      const float on_itself = lines[k * call_.regressors + own];
      assign(anchors_.from_row(k), 1, count_, [&](Index, Index t) {
        const Vec last = expanded(load(anchors_[k] + t));
        return last + on_itself * (last - clamp(last, kFarthest));
      });
    }
    product(lines, call_.regressors, 1, covariates, call_.regressors, regressors_, count_,
            [to = anchors_](Index k, Index t, Vec x) { store(to[k] + t, load(to[k] + t) + x); });
    assign(anchors_, covariates, count_,
           [&](Index k, Index t) { return kBend * asinh(load(anchors_[k] + t) * (1 / kBend)); });
  }

  void draw_outcomes(const DrawnStep& step) {
    bool ended[kTile] = {};
    Rows inputs = step.inputs[1];
    clear(inputs, call_.origins.layout.embed[1].inputs, count_);
    for (Index k = 0; k < outcomes_; ++k) {
      const Outcome& outcome = columns_.outcomes[k];
      sample_link(step, head_.out[k]);
      for (Index i = 0; i < count_; ++i) {
        const double level = step.before[link_][i];
        double value = drawn_[i];
        if (outcome.kind != Outcome::kBinary) {
          value = outcome.grid.nearest(outcome.decode(value, level));
        } else if (outcome.final) {
          value *= !ended[i];
          ended[i] |= value != 0;
        }
        step.means[k][i] = outcome.decode(head_.out[k][i], level);
        step.drawn[k][i] = value;
        step.after[link_][i] = present_[i] ? value : level;
        outcome.write(inputs.data + i, inputs.stride, step.after[link_][i], level, !present_[i]);
      }
      inputs = settle(inputs);
    }
  }

  void draw_covariates(const DrawnStep& step) {
    Rows inputs = step.inputs[kCovariates];
    Index k = 0;
    for (const Covariate& covariate : columns_.covariates) {
      const Grid& grid = covariate.grid;
      const double* before = step.before[link_];
      double* after = step.after[link_];
      sample_link(step, anchors_[k++]);
      if (covariate.classes()) {
        for (Index i = 0; i < count_; ++i) {
          after[i] = covariate.levels ? drawn_[i] : grid.values[static_cast<Index>(drawn_[i])];
        }
      } else {
        const float bound = std::asinh(kLargest);
        for (Index t = 0; t < count_; t += kLanes) {
          store(drawn_ + t, sinh(clamp(load(drawn_ + t) * (1 / kBend), bound)));
        }
        const double centre = covariate.centre, factor = kBend * covariate.scale;
        for (Index i = 0; i < count_; ++i) after[i] = centre + factor * drawn_[i];
        for (Index i = 0; grid.tick && i < count_; ++i) after[i] = grid.nearest(after[i]);
      }
      if (covariate.flagged) {
        for (Index i = 0; i < count_; ++i) after[i] = present_[i] ? after[i] : before[i];
        fill(inputs[covariate.remembered()], [&](Index i) { return 1 - present_[i]; });
      }
      write(inputs, covariate, after);
      inputs = settle(inputs);
    }
  }

  const SimulateCall& call_;
  const Columns& columns_;
  Index phi_width_, treatments_, outcomes_;  // the second counts inputs, and the third columns
  Predictor head_;
  Walk walk_;
  Rows context_, out_, regressors_, anchors_;
  // Of the step at hand. A link has the number of its column.
  Index count_ = 0, link_ = 0;
  float drawn_[kTile], present_[kTile];
};

}  // namespace ctfast::CTFAST_VARIANT
