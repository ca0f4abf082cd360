"""Serving: histories that are read once, then extended row by row and asked many questions."""

import copy
import threading

import pandas as pd
import torch

from ctfast.base.errors import InputError
from ctfast.checks.cautions import (
    warn_of_doses,
    warn_of_ended,
    warn_of_horizon,
    warn_of_no_interval,
)
from ctfast.rollout.cached import Cached
from ctfast.rollout.ensemble import Ensemble
from ctfast.rollout.question import Question
from ctfast.table.files import Table
from ctfast.table.plans import PlanSpec, read_plans
from ctfast.table.queries import find_queries


class State:
    """Made by `Model.start`. Threads may share one; their appends take turns. A copy is
    independent of its original."""

    @torch.inference_mode()
    def __init__(self, ensemble: Ensemble, history: Table) -> None:
        self._ensemble = ensemble
        self._lock = threading.Lock()
        self._cached = Cached.of(ensemble.method.schema, ensemble.engines, history)

    @torch.inference_mode()
    def __getstate__(self) -> tuple[Ensemble, Cached]:
        with self._lock:
            return self._ensemble, self._cached.copy()

    def __setstate__(self, state: tuple[Ensemble, Cached]) -> None:
        self._ensemble, self._cached = state
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: dict) -> "State":
        return copy.copy(self)  # what they then share is never changed

    @torch.inference_mode()
    def append(self, rows: Table) -> None:
        """Adds later rows of known units, or rows of new ones. If it fails, nothing has changed."""
        with self._lock:
            self._cached = self._cached.extended(self._ensemble.engines, rows)

    def predict(
        self,
        plans: PlanSpec,
        horizon: int,
        *,
        interval: float | None = None,
        hazards: bool = False,
        draws: int | None = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """Equals `Model.predict` from the last row of every history. Of the support of the data,
        it checks only the doses and the horizon."""
        cached = self._cached  # another thread may replace it
        timeline = cached.timeline
        sampling = self._ensemble.sampling(draws, seed, interval, hazards)
        read = read_plans(plans, cached.schema, timeline, horizon)
        queries = find_queries(read, None, timeline, cached.schema.roles)
        question = Question(cached, read, queries)
        if read.origin is not None:
            earlier = question.positions[queries.step < timeline.lengths[queries.unit] - 1]
            if len(earlier):
                raise InputError(
                    "a state predicts from each unit's last row, but a plan starts earlier, "
                    f"{timeline.where(int(earlier[0]))}; use model.predict"
                )
        warn_of_horizon(self._ensemble.depth, read.horizon)
        warn_of_doses(cached.schema, read)
        warn_of_no_interval(cached.schema, interval)
        latest = cached.ends.pending or cached.ends.values
        final = {name: latest[name][queries.unit] for name in cached.schema.final}
        warn_of_ended(cached.schema, final, queries.unit)
        return question.table(question.answers(self._ensemble, sampling, False), queries)
