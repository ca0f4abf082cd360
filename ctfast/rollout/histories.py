"""Encoded units, and what is known of them at an origin."""

import hashlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ctfast.base.hashing import absorb
from ctfast.nn.series import Series
from ctfast.table.cells import unit_key
from ctfast.table.plans import Courses
from ctfast.table.records import Records, carried_forward
from ctfast.table.schema import Schema


@dataclass(frozen=True)
class Present:
    """Some units, each at an origin."""

    values: dict[str, np.ndarray]  # as last measured; treatments as last given
    keys: np.ndarray | None = None  # uint32: with the seed, they settle the random numbers

    def __getitem__(self, index: np.ndarray | slice) -> "Present":
        keys = None if self.keys is None else self.keys[index]
        return Present({name: x[index] for name, x in self.values.items()}, keys)


def unit_keys(units: pd.Index) -> np.ndarray:
    """From their names alone, so that a unit's draws do not depend on its company."""
    return np.array([zlib.crc32(unit_key(unit).encode()) for unit in units.tolist()], np.uint32)


def origin_keys(units: np.ndarray, step: np.ndarray) -> np.ndarray:
    return absorb(units, 0, step.astype(np.uint32))


@dataclass(frozen=True)
class Histories:
    schema: Schema
    records: Records
    series: Series

    @staticmethod
    def of(schema: Schema, records: Records) -> "Histories":
        return Histories(schema, records, schema.encode(records))

    @staticmethod
    def through(
        schema: Schema, records: Records, unit: np.ndarray, step: np.ndarray
    ) -> "Histories":
        """Each unit up to its last listed step. What follows is not read, and so may have gaps."""
        lengths = np.ones_like(records.timeline.lengths)
        np.maximum.at(lengths, unit, step + 1)
        return Histories.of(schema, records.head(np.minimum(lengths, records.timeline.lengths)))

    @cached_property
    def before(self) -> np.ndarray:
        """[steps, treatments]: what was given just before each step."""
        return np.stack(self.schema.before(self.records), 1)

    @cached_property
    def classes(self) -> np.ndarray:
        """The same as levels or bins, with -1 where it is not known."""
        return treatment_classes(self.schema, self.before)

    @cached_property
    def _covariates(self) -> dict[str, np.ndarray]:
        names, starts = self.schema.roles.covariates, self.series.starts
        return {name: carried_forward(self.records.values[name], starts) for name in names}

    @cached_property
    def _keys(self) -> np.ndarray:
        return unit_keys(self.records.timeline.units)

    @cached_property
    def digest(self) -> str:
        """Tells the training table from others, by its lengths and the rises of its outcomes."""
        rises = np.packbits(np.diff(self.series.levels, axis=0) > 0)
        return hashlib.sha256(self.series.lengths.tobytes() + rises.tobytes()).hexdigest()

    def present(self, unit: np.ndarray, step: np.ndarray, *, whole: bool) -> Present:
        """Only the outcomes, unless `whole`."""
        rows, roles = self.series.starts[unit] + step, self.schema.roles
        values = dict(zip(roles.outcomes, self.series.levels[rows].T, strict=True))
        if not whole:
            return Present(values)
        values |= zip(roles.treatments, self.before[rows].T, strict=True)
        values |= {name: x[rows] for name, x in self._covariates.items()}
        values |= {name: x[unit] for name, x in self.records.static.items()}
        return Present(values, origin_keys(self._keys[unit], step))

    def ahead(self, unit: np.ndarray, step: np.ndarray, horizon: int) -> tuple[np.ndarray, ...]:
        """[origins, horizon]: the later rows, up to a unit's last, and whether each exists."""
        steps, last = step[:, None] + np.arange(1, horizon + 1), self.series.lengths[unit, None] - 1
        return self.series.starts[unit, None] + np.minimum(steps, last), steps <= last

    def given(self, unit: np.ndarray, step: np.ndarray, horizon: int) -> Courses:
        return Courses(self.before[self.ahead(unit, step, horizon)[0]])

    def measured(self, names: Iterable[str], rows: np.ndarray) -> np.ndarray:
        return np.stack([self.records.values[name][rows] for name in names], -1)


def treatment_classes(schema: Schema, values: np.ndarray) -> np.ndarray:
    """Of doses or level codes, [..., treatments]. NaN becomes -1."""
    labels = [t.labels(values[..., k]) for k, t in enumerate(schema.treatments)]
    return np.where(np.isnan(values), -1, np.stack(labels, -1)).astype(np.int16)
