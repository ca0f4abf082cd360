"""From each origin's terms to a plan's mean outcomes, and the influence of each cluster on them."""

from dataclasses import dataclass

import numpy as np

from ctfast.population.averages import summed_within
from ctfast.population.followers import FEWEST_EVENTS, Followers, shares
from ctfast.population.sequential import Terms
from ctfast.population.study import Study
from ctfast.population.weights import Weights
from ctfast.rollout.risks import risks_of


@dataclass(frozen=True)
class Means:
    """Of one plan in one subgroup, in the user's units. Arrays are [horizon, outcomes], with NaN
    where the records have no such outcome."""

    estimate: np.ndarray
    influence: np.ndarray  # with a first axis of clusters; the estimate's error is about their sum
    doubt: np.ndarray  # a further standard error, of a chance whose followers have few cases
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


def _doubt(followers: Followers) -> np.ndarray:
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
    return Means(estimate, influence, _doubt(Followers(study, weights, origins)), *others)
