"""Reads treatment plans, from a mapping or a table, into doses, level codes and rules."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ctfast.base import limits
from ctfast.base.errors import InputError, listing, warn, whole
from ctfast.data import cells
from ctfast.data.cells import Column, Wanted, Where
from ctfast.data.files import Table, read_columns
from ctfast.data.plans.rules import NATURAL, NATURAL_COURSE, read_rule
from ctfast.data.table.panel import Timeline
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import read_units, spell
from ctfast.data.table.schema import Schema, planned_values
from ctfast.engine.nn.columns import Treatment
from ctfast.engine.nn.regimes import Regimes, Rule

PlanSpec: TypeAlias = Mapping[Any, Mapping[str, Any] | str] | Table
IN_PARTS = ContextVar("in parts", default=False)


@dataclass(frozen=True)
class Plans:
    """Holds treatment regimes. Each belongs to a plan, and perhaps to one unit or one origin."""

    names: list
    regimes: Regimes
    plan: np.ndarray  # per regime, an index into `names`
    unit: np.ndarray | None = None  # per regime, an index into the history's units
    origin: np.ndarray | None = None  # per regime, a tick

    @property
    def horizon(self) -> int:
        return self.regimes.values.shape[1]

    def index_of_baseline(self, baseline: object) -> int:
        """Finds the baseline among the plans' names, which are compared as text."""
        names = [str(name) for name in self.names]
        if str(baseline) not in names:
            raise InputError(
                f"the baseline {baseline!r} is not among the plans {listing(self.names)}"
            )
        return names.index(str(baseline))


def _with_rules(
    schema: Schema, treatment: Treatment, column: Column, where: Where, rules: list[Rule]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Gives a column's values, and the indices of its rules if any, which it adds to `rules`."""
    if not cells.is_numeric(column):
        codes, found = cells.distinct(column, treatment.name)
        found.append(None)  # for an empty cell, whose code is -1
        index = np.full(len(found), -1, np.int32)
        for code, row in zip(*np.unique(codes, return_index=True), strict=True):
            if rule := read_rule(found[code], treatment, schema, where(int(row))):
                index[code] = len(rules)
                rules.append(rule)
        if (index >= 0).any():
            fixed = np.flatnonzero(index[codes] < 0)
            rest = [found[code] for code in codes[fixed]]
            values = np.full(len(codes), np.nan)
            values[fixed] = planned_values(schema, treatment, rest, lambda row: where(fixed[row]))
            return values, index[codes]
    return planned_values(schema, treatment, column, where), None


def _encode(
    schema: Schema, columns: Mapping[str, Column], where: Where, horizon: int, order: Any
) -> Regimes:
    rules: list[Rule] = []
    parts = [_with_rules(schema, t, columns[t.name], where, rules) for t in schema.treatments]
    values = np.array([x for x, _ in parts]).T[order].reshape(-1, horizon, len(parts))
    if not rules:
        return Regimes(values)
    rule = np.array([np.full(len(x), -1) if index is None else index for x, index in parts])
    return Regimes(values, rule.T[order].reshape(values.shape), tuple(rules))


@contextmanager
def in_parts(is_part: bool) -> Iterator[None]:
    """Says whether the histories within the block are only one part of a table."""
    token = IN_PARTS.set(is_part)
    try:
        yield
    finally:
        IN_PARTS.reset(token)


def _checked_plan(name: object, plan: object, treatments: tuple[str, ...]) -> Mapping:
    if isinstance(plan, str) and plan.strip().lower() == NATURAL:
        return dict.fromkeys(treatments, NATURAL_COURSE)
    if not isinstance(plan, Mapping):
        raise InputError(
            f"the plan {name!r} must map treatments to values, as in "
            f"{{{name!r}: {{{treatments[0]!r}: ...}}}}, not be {plan!r}"
        )
    unknown = [key for key in plan if key not in treatments]
    lacking = [key for key in treatments if key not in plan]
    if unknown or lacking:
        fault = f"names {unknown[0]!r}" if unknown else f"lacks {listing(lacking)}"
        raise InputError(
            f"the plan {name!r} {fault}; it must give exactly the treatments {listing(treatments)}"
        )
    return plan


def _as_steps(name: object, treatment: str, given: Any, horizon: int) -> Sequence:
    """Gives a treatment's value at each step of a plan. A single value stands for every step."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    steps = given if isinstance(given, (list, tuple, range)) else [given] * horizon
    if len(steps) != horizon:
        raise InputError(
            f"the plan {name!r} gives {treatment!r} {len(steps)} values, but the horizon is "
            f"{horizon}; give one value for each step, or a single value for all"
        )
    return steps


def _from_mapping(plans: Mapping, schema: Schema, horizon: int) -> Plans:
    if not plans:
        raise InputError("there are no plans; give at least one")
    if len(plans) * horizon > limits.PLAN_STEPS:
        raise InputError(
            f"{len(plans):,} plans of {horizon:,} steps pass the limit of {limits.PLAN_STEPS:,} "
            "steps in all; give fewer at a time, or a plan table"
        )
    names = list(plans)
    treatments = schema.roles.treatments
    columns: dict[str, list] = {treatment: [] for treatment in treatments}
    wanted = columns.keys()
    for name, plan in plans.items():
        if type(plan) is not dict or plan.keys() != wanted:
            plan = _checked_plan(name, plan, treatments)
        for treatment, steps in plan.items():
            if type(steps) is not list or len(steps) != horizon:
                steps = _as_steps(name, treatment, steps, horizon)
            columns[treatment] += steps

    def where(row: int) -> str:
        return f"in the plan {names[row // horizon]!r} at step {row % horizon + 1}"

    regimes = _encode(schema, columns, where, horizon, slice(None))
    return Plans(names, regimes, np.arange(len(names)))


def _check_columns(columns: cells.RawColumns, roles: Roles) -> None:
    """Refuses or warns of a plan table's columns that would not do what a user may expect."""
    origin = roles.own_name("origin")
    if roles.time in columns and origin not in columns:
        raise InputError(
            f"the plan table has the column {roles.time!r}, which cannot say where a plan starts; "
            f"give that time in a column {origin!r}, or leave {roles.time!r} out to start from "
            "the last row"
        )
    lacking = [name for name in roles.unit_columns if name not in columns]
    if 0 < len(lacking) < len(roles.unit_columns):
        raise InputError(
            f"a unit is named by {listing(roles.unit_columns)}, but the plan table lacks "
            f"{listing(lacking)}; give all of them, or none"
        )
    # A table with the time is a result, such as a search's, and has its outcomes by right.
    unset = (*roles.covariates, *roles.static, *(() if roles.time in columns else roles.outcomes))
    if ignored := [name for name in unset if name in columns and name not in roles.result_keys]:
        warn(
            f"the plan table has {listing(ignored)}, which a plan cannot set, so that is ignored; "
            "to set a column, fit with it in treatments"
        )


def _from_table(table: Table, schema: Schema, timeline: Timeline | None, horizon: int) -> Plans:
    roles = schema.roles
    plan, step, origin = (roles.own_name(name) for name in ("plan", "step", "origin"))
    others = [name for name in roles.columns if name not in roles.treatments]
    labels = (plan, origin, *others, *schema.levels)
    optional = (origin, *others)
    columns = read_columns(table, Wanted((plan, step, *roles.treatments), labels, optional))
    _check_columns(columns, roles)
    codes, names = cells.distinct(columns[plan], plan)
    if (codes < 0).any():
        place = cells.by_position(int(codes.argmin()))
        raise InputError(f"the column {plan!r} is empty {place}; give every row a plan")
    keys = {"plan": codes}
    if timeline is None:
        if roles.unit_columns[0] in columns or origin in columns:
            raise InputError(
                "these plans must be the same for all units and origins; leave those columns out "
                "of the plan table, and write what depends on the unit as a rule"
            )
    elif roles.unit_columns[0] in columns:
        if IN_PARTS.get():
            raise InputError(
                "plans that name units need all the histories in memory, and this table is read in "
                "parts; give the same plans for all units, or ask about fewer at a time"
            )
        units, unit = read_units(columns, roles)
        if ((found := timeline.find(units)) < 0).any():
            absent = spell(units[found.argmin()])
            raise InputError(f"the plans name the unit {absent}, which is not in the history")
        keys["unit"] = found[unit]
    if timeline and origin in columns:
        keys["origin"] = timeline.read_ticks(columns[origin], origin, roles, cells.by_position)

    def where(row: int) -> str:
        own = [name for name in (*roles.unit_columns, origin) if name in columns]
        details = "".join(f", {name} {spell(columns[name].iloc[row])}" for name in own)
        return f"in the plan {names[codes[row]]!r}{details}"

    steps = cells.numbers(columns[step], step, where)
    order = np.lexsort((steps, *reversed(keys.values())))
    # In that order, a regime begins wherever a key changes.
    changes = [np.diff(key[order], prepend=key[order[0]] - 1) != 0 for key in keys.values()]
    begins = np.flatnonzero(np.any(changes, axis=0))
    sizes = np.diff(begins, append=len(order))
    misnumbered = steps[order] != np.arange(len(order)) % horizon + 1
    if (wrong := misnumbered | np.repeat(sizes != horizon, sizes)).any():
        regime = np.searchsorted(begins, wrong.argmax(), side="right") - 1
        rows = order[begins[regime] :][: sizes[regime]]
        given = listing(int(x) if x.is_integer() else x for x in steps[rows].tolist())
        hint = (
            "" if "unit" in keys else f", and {listing(roles.unit_columns)} if plans differ by unit"
        )
        raise InputError(
            f"the steps {where(int(rows[0]))} are {given}, but the horizon is {horizon}; give one "
            f"row for each step from 1 to {horizon}{hint}"
        )
    regimes = _encode(
        schema, columns, lambda row: f"{where(row)} at step {steps[row]:.0f}", horizon, order
    )
    return Plans(names, regimes, **{k: x[order[begins]] for k, x in keys.items()})


def read_plans(plans: PlanSpec, schema: Schema, timeline: Timeline | None, horizon: int) -> Plans:
    """Reads plans. Only with a history's `timeline` may they differ by unit or origin."""
    horizon = whole("horizon", horizon, 1, limits.HORIZON)
    if isinstance(plans, Mapping):
        return _from_mapping(plans, schema, horizon)
    if isinstance(plans, list | tuple) or plans is None:
        raise InputError(
            "plans must map names to plans, as in {'name': {'treatment': value}}, or be a table"
        )
    return _from_table(plans, schema, timeline, horizon)
