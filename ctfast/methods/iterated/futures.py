"""The plan head's answers. They need no attention after the origin, and no draws."""

from dataclasses import dataclass, replace

import numpy as np

from ctfast.backends.engine import Engine
from ctfast.backends.seam import Start
from ctfast.methods.protocol import Answers, Sampling, Snapshot
from ctfast.nn.memory import Memory
from ctfast.nn.plan_head import Cell, CellState, PlanHead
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
    memory: Memory
    cell: Cell
    now: CellState
    origin: np.ndarray  # the levels there

    def select(self, index: np.ndarray) -> "States":
        now = CellState._make(x[index] for x in self.now)
        return replace(self, now=now, origin=self.origin[index])

    def expected(self, index: np.ndarray, treatments: np.ndarray) -> np.ndarray:
        moved = self.select(index).after(treatments)
        results = moved.now.results.numpy(force=True)
        return _levels(self.schema, results[:, None], moved.origin)[:, 0]

    def after(self, treatments: np.ndarray) -> "States":
        inputs = self.memory.with_curves(self.schema.treatment_inputs(treatments.T))
        return replace(self, now=self.cell.step(self.now, self.now.state.new_tensor(inputs)))


@dataclass(frozen=True)
class Planner:
    """See protocol.Predictor."""

    schema: Schema
    memory: Memory
    engine: Engine
    head: PlanHead

    def futures(self, start: Start, snapshot: Snapshot, room: int, sampling: Sampling) -> States:
        cell = Cell.of(self.head)
        now = cell.start(start.phi, self.engine.tensor(snapshot.inputs))
        origin = snapshot.matrix(self.schema.roles.outcomes)
        return States(self.schema, self.memory, cell, now, origin)

    def follow(
        self, start: Start, snapshot: Snapshot, courses: Courses, sampling: Sampling
    ) -> Answers:
        plans = self.schema.treatment_inputs(courses.values.transpose(2, 0, 1))
        results = self.engine.backend.unroll(
            self.head, start.phi, snapshot.inputs, self.memory.with_curves(plans)
        )
        return Answers(_levels(self.schema, results, snapshot.matrix(self.schema.roles.outcomes)))
