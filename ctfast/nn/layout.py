"""The names and shapes of the weights, in the order of their flat buffers.

A network has two buffers, one for each optimiser: the backbone, which is the trunk and then the
outcome head, and its method's own heads. The C++ and Triton kernels cut the trunk for themselves,
and tests/nn/test_layout.py holds both to this table.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ctfast.base import limits
from ctfast.base.errors import InputError
from ctfast.nn.config import Config

Shapes = dict[str, tuple[int, ...]]


def linear_shapes(names: list[str], outputs: int, inputs: int) -> Shapes:
    """Maps of one input. Their weights are adjacent, so a kernel can apply them as one matrix."""
    weights: Shapes = {f"{name}.weight": (outputs, inputs) for name in names}
    return weights | {f"{name}.bias": (outputs,) for name in names}


def _norm(name: str, width: int) -> Shapes:
    return {f"{name}.norm.weight": (width,), f"{name}.norm.bias": (width,)}


def head_shapes(name: str, inputs: int, hidden: int, outputs: int) -> Shapes:
    first = linear_shapes([f"{name}.hidden"], hidden, inputs)
    return first | linear_shapes([f"{name}.out"], outputs, hidden)


def _block(config: Config, layer: int, a: str) -> Shapes:
    """The share of the stream `a` in one block."""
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
    """Named tensors in one flat buffer."""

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
    """The parts of a network of some sizes. `classifier` is the paper's head on the treatment."""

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
        """The trunk and the outcome head."""
        return backbone.split([self.trunk.size, self.outcome.size])


_cached = lru_cache(maxsize=64)(Layout)


def layout_of(config: Config) -> Layout:
    """torch.compile cannot look into a cache, and needs none."""
    return Layout(config) if torch.compiler.is_compiling() else _cached(config)
