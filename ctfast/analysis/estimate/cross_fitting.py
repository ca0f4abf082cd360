"""Reads an estimate's study, and trains a network for each fold on the other folds."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ctfast.analysis.estimate.regressors import DEPTH, network_answers
from ctfast.analysis.estimate.study import Sample, Study
from ctfast.base import limits
from ctfast.base.errors import whole
from ctfast.data.files import Table
from ctfast.data.plans.question import with_marks
from ctfast.data.table.learning import TrainingTable, read_clusters, read_training_table
from ctfast.data.table.roles import Roles, column_names
from ctfast.engine.backends import find_backend, find_device
from ctfast.engine.methods import Ability, method_with
from ctfast.engine.rollout import Ensemble
from ctfast.engine.train.job import Job
from ctfast.engine.train.settings import Settings

# A fold's network adds to a linear model, and a later regression judges what it adds. So it trains
# briefly, with nothing held out.
_SETTINGS = {"method": method_with(Ability.LINEAR).name, "validation": 0.0, "dropout": 0.0}
_EPOCHS = 3
_FEWEST_UPDATES = 96
_MOST_UPDATES = 2000


def _settings(options: dict[str, Any], data: TrainingTable | None = None) -> Settings:
    horizon = min(whole("horizon", options["horizon"], 1, limits.DEPTH), DEPTH)
    layers = 1 if options["layers"] is None else options["layers"]
    own = _SETTINGS | {"horizon": horizon, "layers": layers}
    return Settings.of({}, options | own, data.histories if data else None)


def read_study(table: Table, roles: Roles, options: dict[str, Any]) -> tuple[Study, TrainingTable]:
    """Reads the arguments of `estimate`, and refuses any wrong one before training starts."""
    settings = _settings(options)
    folds = whole("folds", options["folds"], 2, limits.FOLDS)
    data = read_training_table(table, roles, settings, clock=None, weights=options["weights"])
    timeline = data.panel.timeline
    weights = np.ones(len(timeline.units)) if data.weights is None else data.weights
    clusters = np.arange(len(timeline.units))
    if names := column_names("cluster", options["cluster"]):
        clusters = read_clusters(table, roles, timeline, names)
    sample = Sample.of(data.histories, weights, clusters, folds, settings.seed)
    origins = with_marks(data.schema, table, options["origins"])
    origins = "first" if origins is None else origins
    return Study.of(data.histories, sample, options | {"origins": origins}), data


def _networks(job: Job, folds: np.ndarray, epochs: int | None) -> Iterator[Ensemble]:
    """Yields, for each fold, a network that did not train on it. `folds` gives each unit's fold."""
    windows = job.training.windows
    for fold in range(folds.max() + 1):
        training = replace(job.training, windows=windows[folds[windows.unit] != fold])
        batches = training.epoch(0).count
        updates = min(max(_EPOCHS * batches, _FEWEST_UPDATES), _MOST_UPDATES)
        settings = replace(job.settings, epochs=epochs or min(math.ceil(updates / batches), 20))
        network = replace(job, settings=settings, training=training).begin().finish()
        yield Ensemble.of(job.method, [network], training.packer.backend, training.packer.device)


def fold_answers(study: Study, data: TrainingTable, options: dict[str, Any]) -> np.ndarray:
    """Trains a network for each fold, and gives their answers as `network_answers` does."""
    device = find_device(options["device"])
    backend = find_backend(options["backend"], device)
    settings = _settings(options, data)
    try:
        job = Job.of(settings, data.histories, data.kept, backend, device, data.weights)
        networks = _networks(job, study.sample.folds, settings.epochs)
        hidden = not options["progress"]
        bar = tqdm(networks, "folds", len(study.folds), unit="fold", disable=hidden)
        return network_answers(study, bar)
    finally:
        backend.release()
