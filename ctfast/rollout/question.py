"""A history, plans and origins, read once and answered by any forecaster."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ctfast.artifact.record import Fitted
from ctfast.checks.support import warn_of_doses, warn_of_plans
from ctfast.rollout.ensemble import Forecaster, Sampling
from ctfast.rollout.histories import Histories
from ctfast.table.files import Table
from ctfast.table.plans import Plans, PlanSpec, read_plans
from ctfast.table.queries import Origins, Queries, answer_table, baseline_of, find_queries


def _warn_of_ended(histories: Histories, queries: Queries) -> None:
    for name in histories.schema.final:
        ended = histories.present(queries.unit, queries.step, whole=False).values[name] == 1
        if ended.any():
            warnings.warn(
                f"{len(np.unique(queries.unit[ended])):,} units already have {name!r} at their "
                "origin. Nothing followed that in training, so their predictions mean nothing; "
                'choose earlier origins, such as "first"',
                stacklevel=4,
            )


@dataclass(frozen=True)
class Question:
    histories: Histories
    plans: Plans
    queries: Queries

    @staticmethod
    def read(
        fitted: Fitted, history: Table, given: PlanSpec, horizon: int, origins: Origins
    ) -> "Question":
        """Warns of plans outside the support of the training data."""
        schema = fitted.schema
        records = schema.read(history)
        plans = read_plans(given, schema, records.timeline, horizon)
        queries = find_queries(plans, origins, records.timeline, schema.roles)
        histories = Histories.through(schema, records, queries.unit, queries.step)
        warn_of_doses(schema, plans)
        if fitted.support:
            warn_of_plans(fitted.support, histories, plans, queries)
        _warn_of_ended(histories, queries)
        return Question(histories, plans, queries)

    def answers(self, forecaster: Forecaster, sampling: Sampling, progress: bool) -> np.ndarray:
        """As Forecaster.answer, for every query."""
        queries, horizon = self.queries, self.plans.horizon
        answers = forecaster.room(len(queries.unit), horizon, sampling)
        for some, found in forecaster.forecast(
            self.histories,
            queries.unit,
            queries.step,
            horizon,
            lambda some: self.plans.courses[queries.course[some]],
            sampling,
            progress,
        ):
            answers[some] = found
        return answers

    def at(self, positions: np.ndarray) -> "Question":
        """Only from the origins at these rows of the series."""
        return replace(self, queries=self.queries[np.isin(self.positions, positions)])

    @property
    def positions(self) -> np.ndarray:
        return self.histories.series.starts[self.queries.unit] + self.queries.step

    def against(self, baseline: object) -> tuple[np.ndarray, np.ndarray]:
        """The queries under other plans, and for each the baseline's query beside it."""
        return baseline_of(self.queries, self.plans, baseline, self.histories.records.timeline)

    def table(self, answers: np.ndarray, queries: Queries) -> pd.DataFrame:
        timeline, roles = self.histories.records.timeline, self.histories.schema.roles
        return answer_table(answers, queries, self.plans, timeline, roles)
