"""Reads histories up to their origins, in chunks whose memory does not grow with the table."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ctfast.backends.engine import Engine
from ctfast.backends.seam import CACHE_UNIT, Cache
from ctfast.nn.series import Packer, Sequences, Series, ranges

# Floats in the histories that are read at once, and in the branches that advance together. The
# second fits a CPU's last-level cache; a GPU wants more work in each launch.
_HISTORY_FLOATS = 1 << 23
_BRANCH_FLOATS = {"cpu": 1 << 22, "cuda": 1 << 26}
_FEWEST = 32  # queries in a chunk, however long their futures, up to the size of a GPU's chunk
_STRETCH = 4096


@dataclass(frozen=True)
class Start:
    """Where some futures begin."""

    cache: Cache
    row: np.ndarray  # of the cache
    seen: np.ndarray  # its steps through the origin
    phi: Tensor  # at the origin

    def __getitem__(self, index: np.ndarray) -> "Start":
        return Start(self.cache, self.row[index], self.seen[index], self.phi[index])


def reaching(
    engine: Engine, series: Series, unit: np.ndarray, first: np.ndarray, last: np.ndarray
) -> Sequences:
    """What must be read of each unit, for its steps from `first` to `last` to be origins."""
    lead = first if engine.config.reach is None else np.minimum(first, engine.config.reach)
    return Sequences(unit, series.starts[unit] + first - lead, last + 1 - first + lead, lead)


def read_histories(
    engine: Engine, series: Series, sequences: Sequences
) -> Iterator[tuple[np.ndarray, Tensor, Cache]]:
    """Reads sequences of similar length together. Yields their indices, Φ and cache."""
    packer = Packer(series, engine.backend, engine.device, engine.device.type == "cuda")
    budget = max(_HISTORY_FLOATS // engine.config.cached, 1)
    room = np.maximum(sequences.lengths, CACHE_UNIT)
    for batch in engine.backend.bucket(room, len(sequences) + 1, budget, 0, 0):
        yield batch, *engine.read(packer.streams(sequences[batch]))


def chunks(engine: Engine, count: int, floats: int) -> list[slice]:
    """Groups of queries that advance together. One query's futures take that many floats."""
    size = max(_BRANCH_FLOATS["cpu" if engine.trunk.is_cpu else "cuda"] // floats, 1)
    size = max(size, min(_FEWEST, _BRANCH_FLOATS["cuda"] // floats))
    return [slice(begin, begin + size) for begin in range(0, count, size)]


def origins_in_chunks(
    engine: Engine, series: Series, unit: np.ndarray, step: np.ndarray, floats: int
) -> Iterator[tuple[np.ndarray, Start]]:
    """Yields the indices of some of the (unit, step) queries, and where they start."""
    # With a context, a long unit is read in stretches, each with the steps that can reach it.
    stretch = series.starts[unit] + (0 if engine.config.reach is None else step // _STRETCH)
    order = np.argsort(series.starts[unit] + step, kind="stable")  # an origin's plans side by side
    first = np.flatnonzero(np.diff(stretch[order], prepend=-1))
    counts = np.diff(first, append=len(order))
    sequences = reaching(
        engine,
        series,
        unit[order[first]],
        np.minimum.reduceat(step[order], first),
        np.maximum.reduceat(step[order], first),
    )

    for batch, phi, cache in read_histories(engine, series, sequences):
        index = order[ranges(first[batch], counts[batch])]
        row = np.repeat(np.arange(len(batch)), counts[batch])
        local = series.starts[unit[index]] + step[index] - sequences.starts[batch][row]
        for some in chunks(engine, len(index), floats):
            rows, steps = row[some], local[some]
            yield index[some], Start(cache, rows, steps + 1, phi[rows, steps])
