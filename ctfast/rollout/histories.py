"""Encoded units, and what is known of them at an origin."""

import hashlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ctfast.artifact.record import HeldOut
from ctfast.backends.engine import Engine
from ctfast.base.hashing import absorb
from ctfast.methods.protocol import Snapshot
from ctfast.nn.memory import memory_of
from ctfast.nn.series import Series, ranges
from ctfast.rollout.origins import Chunk, origins_in_chunks
from ctfast.table.cells import unit_key
from ctfast.table.records import Records, Timeline, carried_forward
from ctfast.table.schema import Schema
from ctfast.table.steps import as_steps, closing_steps

_OF_CELLS = "cells:"
_LARGEST = float(np.finfo(np.float32).max)


def unit_keys(units: pd.Index) -> np.ndarray:
    """From their names alone, so that a unit's draws do not depend on its company."""
    return np.array([zlib.crc32(unit_key(unit).encode()) for unit in units.tolist()], np.uint32)


def origin_keys(units: np.ndarray, step: np.ndarray) -> np.ndarray:
    return absorb(units, 0, step.astype(np.uint32))


@dataclass(frozen=True)
class Histories:
    """A table's units, as read and as encoded. See origins.Source."""

    schema: Schema
    records: Records  # as steps
    series: Series

    @staticmethod
    def of(schema: Schema, records: Records) -> "Histories":
        return Histories(schema, records, schema.encode(records))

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
    def before(self) -> np.ndarray:
        """[steps, treatments]: what was given just before each step."""
        return np.stack(self.schema.before(self.records), 1)

    @cached_property
    def classes(self) -> np.ndarray:
        """The same as levels or bins, with -1 where it is not known."""
        return self.schema.treatment_classes(self.before)

    @cached_property
    def closing(self) -> np.ndarray:
        """The steps from which no future goes on."""
        return closing_steps(self.records, self.schema.roles, self.schema.final)

    @cached_property
    def _covariates(self) -> dict[str, np.ndarray]:
        names = self.schema.roles.covariates
        return {x: carried_forward(self.records.values[x], self.series.starts) for x in names}

    @cached_property
    def _keys(self) -> np.ndarray:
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
        return f"{_OF_CELLS}{digest.hexdigest()}"

    def _has_older_digest(self, held_out: HeldOut) -> bool:
        """Before format version 4 it held only the lengths, and where outcomes rose. The means
        that the encodings learned tell tables apart that share those."""
        series = self.series
        rises = np.packbits(np.diff(series.levels, axis=0) > 0)
        digest = hashlib.sha256(series.lengths.tobytes() + rises.tobytes())
        if digest.hexdigest() != held_out.digest:
            return False
        trained = ranges(series.starts, np.minimum(held_out.kept, series.lengths))
        for outcome in self.schema.outcomes:
            values = self.records.values[outcome.name][trained]
            encoding = outcome.encoding
            errors = values[~np.isnan(values)] - encoding.mean
            if not encoding.logits and abs(errors.sum()) > 1e-6 * encoding.deviation * len(errors):
                return False
        return True

    def kept(self, held_out: HeldOut | None) -> np.ndarray | None:
        """If these are the training units, how many steps of each were trained on."""
        if not held_out or len(held_out.kept) != len(self.series.lengths):
            return None
        if held_out.digest.startswith(_OF_CELLS):
            return held_out.kept if held_out.digest == self.digest else None
        return held_out.kept if self._has_older_digest(held_out) else None

    def chunks(
        self, engines: list[Engine], unit: np.ndarray, step: np.ndarray, floats: int, whole: bool
    ) -> Iterator[Chunk]:
        memory = memory_of(self.schema.columns, engines[0].config)
        rows, origin = np.unique(self.series.starts[unit] + step, return_inverse=True)
        sums = memory.at(self.series, rows)
        readers = (origins_in_chunks(x, self.series, unit, step, floats) for x in engines)
        for read in zip(*readers, strict=True):
            which, _ = read[0]
            starts = [start for _, start in read]
            snapshot = self.snapshot(unit[which], step[which], whole=whole)
            if snapshot.inputs is not None:
                inputs = memory.straighten(np.hstack([snapshot.inputs, sums[origin[which]]]))
                snapshot = replace(snapshot, inputs=inputs)
            yield Chunk(which, starts, snapshot)

    def snapshot(self, unit: np.ndarray, step: np.ndarray, *, whole: bool) -> Snapshot:
        """Of every column if `whole`, and otherwise of the outcomes and the step's inputs."""
        rows = self.series.starts[unit] + step
        roles = self.schema.roles
        values = dict(zip(roles.outcomes, self.series.levels[rows].T, strict=True))
        if not whole:
            return Snapshot(values, inputs=self.series.inputs(unit, step))
        values |= zip(roles.treatments, self.before[rows].T, strict=True)
        values |= {name: x[rows] for name, x in self._covariates.items()}
        values |= {name: x[unit] for name, x in self.records.static.items()}
        return Snapshot(values, origin_keys(self._keys[unit], step))

    def ahead(self, unit: np.ndarray, step: np.ndarray, horizon: int) -> tuple[np.ndarray, ...]:
        """[origins, horizon]: the later rows, up to a unit's last, and whether each exists."""
        steps = step[:, None] + np.arange(1, horizon + 1)
        last = self.series.lengths[unit, None] - 1
        return self.series.starts[unit, None] + np.minimum(steps, last), steps <= last
