"""Histories, plans and origins, and the one path from those to a frame of answers."""

from dataclasses import dataclass, replace
from itertools import repeat
from typing import Generic, Protocol, TypeVar

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError
from ctfast.methods.protocol import Sampling
from ctfast.prefill import Source
from ctfast.rollout.ensemble import Ensemble
from ctfast.table.answers import (
    _blocks,
    _index,
    _names,
    _plain,
    _range,
    _take,
    create_dataframe_from_blocks,
)
from ctfast.table.histories import Histories
from ctfast.table.plans import Plans, PlanSpec, read_plans
from ctfast.table.queries import Origins, Queries, baseline_of, find_queries
from ctfast.table.records import Records, Timeline
from ctfast.table.schema import Schema
from ctfast.table.shifts import Shift
from ctfast.table.units import unit_parts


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

    def _columns(
        self, answers: np.ndarray, queries: Queries
    ) -> tuple[tuple, np.ndarray, np.ndarray, list]:
        """Gives all the names, the number of each row's unit and plan, and the other columns."""
        roles = self.histories.schema.roles
        timeline = self.histories.timeline
        horizon = self.plans.horizon
        query, step = np.divmod(np.arange(len(queries.unit) * horizon), horizon)
        unit = queries.unit[query]
        origin = queries.step[query]
        later = origin + step
        step += 1
        times = timeline.times(unit, later if roles.within_row else later + 1)
        rest = [timeline.times(unit, origin), step, times, *answers.reshape(len(step), -1).T]
        names = *roles.result_keys, *(roles.with_bounds if answers.ndim == 4 else roles.outcomes)
        return names, unit, self.plans.plan[queries.course][query], rest

    def table(self, answers: np.ndarray, queries: Queries) -> pd.DataFrame:
        """`answers` is [queries, horizon, outcomes], with one more axis for any bounds."""
        names, unit, plan, rest = self._columns(answers, queries)
        units = [_take(part, unit) for part in unit_parts(self.histories.timeline.units)]
        columns = [*units, _names(self.plans.names, plan), *rest]
        if create_dataframe_from_blocks is None:
            return pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False)
        rows = _range(len(unit)).view()
        return create_dataframe_from_blocks(_blocks(columns), rows, _index(*names).view())

    def rows(self, answers: np.ndarray) -> list[dict]:
        """Gives the table of all its queries as dicts, with times in ISO 8601."""
        names, unit, plan, rest = self._columns(answers, self.queries)
        parts = unit_parts(self.histories.timeline.units)
        units = [map(part.tolist().__getitem__, unit.tolist()) for part in parts]
        plans = map(self.plans.names.__getitem__, plan.tolist())
        rows = zip(*units, plans, *map(_plain, rest), strict=True)
        return list(map(dict, map(zip, repeat(names), rows)))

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
