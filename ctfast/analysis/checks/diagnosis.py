"""Runs all the checks of a model on a table, and says what was read from it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ctfast.analysis.checks.baselines import forecast_errors
from ctfast.analysis.checks.feedback import correlations
from ctfast.analysis.checks.observed import ObservedOrigins
from ctfast.analysis.checks.overlap import treatment_tables
from ctfast.analysis.checks.scoring import natural_course, score
from ctfast.base import limits
from ctfast.base.errors import InputError, whole
from ctfast.data import cells
from ctfast.data.files import Table
from ctfast.data.table.panel import Panel, any_is_one, place
from ctfast.data.table.rows import ParsedRows
from ctfast.data.table.schema import Histories, Schema
from ctfast.engine.methods.protocol import Ability
from ctfast.engine.rollout import Ensemble
from ctfast.stored.record import Fitted

INTERVAL = 0.9
# Past these many origins a sample is taken. It is smaller where each is simulated many times.
_ORIGINS = 20_000
_SIMULATED = 2_000
_DRAWS = 39


def size_table(schema: Schema, panel: Panel, rows: ParsedRows) -> pd.DataFrame:
    lengths = panel.timeline.lengths
    facts = {
        "units": len(lengths),
        "rows": len(rows.columns[schema.roles.time]),
        "steps": lengths.sum(),
        "steps without a row": lengths.sum() - len(rows.unit),
        "shortest unit": lengths.min(),
        "median unit": int(np.median(lengths)),
        "longest unit": lengths.max(),
    }
    return pd.DataFrame([facts])


def column_table(schema: Schema, panel: Panel, rows: ParsedRows) -> pd.DataFrame:
    """Lists each column's role, share of missing values and range, and how many values were set
    aside for being outside their valid range, or a level that training lacked."""
    columns = panel.values | panel.static
    entries = []
    for role in ("outcomes", "censored", "treatments", "covariates", "static"):
        for name in getattr(schema.roles, role):
            values = columns[name]
            known = values[~np.isnan(values)]
            if levels := schema.levels.get(name):
                aside = cells.level_codes(rows.columns[name], name, levels) == cells.UNSEEN
            elif name == schema.roles.time:
                aside = np.zeros(0)
            else:
                aside = schema.roles.invalid(name, cells.numbers(rows.columns[name], name, str))
            span = f"{known.min():g} to {known.max():g}" if len(known) else ""
            shown = ", ".join(schema.spellings[name]) if levels else span
            missing = 1 - len(known) / len(values)
            called = "event" if name in schema.events else role.removesuffix("s")
            entries.append((name, called, missing, int(aside.sum()), shown))
    return pd.DataFrame(entries, columns=["column", "role", "missing", "set_aside", "values"])


def leaving_table(histories: Histories) -> pd.DataFrame:
    """Counts the units that leave early, by the treatment just before their last step. Such a unit
    ends before the table's last time, is shorter than the longest, and has no event."""
    timeline = histories.timeline
    ends = timeline.clock.after(timeline.first, timeline.lengths - 1)
    early = (timeline.lengths < timeline.lengths.max()) & (ends < ends.max())
    events = histories.schema.events
    early &= ~any_is_one(histories.measured, events, timeline.lengths.sum())[timeline.last]
    last = histories.classes[timeline.last[early]]
    entries = []
    for k, treatment in enumerate(histories.schema.treatments):
        steps = np.bincount(histories.classes[:, k] + 1, minlength=treatment.classes + 1)[1:]
        left = np.bincount(last[:, k] + 1, minlength=treatment.classes + 1)[1:]
        rows = zip(treatment.class_names(), steps, left, strict=True)
        entries += [(treatment.name, value, n, gone, gone / n) for value, n, gone in rows if n]
    return pd.DataFrame(entries, columns=["treatment", "value", "steps", "left_early", "per_step"])


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """Holds the tables that `Model.diagnose` makes. docs/checks.md describes each."""

    is_training_table: bool  # if so, `errors` is of its held-out part, and otherwise of all of it
    size: pd.DataFrame
    columns: pd.DataFrame
    leaving: pd.DataFrame
    learning: pd.DataFrame
    errors: pd.DataFrame | None  # None if training held nothing out
    propensities: pd.DataFrame
    overlap: pd.DataFrame
    balance: pd.DataFrame
    feedback: pd.DataFrame
    natural_course: pd.DataFrame | None  # for G-computation, and of events
    rivals: pd.DataFrame

    def __repr__(self) -> str:
        shown = ("size", "columns", "leaving", "errors", "rivals", "overlap", "balance", "feedback")
        return "\n\n".join(
            f"{name}\n{table.to_string(index=False, float_format='{:.3g}'.format)}"
            for name in shown
            if (table := getattr(self, name)) is not None and len(table)
        )


def diagnose(
    fitted: Fitted, ensemble: Ensemble, table: Table, horizon: int, progress: bool
) -> Diagnosis:
    schema = fitted.schema
    horizon = whole("horizon", horizon, 1, limits.HORIZON)
    rows = schema.rows(table)
    as_given = place(rows, schema.clock)
    histories = Histories.whole(schema, as_given)
    every = ObservedOrigins.drawn(histories, 0, histories.lengths, _ORIGINS)
    if len(every.unit) < 2:
        raise InputError("a diagnosis needs a table in which at least two rows have a later one")

    draws = _DRAWS if ensemble.draws else None
    most = _SIMULATED if draws else _ORIGINS
    kept = fitted.kept(histories)
    unseen = ObservedOrigins.held_out(histories, kept, most)
    errors = natural = None
    if len(unseen.unit):
        # On the very units that calibrated a conformal interval, its coverage would prove nothing.
        bounded = (draws or kept is None) and ensemble.has_interval(horizon, INTERVAL)
        asked = ensemble.asked(draws, 0, INTERVAL if bounded else None, progress=progress)
        errors = score(asked, unseen, horizon)
    simulates = ensemble.draws and Ability.RULES in fitted.method.abilities
    if simulates or schema.events:
        first = ObservedOrigins.drawn(histories, 0, histories.lengths.clip(max=1), most)
        asked = ensemble.asked(10 if draws else None, seed=0, progress=progress)
        natural = natural_course(asked, first, max(horizon, 20))

    propensities, overlap, balance = treatment_tables(ensemble.runners[0], every)
    return Diagnosis(
        kept is not None,
        size_table(schema, as_given, rows),
        column_table(schema, as_given, rows),
        leaving_table(histories),
        pd.DataFrame(fitted.networks[0].log),
        errors,
        propensities,
        overlap,
        balance,
        correlations(every),
        natural,
        forecast_errors(ensemble, histories, kept),
    )
