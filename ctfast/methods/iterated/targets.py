"""What each step teaches the plan head, and how much it counts."""

from typing import NamedTuple

import numpy as np

from ctfast.methods.protocol import weight_power
from ctfast.nn.encodings import Array
from ctfast.nn.memory import Memory
from ctfast.nn.probe import train_probe
from ctfast.nn.series import Series
from ctfast.table.records import Records
from ctfast.table.schema import Schema
from ctfast.table.steps import censored_steps, closing_steps

_LARGEST_WEIGHT = 50.0
_PROBED = 50_000  # steps that the probe learns from, and is applied to at once


class PlanTargets(NamedTuple):
    """See seam.Regression. A unit's last row holds nothing of use."""

    outcomes: Array  # Y(t + 1), encoded; NaN where it was not measured
    shifts: Array
    ratios: Array
    weights: Array
    keys: Array  # whole numbers, which choose the step's random plans
    sums: Array  # the fading sums


def _row_weights(
    series: Series,
    labels: np.ndarray,
    classes: tuple[int, ...],
    kept: np.ndarray,
    power: float,
) -> np.ndarray:
    """A power of 1 / P(labels | H(t)), capped, with a mean of 1. Any weight is unbiased in the
    limit, and this one spends the network where plans lead and the records seldom go."""
    unit = np.repeat(np.arange(len(series.lengths)), series.lengths)
    step = np.arange(len(unit)) - series.starts[unit]
    rows = np.flatnonzero(step < series.lengths[unit] - 1)
    trained_on = np.flatnonzero(step < kept[unit] - 1)

    def summaries(some: np.ndarray) -> np.ndarray:
        return np.hstack(series.summaries(unit[some], step[some]))

    sample = np.random.default_rng(0).permutation(trained_on)[:_PROBED]
    updates = int(np.clip(len(sample) // 50, 40, 400))
    probe = train_probe(summaries(sample), labels[sample].astype(int), classes, updates)
    weights = np.zeros(len(unit))
    for some in np.array_split(rows, len(rows) // _PROBED + 1):
        pairs = zip(probe.chances(summaries(some)), labels[some].astype(int).T, strict=True)
        chance = np.prod([x[np.arange(len(some)), given] for x, given in pairs], 0, dtype=float)
        weights[some] = 1 / np.maximum(chance, 1 / _LARGEST_WEIGHT)
    weights **= power
    return weights / weights[trained_on].mean()


def plan_targets(
    schema: Schema, memory: Memory, records: Records, series: Series, kept: np.ndarray
) -> PlanTargets:
    labels, outcomes = schema.targets(records, series)
    shifts = np.empty_like(outcomes)
    ratios = np.empty_like(outcomes)
    for k, outcome in enumerate(schema.outcomes):
        base, unit = outcome.encoding.frame(series.levels[:, k])
        shifts[:, k] = (np.roll(base, -1) - base) / unit
        ratios[:, k] = np.roll(unit, -1) / unit
    shifts[np.roll(closing_steps(records, schema.roles, schema.final), -1)] = np.nan

    censored = np.roll(censored_steps(records, schema.roles), -1)
    classes = schema.classes
    if censored.any():  # a plan also keeps units in view
        labels = np.column_stack([labels, censored])
        classes += (2,)
    # A slow effect shows on the many rows after a rare dose, which full weights would play down.
    power = 0.5 if memory.is_long else weight_power(schema)
    weights = _row_weights(series, labels, classes, kept, power) * ~censored
    keys = np.random.default_rng(0).integers(1 << 20, size=len(weights)).astype(np.float32)
    weights = weights.astype(np.float32)
    sums = memory.at(series, slice(None))
    return PlanTargets(outcomes, shifts, ratios, weights[:, None], keys[:, None], sums)
