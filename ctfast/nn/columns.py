"""Describes a table's columns as the engine knows them, and turns their values into inputs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ctfast.base import limits
from ctfast.base.errors import InputError
from ctfast.nn.config import Config
from ctfast.nn.encodings import Outcome
from ctfast.nn.features import Feature, Treatment


class _FeatureInputs:
    """Encodes many features at once, so that a single step takes few calls of NumPy."""

    def __init__(self, features: tuple[Feature, ...]) -> None:
        scales: Any = np.array([(x.centre, x.scale) for x in features]).reshape(-1, 2).T
        self._all = Feature("", False, None, *scales)
        self._levels = [(k, len(x.levels)) for k, x in enumerate(features) if x.levels is not None]
        # The numbers, the flags and the levels are computed side by side, and then put in order.
        count = len(features)
        order: list[int] = []
        following = 2 * count
        for k, x in enumerate(features):
            order += [k] if x.levels is None else range(following, following + len(x.levels))
            order += [count + k] if x.flagged else []
            following += len(x.levels or ())
        self._order = np.array(order, np.int64)

    def __call__(self, carried: np.ndarray, missing: np.ndarray) -> np.ndarray:
        """Takes [..., features]. Before its first measurement, a feature has only its flag."""
        numbers = np.where(np.isnan(carried), 0, self._all.compressed(carried))
        levels = (carried[..., k, None] == np.arange(count) for k, count in self._levels)
        return np.concatenate([numbers, missing, *levels], -1).take(self._order, -1)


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

    @cached_property
    def _covariate_inputs(self) -> _FeatureInputs:
        return _FeatureInputs(self.covariates)

    def static_inputs(self, values: np.ndarray) -> np.ndarray:
        return _FeatureInputs(self.static)(values, np.isnan(values))

    def step_inputs(
        self, before: np.ndarray, carried: np.ndarray, missing: np.ndarray, previous: np.ndarray
    ) -> list[np.ndarray]:
        """Gives the three streams' inputs, for one step or many. Columns are on the last axis.

        `before` holds the treatments just before the step. `carried` holds the outcomes and then
        the covariates, as last measured, and `missing` says which the step did not measure.
        `previous` holds the outcomes as they stood a step earlier.
        """
        count = len(self.outcomes)
        outcomes = [
            y.inputs(carried.T[k], previous.T[k], missing.T[k]) for k, y in enumerate(self.outcomes)
        ]
        covariates = self._covariate_inputs(carried[..., count:], missing[..., count:])
        return [self.treatment_inputs(before), np.concatenate(outcomes, -1), covariates]
