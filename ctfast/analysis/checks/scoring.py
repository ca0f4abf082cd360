"""Scores forecasts under the treatments really given, and calibrates intervals on their errors."""

import numpy as np
import pandas as pd

from ctfast.analysis.averages import divided
from ctfast.analysis.checks.observed import EventTimes, ObservedOrigins
from ctfast.data.plans.question import check_size
from ctfast.engine.methods import Sampling
from ctfast.engine.rollout import POINTS, Calibration, Ensemble, error_scales

_GROUPS = 5  # of origins by their predicted risk, within which calibration is judged


def calibrate(ensemble: Ensemble, origins: ObservedOrigins, horizon: int) -> Calibration:
    """Gives the quantiles of the ensemble's scaled absolute errors, for each step and outcome."""
    chunks = origins.factual(ensemble, origins.horizon_seen(horizon), Sampling(hazards=True))
    _, answers, truth, _ = map(np.concatenate, zip(*chunks, strict=True))
    errors = np.abs(answers - truth) / error_scales(origins.histories.schema, answers)
    counts = np.count_nonzero(~np.isnan(errors), 0)
    errors[:, counts == 0] = 0
    quantiles = np.nanquantile(errors, np.linspace(0, 1, POINTS), 0).transpose(1, 2, 0)
    quantiles = quantiles.clip(max=np.finfo(np.float32).max)  # a file holds no infinity
    return Calibration(quantiles.astype(np.float32), counts.astype(np.int64))


def _calibration_error(follow_up: EventTimes, predicted: np.ndarray, kind: int, step: int) -> float:
    """Gives the mean gap between predicted and observed risk, over groups of like predictions."""
    edges = np.quantile(predicted, np.arange(1, _GROUPS) / _GROUPS)
    group = np.searchsorted(edges, predicted)
    distances = []
    sizes = []
    for index in np.unique(group):
        mine = group == index
        observed = follow_up[mine].risks(step)[-1, kind]
        if not np.isnan(observed):
            distances.append(abs(predicted[mine].mean() - observed))
            sizes.append(mine.sum())
    return float(np.average(distances, weights=sizes)) if sizes else np.nan


def _event_scores(
    follow_up: EventTimes, weights: np.ndarray, predicted: np.ndarray, kind: int
) -> pd.DataFrame:
    """Scores one event's risks at each step. `predicted` and `weights` are [origins, steps]."""
    steps = predicted.shape[1]
    observed = follow_up.risks(steps)[:, kind]
    brier = (weights * (predicted - follow_up.happened(kind, steps)) ** 2).mean(0)
    errors = [_calibration_error(follow_up, x, kind, k) for k, x in enumerate(predicted.T, 1)]
    scores = {
        "brier": brier,
        "constant_brier": observed * (1 - observed),
        "predicted": predicted.mean(0, dtype=float),
        "observed": observed,
        "calibration_error": errors,
    }
    known = pd.Series(~np.isnan(observed))
    return pd.DataFrame(scores).where(known, axis=0).assign(n=known * (weights > 0).sum(0))


def score(
    ensemble: Ensemble, origins: ObservedOrigins, horizon: int, sampling: Sampling, progress: bool
) -> pd.DataFrame:
    """Scores forecasts by outcome and step. A number gets its error, beside that of carrying the
    last value forward, and an event gets its Brier score and calibration."""
    schema = origins.histories.schema
    names = schema.roles.outcomes
    events = schema.events
    steps_seen = origins.horizon_seen(horizon)
    check_size(len(origins.unit) * steps_seen * len(events))
    risks = np.empty((len(origins.unit), steps_seen, len(events)), np.float32)
    sums = np.zeros((4, horizon, len(names)))
    for which, answers, truth, level in origins.factual(ensemble, steps_seen, sampling, progress):
        inside: np.ndarray | bool = False
        if sampling.interval:
            answers, low, high = np.moveaxis(answers, -1, 0)
            inside = np.where(schema.outcome_groups, np.nan, (low <= truth) & (truth <= high))
        risks[which] = answers[..., schema.event_columns]
        terms = (1, (answers - truth) ** 2, (level - truth) ** 2, inside)
        scored = ~np.isnan(truth + level)
        sums[:, :steps_seen] += [np.where(scored, term, 0).sum(0) for term in terms]
    sums[..., schema.event_columns] = 0

    count, error, carried, covered = (x.T.ravel() for x in sums)
    columns = {
        "outcome": np.repeat(names, horizon),
        "step": np.tile(np.arange(1, horizon + 1), len(names)),
        "n": count.astype(np.int64),
        "rmse": np.sqrt(divided(error, count)),
        "carry_forward_rmse": np.sqrt(divided(carried, count)),
    }
    if sampling.interval:
        columns["coverage"] = divided(covered, count)
    table = pd.DataFrame(columns)
    if not events:
        return table
    follow_up = origins.event_times()
    weights = follow_up.weights(steps_seen)
    for kind, name in enumerate(events):
        rows = names.index(name) * horizon + np.arange(steps_seen)
        for column, values in _event_scores(follow_up, weights, risks[..., kind], kind).items():
            table.loc[rows, column] = values.to_numpy()
    return table
