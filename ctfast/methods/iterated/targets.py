"""What each step teaches the plan head, and how much it counts."""

from typing import NamedTuple

import numpy as np

from ctfast.methods.protocol import weight_power
from ctfast.nn.columns import Columns
from ctfast.nn.encodings import Array
from ctfast.nn.memory import Memory
from ctfast.nn.probe import train_probe
from ctfast.nn.series import Series
from ctfast.trajectories import Trajectories

_LARGEST_WEIGHT = 50.0
_LARGEST_RELATIVE = 20.0
_PROBED = 50_000  # steps that the probe learns from, and is applied to at once


class PlanTargets(NamedTuple):
    """See seam.Regression. A unit's last row holds nothing of use."""

    outcomes: Array  # Y(t + 1), encoded; NaN where it was not measured
    shifts: Array
    ratios: Array
    weights: Array
    keys: Array  # whole numbers, which choose the step's random plans
    sums: Array  # the fading sums


def _chances(
    series: Series, labels: np.ndarray, classes: tuple[int, ...], trained_on: np.ndarray
) -> np.ndarray:
    """P(labels | H(t)) at each row, from a probe that learns on some of them."""
    unit = np.repeat(np.arange(len(series.lengths)), series.lengths)
    step = np.arange(len(unit)) - series.starts[unit]

    def summaries(some: np.ndarray) -> np.ndarray:
        return np.hstack(series.summaries(unit[some], step[some]))

    sample = np.random.default_rng(0).permutation(trained_on)[:_PROBED]
    updates = int(np.clip(len(sample) // 50, 40, 400))
    probe = train_probe(summaries(sample), labels[sample], classes, updates)
    rows = np.flatnonzero(step < series.lengths[unit] - 1)
    chances = np.full(len(unit), np.inf)  # a unit's last row has no labels, and gets no weight
    for some in np.array_split(rows, len(rows) // _PROBED + 1):
        pairs = zip(probe.chances(summaries(some)), labels[some].T, strict=True)
        each = [x[np.arange(len(some)), given] for x, given in pairs]
        chances[some] = np.prod(each, 0, dtype=float)
    return chances


def _row_weights(
    columns: Columns, memory: Memory, chances: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Inverse chances, capped. Any weight is unbiased in the limit, and this one spends the network
    where plans lead and the records seldom go.

    On long units every dose may be so rare that it reaches the cap, which would then hide the
    histories in which a dose is unusual. So there a chance is held against the dose's overall
    share. The share itself counts by its root, since a slow effect shows on the rows after a dose.
    """
    power = weight_power(columns)
    if not memory.is_long:
        return np.maximum(chances, 1 / _LARGEST_WEIGHT) ** -power
    codes = (np.unique(x, return_inverse=True)[1] for x in labels.T)
    shares = np.prod([np.bincount(x)[x] / len(x) for x in codes], 0).clip(1e-30)
    relative = np.maximum(chances / shares, 1 / _LARGEST_RELATIVE)
    return relative**-power * np.maximum(shares, 1 / _LARGEST_WEIGHT) ** -0.5


def plan_targets(memory: Memory, data: Trajectories, kept: np.ndarray) -> PlanTargets:
    columns = data.columns
    series = data.series
    labels, outcomes = data.targets()
    shifts = np.empty_like(outcomes)
    ratios = np.empty_like(outcomes)
    for k, outcome in enumerate(columns.outcomes):
        base, unit = outcome.encoding.frame(series.levels[:, k])
        shifts[:, k] = (np.roll(base, -1) - base) / unit
        ratios[:, k] = np.roll(unit, -1) / unit
    shifts[np.roll(data.closing, -1)] = np.nan

    censored = np.roll(data.censored, -1)
    classes = columns.classes
    if censored.any():  # a plan also keeps units in view
        labels = np.column_stack([labels, censored])
        classes += (2,)
    step = np.arange(len(labels)) - series.starts.repeat(series.lengths)
    trained_on = np.flatnonzero(step < kept.repeat(series.lengths) - 1)
    labels = np.nan_to_num(labels).astype(int)
    weights = _row_weights(columns, memory, _chances(series, labels, classes, trained_on), labels)
    weights *= ~censored / weights[trained_on].mean()
    keys = np.random.default_rng(0).integers(1 << 20, size=len(weights)).astype(np.float32)
    weights = weights.astype(np.float32)
    sums = memory.at(series, slice(None))
    return PlanTargets(outcomes, shifts, ratios, weights[:, None], keys[:, None], sums)
