"""Checks that a model has learned something: it holds its forecasts of the next step against those
of the mean and of a linear regression."""

import numpy as np
import pandas as pd

from ctfast.analysis.checks.observed import ObservedOrigins
from ctfast.base.errors import warn
from ctfast.data.table.schema import Histories
from ctfast.engine.nn.regression import NormalEquations
from ctfast.engine.rollout import Ensemble

_ORIGINS = 5_000  # the most origins that the forecasts are judged on
_TAUGHT = 20_000  # the most that the baselines learn from
_DRAWS = 20
_CELLS = 4_000_000  # rows times inputs, in the regression; fewer ...
_WIDE = 200  # ... past this many inputs, since its work grows with their square
_PENALTIES = 10.0 ** np.arange(-2, 7)
_SIGMAS = 2.0  # a gain within this many standard errors may be chance ...
_PLAIN = 0.8  # ... unless the error falls to this share. A few huge values widen a standard error.
_TIE = 0.95  # the regression wins only with at most this share of the model's error
_NAMES = [
    "outcome",
    "n",
    "rmse",
    "mean_rmse",
    "regression_rmse",
    "beats_mean",
    "loses_to_regression",
]


def _ridge(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Predicts at the `new` inputs by ridge regression, with the best cross-validated penalty."""
    centre = x.mean(0)
    basis, _ = np.linalg.qr((x - centre).T)  # a wide table then needs only as many columns as rows
    x = (x - centre) @ basis
    centred = (y - y.mean())[:, None]
    equations = NormalEquations(x.T @ x, x.T @ centred, np.square(centred).sum(0), len(y) - 1)
    candidates = (np.full(x.shape[1], size) for size in _PENALTIES)
    penalties = min(candidates, key=equations.expected_error)
    return y.mean() + (new - centre) @ basis @ equations.solve(penalties)[:, 0]


def _inputs(origins: ObservedOrigins) -> np.ndarray:
    treatments = origins.histories.encoded.streams[0][origins.rows + 1]
    return np.hstack([*origins.summaries, treatments], dtype=np.float64)


def _forecasts(taught: ObservedOrigins, scored: ObservedOrigins) -> np.ndarray:
    """Gives the mean's and the regression's forecasts, [2, scored, outcomes]; NaN if unmeasured."""
    histories = taught.histories
    outcomes = histories.schema.outcomes
    width = sum(x.shape[1] for x in (*histories.encoded.streams, histories.encoded.static))
    work = len(taught.unit) * width * max(width / _WIDE, 1)
    taught = taught[:: int(work) // _CELLS + 1]
    x, new = _inputs(taught), _inputs(scored)
    forecasts = np.full((2, len(new), len(outcomes)), np.nan)
    for k, outcome in enumerate(outcomes):
        following = histories.measured[outcome.name][taught.rows + 1]
        measured = ~np.isnan(following)
        if measured.any():
            base, unit = outcome.encoding.frame(histories.encoded.levels[taught.rows, k])
            results = _ridge(x[measured], ((following - base) / unit)[measured], new)
            base, unit = outcome.encoding.frame(histories.encoded.levels[scored.rows, k])
            forecasts[0, :, k] = following[measured].mean()
            forecasts[1, :, k] = base + unit * results
    return forecasts


def _plainly_beats(squares: np.ndarray, others: np.ndarray) -> bool:
    return bool(squares.mean() < _PLAIN**2 * others.mean())


def _beats(squares: np.ndarray, others: np.ndarray) -> bool:
    gains = others - squares
    beyond_chance = gains.mean() > _SIGMAS * gains.std() / len(gains) ** 0.5
    return bool(beyond_chance) or _plainly_beats(squares, others)


def _scored(histories: Histories, kept: np.ndarray | None) -> tuple[ObservedOrigins, np.ndarray]:
    """Gives the origins to judge by, and the forecast baselines there. These learn from what the
    model did. In another table, or with nothing held out, they learn from the other half."""
    unseen = ObservedOrigins.held_out(histories, kept, _ORIGINS)
    if kept is not None and len(unseen.unit) > 1:
        return unseen, _forecasts(ObservedOrigins.drawn(histories, 0, kept - 1, _TAUGHT), unseen)
    every = ObservedOrigins.drawn(histories, 0, histories.lengths, _ORIGINS)
    forecasts = np.full((2, len(every.unit), len(histories.schema.outcomes)), np.nan)
    if len(every.unit) > 1:
        half = every.half()
        for mine in (half, ~half):
            forecasts[:, mine] = _forecasts(every[~mine], every[mine])
    return every, forecasts


def forecast_errors(
    ensemble: Ensemble, histories: Histories, kept: np.ndarray | None
) -> pd.DataFrame:
    """Tabulates root mean squared errors one step ahead, for each outcome with enough values.
    `kept` holds each unit's number of training steps, or None if this is not the training table."""
    outcomes = histories.schema.roles.outcomes
    origins, forecasts = _scored(histories, kept)
    answers = origins.next_step(ensemble.asked(_DRAWS if ensemble.draws else None, seed=0))
    truth = histories.outcomes_at(origins.rows + 1)
    trained_on_all = kept is not None and (kept >= histories.lengths).all()
    found = []
    for name, errors in zip(outcomes, (np.stack([answers, *forecasts]) - truth).T, strict=True):
        squares = errors[~np.isnan(errors).any(1)] ** 2
        model, mean, regression = squares.T
        if len(squares) > 1 and mean.any():  # nothing can beat the mean of a constant
            own, of_mean, of_ridge = np.sqrt(squares.mean(0)).tolist()
            beats = _beats(model, mean)
            if trained_on_all and not _beats(regression, mean):  # a small gain may be memory
                beats = _plainly_beats(model, mean)
            loses = of_ridge < _TIE * own and _beats(regression, model)
            found.append((name, len(squares), own, of_mean, of_ridge, beats, loses))
    return pd.DataFrame(found, columns=_NAMES)


def problems(errors: pd.DataFrame, events: tuple[str, ...]) -> dict[str, str]:
    """Says, by outcome, where the table from `forecast_errors` shows that little was learned. A
    rare event need not beat its mean, if the model has learned of another."""
    learned = errors.loc[errors["outcome"].isin(events), "beats_mean"].any()
    found = {}
    for x in errors.itertuples():
        forecasts = f"one step ahead, the model forecasts {x.outcome!r}"
        excused = learned and x.outcome in events and not x.loses_to_regression
        if not x.beats_mean and not excused:
            sizes = f"errors of {x.rmse:.3g} and {x.mean_rmse:.3g} on {x.n:,} steps"
            found[x.outcome] = f"{forecasts} not clearly better than its mean does ({sizes})"
        elif x.loses_to_regression:
            sizes = f"errors of {x.rmse:.3g} and {x.regression_rmse:.3g}"
            found[x.outcome] = f"{forecasts} worse than a linear regression does ({sizes})"
    return found


def warn_of_baselines(errors: pd.DataFrame, events: tuple[str, ...]) -> None:
    for problem in problems(errors, events).values():
        warn(
            f"the model has learned little: {problem}. Its effects may be spurious. More epochs or "
            "more units may help, unless the table cannot predict that outcome. For a rare event, "
            "too few may have been held out to tell"
        )
