"""The plan head's answers. They need no attention after the origin, and no draws."""

from dataclasses import dataclass, replace

import numpy as np

from ctfast.backends.engine import Engine
from ctfast.backends.seam import Start
from ctfast.methods.protocol import Answers, Sampling
from ctfast.nn.columns import Columns
from ctfast.nn.memory import Memory
from ctfast.nn.plan_head import Cell, CellState, PlanHead
from ctfast.nn.rules import Courses
from ctfast.prefill import Snapshot


def _levels(columns: Columns, results: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """From results, [futures, steps, outcomes], and the levels at the origins."""
    levels = np.empty(results.shape)
    for k, outcome in enumerate(columns.outcomes):
        levels[..., k] = outcome.decode(results[..., k], origin[:, k, None])
    return levels


@dataclass(frozen=True)
class CellFutures:
    """Futures that are states of the cell. See protocol.Futures."""

    columns: Columns
    memory: Memory
    cell: Cell
    now: CellState
    origin: np.ndarray  # the levels there

    def select(self, index: np.ndarray) -> "CellFutures":
        now = CellState._make(x[index] for x in self.now)
        return replace(self, now=now, origin=self.origin[index])

    def expected(self, index: np.ndarray, treatments: np.ndarray) -> np.ndarray:
        moved = self.select(index).after(treatments)
        results = moved.now.results.numpy(force=True)
        return _levels(self.columns, results[:, None], moved.origin)[:, 0]

    def after(self, treatments: np.ndarray) -> "CellFutures":
        inputs = self.memory.with_curves(self.columns.treatment_inputs(treatments))
        return replace(self, now=self.cell.step(self.now, self.now.state.new_tensor(inputs)))


@dataclass(frozen=True)
class Planner:
    """See protocol.Predictor."""

    columns: Columns
    memory: Memory
    engine: Engine
    head: PlanHead

    def futures(
        self, start: Start, snapshot: Snapshot, room: int, sampling: Sampling
    ) -> CellFutures:
        cell = Cell.of(self.head)
        now = cell.start(start.phi, self.engine.tensor(snapshot.inputs))
        origin = snapshot.matrix(self.columns.outcome_names)
        return CellFutures(self.columns, self.memory, cell, now, origin)

    def follow(
        self, start: Start, snapshot: Snapshot, courses: Courses, sampling: Sampling
    ) -> Answers:
        plans = self.columns.treatment_inputs(courses.values)
        results = self.engine.backend.unroll(
            self.head, start.phi, snapshot.inputs, self.memory.with_curves(plans)
        )
        return Answers(_levels(self.columns, results, snapshot.matrix(self.columns.outcome_names)))
