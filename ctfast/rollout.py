"""Rolls plans out from cached histories, on tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.seam import Backend, Branches, Cache, Streams
from ctfast.config import Config
from ctfast.heads import Head, open_backbone

# (the head's result, the outcomes before it) -> (the outcomes, the outcome stream's next input)
Decode = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Engine:
    """Fixed weights on a backend."""

    config: Config
    backend: Backend
    trunk: Tensor
    outcome_head: Head

    @staticmethod
    def of(config: Config, backend: Backend, backbone: Tensor) -> "Engine":
        return Engine(config, backend, *open_backbone(config, backbone))

    @property
    def device(self) -> torch.device:
        return self.trunk.device

    def tensors(self, *arrays: np.ndarray) -> list[Tensor]:
        return [torch.from_numpy(array).to(self.device) for array in arrays]

    def read(self, streams: Streams) -> tuple[Tensor, Cache]:
        return self.backend.read(self.config, self.trunk, streams)

    def advance(self, cache: Cache, branches: Branches, *inputs: Tensor) -> tuple[Tensor, Branches]:
        phi = self.backend.advance(self.config, self.trunk, cache, branches, inputs)
        return phi, branches.advanced()

    def roll_out(
        self,
        cache: Cache,
        unit: Tensor,
        seen: Tensor,
        phi: Tensor,
        level: Tensor,
        plans: Tensor,
        decode: Decode,
    ) -> Tensor:
        """The outcomes, [branches, horizon, outcomes], under plans [branches, horizon, width].

        A branch starts after `seen` steps of history `unit`, where it has `phi` and the outcomes
        `level`. It has no covariates from there on.
        """
        horizon = plans.shape[1]
        branches = Branches.at(cache, unit, seen, horizon - 1)
        levels = []
        for step, treatment in enumerate(plans.unbind(1), 1):
            level, inputs = decode(self.outcome_head(phi, treatment), level)
            levels.append(level)
            if step < horizon:
                phi, branches = self.advance(cache, branches, treatment, inputs)
        return torch.stack(levels, 1)
