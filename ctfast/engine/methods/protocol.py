"""Says what a method supplies. The layers above know a method through this alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ctfast.engine.backends.decoding import Runner
from ctfast.engine.backends.interface import Start
from ctfast.engine.methods.step import Learner, Total
from ctfast.engine.nn.batches import Batch, Streams
from ctfast.engine.nn.columns import Columns
from ctfast.engine.nn.config import Config, Part, Shapes
from ctfast.engine.nn.regimes import Regimes
from ctfast.engine.prefill import Snapshot
from ctfast.engine.trajectories import Trajectories

Constants = dict[str, Tensor]  # fitted before a network's first epoch, and then left alone
SMALL_TABLE = 25_000  # rows; so few are too little for a network alone


def weight_power(columns: Columns) -> float:
    """Of the inverse chances that weight training's rows. An event tells so little that the full
    weights would add more noise than they remove bias."""
    return 0.5 if columns.final else 1.0


class Ability(Enum):
    """What only some methods can do. Each has just one of DRAWS and CALIBRATION."""

    RULES = auto()  # takes a rule as a plan; with DRAWS, it also simulates the natural course
    DRAWS = auto()  # answers with a mean over draws, whose quantiles are its intervals
    CALIBRATION = auto()  # takes its intervals from its errors on held-out units
    BALANCING = auto()  # trains with alpha
    DEPTH = auto()  # trains for the horizon in its settings
    FEEDBACK = auto()  # is right where a covariate drives both treatment and outcome
    GRADIENTS = auto()  # its answers are a differentiable function of its inputs
    LINEAR = auto()  # adds to a linear model with memory, which its initial heads leave as it is


@dataclass(frozen=True)
class Sampling:
    """The checked options of a question."""

    draws: int = 1  # for each network
    seed: int = 0
    interval: float | None = None  # with one, answers have bounds
    hazards: bool = False  # whether events are answered as hazards, and not as risks
    traced: bool = False  # whether answers have every column's drawn values


@dataclass(frozen=True)
class Trained:
    """One network."""

    backbone: Tensor
    heads: Tensor  # its method's own
    constants: Constants
    log: list[dict[str, Any]]  # the losses of each epoch
    best_epoch: int  # 0 if the heads add nothing to the linear model


class Answers(NamedTuple):
    """One network's. The last two are for a method that draws."""

    mean: np.ndarray  # [queries, steps, outcomes], among the futures that have not ended
    drawn: np.ndarray | None = None  # [queries, draws, steps, outcomes]
    trace: dict[str, np.ndarray] | None = None  # each column's values: [queries, draws, steps]


class Futures(Protocol):
    """Futures that fork and take a step at a time. Treatments are doses or level codes, with a row
    for each future. How many draws stand behind a future is the method's own affair."""

    def select(self, index: np.ndarray) -> "Futures":
        """Forks, drops and reorders them."""

    def expected(self, index: np.ndarray, treatments: np.ndarray) -> np.ndarray:
        """The mean next outcomes of some of them, [len(index), outcomes]. None of them moves."""

    def after(self, treatments: np.ndarray) -> "Futures":
        """All of them, one step on."""


class Predictor(Protocol):
    """One trained network. `start` and `snapshot` have a row for each query."""

    def futures(self, start: Start, snapshot: Snapshot, room: int, sampling: Sampling) -> Futures:
        """At the origins, with room for that many steps."""

    def follow(
        self, start: Start, snapshot: Snapshot, regimes: Regimes, sampling: Sampling
    ) -> Answers:
        """Those futures under whole regimes."""


class TensorQuestion(NamedTuple):
    """A question as tensors, from the last step of each history."""

    represent: Callable[[Streams], Tensor]  # gives Φ
    streams: Streams
    levels: Tensor  # [units, outcomes], float64
    plans: Tensor  # [units, plans, horizon, width]


class Method(ABC):
    """A way to learn and answer a plan, for one table and size of network."""

    name: ClassVar[str]  # in `fit(method=)` and in files
    title: ClassVar[str]  # in a sentence
    abilities: ClassVar[frozenset[Ability]]
    defaults: ClassVar[dict[str, Any]] = {}  # where they differ from those of Settings
    event_defaults: ClassVar[dict[str, Any]] = {}  # and where they differ, with a final outcome
    masks_covariates: ClassVar[bool] = False  # whether it also trains with later covariates hidden
    reads_ahead: ClassVar[bool] = False  # whether it trains on Φ of each scored step's next one
    updates: ClassVar[int] = 3000  # by default: a minute or two on two cores, at default sizes
    slack: ClassVar[float] = 0.0  # a later epoch is kept within this share of the lowest loss

    ema_decay: float = 0.99
    heads: Part  # the layout of its own heads, which are the second buffer of weights

    def __init__(self, columns: Columns, config: Config) -> None:
        self.columns = columns
        self.config = config
        self.step_floats = config.cached  # the memory that one step of one future takes
        self.constants: Shapes = {}  # those that a network may have

    def initial_heads(self, generator: torch.Generator) -> Tensor:
        return self.heads.initial(generator)

    @abstractmethod
    def targets(self, data: Trajectories, kept: np.ndarray) -> Any:
        """A named tuple of float32 [steps, width] arrays, which become `Batch.targets`. Anything
        that it learns must come from each unit's first `kept` rows, since the rest are held out."""

    def fit_constants(
        self, batches: Iterable[Batch], on: torch.device, total: Total, first: Constants | None
    ) -> Constants:
        """`first` are those of the model's first network, if this is a later one."""
        return {}

    def chosen(self, constants: Constants) -> dict[str, Any]:
        """What `Model.settings` tells of them."""
        return {}

    @abstractmethod
    def learner(self, settings: dict[str, Any], constants: Constants, on: torch.device) -> Learner:
        """Its losses and updates."""

    @abstractmethod
    def predictor(self, runner: Runner, network: Trained, member: int) -> Predictor:
        """`member` is the network's place in its ensemble, so that each draws its own numbers."""

    def expected(
        self, question: TensorQuestion, outcome_head: Tensor, heads: Tensor, constants: Constants
    ) -> Tensor:
        """With GRADIENTS: the means of Predictor.follow, [units, plans, horizon, outcomes], in
        operations that torch.export takes."""
        raise NotImplementedError
