"""Reads a training table, holds a part out for validation, and learns a Schema from the rest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ctfast.base import limits
from ctfast.base.errors import InputError, listing, warn
from ctfast.data import cells
from ctfast.data.files import Table
from ctfast.data.table.outliers import learn_training_ranges, warn_of_outliers
from ctfast.data.table.panel import Panel, Timeline, place
from ctfast.data.table.periods import bin_clock, binned, expanded
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import Levels, ParsedRows, parse_rows, read_table
from ctfast.data.table.schema import Histories, Schema, filled_treatment
from ctfast.data.table.steps import as_steps, closing_steps
from ctfast.data.table.survey import read_weights
from ctfast.data.time.calendars import infer_clock
from ctfast.data.time.clock import Clock
from ctfast.data.time.times import training_date_format
from ctfast.engine.nn.batches import carried_forward, delayed
from ctfast.engine.nn.columns import Feature, Treatment
from ctfast.engine.nn.encodings import (
    ENCODINGS,
    Binary,
    Outcome,
    choose_encoding,
    few_values,
    tick_of,
)

_FEW_UNITS = 50
_LONG_UNIT = 100  # steps


def needed_labels(
    panel: Panel,
    given: dict[str, np.ndarray],
    closing: np.ndarray,
    roles: Roles,
    levels: Levels,
) -> Iterator[np.ndarray]:
    """What training must see: each treatment's levels, or two of its doses, each event, and a
    value of every other column. Each array gives a step a label, or NaN."""
    for name, values in given.items():
        yield values if name in levels else np.sign(values - np.nanmin(values))
    for name in roles.outcomes:
        after_first = delayed(np.zeros(len(panel.values[name])), panel.timeline.starts, np.nan)
        yield after_first * panel.values[name]
        if name in roles.events:
            yield after_first + panel.values[name]
    for name in roles.covariates:
        yield np.where(closing | np.isnan(panel.values[name]), np.nan, 0)
    for name in roles.static:
        yield np.where(np.isnan(panel.static[name]), np.nan, 0).repeat(panel.timeline.lengths)


def first_steps(timeline: Timeline, counts: np.ndarray) -> np.ndarray:
    return np.arange(timeline.lengths.sum()) < np.repeat(timeline.starts + counts, timeline.lengths)


def hold_out(
    timeline: Timeline, needed: Iterator[np.ndarray], share: float, seed: int
) -> np.ndarray:
    """How many steps each unit keeps for training.

    Whole units are drawn for validation or, where a few long ones are all there is, their ends.
    Then any unit is given back without which training would lack a label.
    """
    lengths = timeline.lengths
    usable = np.flatnonzero(lengths > 1)
    if len(usable) == 1 or (len(usable) < _FEW_UNITS and lengths[usable].mean() >= _LONG_UNIT):
        kept = np.maximum(lengths - (share * lengths).astype(np.int64), np.minimum(lengths, 2))
    else:
        count = min(int(np.ceil(share * len(usable))), len(usable) - 1)
        kept = lengths.copy()
        kept[np.random.default_rng(seed).permutation(usable)[:count]] = 0
    training = first_steps(timeline, kept)
    for labels in needed:
        known = ~np.isnan(labels)
        if not (labels > 0).any() and (known & training).any():  # its one label is in training
            continue
        codes = labels[known].astype(np.int16)
        everywhere = np.bincount(codes)
        in_training = np.bincount(codes[training[known]], minlength=len(everywhere))
        for label in np.flatnonzero((everywhere > 0) & (in_training == 0)):
            unit = np.searchsorted(timeline.starts, np.argmax(labels == label), side="right") - 1
            kept[unit] = lengths[unit]
            training[timeline.starts[unit] :][: lengths[unit]] = True
    return kept


@dataclass(frozen=True)
class TrainingTable:
    schema: Schema
    panel: Panel  # as steps
    kept: np.ndarray  # per unit, how many of its first steps are for training; the rest validate
    weights: np.ndarray | None = None  # per unit, from a survey

    @cached_property
    def histories(self) -> Histories:
        return Histories.of(self.schema, self.panel)


def _find_levels(columns: cells.RawColumns, roles: Roles) -> dict[str, dict[str, str]]:
    """Each categorical column's levels, and their spellings."""
    levels = {}
    for name in roles.inputs:
        if name in roles.categorical or cells.holds_levels(columns[name], name):
            found = cells.levels_in(columns[name], name)
            if name in roles.treatments and roles.missing_treatment == "zero":
                found.setdefault(zero := cells.zero_level(found), zero)
            if len(found) > limits.LEVELS:
                raise InputError(
                    f"the column {name!r} has {len(found):,} levels, such as {min(found)!r}, and "
                    f"the limit is {limits.LEVELS:,}; merge rare levels, or make it a column of "
                    "numbers"
                )
            if name in roles.valid:
                raise InputError(f"valid gives a range for {name!r}, which is categorical")
            if name not in roles.categorical and (strays := cells.stray_words(columns[name], name)):
                warn(
                    f"the column {name!r} is read as categorical for the sake of a few cells "
                    f"({listing(strays, 5)}); correct or empty them, or name it in categorical"
                )
            levels[name] = found
    return levels


def _narrow(
    values: np.ndarray, seen: np.ndarray, levels: tuple[str, ...]
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Keeps the levels whose codes are in `seen`, and numbers them again. Others become missing."""
    kept = np.unique(seen[~np.isnan(seen)]).astype(int)
    codes = np.full(len(levels) + 1, np.nan)
    codes[kept] = np.arange(len(kept))
    return codes[np.nan_to_num(values, nan=-1).astype(int)], tuple(levels[code] for code in kept)


def _feature(
    name: str, columns: dict[str, np.ndarray], training: np.ndarray, levels: Levels, *, static: bool
) -> Feature:
    seen = columns[name][training]
    if np.isnan(seen).all():
        raise InputError(f"the column {name!r} has no valid value in any unit; leave it out")
    if name not in levels:
        return Feature.number(name, seen, static=static)
    columns[name], kept = _narrow(columns[name], seen, levels[name])
    return Feature(name, bool(np.isnan(seen).any()), kept)


def _treatment(
    name: str,
    panel: Panel,
    given: np.ndarray,
    training: np.ndarray,
    levels: Levels,
    same_row: bool,
) -> Treatment:
    """`given` holds each treatment on the next row, where it is trained or validated."""
    seen = given[training & ~np.isnan(given)]
    if seen.min() == seen.max():
        raise InputError(f"the treatment {name!r} never varies, so nothing can be learned about it")
    if name in levels:
        if same_row:  # a first row's level is an input, even if no later row has it
            seen = np.append(seen, panel.values[name][panel.timeline.starts])
        panel.values[name], kept = _narrow(panel.values[name], seen, levels[name])
        return Treatment(name, kept)
    binary = _is_binary(panel.values[name] if same_row else given)
    return Treatment(name, ("0", "1")) if binary else Treatment.dose(name, seen)


def _is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())


def _event(name: str, panel: Panel, training: np.ndarray) -> Outcome:
    values = panel.values[name]
    seen = values[training & ~np.isnan(delayed(values, panel.timeline.starts, np.nan) + values)]
    if not seen.any():
        fault = "never happens, so nothing can be learned about it; leave it out"
        if (values == 1).any():
            fault = (
                "happens only on first rows, which are only history; if it follows the treatment "
                'on its own row, fit with treatment_timing="within-row"'
            )
        raise InputError(f"the event {name!r} {fault}")
    encoding = Binary.learn(seen, np.zeros_like(seen), seen)
    return Outcome(name, encoding, gaps=False, late=False, nonnegative=True, values=(0.0, 1.0))


def _check_blank_events(rows: ParsedRows, roles: Roles) -> None:
    """Where only the events are marked, a blank on a last row could be a 0 or a censoring."""
    for name in roles.events:
        values = rows.values[name]
        if np.isnan(values).any() and not (values == 0).any():
            raise InputError(
                f"the event {name!r} is never 0; write 0 where it did not happen, since a blank on "
                "a unit's last row means that it is not known"
            )


def _outcome(name: str, panel: Panel, training: np.ndarray, encoding: str) -> Outcome:
    values = panel.values[name]
    starts = panel.timeline.starts
    level = carried_forward(values, starts)
    before = delayed(level, starts, np.nan)
    measured = training & ~np.isnan(values)
    if np.count_nonzero(measured) == np.count_nonzero(measured[starts]):
        raise InputError(f"the outcome {name!r} has no valid value after a unit's first row")
    pairs = measured & ~np.isnan(before)
    seen = values[measured]
    sample = seen, before[pairs], values[pairs]
    if _is_binary(values) and np.ptp(seen):
        encoding = "binary"
    learned = ENCODINGS[choose_encoding(*sample) if encoding == "auto" else encoding].learn(*sample)
    gaps = bool(np.isnan(values[training]).any())
    late = bool(np.isnan(level[training]).any())
    tick = tick_of(seen, learned.error_scale(np.median(seen)[None])[0])
    nonnegative = bool(seen.min() >= 0)
    negative = bool(seen.max() < 0)
    return Outcome(name, learned, gaps, late, nonnegative, few_values(seen), tick, negative)


def read_training_table(
    table: Table,
    roles: Roles,
    encoding: str,
    validation: float,
    seed: int,
    clock: Clock | None = None,
    weights: str | None = None,
) -> TrainingTable:
    """`clock` is that of a checkpoint, which goes on with the grid that it began with.
    `weights` names a column of survey weights."""
    dotted: set[str] = set()
    columns = read_table(table, roles, roles.categorical, dotted, roles.inputs)
    date_format = training_date_format(columns[roles.time], roles.time, roles.date_format)
    roles = replace(roles, date_format=date_format)
    written = _find_levels(columns, roles)
    levels = {name: tuple(sorted(found)) for name, found in written.items()}
    rows = parse_rows(columns, roles, levels)
    spreads = learn_training_ranges(
        rows, roles, [name for name in roles.variables if name not in levels]
    )
    warn_of_outliers(rows, roles, spreads)
    if clock is None:
        clock = (
            infer_clock(rows.times, rows.unit) if roles.every is None else bin_clock(rows, roles)
        )
    _check_blank_events(rows, roles)
    rows = expanded(rows, roles, clock) if roles.stop else binned(rows, roles, levels, clock)
    panel = place(rows, roles, clock)
    timeline = panel.timeline
    clock = timeline.clock  # with the table's holidays
    if 2 * len(rows.unit) < (steps := timeline.lengths.sum()):
        warn(
            f"with a step of {clock}, only {len(rows.unit):,} of {steps:,} steps have a row; if "
            "the times are codes such as 202053, write them as dates, and otherwise consider every"
        )
    del columns, rows
    panel = as_steps(panel, roles)
    timeline = panel.timeline
    closing = closing_steps(panel, roles, roles.events)

    given = {}
    for name in roles.treatments:
        filled = filled_treatment(panel.values[name], name, levels, timeline, roles)
        given[name] = delayed(np.roll(filled, -roles.same_row), timeline.starts, np.nan)
    kept = hold_out(timeline, needed_labels(panel, given, closing, roles, levels), validation, seed)
    training = first_steps(timeline, kept)
    scored = ~training & ~first_steps(timeline, np.ones_like(kept))
    unmeasured = all(np.isnan(panel.values[name][scored]).all() for name in roles.outcomes)
    if scored.any() and unmeasured:
        warn(
            "the part held out for validation has no measured outcome, so training uses it too "
            "and does not stop early; try another seed or a larger validation"
        )
        kept = timeline.lengths
        training[:] = True

    def spelled(column: Any) -> Any:
        found = written.get(column.name)
        return replace(column, spellings=tuple(map(found.get, column.levels))) if found else column

    treatments = tuple(
        spelled(_treatment(name, panel, given[name], training, levels, roles.same_row))
        for name in roles.treatments
    )
    outcomes = tuple(
        _event(name, panel, training)
        if name in roles.events
        else _outcome(name, panel, training, encoding)
        for name in roles.outcomes
    )
    covariates = tuple(
        spelled(_feature(name, panel.values, training & ~closing, levels, static=False))
        for name in roles.covariates
    )
    static = tuple(
        spelled(_feature(name, panel.static, training[timeline.starts], levels, static=True))
        for name in roles.static
    )
    known: dict[str, Any] = {"spreads": spreads, "dotted": tuple(sorted(dotted))}
    schema = Schema(treatments, outcomes, covariates, static, roles=roles, clock=clock, **known)
    survey = None if weights is None else read_weights(table, roles, timeline, weights)
    return TrainingTable(schema, panel, kept, survey)
