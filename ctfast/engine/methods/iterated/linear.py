"""Fits the linear model under the plan head, in closed form. Training then leaves it alone.

Each step is regressed on the last one and on its fading sums, and those regressions are iterated.
The state is a step's values, less their means. A *map* has a column for each of those, for each
planned treatment and for a constant.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from ctfast.engine.methods.iterated.targets import values_of
from ctfast.engine.methods.protocol import SMALL_TABLE, Constants
from ctfast.engine.nn import regression
from ctfast.engine.nn.batches import Batch
from ctfast.engine.nn.encodings import Change, Outcome, Relative
from ctfast.engine.nn.memory import Memory
from ctfast.engine.nn.plan_head import Sizes, linear_part
from ctfast.engine.nn.regression import CONSTANT, NETWORK, NONLINEAR, PLAIN, TIMES, Design

_DOUBLINGS = 9  # a state counts by what it does to the outputs within 2^9 steps
_IDLE = 1e-6  # what a state counts that reaches no output; the cell may still have a use for it
_CELLS = 1 << 25  # no further batch is read once the steps hold this many numbers
_WIDEST = 400  # further inputs that are read; the cost of a fit grows with their cube
_OWN_PENALTIES = 12  # so many regressions may each choose theirs, and more share them
_UNWEIGHTED = 3000  # rows
_WEIGHT_POWER = 0.75
# A treatment is seldom given if it is below both a count and a share of the rows. On long units a
# rare dose is the usual case, and nothing else would find its slow effect.
_SELDOM = 300, 0.01
_SELDOM_IF_LONG = 30, 0.001
_FLOOR = 1e-2
_FLOOR_IF_LONG = 1e-4  # the slow sums of a rare dose vary little
_SHOCK_STEPS = 64
_PERSISTENCE_IF_LONG = 0.9  # at most; the cell's noise would otherwise add up over many depths
_DOSE_SUMS, _OTHER_SUMS, _CURVES = NETWORK, TIMES, NONLINEAR


def stable(transition: np.ndarray) -> np.ndarray:
    """Moves every eigenvalue of a matrix that is outside the unit circle onto it."""
    from scipy.linalg import schur  # slow to import, and a server never needs it

    triangle, basis = schur(transition)
    firsts = np.flatnonzero(np.append(0, triangle.diagonal(-1)) == 0)
    for first, end in zip(firsts, [*firsts[1:], len(triangle)], strict=True):
        block = triangle[first:end, first:end]  # one real eigenvalue, or a pair of complex ones
        block /= max(abs(np.linalg.det(block)) ** (1 / len(block)), 1)
    return basis @ triangle @ basis.T


def _observability(transition: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """Gives the observability Gramian, in which each doubling of the horizon counts alike."""
    mean = total = outputs.T @ outputs
    power = transition
    for _ in range(_DOUBLINGS):
        mean = (mean + power.T @ mean @ power) / 2
        total = total + mean
        power = power @ power
    return total


def balanced_basis(
    transition: np.ndarray, outputs: np.ndarray, covariance: np.ndarray, count: int, graded: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the maps to and from the `count` directions of the state that both vary and reach the
    outputs most (balanced truncation). They are in that order, and each has a variance of at most
    1. If `graded`, a direction is the smaller the less it matters."""
    root = np.linalg.cholesky(covariance)
    gramian = _observability(transition, outputs) + _IDLE * np.eye(len(transition))
    strengths, directions = np.linalg.eigh(root.T @ gramian @ root)
    kept = directions[:, ::-1][:, :count]
    scales = (strengths[::-1][:count] / strengths[-1]).clip(1e-8) ** (0.25 if graded else 0)
    return (np.linalg.solve(root.T, kept) * scales).T, root @ kept / scales


class _Steps(NamedTuple):
    """Holds what the regressions read, with a row for each scored step."""

    values: np.ndarray
    treatments: np.ndarray  # with the doses' curves
    outcomes: np.ndarray  # the next ones, encoded; NaN where not measured
    changes: np.ndarray  # of the inputs, to the next step
    goes_on: np.ndarray  # whether a future goes on from that step
    weights: np.ndarray
    seen: np.ndarray


def _steps(memory: Memory, batches: Iterable[Batch]) -> _Steps:
    parts = []
    cells = 0
    for batch in batches:
        targets = batch.targets
        values = values_of(batch.streams, targets.sums)
        inputs = values[..., : -memory.width or None]
        treatments = memory.with_curves(batch.treatments)
        changes = inputs.roll(-1, 1) - inputs
        goes_on = ~targets.shifts[..., 0].isnan()
        weights = targets.weights[..., 0], targets.seen[..., 0]
        columns = values, treatments, targets.outcomes, changes, goes_on, *weights
        parts.append([x[batch.scored].numpy(force=True) for x in columns])
        cells += parts[-1][0].size
        if cells >= _CELLS:
            break
    return _Steps._make(np.concatenate(x) for x in zip(*parts, strict=True))


def _changes_per_level(outcome: Outcome) -> float:
    """Gives the reading that moves an outcome's level input by 1, or 0 if readings are levels."""
    encoding = outcome.encoding
    if isinstance(encoding, Relative):
        return encoding.log_deviation / encoding.usual_change
    return encoding.deviation / encoding.usual_change if isinstance(encoding, Change) else 0.0


@dataclass(frozen=True)
class _Regressions:
    """Fits the maps from a step to the next one."""

    outcomes: tuple[Outcome, ...]
    memory: Memory
    steps: _Steps

    @cached_property
    def levels(self) -> np.ndarray:
        """Tells where each outcome's level is among the values."""
        return np.array(self.memory.others[: len(self.outcomes)])

    @cached_property
    def kept(self) -> np.ndarray:
        """Lists the values that make up the state: all but the weakest inputs of a wide table."""
        values, _, outcomes, changes, *_ = self.steps
        inputs = values[:, : changes.shape[1]]
        optional = np.arange(self.memory.covariates.start, inputs.shape[1])
        optional = np.setdiff1d(optional, self.memory.others)
        if len(optional) <= _WIDEST:
            return np.arange(values.shape[1])
        centred = np.nan_to_num(outcomes - np.nanmean(outcomes, 0))
        strength = np.abs(centred.T @ inputs).max(0) / (inputs.std(0) + 1e-3)
        weakest = optional[np.argsort(strength[optional])[:-_WIDEST]]
        return np.setdiff1d(np.arange(values.shape[1]), weakest)

    @cached_property
    def weights(self) -> np.ndarray:
        """Gives row weights that make a wrong linear model right on average for plans that the
        records seldom follow. They also add noise, so a small table goes without. They add up to
        the number of plain rows that they are worth."""
        power = np.log10(len(self.steps.weights) / _UNWEIGHTED).clip(0, _WEIGHT_POWER)
        *_, weights, seen = self.steps
        weights = np.where(weights > 0, (weights / seen.clip(1e-30)) ** power * seen, 0)
        return weights * weights.sum() / np.square(weights).sum()

    @cached_property
    def mean(self) -> np.ndarray:
        return self.steps.values.mean(0, dtype=float)[self.kept]

    @cached_property
    def _design(self) -> tuple[Design, np.ndarray]:
        """Gives a map's columns, each divided by its scale, and those scales. The sums and the
        curves are additions, which drop out unless the records call for them."""
        memory = self.memory
        curves = [_CURVES] * (memory.plan_width - memory.treatments)
        planned = [PLAIN] * memory.treatments + curves
        signals = [_DOSE_SUMS] * memory.treatments + curves
        signals += [_OTHER_SUMS] * (len(memory.others) + 1)
        inputs = [PLAIN] * (len(self.kept) - memory.width)
        groups = np.array([*inputs, *signals * len(memory.rates), *planned, CONSTANT])
        values, treatments, *_ = self.steps
        x = np.hstack([values[:, self.kept], treatments, np.ones_like(values[:, :1])])
        x[:, : len(self.kept)] -= self.mean
        scales = np.where(groups > PLAIN, x.std(0).clip(1e-3), 1)
        x /= scales
        x[:, self._seldom_given()] = 0
        return Design(x, groups), scales

    def _seldom_given(self) -> list[int]:
        """Lists the columns of treatments that a large table gives on only a few rows. Those rows
        are unusual in ways that a linear model cannot follow, and would take for their effect."""
        treatments = self.steps.treatments
        if len(treatments) <= SMALL_TABLE:  # too few for the network to find an effect alone
            return []
        given = np.count_nonzero(treatments != np.median(treatments, 0), axis=0)
        count, share = _SELDOM_IF_LONG if self.memory.is_long else _SELDOM
        seldom = np.flatnonzero(given < min(count, share * len(treatments)))
        sums = np.arange(len(self.kept) - self.memory.width, len(self.kept))
        own_sums = sums.reshape(-1, self.memory.signal_count)[:, seldom].ravel()
        return [*seldom[seldom < self.memory.treatments], *own_sums, *(len(self.kept) + seldom)]

    def covariance(self) -> np.ndarray:
        """Gives the state's covariance, with a floor, since plans go where records seldom do."""
        (x, _), scales = self._design
        own = slice(len(self.kept))
        states = x[:: len(x) // 50_000 + 1, own] * scales[own].astype(float)
        floor = _FLOOR_IF_LONG if self.memory.is_long else _FLOOR
        return states.T @ states / len(states) + floor * np.eye(len(self.kept))

    def readings(self) -> np.ndarray:
        """Fits the outcomes' map. A target before the first measurement has another unit, and is
        left out."""
        design, scales = self._design
        targets = self.steps.outcomes.copy()
        for own, level, outcome in zip(targets.T, self.levels, self.outcomes, strict=True):
            if outcome.late and _changes_per_level(outcome):
                own[self.steps.values[:, level + outcome.width - 1] > 0] = np.nan
        binary = [y.encoding.logits for y in self.outcomes]
        return regression.regress(design, targets, binary, self.weights).T / scales

    def transition(self) -> np.ndarray:
        """Fits the state's map. Outcomes and covariates are regressed, and the rest follows."""
        memory = self.memory
        design, scales = self._design
        states = len(self.kept)
        step = np.eye(states, len(scales))
        moving = np.flatnonzero(self.kept < memory.covariates.stop)[memory.treatments :]
        changes = self.steps.changes[:, self.kept[moving]]
        sets = changes[:, :, None] if len(moving) <= _OWN_PENALTIES else changes
        found = regression.linear(design, sets, self.steps.goes_on * self.weights)
        step[moving] += found.reshape(len(scales), -1).T / scales

        step[:, -1] += self.mean  # the rows now give the next values themselves
        planned, (constant,) = np.split(np.eye(len(scales))[states:], [-1])
        step[: memory.treatments] = planned[: memory.treatments]
        signals = np.vstack([planned, step[np.searchsorted(self.kept, memory.others)], constant])
        sums = step[states - memory.width :].reshape(len(memory.rates), *signals.shape)
        sums += (1 - memory.rates[:, None, None]) * (signals - sums)
        step[:, -1] -= self.mean
        return step

    def persistence(self, transition: np.ndarray) -> np.ndarray:
        """Finds, for each outcome, the one rate that best describes how a shock to it fades."""
        count = len(self.outcomes)
        shocks = np.zeros((count, self.steps.changes.shape[1]))
        for shock, level, outcome in zip(shocks, self.levels, self.outcomes, strict=True):
            shock[level : level + outcome.encoding.width] = 1
            shock[level + 1 : level + outcome.encoding.width] = _changes_per_level(outcome)
        unshocked = self.memory.after(None, np.zeros_like(shocks[:1]))
        sums = [self.memory.after(None, x[None]) - unshocked for x in shocks]
        states = np.hstack([shocks, sums])[:, self.kept]
        left = np.empty((_SHOCK_STEPS, count))
        for step in range(_SHOCK_STEPS):
            left[step] = states[np.arange(count), self.levels]
            states = states @ transition.T
        rates = (left[1:] * left[:-1]).sum(0) / np.square(left[:-1]).sum(0)
        rates = rates.clip(0, _PERSISTENCE_IF_LONG if self.memory.is_long else 1)
        return np.where([y.encoding.logits for y in self.outcomes], 0, rates)


def fit_linear(
    outcomes: tuple[Outcome, ...], memory: Memory, sizes: Sizes, batches: Iterable[Batch]
) -> Constants:
    """Fits the tensors of `linear_part`, and each outcome's persistence.

    Changes that are merely added up would drift away from the level in the state. So one more state
    for each such outcome holds how far its last reading was from the move of that level, and the
    next reading makes up for it. That also carries a change across steps without a measurement.
    """
    regressions = _Regressions(outcomes, memory, _steps(memory, batches))
    transition, driven = np.split(regressions.transition(), [len(regressions.kept)], 1)
    on_state, on_plan = np.split(regressions.readings(), [len(transition)], 1)
    transition = stable(transition)

    units = np.array([_changes_per_level(y) for y in outcomes])
    anchored = np.flatnonzero(units)[: sizes.linear // 2]
    levels = (units[:, None] * np.eye(len(transition))[regressions.levels])[anchored]
    count = min(sizes.linear - len(anchored), len(transition))
    outputs = np.vstack([on_state, levels])
    # The cell reads this state. Short units cannot show what a long run of one treatment does, so
    # there it should not lean on slow sums that the linear model itself has no use for.
    graded = not memory.is_long
    down, up = balanced_basis(transition, outputs, regressions.covariance(), count, graded)
    readings = np.hstack([on_state @ up, on_plan])
    step = np.hstack([stable(down @ transition @ up), down @ driven])
    corrections = levels @ up @ (step - np.eye(*step.shape)) - readings[anchored]

    rows = np.vstack([readings, step, corrections])
    whole = np.zeros((sizes.outcomes + sizes.linear, sizes.linear + sizes.treatments + 1))
    whole[: len(rows), :count] = rows[:, :count]
    whole[: len(rows), sizes.linear :] = rows[:, count:]
    whole[anchored, count + np.arange(len(anchored))] = 1
    start = np.zeros((sizes.linear, sizes.inputs + sizes.sums + 1))
    start[:count, regressions.kept] = down
    start[:count, -1] = -down @ regressions.mean
    found = start[:, :-1], start[:, -1], whole[:, :-1], whole[:, -1]
    named = dict(zip(linear_part(sizes).shapes, found, strict=True))
    named["persistence"] = regressions.persistence(transition)
    return {name: torch.tensor(x, dtype=torch.float32) for name, x in named.items()}
