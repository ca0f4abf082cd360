"""An ensemble's answers from some origins: by the paper's rollout, or as a mean over draws."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from tqdm.auto import tqdm

from ctfast.artifact.record import Fitted, Trained
from ctfast.backends.engine import Engine
from ctfast.backends.seam import Backend, Rollout
from ctfast.base import limits
from ctfast.base.errors import InputError, real, whole
from ctfast.base.hashing import absorb
from ctfast.checks.conformal import Calibration, uncalibrated, with_bounds
from ctfast.methods.gformula.futures import Futures, Step
from ctfast.methods.gformula.line import Lines
from ctfast.rollout.histories import Histories, Present
from ctfast.rollout.origins import Start, origins_in_chunks
from ctfast.table.plans import Courses
from ctfast.table.schema import Schema

_DRAWS = 100
Chunk = tuple[np.ndarray, list[Start], Present]  # some queries, and each network's start for them


def needs_sampling(what: str) -> InputError:
    return InputError(
        f'{what} needs a model fitted with method="g-computation", which simulates whole futures'
    )


def checked_interval(interval: float) -> float:
    if not real("interval", interval, 0, 1):
        raise InputError("interval must be above 0, such as 0.9")
    return float(interval)


@dataclass(frozen=True)
class Sampling:
    draws: int = 1  # for each network
    seed: int = 0
    interval: float | None = None  # with one, answers have bounds


@dataclass(frozen=True)
class Forecaster:
    schema: Schema
    engines: tuple[Engine, ...]
    calibration: Calibration  # of the paper's method

    @staticmethod
    def of(
        fitted: Fitted, networks: tuple[Trained, ...], backend: Backend, device: torch.device
    ) -> "Forecaster":
        engines = (
            Engine.of(
                fitted.config,
                backend,
                x.backbone.to(device),
                fitted.chain,
                x.classifier.to(device),
                None if x.lines is None else Lines(fitted.schema, x.lines.to(device)),
            )
            for x in networks
        )
        return Forecaster(
            fitted.schema, tuple(engines), fitted.calibration or uncalibrated(fitted.schema)
        )

    @cached_property
    def sampled(self) -> bool:
        return self.engines[0].joint is not None

    def sampling(self, draws: int | None, seed: int, interval: float | None = None) -> Sampling:
        """Checks the user's options."""
        interval = None if interval is None else checked_interval(interval)
        if not self.sampled:
            if draws is not None:
                raise needs_sampling("draws")
            return Sampling(interval=interval)
        needed = 1 if interval is None else int(np.ceil(2 / (1 - interval) - 1e-9)) - 1
        draws = whole(
            "draws", max(_DRAWS, 2 * needed) if draws is None else draws, needed, limits.DRAWS
        )
        return Sampling(-(-draws // len(self.engines)), whole("seed", seed, 0, 2**32 - 1), interval)

    def has_interval(self, horizon: int, interval: float) -> bool:
        return self.sampled or bool(np.less_equal(*self.calibration.ranks(horizon, interval)).all())

    def floats(self, horizon: int, futures: int) -> int:
        """In that many futures of one network."""
        if (floats := futures * horizon * self.engines[0].config.cached) * len(
            self.engines
        ) > limits.BRANCH_FLOATS:
            raise InputError(
                f"{futures * len(self.engines):,} futures of {horizon:,} steps from one origin "
                f"would pass the limit of {limits.BRANCH_FLOATS >> 28} GB; lower horizon, draws "
                "or beam"
            )
        return floats

    def room(self, queries: int, horizon: int, sampling: Sampling) -> np.ndarray:
        """For the answers to that many queries."""
        bounds = (3,) if sampling.interval else ()
        return np.empty((queries, horizon, len(self.schema.outcomes), *bounds))

    def chunks(
        self, histories: Histories, unit: np.ndarray, step: np.ndarray, floats: int, progress: bool
    ) -> Iterator[Chunk]:
        """`floats` is what the futures of one query take."""
        readers = (origins_in_chunks(x, histories.series, unit, step, floats) for x in self.engines)
        options = {"unit": "plan", "unit_scale": True, "delay": 1, "leave": False}
        with tqdm(total=len(unit), desc="rolling out", disable=not progress, **options) as bar:  # type: ignore[call-overload]
            for read in zip(*readers, strict=True):
                some = read[0][0]
                present = histories.present(unit[some], step[some], whole=self.sampled)
                yield some, [start for _, start in read], present
                bar.update(len(some))

    def futures(
        self, starts: list[Start], present: Present, horizon: int, sampling: Sampling
    ) -> Iterator[Futures]:
        """For each network. A query's draws lie side by side, and are the same under every plan."""
        query = np.repeat(np.arange(len(starts[0].row)), sampling.draws)
        for member, (engine, start) in enumerate(zip(self.engines, starts, strict=True)):
            mine = present[query]
            if present.keys is not None:
                draw = np.arange(sampling.draws, dtype=np.uint32) + member * sampling.draws
                keys = absorb(present.keys[:, None], sampling.seed, draw)
                mine = Present(mine.values, keys.ravel())
            yield Futures.at(self.schema, engine, start[query], mine, horizon - 1, sampling.draws)

    def simulate(
        self, starts: list[Start], present: Present, courses: Courses, sampling: Sampling
    ) -> Iterator[list[Step]]:
        """Each step of each network's futures."""
        queries, horizon, _ = courses.values.shape
        course, name = (
            np.repeat(np.arange(queries), sampling.draws),
            self.schema.roles.own_name("step"),
        )
        futures = list(self.futures(starts, present, horizon, sampling))
        for ahead in range(horizon):
            counter = {name: np.full(len(course), ahead + 1.0)}
            steps = [x.step(courses.at(ahead, course, x.present.values | counter)) for x in futures]
            yield steps
            if ahead + 1 < horizon:
                futures = [x.after(step) for x, step in zip(futures, steps, strict=True)]

    def answer(
        self, starts: list[Start], present: Present, courses: Courses, sampling: Sampling
    ) -> np.ndarray:
        """[queries, horizon, outcomes]; with an interval, [..., outcomes, 3]."""
        if not self.sampled:
            if courses.rules:
                raise needs_sampling("a rule, or the natural course,")
            means = self._rolled_out(starts, present, courses)
            if not sampling.interval:
                return means
            widths = self.calibration.widths(self.schema, means.shape[1], sampling.interval)
            return with_bounds(self.schema, means, widths)
        answers = []
        for steps in self.simulate(starts, present, courses, sampling):
            found = pooled([step.mean for step in steps], sampling).mean(1)
            if sampling.interval:
                # At these positions a further draw falls inside with just the stated probability.
                tails = (1 - sampling.interval) / 2, (1 + sampling.interval) / 2
                drawn = pooled([step.drawn for step in steps], sampling)
                found = np.stack([found, *np.quantile(drawn, tails, 1, method="weibull")], -1)
            answers.append(found)
        return np.stack(answers, 1)

    def _rolled_out(self, starts: list[Start], present: Present, courses: Courses) -> np.ndarray:
        schema = self.schema
        level = np.array([present.values[name] for name in schema.roles.outcomes]).T
        plans = schema.treatment_inputs(list(courses.values.transpose(2, 0, 1)))
        answers = [
            engine.roll_out(x.cache, Rollout(x.row, x.seen, x.phi, level, plans, schema.decode))
            for engine, x in zip(self.engines, starts, strict=True)
        ]
        return answers[0] if len(answers) == 1 else np.mean(answers, 0)

    @torch.inference_mode()
    def forecast(
        self,
        histories: Histories,
        unit: np.ndarray,
        step: np.ndarray,
        horizon: int,
        courses: Callable[[np.ndarray], Courses],
        sampling: Sampling,
        progress: bool = False,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """From each (unit, step). Yields some queries' indices and answers."""
        floats = self.floats(horizon, sampling.draws)
        for some, starts, present in self.chunks(histories, unit, step, floats, progress):
            yield some, self.answer(starts, present, courses(some), sampling)


def pooled(values: list[np.ndarray], sampling: Sampling) -> np.ndarray:
    """From each network's [futures, ...] to [queries, all draws, ...]."""
    return np.concatenate([x.reshape(-1, sampling.draws, *x.shape[1:]) for x in values], 1)
