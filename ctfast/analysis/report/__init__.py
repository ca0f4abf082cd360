"""Fills the HTML templates of reports. Every value, a user's text above all, is escaped."""

import math
from collections.abc import Collection
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd

from ctfast.base.errors import listing
from ctfast.data.table.roles import TIMINGS
from ctfast.data.table.schema import Schema
from ctfast.stored.record import Fitted, kept_weights

_CELL = 200  # the most characters that are shown of a cell


def _number(value: float, decimals: int) -> str:
    """Writes a number with its column's decimals, or more where it would keep under two digits."""
    if value and not 1e-6 <= abs(value) < 1e12:
        return f"{value:.3g}"
    needed = 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(decimals, needed)}f}"


def _cells(column: pd.Series, percent: Collection[str] = ()) -> list[str]:
    """Writes a column's cells. Numbers share the decimals that show three digits of the largest."""
    if column.dtype.kind == "b":
        return ["yes" if x else "no" for x in column]
    if column.dtype.kind in "iu":
        return [f"{x:,}" for x in column]
    if column.dtype.kind != "f":
        texts = ("" if pd.isna(x) else str(x) for x in column)
        return [x if len(x) <= _CELL else f"{x[:_CELL]} …" for x in texts]
    if column.name in percent:
        return ["" if x != x else f"{_number(100 * x, 1)}%" for x in column]
    largest = column.abs().max()
    decimals = max(2 - math.floor(math.log10(largest)), 0) if 1e-6 <= largest < 1e12 else 0
    return ["" if x != x else _number(x, decimals) for x in column]


def _source(name: str) -> str:
    """Reads a template without its line breaks, which are only for its readers."""
    return " ".join(files(__package__).joinpath(name).read_text("utf-8").split())


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FunctionLoader(_source), autoescape=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.filters |= {"cells": _cells, "spelled": lambda x: _cells(pd.Series([x]))[0]}
_TEMPLATES.filters["together"] = lambda numbers, factor: _cells(factor * pd.Series(numbers))


def table_facts(schema: Schema) -> dict[str, str]:
    """Describes how a table was read, in a few labelled lines."""
    timing = schema.roles.treatment_timing
    return {
        "Outcomes": ", ".join(f"{y.name} ({schema.manner(y)})" for y in schema.outcomes),
        "Treatments": listing(schema.roles.treatments, spell=str),
        "Covariates": listing(schema.roles.covariates, 30, str) or "none",
        "Static": listing(schema.roles.static, 30, str) or "none",
        "One step": f"{schema.clock}, in the column {schema.roles.time}",
        "Timing": f"{timing}: {TIMINGS[timing]}",
    }


def model_facts(fitted: Fitted) -> dict[str, str]:
    """Describes a model in a few labelled lines, for a notebook or the head of a report."""
    config = fitted.config
    network = fitted.networks[0]
    size = len(network.backbone) + len(network.heads)
    sizes = [f"{size:,} parameters", f"depth {config.layers}, width {config.hidden}"]
    if len(fitted.ensemble) > 1:
        sizes.append(f"an ensemble of {len(fitted.ensemble)}")
    if fitted.refits:
        sizes.append(f"{len(fitted.refits)} refits")
    return table_facts(fitted.schema) | {
        "Method": f"Causal Transformer with {fitted.method.title}",
        "Network": "; ".join(sizes),
        "Training": f"{len(network.log)} epochs; kept {kept_weights(network.best_epoch)}",
    }


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)
