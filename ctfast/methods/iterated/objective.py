"""The plan head's step: it learns the next outcome, and what its average expects from there."""

from dataclasses import replace

import torch
from torch import Tensor

from ctfast.backends.seam import Objective, Regression, Term
from ctfast.methods.iterated.courses import random_courses
from ctfast.methods.iterated.priors import decays
from ctfast.methods.iterated.values import values_of
from ctfast.methods.step import Scalars, Trainer
from ctfast.nn.config import Config
from ctfast.nn.layout import layout_of
from ctfast.nn.plan_head import PlanHead, forms_of
from ctfast.nn.series import Batch
from ctfast.table.schema import Schema

_COURSES = 2048


class Regressor:
    """See step.Learner. The outcome head trains too, without row weights. It answers no plan, but
    it keeps Φ informative about the usual rows, which the weights play down."""

    loss_names = ("outcome_loss", "plan_loss")

    def __init__(self, schema: Schema, config: Config, depth: int, on: torch.device) -> None:
        self.config = config
        self.outcome_groups = schema.outcome_groups
        self.forms = forms_of(schema.outcomes).to(on)
        self.decays = decays(schema, config).to(on)
        self.courses = torch.from_numpy(random_courses(schema, _COURSES, depth)).to(on)
        shares = 1 / torch.arange(1.0, depth + 1, device=on)  # later targets rest on earlier ones
        self.shares = shares / shares.sum()

    def _first_depth(self, weights: Tensor, batch: Batch) -> Regression:
        """Of the next outcome, under the treatment that was given."""
        targets = batch.targets
        return Regression(
            head=PlanHead(weights, self.forms),
            teacher=weights,
            teacher_phi=None,
            values=values_of(self.config, batch.streams),
            plans=batch.treatments[:, :, None],
            labels=targets.outcomes,
            shifts=targets.shifts,
            ratios=targets.ratios,
            weights=targets.weights[..., 0],
            factors=self.shares[:1],
        )

    def _all_depths(self, trainer: Trainer, batch: Batch, update: Tensor) -> Regression:
        """Each row takes another random plan at every update, after its own treatment."""
        plans = self.courses[(batch.targets.keys[..., 0].long() + update.long()) % _COURSES]
        plans[:, :, 0] = batch.treatments
        average, _ = layout_of(self.config).split(trainer.backbone.average)
        return replace(
            self._first_depth(trainer.heads.weights, batch),
            teacher=trainer.heads.average,
            teacher_phi=trainer.backend.represent(self.config, average, batch.streams, None),
            plans=plans,
        )

    def learn(self, trainer: Trainer, batch: Batch, scalars: Scalars) -> Tensor:
        update, _, _ = scalars.schedule
        factor = trainer.scaled(scalars.per_step)
        trunk, head = layout_of(self.config).split(trainer.backbone.weights)
        labels = batch.targets.outcomes
        term = Term(head, self.outcome_groups, labels, batch.treatments, factor, learns=True)
        regression = replace(self._all_depths(trainer, batch, update), factors=self.shares * factor)
        objective = Objective((term,), batch.scored, scalars.dropouts[0], True, regression)
        losses, grad = trainer.backend.differentiate(self.config, trunk, batch.streams, objective)

        grad = trainer.unscaled(trainer.total(grad))
        backbone_grad, head_grad = grad.split([len(trainer.backbone.weights), len(self.decays)])
        trainer.decay(trainer.heads, self.decays, scalars)
        trainer.update(trainer.backbone, backbone_grad, scalars)
        trainer.update(trainer.heads, head_grad, scalars)
        return torch.stack([losses[0], losses[1:] @ self.shares]) * scalars.per_step

    def validation_loss(self, trainer: Trainer, batch: Batch) -> Tensor:
        """Only the first depth has a target that stands still."""
        backbone, head = trainer.averages()
        trunk, _ = layout_of(self.config).split(backbone)
        objective = Objective((), batch.scored, regression=self._first_depth(head, batch))
        losses, _ = trainer.backend.differentiate(self.config, trunk, batch.streams, objective)
        return losses[0]
