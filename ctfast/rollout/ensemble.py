"""A model's networks together: their options, their chunks, and the mean of their answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from tqdm.auto import tqdm

from ctfast.backends.engine import Engine
from ctfast.backends.seam import Backend
from ctfast.base import limits
from ctfast.base.errors import InputError, real, whole
from ctfast.methods import require
from ctfast.methods.protocol import Ability, Answers, Futures, Method, Predictor, Sampling, Trained
from ctfast.nn.layout import layout_of
from ctfast.nn.rules import Courses
from ctfast.prefill import Chunk, Source
from ctfast.rollout.calibration import Calibration, uncalibrated
from ctfast.rollout.risks import exclusive, risks_of

_DRAWS = 100


def checked_interval(interval: float) -> float:
    if not real("interval", interval, 0, 1):
        raise InputError("interval must be above 0, such as 0.9")
    return float(interval)


def _with_progress(chunks: Iterator[Chunk], total: int) -> Iterator[Chunk]:
    bar = tqdm(desc="rolling out", total=total, unit="plan", unit_scale=True, delay=1, leave=False)
    with bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk.which))


@dataclass(frozen=True)
class Ensemble:
    """Some networks of one model, on a backend."""

    method: Method
    engines: list[Engine]
    predictors: list[Predictor]
    calibration: Calibration
    draws: bool  # whether the method does

    @staticmethod
    def of(
        method: Method, networks: Sequence[Trained], backend: Backend, device: torch.device
    ) -> "Ensemble":
        split = layout_of(method.config).split
        engines = [Engine(method.config, backend, *split(x.backbone.to(device))) for x in networks]
        predictors = [
            method.predictor(engines[member], x.heads.to(device), x.constants, member)
            for member, x in enumerate(networks)
        ]
        draws = Ability.DRAWS in method.abilities
        return Ensemble(method, engines, predictors, uncalibrated(method.columns), draws)

    def members(self) -> list["Ensemble"]:
        """Each network alone."""
        pairs = zip(self.engines, self.predictors, strict=True)
        return [replace(self, engines=[engine], predictors=[own]) for engine, own in pairs]

    def sampling(
        self, draws: int | None, seed: int, interval: float | None = None, hazards: bool = False
    ) -> Sampling:
        """Checks the user's options."""
        interval = None if interval is None else checked_interval(interval)
        if draws is not None:
            require(self.method, Ability.DRAWS, "draws")
        if not self.draws:
            return Sampling(interval=interval, hazards=hazards)
        needed = 1 if interval is None else int(np.ceil(2 / (1 - interval) - 1e-9)) - 1
        draws = max(_DRAWS, 2 * needed) if draws is None else draws
        each = -(-whole("draws", draws, needed, limits.DRAWS) // len(self.engines))
        return Sampling(each, whole("seed", seed, 0, 2**32 - 1), interval, hazards)

    def has_interval(self, horizon: int, interval: float) -> bool:
        """Whether there are outcomes other than 0/1 ones, and each can be given that interval."""
        columns = self.method.columns
        if all(columns.outcome_groups):
            return False
        return self.draws or not self.calibration.too_few(columns, horizon, interval).any()

    def chunks(
        self,
        source: Source,
        unit: np.ndarray,
        step: np.ndarray,
        horizon: int,
        futures: int,
        progress: bool,
    ) -> Iterator[Chunk]:
        """Of the (unit, step) queries, when each has that many futures for each network."""
        floats = futures * horizon * self.method.step_floats
        if floats * len(self.engines) > limits.BRANCH_FLOATS:
            raise InputError(
                f"{futures * len(self.engines):,} futures of {horizon:,} steps from one origin "
                f"would pass the limit of {limits.BRANCH_FLOATS >> 28} GB; lower horizon, draws "
                "or beam"
            )
        every_column = self.draws or Ability.RULES in self.method.abilities
        chunks = source.chunks(self.engines, unit, step, floats, every_column)
        return _with_progress(chunks, len(unit)) if progress else chunks

    def futures(self, chunk: Chunk, room: int, sampling: Sampling) -> list[Futures]:
        """Each network's, at the chunk's origins."""
        pairs = zip(self.predictors, chunk.starts, strict=True)
        return [x.futures(start, chunk.snapshot, room, sampling) for x, start in pairs]

    def follow(self, chunk: Chunk, courses: Courses, sampling: Sampling) -> list[Answers]:
        """Each network's answers."""
        if courses.rules:
            require(self.method, Ability.RULES, "a rule, or the natural course,")
        pairs = zip(self.predictors, chunk.starts, strict=True)
        return [x.follow(start, chunk.snapshot, courses, sampling) for x, start in pairs]

    def answer(self, chunk: Chunk, courses: Courses, sampling: Sampling) -> np.ndarray:
        """[queries, horizon, outcomes]; with an interval, [..., outcomes, 3]. An outcome that is
        0 or 1 has NaN for its bounds."""
        columns = self.method.columns
        networks = self.follow(chunk, courses, sampling)
        means = [x.mean for x in networks]
        answers = means[0] if len(means) == 1 else np.mean(means, 0)
        if sampling.interval and self.draws:
            # At these positions a further draw falls inside with just the stated probability.
            tails = (1 - sampling.interval) / 2, (1 + sampling.interval) / 2
            drawn = np.concatenate([x.drawn for x in networks], 1)
            answers = np.stack([answers, *np.quantile(drawn, tails, 1, method="weibull")], -1)
        if sampling.interval and not self.draws:
            answers = self.calibration.with_bounds(columns, answers, sampling.interval)
        if sampling.interval and any(columns.outcome_groups):
            answers[:, :, np.flatnonzero(columns.outcome_groups), 1:] = np.nan
        if columns.events:
            answers = answers.astype(float)
            expected = answers[..., 0] if sampling.interval else answers
            events = expected[..., columns.event_columns]
            events[:] = exclusive(events) if sampling.hazards else risks_of(events)
        return answers
