"""Implements G-computation: it learns a step's joint distribution, and draws whole futures."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ctfast.base.hashing import absorb
from ctfast.engine.backends.decoding import Runner
from ctfast.engine.backends.interface import Simulated, Simulation, Start
from ctfast.engine.backends.simulation import Draws, Values, step_by_step
from ctfast.engine.methods.gformula.objective import JointLearner, JointTargets, joint_targets
from ctfast.engine.methods.gformula.terms import fit_linear_term, fit_logistic_term
from ctfast.engine.methods.protocol import Ability, Answers, Constants, Method, Sampling
from ctfast.engine.methods.step import Total
from ctfast.engine.nn.batches import Batch
from ctfast.engine.nn.chain import Chain
from ctfast.engine.nn.columns import Columns
from ctfast.engine.nn.config import Config
from ctfast.engine.nn.joint import JointHead, LinearTerm, LogisticTerm, linear_term_shape
from ctfast.engine.nn.regimes import Regimes, TextRule
from ctfast.engine.prefill import Snapshot
from ctfast.engine.trajectories import Trajectories


@dataclass(frozen=True)
class SampledFutures:
    """Futures that are each some draws. See protocol.Futures."""

    columns: Columns
    draws: Draws

    def _rows(self, index: np.ndarray) -> np.ndarray:
        return (index[:, None] * self.draws.count + np.arange(self.draws.count)).ravel()

    def _for_each_draw(self, x: np.ndarray) -> Tensor:
        return self.draws.decoding.runner.tensor(x.repeat(self.draws.count, 0))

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
    runner: Runner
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
        return SampledFutures(self.columns, Draws.at(self.runner, self.head, start, *origins, room))

    def _with_functions(self, simulation: Simulation, regimes: Regimes) -> Simulated:
        """A user's function is code, and so is called between the steps."""
        queries, count = simulation.keys.shape
        regime = np.arange(queries).repeat(count)

        def planner(ahead: int, values: Values) -> Tensor:
            state = {name: x.cpu().numpy() for name, x in values.items()}
            return torch.from_numpy(regimes.at(ahead, regime, state)).to(self.runner.device)

        return step_by_step(self.runner, simulation, planner)

    def follow(
        self, start: Start, snapshot: Snapshot, regimes: Regimes, sampling: Sampling
    ) -> Answers:
        runner = self.runner
        texts = tuple(rule for rule in regimes.rules if isinstance(rule, TextRule))
        index = np.full(regimes.values.shape, -1) if regimes.rule is None else regimes.rule
        simulation = Simulation(
            self.head,
            start,
            *self._origins(snapshot, sampling),
            np.ascontiguousarray(regimes.values),
            np.ascontiguousarray(index, np.int64),
            texts,
            sampling.traced,
        )
        if len(texts) < len(regimes.rules):
            found = self._with_functions(simulation, regimes)
        else:
            weights = runner.trunk, runner.outcome_head
            found = runner.backend.simulate(runner.config, *weights, simulation)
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
        self.step_floats = config.cached
        self.chain = Chain.of(columns, config)
        self.heads = self.chain.part
        self.constants = {"lines": linear_term_shape(columns), "odds": LogisticTerm.shape(columns)}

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
        fitted = {"odds": fit_logistic_term(self.columns, batches, on, total)}
        if first is None or "lines" in first:  # later networks have lines only where the first has
            flat = LinearTerm(self.columns, torch.zeros(self.constants["lines"], device=on))
            like = first["lines"] if first else None
            fitted["lines"] = fit_linear_term(flat, self.chain, batches, total, like)
        return {name: weights for name, weights in fitted.items() if weights is not None}

    def chosen(self, constants: Constants) -> dict[str, Any]:
        columns = self.columns.outcomes + self.columns.covariates
        rows = zip(columns, constants.get("lines", ()), strict=False)
        return {"lines": [column.name for column, weights in rows if weights.any()]}

    def _linear(self, constants: Constants, device: torch.device) -> LinearTerm | None:
        return (
            LinearTerm(self.columns, constants["lines"].to(device))
            if "lines" in constants
            else None
        )

    def _logistic(self, constants: Constants, device: torch.device) -> LogisticTerm | None:
        return (
            LogisticTerm(self.columns, constants["odds"].to(device))
            if "odds" in constants
            else None
        )

    def learner(
        self, settings: dict[str, Any], constants: Constants, on: torch.device
    ) -> JointLearner:
        return JointLearner(
            self.columns,
            self.config,
            self.chain,
            self._linear(constants, on),
            self._logistic(constants, on),
            on,
        )

    def predictor(
        self, runner: Runner, heads: Tensor, constants: Constants, member: int
    ) -> Sampler:
        linear = self._linear(constants, runner.device)
        logistic = self._logistic(constants, runner.device)
        head = JointHead(self.columns, self.chain, heads, linear, logistic)
        return Sampler(self.columns, runner, head, member)
