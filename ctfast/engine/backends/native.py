"""Holds what the two kernel backends share: the C++ bucketer, and attention's tie into autograd."""

from abc import ABC, abstractmethod
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctfast.base.errors import BackendError
from ctfast.engine.backends import end_threads_before_forks
from ctfast.engine.backends.interface import Dropout, Mask

# By name, since static tools cannot see a compiled module and would take it for its package.
native: Any = import_module("ctfast._native")
end_threads_before_forks(native)


class _Call(NamedTuple):
    """Holds all of a call of attention that is no tensor. Function transforms must see the tensors,
    which go beside it: the two counts, the starts and dropout's counter, then the backend's own."""

    backend: "Native"
    context: int | None
    rate: float

    def mask(
        self, queries: Tensor, keys: Tensor, starts: Tensor | None, counter: Tensor | None
    ) -> Mask:
        dropout = None if counter is None else Dropout(self.rate, counter)
        return Mask(queries, keys, self.context, starts, dropout)


def _one_by_one(function: Any, count: int, axes: tuple, call: _Call, tensors: tuple) -> tuple:
    """Serves as a rule for vmap, by applying the function to each sample in turn."""
    pairs = list(zip(tensors, axes, strict=True))
    each = (
        function.apply(call, *(x if axis is None else x.select(axis, i) for x, axis in pairs))
        for i in range(count)
    )
    return tuple(map(torch.stack, zip(*each, strict=True))), 0


class _AttentionBackward(torch.autograd.Function):
    """Makes the backward pass a function of its own, so that vmap can take per-sample gradients."""

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return call.backend.attention_backward(tensors[4:], call.mask(*tensors[:4]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        """Nothing is kept."""

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise BackendError('the kernels are differentiable once; for more, use backend="reference"')

    @staticmethod
    def vmap(info: Any, axes: tuple, call: _Call, *tensors: Tensor) -> tuple:
        return _one_by_one(_AttentionBackward, info.batch_size, axes[1:], call, tensors)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        return call.backend.attention_forward(tensors[4:], call.mask(*tensors[:4]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
        ctx.call, *tensors = inputs
        ctx.save_for_backward(*tensors, *output)
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *[None] * 5, *_AttentionBackward.apply(ctx.call, *ctx.saved_tensors, out_grad)

    @staticmethod
    def vmap(info: Any, axes: tuple, call: _Call, *tensors: Tensor) -> tuple:
        """The samples join the batch, unless they have their own tables, or dropout's masks, which
        depend on a position in the batch."""
        count = info.batch_size
        if call.rate or axes[-1] is not None:
            return _one_by_one(_Attention, count, axes[1:], call, tensors)

        def joined(x: Tensor | None, axis: int | None) -> Tensor | None:
            if x is None:
                return None
            return (x.expand(count, *x.shape) if axis is None else x.movedim(axis, 0)).flatten(0, 1)

        found = _Attention.apply(call, *map(joined, tensors[:-1], axes[1:]), tensors[-1])
        return tuple(x.unflatten(0, (count, len(x) // max(count, 1))) for x in found), 0


class Native(ABC):
    @abstractmethod
    def attention_forward(self, inputs: tuple[Tensor, ...], mask: Mask) -> tuple[Tensor, Tensor]:
        """Takes q, k, v and the tables. Gives the result and float32 log-sum-exp, contiguous."""

    @abstractmethod
    def attention_backward(self, saved: tuple[Tensor, ...], mask: Mask) -> tuple[Tensor, ...]:
        """Takes the forward pass's inputs and results, then the result's gradient. Gives the
        inputs' gradients, which are contiguous and share no memory."""

    def attention(self, q: Tensor, k: Tensor, v: Tensor, tables: Tensor, mask: Mask) -> Tensor:
        call = _Call(self, mask.context, mask.dropout.rate if mask.dropout else 0)
        counter = mask.dropout.counter if mask.dropout else None
        return _Attention.apply(
            call, mask.queries, mask.keys, mask.starts, counter, q, k, v, tables
        )[0]

    def bucket(
        self, lengths: np.ndarray, batch_size: int, token_budget: int, seed: int, epoch: int
    ) -> list[np.ndarray]:
        order, bounds = native.bucket(lengths, batch_size, token_budget, seed, epoch)
        return [order[begin:end] for begin, end in pairwise(bounds.tolist())]

    def pack(
        self, rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray
    ) -> None:
        native.pack(rows, starts, lengths, out)

    def release(self) -> None:
        native.release_buffers()
