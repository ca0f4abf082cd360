"""Says which column plays which role, and checks the options for reading them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

from ctfast.base.errors import InputError, one_of, whole

if TYPE_CHECKING:  # the command line reads this module for its help, which must be instant
    import numpy as np

Names = str | Iterable[str] | None
Ranges = Mapping[str, tuple[float | None, float | None]]
_ROLES = ("treatments", "outcomes", "covariates", "static", "censored")
_FILLS = ("error", "zero", "previous")
TIMINGS = {
    "next-row": "a row's treatment follows its measurements, and first affects the next row",
    "same-row": "a row's treatment precedes its outcomes and covariates",
    "within-row": "a row's covariates precede its treatment, and its outcomes follow it",
}


def column_names(role: str, names: Names) -> tuple[str, ...]:
    if names is None:
        return ()
    given = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    for name in given:
        if not isinstance(name, str):
            raise InputError(f"{role} must name columns as text, not {name!r}")
    return given


def checked_range(option: str, name: str, bounds: Any) -> tuple[float | None, float | None]:
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if is_pair and all(x is None or isinstance(x, Real) for x in bounds):
        low = -math.inf if bounds[0] is None else float(bounds[0])
        high = math.inf if bounds[1] is None else float(bounds[1])
        if low <= high:
            return (None if low == -math.inf else low), (None if high == math.inf else high)
    raise InputError(f"{option} must give {name!r} a range (lowest, highest), not {bounds!r}")


def _interval(every: object) -> str | int | None:
    if every is None or (isinstance(every, str) and not every.strip().isdecimal()):
        return every
    if isinstance(every, timedelta):
        return str(every)
    return whole("every", int(every[:19]) if isinstance(every, str) else every, 1, 2**53)


@dataclass(frozen=True)
class Roles:
    unit: str | tuple[str, ...]
    time: str
    treatments: tuple[str, ...]
    outcomes: tuple[str, ...]  # the events too, which come last
    covariates: tuple[str, ...] = ()
    static: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    valid: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)
    missing_treatment: str = "error"
    date_format: str | None = None
    every: str | int | None = None
    summed: tuple[str, ...] = ()
    treatment_timing: str = "next-row"
    events: tuple[str, ...] = ()
    censored: tuple[str, ...] = ()
    stop: str | None = None  # with one, `time` is each row's start
    recurrent: tuple[str, ...] = ()  # the 0/1 outcomes of spells that training saw go on after a 1

    @cached_property
    def unit_columns(self) -> tuple[str, ...]:
        return (self.unit,) if isinstance(self.unit, str) else self.unit

    @property
    def time_columns(self) -> tuple[str, ...]:
        return (self.time,) if self.stop is None else (self.time, self.stop)

    @property
    def endings(self) -> tuple[str, ...]:
        """Names the columns in which a 1 ends a unit."""
        return (*self.events, *self.censored)

    @property
    def hiding(self) -> tuple[str, ...]:
        """Names the marks of censoring that hide their row's outcomes. A spell was seen until its
        stop, whatever ended it there."""
        return () if self.stop else self.censored

    @property
    def results(self) -> tuple[str, ...]:
        """Names the columns that tell what came of a treatment."""
        return (*self.outcomes, *self.censored)

    @property
    def variables(self) -> tuple[str, ...]:
        return (*self.treatments, *self.outcomes, *self.covariates, *self.static)

    @property
    def inputs(self) -> tuple[str, ...]:
        """Names the variables that may be categorical."""
        return (*self.treatments, *self.covariates, *self.static)

    @property
    def same_row(self) -> bool:
        return self.treatment_timing == "same-row"

    @property
    def within_row(self) -> bool:
        return self.treatment_timing == "within-row"

    @cached_property
    def columns(self) -> tuple[str, ...]:
        named = (*self.unit_columns, *self.time_columns, *self.variables, *self.censored)
        return tuple(dict.fromkeys(named))

    @cached_property
    def result_keys(self) -> tuple[str, ...]:
        return (*self.unit_columns, *map(self.own_name, ("plan", "origin", "step")), self.time)

    @cached_property
    def with_bounds(self) -> tuple[str, ...]:
        """Names the result columns of the outcomes and their intervals."""
        return tuple(column for name in self.outcomes for column in (name, *self.bounds(name)))

    def bounds(self, outcome: str) -> tuple[str, str]:
        return self.own_name(f"{outcome}_low"), self.own_name(f"{outcome}_high")

    def valid_range(self, name: str) -> tuple[float, float]:
        """Gives a column's lowest and highest valid value, which are infinite if not given."""
        low, high = self.valid.get(name, (None, None))
        return (-math.inf if low is None else low), (math.inf if high is None else high)

    def invalid(self, name: str, values: "np.ndarray") -> "np.ndarray":
        low, high = self.valid_range(name)
        return (values < low) | (values > high)

    def own_name(self, name: str) -> str:
        """Adds underscores to a name of ours, such as `plan`, until no user's column has it."""
        while name in self.columns:
            name += "_"
        return name

    def check(self) -> None:
        if not self.treatments or not self.outcomes:
            raise InputError("name at least one column in treatments and one in outcomes or events")
        by_role = {"unit": self.unit_columns, "time": self.time_columns}
        by_role |= {role: getattr(self, role) for role in _ROLES}
        named_in: dict[str, list[str]] = {}
        for role, names in by_role.items():
            for name in names:
                is_event = role == "outcomes" and name in self.events
                named_in.setdefault(name, []).append("events" if is_event else role)
        for name, roles in named_in.items():
            # One of several columns that name a unit, such as its site, may also describe it.
            describes = roles == ["unit", "static"] and len(self.unit_columns) > 1
            describes |= roles == ["time", "covariates"] and name == self.time
            if len(roles) > 1 and not describes:
                places = " and in ".join(roles)
                raise InputError(f"the column {name!r} is named in {places}; give it one role")
        for name in self.categorical:
            if name not in self.inputs:
                raise InputError(
                    f"categorical names {name!r}, which is not a treatment, covariate or static "
                    "column"
                )
        for name in self.summed:
            if name not in self.treatments or self.every is None:
                raise InputError(
                    f"summed names {name!r}; it must name treatments, and goes with every"
                )
        self._check_timing()
        for name in self.valid:
            if name not in self.variables:
                raise InputError(
                    f"valid names {name!r}, which is not a treatment, outcome, covariate or "
                    "static column"
                )

    def _check_timing(self) -> None:
        if self.stop is None:
            if self.treatment_timing != "next-row" and self.every is not None:
                raise InputError(
                    f'every cannot go with treatment_timing="{self.treatment_timing}", since a bin '
                    "could put a treatment before a measurement that it followed; bin the table "
                    "yourself"
                )
        elif self.every is None:
            raise InputError(
                'rows with a start and a stop need every, the period, such as 30 or "7D"'
            )
        elif not self.within_row:
            raise InputError(
                "a row with a start and a stop has its covariates and treatment from the start, "
                "and its outcomes at the stop, which is within-row timing; leave "
                "treatment_timing out"
            )
        elif self.summed:
            raise InputError(
                "summed cannot go with a start and a stop, between which a treatment stays the same"
            )


def read_roles(
    *,
    unit: str | Sequence[str],
    time: str | Sequence[str],
    treatments: Names,
    outcomes: Names = None,
    events: Names = None,
    censored: Names = None,
    covariates: Names = None,
    static: Names = None,
    categorical: Names = None,
    valid: Ranges | None = None,
    missing_treatment: str = "error",
    date_format: str | None = None,
    every: str | int | None = None,
    summed: Names = None,
    treatment_timing: str | None = None,
) -> Roles:
    """Checks the options that say how to read a table. `fit`, `estimate` and their commands take
    their own from this signature and docstring.

    Args:
        unit: The column, or columns, that say whose row it is.
        time: The column of whole numbers or dates; or two, a start and a stop, cut by every.
        treatments: The columns of what was given after each row's measurements.
        outcomes: The columns of numbers to predict.
        events: The 0/1 columns that end a unit, such as death.
        censored: The 0/1 columns that mark a unit as lost.
        covariates: Other columns that change over time. The time may be one.
        static: Columns that are fixed for a unit.
        categorical: Columns whose numbers are codes.
        valid: Some columns' lowest and highest values. A cell outside counts as not measured.
        missing_treatment: What to do with a gap in a treatment: error, zero or previous.
        date_format: The spelling of ambiguous dates, such as %d/%m/%Y.
        every: Bins irregular times, or cuts start-stop rows: 1h, 7D, '1 month' or a number.
        summed: The treatments to add up within each bin, when times are binned.
        treatment_timing: next-row (the default): a row's treatment follows its measurements.
            same-row: it precedes them. within-row (the default with a start and a stop): it follows
            the covariates and precedes the outcomes.
    """
    stop = None
    if isinstance(time, tuple | list) and len(time) == 2:
        time, stop = column_names("time", time)
    elif not isinstance(time, str):
        raise InputError(f"time must name one column as text, or a start and a stop, not {time!r}")
    if treatment_timing is None:
        treatment_timing = "next-row" if stop is None else "within-row"
    if not (units := column_names("unit", unit)):
        raise InputError(f"unit must name a column, or several, not {unit!r}")
    if not isinstance(valid, Mapping | None):
        raise InputError(
            f"valid must map columns to ranges, as {{'dbp': (20, 200)}}, not {valid!r}"
        )
    if not isinstance(date_format, str | None):
        raise InputError(f"date_format must be text, such as '%d/%m/%Y', not {date_format!r}")
    events = column_names("events", events)
    roles = Roles(
        unit=units if len(units) > 1 else units[0],
        time=time,
        treatments=column_names("treatments", treatments),
        outcomes=(
            *(name for name in column_names("outcomes", outcomes) if name not in events),
            *events,
        ),
        covariates=column_names("covariates", covariates),
        static=column_names("static", static),
        categorical=column_names("categorical", categorical),
        valid={name: checked_range("valid", name, x) for name, x in (valid or {}).items()},
        missing_treatment=one_of("missing_treatment", missing_treatment, _FILLS),
        date_format=date_format,
        every=_interval(every),
        summed=column_names("summed", summed),
        treatment_timing=one_of("treatment_timing", treatment_timing, TIMINGS),
        events=events,
        censored=column_names("censored", censored),
        stop=stop,
    )
    roles.check()
    return roles
