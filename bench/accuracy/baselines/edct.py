"""EDCT: one transformer block over the joined inputs, and a decoder block that attends to it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from bench.accuracy.baselines.base import EncoderDecoder, head
from bench.accuracy.baselines.data import Padded
from ctfast.data.table.schema import Schema
from ctfast.engine.train.settings import alpha_ramp

_HEADS, _MAX_DISTANCE = 4, 15


class _Attention(nn.Module):
    """With a residual and a norm. Each head has a learned score for each distance."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.query, self.memory = nn.Linear(hidden, hidden), nn.Linear(hidden, 2 * hidden)
        self.position = nn.Parameter(-torch.arange(_MAX_DISTANCE + 1.0).repeat(_HEADS, 1) / 4)
        self.norm = nn.LayerNorm(hidden)

    def forward(self, x: Tensor, memory: Tensor, distance: Tensor) -> Tensor:
        """`distance` is [batch or 1, queries, keys]; a key at a negative one is hidden."""
        q, k, v = (
            z.unflatten(-1, (_HEADS, -1)).transpose(1, 2)
            for z in (self.query(x), *self.memory(memory).chunk(2, -1))
        )
        bias = F.embedding(distance.clamp(0, _MAX_DISTANCE), self.position.T)
        bias = bias.masked_fill(distance[..., None] < 0, -torch.inf).permute(0, 3, 1, 2)
        out = F.scaled_dot_product_attention(q, k, v, bias)
        return self.norm(x + out.transpose(1, 2).flatten(2))


class Edct(EncoderDecoder):
    """Balanced by the confusion loss."""

    def __init__(self, schema: Schema, hidden: int, horizon: int) -> None:
        super().__init__(schema, hidden, horizon)
        widths = self.history_width, self.future_width
        self.embed = nn.ModuleList(nn.Linear(width, hidden) for width in widths)
        self.feed = nn.ModuleList(head(hidden, 2 * hidden, hidden) for _ in widths)
        self.norm = nn.ModuleList(nn.LayerNorm(hidden) for _ in widths)
        self.past, self.own, self.cross = (_Attention(hidden) for _ in range(3))

    def encode(self, batch: Padded) -> Tensor:
        x, t = self.embed[0](batch.history()), torch.arange(batch.scored.shape[1])
        x = self.past(x, x, (t[:, None] - t)[None])
        return self.norm[0](x + self.feed[0](x))

    def decode(self, memory: Tensor, origins: Tensor, x: Tensor, carry: Any) -> tuple[Tensor, Any]:
        newest = self.embed[1](x).flatten(0, 1)[:, None]
        carry = newest if carry is None else torch.cat([newest, carry], 1)
        x = self.own(newest, carry, torch.arange(carry.shape[1])[None, None])
        distance = origins[..., None] - torch.arange(memory.shape[1])
        x = self.cross(x.view(*origins.shape, -1), memory, distance)
        return self.norm[1](x + self.feed[1](x)), carry

    def step_loss(
        self, part: int, phi: Tensor, batch: Padded, steps: Tensor, progress: float
    ) -> tuple[Tensor, Tensor | float]:
        classifier = self.classifiers[part]
        frozen = {name: x.detach() for name, x in classifier.named_parameters()}
        confusion = self.treatment_loss(functional_call(classifier, frozen, phi), batch, None)
        balance = 0.01 * alpha_ramp(progress, 1) * confusion
        balance = balance + self.treatment_loss(classifier(phi.detach()), batch, steps)
        return self.squared_error(part, phi, batch, steps), balance
