"""`fit`: from a table and its roles to a Model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from ctfast.backends import find_backend, find_device
from ctfast.base.atomic import as_path, check_writable
from ctfast.base.errors import InputError
from ctfast.base.notices import warn
from ctfast.model import Model
from ctfast.table.files import Table
from ctfast.table.learning import read_training_table
from ctfast.table.roles import Names, Ranges, Roles
from ctfast.table.survey import read_weights
from ctfast.train.checkpoint import read_checkpoint
from ctfast.train.job import Job
from ctfast.train.processes import joined, launched_by_torchrun, own_device
from ctfast.train.settings import Settings


def fit(
    table: Table,
    *,
    unit: str | Sequence[str],
    time: str | Sequence[str],
    treatments: Names,
    outcomes: Names = None,
    events: Names = None,
    censored: Names = None,
    covariates: Names = None,
    static: Names = None,
    categorical: Names = None,
    valid: Ranges | None = None,
    missing_treatment: str = "error",
    date_format: str | None = None,
    every: str | int | None = None,
    summed: Names = None,
    treatment_timing: str | None = None,
    weights: str | None = None,
    method: str = "auto",
    horizon: int | None = None,
    preset: str | None = None,
    ensemble: int | None = None,
    refits: int | None = None,
    encoding: str | None = None,
    validation: float | None = None,
    epochs: int | None = None,
    patience: int | None = None,
    batch_size: int | None = None,
    token_budget: int | None = None,
    learning_rate: float | None = None,
    schedule: str | None = None,
    hidden: int | None = None,
    heads: int | None = None,
    layers: int | None = None,
    representation: int | None = None,
    head_hidden: int | None = None,
    max_distance: int | None = None,
    context: int | Literal["auto"] | None = "auto",
    dropout: float | None = None,
    crop: float | None = None,
    alpha: float | None = None,
    balancing: str | None = None,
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

    A row holds what was seen at that time and the treatment given after it, unless
    `treatment_timing` says otherwise. Only the table and the roles are needed; options left as None
    come from the preset, or suit the table. docs/python.md describes each.
    """
    options = dict(locals())  # the arguments, by name
    roles = Roles.of(**options)
    source, target = _checkpoint_paths(checkpoint, resume)
    saved = read_checkpoint(source) if source else None
    resumed = saved.fitted.settings if saved else {}
    settings = Settings.of(resumed, options)  # so that a bad option is refused before any reading
    together = launched_by_torchrun() if distributed is None else distributed
    place = find_device(own_device(find_device(device), together))
    kernels = find_backend(backend, place, precision, recompute)
    with joined(place, together) as processes:
        clock = saved.fitted.schema.clock if saved else None
        data = read_training_table(
            table, roles, settings.encoding, settings.validation, settings.seed, clock
        )
        if weights is not None:
            data = replace(data, weights=read_weights(table, roles, data.records.timeline, weights))
        settings = Settings.of(resumed, options, data)
        job = Job(settings, kernels, place, processes, progress and processes.rank == 0)
        try:
            fitted = job.run(data, saved, target)
        finally:
            kernels.release()
    return Model(fitted, backend, place)


def _checkpoint_paths(
    checkpoint: str | os.PathLike | None, resume: bool | str | os.PathLike
) -> tuple[Path | None, Path | None]:
    """The checkpoint to start from, and the one to keep."""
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
    return source, target
