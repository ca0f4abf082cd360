"""This runs one block for all streams at once, forward and backward: maps, attention and norms.

Activations are contiguous [streams, batch, steps, width], in the working precision. So are the
maps' weights. Biases, norms and all gradients of weights are float32.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ctfast.kernels.attention import Attention, attention_backward, attention_forward
from ctfast.kernels.dropout import Noise, later
from ctfast.kernels.linear import Linear, Sums, Then
from ctfast.kernels.norm import norm_backward, norm_forward, norm_sums


class Weights(NamedTuple):
    """These are views of one block's weights, or of their gradient, for all streams."""

    project: Linear  # a stream's own query, then a key and a value for each stream that reads it
    cross: Linear  # a query for each other stream
    reads: Tensor  # norms: [streams, streams, 2, hidden]
    up: Linear
    down: Linear
    out: Tensor  # a norm: [streams, 1, 2, hidden]

    @staticmethod
    def of(flat: Tensor, cast: Tensor, d: int) -> "Weights":
        """Cuts [..., streams, size] as ctfast/engine/nn/config.py orders it. `cast` holds the same
        weights in the working precision."""
        n = flat.shape[-2]
        position = 0

        def take(source: Tensor, *shape: int) -> Tensor:
            nonlocal position
            start = position
            position += torch.Size(shape).numel()
            return source[..., start:position].unflatten(-1, shape)

        def linear(outputs: int, inputs: int) -> Linear:
            return Linear(take(cast, outputs, inputs), take(flat, outputs))

        return Weights(
            linear((1 + 2 * n) * d, d),
            linear((n - 1) * d, d),
            take(flat, n, 2, d),
            linear(4 * d, d),
            linear(d, 4 * d),
            take(flat, 1, 2, d),
        )


def value_biases(blocks: Tensor, hidden: int, width: int) -> Tensor:
    """Gives a view of the values' biases, [layers, source, reader, heads, width], within the
    blocks' weights, [layers, streams, size]."""
    biases = Weights.of(blocks, blocks, hidden).project.bias
    assert biases is not None
    return biases.unflatten(-1, (-1, hidden // width, width))[:, :, 2::2]


class Activations(NamedTuple):
    """These are the results within a block that its backward pass reads."""

    own: Tensor  # the projections
    self_out: Tensor  # [streams, batch, steps, 1, hidden]
    u: Tensor
    cross: Tensor
    cross_out: Tensor  # [streams, batch, steps, streams - 1, hidden]
    w: Tensor
    wide: Tensor
    fed: Tensor


# (the queries, the projections, whether across streams) -> [streams, batch, steps, others, hidden]
Attend = Callable[[Tensor, Tensor, bool], Tensor]


def block_forward(
    x: Tensor, static: Tensor, weights: Weights, attend: Attend, noise: Noise | None
) -> tuple[Tensor, Activations]:
    """Gives a block's output and its activations. `attend` runs its self-attentions and then its
    cross-attentions, over whole sequences or over a cache."""
    streams, _, _, hidden = x.shape
    own = weights.project(x)
    self_out = attend(own[..., :hidden], own, False)
    u = norm_forward(x, self_out, weights.reads)
    cross = weights.cross(u)
    cross_out = attend(cross, own, True)
    w = norm_forward(u, cross_out, weights.reads, cross=True, static=static)
    wide = weights.up(w, Then.RELU, noise=later(noise, streams))
    fed = weights.down(wide)[..., None, :]
    out = norm_forward(w, fed, weights.out, noise=later(noise, streams + 1))
    return out, Activations(own, self_out, u, cross, cross_out, w, wide, fed)


@dataclass(frozen=True)
class Heads:
    """This runs attention over whole sequences, on views of the projections."""

    attention: Attention
    count: int

    def split(self, x: Tensor) -> Tensor:
        """Views [streams, batch, steps, ...] as [streams, parts, batch, heads, steps, width]."""
        width = self.attention.tables.shape[-1]
        return x.flatten(3).unflatten(3, (-1, self.count, width)).permute(0, 3, 1, 4, 2, 5)

    def _qkv(self, q: Tensor, own: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views q by head, and likewise the keys and values, which alternate in `own`."""
        return self.split(q), self.split(own)[:, 1::2], self.split(own)[:, 2::2]

    def forward(self, q: Tensor, own: Tensor, cross: bool) -> tuple[Tensor, Tensor]:
        """Gives attention's result and its log-sum-exp, with the keys and values from `own`."""
        out = q.new_empty(q.shape).unflatten(3, (len(q) - 1 if cross else 1, -1))
        attention = replace(self.attention, cross=cross)
        return out, attention_forward(attention, *self._qkv(q, own), self.split(out))

    def backward(
        self,
        q: Tensor,
        own: Tensor,
        cross: bool,
        saved: tuple[Tensor, ...],
        grads: tuple[Tensor, ...],
    ) -> None:
        """Writes the gradients of q, of `own` and of the band into `grads`. `saved` holds the
        result, the log-sum-exp and the result's gradient."""
        out, lse, dout = saved
        dq, d_own, dband = grads
        attention_backward(
            replace(self.attention, cross=cross),
            *self._qkv(q, own),
            self.split(out),
            lse,
            self.split(dout),
            self._qkv(dq, d_own),
            dband,
        )


class Kept(NamedTuple):
    """This holds what a block's backward pass needs. The first three fields are a fifth of it all,
    and the rest can be computed again from them, in time that is linear in the length."""

    x: Tensor
    self_attended: tuple[Tensor, Tensor]  # the result and the log-sum-exp
    cross_attended: tuple[Tensor, Tensor]
    activations: Activations | None


def block_keeping(
    x: Tensor, static: Tensor, weights: Weights, heads: Heads, recompute: bool
) -> tuple[Tensor, Kept]:
    """Runs a block over whole sequences, and gives its output and what its backward pass needs."""
    attended = []

    def attend(q: Tensor, own: Tensor, cross: bool) -> Tensor:
        attended.append(heads.forward(q, own, cross))
        return attended[-1][0]

    out, activations = block_forward(x, static, weights, attend, heads.attention.noise)
    return out, Kept(x, attended[0], attended[1], None if recompute else activations)


class BlockGrads(NamedTuple):
    """A block's backward pass writes into these."""

    sums: Sums
    weights: Weights  # cut from those
    static: Tensor  # [batch, hidden]
    band: Tensor  # [2, ...]: as attention_backward takes it, for the block's two launches


def block_backward(
    kept: Kept, static: Tensor, weights: Weights, heads: Heads, dout: Tensor, grads: BlockGrads
) -> Tensor:
    """Gives the gradient of the block's input, and writes its other gradients into `grads`."""
    x, self_attended, cross_attended, activations = kept
    streams, _, _, hidden = x.shape
    noise = heads.attention.noise
    if activations is None:
        results = self_attended[0], cross_attended[0]
        activations = block_forward(x, static, weights, lambda q, _, cross: results[cross], noise)[
            1
        ]
    own, self_out, u, cross, cross_out, w, wide, fed = activations
    sums = grads.sums

    parts = norm_sums(x, weights.out)
    dw, dfed = norm_backward(w, fed, weights.out, dout, parts, noise=later(noise, streams + 1))
    torch.sum(parts, 0, out=grads.weights.out)
    dfed = dfed[..., 0, :]
    sums.of_map(grads.weights.down, wide, dfed)
    dwide = weights.down.backward(dfed, Then.BACK_THROUGH_RELU, wide, noise=noise)
    sums.of_map(grads.weights.up, w, dwide)
    weights.up.backward(dwide, Then.ADD, out=dw)
    torch.sum(dw, (0, 2), dtype=torch.float32, out=grads.static)
    del dfed, dwide

    # The two attentions fill different parts of the norms' and the projections' gradients.
    parts = norm_sums(x, weights.reads)
    d_own = torch.empty_like(own)
    dcross = torch.empty_like(cross)
    du, dattended = norm_backward(u, cross_out, weights.reads, dw, parts, cross=True)
    heads.backward(cross, own, True, (*cross_attended, dattended), (dcross, d_own, grads.band[0]))
    sums.of_map(grads.weights.cross, u, dcross)
    weights.cross.backward(dcross, Then.ADD, out=du)
    dx, dattended = norm_backward(x, self_out, weights.reads, du, parts)
    targets = d_own[..., :hidden], d_own, grads.band[1]
    heads.backward(own[..., :hidden], own, False, (*self_attended, dattended), targets)
    torch.sum(parts, 0, out=grads.weights.reads)
    sums.of_map(grads.weights.project, x, d_own)
    return weights.project.backward(d_own, Then.ADD, out=dx)
