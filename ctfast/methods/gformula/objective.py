"""G-computation's step: the outcome head and the joint head learn together. Nothing is balanced."""

import torch
from torch import Tensor

from ctfast.methods.gformula.odds import odds_decays
from ctfast.methods.protocol import weight_power
from ctfast.methods.step import Learner, Scalars, Trainer
from ctfast.nn.chain import Chain, Examples
from ctfast.nn.columns import Columns
from ctfast.nn.config import Config
from ctfast.nn.heads import group_loss, open_backbone
from ctfast.nn.joint import Lines, Odds
from ctfast.nn.series import Batch

_LONGEST = 1.0  # of a gradient; a narrow component can make one batch's very long
_HEAVIEST = 20.0  # inverse propensity; a treatment with a chance below 5% weighs no more
_COVARIATES = 2  # however many there are, they weigh as much in the loss as this many


def _as_rows(*parts: Tensor) -> Tensor:
    """Some [batch, steps, width] tensors as one [batch * steps, all widths]."""
    return torch.cat(parts, -1).flatten(0, 1)


def _inverse_propensities(trainer: Trainer, surprise: Tensor, scored: Tensor) -> Tensor:
    """Row weights with a mean of 1. A plan also gives treatments where the records seldom do, and
    errors there would otherwise count for little in training."""
    weights = surprise.detach().exp().clamp(max=_HEAVIEST).view_as(scored) * scored
    total, count = trainer.total(torch.stack([weights.sum(), scored.sum()]))
    return weights * (count / total.clamp(min=1))


class JointLearner(Learner):
    """See step.Learner."""

    loss_names = ("outcome_loss", "joint_loss", "treatment_loss")

    def __init__(
        self,
        columns: Columns,
        config: Config,
        chain: Chain,
        lines: Lines | None,
        odds: Odds | None,
        on: torch.device,
    ) -> None:
        self._columns = columns
        self._chain = chain
        self._lines = lines
        self._odds = odds
        self._decays = odds_decays(columns, config).to(on)
        self._remembered = torch.tensor(columns.remembered, dtype=torch.int64, device=on)

    def _losses(
        self, trainer: Trainer, weights: tuple[Tensor, ...], batch: Batch, scalars: Scalars | None
    ) -> Tensor:
        """The three summed losses, for the weights of a backbone and a joint head. Without a
        training step's scalars, nothing is dropped out and all rows weigh the same."""
        backbone, joint = weights
        dropout = scalars.dropouts[0] if scalars else None
        streams = batch.streams.values
        targets = batch.targets

        # The outcome head gives each outcome's mean, on which its link is then centred.
        trunk, head = open_backbone(trainer.config, backbone)
        phi = trainer.backend.represent(trainer.config, trunk, batch.streams, dropout)
        means = head(phi, batch.treatments)
        covariate_anchors = targets.covariate_anchors
        if self._lines:
            added, covariate_anchors = self._lines(batch.treatments, streams)
            means = means + added
        if self._odds:
            means = means + self._odds(batch.treatments, streams, batch.streams.static)

        # Every link is scored on the records' value, given the records' values of those before it.
        covariates = [x.index_select(-1, self._remembered) for x in streams[2:]]
        examples = Examples(
            context=_as_rows(phi, streams[0], *covariates),
            inputs=_as_rows(batch.treatments, targets.next_outcomes, targets.next_covariates),
            values=_as_rows(targets.values),
            anchors=_as_rows(targets.dose_anchors, means.detach(), covariate_anchors),
            tops=_as_rows(targets.tops),
        )
        by_link, surprise = trainer.backend.chain_losses(self._chain, joint, examples)
        link = torch.arange(len(by_link), device=by_link.device)[:, None]
        by_link = by_link * (link < targets.reached.flatten())
        treatments = len(self._columns.treatments)
        others = len(self._columns.covariates)
        by_role = by_link.split([treatments, len(self._columns.outcomes), others])
        of_treatments, of_outcomes, of_covariates = (x.sum(0) for x in by_role)
        of_results = of_outcomes + of_covariates * _COVARIATES / max(others, _COVARIATES)

        # The treatments' own loss is never weighted, since the weights come from it.
        rows = scored = batch.scored.float()
        if scalars:
            power = weight_power(self._columns)
            rows = _inverse_propensities(trainer, power * surprise[:treatments].sum(0), scored)
        groups = self._columns.outcome_groups
        outcome_loss = group_loss(means, groups, targets.outcomes, batch.scored, rows)
        joint_loss = of_results @ rows.flatten()
        treatment_loss = of_treatments @ scored.flatten() / treatments
        return torch.stack([outcome_loss, joint_loss, treatment_loss])

    @torch.enable_grad()
    def learn(self, trainer: Trainer, batch: Batch, scalars: Scalars) -> Tensor:
        optimisers = trainer.backbone, trainer.heads
        weights = tuple(x.weights.detach().requires_grad_() for x in optimisers)
        losses = self._losses(trainer, weights, batch, scalars) * scalars.per_step
        grad = torch.cat(torch.autograd.grad(trainer.scaled(losses.sum()), weights))
        grad = trainer.unscaled(trainer.total(grad))
        grad /= (grad.norm() / _LONGEST).clamp(min=1)
        if self._odds:
            trainer.decay(trainer.backbone, self._decays, scalars)
        for optimiser, part in zip(optimisers, grad.split([len(x) for x in weights]), strict=True):
            trainer.update(optimiser, part, scalars)
        return losses.detach()

    @torch.no_grad()
    def validation_loss(self, trainer: Trainer, batch: Batch) -> Tensor:
        """All three losses, since a rollout needs every link."""
        return self._losses(trainer, trainer.averages(), batch, None).sum()
