"""Computes the sequentially doubly robust estimator: the g-formula by one regression after another,
from the last step back, corrected by weighted residuals. docs/estimates.md has the formulas.

The regressions have a column for each outcome and then for each exposure. An event's is its risk.
Another outcome's is its value times being still at risk. An exposure is the sum over the steps of
one treatment input, as planned minus as it would have been given.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ctfast.analysis.averages import summed_within
from ctfast.analysis.estimate.regressors import Regressors
from ctfast.analysis.estimate.study import Study
from ctfast.analysis.estimate.weights import (
    FEWEST_EVENTS,
    PlanFollowers,
    Weights,
    plan_weights,
    shares,
)
from ctfast.engine.nn.regression import PLAIN, Design, linear, regress, sigmoid
from ctfast.engine.rollout import exclusive, risks_of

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
        for plan, regime in enumerate(study.regimes.tolist()):
            for first in range(study.horizon - depth + 1):
                rest = tuple(regime[first : first + depth])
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
    shape = len(study.regimes), *rows.paths.shape, len(rows.scales) + len(exposed)
    terms = Terms(np.zeros(shape), np.zeros(shape))
    designs = [regressors.under(k) for k in range(len(study.assignments))]
    everywhere = np.ones(len(rows.unit), bool)
    splits = [(~fold, fold) for fold in study.folds] if weights else [(everywhere, everywhere)]
    for learned, held_out in splits:
        learning = study.learning_weights * learned
        steps = _first_steps(study, designs, learning, exposed)
        _add_fold(study, steps, learning, np.flatnonzero(held_out[rows.origins]), weights, terms)
    return terms


@dataclass(frozen=True)
class Means:
    """Of one plan in one subgroup, in the user's units. Arrays are [horizon, outcomes], with NaN
    where the records have no such outcome."""

    estimate: np.ndarray
    influence: np.ndarray  # with a first axis of clusters; the estimate's error is about their sum
    extra_se: np.ndarray  # a further standard error, of a chance whose followers have few cases
    plug_in: np.ndarray
    ipw: np.ndarray  # by the weights alone


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to divide by."""
    return above / np.where(below > 0, below, np.nan)


def _at_risk(study: Study, totals: np.ndarray) -> np.ndarray:
    """What each outcome's total is divided by: 1 for an event, and else the share still at risk."""
    return 1 - totals[..., study.is_event].sum(-1, keepdims=True) * ~study.is_event


def _tidied(study: Study, values: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """In the user's units. A chance lies within 0 and 1, and a risk never falls."""
    from scipy.optimize import isotonic_regression  # here, since it is slow to import

    rows = study.rows
    values = rows.centres + rows.scales * values
    paths = rows.paths[origins]
    known = (~np.isnan(rows.outcomes)[paths] & (paths >= 0)[..., None]).any(0)
    for k in np.flatnonzero(study.is_event):
        values[known[:, k], k] = isotonic_regression(values[known[:, k], k]).x
    binary = np.flatnonzero(study.is_binary)
    values[:, binary] = values[:, binary].clip(0, 1)
    return np.where(known, values, np.nan)


def plug_in(study: Study, terms: Terms, plan: int, origins: np.ndarray) -> np.ndarray:
    """The mean of the regressions' predictions."""
    totals = np.tensordot(shares(study, origins), terms.plug_in[plan, origins], 1)
    totals = totals[:, : len(study.is_event)]
    return _tidied(study, _ratio(totals, _at_risk(study, totals)), origins)


def _weighted(study: Study, weights: Weights, origins: np.ndarray) -> np.ndarray:
    """The followers' weighted means; for events, the risks from their weighted hazards."""
    rows = study.rows
    each = np.where(study.is_event, weights.seen[origins, :, None], weights.measured[origins])
    each = each * shares(study, origins)[:, None, None]
    means = _ratio((each * np.nan_to_num(rows.outcomes)[rows.paths[origins]]).sum(0), each.sum(0))
    means[:, study.is_event] = risks_of(means[:, study.is_event])
    return rows.centres + rows.scales * means


def _extra_se(followers: PlanFollowers) -> np.ndarray:
    """With no case among n, a chance may still be about 4 / n, which is twice this."""
    binary = followers.study.is_binary
    rare = binary & (followers.telling < FEWEST_EVENTS)
    return rare * 2 / np.maximum(followers.effective, 4)[:, None]


def plan_means(
    study: Study, terms: Terms, weights: Weights, plan: int, origins: np.ndarray
) -> Means:
    rows = study.rows
    share = shares(study, origins)
    own = terms.corrected[plan, origins, :, : len(study.is_event)]
    totals = np.tensordot(share, own, 1)
    at_risk = _at_risk(study, totals)
    values = _ratio(totals, at_risk)
    errors = _ratio(own - values * _at_risk(study, own), at_risk) * rows.scales
    clusters = study.sample.clusters[rows.unit[rows.origins[origins]]]
    influence = summed_within(clusters, errors * share[:, None, None])
    estimate = _tidied(study, values, origins)
    influence[:, np.isnan(estimate)] = np.nan
    others = plug_in(study, terms, plan, origins), _weighted(study, weights, origins)
    return Means(estimate, influence, _extra_se(PlanFollowers(study, weights, origins)), *others)


Found = Mapping[tuple[int, str], Means]  # by plan and subgroup


def exposed_inputs(study: Study) -> dict[int, int]:
    """For each plan but the baseline, the treatment input in which it differs most from that."""
    inputs = [study.inputs(k) for k in range(len(study.assignments))]
    found = {}
    for plan in study.others:
        pairs = zip(study.regimes[plan], study.regimes[study.baseline], strict=True)
        distance = np.sum([np.abs(inputs[a] - inputs[b]).mean(0) for a, b in pairs], 0)
        # Of a level taken up and one given up, the first: the strength is that of the plan's own.
        rise = (inputs[study.regimes[plan, 0]] - inputs[study.regimes[study.baseline, 0]]).mean(0)
        found[plan] = int(np.argmax(distance + 1e-4 * rise))
    return found


@dataclass(frozen=True)
class Analysis:
    study: Study
    weights: list[Weights]  # of each plan
    terms: Terms
    found: Found

    @staticmethod
    def of(for_outcomes: Regressors, for_weights: Regressors) -> "Analysis":
        """The estimate is consistent if either can tell what it is asked to."""
        study = for_outcomes.study
        weights = plan_weights(for_weights)
        terms = sequential_terms(for_outcomes, weights, sorted(set(exposed_inputs(study).values())))
        found = {
            (plan, group): plan_means(study, terms, own, plan, origins)
            for plan, own in enumerate(weights)
            for group, origins in study.groups.items()
        }
        return Analysis(study, weights, terms, found)
