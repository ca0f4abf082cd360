"""Training for G-computation. The joint head takes the classifier's place; nothing is balanced."""

from typing import Any

import torch
from torch import Tensor

from ctfast.backends.seam import Dropout
from ctfast.methods.gformula.line import Lines
from ctfast.methods.gformula.links import chain_of, remembered
from ctfast.methods.step import Batch, Trainer
from ctfast.nn.heads import group_loss, open_backbone
from ctfast.table.schema import Schema

_LONGEST = 1.0  # of a gradient; a narrow component can make one batch's very long
_HEAVIEST = 20.0  # inverse propensity; a treatment with a chance below 5% weighs no more
_COVARIATES = 2  # however many there are, they weigh as much in the loss as this many


class JointTrainer(Trainer):
    loss_names = ("outcome_loss", "joint_loss", "treatment_loss")

    def __init__(
        self, schema: Schema, lines: Tensor | None, *arguments: Any, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self.chain = chain_of(schema, self.config)
        self._lines = None if lines is None else Lines(schema, lines.to(self.device))
        self._remembered = torch.tensor(remembered(schema), dtype=torch.int64, device=self.device)
        self._counts = len(schema.treatments), len(schema.outcomes), len(schema.covariates)

    def _weights(self, surprise: Tensor, scored: Tensor) -> Tensor:
        """Inverse propensities with a mean of 1. A plan also gives treatments where the records
        seldom do, and errors there would otherwise count for little in training."""
        weights = surprise.detach().exp().clamp(max=_HEAVIEST).view_as(scored) * scored
        total, count = self.processes.total(torch.stack([weights.sum(), scored.sum()]))
        return weights * (count / total.clamp(min=1))

    def _losses(
        self, backbone: Tensor, joint: Tensor, batch: Batch, dropout: Dropout | None, weigh: bool
    ) -> Tensor:
        (trunk, head), streams = open_backbone(self.config, backbone), batch.streams
        phi = self.backend.represent(self.config, trunk, streams, dropout)
        prediction = head(phi, batch.treatments)

        links, covariates = sum(self._counts), self._counts[2]
        cuts = [links, 2 * links, 2 * links + sum(link.rounded for link in self.chain.links)]
        values, anchors, tops, following = batch.labels.tensor_split(cuts, -1)
        first, _, last = anchors.split(self._counts, -1)
        if self._lines:
            added, last = self._lines(batch.treatments, streams.values)
            prediction = prediction + added
        seen = [x.index_select(-1, self._remembered) for x in streams.values[2:]]
        parts = (
            [phi, streams.values[0], *seen],
            [batch.treatments, following],
            [values],
            [first, prediction.detach(), last],
            [tops],
        )
        columns = (torch.cat([x.flatten(0, 1).T for x in part]) for part in parts)
        losses, discrete = self.chain.losses(joint, *columns)
        treatments, outcomes, others = (x.sum(0) for x in losses.split(self._counts))
        results = outcomes + others * _COVARIATES / max(covariates, _COVARIATES)
        weights = scored = batch.scored.float()
        if weigh:
            weights = self._weights(discrete[: self._counts[0]].sum(0), scored)
        return torch.stack(
            [
                group_loss(prediction, self.outcome_groups, batch.targets, batch.scored, weights),
                results @ weights.flatten(),
                treatments @ scored.flatten() / self._counts[0],
            ]
        )

    @torch.enable_grad()
    def _step(self, batch: Batch, scalars: Tensor) -> Tensor:
        schedule, per_step, counter = scalars[:3], scalars[4].float(), scalars[5:7].long()
        optimisers = self.backbone, self.classifier
        backbone, joint = (x.weights.detach().requires_grad_() for x in optimisers)
        dropout = Dropout(self.dropout, counter) if self.dropout else None
        losses = self._losses(backbone, joint, batch, dropout, weigh=True) * per_step
        total = losses.sum() * (1 if self.loss_scale is None else self.loss_scale)
        grad = torch.cat(torch.autograd.grad(total, (backbone, joint)))
        grad = self._unscaled(self.processes.total(grad))
        grad /= (grad.norm() / _LONGEST).clamp(min=1)
        for optimiser, part in zip(
            optimisers, grad.split([len(backbone), len(joint)]), strict=True
        ):
            self.backend.adam_ema(optimiser, part, schedule)
        return losses.detach()

    @torch.no_grad()
    def validation_loss(self, batch: Batch) -> Tensor:
        """All three losses, since a rollout needs every link."""
        return self._losses(*self.averages(), batch, None, weigh=False).sum()
