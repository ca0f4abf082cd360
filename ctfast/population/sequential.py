"""The g-formula by one regression after another, from the last step back, and its correction by
the weighted residuals. docs/estimates.md has the formulas.

The regressions have a column for each outcome and then for each exposure. An event's is its risk.
Another outcome's is its value times being still at risk. An exposure is the sum over the steps of
one treatment input, as planned minus as it would have been given.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctfast.nn.ridge import PLAIN, Design, linear, regress, sigmoid
from ctfast.population.regressors import Regressors
from ctfast.population.study import Study
from ctfast.population.weights import Weights
from ctfast.rollout.risks import exclusive

_STRETCH = 5  # brings small chances to about the scale of the other regressors
Rest = tuple[int, ...]  # the assignments of a plan's steps, from one of them to the last


@dataclass(frozen=True)
class Terms:
    """Each origin's share of the estimates: [plans, origins, horizon, columns]."""

    plug_in: np.ndarray
    corrected: np.ndarray


@dataclass(frozen=True)
class _Step:
    """What is expected of one step under an assignment. Arrays have a row for each transition."""

    design: Design  # for what comes after it
    gains: np.ndarray  # [rows, columns]: the hazards and the exposures
    means: np.ndarray  # [rows, columns]: the other outcomes, among those who survive
    survival: np.ndarray  # [rows, 1]

    def total(self, later: np.ndarray) -> np.ndarray:
        """Q, from what those who survive it go on to."""
        return self.gains + self.survival * later


def _first_steps(
    study: Study, designs: list[Design], weights: np.ndarray, exposed: Sequence[int]
) -> list[_Step]:
    """For each assignment. Later regressions read these predictions, which gives their straight
    lines a hazard's curve."""
    binary = study.is_binary
    magnitudes = study.rows.magnitudes
    outcomes = study.rows.outcomes / magnitudes
    coefficients = regress(designs[0], outcomes, study.schema.outcome_groups, weights)
    steps = []
    for assignment, design in enumerate(designs):
        expected = design.x @ coefficients * magnitudes
        expected[:, binary] = sigmoid(expected[:, binary])
        hazards = exclusive(expected * study.is_event)
        exposures = (study.inputs(assignment) - study.inputs(0))[:, exposed]
        chances = expected[:, binary]
        curves = Design.of(PLAIN, _STRETCH * chances, _STRETCH * np.sqrt(chances))
        gains = np.hstack([hazards, exposures])
        means = np.hstack([expected * ~study.is_event, np.zeros_like(exposures)])
        steps.append(_Step(design.beside(curves), gains, means, 1 - hazards.sum(1, keepdims=True)))
    return steps


def _one_step_back(
    study: Study, first: _Step, totals: dict[Rest, np.ndarray], weights: np.ndarray
) -> dict[Rest, np.ndarray]:
    """The coefficients, [regressors, columns], of each rest's total at the following transition."""
    rows = study.rows
    targets = np.stack([x[rows.following] for x in totals.values()], -1)
    targets[:, : rows.magnitudes.shape[1]] /= rows.magnitudes[..., None]
    measured = rows.measured_ahead(1 + len(next(iter(totals))))
    exposures = targets.shape[1] - measured.shape[1]
    teaches = np.column_stack([measured, *[measured.any(1)] * exposures])
    found = np.empty((first.design.x.shape[1], *targets.shape[1:]), np.float32)
    left = np.ones(targets.shape[1], bool)
    while left.any():  # the columns that learn from the same rows are fitted together
        used = teaches[:, left.argmax()]
        alike = (teaches == used[:, None]).all(0)
        found[:, alike] = linear(first.design, targets[:, alike], weights * used)
        left &= ~alike
    return dict(zip(totals, found.transpose(2, 0, 1), strict=True))


def _later(study: Study, step: _Step, coefficients: np.ndarray | None) -> np.ndarray:
    """What is expected after a step, of those who survive it. Without `coefficients` it is the
    plan's last."""
    if coefficients is None:
        return step.means
    later = (step.design.x @ coefficients).astype(float)
    later[:, : len(study.is_event)] *= study.rows.magnitudes
    binary = np.flatnonzero(study.is_binary)
    later[:, binary] = later[:, binary].clip(0, 1)
    return later


def _correction(
    study: Study,
    given: _Step,
    expected: np.ndarray,
    following: np.ndarray | None,
    weights: Weights,
    at: tuple[np.ndarray, int],
) -> np.ndarray:
    """The weighted residuals `at` some origins and one of their steps. `expected` is what should
    come after the treatment given, and `following` the total at each transition, if any is left."""
    rows = study.rows
    row = rows.paths[at]
    expected = expected[row]
    count = len(study.is_event)
    outcomes = np.nan_to_num(rows.outcomes[row])
    surprise = (rows.survived[row, None] - given.survival[row]) * expected - given.gains[row]
    surprise[:, :count] += outcomes * study.is_event
    correction = weights.seen[at][:, None] * surprise
    if following is None:
        correction[:, :count] += weights.measured[at] * (outcomes - expected[:, :count])
    else:
        correction += weights.onward[at][:, None] * (following[rows.following[row]] - expected)
    return correction


def _add_fold(
    study: Study,
    steps: list[_Step],
    learning: np.ndarray,
    origins: np.ndarray,
    weights: list[Weights] | None,
    terms: Terms,
) -> None:
    """Fills the terms of some origins. Plans and steps with the same rest share its regression."""
    learning = learning * (weights[0].staying if weights else study.rows.onward)
    totals: dict[Rest, np.ndarray] = {}
    for depth in range(1, study.horizon + 1):
        coefficients = _one_step_back(study, steps[0], totals, learning) if totals else {}
        expected = {x: _later(study, steps[0], coefficients.get(x)) for x in totals or [()]}
        deeper: dict[Rest, np.ndarray] = {}
        for plan, course in enumerate(study.courses.tolist()):
            for first in range(study.horizon - depth + 1):
                rest = tuple(course[first : first + depth])
                after = rest[1:]
                if rest not in deeper:
                    step = steps[rest[0]]
                    deeper[rest] = step.total(_later(study, step, coefficients.get(after)))
                place = plan, origins, first + depth - 1
                if first == 0:
                    terms.plug_in[place] = deeper[rest][study.rows.origins[origins]]
                    terms.corrected[place] += terms.plug_in[place]
                if weights:
                    parts = steps[0], expected[after], totals.get(after), weights[plan]
                    terms.corrected[place] += _correction(study, *parts, (origins, first))
        totals = deeper


def sequential_terms(
    regressors: Regressors, weights: list[Weights] | None, exposed: Sequence[int] = ()
) -> Terms:
    """`exposed` lists treatment inputs. Without `weights` there is only the plug-in, which needs no
    folds."""
    study = regressors.study
    rows = study.rows
    shape = len(study.courses), *rows.paths.shape, len(rows.scales) + len(exposed)
    terms = Terms(np.zeros(shape), np.zeros(shape))
    designs = [regressors.under(k) for k in range(len(study.assignments))]
    everywhere = np.ones(len(rows.unit), bool)
    splits = [(~fold, fold) for fold in study.folds] if weights else [(everywhere, everywhere)]
    for learned, held_out in splits:
        learning = study.learning_weights * learned
        steps = _first_steps(study, designs, learning, exposed)
        _add_fold(study, steps, learning, np.flatnonzero(held_out[rows.origins]), weights, terms)
    return terms
