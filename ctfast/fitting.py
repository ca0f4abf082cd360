"""`fit`: from a table and its roles to a Model."""

import hashlib
import os
import sys
import warnings
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from ctfast.atomic import check_writable
from ctfast.backends import find_backend, find_device
from ctfast.backends.seam import Backend
from ctfast.checkpoint import Checkpoint
from ctfast.config import Config
from ctfast.epochs import Run, run_epochs
from ctfast.errors import InputError
from ctfast.layout import layout_of
from ctfast.loader import Loader, cut_sequences
from ctfast.model import Model
from ctfast.model_file import Fitted
from ctfast.processes import Processes, joined, launched_by_torchrun, own_device
from ctfast.series import Packer, Sequences, Series, Targets
from ctfast.settings import NO_LIMIT, Settings
from ctfast.table.files import Table
from ctfast.table.learning import read_training_table
from ctfast.table.roles import Names, Ranges, Roles
from ctfast.table.schema import Schema
from ctfast.trainer import Trainer


def fit(
    table: Table,
    *,
    unit: str,
    time: str,
    treatments: Names,
    outcomes: Names,
    covariates: Names = None,
    static: Names = None,
    categorical: Names = None,
    valid: Ranges | None = None,
    missing_treatment: str = "error",
    date_format: str | None = None,
    encoding: str = "auto",
    validation: float = 0.1,
    epochs: int | None = None,
    patience: int | None = None,
    batch_size: int | None = None,
    token_budget: int | None = None,
    learning_rate: float = 0.004,
    hidden: int | None = None,
    heads: int | None = None,
    layers: int = 1,
    max_distance: int = 15,
    context: int | Literal["auto"] | None = "auto",
    dropout: float = 0.1,
    alpha: float = 0.01,
    balancing: str = "confusion",
    seed: int = 0,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    precision: str = "float32",
    recompute: bool = False,
    distributed: bool | None = None,
    checkpoint: str | os.PathLike | None = None,
    resume: bool | str | os.PathLike = False,
    progress: bool = True,
) -> Model:
    """Trains a Causal Transformer on a table with one row for each unit and time.

    A row holds what was seen at that time and the treatment given after it. Only the table and the
    roles are needed; options left as None are chosen from the table's size. docs/python.md
    describes each.
    """
    roles = Roles.of(
        unit=unit,
        time=time,
        treatments=treatments,
        outcomes=outcomes,
        covariates=covariates,
        static=static,
        categorical=categorical,
        valid=valid,
        missing_treatment=missing_treatment,
        date_format=date_format,
    )
    settings = Settings(
        encoding=encoding,
        validation=validation,
        epochs=epochs,
        patience=patience,
        batch_size=batch_size,
        token_budget=token_budget,
        learning_rate=learning_rate,
        hidden=hidden,
        heads=heads,
        layers=layers,
        max_distance=max_distance,
        context=context,
        dropout=dropout,
        alpha=alpha,
        balancing=balancing,
        precision=precision,
        seed=seed,
    ).checked()
    together = launched_by_torchrun() if distributed is None else distributed
    place = find_device(own_device(find_device(device), together))
    kernels = find_backend(backend, place, precision, recompute)
    source, target = _checkpoint_paths(checkpoint, resume)
    with joined(place, together) as processes:
        try:
            fitted = _train(
                table,
                roles,
                settings,
                kernels,
                place,
                processes,
                source,
                target,
                progress and processes.rank == 0,
            )
        finally:
            kernels.release()
    return Model(fitted, backend, place)


def _checkpoint_paths(
    checkpoint: str | os.PathLike | None, resume: bool | str | os.PathLike
) -> tuple[Path | None, Path | None]:
    """The checkpoint to start from, and the one to keep."""
    target = None if checkpoint is None else Path(checkpoint).expanduser()
    source = Path(resume).expanduser() if isinstance(resume, str | os.PathLike) else None
    if resume is True:
        if target is None:
            raise InputError("resume needs checkpoint, the file to go on from")
        source = target if target.exists() else None
        if source is None:
            warnings.warn(
                f"there is no checkpoint {target} yet, so training starts afresh", stacklevel=3
            )
    if target := target or source:
        check_writable(target)
        if target.exists() and not (source and source.exists() and source.samefile(target)):
            raise InputError(
                f"the checkpoint {target} already exists; resume from it, or choose another name"
            )
    return source, target


def _digest(series: Series, targets: Targets) -> str:
    digest = hashlib.sha256()
    for array in (series.lengths, series.static, *series.streams, np.nan_to_num(targets.outcomes)):
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _train(
    table: Table,
    roles: Roles,
    settings: Settings,
    backend: Backend,
    device: torch.device,
    processes: Processes,
    source: Path | None,
    target: Path | None,
    progress: bool,
) -> Fitted:
    data = read_training_table(
        table, roles, encoding=settings.encoding, validation=settings.validation, seed=settings.seed
    )
    schema, kept, series = data.schema, data.kept, data.schema.encode(data.records)
    targets = schema.targets(data.records, series)
    del data
    config = schema.config(**settings.sizes(int(series.lengths.max())))
    border = np.maximum(kept - 1, 0)  # step t is scored on row t + 1
    parts = (
        cut_sequences(series, config, 0 * border, border),
        cut_sequences(series, config, border, series.lengths - 1),
    )

    graphs = device.type == "cuda" and backend.name == "triton"
    packer, limits = (
        Packer(series, backend, device, few_shapes=graphs),
        settings.batch_limits(len(parts[0])),
    )
    training, validation = (
        Loader(
            packer,
            targets,
            part,
            limits[0] or NO_LIMIT,
            limits[1] or NO_LIMIT,
            settings.seed,
            processes,
        )
        for part in parts
    )
    epochs, patience = settings.duration(training.epoch(0).count)
    chosen = asdict(settings) | {
        name: getattr(config, name) for name in ("hidden", "heads", "context")
    }
    chosen |= {
        "epochs": epochs,
        "patience": patience,
        "batch_size": limits[0],
        "token_budget": limits[1],
    }

    generator, layout = torch.Generator().manual_seed(settings.seed), layout_of(config)
    trainer = Trainer(
        config,
        backend,
        *(part.initial(generator).to(device) for part in (layout.backbone, layout.classifier)),
        dropout=settings.dropout,
        balancing=settings.balancing,
        seed=settings.seed,
        graphs=graphs and processes.size == 1,
        scale_loss=settings.precision == "float16",
        processes=processes,
    )
    run = Run(torch.zeros(3, device=device))

    def fitted() -> Fitted:
        backbone, classifier = (x.cpu() for x in run.best or trainer.averages())
        return Fitted(
            schema, config, backbone, classifier, chosen | {"best_epoch": run.best_epoch}, run.log
        )

    digest = _digest(series, targets) if target or processes.size > 1 else ""
    if source:
        Checkpoint(source, trainer, run, fitted, digest).restore()
    if processes.size > 1:
        processes.check_same(
            hashlib.sha256(repr((digest, chosen, trainer.updates)).encode()).hexdigest()
        )
    if progress:
        print(_summary(schema, config, parts, backend, processes), file=sys.stderr)
    keeping = (
        Checkpoint(target, trainer, run, fitted, digest).kept()
        if target
        else nullcontext(lambda: None)
    )
    with keeping as pause:
        run_epochs(
            run,
            trainer,
            training,
            validation,
            epochs=epochs,
            patience=patience,
            learning_rate=settings.learning_rate,
            alpha=settings.alpha,
            progress=progress,
            pause=pause,
        )
    return fitted()


def _summary(
    schema: Schema,
    config: Config,
    parts: tuple[Sequences, ...],
    backend: Backend,
    processes: Processes,
) -> str:
    training, validation = (
        f"{(x.lengths - x.lead).sum():,} steps of {len(np.unique(x.unit)):,} units" for x in parts
    )
    facts = [
        f"training on {training}, validating on {validation}",
        f"a step is {schema.clock}",
        *(f"{outcome.name} is encoded as {outcome.encoding.name}" for outcome in schema.outcomes),
        *([f"the context is {config.context} steps"] if config.context else []),
        f"backend {backend.name}"
        + (f" in {processes.size} processes" if processes.size > 1 else ""),
    ]
    return "; ".join(facts)
