// The Python module ctfast._native. It takes NumPy views, so it does not link to libtorch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "bucketing.h"
#include "buffers.h"
#include "checks.h"
#include "future_bindings.h"
#include "head_checks.h"
#include "next_row.h"
#include "variants.h"

namespace py = pybind11;

namespace ctfast {
namespace {

using Arrays = std::vector<Array>;

// What a forward pass leaves for its backward pass.
struct Tape {
  const Variant& variant;
  Layout layout;
  Index steps;
  std::vector<std::int64_t> lengths, splits;
  Noise noise;
  Buffer activations;
};

// A checked batch. It holds on to its arrays.
struct Batch {
  Batch(const Layout& layout, const Array& weights, const Arrays& streams, const Array& statics,
        const Array& lengths, const Array& splits, const Noise& noise, int threads)
      : layout(layout),
        arrays(streams),
        call{this->layout,
             input("weights", weights, {layout.size}),
             0,
             0,
             nullptr,
             nullptr,
             noise,
             checked_threads(threads)} {
    require(std::ssize(streams) == layout.streams, "there must be one input for each stream");
    input("a stream", streams[0], {kAny, kAny, kAny});
    call.batch = streams[0].shape(0);
    call.steps = streams[0].shape(1);
    require(call.steps <= kMostSteps, "too many steps");
    for (Index a = 0; a < layout.streams; ++a) {
      inputs.streams[a] =
          input("a stream", streams[a], {call.batch, call.steps, layout.embed[a].inputs});
    }
    inputs.statics = input("static", statics, {call.batch, layout.embed_static.inputs});
    call.lengths = counts("lengths", lengths, call.batch, call.steps);
    call.splits = counts("splits", splits, call.batch, [&](Index b) { return call.lengths[b]; });
    arrays.insert(arrays.end(), {weights, statics, lengths, splits});
  }
  Batch(const Batch&) = delete;

  const Layout layout;
  Arrays arrays;
  StackCall call;
  StackInputs inputs{};
};

std::unique_ptr<Tape> stack_forward(const Variant& variant, const Batch& batch, const Array& phi,
                                    const MaybeArray& memory, bool keep) {
  const StackCall& call = batch.call;
  StackForward io{};
  io.phi = output("phi", phi, {call.batch, call.steps, call.layout.phi.outputs});
  if (memory) {
    require(!keep, "a call that fills a memory keeps no tape");
    io.memory = output("memory", *memory, {call.batch, call.layout.cached(), kAny});
    io.capacity = memory->shape(2);
    require(io.capacity >= call.steps && io.capacity % kMaxLanes == 0,
            "memory must hold every step, in a multiple of 16");
  }
  const py::gil_scoped_release unlocked;
  std::unique_ptr<Tape> tape;
  if (keep) {
    tape.reset(new Tape{variant,
                        call.layout,
                        call.steps,
                        {call.lengths, call.lengths + call.batch},
                        {call.splits, call.splits + call.batch},
                        call.noise,
                        Buffer(variant.tape_size(call))});
    io.tape = tape->activations.data();
  }
  variant.stack_forward(call, batch.inputs, io);
  return tape;
}

void regress(const Variant& variant, const Array& phi, const RegressionArrays& regression,
             const Array& scored, const Array& losses, int threads) {
  RegressCall call{};
  call.phi = input("phi", phi, {kAny, kAny, kAny});
  call.batch = phi.shape(0);
  call.steps = phi.shape(1);
  require(call.steps <= kMostSteps, "there must be at most 2^30 steps");
  call.regression = checked_regression(call.batch, call.steps, phi.shape(2), regression);
  require(call.regression.weights_grad != nullptr, "the plan head's gradient must be given");
  call.scored = input<bool>("scored", scored, {call.batch, call.steps});
  call.losses = output("losses", losses, {call.regression.depth});
  call.threads = checked_threads(threads);
  const py::gil_scoped_release unlocked;
  variant.regress(call);
}

void objective(const Variant& variant, const Batch& batch, const std::vector<TermArrays>& terms,
               const std::optional<RegressionArrays>& regression, const Array& scored,
               const Array& losses, const MaybeArray& weights_grad, const MaybeArray& phi) {
  const StackCall& call = batch.call;
  Objective io{};
  for (const TermArrays& term : terms) io.terms.push_back(checked_term(call, term));
  io.scored = input<bool>("scored", scored, {call.batch, call.steps});
  if (regression) {
    io.regression =
        checked_regression(call.batch, call.steps, call.layout.phi.outputs, *regression);
    require(weights_grad.has_value() == (io.regression->weights_grad != nullptr),
            "the plan head's gradient comes with the trunk's");
  }
  const Index depth = regression ? io.regression->depth : 0;
  io.losses = output("losses", losses, {std::ssize(terms) + depth});
  if (weights_grad) io.weights_grad = output("weights_grad", *weights_grad, {call.layout.size});
  if (phi) io.phi = output("phi", *phi, {call.batch, call.steps, call.layout.phi.outputs});
  const py::gil_scoped_release unlocked;
  variant.objective(call, batch.inputs, io);
}

void stack_backward(const Tape& tape, const Array& weights, const Array& phi_grad,
                    const Array& weights_grad, const std::vector<MaybeArray>& input_grads,
                    const MaybeArray& statics_grad, int threads) {
  const Layout& layout = tape.layout;
  const Index batch = std::ssize(tape.lengths);
  StackBackward io{};
  io.tape = tape.activations.data();
  io.phi_grad = input("phi_grad", phi_grad, {batch, tape.steps, layout.phi.outputs});
  io.weights_grad = output("weights_grad", weights_grad, {layout.size});
  require(std::ssize(input_grads) == layout.streams, "there must be one gradient for each stream");
  for (Index a = 0; a < layout.streams; ++a) {
    if (!input_grads[a]) continue;
    io.input_grads[a] =
        output("a stream's gradient", *input_grads[a], {batch, tape.steps, layout.embed[a].inputs});
  }
  if (statics_grad)
    io.statics_grad = output("static_grad", *statics_grad, {batch, layout.embed_static.inputs});
  const StackCall call{layout,
                       input("weights", weights, {layout.size}),
                       batch,
                       tape.steps,
                       tape.lengths.data(),
                       tape.splits.data(),
                       tape.noise,
                       checked_threads(threads)};
  const py::gil_scoped_release unlocked;
  tape.variant.stack_backward(call, io);
}

// `tensors` stacks q, k, v and the result. For the backward pass, `grads` stacks the gradients of
// the result, q, k and v.
void attention(const Variant& variant, const Array& tensors, const Array& lse, const Array& tables,
               const Array& queries, const Array& keys, Index context, const Array& first,
               const Noise& noise, const MaybeArray& grads, const MaybeArray& table_grads,
               int threads) {
  float* data = output("tensors", tensors, {4, kAny, kAny, kAny, kAny});
  const Index batch = tensors.shape(1), heads = tensors.shape(2), width = tensors.shape(3),
              stride = tensors.shape(4), size = tensors.size() / 4;
  const float* table = input("tables", tables, {2, kAny, width});
  const Index distances = tables.shape(1);
  require(width >= 1 && distances >= 1, "the tables must not be empty");
  require(stride % kMaxLanes == 0 && stride <= kMostSteps, "steps must be a multiple of 16");
  require(context >= 1 && context <= kMostSteps, "context must be from 1 to 2^30");
  require(grads.has_value() == table_grads.has_value(), "both gradients or neither must be given");
  const AttentionCall call{.batch = batch,
                           .heads = heads,
                           .width = width,
                           .stride = stride,
                           .max_distance = distances - 1,
                           .context = context,
                           .first = counts("query_starts", first, batch, stride),
                           .queries = counts("query_counts", queries, batch, stride),
                           .keys = counts("key_counts", keys, batch, stride),
                           .key_table = table,
                           .value_table = table + distances * width,
                           .q = data,
                           .k = data + size,
                           .v = data + 2 * size,
                           .out = data + 3 * size,
                           .lse = output("lse", lse, {batch, heads, stride}),
                           .noise = noise,
                           .threads = checked_threads(threads)};
  if (!grads) {
    const py::gil_scoped_release unlocked;
    return variant.attention_forward(call);
  }
  float* grad = output("grads", *grads, {4, batch, heads, width, stride});
  float* sums = output("table_grads", *table_grads, {batch, heads, 2, distances, width});
  const py::gil_scoped_release unlocked;
  variant.attention_backward(
      call,
      {.out = grad, .q = grad + size, .k = grad + 2 * size, .v = grad + 3 * size, .tables = sums});
}

void adam_ema(const Variant& variant, const Array& weights, const Array& grad, const Array& mean,
              const Array& square, const Array& average, Index update, double rate, double decay,
              int threads) {
  require(update >= 1, "updates count from 1");
  const Index size = weights.size();
  const AdamCall call{.weights = output("weights", weights, {size}),
                      .mean = output("mean", mean, {size}),
                      .square = output("square", square, {size}),
                      .average = output("average", average, {size}),
                      .grad = input("grad", grad, {size}),
                      .size = size,
                      .update = update,
                      .rate = rate,
                      .decay = decay,
                      .threads = checked_threads(threads)};
  const py::gil_scoped_release unlocked;
  variant.adam_ema(call);
}

py::tuple bucket_arrays(const Array& lengths, Index batch_size, Index token_budget,
                        std::uint32_t seed, std::uint32_t epoch) {
  require(batch_size >= 1 && token_budget >= 1, "batch_size and token_budget must be positive");
  const std::span all(counts("lengths", lengths, kAny, kMostSteps), lengths.size());
  const Buckets buckets = [&] {
    const py::gil_scoped_release unlocked;
    return bucket(all, batch_size, token_budget, seed, epoch);
  }();
  return py::make_tuple(py::array_t<std::int64_t>(buckets.order.size(), buckets.order.data()),
                        py::array_t<std::int64_t>(buckets.bounds.size(), buckets.bounds.data()));
}

void pack_arrays(const Array& rows, const Array& starts, const Array& lengths, const Array& out) {
  const float* from = input("rows", rows, {kAny, kAny});
  const Index count = rows.shape(0), width = rows.shape(1);
  float* to = output("out", out, {kAny, kAny, width});
  const Index batch = out.shape(0), steps = out.shape(1);
  const std::span length(counts("lengths", lengths, batch, steps), batch);
  const std::span start(counts("starts", starts, batch, [&](Index b) { return count - length[b]; }),
                        batch);
  const py::gil_scoped_release unlocked;
  pack(from, width, start, length, steps, to);
}

}  // namespace
}  // namespace ctfast

PYBIND11_MODULE(_native, module) {
  using namespace ctfast;
  py::class_<Layout>(module, "Layout")
      .def(py::init<const std::vector<Index>&, Index, Index, Index, Index, Index, Index, Index>())
      .def("offsets", &Layout::offsets);
  py::class_<Noise>(module, "Noise")
      .def(py::init([](double rate, std::uint32_t seed, std::uint32_t step) {
        require(rate >= 0 && rate < 1, "dropout must be at least 0 and below 1");
        return Noise{rate, seed, step};
      }));
  py::class_<Batch>(module, "Batch")
      .def(py::init<const Layout&, const Array&, const Arrays&, const Array&, const Array&,
                    const Array&, const Noise&, int>());
  py::class_<Tape>(module, "Tape").def("backward", ctfast::stack_backward);
  py::class_<Variant> variant(module, "Variant");
  bind_futures(module, variant);
  bind_next_row(module);
  variant.def_readonly("name", &Variant::name)
      .def("stack", ctfast::stack_forward)
      .def("objective", ctfast::objective)
      .def("regress", ctfast::regress)
      .def("attention", ctfast::attention)
      .def("adam_ema", ctfast::adam_ema);
  module.def("variants", supported_variants, py::return_value_policy::reference);
  module.def("bucket", bucket_arrays);
  module.def("pack", pack_arrays);
  module.def("release_buffers", Buffer::release);
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
