"""One block for all streams at once, forward and backward: batched matrix products between kernels.

Activations are contiguous [streams, batch, steps, width], in the working precision. Weights and
their gradients are float32.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctfast.kernels.attention import Attention, attention_forward
from ctfast.kernels.attention_backward import attention_backward
from ctfast.kernels.dropout import Noise
from ctfast.kernels.norm import norm_backward, norm_forward
from ctfast.kernels.pointwise import relu_dropout_, relu_dropout_backward_


class Linear(NamedTuple):
    weight: Tensor  # [streams, outputs, inputs]
    bias: Tensor  # [streams, 1, outputs]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.flatten(1, 2), self.weight.mT).unflatten(1, x.shape[1:3])

    def backward(
        self, x: Tensor, dy: Tensor, dx: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """x's gradient, added to `dx` in place if that is given, and those of weight and bias."""
        rows = dy.flatten(1, 2)
        grads = [(rows.mT @ x.flatten(1, 2)).float(), rows.sum(1, dtype=torch.float32)]
        total = rows @ self.weight if dx is None else dx.flatten(1, 2).baddbmm_(rows, self.weight)
        return total.view(x.shape), grads


class Weights(NamedTuple):
    project: Linear  # a stream's own query, then a key and a value for each stream that reads it
    cross: Linear  # a query for each other stream
    reads: Tensor  # norms: [streams, streams, 2, hidden]
    up: Linear
    down: Linear
    out: Tensor  # a norm: [streams, 1, 2, hidden]

    @staticmethod
    def of(flat: Tensor, last_value: Tensor, d: int, dtype: torch.dtype) -> "Weights":
        """Cuts [streams, size] as ctfast/nn/layout.py orders it. Adds RV[L] to value biases."""
        n = len(flat)
        cast = flat.to(dtype)
        position = 0

        def take(source: Tensor, *shape: int) -> Tensor:
            nonlocal position
            start = position
            position += torch.Size(shape).numel()
            return source[:, start:position].unflatten(1, shape)

        weight = take(cast, (1 + 2 * n) * d, d)
        bias = take(flat, 1, (1 + 2 * n) * d).clone()
        value_biases(bias, len(last_value), n).add_(last_value)
        return Weights(
            Linear(weight, bias.to(dtype)),
            Linear(take(cast, (n - 1) * d, d), take(cast, 1, (n - 1) * d)),
            take(flat, n, 2, d),
            Linear(take(cast, 4 * d, d), take(cast, 1, 4 * d)),
            Linear(take(cast, d, 4 * d), take(cast, 1, d)),
            take(flat, 1, 2, d),
        )


def value_biases(bias: Tensor, width: int, streams: int) -> Tensor:
    """The values' part of the projections' biases, as a view: [source, reader, heads, width]."""
    return bias.view(streams, 1 + 2 * streams, -1, width)[:, 2::2]


class Activations(NamedTuple):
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


def _later(noise: Noise | None, sites: int) -> Noise | None:
    return noise and noise._replace(site=noise.site + sites)


def block_forward(
    x: Tensor, static: Tensor, weights: Weights, attend: Attend, noise: Noise | None
) -> tuple[Tensor, Activations]:
    streams, _, _, hidden = x.shape
    own = weights.project(x)
    self_out = attend(own[..., :hidden], own, False)
    u = norm_forward(x, self_out, weights.reads, "self")
    cross = weights.cross(u)
    cross_out = attend(cross, own, True)
    w = norm_forward(u, cross_out, weights.reads, "cross", static=static)
    wide = relu_dropout_(weights.up(w), _later(noise, streams))
    fed = weights.down(wide)[..., None, :]
    out = norm_forward(w, fed, weights.out, "only", noise=_later(noise, streams + 1))
    return out, Activations(own, self_out, u, cross, cross_out, w, wide, fed)


@dataclass(frozen=True)
class Heads:
    """Attention over whole sequences, on views of the projections."""

    attention: Attention
    count: int

    def split(self, x: Tensor) -> Tensor:
        """Views [streams, batch, steps, ...] as [streams, parts, batch, heads, steps, width]."""
        width = self.attention.tables.shape[-1]
        return x.flatten(3).unflatten(3, (-1, self.count, width)).permute(0, 3, 1, 4, 2, 5)

    def _qkv(self, q: Tensor, own: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.split(q), self.split(own)[:, 1::2], self.split(own)[:, 2::2]

    def forward(self, q: Tensor, own: Tensor, cross: bool) -> tuple[Tensor, Tensor]:
        out = q.new_empty(q.shape).unflatten(3, (len(q) - 1 if cross else 1, -1))
        attention = replace(self.attention, cross=cross)
        return out, attention_forward(attention, *self._qkv(q, own), self.split(out))

    def backward(
        self,
        q: Tensor,
        own: Tensor,
        cross: bool,
        saved: tuple[Tensor, ...],
        dq: Tensor,
        d_own: Tensor,
    ) -> Tensor:
        """`saved` is the result, the log-sum-exp and the result's gradient."""
        out, lse, dout = saved
        return attention_backward(
            replace(self.attention, cross=cross),
            *self._qkv(q, own),
            self.split(out),
            lse,
            self.split(dout),
            self._qkv(dq, d_own),
        )


class Block(torch.autograd.Function):
    """One block under autograd. With `recompute`, only the input and attention's results are
    kept: a fifth of it all. What the backward pass then repeats is linear in the length."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        static: Tensor,
        flat: Tensor,
        folded: Tensor,
        last_value: Tensor,
        heads: Heads,
        recompute: bool,
    ) -> Tensor:
        """`folded` is here for its gradient; `heads` holds it in the working precision."""
        attended: list[Tensor] = []

        def attend(q: Tensor, own: Tensor, cross: bool) -> Tensor:
            attended.extend(heads.forward(q, own, cross))
            return attended[-2]

        weights = Weights.of(flat, last_value, x.shape[-1], x.dtype)
        out, activations = block_forward(x, static, weights, attend, heads.attention.noise)
        kept = () if recompute else activations
        ctx.save_for_backward(x, static, flat, last_value, *attended, *kept)
        ctx.heads = heads
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(dout.device.type, enabled=False):
            return Block._backward(ctx, dout)

    @staticmethod
    def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, static, flat, last_value, self_out, self_lse, cross_out, cross_lse, *kept = (
            ctx.saved_tensors
        )
        streams, _, _, hidden = x.shape
        heads = ctx.heads
        noise = heads.attention.noise
        weights = Weights.of(flat, last_value, hidden, x.dtype)
        if not kept:
            kept = block_forward(
                x, static, weights, lambda q, own, cross: cross_out if cross else self_out, noise
            )[1]
        own, _, u, cross, _, w, wide, fed = kept

        dw, dfed, out_grad = norm_backward(
            w, fed, weights.out, "only", dout.contiguous(), noise=_later(noise, streams + 1)
        )
        dwide, down_grads = weights.down.backward(wide, dfed[..., 0, :])
        dw, up_grads = weights.up.backward(w, relu_dropout_backward_(wide, dwide, noise), dw)
        del dfed, dwide

        # The two attention launches fill different parts of one gradient of the projections.
        d_own = torch.empty_like(own)
        dcross = torch.empty_like(cross)
        du, dattended, cross_norms = norm_backward(u, cross_out, weights.reads, "cross", dw)
        dtables = heads.backward(cross, own, True, (cross_out, cross_lse, dattended), dcross, d_own)
        du, cross_grads = weights.cross.backward(u, dcross, du)
        dx, dattended, self_norms = norm_backward(x, self_out, weights.reads, "self", du)
        dtables += heads.backward(
            own[..., :hidden],
            own,
            False,
            (self_out, self_lse, dattended),
            d_own[..., :hidden],
            d_own,
        )
        dx, project_grads = weights.project.backward(x, d_own, dx)

        grads = (
            *project_grads,
            *cross_grads,
            cross_norms + self_norms,
            *up_grads,
            *down_grads,
            out_grad,
        )
        dflat = torch.cat([grad.flatten(1) for grad in grads], 1)
        dlast = value_biases(project_grads[1], len(last_value), streams).sum((0, 1, 2))
        return dx, dw.sum((0, 2), dtype=torch.float32), dflat, dtables, dlast, None, None
