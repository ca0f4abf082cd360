"""Finds covariates that drive both the treatment and the next outcome, by partial correlation."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctfast.base.errors import listing
from ctfast.base.notices import warn
from ctfast.checks.followed import Followed
from ctfast.checks.partial import partial_correlations
from ctfast.methods import Ability, Method, method_with

_WEAKEST = 0.05  # a correlation must be this strong ...
_SIGMAS = 4.5  # ... and this far beyond chance


@dataclass(frozen=True)
class Correlations:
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
    sizes, error = partial_correlations(x, y, given)
    strongest = sizes.amax(1)
    return strongest * (strongest > max(_WEAKEST, _SIGMAS * error))


def correlations(origins: Followed) -> list[Correlations]:
    """Of each covariate."""
    histories = origins.histories
    schema = histories.schema
    series = histories.series
    if not schema.covariates:
        return []
    *past, seen = (torch.from_numpy(x).double() for x in origins.summaries)
    rows = origins.rows
    known = torch.cat(past, 1)
    treatments, following = (torch.from_numpy(series.streams[k][rows + 1]).double() for k in (0, 2))
    width = following.shape[1]
    x = torch.cat([seen, seen[:, :width].abs()], 1)  # so that "either extreme" counts too

    treated = torch.cat([known, treatments], 1)
    outcomes = []
    for k, outcome in enumerate(schema.outcomes):
        measured = histories.measured[outcome.name][rows + 1]
        y = outcome.encoding.target(measured, series.levels[rows, k])
        ok = np.flatnonzero(~np.isnan(y))
        outcomes.append(_strongest(x[ok], torch.from_numpy(y[ok, None]), treated[ok]))
    strengths = (
        _strongest(x, treatments, known).view(3, width).amax(0),
        torch.stack(outcomes).view(-1, width).amax(0),
        _strongest(following, treatments, torch.cat([known, seen], 1)),
    )
    columns = torch.stack(strengths).split([feature.width for feature in schema.covariates], 1)
    pairs = zip(schema.covariates, columns, strict=True)
    return [Correlations(feature.name, *z.amax(1).tolist()) for feature, z in pairs]


def warn_of_feedback(method: Method, origins: Followed) -> None:
    """For a method that such covariates mislead."""
    names = [x.covariate for x in correlations(origins) if x.confounds]
    if names and origins.horizon_seen(2) > 1:
        better = method_with(Ability.FEEDBACK).name
        warn(
            f"some covariates drive both treatment and outcome ({listing(names, 6)}). "
            f"{method.title.capitalize()} does not see them after the origin, so effects beyond "
            f'one step can be wrong, even in sign; fit with method="{better}" (--method {better})'
        )
