"""Grows each origin's tree of plans a step at a time. Plans with a common beginning share it."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from ctfast.base.errors import InputError
from ctfast.checks.support import Support
from ctfast.rollout.ensemble import Chunk, Forecaster, Sampling, pooled
from ctfast.rollout.histories import Histories, treatment_classes
from ctfast.search.goal import Goal, Options
from ctfast.table.plans import Courses, Plans
from ctfast.table.queries import Queries, answer_table

_AT_ONCE = 1 << 16  # futures whose next outcome is computed together


@dataclass(frozen=True)
class _Nodes:
    """Beginnings of plans, in the order of their origins."""

    origin: np.ndarray
    path: np.ndarray  # [nodes, steps]: the options taken
    outcomes: np.ndarray  # [nodes, steps, outcomes]
    cost: np.ndarray
    score: np.ndarray


def _ranks(*keys: np.ndarray) -> np.ndarray:
    """By the last key, from 0 within each group that agrees in all the others."""
    order, ranks = np.lexsort(keys[::-1]), np.empty(len(keys[0]), np.int64)
    opens = np.any([np.diff(key[order], prepend=np.nan) != 0 for key in keys[:-1]], axis=0)
    position = np.arange(len(order))
    ranks[order] = position - np.maximum.accumulate(np.where(opens, position, 0))
    return ranks


@dataclass(frozen=True)
class Search:
    forecaster: Forecaster
    histories: Histories
    goal: Goal
    options: Options
    support: Support | None  # with one, plans outside it are left out
    sampling: Sampling
    horizon: int
    beam: int
    best: int

    def _allowed(self, nodes: _Nodes, unit: np.ndarray, step: np.ndarray) -> np.ndarray:
        """[nodes, options]. Enough of a budget is kept for the cheapest way to go on."""
        options, schema, depth = self.options, self.histories.schema, nodes.path.shape[1]
        least = (
            nodes.cost[:, None] + options.costs + (self.horizon - depth - 1) * options.costs.min()
        )
        allowed = least <= (np.inf if options.budget is None else options.budget * (1 + 1e-9))
        if self.support is None:
            return allowed
        classes = treatment_classes(schema, options.values)
        if depth:
            last, which = np.unique(nodes.path[:, -1], return_inverse=True)
            earlier = classes[last]
        else:
            earlier, which = (
                self.histories.classes[self.histories.series.starts[unit] + step],
                nodes.origin,
            )
            for k, likely in enumerate(self.support.likely(self.histories, unit, step)):
                allowed &= likely[:, classes[:, k]]
        usual = self.support.usual(schema, *np.broadcast_arrays(earlier[:, None], classes))
        return allowed & usual[which].all(-1)

    def _draws_of(self, nodes: np.ndarray) -> np.ndarray:
        return (nodes[:, None] * self.sampling.draws + np.arange(self.sampling.draws)).ravel()

    def _grow(self, chunk: Chunk, unit: np.ndarray, step: np.ndarray) -> tuple[_Nodes, np.ndarray]:
        """The best plans, and for each origin whether all its plans were tried."""
        count, options, draws = len(unit), self.options, self.sampling.draws
        futures = list(self.forecaster.futures(*chunk[1:], self.horizon, self.sampling))
        none = np.zeros((count, 0, len(self.goal.signs)))
        nodes = _Nodes(np.arange(count), none[..., 0].astype(np.int16), none, *np.zeros((2, count)))
        exhaustive = np.ones(count, bool)
        for depth in range(1, self.horizon + 1):
            parent, option = np.nonzero(self._allowed(nodes, unit, step))
            if not len(parent):
                return _Nodes(*(x[:0] for x in vars(nodes).values())), exhaustive
            means = []
            for part in np.array_split(
                np.arange(len(parent)), min(len(parent) * draws // _AT_ONCE + 1, len(parent))
            ):
                given = options.values[option[part]].repeat(draws, 0)
                expected = [x.expected(self._draws_of(parent[part]), given) for x in futures]
                means.append(pooled(expected, self.sampling).mean(1))
            outcomes, origin = np.concatenate(means), nodes.origin[parent]
            cost, score = nodes.cost[parent] + options.costs[option], self.goal.score(outcomes)
            if self.goal.every_step:
                score = (score + self.goal.score(nodes.outcomes).sum(1)[parent]) / self.horizon
            if options.budget is None:
                score = score + cost

            if depth == self.horizon:
                kept = _ranks(origin, score) < self.best
            else:
                # Each amount spent gets its turn, or early spenders would fill the beam.
                turn = _ranks(origin, cost.round(9), score)
                kept = _ranks(origin, turn * len(turn) + score.argsort().argsort()) < self.beam
                exhaustive[origin[~kept]] = False
            parent, option = parent[kept], option[kept]
            nodes = _Nodes(
                origin[kept],
                np.hstack([nodes.path[parent], option[:, None].astype(np.int16)]),
                np.hstack([nodes.outcomes[parent], outcomes[kept, None]]),
                cost[kept],
                score[kept],
            )
            if depth < self.horizon:
                given = options.values[option].repeat(draws, 0)
                forks = (x.select(self._draws_of(parent)) for x in futures)
                futures = [x.after(x.step(given)) for x in forks]
        return nodes, exhaustive

    @torch.inference_mode()
    def run(self, unit: np.ndarray, step: np.ndarray, progress: bool) -> pd.DataFrame:
        widest = min(self.beam, len(self.options.values) ** min(self.horizon - 1, 64))
        floats, found = self.forecaster.floats(self.horizon, widest * self.sampling.draws), []
        exhaustive = np.ones(len(unit), bool)
        for chunk in self.forecaster.chunks(self.histories, unit, step, floats, progress):
            some = chunk[0]
            nodes, exhaustive[some] = self._grow(chunk, unit[some], step[some])
            if len(nodes.origin):
                found.append(vars(replace(nodes, origin=some[nodes.origin])).values())
        remedy = "raise budget, widen choices, or search with supported=False"
        if not found:
            raise InputError(f"no plan is within the budget and the support of the data; {remedy}")
        nodes = _Nodes(*map(np.concatenate, zip(*found, strict=True)))
        if without := len(unit) - len(np.unique(nodes.origin)):
            warnings.warn(
                f"{without:,} of {len(unit):,} histories have no plan within the budget and the "
                f"support of the data, and are left out; {remedy}",
                stacklevel=2,
            )
        return self._table(nodes, unit, step, exhaustive)

    def _table(
        self, nodes: _Nodes, unit: np.ndarray, step: np.ndarray, exhaustive: np.ndarray
    ) -> pd.DataFrame:
        schema, rank = self.histories.schema, _ranks(nodes.origin, nodes.score)
        order = np.lexsort((nodes.origin, rank, unit[nodes.origin]))
        origin, courses = nodes.origin[order], Courses(self.options.values[nodes.path[order]])
        plans = Plans(list(range(1, rank.max() + 2)), courses, rank[order])
        queries = Queries(unit[origin], step[origin], np.arange(len(order)))
        table = answer_table(
            nodes.outcomes[order], queries, plans, self.histories.records.timeline, schema.roles
        )
        for k, treatment in enumerate(schema.treatments):
            table.insert(5 + k, treatment.name, treatment.spelled(courses.values[..., k].ravel()))
        sign = -1 if self.goal.signs.sum() < 0 else 1
        totals = {
            "score": sign * nodes.score[order],
            "cost": nodes.cost[order],
            "exhaustive": exhaustive[origin],
        }
        return table.assign(
            **{schema.roles.own_name(k): x.repeat(self.horizon) for k, x in totals.items()}
        )
