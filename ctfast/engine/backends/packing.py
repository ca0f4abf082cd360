"""Cuts padded batches from encoded units, and sends them to the device."""

from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctfast.engine.backends.interface import Backend, send
from ctfast.engine.nn.batches import Batch, EncodedUnits, Streams, Windows


def _rounded(size: int, unit: int = 1) -> int:
    """Rounds a size up to a multiple of `unit`, by at most an eighth, so that shapes repeat."""
    unit = max(unit, (1 << size.bit_length()) // 16)
    return -(-size // unit) * unit


@dataclass(frozen=True)
class Packer:
    """Cuts batches. With `few_shapes` their sizes are round, since each takes a CUDA graph."""

    encoded: EncodedUnits
    backend: Backend
    device: torch.device
    few_shapes: bool = False
    reads_ahead: bool = False  # whether a batch's streams go on for a step after the last scored

    def _pack(self, rows: np.ndarray, windows: Windows, steps: int, ahead: int = 0) -> Tensor:
        shape = len(windows), steps, rows.shape[1]
        out = torch.empty(shape, dtype=torch.float32, pin_memory=self.device.type == "cuda")
        self.backend.pack(rows, windows.starts + ahead, windows.lengths, out.numpy())
        return out

    def _steps(self, windows: Windows) -> int:
        longest = int(windows.lengths.max(initial=1))
        return _rounded(longest, 16) if self.few_shapes else longest

    def _streams(self, windows: Windows, splits: np.ndarray) -> Streams:
        steps = self._steps(windows)
        values = tuple(self._pack(rows, windows, steps) for rows in self.encoded.streams)
        rest = self.encoded.static[windows.unit], windows.lengths, splits
        return Streams(values, *map(torch.from_numpy, rest))

    def streams(self, windows: Windows, splits: np.ndarray) -> Streams:
        host = self._streams(windows, splits)
        rest = (send(x, self.device) for x in (host.static, host.lengths, host.splits))
        return Streams(tuple(send(x, self.device) for x in host.values), *rest)

    def sent(self, batch: Batch) -> Batch:
        return batch.holding(*(send(x, self.device) for x in batch.tensors()))

    def batch(self, windows: Windows, targets: Any, splits: np.ndarray) -> Batch:
        """Cuts a batch on the host. `targets` is a named tuple of [steps, width] arrays."""
        if self.few_shapes or not len(windows):  # a rank may get none of a small batch
            empty = (0, _rounded(len(windows) or 1) - len(windows))
            windows = Windows(*(np.pad(x, empty) for x in astuple(windows)))
            splits = np.pad(splits, empty)
        further = self.reads_ahead & (windows.lengths > 0)
        read = replace(windows, lengths=windows.lengths + further)
        steps = self._steps(read)
        t = np.arange(steps)
        scored = (t >= windows.lead[:, None]) & (t < windows.lengths[:, None])
        return Batch(
            self._streams(read, splits + further),
            treatments=self._pack(self.encoded.streams[0], windows, steps, ahead=1),
            scored=torch.from_numpy(scored),
            targets=targets._make(self._pack(rows, read, steps) for rows in targets),
        )
