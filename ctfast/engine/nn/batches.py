"""Holds encoded units end to end, and the padded batches that are cut from them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ctfast.engine.nn.encodings import Array

_RECENT = 8  # steps in the recent mean of a summary


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Gives where each of some pieces starts, when they are laid end to end."""
    return np.cumsum(lengths) - lengths


def ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Joins the ranges from each start, of each length, end to end."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def carried_forward(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Fills gaps with the unit's last measured value, if any. It may return `values` itself."""
    missing = np.isnan(values)
    if not missing.any():
        return values
    source = np.where(missing, 0, np.arange(len(values)))
    source[starts] = starts
    return values[np.maximum.accumulate(source)]


def delayed(values: np.ndarray, starts: np.ndarray, first: float) -> np.ndarray:
    """Gives the value of the step before, and `first` at a unit's step 0."""
    earlier = np.roll(values, 1, axis=0)
    earlier[starts] = first
    return earlier


@dataclass(frozen=True)
class EncodedUnits:
    """Holds units as the network's inputs. Each stream is float32, with a row for each step."""

    starts: np.ndarray  # per unit, its first row
    lengths: np.ndarray
    streams: tuple[np.ndarray, ...]  # A(t - 1), Y(t) and perhaps X(t)
    static: np.ndarray  # a row for each unit
    levels: np.ndarray  # float64: each outcome as last measured; NaN before its first measurement

    def inputs(self, unit: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Gives the inputs of some steps: each stream's, then the static ones."""
        rows = self.starts[unit] + step
        return np.hstack([*(x.take(rows, 0) for x in self.streams), self.static.take(unit, 0)])

    def summaries(self, unit: np.ndarray, step: np.ndarray) -> list[np.ndarray]:
        """Sums up histories without a network: the static inputs, then for each stream its inputs
        at the step beside their recent mean."""
        first = self.starts[unit]
        rows = [first + np.maximum(step - lag, 0) for lag in range(_RECENT)]
        parts = [self.static.take(unit, 0)]
        for stream in self.streams:
            recent = sum(stream.take(x, 0) for x in rows)
            parts.append(np.hstack([stream.take(rows[0], 0), recent / _RECENT]))
        return parts


class Targets(NamedTuple):
    """Holds what step t is trained to predict. A unit's last row holds nothing of use."""

    labels: Array  # the class of each treatment in A(t)
    outcomes: Array  # Y(t + 1), encoded; NaN where it was not measured


@dataclass(frozen=True)
class Windows:
    """Marks stretches of consecutive steps, each within one unit."""

    unit: np.ndarray
    starts: np.ndarray  # rows of the encoded units
    lengths: np.ndarray
    lead: np.ndarray  # the first steps, which are only read, for the sake of the others

    def __len__(self) -> int:
        return len(self.unit)

    @property
    def scored(self) -> int:
        """Counts the scored steps."""
        return int((self.lengths - self.lead).sum())

    def __getitem__(self, index: np.ndarray) -> "Windows":
        return Windows(*(x[index] for x in vars(self).values()))


@dataclass(frozen=True)
class Streams:
    """Holds the trunk's inputs. What lies past a length, or covariates past a split, is ignored."""

    values: tuple[Tensor, ...]  # A(t - 1), Y(t) and perhaps X(t), each [batch, steps, width]
    static: Tensor  # [batch, width]
    lengths: Tensor  # [batch], int64
    splits: Tensor  # [batch], int64; the steps that have covariates


@dataclass(frozen=True)
class Batch:
    """Holds sequences to train on. Past a sequence's length, all but `streams` must be finite."""

    streams: Streams
    treatments: Tensor  # A(t): [batch, steps, width]
    scored: Tensor  # [batch, steps], bool
    targets: Any  # the method's own named tuple, of [batch, steps, width] tensors

    def tensors(self) -> tuple[Tensor, ...]:
        s = self.streams
        named = s.static, s.lengths, s.splits, self.treatments, self.scored
        return *named, *s.values, *self.targets

    def holding(self, *tensors: Tensor) -> "Batch":
        """Builds a batch like this one from other tensors, in the order of `tensors()`."""
        static, lengths, splits, treatments, scored, *rest = tensors
        count = len(self.streams.values)
        streams = Streams(tuple(rest[:count]), static, lengths, splits)
        return Batch(streams, treatments, scored, self.targets._make(rest[count:]))


def at_last(x: Tensor, lengths: Tensor) -> Tensor:
    """Picks each sequence's last step from [batch, steps, width]."""
    index = (lengths - 1).clamp(min=0)[:, None, None].expand(-1, 1, x.shape[2])
    return x.gather(1, index)[:, 0]
