"""Simulates the records' own way of treating, which is the standard check of a g-formula."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ctfast.analysis.averages import divided
from ctfast.analysis.checks.observed import ObservedOrigins
from ctfast.data.table.schema import Schema
from ctfast.engine.methods import Ability, Sampling, require
from ctfast.engine.methods.protocol import Answers
from ctfast.engine.nn.batches import ranges
from ctfast.engine.nn.regimes import Regimes
from ctfast.engine.rollout import Ensemble, risks_of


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
    columns = {"n": n.astype(np.int64), "observed": observed, "simulated": simulated}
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


def _by_drawing(
    ensemble: Ensemble, origins: ObservedOrigins, horizon: int, sampling: Sampling, progress: bool
) -> pd.DataFrame:
    histories = origins.histories
    schema = histories.schema
    roles = schema.roles
    variables = _variables(schema)
    counts, totals = np.zeros((2, 2, len(variables), horizon))  # each observed, then simulated
    risks = np.zeros((horizon, len(roles.events)))
    unplanned = np.full((horizon, len(schema.treatments)), np.nan)
    asked = histories, origins.unit, origins.step
    for chunk in ensemble.chunks(*asked, horizon, sampling.draws, progress):
        unit = origins.unit[chunk.which]
        natural = Regimes(np.tile(unplanned, (len(unit), 1, 1)))
        networks = ensemble.follow(chunk, natural, replace(sampling, traced=True))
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


def _along_the_records(
    ensemble: Ensemble, origins: ObservedOrigins, horizon: int, sampling: Sampling
) -> pd.DataFrame:
    """Compares risks without draws: a step's hazard is the mean forecast for those seen there."""
    follow_up = origins.event_times()
    seen = follow_up.seen.clip(max=horizon)
    ahead = ranges(0, seen)
    steps = replace(origins, unit=origins.unit.repeat(seen), step=origins.step.repeat(seen) + ahead)
    hazards = np.zeros((horizon, follow_up.kinds))
    if len(ahead):
        forecasts = steps.next_step(ensemble, sampling)
        np.add.at(hazards, ahead, forecasts[:, origins.histories.schema.event_columns])
    return _risk_table(origins, risks_of(divided(hazards, follow_up.at_risk(horizon)[:, None])))


def natural_course(
    ensemble: Ensemble, origins: ObservedOrigins, horizon: int, sampling: Sampling, progress: bool
) -> pd.DataFrame:
    """Sets each event's simulated risk, and each other column's mean, beside the observed one. A
    mean is of values as last measured, over the units still observed at each step."""
    horizon = origins.horizon_seen(horizon)
    if origins.histories.schema.events and not ensemble.draws:
        return _along_the_records(ensemble, origins, horizon, sampling)
    require(ensemble.method, Ability.DRAWS, "the natural course")
    return _by_drawing(ensemble, origins, horizon, sampling, progress)
