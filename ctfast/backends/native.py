"""What the two kernel backends share: the C++ bucketer, and attention's tie into autograd."""

from abc import ABC, abstractmethod
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctfast.backends.forking import end_threads_before_forks
from ctfast.backends.seam import Dropout, Mask

# By name, since static tools cannot see a compiled module and would take it for its package.
native: Any = import_module("ctfast._native")
end_threads_before_forks(native)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: "Native", mask: Mask, dropout: Dropout | None, *inputs: Tensor
    ) -> Tensor:
        out, lse = backend.attention_forward(inputs, mask, dropout)
        ctx.save_for_backward(*inputs, out, lse)
        ctx.backend = backend
        ctx.mask = mask
        ctx.dropout = dropout
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.backend.attention_backward(ctx.saved_tensors, ctx.mask, ctx.dropout, out_grad)
        return None, None, None, *grads


class Native(ABC):
    @abstractmethod
    def attention_forward(
        self, inputs: tuple[Tensor, ...], mask: Mask, dropout: Dropout | None
    ) -> tuple[Tensor, Tensor]:
        """Takes q, k, v and the tables. Gives the result and float32 log-sum-exp, contiguous."""

    @abstractmethod
    def attention_backward(
        self, saved: tuple[Tensor, ...], mask: Mask, dropout: Dropout | None, out_grad: Tensor
    ) -> tuple[Tensor, ...]:
        """From those inputs and results, the inputs' gradients: contiguous, and sharing nothing."""

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, tables: Tensor, mask: Mask, dropout: Dropout | None
    ) -> Tensor:
        return _Attention.apply(self, mask, dropout, q, k, v, tables)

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
