"""Cuts padded batches from a series, and sends them to the device."""

from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.engine import send
from ctfast.backends.seam import Backend
from ctfast.nn.series import Batch, Sequences, Series, Streams


def _rounded(size: int, unit: int = 1) -> int:
    """The next multiple of `unit` among eight sizes in each doubling."""
    unit = max(unit, (1 << size.bit_length()) // 16)
    return -(-size // unit) * unit


@dataclass(frozen=True)
class Packer:
    """With `few_shapes`, batches are padded to round sizes. Each shape takes a CUDA graph."""

    series: Series
    backend: Backend
    device: torch.device
    few_shapes: bool = False
    reads_ahead: bool = False  # whether a batch's streams go on for a step after the last scored

    def _pack(self, rows: np.ndarray, sequences: Sequences, steps: int, ahead: int = 0) -> Tensor:
        shape = len(sequences), steps, rows.shape[1]
        out = torch.empty(shape, dtype=torch.float32, pin_memory=self.device.type == "cuda")
        self.backend.pack(rows, sequences.starts + ahead, sequences.lengths, out.numpy())
        return out

    def _steps(self, sequences: Sequences) -> int:
        longest = int(sequences.lengths.max(initial=1))
        return _rounded(longest, 16) if self.few_shapes else longest

    def _streams(self, sequences: Sequences, splits: np.ndarray) -> Streams:
        steps = self._steps(sequences)
        values = tuple(self._pack(rows, sequences, steps) for rows in self.series.streams)
        rest = self.series.static[sequences.unit], sequences.lengths, splits
        return Streams(values, *map(torch.from_numpy, rest))

    def streams(self, sequences: Sequences, splits: np.ndarray) -> Streams:
        host = self._streams(sequences, splits)
        rest = (send(x, self.device) for x in (host.static, host.lengths, host.splits))
        return Streams(tuple(send(x, self.device) for x in host.values), *rest)

    def sent(self, batch: Batch) -> Batch:
        return batch.holding(*(send(x, self.device) for x in batch.tensors()))

    def batch(self, sequences: Sequences, targets: Any, splits: np.ndarray) -> Batch:
        """On the host. `targets` is a named tuple of arrays, each with a row for each step."""
        if self.few_shapes or not len(sequences):  # a rank may get none of a small batch
            empty = (0, _rounded(len(sequences) or 1) - len(sequences))
            sequences = Sequences(*(np.pad(x, empty) for x in astuple(sequences)))
            splits = np.pad(splits, empty)
        further = self.reads_ahead & (sequences.lengths > 0)
        read = replace(sequences, lengths=sequences.lengths + further)
        steps = self._steps(read)
        t = np.arange(steps)
        scored = (t >= sequences.lead[:, None]) & (t < sequences.lengths[:, None])
        return Batch(
            self._streams(read, splits + further),
            treatments=self._pack(self.series.streams[0], sequences, steps, ahead=1),
            scored=torch.from_numpy(scored),
            targets=targets._make(self._pack(rows, read, steps) for rows in targets),
        )
