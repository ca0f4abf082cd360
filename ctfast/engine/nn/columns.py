"""Describes a table's columns as the engine knows them, and turns their values into inputs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ctfast.base import limits
from ctfast.base.errors import InputError
from ctfast.engine.nn import encodings
from ctfast.engine.nn.config import Config
from ctfast.engine.nn.encodings import Array, Outcome, as_type, clipped, library_of, on_grid

KNEE = 3  # standard deviations; compression is nearly linear within them
_BINS = 5  # quantile bins of a dose, for the classifier
LARGEST = 10  # of a number, in multiples of KNEE, before it is compressed
FARTHEST = 6.0  # of a linear model's input, in standard deviations; an outlier pulls no harder


def _lower_quantile(values: np.ndarray, share: float) -> float:
    """NumPy vectorises the selection of one rank, but not np.quantile."""
    rank = int(share * (len(values) - 1))
    return float(np.partition(values, rank)[rank])


@dataclass(frozen=True)
class Treatment:
    """Describes a treatment: binary (levels "0" and "1"), categorical, or a dose (no levels)."""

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
        return Treatment(name, (), centre, scale, bins, encodings.few_values(values), span, skipped)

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
            return encodings.one_hot(values, self.width)
        return (values if self.levels else (values - self.centre) / self.scale)[..., None]

    def spelled(self, values: np.ndarray) -> np.ndarray:
        """Turns doses or level codes into the values that the user wrote."""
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
        """Marks doses outside the training range or, where it had only a few, far from them all."""
        if not self.given:
            return np.zeros(values.shape, bool)
        low, high = self.given
        slack = 0.05 * (high - low) + 1e-6 * abs(high)  # a held-out unit's dose may be just outside
        closest = on_grid(values, self.values, 0) if self.values else values.clip(low, high)
        return np.where(values == 0, not self.skipped, np.abs(values - closest) > slack)


@dataclass(frozen=True)
class Feature:
    """Describes a covariate or static column: an input for each level, or one, and maybe a flag."""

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
        """Describes a numeric column. It scales by quantiles, which one outlier cannot move."""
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
        grid = encodings.few_values(measured), encodings.tick_of(measured, scale)
        return Feature(name, len(measured) < len(values), None, centre, scale, *grid)

    @property
    def width(self) -> int:
        return (1 if self.levels is None else len(self.levels)) + self.flagged

    def compressed(self, values: Array) -> Array:
        """Turns values into bounded inputs, which are logarithmic beyond KNEE."""
        z = (values - self.centre) / (KNEE * self.scale)
        return KNEE * library_of(values).asinh(as_type(clipped(z, LARGEST), "float32"))

    def expanded(self, inputs: Array) -> Array:
        z = as_type(clipped(inputs / KNEE, float(np.arcsinh(LARGEST))), "float64")
        return self.centre + KNEE * self.scale * library_of(inputs).sinh(z)


def decompressed(inputs: Array) -> Array:
    """Turns a feature's inputs into standard deviations, in which a linear effect is linear."""
    return KNEE * library_of(inputs).sinh(inputs / KNEE)


def _feature_inputs(
    features: tuple[Feature, ...], carried: np.ndarray, missing: np.ndarray
) -> np.ndarray:
    """Encodes [rows, features]. Before its first measurement, a feature has only its flag."""
    inputs: list[np.ndarray] = []
    for x, values, flags in zip(features, carried.T, missing.T, strict=True):
        if x.levels is None:
            inputs.append(np.where(np.isnan(values), 0, x.compressed(values)))
        inputs += [values == code for code in range(len(x.levels or ()))]
        inputs += [flags] if x.flagged else []
    return np.array(inputs, np.float32).reshape(-1, len(carried)).T


@dataclass(frozen=True, eq=False)
class Columns:
    """Holds each column's encoding. The engine knows nothing else of a table."""

    treatments: tuple[Treatment, ...]
    outcomes: tuple[Outcome, ...]
    covariates: tuple[Feature, ...] = ()
    static: tuple[Feature, ...] = ()

    @property
    def events(self) -> tuple[str, ...]:
        """Names the last outcomes, if their hazards are to be answered as risks."""
        return ()

    @property
    def counter(self) -> str:
        """Gives the name by which a rule reads the number of the step."""
        return "step"

    @property
    def same_row(self) -> bool:
        """Tells whether the treatments before a unit's first step are known."""
        return False

    @cached_property
    def names(self) -> list[str]:
        """Lists all columns, in the order in which futures hold their values."""
        columns: tuple = self.treatments + self.outcomes + self.covariates + self.static
        return [column.name for column in columns]

    @cached_property
    def outcome_names(self) -> list[str]:
        return [outcome.name for outcome in self.outcomes]

    @cached_property
    def final(self) -> list[str]:
        """Names the outcomes that end a unit's rows, such as death."""
        return [y.name for y in self.outcomes if y.final]

    @property
    def event_columns(self) -> slice:
        return slice(len(self.outcomes) - len(self.events), None)

    @cached_property
    def outcome_groups(self) -> tuple[int, ...]:
        """Has a 1 for each outcome that is predicted as a logit, and a 0 for each number."""
        return tuple(outcome.encoding.logits for outcome in self.outcomes)

    @property
    def classes(self) -> tuple[int, ...]:
        """Counts each treatment's levels or dose bins."""
        return tuple(treatment.classes for treatment in self.treatments)

    @cached_property
    def remembered(self) -> list[int]:
        """Lists the covariate inputs that the chain sees again beside Φ: all but the flags."""
        kept = [k < f.width - f.flagged for f in self.covariates for k in range(f.width)]
        return np.flatnonzero(kept).tolist()

    @property
    def looking_back(self) -> tuple[list[int], list[int]]:
        """Lists the treatment and outcome inputs that tell of the step before."""
        treatments = 0 if self.same_row else sum(t.width for t in self.treatments)
        changes = [0 < k < y.encoding.width for y in self.outcomes for k in range(y.width)]
        return list(range(treatments)), np.flatnonzero(changes).tolist()

    def config(self, **sizes: Any) -> Config:
        if (classes := sum(self.classes)) > limits.TREATMENT_CLASSES:
            raise InputError(
                f"the treatments have {classes:,} levels and dose bins in all, and the limit is "
                f"{limits.TREATMENT_CLASSES:,}; merge rare levels"
            )
        return Config(
            treatments=sum(treatment.width for treatment in self.treatments),
            outcomes=sum(outcome.width for outcome in self.outcomes),
            covariates=sum(feature.width for feature in self.covariates),
            static=sum(feature.width for feature in self.static),
            targets=len(self.outcomes),
            treatment_groups=tuple(treatment.logits for treatment in self.treatments),
            **sizes,
        )

    def treatment_classes(self, values: np.ndarray) -> np.ndarray:
        """Turns [..., treatments] values into levels or dose bins, with -1 for NaN."""
        labels = [t.labels(values[..., k]) for k, t in enumerate(self.treatments)]
        return np.where(np.isnan(values), -1, np.stack(labels, -1)).astype(np.int16)

    @cached_property
    def _dose_scales(self) -> tuple[np.ndarray, ...] | None:
        """Gives the treatments' centres and scales, if each is a single input."""
        scales = np.array([(t.centre, t.scale) for t in self.treatments])
        return tuple(scales.T) if all(t.width == 1 for t in self.treatments) else None

    def treatment_inputs(self, values: np.ndarray) -> np.ndarray:
        """Turns [..., treatments] doses or level codes into the network's inputs."""
        if self._dose_scales is not None:
            centres, scales = self._dose_scales
            return ((values - centres) / scales).astype(np.float32, order="C")
        inputs = [treatment.inputs(values[..., k]) for k, treatment in enumerate(self.treatments)]
        return np.concatenate(inputs, -1, dtype=np.float32)

    def static_inputs(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(_feature_inputs(self.static, values, np.isnan(values)))

    def step_inputs(
        self, before: np.ndarray, carried: np.ndarray, missing: np.ndarray, previous: np.ndarray
    ) -> list[np.ndarray]:
        """Gives the three streams' inputs, from arrays of [steps, columns].

        `before` holds the treatments just before the step. `carried` holds the outcomes and then
        the covariates, as last measured, and `missing` says which the step did not measure.
        `previous` holds the outcomes as they stood a step earlier.
        """
        count = len(self.outcomes)
        outcomes = [
            y.inputs(carried.T[k], previous.T[k], missing.T[k]) for k, y in enumerate(self.outcomes)
        ]
        covariates = _feature_inputs(self.covariates, carried[:, count:], missing[:, count:])
        return [self.treatment_inputs(before), np.concatenate(outcomes, -1), covariates]
