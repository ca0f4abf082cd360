"""Effects averaged over units or subgroups, with confidence intervals from refitted networks."""

from collections.abc import Iterable
from statistics import NormalDist

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError, listing
from ctfast.rollout.question import Question
from ctfast.table.queries import Queries

FEWEST_REFITS = 5
_FEW = 8  # distinct numbers; more are cut at their quartiles


def _student(probability: float, freedom: int) -> float:
    """A quantile of Student's t, as a series in the normal's: within 1% at 0.975 and 4 degrees."""
    z = NormalDist().inv_cdf(probability)
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96)
    last = (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return sum(term / freedom**power for power, term in enumerate((*terms, last)))


def _told_apart(numbers: np.ndarray) -> list[str]:
    """With as few digits as keep different numbers different."""
    written = ([f"{x:.{digits}g}" for x in numbers] for digits in range(6, 18))
    return next(texts for texts in written if len(set(texts)) == len(set(numbers)))


def subgroups(question: Question, queries: Queries, by: str | None) -> tuple[np.ndarray, list[str]]:
    """Each query's group, by a column's value at its origin, and the groups' names."""
    schema = question.histories.schema
    if by is None:
        return np.zeros(len(queries.unit), np.int64), [""]
    if by not in schema.roles.variables:
        raise InputError(f"by must name one of {listing(schema.roles.variables, 40)}, not {by!r}")
    values = question.histories.present(queries.unit, queries.step, whole=True).values[by]
    distinct = np.unique(values[~np.isnan(values)])
    if by in schema.levels:
        edges, names = distinct, [schema.spellings[by][int(code)] for code in distinct]
    elif len(distinct) <= _FEW:
        edges, names = distinct, _told_apart(distinct)
    else:
        edges = np.unique(np.nanquantile(values, [0.25, 0.5, 0.75, 1], method="lower"))
        lows = distinct[np.append(0, np.searchsorted(distinct, edges[:-1], side="right"))]
        ends = _told_apart(np.append(lows, edges))
        names = [f"{low} to {high}" for low, high in zip(ends, ends[len(lows) :], strict=False)]
    return np.searchsorted(edges, values), [*names, "(not measured)"]


def average_table(
    question: Question,
    baseline: object,
    by: str | None,
    answers: Iterable[np.ndarray],
    interval: float | None,
) -> pd.DataFrame:
    """`answers` are the model's, then each refit's. Each refit reweights the units too."""
    (others, base), roles = question.against(baseline), question.histories.schema.roles
    queries = question.queries[others]
    group, names = subgroups(question, queries, by)
    cells, cell = np.unique(
        question.plans.plan[queries.course] * len(names) + group, return_inverse=True
    )
    rng, weights, means = np.random.default_rng(0), np.ones(len(cell)), []
    for found in answers:
        sums = np.zeros((len(cells), *found.shape[1:]))
        np.add.at(sums, cell, (found[others] - found[base]) * weights[:, None, None])
        means.append(sums / np.bincount(cell, weights)[:, None, None])
        weights = rng.exponential(size=queries.unit.max() + 1)[queries.unit]
    result, columns = means[0], roles.outcomes
    if interval:
        reach = _student((1 + interval) / 2, len(means) - 2) * np.std(means[1:], 0, ddof=1)
        result, columns = np.stack([result, result - reach, result + reach], -1), roles.with_bounds
    row, step = np.divmod(np.arange(len(cells) * result.shape[1]), result.shape[1])
    plan, group = np.divmod(cells[row], len(names))
    return pd.DataFrame(
        {roles.own_name("plan"): [question.plans.names[k] for k in plan]}
        | ({by: [names[k] for k in group]} if by else {})
        | {roles.own_name("step"): step + 1, roles.own_name("n"): np.bincount(cell)[row]}
        | dict(zip(columns, result.reshape(len(row), -1).T, strict=True))
    )
