"""Joins a table's units to the arrays that the engine takes."""

import hashlib
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ctfast.table.cells import unit_key
from ctfast.table.records import Records, Timeline
from ctfast.table.schema import Schema
from ctfast.table.steps import as_steps, censored_steps, closing_steps
from ctfast.trajectories import Trajectories

_LARGEST = float(np.finfo(np.float32).max)


def unit_keys(units: pd.Index) -> np.ndarray:
    """From their names alone, so that a unit's draws do not depend on its company."""
    return np.array([zlib.crc32(unit_key(unit).encode()) for unit in units.tolist()], np.uint32)


@dataclass(frozen=True, eq=False)
class Histories(Trajectories):
    """Adds to the engine's arrays the units' names and times."""

    schema: Schema
    records: Records  # as steps

    @staticmethod
    def of(schema: Schema, steps: Records) -> "Histories":
        censored = censored_steps(steps, schema.roles)
        closing = closing_steps(steps, schema.roles, schema.final)
        arrays = schema.before(steps), steps.values, steps.static, censored, closing
        return Histories(schema, steps.timeline.lengths, *arrays, schema, steps)

    @staticmethod
    def whole(schema: Schema, as_given: Records) -> "Histories":
        return Histories.of(schema, as_steps(as_given, schema.roles))

    @staticmethod
    def through(
        schema: Schema, as_given: Records, unit: np.ndarray, step: np.ndarray
    ) -> "Histories":
        """Each unit up to its last listed step. What follows is not read, and so may have gaps."""
        lengths = np.ones_like(as_given.timeline.lengths)
        np.maximum.at(lengths, unit, step + 1)
        return Histories.of(schema, as_steps(as_given, schema.roles, lengths))

    @property
    def timeline(self) -> Timeline:
        return self.records.timeline

    @cached_property
    def keys(self) -> np.ndarray:
        return unit_keys(self.records.timeline.units)

    @cached_property
    def digest(self) -> str:
        """Tells the training table from others, by its lengths and its cells. Those are rounded to
        float32, so that saving the table as text does not change it."""
        digest = hashlib.sha256(self.series.lengths.tobytes())
        roles = self.schema.roles
        measured = (self.records.values[name] for name in (*roles.outcomes, *roles.covariates))
        static = (self.records.static[name] for name in roles.static)
        for values in (self.before, *measured, *static):
            rounded = values.clip(-_LARGEST, _LARGEST).astype(np.float32) + 0.0  # not -0.0
            digest.update(np.where(np.isnan(rounded), np.inf, rounded).tobytes())
        return f"cells:{digest.hexdigest()}"
