"""One training step: two optimisers, each facing the moving average of the other's weights."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ctfast.backends.graphs import Graphed
from ctfast.backends.seam import Backend, Dropout, Objective, Optimiser, Streams, Term
from ctfast.base.hashing import absorb
from ctfast.nn.config import Config
from ctfast.nn.layout import layout_of
from ctfast.train.processes import ALONE, Processes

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


def alpha_ramp(epoch: float, epochs: int) -> float:
    """The share of α that applies in an epoch, counted from 0."""
    return 2 / (1 + math.exp(-10 * epoch / epochs)) - 1


class Trainer:
    """`graphs` replays steps as CUDA graphs. `scale_loss` keeps float16 gradients in range."""

    loss_names = ("outcome_loss", "balancing_loss", "classifier_loss")

    def __init__(
        self,
        config: Config,
        backend: Backend,
        backbone: Tensor,
        classifier: Tensor,
        *,
        dropout: float = 0.0,
        balancing: str = "confusion",
        outcome_groups: tuple[int, ...] | None = None,
        ema_decay: float = 0.99,
        seed: int = 0,
        graphs: bool = False,
        scale_loss: bool = False,
        processes: Processes = ALONE,
    ) -> None:
        self.config, self.backend, self.device = config, backend, backbone.device
        self.backbone, self.classifier = Optimiser.of(backbone), Optimiser.of(classifier)
        self.dropout, self.balancing, self.ema_decay, self.seed = (
            dropout,
            balancing,
            ema_decay,
            seed,
        )
        self.updates, self.processes = 0, processes
        self.outcome_groups = outcome_groups or (0,) * config.targets
        self.loss_scale = backbone.new_full((), _FIRST_SCALE) if scale_loss else None
        self._graphed = Graphed(self.device) if graphs else None

    def averages(self) -> tuple[Tensor, Tensor]:
        return self.backbone.average, self.classifier.average

    def buffers(self) -> dict[str, Tensor]:
        """All the state besides `updates`, by name."""
        optimisers = {"backbone": self.backbone, "classifier": self.classifier}
        named = {
            f"{part}.{name}": x
            for part, optimiser in optimisers.items()
            for name, x in vars(optimiser).items()
        }
        return named if self.loss_scale is None else named | {"loss_scale": self.loss_scale}

    def step(
        self, batch: Batch, *, learning_rate: float, alpha: float, mean_steps: float
    ) -> Tensor:
        """Returns the outcome, balancing and classifier losses of this rank, before the updates.

        Losses are divided by `mean_steps`, the epoch's mean number of scored steps in a batch.
        The batch's own number would give the steps of short units more weight.
        """
        self.updates = n = self.updates + 1
        decay = min(self.ema_decay, (1 + n) / (10 + n))
        seed = absorb(self.seed, self.processes.rank) if self.processes.rank else self.seed
        counters = [seed, 2 * n % 2**32, seed, (2 * n + 1) % 2**32]
        # All that changes from step to step is in device memory, where a replayed graph reads it.
        scalars = torch.tensor(
            [n, learning_rate, decay, alpha, 1 / mean_steps, *counters],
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
        schedule, (alpha, per_step), counters = (
            scalars[:3],
            scalars[3:5].float(),
            scalars[5:].long(),
        )
        first, grad = self.backbone_gradient(batch, counters[:2], alpha, per_step)
        self.backend.adam_ema(self.backbone, grad, schedule)
        second, grad = self.classifier_gradient(batch, counters[2:], per_step)
        self.backend.adam_ema(self.classifier, grad, schedule)
        losses = torch.cat([first, second]) * per_step
        losses[1:] /= len(self.config.treatment_groups)
        return losses

    def _differentiate(
        self,
        trunk: Tensor,
        batch: Batch,
        counter: Tensor | None,
        *terms: Term,
        trains_trunk: bool = False,
    ) -> tuple[Tensor, Tensor]:
        dropout = Dropout(self.dropout, counter) if self.dropout and counter is not None else None
        objective = Objective(terms, batch.scored, trains_trunk)
        return self.backend.differentiate(self.config, trunk, batch.streams, dropout, objective)

    def _outcome_term(self, head: Tensor, batch: Batch, factor: Tensor | None = None) -> Term:
        term = Term(head, self.outcome_groups, batch.targets, batch.treatments)
        return term if factor is None else replace(term, factor=factor, learns=True)

    def backbone_gradient(
        self, batch: Batch, counter: Tensor, alpha: Tensor, per_step: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The summed outcome and balancing losses, and the backbone's gradient."""
        trunk, head = layout_of(self.config).split(self.backbone.weights)
        groups, reversal = self.config.treatment_groups, self.balancing == "reversal"
        factor = per_step if self.loss_scale is None else per_step * self.loss_scale
        balance = Term(
            self.classifier.average,
            groups,
            batch.labels if reversal else None,
            factor=factor * alpha / (-len(groups) if reversal else len(groups)),
        )
        losses, grad = self._differentiate(
            trunk,
            batch,
            counter,
            self._outcome_term(head, batch, factor),
            balance,
            trains_trunk=True,
        )
        return losses, self._unscaled(self.processes.total(grad))

    def _unscaled(self, grad: Tensor) -> Tensor:
        if self.loss_scale is not None:
            # A gradient that overflows counts as 0 and halves the scale, which otherwise creeps up.
            overflowed = ~grad.isfinite().all()
            grad = (grad / self.loss_scale).masked_fill_(overflowed, 0)
            self.loss_scale.mul_(
                torch.full_like(self.loss_scale, _SCALE_GROWTH).masked_fill_(overflowed, 0.5)
            )
        return grad

    def classifier_gradient(
        self, batch: Batch, counter: Tensor, per_step: Tensor
    ) -> tuple[Tensor, Tensor]:
        trunk, groups = (
            layout_of(self.config).split(self.backbone.average)[0],
            self.config.treatment_groups,
        )
        term = Term(
            self.classifier.weights,
            groups,
            batch.labels,
            factor=per_step / len(groups),
            learns=True,
        )
        losses, grad = self._differentiate(trunk, batch, counter, term)
        return losses, self.processes.total(grad)

    def validation_loss(self, batch: Batch) -> Tensor:
        """The summed outcome loss of the averaged weights."""
        trunk, head = layout_of(self.config).split(self.backbone.average)
        return self._differentiate(trunk, batch, None, self._outcome_term(head, batch))[0][0]
