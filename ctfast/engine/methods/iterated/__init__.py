"""Implements iterated regression: a plan head learns the g-formula for all plans and horizons.
Its answers need no attention after the origin, and no draws."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ctfast.engine.backends.interface import Forecast, Runner
from ctfast.engine.methods import protocol
from ctfast.engine.methods.iterated.cell import Parametrisation
from ctfast.engine.methods.iterated.linear import fit_linear
from ctfast.engine.methods.iterated.objective import PlanHeadLearner
from ctfast.engine.methods.iterated.targets import (
    PlanTargets,
    habits,
    inputs_of,
    learn_row_weights,
    plan_targets,
)
from ctfast.engine.methods.protocol import Ability, Answers, Constants, Sampling, TensorQuestion
from ctfast.engine.methods.step import Learner, Total
from ctfast.engine.nn import plan_head
from ctfast.engine.nn.batches import Batch, at_last
from ctfast.engine.nn.columns import Columns
from ctfast.engine.nn.config import Config
from ctfast.engine.nn.encodings import decode_from
from ctfast.engine.nn.memory import Memory, memory_of
from ctfast.engine.nn.plan_head import Cell, CellState, PlanHead, Sizes, linear_part, plan_part
from ctfast.engine.nn.regimes import Regimes
from ctfast.engine.prefill import Chunk
from ctfast.engine.trajectories import Trajectories


@dataclass(frozen=True)
class CellFutures:
    """Implements Futures as states of the plan head's cell."""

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
        return decode_from(self.columns.outcomes, results[:, None], moved.origin)[:, 0]

    def after(self, treatments: np.ndarray) -> "CellFutures":
        inputs = self.memory.with_curves(self.columns.treatment_inputs(treatments))
        return replace(self, now=self.cell.step(self.now, self.now.state.new_tensor(inputs)))


@dataclass(frozen=True)
class Planner:
    """Implements Predictor by unrolling the plan head."""

    columns: Columns
    memory: Memory
    runner: Runner
    head: PlanHead

    def futures(self, chunk: Chunk, room: int, sampling: Sampling) -> CellFutures:
        cell = Cell.of(self.head)
        now = cell.start(chunk.starts[self.runner].phi, self.runner.tensor(chunk.snapshot.inputs))
        origin = chunk.snapshot.matrix(self.columns.outcome_names)
        return CellFutures(self.columns, self.memory, cell, now, origin)

    def _encoded(self, regimes: Regimes) -> np.ndarray:
        return self.memory.with_curves(self.columns.treatment_inputs(regimes.values))

    def follow(self, chunk: Chunk, regimes: Regimes, sampling: Sampling) -> Answers:
        phi = chunk.starts[self.runner].phi
        level = chunk.snapshot.matrix(self.columns.outcome_names)
        asked = Forecast(phi, chunk.snapshot.inputs, level, self._encoded(regimes)[:, None])
        return Answers(self.runner.backend.forecast(self.head, self.columns, asked)[:, 0])

    def across(self, regimes: Regimes) -> protocol.Across:
        plans = self._encoded(regimes)[None]
        forecast = partial(self.runner.backend.forecast, self.head, self.columns)
        return lambda phi, values, level: forecast(Forecast(phi, values, level, plans))


class Iterated(protocol.Method):
    name = "iterated"
    title = "iterated regression"
    abilities = frozenset(
        {
            Ability.CALIBRATION,
            Ability.DEPTH,
            Ability.FEEDBACK,
            Ability.GRADIENTS,
            Ability.LINEAR,
            Ability.SUMMARY,
        }
    )
    defaults: ClassVar[dict[str, Any]] = {"horizon": 12, "alpha": 0.0, "crop": 0.0}
    reads_ahead = True
    updates = 2000
    slack = 0.01  # the far depths go on settling after the first has

    def __init__(self, columns: Columns, config: Config) -> None:
        super().__init__(columns, config)
        self.memory = memory_of(columns, config)
        # The average is the teacher, and what it knows reaches a depth at a time. Events make the
        # weights noisy, and a long average of those understates effects more at each depth.
        self.ema_decay = 0.7 if columns.final else 0.8 if self.memory.is_long else 0.95
        if columns.final:
            self.learning_rate = 0.004
        self.sizes = sizes = Sizes.of(config, self.memory)
        self.parametrisation = Parametrisation(columns, self.memory, sizes)
        self.step_floats = sizes.linear + sizes.width + sizes.treatments + sizes.outcomes
        self.heads = plan_part(sizes)
        if sizes.linear:
            self.constants = linear_part(sizes).shapes | {"persistence": (sizes.outcomes,)}
        if self.memory.is_long:
            self.constants["usual"] = (config.treatments,)
            self.constants["departures"] = (len(columns.treatments),)

    def initial_heads(self, generator: torch.Generator) -> Tensor:
        return self.parametrisation.initial(generator)

    def targets(self, data: Trajectories, kept: np.ndarray) -> PlanTargets:
        return plan_targets(self.memory, data, learn_row_weights(self.memory, data, kept)[0])

    def targeter(self, data: Trajectories, kept: np.ndarray) -> Callable[[Trajectories], Any]:
        _, weigh = learn_row_weights(self.memory, data, kept)
        return lambda units: plan_targets(self.memory, units, weigh(units))

    def fit_constants(
        self, batches: Iterable[Batch], on: torch.device, total: Total, first: Constants | None
    ) -> Constants:
        if not self.constants:
            return {}
        linear = fit_linear(self.columns.outcomes, self.memory, self.sizes, batches)
        return linear | habits(self.columns, batches) if self.memory.is_long else linear

    def learner(self, settings: dict[str, Any], constants: Constants, on: torch.device) -> Learner:
        return PlanHeadLearner(self.parametrisation, constants, settings, on)

    def predictor(self, runner: Runner, network: protocol.Trained, member: int) -> Planner:
        head = self.parametrisation.head(network.heads.to(runner.device), network.constants)
        return Planner(self.columns, self.memory, runner, head)

    def expected(self, question: TensorQuestion, network: protocol.Trained) -> Tensor:
        represent, streams, levels, plans = question
        inputs = inputs_of(streams)
        sums = self.memory.at_last(inputs, streams.lengths)
        values = self.memory.straighten(torch.cat([at_last(inputs, streams.lengths), sums], -1))
        phi = at_last(represent(streams), streams.lengths)
        phi, values = (x[:, None].expand(-1, plans.shape[1], -1) for x in (phi, values))
        head = self.parametrisation.head(network.heads, network.constants)
        results = plan_head.unroll(head, phi, values, self.memory.with_curves(plans)).double()
        outcomes = enumerate(self.columns.outcomes)
        answers = [y.decode(results[..., k], levels[:, k, None, None]) for k, y in outcomes]
        return torch.stack(answers, -1)
