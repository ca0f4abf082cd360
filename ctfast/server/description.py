"""What the server says of its model, and its routes in OpenAPI."""

from typing import Any

from ctfast.artifact.record import Fitted
from ctfast.base import __version__, limits
from ctfast.server.bodies import Asked, AskedOfHistory, NewRows
from ctfast.table.schema import Schema

_ROLES = ("treatments", "outcomes", "events", "censored", "covariates", "static")
# Each route's method, path and summary, and the schemas of its request and its answer.
_OPERATIONS = [
    ("post", "/v1/predict", "Predict, and keep nothing.", "HistoryAndQuestion", "Answer"),
    ("get", "/v1/units/{id}/rows", "Get a unit's rows, as they were sent.", None, "Rows"),
    ("post", "/v1/units/{id}/rows", "Append a unit's rows.", "Rows", "Written"),
    ("put", "/v1/units/{id}/rows", "Replace a unit's history.", "Rows", "Written"),
    ("post", "/v1/units/{id}/predict", "Predict from a unit's last row.", "Question", "Answer"),
    ("delete", "/v1/units/{id}", "Forget a unit.", None, None),
    ("get", "/v1/model", "Get the model's columns, and the server's limits.", None, None),
    ("get", "/healthz", "Ask whether the server is up.", None, None),
    ("get", "/metrics", "Get counts and times, for Prometheus.", None, None),
]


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
    plans = {"type": "object", "additionalProperties": {"oneOf": [plan, {"const": "natural"}]}}
    rows = _array(_named("Row"))
    own = {"plans": plans, "rows": rows, "history": rows}  # what depends on the model's columns
    bodies: dict[str, Any] = {
        "Rows": NewRows,
        "Question": Asked,
        "HistoryAndQuestion": AskedOfHistory,
    }
    requests = {name: body.model_json_schema() for name, body in bodies.items()}
    for request in requests.values():
        request["properties"] |= {x: own[x] for x in own if x in request["properties"]}
    answer = dict.fromkeys(roles.result_keys, label) | dict.fromkeys(roles.with_bounds, number)
    warnings = {"warnings": _array({"type": "string"})}
    counts = dict.fromkeys(("added", "repeated", "steps"), {"type": "integer"})  # noqa: RUF024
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
