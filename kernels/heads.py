"""This runs a head on Φ and its loss, forward and backward, as in ctfast/engine/nn/heads.py."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ctfast.engine.nn.heads import Head
from ctfast.kernels.arguments import constants
from ctfast.kernels.launching import unspecialised
from ctfast.kernels.linear import Linear, Sums, Then
from ctfast.kernels.special import sigmoid, softplus, where_also

ROWS = 128  # in a tile, which leaves one sum of losses


@triton.jit
def _classes(
    z: tl.tensor,
    size: tl.tensor,
    label: tl.tensor,
    labelled: tl.tensor,
    weight: tl.tensor,
    real: tl.tensor,
) -> tl.tensor:
    """Gives a softmax's cross-entropy, and replaces its logits by `weight` times their gradient."""
    top = tl.load(z, real, 0.0)
    for k in range(1, size):
        top = tl.maximum(top, tl.load(z + k, real, 0.0))
    total = tl.zeros_like(top)
    for k in range(size):
        total += tl.exp(tl.load(z + k, real, 0.0) - top)
    loss = tl.log(total)
    for k in range(size):
        x = tl.load(z + k, real, 0.0) - top
        target = tl.where(labelled, (label == k).to(tl.float32), 1.0 / size)
        loss -= target * x
        tl.store(z + k, tl.where(weight != 0, (tl.exp(x) / total - target) * weight, 0.0), real)
    return loss


@unspecialised
def _group_loss(
    Results: tl.tensor,
    Losses: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    Groups: tl.tensor,
    groups: tl.tensor,
    Scored: tl.tensor,
    Factor: tl.tensor,
    Labels: tl.tensor,
    labelled: tl.tensor,
    Weights: tl.tensor,
    weighted: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Computes a head's weighted loss, and replaces its results by the gradient of factor * loss.

    A row's results z are cut into groups. With label y, a group's loss depends on its size:

        0, a number:   (z - y)^2
        1, a logit:    softplus(z) - z * y
        more, classes: logsumexp(z) - z[y]

    Without labels, y is 0.5 or the uniform distribution. A row that is not scored and a label of
    NaN add nothing. `Results` is [rows, width], `Labels` is [rows, groups], and `Scored` and
    `Weights` are [rows]. One program handles ROWS rows, and writes the sum of weight * loss over
    them and their groups to its own cell of `Losses`.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    real = row < rows
    labelled = labelled != 0
    scored = tl.load(Scored + row, real, 0) != 0
    row_weight = tl.load(Weights + row, where_also(scored, weighted != 0), 1.0)
    factor = tl.load(Factor)
    z = Results + row * width
    total = tl.full([ROWS], 0.0, tl.float32)
    for group in range(groups):
        size = tl.load(Groups + group)
        label = tl.load(Labels + row * groups + group, where_also(scored, labelled), 0.5)
        weight = tl.where(scored & (label == label), row_weight, 0.0)
        if size > 1:
            loss = _classes(z, size, label, labelled, weight * factor, real)
        else:
            x = tl.load(z, real, 0.0)
            loss = tl.where(size == 1, softplus(x) - x * label, (x - label) * (x - label))
            grad = tl.where(size == 1, sigmoid(x) - label, 2 * (x - label))
            tl.store(z, tl.where(weight != 0, grad * weight * factor, 0.0), real)
        total += tl.where(weight != 0, loss * weight, 0.0)
        z += tl.maximum(size, 1)
    tl.store(Losses + tl.program_id(0), tl.sum(total))


class Labels(NamedTuple):
    """This holds what a head is scored on, as Term does in ctfast/engine/backends/interface.py. All
    tensors are contiguous, and most are float32."""

    groups: tuple[int, ...]
    scored: Tensor
    factor: Tensor
    labels: Tensor | None
    weights: Tensor | None


def maps_of(head: Head) -> tuple[Linear, Linear]:
    """Gives a head's two linear maps: to its hidden layer, and from there to its results."""
    return Linear.of(head.hidden, head.hidden_bias), Linear.of(head.out, head.out_bias)


def head_forward(head: Head, x: Tensor) -> tuple[Tensor, Tensor]:
    """Gives a head's hidden layer and its results, for x of [1, ..., inputs]."""
    first, second = maps_of(head)
    hidden = first(x, Then.ELU)
    return hidden, second(hidden)


def score_(results: Tensor, labels: Labels, losses: Tensor) -> Tensor:
    """Writes each tile's loss, and turns the results into their gradient."""
    optional = [(results, 0) if x is None else (x, 1) for x in (labels.labels, labels.weights)]
    _group_loss[(len(losses),)](
        *(results, losses, labels.scored.numel(), results.shape[-1]),
        *(constants(labels.groups, results.device), len(labels.groups)),
        *(labels.scored, labels.factor, *optional[0], *optional[1], ROWS),
    )
    return results


def head_backward(
    head: Head, x: Tensor, hidden: Tensor, grad: Tensor, sums: Sums, into: Head | None
) -> Tensor:
    """Gives the gradient before the hidden layer's ELU. It writes the gradient of the head's
    weights to `into`, which is cut from the sums, unless that is None."""
    dhidden = maps_of(head)[1].backward(grad, Then.BACK_THROUGH_ELU, hidden)
    if into is not None:
        first, second = maps_of(into)
        sums.of_map(second, hidden, grad)
        sums.of_map(first, x, dhidden)
    return dhidden
