"""The C++ backend: hands tensors to ctfast._native and ties its backward passes into autograd."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ctfast.backends.native import Native, native
from ctfast.backends.seam import (
    Branches,
    Cache,
    Dropout,
    Mask,
    Objective,
    Optimiser,
    Regression,
    Rollout,
    Term,
)
from ctfast.base.errors import InputError
from ctfast.nn.config import Config
from ctfast.nn.encodings import decode
from ctfast.nn.plan_head import PlanHead, state_width
from ctfast.nn.series import Streams

# The instruction sets that this processor has, fastest first.
VARIANTS = {variant.name: variant for variant in native.variants()}
_TYPES = (torch.float32, torch.int64, torch.int32, torch.bool)
_NO_CONTEXT = 1 << 30


def _array(x: Tensor) -> np.ndarray:
    if x.dtype not in _TYPES:
        raise InputError(f'backend="cpu" computes in torch.float32, not in {x.dtype}')
    array = x.numpy(force=True)
    return array if array.flags.c_contiguous else array.copy()


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


@lru_cache(maxsize=64)
def _layout(c: Config) -> Any:
    sizes = (c.hidden, c.heads, c.layers, c.max_distance, c.context or _NO_CONTEXT)
    return native.Layout(c.widths, c.static, *sizes, c.representation)


def _noise(dropout: Dropout | None) -> Any:
    if dropout is None:
        return native.Noise(0, 0, 0)
    return native.Noise(dropout.rate, *dropout.counter.tolist())


def _batch(config: Config, trunk: Tensor, streams: Streams, dropout: Dropout | None) -> Any:
    values = [_array(x) for x in streams.values]
    rest = map(_array, (streams.static, streams.lengths, streams.splits))
    threads = torch.get_num_threads()
    return native.Batch(_layout(config), _array(trunk), values, *rest, _noise(dropout), threads)


def _term(config: Config, term: Term, grad: np.ndarray | None) -> tuple:
    rows = (None if x is None else _array(x) for x in (term.extra, term.labels, term.weights))
    return _array(term.head), config.head_hidden, term.groups, *rows, float(term.factor), grad


def _plan_head(config: Config, head: PlanHead) -> tuple:
    return _array(head.weights), state_width(config), _array(head.forms)


def _regression(config: Config, regression: Regression, grad: np.ndarray | None) -> tuple:
    """Its fields in their order, then the head's gradient."""
    head, *tensors = vars(regression).values()
    return _plan_head(config, head), *(None if x is None else _array(x) for x in tensors), grad


def _network(config: Config, trunk: Tensor, cache: Cache) -> tuple:
    """The arguments of `advance` that all branches share."""
    return _layout(config), _array(trunk), _array(cache.memory), _array(cache.static)


class _Represent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Any, batch: Any, shape: tuple, *tensors: Tensor) -> Tensor:
        trunk, *inputs = tensors
        phi = _empty(*shape)
        ctx.tape = kernels.stack(batch, phi.numpy(), None, True)
        ctx.save_for_backward(trunk)
        ctx.shapes = [x.shape for x in inputs]
        return phi

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, phi_grad: Tensor) -> tuple[Tensor | None, ...]:
        (trunk,) = ctx.saved_tensors
        trunk_grad = _empty(len(trunk))
        wanted = zip(ctx.shapes, ctx.needs_input_grad[4:], strict=True)
        grads = [_empty(*shape) if needed else None for shape, needed in wanted]
        *values, static = (None if grad is None else grad.numpy() for grad in grads)
        arrays = _array(trunk), _array(phi_grad), trunk_grad.numpy()
        ctx.tape.backward(*arrays, values, static, torch.get_num_threads())
        return None, None, None, trunk_grad, *grads


def _to_lanes(counts: list[Tensor], tensors: list[Tensor]) -> Tensor:
    """Some [batch, heads, steps, width] as [4, batch, heads, width, stride], 0 past a count."""
    batch, heads, steps, width = tensors[0].shape
    stride = Cache.capacity(steps) | 16  # an odd number of cache lines, so rows do not collide
    lanes = _empty(4, batch, heads, width, stride).zero_()
    for target, count, x in zip(lanes, counts, tensors, strict=False):
        present = torch.arange(steps) < count[:, None, None, None]
        target[..., :steps] = torch.from_numpy(_array(x)).mT.where(present, 0)
    return lanes


def _reach(mask: Mask, dropout: Dropout | None) -> tuple:
    """The arguments of `attention` that say which keys a query reads."""
    return _array(mask.queries), _array(mask.keys), mask.context or _NO_CONTEXT, _noise(dropout)


def _from_lanes(x: Tensor, steps: int) -> Tensor:
    return x[..., :steps].mT.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Cpu(Native):
    variant: str = field(default_factory=lambda: next(iter(VARIANTS)))
    name = "cpu"

    @property
    def _kernels(self) -> Any:
        return VARIANTS[self.variant]

    def __str__(self) -> str:
        threads = "OpenMP" if native.threaded else "one thread (built without OpenMP)"
        return f"C++, instruction set {self.variant} (of {', '.join(VARIANTS)}), {threads}"

    def represent(
        self, config: Config, trunk: Tensor, streams: Streams, dropout: Dropout | None
    ) -> Tensor:
        batch = _batch(config, trunk, streams, dropout)
        shape = (*streams.values[0].shape[:2], config.representation)
        inputs = (trunk, *streams.values, streams.static)
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            return _Represent.apply(self._kernels, batch, shape, *inputs)
        phi = _empty(*shape)
        self._kernels.stack(batch, phi.numpy(), None, False)
        return phi

    def differentiate(
        self, config: Config, trunk: Tensor, streams: Streams, objective: Objective
    ) -> tuple[Tensor, Tensor]:
        regression = objective.regression
        head_sizes = [len(term.head) * term.learns for term in objective.terms]
        plan_size = len(regression.head.weights) * objective.trains_trunk if regression else 0
        sizes = [len(trunk) * objective.trains_trunk, *head_sizes, plan_size]
        losses = _empty(len(objective.terms) + (len(regression.factors) if regression else 0))
        grads = _empty(sum(sizes))
        pieces = (x.numpy() if len(x) else None for x in grads.split(sizes))
        trunk_grad, *head_grads, plan_grad = pieces
        terms = [_term(config, *pair) for pair in zip(objective.terms, head_grads, strict=True)]
        planned = _regression(config, regression, plan_grad) if regression else None
        batch = _batch(config, trunk, streams, objective.dropout)
        scored = _array(objective.scored)
        self._kernels.objective(batch, terms, planned, scored, losses.numpy(), trunk_grad)
        return losses, grads

    def read(self, config: Config, trunk: Tensor, streams: Streams) -> tuple[Tensor, Cache]:
        batch, steps, _ = streams.values[0].shape
        memory = _empty(batch, config.cached, Cache.capacity(steps))
        phi = _empty(batch, steps, config.representation)
        arrays = _batch(config, trunk, streams, None)
        self._kernels.stack(arrays, phi.numpy(), memory.numpy(), False)
        return phi, Cache(memory, streams.static)

    def advance(
        self, config: Config, trunk: Tensor, branches: Branches, inputs: tuple[Tensor, ...]
    ) -> Tensor:
        phi = np.empty((branches.unit.shape[0], config.representation), np.float32)
        network = _network(config, trunk, branches.cache)
        places = map(_array, (branches.unit, branches.seen, branches.split))
        step = branches.own.numpy(), branches.taken, [_array(x) for x in inputs]
        self._kernels.advance(*network, *places, *step, phi, torch.get_num_threads())
        return torch.from_numpy(phi)

    def roll_out(self, config: Config, trunk: Tensor, head: Tensor, rollout: Rollout) -> np.ndarray:
        """In NumPy throughout: a small rollout's time would otherwise go on handling tensors."""
        count, horizon, _ = rollout.plans.shape
        start = rollout.start
        threads = torch.get_num_threads()
        network = _network(config, trunk, start.cache)
        own = np.empty((count, horizon - 1, config.cached), np.float32)
        branches = start.row, start.seen, start.seen, own
        weights = _array(head)
        phi = _array(start.phi).copy()
        results = np.empty((count, config.targets), np.float32)
        level = rollout.level
        levels = np.empty((count, horizon, config.targets))
        for step, treatments in enumerate(rollout.plans.transpose(1, 0, 2).copy()):
            self._kernels.head(weights, config.head_hidden, phi, treatments, results)
            level, inputs = decode(rollout.outcomes, results, level)
            levels[:, step] = level
            if step + 1 < horizon:
                self._kernels.advance(*network, *branches, step, (treatments, inputs), phi, threads)
        return levels

    def unroll(
        self, config: Config, head: PlanHead, phi: Tensor, values: np.ndarray, plans: np.ndarray
    ) -> np.ndarray:
        results = np.empty((*plans.shape[:2], config.targets), np.float32)
        inputs = _array(phi), values, np.ascontiguousarray(plans)
        self._kernels.unroll(_plan_head(config, head), *inputs, results, torch.get_num_threads())
        return results

    def attention_forward(
        self, inputs: tuple[Tensor, ...], mask: Mask, dropout: Dropout | None
    ) -> tuple[Tensor, Tensor]:
        *qkv, tables = inputs
        steps = qkv[0].shape[2]
        lanes = _to_lanes([mask.queries, mask.keys, mask.keys], qkv)
        lse = torch.zeros_like(lanes[0, :, :, 0])
        arrays = map(_array, (lanes, lse, tables))
        threads = torch.get_num_threads()
        self._kernels.attention(*arrays, *_reach(mask, dropout), None, None, threads)
        asked = torch.arange(steps) < mask.queries[:, None, None]
        out = _from_lanes(lanes[3], steps).masked_fill_(~asked[..., None], 0)
        return out, lse[..., :steps].contiguous()

    def attention_backward(
        self, saved: tuple[Tensor, ...], mask: Mask, dropout: Dropout | None, out_grad: Tensor
    ) -> tuple[Tensor, ...]:
        *qkv, tables, out, lse = saved
        steps = out.shape[2]
        lanes = _to_lanes([mask.queries, mask.keys, mask.keys, mask.queries], [*qkv, out])
        grads = _to_lanes([mask.queries], [out_grad])
        sums = tables.new_zeros(*out.shape[:2], *tables.shape)
        lse = torch.nn.functional.pad(lse, (0, lanes.shape[-1] - steps))
        arrays = map(_array, (lanes, lse, tables))
        results = grads.numpy(), sums.numpy()
        self._kernels.attention(*arrays, *_reach(mask, dropout), *results, torch.get_num_threads())
        return *(_from_lanes(x, steps) for x in grads[1:]), sums.sum((0, 1))

    def adam_ema(self, optimiser: Optimiser, grad: Tensor, schedule: Tensor) -> None:
        update, rate, decay = schedule.tolist()
        weights, *moments = (x.numpy() for x in vars(optimiser).values())
        threads = torch.get_num_threads()
        self._kernels.adam_ema(weights, _array(grad), *moments, int(update), rate, decay, threads)
