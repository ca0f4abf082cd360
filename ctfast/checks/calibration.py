"""Calibrates a model's conformal intervals on its errors for units that it has not seen."""

import numpy as np

from ctfast.artifact.record import Fitted
from ctfast.base import limits
from ctfast.base.errors import InputError, whole
from ctfast.checks.followed import Followed
from ctfast.methods import Ability, Sampling, require
from ctfast.rollout.calibration import POINTS, Calibration, error_scales
from ctfast.rollout.ensemble import Ensemble
from ctfast.table.files import Table
from ctfast.table.histories import Histories

_ERRORS = 2_000_000  # origins times steps, in a calibration


def calibrate(ensemble: Ensemble, origins: Followed, horizon: int) -> Calibration:
    """The quantiles of its scaled absolute errors, for each step and outcome."""
    chunks = origins.factual(ensemble, origins.horizon_seen(horizon), Sampling(hazards=True))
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
