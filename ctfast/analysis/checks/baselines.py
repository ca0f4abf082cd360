"""Checks that a model has learned something: it holds its forecasts of the next step against those
of the mean and of a linear regression."""

from dataclasses import dataclass

import numpy as np

from ctfast.analysis.checks.observed import ObservedOrigins
from ctfast.base.errors import warn
from ctfast.data.table.schema import Histories
from ctfast.engine.nn.regression import NormalEquations
from ctfast.engine.rollout import Ensemble
from ctfast.stored.record import Fitted

_ORIGINS = 5_000  # past these, a sample is judged by ...
_TAUGHT = 20_000  # ... and learned from
_DRAWS = 20
_CELLS = 4_000_000  # rows times inputs, in the regression; fewer ...
_WIDE = 200  # ... past this many inputs, since its work grows with their square
_PENALTIES = 10.0 ** np.arange(-2, 7)
_SIGMAS = 2.0  # a gain within this many standard errors may be chance ...
_PLAIN = 0.8  # ... unless the error falls to this share. A few huge values widen a standard error.
_TIE = 0.95  # the regression wins only with at most this share of the model's error


@dataclass(frozen=True)
class ForecastErrors:
    """One outcome's root mean squared errors."""

    outcome: str
    n: int
    rmse: float
    mean_rmse: float
    regression_rmse: float
    beats_mean: bool
    loses_to_regression: bool

    @property
    def problem(self) -> str | None:
        """In words, if there is one."""
        forecasts = f"one step ahead, the model forecasts {self.outcome!r}"
        if not self.beats_mean:
            errors = f"errors of {self.rmse:.3g} and {self.mean_rmse:.3g} on {self.n:,} steps"
            return f"{forecasts} not clearly better than its mean does ({errors})"
        if self.loses_to_regression:
            errors = f"errors of {self.rmse:.3g} and {self.regression_rmse:.3g}"
            return f"{forecasts} worse than a linear regression does ({errors})"
        return None


def _ridge(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Its predictions for the `new` inputs, with the penalty that cross-validates best."""
    centre = x.mean(0)
    basis, _ = np.linalg.qr((x - centre).T)  # a wide table then needs only as many columns as rows
    x = (x - centre) @ basis
    centred = (y - y.mean())[:, None]
    equations = NormalEquations(x.T @ x, x.T @ centred, np.square(centred).sum(0), len(y) - 1)
    penalties = min(
        (np.full(x.shape[1], size) for size in _PENALTIES), key=equations.expected_error
    )
    return y.mean() + (new - centre) @ basis @ equations.solve(penalties)[:, 0]


def _inputs(origins: ObservedOrigins) -> np.ndarray:
    treatments = origins.histories.encoded.streams[0][origins.rows + 1]
    return np.hstack([*origins.summaries, treatments], dtype=np.float64)


def _forecasts(taught: ObservedOrigins, scored: ObservedOrigins) -> np.ndarray:
    """[2, scored, outcomes]: the mean's and the regression's. NaN if nothing was measured."""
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


def _scored(fitted: Fitted, histories: Histories) -> tuple[ObservedOrigins, np.ndarray]:
    """The origins to judge by, and the rivals' forecasts there. The rivals learn from what the
    model did. In another table, or with nothing held out, they learn from the other half."""
    lengths = histories.lengths
    kept = fitted.kept(histories)
    unseen = ObservedOrigins.unseen(fitted, histories, _ORIGINS)
    if kept is not None and len(unseen.unit) > 1:
        return unseen, _forecasts(ObservedOrigins.drawn(histories, 0, kept - 1, _TAUGHT), unseen)
    every = ObservedOrigins.drawn(histories, 0, lengths, _ORIGINS)
    forecasts = np.full((2, len(every.unit), len(histories.schema.outcomes)), np.nan)
    if len(every.unit) > 1:
        half = every.half()
        for mine in (half, ~half):
            forecasts[:, mine] = _forecasts(every[~mine], every[mine])
    return every, forecasts


def forecast_errors(
    fitted: Fitted, ensemble: Ensemble, histories: Histories
) -> list[ForecastErrors]:
    """Of each outcome that has enough values to judge by."""
    outcomes = histories.schema.roles.outcomes
    origins, forecasts = _scored(fitted, histories)
    sampling = ensemble.sampling(_DRAWS if ensemble.draws else None, 0)
    answers = origins.next_step(ensemble, sampling)
    truth = histories.outcomes_at(origins.rows + 1)
    kept = fitted.kept(histories)
    trained_on_all = kept is not None and (kept >= histories.lengths).all()
    found = []
    for name, errors in zip(outcomes, (np.stack([answers, *forecasts]) - truth).T, strict=True):
        squares = errors[~np.isnan(errors).any(1)] ** 2
        model, mean, regression = squares.T
        if len(squares) > 1 and mean.any():  # nothing can beat the mean of a constant
            own, of_mean, of_line = np.sqrt(squares.mean(0)).tolist()
            beats = _beats(model, mean)
            if trained_on_all and not _beats(regression, mean):  # a small gain may be memory
                beats = _plainly_beats(model, mean)
            loses = of_line < _TIE * own and _beats(regression, model)
            found.append(ForecastErrors(name, len(squares), own, of_mean, of_line, beats, loses))
    return found


def problems(found: list[ForecastErrors], events: tuple[str, ...]) -> dict[str, str]:
    """By outcome. A rare event need not beat its mean, if the model has learned of another."""
    learned = any(x.beats_mean for x in found if x.outcome in events)
    excused = [x for x in found if learned and x.outcome in events and not x.loses_to_regression]
    return {x.outcome: x.problem for x in found if x.problem and x not in excused}


def warn_of_baselines(found: list[ForecastErrors], events: tuple[str, ...]) -> None:
    for problem in problems(found, events).values():
        warn(
            f"the model has learned little: {problem}. Its effects may be spurious. More epochs or "
            "more units may help, unless the table cannot predict that outcome. For a rare event, "
            "too few may have been held out to tell"
        )
