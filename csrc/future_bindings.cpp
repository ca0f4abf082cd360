#include "future_bindings.h"

#include <pybind11/stl.h>

#include "head_checks.h"

namespace py = pybind11;

namespace ctfast {
namespace {

// The trunk's layout and weights; the cache's memory and static inputs; and each future's row in
// the cache, and the steps that it sees there.
using OriginArrays = std::tuple<Layout, Array, Array, Array, Array, Array>;

// For futures that take up to `room` steps.
Origins checked_origins(const OriginArrays& arrays, Index futures, Index room) {
  const auto& [layout, weights, memory, statics, unit, seen] = arrays;
  const float* cached = input("memory", memory, {kAny, layout.cached(), kAny});
  const Index units = memory.shape(0), capacity = memory.shape(2);
  require(capacity % kMaxLanes == 0, "memory must hold a multiple of 16 steps");
  require(capacity + room <= kMostSteps, "too many steps");
  return {.layout = layout,
          .weights = input("weights", weights, {layout.size}),
          .memory = cached,
          .statics = input("static", statics, {units, layout.embed_static.inputs}),
          .capacity = capacity,
          .futures = futures,
          .unit = counts("unit", unit, futures, units - 1),
          .seen = counts("seen", seen, futures, capacity)};
}

void decode_step(const Variant& variant, const OriginArrays& origins, const Array& split,
                 const Array& own, Index taken, const std::vector<Array>& inputs, const Array& phi,
                 int threads) {
  const Layout& layout = std::get<0>(origins);
  float* steps = output("own", own, {kAny, kAny, layout.cached()});
  const Index branches = own.shape(0), room = own.shape(1);
  require(taken >= 0 && taken < room, "the branches have no room for another step");
  require(std::ssize(inputs) >= 2 && std::ssize(inputs) <= layout.streams,
          "there must be one input for each stream, covariates aside");
  DecodeStepCall call{.origins = checked_origins(origins, branches, room),
                      .split = nullptr,
                      .own = steps,
                      .room = room,
                      .taken = taken,
                      .inputs = {},
                      .phi = output("phi", phi, {branches, layout.phi.outputs}),
                      .threads = checked_threads(threads)};
  const bool covariates = std::ssize(inputs) > kCovariates;
  call.split = counts("split", split, branches,
                      [&](Index i) { return call.origins.seen[i] + taken + covariates; });
  for (Index a = 0; a < std::ssize(inputs); ++a) {
    call.inputs[a] = input("a stream", inputs[a], {branches, layout.embed[a].inputs});
  }
  const py::gil_scoped_release unlocked;
  variant.decode_step(call);
}

void extend(const Variant& variant, const OriginArrays& origins, const Array& inputs,
            const Array& phi, int threads) {
  const auto& [layout, weights, memory, statics, unit, seen] = origins;
  Index width = layout.embed_static.inputs;
  for (Index a = 0; a < layout.streams; ++a) width += layout.embed[a].inputs;
  const float* steps = input("inputs", inputs, {kAny, width});
  const Index futures = inputs.shape(0);
  const ExtendCall call{.origins = checked_origins(origins, futures, 1),
                        .memory = output("memory", memory, {kAny, kAny, kAny}),
                        .inputs = steps,
                        .width = width,
                        .phi = output("phi", phi, {futures, layout.phi.outputs}),
                        .threads = checked_threads(threads)};
  counts("seen", seen, futures, call.origins.capacity - 1);
  const py::gil_scoped_release unlocked;
  variant.extend(call);
}

// The call, but for its results.
UnrollCall checked_unroll(const PlanHeadArrays& head, const Array& phi, const Array& values,
                          const Array& plans, int threads) {
  UnrollCall call{};
  call.phi = input("phi", phi, {kAny, kAny});
  call.origins = phi.shape(0);
  call.values = input("values", values, {call.origins, kAny});
  call.shared = plans.ndim() && plans.shape(0) == 1;
  call.plans = input("plans", plans, {call.shared ? 1 : call.origins, kAny, kAny, kAny});
  call.regimes = plans.shape(1);
  call.horizon = plans.shape(2);
  call.head = checked_plan_head(head, phi.shape(1), values.shape(1), plans.shape(3));
  call.threads = checked_threads(threads);
  return call;
}

void unroll(const Variant& variant, const PlanHeadArrays& head, const Array& phi,
            const Array& values, const Array& plans, const Array& out, int threads) {
  UnrollCall call = checked_unroll(head, phi, values, plans, threads);
  call.out = output("out", out, {call.origins, call.regimes, call.horizon, call.head.outcomes()});
  const py::gil_scoped_release unlocked;
  variant.unroll(call);
}

// Unrolls, and decodes the results from the outcomes' levels at the origins.
void forecast(const Variant& variant, const PlanHeadArrays& head, const Columns& columns,
              const Array& phi, const Array& values, const Array& level, const Array& plans,
              const Array& out, int threads) {
  UnrollCall call = checked_unroll(head, phi, values, plans, threads);
  const Index count = call.head.outcomes(), steps = call.regimes * call.horizon;
  require(std::ssize(columns.outcomes) == count, "the plan head must have the columns' outcomes");
  const double* origin = input<double>("level", level, {call.origins, count});
  double* to = output<double>("out", out, {call.origins, call.regimes, call.horizon, count});
  const py::gil_scoped_release unlocked;
  std::vector<float> results(call.origins * steps * count);
  call.out = results.data();
  variant.unroll(call);
  for (Index i = 0, cell = 0; i < call.origins; ++i, origin += count) {
    for (Index step = 0; step < steps; ++step) {
      for (Index k = 0; k < count; ++k, ++cell) {
        to[cell] = columns.outcomes[k].decode(results[cell], origin[k]);
      }
    }
  }
}

Term outcome_head(const Layout& layout, const Array& weights, Index hidden,
                  const std::vector<Outcome>& outcomes) {
  Index width = 0;
  for (const Outcome& outcome : outcomes) width += outcome.width();
  require(width == layout.embed[1].inputs, "the outcomes must give their stream's inputs");
  const Index inputs = layout.phi.outputs + layout.embed[0].inputs;
  return checked_head(weights, inputs, hidden, std::ssize(outcomes));
}

void roll_out(const Variant& variant, const OriginArrays& origins, const Array& head, Index hidden,
              const std::vector<Outcome>& outcomes, const Array& phi, const Array& level,
              const Array& plans, const Array& out, int threads) {
  const Layout& layout = std::get<0>(origins);
  const float* planned = input("plans", plans, {kAny, kAny, layout.embed[0].inputs});
  const Index futures = plans.shape(0), horizon = plans.shape(1), count = std::ssize(outcomes);
  require(horizon >= 1, "plans must have a step");
  const RolloutCall call{.origins = checked_origins(origins, futures, horizon),
                         .head = outcome_head(layout, head, hidden, outcomes),
                         .outcomes = outcomes,
                         .horizon = horizon,
                         .phi = input("phi", phi, {futures, layout.phi.outputs}),
                         .level = input<double>("level", level, {futures, count}),
                         .plans = planned,
                         .out = output<double>("out", out, {futures, horizon, count}),
                         .threads = checked_threads(threads)};
  const py::gil_scoped_release unlocked;
  variant.roll_out(call);
}

// Returns the number of the lines' regressors.
Index check_links(const Layout& layout, const Columns& columns, const Chain& chain) {
  require(columns.statics >= 0 && std::ssize(chain.links) == columns.changing(),
          "the chain must have a link for each column");
  auto link = chain.links.begin();
  auto next = [&](Index width, Index classes) {
    require(link->width == width && link->classes == classes, "a link must suit its column");
    return link++->width;
  };
  Index treatments = 0, covariates = 0, remembered = 0;
  for (const Treatment& x : columns.treatments) treatments += next(x.width, x.classes());
  for (const Outcome& y : columns.outcomes) next(y.width(), y.kind == Outcome::kBinary ? 2 : 0);
  for (const Covariate& x : columns.covariates) {
    covariates += next(x.width(), x.classes());
    remembered += x.remembered();
  }
  require(treatments == layout.embed[0].inputs && covariates == layout.embed[kCovariates].inputs,
          "the columns must give their streams' inputs");
  require(chain.context.inputs == layout.phi.outputs + treatments + remembered,
          "the chain must start from the representation and the last step");
  return 2 * treatments + std::ssize(columns.outcomes) + remembered + 1;
}

void check_rules(const std::vector<Rule>& rules, Index columns) {
  for (const Rule& rule : rules) {
    require(rule.choices.size() == rule.conditions.size() + 1, "a rule must have a last choice");
    for (const Rule::Condition& condition : rule.conditions) {
      for (const auto& all : condition) {
        for (const Rule::Comparison& comparison : all) {
          const Index column = std::get<0>(comparison);
          require(column >= 0 && column <= columns, "a rule must read a column, or the step");
        }
      }
    }
  }
}

// The chain, its weights, and those of any linear and logistic terms.
using JointArrays = std::tuple<const Columns&, const Chain&, Array, MaybeArray, MaybeArray>;
// The plans, their rules' indices, and the rules.
using PlanArrays = std::tuple<Array, Array, std::vector<Rule>>;
// The means, the draws, and perhaps the trace.
using ResultArrays = std::tuple<Array, Array, MaybeArray>;

void simulate(const Variant& variant, const OriginArrays& origins, const Array& head, Index hidden,
              const JointArrays& joint, const Array& phi, const Array& values, const Array& keys,
              const PlanArrays& planned, const ResultArrays& results, int threads) {
  const Layout& layout = std::get<0>(origins);
  const auto& [columns, chain, weights, lines, odds] = joint;
  const auto& [plans, rule, rules] = planned;
  const auto& [means, drawn, trace] = results;
  const Index regressors = check_links(layout, columns, chain);
  const Index treatments = std::ssize(columns.treatments), outcomes = std::ssize(columns.outcomes);
  const Index width = columns.changing() + columns.statics;
  check_rules(rules, width);
  const double* given = input<double>("plans", plans, {kAny, kAny, treatments});
  const Index queries = plans.shape(0), horizon = plans.shape(1);
  const std::uint32_t* own_keys = input<std::uint32_t>("keys", keys, {queries, kAny});
  const Index draws = keys.shape(1), statics = layout.embed_static.inputs;
  require(horizon >= 1 && draws >= 1, "there must be a step and a draw");
  const std::int64_t* index = input<std::int64_t>("rule", rule, {queries, horizon, treatments});
  require(
      std::all_of(index, index + rule.size(), [n = std::ssize(rules)](Index i) { return i < n; }),
      "a plan names a rule that there is not");
  const SimulateCall call{
      .origins = checked_origins(origins, queries, horizon),
      .head = outcome_head(layout, head, hidden, columns.outcomes),
      .columns = columns,
      .chain = chain,
      .weights = input("the chain's weights", weights, {chain.size}),
      .regressors = regressors,
      .lines =
          lines ? input("lines", *lines, {columns.changing() - treatments, regressors}) : nullptr,
      .odds = odds ? input("odds", *odds, {outcomes, regressors + statics}) : nullptr,
      .draws = draws,
      .horizon = horizon,
      .phi = input("phi", phi, {queries, layout.phi.outputs}),
      .values = input<double>("values", values, {queries, width}),
      .keys = own_keys,
      .plans = given,
      .rule = index,
      .rules = rules,
      .means = output<double>("means", means, {queries, draws, horizon, outcomes}),
      .drawn = output<double>("drawn", drawn, {queries, draws, horizon, outcomes}),
      .trace = trace ? output<double>("trace", *trace, {queries, draws, horizon, width}) : nullptr,
      .threads = checked_threads(threads)};
  const py::gil_scoped_release unlocked;
  variant.simulate(call);
}

// The context, inputs, values, anchors and tops.
using ExampleArrays = std::array<Array, 5>;

// Without `losses_grad` the results are the losses and their discrete parts. With it they are the
// gradients of the weights and of the context.
void chain_losses(const Variant& variant, const Chain& chain, const Array& weights,
                  const ExampleArrays& examples, const MaybeArray& losses_grad, const Array& first,
                  const Array& second, int threads) {
  const auto& [context, inputs, values, anchors, tops] = examples;
  const float* seen = input("context", context, {kAny, chain.context.inputs});
  const Index rows = context.shape(0), links = std::ssize(chain.links);
  ChainCall call{.chain = chain,
                 .weights = input("the chain's weights", weights, {chain.size}),
                 .rows = rows,
                 .context = seen,
                 .inputs = input("inputs", inputs, {rows, chain.inputs}),
                 .values = input("values", values, {rows, links}),
                 .anchors = input("anchors", anchors, {rows, links}),
                 .tops = input("tops", tops, {rows, chain.tops}),
                 .threads = checked_threads(threads)};
  if (losses_grad) {
    call.losses_grad = input("losses_grad", *losses_grad, {links, rows});
    call.weights_grad = output("weights_grad", first, {chain.size});
    call.context_grad = output("context_grad", second, {rows, chain.context.inputs});
  } else {
    call.losses = output("losses", first, {links, rows});
    call.discrete = output("discrete", second, {links, rows});
  }
  const py::gil_scoped_release unlocked;
  variant.chain_losses(call);
}

}  // namespace

void bind_futures(py::module_& module, py::class_<Variant>& variant) {
  using Numbers = std::vector<double>;
  py::class_<Grid>(module, "Grid").def(py::init<Numbers, double>());
  py::class_<Treatment>(module, "Treatment")
      .def(py::init<Index, Index, double, double, double, double, Numbers>());
  py::class_<Outcome>(module, "Outcome")
      .def(py::init<int, double, double, double, double, double, double, bool, bool, bool, bool,
                    Grid>());
  py::class_<Covariate>(module, "Covariate").def(py::init<Index, bool, double, double, Grid>());
  py::class_<Columns>(module, "Columns")
      .def(py::init<std::vector<Treatment>, std::vector<Outcome>, std::vector<Covariate>, Index>());
  py::class_<Rule>(module, "Rule").def(py::init<Numbers, std::vector<Rule::Condition>>());
  py::class_<Chain>(module, "Chain")
      .def(py::init<Index, const std::vector<std::tuple<Index, Index, bool, bool>>&>());
  variant.def("decode_step", decode_step)
      .def("extend", extend)
      .def("unroll", unroll)
      .def("forecast", forecast)
      .def("roll_out", roll_out)
      .def("simulate", simulate)
      .def("chain_losses", chain_losses);
}

}  // namespace ctfast
