"""The origins that have kept to a plan, and are still at risk and uncensored: how many they are."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctfast.population.averages import summed_within
from ctfast.population.study import Study
from ctfast.population.weights import Weights

FEWEST_EVENTS = 5  # with fewer, their own spread says too little of a chance's error


def shares(study: Study, origins: np.ndarray) -> np.ndarray:
    """Each of these origins' part in a mean."""
    weights = study.sample.weights[study.rows.unit[study.rows.origins[origins]]]
    return weights / weights.sum()


def effective(weights: np.ndarray) -> np.ndarray:
    """How many equal weights would give a mean of the same precision."""
    return weights.sum(0) ** 2 / np.maximum(np.square(weights).sum(0), 1e-300)


@dataclass(frozen=True)
class Followers:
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
