"""Checks what the Triton backend is given, and ties ctfast.kernels to the backend interface."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_unflatten

from ctfast.base.errors import BackendError, InputError
from ctfast.engine.backends import definitions, interface
from ctfast.engine.backends.first_use import verify
from ctfast.engine.backends.interface import Branches, Cache, Dropout, Mask, Objective, Regression
from ctfast.engine.backends.native import Native
from ctfast.engine.backends.trials import attention_trial, trunk_trial
from ctfast.engine.backends.triton import attention, futures
from ctfast.engine.backends.triton.attention import launching, noise_of
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.config import Config, layout_of
from ctfast.engine.nn.heads import Head
from ctfast.engine.nn.joint import Chain, Examples
from ctfast.kernels.adam_ema import adam_ema
from ctfast.kernels.block import block_forward
from ctfast.kernels.chain import ChainLosses
from ctfast.kernels.decode import Decoder
from ctfast.kernels.heads import ROWS, Labels, head_backward, head_forward, maps_of, score_
from ctfast.kernels.launching import INTERPRETED
from ctfast.kernels.linear import Linear, Sums, Then
from ctfast.kernels.plan_head import unroll
from ctfast.kernels.trunk import Trunk

_WIDEST_HEAD = 128  # a head's tile must fit in registers


def _labels(term: interface.Term, scored: Tensor) -> Labels:
    factor = term.factor
    if not isinstance(factor, Tensor):
        factor = torch.full((), factor, device=scored.device)
    rows = (None if x is None else x.float().contiguous() for x in (term.labels, term.weights))
    return Labels(term.groups, scored.contiguous(), factor.float(), *rows)


def _plan_head_losses(phi: Tensor, objective: Objective) -> tuple[Tensor, ...]:
    """Gives the depths' losses and, if the trunk trains, the plan head's and Φ's gradients."""
    assert objective.regression is not None
    if not objective.trains_trunk:
        return (definitions.depth_losses(phi, objective.regression, objective.scored, unroll),)
    leaf = phi.detach().requires_grad_()
    return definitions.regress(leaf, objective.regression, objective.scored, unroll)


@torch.no_grad()
def _differentiate(
    trunk: Trunk, streams: Streams, objective: Objective, recompute: bool
) -> tuple[Tensor, Tensor]:
    """Implements Backend.differentiate with the kernels' own backward passes."""
    config = trunk.config
    terms = objective.terms
    tape = trunk.forward(streams, objective.trains_trunk, recompute)
    phi = tape.ends.phi
    if objective.phi is not None:
        objective.phi.copy_(phi)
    sizes = [layout_of(config).trunk.size * objective.trains_trunk]
    sizes += [len(term.head) * term.learns for term in terms]
    sums = Sums(sum(sizes), objective.scored.numel(), phi.device)
    tiles = phi.new_empty(len(terms), triton.cdiv(objective.scored.numel(), ROWS))

    planned = _plan_head_losses(phi, objective) if objective.regression else ()
    dphi = planned[2].contiguous()[None] if len(planned) > 1 else None
    for term, losses, own in zip(terms, tiles, sums.first.split(sizes)[1:], strict=True):
        x = (phi if term.extra is None else torch.cat([phi, term.extra.float()], -1))[None]
        head = Head.of(term.head, x.shape[-1], config.head_hidden)
        hidden, results = head_forward(head, x)
        grad = score_(results, _labels(term, objective.scored), losses)
        teaches = objective.trains_trunk and not term.detached
        if term.learns or teaches:
            into = Head.of(own, x.shape[-1], config.head_hidden) if term.learns else None
            dhidden = head_backward(head, x, hidden, grad, sums, into)
        if teaches:
            of_phi = Linear(maps_of(head)[0].weight[..., : phi.shape[-1]], None)
            dphi = of_phi.backward(dhidden, Then.NOTHING if dphi is None else Then.ADD, out=dphi)

    if objective.trains_trunk:
        grads, _ = trunk.backward(tape, torch.zeros_like(phi) if dphi is None else dphi[0], sums)
    else:
        grads = sums.total()
    if not planned:
        return tiles.sum(1), grads
    return torch.cat([tiles.sum(1), planned[0]]), torch.cat([grads, *planned[1:2]])


def device_type() -> str:
    """Tells where the kernels run."""
    return "cpu" if INTERPRETED else "cuda"


def check_heads(width: int, dtype: torch.dtype) -> None:
    """Refuses heads of a width or a type that the kernels do not take."""
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise InputError(f'backend="triton" takes float32, bfloat16 or float16, not {dtype}')
    if dtype == torch.bfloat16 and INTERPRETED:
        raise BackendError("Triton's interpreter gets bfloat16 wrong; use float32 or float16")
    if width > _WIDEST_HEAD:
        raise InputError(f'backend="triton" takes heads up to {_WIDEST_HEAD} wide, not {width}')


def _trunk(config: Config, flat: Tensor, dtype: torch.dtype, dropout: Dropout | None) -> Trunk:
    if flat.dtype != torch.float32:
        raise InputError(f'backend="triton" takes float32 weights, not {flat.dtype}')
    check_heads(config.head_width, dtype)
    return Trunk(config, flat, dtype, noise_of(dropout))


class _Represent(torch.autograd.Function):
    """Takes a function that prepares the weights; then those, and the inputs of the streams."""

    @staticmethod
    def forward(ctx: Any, prepare: Any, streams: Streams, recompute: bool, *tensors: Tensor) -> Any:
        tape = prepare(tensors[0]).forward(streams, True, recompute)
        leaves, ctx.form = tree_flatten(tape)
        ctx.save_for_backward(tensors[0], *leaves)
        ctx.prepare = prepare
        return tape.ends.phi

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dphi: Tensor) -> tuple[Tensor | None, ...]:
        flat, *leaves = ctx.saved_tensors
        tape = tree_unflatten(leaves, ctx.form)
        with launching(flat):
            trunk = ctx.prepare(flat)
            sums = Sums(layout_of(trunk.config).trunk.size, dphi.shape[:2].numel(), dphi.device)
            grad, embedded = trunk.backward(tape, dphi, sums)
            inputs = zip(trunk.parts.embed, embedded, ctx.needs_input_grad[4:], strict=False)
            grads = [embed.backward(x.float())[0] if on else None for embed, x, on in inputs]
        return None, None, None, grad, *grads


@dataclass(frozen=True)
class Triton(Native):
    """Runs the Triton kernels. `precision` is training's; caches and rollouts are in float32."""

    precision: torch.dtype = torch.float32
    recompute: bool = False
    name = "triton"
    extend = staticmethod(definitions.extend)
    forecast = definitions.forecast
    roll_out = staticmethod(futures.roll_out)
    simulate = staticmethod(futures.simulate)
    unroll = staticmethod(futures.unroll)

    def __str__(self) -> str:
        return "Triton, interpreted" if INTERPRETED else "Triton"

    def represent(
        self, config: Config, trunk: Tensor, streams: Streams, dropout: Dropout | None
    ) -> Tensor:
        tensors = trunk, *streams.values, streams.static
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        verify(self, trunk.device, trunk_trial(config, streams, dropout, self.precision, trains))
        prepare = partial(_trunk, config, dtype=self.precision, dropout=dropout)
        with launching(trunk):
            if trains:
                return _Represent.apply(prepare, streams, self.recompute, *tensors)
            return prepare(trunk).forward(streams, False, False).ends.phi

    def differentiate(
        self, config: Config, trunk: Tensor, streams: Streams, objective: Objective
    ) -> tuple[Tensor, Tensor]:
        with launching(trunk):
            net = _trunk(config, trunk, self.precision, objective.dropout)
            return _differentiate(net, streams, objective, self.recompute)

    def regress(self, phi: Tensor, regression: Regression, scored: Tensor) -> tuple[Tensor, Tensor]:
        with launching(phi):
            losses, grad = definitions.regress(phi.detach(), regression, scored, unroll)
        return losses, grad

    def chain_losses(self, chain: Chain, weights: Tensor, rows: Examples) -> tuple[Tensor, Tensor]:
        with launching(weights):
            return ChainLosses.apply(chain, weights, *rows)

    def prefill(self, config: Config, trunk: Tensor, streams: Streams) -> tuple[Tensor, Cache]:
        """Gives Φ and the cache, whose values are folded: they include RV[L]."""
        verify(Triton(), trunk.device, trunk_trial(config, streams, None, torch.float32, False))
        net = _trunk(config, trunk, torch.float32, dropout=None)
        batch, steps, _ = streams.values[0].shape
        memory = trunk.new_zeros(batch, config.cached, Cache.capacity(steps))
        by_block = memory.unflatten(1, (config.layers, len(config.widths), -1))

        def block(layer: int, x: Tensor, static: Tensor, counts: Tensor) -> Tensor:
            heads = net.heads(layer, counts)
            out, activations = block_forward(
                x, static, net.blocks[layer], lambda *call: heads.forward(*call)[0], None
            )
            present = torch.arange(steps, device=x.device) < counts[: len(x), :, None]
            kept = activations.own[..., config.hidden :].where(present[..., None], 0)
            by_block[:, layer, ..., :steps] = kept.permute(1, 0, 3, 2)
            return out

        with launching(trunk):
            return net.run(streams, block).phi, Cache(memory, streams.static)

    def decode_step(
        self, config: Config, trunk: Tensor, branches: Branches, inputs: tuple[Tensor, ...]
    ) -> Tensor:
        net = _trunk(config, trunk, torch.float32, dropout=None)
        if not 0 <= branches.taken < branches.own.shape[1]:
            raise ValueError("the branches have no room for another step")
        streams = len(config.widths)
        axes = (config.layers, streams, streams, 2, config.heads, config.head_width)
        memory = branches.cache.memory.unflatten(1, axes)
        own = branches.own.unflatten(2, axes)
        unit, seen, split = (x.contiguous() for x in (branches.unit, branches.seen, branches.split))

        def attend(layer: int, q: Tensor, projections: Tensor, cross: bool) -> Tensor:
            if not cross:
                keys_and_values = projections[:, :, 0, config.hidden :].unflatten(2, axes[2:])
                own[:, branches.taken, layer] = keys_and_values.transpose(0, 1)
            cached = memory[:, layer], own[:, :, layer]
            decode = Decoder(net.folded, *cached, unit, seen, split, branches.taken, config.context)
            queries = q[:, :, 0].unflatten(2, (-1, *axes[4:])).transpose(1, 2)
            return decode(queries, cross).flatten(3)[:, :, None]

        def block(layer: int, x: Tensor, static: Tensor, counts: Tensor) -> Tensor:
            return block_forward(x, static, net.blocks[layer], partial(attend, layer), None)[0]

        # Each branch is a sequence of one step, whose split says whether it has covariates.
        absent = [trunk.new_zeros(len(unit), width) for width in config.widths[len(inputs) :]]
        values = tuple(x[:, None] for x in (*inputs, *absent))
        has_covariates = split > seen + branches.taken
        static = branches.cache.static[unit]
        step = Streams(values, static, torch.ones_like(seen), has_covariates.long())
        with launching(trunk):
            return net.run(step, block).phi[:, 0]

    def attention_forward(self, inputs: tuple[Tensor, ...], mask: Mask) -> tuple[Tensor, Tensor]:
        check_heads(inputs[0].shape[3], inputs[0].dtype)
        verify(self, inputs[0].device, attention_trial(inputs, mask, backward=False))
        return attention.attend_forward(inputs, mask)

    def attention_backward(self, saved: tuple[Tensor, ...], mask: Mask) -> tuple[Tensor, ...]:
        verify(self, saved[0].device, attention_trial(saved, mask, backward=True))
        return attention.attend_backward(saved, mask)

    def adam_ema(self, optimiser: interface.Optimiser, grad: Tensor, schedule: Tensor) -> None:
        buffers = optimiser.weights, optimiser.mean, optimiser.square, optimiser.average
        with launching(grad):
            adam_ema(*buffers, grad.contiguous(), schedule)

    def release(self) -> None:
        futures.drop_graphs()
