"""Reads histories up to their origins, in chunks whose memory does not grow with the table."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ctfast.base.hashing import absorb
from ctfast.engine.backends.interface import CACHE_UNIT, Cache, Runner, Start
from ctfast.engine.backends.packing import Packer
from ctfast.engine.nn.batches import EncodedUnits, Windows, ranges

# Floats in the histories that are read at once, and in the branches that advance together. The
# second fits a CPU's last-level cache; a GPU wants more work in each launch.
_HISTORY_FLOATS = 1 << 23
_BRANCH_FLOATS = {"cpu": 1 << 22, "cuda": 1 << 26}
_FEWEST = 32  # queries in a chunk, however long their futures, up to the size of a GPU's chunk
_STRETCH = 4096


@dataclass(frozen=True)
class Snapshot:
    """Holds the values at which the columns of some units or futures stand."""

    values: dict[str, np.ndarray]  # as last measured; treatments as last given
    keys: np.ndarray | None = None  # uint32: with the seed, they settle the random numbers
    inputs: Any = None  # at an origin: EncodedUnits.inputs, straightened, and then any fading sums

    def matrix(self, names: Iterable[str]) -> np.ndarray:
        """Stacks the named columns as [rows, names]."""
        return np.array([self.values[name] for name in names]).T


class Chunk(NamedTuple):
    """Holds queries whose futures advance together."""

    which: np.ndarray  # their indices among all the queries
    starts: dict[Runner, Start]  # for each network
    snapshot: Snapshot


class Source(Protocol):
    """Supplies histories that futures can start from: a table's, or those cached in a state."""

    def chunks(
        self, runners: list[Runner], unit: np.ndarray, step: np.ndarray, floats: int, whole: bool
    ) -> Iterator[Chunk]:
        """Cuts the (unit, step) queries into chunks. One query's futures take that many `floats`.
        Snapshots hold every column if `whole`, and otherwise the outcomes and the step's inputs."""


def origin_keys(unit_keys: np.ndarray, step: np.ndarray) -> np.ndarray:
    return absorb(unit_keys, 0, step.astype(np.uint32))


def prefill_histories(
    runner: Runner, encoded: EncodedUnits, windows: Windows
) -> Iterator[tuple[np.ndarray, Tensor, Cache]]:
    """Reads sequences of similar length together. Yields their indices, Φ and cache."""
    packer = Packer(encoded, runner.backend, runner.device, runner.device.type == "cuda")
    budget = max(_HISTORY_FLOATS // runner.config.cached, 1)
    room = np.maximum(windows.lengths, CACHE_UNIT)
    for batch in runner.backend.bucket(room, len(windows) + 1, budget, seed=0, epoch=0):
        streams = packer.streams(windows[batch], windows.lengths[batch])
        yield batch, *runner.backend.prefill(runner.config, runner.trunk, streams)


def chunk_slices(runner: Runner, count: int, floats: int) -> list[slice]:
    """Groups the queries that advance together. One query's futures take that many floats."""
    size = max(_BRANCH_FLOATS["cpu" if runner.trunk.is_cpu else "cuda"] // floats, 1)
    size = max(size, min(_FEWEST, _BRANCH_FLOATS["cuda"] // floats))
    return [slice(begin, begin + size) for begin in range(0, count, size)]


def origins_in_chunks(
    runner: Runner, encoded: EncodedUnits, unit: np.ndarray, step: np.ndarray, floats: int
) -> Iterator[tuple[np.ndarray, Start]]:
    """Yields the indices of some of the (unit, step) queries, and where they start."""
    # With a context, a long unit is read in stretches, each with the steps that can reach it.
    lookback = runner.config.lookback
    stretch = encoded.starts[unit] + (0 if lookback is None else step // _STRETCH)
    order = np.argsort(encoded.starts[unit] + step, kind="stable")  # an origin's plans side by side
    first = np.flatnonzero(np.diff(stretch[order], prepend=-1))
    counts = np.diff(first, append=len(order))
    earliest = np.minimum.reduceat(step[order], first)
    latest = np.maximum.reduceat(step[order], first)
    lead = earliest if lookback is None else np.minimum(earliest, lookback)
    units = unit[order[first]]
    begin = earliest - lead
    windows = Windows(units, encoded.starts[units] + begin, latest + 1 - begin, lead)

    for batch, phi, cache in prefill_histories(runner, encoded, windows):
        index = order[ranges(first[batch], counts[batch])]
        row = np.repeat(np.arange(len(batch)), counts[batch])
        local = encoded.starts[unit[index]] + step[index] - windows.starts[batch][row]
        for some in chunk_slices(runner, len(index), floats):
            yield index[some], Start(cache, row[some], local[some] + 1, phi[row[some], local[some]])
