"""The options of `fit`: their checks, and the defaults that depend on the table."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

from ctfast import limits
from ctfast.encodings import ENCODINGS
from ctfast.errors import one_of, real, whole
from ctfast.trainer import BALANCING

NO_LIMIT = 1 << 40
_LONG_UNIT, _CONTEXT = 2048, 64  # past this many steps, full attention would take most of the time
_UPDATES = 3000  # a minute or two on two cores, at the default sizes


@dataclass(frozen=True, kw_only=True)
class Settings:
    encoding: str
    validation: float
    epochs: int | None
    patience: int | None
    batch_size: int | None
    token_budget: int | None
    learning_rate: float
    hidden: int | None
    heads: int | None
    layers: int
    max_distance: int
    context: int | str | None
    dropout: float
    alpha: float
    balancing: str
    precision: str
    seed: int

    def checked(self) -> "Settings":
        """With plain Python numbers, whatever kind was given."""
        one_of("encoding", self.encoding, ("auto", *ENCODINGS))
        one_of("balancing", self.balancing, BALANCING)
        most = dict.fromkeys(("epochs", "patience", "batch_size", "token_budget"), NO_LIMIT)
        most |= {"hidden": limits.WIDTH, "heads": limits.WIDTH}
        if self.context != "auto":
            most["context"] = limits.STEPS
        counts: dict[str, Any] = {
            name: whole(name, getattr(self, name), 1, bound)
            for name, bound in most.items()
            if getattr(self, name) is not None
        }
        return replace(
            self,
            **counts,
            validation=real("validation", self.validation, 0, 1),
            learning_rate=real("learning_rate", self.learning_rate, sys.float_info.min),
            layers=whole("layers", self.layers, 1, limits.LAYERS),
            max_distance=whole("max_distance", self.max_distance, 0, limits.MAX_DISTANCE),
            dropout=real("dropout", self.dropout, 0, 1),
            alpha=real("alpha", self.alpha, 0),
            seed=whole("seed", self.seed, 0, 2**32 - 1),
        )

    def sizes(self, longest: int) -> dict[str, int | str | None]:
        """Of the network, for a table whose longest unit has that many steps."""
        hidden = self.hidden or 8 * (self.heads or 3)
        heads = self.heads or max(n for n in range(1, max(hidden // 8, 1) + 1) if hidden % n == 0)
        automatic = _CONTEXT if longest > _LONG_UNIT else None
        return {
            "hidden": hidden,
            "heads": heads,
            "layers": self.layers,
            "max_distance": self.max_distance,
            "context": automatic if self.context == "auto" else self.context,
            "representation": hidden,
            "head_hidden": max(hidden, 24),
        }

    def batch_limits(self, sequences: int) -> tuple[int | None, int | None]:
        """Sequences and steps in a batch. A small table still gets sixteen updates an epoch."""
        if self.batch_size or self.token_budget:
            return self.batch_size, self.token_budget
        return min(max(sequences // 16, 4), 64), 4096

    def duration(self, batches: int) -> tuple[int, int]:
        """Epochs and patience, for that many batches in an epoch."""
        epochs = self.epochs or min(max(math.ceil(_UPDATES / batches), 5), 200)
        return epochs, self.patience or max(epochs // 4, 10)
