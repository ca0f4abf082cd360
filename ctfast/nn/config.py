"""The sizes of a network."""

from dataclasses import dataclass, fields
from functools import cached_property

from ctfast.base import limits
from ctfast.base.errors import InputError, whole

STREAMS = ("treatments", "outcomes", "covariates")


@dataclass(frozen=True, kw_only=True)
class Config:
    """Holds the sizes of a network.

    Args:
        treatments, outcomes, covariates, static: The widths of the inputs.
        targets: The width of the outcome head's result.
        treatment_groups: Each treatment's logits: 1 if it is binary, and otherwise its classes.
        hidden, heads, layers, max_distance, context, representation, head_hidden: As for `fit`.
        memory: The longest time constant of the fading sums, if the plan head has a linear model.

    Example: ctfast.Config(treatments=1, outcomes=1, targets=1, treatment_groups=(1,), hidden=32)
    """

    treatments: int
    outcomes: int
    covariates: int = 0
    static: int = 0
    targets: int
    treatment_groups: tuple[int, ...]
    hidden: int = 16
    heads: int = 2
    layers: int = 1
    max_distance: int = 15
    context: int | None = None
    representation: int = 16
    head_hidden: int = 24
    memory: int | None = None

    def __post_init__(self) -> None:
        bounds = {
            "covariates": (0, limits.WIDTH),
            "static": (0, limits.WIDTH),
            "hidden": (2, limits.WIDTH),  # Norm divides by hidden - 1
            "layers": (1, limits.LAYERS),
            "max_distance": (0, limits.MAX_DISTANCE),
            "context": (1, limits.STEPS),
            "memory": (2, limits.STEPS),
        }
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if name == "treatment_groups":
                value = tuple(whole("a treatment group", size, 1, limits.WIDTH) for size in value)
            elif name not in ("context", "memory") or value is not None:
                value = whole(name, value, *bounds.get(name, (1, limits.WIDTH)))
            object.__setattr__(self, name, value)
        if not self.treatment_groups:
            raise InputError("treatment_groups must have an entry for each treatment")
        if self.hidden % self.heads:
            raise InputError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")

    @property
    def widths(self) -> tuple[int, ...]:
        """Of each stream's input."""
        return (self.treatments, self.outcomes, self.covariates)[: 3 if self.covariates else 2]

    @property
    def streams(self) -> tuple[str, ...]:
        return STREAMS[: len(self.widths)]

    @property
    def head_width(self) -> int:
        return self.hidden // self.heads

    @property
    def lookback(self) -> int | None:
        """How many earlier steps can affect a step, if there is a context."""
        return None if self.context is None else self.layers * (self.context - 1)

    @cached_property
    def cached(self) -> int:
        """Floats in a cache for each step: [layers, streams, readers, key or value, hidden]."""
        return self.layers * len(self.widths) ** 2 * 2 * self.hidden

    def dropout_site(self, layer: int, stream: int, place: int) -> int:
        """A stream has a site for each stream that it reads, then two in its feed-forward net. The
        mean over streams takes the first site after the last block."""
        streams = len(self.widths)
        return (layer * streams + stream) * (streams + 2) + place
