"""Says what the network asks of a backend, and which arrays and records pass to it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.columns import Columns
from ctfast.engine.nn.config import Config
from ctfast.engine.nn.encodings import Outcome
from ctfast.engine.nn.heads import Head
from ctfast.engine.nn.joint import Chain, Examples, JointHead
from ctfast.engine.nn.plan_head import PlanHead
from ctfast.engine.nn.regimes import Rule

CACHE_UNIT = 16  # a cache has room for a multiple of this many steps: the widest CPU vector


def send(host: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copies to a device without waiting, from pinned memory that PyTorch keeps until it ends."""
    x = torch.from_numpy(host) if isinstance(host, np.ndarray) else host
    if device.type == "cpu":
        return x
    pinned = x.contiguous().pin_memory() if device.type == "cuda" else x
    return pinned.to(device, non_blocking=True)


@dataclass(frozen=True, eq=False)
class Runner:
    """Holds one network's backbone, ready to run."""

    config: Config
    backend: "Backend"
    trunk: Tensor
    outcome_head: Tensor

    @property
    def device(self) -> torch.device:
        return self.trunk.device

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array) if self.trunk.is_cpu else send(array, self.device)

    def predict(self, phi: Tensor, treatments: Tensor) -> Tensor:
        """Gives the outcome head's results."""
        inputs = phi.shape[1] + treatments.shape[1]
        return Head.of(self.outcome_head, inputs, self.config.head_hidden)(phi, treatments)


@dataclass(frozen=True)
class Dropout:
    rate: float
    counter: Tensor  # int64 (seed, step), each below 2^32; a tensor, so that it can stay on a GPU


@dataclass(frozen=True)
class Term:
    """Describes a head on [Φ, extra], and the loss of its results, summed over typed groups."""

    head: Tensor  # flat: hidden weight and bias, then output weight and bias
    groups: tuple[int, ...]  # 0: a number, by squared error; 1: a logit; more: that many classes
    labels: Tensor | None  # [batch, steps, groups], NaN where not measured; None means uniform
    extra: Tensor | None = None  # [batch, steps, width]
    factor: Tensor | float = 1.0  # its weight in the gradients
    learns: bool = False  # whether the head's gradient is wanted
    weights: Tensor | None = None  # [batch, steps]: each row's weight in the loss; None means 1
    detached: bool = False  # whether the trunk learns nothing from it


@dataclass(frozen=True)
class Regression:
    """Describes the plan head's loss at each depth. At the first, a step's target is its label. At
    a later one it is what the teacher expects from the next step, under the rest of the plan.

    Only scored steps are read. In an objective, the head learns when the trunk does.
    """

    head: PlanHead
    teacher: Tensor  # weights, laid out as the head's
    values: Tensor  # [batch, steps, width]: each step's own inputs, then its fading sums
    next_phi: Tensor | None  # Φ and the values of each step's next one. With None they are ...
    next_values: Tensor | None  # ... the following step's in the sequence, which must have one.
    plans: Tensor  # [batch, steps, depth, treatments]; the first is the treatment really given
    labels: Tensor  # [batch, steps, outcomes], NaN where not measured
    shifts: Tensor  # the same shape. In this step's frame, a mean from the next step ...
    ratios: Tensor  # ... is shift + ratio * mean. A shift of NaN leaves only the first depth.
    weights: Tensor  # [batch, steps]: each row's weight in the loss
    factors: Tensor  # [depth]: each depth's weight in the gradients


@dataclass(frozen=True)
class Objective:
    """Describes the sum of some terms, and perhaps of a regression, over the scored steps."""

    terms: tuple[Term, ...]
    scored: Tensor  # [batch, steps], bool; false past each length
    dropout: Dropout | None = None
    trains_trunk: bool = False
    regression: Regression | None = None
    phi: Tensor | None = None  # to be filled with Φ, at least at the steps that a loss reads


@dataclass(frozen=True)
class Cache:
    """Holds the keys and values of histories. Cells past a history's end are 0."""

    memory: Tensor  # [units, config.cached, capacity]
    static: Tensor  # [units, width]
    lasting: bool = False  # whether many questions will read it, as those to a serving state do

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Views the tensors of a cache on the CPU, once for all of a serving state's steps."""
        return self.memory.numpy(), self.static.numpy()

    @staticmethod
    def capacity(steps: int) -> int:
        return -(-steps // CACHE_UNIT) * CACHE_UNIT


@dataclass(frozen=True)
class Branches:
    """Holds futures that each read the first `seen` steps of a cached history, then their own."""

    cache: Cache
    unit: Tensor  # [branches], int64: the history's row in the cache
    seen: Tensor  # [branches], int64
    split: Tensor  # [branches], int64: how many steps, from the history's first, have covariates
    own: Tensor  # [branches, room, config.cached]
    taken: int = 0  # own steps so far

    @staticmethod
    def at(cache: Cache, unit: Tensor, seen: Tensor, room: int) -> "Branches":
        own = cache.memory.new_empty(len(unit), room, cache.memory.shape[1])
        return Branches(cache, unit, seen, seen, own)

    def select(self, index: Tensor) -> "Branches":
        """Forks, drops and reorders branches. The histories are not copied."""
        chosen = self.unit[index], self.seen[index], self.split[index], self.own[index]
        return Branches(self.cache, *chosen, self.taken)

    def with_covariates(self, which: Tensor | bool = True) -> "Branches":
        """Gives the next step covariates. A branch that has gone without them stays without."""
        unbroken = self.split == self.seen + self.taken
        return replace(self, split=self.split + (unbroken & which))

    def advanced(self) -> "Branches":
        return replace(self, taken=self.taken + 1)


class NextSteps(NamedTuple):
    """Holds one further step for each of some cached histories."""

    row: np.ndarray  # of the cache
    seen: np.ndarray  # the steps that it holds so far
    inputs: np.ndarray  # as EncodedUnits.inputs has them


class Forecast(NamedTuple):
    """Holds what the plan head needs to follow some regimes from some origins."""

    phi: Tensor | np.ndarray  # [origins, width]; a state has it as an array
    values: np.ndarray  # [origins, width]: a step's inputs, straightened, and then any fading sums
    level: np.ndarray  # [origins, outcomes]
    plans: np.ndarray  # [origins, or 1 for them all, regimes, horizon, width]


@dataclass(frozen=True)
class Start:
    """Holds the origins of some futures, in histories that have been read."""

    cache: Cache
    row: np.ndarray  # of the cache
    seen: np.ndarray  # its steps through the origin
    phi: Tensor  # at the origin

    def __getitem__(self, index: np.ndarray) -> "Start":
        return Start(self.cache, self.row[index], self.seen[index], self.phi[index])


@dataclass(frozen=True)
class Rollout:
    """Holds fixed plans for futures that have no covariates after their origins."""

    start: Start
    level: np.ndarray  # [futures, outcomes], at the origins
    plans: np.ndarray  # [futures, horizon, width]
    outcomes: tuple[Outcome, ...]  # how the head's results become levels, and those become inputs


@dataclass(frozen=True)
class Simulation:
    """Holds queries whose futures are to be drawn. Arrays have a row for each query."""

    head: JointHead
    start: Start
    values: np.ndarray  # [queries, columns], float64: at the origins, as Columns.names has them
    keys: np.ndarray  # [queries, draws], uint32: they settle each draw's random numbers
    plans: np.ndarray  # [queries, horizon, treatments], float64; NaN if natural, or under a rule
    rule: np.ndarray  # the same shape, int64: an index into `rules`, or -1
    rules: tuple[Rule, ...]  # the kernels take only TextRules
    traced: bool  # whether every column's values are wanted


class Simulated(NamedTuple):
    """Holds the drawn futures. Each array is float64 [queries, draws, horizon, width]."""

    means: np.ndarray  # of the outcomes, given the draw so far
    drawn: np.ndarray  # the outcomes themselves
    trace: np.ndarray | None  # all columns, as last measured


@dataclass(frozen=True)
class Mask:
    """The query at step i reads the keys j <= i with j < keys and i - j < context, less any
    dropout. A sequence's queries stand at the steps from its start, and none is past the last."""

    queries: Tensor  # [batch], int64
    keys: Tensor  # [batch], int64
    context: int | None
    starts: Tensor | None = None  # [batch], int64; None means 0
    dropout: Dropout | None = None


@dataclass
class Optimiser:
    """Holds flat weights, with Adam's two moments and the weights' moving average."""

    weights: Tensor
    mean: Tensor
    square: Tensor
    average: Tensor

    @staticmethod
    def of(weights: Tensor) -> "Optimiser":
        zeros = torch.zeros_like
        return Optimiser(weights.clone(), zeros(weights), zeros(weights), weights.clone())


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def represent(
        self, config: Config, trunk: Tensor, streams: Streams, dropout: Dropout | None
    ) -> Tensor:
        """Gives Φ, [batch, steps, representation], differentiable, and 0 past each length."""

    def differentiate(
        self, config: Config, trunk: Tensor, streams: Streams, objective: Objective
    ) -> tuple[Tensor, Tensor]:
        """Gives each term's and depth's loss, without its factor, and the wanted gradients end to
        end: the trunk's, then the heads'. A backend may fuse definitions.differentiate."""

    def regress(self, phi: Tensor, regression: Regression, scored: Tensor) -> tuple[Tensor, Tensor]:
        """Gives each depth's loss on a fixed Φ, and the plan head's gradient."""

    def prefill(self, config: Config, trunk: Tensor, streams: Streams) -> tuple[Tensor, Cache]:
        """Gives Φ, and the cache from which any step of these histories can be an origin."""

    def decode_step(
        self, config: Config, trunk: Tensor, branches: Branches, inputs: tuple[Tensor, ...]
    ) -> Tensor:
        """Gives Φ of each branch's next step, whose keys and values go to own[:, taken].

        `inputs` are [branches, width]. Covariates are read where the split covers the step, and
        may be left out if it nowhere does.
        """

    def extend(self, runner: Runner, cache: Cache, steps: NextSteps) -> np.ndarray:
        """Writes one more step of some histories into their cache, and gives Φ there."""

    def roll_out(self, runner: Runner, rollout: Rollout) -> np.ndarray:
        """Gives the outcomes, [futures, horizon, outcomes]. definitions.roll_out defines this in
        terms of `decode_step`; a backend may fuse it."""

    def simulate(self, runner: Runner, simulation: Simulation) -> Simulated:
        """Draws whole futures. definitions.py defines this in terms of `decode_step`."""

    def chain_losses(self, chain: Chain, weights: Tensor, rows: Examples) -> tuple[Tensor, Tensor]:
        """Computes Chain.losses. The first result is differentiable in the weights and context."""

    def unroll(
        self, head: PlanHead, phi: Tensor, values: np.ndarray, plans: np.ndarray
    ) -> np.ndarray:
        """Gives the plan head's results, [futures, horizon, outcomes], as plan_head.unroll does."""

    def forecast(self, head: PlanHead, columns: Columns, asked: Forecast) -> np.ndarray:
        """Unrolls, and decodes the results to outcomes: [origins, regimes, horizon, outcomes]."""

    def attention(self, q: Tensor, k: Tensor, v: Tensor, tables: Tensor, mask: Mask) -> Tensor:
        """Attends over q, k and v, each [batch, heads, steps, width]. `tables` stacks RK and RV.
        q may have fewer steps, and a multiple of the heads; neighbours then share a key's head."""

    def adam_ema(self, optimiser: Optimiser, grad: Tensor, schedule: Tensor) -> None:
        """Updates in place. `schedule` is float64 (update from 1, learning rate, EMA decay)."""

    def bucket(
        self, lengths: np.ndarray, batch_size: int, token_budget: int, seed: int, epoch: int
    ) -> list[np.ndarray]:
        """Groups sequences of similar length into shuffled batches; see csrc/bucketing.h."""

    def pack(
        self, rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray
    ) -> None:
        """Sets out[b, t] = rows[starts[b] + t] for t < lengths[b], and 0 beyond."""

    def release(self) -> None:
        """Hands back the working memory that is kept between calls."""
