"""What the plans would give at each transition."""

from dataclasses import dataclass

import numpy as np

from ctfast.base import limits
from ctfast.base.errors import InputError
from ctfast.base.notices import warn
from ctfast.nn.features import Treatment
from ctfast.population.transitions import Transitions
from ctfast.table.histories import Histories
from ctfast.table.plans import Plans
from ctfast.table.rule_state import Values
from ctfast.table.shifts import Shift

_COMMON = 0.02  # of the steps must have a dose, for a plan to fix it
_UNKNOWN = 0.02  # of the shifted doses may be ones that were never given


@dataclass(frozen=True)
class Assignment:
    """One step of a plan, applied to every transition. Arrays are [rows, treatments]."""

    values: np.ndarray  # doses or level codes
    fixed: np.ndarray  # where they are set; the others are as given, or shifted from that

    def same(self, other: "Assignment") -> bool:
        return np.array_equal(self.values, other.values) and np.array_equal(self.fixed, other.fixed)


def equal(given: np.ndarray, planned: np.ndarray | float) -> np.ndarray:
    """Also where a table kept its doses in single precision."""
    return np.isclose(given, planned, rtol=1e-6, atol=0)


def _check_doses(
    treatment: Treatment, planned: np.ndarray, given: np.ndarray, plan: object
) -> None:
    """Only a dose that the records often have can be followed exactly."""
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
    """A dose that would pass a bound stops there if that is a common dose, and otherwise stays as
    it was. Piled on a rare one, the doses would have no followers."""
    shifted = shift.shifted(given)
    for bound in shift.bounds:
        if equal(given, bound).mean() < _COMMON:
            shifted = np.where(shifted == bound, given, shifted)
    return shifted


def _at_step(
    histories: Histories, rows: Transitions, plans: Plans, course: int, step: int, state: Values
) -> Assignment:
    schema = histories.schema
    courses = plans.courses
    count = len(rows.unit)
    state = {**state, schema.roles.own_name("step"): np.full(count, step + 1.0)}
    values = courses.at(step, np.full(count, course), state)
    fixed = ~np.isnan(values)
    values = np.where(fixed, values, rows.given)
    for k, treatment in enumerate(schema.treatments):
        index = -1 if courses.rule is None else courses.rule[course, step, k]
        if index >= 0 and isinstance(shift := courses.rules[index], Shift):
            values[:, k] = _shifted(shift, values[:, k])
        elif not treatment.levels:
            name = plans.names[plans.plan[course]]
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
    """The distinct assignments, of which the first is the natural course; and [plans, horizon],
    which of them each plan has at each step."""
    if plans.unit is not None or plans.origin is not None:
        raise InputError(
            "an estimate needs plans that are the same for all units and origins; leave those "
            "columns out of the plan table, and write what depends on the unit as a rule"
        )
    state = histories.snapshot(rows.unit, rows.step, whole=True).values
    distinct = [Assignment(rows.given, np.zeros(rows.given.shape, bool))]
    courses = np.zeros((len(plans.names), plans.horizon), int)
    for course, plan in enumerate(plans.plan):
        for step in range(plans.horizon):
            found = _at_step(histories, rows, plans, course, step, state)
            index = next((k for k, x in enumerate(distinct) if x.same(found)), len(distinct))
            if index == len(distinct):
                distinct.append(found)
            if len(distinct) > limits.ASSIGNMENTS + 1:
                raise InputError(
                    f"the plans' steps treat in over {limits.ASSIGNMENTS} different ways, which is "
                    "the limit of an estimate; give fewer plans at a time"
                )
            courses[plan, step] = index
        _warn_of_shifts(histories, plans.names[plan], [distinct[k] for k in set(courses[plan])])
    return distinct, courses
