"""Chooses the part of a training table that is held out for validation."""

from collections.abc import Iterator

import numpy as np

from ctfast.nn.series import delayed
from ctfast.table.records import Records, Timeline
from ctfast.table.roles import Roles
from ctfast.table.rows import Levels

_FEW_UNITS = 50
_LONG_UNIT = 100  # steps


def needed_labels(
    records: Records,
    given: dict[str, np.ndarray],
    closing: np.ndarray,
    roles: Roles,
    levels: Levels,
) -> Iterator[np.ndarray]:
    """What training must see: each treatment's levels, or two of its doses, each event, and a
    value of every other column. Each array gives a step a label, or NaN."""
    for name, values in given.items():
        yield values if name in levels else np.sign(values - np.nanmin(values))
    for name in roles.outcomes:
        after_first = delayed(np.zeros(len(records.values[name])), records.timeline.starts, np.nan)
        yield after_first * records.values[name]
        if name in roles.events:
            yield after_first + records.values[name]
    for name in roles.covariates:
        yield np.where(closing | np.isnan(records.values[name]), np.nan, 0)
    for name in roles.static:
        yield np.where(np.isnan(records.static[name]), np.nan, 0).repeat(records.timeline.lengths)


def first_steps(timeline: Timeline, counts: np.ndarray) -> np.ndarray:
    return np.arange(timeline.lengths.sum()) < np.repeat(timeline.starts + counts, timeline.lengths)


def hold_out(
    timeline: Timeline, needed: Iterator[np.ndarray], share: float, seed: int
) -> np.ndarray:
    """How many steps each unit keeps for training.

    Whole units are drawn for validation or, where a few long ones are all there is, their ends.
    Then any unit is given back without which training would lack a label.
    """
    lengths = timeline.lengths
    usable = np.flatnonzero(lengths > 1)
    if len(usable) == 1 or (len(usable) < _FEW_UNITS and lengths[usable].mean() >= _LONG_UNIT):
        kept = np.maximum(lengths - (share * lengths).astype(np.int64), np.minimum(lengths, 2))
    else:
        count = min(int(np.ceil(share * len(usable))), len(usable) - 1)
        kept = lengths.copy()
        kept[np.random.default_rng(seed).permutation(usable)[:count]] = 0
    training = first_steps(timeline, kept)
    for labels in needed:
        known = ~np.isnan(labels)
        if not (labels > 0).any() and (known & training).any():  # its one label is in training
            continue
        codes = labels[known].astype(np.int16)
        everywhere = np.bincount(codes)
        in_training = np.bincount(codes[training[known]], minlength=len(everywhere))
        for label in np.flatnonzero((everywhere > 0) & (in_training == 0)):
            unit = np.searchsorted(timeline.starts, np.argmax(labels == label), side="right") - 1
            kept[unit] = lengths[unit]
            training[timeline.starts[unit] :][: lengths[unit]] = True
    return kept
