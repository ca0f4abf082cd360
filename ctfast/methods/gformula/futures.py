"""G-computation's answers: means and quantiles over drawn futures."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.engine import Engine
from ctfast.backends.seam import Simulated, Simulation, Start
from ctfast.backends.simulation import Draws, Values, step_by_step
from ctfast.base.hashing import absorb
from ctfast.methods.protocol import Answers, Sampling
from ctfast.nn.columns import Columns
from ctfast.nn.joint import JointHead
from ctfast.nn.rules import Courses, TextRule
from ctfast.prefill import Snapshot


@dataclass(frozen=True)
class SampledFutures:
    """Futures that are each some draws. See protocol.Futures."""

    columns: Columns
    draws: Draws

    def _rows(self, index: np.ndarray) -> np.ndarray:
        return (index[:, None] * self.draws.count + np.arange(self.draws.count)).ravel()

    def _for_each_draw(self, x: np.ndarray) -> Tensor:
        return self.draws.tips.engine.tensor(x.repeat(self.draws.count, 0))

    def select(self, index: np.ndarray) -> "SampledFutures":
        return replace(self, draws=self.draws.select(self._rows(index)))

    def expected(self, index: np.ndarray, treatments: np.ndarray) -> np.ndarray:
        inputs = self._for_each_draw(self.columns.treatment_inputs(treatments))
        levels = self.draws.expected(self._rows(index), inputs)
        return levels.unflatten(0, (len(index), -1)).mean(1).cpu().numpy()

    def after(self, treatments: np.ndarray) -> "SampledFutures":
        step = self.draws.draw_step(self._for_each_draw(treatments.astype(float)))
        return replace(self, draws=self.draws.through(step))


@dataclass(frozen=True)
class Sampler:
    """See protocol.Predictor."""

    columns: Columns
    engine: Engine
    head: JointHead
    member: int

    def _origins(self, snapshot: Snapshot, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
        """Their values and their draws' keys. Those are the same under every plan."""
        assert snapshot.keys is not None
        draw = np.arange(sampling.draws, dtype=np.uint32) + self.member * sampling.draws
        keys = absorb(snapshot.keys[:, None], sampling.seed, draw)
        return np.ascontiguousarray(snapshot.matrix(self.head.columns.names), float), keys

    def futures(
        self, start: Start, snapshot: Snapshot, room: int, sampling: Sampling
    ) -> SampledFutures:
        origins = self._origins(snapshot, sampling)
        return SampledFutures(self.columns, Draws.at(self.engine, self.head, start, *origins, room))

    def _with_functions(self, simulation: Simulation, courses: Courses) -> Simulated:
        """A user's function is code, and so is called between the steps."""
        queries, count = simulation.keys.shape
        course = np.arange(queries).repeat(count)

        def planner(ahead: int, values: Values) -> Tensor:
            state = {name: x.cpu().numpy() for name, x in values.items()}
            return torch.from_numpy(courses.at(ahead, course, state)).to(self.engine.device)

        return step_by_step(self.engine, simulation, planner)

    def follow(
        self, start: Start, snapshot: Snapshot, courses: Courses, sampling: Sampling
    ) -> Answers:
        engine = self.engine
        texts = tuple(rule for rule in courses.rules if isinstance(rule, TextRule))
        index = np.full(courses.values.shape, -1) if courses.rule is None else courses.rule
        simulation = Simulation(
            self.head,
            start,
            *self._origins(snapshot, sampling),
            np.ascontiguousarray(courses.values),
            np.ascontiguousarray(index, np.int64),
            texts,
            sampling.traced,
        )
        if len(texts) < len(courses.rules):
            found = self._with_functions(simulation, courses)
        else:
            weights = engine.trunk, engine.outcome_head
            found = engine.backend.simulate(engine.config, *weights, simulation)
        trace = None
        if found.trace is not None:
            trace = dict(zip(self.head.columns.names, np.moveaxis(found.trace, -1, 0), strict=True))
        return Answers(found.means.mean(1), found.drawn, trace)
