"""Trains in several processes on torch.distributed. Each takes a share of every batch."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ctfast.base.errors import BackendError, InputError

_PATIENCE = timedelta(minutes=10)  # with a rank that hangs; one that dies is noticed at once


def launched_by_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    size: int = 1
    groups: Any = None  # by device type: gloo for the CPU and NCCL for a GPU

    def total(self, x: Tensor) -> Tensor:
        """Sums over the ranks, in place."""
        if self.size > 1:
            try:
                dist.all_reduce(x, group=self.groups[x.device.type])
            except RuntimeError as error:
                raise BackendError(
                    f"rank {self.rank} stops, since another has died or hangs: {error}"
                ) from error
        return x

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(self.total(torch.tensor([int(flag)])))

    def wait(self) -> None:
        """Returns once every rank has come this far."""
        self.any(False)

    def owns(self, number: Any) -> Any:
        """Deals numbered pieces of work out in turn."""
        return number % self.size == self.rank

    def gathered(self, items: list) -> list:
        """Gives every rank's items, in the order of the ranks."""
        if self.size == 1:
            return items
        each: list = [None] * self.size
        dist.all_gather_object(each, items, self.groups["cpu"])
        return [item for own in each for item in own]

    def check_same(self, fingerprint: str) -> None:
        mine = torch.tensor(list(fingerprint.encode()))
        if self.any(not torch.equal(self.total(mine.clone()), self.size * mine)):
            raise InputError(
                "the processes were given different tables, options or checkpoints; give all the "
                "same, or pass distributed=False to let each train a model of its own"
            )

    def share(self, batch: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Deals this rank its sequences, to and fro by length, so that steps come out even."""
        if self.size == 1:
            return batch
        turn = np.arange(len(batch)) % (2 * self.size)
        mine = np.minimum(turn, 2 * self.size - 1 - turn) == self.rank
        return batch[np.argsort(-lengths[batch], kind="stable")[mine]]


ALONE = Processes()


def own_device(device: torch.device, distributed: bool) -> torch.device:
    """Takes plain "cuda" to mean the GPU that torchrun gave this process."""
    if distributed and device.type == "cuda" and device.index is None:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return device


@contextmanager
def joined(device: torch.device, distributed: bool) -> Iterator[Processes]:
    """Joins the default process group, or starts it from torchrun's environment."""
    if not distributed:
        yield ALONE
        return
    if not dist.is_initialized():
        if not launched_by_torchrun():
            raise BackendError(
                "distributed=True needs torchrun, or a process group that is already set up"
            )
        dist.init_process_group("gloo", timeout=_PATIENCE)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    groups = {"cpu": dist.new_group(backend="gloo", timeout=_PATIENCE)}
    if device.type == "cuda":
        torch.cuda.set_device(device)
        groups["cuda"] = dist.new_group(backend="nccl", timeout=_PATIENCE)
    try:
        yield Processes(dist.get_rank(), dist.get_world_size(), groups)
    finally:
        for group in groups.values():
            dist.destroy_process_group(group)
