"""Keeps checkpoints: model files that also hold what training needs to go on exactly as before."""

import hashlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ctfast.base.atomic import as_path, check_writable
from ctfast.base.errors import InputError, warn
from ctfast.data.table.learning import TrainingTable
from ctfast.engine.train.epochs import Run
from ctfast.engine.train.processes import Processes
from ctfast.stored.model_file import read_model, write_model
from ctfast.stored.record import Fitted, Position

_INTERVAL = 300  # seconds between checkpoints within one epoch


@contextmanager
def _deferred_signals() -> Iterator[dict[int, float]]:
    """Notes Ctrl-C and SIGTERM, and delivers SIGTERM on leaving. A later Ctrl-C acts at once."""
    caught: dict[int, float] = {}  # when each first came
    main = threading.current_thread() is threading.main_thread()  # no other may set a handler
    before = {x: signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM) if main}
    before = {x: handler for x, handler in before.items() if handler not in (None, signal.SIG_IGN)}

    def note(number: int, frame: object) -> None:
        caught.setdefault(number, time.monotonic())
        if number == signal.SIGINT and time.monotonic() > min(caught.values()) + 1:
            raise KeyboardInterrupt  # not sooner: torchrun passes on one that a rank has just had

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
    """Holds a checkpoint that has been read."""

    path: Path
    fitted: Fitted  # its last network is the one in training
    position: Position
    buffers: dict[str, torch.Tensor]

    def check_resumable(self, fitted: Fitted, digest: str) -> None:
        for name, value in fitted.settings.items():
            if (before := self.fitted.settings.get(name, value)) != value:
                raise InputError(
                    f"the checkpoint {self.path} was made with {name}={before!r}, not {value!r}; "
                    "resume with the same options, or start a new checkpoint"
                )
        same_cells = self.position.records in (None, digest)
        if not same_cells or _outline(self.fitted) != _outline(fitted):
            raise InputError(
                f"the checkpoint {self.path} was made from another table or other roles; resume "
                "with the same, or start a new checkpoint"
            )

    def restore(self, run: Run) -> None:
        """Puts a new run where the checkpoint left off, whatever the number of processes."""
        processes = run.validation.processes
        losses = self.buffers.get("losses", torch.empty(0))
        own = run.trainer.buffers()
        fits = all(x in self.buffers and self.buffers[x].shape == own[x].shape for x in own)
        if not fits or losses.shape[1:] != run.losses.shape:
            raise InputError(
                f"the checkpoint {self.path} is damaged: its state has the wrong shapes"
            )
        for name, x in own.items():
            x.copy_(self.buffers[name])
        run.losses.copy_(losses[processes.rank :: processes.size].sum(0))
        run.trainer.updates = self.position.updates
        run.batches = self.position.batches
        run.setbacks = self.position.setbacks
        network = self.fitted.networks[-1]
        run.log = network.log
        run.best_epoch = network.best_epoch
        run.best = (network.backbone, network.heads) if network.log else ()


def _outline(fitted: Fitted) -> tuple:
    """Gives what identifies a table in format version 1, whose digest held on one processor."""
    return fitted.schema.roles, fitted.config, [y.encoding.mean for y in fitted.schema.outcomes]


@dataclass(frozen=True)
class Checkpoint:
    """Keeps a checkpoint's file up to date during training."""

    path: Path
    digest: str  # of the table
    processes: Processes

    def _save(self, fitted: Fitted, run: Run) -> None:
        losses = run.losses.new_zeros(self.processes.size, len(run.losses))
        losses[self.processes.rank] = run.losses
        buffers = run.trainer.buffers() | {"losses": self.processes.total(losses)}
        if self.processes.rank == 0:
            so_far = replace(fitted, networks=(*fitted.networks, run.trained()))
            position = Position(run.trainer.updates, run.batches, self.digest, run.setbacks)
            write_model(so_far, self.path, (position, buffers))

    @contextmanager
    def kept(self, fitted: Fitted, run: Run) -> Iterator[Callable[[], None]]:
        """Yields the training loop's `pause`, which saves after each epoch, every five minutes, and
        before Ctrl-C or SIGTERM ends the run. All ranks decide together."""
        last = time.monotonic()

        def pause() -> None:
            nonlocal last
            due = run.batches == 0 or time.monotonic() > last + _INTERVAL
            if not self.processes.any(due or bool(caught)):
                return
            self._save(fitted, run)
            last = time.monotonic()
            if self.processes.any(bool(caught)):
                if self.processes.rank == 0:
                    print(f"\nstopped; the checkpoint {self.path} can be resumed", file=sys.stderr)
                raise KeyboardInterrupt

        with _deferred_signals() as caught:
            yield pause


def table_digest(data: TrainingTable) -> str:
    """Hashes the cells as read. The encoded ones differ in their last bits between processors."""
    panel = data.panel
    digest = hashlib.sha256(panel.timeline.lengths.tobytes())
    for _, values in sorted((panel.values | panel.static).items()):
        digest.update(np.where(np.isnan(values), np.inf, values).data)
    if data.weights is not None:
        digest.update(data.weights.astype(np.float32).data)
    digest.update(data.sample_of.encode())
    return digest.hexdigest()


def open_checkpoints(
    checkpoint: str | os.PathLike | None, resume: bool | str | os.PathLike
) -> tuple[Saved | None, Path | None]:
    """Reads the checkpoint to start from, and gives the path of the one to write."""
    target = None if checkpoint is None else as_path(checkpoint)
    source = Path(resume).expanduser() if isinstance(resume, str | os.PathLike) else None
    if resume is True:
        if target is None:
            raise InputError("resume needs checkpoint, the file to go on from")
        source = target if target.exists() else None
        if source is None:
            warn(f"there is no checkpoint {target} yet, so training starts afresh")
    if target := target or source:
        check_writable(target)
        if target.exists() and not (source and source.exists() and source.samefile(target)):
            raise InputError(
                f"the checkpoint {target} already exists; resume from it, or choose another name"
            )
    if source is None:
        return None, target
    fitted, progress = read_model(source)
    if progress is None:
        raise InputError(f"{source} is a finished model, not a checkpoint; it cannot be resumed")
    return Saved(source, fitted, *progress), target
