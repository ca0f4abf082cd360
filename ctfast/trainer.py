"""One training step: two optimisers, each facing the moving average of the other's weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ctfast.backends.seam import Backend, Dropout, Optimiser, Streams
from ctfast.config import Config
from ctfast.heads import open_backbone, open_classifier, outcome_loss, treatment_loss

BALANCING = ("confusion", "reversal")


@dataclass(frozen=True)
class Batch:
    """Past a sequence's length, all but `streams` must be finite."""

    streams: Streams
    treatments: Tensor  # A(t): [batch, steps, width]
    labels: Tensor  # the class of each treatment in A(t): [batch, steps, groups]
    targets: Tensor  # Y(t + 1), encoded; NaN where not measured: [batch, steps, targets]
    scored: Tensor  # [batch, steps], bool


def alpha_ramp(epoch: int, epochs: int) -> float:
    """The share of α that applies in an epoch, counted from 0."""
    return 2 / (1 + math.exp(-10 * epoch / epochs)) - 1


class Trainer:
    def __init__(
        self,
        config: Config,
        backend: Backend,
        backbone: Tensor,
        classifier: Tensor,
        *,
        dropout: float = 0.0,
        balancing: str = "confusion",
        ema_decay: float = 0.99,
        seed: int = 0,
    ) -> None:
        self.config, self.backend = config, backend
        self.backbone, self.classifier = Optimiser.of(backbone), Optimiser.of(classifier)
        self.dropout, self.balancing, self.ema_decay, self.seed = (
            dropout,
            balancing,
            ema_decay,
            seed,
        )
        self.updates = 0

    def step(
        self, batch: Batch, *, learning_rate: float, alpha: float, mean_steps: float
    ) -> Tensor:
        """Returns the outcome, balancing and classifier losses before their updates.

        Losses are divided by `mean_steps`, the epoch's mean number of scored steps in a batch.
        The batch's own number would give the steps of short units more weight.
        """
        self.updates = n = self.updates + 1
        decay = min(self.ema_decay, (1 + n) / (10 + n))
        schedule = torch.tensor([n, learning_rate, decay], dtype=torch.float64)
        counters = torch.tensor([[self.seed, 2 * n], [self.seed, 2 * n + 1]])
        counters = counters.to(self.backbone.weights.device)

        outcome, balance, grad = self.backbone_gradient(batch, counters[0], alpha, mean_steps)
        self.backend.adam_ema(self.backbone, grad, schedule)
        classifier, grad = self.classifier_gradient(batch, counters[1], mean_steps)
        self.backend.adam_ema(self.classifier, grad, schedule)
        return torch.stack([outcome, balance, classifier])

    def _represent(self, trunk: Tensor, batch: Batch, counter: Tensor) -> Tensor:
        dropout = Dropout(self.dropout, counter) if self.dropout else None
        return self.backend.represent(self.config, trunk, batch.streams, dropout)

    @torch.enable_grad()
    def backbone_gradient(
        self, batch: Batch, counter: Tensor, alpha: float, mean_steps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        live = self.backbone.weights.detach().requires_grad_()
        trunk, outcome_head = open_backbone(self.config, live)
        phi = self._represent(trunk, batch, counter)
        outcome = outcome_loss(outcome_head(phi, batch.treatments), batch.targets, batch.scored)
        logits = open_classifier(self.config, self.classifier.average)(phi)
        reversal = self.balancing == "reversal"
        balance = treatment_loss(
            self.config, logits, batch.labels if reversal else None, batch.scored
        )
        loss = (outcome + (-alpha if reversal else alpha) * balance) / mean_steps
        (grad,) = torch.autograd.grad(loss, live)
        return outcome.detach() / mean_steps, balance.detach() / mean_steps, grad

    @torch.enable_grad()
    def classifier_gradient(
        self, batch: Batch, counter: Tensor, mean_steps: float
    ) -> tuple[Tensor, Tensor]:
        trunk, _ = open_backbone(self.config, self.backbone.average)
        live = self.classifier.weights.detach().requires_grad_()
        logits = open_classifier(self.config, live)(self._represent(trunk, batch, counter))
        loss = treatment_loss(self.config, logits, batch.labels, batch.scored) / mean_steps
        (grad,) = torch.autograd.grad(loss, live)
        return loss.detach(), grad

    def validation_loss(self, batch: Batch) -> Tensor:
        """The summed outcome loss of the averaged weights."""
        trunk, outcome_head = open_backbone(self.config, self.backbone.average)
        phi = self.backend.represent(self.config, trunk, batch.streams, None)
        return outcome_loss(outcome_head(phi, batch.treatments), batch.targets, batch.scored)
