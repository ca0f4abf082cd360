"""The fused attention as custom operators, which torch.compile keeps whole in its graph.

Defining one imports the compiler stack, which takes seconds, so only a compilation imports this.
"""

from typing import Any

import torch
from torch import Tensor

from ctfast.backends import find_backend
from ctfast.backends.seam import Dropout, Mask


@torch.library.custom_op("ctfast::attention", mutates_args=())
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: Tensor,
    queries: Tensor,
    keys: Tensor,
    counter: Tensor | None,
    context: int | None,
    first: int,
    rate: float,
    name: str,
) -> tuple[Tensor, Tensor]:
    backend: Any = find_backend(name, queries.device)
    dropout = None if counter is None else Dropout(rate, counter)
    return backend.attention_forward(
        (q, k, v, tables), Mask(queries, keys, context, first), dropout
    )


@torch.library.custom_op("ctfast::attention_backward", mutates_args=())
def attention_backward(
    saved: list[Tensor],
    queries: Tensor,
    keys: Tensor,
    counter: Tensor | None,
    context: int | None,
    first: int,
    rate: float,
    name: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`saved` is q, k, v, the tables, the result, the log-sum-exp and the result's gradient."""
    backend: Any = find_backend(name, queries.device)
    dropout = None if counter is None else Dropout(rate, counter)
    return backend.attention_backward(
        saved[:6], Mask(queries, keys, context, first), dropout, saved[6]
    )


@attention.register_fake
def _result_shapes(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


@attention_backward.register_fake
def _gradient_shapes(saved: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in saved[:4])


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output, *inputs[4:7])
    ctx.options = inputs[7:]


def _backward(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    return *attention_backward([*saved[:6], out_grad], *saved[6:], *ctx.options), *[None] * 7


attention.register_autograd(_backward, setup_context=_save)
