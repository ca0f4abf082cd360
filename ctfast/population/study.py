"""What an estimate is about: its transitions, its plans, and how its units count."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctfast.base.errors import InputError
from ctfast.population.assignments import Assignment, assign
from ctfast.population.averages import subgroups
from ctfast.population.transitions import Transitions, find_transitions
from ctfast.table.histories import Histories
from ctfast.table.plans import Plans
from ctfast.table.queries import Origins, check_size
from ctfast.table.schema import Schema


@dataclass(frozen=True)
class Sample:
    """How the units were sampled. Arrays have a row for each."""

    weights: np.ndarray
    clusters: np.ndarray
    folds: np.ndarray  # a cluster lies within one

    @staticmethod
    def of(weights: np.ndarray, clusters: np.ndarray, folds: int, seed: int) -> "Sample":
        counted = np.unique(clusters[weights > 0])
        if len(counted) < folds:
            raise InputError(
                f"{folds} folds need at least as many units, or clusters, and there are "
                f"{len(counted)}"
            )
        fold = np.zeros(clusters.max() + 1, int)
        fold[np.random.default_rng(seed).permutation(counted)] = np.arange(len(counted)) % folds
        return Sample(weights, clusters, fold[clusters])


@dataclass(frozen=True)
class Study:
    histories: Histories
    sample: Sample
    rows: Transitions
    plans: Plans
    baseline: int  # among the plans
    assignments: list[Assignment]  # the first is the natural course
    courses: np.ndarray  # [plans, horizon]: indices of assignments
    by: str | None
    groups: dict[str, np.ndarray]  # each subgroup's origins, as indices of paths

    @staticmethod
    def of(
        histories: Histories,
        sample: Sample,
        plans: Plans,
        baseline: object,
        origins: Origins,
        by: str | None,
    ) -> "Study":
        base = 0 if baseline is None else plans.index_of_baseline(baseline)
        rows = find_transitions(histories, origins, plans.horizon, sample.weights > 0)
        check_size(rows.paths.size * len(plans.names) * len(histories.schema.outcomes))
        _check_endings(histories, rows)
        group, labels = subgroups(histories, rows.unit[rows.origins], rows.step[rows.origins], by)
        if by and (group == len(labels) - 1).all():
            raise InputError(f"{by!r} has no value at any origin, so it makes no subgroups")
        groups = {labels[k]: np.flatnonzero(group == k) for k in np.unique(group)}
        return Study(
            histories, sample, rows, plans, base, *assign(histories, rows, plans), by, groups
        )

    @property
    def schema(self) -> Schema:
        return self.histories.schema

    @property
    def horizon(self) -> int:
        return self.plans.horizon

    @property
    def others(self) -> list[int]:
        """The plans that are compared with the baseline."""
        return [plan for plan in range(len(self.courses)) if plan != self.baseline]

    @cached_property
    def is_event(self) -> np.ndarray:
        """For each outcome."""
        return np.isin(self.schema.roles.outcomes, self.schema.events)

    @cached_property
    def is_binary(self) -> np.ndarray:
        """For each outcome, whether it is 0 or 1, as an event is too."""
        return np.array(self.schema.outcome_groups, bool)

    @cached_property
    def learning_weights(self) -> np.ndarray:
        """How much each transition counts in a regression."""
        return self.sample.weights[self.rows.unit] * self.rows.learned

    @cached_property
    def folds(self) -> list[np.ndarray]:
        """For each, whether a transition lies in it."""
        fold = self.sample.folds[self.rows.unit]
        return [fold == k for k in range(self.sample.folds.max() + 1)]

    def inputs(self, assignment: int) -> np.ndarray:
        """Its treatments, as the network takes them: [rows, width]."""
        return self.schema.treatment_inputs(self.assignments[assignment].values)


def _check_endings(histories: Histories, rows: Transitions) -> None:
    """An outcome that ends units before the horizon would leave none of them to be weighted up."""
    schema = histories.schema
    earlier = rows.paths[:, :-1]
    for name in schema.undeclared:
        if (rows.outcomes[earlier[earlier >= 0], schema.roles.outcomes.index(name)] == 1).any():
            raise InputError(
                f"a 1 in the outcome {name!r} always ends its unit, so it has no mean at later "
                f"steps; for its risk, name it in events (--events) in place of outcomes"
            )
