"""One training step: two optimisers, each facing the moving average of the other's weights."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ctfast.backends.seam import Backend, Dropout, Optimiser, Streams
from ctfast.config import Config
from ctfast.graphs import Graphed
from ctfast.heads import open_backbone, open_classifier, outcome_loss, treatment_loss

BALANCING = ("confusion", "reversal")
_FIRST_SCALE, _SCALE_GROWTH = 2.0**16, 2 ** (1 / 2000)  # the pace of torch.amp.GradScaler


@dataclass(frozen=True)
class Batch:
    """Past a sequence's length, all but `streams` must be finite."""

    streams: Streams
    treatments: Tensor  # A(t): [batch, steps, width]
    labels: Tensor  # the class of each treatment in A(t): [batch, steps, groups]
    targets: Tensor  # Y(t + 1), encoded; NaN where not measured: [batch, steps, targets]
    scored: Tensor  # [batch, steps], bool

    def tensors(self) -> tuple[Tensor, ...]:
        s = self.streams
        return (
            self.treatments,
            self.labels,
            self.targets,
            self.scored,
            s.static,
            s.lengths,
            s.splits,
            *s.values,
        )

    @staticmethod
    def of(*tensors: Tensor) -> "Batch":
        return Batch(Streams(tensors[7:], *tensors[4:7]), *tensors[:4])


def alpha_ramp(epoch: int, epochs: int) -> float:
    """The share of α that applies in an epoch, counted from 0."""
    return 2 / (1 + math.exp(-10 * epoch / epochs)) - 1


class Trainer:
    """`graphs` replays steps as CUDA graphs. `scale_loss` keeps float16 gradients in range."""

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
        graphs: bool = False,
        scale_loss: bool = False,
    ) -> None:
        self.config, self.backend, self.device = config, backend, backbone.device
        self.backbone, self.classifier = Optimiser.of(backbone), Optimiser.of(classifier)
        self.dropout, self.balancing, self.ema_decay, self.seed = (
            dropout,
            balancing,
            ema_decay,
            seed,
        )
        self.updates = 0
        self.loss_scale = backbone.new_full((), _FIRST_SCALE) if scale_loss else None
        self._graphed = Graphed(self.device) if graphs else None

    def step(
        self, batch: Batch, *, learning_rate: float, alpha: float, mean_steps: float
    ) -> Tensor:
        """Returns the outcome, balancing and classifier losses before their updates.

        Losses are divided by `mean_steps`, the epoch's mean number of scored steps in a batch.
        The batch's own number would give the steps of short units more weight.
        """
        self.updates = n = self.updates + 1
        decay = min(self.ema_decay, (1 + n) / (10 + n))
        counters = [self.seed, 2 * n % 2**32, self.seed, (2 * n + 1) % 2**32]
        # All that changes from step to step is in device memory, where a replayed graph reads it.
        scalars = torch.tensor(
            [n, learning_rate, decay, alpha, mean_steps, *counters],
            dtype=torch.float64,
            pin_memory=self.device.type == "cuda",
        ).to(self.device, non_blocking=True)
        if self._graphed is None:
            return self._step(batch, scalars)
        return self._graphed(
            lambda scalars, *tensors: self._step(Batch.of(*tensors), scalars),
            scalars,
            *batch.tensors(),
        )

    def _step(self, batch: Batch, scalars: Tensor) -> Tensor:
        schedule, (alpha, mean_steps), counters = (
            scalars[:3],
            scalars[3:5].float(),
            scalars[5:].long(),
        )
        outcome, balance, grad = self.backbone_gradient(batch, counters[:2], alpha, mean_steps)
        self.backend.adam_ema(self.backbone, grad, schedule)
        classifier, grad = self.classifier_gradient(batch, counters[2:], mean_steps)
        self.backend.adam_ema(self.classifier, grad, schedule)
        return torch.stack([outcome, balance, classifier]) / mean_steps

    def _represent(self, trunk: Tensor, batch: Batch, counter: Tensor) -> Tensor:
        dropout = Dropout(self.dropout, counter) if self.dropout else None
        return self.backend.represent(self.config, trunk, batch.streams, dropout)

    def _scaled_gradient(self, loss: Tensor, weights: Tensor) -> Tensor:
        """A gradient that overflows counts as 0 and halves the scale, which otherwise creeps up."""
        if self.loss_scale is None:
            return torch.autograd.grad(loss, weights)[0]
        grad = torch.autograd.grad(loss * self.loss_scale, weights)[0] / self.loss_scale
        overflowed = ~grad.isfinite().all()
        self.loss_scale.mul_(
            torch.full_like(self.loss_scale, _SCALE_GROWTH).masked_fill_(overflowed, 0.5)
        )
        return grad.masked_fill_(overflowed, 0)

    @torch.enable_grad()
    def backbone_gradient(
        self, batch: Batch, counter: Tensor, alpha: Tensor, mean_steps: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The summed outcome and balancing losses, and the gradient."""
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
        return outcome.detach(), balance.detach(), self._scaled_gradient(loss, live)

    @torch.enable_grad()
    def classifier_gradient(
        self, batch: Batch, counter: Tensor, mean_steps: Tensor
    ) -> tuple[Tensor, Tensor]:
        trunk, _ = open_backbone(self.config, self.backbone.average)
        live = self.classifier.weights.detach().requires_grad_()
        logits = open_classifier(self.config, live)(self._represent(trunk, batch, counter))
        loss = treatment_loss(self.config, logits, batch.labels, batch.scored)
        return loss.detach(), torch.autograd.grad(loss / mean_steps, live)[0]

    def validation_loss(self, batch: Batch) -> Tensor:
        """The summed outcome loss of the averaged weights."""
        trunk, outcome_head = open_backbone(self.config, self.backbone.average)
        phi = self.backend.represent(self.config, trunk, batch.streams, None)
        return outcome_loss(outcome_head(phi, batch.treatments), batch.targets, batch.scored)
