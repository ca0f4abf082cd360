"""The paper's step: the backbone and the classifier each face the other's moving average."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ctfast.backends.seam import Objective, Term
from ctfast.methods.step import Scalars, Trainer
from ctfast.nn.layout import layout_of
from ctfast.nn.series import Batch


@dataclass(frozen=True)
class Balancer:
    """The backbone learns to predict the outcomes, and to leave the classifier guessing."""

    outcome_groups: tuple[int, ...]
    reversal: bool = False  # whether it raises the classifier's loss, in place of confusing it
    loss_names = ("outcome_loss", "balancing_loss", "classifier_loss")

    def learn(self, trainer: Trainer, batch: Batch, scalars: Scalars) -> Tensor:
        first, grad = self.backbone_gradient(trainer, batch, scalars)
        trainer.update(trainer.backbone, grad, scalars)
        second, grad = self.classifier_gradient(trainer, batch, scalars)
        trainer.update(trainer.heads, grad, scalars)
        losses = torch.cat([first, second]) * scalars.per_step
        losses[1:] /= len(trainer.config.treatment_groups)
        return losses

    def _outcome_term(self, head: Tensor, batch: Batch) -> Term:
        return Term(head, self.outcome_groups, batch.targets.outcomes, batch.treatments)

    def backbone_gradient(
        self, trainer: Trainer, batch: Batch, scalars: Scalars
    ) -> tuple[Tensor, Tensor]:
        """The summed outcome and balancing losses, and the backbone's gradient."""
        trunk, head = layout_of(trainer.config).split(trainer.backbone.weights)
        groups = trainer.config.treatment_groups
        factor = trainer.scaled(scalars.per_step)
        outcome = replace(self._outcome_term(head, batch), factor=factor, learns=True)
        weight = factor * scalars.alpha / len(groups)
        balance = Term(trainer.heads.average, groups, None, factor=weight)
        if self.reversal:
            balance = replace(balance, labels=batch.targets.labels, factor=-weight)
        objective = Objective(
            (outcome, balance), batch.scored, scalars.dropouts[0], trains_trunk=True
        )
        losses, grad = trainer.backend.differentiate(
            trainer.config, trunk, batch.streams, objective
        )
        return losses, trainer.unscaled(trainer.total(grad))

    def classifier_gradient(
        self, trainer: Trainer, batch: Batch, scalars: Scalars
    ) -> tuple[Tensor, Tensor]:
        """The classifier's summed loss, and its gradient."""
        trunk, _ = layout_of(trainer.config).split(trainer.backbone.average)
        groups = trainer.config.treatment_groups
        factor = scalars.per_step / len(groups)
        term = Term(trainer.heads.weights, groups, batch.targets.labels, factor=factor, learns=True)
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
