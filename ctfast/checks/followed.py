"""Rollouts that treat as the records did, and the conformal calibration from their errors."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ctfast.artifact.calibration import POINTS, Calibration, error_scales
from ctfast.artifact.record import Fitted
from ctfast.base import limits
from ctfast.base.errors import InputError, whole
from ctfast.methods import Ability, Sampling, require
from ctfast.rollout.ensemble import Ensemble
from ctfast.rollout.histories import Histories
from ctfast.table.files import Table
from ctfast.table.plans import Courses
from ctfast.table.queries import Origins, find_origins
from ctfast.table.schema import Schema
from ctfast.table.steps import step_counts

_ERRORS = 2_000_000  # origins times steps, in a calibration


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
        kept = histories.kept(fitted.held_out)
        begin = 0 if kept is None else np.maximum(kept - 1, 0)
        return Followed.drawn(histories, begin, histories.series.lengths, most)

    @staticmethod
    def drawn(
        histories: Histories, begin: np.ndarray | int, end: np.ndarray, most: int
    ) -> "Followed":
        """Each unit's steps from `begin` to before `end`, or a seeded sample of them."""
        begin = begin + 0 * end
        counts = np.maximum(np.minimum(end, histories.series.lengths - 1) - begin, 0)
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

    def reach(self, horizon: int) -> int:
        """How much of that horizon any of them has rows for."""
        return min(horizon, int((self.histories.series.lengths[self.unit] - 1 - self.step).max()))

    @property
    def rows(self) -> np.ndarray:
        """The origins' rows of the series."""
        return self.histories.series.starts[self.unit] + self.step

    @property
    def given(self) -> np.ndarray:
        """[origins, treatments]: the classes of the treatments that came next."""
        return self.histories.classes[self.rows + 1]

    @property
    def summaries(self) -> list[np.ndarray]:
        return self.histories.series.summaries(self.unit, self.step)

    def next_step(self, ensemble: Ensemble, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
        """The answers and the measured outcomes, each [origins, outcomes]."""
        histories = self.histories
        names = histories.schema.roles.outcomes
        truth = np.stack([histories.records.values[name][self.rows + 1] for name in names], -1)
        given = histories.before[self.rows + 1, None]
        answers = np.empty_like(truth)
        for chunk in ensemble.chunks(histories, self.unit, self.step, 1, sampling.draws, False):
            answers[chunk.which] = ensemble.answer(chunk, Courses(given[chunk.which]), sampling)[
                :, 0
            ]
        return answers, truth

    def factual(
        self, ensemble: Ensemble, horizon: int, sampling: Sampling, progress: bool = False
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """In chunks: which origins, their answers, the measured outcomes, and the levels at the
        origins. After a unit's last step, its last treatments go on."""
        histories = self.histories
        chunks = ensemble.chunks(histories, self.unit, self.step, horizon, sampling.draws, progress)
        names = histories.schema.roles.outcomes
        for chunk in chunks:
            rows, exists = histories.ahead(self.unit[chunk.which], self.step[chunk.which], horizon)
            answers = ensemble.answer(chunk, Courses(histories.before[rows]), sampling)
            truth = np.stack([histories.records.values[name][rows] for name in names], -1)
            truth[~exists] = np.nan
            yield chunk.which, answers, truth, chunk.snapshot.matrix(names)[:, None]


def calibrate(ensemble: Ensemble, origins: Followed, horizon: int) -> Calibration:
    """The quantiles of its scaled absolute errors, for each step and outcome."""
    chunks = origins.factual(ensemble, origins.reach(horizon), Sampling(hazards=True))
    _, answers, truth, _ = map(np.concatenate, zip(*chunks, strict=True))
    errors = np.abs(answers - truth) / error_scales(origins.histories.schema, answers)
    counts = np.count_nonzero(~np.isnan(errors), 0)
    errors[:, counts == 0] = 0
    quantiles = np.nanquantile(errors, np.linspace(0, 1, POINTS), 0).transpose(1, 2, 0)
    quantiles = quantiles.clip(max=np.finfo(np.float32).max)  # a file holds no infinity
    return Calibration(quantiles.astype(np.float32), counts.astype(np.int64))


def calibrate_on(ensemble: Ensemble, fitted: Fitted, table: Table, horizon: int) -> Calibration:
    require(fitted.method, Ability.CALIBRATION, "intervals")
    horizon = whole("horizon", horizon, 1, limits.HORIZON)
    histories = Histories.whole(fitted.schema, fitted.schema.read(table))
    origins = Followed.unseen(fitted, histories, _ERRORS // horizon)
    if not len(origins.unit):
        raise InputError("the table has no unit with two rows that training did not see")
    return calibrate(ensemble, origins, horizon)
