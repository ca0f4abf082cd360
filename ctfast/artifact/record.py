"""What training leaves behind, and a model file holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ctfast.artifact.migrations import has_old_digest
from ctfast.artifact.support import Support
from ctfast.backends.seam import Backend
from ctfast.methods import METHODS
from ctfast.methods.protocol import Ability, Method, Trained
from ctfast.nn.config import Config
from ctfast.rollout.calibration import Calibration
from ctfast.rollout.ensemble import Ensemble
from ctfast.table.histories import Histories
from ctfast.table.schema import Schema


def kept_weights(best_epoch: int) -> str:
    """In words."""
    if best_epoch:
        return f"the weights of epoch {best_epoch}"
    return "a linear regression (the network did not clearly beat it)"


@dataclass(frozen=True)
class HeldOut:
    """Finds the validation part again, given the training table."""

    digest: str  # of that table's cells
    kept: np.ndarray  # per unit, how many of its first steps were for training


@dataclass(frozen=True)
class Fitted:
    """A model. The last three are missing from checkpoints, and from files of format version 1."""

    schema: Schema
    config: Config
    settings: dict[str, Any]  # how it was trained
    networks: tuple[Trained, ...] = ()  # the ensemble, then the refits
    support: Support | None = None
    calibration: Calibration | None = None
    held_out: HeldOut | None = None

    @cached_property
    def method(self) -> Method:
        return METHODS[self.settings["method"]](self.schema, self.config)

    @property
    def depth(self) -> int | None:
        """The horizon that was trained, for a method that has one."""
        return self.settings.get("horizon") if Ability.DEPTH in self.method.abilities else None

    @property
    def ensemble(self) -> tuple[Trained, ...]:
        return self.networks[: self.settings["ensemble"]]

    @property
    def refits(self) -> tuple[Trained, ...]:
        return self.networks[self.settings["ensemble"] :]

    def on(
        self, backend: Backend, device: torch.device, networks: Sequence[Trained] = ()
    ) -> Ensemble:
        """Makes the ensemble, or other networks of this model, ready to answer."""
        ensemble = Ensemble.of(self.method, networks or self.ensemble, backend, device)
        return replace(ensemble, calibration=self.calibration or ensemble.calibration)

    def kept(self, histories: Histories) -> np.ndarray | None:
        """Gives each unit's number of steps that were trained on, if this is the training table."""
        held_out = self.held_out
        if not held_out or len(held_out.kept) != len(histories.lengths):
            return None
        is_same = held_out.digest == histories.digest or has_old_digest(histories, held_out)
        return held_out.kept if is_same else None


@dataclass(frozen=True)
class Position:
    """How far the last network of a checkpoint had come."""

    updates: int
    batches: int  # done in the unfinished epoch
    records: str | None = None  # a digest of the table; format version 1 has none
    setbacks: int = 0  # epochs that blew up
