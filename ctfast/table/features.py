"""How a treatment, covariate or static column becomes inputs, as learned in training."""

from dataclasses import dataclass

import numpy as np

_BINS = 5  # quantile bins of a dose, for the classifier


def _one_hot(codes: np.ndarray, count: int) -> np.ndarray:
    return codes[..., None] == np.arange(count)


@dataclass(frozen=True)
class Treatment:
    """Binary (the levels "0" and "1"), categorical (other levels) or a dose (no levels)."""

    name: str
    levels: tuple[str, ...] = ()
    centre: float = 0.0
    scale: float = 1.0
    edges: tuple[float, ...] = ()  # a dose's bins; zero has one more, of its own

    @staticmethod
    def dose(name: str, values: np.ndarray) -> "Treatment":
        # Where "no dose" is an option it stays 0, which is also what the stream holds at step 0.
        centre = 0.0 if values.min() <= 0 <= values.max() else float(values.mean())
        given = values[values != 0]
        edges = np.unique(np.quantile(given, np.arange(1, _BINS) / _BINS, method="lower"))
        scale = float(np.sqrt(np.mean((given - centre) ** 2))) or 1.0
        return Treatment(name, (), centre, scale, tuple(edges[edges < given.max()].tolist()))

    @property
    def binary(self) -> bool:
        return self.levels == ("0", "1")

    @property
    def width(self) -> int:
        return 1 if self.binary or not self.levels else len(self.levels)

    @property
    def logits(self) -> int:
        return self.width if self.levels else len(self.edges) + 2

    def inputs(self, values: np.ndarray) -> np.ndarray:
        if self.width > 1:
            return _one_hot(values, self.width)
        return ((values - self.centre) / self.scale)[..., None]

    def labels(self, values: np.ndarray) -> np.ndarray:
        return (
            values
            if self.levels
            else np.where(values == 0, 0, 1 + np.searchsorted(self.edges, values))
        )


@dataclass(frozen=True)
class Feature:
    """A covariate or static column: one input for each level, or one number, and perhaps a flag."""

    name: str
    flagged: bool  # a column that training always had gets no flag, whose weight would be untrained
    levels: tuple[str, ...] | None = None
    centre: float = 0.0
    scale: float = 1.0

    @staticmethod
    def number(name: str, values: np.ndarray, *, static: bool) -> "Feature":
        """Scales by quantiles, which one wild value cannot move."""
        measured = values[~np.isnan(values)]
        median = float(np.median(measured))
        distance = np.abs(measured - median)
        spread = np.quantile(distance, 0.9, method="lower") / 1.645  # a normal's standard deviation
        if spread == 0 and distance.any():
            spread = np.quantile(distance[distance > 0], 0.5, method="lower")
        scale = float(spread) or abs(median) or 1.0
        # A missing static value is the training mean, so that is where its input is 0.
        centre = (
            float(measured.clip(median - 10 * scale, median + 10 * scale).mean())
            if static
            else median
        )
        return Feature(name, len(measured) < len(values), None, centre, scale)

    @property
    def width(self) -> int:
        return (1 if self.levels is None else len(self.levels)) + self.flagged

    def write(self, out: np.ndarray, values: np.ndarray, carried: np.ndarray) -> None:
        """Fills [steps, width]. Before the first measurement all but the flag is 0."""
        if self.levels is None:
            # Nearly linear within three standard deviations, logarithmic beyond, and bounded.
            z = (carried - self.centre) / (3 * self.scale)
            out[:, 0] = np.nan_to_num(3 * np.arcsinh(z.clip(-10, 10).astype(np.float32)))
        else:
            out[:, : len(self.levels)] = _one_hot(carried, len(self.levels))
        if self.flagged:
            out[:, -1] = np.isnan(values)
