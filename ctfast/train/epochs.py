"""The training loop: epochs, validation and early stopping, from any point that it has reached."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ctfast.artifact.record import Trained
from ctfast.base.errors import InputError
from ctfast.methods.protocol import Constants
from ctfast.methods.step import Trainer
from ctfast.train.loader import Loader
from ctfast.train.settings import Settings, alpha_ramp

_FORM = "{desc}: {percentage:3.0f}%|{bar}| epoch {n:.1f}/{total} [{elapsed}<{remaining}{postfix}]"
_bar = partial(tqdm, mininterval=0.5, bar_format=_FORM)


def _validate(trainer: Trainer, loader: Loader) -> float | None:
    epoch = loader.epoch(0)
    if not epoch.count:
        return None
    losses = [trainer.learner.validation_loss(trainer, batch) for batch in epoch.batches]
    total = trainer.total(torch.stack(losses).sum(0, keepdim=True))
    return float(total) / (epoch.count * epoch.mean_steps)


@dataclass
class Run:
    """How far one network's training has come. This is all that a checkpoint needs of it."""

    trainer: Trainer
    constants: Constants
    training: Loader
    validation: Loader
    settings: Settings
    slack: float  # see Method.slack
    batches: int = 0  # done in the unfinished epoch
    log: list[dict[str, Any]] = field(default_factory=list)  # an entry for each finished epoch
    best_epoch: int = 0  # counted from 1
    best: tuple[Tensor, ...] = ()  # its averaged backbone and heads

    def __post_init__(self) -> None:
        count = len(self.trainer.learner.loss_names)
        self.losses = torch.zeros(count, device=self.trainer.device)  # summed over those batches

    def trained(self) -> Trained:
        backbone, heads = (x.cpu() for x in self.best or self.trainer.averages())
        return Trained(backbone, heads, self.constants, self.log, self.best_epoch)

    def validated(self) -> float | None:
        """The validation loss of the averaged weights, if anything is held out."""
        return _validate(self.trainer, self.validation)

    def _finish_epoch(self) -> None:
        """Keeps the last averaged weights with the lowest validation loss, within the slack."""
        number = len(self.log) + 1
        losses = (self.trainer.total(self.losses) / self.batches).tolist()
        held_out = self.validated()
        weights = self.trainer.averages()
        if not math.isfinite(sum(losses) + (held_out or 0) + float(torch.cat(weights).sum())):
            raise InputError(
                f"the loss became NaN or infinite in epoch {number}; lower learning_rate (it is "
                f"{self.settings.learning_rate:g}), or set wild outcome values aside with valid"
            )
        named = dict(zip(self.trainer.learner.loss_names, losses, strict=True))
        self.log.append({"epoch": number, **named, "validation_loss": held_out})
        lowest = min((x["validation_loss"] or 0 for x in self.log[:-1]), default=math.inf)
        if held_out is None or held_out < lowest + self.slack * abs(lowest) or not self.best:
            self.best_epoch = number
            self.best = tuple(x.clone() for x in weights)
        self.batches = 0
        self.losses.zero_()

    def _losses_text(self) -> str:
        text = f"loss {self.log[-1]['outcome_loss']:.4f}"
        held_out = self.log[-1]["validation_loss"]
        return text if held_out is None else f"{text}, validation {held_out:.4f}"

    def finish(self, title: str | None, pause: Callable[[], None]) -> None:
        """A `title` brings a progress bar. `pause` is called wherever the run could be resumed."""
        settings = self.settings
        epochs = settings.epochs
        assert epochs and settings.patience
        with _bar(desc=title, total=epochs, initial=len(self.log), disable=not title) as bar:
            while (number := len(self.log)) < min(epochs, self.best_epoch + settings.patience):
                epoch = self.training.epoch(number, self.batches, settings.cropped(number / epochs))
                alpha = settings.alpha * alpha_ramp(number, epochs)
                for batch in epoch.batches:
                    progress = (number + self.batches / epoch.count) / epochs
                    rate = settings.rate(progress, self.trainer.updates)
                    self.losses += self.trainer.step(
                        batch, learning_rate=rate, alpha=alpha, mean_steps=epoch.mean_steps
                    )
                    self.batches += 1
                    bar.update(number + self.batches / epoch.count - bar.n)
                    pause()
                self._finish_epoch()
                bar.set_postfix_str(self._losses_text(), refresh=False)
                pause()
