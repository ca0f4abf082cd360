"""The record of a model's errors on held-out units, and the split conformal intervals it gives."""

from dataclasses import dataclass

import numpy as np

from ctfast.base.errors import InputError
from ctfast.nn.columns import Columns

POINTS = 401  # quantiles kept of each set of errors


def error_scales(columns: Columns, answers: np.ndarray) -> np.ndarray:
    """What the error of each answer is proportional to."""
    scales = [y.encoding.error_scale(answers[..., k]) for k, y in enumerate(columns.outcomes)]
    return np.stack(scales, -1)


@dataclass(frozen=True)
class Calibration:
    quantiles: np.ndarray  # [horizon, outcomes, POINTS]: of the scaled absolute errors
    counts: np.ndarray  # [horizon, outcomes]

    def ranks(self, horizon: int, interval: float) -> tuple[np.ndarray, np.ndarray]:
        """Which of the sorted errors bounds a new one with that probability, and of how many."""
        counts = np.pad(self.counts, ((0, max(horizon - len(self.counts), 0)), (0, 0)))[:horizon]
        return np.ceil((counts + 1) * interval - 1e-9).clip(1), counts

    def too_few(self, columns: Columns, horizon: int, interval: float) -> np.ndarray:
        """[horizon, outcomes]: where errors cannot bound a new one. A 0/1 outcome needs none."""
        return np.greater(*self.ranks(horizon, interval)) & np.equal(columns.outcome_groups, 0)

    def with_bounds(self, columns: Columns, answers: np.ndarray, interval: float) -> np.ndarray:
        """From [queries, horizon, outcomes] to [..., 3]: each answer, then its interval's ends."""
        horizon = answers.shape[1]
        rank, counts = self.ranks(horizon, interval)
        if (few := self.too_few(columns, horizon, interval)).any():
            step, k = np.argwhere(few)[0]
            raise InputError(
                f"the model has {counts[step, k]} held-out errors of {columns.outcome_names[k]!r} "
                f"at step {step + 1}, too few for a {interval:g} interval; lower horizon, or "
                "calibrate it on units that training did not see (model.calibrate, --calibrate)"
            )
        point = np.ceil((rank - 1) / np.maximum(counts - 1, 1) * (POINTS - 1)).astype(int)
        quantiles = self.quantiles[:horizon]
        if len(quantiles) < horizon:  # so all the outcomes are 0 or 1
            quantiles = np.zeros((*rank.shape, POINTS))
        widths = np.take_along_axis(quantiles, point.clip(max=POINTS - 1)[..., None], -1)[..., 0]
        margin = widths * error_scales(columns, answers)
        lowest = [0 if y.nonnegative else -np.inf for y in columns.outcomes]
        ends = (np.maximum(answers + sign * margin, lowest) for sign in (-1, 1))
        return np.stack([answers, *ends], -1)


def uncalibrated(columns: Columns) -> Calibration:
    shape = (0, len(columns.outcomes))
    return Calibration(np.zeros((*shape, POINTS), np.float32), np.zeros(shape, np.int64))
