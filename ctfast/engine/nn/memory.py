"""Keeps fading sums, which hold a unit's whole past in a few numbers that no context cuts off.

A fading sum at the rate r is s(t) = r s(t - 1) + (1 - r) x(t), and is 0 before a unit's first step.
There is one for each rate and each signal x. The signals are the treatments, the outcomes' levels,
the covariates if they are few, and a constant, whose sums tell the time since the unit began.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from ctfast.engine.nn.batches import EncodedUnits, ranges
from ctfast.engine.nn.columns import FARTHEST, Columns, decompressed
from ctfast.engine.nn.config import Config
from ctfast.engine.nn.encodings import Array, clipped, first_inputs, library_of

_SLOWEST = 512  # steps: the longest time constant
_LONG = 128  # the longest time constant of units of 256 steps
_CURVES = 2, 8  # how steeply each rises
_BLOCK = 4096  # rows whose signals are computed together, so that they stay in cache
_MOST_SUMS = 256  # a table with many signals gets fewer rates
_COVARIATE_SUMS = 128  # the covariates are signals only if they add no more sums than this


def slowest_for(longest: int) -> int:
    """Gives the longest time constant that units of up to that many steps can show."""
    return min(1 << max((longest // 2).bit_length() - 1, 1), _SLOWEST)


def straightened(covariates: Array) -> Array:
    """Undoes the covariates' compression, or a linear effect would look curved."""
    return clipped(decompressed(covariates), FARTHEST)


@dataclass(frozen=True, eq=False)
class Memory:
    """Says which sums a model keeps. They lie rate by rate, and within a rate signal by signal."""

    treatments: int  # how many of a step's inputs are treatments; they come first
    dosed: list[int]  # those that are doses
    covariates: slice
    others: list[int]  # the further inputs that are signals
    slowest: int  # the longest time constant, or 0 without sums
    rates: np.ndarray

    @property
    def is_long(self) -> bool:
        """Tells whether the model was fitted to long units, where effects may take many steps."""
        return self.slowest >= _LONG

    @property
    def doses(self) -> list[int]:
        """Lists the inputs that have curves."""
        return self.dosed if self.slowest else []

    @property
    def plan_width(self) -> int:
        """Counts the treatments' inputs together with the doses' curves."""
        return self.treatments + len(_CURVES) * len(self.doses)

    @property
    def signal_count(self) -> int:
        return self.plan_width + len(self.others) + 1

    @cached_property
    def width(self) -> int:
        """Counts the fading sums."""
        return len(self.rates) * self.signal_count

    def with_curves(self, treatments: Array) -> Array:
        """Adds concave functions of the doses to [..., treatments] inputs, so that a model that is
        linear in all can let a dose's effect level off. They are 0 where the dose's input is."""
        if not self.doses:
            return treatments
        library = library_of(treatments)
        doses = treatments[..., self.doses].clip(0, None)
        curves = [1 - library.exp(-steepness * doses) for steepness in _CURVES]
        return library.concat([treatments, *curves], axis=-1)

    def straighten(self, inputs: Array) -> Array:
        """Straightens the covariates among [..., width] inputs, in place."""
        inputs[..., self.covariates] = straightened(inputs[..., self.covariates])
        return inputs

    def signals(self, inputs: Array) -> Array:
        """Picks the signals from [..., width] inputs, in the order of EncodedUnits.inputs."""
        library = library_of(inputs)
        outcomes = [k for k in self.others if k < self.covariates.start]
        covariates = straightened(inputs[..., self.others[len(outcomes) :]])
        treatments = self.with_curves(inputs[..., : self.treatments])
        constant = library.ones_like(inputs[..., :1])
        return library.concat([treatments, inputs[..., outcomes], covariates, constant], axis=-1)

    def at(self, encoded: EncodedUnits, rows: np.ndarray | slice) -> np.ndarray:
        """Gives the sums at some rows of the encoded units, as float32 [rows, width]."""
        wanted = np.arange(len(encoded.streams[0]))[rows]
        sums = np.empty((len(wanted), self.width), np.float32)
        if not sums.size:
            return sums
        from scipy.linalg.lapack import dtbtrs  # slow to import, and a server never needs it

        units = np.unique(np.searchsorted(encoded.starts, wanted, side="right") - 1)
        read = ranges(encoded.starts[units], encoded.lengths[units])  # no other unit matters
        total = len(read)
        if not isinstance(rows, slice):
            rows = np.searchsorted(read, wanted)
        needed = np.cumsum([0, *(x.shape[1] for x in encoded.streams[:-1])]) <= max(self.others)
        signals = np.empty((total, self.signal_count), np.float32, order="F")
        for block in (slice(begin, begin + _BLOCK) for begin in range(0, total, _BLOCK)):
            inputs = np.hstack([x.take(read[block], 0) for x in encoded.streams[: needed.sum()]])
            signals[block] = self.signals(inputs)
        solved = np.empty(signals.shape, order="F")  # fresh memory for each rate would be slow
        # The recurrence is a bidiagonal system, with a 0 below the diagonal where a unit ends.
        band = np.ones((2, total), order="F")
        for rate, own in zip(self.rates, np.split(sums, len(self.rates), 1), strict=True):
            band[1] = -rate
            band[1, encoded.lengths[units].cumsum() - 1] = 0
            solved[:] = signals
            own[:] = (1 - rate) * dtbtrs(band, solved, "L", "N", "U", overwrite_b=True)[0][rows]
        return sums

    def after(self, sums: np.ndarray | None, inputs: np.ndarray) -> np.ndarray:
        """Gives one unit's float64 sums after [steps, width] more inputs. A new unit has None."""
        if not self.width:
            return np.empty(0)
        rates = self.rates[:, None]
        signals = self.signals(inputs)
        before = 0 if sums is None else sums.reshape(len(rates), -1)
        shares = (1 - rates) * rates ** np.arange(len(inputs))[::-1]
        return (rates ** len(inputs) * before + shares @ signals).ravel()

    def at_last(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """Gives the sums at each last step of [units, steps, width], differentiably."""
        ages = lengths[:, None, None] - 1 - torch.arange(inputs.shape[1], device=inputs.device)
        rates = torch.as_tensor(self.rates, device=inputs.device)[:, None]
        shares = ((1 - rates) * rates ** ages.clamp(min=0)).where(ages >= 0, 0)
        signals = self.signals(inputs.where(ages.mT >= 0, 0))
        return (shares @ signals.double()).flatten(1).to(inputs.dtype)


@lru_cache(maxsize=64)
def memory_of(columns: Columns, config: Config) -> Memory:
    """Chooses the sums. Time constants double up to `config.memory`; without it there are none."""
    is_dose = [not x.levels for x in columns.treatments for _ in range(x.width)]
    doses = np.flatnonzero(is_dose).tolist()
    covariates = slice(config.treatments + config.outcomes, sum(config.widths))
    if config.memory is None:
        return Memory(config.treatments, doses, covariates, [], 0, np.empty(0))
    others = [config.treatments + k for k in first_inputs(columns.outcomes)]
    count = max(config.memory.bit_length() - 1, 1)
    if count * len(columns.remembered) <= _COVARIATE_SUMS:
        others += [covariates.start + k for k in columns.remembered]
    signals = config.treatments + len(_CURVES) * len(doses) + len(others) + 1
    count = min(count, _MOST_SUMS // signals)
    constants = config.memory ** (np.arange(1, count + 1) / max(count, 1))
    return Memory(config.treatments, doses, covariates, others, config.memory, 1 - 1 / constants)
