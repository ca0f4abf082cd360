"""Defines what training leaves behind, and a model file holds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ctfast.data.table.schema import Histories, Schema
from ctfast.engine.backends.interface import Backend
from ctfast.engine.methods import METHODS
from ctfast.engine.methods.protocol import Ability, Method, Trained
from ctfast.engine.nn.batches import starts_of
from ctfast.engine.nn.config import Config
from ctfast.engine.nn.heads import PropensityModel
from ctfast.engine.rollout import Calibration, Ensemble
from ctfast.stored.migrations import has_old_digest

_RARE = 0.02  # of an equal share among a treatment's classes: 1% for a binary one
_PRIOR_ROWS = 50  # rows at the usual shares, added so that a small table raises no false alarm
_ATTESTED = 100  # rows; a class with as many is judged by its own share, however small that is
_SELDOM = 8  # times `rare`: a switch that is fine once, but not at step after step


def most_seldom(horizon: int) -> int:
    """Gives how often a plan may make a seldom switch. Once is ordinary; every step is not."""
    return 2 + horizon // 10


def rare(classes: Any) -> Any:
    """Gives the probability below which one of that many classes counts as almost never given."""
    return _RARE / classes


def lasting(switches: np.ndarray) -> np.ndarray:
    """Marks the classes that were always followed by themselves, as a trial's arms are."""
    return (switches.diagonal() == switches.sum(1)) & (switches.diagonal() >= _ATTESTED / 10)


@dataclass(frozen=True)
class Support:
    """Records which treatments training saw. Counts have a row and a column for every class."""

    propensity: PropensityModel  # given a summary of the history
    switches: np.ndarray  # how often the column's class followed the row's
    pairs: np.ndarray  # how often the two were given together

    @cached_property
    def _offsets(self) -> np.ndarray:
        """Gives each treatment's first class, when all classes are numbered in a row."""
        return starts_of(np.array(self.propensity.classes))

    @cached_property
    def _rare(self) -> np.ndarray:
        return rare(np.array(self.propensity.classes))

    @cached_property
    def _counts(self) -> list[np.ndarray]:
        return np.split(self.pairs.diagonal(), self._offsets[1:])

    @cached_property
    def _least(self) -> list[np.ndarray]:
        """Gives each class's chance below which a history almost never gets it. A dose that is
        merely rare in time is ordinary for a history that gets it about as often as others do."""
        each = []
        for count, usual in zip(self._counts, self._rare, strict=True):
            share = count / max(count.sum(), 1)
            rare_in_time = (count >= _ATTESTED) & (share < _SELDOM * usual)
            each.append(np.where(rare_in_time, _RARE * share, usual))
        return each

    @cached_property
    def lasting(self) -> np.ndarray:
        """Marks the classes that no unit ever left."""
        return lasting(self.switches)

    def likely(self, summaries: list[np.ndarray], earlier: np.ndarray) -> list[np.ndarray]:
        """Marks, as [origins, classes] for each treatment, what such histories sometimes get. After
        an `earlier` class that is lasting there is no choice, and `follows` says all."""
        chances = self.propensity.chances(np.hstack(summaries))
        settled = (self.lasting[earlier + self._offsets] & (earlier >= 0)).T[..., None]
        return [
            (x + _PRIOR_ROWS * count / max(count.sum(), 1) ** 2 >= least) | no_choice
            for x, count, least, no_choice in zip(
                chances, self._counts, self._least, settled, strict=True
            )
        ]

    def follows(self, earlier: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Marks the [..., treatments] classes that sometimes follow the earlier ones. This and
        `together` are all that can be said past the origin, where the history is open."""
        from_commonest = earlier == [count.argmax() for count in self._counts]
        own = np.concatenate(self._least)[classes + self._offsets]
        return self._as_often(earlier, classes, np.where(from_commonest, own, self._rare))

    def seldom(self, earlier: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Marks the [..., treatments] switches that a plan may make only a few times."""
        return ~self._as_often(earlier, classes, _SELDOM * self._rare)

    def _as_often(self, earlier: np.ndarray, classes: np.ndarray, least: np.ndarray) -> np.ndarray:
        """Marks switches as common as `least`. Half a count is added, so few rows prove nothing."""
        before = earlier + self._offsets
        counts = self.switches[before, classes + self._offsets] + 0.5
        return (counts >= least * self._followed[before]) | (earlier < 0) | (classes < 0)

    @cached_property
    def _followed(self) -> np.ndarray:
        return self.switches.sum(1)

    def together(self, classes: np.ndarray) -> np.ndarray:
        """Marks the [..., treatments] classes that sometimes go with those listed before them."""
        fine = np.ones(classes.shape, bool)
        offsets = self._offsets
        if len(offsets) == 1:
            return fine
        known = classes >= 0
        used, column = np.unique((classes + offsets)[known], return_inverse=True)
        owner = np.searchsorted(offsets, used, side="right") - 1
        share = np.outer(self.pairs[used, used], self._rare[owner])
        apart = self.pairs[np.ix_(used, used)] + 0.5 < np.minimum(share, share.T)
        apart &= owner[:, None] < owner
        if apart.any():
            row = np.flatnonzero(known) // len(offsets)
            given = np.zeros((classes.size // len(offsets), len(used)), np.float32)
            given[row, column] = 1
            fine[known] = (given @ apart.astype(np.float32))[row, column] == 0
        return fine


def kept_weights(best_epoch: int) -> str:
    """Says in words which weights training kept."""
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
    """Holds a model. Checkpoints and files of format version 1 lack the last three fields."""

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
        """Gives the horizon that was trained, for a method that has one."""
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
        digest, kept = held_out.digest, held_out.kept
        same_table = digest == histories.digest or has_old_digest(histories, digest, kept)
        return kept if same_table else None


@dataclass(frozen=True)
class Position:
    """Says how far the last network of a checkpoint had come."""

    updates: int
    batches: int  # done in the unfinished epoch
    records: str | None = None  # a digest of the table; format version 1 has none
    setbacks: int = 0  # epochs that blew up
