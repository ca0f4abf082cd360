"""Holds fixed weights on a backend, and the futures that are decoded on them a step at a time."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.engine.backends.interface import Backend, Branches, Start
from ctfast.engine.backends.packing import send
from ctfast.engine.nn.config import Config
from ctfast.engine.nn.heads import Head

_BLOCK = 8  # steps, by which a forked future's room grows


@dataclass(frozen=True)
class Runner:
    """Holds one network's backbone, ready to run."""

    config: Config
    backend: Backend
    trunk: Tensor
    outcome_head: Tensor

    @property
    def device(self) -> torch.device:
        return self.trunk.device

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array) if self.trunk.is_cpu else send(array, self.device)

    def predict(self, phi: Tensor, treatments: Tensor) -> Tensor:
        """Gives the outcome head's results."""
        inputs = phi.shape[1] + treatments.shape[1]
        return Head.of(self.outcome_head, inputs, self.config.head_hidden)(phi, treatments)


def _with_room(branches: Branches) -> Branches:
    """Makes room in the branches for the next step, and the rest of its block."""
    own = branches.own[:, : (branches.taken // _BLOCK + 1) * _BLOCK]
    if own.shape[1] == branches.taken:
        own = F.pad(own, (0, 0, 0, _BLOCK))
    return replace(branches, own=own)


@dataclass(frozen=True)
class DecodeState:
    """Holds the growing ends of some futures: their branches, and Φ at the latest step of each."""

    runner: Runner
    branches: Branches
    phi: Tensor

    @staticmethod
    def at(runner: Runner, start: Start, room: int) -> "DecodeState":
        """Starts futures at their origins, with room for that many steps."""
        row, seen = map(runner.tensor, (start.row, start.seen))
        return DecodeState(runner, Branches.at(start.cache, row, seen, room), start.phi)

    def select(self, index: np.ndarray) -> "DecodeState":
        """Forks, drops and reorders the futures. Most of their empty room is not copied."""
        chosen = self.runner.tensor(index)
        return DecodeState(self.runner, _with_room(self.branches).select(chosen), self.phi[chosen])

    def overwrite(self, to: Tensor, of: Tensor) -> None:
        """Makes some futures copies of others from the same origins, and moves none of the rest."""
        own = self.branches.own[:, : self.branches.taken]
        own[to] = own[of]
        self.phi[to] = self.phi[of]

    def advanced(self, *inputs: Tensor) -> "DecodeState":
        """Takes one step, with these inputs for each stream. The covariates may be left out."""
        branches = self.branches.with_covariates() if len(inputs) == 3 else self.branches
        if branches.taken == branches.own.shape[1]:
            branches = _with_room(branches)
        runner = self.runner
        phi = runner.backend.decode_step(runner.config, runner.trunk, branches, inputs)
        return DecodeState(runner, branches.advanced(), phi)
