"""Serving: histories that are read once, then extended row by row and asked many questions."""

import threading
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch

from ctfast.backends.seam import Rollout
from ctfast.engine import Engine
from ctfast.errors import InputError
from ctfast.forecast import chunks, reaching, read_histories
from ctfast.series import Series
from ctfast.shard import Shard
from ctfast.table.appending import Ends, continue_with
from ctfast.table.files import Table
from ctfast.table.plans import PlanSpec, read_plans
from ctfast.table.queries import answer_table, find_queries
from ctfast.table.schema import Schema


@dataclass(frozen=True)
class _Contents:
    ends: Ends
    shards: list[Shard]

    @cached_property
    def places(self) -> np.ndarray:
        """Each unit's shard, and its row there."""
        places = np.empty((len(self.ends.timeline.units), 2), np.int64)
        for index, shard in enumerate(self.shards):
            places[shard.units, 0], places[shard.units, 1] = index, np.arange(len(shard.units))
        return places


class State:
    """Made by `Model.start`. Threads may share one; their appends take turns."""

    @torch.inference_mode()
    def __init__(self, schema: Schema, engine: Engine, history: Table) -> None:
        self._schema, self._engine, self._lock = schema, engine, threading.Lock()
        records = schema.read(history)
        units = np.arange(len(records.timeline.units))
        self._contents = _Contents(
            Ends.of(records, schema), self._read(schema.encode(records), units, units)
        )

    def _read(self, series: Series, which: np.ndarray, units: np.ndarray) -> list[Shard]:
        """Some units of the series, which are to be these units of the state."""
        last, shards = series.lengths[which] - 1, []
        sequences = reaching(self._engine, series, which, last, last)
        for batch, phi, cache in read_histories(self._engine, series, sequences):
            held = sequences.lengths[batch]
            shards.append(Shard(units[batch], cache, held, phi[np.arange(len(batch)), held - 1]))
        return shards

    @torch.inference_mode()
    def append(self, rows: Table) -> None:
        """Adds later rows of known units, or rows of new ones. If it fails, nothing has changed."""
        with self._lock:
            engine, old = self._engine, self._contents
            joined = continue_with(old.ends, self._schema.rows(rows), self._schema)
            series, known = self._schema.encode(joined.records), joined.known
            first, more = np.zeros((2, len(joined.ends.timeline.units)), np.int64)
            first[joined.unit[known]], more[joined.unit[known]] = (
                series.starts[known] + 1,
                series.lengths[known] - 1,
            )
            shards = [
                part.extended(engine, series, first, more)
                for shard in old.shards
                for part in replace(shard, units=joined.moved[shard.units]).with_room(
                    more, engine.config.context
                )
            ]
            shards += self._read(series, np.flatnonzero(~known), joined.unit[~known])
            self._contents = _Contents(joined.ends, shards)

    def predict(self, plans: PlanSpec, horizon: int) -> pd.DataFrame:
        """Equals `Model.predict` from the last row of every history."""
        schema, engine, contents = self._schema, self._engine, self._contents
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
        levels = np.array(
            [contents.ends.values[name][queries.unit] for name in schema.roles.outcomes]
        ).T
        answers = np.empty((len(levels), horizon, levels.shape[1]))
        shards, rows = contents.places[queries.unit].T
        for index in set(shards.tolist()):
            shard, mine = contents.shards[index], (shards == index).nonzero()[0]
            for some in (mine[part] for part in chunks(engine, len(mine), horizon)):
                row, treatments = rows[some], courses.inputs[queries.course[some]]
                phi = shard.phi.index_select(0, *engine.tensors(row))
                rollout = Rollout(
                    row, shard.held[row], phi, levels[some], treatments, schema.decode
                )
                answers[some] = engine.roll_out(shard.cache, rollout)
        return answer_table(answers, queries, courses, timeline, schema.roles)
