"""Reads a training table with any survey weights, holds a part out, and learns a Schema from it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError, warn
from ctfast.data import cells
from ctfast.data.files import Table, read_columns
from ctfast.data.table.panel import Panel, Timeline, as_steps, closing_steps
from ctfast.data.table.reading import Reading, Spellings, read_panel, trained_treatments
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import (
    Levels,
    is_binary,
    read_table,
    read_units,
    spell,
)
from ctfast.data.table.schema import Histories, Schema
from ctfast.data.time.clock import Clock
from ctfast.engine.nn import encodings
from ctfast.engine.nn.batches import carried_forward, delayed
from ctfast.engine.nn.columns import Feature, Treatment
from ctfast.engine.nn.encodings import Binary, Outcome
from ctfast.engine.train.settings import Settings

_FEW_UNITS = 50
_LONG_UNIT = 100  # steps


def _columns(
    table: Table, roles: Roles, timeline: Timeline, given: tuple[str, ...], *, numeric: bool
) -> tuple[cells.RawColumns, np.ndarray]:
    """Reads the columns that an option names, and gives their cells and the unit of each row."""
    names = tuple(dict.fromkeys((*roles.unit_columns, *given)))
    labels = roles.unit_columns if numeric else names
    columns = read_columns(table, cells.Wanted(names, labels, numeric=given if numeric else ()))
    units, unit = read_units(columns, roles)
    return columns, timeline.find(units)[unit]


def _of_units(values: np.ndarray, unit: np.ndarray, timeline: Timeline, what: str) -> np.ndarray:
    """Gives each unit's one value, which some of its rows may leave empty."""
    by_unit = pd.Series(values).groupby(unit).agg(["min", "max"])
    low, high = by_unit.reindex(range(len(timeline.units))).to_numpy().T
    if (faulty := low != high).any():
        first = faulty.argmax()
        fault = "is empty" if np.isnan(low[first]) else "has several values"
        raise InputError(
            f"{what} {fault} for unit {spell(timeline.units[first])}; give each unit one value"
        )
    return low


def given_weights(table: Table, roles: Roles, timeline: Timeline, name: str) -> np.ndarray:
    """Reads each unit's survey weight."""
    if not isinstance(name, str):
        raise InputError(f"weights must name one column as text, not {type(name).__name__}")
    columns, unit = _columns(table, roles, timeline, (name,), numeric=True)
    values = cells.numbers(columns[name], name, cells.by_position)
    if (bad := (values < 0) | np.isinf(values)).any():
        row = int(bad.argmax())
        raise InputError(
            f"the weight {name!r} is {values[row]:g} {cells.by_position(row)}; a weight must be a "
            "number of at least 0"
        )
    return _of_units(values, unit, timeline, f"the weight {name!r}")


def scaled_weights(weights: np.ndarray, name: str) -> np.ndarray:
    """Scales survey weights to sum to the effective number of units."""
    if not weights.any():
        raise InputError(f"the weight {name!r} is 0 for every unit; give some a weight above 0")
    weights = weights / weights.max()
    return weights * weights.sum() / np.square(weights).sum()


def read_weights(table: Table, roles: Roles, timeline: Timeline, name: str) -> np.ndarray:
    return scaled_weights(given_weights(table, roles, timeline, name), name)


def read_clusters(
    table: Table, roles: Roles, timeline: Timeline, names: tuple[str, ...]
) -> np.ndarray:
    """Reads each unit's cluster. They are numbered from 0, in the order of their first units."""
    columns, unit = _columns(table, roles, timeline, names, numeric=False)
    parts = []
    for name in names:
        codes = cells.level_codes(columns[name], name, tuple(cells.levels_in(columns[name], name)))
        parts.append(_of_units(codes, unit, timeline, f"the cluster {name!r}"))
    return pd.MultiIndex.from_arrays(parts).factorize()[0]


def _needed_labels(
    panel: Panel, given: dict[str, np.ndarray], closing: np.ndarray, roles: Roles, levels: Levels
) -> Iterator[np.ndarray]:
    """Yields what training must see: each treatment's levels, or two of its doses, each event, and
    a value of every other column. Each array gives a step a label, or NaN."""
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


def _first_steps(timeline: Timeline, counts: np.ndarray) -> np.ndarray:
    return np.arange(timeline.lengths.sum()) < np.repeat(timeline.starts + counts, timeline.lengths)


def _hold_out(
    timeline: Timeline, needed: Iterator[np.ndarray], share: float, seed: int
) -> np.ndarray:
    """Decides how many steps each unit keeps for training.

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
    training = _first_steps(timeline, kept)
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
    sample_of: str = ""  # the checksum of a prepared folder, if this is only a sample of that

    @cached_property
    def histories(self) -> Histories:
        return Histories.of(self.schema, self.panel)


@dataclass(frozen=True)
class _ColumnLearner:
    """Learns how each column is encoded, and renumbers its level codes in the panel to match."""

    panel: Panel  # as steps
    roles: Roles
    written: dict[str, Spellings]  # for the categorical columns
    training: np.ndarray  # per step, whether it is for training

    def _narrow(self, name: str, columns: dict[str, np.ndarray], seen: np.ndarray) -> Spellings:
        """Keeps and renumbers the levels whose codes are in `seen`. Others become missing."""
        levels = list(self.written[name].items())
        kept = np.unique(seen[~np.isnan(seen)]).astype(int)
        codes = np.full(len(levels) + 1, np.nan)
        codes[kept] = np.arange(len(kept))
        columns[name] = codes[np.nan_to_num(columns[name], nan=-1).astype(int)]
        return dict(levels[code] for code in kept)

    def feature(self, name: str, columns: dict[str, np.ndarray], used: np.ndarray) -> Feature:
        seen = columns[name][used]
        if np.isnan(seen).all():
            raise InputError(f"the column {name!r} has no valid value in any unit; leave it out")
        if name not in self.written:
            return Feature.number(name, seen, static=name in self.roles.static)
        kept = self._narrow(name, columns, seen)
        flagged = bool(np.isnan(seen).any())
        return Feature(name, flagged, tuple(kept), spellings=tuple(kept.values()))

    def treatment(self, name: str, given: np.ndarray) -> Treatment:
        """Learns a treatment. `given` has it on the next row, where it is trained or validated."""
        values = self.panel.values[name]
        seen = given[self.training & ~np.isnan(given)]
        if not len(seen) or seen.min() == seen.max():
            raise InputError(
                f"the treatment {name!r} never varies, so nothing can be learned about it"
            )
        if name in self.written:
            if self.roles.same_row:  # a first row's level is an input, even if no later row has it
                seen = np.append(seen, values[self.panel.timeline.starts])
            kept = self._narrow(name, self.panel.values, seen)
            return Treatment(name, tuple(kept), spellings=tuple(kept.values()))
        binary = is_binary(values if self.roles.same_row else given)
        return Treatment(name, ("0", "1")) if binary else Treatment.dose(name, seen)

    def _event(self, name: str) -> Outcome:
        values = self.panel.values[name]
        before = delayed(values, self.panel.timeline.starts, np.nan)
        seen = values[self.training & ~np.isnan(before + values)]
        if not seen.any():
            fault = "never happens, so nothing can be learned about it; leave it out"
            if (values == 1).any():
                fault = (
                    "happens only on first rows, which are only history; if it follows the "
                    'treatment on its own row, fit with treatment_timing="within-row"'
                )
            raise InputError(f"the event {name!r} {fault}")
        encoding = Binary.learn(seen, np.zeros_like(seen), seen)
        return Outcome(name, encoding, gaps=False, late=False, nonnegative=True, values=(0.0, 1.0))

    def outcome(self, name: str, encoding: str) -> Outcome:
        if name in self.roles.events:
            return self._event(name)
        values = self.panel.values[name]
        starts = self.panel.timeline.starts
        level = carried_forward(values, starts)
        before = delayed(level, starts, np.nan)
        measured = self.training & ~np.isnan(values)
        if np.count_nonzero(measured) == np.count_nonzero(measured[starts]):
            raise InputError(f"the outcome {name!r} has no valid value after a unit's first row")
        pairs = measured & ~np.isnan(before)
        seen = values[measured]
        sample = seen, before[pairs], values[pairs]
        if is_binary(values) and np.ptp(seen):
            encoding = "binary"
        elif encoding == "auto":
            encoding = encodings.choose_encoding(*sample)
        learned = encodings.ENCODINGS[encoding].learn(*sample)
        gaps = bool(np.isnan(values[self.training]).any())
        late = bool(np.isnan(level[self.training]).any())
        tick = encodings.tick_of(seen, learned.error_scale(np.median(seen)[None])[0])
        nonnegative = bool(seen.min() >= 0)
        negative = bool(seen.max() < 0)
        few = encodings.few_values(seen)
        return Outcome(name, learned, gaps, late, nonnegative, few, tick, negative)


def read_training_table(
    table: Table, roles: Roles, settings: Settings, clock: Clock | None, weights: str | None
) -> TrainingTable:
    """Reads, splits and learns from a table. `clock` is that of a checkpoint, which goes on with
    the grid that it began with. `weights` names a column of survey weights."""
    dotted: set[str] = set()
    reading, panel = read_panel(read_table(table, roles, None, dotted), roles, dotted, clock)
    panel = as_steps(panel, reading.roles)
    data = learn_table(reading, panel, settings)
    if weights is None:
        return data
    return replace(data, weights=read_weights(table, roles, panel.timeline, weights))


def learn_table(
    reading: Reading, panel: Panel, settings: Settings, kept: np.ndarray | None = None
) -> TrainingTable:
    """Learns a schema from a table's steps. It holds some out, unless `kept` says which."""
    roles = reading.roles
    timeline = panel.timeline
    closing = closing_steps(panel, roles, roles.events)
    given = trained_treatments(panel, reading)
    if kept is None:
        needed = _needed_labels(panel, given, closing, roles, reading.levels)
        kept = _hold_out(timeline, needed, settings.validation, settings.seed)
    training = _first_steps(timeline, kept)
    scored = ~training & ~_first_steps(timeline, np.ones_like(kept))
    unmeasured = all(np.isnan(panel.values[name][scored]).all() for name in roles.outcomes)
    if scored.any() and unmeasured:
        warn(
            "the part held out for validation has no measured outcome, so training uses it too "
            "and does not stop early; try another seed or a larger validation"
        )
        kept = timeline.lengths
        training[:] = True

    learn = _ColumnLearner(panel, roles, reading.written, training)
    schema = Schema(
        tuple(learn.treatment(name, given[name]) for name in roles.treatments),
        tuple(learn.outcome(name, settings.encoding) for name in roles.outcomes),
        tuple(learn.feature(name, panel.values, training & ~closing) for name in roles.covariates),
        tuple(learn.feature(name, panel.static, kept > 0) for name in roles.static),
        roles=roles,
        clock=reading.clock,
        spreads=reading.ranges,
        dotted=reading.dotted,
    )
    return TrainingTable(schema, panel, kept)
