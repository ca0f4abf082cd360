"""How far the records follow each plan, and the warning that they do so too little."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ctfast.population.means import shares
from ctfast.population.study import Study
from ctfast.population.tables import keyed
from ctfast.population.weights import Weights

_FEWEST = 20  # effective followers
_FEWEST_EVENTS = 5  # among the followers
_FEWEST_CLUSTERS = 10


def _support(study: Study, weights: Weights, origins: np.ndarray) -> dict[str, np.ndarray]:
    """By step, of the origins that are still at risk, in view and on the plan."""
    own = weights.seen[origins]
    followers = np.count_nonzero(own, 0)
    counted = own * shares(study, origins)[:, None]
    return {
        "step": np.arange(1, study.horizon + 1),
        "followers": followers,
        "largest_weight": own.max(0),
        "capped": np.count_nonzero(own >= weights.cap, 0) / np.maximum(followers, 1),
        "effective": _effective(counted),
    }


def _effective(weights: np.ndarray) -> np.ndarray:
    """How many equal weights would give a mean of the same precision."""
    return weights.sum(0) ** 2 / np.maximum(np.square(weights).sum(0), 1e-300)


def support_table(study: Study, weights: list[Weights]) -> pd.DataFrame:
    parts = [
        keyed(study, plan, group, _support(study, own, origins))
        for plan, own in enumerate(weights)
        for group, origins in study.groups.items()
    ]
    return pd.concat(parts, ignore_index=True)


def _shortfall(study: Study, weights: Weights, origins: np.ndarray) -> str | None:
    """In words, the first thing that the followers among these origins are too few for."""
    support = _support(study, weights, origins)
    if (few := support["effective"] < _FEWEST).any():
        k = few.argmax()
        return (
            f"by step {k + 1} it has {support['followers'][k]:,} followers, worth "
            f"{support['effective'][k]:.0f} once weighted"
        )
    rows = study.rows
    outcomes = rows.outcomes[rows.paths[origins][weights.seen[origins] > 0]]
    for name, values, binary in zip(
        study.schema.roles.outcomes, outcomes.T, study.schema.outcome_groups, strict=True
    ):
        if (
            count := np.count_nonzero(values == 1 if binary else values == values)
        ) < _FEWEST_EVENTS:
            return f"its followers have {name!r} only {count} times"
    return None


def cautions(study: Study, weights: list[Weights]) -> Iterator[str]:
    """At most one for each plan, and one for the sample."""
    rows = study.rows
    for name, own in zip(study.plans.names, weights, strict=True):
        found = {x: _shortfall(study, own, origins) for x, origins in study.groups.items()}
        if short := [group for group, text in found.items() if text]:
            place = f" where {study.by!r} is {short[0]}" if study.by else ""
            place += f" (and in {len(short) - 1} more subgroups)" * (len(short) > 1)
            yield (
                f"the records say too little about the plan {name!r}{place}: {found[short[0]]}. "
                "There the estimate rests on the regressions, and its interval is not to be "
                "trusted; see support, and try a shorter horizon or a plan nearer to practice"
            )
    clusters = study.sample.clusters[rows.unit[rows.origins]]
    fewest = min(len(np.unique(clusters[origins])) for origins in study.groups.values())
    if fewest < _FEWEST_CLUSTERS:
        yield (
            f"{'a subgroup has' if study.by else 'there are'} only {fewest} independent units or "
            "clusters, so the intervals are not to be trusted"
        )
