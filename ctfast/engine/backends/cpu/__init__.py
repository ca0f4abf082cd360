"""Hands arrays to the C++ kernels, and ties their backward passes into autograd."""

from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, get_num_threads
from torch.autograd.function import once_differentiable

from ctfast.base.errors import InputError
from ctfast.engine.backends import interface
from ctfast.engine.backends.cpu.lanes import Lanes
from ctfast.engine.backends.interface import Branches, Cache, Dropout, Mask, NextSteps, Runner
from ctfast.engine.backends.native import Native, native
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.columns import Columns, Feature, Treatment
from ctfast.engine.nn.config import Config
from ctfast.engine.nn.encodings import Outcome
from ctfast.engine.nn.joint import Chain, Examples, JointHead
from ctfast.engine.nn.plan_head import PlanHead
from ctfast.engine.nn.regimes import SIGNS, Comparison, Rule, TextRule

_KINDS = ("level", "change", "relative", "binary")
_CONSTANTS = ("mean", "deviation", "usual_change", "floor", "log_mean", "log_deviation")
# The instruction sets that this processor has, fastest first.
VARIANTS = {variant.name: variant for variant in native.variants()}
_TYPES = (torch.float32, torch.int64, torch.int32, torch.bool)
_NO_CONTEXT = 1 << 30


def _treatment(x: Treatment) -> Any:
    return native.Treatment(x.width, len(x.levels), x.centre, x.scale, *x.given or (0, 0), x.values)


def _covariate(x: Feature) -> Any:
    grid = native.Grid(x.values, x.tick)
    return native.Covariate(len(x.levels or ()), x.flagged, x.centre, x.scale, grid)


@lru_cache(maxsize=64)
def _native_outcomes(described: tuple[Outcome, ...]) -> list:
    found = []
    for y in described:
        constants = (getattr(y.encoding, name, 0.0) for name in _CONSTANTS)
        flags = y.gaps, y.late, y.nonnegative, y.final
        grid = native.Grid(y.values, y.tick)
        found.append(native.Outcome(_KINDS.index(y.encoding.name), *constants, *flags, grid))
    return found


@lru_cache(maxsize=64)
def native_columns(described: Columns) -> Any:
    treatments = [_treatment(x) for x in described.treatments]
    covariates = [_covariate(x) for x in described.covariates]
    static = len(described.static)
    return native.Columns(treatments, _native_outcomes(described.outcomes), covariates, static)


@lru_cache(maxsize=64)
def _native_chain(described: Chain) -> Any:
    links = [(x.width, x.classes, x.gated, x.rounded) for x in described.links]
    return native.Chain(described.context, links)


def _native_rule(described: Rule, over: Columns) -> Any:
    assert isinstance(described, TextRule)

    def comparison(x: Comparison) -> tuple:
        holds = (SIGNS[x.sign](side, 0) for side in (-1, 0, 1))
        return [*over.names, over.counter].index(x.column), x.bound, *holds

    conditions = [[list(map(comparison, both)) for both in x] for x in described.conditions]
    return native.Rule(described.choices, conditions)


def _array(x: Tensor) -> np.ndarray:
    if x.dtype not in _TYPES:
        raise InputError(f'backend="cpu" computes in torch.float32, not in {x.dtype}')
    array = (x.detach() if x.requires_grad else x).numpy()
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
    threads = get_num_threads()
    return native.Batch(_layout(config), _array(trunk), values, *rest, _noise(dropout), threads)


def _term(config: Config, term: interface.Term, grad: np.ndarray | None) -> tuple:
    rows = (None if x is None else _array(x) for x in (term.extra, term.labels, term.weights))
    head = _array(term.head), config.head_hidden, term.groups
    return *head, *rows, float(term.factor), term.detached, grad


def _plan_head(head: PlanHead) -> tuple:
    sizes = head.sizes
    arrays = _array(head.weights), _array(head.linear), _array(head.forms)
    return *arrays, sizes.width, sizes.linear, sizes.sums


# The arrays are views, so they stay true. A serving state asks the same few heads again and again.
_lasting_plan_head = lru_cache(maxsize=16)(_plan_head)


@lru_cache(maxsize=16)
def _lasting_trunk(runner: Runner) -> tuple:
    return _layout(runner.config), _array(runner.trunk)


def _regression(regression: interface.Regression, grad: np.ndarray | None) -> tuple:
    """Lists a regression's fields in their order, then the head's gradient."""
    head, *tensors = vars(regression).values()
    return _plan_head(head), *(None if x is None else _array(x) for x in tensors), grad


def _origins(
    config: Config, trunk: Tensor, cache: Cache, row: np.ndarray, seen: np.ndarray
) -> tuple:
    """Lists the arguments that say what futures start from."""
    return _layout(config), _array(trunk), _array(cache.memory), _array(cache.static), row, seen


def _from_start(runner: Runner, start: interface.Start) -> tuple:
    """Lists the arguments for the origins and the outcome head."""
    origins = _origins(runner.config, runner.trunk, start.cache, start.row, start.seen)
    return origins, _array(runner.outcome_head), runner.config.head_hidden


def _joint(head: JointHead) -> tuple:
    regressions = (_array(x.weights) if x else None for x in (head.linear, head.logistic))
    chain = _native_chain(head.chain)
    return native_columns(head.columns), chain, _array(head.weights), *regressions


class _ChainLosses(torch.autograd.Function):
    """The backward pass computes the forward one again, a few rows at a time."""

    @staticmethod
    def forward(ctx: Any, kernels: Any, chain: Chain, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*tensors)
        ctx.run = partial(kernels.chain_losses, _native_chain(chain))
        weights, *rows = map(_array, tensors)
        losses, discrete = (_empty(len(chain.links), len(rows[0])) for _ in range(2))
        ctx.run(weights, rows, None, losses.numpy(), discrete.numpy(), get_num_threads())
        ctx.mark_non_differentiable(discrete)
        return losses, discrete

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, losses_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        weights, *rows = map(_array, ctx.saved_tensors)
        grads = _empty(*weights.shape), _empty(*rows[0].shape)
        results = (x.numpy() for x in grads)
        ctx.run(weights, rows, _array(losses_grad), *results, get_num_threads())
        return None, None, *grads, *[None] * (len(rows) - 1)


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
        wanted = zip(ctx.shapes, ctx.needs_input_grad[4:], strict=True)
        grads = [_empty(*shape) if needed else None for shape, needed in wanted]
        *values, static = (None if grad is None else grad.numpy() for grad in grads)
        trunk_grad = _empty(len(trunk))
        arrays = _array(trunk), _array(phi_grad), trunk_grad.numpy()
        ctx.tape.backward(*arrays, values, static, get_num_threads())
        return None, None, None, trunk_grad, *grads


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
        self, config: Config, trunk: Tensor, streams: Streams, objective: interface.Objective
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
        planned = _regression(regression, plan_grad) if regression else None
        batch = _batch(config, trunk, streams, objective.dropout)
        scored = _array(objective.scored)
        phi = None if objective.phi is None else objective.phi.numpy()
        self._kernels.objective(batch, terms, planned, scored, losses.numpy(), trunk_grad, phi)
        return losses, grads

    def regress(
        self, phi: Tensor, regression: interface.Regression, scored: Tensor
    ) -> tuple[Tensor, Tensor]:
        losses = _empty(len(regression.factors))
        grad = _empty(len(regression.head.weights))
        arrays = _array(phi), _regression(regression, grad.numpy()), _array(scored)
        self._kernels.regress(*arrays, losses.numpy(), get_num_threads())
        return losses, grad

    def prefill(self, config: Config, trunk: Tensor, streams: Streams) -> tuple[Tensor, Cache]:
        batch, steps, _ = streams.values[0].shape
        memory = _empty(batch, config.cached, Cache.capacity(steps))
        phi = _empty(batch, steps, config.representation)
        arrays = _batch(config, trunk, streams, None)
        self._kernels.stack(arrays, phi.numpy(), memory.numpy(), False)
        return phi, Cache(memory, streams.static)

    def decode_step(
        self, config: Config, trunk: Tensor, branches: Branches, inputs: tuple[Tensor, ...]
    ) -> Tensor:
        phi = np.empty((branches.unit.shape[0], config.representation), np.float32)
        rows_and_steps = map(_array, (branches.unit, branches.seen))
        origins = _origins(config, trunk, branches.cache, *rows_and_steps)
        step = branches.own.numpy(), branches.taken, [_array(x) for x in inputs]
        self._kernels.decode_step(origins, _array(branches.split), *step, phi, get_num_threads())
        return torch.from_numpy(phi)

    def extend(self, runner: Runner, cache: Cache, steps: NextSteps) -> np.ndarray:
        phi = np.empty((len(steps.row), runner.config.representation), np.float32)
        origins = *_lasting_trunk(runner), *cache.arrays, steps.row, steps.seen
        self._kernels.extend(origins, steps.inputs, phi, get_num_threads())
        return phi

    def roll_out(self, runner: Runner, rollout: interface.Rollout) -> np.ndarray:
        levels = np.empty((*rollout.plans.shape[:2], runner.config.targets))
        self._kernels.roll_out(
            *_from_start(runner, rollout.start),
            _native_outcomes(rollout.outcomes),
            _array(rollout.start.phi),
            *map(np.ascontiguousarray, (rollout.level, rollout.plans)),
            levels,
            get_num_threads(),
        )
        return levels

    def simulate(self, runner: Runner, simulation: interface.Simulation) -> interface.Simulated:
        columns = simulation.head.columns
        shape = (*simulation.keys.shape, simulation.plans.shape[1])
        trace = np.empty((*shape, len(columns.names))) if simulation.traced else None
        means, drawn = np.empty((2, *shape, runner.config.targets))
        rules = [_native_rule(x, columns) for x in simulation.rules]
        self._kernels.simulate(
            *_from_start(runner, simulation.start),
            _joint(simulation.head),
            _array(simulation.start.phi),
            simulation.values,
            simulation.keys,
            (simulation.plans, simulation.rule, rules),
            (means, drawn, trace),
            get_num_threads(),
        )
        return interface.Simulated(means, drawn, trace)

    def chain_losses(self, chain: Chain, weights: Tensor, rows: Examples) -> tuple[Tensor, Tensor]:
        return _ChainLosses.apply(self._kernels, chain, weights, *rows)

    def unroll(
        self, head: PlanHead, phi: Tensor, values: np.ndarray, plans: np.ndarray
    ) -> np.ndarray:
        results = np.empty((*plans.shape[:2], head.sizes.outcomes), np.float32)
        arrays = _array(phi), values, np.ascontiguousarray(plans)[:, None], results[:, None]
        self._kernels.unroll(_lasting_plan_head(head), *arrays, get_num_threads())
        return results

    def forecast(self, head: PlanHead, columns: Columns, asked: interface.Forecast) -> np.ndarray:
        phi, values, level, plans = asked
        levels = np.empty((len(level), *plans.shape[1:3], head.sizes.outcomes))
        phi = _array(phi) if isinstance(phi, Tensor) else phi
        arrays = phi, values, np.ascontiguousarray(level), np.ascontiguousarray(plans), levels
        fixed = _lasting_plan_head(head), native_columns(columns)
        self._kernels.forecast(*fixed, *arrays, get_num_threads())
        return levels

    def _attend(self, lanes: Lanes, tensors: tuple[Tensor, ...], *grads: np.ndarray | None) -> None:
        """`tensors` are the stacked inputs and result, the log-sum-exp and the tables."""
        mask = lanes.mask
        counts = _array(lanes.starts + mask.queries), _array(mask.keys)
        reach = mask.context or _NO_CONTEXT, _array(lanes.starts), _noise(mask.dropout)
        self._kernels.attention(*map(_array, tensors), *counts, *reach, *grads, get_num_threads())

    def attention_forward(self, inputs: tuple[Tensor, ...], mask: Mask) -> tuple[Tensor, Tensor]:
        q, k, v, tables = inputs
        lanes = Lanes(mask, q, k)
        stacked = lanes.inputs(v)
        lse = lanes.zeros(*q.shape[:2])
        self._attend(lanes, (stacked, lse, tables), None, None)
        return lanes.by_query(stacked[3]), lanes.by_query(lse)

    def attention_backward(self, saved: tuple[Tensor, ...], mask: Mask) -> tuple[Tensor, ...]:
        q, k, v, tables, out, lse, out_grad = saved
        lanes = Lanes(mask, q, k)
        stacked = lanes.inputs(v)
        grads = torch.zeros_like(stacked)
        lanes.put(stacked[3], out)
        lanes.put(grads[0], out_grad)
        lse = lanes.put(lanes.zeros(*q.shape[:2]), lse)
        sums = tables.new_zeros(*q.shape[:2], *tables.shape)
        self._attend(lanes, (stacked, lse, tables), grads.numpy(), sums.numpy())
        return lanes.by_query(grads[1]), *map(lanes.by_key, grads[2:]), sums.sum((0, 1))

    def adam_ema(self, optimiser: interface.Optimiser, grad: Tensor, schedule: Tensor) -> None:
        update, rate, decay = schedule.tolist()
        weights, *moments = (x.numpy() for x in vars(optimiser).values())
        threads = get_num_threads()
        self._kernels.adam_ema(weights, _array(grad), *moments, int(update), rate, decay, threads)
