"""Runs rollouts over encoded units, in chunks whose memory does not grow with the table."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.seam import CACHE_UNIT, Cache
from ctfast.rollout import Decode, Engine
from ctfast.series import Packer, Sequences, Series, ranges

# Floats in the histories that are read at once, and in the branches that advance together. The
# second fits a CPU's last-level cache; a GPU wants more work in each launch.
_HISTORY_FLOATS = 1 << 23
_BRANCH_FLOATS = {"cpu": 1 << 22, "cuda": 1 << 26}


def read_histories(
    engine: Engine, series: Series, sequences: Sequences
) -> Iterator[tuple[np.ndarray, Tensor, Cache]]:
    """Reads sequences of similar length together. Yields their indices, Φ and cache."""
    packer = Packer(series, engine.backend, engine.device, engine.device.type == "cuda")
    budget = max(_HISTORY_FLOATS // engine.config.cached, 1)
    room = np.maximum(sequences.lengths, CACHE_UNIT)
    for batch in engine.backend.bucket(room, len(sequences) + 1, budget, 0, 0):
        yield batch, *engine.read(packer.streams(sequences[batch]))


def chunks(engine: Engine, count: int, horizon: int) -> list[slice]:
    """Divides branches into groups that advance together."""
    size = max(_BRANCH_FLOATS[engine.device.type] // (horizon * engine.config.cached), 64)
    return [slice(begin, begin + size) for begin in range(0, count, size)]


@torch.inference_mode()
def forecast(
    engine: Engine,
    decode: Decode,
    series: Series,
    unit: np.ndarray,
    step: np.ndarray,
    horizon: int,
    plans: Callable[[np.ndarray], np.ndarray],
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rolls out from each (unit, step), given by unit. Yields some queries' indices and answers.

    plans(indices) gives those queries' treatments, [queries, horizon, width].
    """
    units, first, counts = np.unique(unit, return_index=True, return_counts=True)
    end = np.maximum.reduceat(step, first) + 1
    begin = np.zeros_like(end)
    if engine.config.context:
        # Each block looks back context - 1 steps, so earlier ones cannot reach any origin.
        reach = engine.config.layers * (engine.config.context - 1)
        begin = np.maximum(np.minimum.reduceat(step, first) - reach, 0)
    sequences = Sequences(units, series.starts[units] + begin, end - begin)

    for batch, phi, cache in read_histories(engine, series, sequences):
        index, row = (
            ranges(first[batch], counts[batch]),
            np.repeat(np.arange(len(batch)), counts[batch]),
        )
        local = step[index] - begin[batch][row]
        for some in chunks(engine, len(index), horizon):
            queries = index[some]
            level = series.levels[series.starts[unit[queries]] + step[queries]]
            rows, steps, levels, treatments = engine.tensors(
                row[some], local[some], level, plans(queries)
            )
            answers = engine.roll_out(
                cache, rows, steps + 1, phi[rows, steps], levels, treatments, decode
            )
            yield queries, answers.cpu().numpy()
