"""G-computation: learns the joint distribution of a step, and answers by drawing whole futures."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.engine import Engine
from ctfast.methods.gformula.futures import Sampler
from ctfast.methods.gformula.line import fit_lines
from ctfast.methods.gformula.links import JointTargets, joint_targets
from ctfast.methods.gformula.objective import JointLearner
from ctfast.methods.gformula.odds import fit_odds
from ctfast.methods.protocol import Ability, Constants, Method
from ctfast.methods.step import Total
from ctfast.nn.chain import Chain
from ctfast.nn.columns import Columns
from ctfast.nn.config import Config
from ctfast.nn.joint import JointHead, Lines, Odds, lines_shape
from ctfast.nn.series import Batch
from ctfast.trajectories import Trajectories


class GComputation(Method):
    name = "g-computation"
    title = "G-computation"
    abilities = frozenset({Ability.RULES, Ability.DRAWS, Ability.FEEDBACK})
    # Dropout would widen the learned distributions, and balancing would take confounders out of Φ.
    defaults: ClassVar[dict[str, Any]] = {"dropout": 0.0, "alpha": 0.0, "crop": 0.0}

    def __init__(self, columns: Columns, config: Config) -> None:
        super().__init__(columns, config)
        self.step_floats = config.cached
        self.chain = Chain.of(columns, config)
        self.heads = self.chain.part
        self.constants = {"lines": lines_shape(columns), "odds": Odds.shape(columns)}

    def initial_heads(self, generator: torch.Generator) -> Tensor:
        flat = self.chain.initial(generator)
        for link, outcome in enumerate(self.columns.outcomes, len(self.columns.treatments)):
            self.heads.views(flat)[f"joint.{link}.out.bias"][-1] += outcome.usual
        return flat

    def targets(self, data: Trajectories, kept: np.ndarray) -> JointTargets:
        return joint_targets(data)

    def fit_constants(
        self, batches: Iterable[Batch], on: torch.device, total: Total, first: Constants | None
    ) -> Constants:
        fitted = {"odds": fit_odds(self.columns, batches, on, total)}
        if first is None or "lines" in first:  # later networks have lines only where the first has
            flat = Lines(self.columns, torch.zeros(self.constants["lines"], device=on))
            like = first["lines"] if first else None
            fitted["lines"] = fit_lines(flat, self.chain, batches, total, like)
        return {name: weights for name, weights in fitted.items() if weights is not None}

    def chosen(self, constants: Constants) -> dict[str, Any]:
        columns = self.columns.outcomes + self.columns.covariates
        rows = zip(columns, constants.get("lines", ()), strict=False)
        return {"lines": [column.name for column, weights in rows if weights.any()]}

    def _lines(self, constants: Constants, device: torch.device) -> Lines | None:
        return Lines(self.columns, constants["lines"].to(device)) if "lines" in constants else None

    def _odds(self, constants: Constants, device: torch.device) -> Odds | None:
        return Odds(self.columns, constants["odds"].to(device)) if "odds" in constants else None

    def learner(
        self, settings: dict[str, Any], constants: Constants, on: torch.device
    ) -> JointLearner:
        return JointLearner(
            self.columns,
            self.config,
            self.chain,
            self._lines(constants, on),
            self._odds(constants, on),
            on,
        )

    def predictor(
        self, engine: Engine, heads: Tensor, constants: Constants, member: int
    ) -> Sampler:
        lines = self._lines(constants, engine.device)
        odds = self._odds(constants, engine.device)
        head = JointHead(self.columns, self.chain, heads, lines, odds)
        return Sampler(self.columns, engine, head, member)
