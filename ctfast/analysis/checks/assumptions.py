"""Looks for signs that a table breaks an assumption, in its feedback, timing or endings."""

import math

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ctfast.analysis.checks.observed import ObservedOrigins
from ctfast.base.errors import listing, warn
from ctfast.data.table.panel import any_is_one
from ctfast.data.table.schema import Histories
from ctfast.engine.methods import Ability, Method, method_with

_SPARE_ROWS = 10  # rows, beyond one for each column that is allowed for
_WEAKEST = 0.05  # a correlation must be this strong ...
_SIGMAS = 4.5  # ... and this far beyond chance
_TIE_SIGMAS = 2.5  # beyond chance, for one pair of columns; low, since real effects are small
_CLEAR = 5.0  # standard errors, past which a tie is certain
_WEAKEST_TIE = 0.04  # of a correlation
_CLOSER = 1.25  # times as strong as the tie to the last row's treatment
_FEWEST_STEPS = 200
_FEWEST_UNITS = 10
_WIDEST = 300  # inputs; the work grows with their square
_OUTCOMES = 12  # the first are looked at
_LINKS = ["covariate", "drives_treatment", "drives_outcome", "follows_treatment", "confounds"]
_WITHIN_ROW = (
    "If a row's outcomes came after its treatment, and its covariates before, fit with "
    'treatment_timing="within-row"'
)


def partial_correlations(x: Tensor, y: Tensor, given: Tensor) -> tuple[Tensor, float]:
    """Gives the size of the partial correlation of each column of x with each of y, and the
    standard error that chance gives it. With too few rows the sizes are 0."""
    given = torch.cat([given, torch.ones_like(y[:, :1])], 1)
    spare = len(y) - given.shape[1]
    if spare < _SPARE_ROWS:
        return x.new_zeros(x.shape[1], y.shape[1]), 1.0
    gram = given.T @ given + 1e-6 * torch.eye(given.shape[1])
    x, y = (z - given @ torch.linalg.solve(gram, given.T @ z) for z in (x, y))
    # The floor leaves a column that is fully explained with no correlation, not with 0 / 0.
    x, y = (z / z.square().sum(0).clamp(min=1e-6 * len(z)).sqrt() for z in (x, y))
    return (x.T @ y).abs(), spare**-0.5


def _strongest(x: Tensor, y: Tensor, given: Tensor) -> Tensor:
    """Gives each x column's strongest partial correlation with y, or 0 if that is within chance."""
    sizes, error = partial_correlations(x, y, given)
    strongest = sizes.amax(1)
    return strongest * (strongest > max(_WEAKEST, _SIGMAS * error))


def correlations(origins: ObservedOrigins) -> pd.DataFrame:
    """Tabulates each covariate's strongest partial correlations, given the past of treatments and
    outcomes. One that is within chance is 0."""
    histories = origins.histories
    schema = histories.schema
    encoded = histories.encoded
    if not schema.covariates:
        return pd.DataFrame(columns=_LINKS)
    *past, seen = (torch.from_numpy(x).double() for x in origins.summaries)
    rows = origins.rows
    known = torch.cat(past, 1)
    treatments, following = (
        torch.from_numpy(encoded.streams[k][rows + 1]).double() for k in (0, 2)
    )
    width = following.shape[1]
    x = torch.cat([seen, seen[:, :width].abs()], 1)  # so that "either extreme" counts too

    treated = torch.cat([known, treatments], 1)
    outcomes = []
    for k, outcome in enumerate(schema.outcomes):
        measured = histories.measured[outcome.name][rows + 1]
        y = outcome.encoding.target(measured, encoded.levels[rows, k])
        ok = np.flatnonzero(~np.isnan(y))
        outcomes.append(_strongest(x[ok], torch.from_numpy(y[ok, None]), treated[ok]))
    strengths = (
        _strongest(x, treatments, known).view(3, width).amax(0),
        torch.stack(outcomes).view(-1, width).amax(0),
        _strongest(following, treatments, torch.cat([known, seen], 1)),
    )
    columns = torch.stack(strengths).split([feature.width for feature in schema.covariates], 1)
    links = []
    for feature, own in zip(schema.covariates, columns, strict=True):
        treatment, result, follows = own.amax(1).tolist()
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


def _tied_to_own_row(origins: ObservedOrigins, given: np.ndarray, k: int) -> str | None:
    """Finds a treatment that outcome k follows more closely on its own row than on the next, given
    the past and that row's covariates. One that merely reacts to the outcome does not count.
    `given` holds the treatments on each row."""
    histories = origins.histories
    schema = histories.schema
    encoded = histories.encoded
    outcome = schema.outcomes[k]
    values = histories.measured[outcome.name]
    usable = values[origins.rows + 1] + encoded.levels[origins.rows, k]
    origins = origins[~np.isnan(usable + given[origins.rows + 1].sum(1))]
    rows = origins.rows
    if len(rows) < _FEWEST_STEPS:
        return None

    def joined(*parts: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.column_stack(parts)).double()

    past = np.column_stack([*origins.summaries, origins.step == 0])
    last = encoded.streams[0][rows + 1]
    covariates = [x[rows + 1] for x in encoded.streams[2:]]
    own = joined(schema.treatment_inputs(given[rows + 1]))
    target = joined(outcome.encoding.target(values[rows + 1], encoded.levels[rows, k]))
    to_own, error = partial_correlations(own, target, joined(past, last, *covariates))
    to_last, _ = partial_correlations(joined(last), target, joined(past))

    # A treatment that reacts to its row's outcome is tied to the outcome before only through it.
    before, now = (outcome.inputs(x, x)[:, :1] for x in (encoded.levels[rows, k], values[rows + 1]))
    overall, _ = partial_correlations(own, joined(before), joined(last))
    directly, _ = partial_correlations(own, joined(before), joined(last, now))
    reacts = (overall > _CLEAR * error) & (directly < (overall / 4).clamp(min=_TIE_SIGMAS * error))

    sigmas = math.sqrt(_TIE_SIGMAS**2 + 2 * math.log(own.shape[1] * len(schema.outcomes)))
    tied = (to_own > max(_WEAKEST_TIE, sigmas * error)) & (to_own > _CLOSER * to_last) & ~reacts
    owners = [treatment.name for treatment in schema.treatments for _ in range(treatment.width)]
    return owners[int(tied.int().argmax())] if tied.any() else None


def _warn_of_timing(origins: ObservedOrigins) -> None:
    histories = origins.histories
    schema = histories.schema
    encoded = histories.encoded
    for name in schema.final:
        if count := np.count_nonzero(histories.measured[name][encoded.starts] == 1):
            warn(
                f"{count:,} units have {name!r} on their first row. Under this timing a first row "
                f"is only history, so they are not learned from. {_WITHIN_ROW}"
            )
            return
    width = sum(x.shape[1] for x in (*encoded.streams, encoded.static))
    if schema.roles.same_row or width > _WIDEST:
        return
    given = schema.given(histories.panel)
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
    """Warns, for within-row timing, of covariates that are blank just where an event follows."""
    roles = histories.schema.roles
    values = histories.measured
    with_treatment = np.ones(len(histories.encoded.levels), bool)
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
    """Warns if all who are seen in the last period have an event, which teaches a hazard of 1."""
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


def warn_of_layout(origins: ObservedOrigins) -> None:
    """Warns if sampled origins of the training table suggest a wrong timing or wrong endings."""
    if origins.histories.schema.roles.within_row:
        _warn_of_telling_blanks(origins.histories)
    else:
        _warn_of_timing(origins)
    _warn_of_censoring_all(origins.histories)
