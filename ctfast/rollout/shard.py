"""Part of a serving state: units of similar length that share one cache."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.engine import Engine
from ctfast.backends.seam import Branches, Cache, Start, cache_capacity
from ctfast.nn.series import Series


@dataclass(frozen=True)
class Shard:
    """Extending one writes only past `held`, so the old shard stays valid whatever happens."""

    units: np.ndarray  # per row of the cache, an index into the state's units
    cache: Cache
    held: np.ndarray  # the steps in the cache
    phi: Tensor  # at the last step

    def start(self, rows: np.ndarray) -> Start:
        phi = self.phi.index_select(0, torch.from_numpy(rows).to(self.phi.device))
        return Start(self.cache, rows, self.held[rows], phi)

    def _kept(self, context: int | None) -> np.ndarray:
        return self.held if context is None else np.minimum(self.held, context)

    def _copy(self, rows: np.ndarray, steps: int, context: int | None) -> "Shard":
        """Some rows, with room for twice `steps`, and without what the context has left behind."""
        memory = self.cache.memory
        kept = self._kept(context)
        copy = memory.new_zeros(len(rows), memory.shape[1], cache_capacity(2 * steps))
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
            shards.append(self._copy(rows[similar], longest, context))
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
            return shard._copy(np.arange(len(more)), context, context)
        return shard
