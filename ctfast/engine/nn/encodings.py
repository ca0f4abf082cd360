"""Says how an outcome enters the network, and how a prediction leaves it.

An encoding says what the head's result is measured from, and in what unit, given the outcome's last
level. Training targets and rollouts both follow from that. Arrays are float64, and a level of NaN
means that the outcome has not been measured yet. A simulated score or count is put on its grid.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch

# Tensors on a GPU, and otherwise NumPy arrays, whose small operations are several times faster.
Array: TypeAlias = Any
BOUND = 30.0  # of an input, in standard deviations; keeps an outlier finite in float32
FEW = 8  # a column with no more values than this is simulated as taking only those
PARTS = 1000  # a tick is counted in thousandths, so that its multiples equal written decimals
_FINEST = 0.05  # of the column's scale; on a finer grid, no value has over 2% of the draws


def library_of(x: Array) -> Any:
    return torch if isinstance(x, torch.Tensor) else np


def clipped(x: Array, bound: float) -> Array:
    """Holds x within ±bound. On a few numbers, NumPy's own `clip` takes twice as long."""
    if isinstance(x, torch.Tensor):
        return x.clip(-bound, bound)
    return np.minimum(np.maximum(x, -bound), bound)


def as_type(x: Array, name: str) -> Array:
    """Casts an array to the type of that name. A tensor keeps its gradient."""
    return x.to(getattr(torch, name)) if isinstance(x, torch.Tensor) else np.asarray(x, name)


def first_inputs(columns: tuple) -> list[int]:
    """Tells where each column's inputs begin in its stream."""
    return np.cumsum([0, *(x.width for x in columns)])[:-1].tolist()


def one_hot(codes: Array, count: int) -> Array:
    return codes[..., None] == library_of(codes).arange(count, device=codes.device)


def _joined(parts: list[Array]) -> Array:
    """Joins arrays along the last axis."""
    return parts[0] if len(parts) == 1 else library_of(parts[0]).concat(parts, axis=-1)


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values)))) if len(values) else 0.0


@dataclass(frozen=True)
class Level:
    """Reads and predicts the z-scored level, as the paper does."""

    name: ClassVar[str] = "level"
    width: ClassVar[int] = 1
    logits: ClassVar[int] = 0  # the head's result is a number, scored by squared error
    mean: float
    deviation: float

    @classmethod
    def learn(cls, values: np.ndarray, before: np.ndarray, after: np.ndarray) -> "Level":
        """Learns from the measured values, and the pairs of a level and the next measurement."""
        mean = float(values.mean())
        return Level(mean, _root_mean_square(values - mean) or abs(mean) or 1.0)

    def frame(self, level: Array) -> tuple[Array, Array]:
        """Gives the base and the unit: next level = base + unit * prediction."""
        return self.mean, self.deviation

    def inputs(self, level: Array, previous: Array) -> list[Array]:
        return [(level - self.mean) / self.deviation]

    def target(self, following: Array, level: Array) -> Array:
        base, unit = self.frame(level)
        return (following - base) / unit

    def decode(self, prediction: Array, level: Array) -> Array:
        base, unit = self.frame(level)
        return base + unit * prediction

    def error_scale(self, level: np.ndarray) -> np.ndarray:
        """Gives what the error of a predicted level is proportional to."""
        return np.full_like(level, self.deviation)


@dataclass(frozen=True)
class Binary(Level):
    """Predicts the probability of a 1, as a logit."""

    name: ClassVar[str] = "binary"
    logits: ClassVar[int] = 1
    final: bool  # nothing ever followed a 1, so a rollout goes on as if there had been none
    logit: float = 0.0  # of the share of ones in training, which is where a head starts

    @classmethod
    def learn(cls, values: np.ndarray, before: np.ndarray, after: np.ndarray) -> "Binary":
        ones = values.sum()
        logit = float(np.log((ones + 0.5) / (len(values) - ones + 0.5)))
        return Binary(0.5, 0.5, not before.any(), logit)

    def inputs(self, level: Array, previous: Array) -> list[Array]:
        if self.final:  # a 1 is read as a 0, and NaN stays
            level = library_of(level).where(level == level, 0.0, level)
        return super().inputs(level, previous)

    def target(self, following: Array, level: Array) -> Array:
        return following

    def decode(self, prediction: Array, level: Array) -> Array:
        return (1 + library_of(prediction).tanh(prediction / 2)) / 2


@dataclass(frozen=True)
class Change(Level):
    """Predicts the change, from the level and the last change."""

    name: ClassVar[str] = "change"
    width: ClassVar[int] = 2
    usual_change: float

    @classmethod
    def learn(cls, values: np.ndarray, before: np.ndarray, after: np.ndarray) -> "Change":
        level = Level.learn(values, before, after)
        usual = _root_mean_square(after - before) or level.deviation
        return Change(level.mean, level.deviation, usual)

    def unit(self, level: Array) -> Array:
        return library_of(level).full_like(level, self.usual_change)

    def frame(self, level: Array) -> tuple[Array, Array]:
        where = library_of(level).where
        known = level == level
        return where(known, level, self.mean), where(known, self.unit(level), self.deviation)

    def inputs(self, level: Array, previous: Array) -> list[Array]:
        return [(level - self.mean) / self.deviation, (level - previous) / self.usual_change]


def _best_floor(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """Finds the floor under which changes look most like N(0, (|level| + floor)²), and how many
    nats a step that gains over changes of one size."""
    some = slice(None, None, len(before) // 200_000 + 1)
    change = after[some] - before[some]
    size = np.abs(before[some])
    if not change.any() or not size.any():
        return 1.0, 0.0
    floors = size.mean() * 10.0 ** np.arange(-5, 1.1, 0.5)
    units = (size + floor for floor in floors)
    costs = [np.log(_root_mean_square(change / unit)) + np.log(unit).mean() for unit in units]
    return float(floors[np.argmin(costs)]), float(np.log(_root_mean_square(change)) - min(costs))


@dataclass(frozen=True)
class Relative(Change):
    """Predicts the change as a share of the level, for outcomes that span orders of magnitude."""

    name: ClassVar[str] = "relative"
    floor: float  # added to the level, so that a change from 0 is finite
    log_mean: float
    log_deviation: float

    @classmethod
    def learn(cls, values: np.ndarray, before: np.ndarray, after: np.ndarray) -> "Relative":
        floor, _ = _best_floor(before, after)
        level, log = (Level.learn(x, before, after) for x in (values, np.arcsinh(values / floor)))
        usual = _root_mean_square((after - before) / (np.abs(before) + floor)) or 1.0
        return Relative(level.mean, level.deviation, usual, floor, log.mean, log.deviation)

    def unit(self, level: Array) -> Array:
        return (abs(level) + self.floor) * self.usual_change

    def error_scale(self, level: np.ndarray) -> np.ndarray:
        return self.unit(level)

    def inputs(self, level: Array, previous: Array) -> list[Array]:
        log = library_of(level).asinh(level / self.floor)
        change = (level - previous) / self.unit(previous)
        return [(log - self.log_mean) / self.log_deviation, change]


ENCODINGS: dict[str, type[Level]] = {kind.name: kind for kind in (Level, Change, Relative, Binary)}


def choose_encoding(values: np.ndarray, before: np.ndarray, after: np.ndarray) -> str:
    """Chooses "relative" if changes grow with the level, or else what leaves less to predict."""
    if not len(before) or _root_mean_square(after - before) >= values.std():
        return "level"
    # Half a nat is about what levels that span a factor of 50 gain; noise alone gains nothing.
    return "relative" if values.min() >= 0 and _best_floor(before, after)[1] > 0.5 else "change"


@dataclass(frozen=True)
class Outcome:
    """Describes an outcome column: its encoding, and what training saw of it."""

    name: str
    encoding: Level
    gaps: bool  # whether training had unmeasured steps, which then get a flag ...
    late: bool  # ... and steps before a unit's first measurement, which get another
    nonnegative: bool  # never below 0 in training, and so never predicted below 0
    values: tuple[float, ...] = ()  # in training, if they were few
    tick: int = 0  # of their grid
    negative: bool = False  # always below 0 in training

    @property
    def width(self) -> int:
        return self.encoding.width + self.gaps + self.late

    @property
    def final(self) -> bool:
        """Tells whether a 1 in this outcome ends a unit."""
        return isinstance(self.encoding, Binary) and self.encoding.final

    @property
    def usual(self) -> float:
        """Gives the head's result that knows nothing of the unit."""
        return self.encoding.logit if isinstance(self.encoding, Binary) else 0.0

    def inputs(self, level: Array, previous: Array, unmeasured: Array = None) -> Array:
        """Gives float32 [..., width]. Without `unmeasured`, each level counts as just measured."""
        library = library_of(level)
        columns = self.encoding.inputs(level, previous)
        if self.gaps:
            columns.append(library.zeros_like(level) if unmeasured is None else unmeasured)
        if self.late:
            columns.append(level != level)
        x = _joined([column[..., None] for column in columns])
        return as_type(clipped(library.where(x == x, x, 0), BOUND), "float32")

    def decode(self, prediction: Array, level: Array) -> Array:
        following = self.encoding.decode(as_type(prediction, "float64"), level)
        return following.clip(0, None) if self.nonnegative else following


def decode(outcomes: tuple[Outcome, ...], prediction: Array, level: Array) -> tuple[Array, Array]:
    """Turns the head's results and the last levels, each [futures, outcomes], into the next levels
    and the outcome stream's inputs for them."""
    levels = []
    inputs = []
    for k, outcome in enumerate(outcomes):
        following = outcome.decode(prediction[:, k], level[:, k])
        levels.append(following[:, None])
        inputs.append(outcome.inputs(following, level[:, k]))
    return _joined(levels), _joined(inputs)


def decode_from(
    outcomes: tuple[Outcome, ...], results: np.ndarray, origin: np.ndarray
) -> np.ndarray:
    """Decodes [futures, steps, outcomes] results into levels, given the levels at the origins."""
    levels = [y.decode(results[..., k], origin[:, k, None]) for k, y in enumerate(outcomes)]
    return np.stack(levels, -1)


def few_values(values: np.ndarray) -> tuple[float, ...]:
    few = len(np.unique(values[:1000])) <= FEW and len(found := np.unique(values)) <= FEW
    return tuple(found.tolist()) if few else ()


def tick_of(values: np.ndarray, scale: float) -> int:
    """Finds the largest step, in thousandths, that divides all values, or 0 if it is too fine."""
    some = values[:: len(values) // 10_000 + 1]
    parts = np.rint(some.clip(-1e12, 1e12) * PARTS)
    if not np.allclose(parts / PARTS, some, rtol=1e-7, atol=0):
        return 0
    tick = int(np.gcd.reduce(parts.astype(np.int64)))
    return tick if tick / PARTS > _FINEST * scale else 0


def _midpoints(values: tuple[float, ...]) -> np.ndarray:
    return np.add(values[1:], values[:-1]) / 2


def _beside(x: Array, numbers: Array) -> Array:
    """Puts the numbers in the library and on the device of x."""
    library = library_of(x)
    return library.asarray(numbers, dtype=library.float64, device=x.device)


def nearest(values: tuple[float, ...], x: Array) -> Array:
    """Gives, for each x, the index of the nearest of the rising `values`."""
    return library_of(x).searchsorted(_beside(x, _midpoints(values)), x)


def on_grid(x: Array, values: tuple[float, ...], tick: int) -> Array:
    if values:
        return _beside(x, values)[nearest(values, x)]
    return (x * PARTS / tick).round() * tick / PARTS if tick else x


def cell_of(x: np.ndarray, values: tuple[float, ...], tick: int) -> tuple[np.ndarray, ...]:
    """Gives the ends of the range that `on_grid` rounds to the same value as x. NaN stays NaN."""
    if values:
        edges = np.r_[-np.inf, _midpoints(values), np.inf]
        return tuple(np.where(np.isnan(x), x, edges[nearest(values, x) + end]) for end in (0, 1))
    return tuple(on_grid(x, (), tick) + half * tick / PARTS for half in (-0.5, 0.5))
