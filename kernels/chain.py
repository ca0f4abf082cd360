"""The losses of G-computation's chain, as one kernel each way. See Chain.losses."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctfast.engine.nn.chain import FARTHEST, Chain
from ctfast.kernels.arguments import unspecialised
from ctfast.kernels.linear import Sums
from ctfast.kernels.links import (
    COMPONENTS,
    HIDDEN,
    LAUNCH,
    NARROWEST,
    PADDED,
    RESULTS,
    ROWS,
    Link,
    added_by,
    context_map,
    context_size,
    hidden_cells,
    link_at,
    link_table,
    log_total,
    logits,
    mixture,
    out_cells,
    results,
    tile_rows,
)
from ctfast.kernels.special import LOG_ROOT_TAU, clamp, log_below, sigmoid, softplus, where_also

_FARTHEST = tl.constexpr(FARTHEST)


class _Example(NamedTuple):
    """Of one link, for a tile of rows."""

    present: Any
    value: Any
    anchor: Any
    top: Any


@triton.jit
def _example(rows: tl.tuple, i: tl.tensor, link: Link, real: tl.tensor) -> _Example:
    """`rows` are the addresses of the rows' values, anchors and tops."""
    value = tl.load(rows[0] + i, real, 0.0)
    present = value == value
    top = tl.load(rows[2] + link.top, where_also(real & present, link.top >= 0), 1.0)
    return _Example(present, tl.where(present, value, 0.0), tl.load(rows[1] + i, real, 0.0), top)


@triton.jit
def _range_fit(low: tl.tensor, high: tl.tensor) -> Any:
    """The log mass between two standardised ends, and how it changes with the normal's mean and
    spread, each measured in spreads. It is mirrored into the left tail, where no digits cancel."""
    far = tl.minimum(low, -high).to(tl.float64)
    near = tl.minimum(high, -low).to(tl.float64)
    within = log_below(near)
    gap = log_below(far) - within
    narrow = gap > -1e-9
    value = within + tl.log(1 - tl.exp(tl.where(narrow, -1e-9, gap)))
    at_near = tl.exp(-near * near / 2 - LOG_ROOT_TAU - tl.where(narrow, within, value))
    at_far = tl.where(narrow, 0.0, tl.exp(-far * far / 2 - LOG_ROOT_TAU - value))
    by_mean = tl.where(low + high > 0, at_near - at_far, at_far - at_near)
    by_spread = far * at_far - near * at_near
    return value.to(tl.float32), by_mean.to(tl.float32), by_spread.to(tl.float32)


@triton.jit
def _softmax(z: tl.tensor) -> Any:
    """And the logarithm of its denominator."""
    top = tl.max(z, 1)
    weights = tl.exp(z - top[:, None])
    total = tl.sum(weights, 1)
    return weights / total[:, None], top + tl.log(total)


@triton.jit
def _number_loss(hidden: tl.tensor, Weights: tl.tensor, link: Link, example: _Example) -> Any:
    """And its gradients in the components' shares, shifts and spreads."""
    mean, raw = mixture(hidden, Weights, link, example.anchor)
    spread = softplus(raw) + NARROWEST
    if link.top >= 0:
        low = (clamp(example.value, -_FARTHEST, _FARTHEST)[:, None] - mean) / spread
        high = (clamp(example.top, -_FARTHEST, _FARTHEST)[:, None] - mean) / spread
        fit, by_mean, by_spread = _range_fit(low, high)
    else:
        by_mean = (example.value[:, None] - mean) / spread
        fit = -by_mean * by_mean / 2 - LOG_ROOT_TAU - tl.log(spread)
        by_spread = by_mean * by_mean - 1
    shares = logits(hidden, Weights, link, 0, COMPONENTS)
    prior, before = _softmax(shares)
    posterior, after = _softmax(shares + fit)
    pull = -posterior / spread
    return before - after, prior - posterior, pull * by_mean, pull * by_spread * sigmoid(raw)


@triton.jit
def _chosen(example: _Example, first: tl.tensor) -> tl.tensor:
    return example.value[:, None] == first + tl.arange(0, RESULTS)[None, :]


@triton.jit
def _added(inputs: tl.tensor, Weights: tl.tensor, link: Link, real: tl.tensor) -> tl.tensor:
    """By all of a link's inputs."""
    total = tl.full([ROWS, PADDED], 0.0, tl.float32)
    for k in range(link.width):
        total += added_by(tl.load(inputs + link.first_input + k, real, 0.0), Weights, link, k)
    return total


@unspecialised
def _losses(
    Weights: tl.tensor,
    Links: tl.tensor,
    Hidden: tl.tensor,
    Inputs: tl.tensor,
    Values: tl.tensor,
    Anchors: tl.tensor,
    Tops: tl.tensor,
    rows: tl.tensor,
    links: tl.tensor,
    inputs: tl.tensor,
    tops: tl.tensor,
    Losses: tl.tensor,
    Discrete: tl.tensor,
) -> None:
    """Leaves the hidden layer as it is after the last link."""
    row, real = tile_rows(rows)
    cells, inside = hidden_cells(row, real)
    hidden = tl.load(Hidden + cells, inside, 0.0)
    own = Values + row * links, Anchors + row * links, Tops + row * tops
    for i in range(links):
        link = link_at(Links, i)
        example = _example(own, i, link, real)
        if link.classes > 0:
            loss = log_total(hidden, Weights, link, link.classes)
            for first in range(0, link.classes, RESULTS):
                z = logits(hidden, Weights, link, first, link.classes)
                loss -= tl.sum(tl.where(_chosen(example, first), z, 0.0), 1)
        else:
            loss = _number_loss(hidden, Weights, link, example)[0]
        presence = tl.full([ROWS], 0.0, tl.float32)
        if link.gated > 0:
            gate = tl.sum(results(hidden, Weights, link, 0, 1), 1)
            presence = softplus(gate) - tl.where(example.present, gate, 0.0)
        whole = tl.where(example.present, loss, 0.0) + presence
        place = rows.to(tl.int64) * i + row
        tl.store(Losses + place, whole, real)
        tl.store(Discrete + place, tl.where(link.classes > 0, whole, presence), real)
        hidden += _added(Inputs + row * inputs, Weights, link, real)
    tl.store(Hidden + cells, hidden, inside)


@triton.jit
def _results_backward(
    grad: tl.tensor, hidden: tl.tensor, at: tl.tuple, link: Link, first: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """The hidden layer's gradient from that of `results`. `at` holds the addresses of the weights
    and of this tile's sums, which it writes."""
    Weights, Sums = at
    k = tl.arange(0, RESULTS)
    grad = tl.where(k[None, :] < count, grad, 0.0)
    cells, inside = out_cells(link, first, count)
    active = tl.where(hidden < 0, 0.0, hidden)
    tl.store(Sums + cells, tl.dot(tl.trans(grad), active, input_precision="ieee"), inside)
    tl.store(Sums + link.bias + first + k, tl.sum(grad, 0), k < count)
    weights = tl.load(Weights + cells, inside, 0.0)
    return tl.where(hidden > 0, tl.dot(grad, weights, input_precision="ieee"), 0.0)


@unspecialised
def _losses_backward(
    Weights: tl.tensor,
    Links: tl.tensor,
    Hidden: tl.tensor,
    Inputs: tl.tensor,
    Values: tl.tensor,
    Anchors: tl.tensor,
    Tops: tl.tensor,
    rows: tl.tensor,
    links: tl.tensor,
    inputs: tl.tensor,
    tops: tl.tensor,
    LossGrads: tl.tensor,
    HiddenGrad: tl.tensor,
    Sums: tl.tensor,
    size: tl.tensor,
) -> None:
    """Walks back from the last hidden layer, and takes each link's inputs out of it again."""
    row, real = tile_rows(rows)
    cells, inside = hidden_cells(row, real)
    hidden = tl.load(Hidden + cells, inside, 0.0)
    dhidden = tl.full([ROWS, PADDED], 0.0, tl.float32)
    own = Values + row * links, Anchors + row * links, Tops + row * tops
    sums = Sums + tl.program_id(0).to(tl.int64) * size
    at = Weights, sums
    f = tl.arange(0, PADDED)
    for back in range(links):
        i = links - 1 - back
        link = link_at(Links, i)
        for k in range(link.width):
            x = tl.load(Inputs + row * inputs + link.first_input + k, real, 0.0)
            hidden -= added_by(x, Weights, link, k)
            tl.store(
                sums + link.into + f * link.width + k, tl.sum(dhidden * x[:, None], 0), f < HIDDEN
            )

        example = _example(own, i, link, real)
        factor = tl.load(LossGrads + rows.to(tl.int64) * i + row, real, 0.0)[:, None]
        if link.gated > 0:
            gate = (
                sigmoid(results(hidden, Weights, link, 0, 1))
                - example.present.to(tl.float32)[:, None]
            )
            dhidden += _results_backward(factor * gate, hidden, at, link, 0, 1)
        factor = tl.where(example.present[:, None], factor, 0.0)
        if link.classes > 0:
            total = log_total(hidden, Weights, link, link.classes)[:, None]
            for first in range(0, link.classes, RESULTS):
                chances = tl.exp(logits(hidden, Weights, link, first, link.classes) - total)
                grad = factor * (chances - _chosen(example, first).to(tl.float32))
                dhidden += _results_backward(
                    grad, hidden, at, link, link.gated + first, link.classes - first
                )
        else:
            grads = _number_loss(hidden, Weights, link, example)
            for part in tl.static_range(3):
                start = link.gated + part * COMPONENTS
                dhidden += _results_backward(
                    factor * grads[part + 1], hidden, at, link, start, COMPONENTS
                )
            component = tl.arange(0, RESULTS)
            dslopes = tl.sum(factor * grads[2] * example.anchor[:, None], 0)
            tl.store(sums + link.slopes + component, dslopes, component < COMPONENTS)
    tl.store(HiddenGrad + cells, dhidden, inside)


def _tiles(rows: Tensor) -> int:
    return triton.cdiv(len(rows), ROWS.value)


def _launch(kernel: Any, chain: Chain, tensors: list[Tensor], *rest: Any) -> None:
    weights, hidden, inputs, values, anchors, tops = tensors
    kernel[(_tiles(values),)](
        *(weights, link_table(chain, weights.device), hidden, inputs, values, anchors, tops),
        *(*values.shape, inputs.shape[1], tops.shape[1]),
        *rest,
        **LAUNCH,
    )


class ChainLosses(torch.autograd.Function):
    """Takes the chain, its weights and the fields of its Examples."""

    @staticmethod
    def forward(ctx: Any, chain: Chain, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        weights, context, *rows = (x.float().contiguous() for x in tensors)
        kept = [weights, context_map(chain, weights)(context[None]), *rows]
        losses, discrete = (weights.new_empty(len(chain.links), len(context)) for _ in range(2))
        _launch(_losses, chain, kept, losses, discrete)
        ctx.chain = chain
        ctx.save_for_backward(context, *kept)
        ctx.mark_non_differentiable(discrete)
        return losses, discrete

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, losses_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        chain = ctx.chain
        context, *kept = ctx.saved_tensors
        weights, hidden, *rows = kept
        dhidden = torch.empty_like(hidden)
        parts = weights.new_zeros(_tiles(context), len(weights))
        _launch(
            _losses_backward, chain, kept, losses_grad.contiguous(), dhidden, parts, len(weights)
        )
        sums = Sums(context_size(chain), len(context), weights.device)
        sums.of_map(context_map(chain, sums.first), context[None], dhidden)
        grad = torch.cat([sums.total(), parts[:, context_size(chain) :].sum(0)])
        return None, grad, context_map(chain, weights).backward(dhidden)[0], *[None] * len(rows)
