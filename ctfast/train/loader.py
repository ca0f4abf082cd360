"""Cuts units into sequences, and those into each epoch's batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from ctfast.methods.step import Batch
from ctfast.nn.config import Config
from ctfast.nn.series import Packer, Sequences, Series, Targets, ranges
from ctfast.train.processes import ALONE, Processes

_WINDOW = 256  # scored steps, unless the reach is so long that its warm-up would dominate
_CROPPED = 16  # in a shorter unit, the time since its start is too likely to matter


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
    masks_covariates: bool = True
    looking_back: tuple[list[int], ...] = ()  # each stream's inputs that are 0 at a first step

    def epoch(self, number: int, skip: int = 0, crop: float = 0.0) -> Epoch:
        """A share `crop` of the longer sequences that begin their unit begin at a random step."""
        sequences = self.sequences
        if crop:
            rng = np.random.default_rng([self.seed, number, 1])
            may = (sequences.starts == self.packer.series.starts[sequences.unit]) & (
                sequences.lead == 0
            )
            chosen = may & (sequences.lengths >= _CROPPED) & (rng.random(len(may)) < crop)
            # Early cuts are likelier, since what follows them is more like a true beginning.
            cut = chosen * (1 + (sequences.lengths - 1) * rng.random(len(may)) ** 2).astype(int)
            sequences = replace(
                sequences, starts=sequences.starts + cut, lengths=sequences.lengths - cut
            )
        lengths, lead = sequences.lengths, sequences.lead
        buckets = self.packer.backend.bucket(
            lengths, self.batch_size, self.token_budget, self.seed, number
        )
        doubled = self.masks_covariates and len(self.packer.series.streams) == 3
        splits = np.random.default_rng([self.seed, number]).integers(lead + 1, lengths + 1)

        def batch(bucket: np.ndarray) -> Batch:
            mine = self.processes.share(bucket, lengths)
            packed = self.packer.batch(
                sequences[mine], self.targets, splits[mine] if doubled else None
            )
            if crop:
                fresh = torch.from_numpy(np.tile(cut[mine] > 0, 1 + doubled)).nonzero()
                for values, columns in zip(packed.streams.values, self.looking_back, strict=False):
                    values[fresh, 0, torch.tensor(columns, dtype=torch.int64)] = 0
            return packed

        steps = (1 + doubled) * int((lengths - lead).sum())
        return Epoch(map(batch, buckets[skip:]), len(buckets), steps / max(len(buckets), 1))
