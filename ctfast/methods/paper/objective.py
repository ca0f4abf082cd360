"""The paper's step: the backbone and the classifier each face the other's moving average."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ctfast.backends.seam import Objective, Term
from ctfast.methods.step import Learner, Scalars, Trainer
from ctfast.nn.layout import layout_of
from ctfast.nn.series import Batch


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
        return Term(head, self.outcome_groups, batch.targets.outcomes, batch.treatments)

    def backbone_gradient(
        self, trainer: Trainer, batch: Batch, scalars: Scalars
    ) -> tuple[Tensor, Tensor]:
        """The summed outcome and balancing losses, and the backbone's gradient. Without balancing,
        the classifier's loss and gradient follow them."""
        trunk, head = layout_of(trainer.config).split(trainer.backbone.weights)
        groups = trainer.config.treatment_groups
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
        losses, grad = trainer.backend.differentiate(
            trainer.config, trunk, batch.streams, objective
        )
        return losses, trainer.unscaled(trainer.total(grad))

    def classifier_gradient(
        self, trainer: Trainer, batch: Batch, scalars: Scalars
    ) -> tuple[Tensor, Tensor]:
        """The classifier's summed loss, and its gradient."""
        trunk, _ = layout_of(trainer.config).split(trainer.backbone.average)
        term = _classifier_term(trainer, batch, scalars.per_step)
        objective = Objective((term,), batch.scored, scalars.dropouts[1])
        losses, grad = trainer.backend.differentiate(
            trainer.config, trunk, batch.streams, objective
        )
        return losses, trainer.total(grad)

    def validation_loss(self, trainer: Trainer, batch: Batch) -> Tensor:
        trunk, head = layout_of(trainer.config).split(trainer.backbone.average)
        objective = Objective((self._outcome_term(head, batch),), batch.scored)
        losses, _ = trainer.backend.differentiate(trainer.config, trunk, batch.streams, objective)
        return losses[0]
