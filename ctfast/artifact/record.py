"""What training leaves behind, and a model file holds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from ctfast.artifact.calibration import Calibration
from ctfast.artifact.support import Support
from ctfast.methods import METHODS
from ctfast.methods.protocol import Ability, Constants, Method
from ctfast.nn.config import Config
from ctfast.table.schema import Schema


@dataclass(frozen=True)
class Trained:
    """One network."""

    backbone: Tensor
    heads: Tensor  # its method's own
    constants: Constants
    log: list[dict[str, Any]]  # the losses of each epoch
    best_epoch: int  # 0 if the heads add nothing to the linear model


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


@dataclass(frozen=True)
class Position:
    """How far the last network of a checkpoint had come."""

    updates: int
    batches: int  # done in the unfinished epoch
    records: str | None = None  # a digest of the table; format version 1 has none
    setbacks: int = 0  # epochs that blew up
