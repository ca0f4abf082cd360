"""Builds the columns that an estimate's regressions read at each transition.

The plain columns are the last values and the treatments. There are three additions. One lets them
curve, interact and remember. One holds the answers of a network that did not train on the unit. And
one lets the steps within the horizon differ from each other, and from the rest of the table.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from ctfast.analysis.estimate.study import Study
from ctfast.base import limits
from ctfast.base.errors import InputError
from ctfast.data.table.schema import Schema
from ctfast.engine.nn.memory import memory_of
from ctfast.engine.nn.regimes import Regimes
from ctfast.engine.nn.regression import NETWORK, NONLINEAR, PLAIN, TIMES, Design
from ctfast.engine.rollout import Ensemble

DEPTH = 12  # the most steps ahead that the networks answer
_MOST_NONLINEAR = 600  # columns; the cost of a regression grows with their square
_MOST_POSITIONS = 32  # steps from the origin that have a column of their own
_STEEPNESS = 1.5  # of a soft step, so that neighbours overlap
_FARTHEST = 30.0  # of an answer, in standard deviations
_RAREST = 1e-4  # chance that a network's answer may have


def network_answers(study: Study, ensembles: Iterable[Ensemble]) -> np.ndarray:
    """Predicts the outcomes after one, some and many steps of the same treatments, as [assignments
    + 1, rows, columns]. The treatments are each assignment's, and lastly ones that are the same for
    all rows. `ensembles` has one for each fold."""
    rows = study.rows
    depth = min(study.horizon, DEPTH)
    depths = np.unique([0, depth // 3, depth - 1])
    usual = np.broadcast_to(np.quantile(rows.given, 0.5, 0, method="lower"), rows.given.shape)
    held = [*(x.values for x in study.assignments), usual]
    answers = np.zeros((len(held), len(rows.unit), len(depths), len(rows.scales)), np.float32)
    for ensemble, fold in zip(ensembles, study.folds, strict=True):
        mine = np.flatnonzero(fold)
        if not len(mine):
            continue
        for chunk in ensemble.chunks(study.histories, rows.unit[mine], rows.step[mine], depth):
            which = mine[chunk.which]
            for found, values in zip(answers, held, strict=True):
                regimes = Regimes(values[which, None].repeat(depth, 1))
                outcomes = ensemble.answer(chunk, regimes)[:, depths]
                standard = (outcomes - rows.centres) / rows.scales / rows.magnitudes[which, None]
                found[which] = standard.clip(-_FARTHEST, _FARTHEST)
    binary = np.flatnonzero(study.is_binary)
    chances = answers[:, :, 0, binary].clip(_RAREST, 1 - _RAREST)
    columns = np.dstack([answers.reshape(*answers.shape[:2], -1), np.log(chances / (1 - chances))])
    return (columns - columns[0].mean(0)) / np.maximum(columns[0].std(0), 0.01)


def _owners(schema: Schema) -> np.ndarray:
    """Names the table's column behind each of a step's inputs."""
    columns: tuple = *schema.treatments, *schema.outcomes, *schema.covariates, *schema.static
    return np.repeat(np.array([x.name for x in columns], object), [x.width for x in columns])


def _soft_steps(x: np.ndarray) -> list[np.ndarray]:
    """Gives tanh steps of the columns that have more than two values. They level off, so that where
    a plan leads beyond the records, a regression goes on along its linear term."""
    x = x[:, ((x > x.min(0)) & (x < x.max(0))).any(0)]
    return [np.tanh(_STEEPNESS * (x - middle)) for middle in (-1, 0, 1)]


def _products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left[:, :, None] * right[:, None]).reshape(len(left), -1)


def _positions(study: Study) -> np.ndarray:
    """Gives 0/1 columns that tell whether a transition lies on a path at all, and then whether it
    is the first from its unit's first origin, the second, and so on."""
    rows = study.rows
    on_path = np.isin(np.arange(len(rows.unit)), rows.paths)
    first = np.full(rows.unit.max() + 1, rows.step.max())
    np.minimum.at(first, rows.unit[rows.origins], rows.step[rows.origins])
    position = np.where(on_path, rows.step - first[rows.unit], -1)
    each = position[:, None] == np.arange(min(position.max() + 1, _MOST_POSITIONS))
    return np.column_stack([on_path, each]).astype(np.float32)


def _widths(schema: Schema) -> tuple[int, int]:
    """Roughly counts the plain and the non-linear terms. A very wide table has only plain ones."""
    inputs = len(_owners(schema)) + 1
    nonlinear = inputs * (6 + 4 * sum(x.width for x in schema.treatments))
    return inputs, nonlinear if nonlinear <= _MOST_NONLINEAR else 0


def check_regressors(study: Study) -> None:
    """Refuses a study whose regressions would be too large."""
    inputs, nonlinear = _widths(study.schema)
    if inputs > limits.REGRESSORS:
        raise InputError(
            f"the columns and their levels make {inputs:,} inputs, and an estimate's limit is "
            f"{limits.REGRESSORS:,}; merge rare levels, or leave columns out"
        )
    floats = (3 * inputs + nonlinear) * len(study.rows.unit) * len(study.assignments)
    if floats > limits.REGRESSOR_FLOATS:
        raise InputError(
            f"the regressions' inputs would pass the limit of {limits.REGRESSOR_FLOATS >> 28} GB; "
            "give fewer plans, origins, steps or columns"
        )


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
        encoded = study.histories.encoded
        straighten = memory_of(schema, schema.config()).straighten
        kept = _owners(schema) != without

        def inputs(lag: int) -> np.ndarray:
            found = encoded.inputs(rows.unit, np.maximum(rows.step - lag, 0))
            return straighten(found)[:, kept]

        is_first = (rows.step == 0)[:, None]
        time = np.log1p(rows.step)
        time = (time - time.mean()) / (time.std() or 1)
        now = inputs(0)
        state = np.column_stack([now, time]).astype(np.float32)
        positions = _positions(study)
        times = Design.of(TIMES, positions, _products(positions[:, :2], now))
        history = Design.plain(state, is_first).beside(times)
        if answers is not None:
            history = history.beside(Design.of(NETWORK, answers[-1]))
        _, nonlinear_count = _widths(schema)
        if not nonlinear_count:
            return Regressors(study, history, positions, None, answers)
        before = inputs(1)
        earlier = np.mean([inputs(lag) for lag in range(2, 6)], 0)
        changing = (before != now).any(0)
        memory = before[:, changing], earlier[:, changing]
        steps = _soft_steps(state)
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
