"""Searches for each history's best plans, by a goal and among some treatments. It grows each
origin's tree of plans a step at a time, so plans with a common beginning share it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

from ctfast.base import limits
from ctfast.base.errors import InputError, listing, one_of, real, warn
from ctfast.data import cells
from ctfast.data.plans.plans import Plans
from ctfast.data.plans.question import Queries, Question
from ctfast.data.table.roles import Ranges, checked_range
from ctfast.data.table.schema import Histories, Schema, planned_values
from ctfast.engine.methods.protocol import Ability, Futures
from ctfast.engine.nn.columns import Treatment
from ctfast.engine.nn.regimes import Regimes
from ctfast.engine.prefill import Chunk
from ctfast.engine.rollout import Ensemble, risks_of
from ctfast.stored.record import Support, most_seldom

_AT_ONCE = 1 << 21  # floats in the futures whose next outcome is computed together ...
_HEAD_FLOATS = 64  # ... which are about this many each, and the treatments' inputs
_MANY_OPTIONS = 128  # with more, the usual beam narrows in proportion
_MANY_STEPS = 32  # and likewise


@dataclass(frozen=True)
class Goal:
    """Says how a plan is scored. A lower score is better."""

    signs: np.ndarray  # per outcome: 1 to minimise, -1 to maximise, or 0
    ranges: np.ndarray  # [2, outcomes]: the distance outside counts
    every_step: bool  # whether the score is the mean over the steps, and not the last one's

    @staticmethod
    def of(
        schema: Schema,
        minimise: str | None,
        maximise: str | None,
        within: Ranges | None,
        over: str | None,
    ) -> "Goal":
        names = schema.roles.outcomes
        if sum(x is not None for x in (minimise, maximise, within)) != 1:
            raise InputError("give just one of minimise, maximise and within")
        signs = np.zeros(len(names))
        ranges = np.outer([-np.inf, np.inf], np.ones(len(names)))
        if within is None:
            name = one_of("the outcome", maximise if minimise is None else minimise, names)
            signs[names.index(name)] = -1 if minimise is None else 1
        elif not isinstance(within, Mapping) or not within:
            raise InputError(f"within must map outcomes to ranges, as {{{names[0]!r}: (60, 80)}}")
        for name, bounds in (within or {}).items():
            for end, bound in enumerate(checked_range("within", name, bounds)):
                if bound is not None:
                    ranges[end, names.index(one_of("the outcome", name, names))] = bound
        over = one_of("over", over or ("mean" if within else "last"), ("last", "mean"))
        return Goal(signs, ranges, over == "mean")

    def score(self, outcomes: np.ndarray) -> np.ndarray:
        """Scores one step of each plan, from its [plans, outcomes]."""
        return (outcomes * self.signs + np.abs(outcomes - outcomes.clip(*self.ranges))).sum(-1)


def _by_treatment(option: str, given: Mapping | None, schema: Schema) -> Mapping:
    if not isinstance(given, Mapping | None):
        raise InputError(f"{option} must be a mapping by treatment, not {given!r}")
    for name in given or {}:
        one_of(f"a treatment in {option}", name, schema.roles.treatments)
    return given or {}


def _choices(schema: Schema, treatment: Treatment, given: Any) -> np.ndarray:
    if given is not None:
        several = isinstance(given, Iterable) and not isinstance(given, str)
        listed = list(given) if several else [given]
        if not listed:
            raise InputError(f"choices gives {treatment.name!r} no value")
        return np.unique(planned_values(schema, treatment, listed, lambda row: "in choices"))
    if treatment.levels:
        return np.arange(len(treatment.levels), dtype=float)
    usual = treatment.values or (*[0.0] * treatment.skipped, *treatment.edges)
    if len(usual) < 2:
        raise InputError(f"give the doses of {treatment.name!r} to search in choices")
    return np.array(usual)


def _prices(schema: Schema, treatment: Treatment, values: np.ndarray, cost: Any) -> np.ndarray:
    """Gives the cost of each value. `cost` is a mapping by level, or a number that is paid for each
    unit of a dose, or for any level but none."""
    name = treatment.name
    levels = treatment.levels
    if isinstance(cost, Mapping):
        listed = planned_values(schema, treatment, list(cost), lambda row: "in costs")
        free = cells.level_codes([cells.zero_level(levels)], name, levels) if levels else [0]
        if len(unpriced := np.setdiff1d(values, [*listed, *free])):
            raise InputError(
                f"costs has none for {name!r} = {treatment.spelled(unpriced)[0]}; give it one, or "
                "leave it out of choices"
            )
        return (values[:, None] == listed) @ np.array([real("a cost", x, 0) for x in cost.values()])
    if levels and cells.zero_level(levels) not in levels:
        raise InputError(
            f"none of the levels {listing(levels)} of {name!r} is '0' or 'none'; give each its "
            f"cost, as costs={{{name!r}: {{{levels[0]!r}: 1}}}}"
        )
    amounts = values != levels.index(cells.zero_level(levels)) if levels else np.abs(values)
    return (amounts > 0) * 1.0 if cost is None else amounts * real("a cost", cost, 0)


@dataclass(frozen=True)
class Options:
    """Lists the combinations of treatments that may be given at one step, with their costs."""

    values: np.ndarray  # [options, treatments]
    costs: np.ndarray
    budget: float | None  # without one, costs are added to the score
    support: Support | None  # with one, plans outside it are left out

    @staticmethod
    def of(
        schema: Schema,
        choices: Mapping | None,
        costs: Mapping | None,
        budget: float | None,
        support: Support | None,
    ) -> "Options":
        choices = _by_treatment("choices", choices, schema)
        costs = _by_treatment("costs", costs, schema)
        each = [_choices(schema, t, choices.get(t.name)) for t in schema.treatments]
        if (count := math.prod(map(len, each))) > limits.SEARCH_OPTIONS:
            raise InputError(
                f"the treatments make {count:,} combinations at each step, and the limit is "
                f"{limits.SEARCH_OPTIONS:,}; name fewer values in choices"
            )
        values = np.array(list(product(*each)))
        prices = np.zeros(count)
        for treatment, column in zip(schema.treatments, values.T, strict=True):
            if support and (outside := treatment.never_given(column)).any():
                raise InputError(
                    f"choices gives {treatment.name!r} {column[outside][0]:g}, a dose that "
                    "training never had; leave it out, or search with supported=False"
                )
            if treatment.name in costs or (budget is not None and not costs):
                prices += _prices(schema, treatment, column, costs.get(treatment.name))
        budget = None if budget is None else real("budget", budget, least=0)
        return Options(values, prices, budget, support)


@dataclass(frozen=True)
class _Nodes:
    """Holds beginnings of plans, all of one length, grouped by origin. Each has only its last step,
    so that a step costs the same at any depth."""

    origin: np.ndarray  # among those of the search
    parent: np.ndarray  # among the nodes that are one step shorter
    option: np.ndarray
    outcomes: np.ndarray  # [nodes, outcomes]
    cost: np.ndarray
    total: np.ndarray  # the sum of the steps' scores
    score: np.ndarray
    seldom: np.ndarray  # [nodes, treatments]: the seldom switches so far

    @staticmethod
    def roots(origin: np.ndarray, outcomes: int, treatments: int) -> "_Nodes":
        none = np.zeros(len(origin))
        results = np.zeros((len(origin), outcomes))
        seldom = np.zeros((len(origin), treatments), np.int16)
        return _Nodes(origin, none, none, results, none, none, none, seldom)

    def __getitem__(self, index: np.ndarray) -> "_Nodes":
        return _Nodes(*(x[index] for x in vars(self).values()))


def _whole_plans(tree: list[_Nodes]) -> _Nodes:
    """Traces the last nodes back to their roots. `tree` holds the nodes of each step. The result's
    `option` and `outcomes` gain a second axis, of steps."""
    index = np.arange(len(tree[-1].origin))
    options = []
    outcomes = []
    for nodes in reversed(tree):
        options.append(nodes.option[index])
        outcomes.append(nodes.outcomes[index])
        index = nodes.parent[index]
    path = np.stack(options[::-1], 1)
    return replace(tree[-1], option=path, outcomes=np.stack(outcomes[::-1], 1))


def usual_beam(ensemble: Ensemble, options: Options, horizon: int) -> int:
    """Gives the default beam. It narrows with many options, to bound a step's work. In a method not
    trained to a depth it narrows with the horizon too, as a step attends to all before it."""
    share = min(_MANY_OPTIONS / len(options.values), 1)
    if Ability.DEPTH not in ensemble.method.abilities:
        share = min(_MANY_STEPS / horizon, share)
    return max(int(share * (32 if ensemble.draws else 1024)), 1)


def _ranks(*keys: np.ndarray) -> np.ndarray:
    """Ranks rows by the last key, from 0 within each group that agrees in all the other keys."""
    order = np.lexsort(keys[::-1])
    ranks = np.empty(len(order), np.int64)
    opens = np.any([np.diff(key[order], prepend=np.nan) != 0 for key in keys[:-1]], axis=0)
    position = np.arange(len(order))
    ranks[order] = position - np.maximum.accumulate(np.where(opens, position, 0))
    return ranks


@dataclass(frozen=True)
class Search:
    """Finds the best plans from some origins by beam search."""

    ensemble: Ensemble
    histories: Histories
    unit: np.ndarray  # of each origin
    step: np.ndarray
    goal: Goal
    options: Options
    horizon: int
    beam: int
    best: int

    @cached_property
    def _classes(self) -> np.ndarray:
        return self.histories.schema.treatment_classes(self.options.values)

    @cached_property
    def _combined(self) -> np.ndarray:
        """Tells whether each option's treatments are sometimes given together."""
        assert self.options.support is not None
        return np.all(self.options.support.together(self._classes), axis=1)

    def _allowed(self, nodes: _Nodes, depth: int) -> np.ndarray:
        """Gives a [nodes, options] mask. It keeps enough budget for the cheapest way to go on."""
        options = self.options
        reserve = (self.horizon - depth - 1) * options.costs.min()
        budget = np.inf if options.budget is None else options.budget * (1 + 1e-9)
        allowed = nodes.cost[:, None] + options.costs + reserve <= budget
        if options.support is None:
            return allowed
        classes = self._classes
        if depth:
            last, which = np.unique(nodes.option, return_inverse=True)
            earlier = classes[last]
            seldom = options.support.seldom(earlier[:, None], classes)
            used_up = nodes.seldom >= most_seldom(self.horizon)
            some = np.flatnonzero(used_up.any(1))
            allowed[some] &= ~np.any(seldom[which[some]] & used_up[some, None], axis=2)
        else:
            encoded = self.histories.encoded
            unit = self.unit[nodes.origin]
            step = self.step[nodes.origin]
            earlier = self.histories.classes[encoded.starts[unit] + step]
            which = np.arange(len(unit))
            summaries = encoded.summaries(unit, step)
            for k, likely in enumerate(options.support.likely(summaries, earlier)):
                allowed &= likely[:, classes[:, k]]
        follows = np.all(options.support.follows(earlier[:, None], classes), axis=2)
        return allowed & follows[which] & self._combined

    def _children(
        self, nodes: _Nodes, futures: list[Futures], parent: np.ndarray, option: np.ndarray
    ) -> _Nodes:
        """Extends each parent by its option, and scores the result."""
        floats = _HEAD_FLOATS + self.ensemble.runners[0].config.treatments
        draws = len(parent) * self.ensemble.sampling.draws
        parts = min(draws * floats // _AT_ONCE + 1, len(parent))
        means = []
        for part in np.array_split(np.arange(len(parent)), parts):
            treatments = self.options.values[option[part]]
            means.append(np.mean([x.expected(parent[part], treatments) for x in futures], 0))
        outcomes = np.concatenate(means)
        schema = self.histories.schema
        if schema.events:
            events = schema.event_columns
            outcomes = outcomes.astype(float)
            before = nodes.outcomes[parent, None, events]
            outcomes[:, events] = risks_of(outcomes[:, None, events], before)[:, 0]
        cost = nodes.cost[parent] + self.options.costs[option]
        score = self.goal.score(outcomes)
        total = nodes.total[parent] + score
        if self.goal.every_step:
            score = total / self.horizon
        if self.options.budget is None:
            score = score + cost
        seldom = nodes.seldom[parent]
        return _Nodes(nodes.origin[parent], parent, option, outcomes, cost, total, score, seldom)

    def _within_beam(self, nodes: _Nodes) -> np.ndarray:
        """Marks the nodes to keep. Each cost gets a turn, lest early spenders fill the beam."""
        turn = _ranks(nodes.origin, nodes.cost.round(9), nodes.score)
        priority = turn * len(turn) + nodes.score.argsort().argsort()
        return _ranks(nodes.origin, priority) < self.beam

    def _grow(self, chunk: Chunk, exhaustive: np.ndarray) -> _Nodes | None:
        """Gives a chunk's best plans, and clears `exhaustive` where the beam dropped any."""
        sampling = self.ensemble.sampling
        futures = [x.futures(chunk, self.horizon - 1, sampling) for x in self.ensemble.predictors]
        nodes = _Nodes.roots(chunk.which, len(self.goal.signs), self._classes.shape[1])
        tree: list[_Nodes] = []
        while True:
            parent, option = np.nonzero(self._allowed(nodes, len(tree)))
            if not len(parent):
                return None
            children = self._children(nodes, futures, parent, option)
            if len(tree) + 1 == self.horizon:
                best = _ranks(children.origin, children.score) < self.best
                return _whole_plans([*tree, children[best]])
            kept = self._within_beam(children)
            exhaustive[children.origin[~kept]] = False
            nodes = children[kept]
            if tree and self.options.support:
                switches = self._classes[tree[-1].option[nodes.parent]], self._classes[nodes.option]
                nodes.seldom[:] += self.options.support.seldom(*switches)
            tree.append(nodes)
            treatments = self.options.values[nodes.option]
            futures = [x.select(nodes.parent).after(treatments) for x in futures]

    @torch.inference_mode()
    def run(self) -> pd.DataFrame:
        widest = min(self.beam, len(self.options.values) ** min(self.horizon - 1, 64))
        count = len(self.unit)
        exhaustive = np.ones(count, bool)
        chunks = self.ensemble.chunks(self.histories, self.unit, self.step, self.horizon, widest)
        grown = [self._grow(chunk, exhaustive) for chunk in chunks]
        found = [vars(plans).values() for plans in grown if plans is not None]
        remedy = "raise budget, widen choices, or search with supported=False"
        if not found:
            raise InputError(f"no plan is within the budget and the support of the data; {remedy}")
        plans = _Nodes(*map(np.concatenate, zip(*found, strict=True)))
        if without := count - len(np.unique(plans.origin)):
            warn(
                f"{without:,} of {count:,} histories have no plan within the budget and the "
                f"support of the data, and are left out; {remedy}"
            )
        return self._table(plans, exhaustive)

    def _table(self, found: _Nodes, exhaustive: np.ndarray) -> pd.DataFrame:
        schema = self.histories.schema
        rank = _ranks(found.origin, found.score)
        order = np.lexsort((found.origin, rank, self.unit[found.origin]))
        found = found[order]
        regimes = Regimes(self.options.values[found.option])
        plans = Plans(list(range(1, rank.max() + 2)), regimes, rank[order])
        queries = Queries(self.unit[found.origin], self.step[found.origin], np.arange(len(order)))
        table = Question(self.histories, plans, queries).table(found.outcomes)
        for k, treatment in enumerate(schema.treatments):
            given = treatment.spelled(regimes.values[..., k].ravel())
            table.insert(len(schema.roles.result_keys) + k, treatment.name, given)
        score = -found.score if self.goal.signs.sum() < 0 else found.score
        totals = {"score": score, "cost": found.cost, "exhaustive": exhaustive[found.origin]}
        for name, values in totals.items():
            table[schema.roles.own_name(name)] = values.repeat(self.horizon)
        return table
