"""Iterated regression: a plan head learns the g-formula, for all plans and horizons at once."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.engine import Engine
from ctfast.methods.iterated.futures import Planner
from ctfast.methods.iterated.objective import Regressor
from ctfast.methods.iterated.priors import initial_weights
from ctfast.methods.iterated.start import regression_weights
from ctfast.methods.iterated.targets import PlanTargets, plan_targets
from ctfast.methods.iterated.values import values_of
from ctfast.methods.protocol import Ability, Constants, Encoded, Method
from ctfast.nn.config import Config
from ctfast.nn.plan_head import Cell, PlanHead, forms_of, plan_part, state_width
from ctfast.nn.series import Batch, Series, at_last
from ctfast.table.records import Records
from ctfast.table.schema import Schema


class Iterated(Method):
    name = "iterated"
    title = "iterated regression"
    abilities = frozenset(
        {Ability.CALIBRATION, Ability.DEPTH, Ability.FEEDBACK, Ability.GRADIENTS, Ability.START}
    )
    defaults: ClassVar[dict[str, Any]] = {"horizon": 12, "alpha": 0.0, "crop": 0.0}
    event_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 0.004}
    reads_ahead = True
    updates = 2000
    slack = 0.01  # validation sees one step ahead, and the later ones go on settling after that

    def __init__(self, schema: Schema, config: Config) -> None:
        self.schema = schema
        self.config = config
        # The average is the teacher, and what it knows reaches a depth at a time. Events make the
        # weights noisy, and a long average of those understates effects more at each depth.
        self.ema_decay = 0.7 if schema.final else 0.95
        self.step_floats = state_width(config) + config.treatments + config.targets
        self.heads = plan_part(config)
        self.constants = {}
        self.forms = forms_of(schema.outcomes)

    def initial_heads(self, generator: torch.Generator) -> Tensor:
        return initial_weights(self.schema, self.config, generator)

    def regression_heads(self, initial: Tensor, batches: Iterable[Batch]) -> Tensor | None:
        return regression_weights(self.schema, self.config, initial, batches)

    def targets(self, records: Records, series: Series, kept: np.ndarray) -> PlanTargets:
        return plan_targets(self.schema, records, series, kept)

    def learner(
        self, settings: dict[str, Any], constants: Constants, on: torch.device
    ) -> Regressor:
        return Regressor(self.schema, self.config, settings["horizon"], on)

    def predictor(
        self, engine: Engine, heads: Tensor, constants: Constants, member: int
    ) -> Planner:
        return Planner(self.schema, engine, PlanHead(heads, self.forms.to(engine.device)))

    def expected(self, question: Encoded, outcome_head: Tensor, heads: Tensor) -> Tensor:
        represent, streams, levels, plans = question
        steps = represent(streams), values_of(self.config, streams)
        origin = (
            at_last(x, streams.lengths)[:, None].expand(-1, plans.shape[1], -1) for x in steps
        )
        cell = Cell(self.heads.views(heads), self.forms.to(heads.device))
        results = cell.unroll(next(origin), next(origin), plans).double()
        outcomes = enumerate(self.schema.outcomes)
        return torch.stack(
            [y.decode(results[..., k], levels[:, k, None, None]) for k, y in outcomes], -1
        )
