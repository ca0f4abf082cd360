"""Implements the paper's method: a balanced representation, and a rollout of means.

In training, the backbone and the classifier each face the other's moving average. In a rollout,
each predicted outcome is fed back as if it had been seen, and there are no covariates.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.engine.backends.definitions import DecodeState, mean_step
from ctfast.engine.backends.interface import Objective, Rollout, Runner, Term
from ctfast.engine.methods import protocol
from ctfast.engine.methods.protocol import Ability, Answers, Constants, Sampling, TensorQuestion
from ctfast.engine.methods.step import Learner, Scalars, Trainer
from ctfast.engine.nn.batches import Batch, Streams, Targets, at_last
from ctfast.engine.nn.columns import Columns
from ctfast.engine.nn.config import Config, layout_of
from ctfast.engine.nn.encodings import decode
from ctfast.engine.nn.heads import open_backbone
from ctfast.engine.nn.regimes import Regimes
from ctfast.engine.prefill import Chunk
from ctfast.engine.trajectories import Trajectories


class WeightedTargets(NamedTuple):
    """Adds to Targets how far each step's outcomes count."""

    labels: np.ndarray
    outcomes: np.ndarray
    weights: np.ndarray


def _classifier_term(trainer: Trainer, batch: Batch, factor: Tensor) -> Term:
    groups = trainer.config.treatment_groups
    labels = batch.targets.labels
    return Term(trainer.heads.weights, groups, labels, factor=factor / len(groups), learns=True)


@dataclass(frozen=True)
class Balancer(Learner):
    """The backbone learns to predict the outcomes, and to leave the classifier guessing."""

    outcome_groups: tuple[int, ...]
    reversal: bool = False  # whether it raises the classifier's loss, in place of confusing it
    balances: bool = True  # without it, the classifier only watches, and needs no pass of its own
    loss_names = ("outcome_loss", "balancing_loss", "classifier_loss")

    def learn(self, trainer: Trainer, batch: Batch, scalars: Scalars) -> Tensor:
        losses, grad = self.backbone_gradient(trainer, batch, scalars)
        size = len(trainer.backbone.weights)
        trainer.update(trainer.backbone, grad[:size], scalars)
        if self.balances:
            second, grad = self.classifier_gradient(trainer, batch, scalars)
            losses = torch.cat([losses, second])
        trainer.update(trainer.heads, grad[-len(trainer.heads.weights) :], scalars)
        losses = losses * scalars.per_step
        losses[1:].div_(len(trainer.config.treatment_groups))
        return losses

    def _outcome_term(self, head: Tensor, batch: Batch) -> Term:
        term = Term(head, self.outcome_groups, batch.targets.outcomes, batch.treatments)
        is_weighted = isinstance(batch.targets, WeightedTargets)
        return replace(term, weights=batch.targets.weights[..., 0]) if is_weighted else term

    def backbone_gradient(
        self, trainer: Trainer, batch: Batch, scalars: Scalars
    ) -> tuple[Tensor, Tensor]:
        """Gives the summed outcome and balancing losses, and the backbone's gradient. Without
        balancing, the classifier's loss and gradient follow them."""
        config = trainer.config
        trunk, head = layout_of(config).split(trainer.backbone.weights)
        groups = config.treatment_groups
        factor = trainer.scaled(scalars.per_step)
        outcome = replace(self._outcome_term(head, batch), factor=factor, learns=True)
        weight = factor * scalars.alpha / len(groups)
        balance = Term(trainer.heads.average, groups, None, factor=weight)
        if self.reversal:
            balance = replace(balance, labels=batch.targets.labels, factor=-weight)
        terms = [outcome, balance]
        if not self.balances:
            terms.append(replace(_classifier_term(trainer, batch, factor), detached=True))
        objective = Objective(tuple(terms), batch.scored, scalars.dropouts[0], trains_trunk=True)
        losses, grad = trainer.backend.differentiate(config, trunk, batch.streams, objective)
        return losses, trainer.unscaled(trainer.total(grad))

    def classifier_gradient(
        self, trainer: Trainer, batch: Batch, scalars: Scalars
    ) -> tuple[Tensor, Tensor]:
        """Gives the classifier's summed loss, and its gradient."""
        config = trainer.config
        trunk, _ = layout_of(config).split(trainer.backbone.average)
        term = _classifier_term(trainer, batch, scalars.per_step)
        objective = Objective((term,), batch.scored, scalars.dropouts[1])
        losses, grad = trainer.backend.differentiate(config, trunk, batch.streams, objective)
        return losses, trainer.total(grad)

    def validation_loss(self, trainer: Trainer, batch: Batch) -> Tensor:
        trunk, head = layout_of(trainer.config).split(trainer.backbone.average)
        objective = Objective((self._outcome_term(head, batch),), batch.scored)
        losses, _ = trainer.backend.differentiate(trainer.config, trunk, batch.streams, objective)
        return losses[0]


@dataclass(frozen=True)
class MeanFutures:
    """Implements Futures by feeding each predicted outcome back as if it had been seen."""

    columns: Columns
    decoding: DecodeState
    level: Tensor  # the latest outcomes

    def _inputs(self, treatments: np.ndarray) -> Tensor:
        return self.decoding.runner.tensor(self.columns.treatment_inputs(treatments))

    def select(self, index: np.ndarray) -> "MeanFutures":
        return MeanFutures(self.columns, self.decoding.select(index), self.level[index])

    def expected(self, index: np.ndarray, treatments: np.ndarray) -> np.ndarray:
        inputs = self._inputs(treatments)
        prediction = self.decoding.runner.predict(self.decoding.phi[index], inputs)
        level, _ = decode(self.columns.outcomes, prediction, self.level[index])
        return level.cpu().numpy()

    def after(self, treatments: np.ndarray) -> "MeanFutures":
        inputs = self._inputs(treatments)
        decoding, level = mean_step(self.decoding, self.columns.outcomes, self.level, inputs)
        return MeanFutures(self.columns, decoding, level)


@dataclass(frozen=True)
class MeanPredictor:
    """Implements Predictor with the paper's rollout of means."""

    columns: Columns
    runner: Runner

    def futures(self, chunk: Chunk, room: int, sampling: Sampling) -> MeanFutures:
        level = self.runner.tensor(chunk.snapshot.matrix(self.columns.outcome_names))
        decoding = DecodeState.at(self.runner, chunk.starts[self.runner], room)
        return MeanFutures(self.columns, decoding, level)

    def follow(self, chunk: Chunk, regimes: Regimes, sampling: Sampling) -> Answers:
        level = chunk.snapshot.matrix(self.columns.outcome_names)
        plans = self.columns.treatment_inputs(regimes.values)
        rollout = Rollout(chunk.starts[self.runner], level, plans, self.columns.outcomes)
        return Answers(self.runner.backend.roll_out(self.runner, rollout))


class Paper(protocol.Method):
    name = "paper"
    title = "the paper's rollout"
    abilities = frozenset({Ability.CALIBRATION, Ability.BALANCING, Ability.GRADIENTS})
    # A hazard often depends on the time since a unit's start, which cropping hides.
    event_defaults: ClassVar[dict[str, Any]] = {"crop": 0.0}
    masks_covariates = True

    def __init__(self, columns: Columns, config: Config) -> None:
        super().__init__(columns, config)
        self.heads = layout_of(config).classifier

    def targets(self, data: Trajectories, kept: np.ndarray) -> Targets | WeightedTargets:
        if data.last_seen is None:
            return data.targets()
        return WeightedTargets(*data.targets(), data.next_weights[:, None].astype(np.float32))

    def learner(self, settings: dict[str, Any], constants: Constants, on: torch.device) -> Balancer:
        reversal = settings["balancing"] == "reversal"
        return Balancer(self.columns.outcome_groups, reversal, balances=settings["alpha"] > 0)

    def predictor(self, runner: Runner, network: protocol.Trained, member: int) -> MeanPredictor:
        return MeanPredictor(self.columns, runner)

    def expected(self, question: TensorQuestion, network: protocol.Trained) -> Tensor:
        """Rolls the means out without a cache, so that they have gradients."""
        represent, streams, levels, plans = question
        units, count, horizon, _ = plans.shape

        def for_each_plan(x: Tensor) -> Tensor:
            return x[:, None].expand(units, count, *x.shape[1:]).flatten(0, 1)

        values = [for_each_plan(F.pad(x, (0, 0, 0, horizon))) for x in streams.values]
        static, splits, level = map(for_each_plan, (streams.static, streams.lengths, levels))
        _, head = open_backbone(self.config, network.backbone)
        steps = torch.arange(values[0].shape[1], device=plans.device)
        answers = []
        for ahead, treatments in enumerate(plans.flatten(0, 1).unbind(1)):
            lengths = splits + ahead
            phi = at_last(represent(Streams(tuple(values), static, lengths, splits)), lengths)
            level, inputs = decode(self.columns.outcomes, head(phi, treatments).double(), level)
            answers.append(level)
            is_next = (steps == lengths[:, None])[..., None]
            values[0] = torch.where(is_next, treatments[:, None], values[0])
            values[1] = torch.where(is_next, inputs[:, None], values[1])
        return torch.stack(answers, 1).unflatten(0, (units, count))
