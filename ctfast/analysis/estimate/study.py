"""Says what an estimate is about: what its plans would give, and how its units count."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ctfast.analysis.averages import subgroups
from ctfast.analysis.estimate.transitions import Transitions, find_transitions
from ctfast.base import limits
from ctfast.base.errors import InputError, warn
from ctfast.data.plans.plans import Plans, read_plans
from ctfast.data.plans.question import check_size
from ctfast.data.plans.rules import Shift, Values
from ctfast.data.table.schema import Histories, Schema
from ctfast.engine.nn.columns import Treatment

_COMMON = 0.02  # of the steps must have a dose, for a plan to fix it
_UNKNOWN = 0.02  # of the shifted doses may be ones that were never given


@dataclass(frozen=True)
class Assignment:
    """Holds one step of a plan, applied to every transition. Arrays are [rows, treatments]."""

    values: np.ndarray  # doses or level codes
    fixed: np.ndarray  # where they are set; the others are as given, or shifted from that

    def same(self, other: "Assignment") -> bool:
        return np.array_equal(self.values, other.values) and np.array_equal(self.fixed, other.fixed)


def equal(given: np.ndarray, planned: np.ndarray | float) -> np.ndarray:
    """Tells which doses match, even where a table kept them in single precision."""
    return np.isclose(given, planned, rtol=1e-6, atol=0)


def _check_doses(
    treatment: Treatment, planned: np.ndarray, given: np.ndarray, plan: object
) -> None:
    """Refuses a fixed dose that the records seldom have, since no one follows it exactly."""
    for dose in np.unique(planned):
        share = equal(given, dose).mean()
        if share < _COMMON and not (share and treatment.values):
            name = treatment.name
            raise InputError(
                f"the plan {plan!r} fixes {name!r} at {dose:g}, which {share:.1%} of the steps "
                f"have, so next to no one follows it; use a shift, such as '{name} + "
                f"{treatment.scale / 4:.1g}' or '{name} * 0.8', or cut the dose into levels"
            )


def _shifted(shift: Shift, given: np.ndarray) -> np.ndarray:
    """Shifts the doses. One that would pass a bound stops there if that is a common dose, and
    otherwise stays as it was. Piled on a rare one, the doses would have no followers."""
    shifted = shift.shifted(given)
    for bound in shift.bounds:
        if equal(given, bound).mean() < _COMMON:
            shifted = np.where(shifted == bound, given, shifted)
    return shifted


def _at_step(
    histories: Histories, rows: Transitions, plans: Plans, regime: int, step: int, state: Values
) -> Assignment:
    schema = histories.schema
    regimes = plans.regimes
    count = len(rows.unit)
    state = {**state, schema.roles.own_name("step"): np.full(count, step + 1.0)}
    values = regimes.at(step, np.full(count, regime), state)
    fixed = ~np.isnan(values)
    values = np.where(fixed, values, rows.given)
    for k, treatment in enumerate(schema.treatments):
        index = -1 if regimes.rule is None else regimes.rule[regime, step, k]
        if index >= 0 and isinstance(shift := regimes.rules[index], Shift):
            values[:, k] = _shifted(shift, values[:, k])
        elif not treatment.levels:
            name = plans.names[plans.plan[regime]]
            _check_doses(treatment, values[fixed[:, k], k], rows.given[:, k], name)
    return Assignment(values, fixed)


def _warn_of_shifts(histories: Histories, plan: object, steps: list[Assignment]) -> None:
    for k, treatment in enumerate(histories.schema.treatments):
        share = max(treatment.never_given(x.values[:, k]).mean() for x in steps)
        if share > _UNKNOWN:
            warn(
                f"the plan {plan!r} shifts {share:.0%} of the doses of {treatment.name!r} to ones "
                "that were never given, so its estimate is extrapolation; use a smaller shift, or "
                "bound it with a range in valid"
            )


def assign(
    histories: Histories, rows: Transitions, plans: Plans
) -> tuple[list[Assignment], np.ndarray]:
    """Gives the distinct assignments, of which the first is the natural course, and the index of
    the one that each plan has at each step, [plans, horizon]."""
    if plans.unit is not None or plans.origin is not None:
        raise InputError(
            "an estimate needs plans that are the same for all units and origins; leave those "
            "columns out of the plan table, and write what depends on the unit as a rule"
        )
    state = histories.snapshot(rows.unit, rows.step, whole=True).values
    distinct = [Assignment(rows.given, np.zeros(rows.given.shape, bool))]
    regimes = np.zeros((len(plans.names), plans.horizon), int)
    for regime, plan in enumerate(plans.plan):
        for step in range(plans.horizon):
            found = _at_step(histories, rows, plans, regime, step, state)
            index = next((k for k, x in enumerate(distinct) if x.same(found)), len(distinct))
            if index == len(distinct):
                distinct.append(found)
            if len(distinct) > limits.ASSIGNMENTS + 1:
                raise InputError(
                    f"the plans' steps treat in over {limits.ASSIGNMENTS} different ways, which is "
                    "the limit of an estimate; give fewer plans at a time"
                )
            regimes[plan, step] = index
        _warn_of_shifts(histories, plans.names[plan], [distinct[k] for k in set(regimes[plan])])
    return distinct, regimes


@dataclass(frozen=True)
class Sample:
    """Says how the units were sampled. Each array has a row for each unit."""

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
        plans = read_plans(options["plans"], schema, histories.timeline, options["horizon"])
        base = 0 if options["baseline"] is None else plans.index_of_baseline(options["baseline"])
        origins = "first" if options["origins"] is None else options["origins"]
        by = options["by"]
        rows = find_transitions(histories, origins, plans.horizon, sample.weights > 0)
        check_size(rows.paths.size * len(plans.names) * len(schema.outcomes))
        _check_endings(histories, rows)
        group, labels = subgroups(histories, rows.unit[rows.origins], rows.step[rows.origins], by)
        if by and (group == len(labels) - 1).all():
            raise InputError(f"{by!r} has no value at any origin, so it makes no subgroups")
        groups = {labels[k]: np.flatnonzero(group == k) for k in np.unique(group)}
        assignments, regimes = assign(histories, rows, plans)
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
