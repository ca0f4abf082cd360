"""Cuts units into sequences, and those into each epoch's batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ctfast.config import Config
from ctfast.processes import ALONE, Processes
from ctfast.series import Packer, Sequences, Series, Targets, ranges
from ctfast.trainer import Batch

_WINDOW = 256  # scored steps, unless the reach is so long that its warm-up would dominate


def cut_sequences(series: Series, config: Config, begin: np.ndarray, end: np.ndarray) -> Sequences:
    """Sequences that score each unit's steps from `begin` to `end`, once each.

    With a context, a long stretch is cut into windows. Each is led by all the earlier steps that
    can reach it, so its predictions are exactly those of the whole unit.
    """
    scored = np.maximum(end - begin, 0)
    reach = int(series.lengths.max()) if config.reach is None else config.reach
    counts = -(-scored // max(_WINDOW, 4 * reach))
    unit, index = np.repeat(np.arange(len(counts)), counts), ranges(np.zeros_like(counts), counts)
    first, last = (begin[unit] + scored[unit] * i // counts[unit] for i in (index, index + 1))
    lead = np.minimum(first, reach)
    return Sequences(unit, series.starts[unit] + first - lead, last - first + lead, lead)


@dataclass(frozen=True)
class Epoch:
    batches: Iterator[Batch]  # this rank's share of each
    count: int
    mean_steps: float  # scored steps in a whole batch, on average


@dataclass(frozen=True)
class Loader:
    """Batches depend on the seed and the epoch alone, so there is no random state to keep."""

    packer: Packer
    targets: Targets
    sequences: Sequences
    batch_size: int
    token_budget: int
    seed: int
    processes: Processes = ALONE

    def epoch(self, number: int, skip: int = 0) -> Epoch:
        lengths, lead = self.sequences.lengths, self.sequences.lead
        buckets = self.packer.backend.bucket(
            lengths, self.batch_size, self.token_budget, self.seed, number
        )
        doubled = len(self.packer.series.streams) == 3
        splits = np.random.default_rng([self.seed, number]).integers(lead + 1, lengths + 1)

        def batch(bucket: np.ndarray) -> Batch:
            mine = self.processes.share(bucket, lengths)
            return self.packer.batch(
                self.sequences[mine], self.targets, splits[mine] if doubled else None
            )

        steps = (1 + doubled) * int((lengths - lead).sum())
        return Epoch(map(batch, buckets[skip:]), len(buckets), steps / max(len(buckets), 1))
