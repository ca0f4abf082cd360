// What the bindings hand to the kernels, and the kernels of each instruction set.
// Arrays are contiguous. The bindings have checked every shape and count; kernels assume them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "chain.h"
#include "columns.h"
#include "layout.h"

namespace ctfast {

// The widest vector, in floats. The time axis of a cache is a multiple of it.
constexpr Index kMaxLanes = 16;

struct Noise {
  double rate;
  std::uint32_t seed, step;
};

struct StackCall {
  const Layout& layout;
  const float* weights;
  Index batch, steps;
  const std::int64_t *lengths, *splits;  // [batch]
  Noise noise;
  int threads;
};

struct StackInputs {
  std::array<const float*, kMaxStreams> streams;  // [batch, steps, width]
  const float* statics;                           // [batch, static width]
};

struct StackForward {
  float* phi;     // [batch, steps, representation]
  float* tape;    // what the backward pass needs, or null
  float* memory;  // [batch, layout.cached(), capacity], or null
  Index capacity;
};

struct StackBackward {
  float* tape;
  const float* phi_grad;
  float* weights_grad;
  std::array<float*, kMaxStreams> input_grads;  // each may be null
  float* statics_grad;                          // may be null
};

// A head, out(ELU(hidden([representation, extra]))), and its loss. See ctfast/engine/nn/heads.py.
struct Term {
  Index size() const { return out.bias + out.outputs; }

  const float* weights;
  Linear hidden, out;
  std::vector<Index> groups;  // 0: a number; 1: a logit; more: that many classes
  const float* extra;         // [batch, steps, width], or null
  const float* labels;        // [batch, steps, groups], or null for the uniform distribution
  const float* row_weights;   // [batch, steps], or null for 1
  float factor;
  bool detached;        // whether the trunk learns nothing from it
  float* weights_grad;  // or null
};

// How the plan head treats an outcome. `logit` and `final` are 0 or 1.
// See ctfast/engine/nn/plan_head.py.
struct Form {
  float keep, growth, logit, final, persistence;
};

struct PlanHead {
  Index size() const { return read.bias + read.outputs; }
  Index width() const { return step.outputs; }
  Index outcomes() const { return read.outputs; }
  Index linear_states() const { return linear_step.outputs - outcomes(); }
  Index treatments() const { return linear_step.inputs - linear_states(); }
  Index values() const { return linear_start.inputs; }

  const float *weights, *linear_weights;
  const Form* forms;  // [outcomes]
  Index phi_width;
  Linear start, bend, step, read;    // in `weights`; `bend` gives the hidden layer
  Linear linear_start, linear_step;  // in `linear_weights`
};

struct UnrollCall {
  PlanHead head;
  Index origins, regimes, horizon;
  const float *phi, *values;  // [origins, width]
  const float* plans;  // [origins, regimes, horizon, treatments], or one origin's if `shared`
  bool shared;
  float* out;  // [origins, regimes, horizon, outcomes]
  int threads;
};

// The plan head's loss at each depth. See ctfast/engine/backends/interface.py.
struct Regression {
  PlanHead head;
  Index depth;
  const float* teacher;                   // weights, laid out as the head's
  const float* values;                    // [batch, steps, width]
  const float *next_phi, *next_values;    // the same, or null for those of the following column
  const float* plans;                     // [batch, steps, depth, treatments]
  const float *labels, *shifts, *ratios;  // [batch, steps, outcomes]
  const float* row_weights;               // [batch, steps]
  const float* factors;                   // [depth]
  float* weights_grad;                    // or null
};

// The same loss on a fixed representation.
struct RegressCall {
  Regression regression;
  Index batch, steps;
  const float* phi;    // [batch, steps, representation]
  const bool* scored;  // [batch, steps]
  float* losses;       // [depth]
  int threads;
};

struct Objective {
  std::vector<Term> terms;
  std::optional<Regression> regression;
  const bool* scored;   // [batch, steps]
  float* losses;        // per term, then per depth, without their factors
  float* weights_grad;  // the trunk's, or null
  float* phi;           // [batch, steps, representation], or null
};

// Futures that each see the first `seen` steps of one unit's memory, and then their own.
struct Origins {
  const Layout& layout;
  const float* weights;
  const float* memory;   // [units, layout.cached(), capacity]
  const float* statics;  // [units, static width]
  Index capacity, futures;
  const std::int64_t *unit, *seen;  // [futures]
};

// One step. A future's first `split` steps, those of the memory included, have covariates.
struct DecodeStepCall {
  Origins origins;
  const std::int64_t* split;
  float* own;                                    // [futures, room, layout.cached()]
  Index room, taken;                             // this step is written to own[:, taken]
  std::array<const float*, kMaxStreams> inputs;  // [futures, width]; covariates may be null
  float* phi;                                    // [futures, representation]
  int threads;
};

// One step of each future, with all its streams, which joins the future's row of the memory.
struct ExtendCall {
  Origins origins;
  float* memory;        // that of the origins
  const float* inputs;  // [futures, width], which begins with each stream's inputs in turn
  Index width;
  float* phi;  // [futures, representation]
  int threads;
};

// See Rollout in ctfast/engine/backends/interface.py.
struct RolloutCall {
  Origins origins;
  Term head;
  const std::vector<Outcome>& outcomes;
  Index horizon;
  const float* phi;     // [futures, representation]
  const double* level;  // [futures, outcomes]
  const float* plans;   // [futures, horizon, width]
  double* out;          // [futures, horizon, outcomes]
  int threads;
};

// See Simulation in ctfast/engine/backends/interface.py. Each of the origins' futures is a query.
struct SimulateCall {
  Origins origins;
  Term head;
  const Columns& columns;
  const Chain& chain;
  const float* weights;  // the chain's
  Index regressors;
  const float* lines;  // the linear term: [outcomes and covariates, regressors], or null
  const float* odds;   // the logistic term: [outcomes, regressors and static inputs], or null
  Index draws, horizon;
  const float* phi;           // [queries, representation]
  const double* values;       // [queries, columns]
  const std::uint32_t* keys;  // [queries, draws]
  const double* plans;        // [queries, horizon, treatments]
  const std::int64_t* rule;   // the same shape
  const std::vector<Rule>& rules;
  double *means, *drawn;  // [queries, draws, horizon, outcomes]
  double* trace;          // [queries, draws, horizon, columns], or null
  int threads;
};

// The chain's losses or, given their gradient, the backward pass. See ctfast/engine/nn/joint.py.
struct ChainCall {
  const Chain& chain;
  const float* weights;
  Index rows;
  const float *context, *inputs, *values, *anchors, *tops;  // [rows, width]
  int threads;
  float *losses = nullptr, *discrete = nullptr;  // [links, rows]
  const float* losses_grad = nullptr;
  float *weights_grad = nullptr, *context_grad = nullptr;
};

// Attention alone. Tensors are [batch, heads, width, stride], and 0 past a sequence's count.
struct AttentionCall {
  Index batch, heads, width, stride, max_distance, context;
  const std::int64_t* first;  // [batch]; earlier queries may be skipped, and their results left
  const std::int64_t *queries, *keys;    // [batch]
  const float *key_table, *value_table;  // [max_distance + 1, width]
  float *q, *k, *v, *out;
  float* lse;  // [batch, heads, stride]
  Noise noise;
  int threads;
};

struct AttentionGrads {
  float *out, *q, *k, *v;
  float* tables;  // [batch, heads, key or value, max_distance + 1, width]; added to
};

struct AdamCall {
  float *weights, *mean, *square, *average;
  const float* grad;
  Index size, update;  // updates count from 1
  double rate, decay;
  int threads;
};

struct Variant {
  const char* name;
  Index (*tape_size)(const StackCall&);
  void (*stack_forward)(const StackCall&, const StackInputs&, const StackForward&);
  void (*stack_backward)(const StackCall&, const StackBackward&);
  void (*objective)(const StackCall&, const StackInputs&, const Objective&);
  void (*regress)(const RegressCall&);
  void (*unroll)(const UnrollCall&);
  void (*decode_step)(const DecodeStepCall&);
  void (*extend)(const ExtendCall&);
  void (*roll_out)(const RolloutCall&);
  void (*simulate)(const SimulateCall&);
  void (*chain_losses)(const ChainCall&);
  void (*attention_forward)(const AttentionCall&);
  void (*attention_backward)(const AttentionCall&, const AttentionGrads&);
  void (*adam_ema)(const AdamCall&);
};

// Those that this processor can run, fastest first.
std::vector<const Variant*> supported_variants();

}  // namespace ctfast
