"""The C++ backend: hands tensors to ctfast._native and ties its backward passes into autograd."""

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import ctfast._native as native
from ctfast.backends.seam import Branches, Cache, Dropout, Mask, Optimiser, Streams, cache_capacity
from ctfast.config import Config
from ctfast.errors import InputError

# The instruction sets that this processor has, fastest first.
VARIANTS = {variant.name: variant for variant in native.variants()}
_NO_CONTEXT = 1 << 30


def _array(x: Tensor) -> np.ndarray:
    if x.is_floating_point() and x.dtype != torch.float32:
        raise InputError(f'backend="cpu" computes in torch.float32, not in {x.dtype}')
    return x.detach().contiguous().numpy()


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


@lru_cache(maxsize=64)
def _layout(c: Config) -> Any:
    sizes = (c.hidden, c.heads, c.layers, c.max_distance, c.context or _NO_CONTEXT)
    return native.Layout(c.widths, c.static, *sizes, c.representation)


def _noise(dropout: Dropout | None) -> Any:
    return (
        native.Noise(dropout.rate, *dropout.counter.tolist()) if dropout else native.Noise(0, 0, 0)
    )


def _stack(
    variant: Any,
    config: Config,
    trunk: Tensor,
    streams: Streams,
    dropout: Dropout | None = None,
    *,
    memory: np.ndarray | None = None,
    keep: bool = False,
) -> tuple[Tensor, Any]:
    """Φ and, with `keep`, the tape for the backward pass."""
    phi = _empty(*streams.values[0].shape[:2], config.representation)
    tape = variant.stack(
        _layout(config),
        _array(trunk),
        [_array(x) for x in streams.values],
        *(_array(x) for x in (streams.static, streams.lengths, streams.splits)),
        _noise(dropout),
        phi.numpy(),
        memory,
        keep,
        torch.get_num_threads(),
    )
    return phi, tape


class _Represent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple, trunk: Tensor, *inputs: Tensor) -> Tensor:
        phi, tape = _stack(*call, keep=True)
        # The tape rides on a saved tensor, so that autograd frees it as it frees its own.
        carrier = _empty(0)
        carrier.tape = tape  # type: ignore[attr-defined]
        ctx.save_for_backward(trunk, carrier)
        ctx.shapes = [x.shape for x in inputs]
        return phi

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, phi_grad: Tensor) -> tuple[Tensor | None, ...]:
        trunk, carrier = ctx.saved_tensors
        trunk_grad = _empty(len(trunk))
        wanted = zip(ctx.shapes, ctx.needs_input_grad[2:], strict=True)
        grads = [_empty(*shape) if needed else None for shape, needed in wanted]
        *values, static = (None if grad is None else grad.numpy() for grad in grads)
        carrier.tape.backward(
            _array(trunk),
            _array(phi_grad),
            trunk_grad.numpy(),
            values,
            static,
            torch.get_num_threads(),
        )
        return None, trunk_grad, *grads


def _to_lanes(target: Tensor, x: Tensor, counts: Tensor) -> None:
    """[batch, heads, steps, width] into [batch, heads, width, stride], with 0 past each count."""
    present = torch.arange(x.shape[2]) < counts[:, None, None, None]
    target[..., : x.shape[2]] = torch.from_numpy(_array(x)).mT.where(present, 0)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple, q: Tensor, k: Tensor, v: Tensor, tables: Tensor) -> Tensor:
        variant, mask, dropout = call
        batch, heads, steps, width = q.shape
        stride = cache_capacity(steps) | 16  # an odd number of cache lines, so rows do not collide
        tensors, lse = _empty(4, batch, heads, width, stride).zero_(), _empty(batch, heads, stride)
        for i, (x, counts) in enumerate([(q, mask.queries), (k, mask.keys), (v, mask.keys)]):
            _to_lanes(tensors[i], x, counts)
        counts = _array(mask.queries).copy(), _array(mask.keys).copy()
        ctx.variant, ctx.rest = variant, (*counts, mask.context or _NO_CONTEXT, _noise(dropout))
        variant.attention(
            *map(_array, (tensors, lse, tables)), *ctx.rest, None, None, torch.get_num_threads()
        )
        ctx.save_for_backward(tensors, lse, tables)
        asked = torch.arange(steps) < mask.queries[:, None, None]
        return tensors[3, ..., :steps].mT.where(asked[..., None], 0).contiguous()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, _, tables = ctx.saved_tensors
        grads = torch.zeros_like(tensors)
        table_grads = tables.new_zeros(*out_grad.shape[:2], *tables.shape)
        _to_lanes(grads[3], out_grad, torch.from_numpy(ctx.rest[0]))
        ctx.variant.attention(
            *map(_array, ctx.saved_tensors),
            *ctx.rest,
            grads.numpy(),
            table_grads.numpy(),
            torch.get_num_threads(),
        )
        return None, *grads[:3, ..., : out_grad.shape[2]].mT, table_grads.sum((0, 1))


@dataclass(frozen=True)
class Cpu:
    variant: str = field(default_factory=lambda: next(iter(VARIANTS)))
    name = "cpu"

    def __str__(self) -> str:
        threads = "OpenMP" if native.threaded else "one thread (built without OpenMP)"
        return f"C++, instruction set {self.variant} (of {', '.join(VARIANTS)}), {threads}"

    def represent(
        self, config: Config, trunk: Tensor, streams: Streams, dropout: Dropout | None
    ) -> Tensor:
        call = (VARIANTS[self.variant], config, trunk, streams, dropout)
        inputs = (trunk, *streams.values, streams.static)
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            return _Represent.apply(call, *inputs)
        return _stack(*call)[0]

    def read(self, config: Config, trunk: Tensor, streams: Streams) -> tuple[Tensor, Cache]:
        batch, steps, _ = streams.values[0].shape
        memory = _empty(batch, config.cached, cache_capacity(steps))
        phi, _ = _stack(VARIANTS[self.variant], config, trunk, streams, memory=memory.numpy())
        return phi, Cache(memory, streams.static)

    def advance(
        self,
        config: Config,
        trunk: Tensor,
        cache: Cache,
        branches: Branches,
        inputs: tuple[Tensor, ...],
    ) -> Tensor:
        phi = _empty(len(branches.unit), config.representation)
        VARIANTS[self.variant].advance(
            _layout(config),
            *map(
                _array,
                (trunk, cache.memory, cache.static, branches.unit, branches.seen, branches.split),
            ),
            branches.own.numpy(),
            branches.taken,
            [_array(x) for x in inputs],
            phi.numpy(),
            torch.get_num_threads(),
        )
        return phi

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, tables: Tensor, mask: Mask, dropout: Dropout | None
    ) -> Tensor:
        return _Attention.apply((VARIANTS[self.variant], mask, dropout), q, k, v, tables)

    def adam_ema(self, optimiser: Optimiser, grad: Tensor, schedule: Tensor) -> None:
        update, rate, decay = schedule.tolist()
        VARIANTS[self.variant].adam_ema(
            optimiser.weights.numpy(),
            _array(grad),
            *(x.numpy() for x in (optimiser.mean, optimiser.square, optimiser.average)),
            int(update),
            rate,
            decay,
            torch.get_num_threads(),
        )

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
