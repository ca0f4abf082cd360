"""Rollouts that treat as the records did, and the conformal calibration from their errors."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ctfast.artifact.record import Fitted
from ctfast.base import limits
from ctfast.base.errors import InputError, whole
from ctfast.methods import Sampling
from ctfast.nn.rules import Courses
from ctfast.rollout.ensemble import Ensemble
from ctfast.table.files import Table
from ctfast.table.histories import Histories
from ctfast.table.queries import Origins, find_origins
from ctfast.table.schema import Schema
from ctfast.table.steps import step_counts


@dataclass(frozen=True)
class Followed:
    """Origins that each have a later row."""

    histories: Histories
    unit: np.ndarray
    step: np.ndarray

    @staticmethod
    def read(schema: Schema, table: Table, origins: Origins, horizon: int) -> "Followed":
        horizon = whole("horizon", horizon, 1, limits.HORIZON)
        records = schema.read(table)
        unit, step = find_origins(origins, records.timeline, schema.roles)
        followed = step < step_counts(records, schema.roles)[unit] - 1
        if not followed.any():
            raise InputError("no origin has a later row to be scored on; choose earlier origins")
        unit = unit[followed]
        step = step[followed]
        return Followed(Histories.through(schema, records, unit, step + horizon), unit, step)

    @staticmethod
    def unseen(fitted: Fitted, histories: Histories, most: int) -> "Followed":
        """Of the training table, those held out. Of any other, all."""
        kept = fitted.kept(histories)
        begin = 0 if kept is None else np.maximum(kept - 1, 0)
        return Followed.drawn(histories, begin, histories.lengths, most)

    @staticmethod
    def drawn(
        histories: Histories, begin: np.ndarray | int, end: np.ndarray, most: int
    ) -> "Followed":
        """Each unit's steps from `begin` to before `end`, or a seeded sample of them."""
        counts = np.maximum(np.minimum(end, histories.lengths - 1) - begin, 0)
        total = int(counts.sum())
        ends = counts.cumsum()
        picks = np.sort(np.random.default_rng(0).choice(total, min(total, most), replace=False))
        unit = np.searchsorted(ends, picks, side="right")
        return Followed(histories, unit, picks - (ends - counts - begin)[unit])

    def __getitem__(self, index: np.ndarray | slice) -> "Followed":
        return Followed(self.histories, self.unit[index], self.step[index])

    def half(self) -> np.ndarray:
        """A mask of the origins of half of the units, or of half the steps of a single unit."""
        units, unit = np.unique(self.unit, return_inverse=True)
        if len(units) == 1:
            return np.arange(len(unit)) < len(unit) // 2
        return np.random.default_rng(0).permutation(len(units))[unit] % 2 == 0

    def horizon_seen(self, horizon: int) -> int:
        """How much of that horizon any of them has rows for."""
        return min(horizon, int((self.histories.lengths[self.unit] - 1 - self.step).max()))

    @property
    def rows(self) -> np.ndarray:
        """The origins' rows of the series."""
        return self.histories.starts[self.unit] + self.step

    @property
    def given(self) -> np.ndarray:
        """[origins, treatments]: the classes of the treatments that came next."""
        return self.histories.classes[self.rows + 1]

    @property
    def summaries(self) -> list[np.ndarray]:
        return self.histories.series.summaries(self.unit, self.step)

    def factual(
        self, ensemble: Ensemble, horizon: int, sampling: Sampling, progress: bool = False
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Yields chunks: which origins, their answers, the measured outcomes, and the levels at the
        origins. After a unit's last step, its last treatments go on."""
        histories = self.histories
        chunks = ensemble.chunks(histories, self.unit, self.step, horizon, sampling.draws, progress)
        for chunk in chunks:
            unit = self.unit[chunk.which, None]
            steps = self.step[chunk.which, None] + np.arange(1, horizon + 1)
            rows = histories.starts[unit] + np.minimum(steps, histories.lengths[unit] - 1)
            answers = ensemble.answer(chunk, Courses(histories.before[rows]), sampling)
            truth = histories.outcomes_at(rows)
            truth[steps >= histories.lengths[unit]] = np.nan
            levels = chunk.snapshot.matrix(histories.schema.outcome_names)
            yield chunk.which, answers, truth, levels[:, None]

    def next_step(self, ensemble: Ensemble, sampling: Sampling) -> np.ndarray:
        """Gives the forecasts of the next step, [origins, outcomes]."""
        forecasts = np.empty((len(self.unit), len(self.histories.schema.outcomes)))
        for which, answers, _, _ in self.factual(ensemble, 1, sampling):
            forecasts[which] = answers[:, 0]
        return forecasts
