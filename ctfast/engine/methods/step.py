"""Takes one training step of any method, with its two optimisers, counters and loss scale."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ctfast.engine.backends.graphs import Graphed
from ctfast.engine.backends.interface import Backend, Dropout, Optimiser
from ctfast.engine.nn.batches import Batch
from ctfast.engine.nn.config import Config

Total = Callable[[Tensor], Tensor]  # sums over the processes that train together
_FIRST_SCALE = 2.0**16  # this and the next are the pace of torch.amp.GradScaler
_SCALE_GROWTH = 2 ** (1 / 2000)


class Scalars(NamedTuple):
    """Holds all that changes between steps, on the device, where a replayed graph reads it."""

    schedule: Tensor  # as Backend.adam_ema takes it
    alpha: Tensor
    per_step: Tensor  # what a loss that is summed over steps is multiplied by
    dropouts: tuple[Dropout | None, ...]  # for two passes through the trunk


class FarError(NamedTuple):
    """Holds what held-out rows show to be wrong with the answers past the first step."""

    share: float  # of the first step's squared error
    settled: bool  # whether it is harmless, or within chance


class Learner(Protocol):
    """Defines a method's losses, and how it updates the weights from them."""

    loss_names: tuple[str, ...]  # columns of the training log; the first is "outcome_loss"
    can_stay_linear: bool = False  # whether its initial heads, adding nothing, are a whole model
    enough_steps: float = math.inf  # to have trained on, before training may hurry to its end

    def learn(self, trainer: "Trainer", batch: Batch, scalars: Scalars) -> Tensor:
        """Updates both optimisers, and returns the losses before that. It is replayed as a CUDA
        graph, so it must never wait for the device."""

    def validation_loss(self, trainer: "Trainer", batch: Batch) -> Tensor:
        """Sums the averaged weights' loss over the scored steps. It chooses the epoch."""

    def far_error(self, trainer: "Trainer", batches: Iterable[Batch], rows: int) -> FarError | None:
        """Judges the averaged weights' later steps on `rows` scored steps, if it trains them."""
        return None


@dataclass(eq=False)
class Trainer:
    """Holds a network in training, and takes its steps."""

    config: Config
    backend: Backend
    learner: Learner
    backbone: Optimiser
    heads: Optimiser
    dropout: float = 0.0
    ema_decay: float = 0.99
    seed: int = 0  # of the dropout masks
    graphs: bool = False  # whether steps are replayed as CUDA graphs
    scale_loss: bool = False  # keeps float16 gradients in range
    all_reduce: Total | None = None  # with several processes
    updates: int = 0

    def __post_init__(self) -> None:
        self.device = self.backbone.weights.device
        self.loss_scale = torch.tensor(_FIRST_SCALE, device=self.device)
        self._graphed = Graphed(self.device) if self.graphs else None

    def total(self, x: Tensor) -> Tensor:
        """Sums over the processes that train together, in place."""
        if self.all_reduce is None:
            return x
        return self._graphed.outside(self.all_reduce, x) if self._graphed else self.all_reduce(x)

    def averages(self) -> tuple[Tensor, Tensor]:
        return self.backbone.average, self.heads.average

    def buffers(self) -> dict[str, Tensor]:
        """Gives all the state besides `updates`, by name."""
        named = {f"backbone.{name}": x for name, x in vars(self.backbone).items()}
        named |= {f"heads.{name}": x for name, x in vars(self.heads).items()}
        return named | {"loss_scale": self.loss_scale} if self.scale_loss else named

    def restart(self, weights: tuple[Tensor, ...]) -> None:
        """Starts again from this backbone and these heads, as if there had been no update yet."""
        self.updates = 0
        for optimiser, own in zip((self.backbone, self.heads), weights, strict=True):
            fresh = vars(Optimiser.of(own))
            for name, x in vars(optimiser).items():
                x.copy_(fresh[name])

    def step(
        self, batch: Batch, *, learning_rate: float, alpha: float, mean_steps: float
    ) -> Tensor:
        """Returns this process's losses, before the updates.

        Losses are divided by `mean_steps`, the epoch's mean number of scored steps in a batch.
        The batch's own number would give the steps of short units more weight.
        """
        self.updates = n = self.updates + 1
        decay = min(self.ema_decay, (1 + n) / (10 + n))
        counters = [self.seed, 2 * n % 2**32, self.seed, (2 * n + 1) % 2**32]
        numbers = torch.tensor(
            [n, learning_rate, decay, alpha, 1 / mean_steps, *counters],
            dtype=torch.float64,
            pin_memory=self.device.type == "cuda",
        ).to(self.device, non_blocking=True)
        if self._graphed is None:
            return self._learn(numbers, batch)
        return self._graphed(
            lambda first, *rest: self._learn(first, batch.holding(*rest)), numbers, *batch.tensors()
        )

    def _learn(self, numbers: Tensor, batch: Batch) -> Tensor:
        alpha, per_step = numbers[3:5].float()
        counters = numbers[5:].long().split(2)
        dropouts = tuple(Dropout(self.dropout, x) if self.dropout else None for x in counters)
        return self.learner.learn(self, batch, Scalars(numbers[:3], alpha, per_step, dropouts))

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self.loss_scale if self.scale_loss else loss

    def unscaled(self, grad: Tensor) -> Tensor:
        """A gradient that overflows counts as 0 and halves the scale, which otherwise creeps up."""
        if not self.scale_loss:
            return grad
        overflowed = ~grad.isfinite().all()
        grad = (grad / self.loss_scale).masked_fill_(overflowed, 0)
        growth = torch.full_like(self.loss_scale, _SCALE_GROWTH)
        self.loss_scale.mul_(growth.masked_fill_(overflowed, 0.5))
        return grad

    def decay(self, optimiser: Optimiser, decays: Tensor, scalars: Scalars) -> None:
        """Shrinks each weight by its own decay, times the learning rate."""
        _, rate, _ = scalars.schedule
        optimiser.weights.mul_(1 - (rate.float() * decays).clamp(max=1))

    def update(self, optimiser: Optimiser, grad: Tensor, scalars: Scalars) -> None:
        self.backend.adam_ema(optimiser, grad, scalars.schedule)
