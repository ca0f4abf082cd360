"""Cuts units into windows, and those into each epoch's batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctfast.engine.backends.packing import Packer
from ctfast.engine.methods import Method
from ctfast.engine.nn.batches import Batch, EncodedUnits, Windows, ranges
from ctfast.engine.nn.config import Config
from ctfast.engine.train.processes import ALONE, Processes

_WINDOW = 256  # scored steps, unless the lookback is so long that its warm-up would dominate
_MIXED = 0.95  # the share of sequences that may be padded to one length
_CROPPED = 16  # in a shorter unit, the time since its start is too likely to matter


def cut_windows(
    encoded: EncodedUnits, config: Config, begin: np.ndarray, end: np.ndarray
) -> Windows:
    """Cuts sequences that score each unit's steps from `begin` to `end`, once each.

    With a context, a long stretch is cut into windows. Each is led by all the earlier steps that
    can reach it, so its predictions are exactly those of the whole unit.
    """
    scored = np.maximum(end - begin, 0)
    lookback = int(encoded.lengths.max()) if config.lookback is None else config.lookback
    counts = -(-scored // max(_WINDOW, 4 * lookback))
    unit = np.repeat(np.arange(len(counts)), counts)
    index = ranges(0, counts)
    first, last = (begin[unit] + scored[unit] * i // counts[unit] for i in (index, index + 1))
    lead = np.minimum(first, lookback)
    return Windows(unit, encoded.starts[unit] + first - lead, last - first + lead, lead)


def weighing(windows: Windows, weights: np.ndarray | None) -> Windows:
    """Leaves out the windows of units whose weight is 0."""
    return windows if weights is None else windows[weights[windows.unit] > 0]


@dataclass(frozen=True)
class Epoch:
    batches: Iterator[Batch]  # this rank's share of each
    count: int
    mean_steps: float  # scored steps in a whole batch, on average


@dataclass(frozen=True)
class Buckets:
    """Says which sequences share each batch of an epoch."""

    windows: Windows
    batches: list[np.ndarray]  # of indices into the windows
    splits: list[np.ndarray]  # each sequence comes once for each of these
    cropped: np.ndarray  # whether it has lost its first steps

    @property
    def steps(self) -> int:
        """Counts the scored steps."""
        return len(self.splits) * self.windows.scored


@dataclass(frozen=True)
class Loader:
    """Cuts batches from the seed and the epoch alone, so there is no random state to keep."""

    packer: Packer
    method: Method
    targets: Any  # as Method.targets gives them
    windows: Windows
    limits: tuple[int, int]  # of a batch: its sequences, and its steps with their padding
    seed: int
    processes: Processes = ALONE
    weights: np.ndarray | None = None  # per unit; each epoch draws its sequences in proportion

    @property
    def scored(self) -> int:
        """Counts the scored steps of the units that have any weight."""
        return weighing(self.windows, self.weights).scored

    def _drawn(self, number: int) -> "Loader":
        """Draws as many sequences as before by their weights, which it then drops. The draw is
        systematic, so that each comes within one of its due number of times."""
        assert self.weights is not None
        weights = self.weights[self.windows.unit]
        rng = np.random.default_rng([self.seed, number, 2])
        order = rng.permutation(np.flatnonzero(weights))
        due = np.cumsum(weights[order] / weights.sum()) * len(order)
        copies = np.diff(np.floor(due + rng.random()).astype(int), prepend=0)
        return replace(self, windows=self.windows[np.sort(order.repeat(copies))], weights=None)

    def _cuts(self, number: int, crop: float) -> np.ndarray:
        """Draws how many first steps each sequence loses."""
        windows = self.windows
        rng = np.random.default_rng([self.seed, number, 1])
        begins_unit = windows.starts == self.packer.encoded.starts[windows.unit]
        may = begins_unit & (windows.lead == 0) & (windows.lengths >= _CROPPED)
        chosen = may & (rng.random(len(may)) < crop)
        # Early cuts are likelier, since what follows them is more like a true beginning.
        return chosen * (1 + (windows.lengths - 1) * rng.random(len(may)) ** 2).astype(int)

    def _splits(self, number: int, windows: Windows) -> np.ndarray:
        """Draws how many steps of each sequence keep their covariates. With events that is within
        another's length: within its own, a masked step would tell that the unit is near its end."""
        rng = np.random.default_rng([self.seed, number])
        scored = windows.lengths - windows.lead
        spans = rng.permutation(scored) if self.method.columns.final else scored
        splits = rng.integers(windows.lead + 1, windows.lead + spans + 1)
        return np.minimum(splits, windows.lengths)

    def _grouped_by(self, lengths: np.ndarray) -> np.ndarray:
        """Gives the lengths by which sequences share a batch. A batch of short units would be all
        events. Its gradient would be long, and clipping or Adam would shrink it, which biases the
        hazards. So with events, all but the longest sequences count as equally long."""
        if not self.method.columns.final or not len(lengths):
            return lengths
        return np.maximum(lengths, int(np.quantile(lengths, _MIXED, method="higher")))

    def buckets(self, number: int, crop: float) -> Buckets:
        """Draws an epoch's batches. A share `crop` of the longer units begin at a random step."""
        if self.weights is not None:
            return self._drawn(number).buckets(number, crop)
        cut = self._cuts(number, crop) if crop else np.zeros_like(self.windows.lengths)
        lengths = self.windows.lengths - cut
        windows = replace(self.windows, starts=self.windows.starts + cut, lengths=lengths)
        grouped_by = self._grouped_by(lengths)
        buckets = self.packer.backend.bucket(grouped_by, *self.limits, self.seed, number)
        # To mask covariates, each sequence comes twice: whole, and without them from a random step.
        splits = [lengths]
        if self.method.masks_covariates and len(self.packer.encoded.streams) == 3:
            splits.append(self._splits(number, windows))
        return Buckets(windows, buckets, splits, cut > 0)

    def batch(self, buckets: Buckets, mine: np.ndarray) -> Batch:
        """Packs some of the sequences, and sends them to the device."""
        rows = np.tile(mine, len(buckets.splits))
        splits = np.concatenate([x[mine] for x in buckets.splits])
        packed = self.packer.batch(buckets.windows[rows], self.targets, splits)
        if len(fresh := np.flatnonzero(buckets.cropped[rows])):
            looking_back = self.method.columns.looking_back  # they are 0 at a first step
            for values, columns in zip(packed.streams.values, looking_back, strict=False):
                values.numpy()[fresh[:, None], 0, columns] = 0
        return self.packer.sent(packed)

    def epoch(self, number: int, skip: int = 0, crop: float = 0.0) -> Epoch:
        """Gives an epoch's batches, but for the first `skip`."""
        buckets = self.buckets(number, crop)
        count = len(buckets.batches)
        shares = (self.processes.share(x, buckets.windows.lengths) for x in buckets.batches[skip:])
        return Epoch((self.batch(buckets, x) for x in shares), count, buckets.steps / max(count, 1))

    def __iter__(self) -> Iterator[Batch]:
        """Yields the first epoch's batches, with no sequence cropped."""
        return self.epoch(0).batches

    def resampled(self) -> "Loader":
        """Draws as many units as before, with replacement."""
        units, unit = np.unique(self.windows.unit, return_inverse=True)
        drawn = np.random.default_rng(self.seed).integers(len(units), size=len(units))
        copies = np.bincount(drawn, minlength=len(units))[unit]
        return replace(self, windows=self.windows[np.arange(len(unit)).repeat(copies)])
