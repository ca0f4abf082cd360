"""Iterated regression: a plan head learns the g-formula, for all plans and horizons at once."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.engine import Engine
from ctfast.methods.iterated.cell import Blueprint
from ctfast.methods.iterated.courses import habits
from ctfast.methods.iterated.futures import Planner
from ctfast.methods.iterated.linear import fit_linear
from ctfast.methods.iterated.objective import Regressor
from ctfast.methods.iterated.targets import PlanTargets, plan_targets
from ctfast.methods.iterated.values import inputs_of
from ctfast.methods.protocol import Ability, Constants, Encoded, Method
from ctfast.methods.step import Total
from ctfast.nn.columns import Columns
from ctfast.nn.config import Config
from ctfast.nn.memory import memory_of
from ctfast.nn.plan_head import Sizes, linear_part, plan_part, unroll
from ctfast.nn.series import Batch, at_last
from ctfast.trajectories import Trajectories


class Iterated(Method):
    name = "iterated"
    title = "iterated regression"
    abilities = frozenset(
        {Ability.CALIBRATION, Ability.DEPTH, Ability.FEEDBACK, Ability.GRADIENTS, Ability.LINEAR}
    )
    defaults: ClassVar[dict[str, Any]] = {"horizon": 12, "alpha": 0.0, "crop": 0.0}
    event_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 0.004}
    reads_ahead = True
    updates = 2000
    slack = 0.01  # the far depths go on settling after the first has

    def __init__(self, columns: Columns, config: Config) -> None:
        super().__init__(columns, config)
        self.memory = memory_of(columns, config)
        # The average is the teacher, and what it knows reaches a depth at a time. Events make the
        # weights noisy, and a long average of those understates effects more at each depth.
        self.ema_decay = 0.7 if columns.final else 0.8 if self.memory.is_long else 0.95
        self.sizes = sizes = Sizes.of(config, self.memory)
        self.blueprint = Blueprint(columns.outcomes, self.memory, sizes)
        self.step_floats = sizes.linear + sizes.width + sizes.treatments + sizes.outcomes
        self.heads = plan_part(sizes)
        self.constants = {}
        if sizes.linear:
            self.constants = linear_part(sizes).shapes | {"persistence": (sizes.outcomes,)}
        if self.memory.is_long:
            self.constants |= {
                "usual": (config.treatments,),
                "departures": (len(columns.treatments),),
            }

    def initial_heads(self, generator: torch.Generator) -> Tensor:
        return self.blueprint.initial(generator)

    def targets(self, data: Trajectories, kept: np.ndarray) -> PlanTargets:
        return plan_targets(self.memory, data, kept)

    def fit_constants(
        self, batches: Iterable[Batch], on: torch.device, total: Total, first: Constants | None
    ) -> Constants:
        if not self.constants:
            return {}
        linear = fit_linear(self.columns.outcomes, self.memory, self.sizes, batches)
        return linear | habits(self.columns, batches) if self.memory.is_long else linear

    def learner(
        self, settings: dict[str, Any], constants: Constants, on: torch.device
    ) -> Regressor:
        depth = settings["horizon"]
        return Regressor(self.columns, self.config, self.blueprint, constants, depth, on)

    def predictor(
        self, engine: Engine, heads: Tensor, constants: Constants, member: int
    ) -> Planner:
        return Planner(self.columns, self.memory, engine, self.blueprint.head(heads, constants))

    def expected(
        self, question: Encoded, outcome_head: Tensor, heads: Tensor, constants: Constants
    ) -> Tensor:
        represent, streams, levels, plans = question
        inputs = inputs_of(streams)
        sums = self.memory.at_last(inputs, streams.lengths)
        values = self.memory.straighten(torch.cat([at_last(inputs, streams.lengths), sums], -1))
        phi = at_last(represent(streams), streams.lengths)
        phi, values = (x[:, None].expand(-1, plans.shape[1], -1) for x in (phi, values))
        head = self.blueprint.head(heads, constants)
        results = unroll(head, phi, values, self.memory.with_curves(plans)).double()
        outcomes = enumerate(self.columns.outcomes)
        return torch.stack(
            [y.decode(results[..., k], levels[:, k, None, None]) for k, y in outcomes], -1
        )
