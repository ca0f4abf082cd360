"""Computes the doubly robust estimator: the sequential regressions, targeted by the weights from a
plan's last step back. docs/estimates.md has the formulas, and sequential.py defines a total."""

from dataclasses import dataclass

import numpy as np

from ctfast.analysis.averages import divided, summed_within
from ctfast.analysis.estimate.regressors import Regressors
from ctfast.analysis.estimate.sequential import Predictions, magnitudes, outcomes_of_totals
from ctfast.analysis.estimate.study import Study
from ctfast.analysis.estimate.weights import Factors, PlanFollowers, Weights
from ctfast.engine.rollout import risks_of

_FLOOR = 0.02  # of a chance's mean; one nearer to 0 or 1 could not be moved in the logit
_TINY = 1e-12
_PASSES = 30  # of Newton's method, at most
_LONGEST = 8.0  # of one pass's change in a logit


def _logit(chances: np.ndarray) -> np.ndarray:
    return np.log(chances + _TINY) - np.log(1 - chances + _TINY)


def _with_odds(chances: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Adds a change to the chances' logits."""
    raised = chances * np.exp(change)
    return raised / (raised + (1 - chances))


def _logit_change(chances: np.ndarray, weights: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """Finds the change of logit after which the chances' weighted mean is the goal."""
    change = np.zeros(goal.shape)
    for _ in range(_PASSES):
        moved = _with_odds(chances, change)
        mean = (weights * moved).sum(0).clip(0, 1)
        if np.abs(mean - goal).max(initial=0) < 1e-10:
            break
        slope = (weights * moved * (1 - moved)).sum(0) / (mean * (1 - mean) + _TINY)
        change += ((_logit(goal) - _logit(mean)) / slope.clip(0.5)).clip(-_LONGEST, _LONGEST)
    return change


def _off_the_bounds(chances: np.ndarray, like: np.ndarray) -> np.ndarray:
    mean = like.clip(0, 1).mean(0).clip(1e-6, 1 - 1e-6)
    return chances.clip(_FLOOR * mean, 1 - _FLOOR * (1 - mean))


@dataclass(frozen=True)
class _Expected:
    """Holds one step's totals, [origins, steps, totals], for the origins that have come that far:
    under the plan, and for its followers also under the treatment given."""

    planned: np.ndarray
    given: np.ndarray
    follows: np.ndarray
    levels: np.ndarray  # [origins, 1, totals]: what a number's change is proportional to
    bounded: np.ndarray  # whether each total is a chance

    def target(self, observed: np.ndarray, weights: np.ndarray, due: float) -> np.ndarray:
        """Moves both, until the followers' weighted residuals add up to 0, and gives those. Where
        capped weights add up to less than is `due`, it goes only that share of the way."""
        total = weights.sum(0)
        shares = weights / np.maximum(total, 1e-300)
        reach = np.minimum(total / max(due, _TINY), 1)
        gap = reach * (shares * (observed - self.given)).sum(0)
        bounded = self.bounded
        chances = self.given[..., bounded]
        goal = (shares[..., bounded] * chances).sum(0) + gap[:, bounded]
        change = _logit_change(chances, shares[..., bounded], goal.clip(0, 1))
        of_followers = self.levels[self.follows]
        level = (shares * of_followers).sum(0)
        added = gap / np.maximum(level, 1e-300) * ~bounded
        for values, levels in ((self.planned, self.levels), (self.given, of_followers)):
            values[..., bounded] = _with_odds(values[..., bounded], change)
            values += added * levels
        return weights * (observed - self.given)


def _targeted(
    predictions: Predictions, weights: Weights, plan: int, origins: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Gives each origin's targeted totals, and its weighted residuals, as [origins, steps, totals].
    Each step is targeted twice: first for those who survive it, and then for its events."""
    study = predictions.study
    rows = study.rows
    steps = predictions.steps
    shares = study.shares(origins)[:, None, None]
    outcomes = outcomes_of_totals(study)
    count = len(study.is_event)
    bounded = np.append(study.is_binary, True)[outcomes]
    is_event = np.append(study.is_event, False)[outcomes]
    totals, residuals = np.zeros((2, len(origins), study.horizon, len(outcomes)))
    for step in reversed(range(study.horizon)):
        here = np.flatnonzero(weights.onward[:, step - 1]) if step else np.arange(len(origins))
        if not len(here):
            continue
        follows = weights.seen[here, step] > 0
        followers = here[follows]
        at = rows.paths[origins[here], step]
        sides = (study.regimes[plan, step], at), (0, at[follows])
        later = [predictions.later(x, some, plan, step) for x, some in sides]
        like = later[0][:, 1:, bounded]
        for values in later:
            values[:, 1:, bounded] = _off_the_bounds(values[:, 1:, bounded], like)
        levels = magnitudes(study, outcomes, at)[:, None]
        expected = _Expected(later[0], later[1], follows, levels, bounded)

        observed = totals[followers, step:]
        observed[:, 0, :count] = np.nan_to_num(rows.outcomes[at[follows]])
        each = np.zeros(observed.shape)
        each[:, 0, :count] = weights.measured[followers, step]
        each[:, 1:] = weights.onward[followers, step, None, None]
        due = weights.at_risk[step + 1]
        residuals[followers, step:] += expected.target(observed, each * shares[followers], due)

        if is_event.any():
            happened = observed[:, 0] * is_event
            observed = expected.given * rows.survived[at[follows], None, None]
            observed[:, 0] += happened
            like = steps[sides[0][0]].hazards[at]
            for values, (assignment, some) in zip(later, sides, strict=True):
                hazards = _off_the_bounds(steps[assignment].hazards[some], like) * is_event
                values *= (1 - hazards.sum(1)).clip(1e-6)[:, None, None]
                values[:, 0] += hazards
            each[:] = weights.seen[followers, step, None, None] * shares[followers]
            residuals[followers, step:] += expected.target(observed, each, weights.at_risk[step])
        totals[here, step:] = expected.planned
    return totals, residuals


def from_totals(study: Study, totals: np.ndarray) -> np.ndarray:
    """Turns mean totals, [steps, totals], into risks and means in the user's units. Risks go by way
    of the hazards, so they never fall and never add up to more than 1."""
    values = totals[:, : len(study.is_event)]
    if study.is_event.any():
        events = values[:, study.is_event].clip(0)
        surviving = totals[:, -1:].clip(0)
        values = divided(values, surviving)
        at_risk = events.sum(1, keepdims=True) + surviving
        values[:, study.is_event] = risks_of(np.nan_to_num(divided(events, at_risk)))
    return study.rows.centres + study.rows.scales * values


@dataclass(frozen=True)
class Means:
    """Holds the estimates for one plan in one subgroup, in the user's units. Arrays are [horizon,
    outcomes], with NaN where the records have no such outcome."""

    estimate: np.ndarray
    units: np.ndarray  # that have an origin
    clusters: np.ndarray  # of those units
    influence: np.ndarray  # with a first axis of those units; the error is about their sum
    plug_in: np.ndarray
    ipw: np.ndarray  # by the weights alone
    crude: np.ndarray  # of the followers, unweighted
    followers: PlanFollowers


def _of_followers(
    study: Study, origins: np.ndarray, seen: np.ndarray, measured: np.ndarray
) -> np.ndarray:
    """Gives the followers' weighted means, and for events the risks from their weighted hazards."""
    rows = study.rows
    shares = study.shares(origins)[:, None, None]
    each = np.where(study.is_event, seen[..., None], measured) * shares
    means = divided((each * np.nan_to_num(rows.outcomes[rows.paths[origins]])).sum(0), each.sum(0))
    means[:, study.is_event] = risks_of(means[:, study.is_event])
    return rows.centres + rows.scales * means


def _means(predictions: Predictions, factors: Factors, plan: int, origins: np.ndarray) -> Means:
    study = predictions.study
    rows = study.rows
    paths = rows.paths[origins]
    shares = study.shares(origins)
    weights = Weights.of(study, factors, plan, origins)
    known = (~np.isnan(rows.outcomes[paths]) & (paths >= 0)[..., None]).any(0)
    known &= study.is_binary | weights.seen[:, 0].any()  # a chance has its bounds to fall back on

    def tidied(totals: np.ndarray) -> np.ndarray:
        values = from_totals(study, totals)
        values = np.where(study.is_binary, values.clip(0, 1).round(8), values)
        return np.where(known, values, np.nan)

    first = predictions.steps[study.regimes[plan, 0]]
    later = predictions.later(study.regimes[plan, 0], paths[:, 0], plan, 0)
    untargeted = np.tensordot(shares * first.survival[paths[:, 0]], later, 1)
    untargeted[0] += shares @ first.hazards[paths[:, 0]]

    own, errors = _targeted(predictions, weights, plan, origins)
    totals = np.tensordot(shares, own, 1)
    errors += shares[:, None, None] * (own - totals - errors.sum(0))
    units = rows.units_at(origins)
    errors = summed_within(units, errors)
    influence = errors[..., : len(study.is_event)]
    if study.is_event.any():
        surviving = totals[:, -1:]
        means = divided(totals[:, :-1], surviving)
        of_means = divided(influence - means * errors[..., -1:], surviving)
        influence = np.where(study.is_event, influence.cumsum(1), of_means)
    estimate = tidied(totals)
    influence = np.where(np.isnan(estimate), np.nan, influence * rows.scales)
    ipw = _of_followers(study, origins, weights.seen, weights.measured)
    unweighted = (weights.seen > 0) * rows.seen[paths]
    crude = _of_followers(study, origins, unweighted, weights.measured > 0)
    if any(study.assignments[k].policies for k in study.regimes[plan]):  # no one plainly follows it
        crude[:] = np.nan
    followers = PlanFollowers(study, weights, origins)
    units = np.unique(units)
    clusters = study.sample.clusters[units]
    return Means(estimate, units, clusters, influence, tidied(untargeted), ipw, crude, followers)


@dataclass(frozen=True)
class Analysis:
    """Holds the results of the estimator, from which the tables are made."""

    study: Study
    found: dict[tuple[int, str], Means]  # by plan and subgroup

    @staticmethod
    def of(for_outcomes: Regressors, for_weights: Regressors) -> "Analysis":
        """Runs the estimator, which is consistent if either set of regressors is adequate."""
        study = for_outcomes.study
        factors = Factors.of(for_weights)
        predictions = Predictions.of(for_outcomes, factors)
        found = {
            (plan, group): _means(predictions, factors, plan, origins)
            for plan in range(len(study.regimes))
            for group, origins in study.groups.items()
        }
        return Analysis(study, found)
