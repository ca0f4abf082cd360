"""Encoded units, end to end without padding."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctfast.nn.encodings import Array

_RECENT = 8  # steps in the recent mean of a summary


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges from each start, of each length, end to end."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


@dataclass(frozen=True)
class Series:
    """Arrays have a row for each step and are float32, but for `static` and `levels`."""

    starts: np.ndarray  # per unit, its first row
    lengths: np.ndarray
    streams: tuple[np.ndarray, ...]  # A(t - 1), Y(t) and perhaps X(t)
    static: np.ndarray  # a row for each unit
    levels: np.ndarray  # float64: each outcome as last measured; NaN before its first measurement

    def summaries(self, unit: np.ndarray, step: np.ndarray) -> list[np.ndarray]:
        """Histories in a few numbers that need no network: the static inputs, then for each stream
        its inputs at the step beside their recent mean."""
        first = self.starts[unit]
        parts = [self.static[unit]]
        for stream in self.streams:
            recent = sum(stream[first + np.maximum(step - lag, 0)] for lag in range(_RECENT))
            parts.append(np.hstack([stream[first + step], recent / _RECENT]))
        return parts


class Targets(NamedTuple):
    """What step t is trained to predict. A unit's last row holds nothing of use."""

    labels: Array  # the class of each treatment in A(t)
    outcomes: Array  # Y(t + 1), encoded; NaN where it was not measured


@dataclass(frozen=True)
class Sequences:
    """Stretches of units."""

    unit: np.ndarray
    starts: np.ndarray  # rows of the series
    lengths: np.ndarray
    lead: np.ndarray  # the first steps, which are only read, for the sake of the others

    def __len__(self) -> int:
        return len(self.unit)

    def __getitem__(self, index: np.ndarray) -> "Sequences":
        return Sequences(*(x[index] for x in vars(self).values()))
