"""Turns rows as the table has them into the steps that the network reads.

A step holds outcomes, then covariates, and the treatment that follows both. Under within-row timing
a row's outcomes therefore belong to the next step, and its last row's to a step of their own.
An event column is 0 or 1 at each step, and NaN only at a unit's last, if it was censored there.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from ctfast.base.errors import InputError, listing
from ctfast.data.table.panel import Panel
from ctfast.data.table.roles import Roles
from ctfast.engine.nn.batches import delayed, ranges


def any_is_one(values: Mapping[str, np.ndarray], names: Iterable[str], count: int) -> np.ndarray:
    """Tells, for each of `count` positions, whether one of these columns is 1 there."""
    found = np.zeros(count, bool)
    for name in names:
        found |= values[name] == 1
    return found


def _blank(panel: Panel, names: tuple[str, ...], rows: np.ndarray) -> np.ndarray:
    """Marks the empty cells of these columns on these rows, as [names, rows]."""
    return np.array([np.isnan(panel.values[name][rows]) for name in names], ndmin=2)


def _check_endings(panel: Panel, roles: Roles, read: np.ndarray) -> None:
    """Refuses a second event or censoring, or a row after one, in a unit's first `read` steps."""
    timeline = panel.timeline
    rows = ranges(timeline.starts, read - roles.within_row)
    marked = np.array([panel.values[name][rows] == 1 for name in roles.endings])
    if (several := marked.sum(0) > 1).any():
        at = several.argmax()
        names = [name for name, mark in zip(roles.endings, marked[:, at], strict=True) if mark]
        raise InputError(
            f"{listing(names)} are each 1 {timeline.where(int(rows[at]))}, but a unit ends in only "
            "one way; keep the one that came first"
        )
    last = timeline.starts + np.minimum(read, timeline.lengths) - 1
    followed = marked.any(0) & (rows < np.repeat(last, read - roles.within_row))
    if followed.any():
        at = followed.argmax()
        raise InputError(
            f"{roles.endings[marked[:, at].argmax()]!r} is 1 {timeline.where(int(rows[at]))}, "
            "which ends that unit, but it has later rows; delete them or, if it can happen again, "
            "name the column in outcomes"
        )


def _with_known_events(panel: Panel, roles: Roles) -> Panel:
    """Makes a blank event 0 if the unit went on, or had another event. Otherwise nothing is known
    of that period's events, and if the unit was censored in it, nothing of its outcomes either."""
    timeline = panel.timeline
    values = dict(panel.values)
    count = int(timeline.lengths.sum())
    censored = any_is_one(values, roles.censored, count)
    unknown = np.zeros(count, bool)
    if roles.events:
        unknown[timeline.last] = _blank(panel, roles.events, timeline.last).any(0)
        unknown &= ~any_is_one(values, roles.events, count)
    for name in roles.events:
        values[name] = np.where(unknown, np.nan, np.nan_to_num(values[name]))
    for name in roles.outcomes:
        values[name] = np.where(censored, np.nan, values[name])
    return replace(panel, values=values)


def step_counts(panel: Panel, roles: Roles) -> np.ndarray:
    """Counts each unit's steps. Under within-row timing its last row brings a further step, if it
    tells of an outcome, or has its treatments and was measured."""
    timeline = panel.timeline
    if not roles.within_row:
        return timeline.lengths
    last = timeline.last
    last_rows = {name: panel.values[name][last] for name in roles.censored}
    censored = any_is_one(last_rows, roles.censored, len(last))
    tells = ~_blank(panel, roles.outcomes, last).all(0) & ~censored
    treated = ~_blank(panel, roles.treatments, last).any(0)
    if roles.covariates:
        treated &= ~_blank(panel, roles.covariates, last).all(0)
    return timeline.lengths + (tells | treated)


def _lagged(panel: Panel, roles: Roles, lengths: np.ndarray) -> Panel:
    """Moves the outcomes a step later. Each of `lengths` is its unit's own, or one more."""
    timeline = replace(panel.timeline, lengths=lengths)
    positions = ranges(timeline.starts, panel.timeline.lengths)
    values = {}
    for name, column in panel.values.items():
        values[name] = np.full(lengths.sum(), np.nan)
        values[name][positions] = column
    for name in roles.results:
        values[name] = delayed(values[name], timeline.starts, np.nan)
    return Panel(timeline, values, panel.static)


def as_steps(panel: Panel, roles: Roles, most: np.ndarray | None = None) -> Panel:
    """Gives all of each unit's steps, or its first `most`. What follows those is not checked."""
    lengths = step_counts(panel, roles)
    if most is not None:
        lengths = np.minimum(lengths, most)
    if roles.endings:
        _check_endings(panel, roles, lengths)
        panel = _with_known_events(panel, roles)
    panel = panel.head(np.minimum(lengths, panel.timeline.lengths))
    if roles.within_row:
        panel = _lagged(panel, roles, lengths)
    for name in roles.events:
        first = panel.timeline.starts
        panel.values[name][first] = np.nan_to_num(panel.values[name][first])
    return panel


def censored_steps(steps: Panel, roles: Roles) -> np.ndarray:
    """Marks the steps at which a unit was no longer seen, so that its outcomes are not known."""
    censored = any_is_one(steps.values, roles.censored, int(steps.timeline.lengths.sum()))
    return censored | np.isnan(steps.values[roles.events[0]]) if roles.events else censored


def closing_steps(steps: Panel, roles: Roles, final: Iterable[str]) -> np.ndarray:
    """Marks the steps from which no future goes on: the unit had a `final` outcome or was censored,
    or the step has only the outcomes of a last row. Their covariates teach nothing."""
    timeline = steps.timeline
    closing = censored_steps(steps, roles)
    closing |= any_is_one(steps.values, final, len(closing))
    if roles.within_row and roles.covariates:
        closing[timeline.last] |= _blank(steps, roles.covariates, timeline.last).all(0)
    return closing
