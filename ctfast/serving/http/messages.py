"""Declares what requests and answers hold, for both the checks of a body and the OpenAPI page."""

import reprlib
from codecs import BOM_UTF8
from typing import Any, Self

from pydantic import BaseModel, Field, SkipValidation, ValidationError
from pydantic_core import from_json

from ctfast.base import __version__, limits
from ctfast.base.errors import InputError, listing
from ctfast.data.table.schema import Schema
from ctfast.stored.record import Fitted

# Nothing but a list passes, since text would be taken for the path of a file.
_ROWS = Field(max_length=limits.SERVED_STEPS, description="Must be a list of rows, each an object")
_ROLES = ("treatments", "outcomes", "events", "censored", "covariates", "static")
# Each route's method, path and summary, and the schemas of its request and its answer.
_OPERATIONS = [
    ("post", "/v1/predict", "Predict, and keep nothing.", "HistoryAndQuestion", "Answer"),
    ("post", "/v1/rows", "Append rows of many units.", "Rows", "Written"),
    ("post", "/v1/units/predict", "Predict for many units.", "UnitsAndQuestion", "Answer"),
    ("get", "/v1/units/{id}/rows", "Get a unit's rows, as corrected.", None, "Rows"),
    ("post", "/v1/units/{id}/rows", "Append a unit's rows.", "Rows", "Written"),
    ("put", "/v1/units/{id}/rows", "Replace a unit's history.", "Rows", "Written"),
    ("post", "/v1/units/{id}/predict", "Predict from a unit's last row.", "Question", "Answer"),
    ("delete", "/v1/units/{id}", "Forget a unit.", None, None),
    ("get", "/v1/model", "Get the model's columns, and the server's limits.", None, None),
    ("get", "/healthz", "Ask whether the server is up.", None, None),
    ("get", "/metrics", "Get counts and times, for Prometheus.", None, None),
]


class TooLarge(InputError):
    """A request is past one of the server's limits."""


class Body(BaseModel, extra="forbid", strict=True):
    """Checks a request's body. A field's description says what it must be, and words a refusal."""

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            found = from_json(body.removeprefix(BOM_UTF8))
        except ValueError as error:
            raise InputError(f"the body cannot be read as JSON in UTF-8: {error}") from error
        try:
            return cls.model_validate(found)
        except ValidationError as error:
            raise cls._refusal(error) from None

    @classmethod
    def _refusal(cls, error: ValidationError) -> InputError:
        fields = cls.model_fields
        faults = error.errors()
        fault = min(faults, key=lambda x: x["type"] != "extra_forbidden")
        if not fault["loc"]:
            return InputError(f"the body must be a JSON object; it takes {listing(fields)}")
        name = str(fault["loc"][0])
        match fault["type"]:
            case "extra_forbidden":
                return InputError(f"the body has {name!r}; it takes {listing(fields)}")
            case "missing":
                lacking = (x["loc"][0] for x in faults if x["type"] == "missing")
                return InputError(f"the body lacks {listing(lacking)}")
            case "too_long":
                count = f"{len(fault['input']):,} rows"
                return TooLarge(f"{count} pass the limit of {limits.SERVED_STEPS:,} in a request")
        rule = str(fields[name].description).lower()
        return InputError(f"{name} {rule}, not {reprlib.repr(fault['input'])}")


class NewRows(Body):
    """Holds rows to write."""

    rows: list = _ROWS


class Asked(Body):
    """Holds a question: some plans, a horizon, and the options of a prediction."""

    plans: dict = Field(description='Must map names to plans, as in {"name": {"treatment": 1}}')
    horizon: int = Field(
        ge=1, le=limits.HORIZON, description=f"Must be a whole number from 1 to {limits.HORIZON:,}"
    )
    interval: SkipValidation[float | None] = Field(None, gt=0, lt=1)
    hazards: bool = Field(False, description="Must be true or false")
    draws: SkipValidation[int | None] = Field(None, ge=1)
    seed: SkipValidation[int] = Field(0, ge=0)


class AskedOfUnits(Asked):
    """Holds a question, and the units that it is about; by default all."""

    units: list | None = Field(None, min_length=1, description="Must be a list of ids, not empty")


class AskedOfHistory(Asked):
    """Holds a question, and the rows that it is about."""

    history: list = _ROWS


def model_facts(fitted: Fitted) -> dict[str, Any]:
    schema = fitted.schema
    roles = schema.roles
    return {
        "method": fitted.method.name,
        "unit": roles.unit,
        "time": roles.time_columns if roles.stop else roles.time,
        "step": str(schema.clock),
        "treatment_timing": roles.treatment_timing,
        **{role: getattr(roles, role) for role in _ROLES},
        "levels": schema.spellings,
        "trained_horizon": fitted.depth,
        "context": fitted.config.context,
        "limits": {
            "body_bytes": limits.SERVED_BYTES,
            "steps_in_a_request": limits.SERVED_STEPS,
            "steps_of_a_unit_without_context": limits.SERVED_KEYS,
            "rows_in_an_answer": limits.SERVED_ANSWERS,
            "work": limits.SERVED_WORK,
        },
        "version": __version__,
    }


def _object(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required)}


def _array(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _named(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


def _schemas(schema: Schema) -> dict[str, Any]:
    roles = schema.roles
    label = {"type": ["string", "number"]}
    number = {"type": ["number", "null"]}
    cells: dict[str, Any] = dict.fromkeys(roles.columns, number)
    cells |= dict.fromkeys((*roles.unit_columns, *roles.time_columns, roles.own_name("key")), label)
    for name, levels in schema.spellings.items():
        cells[name] = {"type": ["string", "number", "boolean", "null"], "examples": list(levels)}
    regime = {"oneOf": [label, _array(label)], "description": "One value or rule, or one a step."}
    plan = _object(dict.fromkeys(roles.treatments, regime), *roles.treatments)
    plans = {"type": "object", "additionalProperties": {"oneOf": [plan, {"const": "natural"}]}}
    rows = _array(_named("Row"))
    own = {"plans": plans, "rows": rows, "history": rows}  # what depends on the model's columns
    requests = {
        "Rows": NewRows.model_json_schema(),
        "Question": Asked.model_json_schema(),
        "UnitsAndQuestion": AskedOfUnits.model_json_schema(),
        "HistoryAndQuestion": AskedOfHistory.model_json_schema(),
    }
    for request in requests.values():
        request["properties"] |= {x: own[x] for x in own if x in request["properties"]}
    answer = dict.fromkeys(roles.result_keys, label) | dict.fromkeys(roles.with_bounds, number)
    warnings = {"warnings": _array({"type": "string"})}
    counts = dict.fromkeys(("added", "corrected", "repeated", "steps"), {"type": "integer"})  # noqa: RUF024
    return {
        "Row": _object(cells, *roles.time_columns),
        **requests,
        "Answer": _object({"rows": _array(_object(answer)), **warnings}, "rows", "warnings"),
        "Written": _object(counts | warnings, *counts),
        "Error": _object({"error": {"type": "string"}}, "error"),
    }


def _content(name: str | None) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": _named(name)}}} if name else {}


def openapi(fitted: Fitted, needs_token: bool) -> dict[str, Any]:
    unit = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
    refused = {"description": "Refused, and nothing has changed.", **_content("Error")}
    paths: dict[str, Any] = {}
    for method, path, summary, takes, gives in _OPERATIONS:
        responses = {"200": {"description": "Done.", **_content(gives)}, "4XX": refused}
        body = {"requestBody": {"required": True, **_content(takes)}} if takes else {}
        paths.setdefault(path, {"parameters": [unit]} if "{id}" in path else {})
        paths[path][method] = {"summary": summary, "responses": responses, **body}
    paths["/healthz"]["get"]["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": "ctfast", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": _schemas(fitted.schema),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if needs_token else [],
    }
