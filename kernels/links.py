"""These helpers walk along G-computation's chain for a tile of rows.

ctfast/engine/nn/joint.py defines the chain and its links.
"""

from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctfast.engine.nn import joint as definition
from ctfast.kernels.arguments import constants
from ctfast.kernels.linear import Linear

LAUNCH = {"num_warps": 8, "num_stages": 1}
ROWS = tl.constexpr(32)
RESULTS = tl.constexpr(16)  # of a link, that are computed at once
HIDDEN = tl.constexpr(definition.HIDDEN)
PADDED = tl.constexpr(triton.next_power_of_2(definition.HIDDEN))
COMPONENTS = tl.constexpr(definition.COMPONENTS)
NARROWEST = tl.constexpr(definition.NARROWEST)


class Link(NamedTuple):
    """This describes one link, as a row of the table that the kernels read."""

    width: Any
    classes: Any
    gated: Any
    first_input: Any  # among those of all links
    top: Any  # its index among the rounded links, or -1
    out: Any  # this and the rest are offsets into the flat weights
    bias: Any
    into: Any
    slopes: Any


_FIELDS = tl.constexpr(len(Link._fields))


@lru_cache(maxsize=64)
def link_table(chain: definition.Chain, device: torch.device) -> Tensor:
    """Puts a table on the device, with a `Link` in each row."""
    part = chain.part
    offset = dict(zip(part.shapes, accumulate(part.sizes, initial=0), strict=False))
    rows = []
    inputs = 0
    tops = 0
    for i, link in enumerate(chain.links):
        weights = (offset[f"joint.{i}.{x}"] for x in ("out.weight", "out.bias", "in.weight"))
        slopes = offset["joint.anchor.weight"] + i * definition.COMPONENTS
        top = tops if link.rounded else -1
        rows.append((link.width, link.classes, link.gated, inputs, top, *weights, slopes))
        inputs += link.width
        tops += link.rounded
    return constants(tuple(rows), device)


def context_map(chain: definition.Chain, flat: Tensor) -> Linear:
    """Views the first of the chain's weights, or gradients, as the map to the hidden layer."""
    weight, bias = flat[: context_size(chain)].tensor_split([-definition.HIDDEN])
    return Linear.of(weight.view(definition.HIDDEN, -1), bias)


def context_size(chain: definition.Chain) -> int:
    """Counts the weights of `context_map`, with its bias."""
    return definition.HIDDEN * (chain.context + 1)


@triton.jit
def link_at(Links: tl.tensor, index: tl.tensor) -> Link:
    """Loads one row of the table of links."""
    row = Links + index * _FIELDS
    return Link(
        tl.load(row),
        tl.load(row + 1),
        tl.load(row + 2),
        tl.load(row + 3),
        tl.load(row + 4),
        tl.load(row + 5),
        tl.load(row + 6),
        tl.load(row + 7),
        tl.load(row + 8),
    )


@triton.jit
def tile_rows(rows: tl.tensor) -> Any:
    """Gives this program's rows, and which of them exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row, row < rows


@triton.jit
def hidden_cells(row: tl.tensor, real: tl.tensor) -> Any:
    """Gives the offsets of those rows' hidden layers, [ROWS, PADDED], and which of them exist."""
    f = tl.arange(0, PADDED)[None, :]
    return row[:, None] * HIDDEN + f, real[:, None] & (f < HIDDEN)


@triton.jit
def out_cells(link: Link, first: tl.tensor, count: tl.tensor) -> Any:
    """Gives the offsets of up to `count` results' weights, [RESULTS, PADDED], and which exist."""
    k = tl.arange(0, RESULTS)[:, None]
    f = tl.arange(0, PADDED)[None, :]
    return link.out + (first + k) * HIDDEN + f, (k < count) & (f < HIDDEN)


@triton.jit
def results(
    hidden: tl.tensor, Weights: tl.tensor, link: Link, first: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """Gives up to `count` of a link's results W_out relu(hidden) + b, starting at `first`. They are
    [ROWS, RESULTS], and the other columns are 0."""
    cells, inside = out_cells(link, first, count)
    weights = tl.load(Weights + cells, inside, 0.0)
    k = tl.arange(0, RESULTS)
    bias = tl.load(Weights + link.bias + first + k, k < count, 0.0)
    active = tl.where(hidden < 0, 0.0, hidden)
    return tl.dot(active, tl.trans(weights), input_precision="ieee") + bias[None, :]


@triton.jit
def logits(
    hidden: tl.tensor, Weights: tl.tensor, link: Link, first: tl.tensor, classes: tl.tensor
) -> tl.tensor:
    """Gives the logits of the classes from `first`, and minus infinity past the last class."""
    z = results(hidden, Weights, link, link.gated + first, classes - first)
    return tl.where(tl.arange(0, RESULTS)[None, :] < classes - first, z, float("-inf"))


@triton.jit
def log_total(hidden: tl.tensor, Weights: tl.tensor, link: Link, classes: tl.tensor) -> tl.tensor:
    """Gives the logarithm of the softmax's denominator, over all the link's classes."""
    top = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    for first in range(0, classes, RESULTS):
        z = logits(hidden, Weights, link, first, classes)
        higher = tl.maximum(top, tl.max(z, 1))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(z - higher[:, None]), 1)
        top = higher
    return top + tl.log(total)


@triton.jit
def mixture(hidden: tl.tensor, Weights: tl.tensor, link: Link, anchor: tl.tensor) -> Any:
    """Gives the components' means, and their standard deviations before the softplus."""
    k = tl.arange(0, RESULTS)
    slopes = tl.load(Weights + link.slopes + k, k < COMPONENTS, 0.0)
    shifts = results(hidden, Weights, link, link.gated + COMPONENTS, COMPONENTS)
    deviations = results(hidden, Weights, link, link.gated + 2 * COMPONENTS, COMPONENTS)
    return shifts + slopes[None, :] * anchor[:, None], deviations


@triton.jit
def added_by(x: tl.tensor, Weights: tl.tensor, link: Link, k: tl.tensor) -> tl.tensor:
    """Gives what x adds to the hidden layer, as a link's input k."""
    f = tl.arange(0, PADDED)
    return x[:, None] * tl.load(Weights + link.into + f * link.width + k, f < HIDDEN, 0.0)[None, :]
