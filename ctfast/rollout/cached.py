"""The histories of a serving state: read once, and then extended row by row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ctfast.backends.engine import Engine
from ctfast.methods.protocol import Snapshot
from ctfast.nn.series import Series
from ctfast.rollout.histories import origin_keys, unit_keys
from ctfast.rollout.origins import Chunk, chunk_slices, reaching, read_histories
from ctfast.rollout.shard import Shard
from ctfast.table.appending import Ends, continue_with
from ctfast.table.files import Table
from ctfast.table.records import Timeline
from ctfast.table.schema import Schema


def _read(engine: Engine, series: Series, which: np.ndarray, units: np.ndarray) -> list[Shard]:
    """Some units of the series, which are to be these units of the state."""
    last = series.lengths[which] - 1
    sequences = reaching(engine, series, which, last, last)
    shards = []
    for batch, phi, cache in read_histories(engine, series, sequences):
        held = sequences.lengths[batch]
        shards.append(Shard(units[batch], cache, held, phi[np.arange(len(batch)), held - 1]))
    return shards


@dataclass(frozen=True)
class Cached:
    """Only each unit's last step can be an origin. See origins.Source."""

    schema: Schema
    ends: Ends
    shards: list[list[Shard]]  # for each network; all are divided alike

    @staticmethod
    def of(schema: Schema, engines: list[Engine], history: Table) -> "Cached":
        records = schema.read(history)
        series = schema.encode(records)
        units = np.arange(len(series.lengths))
        shards = [_read(engine, series, units, units) for engine in engines]
        return Cached(schema, Ends.of(records, schema), shards)

    def extended(self, engines: list[Engine], rows: Table) -> "Cached":
        """With later rows of known units, or rows of new ones. This one stays valid."""
        joined = continue_with(self.ends, self.schema.rows(rows), self.schema)
        series = self.schema.encode(joined.records)
        known = joined.known
        first, more = np.zeros((2, len(joined.ends.timeline.units)), np.int64)
        first[joined.unit[known]] = series.starts[known] + 1
        more[joined.unit[known]] = series.lengths[known] - 1
        shards = []
        for engine, before in zip(engines, self.shards, strict=True):
            moved = (replace(shard, units=joined.moved[shard.units]) for shard in before)
            parts = (x for shard in moved for x in shard.with_room(more, engine.config.context))
            new = _read(engine, series, np.flatnonzero(~known), joined.unit[~known])
            shards.append([part.extended(engine, series, first, more) for part in parts] + new)
        return Cached(self.schema, joined.ends, shards)

    @property
    def timeline(self) -> Timeline:
        return self.ends.timeline

    @cached_property
    def _places(self) -> np.ndarray:
        """Each unit's shard, and its row there."""
        places = np.empty((len(self.timeline.units), 2), np.int64)
        for index, shard in enumerate(self.shards[0]):
            places[shard.units, 0] = index
            places[shard.units, 1] = np.arange(len(shard.units))
        return places

    @cached_property
    def _keys(self) -> np.ndarray:
        return origin_keys(unit_keys(self.timeline.units), self.timeline.lengths - 1)

    def chunks(
        self, engines: list[Engine], unit: np.ndarray, step: np.ndarray, floats: int, whole: bool
    ) -> Iterator[Chunk]:
        if whole:
            snapshot = Snapshot(self.ends.values | self.ends.before, self._keys)
        else:
            snapshot = Snapshot({x: self.ends.values[x] for x in self.schema.roles.outcomes})
        shards, rows = self._places[unit].T
        for index in set(shards.tolist()):
            mine = (shards == index).nonzero()[0]
            for part in chunk_slices(engines[0], len(mine), floats):
                which = mine[part]
                starts = [each[index].start(rows[which]) for each in self.shards]
                yield Chunk(which, starts, snapshot[unit[which]])
