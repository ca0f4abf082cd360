"""The Triton backend: the trunk as launches of ctfast.kernels between matrix products."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from ctfast.backends.definitions import chain_losses, differentiate, roll_out
from ctfast.backends.native import Native
from ctfast.backends.seam import Branches, Cache, Dropout, Mask, Objective, Optimiser
from ctfast.backends.simulation import simulate
from ctfast.base.errors import BackendError, InputError
from ctfast.kernels.adam_ema import adam_ema
from ctfast.kernels.attention import Attention, attention_forward
from ctfast.kernels.attention_backward import attention_backward
from ctfast.kernels.band import fold
from ctfast.kernels.block import Block, Heads, Weights, block_forward
from ctfast.kernels.decode import Decoder
from ctfast.kernels.dropout import Noise, noise_at
from ctfast.kernels.plan_head import unroll
from ctfast.kernels.pointwise import StreamMean
from ctfast.nn.config import Config
from ctfast.nn.layout import layout_of
from ctfast.nn.plan_head import Cell, PlanHead
from ctfast.nn.series import Streams

RunBlock = Callable[[int, Tensor, Tensor, Tensor], Tensor]
INTERPRETED: bool = triton.knobs.runtime.interpret  # as it was when the kernels were defined
_WIDEST_HEAD = 128  # a head's tile must fit in registers
_WIDEST_NETWORK = 8192  # and so must a norm's row


def _check(dtype: torch.dtype, head_width: int) -> None:
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise InputError(f'backend="triton" takes float32, bfloat16 or float16, not {dtype}')
    if dtype == torch.bfloat16 and INTERPRETED:
        raise BackendError("Triton's interpreter gets bfloat16 wrong; use float32 or float16")
    if head_width > _WIDEST_HEAD:
        raise InputError(
            f'backend="triton" takes heads up to {_WIDEST_HEAD} wide, not {head_width}'
        )


@contextmanager
def _launching(x: Tensor) -> Iterator[None]:
    """Triton launches on the current device. The precision is ours, not an autocast's."""
    with (
        torch.cuda.device(x.device) if x.is_cuda else nullcontext(),
        torch.autocast(x.device.type, enabled=False),
    ):
        yield


def _noise(dropout: Dropout | None, site: int) -> Noise | None:
    return None if dropout is None else noise_at(dropout.rate, dropout.counter, site)


class _Trunk:
    """The flat weights, cut for the kernels. What lies around the blocks is float32."""

    def __init__(self, config: Config, trunk: Tensor, dtype: torch.dtype) -> None:
        _check(dtype, config.head_width)
        if trunk.dtype != torch.float32 or config.hidden > _WIDEST_NETWORK:
            raise InputError(
                f'backend="triton" takes float32 weights up to {_WIDEST_NETWORK} wide, '
                f"not {trunk.dtype} of width {config.hidden}"
            )
        layout = layout_of(config)
        sizes = [layout.before.size, layout.blocks.size, layout.after.size]
        before, blocks, after = trunk.split(sizes)
        self.config = config
        self.dtype = dtype
        self.named = layout.before.views(before) | layout.after.views(after)
        self.blocks = blocks.view(config.layers, len(config.widths), -1).unbind()
        tables = torch.stack([self.named["relative_keys"], self.named["relative_values"]])
        self.folded = fold(tables)
        self.last_value = tables[1, -1]

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x.float(), self.named[f"{name}.weight"], self.named[f"{name}.bias"])

    def run(self, streams: Streams, dropout: Dropout | None, block: RunBlock) -> Tensor:
        """The representation of each step. block(layer, x, static, counts) gives the next x."""
        config = self.config
        t = torch.arange(streams.values[0].shape[1], device=streams.static.device)
        counts = torch.stack([streams.lengths, streams.lengths, streams.splits])
        present = (t < counts[..., None])[..., None]
        embedded = zip(config.streams, streams.values, present, strict=False)
        each = [self.linear(f"embed.{name}", x.where(mask, 0)) for name, x, mask in embedded]
        x = torch.stack(each).to(self.dtype)
        static = self.linear("embed.static", streams.static)
        for layer in range(config.layers):
            x = block(layer, x, static, counts)
        noise = _noise(dropout, config.dropout_site(config.layers, 0, 0))
        mean = StreamMean.apply(x, counts[2], noise)
        return F.elu(self.linear("representation", mean)).where(present[0], 0)

    def heads(self, layer: int, counts: Tensor, dropout: Dropout | None) -> Heads:
        noise = _noise(dropout, self.config.dropout_site(layer, 0, 0))
        tables = self.folded.detach().to(self.dtype)
        attention = Attention(tables, counts, counts, self.config.context, noise, False)
        return Heads(attention, self.config.heads)

    def weights(self, layer: int) -> Weights:
        return Weights.of(self.blocks[layer], self.last_value, self.config.hidden, self.dtype)


def _alone(inputs: tuple[Tensor, ...], mask: Mask, dropout: Dropout | None) -> tuple:
    """The public function's arguments, as a launch with one stream."""
    q, k, v, tables = inputs
    _check(q.dtype, q.shape[-1])
    counts = mask.queries.contiguous(), mask.keys.contiguous()
    folded = fold(tables).to(q.dtype)
    attention = Attention(folded, *counts, mask.context, _noise(dropout, 0), False)
    folded_values = torch.add(v, tables[1, -1], out=v.new_empty(v.shape))
    return attention, *map(_one_stream, (q, k, folded_values))


def _one_stream(x: Tensor) -> Tensor:
    fits = 128 * (x.stride(-1) + x.stride(-2)) < 2**31  # offsets within a tile are 32-bit
    return (x if fits else x.contiguous())[None, None]


@dataclass(frozen=True)
class Triton(Native):
    """`precision` is that of the blocks in training. Caches and rollouts are always float32."""

    precision: torch.dtype = torch.float32
    recompute: bool = False
    name = "triton"

    def __str__(self) -> str:
        return "Triton, interpreted" if INTERPRETED else "Triton"

    def represent(
        self, config: Config, trunk: Tensor, streams: Streams, dropout: Dropout | None
    ) -> Tensor:
        net = _Trunk(config, trunk, self.precision)

        def block(layer: int, x: Tensor, static: Tensor, counts: Tensor) -> Tensor:
            heads = net.heads(layer, counts, dropout)
            weights = net.blocks[layer], net.folded, net.last_value
            return Block.apply(x, static, *weights, heads, self.recompute)

        with _launching(trunk):
            return net.run(streams, dropout, block)

    def differentiate(
        self, config: Config, trunk: Tensor, streams: Streams, objective: Objective
    ) -> tuple[Tensor, Tensor]:
        with _launching(trunk):
            return differentiate(self, config, trunk, streams, objective, unroll)

    roll_out = roll_out
    simulate = simulate
    chain_losses = chain_losses

    def unroll(
        self, config: Config, head: PlanHead, phi: Tensor, values: np.ndarray, plans: np.ndarray
    ) -> np.ndarray:
        inputs = (torch.from_numpy(x).to(phi) for x in (values, plans))
        with _launching(phi):
            return unroll(Cell.of(config, head), phi, *inputs).numpy(force=True)

    def read(self, config: Config, trunk: Tensor, streams: Streams) -> tuple[Tensor, Cache]:
        """The representations and the cache, whose values are folded: they include RV[L]."""
        net = _Trunk(config, trunk, torch.float32)
        batch, steps, _ = streams.values[0].shape
        memory = trunk.new_zeros(batch, config.cached, Cache.capacity(steps))
        by_block = memory.unflatten(1, (config.layers, len(config.widths), -1))

        def block(layer: int, x: Tensor, static: Tensor, counts: Tensor) -> Tensor:
            heads = net.heads(layer, counts, None)
            out, activations = block_forward(
                x, static, net.weights(layer), lambda *call: heads.forward(*call)[0], None
            )
            present = torch.arange(steps, device=x.device) < counts[: len(x), :, None]
            kept = activations.own[..., config.hidden :].where(present[..., None], 0)
            by_block[:, layer, ..., :steps] = kept.permute(1, 0, 3, 2)
            return out

        with _launching(trunk):
            return net.run(streams, None, block), Cache(memory, streams.static)

    def advance(
        self, config: Config, trunk: Tensor, branches: Branches, inputs: tuple[Tensor, ...]
    ) -> Tensor:
        net = _Trunk(config, trunk, torch.float32)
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
            return block_forward(x, static, net.weights(layer), partial(attend, layer), None)[0]

        # Each branch is a sequence of one step, whose split says whether it has covariates.
        absent = [trunk.new_zeros(len(unit), width) for width in config.widths[len(inputs) :]]
        values = tuple(x[:, None] for x in (*inputs, *absent))
        has_covariates = split > seen + branches.taken
        static = branches.cache.static[unit]
        step = Streams(values, static, torch.ones_like(seen), has_covariates.long())
        with _launching(trunk):
            return net.run(step, None, block)[:, 0]

    def attention_forward(
        self, inputs: tuple[Tensor, ...], mask: Mask, dropout: Dropout | None
    ) -> tuple[Tensor, Tensor]:
        out = inputs[0].new_empty(inputs[0].shape)
        attention, q, k, v = _alone(inputs, mask, dropout)
        with _launching(out):
            return out, attention_forward(attention, q, k, v, out[None, None])[0, 0]

    def attention_backward(
        self, saved: tuple[Tensor, ...], mask: Mask, dropout: Dropout | None, out_grad: Tensor
    ) -> tuple[Tensor, ...]:
        *inputs, out, lse = saved
        grads = [torch.empty_like(out) for _ in range(3)]
        attention, q, k, v = _alone(tuple(inputs), mask, dropout)
        targets = tuple(x[None, None] for x in grads)
        with _launching(out):
            dout = _one_stream(out_grad)
            tables = attention_backward(attention, q, k, v, out[None, None], lse, dout, targets)
        # Undoing the folds. The last rows' gradients come from a cancellation, so they are float32.
        tables[:, -1] = -tables.sum(1)
        tables[1, -1] += grads[2].sum((0, 1, 2), dtype=torch.float32)
        return *grads, tables.to(inputs[3].dtype)

    def adam_ema(self, optimiser: Optimiser, grad: Tensor, schedule: Tensor) -> None:
        buffers = optimiser.weights, optimiser.mean, optimiser.square, optimiser.average
        with _launching(grad):
            adam_ema(*buffers, grad.contiguous(), schedule)
