"""How a treatment, covariate or static column becomes inputs, as learned in training."""

from dataclasses import dataclass

import numpy as np

from ctfast.nn.encodings import Array, as_type, clipped, library_of
from ctfast.nn.grid import few_values, on_grid, tick_of

BEND = 3  # standard deviations; compression is nearly linear within them
_BINS = 5  # quantile bins of a dose, for the classifier
LARGEST = 10  # of a number, in bends, before it is compressed


def one_hot(codes: Array, count: int) -> Array:
    return codes[..., None] == library_of(codes).arange(count, device=codes.device)


def _lower_quantile(values: np.ndarray, share: float) -> float:
    """NumPy vectorises the selection of one rank, but not np.quantile."""
    rank = int(share * (len(values) - 1))
    return float(np.partition(values, rank)[rank])


@dataclass(frozen=True)
class Treatment:
    """Binary (the levels "0" and "1"), categorical (other levels) or a dose (no levels)."""

    name: str
    levels: tuple[str, ...] = ()
    centre: float = 0.0
    scale: float = 1.0
    edges: tuple[float, ...] = ()  # a dose's bins; zero has one more, of its own
    values: tuple[float, ...] = ()  # the doses in training, if they were few
    given: tuple[float, ...] = ()  # the lowest and highest of them but for 0
    skipped: bool = False  # whether 0 was among them
    spellings: tuple[str, ...] = ()  # of the levels

    @staticmethod
    def dose(name: str, values: np.ndarray) -> "Treatment":
        # Where "no dose" is an option it stays 0, which is also what the stream holds at step 0.
        centre = 0.0 if values.min() <= 0 <= values.max() else float(values.mean())
        given = values[values != 0]
        edges = np.unique(np.quantile(given, np.arange(1, _BINS) / _BINS, method="lower"))
        scale = float(np.sqrt(np.mean((given - centre) ** 2))) or 1.0
        bins = tuple(edges[edges < given.max()].tolist())
        span = float(given.min()), float(given.max())
        skipped = len(given) < len(values)
        return Treatment(name, (), centre, scale, bins, few_values(values), span, skipped)

    @property
    def binary(self) -> bool:
        return self.levels == ("0", "1")

    @property
    def width(self) -> int:
        return 1 if self.binary or not self.levels else len(self.levels)

    @property
    def logits(self) -> int:
        return self.width if self.levels else len(self.edges) + 2

    @property
    def classes(self) -> int:
        return max(self.logits, 2)

    def inputs(self, values: Array) -> Array:
        if self.width > 1:
            return one_hot(values, self.width)
        return (values if self.levels else (values - self.centre) / self.scale)[..., None]

    def spelled(self, values: np.ndarray) -> np.ndarray:
        """In the user's terms."""
        if not self.levels:
            return values
        codes = values.astype(np.int64)
        return codes if self.binary else np.array(self.spellings or self.levels, object)[codes]

    def class_names(self) -> list[str]:
        if self.levels:
            return list(self.spellings or self.levels)
        highest = f"above {self.edges[-1]:.3g}" if self.edges else "not 0"
        return ["0", *(f"up to {edge:.3g}" for edge in self.edges), highest]

    def labels(self, values: np.ndarray) -> np.ndarray:
        if self.levels:
            return values
        return np.where(values == 0, 0, 1 + np.searchsorted(self.edges, values))

    def never_given(self, values: np.ndarray) -> np.ndarray:
        """Doses outside the range in training or, where it had only a few, far from all of them."""
        if not self.given:
            return np.zeros(values.shape, bool)
        low, high = self.given
        slack = 0.05 * (high - low) + 1e-6 * abs(high)  # a held-out unit's dose may be just outside
        closest = on_grid(values, self.values, 0) if self.values else values.clip(low, high)
        return np.where(values == 0, not self.skipped, np.abs(values - closest) > slack)


@dataclass(frozen=True)
class Feature:
    """A covariate or static column: one input for each level, or one number, and perhaps a flag."""

    name: str
    flagged: bool  # a column that training always had gets no flag, whose weight would be untrained
    levels: tuple[str, ...] | None = None
    centre: float = 0.0
    scale: float = 1.0
    values: tuple[float, ...] = ()  # the numbers in training, if they were few
    tick: int = 0  # of their grid
    spellings: tuple[str, ...] = ()  # of the levels

    @staticmethod
    def number(name: str, values: np.ndarray, *, static: bool) -> "Feature":
        """Scales by quantiles, which one wild value cannot move."""
        measured = values[~np.isnan(values)]
        ordered = np.sort(measured)  # several times faster than np.median
        last = len(measured) - 1
        median = float(ordered[last // 2] + ordered[(last + 1) // 2]) / 2
        distance = np.abs(measured - median)
        deviation = _lower_quantile(distance, 0.9) / 1.645  # a normal's standard deviation
        if deviation == 0 and distance.any():
            deviation = _lower_quantile(distance[distance > 0], 0.5)
        scale = float(deviation) or abs(median) or 1.0
        centre = median
        if static:  # a missing value is the training mean, so that is where its input is 0
            centre = float(measured.clip(median - 10 * scale, median + 10 * scale).mean())
        grid = few_values(measured), tick_of(measured, scale)
        return Feature(name, len(measured) < len(values), None, centre, scale, *grid)

    @property
    def width(self) -> int:
        return (1 if self.levels is None else len(self.levels)) + self.flagged

    def compressed(self, values: Array) -> Array:
        """Logarithmic beyond the bend, and bounded."""
        z = (values - self.centre) / (BEND * self.scale)
        return BEND * library_of(values).asinh(as_type(clipped(z, LARGEST), "float32"))

    def expanded(self, inputs: Array) -> Array:
        z = as_type(clipped(inputs / BEND, float(np.arcsinh(LARGEST))), "float64")
        return self.centre + BEND * self.scale * library_of(inputs).sinh(z)


def decompressed(inputs: Array) -> Array:
    """Turns a feature's inputs into standard deviations, in which a straight line is straight."""
    return BEND * library_of(inputs).sinh(inputs / BEND)
