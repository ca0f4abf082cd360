"""What the server says of its model, and its routes in OpenAPI."""

from typing import Any

from ctfast.artifact.record import Fitted
from ctfast.base import __version__, limits
from ctfast.table.schema import Schema

_ROLES = ("treatments", "outcomes", "events", "censored", "covariates", "static")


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
    cells |= dict.fromkeys((*roles.unit_columns, *roles.time_columns), label)
    for name, levels in schema.spellings.items():
        cells[name] = {"type": ["string", "number", "boolean", "null"], "examples": list(levels)}
    course = {"oneOf": [label, _array(label)], "description": "One value or rule, or one a step."}
    plan = _object(dict.fromkeys(roles.treatments, course), *roles.treatments)
    question = {
        "plans": {
            "type": "object",
            "additionalProperties": {"oneOf": [plan, {"const": "natural"}]},
        },
        "horizon": {"type": "integer", "minimum": 1},
        "interval": {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        "hazards": {"type": "boolean"},
        "draws": {"type": "integer", "minimum": 1},
        "seed": {"type": "integer", "minimum": 0},
    }
    answer = dict.fromkeys(roles.result_keys, label) | dict.fromkeys(roles.with_bounds, number)
    warnings = {"warnings": _array({"type": "string"})}
    counts = dict.fromkeys(("added", "repeated", "steps"), {"type": "integer"})  # noqa: RUF024
    return {
        "Row": _object(cells, *roles.time_columns),
        "Rows": _object({"rows": _array(_named("Row"))}, "rows"),
        "Question": _object(question, "plans", "horizon"),
        "HistoryAndQuestion": _object(
            {"history": _array(_named("Row")), **question}, "history", "plans", "horizon"
        ),
        "Answer": _object({"rows": _array(_object(answer)), **warnings}, "rows", "warnings"),
        "Written": _object(counts | warnings, *counts),
        "Error": _object({"error": {"type": "string"}}, "error"),
    }


def _operation(summary: str, takes: str | None = None, gives: str | None = None) -> dict[str, Any]:
    def content(name: str) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": _named(name)}}}

    responses = {
        "200": {"description": "Done.", **(content(gives) if gives else {})},
        "4XX": {"description": "Refused, and nothing has changed.", **content("Error")},
    }
    body = {"requestBody": {"required": True, **content(takes)}} if takes else {}
    return {"summary": summary, "responses": responses, **body}


def openapi(fitted: Fitted, needs_token: bool) -> dict[str, Any]:
    unit = {
        "parameters": [{"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}]
    }
    paths = {
        "/v1/predict": {
            "post": _operation(
                "Predict from a history, and keep nothing.", "HistoryAndQuestion", "Answer"
            )
        },
        "/v1/units/{id}/rows": unit
        | {
            "get": _operation("A unit's rows, as they were sent.", None, "Rows"),
            "post": _operation("Append a unit's rows.", "Rows", "Written"),
            "put": _operation("Replace a unit's history.", "Rows", "Written"),
        },
        "/v1/units/{id}/predict": unit
        | {"post": _operation("Predict from a unit's last row.", "Question", "Answer")},
        "/v1/units/{id}": unit | {"delete": _operation("Forget a unit.")},
        "/v1/model": {"get": _operation("The model's columns, and the server's limits.")},
        "/healthz": {"get": _operation("Whether the server is up.") | {"security": []}},
        "/metrics": {"get": _operation("Counts and times, for Prometheus.")},
    }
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
