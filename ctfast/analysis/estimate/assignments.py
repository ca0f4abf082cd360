"""Applies each step of an estimate's plans to every transition, and refuses what no one follows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ctfast.analysis.estimate.transitions import Transitions
from ctfast.base.errors import InputError, warn
from ctfast.data.plans.plans import Plans
from ctfast.data.plans.rules import NATURAL, Modification, Shift, Values
from ctfast.data.table.schema import Histories
from ctfast.engine.nn.columns import Treatment
from ctfast.engine.nn.regimes import TextRule

KEPT, SET = -1, -2  # what a plan does with a treatment; from 0 on, the branch that shifts it
_COMMON = 0.02  # of the steps must have a dose, for a plan to fix it
_UNKNOWN = 0.02  # of the shifted doses may be ones that were never given
_NEAREST = 0.1  # of the doses stand for one that a policy sets and few steps have exactly
_FEWEST = 10  # steps, for a dose to be called common
_RARER = 20  # times, at most, may a dose be than those that a policy sets to it
_CLOSE = 0.25  # standard deviations, within which a dose is the neighbour of another
_DECIMALS = 9
# Quantiles of the natural doses, to learn whether a history can take a branch.
_TRIED = np.linspace(0, 1, 17)


def equal(given: np.ndarray, planned: np.ndarray | float) -> np.ndarray:
    """Tells which doses match, even where a table kept them in single precision."""
    return np.isclose(given, planned, rtol=1e-6, atol=0)


def _is_followed(treatment: Treatment, given: np.ndarray, value: float) -> bool:
    share = equal(given, value).mean()
    return bool(treatment.levels or share >= _COMMON or (share and treatment.values))


def _spikes(given: np.ndarray) -> np.ndarray:
    """Lists the common doses, but not those that are common only by rounding, as are their
    neighbours."""
    doses, counts = np.unique(given, return_counts=True)
    common = np.flatnonzero(counts >= max(_COMMON * len(given), _FEWEST))
    near = counts @ (np.abs(doses[:, None] - doses[common]) <= _CLOSE * given.std())
    return doses[common[near < 3 * counts[common]]]


def following(treatment: Treatment, given: np.ndarray, value: float) -> np.ndarray:
    """Marks the steps that got a value. For a dose that few got exactly, it marks the nearest on
    both sides of it, but for any spike."""
    if _is_followed(treatment, given, value) or treatment.values:
        return equal(given, value)
    distances = np.where(np.isin(given, _spikes(given)), np.inf, np.abs(given - value))
    to_end = min(value - given.min(), given.max() - value)
    nearest = np.quantile(distances, _NEAREST, method="lower")
    return equal(given, value) | (distances <= min(nearest, to_end, _CLOSE * given.std()))


@dataclass(frozen=True)
class Policy:
    """Applies a modification to the treatment that was given at each transition."""

    rule: Modification
    state: Values
    natural: str  # the name by which a condition reads that treatment
    given: np.ndarray

    @cached_property
    def spikes(self) -> np.ndarray:
        return _spikes(self.given).round(_DECIMALS)

    def apply(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives the new values, and what was done.

        A dose that would pass a bound stops there if that is a common dose, and otherwise stays.
        A spike that is shifted to no other spike has no density ratio, so it counts as set.
        """
        chosen = self.rule.branch.choose({**self.state, self.natural: natural})
        values = natural.copy()
        kinds = np.full(len(values), KEPT, np.int16)
        for index, branch in enumerate(self.rule.branches):
            mine = chosen == index
            if isinstance(branch, Shift):
                shifted = branch.factor * natural + branch.added
                bounded = shifted.clip(*branch.bounds)
                common = [x for x in branch.bounds if equal(self.given, x).mean() >= _COMMON]
                moved = mine & (bounded == shifted) & (shifted != natural)
                kinds[moved] = index
                kinds[moved & self._is_spike(natural) & ~self._is_spike(shifted)] = SET
                kinds[mine & (bounded != shifted) & np.isin(bounded, common)] = SET
                values = np.where(mine & (kinds != KEPT), bounded, values)
            elif not np.isnan(branch):
                kinds[mine] = SET
                values[mine] = branch
        return values, kinds

    def _is_spike(self, doses: np.ndarray) -> np.ndarray:
        return np.isin(doses.round(_DECIMALS), self.spikes)

    def may_set(self, value: float, example: float) -> np.ndarray:
        """Marks the histories at which some natural treatment, such as the example, would be set
        to this value."""
        tried = np.unique([example, *np.quantile(self.given, _TRIED, method="lower")])
        results = (self.apply(np.full_like(self.given, x)) for x in tried)
        return np.any([(kinds == SET) & (values == value) for values, kinds in results], 0)

    def may_shift(self, branch: int) -> np.ndarray:
        """Marks the given doses that this branch could have made of some natural one."""
        shift = self.rule.branches[branch]
        assert isinstance(shift, Shift)
        natural = ((self.given - shift.added) / shift.factor).round(_DECIMALS)
        given = self.given.round(_DECIMALS)
        within = (given.min() <= natural) & (natural <= given.max())
        exists = np.where(self._is_spike(given), np.isin(natural, given), within)
        return exists & (self.apply(natural)[1] == branch)


class Assignment(NamedTuple):
    """Holds one step of a plan, applied to every transition. Arrays are [rows, treatments]."""

    values: np.ndarray  # doses or level codes
    kinds: np.ndarray  # KEPT, SET or the branch of a shift
    policies: dict[int, Policy]  # of the treatments that have one

    def treats_like(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Marks the transitions that it treats in the same way as this one. It also marks those
        whose given treatments could have come of that way, but for any that it sets."""
        same_value = (self.kinds != SET) | (self.values == self.values[row])
        same = (self.kinds == self.kinds[row]) & same_value
        possible = same.copy()
        for k, policy in self.policies.items():
            if self.kinds[row, k] == SET:
                possible[:, k] |= policy.may_set(self.values[row, k], policy.given[row])
            elif self.kinds[row, k] != KEPT:
                possible[:, k] = policy.may_shift(self.kinds[row, k])
        return same.all(1), possible.all(1)


def _check_fixed(treatment: Treatment, dose: float, given: np.ndarray, plan: object) -> None:
    """Refuses a fixed dose that the records seldom have."""
    if not _is_followed(treatment, given, dose):
        name = treatment.name
        raise InputError(
            f"the plan {plan!r} fixes {name!r} at {dose:g}, which {equal(given, dose).mean():.1%} "
            f"of the steps have, so next to no one follows it; use a shift, such as '{name} + "
            f"{treatment.scale / 4:.1g}' or '{name} * 0.8', or cut the dose into levels"
        )


def _check_moved(
    treatment: Treatment, dose: float, moved: np.ndarray, given: np.ndarray, plan: object
) -> None:
    """Refuses to move many natural doses to one that, with its neighbours, next to no step has."""
    if not treatment.levels and _RARER * following(treatment, given, dose).sum() < len(moved):
        raise InputError(
            f"the plan {plan!r} moves {len(moved) / len(given):.0%} of the doses of "
            f"{treatment.name!r}, such as {moved[0]:g}, to {dose:g}, where the records have next "
            f"to none; leave those as they are, as in 'natural if natural = {moved[0]:g} else ...'"
        )


@dataclass(frozen=True)
class Assigner:
    """Finds the distinct ways in which the plans' steps treat."""

    histories: Histories
    plans: Plans

    @cached_property
    def keys(self) -> list[list[tuple]]:
        """Describes each regime's steps, so that equal descriptions treat alike."""
        regimes = self.plans.regimes
        counter = self.histories.schema.counter
        rules = np.full(regimes.values.shape, -1) if regimes.rule is None else regimes.rule
        texts = [x.branch if isinstance(x, Modification) else x for x in regimes.rules]
        timed = [not isinstance(x, TextRule) or x.reads(counter) for x in texts]
        steps = np.array([*timed, False])[rules].any(-1) * np.arange(1, self.plans.horizon + 1)
        keys = np.dstack([np.nan_to_num(regimes.values), rules, steps])
        return [list(map(tuple, x)) for x in keys.tolist()]

    def _at_step(self, rows: Transitions, regime: int, step: int, state: Values) -> Assignment:
        schema = self.histories.schema
        regimes = self.plans.regimes
        plan = self.plans.names[self.plans.plan[regime]]
        natural = schema.roles.own_name(NATURAL)
        state = {**state, schema.counter: np.full(len(rows.unit), step + 1.0)}
        values = regimes.at(step, np.full(len(rows.unit), regime), state)
        kinds = np.where(np.isnan(values), KEPT, SET).astype(np.int16)
        values = np.where(kinds == SET, values, rows.given)
        policies = {}
        for k, (treatment, given) in enumerate(zip(schema.treatments, rows.given.T, strict=True)):
            index = -1 if regimes.rule is None else regimes.rule[regime, step, k]
            if index >= 0 and isinstance(rule := regimes.rules[index], Modification):
                policies[k] = Policy(rule, state, natural, given)
                values[:, k], kinds[:, k] = policies[k].apply(given)
            planned = np.where(kinds[:, k] == SET, values[:, k], np.nan)
            for dose in np.unique(planned[kinds[:, k] == SET]):
                if k in policies:
                    _check_moved(treatment, dose, given[planned == dose], given, plan)
                else:
                    _check_fixed(treatment, dose, given, plan)
        return Assignment(values, kinds, policies)

    def _warn_of_shifts(self, plan: object, steps: list[Assignment]) -> None:
        for k, treatment in enumerate(self.histories.schema.treatments):
            share = max(treatment.never_given(x.values[:, k]).mean() for x in steps)
            if share > _UNKNOWN:
                warn(
                    f"the plan {plan!r} shifts {share:.0%} of the doses of {treatment.name!r} to "
                    "ones that were never given, so its estimate is extrapolation; use a smaller "
                    "shift, or bound it with a range in valid"
                )

    def assign(
        self, rows: Transitions, check_count: Callable[[int], None]
    ) -> tuple[list[Assignment], np.ndarray]:
        """Gives the distinct assignments, of which the first is the natural course, and the index
        of each plan's at each step, [plans, horizon]. `check_count` may refuse so many."""
        plans = self.plans
        state = self.histories.snapshot(rows.unit, rows.step, whole=True).values
        distinct = [Assignment(rows.given, np.full(rows.given.shape, KEPT, np.int16), {})]
        by_content = {distinct[0].values.tobytes() + distinct[0].kinds.tobytes(): 0}
        by_key: dict[tuple, int] = {}
        regimes = np.zeros((len(plans.names), plans.horizon), int)
        for regime, (plan, keys) in enumerate(zip(plans.plan, self.keys, strict=True)):
            for step, key in enumerate(keys):
                if key not in by_key:
                    found = self._at_step(rows, regime, step, state)
                    content = found.values.tobytes() + found.kinds.tobytes()
                    by_key[key] = by_content.setdefault(content, len(distinct))
                    if by_key[key] == len(distinct):
                        distinct.append(found)
                        check_count(len(distinct))
                regimes[plan, step] = by_key[key]
            self._warn_of_shifts(plans.names[plan], [distinct[k] for k in set(regimes[plan])])
        return distinct, regimes
