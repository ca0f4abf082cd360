"""Reads an estimate's study, and answers each fold by a network that trained on the others."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ctfast.analysis.estimate.study import Sample, Study
from ctfast.base import limits
from ctfast.base.errors import whole
from ctfast.data.files import Table
from ctfast.data.plans.question import with_marks
from ctfast.data.table.learning import TrainingTable, read_clusters, read_training_table
from ctfast.data.table.roles import Roles, column_names
from ctfast.engine.backends import find_backend, find_device
from ctfast.engine.methods import Ability, method_with
from ctfast.engine.methods.protocol import Trained
from ctfast.engine.nn.batches import Windows
from ctfast.engine.nn.regimes import Regimes
from ctfast.engine.rollout import Ensemble
from ctfast.engine.train.epochs import Run
from ctfast.engine.train.job import Job
from ctfast.engine.train.settings import WIDTH, Settings

# A fold's network adds to a linear model, and a later regression judges what it adds. So it trains
# briefly, with nothing held out.
_SETTINGS = {"method": method_with(Ability.LINEAR).name, "validation": 0.0, "dropout": 0.0}
_EPOCHS = 3
_FEWEST_UPDATES = 96
_MOST_UPDATES = 2000
_FEWEST_JUDGED = 1000  # held-out steps; fewer could not show what a network adds
_DEPTH = 12  # the most steps ahead that the networks answer
_FARTHEST = 30.0  # of an answer, in standard deviations
_AGREEING = 0.01  # of an answer's variance; a smaller component is shrunk away
_RAREST = 1e-4  # chance that a network's answer may have


def _settings(options: dict[str, Any], data: TrainingTable | None = None) -> Settings:
    horizon = min(whole("horizon", options["horizon"], 1, limits.DEPTH), _DEPTH)
    layers = 1 if options["layers"] is None else options["layers"]
    hidden = WIDTH if options["hidden"] is None else options["hidden"]
    own = _SETTINGS | {"horizon": horizon, "layers": layers, "hidden": hidden}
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


def _begin(job: Job, windows: Windows, epochs: int | None, progress: bool) -> Run:
    """Begins a network that trains on those windows."""
    training = replace(job.training, windows=windows)
    batches = training.epoch(0).count
    updates = min(max(_EPOCHS * batches, _FEWEST_UPDATES), _MOST_UPDATES)
    settings = replace(job.settings, epochs=epochs or min(math.ceil(updates / batches), 20))
    return replace(job, settings=settings, training=training).begin(progress=progress)


def _networks(job: Job, study: Study, epochs: int | None, progress: bool) -> list[Trained]:
    """Trains a network for each fold, the largest first. Unless the `epochs` are named, that one is
    tried on its fold. If it has gained nothing on its linear model, every fold has that alone."""
    windows = job.training.windows
    fold = study.sample.folds[windows.unit]
    held_out = [replace(job.training, windows=windows[fold == k]) for k in range(len(study.folds))]
    order = sorted(range(len(held_out)), key=lambda k: -held_out[k].scored)
    networks = {}
    adds = True
    for k in tqdm(order, "folds", unit="fold", disable=not progress):
        run = _begin(job, windows[fold != k], epochs, progress)
        if k == order[0] and epochs is None and held_out[k].scored >= _FEWEST_JUDGED:
            judge = replace(run, validation=held_out[k])
            judge.try_alone()
            run.finish()
            adds = judge.beats_linear()
        elif adds:
            run.finish()
        networks[k] = run.trained() if adds else run.linear_alone()
    return [networks[k] for k in sorted(networks)]


def _answers(study: Study, ensembles: Iterable[Ensemble]) -> np.ndarray:
    """Predicts the outcomes after one, some and many steps of the same treatments, as [assignments,
    rows, columns]. `ensembles` has one for each fold."""
    rows = study.rows
    depth = min(study.horizon, _DEPTH)
    depths = np.unique([0, depth // 3, depth - 1])
    held = [x.values for x in study.assignments]
    answers = np.zeros((len(held), len(rows.unit), len(depths), len(rows.scales)), np.float32)
    for ensemble, fold in zip(ensembles, study.folds, strict=True):
        mine = np.flatnonzero(fold)
        if not len(mine):
            continue
        for chunk in ensemble.chunks(study.histories, rows.unit[mine], rows.step[mine], depth):
            which = mine[chunk.which]
            for found, values in zip(answers, held, strict=True):
                regimes = Regimes(values[which, None].repeat(depth, 1))
                outcomes = ensemble.answer(chunk, regimes)[:, depths]
                standard = (outcomes - rows.centres) / rows.scales / rows.magnitudes[which, None]
                found[which] = standard.clip(-_FARTHEST, _FARTHEST)
    binary = np.flatnonzero(study.is_binary)
    chances = answers[:, :, 0, binary].clip(_RAREST, 1 - _RAREST)
    columns = np.dstack([answers.reshape(*answers.shape[:2], -1), np.log(chances / (1 - chances))])
    # The networks agree in their answers, but not in the small differences between those. At this
    # scale the ridge penalty keeps a regression from leaning on such a difference.
    scale = np.maximum(columns[0].std(0), 0.01) * max(_AGREEING * len(rows.unit), 1) ** 0.5
    return (columns - columns[0].mean(0)) / scale


def fold_answers(study: Study, data: TrainingTable, options: dict[str, Any]) -> np.ndarray:
    """Trains a network for each fold on the other folds, and gives their answers."""
    device = find_device(options["device"])
    backend = find_backend(options["backend"], device)
    settings = _settings(options, data)
    try:
        job = Job.of(settings, data.histories, data.kept, backend, device, data.weights)
        networks = _networks(job, study, settings.epochs, options["progress"])
        return _answers(study, (Ensemble.of(job.method, [x], backend, device) for x in networks))
    finally:
        backend.release()
