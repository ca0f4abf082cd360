"""Encoded units, end to end without padding, and the padded batches that are cut from them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.seam import Backend, Streams
from ctfast.trainer import Batch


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


@dataclass(frozen=True)
class Targets:
    """What step t is trained to predict. A unit's last row holds nothing of use."""

    labels: np.ndarray  # of A(t)
    outcomes: np.ndarray  # Y(t + 1), encoded; NaN where it was not measured


@dataclass(frozen=True)
class Sequences:
    """Stretches of units."""

    unit: np.ndarray
    starts: np.ndarray  # rows of the series
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.unit)

    def __getitem__(self, index: np.ndarray) -> "Sequences":
        return Sequences(self.unit[index], self.starts[index], self.lengths[index])


@dataclass(frozen=True)
class Packer:
    series: Series
    backend: Backend
    device: torch.device

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _pack(self, rows: np.ndarray, sequences: Sequences, ahead: int = 0) -> Tensor:
        out = np.empty((len(sequences), sequences.lengths.max(), rows.shape[1]), np.float32)
        self.backend.pack(rows, sequences.starts + ahead, sequences.lengths, out)
        return self._tensor(out)

    def streams(self, sequences: Sequences, splits: np.ndarray | None = None) -> Streams:
        return Streams(
            tuple(self._pack(rows, sequences) for rows in self.series.streams),
            self._tensor(self.series.static[sequences.unit]),
            self._tensor(sequences.lengths),
            self._tensor(sequences.lengths if splits is None else splits),
        )

    def batch(self, sequences: Sequences, targets: Targets, splits: np.ndarray | None) -> Batch:
        """With `splits`, the sequences come twice: whole, then without covariates from there on."""
        if splits is not None:
            splits = np.concatenate([sequences.lengths, splits])
            sequences = sequences[np.tile(np.arange(len(sequences)), 2)]
        return Batch(
            self.streams(sequences, splits),
            treatments=self._pack(self.series.streams[0], sequences, ahead=1),
            labels=self._pack(targets.labels, sequences),
            targets=self._pack(targets.outcomes, sequences),
            scored=self._tensor(np.arange(sequences.lengths.max()) < sequences.lengths[:, None]),
        )
