"""How much each origin's records stand for a plan: the inverse chance of having followed it, and
of having stayed in view. Every chance comes from regressions on the other folds."""

from dataclasses import dataclass

import numpy as np

from ctfast.nn.ridge import PLAIN, Design, logistic, sigmoid
from ctfast.population.assignments import Assignment, equal
from ctfast.population.regressors import Regressors
from ctfast.population.study import Study

_CAP = 3.0  # times the root of the number of origins, so that its bias vanishes as they grow
_HEAVIEST = 10.0  # of a row in a regression
_RAREST = 1e-9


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
    for course in study.courses:
        factors = ratios[course, paths] * seen * (paths >= 0)
        factors[:, 1:] *= onward[:, :-1]
        with np.errstate(divide="ignore", over="ignore"):  # the product itself could overflow
            weights = np.minimum(np.exp(np.cumsum(np.log(factors), 1)), cap)
        going_on = np.minimum(weights * onward, cap)
        found.append(
            Weights(weights, going_on, np.minimum(weights[..., None] * measured, cap), cap, staying)
        )
    return found
