"""The trunk runs as a row of launches, forward and backward. Around the blocks all is float32."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.config import Config, layout_of
from ctfast.kernels.attention import Attention
from ctfast.kernels.band import fold, unfold_grads
from ctfast.kernels.block import (
    BlockGrads,
    Heads,
    Kept,
    Weights,
    block_backward,
    block_keeping,
    value_biases,
)
from ctfast.kernels.dropout import Noise, later
from ctfast.kernels.linear import Linear, Sums, Then
from ctfast.kernels.stream_mean import stream_mean, stream_mean_backward


class Parts(NamedTuple):
    """These are views of the trunk's flat weights, or of their gradient."""

    tables: Tensor  # [2, L + 1, width]
    embed: list[Linear]  # for each stream, and then the static inputs
    blocks: Tensor  # [layers, streams, size]
    representation: Linear

    @staticmethod
    def of(config: Config, flat: Tensor) -> "Parts":
        """Cuts the trunk's flat weights, or their gradient, as `layout_of` orders them."""
        layout = layout_of(config)
        before, blocks, after = flat.split(
            [layout.before.size, layout.blocks.size, layout.after.size]
        )
        named = layout.before.views(before) | layout.after.views(after)

        def linear(name: str) -> Linear:
            return Linear.of(named[f"{name}.weight"], named[f"{name}.bias"])

        return Parts(
            before[: 2 * named["relative_keys"].numel()].view(2, -1, config.head_width),
            [linear(f"embed.{name}") for name in (*config.streams, "static")],
            blocks.view(config.layers, len(config.widths), -1),
            linear("representation"),
        )


class OuterActivations(NamedTuple):
    """These are the activations before and after the blocks."""

    inputs: list[Tensor]  # each stream's, and then the static ones, with an axis for one group
    counts: Tensor  # [3, batch]: each stream's steps
    static: Tensor  # embedded
    mean: Tensor
    phi: Tensor


class Tape(NamedTuple):
    """This holds what a forward pass keeps for the backward pass."""

    ends: OuterActivations
    blocks: list[Kept]


# (the layer, its input, the static embedding, the counts) -> its output
RunBlock = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Trunk:
    """This makes the flat weights ready for the kernels. `noise` is the first dropout site's."""

    def __init__(
        self, config: Config, flat: Tensor, dtype: torch.dtype, noise: Noise | None = None
    ) -> None:
        self.config = config
        self.dtype = dtype
        self.noise = noise
        self.parts = Parts.of(config, flat.detach().contiguous())
        self.folded = fold(self.parts.tables).to(dtype)
        blocks = self.parts.blocks.clone()
        value_biases(blocks, config.hidden, config.head_width).add_(self.parts.tables[1, -1])
        pairs = zip(blocks, blocks.to(dtype), strict=True)
        self.blocks = [Weights.of(exact, cast, config.hidden) for exact, cast in pairs]

    def _noise(self, layer: int) -> Noise | None:
        return later(self.noise, self.config.dropout_site(layer, 0, 0))

    def heads(self, layer: int, counts: Tensor) -> Heads:
        """Gives a layer's attention over whole sequences, for each stream's `counts` of steps."""
        config = self.config
        attention = Attention(
            self.folded, counts, counts, config.context, self._noise(layer), False
        )
        return Heads(attention, config.heads)

    def run(self, streams: Streams, block: RunBlock) -> OuterActivations:
        """Embeds the inputs, runs `block` for each layer, and maps the streams' mean to Φ."""
        config = self.config
        inputs = [x.detach().float().contiguous()[None] for x in (*streams.values, streams.static)]
        counts = torch.stack([streams.lengths, streams.lengths, streams.splits])
        shape = len(config.widths), *streams.values[0].shape[:2], config.hidden
        x = inputs[0].new_empty(shape, dtype=self.dtype)
        for a in range(len(x)):
            self.parts.embed[a](inputs[a], counts=counts[a], out=x[a : a + 1])
        static = self.parts.embed[-1](inputs[-1])[0]
        for layer in range(config.layers):
            x = block(layer, x, static, counts)
        mean = stream_mean(x, counts[2], self._noise(config.layers))
        phi = self.parts.representation(mean, Then.ELU, counts=counts[0])
        return OuterActivations(inputs, counts, static, mean, phi[0])

    def forward(self, streams: Streams, keep: bool, recompute: bool) -> Tape:
        """Runs the trunk over whole sequences. The tape serves a backward pass only if `keep`."""
        blocks = []

        def block(layer: int, x: Tensor, static: Tensor, counts: Tensor) -> Tensor:
            heads = self.heads(layer, counts)
            out, kept = block_keeping(x, static, self.blocks[layer], heads, recompute)
            if keep:
                blocks.append(kept)
            return out

        return Tape(self.run(streams, block), blocks)

    def backward(self, tape: Tape, dphi: Tensor, sums: Sums) -> tuple[Tensor, list[Tensor]]:
        """Gives the total of `sums`, which begin with the trunk's, and the embeddings' gradients.
        It empties the tape's blocks, so that each is freed when it has served."""
        config = self.config
        size = layout_of(config).trunk.size
        into = Parts.of(config, sums.first[:size])
        inputs, counts, static, mean, phi = tape.ends
        dphi = torch.ops.aten.elu_backward(dphi, 1, 1, 1, True, phi).contiguous()[None]
        sums.of_map(into.representation, mean, dphi, counts[0])
        dmean = self.parts.representation.backward(dphi, counts=counts[0])
        dx = stream_mean_backward(tape.blocks[0].x, dmean, counts[2], self._noise(config.layers))

        band = self.heads(0, counts).attention.band(phi.shape[1])
        bands = phi.new_empty(config.layers, 2, band, 2, config.head_width)
        statics = static.new_empty(config.layers, *static.shape)
        for layer in reversed(range(config.layers)):
            weights = Weights.of(into.blocks[layer], into.blocks[layer], config.hidden)
            grads = BlockGrads(sums, weights, statics[layer], bands[layer])
            heads = self.heads(layer, counts)
            dx = block_backward(tape.blocks.pop(), static, self.blocks[layer], heads, dx, grads)

        embedded = [*dx.split(1), statics.sum(0, keepdim=True)]
        for a in range(len(dx)):
            sums.of_map(into.embed[a], inputs[a], embedded[a], counts[a])
        sums.of_map(into.embed[-1], inputs[-1], embedded[-1])
        total = sums.total()
        found = Parts.of(config, total[:size])
        biases = value_biases(found.blocks, config.hidden, config.head_width)
        unfold_grads(found.tables, bands.flatten(0, 1), biases)
        return total, embedded
