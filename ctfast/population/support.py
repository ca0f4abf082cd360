"""How far the records follow each plan, and the warnings that they do so too little."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ctfast.population.followers import FEWEST_EVENTS, Followers, effective, shares
from ctfast.population.study import Study
from ctfast.population.tables import keyed
from ctfast.population.weights import Weights

_FEWEST = 20  # effective followers
_FEWEST_CLUSTERS = 10
_MISSING = 0.1  # of the population may have no followers to stand for it, beyond chance


def support_table(study: Study, weights: list[Weights]) -> pd.DataFrame:
    parts = []
    for plan, own in enumerate(weights):
        for group, origins in study.groups.items():
            followers = Followers(study, own, origins)
            seen = own.seen[origins]
            columns = {
                "step": np.arange(1, study.horizon + 1),
                "followers": followers.count,
                "largest_weight": seen.max(0),
                "capped": (seen >= own.cap).sum(0) / np.maximum(followers.count, 1),
                "effective": followers.effective,
                "represented": followers.represented,
            }
            parts.append(keyed(study, plan, group, columns))
    return pd.concat(parts, ignore_index=True)


def _shortfall(study: Study, followers: Followers) -> str | None:
    """In words, the first thing that some followers are too few for."""
    few = followers.effective < _FEWEST
    scattered = followers.clusters < _FEWEST_CLUSTERS
    by_chance = 3 * followers.represented / np.sqrt(np.maximum(followers.effective, 1))
    uneven = np.abs(followers.represented - 1) > np.maximum(_MISSING, by_chance)
    if (short := few | scattered | uneven).any():
        k = short.argmax()
        if few[k]:
            return (
                f"at step {k + 1} its followers number {followers.count[k]:,}, and once weighted "
                f"{followers.effective[k]:.0f}"
            )
        if scattered[k]:
            return f"at step {k + 1} only {followers.clusters[k]} of the clusters follow it"
        return (
            f"at step {k + 1} its weighted followers stand for {followers.represented[k]:.0%} of "
            "the population, so some kinds of unit may never follow it"
        )
    for name, count in zip(study.schema.roles.outcomes, followers.telling.max(0), strict=True):
        if count < FEWEST_EVENTS:
            return f"the cases of {name!r} among its followers number {count}"
    return None


def cautions(study: Study, weights: list[Weights]) -> Iterator[str]:
    """At most one for each plan, and one for the survey weights."""
    everyone = np.arange(len(study.rows.origins))
    if (worth := effective(shares(study, everyone))) < min(_FEWEST, len(everyone) / 2):
        yield (
            f"the survey weights are so uneven that the units count as only {worth:.0f}, so the "
            "intervals are not to be trusted; check the largest weights"
        )
    for name, own in zip(study.plans.names, weights, strict=True):
        found = {x: _shortfall(study, Followers(study, own, y)) for x, y in study.groups.items()}
        if short := [group for group, text in found.items() if text]:
            place = f" where {study.by!r} is {short[0]}" if study.by else ""
            place += f" (one of {len(short)} such subgroups)" if len(short) > 1 else ""
            yield (
                f"the records say too little about the plan {name!r}{place}: {found[short[0]]}. "
                "The estimate there rests on extrapolation and on a few units, and its interval is "
                "not to be trusted; see support, and consider a plan nearer to practice"
            )
