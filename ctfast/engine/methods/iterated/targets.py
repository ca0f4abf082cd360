"""Prepares what the plan head trains on: values, targets, row weights and random regimes.

The regimes cover what users ask: constant, switching and sparse ones, and all doses given.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctfast.engine.methods.protocol import Constants, weight_power
from ctfast.engine.nn.batches import Batch, EncodedUnits, Streams, ranges
from ctfast.engine.nn.columns import Columns, Treatment
from ctfast.engine.nn.encodings import Array
from ctfast.engine.nn.heads import PropensityModel, fit_propensity
from ctfast.engine.nn.memory import Memory, straightened
from ctfast.engine.trajectories import Trajectories

_CONCENTRATION = 0.5  # of a regime's own chances; below 1, many regimes favour one class
_OFTEN = 0.15  # a treatment that is given or repeated at this share of the steps is not thinned
_COUNTED = 200_000  # steps
_LARGEST_WEIGHT = 50.0
_LARGEST_RELATIVE = 20.0
_SAMPLED = 50_000  # steps that the propensity model learns from, and is applied to at once


def inputs_of(streams: Streams, *further: Tensor) -> Tensor:
    """Joins the inputs as [batch, steps, width], in the order of EncodedUnits.inputs, and then any
    further columns."""
    static = streams.static[:, None].expand(-1, streams.values[0].shape[1], -1)
    return torch.cat([*streams.values, static, *further], -1)


def values_of(streams: Streams, sums: Tensor) -> Tensor:
    """Gives the plan head's values, [batch, steps, width]: each step's inputs, then its sums."""
    treatments, outcomes, *covariates = streams.values
    straight = treatments, outcomes, *map(straightened, covariates)
    return inputs_of(replace(streams, values=straight), sums)


def _random_classes(count: int, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Draws [regimes, steps]. Each regime has its own chances of each class, and of a repeat."""
    regimes, steps = shape
    chances = rng.dirichlet(np.full(count, 2 * _CONCENTRATION / count), regimes)
    classes = np.stack([rng.multinomial(1, chances).argmax(1) for _ in range(steps)], 1)
    keeps = rng.random(shape) < rng.random((regimes, 1)) ** 2
    for step in range(1, steps):
        classes[:, step] = np.where(keeps[:, step], classes[:, step - 1], classes[:, step])
    return classes


def _random_values(
    treatment: Treatment, shape: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    if treatment.levels:
        return _random_classes(len(treatment.levels), shape, rng)
    if treatment.values:
        return np.array(treatment.values)[_random_classes(len(treatment.values), shape, rng)]
    # A dose is from one of its bins, or 0. In an outer bin the far doses are rarer, as in records.
    low, high = treatment.given
    edges = np.array([low, *treatment.edges, high])
    bins = _random_classes(len(edges) - 1 + treatment.skipped, shape, rng)
    inside = rng.random(shape)
    inside = np.select([bins == len(edges) - 2, bins == 0], [inside**3, 1 - inside**3], inside)
    doses = np.interp(bins + inside, np.arange(len(edges)), edges)
    return np.where(bins == len(edges) - 1, 0, doses)


def habits(columns: Columns, batches: Iterable[Batch]) -> Constants:
    """Finds the treatments' usual inputs, and how often each treatment departs from them: at any
    step, or straight after another departure, whichever is more."""
    parts = []
    for batch in batches:
        last_and_next = torch.stack([batch.streams.values[0], batch.treatments], 2)
        parts.append(last_and_next[batch.scored].cpu())
        if sum(map(len, parts)) >= _COUNTED:
            break
    pairs = torch.cat(parts)
    usual = pairs[:, 1].median(0).values
    departs = (pairs != usual).split([x.width for x in columns.treatments], -1)
    before, now = torch.stack([x.any(-1) for x in departs], -1).float().unbind(1)
    repeats = (before * now).sum(0) / before.sum(0).clamp(min=1)
    return {"usual": usual, "departures": now.mean(0).maximum(repeats)}


def random_regimes(columns: Columns, count: int, steps: int, constants: Constants) -> np.ndarray:
    """Draws regimes as [count, steps, width] inputs. With `habits`, a rare dose is rare here too.
    Otherwise its effects would pile up far past anything in the records, and teach only noise."""
    rng = np.random.default_rng(0)
    values = [_random_values(x, (count, steps), rng) for x in columns.treatments]
    regimes = columns.treatment_inputs(np.stack(values, -1))
    if "usual" not in constants:
        return regimes
    shares = (constants["departures"].numpy() / _OFTEN) ** 1.5
    kept = rng.random((count, steps, len(shares))) < shares
    kept = kept.repeat([x.width for x in columns.treatments], -1)
    return np.where(kept, regimes, constants["usual"].numpy())


class PlanTargets(NamedTuple):
    """Holds each step's share of a Regression. A unit's last row holds nothing of use."""

    outcomes: Array  # Y(t + 1), encoded; NaN where it was not measured
    shifts: Array
    ratios: Array
    weights: Array
    seen: Array  # the factor of those weights that says how far the outcomes count
    keys: Array  # whole numbers, which choose the step's random plans
    sums: Array  # the fading sums


def _summaries(encoded: EncodedUnits, rows: np.ndarray) -> np.ndarray:
    unit = np.searchsorted(encoded.starts, rows, side="right") - 1
    return np.hstack(encoded.summaries(unit, rows - encoded.starts[unit]))


def _labels(data: Trajectories, censoring: bool) -> np.ndarray:
    """Gives the classes of what follows each row. A plan also keeps units in view, so with
    `censoring` that is one more."""
    labels = np.nan_to_num(data.targets().labels).astype(int)
    return np.column_stack([labels, np.roll(data.censored, -1)]) if censoring else labels


def _chances(model: PropensityModel, encoded: EncodedUnits, labels: np.ndarray) -> np.ndarray:
    """Gives P(labels | H(t)) at each row."""
    rows = ranges(encoded.starts, encoded.lengths - 1)
    chances = np.full(len(labels), np.inf)  # a unit's last row has no labels, and gets no weight
    for some in np.array_split(rows, len(rows) // _SAMPLED + 1):
        pairs = zip(model.chances(_summaries(encoded, some)), labels[some].T, strict=True)
        each = [x[np.arange(len(some)), given] for x, given in pairs]
        chances[some] = np.prod(each, 0, dtype=float)
    return chances


def learn_row_weights(
    memory: Memory, data: Trajectories, kept: np.ndarray
) -> tuple[np.ndarray, Callable[[Trajectories], np.ndarray]]:
    """Gives each row's capped inverse propensity, and a function that weighs further units.
    Any weight is unbiased in the limit, and this one spends the network where plans lead and the
    records seldom go.

    On long units every dose may be so rare that it reaches the cap, which would then hide the
    histories in which a dose is unusual. So there a chance is held against the dose's overall
    share. The share itself counts by its root, since a slow effect shows on the rows after a dose.
    """
    censoring = bool(data.censored.any())
    classes = data.columns.classes + (2,) * censoring
    labels = _labels(data, censoring)
    trained_on = ranges(data.starts, np.maximum(kept - 1, 0))
    sample = np.random.default_rng(0).permutation(trained_on)[:_SAMPLED]
    updates = int(np.clip(len(sample) // 50, 40, 400))
    model = fit_propensity(_summaries(data.encoded, sample), labels[sample], classes, updates)
    overall = [np.bincount(x, minlength=max(classes)) / len(x) for x in labels.T]
    power = weight_power(data.columns)

    def unscaled(units: Trajectories) -> np.ndarray:
        own = _labels(units, censoring)
        chances = _chances(model, units.encoded, own)
        if not memory.is_long:
            return np.maximum(chances, 1 / _LARGEST_WEIGHT) ** -power
        shares = np.prod([x[given] for x, given in zip(overall, own.T, strict=True)], 0).clip(1e-30)
        relative = np.maximum(chances / shares, 1 / _LARGEST_RELATIVE)
        return relative**-power * np.maximum(shares, 1 / _LARGEST_WEIGHT) ** -0.5

    weights = unscaled(data)
    scale = 1 / weights[trained_on].mean()
    return weights * scale, lambda units: unscaled(units) * scale


def plan_targets(memory: Memory, data: Trajectories, weights: np.ndarray) -> PlanTargets:
    encoded = data.encoded
    outcomes = data.targets().outcomes
    shifts = np.empty_like(outcomes)
    ratios = np.empty_like(outcomes)
    for k, outcome in enumerate(data.columns.outcomes):
        base, unit = outcome.encoding.frame(encoded.levels[:, k])
        shifts[:, k] = (np.roll(base, -1) - base) / unit
        ratios[:, k] = np.roll(unit, -1) / unit
    shifts[np.roll(data.closing, -1)] = np.nan
    keys = np.random.default_rng(0).integers(1 << 20, size=len(weights)).astype(np.float32)
    seen = data.next_weights.astype(np.float32)[:, None]
    weights = (weights * ~np.roll(data.censored, -1)).astype(np.float32)[:, None] * seen
    sums = memory.at(encoded, slice(None))
    return PlanTargets(outcomes, shifts, ratios, weights, seen, keys[:, None], sums)
