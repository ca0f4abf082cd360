"""Weights the origins that follow a plan by the inverse chance of having done so, and of having
stayed in view. Every chance comes from regressions on the other folds."""

from dataclasses import dataclass

import numpy as np

from ctfast.analysis.averages import summed_within
from ctfast.analysis.estimate.regressors import Regressors
from ctfast.analysis.estimate.study import Assignment, Study, equal
from ctfast.engine.nn.regression import PLAIN, Design, logistic, sigmoid

_CAP = 3.0  # times the root of the number of origins, so that its bias vanishes as they grow
_HEAVIEST = 10.0  # of a row in a regression
_RAREST = 1e-9
FEWEST_EVENTS = 5  # with fewer, their own variance says too little of a chance's error


@dataclass(frozen=True)
class Weights:
    """Holds W of docs/estimates.md. The first three are [plans, origins, horizon], and 0 once a
    unit has left the plan. Each takes in the chance of being in the records for what it weights."""

    seen: np.ndarray  # for a step's events
    onward: np.ndarray  # for the next transition
    measured: np.ndarray  # for each outcome that is no event, on a fourth axis
    cap: float
    staying: np.ndarray  # for each transition, the inverse chance of going on to the next


def _chance(study: Study, design: Design, labels: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Gives the cross-fitted chance of a label of 1 at each transition, learned `among` some."""
    weights = study.learning_weights * among
    chances = np.ones(len(labels))
    if not labels[weights > 0].all():
        for fold in study.folds:
            chances[fold] = sigmoid(design.x[fold] @ logistic(design, labels, weights * ~fold))
    return np.maximum(chances, _RAREST)


def _shift_ratio(regressors: Regressors, values: np.ndarray, free: list[int]) -> np.ndarray:
    """Gives the density of the shifted doses over that of the given ones, at the given ones. That
    ratio is the odds of a classifier that tells the two apart."""
    study = regressors.study
    given, shifted = (regressors.with_treatments(x, free) for x in (study.rows.given, values))
    both = Design(np.vstack([given.x, shifted.x]), given.groups)
    labels = np.repeat([0, 1], len(values))
    logits = np.zeros(len(values))
    for fold in study.folds:
        weights = np.tile(study.learning_weights * ~fold, 2)
        logits[fold] = given.x[fold] @ logistic(both, labels, weights)
    return np.exp(np.minimum(logits, -np.log(_RAREST)))


def _ratios(regressors: Regressors, assignment: Assignment, known: dict) -> np.ndarray:
    """Gives the chance of each transition's treatments under the assignment, over that in the
    records. `known` keeps the chances of single values, which assignments share."""
    study = regressors.study
    given = study.rows.given
    everywhere = np.ones(len(given), bool)
    ratios = np.ones(len(given))
    for pattern in np.unique(assignment.fixed, axis=0):
        mine = (assignment.fixed == pattern).all(1)
        conditions = np.flatnonzero(~pattern).tolist()  # the treatments that a chance is given
        shifted = np.where(assignment.fixed, given, assignment.values)
        if (shifted != given)[:, conditions].any():
            ratios[mine] = _shift_ratio(regressors, shifted, conditions)[mine]
        for k in np.flatnonzero(pattern).tolist():
            for value in np.unique(assignment.values[mine, k]):
                if (key := (k, value, *conditions)) not in known:
                    got = equal(given[:, k], value)
                    design = regressors.with_treatments(given, conditions)
                    known[key] = got / _chance(study, design, got, everywhere)
                planned = mine & (assignment.values[:, k] == value)
                ratios[planned] *= known[key][planned]
            conditions.append(k)
    return ratios


def _in_view(regressors: Regressors) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives each transition's inverse chances of being seen, of going on, and of having each
    outcome measured. Each is 0 where that did not happen."""
    study = regressors.study
    rows = study.rows
    design = regressors.under(0)
    seen = rows.seen / _chance(study, design, rows.seen, np.ones_like(rows.seen))
    # A unit may leave because of the outcomes that it has just had.
    informed = design.beside(Design.of(PLAIN, np.nan_to_num(rows.outcomes).clip(-6, 6)))
    may_go_on = rows.survived & (rows.step + 2 < len(rows.ever_measured))
    onward = rows.onward / _chance(study, informed, rows.onward, may_go_on)
    measured = np.zeros(rows.outcomes.shape)
    for k in np.flatnonzero(~study.is_event):
        has = ~np.isnan(rows.outcomes[:, k])
        measurable = rows.survived & rows.measured_ahead(1)[:, k]
        measured[:, k] = has / _chance(study, design, has, measurable)
    return seen, onward, measured


def plan_weights(regressors: Regressors) -> Weights:
    study = regressors.study
    paths = study.rows.paths
    cap = _CAP * len(paths) ** 0.5
    known: dict = {}
    ratios = np.stack([_ratios(regressors, x, known) for x in study.assignments])
    seen, onward, measured = _in_view(regressors)
    factors = ratios[study.regimes[:, None], paths] * seen[paths] * (paths >= 0)
    factors[..., 1:] *= onward[paths[:, :-1]]
    with np.errstate(divide="ignore", over="ignore"):  # the product itself could overflow
        weights = np.minimum(np.exp(np.cumsum(np.log(factors), -1)), cap)
    for_next = np.minimum(weights * onward[paths], cap)
    for_outcomes = np.minimum(weights[..., None] * measured[paths], cap)
    return Weights(weights, for_next, for_outcomes, cap, np.minimum(onward, _HEAVIEST))


def effective(weights: np.ndarray) -> np.ndarray:
    """Gives the number of equal weights that would make a mean as precise as these do."""
    return weights.sum(0) ** 2 / np.maximum(np.square(weights).sum(0), 1e-300)


class PlanFollowers:
    """Describes who follows a plan from some origins. Each array has a row for each step."""

    def __init__(self, study: Study, weights: Weights, plan: int, origins: np.ndarray) -> None:
        rows = study.rows
        seen = weights.seen[plan, origins]
        weighted = seen * study.shares(origins)[:, None]
        units = rows.units_at(origins)
        self.count = np.count_nonzero(weighted, 0)
        self.largest_weight = seen.max(0)
        self.capped = (seen >= weights.cap).sum(0) / np.maximum(self.count, 1)
        # A unit with several origins counts once.
        self.effective = effective(summed_within(units, weighted))
        self.clusters = np.count_nonzero(summed_within(study.sample.clusters[units], weighted), 0)

        # The share of the population that they stand for, with those who had an event on the way.
        # It is near 1 if every kind of unit may follow the plan.
        ending = (weighted * ~rows.survived[rows.paths[origins]]).sum(0)
        self.represented = weighted.sum(0) + np.cumsum(ending) - ending

        # [horizon, outcomes]: how many have had an event so far, or have the rarer value of a 0/1
        # outcome, or have a number measured.
        outcomes = rows.outcomes[rows.paths[origins]]
        outcomes[weighted == 0] = np.nan
        ones = (outcomes == 1).sum(0)
        measured = (~np.isnan(outcomes)).sum(0)
        kinds = [study.is_event, study.is_binary]
        self.cases = np.select(kinds, [ones.cumsum(0), np.minimum(ones, measured - ones)], measured)
