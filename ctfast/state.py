"""Serving: histories that are read once, then extended row by row and asked many questions."""

import threading
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ctfast.backends.seam import Branches, Cache, Rollout, cache_capacity
from ctfast.engine import Engine
from ctfast.errors import InputError
from ctfast.forecast import chunks, reaching, read_histories
from ctfast.series import Series
from ctfast.table.appending import Ends, continue_with
from ctfast.table.files import Table
from ctfast.table.plans import PlanSpec, read_plans
from ctfast.table.queries import answer_table, find_queries
from ctfast.table.schema import Schema


@dataclass
class _Shard:
    """Units that share one cache, because they were of similar length when they were read."""

    cache: Cache
    held: np.ndarray  # per unit, the steps in the cache
    phi: Tensor  # per unit, at its last step

    def make_room(self, context: int | None) -> None:
        """Doubles the room. Steps that the context has left behind are dropped first."""
        memory = self.cache.memory
        kept = self.held if context is None else np.minimum(self.held, context)
        grown = memory.new_zeros(*memory.shape[:2], cache_capacity(2 * int(kept.max())))
        for row, (held, count) in enumerate(zip(self.held.tolist(), kept.tolist(), strict=True)):
            grown[row, :, :count] = memory[row, :, held - count : held]
        self.cache, self.held = Cache(grown, self.cache.static), kept

    def extend(self, engine: Engine, rows: np.ndarray, inputs: list[np.ndarray]) -> None:
        """Adds one step to each of some units."""
        if self.held[rows].max() == self.cache.memory.shape[2]:
            self.make_room(engine.config.context)
        row, seen = engine.tensors(rows, self.held[rows])
        branches = Branches.at(self.cache, row, seen, 1).with_covariates(
            bool(engine.config.covariates)
        )
        self.phi[row], branches = engine.advance(self.cache, branches, *engine.tensors(*inputs))
        self.cache.memory[row, :, seen] = branches.own[:, 0]
        self.held[rows] += 1


class State:
    """Made by `Model.start`. Calls from several threads take turns."""

    @torch.inference_mode()
    def __init__(self, schema: Schema, engine: Engine, history: Table) -> None:
        self._schema, self._engine, self._lock = schema, engine, threading.Lock()
        records = schema.read(history)
        series = schema.encode(records)
        units = np.arange(len(series.lengths))
        self._shards: list[_Shard] = []
        self._place = self._read(series, units)  # per unit: its shard, and its row there
        self._ends = Ends.of(records, schema)

    def _read(self, series: Series, units: np.ndarray) -> np.ndarray:
        place = np.empty((len(units), 2), np.int64)
        last = series.lengths[units] - 1
        sequences = reaching(self._engine, series, units, last, last)
        for batch, phi, cache in read_histories(self._engine, series, sequences):
            rows, held = np.arange(len(batch)), sequences.lengths[batch]
            place[batch, 0], place[batch, 1] = len(self._shards), rows
            self._shards.append(_Shard(cache, held, phi[rows, held - 1]))
        return place

    @torch.inference_mode()
    def append(self, rows: Table) -> None:
        """Adds later rows of known units, or rows of new ones. Bad input changes nothing."""
        with self._lock:
            more = continue_with(self._ends, self._schema.rows(rows), self._schema)
            series = self._schema.encode(more.records)
            known = np.flatnonzero(more.known)
            place = np.empty((len(more.ends.timeline.units), 2), np.int64)
            place[more.moved] = self._place
            shard, row = place[more.unit[known]].T
            for index in np.unique(shard):
                units, their_rows = known[shard == index], row[shard == index]
                for step in range(1, series.lengths[units].max()):
                    going = series.lengths[units] > step
                    inputs = [x[series.starts[units[going]] + step] for x in series.streams]
                    self._shards[index].extend(self._engine, their_rows[going], inputs)
            if not more.known.all():
                place[more.unit[~more.known]] = self._read(series, np.flatnonzero(~more.known))
            self._place, self._ends = place, more.ends

    def predict(self, plans: PlanSpec, horizon: int) -> pd.DataFrame:
        """Equals `Model.predict` from the last row of every history."""
        schema, engine = self._schema, self._engine
        with self._lock:
            timeline = self._ends.timeline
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
                [self._ends.values[name][queries.unit] for name in schema.roles.outcomes]
            ).T
            answers = np.empty((len(levels), horizon, levels.shape[1]))
            shards, rows = self._place[queries.unit].T
            for index in set(shards.tolist()):
                shard, mine = self._shards[index], (shards == index).nonzero()[0]
                for some in (mine[part] for part in chunks(engine, len(mine), horizon)):
                    row, treatments = rows[some], courses.inputs[queries.course[some]]
                    phi = shard.phi.index_select(0, *engine.tensors(row))
                    rollout = Rollout(
                        row, shard.held[row], phi, levels[some], treatments, schema.decode
                    )
                    answers[some] = engine.roll_out(shard.cache, rollout)
        return answer_table(answers, queries, courses, timeline, schema.roles)
