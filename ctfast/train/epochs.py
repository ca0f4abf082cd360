"""The training loop: epochs, validation and early stopping, from any point that it has reached."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ctfast.artifact.record import Trained
from ctfast.base.errors import InputError
from ctfast.methods.step import Trainer, alpha_ramp
from ctfast.train.loader import Loader
from ctfast.train.settings import Settings

_BAR = "{desc}: {percentage:3.0f}%|{bar}| epoch {n:.1f}/{total} [{elapsed}<{remaining}{postfix}]"


@dataclass
class Run:
    """How far training has come. With the trainer's state, this is all that a checkpoint needs."""

    losses: Tensor  # this rank's, summed over the batches of the unfinished epoch
    batches: int = 0  # done in that epoch
    log: list[dict[str, Any]] = field(default_factory=list)  # an entry for each finished epoch
    best_epoch: int = 0  # counted from 1
    best: tuple[Tensor, ...] = ()  # its averaged backbone and classifier
    lines: Tensor | None = None  # fitted before the first epoch

    def trained(self, trainer: Trainer) -> Trained:
        backbone, classifier = (x.cpu() for x in self.best or trainer.averages())
        return Trained(backbone, classifier, self.log, self.best_epoch, self.lines)


def _validate(trainer: Trainer, loader: Loader) -> float | None:
    epoch = loader.epoch(0)
    if not epoch.count:
        return None
    total = torch.stack([trainer.validation_loss(batch) for batch in epoch.batches]).sum(
        0, keepdim=True
    )
    return float(trainer.processes.total(total)) / (epoch.count * epoch.mean_steps)


def _finish_epoch(run: Run, trainer: Trainer, validation: Loader, learning_rate: float) -> None:
    """Keeps the averaged weights with the lowest validation loss, or the last if there is none."""
    losses = (trainer.processes.total(run.losses) / run.batches).tolist()
    held_out, weights = _validate(trainer, validation), trainer.averages()
    if not math.isfinite(sum(losses) + (held_out or 0) + float(torch.cat(weights).sum())):
        raise InputError(
            f"the loss became NaN or infinite in epoch {len(run.log) + 1}; lower learning_rate "
            f"(it is {learning_rate:g}), or set wild outcome values aside with valid"
        )
    run.log.append(
        {
            "epoch": len(run.log) + 1,
            **dict(zip(trainer.loss_names, losses, strict=True)),
            "validation_loss": held_out,
        }
    )
    if (
        not run.best
        or held_out is None
        or held_out < run.log[run.best_epoch - 1]["validation_loss"]
    ):
        run.best_epoch, run.best = len(run.log), tuple(x.clone() for x in weights)
    run.batches = 0
    run.losses.zero_()


def run_epochs(
    run: Run,
    trainer: Trainer,
    training: Loader,
    validation: Loader,
    settings: Settings,
    title: str | None,
    pause: Callable[[], None],
) -> None:
    """A `title` brings a progress bar. `pause` is called wherever the run could be resumed."""
    epochs, patience = settings.epochs, settings.patience
    assert epochs and patience
    with tqdm(
        total=epochs,
        initial=len(run.log),
        desc=title,
        disable=not title,
        mininterval=0.5,
        bar_format=_BAR,
    ) as bar:
        while (number := len(run.log)) < min(epochs, run.best_epoch + patience):
            epoch = training.epoch(number, run.batches, settings.cropped(number / epochs))
            alpha = settings.alpha * alpha_ramp(number, epochs)
            for batch in epoch.batches:
                rate = settings.rate((number + run.batches / epoch.count) / epochs, trainer.updates)
                run.losses += trainer.step(
                    batch, learning_rate=rate, alpha=alpha, mean_steps=epoch.mean_steps
                )
                run.batches += 1
                bar.update(number + run.batches / epoch.count - bar.n)
                pause()
            _finish_epoch(run, trainer, validation, settings.learning_rate)
            shown = {
                "loss": run.log[-1]["outcome_loss"],
                "validation": run.log[-1]["validation_loss"],
            }
            bar.set_postfix_str(
                ", ".join(f"{name} {x:.4f}" for name, x in shown.items() if x is not None),
                refresh=False,
            )
            pause()
