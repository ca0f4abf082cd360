"""The histories of a serving state: read once, and then extended row by row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.engine import Engine, send
from ctfast.backends.seam import Branches, Cache, Start
from ctfast.methods.protocol import Snapshot
from ctfast.nn.series import Series
from ctfast.rollout.histories import origin_keys, unit_keys
from ctfast.rollout.origins import Chunk, chunk_slices, reaching, read_histories
from ctfast.table.appending import Ends, continue_with
from ctfast.table.files import Table
from ctfast.table.records import Timeline
from ctfast.table.schema import Schema
from ctfast.table.steps import as_steps


@dataclass(frozen=True)
class Shard:
    """Units of similar length that share one cache. Extending it writes only past `held`, so the
    old shard stays valid whatever happens."""

    units: np.ndarray  # per row of the cache, an index into the state's units
    cache: Cache
    held: np.ndarray  # the steps in the cache
    phi: Tensor  # at the last step

    def start(self, rows: np.ndarray) -> Start:
        # NumPy picks a few rows several times faster.
        if self.phi.is_cpu:
            phi = torch.from_numpy(self.phi.numpy()[rows])
        else:
            phi = self.phi[send(rows, self.phi.device)]
        return Start(self.cache, rows, self.held[rows], phi)

    def copy(self) -> "Shard":
        return replace(self, cache=replace(self.cache, memory=self.cache.memory.clone()))

    def _kept(self, context: int | None) -> np.ndarray:
        return self.held if context is None else np.minimum(self.held, context)

    def _part(self, rows: np.ndarray, steps: int, context: int | None) -> "Shard":
        """Some rows, with room for twice `steps`, and without what the context has left behind."""
        memory = self.cache.memory
        kept = self._kept(context)
        copy = memory.new_zeros(len(rows), memory.shape[1], Cache.capacity(2 * steps))
        for place, row in enumerate(rows.tolist()):
            end = self.held[row]
            copy[place, :, : kept[row]] = memory[row, :, end - kept[row] : end]
        cache = Cache(copy, self.cache.static[rows])
        return Shard(self.units[rows], cache, kept[rows], self.phi[rows])

    def with_room(self, more: np.ndarray, context: int | None) -> list["Shard"]:
        """For `more` steps of each of the state's units. Units that grow apart part company, so
        memory follows their lengths and not the longest."""
        if (self.held + more[self.units]).max() <= self.cache.memory.shape[2]:
            return [self]
        needed = self._kept(context) + more[self.units]
        rows = np.arange(len(self.units))
        shards = []
        while len(rows):
            longest = int(needed[rows].max())
            similar = 4 * needed[rows] >= longest
            shards.append(self._part(rows[similar], longest, context))
            rows = rows[~similar]
        return shards

    def extended(
        self, engine: Engine, series: Series, first: np.ndarray, more: np.ndarray
    ) -> "Shard":
        """By `more` steps of each of the state's units, from row `first` of the series on."""
        first = first[self.units]
        more = more[self.units]
        if not more.any():
            return self
        phi = self.phi.clone()
        context = engine.config.context
        for step in range(more.max()):
            rows = np.flatnonzero(more > step)
            row = engine.tensor(rows)
            seen = engine.tensor(self.held[rows] + step)
            inputs = tuple(engine.tensor(x[first[rows] + step]) for x in series.streams)
            branches = Branches.at(self.cache, row, seen, 1).with_covariates(len(inputs) == 3)
            phi[row] = engine.backend.advance(engine.config, engine.trunk, branches, inputs)
            self.cache.memory[row, :, seen] = branches.own[:, 0]
        shard = replace(self, held=self.held + more, phi=phi)
        if context and shard.held.max() > 4 * context + 16:
            return shard._part(np.arange(len(more)), context, context)
        return shard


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
    inputs: np.ndarray  # of each unit's last step
    shards: list[list[Shard]]  # for each network; all are divided alike

    @staticmethod
    def of(schema: Schema, engines: list[Engine], history: Table) -> "Cached":
        as_given = schema.read(history)
        records = as_steps(as_given, schema.roles, as_given.timeline.lengths)
        series = schema.encode(records)
        units = np.arange(len(series.lengths))
        shards = [_read(engine, series, units, units) for engine in engines]
        inputs = series.inputs(units, series.lengths - 1)
        return Cached(schema, Ends.of(as_given, records, schema), inputs, shards)

    def extended(self, engines: list[Engine], rows: Table) -> "Cached":
        """With later rows of known units, or rows of new ones. This one stays valid."""
        joined = continue_with(self.ends, self.schema.rows(rows, self.timeline), self.schema)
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
        inputs = np.empty((len(more), self.inputs.shape[1]), np.float32)
        inputs[joined.moved] = self.inputs
        grown = np.flatnonzero(~known | (series.lengths > 1))
        inputs[joined.unit[grown]] = series.inputs(grown, series.lengths[grown] - 1)
        return Cached(self.schema, joined.ends, inputs, shards)

    def copy(self) -> "Cached":
        """With caches of its own. Two that shared them could not both be extended."""
        shards = [[shard.copy() for shard in each] for each in self.shards]
        return replace(self, shards=shards)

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
            levels = {x: self.ends.values[x] for x in self.schema.roles.outcomes}
            snapshot = Snapshot(levels, inputs=self.inputs)
        shards, rows = self._places[unit].T
        for index in set(shards.tolist()):
            mine = (shards == index).nonzero()[0]
            for part in chunk_slices(engines[0], len(mine), floats):
                which = mine[part]
                starts = [each[index].start(rows[which]) for each in self.shards]
                yield Chunk(which, starts, snapshot[unit[which]])
