"""Serving: histories that are read once, then extended row by row and asked many questions."""

import threading
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from ctfast.backends.engine import Engine
from ctfast.base.errors import InputError
from ctfast.checks.support import warn_of_doses
from ctfast.nn.series import Series
from ctfast.rollout.ensemble import Forecaster
from ctfast.rollout.histories import Present, origin_keys, unit_keys
from ctfast.rollout.origins import chunks, reaching, read_histories
from ctfast.rollout.shard import Shard
from ctfast.table.appending import Ends, continue_with
from ctfast.table.files import Table
from ctfast.table.plans import PlanSpec, read_plans
from ctfast.table.queries import answer_table, find_queries


@dataclass(frozen=True)
class _Contents:
    ends: Ends
    shards: list[list[Shard]]  # for each network; all are divided alike

    @cached_property
    def places(self) -> np.ndarray:
        """Each unit's shard, and its row there."""
        places = np.empty((len(self.ends.timeline.units), 2), np.int64)
        for index, shard in enumerate(self.shards[0]):
            places[shard.units, 0], places[shard.units, 1] = index, np.arange(len(shard.units))
        return places

    @cached_property
    def keys(self) -> np.ndarray:
        return origin_keys(unit_keys(self.ends.timeline.units), self.ends.timeline.lengths - 1)


def _read(engine: Engine, series: Series, which: np.ndarray, units: np.ndarray) -> list[Shard]:
    """Some units of the series, which are to be these units of the state."""
    last, shards = series.lengths[which] - 1, []
    sequences = reaching(engine, series, which, last, last)
    for batch, phi, cache in read_histories(engine, series, sequences):
        held = sequences.lengths[batch]
        shards.append(Shard(units[batch], cache, held, phi[np.arange(len(batch)), held - 1]))
    return shards


class State:
    """Made by `Model.start`. Threads may share one; their appends take turns."""

    @torch.inference_mode()
    def __init__(self, forecaster: Forecaster, history: Table) -> None:
        self._forecaster = forecaster
        self._schema, self._lock = forecaster.schema, threading.Lock()
        records = self._schema.read(history)
        series, units = self._schema.encode(records), np.arange(len(records.timeline.units))
        shards = [_read(engine, series, units, units) for engine in forecaster.engines]
        self._contents = _Contents(Ends.of(records, self._schema), shards)

    @torch.inference_mode()
    def append(self, rows: Table) -> None:
        """Adds later rows of known units, or rows of new ones. If it fails, nothing has changed."""
        with self._lock:
            old = self._contents
            joined = continue_with(old.ends, self._schema.rows(rows), self._schema)
            series, known = self._schema.encode(joined.records), joined.known
            first, more = np.zeros((2, len(joined.ends.timeline.units)), np.int64)
            first[joined.unit[known]], more[joined.unit[known]] = (
                series.starts[known] + 1,
                series.lengths[known] - 1,
            )
            shards = []
            for engine, before in zip(self._forecaster.engines, old.shards, strict=True):
                moved = (replace(shard, units=joined.moved[shard.units]) for shard in before)
                parts = (x for shard in moved for x in shard.with_room(more, engine.config.context))
                new = _read(engine, series, np.flatnonzero(~known), joined.unit[~known])
                shards.append([part.extended(engine, series, first, more) for part in parts] + new)
            self._contents = _Contents(joined.ends, shards)

    def predict(
        self,
        plans: PlanSpec,
        horizon: int,
        *,
        interval: float | None = None,
        draws: int | None = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Equals `Model.predict` from the last row of every history. Of the support of the data,
        it checks only the doses."""
        schema, forecaster, contents = self._schema, self._forecaster, self._contents
        sampling = forecaster.sampling(draws, seed, interval)
        timeline = contents.ends.timeline
        courses = read_plans(plans, schema, timeline, horizon)
        queries = find_queries(courses, None, timeline, schema.roles)
        if (
            courses.origin is not None
            and (past := queries.step != timeline.lengths[queries.unit] - 1).any()
        ):
            place = timeline.where(
                int((timeline.starts[queries.unit] + queries.step)[past.argmax()])
            )
            raise InputError(
                "a state predicts from each unit's last row, but a plan starts earlier, "
                f"{place}; use model.predict"
            )
        warn_of_doses(schema, courses)
        horizon, ends = courses.horizon, contents.ends
        if forecaster.sampled:
            present = Present(ends.values | ends.before, contents.keys)
        else:
            present = Present({name: ends.values[name] for name in schema.roles.outcomes})
        answers = forecaster.room(len(queries.unit), horizon, sampling)
        floats = forecaster.floats(horizon, sampling.draws)
        shards, rows = contents.places[queries.unit].T
        for index in set(shards.tolist()):
            mine = (shards == index).nonzero()[0]
            for some in (mine[part] for part in chunks(forecaster.engines[0], len(mine), floats)):
                starts = [each[index].start(rows[some]) for each in contents.shards]
                asked = present[queries.unit[some]], courses.courses[queries.course[some]]
                answers[some] = forecaster.answer(starts, *asked, sampling)
        return answer_table(answers, queries, courses, timeline, schema.roles)
