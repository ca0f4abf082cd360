"""Looks for feedback through covariates, by partial correlations."""

import numpy as np
import pandas as pd
import torch

from ctfast.analysis.checks.observed import ObservedOrigins
from ctfast.base.errors import listing, warn
from ctfast.engine.methods import Ability, Method, method_with

_SPARE_ROWS = 10  # rows, beyond one for each column that is allowed for
_WEAKEST = 0.05  # a correlation must be this strong ...
_SIGMAS = 4.5  # ... and this far beyond chance
_LINKS = ["covariate", "drives_treatment", "drives_outcome", "follows_treatment", "confounds"]


def partial_correlations(
    first: np.ndarray, second: np.ndarray, *given: np.ndarray
) -> tuple[np.ndarray, float]:
    """Gives the size of the partial correlation of each column of `first` with each of `second`,
    and the standard error that chance gives it. With too few rows the sizes are 0."""
    with_constant = np.column_stack([*given, np.ones(len(first))])
    x, y, known = (torch.from_numpy(z).double() for z in (first, second, with_constant))
    spare = len(y) - known.shape[1]
    if spare < _SPARE_ROWS:
        return np.zeros((x.shape[1], y.shape[1])), 1.0
    gram = known.T @ known + 1e-6 * torch.eye(known.shape[1])
    x, y = (z - known @ torch.linalg.solve(gram, known.T @ z) for z in (x, y))
    # The floor leaves a column that is fully explained with no correlation, not with 0 / 0.
    x, y = (z / z.square().sum(0).clamp(min=1e-6 * len(z)).sqrt() for z in (x, y))
    return (x.T @ y).abs().numpy(), spare**-0.5


def _strongest(x: np.ndarray, y: np.ndarray, *given: np.ndarray) -> np.ndarray:
    """Gives each x column's strongest partial correlation with y, or 0 if that is within chance."""
    sizes, error = partial_correlations(x, y, *given)
    strongest = sizes.max(1)
    return strongest * (strongest > max(_WEAKEST, _SIGMAS * error))


def correlations(origins: ObservedOrigins) -> pd.DataFrame:
    """Tabulates each covariate's strongest partial correlations, given the past of treatments and
    outcomes. One that is within chance is 0."""
    histories = origins.histories
    schema = histories.schema
    encoded = histories.encoded
    if not schema.covariates:
        return pd.DataFrame(columns=_LINKS)
    *past, seen = origins.summaries
    rows = origins.rows
    treatments, following = (encoded.streams[k][rows + 1] for k in (0, 2))
    width = following.shape[1]
    x = np.hstack([seen, np.abs(seen[:, :width])])  # so that "either extreme" counts too

    treated = np.hstack([*past, treatments])
    outcomes = []
    for k, outcome in enumerate(schema.outcomes):
        measured = histories.measured[outcome.name][rows + 1]
        y = outcome.encoding.target(measured, encoded.levels[rows, k])
        ok = ~np.isnan(y)
        outcomes.append(_strongest(x[ok], y[ok, None], treated[ok]))
    strengths = (
        _strongest(x, treatments, *past).reshape(3, width).max(0),
        np.reshape(outcomes, (-1, width)).max(0),
        _strongest(following, treatments, *past, seen),
    )
    ends = np.cumsum([feature.width for feature in schema.covariates])
    columns = np.split(np.stack(strengths), ends[:-1], 1)
    links = []
    for feature, own in zip(schema.covariates, columns, strict=True):
        treatment, result, follows = own.max(1).tolist()
        links.append((feature.name, treatment, result, follows, bool(treatment and result)))
    return pd.DataFrame(links, columns=_LINKS)


def warn_of_feedback(method: Method, origins: ObservedOrigins) -> None:
    """Warns of covariates that drive both treatment and outcome, for a method that they mislead."""
    names = [x.covariate for x in correlations(origins).itertuples() if x.confounds]
    if names and origins.horizon_seen(2) > 1:
        better = method_with(Ability.FEEDBACK).name
        warn(
            f"some covariates drive both treatment and outcome ({listing(names, 6)}). "
            f"{method.title.capitalize()} does not see them after the origin, so effects beyond "
            f'one step can be wrong, even in sign; fit with method="{better}" (--method {better})'
        )
