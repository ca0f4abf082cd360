"""Holds all that a model knows of its table, and reads tables by it into the engine's arrays."""

import hashlib
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError, listing
from ctfast.data import cells
from ctfast.data.cells import unit_key
from ctfast.data.files import History
from ctfast.data.table.outliers import TrainingRange, warn_of_outliers
from ctfast.data.table.panel import (
    Panel,
    Timeline,
    as_steps,
    censored_steps,
    closing_steps,
    place,
)
from ctfast.data.table.periods import Known, in_periods
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import Levels, ParsedRows, named_rows, parse_rows, read_table, spell
from ctfast.data.time.clock import Clock
from ctfast.engine.nn.batches import carried_forward, delayed
from ctfast.engine.nn.columns import Columns, Treatment
from ctfast.engine.nn.encodings import Outcome
from ctfast.engine.trajectories import Trajectories

_DOSE_BOUND = 1e6  # in usual doses; far past any real one, and far below overflow in float32
_LARGEST = float(np.finfo(np.float32).max)


def filled_treatment(panel: Panel, name: str, roles: Roles, levels: Levels) -> np.ndarray:
    """Fills the gaps as the user chose. Only the row whose treatment has no step within the table
    may stay empty: a unit's last, or with same-row timing its first."""
    values = panel.values[name]
    timeline = panel.timeline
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


def _check_treatment(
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


@dataclass(frozen=True, eq=False, kw_only=True)
class Schema(Columns):
    """Adds to the engine's columns all that is needed to read a table."""

    roles: Roles
    clock: Clock
    spreads: tuple[TrainingRange, ...] | None = None  # before format version 4, none were kept
    dotted: tuple[str, ...] = ()  # the columns in which training had points between thousands

    @property
    def events(self) -> tuple[str, ...]:
        return self.roles.events

    @property
    def counter(self) -> str:
        return self.roles.own_name("step")

    @property
    def same_row(self) -> bool:
        return self.roles.same_row

    @cached_property
    def levels(self) -> Levels:
        features = {f.name: f.levels for f in self.covariates + self.static if f.levels is not None}
        return features | {t.name: t.levels for t in self.treatments if t.levels}

    @cached_property
    def _training_ranges(self) -> tuple[TrainingRange, ...]:
        """Gives the training ranges, without those of columns that turned out to have levels."""
        return tuple(trained for trained in self.spreads or () if trained.name not in self.levels)

    @cached_property
    def spellings(self) -> Levels:
        """Gives each column's levels as the training table wrote them."""
        columns = self.treatments + self.covariates + self.static
        return {x.name: x.spellings or x.levels for x in columns if x.levels}

    @property
    def undeclared(self) -> list[str]:
        """Names the final outcomes that are not declared events, and so are predicted as
        hazards."""
        return [name for name in self.final if name not in self.roles.events]

    def manner(self, outcome: Outcome) -> str:
        """Says in words how an outcome is predicted."""
        if outcome.name in self.roles.events:
            return "an event, predicted as a risk"
        hazard = ", and predicted as a hazard, since nothing follows it" if outcome.final else ""
        return f"encoded as {outcome.encoding.name}{hazard}"

    def usual_range(self, name: str) -> tuple[float, float]:
        """Gives a range in which a cell or a level's code brings neither an error nor a warning in
        `rows`. A cell that must be 0 or 1 may still lie between."""
        if name in self.levels:
            return 0, len(self.levels[name])
        ranges = [self.roles.valid_range(name), (-cells.LARGEST, cells.LARGEST)]
        ranges += [x.usual for x in self._training_ranges if x.name == name]
        bounds = ((t.centre, _DOSE_BOUND * t.scale / 2) for t in self.treatments if t.name == name)
        ranges += [(centre - bound, centre + bound) for centre, bound in bounds]
        binary = [y.name for y in self.outcomes if y.encoding.logits]
        ranges += [(0, 1)] if name in (*binary, *self.roles.endings) else []
        return max(low for low, _ in ranges), min(high for _, high in ranges)

    def rows(self, table: History, known: Known | None = None) -> ParsedRows:
        """Reads, checks and bins a table's rows. `known` finds any histories that they continue."""
        if isinstance(table, list):  # a column that a row leaves out was not measured there
            table = pd.DataFrame(named_rows(table, self.roles.columns), columns=self.roles.columns)
        columns = read_table(table, self.roles, self.levels, set(self.dotted))
        rows = parse_rows(columns, self.roles, self.levels)
        for treatment in self.treatments:
            values = rows.values[treatment.name]
            if (values == cells.UNSEEN).any() and treatment.levels and not self.roles.same_row:
                # What was given after a unit's last row enters no prediction.
                times = pd.Series(rows.times)
                is_last = times == times.groupby(rows.unit).transform("max")
                values = np.where(is_last, np.nan, values)
            _check_treatment(treatment, values, rows.columns[treatment.name], rows.where)
        for outcome in self.outcomes:
            values = rows.values[outcome.name]
            if outcome.encoding.logits and (other := np.abs(values * (1 - values)) > 0).any():
                raise InputError(
                    f"the outcome {outcome.name!r} was 0 or 1 in training, but is "
                    f"{values[other.argmax()]:g} {rows.where(int(other.argmax()))}; correct that "
                    "cell"
                )
        rows.set_aside_unseen()
        warn_of_outliers(rows, self._training_ranges)
        return in_periods(rows, self.clock, known)

    def read(self, table: History) -> Panel:
        """Puts a table's rows on the grid. `as_steps` then turns them into the network's steps."""
        return place(self.rows(table), self.clock)

    def given(self, panel: Panel) -> np.ndarray:
        """Gives the treatments on each row, [steps, treatments], with their gaps filled."""
        roles = self.roles
        filled = [filled_treatment(panel, name, roles, self.levels) for name in roles.treatments]
        return np.stack(filled, 1)


def planned_values(
    schema: Schema, treatment: Treatment, column: cells.Column, where: cells.Where
) -> np.ndarray:
    """Reads the doses or level codes that a plan gives. None may be missing."""
    name = treatment.name
    if treatment.levels:
        values = cells.level_codes(column, name, treatment.levels)
        if values.min(initial=0) >= 0 and name not in schema.roles.valid:  # all are known levels
            return values
    else:
        values = cells.numbers(column, name, where)
    _check_treatment(treatment, values, column, where)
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


def unit_keys(units: pd.Index) -> np.ndarray:
    """Makes random keys from units' names alone, so that a unit's draws depend on no other."""
    return np.array([zlib.crc32(unit_key(unit).encode()) for unit in units.tolist()], np.uint32)


@dataclass(frozen=True, eq=False)
class Histories(Trajectories):
    """Adds to the engine's arrays the units' names and times."""

    schema: Schema
    panel: Panel  # as steps

    @staticmethod
    def of(schema: Schema, steps: Panel) -> "Histories":
        censored = censored_steps(steps, schema.roles)
        closing = closing_steps(steps, schema.roles, schema.final)
        given = schema.given(steps)
        before = given if schema.same_row else delayed(given, steps.timeline.starts, np.nan)
        arrays = before, steps.values, steps.static, censored, closing
        seen = steps.last_seen if schema.events else None
        return Histories(schema, steps.timeline.lengths, *arrays, schema, steps, last_seen=seen)

    @staticmethod
    def whole(schema: Schema, as_given: Panel) -> "Histories":
        return Histories.of(schema, as_steps(as_given, schema.roles))

    @staticmethod
    def through(schema: Schema, as_given: Panel, unit: np.ndarray, step: np.ndarray) -> "Histories":
        """Takes each unit up to its last listed step. The rest is not read, so may have gaps."""
        lengths = np.ones_like(as_given.timeline.lengths)
        np.maximum.at(lengths, unit, step + 1)
        return Histories.of(schema, as_steps(as_given, schema.roles, lengths))

    @property
    def timeline(self) -> Timeline:
        return self.panel.timeline

    @cached_property
    def keys(self) -> np.ndarray:
        return unit_keys(self.panel.timeline.units)

    @cached_property
    def digest(self) -> str:
        """Tells the training table from others, by its lengths and its cells. Those are rounded to
        float32, so that saving the table as text does not change it."""
        digest = hashlib.sha256(self.encoded.lengths.tobytes())
        roles = self.schema.roles
        measured = (self.panel.values[name] for name in (*roles.outcomes, *roles.covariates))
        static = (self.panel.static[name] for name in roles.static)
        for values in (self.before, *measured, *static):
            rounded = values.clip(-_LARGEST, _LARGEST).astype(np.float32) + 0.0  # not -0.0
            digest.update(np.where(np.isnan(rounded), np.inf, rounded).tobytes())
        return f"cells:{digest.hexdigest()}"
