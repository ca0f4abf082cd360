"""All that a model knows of its table: roles, the time step, levels, scaling and encodings."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ctfast.base import limits
from ctfast.base.errors import InputError, listing
from ctfast.nn.columns import Columns
from ctfast.nn.config import Config
from ctfast.nn.encodings import Outcome
from ctfast.nn.features import Feature, Treatment
from ctfast.nn.series import Series, Targets
from ctfast.table import cells
from ctfast.table.binning import binned
from ctfast.table.clock import Clock
from ctfast.table.dicts import frame_of
from ctfast.table.files import History
from ctfast.table.records import Records, Timeline, carried_forward, delayed, place
from ctfast.table.roles import Roles
from ctfast.table.rows import (
    LARGEST_CELL,
    Levels,
    Rows,
    parse_rows,
    read_table,
    set_aside_unseen,
    spell,
)
from ctfast.table.spells import Known, expanded
from ctfast.table.wild import Spread, warn_of_wild

_DOSE_BOUND = 1e6  # in usual doses; far past any real one, and far below overflow in float32


def filled_treatment(
    values: np.ndarray, name: str, levels: Levels, timeline: Timeline, roles: Roles
) -> np.ndarray:
    """Fills the gaps as the user chose. Only the row whose treatment has no step within the table
    may stay empty: a unit's last, or with same-row timing its first."""
    how = roles.missing_treatment
    if how == "previous":
        values = carried_forward(values, timeline.starts)
    elif how == "zero" and name not in levels:
        values = np.nan_to_num(values)
    elif how == "zero" and (zero := cells.zero_level(levels[name])) in levels[name]:
        values = np.nan_to_num(values, nan=levels[name].index(zero))
    missing = np.isnan(values) | ((values == cells.UNSEEN) & (name in levels))
    missing[timeline.starts if roles.same_row else timeline.last] = False
    if missing.any():
        if not np.isnan(values[missing.argmax()]):
            raise InputError(
                f"the treatment {name!r} has a level {timeline.where(int(missing.argmax()))} that "
                f"training did not see; its levels are {listing(levels[name])}"
            )
        remedy = {
            "error": 'fill it in, or fit with missing_treatment="zero" or "previous"',
            "previous": "there is no earlier value to carry forward, so fill it in",
            "zero": 'it has no level "0" or "none", so fill it in',
        }
        raise InputError(
            f"the treatment {name!r} is missing {timeline.where(int(missing.argmax()))} (the cell "
            f"is empty or out of its valid range, or the row is absent); {remedy[how]}"
        )
    return values


def check_treatment(
    treatment: Treatment, values: np.ndarray, column: cells.Column, where: cells.Where
) -> None:
    if treatment.levels:
        bad = values == cells.UNSEEN
    else:
        bad = np.abs(values - treatment.centre) > _DOSE_BOUND * treatment.scale
    if bad.any():
        row = int(bad.argmax())
        known = "that is over a million times its usual dose"
        if treatment.levels:
            known = f"its levels are {listing(treatment.levels)}"
        raise InputError(
            f"the treatment {treatment.name!r} is {spell(list(column)[row])} {where(row)}, "
            f"which training did not see; {known}"
        )


def _inputs(
    features: tuple[Feature, ...], values: dict[str, np.ndarray], starts: np.ndarray, rows: int
) -> np.ndarray:
    # By columns at first: each one written into rows would sweep the whole array through the cache.
    out = np.empty((rows, sum(feature.width for feature in features)), np.float32, order="F")
    column = 0
    for feature in features:
        x = values[feature.name]
        feature.write(out[:, column : column + feature.width], x, carried_forward(x, starts))
        column += feature.width
    return np.ascontiguousarray(out)


@dataclass(frozen=True)
class Schema:
    roles: Roles
    clock: Clock
    treatments: tuple[Treatment, ...]
    outcomes: tuple[Outcome, ...]
    covariates: tuple[Feature, ...]
    static: tuple[Feature, ...]
    spreads: tuple[Spread, ...] | None = None  # before format version 4, none were kept
    dotted: tuple[str, ...] = ()  # the columns in which training had points between thousands

    @cached_property
    def columns(self) -> Columns:
        counter = self.roles.own_name("step")
        return Columns(self.treatments, self.outcomes, self.covariates, self.static, counter)

    @cached_property
    def levels(self) -> Levels:
        features = {f.name: f.levels for f in self.covariates + self.static if f.levels is not None}
        return features | {t.name: t.levels for t in self.treatments if t.levels}

    @cached_property
    def _spreads(self) -> tuple[Spread, ...]:
        """Of the columns of numbers. An older model's are guessed, generously, from its scales."""
        if self.spreads is not None:
            return tuple(spread for spread in self.spreads if spread.name not in self.levels)
        columns = self.treatments + self.covariates + self.static
        scales = [(x.name, x.centre, x.scale) for x in columns if x.name not in self.levels]
        scales += [(y.name, y.encoding.mean, y.encoding.deviation) for y in self.outcomes]
        return tuple(Spread(name, centre, 10 * scale) for name, centre, scale in scales)

    @cached_property
    def outcome_groups(self) -> tuple[int, ...]:
        """For each outcome, 1 if the head gives a logit and 0 if it gives a number."""
        return tuple(outcome.encoding.logits for outcome in self.outcomes)

    @property
    def classes(self) -> tuple[int, ...]:
        """How many levels or dose bins each treatment has."""
        return tuple(treatment.classes for treatment in self.treatments)

    @cached_property
    def spellings(self) -> Levels:
        """The levels as the training table wrote them."""
        columns = self.treatments + self.covariates + self.static
        return {x.name: x.spellings or x.levels for x in columns if x.levels}

    @cached_property
    def final(self) -> list[str]:
        """The outcomes that end a unit's rows, such as death."""
        return [y.name for y in self.outcomes if y.final]

    @property
    def undeclared(self) -> list[str]:
        """The final outcomes that were not named as events, and so are predicted as hazards."""
        return [name for name in self.final if name not in self.roles.events]

    def manner(self, outcome: Outcome) -> str:
        """How it is predicted, in words."""
        if outcome.name in self.roles.events:
            return "an event, predicted as a risk"
        hazard = ", and predicted as a hazard, since nothing follows it"
        return f"encoded as {outcome.encoding.name}" + hazard * (outcome.name in self.final)

    @property
    def looking_back(self) -> tuple[list[int], list[int]]:
        """The treatment and outcome inputs that tell of the step before."""
        treatments = 0 if self.roles.same_row else sum(t.width for t in self.treatments)
        changes = [0 < k < y.encoding.width for y in self.outcomes for k in range(y.width)]
        return list(range(treatments)), np.flatnonzero(changes).tolist()

    def config(self, **sizes: Any) -> Config:
        if (classes := sum(self.classes)) > limits.TREATMENT_CLASSES:
            raise InputError(
                f"the treatments have {classes:,} levels and dose bins in all, and the limit is "
                f"{limits.TREATMENT_CLASSES:,}; merge rare levels"
            )
        return Config(
            treatments=sum(treatment.width for treatment in self.treatments),
            outcomes=sum(outcome.width for outcome in self.outcomes),
            covariates=sum(feature.width for feature in self.covariates),
            static=sum(feature.width for feature in self.static),
            targets=len(self.outcomes),
            treatment_groups=tuple(treatment.logits for treatment in self.treatments),
            **sizes,
        )

    def usual_range(self, name: str) -> tuple[float, float]:
        """Within it, a cell or a level's code brings neither an error nor a warning in `rows`. One
        that must be 0 or 1 may still lie between."""
        if name in self.levels:
            return 0, len(self.levels[name])
        low, high = self.roles.valid.get(name, (None, None))
        ranges = [(-LARGEST_CELL if low is None else low, LARGEST_CELL if high is None else high)]
        ranges += [(-LARGEST_CELL, LARGEST_CELL)]
        ranges += [x.tame for x in self._spreads if x.name == name]
        bounds = ((t.centre, _DOSE_BOUND * t.scale / 2) for t in self.treatments if t.name == name)
        ranges += [(centre - bound, centre + bound) for centre, bound in bounds]
        binary = [y.name for y in self.outcomes if y.encoding.logits]
        ranges += [(0, 1)] * (name in (*binary, *self.roles.endings))
        return max(low for low, _ in ranges), min(high for _, high in ranges)

    def rows(self, table: History, known: Known | None = None) -> Rows:
        """`known` finds the histories that these rows continue, if any."""
        if isinstance(table, list):
            table = frame_of(table, self.roles)
        columns = read_table(table, self.roles, self.levels, set(self.dotted))
        rows = parse_rows(columns, self.roles, self.levels)
        for treatment in self.treatments:
            values = rows.values[treatment.name]
            if (values == cells.UNSEEN).any() and treatment.levels and not self.roles.same_row:
                # What was given after a unit's last row enters no prediction.
                times = pd.Series(rows.times)
                is_last = times == times.groupby(rows.unit).transform("max")
                values = np.where(is_last, np.nan, values)
            check_treatment(treatment, values, rows.columns[treatment.name], rows.where)
        for outcome in self.outcomes:
            values = rows.values[outcome.name]
            if outcome.encoding.logits and (other := np.abs(values * (1 - values)) > 0).any():
                raise InputError(
                    f"the outcome {outcome.name!r} was 0 or 1 in training, but is "
                    f"{values[other.argmax()]:g} {rows.where(int(other.argmax()))}; correct that "
                    "cell"
                )
        set_aside_unseen(rows, self.roles, self.levels)
        warn_of_wild(rows, self.roles, self._spreads)
        if self.roles.stop:
            return expanded(rows, self.roles, self.clock, known)
        return binned(rows, self.roles, self.levels, self.clock)

    def read(self, table: History) -> Records:
        """As the table has them. The methods below take them as steps; see steps.as_steps."""
        return place(self.rows(table), self.roles, self.clock)

    def given(self, records: Records) -> list[np.ndarray]:
        """Each treatment on each row."""
        return [
            filled_treatment(records.values[name], name, self.levels, records.timeline, self.roles)
            for name in self.roles.treatments
        ]

    def before(self, records: Records) -> list[np.ndarray]:
        """Each treatment just before each step. It may be NaN at a unit's first."""
        given = self.given(records)
        starts = records.timeline.starts
        return given if self.roles.same_row else [delayed(x, starts, np.nan) for x in given]

    def treatment_classes(self, values: np.ndarray) -> np.ndarray:
        """The levels or dose bins of [..., treatments] values, with -1 for NaN."""
        labels = [t.labels(values[..., k]) for k, t in enumerate(self.treatments)]
        return np.where(np.isnan(values), -1, np.stack(labels, -1)).astype(np.int16)

    def treatment_inputs(self, values: Iterable[np.ndarray]) -> np.ndarray:
        """The network's inputs, from each treatment's doses or level codes."""
        inputs = [treatment.inputs(x) for treatment, x in zip(self.treatments, values, strict=True)]
        return np.concatenate(inputs, -1, dtype=np.float32)

    def encode(self, records: Records) -> Series:
        starts = records.timeline.starts
        lengths = records.timeline.lengths
        levels = []
        outcomes = []
        for outcome in self.outcomes:
            values = records.values[outcome.name]
            levels.append(level := carried_forward(values, starts))
            outcomes.append(outcome.inputs(level, delayed(level, starts, np.nan), np.isnan(values)))
        treatments = np.nan_to_num(self.treatment_inputs(self.before(records)), copy=False)
        streams = [treatments, np.hstack(outcomes)]
        if self.covariates:
            streams.append(_inputs(self.covariates, records.values, starts, int(lengths.sum())))
        static = _inputs(self.static, records.static, np.arange(len(starts)), len(starts))
        return Series(starts, lengths, tuple(streams), static, np.stack(levels, 1))

    def targets(self, records: Records, series: Series) -> Targets:
        following = (np.roll(x, -1) for x in self.before(records))
        labels = [t.labels(x) for t, x in zip(self.treatments, following, strict=True)]
        outcomes = [
            outcome.encoding.target(np.roll(records.values[outcome.name], -1), level)
            for outcome, level in zip(self.outcomes, series.levels.T, strict=True)
        ]
        return Targets(*(np.stack(x, 1, dtype=np.float32) for x in (labels, outcomes)))


def planned_values(
    schema: Schema, treatment: Treatment, column: cells.Column, where: cells.Where
) -> np.ndarray:
    """The doses or level codes that a plan gives. None may be missing."""
    name = treatment.name
    if treatment.levels:
        values = cells.level_codes(column, name, treatment.levels)
        if values.min(initial=0) >= 0 and name not in schema.roles.valid:  # all are known levels
            return values
    else:
        values = cells.numbers(column, name, where)
    check_treatment(treatment, values, column, where)
    if (missing := np.isnan(values)).any():
        raise InputError(
            f"the treatment {name!r} is missing {where(int(missing.argmax()))}; give it a value"
        )
    if name in schema.roles.valid and (outside := schema.roles.invalid(name, values)).any():
        row = int(outside.argmax())
        raise InputError(
            f"the treatment {name!r} is {values[row]:g} {where(row)}, outside its valid range "
            f"{schema.roles.valid[name]}"
        )
    return values
