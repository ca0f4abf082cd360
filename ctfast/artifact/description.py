"""A Schema as plain data for a model file, and back with every field checked."""

import math
from dataclasses import asdict, fields
from typing import Any, get_args, get_origin

from ctfast.base import limits
from ctfast.base.errors import one_of, whole
from ctfast.nn.encodings import ENCODINGS, Outcome
from ctfast.table.clock import KINDS, Clock
from ctfast.table.features import Feature, Treatment
from ctfast.table.roles import Roles
from ctfast.table.schema import Schema

_DIVISORS = ("scale", "deviation", "usual_change", "floor", "log_deviation")


def describe(schema: Schema) -> dict[str, Any]:
    described = asdict(schema)
    for outcome, entry in zip(schema.outcomes, described["outcomes"], strict=True):
        entry["encoding"]["name"] = outcome.encoding.name
    return described


def _fits(value: Any, kind: Any) -> bool:
    if get_origin(kind) is tuple:
        listed = isinstance(value, tuple) and len(value) <= limits.LEVELS
        return listed and all(_fits(x, get_args(kind)[0]) for x in value)
    if get_args(kind):
        return any(_fits(value, option) for option in get_args(kind))
    return isinstance(value, kind) and (kind not in (int, float) or math.fabs(value) < 1e200)


def _record(kind: type, entry: dict[str, Any]) -> Any:
    record = kind(**{key: tuple(x) if isinstance(x, list) else x for key, x in entry.items()})
    for field in fields(record):
        value = getattr(record, field.name)
        if not _fits(value, field.type) or (field.name in _DIVISORS and not value > 0):
            raise ValueError(f"{field.name} is {value!r:.40}")
    return record


def _outcome(entry: dict[str, Any]) -> Outcome:
    kind = ENCODINGS[one_of("the encoding", entry["encoding"].pop("name"), ENCODINGS)]
    return _record(Outcome, entry | {"encoding": _record(kind, entry["encoding"])})


def described_schema(described: dict[str, Any]) -> Schema:
    """Raises a ValueError, TypeError or LookupError for what `describe` cannot have written."""
    clock = described["clock"]
    schema = Schema(
        Roles.of(**described["roles"]),
        Clock(
            one_of("the clock", clock["kind"], KINDS), whole("the step", clock["step"], 1, 2**62)
        ),
        tuple(_record(Treatment, entry) for entry in described["treatments"]),
        tuple(map(_outcome, described["outcomes"])),
        tuple(_record(Feature, entry) for entry in described["covariates"]),
        tuple(_record(Feature, entry) for entry in described["static"]),
    )
    for role in ("treatments", "outcomes", "covariates", "static"):
        if tuple(column.name for column in getattr(schema, role)) != getattr(schema.roles, role):
            raise ValueError(f"its {role} differ from its roles")
    if any(len(treatment.given) not in (0, 2) for treatment in schema.treatments):
        raise ValueError("a dose's range does not have two ends")
    if any(len(schema.spellings.get(name, ())) != len(x) for name, x in schema.levels.items()):
        raise ValueError("a column's levels and their spellings differ in number")
    return schema
