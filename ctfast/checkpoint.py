"""Checkpoints: model files that also hold what training needs to go on exactly as before."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ctfast.epochs import Run
from ctfast.errors import InputError
from ctfast.model_file import Fitted, Training, read_model, write_model
from ctfast.trainer import Trainer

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


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    trainer: Trainer
    run: Run
    fitted: Callable[[], Fitted]  # the model so far
    data: str  # a digest of the encoded table

    def save(self) -> None:
        processes = self.trainer.processes
        losses = self.run.losses.new_zeros(processes.size, 3)
        losses[processes.rank] = self.run.losses
        buffers = self.trainer.buffers() | {"losses": processes.total(losses)}
        if processes.rank == 0:
            position = {
                "data": self.data,
                "updates": self.trainer.updates,
                "batches": self.run.batches,
            }
            write_model(self.fitted(), self.path, Training(position, buffers))

    def restore(self) -> None:
        saved, training = read_model(self.path)
        if training is None:
            raise InputError(
                f"{self.path} is a finished model, not a checkpoint; it cannot be resumed"
            )
        for name, value in self.fitted().settings.items():
            if name != "best_epoch" and saved.settings.get(name, value) != value:
                raise InputError(
                    f"the checkpoint {self.path} was made with {name}={saved.settings[name]!r}, "
                    f"not {value!r}; resume with the same options, or start a new checkpoint"
                )
        if training.position["data"] != self.data:
            raise InputError(
                f"the checkpoint {self.path} was made from another table or other roles; resume "
                "with the same, or start a new checkpoint"
            )
        for name, buffer in self.trainer.buffers().items():
            buffer.copy_(training.buffers[name])
        processes = self.trainer.processes  # perhaps not as many as before
        self.run.losses.copy_(training.buffers["losses"][processes.rank :: processes.size].sum(0))
        self.trainer.updates, self.run.batches = (
            training.position["updates"],
            training.position["batches"],
        )
        self.run.log, self.run.best_epoch = saved.log, saved.settings["best_epoch"]
        self.run.best = (saved.backbone, saved.classifier) if saved.log else ()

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
