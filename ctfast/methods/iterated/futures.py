"""The plan head's answers. They need no attention after the origin, and no draws."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ctfast.backends.engine import Engine
from ctfast.backends.seam import Start
from ctfast.methods.iterated.values import straighten
from ctfast.methods.protocol import Answers, Sampling, Snapshot
from ctfast.nn.plan_head import Cell, PlanHead
from ctfast.table.plans import Courses
from ctfast.table.schema import Schema


def _levels(schema: Schema, results: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """From results, [futures, steps, outcomes], and the levels at the origins."""
    levels = np.empty(results.shape)
    for k, outcome in enumerate(schema.outcomes):
        levels[..., k] = outcome.decode(results[..., k], origin[:, k, None])
    return levels


@dataclass(frozen=True)
class States:
    """Futures that are states of the cell. See protocol.Futures."""

    schema: Schema
    cell: Cell
    state: Tensor
    results: Tensor
    origin: np.ndarray  # the levels there

    def select(self, index: np.ndarray) -> "States":
        chosen = self.state[index], self.results[index], self.origin[index]
        return States(self.schema, self.cell, *chosen)

    def expected(self, index: np.ndarray, treatments: np.ndarray) -> np.ndarray:
        moved = self.select(index).after(treatments)
        return _levels(self.schema, moved.results.numpy(force=True)[:, None], moved.origin)[:, 0]

    def after(self, treatments: np.ndarray) -> "States":
        inputs = self.state.new_tensor(self.schema.treatment_inputs(treatments.T))
        state, results = self.cell.step(self.state, self.results, inputs)
        return replace(self, state=state, results=results)


@dataclass(frozen=True)
class Planner:
    """See protocol.Predictor."""

    schema: Schema
    engine: Engine
    head: PlanHead

    def _values(self, snapshot: Snapshot) -> np.ndarray:
        assert snapshot.inputs is not None
        return straighten(self.engine.config, snapshot.inputs.copy())

    def futures(self, start: Start, snapshot: Snapshot, room: int, sampling: Sampling) -> States:
        cell = Cell.of(self.engine.config, self.head)
        state, results = cell.start(start.phi, self.engine.tensor(self._values(snapshot)))
        return States(
            self.schema, cell, state, results, snapshot.matrix(self.schema.roles.outcomes)
        )

    def follow(
        self, start: Start, snapshot: Snapshot, courses: Courses, sampling: Sampling
    ) -> Answers:
        engine = self.engine
        plans = self.schema.treatment_inputs(courses.values.transpose(2, 0, 1))
        values = self._values(snapshot)
        results = engine.backend.unroll(engine.config, self.head, start.phi, values, plans)
        return Answers(_levels(self.schema, results, snapshot.matrix(self.schema.roles.outcomes)))
