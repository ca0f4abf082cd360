"""The losses of G-computation's chain take one kernel each way.

Chain.losses in ctfast/engine/nn/joint.py defines them.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctfast.engine.nn.joint import OPEN_END, Chain
from ctfast.kernels.launching import unspecialised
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

_FARTHEST = tl.constexpr(OPEN_END)


class _Example(NamedTuple):
    """This holds what one link is scored on, for a tile of rows."""

    present: Any
    value: Any
    anchor: Any
    top: Any


@triton.jit
def _example(rows: tl.tuple, i: tl.tensor, link: Link, real: tl.tensor) -> _Example:
    """Loads link i's example. `rows` holds the addresses of the rows' values, anchors and tops."""
    Values, Anchors, Tops = rows
    value = tl.load(Values + i, real, 0.0)
    present = value == value
    top = tl.load(Tops + link.top, where_also(real & present, link.top >= 0), 1.0)
    return _Example(present, tl.where(present, value, 0.0), tl.load(Anchors + i, real, 0.0), top)


@triton.jit
def _range_fit(low: tl.tensor, high: tl.tensor) -> Any:
    """Gives a normal's log mass between two standardised ends, and its derivatives in the normal's
    mean and standard deviation, each times that deviation. The range is mirrored into the left
    tail, where no digits cancel."""
    far = tl.minimum(low, -high).to(tl.float64)
    near = tl.minimum(high, -low).to(tl.float64)
    within = log_below(near)
    gap = log_below(far) - within
    narrow = gap > -1e-9
    value = within + tl.log(1 - tl.exp(tl.where(narrow, -1e-9, gap)))
    at_near = tl.exp(-near * near / 2 - LOG_ROOT_TAU - tl.where(narrow, within, value))
    at_far = tl.where(narrow, 0.0, tl.exp(-far * far / 2 - LOG_ROOT_TAU - value))
    by_mean = tl.where(low + high > 0, at_near - at_far, at_far - at_near)
    by_deviation = far * at_far - near * at_near
    return value.to(tl.float32), by_mean.to(tl.float32), by_deviation.to(tl.float32)


@triton.jit
def _softmax(z: tl.tensor) -> Any:
    """Gives the softmax of each row, and the logarithm of its denominator."""
    top = tl.max(z, 1)
    weights = tl.exp(z - top[:, None])
    total = tl.sum(weights, 1)
    return weights / total[:, None], top + tl.log(total)


@triton.jit
def _number_loss(hidden: tl.tensor, Weights: tl.tensor, link: Link, example: _Example) -> Any:
    """Gives a number's negative log likelihood under the link's mixture of normals, and its
    gradients in the components' logits, shifts and deviations before the softplus."""
    mean, raw = mixture(hidden, Weights, link, example.anchor)
    deviation = softplus(raw) + NARROWEST
    if link.top >= 0:
        low = (clamp(example.value, -_FARTHEST, _FARTHEST)[:, None] - mean) / deviation
        high = (clamp(example.top, -_FARTHEST, _FARTHEST)[:, None] - mean) / deviation
        fit, by_mean, by_deviation = _range_fit(low, high)
    else:
        by_mean = (example.value[:, None] - mean) / deviation
        fit = -by_mean * by_mean / 2 - LOG_ROOT_TAU - tl.log(deviation)
        by_deviation = by_mean * by_mean - 1
    shares = logits(hidden, Weights, link, 0, COMPONENTS)
    prior, before = _softmax(shares)
    posterior, after = _softmax(shares + fit)
    pull = -posterior / deviation
    return before - after, prior - posterior, pull * by_mean, pull * by_deviation * sigmoid(raw)


@triton.jit
def _chosen(example: _Example, first: tl.tensor) -> tl.tensor:
    """Gives the example's class as a one-hot mask over the RESULTS classes from `first`."""
    return example.value[:, None] == first + tl.arange(0, RESULTS)[None, :]


@triton.jit
def _added(inputs: tl.tensor, Weights: tl.tensor, link: Link, real: tl.tensor) -> tl.tensor:
    """Gives what all of a link's inputs add to the hidden layer."""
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
    """Computes each link's negative log likelihood. For link i in turn, with hidden layer h:

        gate, z = W_out[i] relu(h) + b[i]
        presence = softplus(gate) - gate * present, or 0 for a link with no gate
        loss of a class = -log softmax(z)[value]
        loss of a number = -log sum_c softmax(logits)[c] * N(value; mean[c], deviation[c])
        Losses[i] = presence + loss where the value is present, and presence where it is NaN
        h += W_in[i] inputs[i]

    For a number, z holds the logits, shifts and raw deviations of the components, with
    mean = shift + slope * anchor and deviation = softplus(raw) + NARROWEST. For a rounded number,
    N is the mass from its value to its top.

    `Values` and `Anchors` are [rows, links], `Inputs` is [rows, inputs] and `Tops` is [rows, tops].
    `Discrete` is `Losses` without the loss of a number, and both are [links, rows]. `Hidden` is
    [rows, HIDDEN], and ends as it is after the last link. One program handles ROWS rows.
    """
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
        offset = rows.to(tl.int64) * i + row
        tl.store(Losses + offset, whole, real)
        tl.store(Discrete + offset, tl.where(link.classes > 0, whole, presence), real)
        hidden += _added(Inputs + row * inputs, Weights, link, real)
    tl.store(Hidden + cells, hidden, inside)


@triton.jit
def _results_backward(
    grad: tl.tensor, hidden: tl.tensor, at: tl.tuple, link: Link, first: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """Gives the hidden layer's gradient from that of `results`. `at` holds the addresses of the
    weights and of this tile's sums, into which it writes the weights' gradient."""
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
    """Computes the gradients of sum(LossGrads * Losses), for the losses of `_losses`.

    It starts from the last hidden layer h and from dh = 0. For link i, from the last to the first:

        h -= W_in[i] inputs[i]
        dW_in[i] = sum over rows of dh inputs[i]^T
        dz = LossGrads[i] * the gradient of Losses[i] in the link's results
        dW_out[i] = sum over rows of dz relu(h)^T, and likewise db[i] and the anchor's slopes
        dh += (h > 0) * W_out[i]^T dz

    `HiddenGrad`, [rows, HIDDEN], takes the last dh. One program handles ROWS rows, and writes its
    own row of `Sums`, [programs, size], which is laid out as the weights are.
    """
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
            _, dshares, dshifts, ddeviations = _number_loss(hidden, Weights, link, example)
            grads = dshares, dshifts, ddeviations
            for part in tl.static_range(3):
                start = link.gated + part * COMPONENTS
                dhidden += _results_backward(
                    factor * grads[part], hidden, at, link, start, COMPONENTS
                )
            component = tl.arange(0, RESULTS)
            dslopes = tl.sum(factor * dshifts * example.anchor[:, None], 0)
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
    """This ties the kernels to autograd. It takes the chain, its weights and the fields of its
    Examples, and gives what Chain.losses gives."""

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
