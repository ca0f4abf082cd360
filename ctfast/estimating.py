"""`estimate`: from a table and some plans to their average effects, with confidence intervals."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from ctfast.backends import find_backend, find_device
from ctfast.base import limits
from ctfast.base.errors import whole
from ctfast.base.notices import collected, warn
from ctfast.population.analysis import Analysis
from ctfast.population.regressors import DEPTH, Regressors, check_regressors, network_answers
from ctfast.population.study import Sample, Study
from ctfast.population.support import cautions
from ctfast.result import Estimate
from ctfast.rollout.ensemble import Ensemble, checked_interval
from ctfast.rollout.histories import Histories
from ctfast.table.files import Table
from ctfast.table.learning import TrainingTable, read_training_table
from ctfast.table.plans import PlanSpec, read_plans
from ctfast.table.queries import Origins
from ctfast.table.roles import Names, Ranges, Roles
from ctfast.table.survey import read_clusters, read_weights
from ctfast.train.job import Job
from ctfast.train.settings import Settings


def estimate(
    table: Table,
    *,
    unit: str | Sequence[str],
    time: str | Sequence[str],
    treatments: Names,
    plans: PlanSpec,
    horizon: int,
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
    baseline: Any = None,
    origins: Origins = "first",
    by: str | None = None,
    cluster: str | None = None,
    weights: str | None = None,
    folds: int = 5,
    interval: float = 0.95,
    epochs: int | None = None,
    hidden: int | None = None,
    layers: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    progress: bool = True,
) -> Estimate:
    """The mean outcomes if every unit followed each plan, and their effects beside a `baseline`
    plan, which is the first by default. They are doubly robust and cross-fitted.

    The roles are those of `fit`. docs/estimates.md describes the rest.
    """
    options = dict(locals())  # the arguments, by name
    interval = checked_interval(interval)
    with collected() as notes:
        study, data = read_study(table, options)
        regressors = Regressors.of(study, fold_answers(study, data, options))
        analysis = Analysis.of(regressors, regressors)
        for caution in cautions(study, analysis.weights):
            warn(caution)
    return Estimate(analysis, interval, notes)


def _settings(options: dict[str, Any], data: TrainingTable | None = None) -> Settings:
    horizon = whole("horizon", options["horizon"], 1, limits.DEPTH)
    return Settings.of_folds(options | {"horizon": min(horizon, DEPTH)}, data)


def read_study(table: Table, options: dict[str, Any]) -> tuple[Study, TrainingTable]:
    """From `estimate`'s arguments. Whatever is wrong with them is refused before any training."""
    roles = Roles.of(**options)
    settings = _settings(options)
    folds = whole("folds", options["folds"], 2, limits.FOLDS)
    data = read_training_table(table, roles, settings.encoding, settings.validation, settings.seed)
    timeline = data.records.timeline
    weights = np.ones(len(timeline.units))
    clusters = np.arange(len(timeline.units))
    if options["weights"] is not None:
        weights = read_weights(table, roles, timeline, options["weights"])
        data = replace(data, weights=weights)
    if options["cluster"] is not None:
        clusters = read_clusters(table, roles, timeline, options["cluster"])
    study = Study.of(
        Histories.of(data.schema, data.records),
        Sample.of(weights, clusters, folds, settings.seed),
        read_plans(options["plans"], data.schema, timeline, options["horizon"]),
        options["baseline"],
        "first" if options["origins"] is None else options["origins"],
        options["by"],
    )
    check_regressors(study)
    return study, data


def fold_answers(study: Study, data: TrainingTable, options: dict[str, Any]) -> np.ndarray:
    """Trains a network for each fold, and gives their answers; see `network_answers`."""
    place = find_device(options["device"])
    kernels = find_backend(options["backend"], place)
    job = Job(_settings(options, data), kernels, place)
    models = job.cross_fit(study.histories, data, study.sample.folds)
    shown = tqdm(models, "folds", len(study.folds), unit="fold", disable=not options["progress"])
    try:
        return network_answers(study, (Ensemble.of(x, x.ensemble, kernels, place) for x in shown))
    finally:
        kernels.release()
