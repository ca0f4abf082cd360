// Whole sampled futures. A task takes some draws of some origins through one plan after another,
// and each plan starts where it parts from the one before.
// See ctfast/engine/backends/definitions.py.
#pragma once

#include "../prefixes.h"
#include "draw_step.h"

namespace ctfast::CTFAST_VARIANT {

// Origins that have equally many plans. Their draws lie side by side in the lanes.
struct Cohort {
  Index first;  // of its queries in the sorted order, in which an origin's plans are together
  Index origins, plans;
};

struct Task {
  Cohort cohort;
  Index first_lane, lanes, first_plan, end_plan;
};

inline bool has_events(const SimulateCall& call) {
  return std::ranges::any_of(call.columns.outcomes, &Outcome::final);
}

inline std::vector<Cohort> cohorts_of(const Prefixes& prefixes) {
  std::vector<Cohort> cohorts;
  const Index queries = std::ssize(prefixes.order);
  for (Index first = 0, end; first < queries; first = end) {
    for (end = first + 1; end < queries && prefixes.shared[end] != Prefixes::kOtherOrigin;) ++end;
    if (cohorts.empty() || cohorts.back().plans != end - first) {
      cohorts.push_back({first, 0, end - first});
    }
    ++cohorts.back().origins;
  }
  return cohorts;
}

// Draws that end go on as copies of others of their origin, so with events a task has whole
// origins. Where that leaves few tasks, their plans are divided too, at the cost of some sharing.
inline std::vector<Task> tasks_of(const SimulateCall& call, const Prefixes& prefixes) {
  constexpr Index kTasksPerThread = 4;
  const Index whole_origins = call.draws * std::max<Index>(2 * kTile / call.draws, 1);
  const Index lanes = has_events(call) ? whole_origins : kTile;
  std::vector<Task> whole, tasks;
  for (const Cohort& cohort : cohorts_of(prefixes)) {
    const Index count = cohort.origins * call.draws;
    for (Index first = 0; first < count; first += lanes) {
      whole.push_back({cohort, first, std::min(lanes, count - first), 0, cohort.plans});
    }
  }
  const Index wanted = call.threads > 1 ? kTasksPerThread * call.threads : 1;
  for (Task task : whole) {
    const Index plans = task.cohort.plans;
    const Index parts = std::min(plans, round_up(wanted, std::ssize(whole)) / std::ssize(whole));
    for (Index part = 0; part < parts; ++part) {
      task.first_plan = plans * part / parts;
      task.end_plan = plans * (part + 1) / parts;
      tasks.push_back(task);
    }
  }
  return tasks;
}

// One worker's futures, with the state before each of their steps.
class Simulator {
 public:
  Simulator(Arena& arena, const SimulateCall& call, const Prefixes& prefixes, Index lanes)
      : call_(call),
        layout_(call.origins.layout),
        prefixes_(prefixes),
        treatments_(std::ssize(call.columns.treatments)),
        outcomes_(std::ssize(call.columns.outcomes)),
        changing_(call.columns.changing()),
        columns_(changing_ + call.columns.statics),
        stepper_(arena, call.origins),
        drawer_(arena, call),
        own_(arena.floats(OwnLanes::floats(layout_, lanes, call.horizon - 1))),
        phi_(arena.rows(call.horizon * layout_.phi.outputs, stride_for(lanes))),
        statics_(arena.rows(layout_.embed_static.inputs, stride_for(lanes))) {
    if (!arena.data) return;
    values_.resize(((call.horizon + 1) * changing_ + 2 * outcomes_) * lanes);
    for (auto* each : {&query_, &unit_, &seen_, &split_}) each->resize(lanes);
    replaced_.resize(lanes);
    stride_ = lanes;
  }

  void run(const Task& task, Tables& tables) {
    task_ = task;
    for (Index plan = task.first_plan; plan < task.end_plan; ++plan) {
      // The copying after an event changes earlier steps, so nothing is shared then.
      const Index shared = plan > task.first_plan && !has_events(call_) ? shared_steps(plan) : 0;
      for (Index i = 0; i < task.lanes; ++i) {
        const Index query = prefixes_.order[place(i, plan)];
        if (shared) repeat_results(i, query, shared);
        query_[i] = query;
      }
      if (plan == task.first_plan) start();
      for (Index step = shared; step < call_.horizon; ++step) {
        for (Index first = 0; first < task.lanes; first += kTile) {
          take_step(step, first, std::min(kTile, task.lanes - first), tables);
        }
        if (has_events(call_) && step + 1 < call_.horizon) replace_ended(step);
      }
    }
  }

 private:
  Values values(Index step) { return Values{values_.data(), stride_}.from_row(step * changing_); }
  Rows phi(Index step) const { return phi_.from_row(step * layout_.phi.outputs); }
  Index draw_of(Index lane) const { return (task_.first_lane + lane) % call_.draws; }

  // Of a lane's query, in the sorted order.
  Index place(Index lane, Index plan) const {
    return task_.cohort.first + (task_.first_lane + lane) / call_.draws * task_.cohort.plans + plan;
  }

  // Where a lane's step lies in a result, for that query.
  Index result(Index lane, Index query, Index step) const {
    return (query * call_.draws + draw_of(lane)) * call_.horizon + step;
  }

  Index shared_steps(Index plan) const {
    Index shared = call_.horizon;
    for (Index i = 0; i < task_.lanes; ++i) {
      shared = std::min(shared, prefixes_.shared[place(i, plan)]);
    }
    return shared;
  }

  // Gives a lane's next query the first results of its last.
  void repeat_results(Index lane, Index query, Index steps) const {
    const Index from = result(lane, query_[lane], 0), to = result(lane, query, 0);
    auto repeat = [&](double* results, Index width) {
      if (results) std::copy_n(results + from * width, steps * width, results + to * width);
    };
    repeat(call_.means, outcomes_);
    repeat(call_.drawn, outcomes_);
    repeat(call_.trace, columns_);
  }

  void start() {
    const Index phi_width = layout_.phi.outputs, statics = layout_.embed_static.inputs;
    for (Index i = 0; i < task_.lanes; ++i) {
      unit_[i] = call_.origins.unit[query_[i]];
      seen_[i] = call_.origins.seen[query_[i]];
      for (Index k = 0; k < changing_; ++k) values(0)[k][i] = at_origin(i)[k];
    }
    to_columns(phi(0), phi_width, task_.lanes,
               [&](Index i) { return call_.phi + query_[i] * phi_width; });
    to_columns(statics_, statics, task_.lanes,
               [&](Index i) { return call_.origins.statics + unit_[i] * statics; });
  }

  const double* at_origin(Index lane) const { return call_.values + query_[lane] * columns_; }

  void plan_treatments(Index step, Index lane) {
    auto value = [&](Index column) {
      if (column < changing_) return values(step)[column][lane];
      return column < columns_ ? at_origin(lane)[column] : step + 1.0;
    };
    const Index first = (query_[lane] * call_.horizon + step) * treatments_;
    for (Index k = 0; k < treatments_; ++k) {
      const Index rule = call_.rule[first + k];
      values(step + 1)[k][lane] =
          rule < 0 ? call_.plans[first + k] : call_.rules[rule].choose(value);
    }
  }

  // Writes a lane's results, and notes whether it has ended. See `spared` in simulation.py.
  void record(Index step, Index lane, const DrawnStep& drawn, Index i) {
    const Index at = result(lane, query_[lane], step);
    double hazard = 0;
    bool ended = false;
    for (Index k = 0; k < outcomes_; ++k) {
      call_.means[at * outcomes_ + k] = drawn.means[k][i];
      call_.drawn[at * outcomes_ + k] = drawn.drawn[k][i];
      if (!call_.columns.outcomes[k].final) continue;
      hazard += drawn.means[k][i];
      ended |= drawn.drawn[k][i] != 0;
    }
    for (Index k = 0; call_.trace && k < columns_; ++k) {
      call_.trace[at * columns_ + k] = k < changing_ ? drawn.after[k][i] : at_origin(lane)[k];
    }
    const std::uint32_t key = drawn.keys[i / kLanes][i % kLanes];
    replaced_[lane] = ended && !(draw_of(lane) == step % call_.draws &&
                                 absorb(UINT32_MAX, key) * 0x1p-32 > hazard);
  }

  void take_step(Index step, Index first, Index count, Tables& tables) {
    const Values results = values(call_.horizon + 1);
    DrawnStep drawn{.count = count,
                    .keys = {},
                    .phi = phi(step).from_column(first),
                    .statics = statics_.from_column(first),
                    .before = values(step).from_column(first),
                    .after = values(step + 1).from_column(first),
                    .means = results,
                    .drawn = results.from_row(outcomes_),
                    .inputs = stepper_.saved.inputs};
    const bool covariates = layout_.streams > kCovariates;
    for (Index i = 0, lane = first; i < count; ++i, ++lane) {
      const std::uint32_t key = call_.keys[query_[lane] * call_.draws + draw_of(lane)];
      drawn.keys[i / kLanes][i % kLanes] = absorb(static_cast<std::uint32_t>(step), key);
      split_[lane] = seen_[lane] + (covariates ? step + 1 : 0);
      plan_treatments(step, lane);
    }
    drawer_.draw(drawn);
    for (Index i = 0; i < count; ++i) record(step, first + i, drawn, i);
    if (step + 1 == call_.horizon) return;
    const Tile tile{&unit_[first], &seen_[first], &split_[first], count, step};
    stepper_.decode_step(tables, tile, covariates, own(step).from_branch(first));
    copy(phi(step + 1).from_column(first), stepper_.saved.phi, layout_.phi.outputs, count);
  }

  OwnLanes own(Index taken) const { return {layout_, taken, call_.horizon - 1, own_}; }

  // A draw that has ended becomes a copy of the next of its origin that has not, if there is one.
  void replace_ended(Index step) {
    const Values after = values(step + 1);
    const Rows represented = phi(step + 1);
    for (Index first = 0; first < task_.lanes; first += call_.draws) {
      const Index end = first + call_.draws;
      Index source =
          std::find(&replaced_[first], &replaced_[first] + call_.draws, 0) - &replaced_[0];
      for (Index lane = end - 1; source < end && lane >= first; --lane) {
        if (!replaced_[lane]) {
          source = lane;
          continue;
        }
        own(step).copy(lane, source);
        for (Index k = 0; k < changing_; ++k) after[k][lane] = after[k][source];
        for (Index f = 0; f < layout_.phi.outputs; ++f)
          represented[f][lane] = represented[f][source];
      }
    }
    for (Index k = 0; k < outcomes_; ++k) {
      if (call_.columns.outcomes[k].final) std::fill_n(after[treatments_ + k], task_.lanes, 0.0);
    }
  }

  const SimulateCall& call_;
  const Layout& layout_;
  const Prefixes& prefixes_;
  Index treatments_, outcomes_, changing_, columns_;  // counts of columns
  Stepper stepper_;
  Drawer drawer_;
  float* own_;
  Rows phi_, statics_;
  std::vector<double> values_;  // before each step and after the last; then a step's results
  Index stride_ = 0;
  // Of the task at hand, for each lane.
  Task task_{};
  std::vector<std::int64_t> query_, unit_, seen_, split_;
  std::vector<char> replaced_;
};

// Samples futures under plans of [queries, horizon, treatments]. From the origin, at each step:
//   the treatments are those of the plan or its rules, and are drawn where those give NaN
//   Drawer::draw gives the outcomes' means, the drawn values and the trunk's inputs
//   phi = the trunk's next step on those inputs
// A draw that meets a final event goes on as a copy of one that did not; see replace_ended.
// `means` and `drawn` are [queries, draws, horizon, outcomes].
inline void simulate(const SimulateCall& call) {
  const Origins& origins = call.origins;
  const Index treatments = std::ssize(call.columns.treatments);
  const Prefixes prefixes(origins.futures, call.horizon,
                          {{origins.unit, 1},
                           {origins.seen, 1},
                           {call.phi, origins.layout.phi.outputs},
                           {call.values, call.columns.changing() + call.columns.statics},
                           {call.keys, call.draws}},
                          {{call.plans, treatments}, {call.rule, treatments}});
  const std::vector<Task> tasks = tasks_of(call, prefixes);
  if (tasks.empty()) return;
  const Index lanes = std::ranges::max(tasks, {}, &Task::lanes).lanes;
  const Schedule schedule(std::ssize(tasks), 1, std::min<Index>(call.threads, std::ssize(tasks)));
  Tables tables(origins);
  Scratch<Simulator> simulators(schedule.slots(), call, prefixes, lanes);
  schedule.run([&](Index task, int slot, Team) { simulators[slot].run(tasks[task], tables); });
}

}  // namespace ctfast::CTFAST_VARIANT
