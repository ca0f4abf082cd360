"""Which treatments the training table gives evidence about, and warnings for plans outside that."""

import warnings
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from ctfast.checks.propensity import Probe, summaries
from ctfast.rollout.histories import Histories, treatment_classes
from ctfast.table.features import Treatment
from ctfast.table.grid import on_grid
from ctfast.table.plans import Plans
from ctfast.table.queries import Queries
from ctfast.table.schema import Schema

_RARE = 0.02  # of an equal share among a treatment's classes: 1% for a binary one
_DOUBT = 50  # rows at the usual shares, added so that a small table raises no false alarm
_CHUNK, _CHECKED = 1 << 14, 100_000  # queries; past the second, an even sample is checked


def rare(treatment: Treatment) -> float:
    """The probability below which a class counts as almost never given."""
    return _RARE / treatment.classes


def _offsets(schema: Schema) -> np.ndarray:
    return np.cumsum([0, *(treatment.classes for treatment in schema.treatments)])


def never_given(treatment: Treatment, values: np.ndarray) -> np.ndarray:
    """Doses outside the range in training or, where it had only a few, far from all of them."""
    if not treatment.given:
        return np.zeros(values.shape, bool)
    low, high = treatment.given
    slack = 0.05 * (high - low) + 1e-6 * abs(high)  # a held-out unit's dose may be just outside
    closest = on_grid(values, treatment.values, 0) if treatment.values else values.clip(low, high)
    return np.where(values == 0, not treatment.skipped, np.abs(values - closest) > slack)


@dataclass(frozen=True)
class Support:
    """Counts are square, with a row and a column for each class of each treatment."""

    propensity: Probe  # of the treatments, given a summary of the history
    switches: np.ndarray  # how often the column's class followed the row's
    pairs: np.ndarray  # how often the two were given together

    @staticmethod
    def learn(histories: Histories, unit: np.ndarray, step: np.ndarray, updates: int) -> "Support":
        """The counts are of all rows. The probe learns from the listed origins."""
        schema, series, classes = histories.schema, histories.series, histories.classes
        offsets, size = _offsets(schema)[:-1], _offsets(schema)[-1]

        def count(first: np.ndarray, second: np.ndarray, j: int, k: int) -> np.ndarray:
            cells = (first[:, j] + offsets[j]) * size + second[:, k] + offsets[k]
            known = (first[:, j] >= 0) & (second[:, k] >= 0)
            return np.bincount(cells[known], minlength=size**2).reshape(size, size)

        earlier, each = np.roll(classes, 1, 0), range(len(offsets))
        earlier[series.starts] = -1
        switches = np.sum([count(earlier, classes, k, k) for k in each], 0)
        pairs = sum(count(classes, classes, j, k) for j in each for k in each[j:])
        x, labels = (
            np.hstack(summaries(series, unit, step)),
            classes[series.starts[unit] + step + 1],
        )
        probe = Probe.train(x, labels, tuple(t.classes for t in schema.treatments), updates)
        return Support(probe, switches, np.asarray(pairs))

    def likely(self, histories: Histories, unit: np.ndarray, step: np.ndarray) -> list[np.ndarray]:
        """For each treatment, [origins, classes]: whether such histories sometimes get it."""
        chances = self.propensity.chances(np.hstack(summaries(histories.series, unit, step)))
        counts = np.split(self.pairs.diagonal(), _offsets(histories.schema)[1:-1])
        return [
            x + _DOUBT * count / max(count.sum(), 1) ** 2 >= rare(t)
            for x, count, t in zip(chances, counts, histories.schema.treatments, strict=True)
        ]

    def usual(self, schema: Schema, earlier: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """For [..., treatments] classes: whether each sometimes follows the earlier one, and goes
        with the others. This is all that can be said past the origin, where the history is open."""
        offsets, least = _offsets(schema)[:-1], np.array([rare(t) for t in schema.treatments])
        before, now = earlier + offsets, classes + offsets
        # Half a count, so that a handful of rows proves nothing.
        fine = self.switches[before, now] + 0.5 >= least * self.switches.sum(1)[before]
        fine |= (earlier < 0) | (classes < 0)
        for j, k in combinations(range(len(offsets)), 2):
            a, b = now[..., j], now[..., k]
            share = np.minimum(least[k] * self.pairs[a, a], least[j] * self.pairs[b, b])
            fine[..., k] &= (self.pairs[a, b] + 0.5 >= share) | (classes[..., [j, k]] < 0).any(-1)
        return fine


def _warn(plan: object, problem: str) -> None:
    warnings.warn(
        f"the plan {plan!r} leaves the support of the data: {problem}; its predictions there are "
        "extrapolation",
        stacklevel=2,
    )


def warn_of_doses(schema: Schema, plans: Plans) -> None:
    courses = plans.courses
    for k, treatment in enumerate(schema.treatments):
        if not treatment.given:
            continue
        doses = courses.values[..., k]
        if courses.rule is not None:  # a rule stands for the first such dose that it may give
            choices = (np.array(rule.choices) for rule in courses.rules)
            first = np.array([[*x[never_given(treatment, x)], np.nan][0] for x in choices] + [0])
            doses = np.where(courses.rule[..., k] < 0, doses, first[courses.rule[..., k]])
        if (outside := never_given(treatment, doses)).any():
            span = "0 and " * treatment.skipped + "{:g} to {:g}".format(*treatment.given)
            _warn(
                plans.names[plans.plan[outside.any(1).argmax()]],
                f"it gives {treatment.name!r} {doses[outside][0]:g}, and training had "
                + (", ".join(f"{x:g}" for x in treatment.values) or span),
            )


def unsupported(
    support: Support, histories: Histories, plans: Plans, queries: Queries
) -> np.ndarray:
    """[queries, treatments]: whether the course does something that such units almost never get."""
    schema, found = histories.schema, []
    for first in range(0, len(queries.unit), _CHUNK):
        some = queries[np.arange(first, min(first + _CHUNK, len(queries.unit)))]
        classes = treatment_classes(schema, plans.courses.values[some.course])
        last = treatment_classes(
            schema, histories.before[histories.series.starts[some.unit] + some.step]
        )
        fine: Any = support.usual(schema, np.hstack([last[:, None], classes[:, :-1]]), classes).all(
            1
        )
        for k, likely in enumerate(support.likely(histories, some.unit, some.step)):
            fine[:, k] &= likely[np.arange(len(likely)), classes[:, 0, k]] | (classes[:, 0, k] < 0)
        found.append(~fine)
    return np.concatenate(found)


def warn_of_plans(support: Support, histories: Histories, plans: Plans, queries: Queries) -> None:
    if len(queries.unit) > _CHECKED:
        queries = queries[np.random.default_rng(0).integers(len(queries.unit), size=_CHECKED)]
    outside, plan = unsupported(support, histories, plans, queries), plans.plan[queries.course]
    counts = np.bincount(plan, outside.any(1))
    if counts.any():
        shares = counts / np.maximum(np.bincount(plan), 1)
        worst, others = shares.argmax(), np.count_nonzero(counts) - 1
        name = histories.schema.roles.treatments[outside[plan == worst].sum(0).argmax()]
        _warn(
            plans.names[worst],
            f"for {100 * shares[worst]:.3g}% of the histories it gives {name!r} in a way that such "
            "units almost never get"
            + f" (for some, this holds of {others} more of the plans)"
            * bool(others),
        )
