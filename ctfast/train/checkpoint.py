"""Checkpoints: model files that also hold what training needs to go on exactly as before."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ctfast.artifact.model_file import Progress, read_model, write_model
from ctfast.artifact.record import Fitted
from ctfast.base.errors import InputError
from ctfast.methods.step import Trainer
from ctfast.train.epochs import Run

_INTERVAL = 300  # seconds between checkpoints within one epoch


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes Ctrl-C and SIGTERM, and delivers SIGTERM on leaving. A later Ctrl-C acts at once."""
    caught: list[int] = []
    main = threading.current_thread() is threading.main_thread()  # no other may set a handler
    before = {x: signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM) if main}
    before = {x: handler for x, handler in before.items() if handler not in (None, signal.SIG_IGN)}

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and caught and time.monotonic() > first[0] + 1:
            raise KeyboardInterrupt
        first.append(time.monotonic())  # torchrun passes on a Ctrl-C that a rank has just had
        caught.append(number)

    first: list[float] = []
    for number in before:
        signal.signal(number, note)
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if signal.SIGTERM in caught and not isinstance(sys.exception(), Exception):
            signal.raise_signal(signal.SIGTERM)


class Saved(NamedTuple):
    path: Path
    fitted: Fitted  # its last network is the one in training
    position: dict[str, Any]
    buffers: dict[str, Tensor]


def read_checkpoint(path: Path) -> Saved:
    fitted, progress = read_model(path)
    if progress is None:
        raise InputError(f"{path} is a finished model, not a checkpoint; it cannot be resumed")
    return Saved(path, fitted, progress.position, progress.buffers)


def _outline(fitted: Fitted) -> tuple:
    """All that tells a table in format version 1, whose digest held only on one processor."""
    return fitted.schema.roles, fitted.config, [y.encoding.mean for y in fitted.schema.outcomes]


def check_resumable(saved: Saved, fitted: Fitted, data: str) -> None:
    for name, value in fitted.settings.items():
        if (before := saved.fitted.settings.get(name, value)) != value:
            raise InputError(
                f"the checkpoint {saved.path} was made with {name}={before!r}, not {value!r}; "
                "resume with the same options, or start a new checkpoint"
            )
    if _outline(saved.fitted) != _outline(fitted) or saved.position.get("records", data) != data:
        raise InputError(
            f"the checkpoint {saved.path} was made from another table or other roles; resume "
            "with the same, or start a new checkpoint"
        )


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    trainer: Trainer
    run: Run
    fitted: Fitted  # with the networks that are finished
    data: str  # a digest of the table

    def save(self) -> None:
        processes = self.trainer.processes
        losses = self.run.losses.new_zeros(processes.size, 3)
        losses[processes.rank] = self.run.losses
        buffers = self.trainer.buffers() | {"losses": processes.total(losses)}
        if processes.rank == 0:
            position = {
                "records": self.data,
                "updates": self.trainer.updates,
                "batches": self.run.batches,
            }
            networks = (*self.fitted.networks, self.run.trained(self.trainer))
            write_model(
                replace(self.fitted, networks=networks), self.path, Progress(position, buffers)
            )

    def restore(self, saved: Saved) -> None:
        run, trainer, network = self.run, self.trainer, saved.fitted.networks[-1]
        for name, buffer in trainer.buffers().items():
            buffer.copy_(saved.buffers[name])
        processes = trainer.processes  # perhaps not as many as before
        run.losses.copy_(saved.buffers["losses"][processes.rank :: processes.size].sum(0))
        trainer.updates, run.batches = saved.position["updates"], saved.position["batches"]
        run.log, run.best_epoch = network.log, network.best_epoch
        run.best = (network.backbone, network.classifier) if network.log else ()

    @contextmanager
    def kept(self) -> Iterator[Callable[[], None]]:
        """Yields the training loop's `pause`, which saves after each epoch, every five minutes, and
        before Ctrl-C or SIGTERM ends the run. All ranks decide together."""
        processes, last = self.trainer.processes, time.monotonic()
        with _deferred_signals() as caught:

            def pause() -> None:
                nonlocal last
                due = self.run.batches == 0 or time.monotonic() > last + _INTERVAL
                if processes.any(due or bool(caught)):
                    self.save()
                    last = time.monotonic()
                    if processes.any(bool(caught)):
                        if processes.rank == 0:
                            print(
                                f"\nstopped; the checkpoint {self.path} can be resumed",
                                file=sys.stderr,
                            )
                        raise KeyboardInterrupt

            yield pause
