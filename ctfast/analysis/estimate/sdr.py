"""Computes the sequentially doubly robust estimator: the g-formula by one regression after another,
from the last step back, corrected by weighted residuals. docs/estimates.md has the formulas.

The regressions have a column for each outcome and then for each exposure. An event's column is its
risk, and another outcome's is its value times being still at risk. An exposure is the sum over the
steps of one treatment input, as planned minus as it would have been given.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctfast.analysis.averages import divided, summed_within
from ctfast.analysis.estimate.regressors import Regressors
from ctfast.analysis.estimate.study import Study
from ctfast.analysis.estimate.weights import FEWEST_EVENTS, PlanFollowers, Weights, plan_weights
from ctfast.engine.nn.regression import PLAIN, Design, linear, regress, sigmoid
from ctfast.engine.rollout import exclusive, risks_of

_STRETCH = 5  # brings small chances to about the scale of the other regressors
Rest = tuple[int, ...]  # the assignments of a plan's steps, from one of them to the last


@dataclass(frozen=True)
class Terms:
    """Holds each origin's terms of the estimates, [plans, origins, horizon, columns]."""

    plug_in: np.ndarray
    corrected: np.ndarray


@dataclass(frozen=True)
class _Step:
    """Holds what is expected of one step under an assignment, with a row for each transition."""

    design: Design  # for what comes after it
    gains: np.ndarray  # [rows, columns]: the hazards and the exposures
    means: np.ndarray  # [rows, columns]: the other outcomes, among those who survive
    survival: np.ndarray  # [rows, 1]


def _first_steps(
    study: Study, designs: list[Design], weights: np.ndarray, exposed: Sequence[int]
) -> list[_Step]:
    """Predicts one step under each assignment. Later regressions read these predictions, which lets
    them follow a hazard's curve although they are linear."""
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


@dataclass(frozen=True)
class _Fold:
    """Runs the sequence of regressions that learn from the transitions outside one fold."""

    study: Study
    steps: list[_Step]  # for each assignment; the first is of the treatments really given
    learning: np.ndarray  # how much each transition counts in the regressions
    weights: Weights | None  # None for the plug-in alone

    def _one_step_back(self, totals: dict[Rest, np.ndarray]) -> dict[Rest, np.ndarray]:
        """Regresses each rest's total at the following transition: [regressors, columns]."""
        rows = self.study.rows
        design = self.steps[0].design
        learning = self.learning * (self.weights.staying if self.weights else rows.onward)
        targets = np.stack([x[rows.following] for x in totals.values()], -1)
        targets[:, : rows.magnitudes.shape[1]] /= rows.magnitudes[..., None]
        measured = rows.measured_ahead(1 + len(next(iter(totals))))
        exposures = targets.shape[1] - measured.shape[1]
        teaches = np.column_stack([measured, *[measured.any(1)] * exposures])
        found = np.empty((design.x.shape[1], *targets.shape[1:]), np.float32)
        left = np.ones(targets.shape[1], bool)
        while left.any():  # the columns that learn from the same rows are fitted together
            used = teaches[:, left.argmax()]
            alike = (teaches == used[:, None]).all(0)
            found[:, alike] = linear(design, targets[:, alike], learning * used)
            left &= ~alike
        return dict(zip(totals, found.transpose(2, 0, 1), strict=True))

    def _later(self, step: _Step, coefficients: np.ndarray | None) -> np.ndarray:
        """Gives what those who survive a step go on to. A plan's last has no `coefficients`."""
        if coefficients is None:
            return step.means
        later = (step.design.x @ coefficients).astype(float)
        later[:, : len(self.study.is_event)] *= self.study.rows.magnitudes
        binary = np.flatnonzero(self.study.is_binary)
        later[:, binary] = later[:, binary].clip(0, 1)
        return later

    def _correction(
        self, weights: Weights, at: tuple, expected: np.ndarray, following: np.ndarray | None
    ) -> np.ndarray:
        """Gives the weighted residuals `at` a plan, some origins and a step. `expected` should come
        after the treatment given, and `following` is each transition's total, if any is left."""
        rows = self.study.rows
        given = self.steps[0]
        row = rows.paths[at[1:]]
        expected = expected[row]
        outcomes = np.nan_to_num(rows.outcomes[row])
        count = outcomes.shape[1]
        surprise = (rows.survived[row, None] - given.survival[row]) * expected - given.gains[row]
        surprise[:, :count] += outcomes * self.study.is_event
        correction = weights.seen[at][:, None] * surprise
        if following is None:
            correction[:, :count] += weights.measured[at] * (outcomes - expected[:, :count])
        else:
            correction += weights.onward[at][:, None] * (following[rows.following[row]] - expected)
        return correction

    def fill(self, terms: Terms, origins: np.ndarray) -> None:
        """Fills the terms of some origins. Plans and steps with the same rest share its fit."""
        study = self.study
        totals: dict[Rest, np.ndarray] = {}
        for depth in range(1, study.horizon + 1):
            coefficients = self._one_step_back(totals) if totals else {}
            expected = {x: self._later(self.steps[0], coefficients.get(x)) for x in totals or [()]}
            deeper: dict[Rest, np.ndarray] = {}
            for plan, regime in enumerate(study.regimes.tolist()):
                for first in range(study.horizon - depth + 1):
                    rest = tuple(regime[first : first + depth])
                    after = rest[1:]
                    if rest not in deeper:
                        step = self.steps[rest[0]]
                        later = self._later(step, coefficients.get(after))
                        deeper[rest] = step.gains + step.survival * later  # Q of the formulas
                    cell = plan, origins, first + depth - 1
                    if first == 0:
                        terms.plug_in[cell] = deeper[rest][study.rows.origins[origins]]
                        terms.corrected[cell] += terms.plug_in[cell]
                    if self.weights:
                        terms.corrected[cell] += self._correction(
                            self.weights, (plan, origins, first), expected[after], totals.get(after)
                        )
            totals = deeper


def sequential_terms(
    regressors: Regressors, weights: Weights | None, exposed: Sequence[int] = ()
) -> Terms:
    """Computes every origin's terms, with an exposure for each treatment input in `exposed`.
    Without `weights` there is only the plug-in, which needs no folds."""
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
        _Fold(study, steps, learning, weights).fill(terms, np.flatnonzero(held_out[rows.origins]))
    return terms


@dataclass(frozen=True)
class Means:
    """Holds the estimates for one plan in one subgroup, in the user's units. Arrays are [horizon,
    outcomes], with NaN where the records have no such outcome."""

    estimate: np.ndarray
    influence: np.ndarray  # with a first axis of clusters; the estimate's error is about their sum
    extra_se: np.ndarray  # a further standard error, of a chance whose followers have few cases
    plug_in: np.ndarray
    ipw: np.ndarray  # by the weights alone
    followers: PlanFollowers


def _at_risk(study: Study, totals: np.ndarray) -> np.ndarray:
    """Gives the divisor of each outcome's total: 1 for an event, else the share still at risk."""
    return 1 - totals[..., study.is_event].sum(-1, keepdims=True) * ~study.is_event


def _tidied(study: Study, values: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Converts to the user's units, keeping a chance within 0 and 1 and a risk from falling."""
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
    """Gives the plug-in estimate, which is the mean of the regressions' predictions."""
    totals = np.tensordot(study.shares(origins), terms.plug_in[plan, origins], 1)
    totals = totals[:, : len(study.is_event)]
    return _tidied(study, divided(totals, _at_risk(study, totals)), origins)


def _ipw(study: Study, weights: Weights, plan: int, origins: np.ndarray) -> np.ndarray:
    """Gives the followers' weighted means, and for events the risks from their weighted hazards."""
    rows = study.rows
    seen = weights.seen[plan, origins, :, None]
    each = np.where(study.is_event, seen, weights.measured[plan, origins])
    each = each * study.shares(origins)[:, None, None]
    means = divided((each * np.nan_to_num(rows.outcomes)[rows.paths[origins]]).sum(0), each.sum(0))
    means[:, study.is_event] = risks_of(means[:, study.is_event])
    return rows.centres + rows.scales * means


def _means(study: Study, terms: Terms, weights: Weights, plan: int, origins: np.ndarray) -> Means:
    rows = study.rows
    share = study.shares(origins)
    own = terms.corrected[plan, origins, :, : len(study.is_event)]
    totals = np.tensordot(share, own, 1)
    at_risk = _at_risk(study, totals)
    values = divided(totals, at_risk)
    errors = divided(own - values * _at_risk(study, own), at_risk) * rows.scales
    clusters = study.sample.clusters[rows.units_at(origins)]
    influence = summed_within(clusters, errors * share[:, None, None])
    estimate = _tidied(study, values, origins)
    influence[:, np.isnan(estimate)] = np.nan
    followers = PlanFollowers(study, weights, plan, origins)
    # With no case among n, a chance may still be about 4 / n, which is two standard errors.
    rare = study.is_binary & (followers.cases < FEWEST_EVENTS)
    extra_se = rare * 2 / np.maximum(followers.effective, 4)[:, None]
    ipw = _ipw(study, weights, plan, origins)
    regressed = plug_in(study, terms, plan, origins)
    return Means(estimate, influence, extra_se, regressed, ipw, followers)


def _exposed_inputs(study: Study) -> dict[int, int]:
    """Finds the treatment input in which each other plan differs most from the baseline."""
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
    """Holds the results of the estimator, from which the tables are made."""

    study: Study
    cap: float  # of the weights
    terms: Terms
    exposed: dict[int, int]  # as `_exposed_inputs` gives them
    found: dict[tuple[int, str], Means]  # by plan and subgroup

    @staticmethod
    def of(for_outcomes: Regressors, for_weights: Regressors) -> "Analysis":
        """Runs the estimator, which is consistent if either set of regressors is adequate."""
        study = for_outcomes.study
        weights = plan_weights(for_weights)
        exposed = _exposed_inputs(study)
        terms = sequential_terms(for_outcomes, weights, sorted(set(exposed.values())))
        found = {
            (plan, group): _means(study, terms, weights, plan, origins)
            for plan in range(len(study.regimes))
            for group, origins in study.groups.items()
        }
        return Analysis(study, weights.cap, terms, exposed, found)
