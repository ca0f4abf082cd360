"""Finds covariates that drive both the treatment and the next outcome, by partial correlation."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctfast.checks.propensity import summaries
from ctfast.rollout.histories import Histories

_WEAKEST, _SIGMAS = 0.05, 4.5  # a link must be this strong, and this far beyond chance


@dataclass(frozen=True)
class Links:
    """Of one covariate, given the past of treatments and outcomes. Each is its strongest partial
    correlation, or 0 where that is within chance."""

    covariate: str
    drives_treatment: float
    drives_outcome: float
    follows_treatment: float

    @property
    def confounds(self) -> bool:
        return bool(self.drives_treatment and self.drives_outcome)


def _strongest(x: Tensor, y: Tensor, given: Tensor) -> Tensor:
    """For each column of x, with any column of y."""
    given = torch.cat([given, torch.ones_like(y[:, :1])], 1)
    spare = len(y) - given.shape[1]
    if spare < 10:
        return x.new_zeros(x.shape[1])
    gram = given.T @ given + 1e-6 * torch.eye(given.shape[1])
    x, y = (z - given @ torch.linalg.solve(gram, given.T @ z) for z in (x, y))
    # The floor leaves a column that is fully explained with no correlation, not with 0 / 0.
    x, y = (z / z.square().sum(0).clamp(min=1e-6 * len(z)).sqrt() for z in (x, y))
    strongest = (x.T @ y).abs().amax(1)
    return strongest * (strongest > max(_WEAKEST, _SIGMAS / spare**0.5))


def covariate_links(histories: Histories, unit: np.ndarray, step: np.ndarray) -> list[Links]:
    """From origins that have a later row."""
    schema, series = histories.schema, histories.series
    if not schema.covariates:
        return []
    *past, seen = (torch.from_numpy(x).double() for x in summaries(series, unit, step))
    rows, known = series.starts[unit] + step, torch.cat(past, 1)
    treatments, following = (torch.from_numpy(series.streams[k][rows + 1]).double() for k in (0, 2))
    width = following.shape[1]
    x = torch.cat([seen, seen[:, :width].abs()], 1)  # so that "either extreme" counts too

    treated, outcomes = torch.cat([known, treatments], 1), []
    for k, outcome in enumerate(schema.outcomes):
        y = outcome.encoding.target(
            histories.records.values[outcome.name][rows + 1], series.levels[rows, k]
        )
        ok = np.flatnonzero(~np.isnan(y))
        outcomes.append(_strongest(x[ok], torch.from_numpy(y[ok, None]), treated[ok]))
    strengths = (
        _strongest(x, treatments, known).view(3, width).amax(0),
        torch.stack(outcomes).view(-1, width).amax(0),
        _strongest(following, treatments, torch.cat([known, seen], 1)),
    )
    columns = torch.stack(strengths).split([feature.width for feature in schema.covariates], 1)
    return [
        Links(f.name, *z.amax(1).tolist()) for f, z in zip(schema.covariates, columns, strict=True)
    ]
