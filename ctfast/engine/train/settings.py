"""Checks the options of training, and fills in presets and the defaults that suit the data."""

import math
import sys
from dataclasses import dataclass, fields, replace
from typing import Any

from ctfast.base import limits
from ctfast.base.errors import one_of, real, whole
from ctfast.engine.methods import METHODS, Ability, Method, method_with, require
from ctfast.engine.methods.protocol import SMALL_TABLE, USUAL_BATCH
from ctfast.engine.nn.memory import slowest_for
from ctfast.engine.trajectories import Trajectories

NO_LIMIT = 1 << 40
WIDTH = 16
_WIDER = 800_000, 8_000_000  # steps, from which it doubles; see docs/scaling.md
_MOST_UPDATES = 10_000  # that a huge table is given for the sake of five epochs
_LONG_UNIT = 2048  # past this many steps, full attention would take most of the time
_CONTEXT = 64
_LONG_HORIZON = 48
_FILLED = 1200  # steps that a batch of short units is widened to
_WIDEST = 4  # times the usual batch
_FEWEST_BATCHES = 16  # in an epoch
_WARM_UP = 50  # updates
_ROUNDS = 2  # but whoever names the epochs wants the network that they give
_SMALL_UNITS = 500  # a table within this and SMALL_TABLE is small

_UNSPECIFIED = {"method": "auto", "context": "auto", "precision": "float32", "seed": 0}

# The paper's settings for its tumour benchmark.
_PAPER = {
    "encoding": "level",
    "validation": 0.0,
    "epochs": 150,
    "batch_size": 128,
    "learning_rate": 0.001,
    "schedule": "constant",
    "hidden": 16,
    "heads": 2,
    "layers": 1,
    "representation": 12,
    "head_hidden": 24,
    "dropout": 0.1,
    "crop": 0.0,
    "alpha": 0.01,
}


def alpha_ramp(epoch: float, epochs: int) -> float:
    """Gives the share of α that applies in an epoch, counted from 0."""
    return 2 / (1 + math.exp(-10 * epoch / epochs)) - 1


def widening(sequences: int, steps: int) -> float:
    """Tells how many times the usual sequences a batch takes, so that short ones give it enough
    steps. The default learning rate rises by the root of this, and the updates fall by it."""
    wanted = min(_FILLED * sequences / max(steps, 1), sequences / _FEWEST_BATCHES)
    return min(max(wanted // 32 * 32 / USUAL_BATCH, 1), _WIDEST)  # whole vectors for two threads


def _context(given: Any, longest: int) -> Any:
    automatic = _CONTEXT if longest > _LONG_UNIT else None
    return automatic if given == "auto" else given


def _needs_linear_model(options: dict[str, Any], data: Trajectories) -> bool:
    """A small table is too little for a network alone, and a context hides slow effects from it."""
    small = len(data.lengths) <= _SMALL_UNITS and data.lengths.sum() <= SMALL_TABLE
    has_context = _context(options["context"], data.lengths.max()) is not None
    return has_context or (small and options["epochs"] is None)


def _method(
    resumed: dict[str, Any], options: dict[str, Any], data: Trajectories | None
) -> type[Method]:
    """Gives the method that was asked for, or that "auto" stands for."""
    name = one_of("method", options["method"], ["auto", *METHODS])
    if name != "auto":
        return METHODS[name]
    if resumed:
        return METHODS[resumed["method"]]
    if any(options[x] is not None for x in ("preset", "alpha", "balancing")):
        return method_with(Ability.BALANCING)
    if data is None or data.covariates_change:
        return method_with(Ability.FEEDBACK)
    return method_with(Ability.LINEAR if _needs_linear_model(options, data) else Ability.BALANCING)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Says how a model is trained. What is None here is chosen from the table."""

    method: str
    preset: str | None = None
    context: int | str | None  # here None means all steps
    balancing: str = "confusion"
    precision: str
    seed: int
    horizon: int | None = None
    encoding: str = "auto"
    validation: float = 0.1
    epochs: int | None = None
    patience: int | None = None
    batch_size: int | None = None
    token_budget: int | None = None
    learning_rate: float | None = None
    schedule: str = "decay"
    hidden: int | None = None
    heads: int | None = None
    layers: int = 2
    representation: int | None = None
    head_hidden: int | None = None
    max_distance: int = 15
    dropout: float = 0.1
    crop: float = 0.3
    alpha: float = 0.0
    ensemble: int = 1
    refits: int = 0
    memory: int | str | None = None  # see Config.memory
    rounds: int = 1  # of the epochs, at most; above 1, training decides for itself what to keep

    @staticmethod
    def of(
        resumed: dict[str, Any], options: dict[str, Any], data: Trajectories | None = None
    ) -> "Settings":
        """Reads `fit`'s arguments. One that is None is the checkpoint's, the method's, the preset's
        or the default. Without `data`, the defaults that depend on it are provisional."""
        names = [field.name for field in fields(Settings)]
        options = dict.fromkeys(names) | _UNSPECIFIED | options
        chosen: dict[str, Any] = dict.fromkeys(_UNSPECIFIED)  # a None that stays is refused
        if options["preset"] is not None:
            one_of("preset", options["preset"], ["paper"])
            chosen |= _PAPER
        if options["token_budget"] is not None:
            chosen.pop("batch_size", None)
        method = _method(resumed, options, data)
        if Ability.LINEAR in method.abilities and not resumed:
            chosen |= {"memory": "auto", "rounds": 1 if options["epochs"] else _ROUNDS}
        if options["alpha"]:
            require(method, Ability.BALANCING, "alpha")
        if options["balancing"] is not None:
            require(method, Ability.BALANCING, "balancing")
        chosen |= method.defaults
        if data and Ability.DEPTH in method.abilities and data.lengths.max() > _LONG_UNIT:
            chosen["horizon"] = _LONG_HORIZON
        if data and data.columns.final:
            chosen = method.event_defaults | chosen
        chosen |= {name: resumed[name] for name in names if name in resumed}
        chosen |= {x: options[x] for x in names if options[x] is not None or x == "context"}
        chosen["method"] = method.name
        return Settings(**chosen)._checked()

    def _checked(self) -> "Settings":
        """Refuses values out of range, and turns all numbers into plain Python ones."""
        one_of("encoding", self.encoding, ("auto", "level", "change", "relative"))
        one_of("balancing", self.balancing, ("confusion", "reversal"))
        one_of("schedule", self.schedule, ("decay", "constant"))
        most = dict.fromkeys(("epochs", "patience", "batch_size", "token_budget"), NO_LIMIT)
        most |= dict.fromkeys(("hidden", "heads", "representation", "head_hidden"), limits.WIDTH)
        most["horizon"] = limits.DEPTH
        if self.context != "auto":
            most["context"] = limits.STEPS
        given: dict[str, Any] = {
            name: whole(name, getattr(self, name), 1, bound)
            for name, bound in most.items()
            if getattr(self, name) is not None
        }
        if self.learning_rate is not None:
            given["learning_rate"] = real("learning_rate", self.learning_rate, sys.float_info.min)
        fewest_refits = limits.FEWEST_REFITS if self.refits else 0
        return replace(
            self,
            **given,
            validation=real("validation", self.validation, 0, 1),
            layers=whole("layers", self.layers, 1, limits.LAYERS),
            max_distance=whole("max_distance", self.max_distance, 0, limits.MAX_DISTANCE),
            dropout=real("dropout", self.dropout, 0, 1),
            crop=real("crop", self.crop, 0, 1),
            alpha=real("alpha", self.alpha, 0),
            ensemble=whole("ensemble", self.ensemble, 1, limits.NETWORKS),
            refits=whole("refits", self.refits, fewest_refits, limits.NETWORKS),
            seed=whole("seed", self.seed, 0, 2**32 - 1),
        )

    def sizes(self, longest: int, steps: int) -> dict[str, Any]:
        """Gives the network's sizes, for a table of that many steps and its `longest` unit's."""
        usual = WIDTH << sum(steps >= least for least in _WIDER)
        hidden = self.hidden or (8 * self.heads if self.heads else usual)
        heads = self.heads or max(n for n in range(1, max(hidden // 8, 1) + 1) if hidden % n == 0)
        return {
            "hidden": hidden,
            "heads": heads,
            "layers": self.layers,
            "max_distance": self.max_distance,
            "context": _context(self.context, longest),
            "representation": self.representation or hidden,
            "head_hidden": self.head_hidden or max(hidden, 24),
            "memory": slowest_for(longest) if self.memory == "auto" else self.memory,
        }

    def with_batch_limits(self, windows: int, on_gpu: bool, widened: float = 1) -> "Settings":
        """Fills in a batch's limits. A small table still gets sixteen updates an epoch. A GPU takes
        more, but fewer steps for a larger network, to keep activations within about 4 GB."""
        if self.batch_size or self.token_budget:
            return self
        assert self.hidden
        most = round(USUAL_BATCH * (_WIDEST if on_gpu else widened))
        steps = min(max((1 << 22) // (self.hidden * self.layers), 4096), 65_536) if on_gpu else 4096
        return replace(
            self, batch_size=min(max(windows // _FEWEST_BATCHES, 4), most), token_budget=steps
        )

    def with_duration(self, batches: int, updates: float) -> "Settings":
        """Fills in the epochs and the patience, for that many batches in an epoch."""
        fewest = min(math.ceil(_MOST_UPDATES / batches), 5)
        epochs = self.epochs or min(max(math.ceil(updates / batches), fewest), 200)
        return replace(self, epochs=epochs, patience=self.patience or max(epochs // 4, 10))

    def rate(self, progress: float, updates: int) -> float:
        """Gives the learning rate after that share of the epochs, and that many updates."""
        assert self.learning_rate
        if self.schedule == "constant":
            return self.learning_rate
        return self.learning_rate * min((updates + 1) / _WARM_UP, (1 - progress) / 0.7, 1)

    def cropped(self, progress: float) -> float:
        """Gives the share of units to crop. It falls to 0, so that true beginnings come last."""
        return self.crop * min(max(0.9 - progress, 0) / 0.2, 1)
