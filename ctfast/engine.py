"""Fixed weights on a backend: what prediction and serving run on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.seam import Backend, Branches, Cache, Rollout, Streams
from ctfast.config import Config
from ctfast.layout import layout_of


@dataclass(frozen=True)
class Engine:
    config: Config
    backend: Backend
    trunk: Tensor
    outcome_head: Tensor

    @staticmethod
    def of(config: Config, backend: Backend, backbone: Tensor) -> "Engine":
        return Engine(config, backend, *layout_of(config).split(backbone))

    @cached_property
    def device(self) -> torch.device:
        return self.trunk.device

    def tensors(self, *arrays: np.ndarray) -> list[Tensor]:
        return [torch.from_numpy(array).to(self.device) for array in arrays]

    def read(self, streams: Streams) -> tuple[Tensor, Cache]:
        return self.backend.read(self.config, self.trunk, streams)

    def advance(self, cache: Cache, branches: Branches, *inputs: Tensor) -> tuple[Tensor, Branches]:
        phi = self.backend.advance(self.config, self.trunk, cache, branches, inputs)
        return phi, branches.advanced()

    def roll_out(self, cache: Cache, rollout: Rollout) -> np.ndarray:
        return self.backend.roll_out(self.config, self.trunk, self.outcome_head, cache, rollout)
