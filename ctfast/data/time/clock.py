"""Defines the regular grid of a table's times: how long a step is, and where a time falls on it."""

from dataclasses import dataclass
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError
from ctfast.data.time.times import Times

HOUR = 3_600_000_000  # microseconds
DAY = 24 * HOUR
KINDS = ("number", "elapsed", "days", "year weeks", "months", "month ends")
MONTHS_IN = {"month": 1, "quarter": 3, "year": 12}
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_EPOCH = np.datetime64(0, "D")


def _number_of(unit: str, ticks: np.ndarray) -> np.ndarray:
    """Gives the number of each tick's month ("M") or year ("Y"), counted from 1970."""
    return ticks.astype("M8[us]").astype(f"M8[{unit}]").astype(np.int64)


def _start_of(unit: str, numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(f"M8[{unit}]").astype("M8[us]").astype(np.int64)


def are_years(times: Times) -> bool:
    """Tells whether times are annual periods, which go with the numbers of their years."""
    return isinstance(times, pd.PeriodIndex) and isinstance(times.freq, pd.offsets.YearEnd)


@dataclass(frozen=True)
class Clock:
    """Defines a grid of steps. A time is held as an int64 tick: the number itself, or microseconds.

    "elapsed" ticks count in UTC. Calendar ones count on the wall clock, so that a day is a day
    across a clock change. "year weeks" are Stata's: 52 a year, from 1 January. Each unit's grid
    starts at its own first time.
    """

    kind: str
    step: int  # in ticks; for weeks and months, a number of them
    anchor: int = 0  # a tick at which a bin ends
    zone: str | None = None  # whose wall clock counts, for local times that were stored in UTC
    within: str | None = None  # a key of MONTHS_IN: any day of it stands for its first
    closed: tuple[int, ...] = ()  # the weekdays that days skip; Monday is 0
    holidays: tuple[int, ...] = ()  # the dates that they skip, counted from 1970

    @property
    def slack(self) -> int:
        """Says how far a clock change that training did not see may move a time off the grid."""
        return HOUR if self.kind == "days" else 0

    def ticks(self, times: Times, name: str) -> np.ndarray:
        if isinstance(times, pd.PeriodIndex):
            numbered = self.kind == "number" and are_years(times)
            times = times.year.to_numpy(np.int64) if numbered else times.start_time
        if isinstance(times, np.ndarray) != (self.kind == "number"):
            trained = "numbers" if self.kind == "number" else "dates or durations"
            given = "dates or durations" if self.kind == "number" else "numbers"
            raise InputError(f"the model's times and steps are {trained}, but {name} holds {given}")
        if isinstance(times, np.ndarray):
            return times
        if isinstance(times, pd.TimedeltaIndex):
            if self.kind != "elapsed":
                raise InputError(f"the steps follow the calendar, but {name} holds durations")
        elif self.zone:
            instants = times if times.tz else times.tz_localize("UTC")
            times = instants.tz_convert(ZoneInfo(self.zone)).tz_localize(None)
        elif times.tz is not None:
            times = times.tz_convert(None) if self.kind == "elapsed" else times.tz_localize(None)
        ticks = times.round("us").as_unit("us").asi8
        if self.within:
            months = _number_of("M", ticks)
            ticks = _start_of("M", months - months % MONTHS_IN[self.within])
        return ticks

    def times(self, ticks: np.ndarray, form: Any) -> Times:
        """Turns ticks back into times. `form` is the dtype of the times that the user gave."""
        if isinstance(form, pd.PeriodDtype):
            if self.kind == "number":
                return pd.PeriodIndex.from_ordinals(ticks - 1970, freq=form.freq)
            return pd.DatetimeIndex(ticks.astype("M8[us]")).to_period(form.freq)
        if self.kind == "number":
            return ticks
        if form.kind == "m":
            return pd.TimedeltaIndex(ticks.astype("m8[us]"))
        dates = pd.DatetimeIndex(ticks.astype("M8[us]"))
        given = getattr(form, "tz", None)
        wall = ZoneInfo(self.zone) if self.zone else given
        if wall is None:
            return dates
        wall = "UTC" if self.kind == "elapsed" else wall
        local = dates.tz_localize(wall, ambiguous=True, nonexistent="shift_forward")
        return local.tz_convert(given)

    @property
    def _open_days(self) -> np.busdaycalendar:
        weekmask = [day not in self.closed for day in range(7)]
        return np.busdaycalendar(weekmask, np.array(self.holidays, "M8[D]"))

    def position(self, ticks: np.ndarray) -> np.ndarray:
        """Gives where ticks lie on the scale that `step` is measured on."""
        if self.kind.startswith("month"):
            return _number_of("M", ticks)
        if self.kind == "year weeks":
            years = _number_of("Y", ticks)
            return 52 * years + (ticks - _start_of("Y", years)) // (7 * DAY)
        if self.closed or self.holidays:
            days, within_day = np.divmod(ticks, DAY)
            # Counted from a common first day, since NumPy counts backward with other ends.
            start = _EPOCH + days.min(initial=0)
            calendar = self._open_days
            opened = np.busday_count(start, _EPOCH + days, busdaycal=calendar)
            return (opened - np.busday_count(start, _EPOCH, busdaycal=calendar)) * DAY + within_day
        return ticks

    def after(self, first: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Gives the ticks that lie `steps` steps after `first`."""
        if self.kind.startswith("month"):
            month = self.position(first)
            day, within_day = np.divmod(first - _start_of("M", month), DAY)
            month = month + steps * self.step
            date = _start_of("M", month + 1) - DAY  # the month's last day
            if self.kind == "months":
                date = np.minimum(_start_of("M", month) + day * DAY, date)
            return date + within_day
        if self.kind == "year weeks":
            year, week = np.divmod(self.position(first) + steps * self.step, 52)
            return _start_of("Y", year) + 7 * DAY * week + first % DAY
        if self.closed or self.holidays:
            day, within_day = np.divmod(first, DAY)
            count = steps * (self.step // DAY)
            date = np.busday_offset(_EPOCH + day, count, "forward", busdaycal=self._open_days)
            return date.astype(np.int64) * DAY + within_day
        return first + steps * self.step

    def steps(self, first: np.ndarray, ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Counts the steps from `first` to each tick, and tells whether it is on that grid."""
        if self.slack:
            drift = (ticks - first + HOUR) % DAY - HOUR
            ticks = np.where(np.abs(drift) == HOUR, ticks - drift, ticks)
        steps = (self.position(ticks) - self.position(first)) // self.step
        return steps, self.after(first, steps) == ticks

    def ceiling(self, ticks: np.ndarray) -> np.ndarray:
        """Gives the first end of a bin at or after each tick."""
        if self.kind == "months":
            return _start_of("M", -(-(self.position(ticks - 1) + 1) // self.step) * self.step)
        return ticks + (self.anchor - ticks) % self.step

    def length(self, column: str) -> tuple[float, str]:
        """Gives a step's length, in the unit that a reader would use. Numbers are the column's."""
        if self.kind == "number":
            return self.step, f"units of {column}"
        if self.kind.startswith("month") or self.kind == "year weeks":
            return self.step, "weeks" if self.kind == "year weeks" else "months"
        sizes = {
            "working days" if self.closed else "days": DAY,
            "hours": HOUR,
            "minutes": HOUR // 60,
        }
        fitting = ((self.step // x, name) for name, x in sizes.items() if self.step % x == 0)
        return next(fitting, (self.step / 1e6, "seconds"))

    def __str__(self) -> str:
        if self.kind.startswith("month"):
            return _counted(self.step, "month")
        if self.kind == "year weeks":
            return f"{_counted(self.step, 'week')} (52 in each year)"
        if self.closed or self.holidays:
            skipped = [_WEEKDAYS[day] for day in self.closed]
            skipped += [_counted(len(self.holidays), "holiday")] if self.holidays else []
            days = _counted(self.step // DAY, "working day" if self.closed else "day")
            return f"{days} (without {', '.join(skipped)})"
        return str(self.step if self.kind == "number" else pd.Timedelta(self.step, "us"))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"
