"""Histories, plans and origins, and the one path from those to a frame of answers."""

from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError
from ctfast.methods.protocol import Sampling
from ctfast.prefill import Source
from ctfast.rollout.ensemble import Ensemble
from ctfast.table.answers import answer_rows, answer_table
from ctfast.table.histories import Histories
from ctfast.table.plans import Plans, PlanSpec, read_plans
from ctfast.table.queries import Origins, Queries, baseline_of, find_queries
from ctfast.table.records import Records, Timeline
from ctfast.table.schema import Schema
from ctfast.table.shifts import Shift


class Dated(Source, Protocol):
    """Histories whose units have names and times: those of a table, or those of a state."""

    @property
    def schema(self) -> Schema: ...

    @property
    def timeline(self) -> Timeline: ...


Read = TypeVar("Read", bound=Dated)


@dataclass(frozen=True)
class Question(Generic[Read]):
    """It is read once, and any ensemble of the model can answer it."""

    histories: Read
    plans: Plans
    queries: Queries

    def answers(self, ensemble: Ensemble, sampling: Sampling, progress: bool) -> np.ndarray:
        """As Ensemble.answer, for every query."""
        if shifts := [rule.text for rule in self.plans.courses.rules if isinstance(rule, Shift)]:
            raise InputError(
                f"a model cannot answer a shift such as {shifts[0]!r}; give doses, or use "
                "ctfast.estimate (ctfast estimate) for its average effect"
            )
        queries = self.queries
        horizon = self.plans.horizon
        origins = self.histories, queries.unit, queries.step
        chunks = ensemble.chunks(*origins, horizon, sampling.draws, progress)
        shape = len(queries.unit), horizon, len(self.histories.schema.outcomes)
        answers = np.empty((*shape, 3) if sampling.interval else shape)
        for chunk in chunks:
            courses = self.plans.courses[queries.course[chunk.which]]
            answers[chunk.which] = ensemble.answer(chunk, courses, sampling)
        return answers

    def table(self, answers: np.ndarray, queries: Queries) -> pd.DataFrame:
        roles = self.histories.schema.roles
        return answer_table(answers, queries, self.plans, self.histories.timeline, roles)

    def rows(self, answers: np.ndarray) -> list[dict]:
        """The table of all its queries, in plain values."""
        roles = self.histories.schema.roles
        return answer_rows(answers, self.queries, self.plans, self.histories.timeline, roles)

    @property
    def positions(self) -> np.ndarray:
        """Each query's origin, as a row of all the histories end to end."""
        return self.histories.timeline.starts[self.queries.unit] + self.queries.step

    def at(self, positions: np.ndarray) -> "Question[Read]":
        """Only from these origins."""
        return replace(self, queries=self.queries[np.isin(self.positions, positions)])

    def against(self, baseline: object) -> tuple[np.ndarray, np.ndarray]:
        """The queries under other plans, and for each the baseline's query beside it."""
        return baseline_of(self.queries, self.plans, baseline, self.histories.timeline)


def read_question(
    schema: Schema, records: Records, given: PlanSpec, horizon: int, origins: Origins
) -> Question[Histories]:
    """Reads the plans and the origins, and each history as far as its last origin."""
    plans = read_plans(given, schema, records.timeline, horizon)
    queries = find_queries(plans, origins, records.timeline, schema.roles)
    return Question(Histories.through(schema, records, queries.unit, queries.step), plans, queries)
