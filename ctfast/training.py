"""Does the work of `fit`: reads the table, has the engine train, and checks before and after."""

import hashlib
import sys
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ctfast.analysis.checks.baselines import forecast_errors, warn_of_baselines
from ctfast.analysis.checks.cautions import warn_of_hazards
from ctfast.analysis.checks.feedback import warn_of_feedback
from ctfast.analysis.checks.layout import check_layout
from ctfast.analysis.checks.observed import ObservedOrigins
from ctfast.analysis.checks.overlap import learn_support
from ctfast.analysis.checks.scoring import calibrate
from ctfast.base.errors import InputError, collected, listing
from ctfast.data.files import Table
from ctfast.data.table.learning import TrainingTable, read_training_table
from ctfast.data.table.roles import TIMINGS, read_roles
from ctfast.dataset import Dataset, opened
from ctfast.engine.backends import find_backend, find_device
from ctfast.engine.methods import Ability
from ctfast.engine.train.job import Job
from ctfast.engine.train.processes import joined, launched_by_torchrun, own_device
from ctfast.engine.train.settings import Settings
from ctfast.model import Model
from ctfast.stored.checkpoint import Checkpoint, Saved, open_checkpoints, table_digest
from ctfast.stored.folder import Folder
from ctfast.stored.record import Fitted, HeldOut
from ctfast.stored.sampling import read_folder

_CHECKED = 5000  # steps
_CALIBRATED = 24  # steps ahead


def _check_prepared(folder: Folder, given: dict[str, Any], weights: str | None) -> None:
    """Refuses roles for a prepared folder, since its own have been applied to its rows."""
    if given or weights not in (None, folder.described.weights):
        raise InputError(
            f"{folder.path} has its roles from prepare; leave {listing(given or ['weights'])} out, "
            "or prepare the table again"
        )


def train(table: Table, options: dict[str, Any]) -> Model:
    """Fits a model. `options` holds the keyword arguments of `ctfast.fit`."""
    named = options["roles"]
    source: Any = opened(table)
    if isinstance(source, Dataset):
        source, named = source.source, source.roles | named
    if isinstance(source, Folder):
        _check_prepared(source, named, options["weights"])
        named = asdict(source.reading.roles) if source.described.names_timing else {}
    elif lacking := [x for x in ("unit", "time", "treatments") if x not in named]:
        raise TypeError(f"fit() missing a required argument: {lacking[0]!r}")
    roles = source.reading.roles if isinstance(source, Folder) else read_roles(**named)
    saved, target = open_checkpoints(options["checkpoint"], options["resume"])
    resumed = saved.fitted.settings if saved else {}
    settings = Settings.of(resumed, options)  # so that a bad option is refused before any reading
    together = launched_by_torchrun() if options["distributed"] is None else options["distributed"]
    device = find_device(own_device(find_device(options["device"]), together))
    backend = find_backend(options["backend"], device, options["precision"], options["recompute"])
    with joined(device, together) as processes:
        if isinstance(source, Folder):
            data, pieces = read_folder(source, settings)
        else:
            clock = saved.fitted.schema.clock if saved else None
            data, pieces = (
                read_training_table(source, roles, settings, clock, options["weights"]),
                None,
            )
        with collected(quiet=True) if processes.rank else nullcontext():  # all must refuse alike
            check_layout(data.histories, named, for_estimate=False)
        settings = Settings.of(resumed, options, data.histories)
        try:
            job = Job.of(
                settings,
                data.histories,
                data.kept,
                backend,
                device,
                data.weights,
                processes,
                pieces,
            )
            fitted = _networks(job, data, saved, target, options["progress"] and not processes.rank)
            fitted = _with_checks(job, data, fitted)
        finally:
            backend.release()
    return Model(fitted, options["backend"], device)


def _networks(
    job: Job, data: TrainingTable, saved: Saved | None, target: Path | None, progress: bool
) -> Fitted:
    """Trains the networks in turn. It resumes from `saved`, and keeps a checkpoint at `target`."""
    processes = job.training.processes
    histories = data.histories
    fitted = Fitted(data.schema, job.method.config, asdict(job.settings))
    digest = table_digest(data) if target or processes.size > 1 else ""
    checkpoint = Checkpoint(target, digest, processes) if target else None
    if saved:
        saved.check_resumable(fitted, digest)
        fitted = replace(fitted, networks=saved.fitted.networks[:-1])
    if processes.size > 1:
        state = digest, data.schema.roles, fitted.settings, saved and saved.position
        processes.check_same(hashlib.sha256(repr(state).encode()).hexdigest())

    if progress:
        print(_summary(job, fitted), file=sys.stderr)
    if processes.rank == 0:
        warn_of_hazards(data.schema, wanted=histories.lengths.max() == 2)
        if Ability.FEEDBACK not in job.method.abilities:
            trained_on = ObservedOrigins.drawn(histories, 0, data.kept - 1, _CHECKED)
            warn_of_feedback(job.method, trained_on)

    count = job.settings.ensemble + job.settings.refits
    for index in range(len(fitted.networks), count):
        constants = saved.fitted.networks[-1].constants if saved else None
        run = job.begin(fitted.networks, constants, progress)
        if saved:
            saved.restore(run)
            saved = None  # it held only the network that was in training
        title = "training" if count == 1 else f"training {index + 1} of {count}"
        with checkpoint.kept(fitted, run) if checkpoint else nullcontext(lambda: None) as pause:
            network = run.finish(title if progress else None, pause)
        fitted = replace(fitted, networks=(*fitted.networks, network))
    return fitted


def _with_checks(job: Job, data: TrainingTable, fitted: Fitted) -> Fitted:
    """Adds the support and the calibration, and warns if the model has learned little. The work
    spent on these grows with that spent on training."""
    histories = data.histories
    packer = job.training.packer
    epoch = job.training.epoch(0)
    epochs = len(fitted.networks[0].log)
    updates = min(max(epoch.count * epochs // 2, 40), 600)
    trained_on = ObservedOrigins.drawn(histories, 0, data.kept - 1, 100 * updates)
    support = learn_support(trained_on, updates)
    fitted = replace(fitted, support=support, held_out=HeldOut(histories.digest, data.kept))
    most = min(max(int(epoch.count * epoch.mean_steps) * epochs // 1000, 300), 10_000)
    unseen = ObservedOrigins.held_out(histories, data.kept, most)
    interpreted = packer.backend.name == "triton" and packer.device.type == "cpu"
    backend = find_backend("cpu", packer.device) if interpreted else packer.backend
    ensemble = fitted.on(backend, packer.device)
    if job.training.processes.rank == 0:
        warn_of_baselines(forecast_errors(ensemble, histories, data.kept), fitted.schema.events)
    if Ability.CALIBRATION not in job.method.abilities or not len(unseen.unit):
        return fitted
    horizon = max(_CALIBRATED, job.settings.horizon or 0)
    return replace(fitted, calibration=calibrate(ensemble, unseen, horizon))


def _summary(job: Job, fitted: Fitted) -> str:
    schema = fitted.schema
    packer = job.training.packer
    processes = job.training.processes.size
    training, validation = (
        f"{(x.lengths - x.lead).sum():,} steps of {len(np.unique(x.unit)):,} units"
        for x in (job.training.windows, job.validation.windows)
    )
    if stream := job.stream:
        times = f"{stream.epochs} times (the log's epochs)"
        training = f"{stream.pieces.steps:,} rows from disk, in {stream.passes} passes"
        validation = f"{validation}, {times}"
    facts = [f"method {job.method.name}"]
    facts += [f"training on {training}, validating on {validation}"]
    facts += [f"a step is {schema.clock}"]
    facts += [f"{y.name} is {schema.manner(y)}" for y in schema.outcomes]
    if fitted.config.context:
        facts.append(f"the context is {fitted.config.context} steps")
    together = f" in {processes} processes" if processes > 1 else ""
    facts.append(f"backend {packer.backend.name}{together}")
    if packer.device.type == "cpu" and torch.cuda.device_count():
        facts.append('a GPU is present but unused; device="cuda" (--device cuda) takes it')
    timing = schema.roles.treatment_timing
    return "; ".join(facts) + f'\nThe timing is "{timing}": {TIMINGS[timing]}.'
