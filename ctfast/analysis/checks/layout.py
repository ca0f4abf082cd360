"""Looks for signs that a table is laid out wrongly, in its timing, endings or outcomes.

A sign that under one right table in a thousand would show is refused, and a weaker one warned of.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ctfast.analysis.checks.feedback import partial_correlations
from ctfast.analysis.checks.observed import ObservedOrigins
from ctfast.base.errors import InputError, listing, warn
from ctfast.data.table.panel import any_is_one
from ctfast.data.table.schema import Histories

_TIE_SIGMAS = 2.5  # beyond chance, for one pair of columns; low, since real effects are small
_CLEAR = 5.0  # standard errors, past which a tie is certain
_WEAKEST_TIE = 0.04  # of a correlation
_CLOSER = 1.25  # times as strong as the tie to the last row's treatment
_PLAIN = 6.0  # standard errors of a tie that is refused
_QUIET = 3.0  # standard errors, within which there is no sign of a tie
_RULED_OUT = 4.0  # standard errors, by which an account of a tie must fail
_CHECKED = 5000  # steps
_FEWEST_STEPS = 200
_FEWEST_UNITS = 10
_WIDEST = 300  # inputs; the work grows with their square
_OUTCOMES = 12  # the first are looked at
_WITHIN_ROW = (
    "If a row's outcomes came after its treatment, and its covariates before, give "
    'treatment_timing="within-row"'
)


def _tied_to_own_row(
    origins: ObservedOrigins, given: np.ndarray, k: int
) -> tuple[str, bool] | None:
    """Finds a treatment that outcome k follows more closely on its own row than on the next, given
    the past and that row's covariates, and tells whether that is plain. One that merely reacts to
    the outcome does not count. `given` holds the treatments on each row."""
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

    past = np.column_stack([*origins.summaries, origins.step == 0])
    last = encoded.streams[0][rows + 1]
    covariates = [x[rows + 1] for x in encoded.streams[2:]]
    own = schema.treatment_inputs(given[rows + 1])
    target = outcome.encoding.target(values[rows + 1], encoded.levels[rows, k])[:, None]
    to_own, error = partial_correlations(own, target, past, last, *covariates)
    to_last, _ = partial_correlations(last, target, past)

    # A treatment that reacts to its row's outcome is tied to the outcome before only through it.
    before, now = (outcome.inputs(x, x)[:, :1] for x in (encoded.levels[rows, k], values[rows + 1]))
    overall, _ = partial_correlations(own, before, last)
    directly, _ = partial_correlations(own, before, last, now)
    reacts = (overall > _CLEAR * error) & (directly < np.maximum(overall / 4, _TIE_SIGMAS * error))

    sigmas = math.sqrt(_TIE_SIGMAS**2 + 2 * math.log(own.shape[1] * len(schema.outcomes)))
    tied = (to_own > max(_WEAKEST_TIE, sigmas * error)) & (to_own > _CLOSER * to_last) & ~reacts
    if not tied.any():
        return None

    # It is plain if nothing shows that a treatment acts on the next row, or follows the outcome
    # before. If the outcome has memory, a reaction to its level or change must be ruled out too.
    column = int((to_own * tied).argmax())
    known = [last, *covariates, *(x[rows] for x in encoded.streams[2:])]
    known.append(encoded.static[origins.unit])

    def tie(x: np.ndarray, *beside: np.ndarray) -> float:
        """Gives x's tie to the outcome before, in standard errors."""
        return partial_correlations(x, before, *known, *beside)[0].item() / error

    acts, _ = partial_correlations(last, target, past, own, *covariates)
    own = own[:, column, None]
    no_reaction = min(tie(own, now), tie(own, now - before)) > _RULED_OUT or tie(now) < _QUIET
    is_quiet = max(float(acts.max() / error), tie(own)) < _QUIET
    is_plain = to_own[column].item() > _PLAIN * error and is_quiet and no_reaction
    owners = [treatment.name for treatment in schema.treatments for _ in range(treatment.width)]
    return owners[column], is_plain


def _timing_signs(histories: Histories) -> Iterator[tuple[str, bool]]:
    """Yields each sign that a row's outcomes follow its treatment, and whether it is plain."""
    schema = histories.schema
    encoded = histories.encoded
    going_on = encoded.starts[encoded.lengths > 1]
    for name in schema.final:
        values = histories.measured[name]
        firsts = encoded.starts[values[encoded.starts] == 1]
        if count := len(firsts):
            # A few may have ended before any treatment. These were treated, and end as others do.
            treated = np.count_nonzero(~np.isnan(histories.panel.values[schema.names[0]][firsts]))
            yield (
                f"{count:,} units have {name!r} on their first row. Under this timing a first row "
                f"is only history, so they are not learned from. {_WITHIN_ROW}",
                bool(treated >= max(_FEWEST_UNITS / 2, np.sum(values[going_on + 1] == 1) / 3)),
            )
    width = sum(x.shape[1] for x in (*encoded.streams, encoded.static))
    if schema.roles.same_row or width > _WIDEST:
        return
    origins = ObservedOrigins.drawn(histories, 0, histories.lengths, _CHECKED)
    given = schema.given(histories.panel)
    for k, name in enumerate(schema.roles.outcomes[:_OUTCOMES]):
        if name not in schema.final and (tie := _tied_to_own_row(origins, given, k)):
            yield (
                f"{name!r} is tied more closely to {tie[0]!r} on its own row than on the row "
                "before, but the timing assumes that a treatment first affects the next row. Under "
                f"the wrong timing an effect can vanish or change its sign. {_WITHIN_ROW}; if the "
                'covariates came after it too, "same-row"',
                tie[1],
            )


def _check_timing(histories: Histories, may_refuse: bool) -> None:
    signs = list(_timing_signs(histories))
    for text, is_plain in signs:
        if is_plain and may_refuse:
            raise InputError(f'{text}; if this timing is right, name it as "next-row"')
    if signs:
        warn(signs[0][0])


def _check_blanks(histories: Histories, refuse: bool) -> None:
    """Looks, under within-row timing, for covariates that are blank just where an event follows."""
    roles = histories.schema.roles
    values = histories.measured
    with_treatment = np.ones(len(histories.before), bool)
    with_treatment[histories.timeline.last] = False
    ends = np.roll(any_is_one(values, histories.schema.final, len(with_treatment)), -1)
    ends &= with_treatment
    if ends.sum() < _FEWEST_UNITS or not (others := with_treatment & ~ends).any():
        return
    blanks = {name: np.isnan(values[name]) for name in roles.covariates}
    if names := [name for name, x in blanks.items() if x[ends].mean() > x[others].mean() + 0.5]:
        text = (
            f"{listing(names, 6)} is blank mostly on rows with an event. Under within-row timing a "
            "covariate is read before its row's treatment, so the blank gives the event away: the "
            "natural course holds, but a single unit's risks and the effect on a row's own event "
            "do not. Fill in the values from the start of those periods"
        )
        if refuse:
            raise InputError(text)
        warn(text)


def _check_censoring(histories: Histories) -> None:
    """Refuses marks of censoring on all who come through the last period, by the units' own time or
    by the calendar. Those who are seen there would all have an event."""
    timeline = histories.timeline
    censored = histories.censored[timeline.last]
    endings = any_is_one(histories.measured, histories.schema.final, len(histories.before))
    ended = endings[timeline.last]
    for ends in (timeline.lengths, timeline.clock.after(timeline.first, timeline.lengths - 1)):
        last = ends == ends.max()
        none_go_on = (censored | ended)[last].all()
        if none_go_on and ended[last].any() and censored[last].sum() >= _FEWEST_UNITS:
            raise InputError(
                "every unit that reaches the last period has an event or is censored there, which "
                "makes an event look certain. If a unit came through that period, its events must "
                "be 0 and it must not be marked as censored; its rows simply stop"
            )


def _check_changes(histories: Histories) -> None:
    """Refuses an outcome that differs between units, but is the same on all of each unit's rows."""
    for name in histories.schema.roles.outcomes:
        values = histories.measured[name]
        lowest, highest = (x.reduceat(values, histories.starts) for x in (np.fmin, np.fmax))
        several = np.add.reduceat(~np.isnan(values), histories.starts) > 1
        changes = (lowest < highest).any()
        if not changes and several.sum() >= _FEWEST_UNITS and np.ptp(lowest[several]):
            raise InputError(
                f"the outcome {name!r} never changes within a unit, so its first row gives it away "
                "and no treatment can have an effect; keep it only on the row at which it was "
                "measured, and leave the others empty"
            )


def check_layout(histories: Histories, named: Mapping[str, Any], *, for_estimate: bool) -> None:
    """Checks a training table's timing, endings and outcomes. `named` holds the user's own options
    for reading it. Binned rows have only one timing to choose, so that is never refused."""
    roles = histories.schema.roles
    _check_changes(histories)
    _check_censoring(histories)
    if roles.within_row:
        _check_blanks(histories, refuse=for_estimate)
    else:
        _check_timing(histories, named.get("treatment_timing") is None and roles.every is None)
