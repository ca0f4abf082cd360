"""Rollouts under the treatments really given, beside what was then measured."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ctfast.artifact.record import Fitted
from ctfast.base import limits
from ctfast.base.errors import InputError, whole
from ctfast.checks.conformal import Calibration
from ctfast.rollout.ensemble import Forecaster, Sampling
from ctfast.rollout.histories import Histories
from ctfast.table.files import Table
from ctfast.table.queries import Origins, find_origins
from ctfast.table.schema import Schema

_NO_SAMPLING = Sampling()
_ERRORS = 2_000_000  # origins times steps, in a calibration


@dataclass(frozen=True)
class Followed:
    """Origins that each have a later row."""

    histories: Histories
    unit: np.ndarray
    step: np.ndarray

    @staticmethod
    def read(schema: Schema, table: Table, origins: Origins, horizon: int) -> "Followed":
        horizon, records = whole("horizon", horizon, 1, limits.HORIZON), schema.read(table)
        unit, step = find_origins(origins, records.timeline, schema.roles)
        followed = step < records.timeline.lengths[unit] - 1
        if not followed.any():
            raise InputError("no origin has a later row to be scored on; choose earlier origins")
        unit, step = unit[followed], step[followed]
        return Followed(Histories.through(schema, records, unit, step + horizon), unit, step)

    @staticmethod
    def unseen(fitted: Fitted, histories: Histories, most: int) -> "Followed":
        """Of the training table, those held out. Of any other, all."""
        kept = fitted.kept(histories)
        begin = 0 if kept is None else np.maximum(kept - 1, 0)
        return Followed.drawn(histories, begin, histories.series.lengths, most)

    @staticmethod
    def drawn(
        histories: Histories, begin: np.ndarray | int, end: np.ndarray, most: int
    ) -> "Followed":
        """Each unit's steps from `begin` to before `end`, or a seeded sample of them."""
        begin = begin + 0 * end
        counts = np.maximum(np.minimum(end, histories.series.lengths - 1) - begin, 0)
        total, ends = int(counts.sum()), counts.cumsum()
        picks = np.sort(np.random.default_rng(0).choice(total, min(total, most), replace=False))
        unit = np.searchsorted(ends, picks, side="right")
        return Followed(histories, unit, picks - (ends - counts - begin)[unit])

    def reach(self, horizon: int) -> int:
        """How much of that horizon any of them has rows for."""
        return min(horizon, int((self.histories.series.lengths[self.unit] - 1 - self.step).max()))

    def factual(
        self, forecaster: Forecaster, horizon: int, sampling: Sampling, progress: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """In chunks: the answers, the measured outcomes, and the levels at the origins."""
        histories, unit, step, horizon = self.histories, self.unit, self.step, self.reach(horizon)
        for some, answers in forecaster.forecast(
            histories,
            unit,
            step,
            horizon,
            lambda x: histories.given(unit[x], step[x], horizon),
            sampling,
            progress,
        ):
            rows, exists = histories.ahead(unit[some], step[some], horizon)
            truth = histories.measured(histories.schema.roles.outcomes, rows)
            level = histories.series.levels[histories.series.starts[unit[some]] + step[some]]
            yield answers, np.where(exists[..., None], truth, np.nan), level[:, None]


def calibrate(forecaster: Forecaster, origins: Followed, horizon: int) -> Calibration:
    answers, truth, _ = zip(*origins.factual(forecaster, horizon, _NO_SAMPLING), strict=True)
    return Calibration.of(forecaster.schema, np.concatenate(answers), np.concatenate(truth))


def calibrate_on(forecaster: Forecaster, fitted: Fitted, table: Table, horizon: int) -> Calibration:
    horizon, schema = whole("horizon", horizon, 1, limits.HORIZON), fitted.schema
    origins = Followed.unseen(fitted, Histories.of(schema, schema.read(table)), _ERRORS // horizon)
    if not len(origins.unit):
        raise InputError("the table has no unit with two rows that training did not see")
    return calibrate(forecaster, origins, horizon)


def score(
    forecaster: Forecaster,
    origins: Followed,
    horizon: int,
    sampling: Sampling,
    progress: bool = False,
) -> pd.DataFrame:
    names = forecaster.schema.roles.outcomes
    sums = np.zeros((4, horizon, len(names)))
    for answers, truth, level in origins.factual(forecaster, horizon, sampling, progress):
        inside: np.ndarray | bool = False
        if sampling.interval:
            answers, low, high = np.moveaxis(answers, -1, 0)
            inside = (low <= truth) & (truth <= high)
        terms = (1, (answers - truth) ** 2, (level - truth) ** 2, inside)
        scored = ~np.isnan(truth + level)
        sums[:, : truth.shape[1]] += [np.where(scored, term, 0).sum(0) for term in terms]
    count, error, carried, covered = (x.T.ravel() for x in sums)
    divisor = np.where(count > 0, count, np.nan)
    return pd.DataFrame(
        {
            "outcome": np.repeat(names, horizon),
            "step": np.tile(np.arange(1, horizon + 1), len(names)),
            "n": count.astype(np.int64),
            "rmse": np.sqrt(error / divisor),
            "carry_forward_rmse": np.sqrt(carried / divisor),
        }
        | ({"coverage": covered / divisor} if sampling.interval else {})
    )
