"""Grows each origin's tree of plans a step at a time. Plans with a common beginning share it."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from ctfast.artifact.support import Support
from ctfast.base.errors import InputError
from ctfast.base.notices import warn
from ctfast.methods.protocol import Futures, Sampling
from ctfast.rollout.ensemble import Ensemble
from ctfast.rollout.histories import Histories
from ctfast.rollout.origins import Chunk
from ctfast.rollout.question import Question
from ctfast.search.goal import Goal, Options
from ctfast.table.plans import Courses, Plans
from ctfast.table.queries import Queries

_AT_ONCE = 1 << 16  # futures whose next outcome is computed together


@dataclass(frozen=True)
class _Nodes:
    """Beginnings of plans, in the order of their origins."""

    origin: np.ndarray
    path: np.ndarray  # [nodes, steps]: the options taken
    outcomes: np.ndarray  # [nodes, steps, outcomes]
    cost: np.ndarray
    score: np.ndarray

    @staticmethod
    def roots(origins: int, outcomes: int) -> "_Nodes":
        path = np.zeros((origins, 0), np.int16)
        cost, score = np.zeros((2, origins))
        return _Nodes(np.arange(origins), path, np.zeros((origins, 0, outcomes)), cost, score)

    def __getitem__(self, index: np.ndarray) -> "_Nodes":
        return _Nodes(*(x[index] for x in vars(self).values()))

    def then(self, children: "_Nodes") -> "_Nodes":
        """Each of these, followed by the one step of its child."""
        path = np.hstack([self.path, children.path])
        return replace(children, path=path, outcomes=np.hstack([self.outcomes, children.outcomes]))


def _ranks(*keys: np.ndarray) -> np.ndarray:
    """By the last key, from 0 within each group that agrees in all the others."""
    order = np.lexsort(keys[::-1])
    ranks = np.empty(len(order), np.int64)
    opens = np.any([np.diff(key[order], prepend=np.nan) != 0 for key in keys[:-1]], axis=0)
    position = np.arange(len(order))
    ranks[order] = position - np.maximum.accumulate(np.where(opens, position, 0))
    return ranks


@dataclass(frozen=True)
class Search:
    ensemble: Ensemble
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
        options = self.options
        depth = nodes.path.shape[1]
        reserve = (self.horizon - depth - 1) * options.costs.min()
        budget = np.inf if options.budget is None else options.budget * (1 + 1e-9)
        allowed = nodes.cost[:, None] + options.costs + reserve <= budget
        if self.support is None:
            return allowed
        schema = self.histories.schema
        classes = schema.treatment_classes(options.values)
        if depth:
            last, which = np.unique(nodes.path[:, -1], return_inverse=True)
            earlier = classes[last]
        else:
            series = self.histories.series
            earlier = self.histories.classes[series.starts[unit] + step]
            which = nodes.origin
            for k, likely in enumerate(self.support.likely(schema, series.summaries(unit, step))):
                allowed &= likely[:, classes[:, k]]
        usual = self.support.usual(schema, *np.broadcast_arrays(earlier[:, None], classes))
        return allowed & usual[which].all(-1)

    def _children(
        self, nodes: _Nodes, futures: list[Futures], parent: np.ndarray, option: np.ndarray
    ) -> _Nodes:
        """Each parent under its option, scored. They hold their last step alone."""
        parts = min(len(parent) * self.sampling.draws // _AT_ONCE + 1, len(parent))
        means = []
        for part in np.array_split(np.arange(len(parent)), parts):
            treatments = self.options.values[option[part]]
            means.append(np.mean([x.expected(parent[part], treatments) for x in futures], 0))
        outcomes = np.concatenate(means)
        cost = nodes.cost[parent] + self.options.costs[option]
        score = self.goal.score(outcomes)
        if self.goal.every_step:
            score = (score + self.goal.score(nodes.outcomes).sum(1)[parent]) / self.horizon
        if self.options.budget is None:
            score = score + cost
        path = option[:, None].astype(np.int16)
        return _Nodes(nodes.origin[parent], path, outcomes[:, None], cost, score)

    def _within_beam(self, nodes: _Nodes) -> np.ndarray:
        """Each amount spent gets its turn, or early spenders would fill the beam."""
        turn = _ranks(nodes.origin, nodes.cost.round(9), nodes.score)
        priority = turn * len(turn) + nodes.score.argsort().argsort()
        return _ranks(nodes.origin, priority) < self.beam

    def _grow(self, chunk: Chunk, unit: np.ndarray, step: np.ndarray) -> tuple[_Nodes, np.ndarray]:
        """The best plans, and for each origin whether all its plans were tried."""
        futures = self.ensemble.futures(chunk, self.horizon - 1, self.sampling)
        nodes = _Nodes.roots(len(unit), len(self.goal.signs))
        exhaustive = np.ones(len(unit), bool)
        while True:
            parent, option = np.nonzero(self._allowed(nodes, unit, step))
            if not len(parent):
                return nodes[parent], exhaustive
            children = self._children(nodes, futures, parent, option)
            if nodes.path.shape[1] + 1 == self.horizon:
                best = _ranks(children.origin, children.score) < self.best
                return nodes[parent[best]].then(children[best]), exhaustive
            kept = self._within_beam(children)
            exhaustive[children.origin[~kept]] = False
            nodes = nodes[parent[kept]].then(children[kept])
            treatments = self.options.values[option[kept]]
            futures = [x.select(parent[kept]).after(treatments) for x in futures]

    @torch.inference_mode()
    def run(self, unit: np.ndarray, step: np.ndarray, progress: bool) -> pd.DataFrame:
        widest = min(self.beam, len(self.options.values) ** min(self.horizon - 1, 64))
        held = widest * self.sampling.draws
        exhaustive = np.ones(len(unit), bool)
        found = []
        for chunk in self.ensemble.chunks(self.histories, unit, step, self.horizon, held, progress):
            which = chunk.which
            nodes, exhaustive[which] = self._grow(chunk, unit[which], step[which])
            if len(nodes.origin):
                found.append(vars(replace(nodes, origin=which[nodes.origin])).values())
        remedy = "raise budget, widen choices, or search with supported=False"
        if not found:
            raise InputError(f"no plan is within the budget and the support of the data; {remedy}")
        nodes = _Nodes(*map(np.concatenate, zip(*found, strict=True)))
        if without := len(unit) - len(np.unique(nodes.origin)):
            warn(
                f"{without:,} of {len(unit):,} histories have no plan within the budget and the "
                f"support of the data, and are left out; {remedy}"
            )
        return self._table(nodes, unit, step, exhaustive)

    def _table(
        self, nodes: _Nodes, unit: np.ndarray, step: np.ndarray, exhaustive: np.ndarray
    ) -> pd.DataFrame:
        schema = self.histories.schema
        rank = _ranks(nodes.origin, nodes.score)
        order = np.lexsort((nodes.origin, rank, unit[nodes.origin]))
        nodes = nodes[order]
        courses = Courses(self.options.values[nodes.path])
        plans = Plans(list(range(1, rank.max() + 2)), courses, rank[order])
        queries = Queries(unit[nodes.origin], step[nodes.origin], np.arange(len(order)))
        table = Question(self.histories, plans, queries).table(nodes.outcomes, queries)
        for k, treatment in enumerate(schema.treatments):
            table.insert(5 + k, treatment.name, treatment.spelled(courses.values[..., k].ravel()))
        score = -nodes.score if self.goal.signs.sum() < 0 else nodes.score
        totals = {"score": score, "cost": nodes.cost, "exhaustive": exhaustive[nodes.origin]}
        for name, values in totals.items():
            table[schema.roles.own_name(name)] = values.repeat(self.horizon)
        return table
