"""Builds the columns that an estimate's regressions read at each transition.

The plain columns are the last values and the treatments. There are three additions. One lets them
curve, interact and remember. One holds the answers of a network that did not train on the unit. And
one lets the steps within the horizon differ from each other, and from the rest of the table.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from ctfast.analysis.estimate.study import Study, widths
from ctfast.base import limits
from ctfast.data.table.schema import Schema
from ctfast.engine.nn.memory import memory_of
from ctfast.engine.nn.regression import NETWORK, NONLINEAR, PLAIN, TIMES, Design

_STEEPNESS = 1.5  # of a soft step, so that neighbours overlap


def _owners(schema: Schema) -> np.ndarray:
    """Names the table's column behind each of a step's inputs."""
    columns: tuple = *schema.treatments, *schema.outcomes, *schema.covariates, *schema.static
    return np.repeat(np.array([x.name for x in columns], object), [x.width for x in columns])


def _inputs(study: Study, lag: int) -> np.ndarray:
    """Gives the inputs of the step that many before each transition, or of its unit's first."""
    found = study.histories.encoded.inputs(study.rows.unit, np.maximum(study.rows.step - lag, 0))
    return memory_of(study.schema, study.schema.config()).straighten(found)


def _may_curve(study: Study, x: np.ndarray) -> np.ndarray:
    """Marks the columns with more than two values. But one that is constant within clusters has
    too few to show a curve, and would only tell the clusters apart."""
    curved = ((x > x.min(0)) & (x < x.max(0))).any(0)
    clusters = study.sample.clusters
    if clusters.max() + 1 == len(clusters):
        return curved
    _, first, cluster = np.unique(clusters[study.rows.unit], return_index=True, return_inverse=True)
    return curved & (x != x[first[cluster]]).any(0)


def _soft_steps(x: np.ndarray) -> list[np.ndarray]:
    """Gives tanh steps of the columns. They level off, so that where a plan leads beyond the
    records, a regression goes on along its linear term."""
    return [np.tanh(_STEEPNESS * (x - middle)) for middle in (-1, 0, 1)]


def _products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left[:, :, None] * right[:, None]).reshape(len(left), -1)


def _positions(study: Study) -> np.ndarray:
    """Gives 0/1 columns that tell whether a transition lies on a path at all, whether it is an
    origin, and then whether it is the second from its unit's first origin, the third, and so on."""
    rows = study.rows
    on_path = np.isin(np.arange(len(rows.unit)), rows.paths)
    first = np.full(rows.unit.max() + 1, rows.step.max())
    np.minimum.at(first, rows.unit[rows.origins], rows.step[rows.origins])
    position = np.where(on_path, rows.step - first[rows.unit], -1)
    each = position[:, None] == np.arange(1, min(position.max() + 1, limits.POSITIONS))
    return np.column_stack([on_path, study.is_origin, each]).astype(np.float32)


def additive_designs(study: Study) -> tuple[list[Design], np.ndarray]:
    """Gives a design for each assignment in which every column comes from only one of the table's,
    and the names of those. So any of the table's columns can be left out."""
    names = _owners(study.schema)
    now = _inputs(study, 0)
    before = _inputs(study, 1)
    is_narrow = bool(widths(study.schema)[1])
    curved = _may_curve(study, now) & is_narrow
    changing = (before != now).any(0) & is_narrow
    nonlinear = Design.of(NONLINEAR, *_soft_steps(now[:, curved]), before[:, changing])
    history = Design.plain(now).beside(nonlinear, Design.of(TIMES, _positions(study)))
    count = len(study.assignments)
    designs = [history.beside(Design.of(PLAIN, study.inputs(k))) for k in range(count)]
    return designs, np.hstack([np.array([None]), names, np.tile(names[curved], 3), names[changing]])


@dataclass(frozen=True)
class Regressors:
    """Builds the design matrix of a regression, for any treatments."""

    study: Study
    history: Design  # all that does not depend on the treatments
    positions: np.ndarray  # where each transition lies on the paths
    state: np.ndarray | None  # the columns with which treatments interact; None in too wide a table
    answers: np.ndarray | None

    @staticmethod
    def of(study: Study, answers: np.ndarray | None, without: str | None = None) -> "Regressors":
        """Builds the columns from the history and any networks' `answers`, `without` one column."""
        rows = study.rows
        schema = study.schema
        kept = _owners(schema) != without

        def inputs(lag: int) -> np.ndarray:
            return _inputs(study, lag)[:, kept]

        is_first = (rows.step == 0)[:, None]
        time = np.log1p(rows.step)
        time = (time - time.mean()) / (time.std() or 1)
        now = inputs(0)
        state = np.column_stack([now, time]).astype(np.float32)
        positions = _positions(study)
        times = Design.of(TIMES, positions, _products(positions[:, :2], now))
        history = Design.plain(state, is_first).beside(times)
        _, nonlinear_count = widths(schema)
        if not nonlinear_count:
            return Regressors(study, history, positions, None, answers)
        before = inputs(1)
        earlier = np.mean([inputs(lag) for lag in range(2, 6)], 0)
        changing = (before != now).any(0)
        memory = before[:, changing], earlier[:, changing]
        steps = _soft_steps(state[:, _may_curve(study, state)])
        nonlinear = Design.of(NONLINEAR, *steps, *memory, is_first * now)
        interacting = np.hstack([state, *steps])
        return Regressors(study, history.beside(nonlinear), positions, interacting, answers)

    def with_treatments(self, values: np.ndarray, which: Sequence[int]) -> Design:
        """Gives the design of the history and some treatments in `values`, [rows, treatments]."""
        if not which:
            return self.history
        treatments = self.study.schema.treatments
        inputs = [treatments[k].inputs(values[:, k]).astype(np.float32) for k in which]
        by_position = Design.of(TIMES, _products(np.hstack(inputs), self.positions[:, :2]))
        plain = self.history.beside(Design.of(PLAIN, *inputs), by_position)
        if self.state is None:
            return plain
        nonlinear = [_products(np.hstack(inputs), self.state)]
        nonlinear += [_products(*pair) for pair in combinations(inputs, 2)]
        for k in which:
            if not (dose := treatments[k]).levels:
                past_edges = np.maximum(values[:, k, None] - dose.edges, 0) / dose.scale
                nonlinear += [past_edges, values[:, k] == 0]
        return plain.beside(Design.of(NONLINEAR, *nonlinear))

    def under(self, assignment: int) -> Design:
        """Gives the design of the history, an assignment, and the networks' answers to it."""
        values = self.study.assignments[assignment].values
        design = self.with_treatments(values, range(values.shape[1]))
        if self.answers is None:
            return design
        return design.beside(Design.of(NETWORK, self.answers[assignment]))
