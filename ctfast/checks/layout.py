"""Signs that a training table is not laid out as its roles say: in its timing, or its endings."""

import math

import numpy as np
import torch

from ctfast.base.errors import listing
from ctfast.base.notices import warn
from ctfast.checks.followed import Followed
from ctfast.checks.partial import partial_correlations
from ctfast.table.histories import Histories
from ctfast.table.steps import any_is_one

_SIGMAS = 2.5  # beyond chance, for one pair of columns; low, since a real panel's effects are small
_CLEAR = 5.0  # standard errors, past which a tie is certain
_WEAKEST = 0.04  # of a correlation
_CLOSER = 1.25  # times as strong as the tie to the last row's treatment
_FEWEST_STEPS = 200
_FEWEST_UNITS = 10
_WIDEST = 300  # inputs; the work grows with their square
_OUTCOMES = 12  # the first are looked at
_WITHIN_ROW = (
    "If a row's outcomes came after its treatment, and its covariates before, fit with "
    'treatment_timing="within-row"'
)


def _tied_to_own_row(origins: Followed, given: np.ndarray, k: int) -> str | None:
    """A treatment that outcome k follows more closely on its own row than on the next, given the
    past and that row's covariates. Not one that merely reacts to the outcome. `given` holds the
    treatments on each row."""
    histories = origins.histories
    schema = histories.schema
    series = histories.series
    outcome = schema.outcomes[k]
    values = histories.measured[outcome.name]
    usable = values[origins.rows + 1] + series.levels[origins.rows, k]
    origins = origins[~np.isnan(usable + given[origins.rows + 1].sum(1))]
    rows = origins.rows
    if len(rows) < _FEWEST_STEPS:
        return None

    def joined(*parts: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.column_stack(parts)).double()

    past = np.column_stack([*origins.summaries, origins.step == 0])
    last = series.streams[0][rows + 1]
    covariates = [x[rows + 1] for x in series.streams[2:]]
    own = joined(schema.treatment_inputs(given[rows + 1]))
    target = joined(outcome.encoding.target(values[rows + 1], series.levels[rows, k]))
    to_own, error = partial_correlations(own, target, joined(past, last, *covariates))
    to_last, _ = partial_correlations(joined(last), target, joined(past))

    # A treatment that reacts to its row's outcome is tied to the outcome before only through it.
    before, now = (outcome.inputs(x, x)[:, :1] for x in (series.levels[rows, k], values[rows + 1]))
    overall, _ = partial_correlations(own, joined(before), joined(last))
    directly, _ = partial_correlations(own, joined(before), joined(last, now))
    reacts = (overall > _CLEAR * error) & (directly < (overall / 4).clamp(min=_SIGMAS * error))

    sigmas = math.sqrt(_SIGMAS**2 + 2 * math.log(own.shape[1] * len(schema.outcomes)))
    tied = (to_own > max(_WEAKEST, sigmas * error)) & (to_own > _CLOSER * to_last) & ~reacts
    owners = [treatment.name for treatment in schema.treatments for _ in range(treatment.width)]
    return owners[int(tied.int().argmax())] if tied.any() else None


def _warn_of_timing(origins: Followed) -> None:
    histories = origins.histories
    schema = histories.schema
    series = histories.series
    for name in schema.final:
        if count := np.count_nonzero(histories.measured[name][series.starts] == 1):
            warn(
                f"{count:,} units have {name!r} on their first row. Under this timing a first row "
                f"is only history, so they are not learned from. {_WITHIN_ROW}"
            )
            return
    width = sum(x.shape[1] for x in (*series.streams, series.static))
    if schema.roles.same_row or width > _WIDEST:
        return
    given = schema.given(histories.records)
    for k, name in enumerate(schema.roles.outcomes[:_OUTCOMES]):
        if name not in schema.final and (treatment := _tied_to_own_row(origins, given, k)):
            warn(
                f"{name!r} is tied more closely to {treatment!r} on its own row than on the row "
                "before, but the timing assumes that a treatment first affects the next row. "
                f'{_WITHIN_ROW}; if the covariates came after it too, with "same-row". Under the '
                "wrong timing an effect can vanish or change its sign"
            )
            return


def _warn_of_telling_blanks(histories: Histories) -> None:
    """Under within-row timing, of covariates that are blank just where an event follows."""
    roles = histories.schema.roles
    values = histories.measured
    with_treatment = np.ones(len(histories.series.levels), bool)
    with_treatment[histories.timeline.last] = False
    ends = np.roll(any_is_one(values, histories.schema.final, len(with_treatment)), -1)
    ends &= with_treatment
    if ends.sum() < _FEWEST_UNITS or not (others := with_treatment & ~ends).any():
        return
    blanks = {name: np.isnan(values[name]) for name in roles.covariates}
    if names := [name for name, x in blanks.items() if x[ends].mean() > x[others].mean() + 0.5]:
        warn(
            f"{listing(names, 6)} is blank mostly on rows with an event. Under within-row timing a "
            "covariate is read before its row's treatment, so the blank gives the event away: the "
            "natural course holds, but a single unit's risks and the effect on a row's own event "
            "do not. Fill in the values from the start of those periods"
        )


def _warn_of_censoring_all(histories: Histories) -> None:
    """If only those with an event are seen in the last period, its hazard is learned as 1."""
    lengths = histories.lengths
    longest = histories.timeline.last[lengths == lengths.max()]
    censored = histories.censored[longest]
    ended = any_is_one(histories.measured, histories.schema.final, lengths.sum())[longest]
    if censored.sum() >= _FEWEST_UNITS and ended.any() and (censored | ended).all():
        warn(
            "every unit that reaches the last period has an event or is censored there, which "
            "makes an event look certain. If a unit came through that period, its events must be "
            "0 and it must not be marked as censored; its rows simply stop"
        )


def warn_of_layout(origins: Followed) -> None:
    """`origins` are a sample of the training table's."""
    if origins.histories.schema.roles.within_row:
        _warn_of_telling_blanks(origins.histories)
    else:
        _warn_of_timing(origins)
    _warn_of_censoring_all(origins.histories)
