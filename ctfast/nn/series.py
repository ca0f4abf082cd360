"""Encoded units, end to end without padding, and the padded batches that are cut from them."""

from dataclasses import astuple, dataclass

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.seam import Backend, Streams
from ctfast.methods.step import Batch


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
    lead: np.ndarray  # the first steps, which are only read, for the sake of the others

    def __len__(self) -> int:
        return len(self.unit)

    def __getitem__(self, index: np.ndarray) -> "Sequences":
        return Sequences(
            self.unit[index], self.starts[index], self.lengths[index], self.lead[index]
        )


def _rounded(size: int, unit: int = 1) -> int:
    """The next multiple of `unit` among eight sizes in each doubling."""
    unit = max(unit, (1 << size.bit_length()) // 16)
    return -(-size // unit) * unit


@dataclass(frozen=True)
class Packer:
    """With `few_shapes`, batches are padded to round sizes. Each shape takes a CUDA graph, and
    Triton compiles a kernel again for a length that is no multiple of 16."""

    series: Series
    backend: Backend
    device: torch.device
    few_shapes: bool = False

    def _send(self, host: Tensor) -> Tensor:
        """From pinned memory a copy does not wait, and PyTorch keeps the memory until it ends."""
        return (
            host.pin_memory().to(self.device, non_blocking=True)
            if self.device.type == "cuda"
            else host
        )

    def _pack(self, rows: np.ndarray, sequences: Sequences, ahead: int = 0) -> Tensor:
        shape = len(sequences), self._steps(sequences), rows.shape[1]
        out = torch.empty(shape, dtype=torch.float32, pin_memory=self.device.type == "cuda")
        self.backend.pack(rows, sequences.starts + ahead, sequences.lengths, out.numpy())
        return self._send(out)

    def _steps(self, sequences: Sequences) -> int:
        longest = int(sequences.lengths.max(initial=1))
        return _rounded(longest, 16) if self.few_shapes else longest

    def streams(self, sequences: Sequences, splits: np.ndarray | None = None) -> Streams:
        rest = (
            self.series.static[sequences.unit],
            sequences.lengths,
            sequences.lengths if splits is None else splits,
        )
        values = tuple(self._pack(rows, sequences) for rows in self.series.streams)
        return Streams(values, *(self._send(torch.from_numpy(x)) for x in rest))

    def batch(self, sequences: Sequences, targets: Targets, splits: np.ndarray | None) -> Batch:
        """With `splits`, the sequences come twice: whole, then without covariates from there on."""
        if splits is None:
            splits = sequences.lengths
        else:
            splits = np.concatenate([sequences.lengths, splits])
            sequences = sequences[np.tile(np.arange(len(sequences)), 2)]
        if self.few_shapes or not len(sequences):  # a rank may get none of a small batch
            empty = (0, _rounded(len(sequences) or 1) - len(sequences))
            sequences, splits = (
                Sequences(*(np.pad(x, empty) for x in astuple(sequences))),
                np.pad(splits, empty),
            )
        t = np.arange(self._steps(sequences))
        scored = (t >= sequences.lead[:, None]) & (t < sequences.lengths[:, None])
        return Batch(
            self.streams(sequences, splits),
            treatments=self._pack(self.series.streams[0], sequences, ahead=1),
            labels=self._pack(targets.labels, sequences),
            targets=self._pack(targets.outcomes, sequences),
            scored=self._send(torch.from_numpy(scored)),
        )
