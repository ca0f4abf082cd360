"""The days on which no unit has a row: weekends and holidays, told apart from chance gaps."""

from dataclasses import replace

import numpy as np

from ctfast.base.errors import listing
from ctfast.base.notices import warn
from ctfast.table.clock import DAY, Clock

_CHANCE = 0.05  # a gap that chance would leave more often than this is absent rows
_LONGEST = 1_000_000  # steps from a table's first time to its last; a longer one has a typo
_LONG_WEEKEND = 3  # holidays that even a few rows of working days may have
_SATURDAY = 5


def _attendance(slot: np.ndarray, unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each slot from the first on: its rows, and the units that had begun and not ended."""
    slot = slot - slot.min()
    present = np.bincount(slot)
    first = np.full(unit.max() + 1, len(present))
    last = np.full(unit.max() + 1, -1)
    np.minimum.at(first, unit, slot)
    np.maximum.at(last, unit, slot)
    begun = np.bincount(first[last >= 0], minlength=len(present) + 1)
    ended = np.bincount(last[last >= 0] + 1, minlength=len(present) + 1)
    return present, np.cumsum(begun - ended)[:-1]


def _chance_of_absence(present: np.ndarray, enrolled: np.ndarray) -> float:
    """One absence is added, so that a few full days prove little."""
    return ((enrolled - present).clip(0).sum() + 1) / (enrolled.sum() + 2)


def closed_weekdays(ticks: np.ndarray, unit: np.ndarray) -> tuple[int, ...]:
    """Those that never have a row. One empty Wednesday is a holiday, and two are a pattern."""
    days = ticks // DAY
    if np.ptp(days) > _LONGEST:
        return ()
    present, enrolled = _attendance(days, unit)
    weekday = (days.min() + np.arange(len(present)) + 3) % 7  # 1970 began on a Thursday
    dates = np.bincount(weekday, enrolled > 0, 7)
    needed = np.where(np.arange(7) < _SATURDAY, 2, 1)
    closed = (np.bincount(weekday, present, 7) == 0) & (dates >= needed)
    shut = closed[weekday]
    chance = _chance_of_absence(present[~shut], enrolled[~shut]) ** enrolled[shut].sum()
    return tuple(np.flatnonzero(closed).tolist()) if chance < _CHANCE else ()


def with_holidays(
    clock: Clock, ticks: np.ndarray, unit: np.ndarray, settled: int | None = None
) -> Clock:
    """Also skips the few steps that several units span and none has a row on. Steps up to the tick
    `settled` have been counted already, and stay as they are."""
    if clock.kind != "days":
        return clock
    days = clock.step // DAY
    if clock.holidays and settled is None:  # this table may work on a holiday of the model's
        worked = np.unique(ticks // DAY)[:, None] + np.arange(min(days, 7))
        clock = replace(clock, holidays=tuple(np.setdiff1d(clock.holidays, worked).tolist()))
    slot, phase = np.divmod(clock.position(ticks), clock.step)
    if np.ptp(phase // DAY) or np.ptp(slot) > _LONGEST:
        return clock
    present, enrolled = _attendance(slot, unit)
    shared = enrolled > 1
    attended = shared & (present > 0)
    chance = _chance_of_absence(present[attended], enrolled[attended]) ** enrolled
    empty = np.flatnonzero(shared & (present == 0) & (chance * shared.sum() < _CHANCE))
    starts = clock.after(ticks.min(keepdims=True), empty)
    if settled is not None:
        starts = starts[starts > settled]
    most = max(np.count_nonzero(enrolled) / 3, _LONG_WEEKEND * bool(clock.closed))
    if not 0 < len(starts) <= most:
        return clock
    steps = clock.position(starts) // clock.step
    long_break = (steps[_LONG_WEEKEND:] - steps[:-_LONG_WEEKEND] == _LONG_WEEKEND).any()
    if len(clock.closed) not in (1, 2) or long_break:  # not those of a usual working week
        dates = listing(starts.astype("M8[us]").astype("M8[D]"), 3, str)
        warn(
            f"no unit has a row on {dates}, so such steps are skipped as holidays; to count them, "
            f'give them rows, or fit with every="{days}D" and missing_treatment'
        )
    skipped = replace(clock, step=DAY).after(starts[:, None], np.arange(days)) // DAY
    return replace(clock, holidays=tuple(sorted({*clock.holidays, *skipped.ravel().tolist()})))
