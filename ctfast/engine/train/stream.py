"""Trains from a table that is larger than memory, a group of its pieces at a time.

A piece holds some whole units, or a stretch of a long one. Each pass deals the pieces into random
groups, and a group's batches are cut as a small table's are. Every rank cuts them alike, from the
lengths alone. It then reads only its own pieces, so a batch is the same for any number of ranks.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from ctfast.base.hashing import absorb
from ctfast.engine.nn.batches import Batch, EncodedUnits, starts_of
from ctfast.engine.train.loader import Buckets, Epoch, Loader, cut_windows
from ctfast.engine.train.settings import Settings
from ctfast.engine.trajectories import Trajectories

_GROUP = 16, 128  # the fewest and the most pieces in a group ...
_BATCHES = 50  # ... which is meant to fill this many batches
_GROUPS = 16  # the most between two validations ...
_VALIDATIONS = 20  # ... of which there are at least this many
_POISSON = np.cumsum([math.exp(-1) / math.factorial(k) for k in range(12)]) * 2**32


class Outline(NamedTuple):
    """Describes the units of a piece, without their values."""

    lengths: np.ndarray
    lead: np.ndarray  # the first steps, which another piece scores
    weights: np.ndarray  # from a survey, or 1
    keys: np.ndarray  # uint32, and the same for all the stretches of a unit


class Pieces(Protocol):
    """Supplies the pieces that are for training. Another thread may read them."""

    @property
    def numbers(self) -> np.ndarray: ...

    @property
    def steps(self) -> int: ...  # in all of them

    def outline(self, number: int) -> Outline: ...

    def read(self, number: int) -> Trajectories: ...


class _Group(NamedTuple):
    number: int
    owned: np.ndarray  # for each of its units, whether this rank reads it
    starts: np.ndarray  # of those units, if all were laid end to end
    buckets: Buckets


def _end_to_end(parts: tuple[EncodedUnits, ...]) -> EncodedUnits:
    lengths = np.concatenate([x.lengths for x in parts])
    streams = tuple(map(np.concatenate, zip(*(x.streams for x in parts), strict=True)))
    static = np.concatenate([x.static for x in parts])
    return EncodedUnits(starts_of(lengths), lengths, streams, static, np.empty(0))


def _packed_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Packs each batch while the one before it runs."""
    with ThreadPoolExecutor(1) as packer:
        following = packer.submit(next, batches, None)
        while batch := following.result():
            following = packer.submit(next, batches, None)
            yield batch


@dataclass(frozen=True)
class Stream:
    """Stands in for a Loader. Its "epoch" is the groups between two validations."""

    sample: Loader  # of the part in memory, whose limits and seed hold here too
    pieces: Pieces
    targeter: Callable[[Trajectories], Any]
    groups: int  # in a pass
    passes: int
    resampled: bool = False  # whether units come a Poisson number of times, for a refit
    _reader: ThreadPoolExecutor = field(init=False, default_factory=lambda: ThreadPoolExecutor(1))
    _ahead: dict[int, Future] = field(init=False, default_factory=dict)  # by group

    @staticmethod
    def of(
        sample: Loader, pieces: Pieces, targeter: Callable, settings: Settings, updates: float
    ) -> "Stream":
        batch = sample.windows.scored / sample.epoch(0).count
        count = len(pieces.numbers)
        size = int(np.clip(_BATCHES * batch * count / pieces.steps, *_GROUP))
        passes = settings.epochs or math.ceil(updates * batch / pieces.steps)
        return Stream(sample, pieces, targeter, math.ceil(count / size), passes)

    @property
    def epochs(self) -> int:
        """Counts the validations in all the passes."""
        total = self.groups * self.passes
        return min(max(math.ceil(total / _GROUPS), _VALIDATIONS), total)

    def _pieces(self, group: int) -> np.ndarray:
        """Gives the pieces of a group. The groups' numbers go on from pass to pass."""
        done, place = divmod(group, self.groups)
        order = np.random.default_rng([self.sample.seed, done, 3]).permutation(self.pieces.numbers)
        return np.sort(order[place :: self.groups])

    def _group(self, number: int, crop: float) -> _Group:
        """Cuts the batches of one group."""
        sample = self.sample
        pieces = self._pieces(number)
        outlines = [self.pieces.outline(x) for x in pieces]
        lengths, lead, weights, keys = map(np.concatenate, zip(*outlines, strict=True))
        if self.resampled:
            weights = weights * np.searchsorted(_POISSON, absorb(keys, sample.seed, 0))
        outline = replace(sample.packer.encoded, starts=starts_of(lengths), lengths=lengths)
        loader = replace(
            sample,
            packer=replace(sample.packer, encoded=outline),
            windows=cut_windows(
                outline, sample.method.config, np.maximum(lead - 1, 0), lengths - 1
            ),
            weights=None if (weights == 1).all() else weights,
        )
        owns = sample.processes.owns(np.arange(len(pieces)))
        owned = owns.repeat([len(x.lengths) for x in outlines])
        return _Group(number, owned, outline.starts, loader.buckets(number, crop))

    def _read(self, group: int) -> Loader | None:
        """Gives a loader of this rank's pieces of a group, if it has any."""
        sample = self.sample
        own = self._pieces(group)[sample.processes.rank :: sample.processes.size]
        if not len(own):
            return None
        read = map(self.pieces.read, own)
        parts, targets = zip(*((x.encoded, self.targeter(x)) for x in read), strict=True)
        joined = targets[0]._make(map(np.concatenate, zip(*targets, strict=True)))
        return replace(
            sample, packer=replace(sample.packer, encoded=_end_to_end(parts)), targets=joined
        )

    def _batches(self, group: _Group, skip: int) -> Iterator[Batch]:
        """Yields this rank's share of a group's batches, while the next group is read."""
        if skip >= len(group.buckets.batches):
            return
        reading = self._ahead.pop(group.number, None) or self._reader.submit(
            self._read, group.number
        )
        self._ahead.clear()
        loader = reading.result()
        self._ahead[group.number + 1] = self._reader.submit(self._read, group.number + 1)
        buckets = group.buckets
        windows = buckets.windows
        if loader:
            unit = np.cumsum(group.owned)[windows.unit] - 1
            starts = (
                loader.packer.encoded.starts[unit] + windows.starts - group.starts[windows.unit]
            )
            buckets = replace(buckets, windows=replace(windows, unit=unit, starts=starts))
        for batch in buckets.batches[skip:]:
            yield (loader or self.sample).batch(buckets, batch[group.owned[windows.unit[batch]]])

    def epoch(self, number: int, skip: int = 0, crop: float = 0.0) -> Epoch:
        """Gives the batches up to a validation, but for the first `skip`."""
        total = self.groups * self.passes
        numbers = range(number * total // self.epochs, (number + 1) * total // self.epochs)
        groups = [self._group(x, crop) for x in numbers]
        counts = np.array([len(x.buckets.batches) for x in groups])
        skips = np.maximum(skip - starts_of(counts), 0)
        batches: Iterator[Batch] = chain.from_iterable(map(self._batches, groups, skips))
        # A GPU's step returns at once, so its next batch is packed meanwhile in any case. And no
        # other thread may use the card while a graph is captured.
        if self.sample.packer.device.type == "cpu":
            batches = _packed_ahead(batches)
        count = int(counts.sum())
        return Epoch(batches, count, sum(x.buckets.steps for x in groups) / max(count, 1))
