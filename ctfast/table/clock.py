"""The regular grid of a table's times: how long a step is, and which step a time falls on."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from datetime import tzinfo

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError
from ctfast.table.times import Times

_DAY = 86_400_000_000  # microseconds
KINDS = ("number", "elapsed", "days", "months", "month ends")


def _months(ticks: np.ndarray) -> np.ndarray:
    return ticks.astype("M8[us]").astype("M8[M]").astype(np.int64)


def _month_start(months: np.ndarray) -> np.ndarray:
    return months.astype("M8[M]").astype("M8[us]").astype(np.int64)


def _usual_gap(gaps: np.ndarray) -> int:
    """The step that the gaps between a unit's rows suggest, unmoved by a few stray times."""
    values, counts = np.unique(gaps, return_counts=True)
    return int(values[counts >= counts.max() / 10].min())


@dataclass(frozen=True)
class Clock:
    """A time is held as an int64 tick: the number itself, or microseconds.

    "elapsed" ticks count in UTC. Calendar ones count on the wall clock, so that a day is a day
    across a clock change. Each unit's grid starts at its own first time.
    """

    kind: str
    step: int  # in ticks; for the two kinds of months, in months

    @staticmethod
    def of(every: str | int) -> "Clock":
        """The clock whose step the user names in `every`."""
        if isinstance(every, int):
            return Clock("number", every)
        if months := re.fullmatch(r"([1-9]\d{0,3})\s*(month|year)s?", every.strip().lower()):
            return Clock("months", int(months[1]) * (12 if months[2] == "year" else 1))
        step = 0
        # "1M" could mean a minute or a month, and a bare number has no unit.
        if re.search(r"[a-zA-Z:]", every) and not re.search(r"\d\s*M\b", every):
            with suppress(ValueError, OverflowError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # pandas prefers "1D" to "1d"
                step = int(pd.Timedelta(every) // pd.Timedelta(1, "us"))
        if step < 1:
            raise InputError(
                'every must be a length of time such as "15min", "1h", "7D" or "1 month", or a '
                f"whole number where times are numbers, not {every!r}"
            )
        return Clock("elapsed" if step % _DAY else "days", step)

    def ceiling(self, times: Times, name: str) -> Times:
        """The first multiple of the step at or after each time."""
        ticks = self.ticks(times, name)
        if self.kind == "months":
            ticks = _month_start(-(-(_months(ticks - 1) + 1) // self.step) * self.step)
        else:
            ticks = -(-ticks // self.step) * self.step
        return self.times(ticks, getattr(times, "tz", None))

    @staticmethod
    def infer(times: Times, unit: np.ndarray) -> "Clock":
        dated = isinstance(times, pd.DatetimeIndex)
        ticks = Clock("days" if dated else "number", 1).ticks(times, "")
        order = np.lexsort((ticks, unit))
        ticks = ticks[order]
        neighbours = np.diff(unit[order]) == 0

        def gaps(x: np.ndarray) -> np.ndarray:
            return (all_gaps := np.diff(x))[neighbours & (all_gaps != 0)]

        if not len(gaps(ticks)):
            raise InputError("no unit has rows at two times, so there is nothing to learn from")
        step = _usual_gap(gaps(ticks))
        if not isinstance(times, pd.DatetimeIndex):
            return Clock("number", step)
        if step % _DAY:
            elapsed = gaps(Clock("elapsed", 1).ticks(times, "")[order])
            return _if_regular(Clock("elapsed", _usual_gap(elapsed)), elapsed)
        if step >= 28 * _DAY and len(months := gaps(_months(ticks))):
            if times.is_month_end.all():
                return Clock("month ends", _usual_gap(months))
            if (gaps(ticks) % step).any() or not len(gaps(times.day.to_numpy()[order])):
                return Clock("months", _usual_gap(months))
        return _if_regular(Clock("days", step), gaps(ticks))

    def ticks(self, times: Times, name: str) -> np.ndarray:
        if isinstance(times, np.ndarray) != (self.kind == "number"):
            trained = "numbers" if self.kind == "number" else "dates"
            given = "dates" if self.kind == "number" else "numbers"
            raise InputError(f"the model's times and steps are {trained}, but {name} holds {given}")
        if isinstance(times, np.ndarray):
            return times
        if times.tz is not None:
            times = times.tz_convert(None) if self.kind == "elapsed" else times.tz_localize(None)
        return times.round("us").as_unit("us").asi8

    def times(self, ticks: np.ndarray, zone: tzinfo | None) -> Times:
        if self.kind == "number":
            return ticks
        dates = pd.DatetimeIndex(ticks.astype("M8[us]"))
        if zone is None:
            return dates
        if self.kind == "elapsed":
            return dates.tz_localize("UTC").tz_convert(zone)
        return dates.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")

    def after(self, first: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The ticks that lie `steps` steps after `first`."""
        if not self.kind.startswith("month"):
            return first + steps * self.step
        day, within_day = np.divmod(first - _month_start(_months(first)), _DAY)
        month = _months(first) + steps * self.step
        date = _month_start(month + 1) - _DAY  # the month's last day
        if self.kind == "months":
            date = np.minimum(_month_start(month) + day * _DAY, date)
        return date + within_day

    def steps(self, first: np.ndarray, ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many steps each tick lies after `first`, and whether it is on that grid."""
        span = _months(ticks) - _months(first) if self.kind.startswith("month") else ticks - first
        steps = span // self.step
        return steps, self.after(first, steps) == ticks

    def __str__(self) -> str:
        if self.kind.startswith("month"):
            return f"{self.step} month" + "s" * (self.step > 1)
        return str(self.step if self.kind == "number" else pd.Timedelta(self.step, "us"))


def _if_regular(clock: Clock, gaps: np.ndarray) -> Clock:
    """Any timestamps lie on some fine grid, but one that is nearly empty is not theirs."""
    if np.median(gaps) > 4 * clock.step:
        raise InputError(
            f"the times are irregular: a unit's rows are anything from "
            f"{pd.Timedelta(gaps.min(), 'us')} to {pd.Timedelta(gaps.max(), 'us')} apart; fit with "
            'every="1h", or another step, to bin them'
        )
    return clock
