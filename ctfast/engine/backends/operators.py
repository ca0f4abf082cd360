"""Wraps attention and the trunk as custom operators, which torch.compile keeps whole in its graph.

Eager calls have their own tie into autograd, in native.py. Calling a custom operator imports the
compiler stack, which takes seconds, and torch.func cannot differentiate one.
"""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from ctfast.engine.backends import find_backend
from ctfast.engine.backends.interface import Dropout, Mask
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.config import Config

_OTHERS = "context", "memory", "treatment_groups"
_SIZES = tuple(x.name for x in fields(Config) if x.name not in _OTHERS)
# The arguments that an operator and its backward pass share.
_ATTENTION = (
    "Tensor queries, Tensor keys, Tensor? starts, Tensor? counter, SymInt? context, float rate, "
    "str name"
)
_TRUNK = (
    "Tensor[] tensors, Tensor[] counts, SymInt[] sizes, SymInt? context, float rate, str name, "
    "str precision, bool recompute"
)


def _operator(name: str, schema: str) -> Any:
    return torch.library.custom_op(f"ctfast::{name}", mutates_args=(), schema=schema)


def _attention_call(options: tuple) -> tuple[Any, Mask]:
    """Turns the arguments that _ATTENTION names into the backend and the mask."""
    queries, keys, starts, counter, context, rate, name = options
    dropout = None if counter is None else Dropout(rate, counter)
    return find_backend(name, queries.device), Mask(queries, keys, context, starts, dropout)


@_operator(
    "attention", f"(Tensor q, Tensor k, Tensor v, Tensor tables, {_ATTENTION}) -> (Tensor, Tensor)"
)
def attention(q: Tensor, k: Tensor, v: Tensor, tables: Tensor, *options: Any) -> tuple[Tensor, ...]:
    backend, mask = _attention_call(options)
    return backend.attention_forward((q, k, v, tables), mask)


@_operator(
    "attention_backward", f"(Tensor[] saved, {_ATTENTION}) -> (Tensor, Tensor, Tensor, Tensor)"
)
def attention_backward(saved: list[Tensor], *options: Any) -> tuple[Tensor, ...]:
    """Takes q, k, v, the tables, the result, the log-sum-exp and the result's gradient."""
    backend, mask = _attention_call(options)
    return backend.attention_backward(saved, mask)


@attention.register_fake
def _result_shapes(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)


@attention_backward.register_fake
def _gradient_shapes(saved: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in saved[:4])


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output, *inputs[4:8])
    ctx.options = inputs[8:]


def _backward(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    return *attention_backward([*saved[:6], out_grad], *saved[6:], *ctx.options), *[None] * 7


attention.register_autograd(_backward, setup_context=_save)


def _phi(tensors: list[Tensor], counts: list[Tensor], options: tuple) -> Tensor:
    """Calls Backend.represent with the arguments that _TRUNK names. `tensors` are the weights, the
    streams and the static inputs. `counts` are the lengths, the splits and any dropout counter."""
    sizes, context, rate, name, precision, recompute = options
    trunk, *values, static = tensors
    lengths, splits, *counter = counts
    config = Config(**dict(zip(_SIZES, sizes, strict=True)), context=context, treatment_groups=(1,))
    dropout = Dropout(rate, counter[0]) if counter else None
    backend = find_backend(name, trunk.device, precision, recompute)
    streams = Streams(tuple(values), static, lengths, splits)
    return backend.represent(config, trunk, streams, dropout)


@_operator("trunk", f"({_TRUNK}) -> Tensor")
def _trunk(tensors: list[Tensor], counts: list[Tensor], *options: Any) -> Tensor:
    with torch.no_grad():
        return _phi(tensors, counts, options).clone()


@_operator("trunk_backward", f"(Tensor dphi, {_TRUNK}) -> Tensor[]")
def _trunk_backward(
    dphi: Tensor, tensors: list[Tensor], counts: list[Tensor], *options: Any
) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in tensors]
    with torch.enable_grad():
        phi = _phi(leaves, counts, options)
    return [x.clone() for x in torch.autograd.grad(phi, leaves, dphi)]


@_trunk.register_fake
def _phi_shape(tensors: list[Tensor], counts: list[Tensor], sizes: list[int], *rest: Any) -> Tensor:
    return tensors[0].new_empty(*tensors[1].shape[:2], sizes[_SIZES.index("representation")])


@_trunk_backward.register_fake
def _trunk_gradient_shapes(dphi: Tensor, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in tensors]


def _save_trunk(ctx: Any, inputs: tuple, output: Tensor) -> None:
    tensors, counts, *ctx.options = inputs
    ctx.count = len(tensors)
    ctx.save_for_backward(*tensors, *counts)


def _trunk_gradients(ctx: Any, dphi: Tensor) -> tuple:
    saved = list(ctx.saved_tensors)
    grads = _trunk_backward(dphi, saved[: ctx.count], saved[ctx.count :], *ctx.options)
    return grads, [None] * (len(saved) - ctx.count), *[None] * len(ctx.options)


_trunk.register_autograd(_trunk_gradients, setup_context=_save_trunk)


def represent(
    config: Config, trunk: Tensor, streams: Streams, dropout: Dropout | None, backend: tuple
) -> Tensor:
    """Gives Φ by one operator. `backend` is its name, precision and whether it recomputes. A graph
    cannot hold the kernels' tape, so the backward pass runs the forward one again."""
    counts = [streams.lengths, streams.splits, *([dropout.counter] if dropout else [])]
    sizes = [getattr(config, name) for name in _SIZES]
    rate = dropout.rate if dropout else 0.0
    tensors = [trunk, *streams.values, streams.static]
    return _trunk(tensors, counts, sizes, config.context, rate, *backend)
