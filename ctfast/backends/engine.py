"""Fixed weights on a backend: what prediction and serving run on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.seam import Backend, Branches, Cache, Rollout, Streams
from ctfast.methods.gformula.chain import Chain
from ctfast.methods.gformula.line import Lines
from ctfast.nn.config import Config
from ctfast.nn.heads import Head
from ctfast.nn.layout import layout_of


@dataclass(frozen=True)
class Engine:
    config: Config
    backend: Backend
    trunk: Tensor
    outcome_head: Tensor
    joint: tuple[Chain, dict[str, Tensor]] | None  # for G-computation
    lines: Lines | None = None

    @staticmethod
    def of(
        config: Config,
        backend: Backend,
        backbone: Tensor,
        chain: Chain | None,
        joint: Tensor,
        lines: Lines | None = None,
    ) -> "Engine":
        trunk, head = layout_of(config).split(backbone)
        return Engine(
            config, backend, trunk, head, (chain, chain.part.views(joint)) if chain else None, lines
        )

    @cached_property
    def device(self) -> torch.device:
        return self.trunk.device

    def tensors(self, *arrays: np.ndarray) -> list[Tensor]:
        return [torch.from_numpy(array).to(self.device) for array in arrays]

    def read(self, streams: Streams) -> tuple[Tensor, Cache]:
        return self.backend.read(self.config, self.trunk, streams)

    def advance(self, cache: Cache, branches: Branches, *inputs: Tensor) -> Tensor:
        return self.backend.advance(self.config, self.trunk, cache, branches, inputs)

    def predict(self, phi: Tensor, treatments: Tensor) -> np.ndarray:
        """The outcome head's results."""
        head = Head.of(
            self.outcome_head, phi.shape[1] + treatments.shape[1], self.config.head_hidden
        )
        return head(phi, treatments).cpu().numpy()

    def roll_out(self, cache: Cache, rollout: Rollout) -> np.ndarray:
        return self.backend.roll_out(self.config, self.trunk, self.outcome_head, cache, rollout)
