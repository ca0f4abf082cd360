"""Says what an estimate is about: what its plans would give, and how its units count."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from ctfast.analysis.averages import subgroups
from ctfast.analysis.checks.layout import check_layout
from ctfast.analysis.estimate.assignments import SET, Assigner, Assignment
from ctfast.analysis.estimate.transitions import (
    LEARNED_FROM,
    Transitions,
    find_transitions,
    origin_rows,
)
from ctfast.base import limits
from ctfast.base.errors import InputError
from ctfast.data.plans.plans import Plans, read_plans
from ctfast.data.table.schema import Histories, Schema

_MOST_NONLINEAR = 600  # columns; the cost of a regression grows with their square
_UNSEEN = 0.05  # of the units may have a level that no other fold has
_WORKING = 24  # numbers of four bytes that the targeting of one origin, step and outcome holds


def widths(schema: Schema) -> tuple[int, int]:
    """Roughly counts the plain and the non-linear terms. A very wide table has only plain ones."""
    columns: tuple = *schema.treatments, *schema.outcomes, *schema.covariates, *schema.static
    inputs = sum(x.width for x in columns) + 1
    nonlinear = inputs * (6 + 4 * sum(x.width for x in schema.treatments))
    return inputs, nonlinear if nonlinear <= _MOST_NONLINEAR else 0


def _check_size(assigner: Assigner, origins: int, folds: int, assignments: int) -> None:
    """Refuses an estimate that would be too large, before anything of that size is made."""
    schema = assigner.histories.schema
    lengths = assigner.histories.lengths
    horizon = assigner.plans.horizon
    inputs, nonlinear = widths(schema)
    if assignments > limits.ASSIGNMENTS + 1:
        raise InputError(
            f"the plans' steps treat in over {limits.ASSIGNMENTS} different ways, which is the "
            "limit of an estimate; give fewer plans at a time"
        )
    if inputs > limits.REGRESSORS:
        raise InputError(
            f"the columns and their levels make {inputs:,} inputs, and an estimate's limit is "
            f"{limits.REGRESSORS:,}; merge rare levels, or leave columns out"
        )
    columns = 3 * inputs + nonlinear + min(horizon, limits.POSITIONS)
    designs = min(lengths.sum(), origins * horizon + 2 * LEARNED_FROM) * columns * assignments
    varies = [len({key[:-1] for key in keys}) > 1 for keys in assigner.keys]
    tails = horizon * np.where(varies, horizon // 2, 1).sum()
    influence = 2 * len(assigner.keys) * min(origins, len(lengths))
    for_each = tails * columns * folds + horizon * (_WORKING * origins + influence)
    if designs + for_each * (len(schema.outcomes) + 1) > limits.ESTIMATE_FLOATS:
        raise InputError(
            f"this estimate would pass the limit of {limits.ESTIMATE_FLOATS >> 28} GB; give fewer "
            "plans, origins, steps or columns"
        )


def _dealt(groups: np.ndarray, strata: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Gives each unit a fold. The groups are dealt out in turn, a stratum at a time."""
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(first)), *strata[first].T))
    return (np.argsort(order) % folds)[group]


@dataclass(frozen=True)
class Sample:
    """Says how the units were sampled. Each array has a row for each unit."""

    weights: np.ndarray
    clusters: np.ndarray
    folds: np.ndarray

    @staticmethod
    def of(
        histories: Histories, weights: np.ndarray, clusters: np.ndarray, folds: int, seed: int
    ) -> "Sample":
        """Gives every fold its share of each first treatment. A cluster lies within one fold,
        unless there are too few, or a fold would then have levels that no other has."""
        counted = np.flatnonzero(weights)
        count = len(np.unique(clusters[counted]))
        if len(counted) < folds or count < 2:
            raise InputError(
                f"{folds} folds need at least as many units, in at least two clusters, and there "
                f"are {len(counted)} in {count}"
            )
        treated = np.minimum(histories.starts + 1, histories.timeline.last)
        strata = histories.schema.treatment_classes(histories.before[treated[counted]])
        fold = _dealt(clusters[counted], strata, folds, seed)
        roles = histories.schema.roles
        first = {name: histories.measured[name][histories.starts] for name in roles.covariates}
        unseen = np.zeros(len(counted), bool)
        for name, values in (first | dict(histories.static)).items():
            if name in histories.schema.levels:
                unseen |= pd.Series(fold).groupby(values[counted]).transform("nunique") == 1
        of_all = np.zeros(len(weights), int)
        by_unit = count < folds or unseen.mean() > _UNSEEN
        of_all[counted] = _dealt(counted, strata, folds, seed) if by_unit else fold
        return Sample(weights, clusters, of_all)


@dataclass(frozen=True)
class Study:
    """Holds the data and the question of an estimate, before anything is fitted."""

    histories: Histories
    sample: Sample
    rows: Transitions
    plans: Plans
    baseline: int  # among the plans
    assignments: list[Assignment]  # the first is the natural course
    regimes: np.ndarray  # [plans, horizon]: indices of assignments
    by: str | None
    groups: dict[str, np.ndarray]  # each subgroup's origins, as indices of paths

    @staticmethod
    def of(histories: Histories, sample: Sample, options: dict[str, Any]) -> "Study":
        """Reads the plans, origins and subgroups from the arguments of `estimate`."""
        schema = histories.schema
        plans = read_plans(options["plans"], schema, None, options["horizon"])
        base = 0 if options["baseline"] is None else plans.index_of_baseline(options["baseline"])
        by = options["by"]
        counted = sample.weights > 0
        origins = origin_rows(histories, options["origins"], plans.horizon, counted)
        assigner = Assigner(histories, plans)
        check_size = partial(_check_size, assigner, len(origins), options["folds"])
        # Plans that fix every treatment surely differ from each other, and from the natural course.
        values = plans.regimes.values.reshape(-1, len(schema.treatments))
        check_size(len(np.unique(values[~np.isnan(values).any(1)], axis=0)) + 1)
        check_layout(histories, options["roles"], for_estimate=True)
        rows = find_transitions(histories, origins, plans.horizon, counted)
        _check_endings(histories, rows)
        group, labels = subgroups(histories, rows.unit[rows.origins], rows.step[rows.origins], by)
        if by and (group == len(labels) - 1).all():
            raise InputError(f"{by!r} has no value at any origin, so it makes no subgroups")
        groups = {labels[k]: np.flatnonzero(group == k) for k in np.unique(group)}
        assignments, regimes = assigner.assign(rows, check_size)
        _check_overlap(histories, rows, assignments)
        return Study(histories, sample, rows, plans, base, assignments, regimes, by, groups)

    @property
    def schema(self) -> Schema:
        return self.histories.schema

    @property
    def horizon(self) -> int:
        return self.plans.horizon

    @property
    def others(self) -> list[int]:
        """Lists the plans that are compared with the baseline."""
        return [plan for plan in range(len(self.regimes)) if plan != self.baseline]

    @cached_property
    def is_event(self) -> np.ndarray:
        """Tells whether each outcome is an event."""
        return np.isin(self.schema.roles.outcomes, self.schema.events)

    @cached_property
    def is_binary(self) -> np.ndarray:
        """Tells whether each outcome is 0 or 1, as an event is too."""
        return np.array(self.schema.outcome_groups, bool)

    @cached_property
    def learning_weights(self) -> np.ndarray:
        """Gives each transition's weight in a regression."""
        return self.sample.weights[self.rows.unit] * self.rows.learned

    @cached_property
    def folds(self) -> list[np.ndarray]:
        """Gives a mask of the transitions for each fold."""
        fold = self.sample.folds[self.rows.unit]
        return [fold == k for k in range(self.sample.folds.max() + 1)]

    @cached_property
    def is_origin(self) -> np.ndarray:
        """Tells whether the plans start at each transition."""
        return np.bincount(self.rows.origins, minlength=len(self.rows.unit)) > 0

    def shares(self, origins: np.ndarray) -> np.ndarray:
        """Gives the weight of each of these origins in their mean. The weights sum to 1."""
        weights = self.sample.weights[self.rows.units_at(origins)]
        return weights / weights.sum()

    def inputs(self, assignment: int) -> np.ndarray:
        """Gives an assignment's treatments as the network takes them, [rows, width]."""
        return self.schema.treatment_inputs(self.assignments[assignment].values)


def _check_endings(histories: Histories, rows: Transitions) -> None:
    """Refuses an outcome that ends units before the horizon, as none are left to weight up."""
    schema = histories.schema
    earlier = rows.paths[:, :-1]
    for name in schema.undeclared:
        if (rows.outcomes[earlier[earlier >= 0], schema.roles.outcomes.index(name)] == 1).any():
            raise InputError(
                f"a 1 in the outcome {name!r} always ends its unit, so it has no mean at later "
                f"steps; for its risk, name it in events (--events) in place of outcomes"
            )


def _check_overlap(histories: Histories, rows: Transitions, assignments: list[Assignment]) -> None:
    """Refuses to set a treatment that a categorical column fully decides, as a site may."""
    schema = histories.schema
    names = [x for x in (*schema.roles.covariates, *schema.roles.static) if x in schema.levels]
    if not names:
        return
    values = histories.snapshot(rows.unit, rows.step, whole=True).values
    for k, treatment in enumerate(schema.roles.treatments):
        for name in names if any((x.kinds[:, k] == SET).any() for x in assignments) else ():
            by_level = pd.Series(rows.given[:, k]).groupby(values[name], dropna=False)
            if (by_level.min() == by_level.max()).all() and np.ptp(rows.given[:, k]):
                raise InputError(
                    f"{treatment!r} never varies within a level of {name!r}, so their effects "
                    f"cannot be told apart; if it was assigned by {name!r}, name that column only "
                    "in cluster"
                )
