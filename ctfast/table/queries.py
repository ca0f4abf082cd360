"""What is asked of a model: a unit, an origin and a course of treatment."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ctfast.base import limits
from ctfast.base.errors import InputError
from ctfast.nn.series import ranges
from ctfast.table.plans import Plans
from ctfast.table.records import Timeline
from ctfast.table.roles import Roles
from ctfast.table.rows import spell

Origins = str | Iterable[Any] | None


@dataclass(frozen=True)
class Queries:
    """Each query is a unit, an origin and a course. They are sorted by unit, plan and origin."""

    unit: np.ndarray
    step: np.ndarray  # of the origin, from the unit's first
    course: np.ndarray

    def __getitem__(self, index: np.ndarray) -> "Queries":
        return Queries(self.unit[index], self.step[index], self.course[index])


def check_size(rows: float) -> None:
    if rows > limits.RESULT_ROWS:
        raise InputError(
            f"this asks for {rows:,.0f} predictions and the limit is {limits.RESULT_ROWS:,}; ask "
            "for fewer units, origins, plans or steps at a time"
        )


def _steps_at(
    timeline: Timeline, unit: np.ndarray, ticks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The step at each tick, and whether that unit's history has it."""
    steps, on_grid = timeline.clock.steps(timeline.first[unit], ticks)
    return steps, on_grid & (steps >= 0) & (steps < timeline.lengths[unit])


def _units_at(
    timeline: Timeline, ticks: np.ndarray, name: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every pair of a unit and one of the rising ticks that its history has: unit, step, index."""
    last = timeline.clock.after(timeline.first, timeline.lengths - 1)
    begin = np.searchsorted(ticks, timeline.first - timeline.clock.slack)
    counts = np.searchsorted(ticks, last + timeline.clock.slack, side="right") - begin
    check_size(counts.sum())
    unit = np.repeat(np.arange(len(counts)), counts)
    index = ranges(begin, counts)
    steps, found = _steps_at(timeline, unit, ticks[index])
    if not (used := np.bincount(index[found], minlength=len(ticks))).all():
        time = timeline.clock.times(ticks, timeline.form)[used.argmin()]
        raise InputError(f"{name} has the time {time}, at which no unit's history has a step")
    return unit[found], steps[found], index[found]


def find_origins(
    origins: Origins, timeline: Timeline, roles: Roles
) -> tuple[np.ndarray, np.ndarray]:
    """Each origin's unit and step, in order. A listed time applies to the units that have it."""
    units = np.arange(len(timeline.lengths))
    if origins is None or (isinstance(origins, str) and origins == "last"):
        return units, timeline.lengths - 1
    if isinstance(origins, str) and origins == "first":
        return units, np.zeros_like(units)
    if isinstance(origins, str) and origins == "all":
        return np.repeat(units, timeline.lengths), ranges(0, timeline.lengths)
    listed = list(origins) if isinstance(origins, Iterable) and not isinstance(origins, str) else []
    if not listed:
        raise InputError(
            f"origins must be 'last', 'first', 'all' or a list of times, not {origins!r}"
        )
    column = pd.Series(listed)
    ticks = timeline.read_ticks(column, "origins", roles, lambda row: f"at position {row + 1}")
    return _units_at(timeline, np.unique(ticks), "origins")[:2]


def _dated_queries(plans: Plans, ticks: np.ndarray, timeline: Timeline) -> Queries:
    """The queries of courses that each name their origin."""
    if plans.unit is None:
        distinct, which, counts = np.unique(ticks, return_inverse=True, return_counts=True)
        unit, steps, index = _units_at(timeline, distinct, "the plan table")
        check_size(counts[index].sum() * plans.horizon)
        picks = ranges((np.cumsum(counts) - counts)[index], counts[index])
        courses = np.argsort(which, kind="stable")[picks]
        return Queries(np.repeat(unit, counts[index]), np.repeat(steps, counts[index]), courses)
    steps, found = _steps_at(timeline, plans.unit, ticks)
    if not found.all():
        course = found.argmin()
        raise InputError(
            f"the plan {plans.names[plans.plan[course]]!r} starts at time "
            f"{timeline.clock.times(ticks, timeline.form)[course]} for unit "
            f"{spell(timeline.units[plans.unit[course]])}, whose history has no step there"
        )
    return Queries(plans.unit, steps, np.arange(len(steps)))


def find_queries(plans: Plans, origins: Origins, timeline: Timeline, roles: Roles) -> Queries:
    """Pairs each course with the units and origins that it applies to."""
    for_all = plans.unit is None and plans.origin is None
    if for_all and origins is None:
        count = len(timeline.lengths) * len(plans.plan)
        check_size(count * plans.horizon)
        unit, courses = np.divmod(np.arange(count), len(plans.plan))
        return Queries(unit, timeline.lengths[unit] - 1, courses)
    if plans.origin is not None:
        queries = _dated_queries(plans, plans.origin, timeline)
        if origins is not None:
            unit, step = find_origins(origins, timeline, roles)
            asked = timeline.starts[unit] + step
            queries = queries[np.isin(timeline.starts[queries.unit] + queries.step, asked)]
    else:
        unit, step = find_origins(origins, timeline, roles)
        counts = np.bincount(unit, minlength=len(timeline.lengths))
        courses = np.arange(len(plans.plan))
        owner = plans.unit
        if owner is None:
            check_size(len(unit) * len(courses) * plans.horizon)
            owner = np.repeat(np.flatnonzero(counts), len(courses))
            courses = np.tile(courses, np.count_nonzero(counts))
        check_size(counts[owner].sum() * plans.horizon)
        picks = ranges((np.cumsum(counts) - counts)[owner], counts[owner])
        queries = Queries(unit[picks], step[picks], np.repeat(courses, counts[owner]))
    if not len(queries.unit):
        raise InputError("none of the plans applies at any of these origins")
    if for_all:
        return queries
    return queries[np.lexsort((queries.step, plans.plan[queries.course], queries.unit))]


def baseline_of(
    queries: Queries, plans: Plans, baseline: object, timeline: Timeline
) -> tuple[np.ndarray, np.ndarray]:
    """The queries that are not under the baseline, and for each the baseline's query beside it."""
    base = plans.index_of_baseline(baseline)
    if len(plans.names) == 1:
        raise InputError(f"there is no plan but the baseline {baseline!r} to compare it with")
    is_base = plans.plan[queries.course] == base
    position = timeline.starts[queries.unit] + queries.step
    found = pd.Index(position[is_base]).get_indexer(position[~is_base])
    if (found < 0).any():
        place = timeline.where(int(position[~is_base][found.argmin()]))
        raise InputError(
            f"the baseline {baseline!r} has no course {place}, where another plan has one"
        )
    return np.flatnonzero(~is_base), np.flatnonzero(is_base)[found]
