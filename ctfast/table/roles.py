"""Which column plays which role, and the options for reading them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from ctfast.base.errors import InputError, one_of, whole

Names = str | Iterable[str] | None
Ranges = Mapping[str, tuple[float | None, float | None]]
_ROLES = ("treatments", "outcomes", "covariates", "static", "censored")
_LISTS = (*_ROLES, "events", "categorical", "summed")
TIMINGS = {
    "next-row": "a row's treatment follows its measurements, and first affects the next row",
    "same-row": "a row's treatment precedes its outcomes and covariates",
    "within-row": "a row's covariates precede its treatment, and its outcomes follow it",
}


def _names(role: str, names: Names) -> tuple[str, ...]:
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


def _with_times(options: dict[str, Any]) -> dict[str, Any]:
    """With `time` cut into a start and any stop, and with the timing that goes with those."""
    time = options["time"]
    if isinstance(time, tuple | list) and len(time) == 2:
        options = options | dict(zip(("time", "stop"), _names("time", time), strict=True))
    elif not isinstance(time, str):
        raise InputError(f"time must name one column as text, or a start and a stop, not {time!r}")
    if options.get("treatment_timing") is None:
        timing = "next-row" if options.get("stop") is None else "within-row"
        return options | {"treatment_timing": timing}
    return options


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

    @staticmethod
    def of(**options: Any) -> "Roles":
        """Checked, from those of `fit`'s arguments that are its fields."""
        options = _with_times({"outcomes": None} | options)
        given = Roles(**{x.name: options[x.name] for x in fields(Roles) if x.name in options})
        if not (units := _names("unit", given.unit)):
            raise InputError(f"unit must name a column, or several, not {given.unit!r}")
        given = replace(given, unit=units if len(units) > 1 else units[0])
        if not isinstance(valid := given.valid, Mapping | None):
            raise InputError(
                f"valid must map columns to ranges, as {{'dbp': (20, 200)}}, not {valid!r}"
            )
        if not isinstance(date_format := given.date_format, str | None):
            raise InputError(f"date_format must be text, such as '%d/%m/%Y', not {date_format!r}")
        lists: dict[str, Any] = {role: _names(role, getattr(given, role)) for role in _LISTS}
        numbers = (name for name in lists["outcomes"] if name not in lists["events"])
        lists["outcomes"] = (*numbers, *lists["events"])
        ranges = {name: checked_range("valid", name, x) for name, x in (valid or {}).items()}
        one_of("missing_treatment", given.missing_treatment, ("error", "zero", "previous"))
        one_of("treatment_timing", given.treatment_timing, TIMINGS)
        roles = replace(given, **lists, valid=ranges, every=_interval(given.every))
        roles._check()
        return roles

    @property
    def unit_columns(self) -> tuple[str, ...]:
        return (self.unit,) if isinstance(self.unit, str) else self.unit

    @property
    def time_columns(self) -> tuple[str, ...]:
        return (self.time,) if self.stop is None else (self.time, self.stop)

    @property
    def endings(self) -> tuple[str, ...]:
        """The columns in which a 1 ends a unit."""
        return (*self.events, *self.censored)

    @property
    def results(self) -> tuple[str, ...]:
        """The columns that tell what came of a treatment."""
        return (*self.outcomes, *self.censored)

    @property
    def variables(self) -> tuple[str, ...]:
        return (*self.treatments, *self.outcomes, *self.covariates, *self.static)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The variables that may be categorical."""
        return (*self.treatments, *self.covariates, *self.static)

    @property
    def same_row(self) -> bool:
        return self.treatment_timing == "same-row"

    @property
    def within_row(self) -> bool:
        return self.treatment_timing == "within-row"

    @property
    def columns(self) -> tuple[str, ...]:
        named = (*self.unit_columns, *self.time_columns, *self.variables, *self.censored)
        return tuple(dict.fromkeys(named))

    @cached_property
    def result_keys(self) -> tuple[str, ...]:
        return (*self.unit_columns, *map(self.own_name, ("plan", "origin", "step")), self.time)

    @cached_property
    def with_bounds(self) -> tuple[str, ...]:
        """The result columns of the outcomes and their intervals."""
        return tuple(column for name in self.outcomes for column in (name, *self.bounds(name)))

    def bounds(self, outcome: str) -> tuple[str, str]:
        return self.own_name(f"{outcome}_low"), self.own_name(f"{outcome}_high")

    def invalid(self, name: str, values: np.ndarray) -> np.ndarray:
        low, high = self.valid.get(name, (None, None))
        too_low = values < (-math.inf if low is None else low)
        too_high = values > (math.inf if high is None else high)
        return too_low | too_high

    def own_name(self, name: str) -> str:
        """A column of ours, such as `plan`, with underscores until no user's column has it."""
        while name in self.columns:
            name += "_"
        return name

    def _check(self) -> None:
        if not self.treatments or not self.outcomes:
            raise InputError("name at least one column in treatments and one in outcomes or events")
        named_in: dict[str, list[str]] = {}
        for name in self.unit_columns:
            named_in.setdefault(name, []).append("unit")
        for name in self.time_columns:
            named_in.setdefault(name, []).append("time")
        for role in _ROLES:
            for name in getattr(self, role):
                is_event = role == "outcomes" and name in self.events
                named_in.setdefault(name, []).append("events" if is_event else role)
        for name, roles in named_in.items():
            # One of several columns that name a unit, such as its site, may also describe it.
            describes = roles == ["unit", "static"] and len(self.unit_columns) > 1
            if len(roles) > 1 and not describes:
                places = " and in ".join(roles)
                raise InputError(f"the column {name!r} is named in {places}; give it one role")
        for name in self.categorical:
            if name not in self.variables or name in self.outcomes:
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
