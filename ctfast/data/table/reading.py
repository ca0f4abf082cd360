"""Finds how a training table is read, such as its levels and its grid, and checks its cells."""

from dataclasses import dataclass, replace

import numpy as np

from ctfast.base import limits
from ctfast.base.errors import InputError, listing, warn
from ctfast.data import cells
from ctfast.data.table.outliers import TrainingRange, check_outliers, learn_training_ranges
from ctfast.data.table.panel import Panel, place
from ctfast.data.table.periods import bin_clock, in_periods, learn_spells
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import Levels, ParsedRows, parse_rows
from ctfast.data.table.schema import filled_treatment
from ctfast.data.time.calendars import infer_clock, with_holidays
from ctfast.data.time.clock import Clock
from ctfast.data.time.times import training_date_format
from ctfast.engine.nn.batches import delayed

Spellings = dict[str, str]  # by level, in the order of their codes, how the table writes it


@dataclass(frozen=True)
class Reading:
    """Holds what a table's cells show, before any of it is held out."""

    roles: Roles
    written: dict[str, Spellings]  # for the categorical columns
    clock: Clock
    ranges: tuple[TrainingRange, ...]
    dotted: tuple[str, ...]  # as Schema has them

    @property
    def levels(self) -> Levels:
        return {name: tuple(found) for name, found in self.written.items()}


def check_level_count(name: str, found: Spellings) -> None:
    if len(found) > limits.LEVELS:
        raise InputError(
            f"the column {name!r} has {len(found):,} levels, such as {min(found)!r}, and "
            f"the limit is {limits.LEVELS:,}; merge rare levels, or make it a column of numbers"
        )


def _find_levels(
    columns: cells.RawColumns, roles: Roles, first: Reading | None
) -> dict[str, Spellings]:
    """Finds each categorical column's levels, and their spellings."""
    levels = {}
    for name in first.written if first else roles.inputs:
        if (
            first
            or name in roles.categorical
            or (name != roles.time and cells.holds_levels(columns[name], name))
        ):
            found = cells.levels_in(columns[name], name)
            if name in roles.treatments and roles.missing_treatment == "zero":
                found.setdefault(zero := cells.zero_level(found), zero)
            check_level_count(name, found)
            if name in roles.valid:
                raise InputError(f"valid gives a range for {name!r}, which is categorical")
            if name not in roles.categorical and (strays := cells.stray_words(columns[name], name)):
                warn(
                    f"the column {name!r} is read as categorical for the sake of a few cells "
                    f"({listing(strays, 5)}); correct or empty them, or name it in categorical"
                )
            levels[name] = dict(sorted(found.items()))
    return levels


def _check_blank_events(rows: ParsedRows) -> None:
    """Refuses an event that is never 0, whose blank on a last row could be a 0 or a censoring."""
    for name in rows.roles.events:
        values = rows.values[name]
        if np.isnan(values).any() and not (values == 0).any():
            raise InputError(
                f"the event {name!r} is never 0; write 0 where it did not happen, since a blank on "
                "a unit's last row means that it is not known"
            )


def _learn_clock(rows: ParsedRows) -> Clock:
    """Finds the grid. A calendar of all days has holidays only if absent rows cannot be filled."""
    if rows.roles.every is not None:
        return bin_clock(rows)
    clock = infer_clock(rows.times, rows.unit)
    if clock.kind != "days" or clock.closed or rows.roles.missing_treatment != "error":
        return clock
    return with_holidays(clock, clock.ticks(rows.times, ""), rows.unit)


def read_panel(
    columns: cells.RawColumns,
    roles: Roles,
    dotted: set[str],
    clock: Clock | None = None,
    first: Reading | None = None,
) -> tuple[Reading, Panel]:
    """Checks a training table, and puts its rows on the grid. A later part of a large table is
    read as its `first` was, but has its own levels, and may find further outcomes to recur."""
    if first:
        roles, clock = first.roles, first.clock
    date_format = training_date_format(columns[roles.time], roles.time, roles.date_format)
    roles = replace(roles, date_format=date_format)
    written = _find_levels(columns, roles, first)
    rows = parse_rows(columns, roles, {name: tuple(found) for name, found in written.items()})
    ranges = first.ranges if first else learn_training_ranges(rows)
    check_outliers(rows, ranges)
    clock = clock or _learn_clock(rows)
    _check_blank_events(rows)
    if roles.stop:
        recurrent = {*roles.recurrent, *learn_spells(rows, clock).recurrent}
        roles = replace(roles, recurrent=tuple(x for x in roles.outcomes if x in recurrent))
    rows = in_periods(replace(rows, roles=roles), clock)
    panel = place(rows, clock)
    if panel.timeline.lengths.max() == 1 and not (roles.within_row or first):
        raise InputError(
            "no unit has rows at two times, so there is nothing to learn from; if a row's outcomes "
            'came after its treatment, give treatment_timing="within-row"'
        )
    if 2 * len(rows.unit) < (steps := panel.timeline.lengths.sum()):
        warn(
            f"with a step of {clock}, only {len(rows.unit):,} of {steps:,} steps have a row; if "
            "the times are codes such as 202053, write them as dates, and otherwise consider every"
        )
    return Reading(roles, written, clock, ranges, tuple(sorted(dotted))), panel


def trained_treatments(steps: Panel, reading: Reading) -> dict[str, np.ndarray]:
    """Gives each treatment on the step that it leads to, where it is trained or validated."""
    roles = reading.roles
    given = {}
    for name in roles.treatments:
        filled = filled_treatment(steps, name, roles, reading.levels)
        given[name] = delayed(np.roll(filled, -roles.same_row), steps.timeline.starts, np.nan)
    return given
