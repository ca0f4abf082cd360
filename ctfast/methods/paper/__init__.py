"""The paper's method: a balanced representation, and a rollout of means without covariates."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.engine import Engine
from ctfast.methods.paper.futures import MeanPredictor, recomputed
from ctfast.methods.paper.objective import Balancer
from ctfast.methods.protocol import Ability, Constants, Encoded, Method
from ctfast.nn.columns import Columns
from ctfast.nn.config import Config
from ctfast.nn.layout import layout_of
from ctfast.nn.series import Targets
from ctfast.trajectories import Trajectories


class Paper(Method):
    name = "paper"
    title = "the paper's rollout"
    abilities = frozenset({Ability.CALIBRATION, Ability.BALANCING, Ability.GRADIENTS})
    # A hazard often depends on the time since a unit's start, which cropping hides.
    event_defaults: ClassVar[dict[str, Any]] = {"crop": 0.0}
    masks_covariates = True

    def __init__(self, columns: Columns, config: Config) -> None:
        super().__init__(columns, config)
        self.step_floats = config.cached
        self.heads = layout_of(config).classifier
        self.constants = {}

    def targets(self, data: Trajectories, kept: np.ndarray) -> Targets:
        return data.targets()

    def learner(self, settings: dict[str, Any], constants: Constants, on: torch.device) -> Balancer:
        reversal = settings["balancing"] == "reversal"
        return Balancer(self.columns.outcome_groups, reversal, balances=settings["alpha"] > 0)

    def predictor(
        self, engine: Engine, heads: Tensor, constants: Constants, member: int
    ) -> MeanPredictor:
        return MeanPredictor(self.columns, engine)

    def expected(
        self, question: Encoded, outcome_head: Tensor, heads: Tensor, constants: Constants
    ) -> Tensor:
        return recomputed(self.columns, self.config, question, outcome_head)
