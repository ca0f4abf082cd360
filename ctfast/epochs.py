"""The training loop: bucketed epochs, validation, early stopping."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ctfast.errors import InputError
from ctfast.series import Packer, Sequences, Targets
from ctfast.trainer import Batch, Trainer, alpha_ramp

_BAR = "{desc}: {percentage:3.0f}%|{bar}| epoch {n:.1f}/{total} [{elapsed}<{remaining}{postfix}]"


@dataclass(frozen=True)
class Epoch:
    batches: Iterator[Batch]
    count: int
    mean_steps: float  # scored steps in a batch, on average


@dataclass(frozen=True)
class Loader:
    """Seeded batches of some sequences."""

    packer: Packer
    targets: Targets
    sequences: Sequences
    batch_size: int
    token_budget: int
    seed: int

    def epoch(self, number: int) -> Epoch:
        lengths = self.sequences.lengths
        buckets = self.packer.backend.bucket(
            lengths, self.batch_size, self.token_budget, self.seed, number
        )
        doubled = len(self.packer.series.streams) == 3
        splits = np.random.default_rng([self.seed, number]).integers(1, lengths + 1)
        batches = (
            self.packer.batch(self.sequences[some], self.targets, splits[some] if doubled else None)
            for some in buckets
        )
        return Epoch(
            batches, len(buckets), (1 + doubled) * int(lengths.sum()) / max(len(buckets), 1)
        )


@dataclass(frozen=True)
class Result:
    backbone: Tensor
    classifier: Tensor
    best_epoch: int  # counted from 1
    log: list[dict[str, Any]]


def _validate(trainer: Trainer, loader: Loader) -> float | None:
    epoch = loader.epoch(0)
    if not epoch.count:
        return None
    total = torch.stack([trainer.validation_loss(batch) for batch in epoch.batches]).sum()
    return float(total) / (epoch.count * epoch.mean_steps)


def run_epochs(
    trainer: Trainer,
    training: Loader,
    validation: Loader,
    *,
    epochs: int,
    patience: int,
    learning_rate: float,
    alpha: float,
    progress: bool,
) -> Result:
    """Keeps the averaged weights with the lowest validation loss, or the last if there is none."""
    log: list[dict[str, Any]] = []
    best, lowest = None, math.inf
    with tqdm(
        total=epochs, desc="training", disable=not progress, mininterval=0.5, bar_format=_BAR
    ) as bar:
        for number in range(epochs):
            epoch, losses = training.epoch(number), []
            ramped = alpha * alpha_ramp(number, epochs)
            for batch in epoch.batches:
                losses.append(
                    trainer.step(
                        batch,
                        learning_rate=learning_rate,
                        alpha=ramped,
                        mean_steps=epoch.mean_steps,
                    )
                )
                bar.update(min(1 / epoch.count, epochs - bar.n))
            outcome, balance, classifier = torch.stack(losses).mean(0).tolist()
            held_out = _validate(trainer, validation)
            weights = trainer.backbone.average, trainer.classifier.average
            if not math.isfinite(
                outcome
                + balance
                + classifier
                + (held_out or 0)
                + sum(float(x.sum()) for x in weights)
            ):
                raise InputError(
                    f"the loss became NaN or infinite in epoch {number + 1}; lower learning_rate "
                    f"(it is {learning_rate:g}), or set wild outcome values aside with valid"
                )
            log.append(
                {
                    "epoch": number + 1,
                    "outcome_loss": outcome,
                    "balancing_loss": balance,
                    "classifier_loss": classifier,
                    "validation_loss": held_out,
                }
            )
            bar.set_postfix_str(
                f"loss {outcome:.4f}"
                + ("" if held_out is None else f", validation {held_out:.4f}"),
                refresh=False,
            )
            if best is None or held_out is None or held_out < lowest:
                best, lowest = (
                    Result(weights[0].clone(), weights[1].clone(), number + 1, log),
                    held_out or 0,
                )
            elif number + 1 - best.best_epoch >= patience:
                break
    assert best is not None
    return best
