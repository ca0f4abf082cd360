"""The JSON in a model file, as typed records. Reading it checks every field against its type."""

import inspect
import reprlib
from contextlib import suppress
from dataclasses import asdict, dataclass, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin
from zoneinfo import available_timezones

from ctfast.artifact.record import Position
from ctfast.base import limits
from ctfast.base.errors import one_of, whole
from ctfast.nn.encodings import ENCODINGS, Level
from ctfast.table.clock import DAY, KINDS, MONTHS_IN, Clock
from ctfast.table.roles import Roles, read_roles
from ctfast.table.schema import Schema

_DIVISORS = ("scale", "deviation", "usual_change", "floor", "log_deviation")


class Damaged(Exception):
    """A model file holds something that ctfast cannot have written."""


@dataclass(frozen=True)
class NetworkEntry:
    sizes: dict[str, int | None]
    settings: dict[str, str | int | float | None]
    log: list[dict[str, int | float | None]]


@dataclass(frozen=True)
class Description:
    """docs/model-file.md says what each field holds."""

    format_version: int
    written_by: str
    table: Schema
    networks: list[NetworkEntry]
    trained_on: str | None = None
    training: Position | None = None

    def plain(self) -> dict[str, Any]:
        """Ready for JSON."""
        plain = asdict(self)
        for outcome, entry in zip(self.table.outcomes, plain["table"]["outcomes"], strict=True):
            entry["encoding"]["name"] = outcome.encoding.name
        return plain


def typed(kind: Any, value: Any, name: str) -> Any:
    """A value from JSON as that type, which may be made of records, containers and unions."""
    origin = get_origin(kind)
    if is_dataclass(kind):
        return _record(kind, typed(dict, value, name), name)
    if origin in (tuple, list):
        return origin(typed(get_args(kind)[0], x, name) for x in typed(list, value, name))
    if origin is dict:
        items = typed(dict, value, name).items()
        return {key: typed(get_args(kind)[1], x, key) for key, x in items}
    if origin is UnionType:
        for option in get_args(kind):
            with suppress(Damaged):
                return typed(option, value, name)
    elif isinstance(value, kind):
        return value
    raise Damaged(f"{name} is {reprlib.repr(value)}")


def _record(kind: Any, entry: dict[str, Any], name: str) -> Any:
    if kind is Level:
        kind = ENCODINGS[one_of("the encoding", entry.pop("name", None), ENCODINGS)]
    fields = inspect.signature(kind).parameters
    required = {key for key, field in fields.items() if field.default is field.empty}
    if not required <= entry.keys() <= fields.keys():
        raise Damaged(f"{name} has the wrong fields")
    values = {key: typed(fields[key].annotation, x, key) for key, x in entry.items()}
    if kind is Roles:  # they are checked as a user's are
        if stop := values.pop("stop", None):
            values["time"] = values["time"], stop
        return read_roles(**values)
    return kind(**values)


def _check_numbers(column: object) -> None:
    for name, value in vars(column).items():
        items = value if isinstance(value, tuple) else (value,)
        finite = all(abs(x) < 1e200 for x in items if isinstance(x, int | float))
        if not finite or len(items) > limits.LEVELS or (name in _DIVISORS and not value > 0):
            raise Damaged(f"{name} is {reprlib.repr(value)}")


def check_clock(clock: Clock) -> None:
    one_of("the clock", clock.kind, KINDS)
    whole("the step", clock.step, 1, 2**62)
    whole("the anchor", clock.anchor, 0, clock.step)
    one_of("the period", clock.within or "month", MONTHS_IN)
    if clock.zone and clock.zone not in available_timezones():
        raise Damaged(f"this system does not know the time zone {clock.zone!r}")
    has_open_days = set(clock.closed) < set(range(7))
    has_dates = all(abs(day) < 2**62 // DAY for day in clock.holidays)
    if not (has_open_days and has_dates) or (clock.kind == "days" and clock.step % DAY):
        raise Damaged("its calendar is impossible")


def check_schema(schema: Schema) -> None:
    """What the types of its fields leave open."""
    check_clock(schema.clock)
    for role in ("treatments", "outcomes", "covariates", "static"):
        columns = getattr(schema, role)
        if tuple(column.name for column in columns) != getattr(schema.roles, role):
            raise Damaged(f"its {role} differ from its roles")
        for column in columns:
            _check_numbers(column)
    for outcome in schema.outcomes:
        _check_numbers(outcome.encoding)
    for spread in schema.spreads or ():
        one_of("a spread's column", spread.name, schema.roles.variables)
        _check_numbers(spread)
    if any(len(treatment.given) not in (0, 2) for treatment in schema.treatments):
        raise Damaged("a dose's range does not have two ends")
    if any(len(schema.spellings.get(name, ())) != len(x) for name, x in schema.levels.items()):
        raise Damaged("a column's levels and their spellings differ in number")
