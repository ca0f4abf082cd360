"""Reads treatment plans, from a mapping or a table, into the network's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ctfast import limits
from ctfast.errors import InputError, listing, whole
from ctfast.table import cells
from ctfast.table.files import Table, read_columns
from ctfast.table.records import Timeline
from ctfast.table.rows import by_position, read_units, spell
from ctfast.table.schema import Schema, check_treatment
from ctfast.table.times import read_times

PlanSpec: TypeAlias = Mapping[Any, Mapping[str, Any]] | Table


@dataclass(frozen=True)
class Plans:
    """Courses of treatment. Each belongs to a plan, and perhaps to one unit or one origin."""

    names: list
    inputs: np.ndarray  # [courses, horizon, width]
    plan: np.ndarray  # per course, an index into `names`
    unit: np.ndarray | None = None  # per course, an index into the history's units
    origin: np.ndarray | None = None  # per course, a tick

    @property
    def horizon(self) -> int:
        return self.inputs.shape[1]


def _encode(schema: Schema, columns: Mapping[str, cells.Column], where: cells.Where) -> np.ndarray:
    encoded = []
    for treatment in schema.treatments:
        name, column = treatment.name, columns[treatment.name]
        values = (
            cells.level_codes(column, name, treatment.levels)
            if treatment.levels
            else cells.numbers(column, name, where)
        )
        check_treatment(treatment, values, column, where)
        if (missing := np.isnan(values)).any():
            raise InputError(
                f"the treatment {name!r} is missing {where(int(missing.argmax()))}; give it a value"
            )
        if (
            treatment.name in schema.roles.valid
            and (outside := schema.roles.invalid(name, values)).any()
        ):
            row = int(outside.argmax())
            raise InputError(
                f"the treatment {name!r} is {values[row]:g} {where(row)}, outside its valid range "
                f"{schema.roles.valid[name]}"
            )
        encoded.append(values)
    return schema.treatment_inputs(encoded)


def _from_mapping(plans: Mapping, schema: Schema, horizon: int) -> Plans:
    if not plans:
        raise InputError("there are no plans; give at least one")
    names, treatments = list(plans), schema.roles.treatments
    columns: dict[str, list] = {treatment: [] for treatment in treatments}
    for name, plan in plans.items():
        if not isinstance(plan, (dict, Mapping)):
            raise InputError(
                f"the plan {name!r} must map treatments to values, as in "
                f"{{{name!r}: {{{treatments[0]!r}: ...}}}}, not be {plan!r}"
            )
        if plan.keys() != columns.keys():
            unknown = [key for key in plan if key not in columns]
            fault = (
                f"names {unknown[0]!r}"
                if unknown
                else f"lacks {listing(columns.keys() - plan.keys())}"
            )
            raise InputError(
                f"the plan {name!r} {fault}; it must give exactly the treatments "
                f"{listing(treatments)}"
            )
        for treatment, course in plan.items():
            if hasattr(course, "tolist"):
                course = course.tolist()
            if not isinstance(course, (list, tuple, range)):
                course = [course] * horizon
            if len(course) != horizon:
                raise InputError(
                    f"the plan {name!r} gives {treatment!r} {len(course)} values, but the horizon "
                    f"is {horizon}; give one value for each step, or a single value for all"
                )
            columns[treatment] += course
    inputs = _encode(
        schema,
        columns,
        lambda row: f"in the plan {names[row // horizon]!r} at step {row % horizon + 1}",
    )
    return Plans(names, inputs.reshape(len(names), horizon, -1), np.arange(len(names)))


def _from_table(table: Table, schema: Schema, timeline: Timeline, horizon: int) -> Plans:
    roles = schema.roles
    plan, step, origin = (roles.own_name(name) for name in ("plan", "step", "origin"))
    columns = read_columns(
        table,
        (plan, step, *roles.treatments),
        optional=(roles.unit, origin, roles.time),
        labels=(plan, roles.unit, origin, *schema.levels),
    )
    if roles.time in columns and origin not in columns:
        raise InputError(
            f"the plan table has the column {roles.time!r}, which cannot say where a plan starts; "
            f"give that time in a column {origin!r}, or leave {roles.time!r} out to start from "
            "the last row"
        )
    codes, names = cells.distinct(columns[plan], plan)
    if (codes < 0).any():
        raise InputError(
            f"the column {plan!r} is empty {by_position(int(codes.argmin()))}; give every row a "
            "plan"
        )
    keys = {"plan": codes}
    if roles.unit in columns:
        units, unit = read_units(columns[roles.unit], roles.unit)
        if ((found := timeline.find(units)) < 0).any():
            raise InputError(
                f"the plans name the unit {spell(units[found.argmin()])}, which is not in the "
                "history"
            )
        keys["unit"] = found[unit]
    if origin in columns:
        times = read_times(columns[origin], origin, roles.date_format, by_position)
        keys["origin"] = timeline.ticks(times, f"the column {origin!r}")

    def where(row: int) -> str:
        own = (
            f", {name} {spell(columns[name].iloc[row])}"
            for name in (roles.unit, origin)
            if name in columns
        )
        return f"in the plan {names[codes[row]]!r}{''.join(own)}"

    steps = cells.numbers(columns[step], step, where)
    order = np.lexsort((steps, *reversed(keys.values())))
    begins = np.flatnonzero(
        np.any([np.diff(key[order], prepend=key[order[0]] - 1) for key in keys.values()], axis=0)
    )
    sizes = np.diff(begins, append=len(order))
    wrong = (np.repeat(sizes, sizes) != horizon) | (
        steps[order] != np.arange(len(order)) % horizon + 1
    )
    if wrong.any():
        course = np.searchsorted(begins, wrong.argmax(), side="right") - 1
        found_steps = steps[order[begins[course] : begins[course] + sizes[course]]]
        raise InputError(
            f"the steps {where(int(order[begins[course]]))} are "
            f"{listing(int(x) if x.is_integer() else x for x in found_steps.tolist())}, but the "
            f"horizon is {horizon}; give one row for each step from 1 to {horizon}"
        )
    inputs = _encode(schema, columns, lambda row: f"{where(row)} at step {steps[row]:.0f}")
    return Plans(
        names,
        inputs[order].reshape(len(begins), horizon, -1),
        **{k: x[order[begins]] for k, x in keys.items()},
    )


def read_plans(plans: PlanSpec, schema: Schema, timeline: Timeline, horizon: int) -> Plans:
    horizon = whole("horizon", horizon, 1, limits.HORIZON)
    if isinstance(plans, Mapping):
        return _from_mapping(plans, schema, horizon)
    if isinstance(plans, list | tuple) or plans is None:
        raise InputError(
            "plans must map names to plans, as in {'name': {'treatment': value}}, or be a table"
        )
    return _from_table(plans, schema, timeline, horizon)
