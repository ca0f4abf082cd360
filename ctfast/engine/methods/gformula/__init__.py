"""Implements G-computation: it learns a step's joint distribution, and draws whole futures."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ctfast.base.hashing import absorb
from ctfast.engine.backends.definitions import Draws, simulate
from ctfast.engine.backends.interface import Runner, Simulation
from ctfast.engine.methods.gformula.objective import JointLearner, JointTargets, joint_targets
from ctfast.engine.methods.gformula.terms import fit_linear_term, fit_logistic_term
from ctfast.engine.methods.protocol import Ability, Answers, Constants, Method, Sampling, Trained
from ctfast.engine.methods.step import Learner, Total
from ctfast.engine.nn.batches import Batch
from ctfast.engine.nn.columns import Columns
from ctfast.engine.nn.config import Config
from ctfast.engine.nn.joint import Chain, JointHead, LastStepInputs, LinearTerm, LogisticTerm
from ctfast.engine.nn.regimes import Regimes, TextRule
from ctfast.engine.prefill import Chunk
from ctfast.engine.trajectories import Trajectories


@dataclass(frozen=True)
class SampledFutures:
    """Implements Futures with several draws behind each future."""

    draws: Draws

    def _rows(self, index: np.ndarray) -> np.ndarray:
        return (index[:, None] * self.draws.count + np.arange(self.draws.count)).ravel()

    def _for_each_draw(self, x: np.ndarray) -> Tensor:
        return self.draws.decoding.runner.tensor(x.repeat(self.draws.count, 0))

    def select(self, index: np.ndarray) -> "SampledFutures":
        return SampledFutures(self.draws.select(self._rows(index)))

    def expected(self, index: np.ndarray, treatments: np.ndarray) -> np.ndarray:
        inputs = self._for_each_draw(self.draws.head.columns.treatment_inputs(treatments))
        levels = self.draws.expected(self._rows(index), inputs)
        return levels.unflatten(0, (len(index), -1)).mean(1).cpu().numpy()

    def after(self, treatments: np.ndarray) -> "SampledFutures":
        step = self.draws.draw_step(self._for_each_draw(treatments.astype(float)))
        return SampledFutures(self.draws.through(step))


@dataclass(frozen=True)
class Sampler:
    """Implements Predictor by drawing whole futures."""

    runner: Runner
    head: JointHead
    member: int

    def _simulation(self, chunk: Chunk, regimes: Regimes, sampling: Sampling) -> Simulation:
        """Describes the queries to a backend. The draws' keys are the same under every plan."""
        assert chunk.snapshot.keys is not None
        draw = np.arange(sampling.draws, dtype=np.uint32) + self.member * sampling.draws
        index = np.full(regimes.values.shape, -1) if regimes.rule is None else regimes.rule
        return Simulation(
            self.head,
            chunk.starts[self.runner],
            values=np.ascontiguousarray(chunk.snapshot.matrix(self.head.columns.names), float),
            keys=absorb(chunk.snapshot.keys[:, None], sampling.seed, draw),
            plans=np.ascontiguousarray(regimes.values),
            rule=np.ascontiguousarray(index, np.int64),
            rules=regimes.rules,
            traced=sampling.traced,
        )

    def futures(self, chunk: Chunk, room: int, sampling: Sampling) -> SampledFutures:
        undecided = np.full((len(chunk.which), room + 1, len(self.head.columns.treatments)), np.nan)
        simulation = self._simulation(chunk, Regimes(undecided), sampling)
        return SampledFutures(Draws.at(self.runner, simulation))

    def follow(self, chunk: Chunk, regimes: Regimes, sampling: Sampling) -> Answers:
        simulation = self._simulation(chunk, regimes, sampling)
        if all(isinstance(rule, TextRule) for rule in regimes.rules):
            found = self.runner.backend.simulate(self.runner, simulation)
        else:  # a user's function is code, and so is called between the steps
            found = simulate(self.runner, simulation)
        trace = None
        if found.trace is not None:
            trace = dict(zip(self.head.columns.names, np.moveaxis(found.trace, -1, 0), strict=True))
        return Answers(found.means.mean(1), found.drawn, trace)


class GComputation(Method):
    name = "g-computation"
    title = "G-computation"
    abilities = frozenset({Ability.RULES, Ability.DRAWS, Ability.FEEDBACK})
    # Dropout would widen the learned distributions, and balancing would take confounders out of Φ.
    defaults: ClassVar[dict[str, Any]] = {"dropout": 0.0, "alpha": 0.0, "crop": 0.0}

    def __init__(self, columns: Columns, config: Config) -> None:
        super().__init__(columns, config)
        self.chain = Chain.of(columns, config)
        self.heads = self.chain.part
        self.constants = {"lines": LinearTerm.shape(columns), "odds": LogisticTerm.shape(columns)}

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
        last_step = LastStepInputs(self.columns, on)
        fitted = {"odds": fit_logistic_term(self.columns, last_step, batches, total)}
        if first is None or "lines" in first:  # later networks follow the first one's choice
            flat = LinearTerm(last_step, torch.zeros(self.constants["lines"], device=on))
            like = first["lines"] if first else None
            fitted["lines"] = fit_linear_term(flat, self.chain, batches, total, like)
        return {name: weights for name, weights in fitted.items() if weights is not None}

    def chosen(self, constants: Constants) -> dict[str, Any]:
        columns = self.columns.outcomes + self.columns.covariates
        rows = zip(columns, constants.get("lines", ()), strict=False)
        return {"lines": [column.name for column, weights in rows if weights.any()]}

    def _head(self, weights: Tensor, constants: Constants) -> JointHead:
        """Puts the chain's weights and the fitted terms together, on the device of the weights."""
        fitted = {name: x.to(weights.device) for name, x in constants.items()}
        last_step = LastStepInputs(self.columns, weights.device)
        linear = LinearTerm(last_step, fitted["lines"]) if "lines" in fitted else None
        logistic = LogisticTerm(last_step, fitted["odds"]) if "odds" in fitted else None
        return JointHead(self.columns, self.chain, weights, last_step, linear, logistic)

    def learner(self, settings: dict[str, Any], constants: Constants, on: torch.device) -> Learner:
        unlearned = self._head(torch.zeros(self.heads.size, device=on), constants)
        return JointLearner(self.config, unlearned)

    def predictor(self, runner: Runner, network: Trained, member: int) -> Sampler:
        head = self._head(network.heads.to(runner.device), network.constants)
        return Sampler(runner, head, member)
