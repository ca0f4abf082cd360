"""Rolls out an ensemble, and turns its answers into means, conformal intervals and risks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ctfast.base import limits
from ctfast.base.errors import InputError, real, whole
from ctfast.engine.backends.first_use import verify
from ctfast.engine.backends.interface import Backend, Runner
from ctfast.engine.methods import Ability, Method, Sampling, require
from ctfast.engine.methods.protocol import Across, Answers, Predictor, Trained
from ctfast.engine.methods.trials import rollout_trial
from ctfast.engine.nn.columns import Columns
from ctfast.engine.nn.config import layout_of
from ctfast.engine.nn.regimes import Regimes
from ctfast.engine.prefill import Chunk, Source

POINTS = 401  # quantiles kept of each set of errors
_DRAWS = 100


def error_scales(columns: Columns, answers: np.ndarray) -> np.ndarray:
    """Gives what the error of each answer is proportional to."""
    scales = [y.encoding.error_scale(answers[..., k]) for k, y in enumerate(columns.outcomes)]
    return np.stack(scales, -1)


@dataclass(frozen=True)
class Calibration:
    quantiles: np.ndarray  # [horizon, outcomes, POINTS]: of the scaled absolute errors
    counts: np.ndarray  # [horizon, outcomes]

    def ranks(self, horizon: int, interval: float) -> tuple[np.ndarray, np.ndarray]:
        """Gives the rank of the error that bounds a new one with that chance, and the counts."""
        counts = np.pad(self.counts, ((0, max(horizon - len(self.counts), 0)), (0, 0)))[:horizon]
        return np.ceil((counts + 1) * interval - 1e-9).clip(1), counts

    def too_few(self, columns: Columns, horizon: int, interval: float) -> np.ndarray:
        """Marks the [horizon, outcomes] with too few errors. A 0/1 outcome needs none."""
        return np.greater(*self.ranks(horizon, interval)) & np.equal(columns.outcome_groups, 0)

    def with_bounds(self, columns: Columns, answers: np.ndarray, interval: float) -> np.ndarray:
        """Adds a last axis to [queries, horizon, outcomes]: the answer, then its two bounds."""
        horizon = answers.shape[1]
        rank, counts = self.ranks(horizon, interval)
        if (few := self.too_few(columns, horizon, interval)).any():
            step, k = np.argwhere(few)[0]
            raise InputError(
                f"the model has {counts[step, k]} held-out errors of {columns.outcome_names[k]!r} "
                f"at step {step + 1}, too few for a {interval:g} interval; lower horizon, or "
                "calibrate it on units that training did not see (model.calibrate, --calibrate)"
            )
        point = np.ceil((rank - 1) / np.maximum(counts - 1, 1) * (POINTS - 1)).astype(int)
        quantiles = self.quantiles[:horizon]
        if len(quantiles) < horizon:  # so all the outcomes are 0 or 1
            quantiles = np.zeros((*rank.shape, POINTS))
        widths = np.take_along_axis(quantiles, point.clip(max=POINTS - 1)[..., None], -1)[..., 0]
        margin = widths * error_scales(columns, answers)
        lowest = [0 if y.nonnegative else -np.inf for y in columns.outcomes]
        ends = (np.maximum(answers + sign * margin, lowest) for sign in (-1, 1))
        return np.stack([answers, *ends], -1)


def exclusive(hazards: np.ndarray) -> np.ndarray:
    """Holds the sum of [..., events] hazards to 1, since each has a logit of its own."""
    return hazards / np.maximum(hazards.sum(-1, keepdims=True), 1)


def risks_of(hazards: np.ndarray, before: np.ndarray | None = None) -> np.ndarray:
    """Gives the chance of each event by each step, from the hazards among those still at risk. Both
    are [..., steps, events]. `before` holds any risks before the first step, [..., 1, events]."""
    hazards = exclusive(hazards)
    if before is None:
        before = np.zeros_like(hazards[..., :1, :])
    ending = np.concatenate([before, hazards[..., :-1, :]], -2).sum(-1, keepdims=True)
    at_risk = np.cumprod((1 - ending).clip(0), -2)
    return before + np.cumsum(at_risk * hazards, -2)


def tensor_risks(hazards: Tensor) -> Tensor:
    """Does what risks_of does, a step at a time, since ONNX Runtime has no cumulative product."""
    hazards = hazards / hazards.sum(-1, keepdim=True).clamp(min=1)
    risks = [hazards[..., 0, :]]
    for step in hazards.unbind(-2)[1:]:
        risks.append(risks[-1] + (1 - risks[-1].sum(-1, keepdim=True)).clamp(min=0) * step)
    return torch.stack(risks, -2)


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
    """Runs some networks of one model on a backend, with the options of a question."""

    method: Method
    runners: list[Runner]
    predictors: list[Predictor]
    calibration: Calibration
    draws: bool  # whether the method draws its answers
    sampling: Sampling = field(default_factory=Sampling)

    @staticmethod
    def of(
        method: Method, networks: Sequence[Trained], backend: Backend, device: torch.device
    ) -> "Ensemble":
        verify(backend, device, rollout_trial(method, networks[0]), show=None)
        split = layout_of(method.config).split
        runners = [Runner(method.config, backend, *split(x.backbone.to(device))) for x in networks]
        predictors = [method.predictor(runners[k], x, k) for k, x in enumerate(networks)]
        shape = 0, len(method.columns.outcomes)
        no_errors = Calibration(np.zeros((*shape, POINTS), np.float32), np.zeros(shape, np.int64))
        return Ensemble(method, runners, predictors, no_errors, Ability.DRAWS in method.abilities)

    def members(self) -> list["Ensemble"]:
        """Gives each network as an ensemble of its own."""
        pairs = zip(self.runners, self.predictors, strict=True)
        return [replace(self, runners=[runner], predictors=[own]) for runner, own in pairs]

    def asked(
        self,
        draws: int | None,
        seed: int,
        interval: float | None = None,
        hazards: bool = False,
        progress: bool = False,
    ) -> "Ensemble":
        """Checks the user's options, and gives the ensemble that answers with them."""
        interval = None if interval is None else checked_interval(interval)
        if draws is not None:
            require(self.method, Ability.DRAWS, "draws")
        each = 1
        if self.draws:
            needed = 1 if interval is None else int(np.ceil(2 / (1 - interval) - 1e-9)) - 1
            draws = max(_DRAWS, 2 * needed) if draws is None else draws
            each = -(-whole("draws", draws, needed, limits.DRAWS) // len(self.runners))
            seed = whole("seed", seed, 0, 2**32 - 1)
        sampling = Sampling(each, seed, interval, hazards, progress)
        # Not by `replace`, which would cost a serving state's prediction microseconds.
        return Ensemble(
            self.method, self.runners, self.predictors, self.calibration, self.draws, sampling
        )

    def has_interval(self, horizon: int, interval: float) -> bool:
        """Tells whether some outcomes are not 0/1, and each of those can have that interval."""
        columns = self.method.columns
        if all(columns.outcome_groups):
            return False
        return self.draws or not self.calibration.too_few(columns, horizon, interval).any()

    def chunks(
        self, source: Source, unit: np.ndarray, step: np.ndarray, horizon: int, forks: int = 1
    ) -> Iterator[Chunk]:
        """Cuts the (unit, step) queries into chunks, with room for that many forks of each."""
        futures = forks * self.sampling.draws
        floats = futures * horizon * self.method.step_floats
        if floats * len(self.runners) > limits.BRANCH_FLOATS:
            raise InputError(
                f"{futures * len(self.runners):,} futures of {horizon:,} steps from one origin "
                f"would pass the limit of {limits.BRANCH_FLOATS >> 28} GB; lower horizon, draws "
                "or beam"
            )
        every_column = self.draws or Ability.RULES in self.method.abilities
        chunks = source.chunks(self.runners, unit, step, floats, every_column)
        return _with_progress(chunks, len(unit)) if self.sampling.progress else chunks

    def follow(self, chunk: Chunk, regimes: Regimes) -> list[Answers]:
        """Gives each network's answers under the regimes."""
        if regimes.rules:
            require(self.method, Ability.RULES, "a rule, or the natural course,")
        return [x.follow(chunk, regimes, self.sampling) for x in self.predictors]

    def answer(self, chunk: Chunk, regimes: Regimes) -> np.ndarray:
        """Gives the answers as [queries, horizon, outcomes], or with an interval as [..., outcomes,
        3]. An outcome that is 0 or 1 has NaN for its bounds."""
        return self.combined(self.follow(chunk, regimes))

    def across(self, regimes: Regimes) -> list[Across]:
        """Gives each network's way to answer these regimes from a summary of each origin, or none
        if the method needs more."""
        if regimes.rules or Ability.SUMMARY not in self.method.abilities:
            return []
        predictors: list[Any] = self.predictors
        return [x.across(regimes) for x in predictors]

    def combined(self, networks: list[Answers]) -> np.ndarray:
        """Turns each network's answers into the ensemble's, with any bounds and risks."""
        columns = self.method.columns
        sampling = self.sampling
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
