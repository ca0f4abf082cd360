"""Runs the training loop, with validation and early stopping, from wherever it had got to."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ctfast.base.errors import InputError, warn
from ctfast.engine.methods.protocol import Constants, Trained
from ctfast.engine.methods.step import Trainer
from ctfast.engine.train.loader import Epoch, Loader
from ctfast.engine.train.settings import Settings, alpha_ramp
from ctfast.engine.train.stream import Stream
from ctfast.engine.train.timetable import Timetable

_FORM = "{desc}: {percentage:3.0f}%|{bar}| epoch {n:.1f}/{total} [{elapsed}<{remaining}{postfix}]"
_bar = partial(tqdm, mininterval=0.5, bar_format=_FORM)
_BY_CHANCE = 8.0  # a gain in the validation loss, as so many steps' worth of it
_FAR_SHARE = 0.05  # far depths lag behind a first one that is still improving
_LEVELLED = 0.02  # a smaller gain over the last third of the epochs shows that little is left
_SETBACKS = 4  # after more, training gives up
_SLOWING = 0.25  # of the learning rate, at each of them
_BLOWN_UP = 3.0  # times an earlier loss
_HOPELESS = 25.0  # of an outcome's loss, which is about 1 for a network that knows nothing

Entry = dict[str, Any]  # of the log
Losses = dict[str, float]


def _far_above(losses: Losses, others: Losses) -> bool:
    """Tells whether a loss blew up. A method's own may be near or below 0, and so get more room."""
    room = dict.fromkeys(losses, 1.0) | {"outcome_loss": 0.1}
    return any(losses[x] > _BLOWN_UP * abs(others[x]) + room[x] for x in losses)


def _score(entry: Entry) -> float:
    """Gives the number that chooses the epoch. It is 0 if nothing is held out."""
    return (entry["validation_loss"] or 0) * (1 + _FAR_SHARE * entry.get("far_error", 0))


@dataclass
class Run:
    """Holds how far one network's training has come, which is all that a checkpoint needs of it."""

    trainer: Trainer
    constants: Constants
    training: Loader | Stream
    validation: Loader
    settings: Settings
    batches: int = 0  # done in the unfinished epoch
    log: list[Entry] = field(default_factory=list)  # an entry for each finished epoch
    best_epoch: int = 0  # counted from 1
    best: tuple[Tensor, ...] = ()  # its averaged backbone and heads
    setbacks: int = 0  # epochs that blew up, and were done again
    to_beat: float = math.inf  # see `try_alone`

    def __post_init__(self) -> None:
        count = len(self.trainer.learner.loss_names)
        self.losses = torch.zeros(count, device=self.trainer.device)  # summed over those batches
        self.initial = tuple(x.clone() for x in self.trainer.averages())

    def trained(self) -> Trained:
        backbone, heads = (x.cpu() for x in self.best or self.trainer.averages())
        return Trained(backbone, heads, self.constants, self.log, self.best_epoch)

    def linear_alone(self) -> Trained:
        """Gives the network with its initial heads, which add nothing to the linear model."""
        return replace(self.trained(), heads=self.initial[1].cpu(), best_epoch=0)

    def judged(self) -> Entry:
        """Gives what the held-out rows, if there are any, say of the averaged weights."""
        trainer = self.trainer
        learner = trainer.learner
        epoch = self.validation.epoch(0)
        if not epoch.count:
            return {"validation_loss": None}
        rows = round(epoch.count * epoch.mean_steps)
        losses = [learner.validation_loss(trainer, batch) for batch in epoch.batches]
        loss = float(trainer.total(torch.stack(losses).sum(0, keepdim=True))) / rows
        far = learner.far_error(trainer, self.validation, rows) if math.isfinite(loss) else None
        if far is None:
            return {"validation_loss": loss}
        return {"validation_loss": loss, "far_error": far.share, "settled": far.settled}

    @property
    def settled(self) -> bool:
        """Tells whether the far depths of the best epoch have settled."""
        return not self.best_epoch or self.log[self.best_epoch - 1].get("settled", True)

    def try_alone(self) -> None:
        """Sets the score to beat from the linear model alone, before training. The best of many
        epochs gains a little by chance, and the more so on fewer held-out steps."""
        if rows := self.validation.scored:
            self.to_beat = _score(self.judged()) * (1 - _BY_CHANCE / rows)

    def beats_linear(self) -> bool:
        """Tells whether the averaged weights, as they are now, beat the score of `try_alone`."""
        return _score(self.judged()) < self.to_beat

    @property
    def stays_linear(self) -> bool:
        """Tells whether no epoch so far has beaten the linear model."""
        return all(_score(entry) >= self.to_beat for entry in self.log)

    def _good_after(self) -> int | None:
        """Gives the first epoch after which the network was good: it had seen enough steps, its far
        depths had settled, and its score had levelled off."""
        is_judged = self.settings.rounds > 1 and len(self.validation.windows)
        if not is_judged or not isinstance(self.training, Loader):
            return None
        steps = self.training.scored
        scores = list(map(_score, self.log))
        for done, entry in enumerate(self.log[1:], 2):
            earlier = min(scores[: 2 * done // 3])
            has_levelled = min(scores[:done]) > (1 - _LEVELLED) * earlier
            has_seen_enough = done * steps >= self.trainer.learner.enough_steps
            if has_seen_enough and has_levelled and entry.get("settled", True):
                return done
        return None

    def _timetable(self) -> Timetable:
        assert self.settings.epochs
        return Timetable(self.settings.epochs, self._good_after())

    def _epoch(self, done: int) -> tuple[Epoch, float]:
        """Gives the rest of the unfinished epoch, after that many batches, and its α."""
        epochs = self.settings.epochs
        assert epochs
        number = len(self.log)
        _, progress = self._timetable().place(number)
        crop = self.settings.cropped(progress)
        alpha = self.settings.alpha * alpha_ramp(number, epochs)
        return self.training.epoch(number, done, crop), alpha

    def _means(self, sums: Tensor, batches: int) -> Losses:
        means = (self.trainer.total(sums) / max(batches, 1)).tolist()
        return dict(zip(self.trainer.learner.loss_names, means, strict=True))

    def _losses_of_best(self) -> Losses:
        """Gives what the best weights so far would have lost on the unfinished epoch's rows."""
        trainer = self.trainer
        updates = trainer.updates
        buffers = [(x, x.clone()) for x in trainer.buffers().values()]
        trainer.restart(self.best or self.initial)
        epoch, alpha = self._epoch(0)
        sums = torch.zeros_like(self.losses)
        for batch in epoch.batches:
            sums += trainer.step(batch, learning_rate=0, alpha=alpha, mean_steps=epoch.mean_steps)
        trainer.updates = updates
        for buffer, before in buffers:
            buffer.copy_(before)
        return self._means(sums, epoch.count)

    def _blew_up(self, losses: Losses) -> bool:
        """Tells whether training blew up. A jump that the best weights share is due to the rows."""
        weights = torch.cat(self.trainer.averages())
        if not math.isfinite(sum(losses.values()) + float(weights.sum())):
            return True
        if self.log:
            jumped = _far_above(losses, self.log[-1])
        else:
            jumped = losses["outcome_loss"] > _HOPELESS * self.trainer.config.targets
        return jumped and _far_above(losses, self._losses_of_best())

    def _go_back(self) -> None:
        """Goes back to the best weights so far, from which the epoch is done again more slowly."""
        number = len(self.log) + 1
        assert self.settings.learning_rate
        if self.setbacks == _SETBACKS:
            raise InputError(
                f"the loss blew up or became NaN in epoch {number}, even at a far lower rate; "
                f"lower learning_rate (it is {self.settings.learning_rate:g}), or set wild outcome "
                "values aside with valid"
            )
        self.setbacks += 1
        self.trainer.restart(self.best or self.initial)
        if self.validation.processes.rank == 0:
            rate = self.settings.learning_rate * _SLOWING**self.setbacks
            warn(
                f"the loss blew up in epoch {number}, so training went back to its best weights, "
                f"and goes on with a learning rate of {rate:g}"
            )

    def _finish_epoch(self) -> None:
        """Keeps the last averaged weights with the lowest score, within the slack."""
        losses = self._means(self.losses, self.batches)
        self.batches = 0
        self.losses.zero_()
        judged = None if self._blew_up(losses) else self.judged()
        if judged is None or not math.isfinite(_score(judged)):
            self._go_back()
            return
        score = _score(judged)
        lowest = min(map(_score, self.log), default=math.inf)
        self.log.append({"epoch": len(self.log) + 1, **losses, **judged})
        is_good = score < lowest + self.validation.method.slack * abs(lowest)
        if not score or not self.best or (is_good and (score < self.to_beat or self.stays_linear)):
            self.best_epoch = len(self.log)
            self.best = tuple(x.clone() for x in self.trainer.averages())

    def _is_over(self) -> bool:
        """Tells whether to stop: at the end of a round of epochs or of its patience, unless the far
        depths need more. A network that has gained nothing on the linear model stops halfway."""
        timetable = self._timetable()
        patience = self.settings.patience
        rounds = self.settings.rounds
        assert patience
        done = len(self.log)
        finished, progress = timetable.place(done)
        if finished >= rounds or (done >= timetable.epochs / 2 and self.stays_linear):
            return True
        due = done >= self.best_epoch + patience or (finished > 0 and progress == 0)
        return due and not self.batches and (self.settled or rounds == 1)

    def _losses_text(self) -> str:
        text = f"loss {self.log[-1]['outcome_loss']:.4f}"
        held_out = self.log[-1]["validation_loss"]
        return text if held_out is None else f"{text}, validation {held_out:.4f}"

    def finish(self, title: str | None = None, pause: Callable[[], None] = lambda: None) -> Trained:
        """Trains to the end. A `title` brings a progress bar, and `pause` is called wherever the
        run could be resumed."""
        settings = self.settings
        with _bar(desc=title, total=settings.epochs, disable=not title) as bar:
            while not self._is_over():
                number = len(self.log)
                timetable = self._timetable()
                bar.total = timetable.end_of_round(number)
                epoch, alpha = self._epoch(self.batches)
                for batch in epoch.batches:
                    rounds, progress = timetable.place(number + self.batches / epoch.count)
                    slowing = _SLOWING**self.setbacks / (1 + rounds)
                    rate = slowing * settings.rate(progress, self.trainer.updates)
                    self.losses += self.trainer.step(
                        batch, learning_rate=rate, alpha=alpha, mean_steps=epoch.mean_steps
                    )
                    self.batches += 1
                    bar.update(number + self.batches / epoch.count - bar.n)
                    pause()
                self._finish_epoch()
                if self.log:
                    bar.set_postfix_str(self._losses_text(), refresh=False)
                pause()
        if self.stays_linear:
            return self.linear_alone()
        if not self.settled and self.validation.processes.rank == 0:
            warn(
                f"the model has learned little of the later steps: after {len(self.log)} epochs, "
                "held-out rows still show errors that build up past the first step. More epochs "
                "or more units may help"
            )
        return self.trained()
