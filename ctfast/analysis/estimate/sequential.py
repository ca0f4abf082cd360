"""Fits the g-formula by one regression after another, from a plan's last step back.

A *total* is what comes of one step: the chance that an event happens just then, or another outcome
times being still at risk. With events, a last column is the chance of being still at risk. A *tail*
is some consecutive steps of a plan, and its total is that of its last.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import numpy as np

from ctfast.analysis.estimate.regressors import Regressors
from ctfast.analysis.estimate.study import Study
from ctfast.analysis.estimate.weights import Factors
from ctfast.engine.nn.regression import (
    PLAIN,
    Design,
    NormalEquations,
    regress,
    sigmoid,
    without_additions,
)
from ctfast.engine.rollout import exclusive

_STRETCH = 5  # brings small chances to about the scale of the other regressors
_JUDGED = 4  # longer tails, and totals of each, by which the penalties are chosen
_HEAVIEST = 10.0  # of a row in a regression
_BLOCK = 1 << 14  # rows


class Step(NamedTuple):
    """Holds what is expected of one step under an assignment, with a row for each transition."""

    design: Design  # for what comes after it
    hazards: np.ndarray  # [rows, totals], and 0 but for events
    means: np.ndarray  # [rows, totals], among those who survive
    survival: np.ndarray

    @staticmethod
    def of(study: Study, design: Design, expected: np.ndarray) -> "Step":
        """Splits the `expected` outcomes, [rows, outcomes], into hazards and means."""
        further = (0, 0), (0, int(study.is_event.any()))
        hazards = np.pad(exclusive(expected * study.is_event), further)
        means = np.pad(expected * ~study.is_event, further, constant_values=1)
        return Step(design, hazards, means, 1 - hazards.sum(1))

    def totals(self, rows: np.ndarray) -> np.ndarray:
        return self.hazards[rows] + self.survival[rows, None] * self.means[rows]


class Tails(NamedTuple):
    """Lists the distinct tails of one length that begin after a plan's first step."""

    first: np.ndarray  # each one's first assignment
    rest: np.ndarray  # the index of its other steps, among the tails that are one shorter
    after: np.ndarray  # [plans, steps]: the one that follows each step


def find_tails(regimes: np.ndarray) -> list[Tails]:
    """Gives the tails of each length, from 1 on."""
    found = []
    index = np.zeros_like(regimes)
    count = regimes.max() + 1
    for length in range(1, regimes.shape[1]):
        keys = index[:, 1:] * count + regimes[:, 1 : regimes.shape[1] - length + 1]
        distinct, index = np.unique(keys, return_inverse=True)
        index = index.reshape(keys.shape)
        found.append(Tails(distinct % count, distinct // count, index))
    return found


@dataclass(frozen=True)
class Backward:
    """Regresses the tails' totals on the transition before. A total is linear in the next
    transition's columns, so sums of products stand in for the rows, however many the tails."""

    study: Study
    steps: list[Step]  # for each assignment; the first is of the treatments really given
    tails: list[Tails]
    weights: np.ndarray  # of each transition; 0 unless it has a following one
    outcomes: np.ndarray  # the one that each total is of, or -1
    left_out: Sequence[np.ndarray] = ()  # for each total, the columns that its regressions lack

    def _targets(self, assignment: int, later: np.ndarray | None, totals: np.ndarray) -> np.ndarray:
        """Gives, at each next transition, the totals of a tail that begins with an assignment.
        `later` has the coefficients of its further steps, if it has any."""
        step = self.steps[assignment]
        following = self.study.rows.following
        level = magnitudes(self.study, self.outcomes[totals[:1]])
        if later is None:
            return step.totals(following)[:, totals] / level
        found = step.design.x @ later[:, :_JUDGED].astype(np.float32)
        return (found * step.survival[:, None] * level)[following] / level

    def _fit(self, totals: np.ndarray) -> Iterator[np.ndarray]:
        """Fits totals that learn from the same rows. As tails grow, rows drop out of the sums."""
        transitions = self.study.rows
        x, groups = self.steps[0].design
        outcome = self.outcomes[totals[0]]
        level = magnitudes(self.study, self.outcomes[totals[:1]])
        left_out = [self.left_out[k] for k in totals if self.left_out]
        gram = np.zeros((len(groups), len(groups)))
        links: dict[int, np.ndarray] = {}  # by assignment, the products with the next columns
        used = np.zeros(len(x), bool)
        shorter = None  # the coefficients of the tails that are one step shorter
        for length, (first, rest, _) in enumerate(self.tails, 1):
            measured = transitions.measured_ahead(1 + length)
            weights = self.weights * (measured.any(1) if outcome < 0 else measured[:, outcome])
            changed = np.flatnonzero((weights > 0) != used)
            used = weights > 0
            for rows in np.array_split(changed, len(changed) // _BLOCK + 1):
                block = x[rows].astype(float)
                weighted = block.T * np.where(used, self.weights, -self.weights)[rows]
                gram += weighted @ block
                after = transitions.following[rows]
                for k in set(self.tails[1].first) if len(self.tails) > 1 else ():
                    scale = self.steps[k].survival[after] * (level[after] / level[rows])[:, 0]
                    links[k] = links.get(k, 0) + (weighted * scale) @ self.steps[k].design.x[after]
            if length.bit_count() == 1:  # the penalties change little from one length to the next
                later = repeat(None) if shorter is None else (shorter[:, k] for k in rest[:_JUDGED])
                y = np.hstack(list(map(self._targets, first, later, repeat(totals))))
                products = y * weights[:, None]
                sums = NormalEquations(gram, x.T @ products, (y * products).sum(0), weights.sum())
                penalties = sums.best_penalties(groups, without_additions(groups))
            if shorter is not None:
                moments = np.empty((len(groups), len(first), len(totals)))
                for k, link in links.items():
                    moments[:, first == k] = np.tensordot(link, shorter[:, rest[first == k]], 1)
                sums = sums._replace(moments=moments.reshape(len(groups), -1))
            shorter = sums.solve_without(penalties, left_out).reshape(len(groups), len(first), -1)
            yield shorter

    def coefficients(self) -> Iterator[np.ndarray]:
        """Yields those of the tails of each length, as [columns, tails, totals]."""
        if not self.tails:
            return
        measured = self.study.rows.ever_measured[2:]
        measured = np.column_stack([measured, measured.any(1)])[:, self.outcomes]
        grows = np.append((self.study.rows.magnitudes != 1).any(0), False)[self.outcomes]
        traits = np.vstack([measured, grows * (self.outcomes + 1)])
        _, kind = np.unique(traits, axis=1, return_inverse=True)
        alike = [np.flatnonzero(kind.ravel() == k) for k in range(kind.max() + 1)]
        for parts in zip(*map(self._fit, alike), strict=True):
            yield np.concatenate(parts, -1)[..., np.argsort(np.concatenate(alike))]


def magnitudes(
    study: Study, outcomes: np.ndarray, rows: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """Gives what the totals of these outcomes are regressed as a share of, [rows, totals]."""
    return np.where(outcomes < 0, 1, study.rows.magnitudes[rows][:, outcomes])


def outcomes_of_totals(study: Study) -> np.ndarray:
    """Tells which outcome each total is of. That of being still at risk has -1."""
    return np.array([*range(len(study.is_event)), *[-1] * int(study.is_event.any())])


@dataclass(frozen=True)
class Predictions:
    """Holds what the regressions expect at each transition, as learned from the other folds."""

    study: Study
    steps: list[Step]
    coefficients: list[np.ndarray]  # for each fold: [columns, all tails, totals]
    after: np.ndarray  # [plans, steps, lengths]: the tails that follow each step

    @staticmethod
    def of(regressors: Regressors, factors: Factors) -> "Predictions":
        """Fits each fold's regressions. They read the propensities, so that no penalty can drop
        what drives treatment. Later ones read the first's chances, to follow a hazard's curve."""
        study = regressors.study
        rows = study.rows
        binary = study.is_binary
        curves = Design.of(PLAIN, np.zeros((len(rows.unit), 2 * binary.sum())))
        scores = Design.of(PLAIN, curves.x[:, :0], *factors.scores)
        staying = np.minimum(factors.onward, _HEAVIEST)
        designs = [
            regressors.under(k).beside(scores, curves) for k in range(len(study.assignments))
        ]
        own = len(designs[0].groups) - len(curves.groups)
        first = Design(designs[0].x[:, :own], designs[0].groups[:own])
        tails = find_tails(study.regimes)

        def steps(expected: np.ndarray) -> list[Step]:
            for design, chances in zip(designs, expected[..., binary], strict=True):
                design.x[:, own:] = _STRETCH * np.hstack([chances, np.sqrt(chances)])
            return [Step.of(study, *pair) for pair in zip(designs, expected, strict=True)]

        held_out = np.empty((len(designs), *rows.outcomes.shape))
        relative = rows.outcomes / rows.magnitudes
        coefficients = []
        outcomes = outcomes_of_totals(study)
        for fold in study.folds:
            learning = study.learning_weights * ~fold
            fitted = regress(first, relative, study.schema.outcome_groups, learning * rows.seen)
            expected = np.stack([x[:, :own] @ fitted for x, _ in designs]) * rows.magnitudes
            expected[..., binary] = sigmoid(expected[..., binary])
            held_out[:, fold] = expected[:, fold]
            backward = Backward(study, steps(expected), tails, learning * staying, outcomes)
            found = backward.coefficients()
            none = np.empty((len(designs[0].groups), 0, len(outcomes)))
            coefficients.append(np.concatenate([none, *found], 1, dtype=np.float32))
        after = np.zeros((*study.regimes.shape, len(tails)), np.int32)
        count = 0
        for length, (firsts, _, index) in enumerate(tails):
            after[:, : index.shape[1], length] = count + index
            count += len(firsts)
        return Predictions(study, steps(held_out), coefficients, after)

    def later(self, assignment: int, rows: np.ndarray, plan: int, step: int) -> np.ndarray:
        """Gives the totals of a plan's step and of each later one, as [rows, steps, totals], for
        those who get an assignment at that step, survive it, and then follow the plan."""
        study = self.study
        design, _, means, _ = self.steps[assignment]
        tails = self.after[plan, step, : study.horizon - 1 - step]
        found = np.empty((len(rows), 1 + len(tails), means.shape[1]))
        found[:, 0] = means[rows]
        for fold, coefficients in zip(study.folds, self.coefficients, strict=True):
            mine = fold[rows]
            found[mine, 1:] = np.tensordot(design.x[rows[mine]], coefficients[:, tails], 1)
        found[:, 1:] *= magnitudes(study, outcomes_of_totals(study), rows)[:, None]
        return found
