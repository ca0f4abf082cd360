"""Padded batches: what the trunk reads, and what a training step takes."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Streams:
    """The trunk's inputs. What lies past a length, or for covariates past a split, is ignored."""

    values: tuple[Tensor, ...]  # A(t - 1), Y(t) and perhaps X(t), each [batch, steps, width]
    static: Tensor  # [batch, width]
    lengths: Tensor  # [batch], int64
    splits: Tensor  # [batch], int64; the steps that have covariates


@dataclass(frozen=True)
class Batch:
    """Sequences to train on. Past a sequence's length, all but `streams` must be finite."""

    streams: Streams
    treatments: Tensor  # A(t): [batch, steps, width]
    scored: Tensor  # [batch, steps], bool
    targets: Any  # the method's own named tuple, of [batch, steps, width] tensors

    def tensors(self) -> tuple[Tensor, ...]:
        s = self.streams
        named = s.static, s.lengths, s.splits, self.treatments, self.scored
        return *named, *s.values, *self.targets

    def holding(self, *tensors: Tensor) -> "Batch":
        """A batch like this one, of other tensors in the order of `tensors()`."""
        static, lengths, splits, treatments, scored, *rest = tensors
        count = len(self.streams.values)
        streams = Streams(tuple(rest[:count]), static, lengths, splits)
        return Batch(streams, treatments, scored, self.targets._make(rest[count:]))
