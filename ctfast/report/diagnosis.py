"""All the checks of a model on a table."""

from dataclasses import asdict, dataclass, fields

import pandas as pd

from ctfast.artifact.record import Fitted
from ctfast.base import limits
from ctfast.base.errors import InputError, whole
from ctfast.checks.feedback import Correlations, correlations
from ctfast.checks.followed import Followed
from ctfast.checks.natural_course import natural_course
from ctfast.checks.rivals import Rivals, rivals
from ctfast.checks.scoring import score
from ctfast.methods.protocol import Ability
from ctfast.report.overlap import treatment_tables
from ctfast.report.reading import column_table, leaving_table, size_table
from ctfast.rollout.ensemble import Ensemble
from ctfast.table.files import Table
from ctfast.table.histories import Histories
from ctfast.table.records import place

INTERVAL = 0.9
# Past these many origins a sample is taken: for the probes, and where each is simulated many times.
_ORIGINS = 20_000
_SIMULATED = 2_000
_DRAWS = 39


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """Made by `Model.diagnose`. docs/checks.md describes each table."""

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
    as_given = place(rows, schema.roles, schema.clock)
    histories = Histories.whole(schema, as_given)
    lengths = histories.lengths
    every = Followed.drawn(histories, 0, lengths, _ORIGINS)
    if len(every.unit) < 2:
        raise InputError("a diagnosis needs a table in which at least two rows have a later one")

    draws = _DRAWS if ensemble.draws else None
    unseen = Followed.unseen(fitted, histories, _SIMULATED if draws else _ORIGINS)
    is_training_table = fitted.kept(histories) is not None
    errors = course = None
    if len(unseen.unit):
        # On the very units that calibrated a conformal interval, its coverage would prove nothing.
        bounded = (draws or not is_training_table) and ensemble.has_interval(horizon, INTERVAL)
        sampling = ensemble.sampling(draws, 0, INTERVAL if bounded else None)
        errors = score(ensemble, unseen, horizon, sampling, progress)
    simulates = ensemble.draws and Ability.RULES in fitted.method.abilities
    if simulates or schema.events:
        first = Followed.drawn(histories, 0, lengths.clip(max=1), _SIMULATED if draws else _ORIGINS)
        sampling = ensemble.sampling(10 if draws else None, 0)
        course = natural_course(ensemble, first, max(horizon, 20), sampling, progress)

    links = [asdict(x) | {"confounds": x.confounds} for x in correlations(every)]
    judged = [asdict(x) for x in rivals(fitted, ensemble, histories)]
    propensities, overlap, balance = treatment_tables(ensemble.engines[0], every)
    return Diagnosis(
        is_training_table,
        size_table(schema, as_given, rows),
        column_table(schema, as_given, rows),
        leaving_table(histories),
        pd.DataFrame(fitted.networks[0].log),
        errors,
        propensities,
        overlap,
        balance,
        pd.DataFrame(links, columns=[*(field.name for field in fields(Correlations)), "confounds"]),
        course,
        pd.DataFrame(judged, columns=[field.name for field in fields(Rivals)]),
    )
