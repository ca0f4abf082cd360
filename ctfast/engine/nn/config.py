"""Gives a network's sizes, and the names and shapes of its weights in their flat buffers.

A network has two buffers, one for each optimiser: the backbone, which is the trunk and then the
outcome head, and its method's own heads. The C++ and Triton kernels cut the trunk for themselves,
and tests/engine/nn/test_layout.py holds both to this table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ctfast.base import limits
from ctfast.base.errors import InputError, whole

STREAMS = ("treatments", "outcomes", "covariates")
FAR_FROM = 256  # where a query sees more keys than this, attention on a GPU takes a second launch
Shapes = dict[str, tuple[int, ...]]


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
        """Gives the width of each stream's input."""
        return (self.treatments, self.outcomes, self.covariates)[: 3 if self.covariates else 2]

    @property
    def streams(self) -> tuple[str, ...]:
        return STREAMS[: len(self.widths)]

    @property
    def head_width(self) -> int:
        return self.hidden // self.heads

    @property
    def lookback(self) -> int | None:
        """Tells how many earlier steps can affect a step, if there is a context."""
        return None if self.context is None else self.layers * (self.context - 1)

    @cached_property
    def cached(self) -> int:
        """Counts a cached step's floats: [layers, streams, readers, key or value, hidden]."""
        return self.layers * len(self.widths) ** 2 * 2 * self.hidden

    def dropout_site(self, layer: int, stream: int, place: int) -> int:
        """A stream has a site for each stream that it reads, then two in its feed-forward net. The
        mean over streams takes the first site after the last block."""
        streams = len(self.widths)
        return (layer * streams + stream) * (streams + 2) + place


def linear_shapes(names: list[str], outputs: int, inputs: int) -> Shapes:
    """Lays out maps of one input side by side, so that a kernel can apply them as one matrix."""
    weights: Shapes = {f"{name}.weight": (outputs, inputs) for name in names}
    return weights | {f"{name}.bias": (outputs,) for name in names}


def _norm(name: str, width: int) -> Shapes:
    return {f"{name}.norm.weight": (width,), f"{name}.norm.bias": (width,)}


def head_shapes(name: str, inputs: int, hidden: int, outputs: int) -> Shapes:
    first = linear_shapes([f"{name}.hidden"], hidden, inputs)
    return first | linear_shapes([f"{name}.out"], outputs, hidden)


def _block(config: Config, layer: int, a: str) -> Shapes:
    """Lays out the weights of the stream `a` in one block."""
    d = config.hidden
    streams = config.streams
    mine = f"blocks.{layer}.{a}"
    read = [f"blocks.{layer}.{b}.reads_{a}.{part}" for b in streams for part in ("key", "value")]
    shapes = linear_shapes([f"{mine}.reads_{a}.query", *read], d, d)
    shapes |= linear_shapes([f"{mine}.reads_{b}.query" for b in streams if b != a], d, d)
    for b in streams:
        shapes |= _norm(f"{mine}.reads_{b}", d)
    shapes |= linear_shapes([f"{mine}.feed_forward.up"], 4 * d, d)
    shapes |= linear_shapes([f"{mine}.feed_forward.down"], d, 4 * d)
    return shapes | _norm(f"{mine}.feed_forward", d)


class Part:
    """Cuts one flat buffer into named tensors."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self.sizes = [math.prod(shape) for shape in shapes.values()]
        self.size = sum(self.sizes)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        if torch.compiler.is_exporting():  # ONNX Runtime cannot load a split into so many
            cuts: Sequence[Tensor] = [flat[a:b] for a, b in pairwise([0, *accumulate(self.sizes)])]
        else:
            cuts = flat.split(self.sizes)
        pieces = zip(self.shapes.items(), cuts, strict=True)
        return {name: piece.view(shape) for (name, shape), piece in pieces}

    def flatten(self, tensors: dict[str, Tensor]) -> Tensor:
        return torch.cat([tensors[name].flatten() for name in self.shapes]).float()

    def initial(self, generator: torch.Generator | None) -> Tensor:
        """Tables start as N(0, 1), norms as the identity, and linear maps as PyTorch's do."""
        flat = torch.empty(self.size)
        for name, tensor in self.views(flat).items():
            owner, _, kind = name.rpartition(".")
            if not owner:
                tensor.normal_(generator=generator)
            elif owner.endswith(".norm"):
                tensor.fill_(kind == "weight")
            else:
                bound = max(self.shapes[f"{owner}.weight"][1], 1) ** -0.5
                tensor.uniform_(-bound, bound, generator=generator)
        return flat


class Layout:
    """Holds the parts of a network's weights. `classifier` is the paper's head on the treatment."""

    def __init__(self, config: Config) -> None:
        d = config.hidden
        table = (config.max_distance + 1, config.head_width)
        before: Shapes = {"relative_keys": table, "relative_values": table}
        for stream, width in zip(config.streams, config.widths, strict=True):
            before |= linear_shapes([f"embed.{stream}"], d, width)
        before |= linear_shapes(["embed.static"], d, config.static)
        blocks: Shapes = {}
        for layer in range(config.layers):
            for stream in config.streams:
                blocks |= _block(config, layer, stream)
        after = linear_shapes(["representation"], config.representation, d)
        trunk = before | blocks | after
        phi = config.representation
        hidden = config.head_hidden

        self.before = Part(before)
        self.blocks = Part(blocks)
        self.after = Part(after)
        self.trunk = Part(trunk)
        self.outcome = Part(head_shapes("outcome", phi + config.treatments, hidden, config.targets))
        self.backbone = Part(trunk | self.outcome.shapes)
        self.classifier = Part(head_shapes("classifier", phi, hidden, sum(config.treatment_groups)))
        if (size := self.backbone.size + self.classifier.size) > limits.PARAMETERS:
            raise InputError(
                f"the network would have {size:,} parameters and the limit is "
                f"{limits.PARAMETERS:,}; lower hidden or layers"
            )

    def split(self, backbone: Tensor) -> tuple[Tensor, ...]:
        """Splits the backbone into the trunk and the outcome head."""
        return backbone.split([self.trunk.size, self.outcome.size])


_cached = lru_cache(maxsize=64)(Layout)


def layout_of(config: Config) -> Layout:
    """Gives the layout, from a cache except under torch.compile, which cannot look into one."""
    return Layout(config) if torch.compiler.is_compiling() else _cached(config)
