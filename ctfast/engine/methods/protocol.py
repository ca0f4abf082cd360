"""Says what a method supplies. The layers above know a method through this alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ctfast.engine.backends.interface import Runner
from ctfast.engine.methods.step import Learner, Total
from ctfast.engine.nn.batches import Batch, Streams
from ctfast.engine.nn.columns import Columns
from ctfast.engine.nn.config import Config, Part, Shapes
from ctfast.engine.nn.regimes import Regimes
from ctfast.engine.prefill import Chunk
from ctfast.engine.trajectories import Trajectories

Constants = dict[str, Tensor]  # fitted before a network's first epoch, and then left alone
SMALL_TABLE = 25_000  # rows; so few are too little for a network alone
USUAL_BATCH = 64  # units


def weight_power(columns: Columns) -> float:
    """Gives the power of the inverse propensities that weight training's rows. An event tells so
    little that the full weights would add more noise than they remove bias."""
    return 0.5 if columns.final else 1.0


class Ability(Enum):
    """Names what only some methods can do. Each method has just one of DRAWS and CALIBRATION."""

    RULES = auto()  # takes a rule as a plan; with DRAWS, it also simulates the natural course
    DRAWS = auto()  # answers with a mean over draws, whose quantiles are its intervals
    CALIBRATION = auto()  # takes its intervals from its errors on held-out units
    BALANCING = auto()  # trains with alpha
    DEPTH = auto()  # trains for the horizon in its settings
    FEEDBACK = auto()  # is right where a covariate drives both treatment and outcome
    GRADIENTS = auto()  # its answers are a differentiable function of its inputs
    LINEAR = auto()  # adds to a linear model with memory, which its initial heads leave as it is
    SUMMARY = auto()  # reads no keys and values after the origin; its predictor has `across`


class Sampling(NamedTuple):
    """Holds the checked options of a question."""

    draws: int = 1  # for each network
    seed: int = 0
    interval: float | None = None  # with one, answers have bounds
    hazards: bool = False  # whether events are answered as hazards, and not as risks
    progress: bool = False  # whether a bar shows how far the rollout has come
    traced: bool = False  # whether answers have every column's drawn values


@dataclass(frozen=True)
class Trained:
    """Holds one trained network's weights and log."""

    backbone: Tensor
    heads: Tensor  # its method's own
    constants: Constants
    log: list[dict[str, Any]]  # the losses of each epoch
    best_epoch: int  # 0 if the heads add nothing to the linear model


class Answers(NamedTuple):
    """Holds one network's answers. The last two fields are for a method that draws."""

    mean: np.ndarray  # [queries, steps, outcomes], among the futures that have not ended
    drawn: np.ndarray | None = None  # [queries, draws, steps, outcomes]
    trace: dict[str, np.ndarray] | None = None  # each column's values: [queries, draws, steps]


class Futures(Protocol):
    """Futures fork and take a step at a time. Treatments are doses or level codes, with a row for
    each future. How many draws stand behind a future is the method's own affair."""

    def select(self, index: np.ndarray) -> "Futures":
        """Forks, drops and reorders the futures."""

    def expected(self, index: np.ndarray, treatments: np.ndarray) -> np.ndarray:
        """Gives some futures' mean next outcomes, [len(index), outcomes]. None of them moves."""

    def after(self, treatments: np.ndarray) -> "Futures":
        """Gives all the futures one step on."""


# Answers some regimes from each of some origins, as [origins, regimes, horizon, outcomes]. It takes
# their Φ, values and levels, as a Forecast has them.
Across = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class Predictor(Protocol):
    """Answers a chunk's queries with one trained network."""

    def futures(self, chunk: Chunk, room: int, sampling: Sampling) -> Futures:
        """Starts futures at the origins, with room for that many steps."""

    def follow(self, chunk: Chunk, regimes: Regimes, sampling: Sampling) -> Answers:
        """Gives the answers from those origins under whole regimes."""


class TensorQuestion(NamedTuple):
    """Holds a question as tensors. It is asked from the last step of each history."""

    represent: Callable[[Streams], Tensor]  # gives Φ
    streams: Streams
    levels: Tensor  # [units, outcomes], float64
    plans: Tensor  # [units, plans, horizon, width]


class Method(ABC):
    """A method is a way to learn and answer a plan, for one table and size of network."""

    name: ClassVar[str]  # in `fit(method=)` and in files
    title: ClassVar[str]  # in a sentence
    abilities: ClassVar[frozenset[Ability]]
    defaults: ClassVar[dict[str, Any]] = {}  # where they differ from those of Settings
    event_defaults: ClassVar[dict[str, Any]] = {}  # and where they differ, with a final outcome
    masks_covariates: ClassVar[bool] = False  # whether it also trains with later covariates hidden
    reads_ahead: ClassVar[bool] = False  # whether it trains on Φ of each scored step's next one
    updates: ClassVar[int] = 3000  # by default: a minute or two on two cores, at default sizes
    slack: ClassVar[float] = 0.0  # a later epoch is kept within this share of the lowest loss

    learning_rate: float = 0.01  # by default, for a batch of the usual size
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
        """Gives `Batch.targets` as a named tuple of float32 [steps, width] arrays. Anything that it
        learns must come from each unit's first `kept` rows, since the rest are held out."""

    def targeter(self, data: Trajectories, kept: np.ndarray) -> Callable[[Trajectories], Any]:
        """Gives the function that makes further units' targets, by what it learns from a sample."""
        return lambda units: self.targets(units, units.lengths)

    def fit_constants(
        self, batches: Iterable[Batch], on: torch.device, total: Total, first: Constants | None
    ) -> Constants:
        """Fits a network's constants. A later network is given those of the `first`."""
        return {}

    def chosen(self, constants: Constants) -> dict[str, Any]:
        """Gives what `Model.settings` tells of the constants."""
        return {}

    @abstractmethod
    def learner(self, settings: dict[str, Any], constants: Constants, on: torch.device) -> Learner:
        """Gives the method's losses and updates, for one network."""

    @abstractmethod
    def predictor(self, runner: Runner, network: Trained, member: int) -> Predictor:
        """Readies a network to answer. Each `member` of an ensemble draws its own numbers."""

    def expected(self, question: TensorQuestion, network: Trained) -> Tensor:
        """Gives the means of Predictor.follow, [units, plans, horizon, outcomes], in operations
        that torch.export takes. Only a method with GRADIENTS can."""
        raise NotImplementedError
