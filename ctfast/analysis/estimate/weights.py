"""Weights the origins that follow a plan by the inverse chance of having done so, and of having
stayed in view. Each chance is one function of the history, for all folds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctfast.analysis.averages import summed_within
from ctfast.analysis.estimate.assignments import SET, Assignment, equal, following
from ctfast.analysis.estimate.regressors import Regressors
from ctfast.analysis.estimate.study import Study
from ctfast.engine.nn.regression import PLAIN, Design, explains, logistic, sigmoid

_CAP = 3.0  # times the root of the number of origins, so that its bias vanishes as they grow
_TRUSTED = 30  # followers; with so many, the cap is at least _CAP times their mean weight
_UNLIKELY = 1e-4  # chance that all at one step would be alike, below which that is by design
_LARGEST_LOGIT = 20.0
_SCORES = 8  # propensities, at most, that the outcomes' regressions read
_FARTHEST = 6.0  # of a score or an outcome, as a regressor
FEWEST_EVENTS = 5  # with fewer, their own variance says too little of a chance's error


def _chance_within(
    study: Study, design: Design, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Gives the chance of a label of 1 in one stratum. It is exact at the steps where the label is
    the same for all by design, and is one number unless the history explains the label."""
    step = study.rows.step
    used = weights > 0
    rate = np.average(labels, weights=weights)
    counts, ones = (np.bincount(step, x) for x in (used, used * labels))
    always = (ones == counts) & (rate**counts < _UNLIKELY)
    never = (ones == 0) & ((1 - rate) ** counts < _UNLIKELY)
    weights = weights * ~(always | never)[step]
    chances = np.full(len(step), np.average(labels, weights=weights) if weights.any() else rate)
    if 0 < chances[0] < 1 and weights.any():
        # A label that whole clusters share was given to them, so each counts once.
        cluster = study.sample.clusters[study.rows.unit]
        sizes, ones = (np.bincount(cluster, x) for x in (used, used * labels))
        if ((ones == 0) | (ones == sizes)).all():
            weights = weights / sizes[sizes > 0].mean()
        if explains(design, labels, weights):
            chances = sigmoid(design.x @ logistic(design, labels, weights))
    return np.select([always[step], never[step]], [1, 0], chances).clip(1 / used.sum())


def _chance(
    study: Study,
    design: Design,
    labels: np.ndarray,
    among: np.ndarray,
    strata: np.ndarray | int = 0,
) -> np.ndarray:
    """Gives the chance of a label of 1 at each transition, learned `among` some, by stratum."""
    chances = np.ones(len(labels))
    for stratum in np.unique(strata):
        mine = np.broadcast_to(strata == stratum, len(labels))
        if (weights := study.learning_weights * among * mine).any():
            chances[mine] = _chance_within(study, design, labels, weights)[mine]
    return chances


def _odds(study: Study, given: Design, shifted: Design, labels: list[np.ndarray]) -> np.ndarray:
    """Gives the density of some shifted doses over that of some given ones, at the given ones. That
    is the odds of a classifier that tells the two apart. `labels` marks the rows of each."""
    both = Design(np.vstack([given.x, shifted.x]), given.groups)
    weights = np.concatenate([study.learning_weights * x for x in labels])
    logits = given.x @ logistic(both, np.repeat([0, 1], len(given.x)), weights)
    return np.exp(np.minimum(logits, _LARGEST_LOGIT), dtype=float)


def _propensity(
    regressors: Regressors, k: int, value: float, others: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Tells where treatment k had a value, and gives the chance of that, given some others. Origins
    are fitted apart, as are a unit's first treatment, a start and a continuation."""
    study = regressors.study
    rows = study.rows
    got = following(study.schema.treatments[k], rows.given[:, k], value)
    previous = rows.previous[:, k]
    strata = np.where(np.isnan(previous), 2, equal(previous, value)) + 3 * study.is_origin
    design = regressors.with_treatments(rows.given, others)
    return got, _chance(study, design, got, np.ones_like(got), strata)


def _ratios(regressors: Regressors, assignment: Assignment, known: dict) -> np.ndarray:
    """Gives the chance of each transition's treatments under the assignment, over that in the
    records. It is a sum over the ways in which the assignment treats. `known` keeps the
    propensities, which assignments share."""
    study = regressors.study
    given = study.rows.given
    ratios = np.zeros(len(given))
    left = np.ones(len(given), bool)
    while left.any():
        row = int(left.argmax())
        treated, possible = assignment.treats_like(row)
        left &= ~treated
        kinds = assignment.kinds[row]
        free = np.flatnonzero(kinds != SET).tolist()
        part = possible.astype(float)
        if kinds.max() >= 0:
            before = regressors.with_treatments(given, free)
            after = regressors.with_treatments(assignment.values, free)
            part *= _odds(study, before, after, [possible, treated])
        elif (treated != possible).any():
            part *= _chance(study, regressors.with_treatments(given, free), treated, possible)
        for k in np.flatnonzero(kinds == SET).tolist():
            value = assignment.values[row, k]
            if (key := (k, value, *free)) not in known:
                known[key] = _propensity(regressors, k, value, free)
            part *= np.divide(*known[key])
            free.append(k)
        ratios += part
    return ratios


class Factors(NamedTuple):
    """Holds what each transition multiplies a weight by. An inverse chance is 0 where the thing
    did not happen."""

    ratios: list[np.ndarray]  # for each assignment
    seen: np.ndarray  # the inverse chance of its events being seen
    onward: np.ndarray  # of going on to another transition
    measured: np.ndarray  # of each outcome that is no event being measured
    scores: list[np.ndarray]  # the logits of some propensities that read only the history

    @staticmethod
    def of(regressors: Regressors) -> "Factors":
        study = regressors.study
        rows = study.rows
        design = regressors.with_treatments(rows.given, range(rows.given.shape[1]))
        seen = rows.seen / _chance(study, design, rows.seen, np.ones_like(rows.seen))
        survived = rows.seen * rows.survived
        # A unit may leave because of the outcomes that it has just had.
        outcomes = np.nan_to_num(rows.outcomes).clip(-_FARTHEST, _FARTHEST)
        informed = design.beside(Design.of(PLAIN, outcomes))
        may_go_on = survived * (rows.step + 2 < len(rows.ever_measured))
        onward = rows.onward / _chance(study, informed, rows.onward, may_go_on)
        measured = np.zeros(rows.outcomes.shape)
        for k in np.flatnonzero(~study.is_event):
            has = ~np.isnan(rows.outcomes[:, k])
            may_have = survived * rows.measured_ahead(1)[:, k]
            measured[:, k] = has / _chance(study, design, has, may_have)
        known: dict = {}
        ratios = [_ratios(regressors, x, known) for x in study.assignments]
        chances = [x for (_, _, *others), (_, x) in known.items() if not others][:_SCORES]
        logits = (np.log(x / np.where(x < 1, 1 - x, 1)) for x in chances)
        scores = [x.clip(-_FARTHEST, _FARTHEST) for x in logits]
        return Factors(ratios, seen, onward, measured, scores)


def _cap(weights: np.ndarray) -> np.ndarray:
    """Gives the largest weight that is allowed, for weights whose first axis is the origins."""
    followers = np.maximum(np.count_nonzero(weights, 0), _TRUSTED)
    return _CAP * len(weights) / np.minimum(len(weights) ** 0.5, followers)


def _calibrated(weights: np.ndarray, shares: np.ndarray, mean: float) -> np.ndarray:
    """Scales weights to have that mean, and then caps them."""
    return np.minimum(weights * mean / (shares @ weights or 1), _cap(weights))


@dataclass(frozen=True)
class Weights:
    """Holds W of docs/estimates.md for one plan and some origins. The first three are [origins,
    horizon], and 0 once a unit has left the plan or the records."""

    seen: np.ndarray  # for a step's events
    onward: np.ndarray  # for the next transition
    measured: np.ndarray  # for each outcome that is no event, on a third axis
    at_risk: np.ndarray  # [horizon + 1]: the share of the origins, before each step and after all
    represented: np.ndarray  # [horizon]: by the followers before calibration, and those who ended

    @staticmethod
    def of(study: Study, factors: Factors, plan: int, origins: np.ndarray) -> "Weights":
        """Multiplies the factors along the paths, and calibrates the product at every step, so that
        the followers stand for all who are still at risk."""
        paths = study.rows.paths[origins]
        shares = study.shares(origins)
        seen, onward = np.zeros((2, *paths.shape), order="F")
        measured = np.zeros((*paths.shape, len(study.is_event)))
        at_risk = np.ones(study.horizon + 1)
        represented = np.zeros(study.horizon)
        product = np.ones(len(paths))
        ended = 0.0
        for step, (assignment, rows) in enumerate(zip(study.regimes[plan], paths.T, strict=True)):
            product = product * factors.ratios[assignment][rows] * factors.seen[rows]
            product = np.minimum(product, 1e100)
            survived = study.rows.survived[rows]
            plain = shares * np.minimum(product, _cap(product))
            represented[step] = plain.sum() + ended
            ended += plain @ ~survived
            seen[:, step] = own = _calibrated(product, shares, at_risk[step])
            surviving = np.average(survived, weights=shares * own) if own.any() else 1
            at_risk[step + 1] = left = at_risk[step] * surviving
            for k in np.flatnonzero(~study.is_event):
                of_outcome = product * factors.measured[rows, k]
                measured[:, step, k] = _calibrated(of_outcome, shares, left)
            product = product * factors.onward[rows]
            onward[:, step] = _calibrated(product, shares, left)
        return Weights(seen, onward, measured, at_risk, represented)


def effective(weights: np.ndarray) -> np.ndarray:
    """Gives the number of equal weights that would make a mean as precise as these do."""
    return weights.sum(0) ** 2 / np.maximum(np.square(weights).sum(0), 1e-300)


class PlanFollowers:
    """Describes who follows a plan from some origins. Each array has a row for each step."""

    def __init__(self, study: Study, weights: Weights, origins: np.ndarray) -> None:
        rows = study.rows
        seen = weights.seen
        weighted = seen * study.shares(origins)[:, None]
        units = rows.units_at(origins)
        self.first_weights = weighted[:, 0].copy()
        self.count = np.count_nonzero(weighted, 0)
        self.largest_weight = seen.max(0)
        self.capped = (seen >= _cap(seen)).sum(0) / np.maximum(self.count, 1)
        self.represented = weights.represented
        # A unit with several origins counts once.
        self.effective = effective(summed_within(units, weighted))
        self.clusters = np.count_nonzero(summed_within(study.sample.clusters[units], weighted), 0)

        # [horizon, outcomes]: how many have had an event so far, or have the rarer value of a 0/1
        # outcome, or have a number measured.
        outcomes = rows.outcomes[rows.paths[origins]]
        outcomes[weighted == 0] = np.nan
        ones = (outcomes == 1).sum(0)
        measured = (~np.isnan(outcomes)).sum(0)
        surviving = (weighted[:, -1] > 0) & rows.survived[rows.paths[origins, -1]]
        self.unmeasured = surviving.sum() - measured[-1]  # at the last step
        kinds = [study.is_event, study.is_binary]
        self.cases = np.select(kinds, [ones.cumsum(0), np.minimum(ones, measured - ones)], measured)

        # With no case among n, a chance may still be about 4 / n, which is two standard errors.
        # That allowance fades as cases come, and a case counts by its weight.
        each = np.where(study.is_event, seen[..., None], weights.measured)
        each = each * study.shares(origins)[:, None, None]
        counts = effective(each)
        worth = counts / np.maximum(each.sum(0), 1e-300)
        ones, zeros = (worth * (each * (outcomes == x)).sum(0) for x in (1, 0))
        cases = np.minimum(np.where(study.is_event, ones.cumsum(0), ones), zeros)
        allowance = 2 / np.maximum(effective(summed_within(units, each)), 4)
        of_risks = np.maximum.accumulate(allowance * weights.at_risk[:-1, None])
        fading = (1 - cases / FEWEST_EVENTS).clip(0)
        self.extra_se = np.where(study.is_event, of_risks, allowance) * fading * study.is_binary
