"""Averages effects over units or subgroups, with confidence intervals from refitted networks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError, listing
from ctfast.data.plans.question import Question
from ctfast.data.table.schema import Histories

_FEW = 8  # distinct numbers; more are cut at their quartiles


def _told_apart(numbers: np.ndarray) -> list[str]:
    """Writes numbers with as few digits as keep different ones different."""
    written = ([f"{x:.{digits}g}" for x in numbers] for digits in range(6, 18))
    return next(texts for texts in written if len(set(texts)) == len(set(numbers)))


def subgroups(
    histories: Histories, unit: np.ndarray, step: np.ndarray, by: str | None
) -> tuple[np.ndarray, list[str]]:
    """Groups origins by their value of `by`. Gives each origin's group, and the groups' names."""
    schema = histories.schema
    if by is None:
        return np.zeros(len(unit), np.int64), [""]
    if by not in schema.roles.variables:
        raise InputError(
            f"by must name one of {listing(schema.roles.variables, 40)}, not {by!r}; to use "
            "another column, name it in static or covariates too"
        )
    values = histories.snapshot(unit, step, whole=True).values[by]
    edges = distinct = np.unique(values[~np.isnan(values)])
    if by in schema.levels:
        names = [schema.spellings[by][int(code)] for code in distinct]
    elif len(distinct) <= _FEW:
        names = _told_apart(distinct)
    else:
        edges = np.unique(np.nanquantile(values, [0.25, 0.5, 0.75, 1], method="lower"))
        lows = distinct[np.append(0, np.searchsorted(distinct, edges[:-1], side="right"))]
        ends = _told_apart(np.append(lows, edges))
        names = [f"{low} to {high}" for low, high in zip(ends, ends[len(lows) :], strict=False)]
    return np.searchsorted(edges, values), [*names, "(not measured)"]


def summed_within(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sums the rows of `values` within each distinct group."""
    distinct, group = np.unique(groups, return_inverse=True)
    sums = np.zeros((len(distinct), *values.shape[1:]))
    np.add.at(sums, group, values)
    return sums


def divided(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Gives the quotient, which is NaN where `below` is not positive."""
    return above / np.where(below > 0, below, np.nan)


def average_table(
    question: Question,
    baseline: object,
    by: str | None,
    answers: Iterable[np.ndarray],
    interval: float | None,
    survey: np.ndarray | None = None,
) -> pd.DataFrame:
    """Averages each plan's effect by subgroup and step. `answers` are the model's, then each
    refit's. Each refit reweights the units too, on top of any `survey` weights."""
    roles = question.histories.schema.roles
    others, base = question.against(baseline)
    if survey is None:
        survey = np.ones(len(question.histories.timeline.units))
    counted = survey[question.queries.unit[others]] > 0
    if not counted.any():
        raise InputError("every unit with one of these origins has the weight 0")
    others = others[counted]
    base = base[counted]
    queries = question.queries[others]
    group, names = subgroups(question.histories, queries.unit, queries.step, by)
    plan = question.plans.plan[queries.regime]
    cells, cell = np.unique(plan * len(names) + group, return_inverse=True)
    rng = np.random.default_rng(0)
    weights = survey[queries.unit]
    means = []
    for found in answers:
        sums = summed_within(cell, (found[others] - found[base]) * weights[:, None, None])
        means.append(sums / np.bincount(cell, weights)[:, None, None])
        weights = (survey * rng.exponential(size=len(survey)))[queries.unit]
    result, *refits = means
    columns = roles.with_bounds if interval else roles.outcomes
    if interval:
        from scipy.stats import t as student  # here, since it is slow to import

        margin = student.ppf((1 + interval) / 2, len(refits) - 1) * np.std(refits, 0, ddof=1)
        result = np.stack([result, result - margin, result + margin], -1)
    row, step = np.divmod(np.arange(len(cells) * result.shape[1]), result.shape[1])
    plan, group = np.divmod(cells[row], len(names))
    table: dict[str, Any] = {roles.own_name("plan"): [question.plans.names[k] for k in plan]}
    if by:
        label = roles.own_name(f"{by}_at_origin") if by in roles.outcomes else by
        table[label] = [names[k] for k in group]
    table |= {roles.own_name("step"): step + 1, roles.own_name("n"): np.bincount(cell)[row]}
    return pd.DataFrame(table | dict(zip(columns, result.reshape(len(row), -1).T, strict=True)))
