"""Says what a search looks for, and among which treatments."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from ctfast.base import limits
from ctfast.base.errors import InputError, listing, one_of, real
from ctfast.data import cells
from ctfast.data.table.roles import Ranges, checked_range
from ctfast.data.table.schema import Schema, planned_values
from ctfast.engine.nn.columns import Treatment
from ctfast.stored.record import Support


@dataclass(frozen=True)
class Goal:
    """Says how a plan is scored. A lower score is better."""

    signs: np.ndarray  # per outcome: 1 to minimise, -1 to maximise, or 0
    ranges: np.ndarray  # [2, outcomes]: the distance outside counts
    every_step: bool  # whether the score is the mean over the steps, and not the last one's

    @staticmethod
    def of(
        schema: Schema,
        minimise: str | None,
        maximise: str | None,
        within: Ranges | None,
        over: str | None,
    ) -> "Goal":
        names = schema.roles.outcomes
        if sum(x is not None for x in (minimise, maximise, within)) != 1:
            raise InputError("give just one of minimise, maximise and within")
        signs = np.zeros(len(names))
        ranges = np.outer([-np.inf, np.inf], np.ones(len(names)))
        if within is None:
            name = one_of("the outcome", maximise if minimise is None else minimise, names)
            signs[names.index(name)] = -1 if minimise is None else 1
        elif not isinstance(within, Mapping) or not within:
            raise InputError(f"within must map outcomes to ranges, as {{{names[0]!r}: (60, 80)}}")
        for name, bounds in (within or {}).items():
            for end, bound in enumerate(checked_range("within", name, bounds)):
                if bound is not None:
                    ranges[end, names.index(one_of("the outcome", name, names))] = bound
        over = one_of("over", over or ("mean" if within else "last"), ("last", "mean"))
        return Goal(signs, ranges, over == "mean")

    def score(self, outcomes: np.ndarray) -> np.ndarray:
        """Scores one step of each plan, from its [plans, outcomes]."""
        return (outcomes * self.signs + np.abs(outcomes - outcomes.clip(*self.ranges))).sum(-1)


def _by_treatment(option: str, given: Mapping | None, schema: Schema) -> Mapping:
    if not isinstance(given, Mapping | None):
        raise InputError(f"{option} must be a mapping by treatment, not {given!r}")
    for name in given or {}:
        one_of(f"a treatment in {option}", name, schema.roles.treatments)
    return given or {}


def _choices(schema: Schema, treatment: Treatment, given: Any) -> np.ndarray:
    if given is not None:
        several = isinstance(given, Iterable) and not isinstance(given, str)
        listed = list(given) if several else [given]
        if not listed:
            raise InputError(f"choices gives {treatment.name!r} no value")
        return np.unique(planned_values(schema, treatment, listed, lambda row: "in choices"))
    if treatment.levels:
        return np.arange(len(treatment.levels), dtype=float)
    usual = treatment.values or (*[0.0] * treatment.skipped, *treatment.edges)
    if len(usual) < 2:
        raise InputError(f"give the doses of {treatment.name!r} to search in choices")
    return np.array(usual)


def _prices(schema: Schema, treatment: Treatment, values: np.ndarray, cost: Any) -> np.ndarray:
    """Gives the cost of each value. `cost` is a mapping by level, or a number that is paid for each
    unit of a dose, or for any level but none."""
    name = treatment.name
    levels = treatment.levels
    if isinstance(cost, Mapping):
        listed = planned_values(schema, treatment, list(cost), lambda row: "in costs")
        free = cells.level_codes([cells.zero_level(levels)], name, levels) if levels else [0]
        if len(unpriced := np.setdiff1d(values, [*listed, *free])):
            raise InputError(
                f"costs has none for {name!r} = {treatment.spelled(unpriced)[0]}; give it one, or "
                "leave it out of choices"
            )
        return (values[:, None] == listed) @ np.array([real("a cost", x, 0) for x in cost.values()])
    if levels and cells.zero_level(levels) not in levels:
        raise InputError(
            f"none of the levels {listing(levels)} of {name!r} is '0' or 'none'; give each its "
            f"cost, as costs={{{name!r}: {{{levels[0]!r}: 1}}}}"
        )
    amounts = values != levels.index(cells.zero_level(levels)) if levels else np.abs(values)
    return (amounts > 0) * 1.0 if cost is None else amounts * real("a cost", cost, 0)


@dataclass(frozen=True)
class Options:
    """Lists the combinations of treatments that may be given at one step, with their costs."""

    values: np.ndarray  # [options, treatments]
    costs: np.ndarray
    budget: float | None  # without one, costs are added to the score
    support: Support | None  # with one, plans outside it are left out

    @staticmethod
    def of(
        schema: Schema,
        choices: Mapping | None,
        costs: Mapping | None,
        budget: float | None,
        support: Support | None,
    ) -> "Options":
        choices = _by_treatment("choices", choices, schema)
        costs = _by_treatment("costs", costs, schema)
        each = [_choices(schema, t, choices.get(t.name)) for t in schema.treatments]
        if (count := math.prod(map(len, each))) > limits.SEARCH_OPTIONS:
            raise InputError(
                f"the treatments make {count:,} combinations at each step, and the limit is "
                f"{limits.SEARCH_OPTIONS:,}; name fewer values in choices"
            )
        values = np.array(list(product(*each)))
        prices = np.zeros(count)
        for treatment, column in zip(schema.treatments, values.T, strict=True):
            if support and (outside := treatment.never_given(column)).any():
                raise InputError(
                    f"choices gives {treatment.name!r} {column[outside][0]:g}, a dose that "
                    "training never had; leave it out, or search with supported=False"
                )
            if treatment.name in costs or (budget is not None and not costs):
                prices += _prices(schema, treatment, column, costs.get(treatment.name))
        budget = None if budget is None else real("budget", budget, least=0)
        return Options(values, prices, budget, support)
