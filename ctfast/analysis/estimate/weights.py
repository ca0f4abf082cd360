"""Weights the origins that follow a plan by the inverse chance of having done so, and of having
stayed in view. Every chance comes from regressions on the other folds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctfast.analysis.averages import summed_within
from ctfast.analysis.estimate.regressors import Regressors
from ctfast.analysis.estimate.study import Assignment, Study, equal
from ctfast.engine.nn.regression import PLAIN, Design, logistic, sigmoid

_CAP = 3.0  # times the root of the number of origins, so that its bias vanishes as they grow
_HEAVIEST = 10.0  # of a row in a regression
_RAREST = 1e-9
FEWEST_EVENTS = 5  # with fewer, their own spread says too little of a chance's error


@dataclass(frozen=True)
class Weights:
    """Of one plan: W of docs/estimates.md. The first three are [origins, horizon], and 0 once a
    unit has left the plan. Each takes in the chance of being in the records for what it weights."""

    seen: np.ndarray  # for a step's events
    onward: np.ndarray  # for the next transition
    measured: np.ndarray  # for each outcome that is no event, on a third axis
    cap: float
    staying: np.ndarray  # for each transition, the inverse chance of going on to the next


def _chance(study: Study, design: Design, labels: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Of a 1 at each transition, as learned from those `among` them."""
    weights = study.learning_weights * among
    chances = np.ones(len(labels))
    if not labels[weights > 0].all():
        for fold in study.folds:
            chances[fold] = sigmoid(design.x[fold] @ logistic(design, labels, weights * ~fold))
    return np.maximum(chances, _RAREST)


def _shift_ratio(regressors: Regressors, values: np.ndarray, free: list[int]) -> np.ndarray:
    """The density of the shifted doses over that of the given ones, at the given ones. That is the
    odds of a classifier that tells the two apart."""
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
    """At each transition, the chance of its treatments under the assignment over that in the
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
    """For each transition, the inverse chances of being seen, of going on, and of having each
    outcome measured; 0 where that did not happen."""
    study = regressors.study
    rows = study.rows
    design = regressors.under(0)
    seen = rows.seen / _chance(study, design, rows.seen, np.ones_like(rows.seen))
    # A unit may leave because of the outcomes that it has just had.
    informed = design.beside(Design.of(PLAIN, np.nan_to_num(rows.outcomes).clip(-6, 6)))
    onward = rows.onward / _chance(
        study, informed, rows.onward, rows.survived & (rows.step + 2 < len(rows.ever_measured))
    )
    measured = np.zeros(rows.outcomes.shape)
    for k in np.flatnonzero(~study.is_event):
        has = ~np.isnan(rows.outcomes[:, k])
        measured[:, k] = has / _chance(
            study, design, has, rows.survived & rows.measured_ahead(1)[:, k]
        )
    return seen, onward, measured


def plan_weights(regressors: Regressors) -> list[Weights]:
    study = regressors.study
    paths = study.rows.paths
    cap = _CAP * len(paths) ** 0.5
    known: dict = {}
    ratios = np.stack([_ratios(regressors, x, known) for x in study.assignments])
    in_view = _in_view(regressors)
    seen, onward, measured = (x[paths] for x in in_view)
    staying = np.minimum(in_view[1], _HEAVIEST)
    found = []
    for regime in study.regimes:
        factors = ratios[regime, paths] * seen * (paths >= 0)
        factors[:, 1:] *= onward[:, :-1]
        with np.errstate(divide="ignore", over="ignore"):  # the product itself could overflow
            weights = np.minimum(np.exp(np.cumsum(np.log(factors), 1)), cap)
        going_on = np.minimum(weights * onward, cap)
        found.append(
            Weights(weights, going_on, np.minimum(weights[..., None] * measured, cap), cap, staying)
        )
    return found


def shares(study: Study, origins: np.ndarray) -> np.ndarray:
    """Each of these origins' part in a mean."""
    weights = study.sample.weights[study.rows.unit[study.rows.origins[origins]]]
    return weights / weights.sum()


def effective(weights: np.ndarray) -> np.ndarray:
    """How many equal weights would give a mean of the same precision."""
    return weights.sum(0) ** 2 / np.maximum(np.square(weights).sum(0), 1e-300)


@dataclass(frozen=True)
class PlanFollowers:
    """Among some origins. Each property has a row for each step."""

    study: Study
    weights: Weights
    origins: np.ndarray

    @cached_property
    def _weighted(self) -> np.ndarray:
        return self.weights.seen[self.origins] * shares(self.study, self.origins)[:, None]

    @cached_property
    def _units(self) -> np.ndarray:
        return self.study.rows.unit[self.study.rows.origins[self.origins]]

    @cached_property
    def count(self) -> np.ndarray:
        return np.count_nonzero(self._weighted, 0)

    @cached_property
    def effective(self) -> np.ndarray:
        """A unit with several origins counts once."""
        return effective(summed_within(self._units, self._weighted))

    @cached_property
    def clusters(self) -> np.ndarray:
        clusters = self.study.sample.clusters[self._units]
        return np.count_nonzero(summed_within(clusters, self._weighted), 0)

    @cached_property
    def represented(self) -> np.ndarray:
        """The share of the population that they stand for, with those who had an event on the way.
        It is near 1 if every kind of unit may follow the plan."""
        survived = self.study.rows.survived[self.study.rows.paths[self.origins]]
        ending = (self._weighted * ~survived).sum(0)
        return self._weighted.sum(0) + np.cumsum(ending) - ending

    @cached_property
    def telling(self) -> np.ndarray:
        """[horizon, outcomes]: how many have had an event so far, or have the rarer value of a 0/1
        outcome, or have a number measured."""
        rows = self.study.rows
        outcomes = rows.outcomes[rows.paths[self.origins]]
        outcomes[self._weighted == 0] = np.nan
        ones = (outcomes == 1).sum(0)
        measured = (~np.isnan(outcomes)).sum(0)
        kinds = [self.study.is_event, self.study.is_binary]
        return np.select(kinds, [ones.cumsum(0), np.minimum(ones, measured - ones)], measured)
