"""What training leaves behind, and a model file holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ctfast.checks.conformal import Calibration
from ctfast.checks.support import Support
from ctfast.methods.gformula.chain import Chain
from ctfast.methods.gformula.links import chain_of
from ctfast.nn.config import Config
from ctfast.nn.layout import Part, layout_of
from ctfast.rollout.histories import Histories
from ctfast.table.schema import Schema


@dataclass(frozen=True)
class Trained:
    """One network."""

    backbone: Tensor
    classifier: Tensor  # or, for G-computation, the joint head
    log: list[dict[str, Any]]  # the losses of each epoch
    best_epoch: int
    lines: Tensor | None = None  # for G-computation, if there are any


@dataclass(frozen=True)
class HeldOut:
    """Finds the validation part again, given the training table."""

    digest: str  # of that table's outcomes
    kept: np.ndarray  # per unit, how many of its first steps were for training


@dataclass(frozen=True)
class Fitted:
    """The last three are missing from checkpoints, and from files of format version 1."""

    schema: Schema
    config: Config
    settings: dict[str, Any]  # how it was trained
    networks: tuple[Trained, ...] = ()  # the ensemble, then the refits
    support: Support | None = None
    calibration: Calibration | None = None
    held_out: HeldOut | None = None

    @property
    def chain(self) -> Chain | None:
        sampled = self.settings["method"] == "g-computation"
        return chain_of(self.schema, self.config) if sampled else None

    @property
    def parts(self) -> tuple[Part, Part]:
        """The layouts of a network's two buffers."""
        layout, chain = layout_of(self.config), self.chain
        return layout.backbone, chain.part if chain else layout.classifier

    def kept(self, histories: Histories) -> np.ndarray | None:
        """If these are the training units, how many steps of each were trained on."""
        held_out, units = self.held_out, len(histories.series.lengths)
        known = held_out and len(held_out.kept) == units and held_out.digest == histories.digest
        return held_out.kept if held_out and known else None

    @property
    def ensemble(self) -> tuple[Trained, ...]:
        return self.networks[: self.settings["ensemble"]]

    @property
    def refits(self) -> tuple[Trained, ...]:
        return self.networks[self.settings["ensemble"] :]
