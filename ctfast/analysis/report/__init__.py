"""Fills the HTML templates of reports. Every value, a user's text above all, is escaped."""

import math
from importlib.resources import files
from numbers import Real
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from ctfast.base.errors import listing
from ctfast.data.table.roles import TIMINGS
from ctfast.data.table.schema import Schema
from ctfast.stored.record import Fitted, kept_weights

_CELL = 200  # the most characters that are shown of a cell


def _style(column: pd.Series, percent: list[str]) -> str:
    """Chooses a number format for a whole column, which shows three digits of its largest value."""
    if column.name in percent:
        return ".1%"
    if column.dtype.kind != "f":
        return ","
    largest = column.abs().max()
    return f",.{max(2 - math.floor(math.log10(largest)), 0)}f" if 1e-3 <= largest < 1e9 else ".3g"


def _spelled(value: object, style: str) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Real):
        return format(value, style) if value == value else ""
    text = str(value)
    return text if len(text) <= _CELL else f"{text[:_CELL]} …"


def _source(name: str) -> str:
    """Reads a template without its line breaks, which are only for its readers."""
    return " ".join(files(__package__).joinpath(name).read_text("utf-8").split())


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FunctionLoader(_source), autoescape=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.filters |= {"style": _style, "spelled": _spelled}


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
