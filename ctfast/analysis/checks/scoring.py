"""Holds a model against what was observed: its scores, its calibration and the natural course."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ctfast.analysis.averages import divided
from ctfast.analysis.checks.observed import EventTimes, ObservedOrigins
from ctfast.data.plans.question import check_size
from ctfast.data.table.schema import Schema
from ctfast.engine.methods import Ability, require
from ctfast.engine.methods.protocol import Answers
from ctfast.engine.nn.batches import ranges
from ctfast.engine.nn.regimes import Regimes
from ctfast.engine.rollout import POINTS, Calibration, Ensemble, error_scales, risks_of

_GROUPS = 5  # of origins by their predicted risk, within which calibration is judged


def calibrate(ensemble: Ensemble, origins: ObservedOrigins, horizon: int) -> Calibration:
    """Gives the quantiles of the ensemble's scaled absolute errors, for each step and outcome."""
    of_hazards = ensemble.asked(draws=None, seed=0, hazards=True)
    chunks = origins.factual(of_hazards, origins.horizon_seen(horizon))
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


def score(ensemble: Ensemble, origins: ObservedOrigins, horizon: int) -> pd.DataFrame:
    """Scores forecasts by outcome and step. A number gets its error, beside that of carrying the
    last value forward, and an event gets its Brier score and calibration."""
    schema = origins.histories.schema
    names = schema.roles.outcomes
    events = schema.events
    steps_seen = origins.horizon_seen(horizon)
    check_size(len(origins.unit) * steps_seen * len(events))
    risks = np.empty((len(origins.unit), steps_seen, len(events)), np.float32)
    sums = np.zeros((4, horizon, len(names)))
    for which, answers, truth, level in origins.factual(ensemble, steps_seen):
        inside: np.ndarray | bool = False
        if ensemble.sampling.interval:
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
    if ensemble.sampling.interval:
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


def pooled(parts: list[pd.DataFrame]) -> pd.DataFrame:
    """Pools the scores of a table's parts, by their numbers of origins. For an event, each part has
    allowed for its own censoring."""
    if len(parts) == 1:
        return parts[0]
    table = parts[0].copy()
    counts = np.array([x["n"] for x in parts])
    for name in table.columns.drop(["outcome", "step", "n"]):
        power = 2 if name.endswith("rmse") else 1
        scores = np.array([x[name] for x in parts], float) ** power
        known = counts * ~np.isnan(scores)
        table[name] = divided((known * np.nan_to_num(scores)).sum(0), known.sum(0)) ** (1 / power)
    return table.assign(n=counts.sum(0))


def _variables(schema: Schema) -> list[tuple[str, str, int | None]]:
    """Lists each variable but the events: its label, its column, and any level that it counts."""
    variables: list[tuple[str, str, int | None]] = []
    numbers = [name for name in schema.roles.outcomes if name not in schema.events]
    for name in (*numbers, *schema.roles.treatments, *schema.roles.covariates):
        levels = schema.levels.get(name, ("0", "1"))
        if levels == ("0", "1"):
            variables.append((name, name, None))
        else:
            for code, level in enumerate(schema.spellings[name]):
                variables.append((f"{name} = {level}", name, code))
    return variables


def _table(
    labels: list[str], n: np.ndarray, observed: np.ndarray, simulated: np.ndarray
) -> pd.DataFrame:
    """Turns arrays of [labels, steps] into a frame with a row for each label and step."""
    steps = range(1, n.shape[1] + 1)
    index = pd.MultiIndex.from_product([labels, steps], names=["variable", "step"])
    columns = {"n": n.round().astype(np.int64), "observed": observed, "simulated": simulated}
    return pd.DataFrame({name: x.ravel() for name, x in columns.items()}, index).reset_index()


def _risk_table(origins: ObservedOrigins, risks: np.ndarray) -> pd.DataFrame:
    """Sets the model's mean risks, [steps, events], beside the Aalen-Johansen estimate."""
    events = list(origins.histories.schema.events)
    follow_up = origins.event_times()
    at_risk = np.tile(follow_up.at_risk(len(risks)), (len(events), 1))
    return _table(events, at_risk, follow_up.risks(len(risks)).T, risks.T)


def _simulated(schema: Schema, name: str, networks: list[Answers], ahead: int) -> np.ndarray:
    """Gives one column's draws at one step, [origins, draws]. Covariates are those of the draws
    that go on, which are repeated so that every origin still has as many."""
    if name in schema.final:  # the hazard itself, which is what `predict` gives
        k = schema.roles.outcomes.index(name)
        return np.hstack([x.mean[:, ahead, k, None] for x in networks])

    def traced(column: str) -> np.ndarray:
        return np.hstack([x.trace[column][..., ahead] for x in networks if x.trace])

    values = traced(name)
    if name not in schema.roles.covariates or not schema.final:
        return values
    ended = np.any([traced(final) for final in schema.final], 0)
    going_on_first = np.argsort(ended, 1, kind="stable")
    repeated = np.arange(ended.shape[1]) % np.maximum((~ended).sum(1, keepdims=True), 1)
    return np.take_along_axis(values, np.take_along_axis(going_on_first, repeated, 1), 1)


def _by_drawing(ensemble: Ensemble, origins: ObservedOrigins, horizon: int) -> pd.DataFrame:
    histories = origins.histories
    schema = histories.schema
    roles = schema.roles
    variables = _variables(schema)
    counts, totals = np.zeros((2, 2, len(variables), horizon))  # each observed, then simulated
    risks = np.zeros((horizon, len(roles.events)))
    unplanned = np.full((horizon, len(schema.treatments)), np.nan)
    tracing = replace(ensemble, sampling=ensemble.sampling._replace(traced=True))
    for chunk in ensemble.chunks(histories, origins.unit, origins.step, horizon):
        unit = origins.unit[chunk.which]
        natural = Regimes(np.tile(unplanned, (len(unit), 1, 1)))
        networks = tracing.follow(chunk, natural)
        for ahead in range(horizon):
            step = origins.step[chunk.which] + ahead + 1
            present = np.flatnonzero(step < histories.lengths[unit])
            rows = histories.starts[unit[present]] + step[present]
            observed = histories.snapshot(unit[present], step[present], whole=True).values
            unseen = dict.fromkeys(roles.outcomes, histories.censored[rows])
            unseen |= dict.fromkeys(roles.covariates, histories.closing[rows])
            for k, (_, name, code) in enumerate(variables):
                seen = ~unseen[name] if name in unseen else slice(None)
                simulated = _simulated(schema, name, networks, ahead)[present[seen]]
                for side, values in enumerate((observed[name][seen], simulated)):
                    values = values[~np.isnan(values)]
                    counts[side, k, ahead] += len(values)
                    totals[side, k, ahead] += (values if code is None else values == code).sum()
        means = np.mean([x.mean for x in networks], 0)
        risks += risks_of(means[..., schema.event_columns]).sum(0)
    labels = [label for label, _, _ in variables]
    table = _table(labels, counts[0], *divided(totals, counts))
    if not roles.events:
        return table
    return pd.concat([_risk_table(origins, risks / len(origins.unit)), table], ignore_index=True)


def _along_the_records(ensemble: Ensemble, origins: ObservedOrigins, horizon: int) -> pd.DataFrame:
    """Compares risks without draws: a step's hazard is the mean forecast for those seen there."""
    follow_up = origins.event_times()
    seen = follow_up.seen.clip(max=horizon)
    ahead = ranges(0, seen)
    steps = replace(origins, unit=origins.unit.repeat(seen), step=origins.step.repeat(seen) + ahead)
    hazards = np.zeros((horizon, follow_up.kinds))
    if len(ahead):
        forecasts = steps.next_step(ensemble) * origins.histories.next_weights[steps.rows, None]
        np.add.at(hazards, ahead, forecasts[:, origins.histories.schema.event_columns])
    return _risk_table(origins, risks_of(divided(hazards, follow_up.at_risk(horizon)[:, None])))


def natural_course(ensemble: Ensemble, origins: ObservedOrigins, horizon: int) -> pd.DataFrame:
    """Sets each event's simulated risk, and each other column's mean, beside the observed one. A
    mean is of values as last measured, over the units still observed at each step."""
    horizon = origins.horizon_seen(horizon)
    if origins.histories.schema.events and not ensemble.draws:
        return _along_the_records(ensemble, origins, horizon)
    require(ensemble.method, Ability.DRAWS, "the natural course")
    return _by_drawing(ensemble, origins, horizon)
