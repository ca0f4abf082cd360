"""The heads on Φ in plain PyTorch, and their losses."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.nn.config import Config
from ctfast.nn.layout import layout_of


@dataclass  # not frozen, or torch.compile 2.11 could not call it
class Head:
    """out(ELU(hidden(x))), on the last axis."""

    hidden: Tensor
    hidden_bias: Tensor
    out: Tensor
    out_bias: Tensor

    @staticmethod
    def of(flat: Tensor, inputs: int, hidden: int) -> "Head":
        outputs = (len(flat) - (inputs + 1) * hidden) // (hidden + 1)
        sizes = [hidden * inputs, hidden, outputs * hidden, outputs]
        first, first_bias, second, second_bias = flat.split(sizes)
        return Head(first.view(hidden, -1), first_bias, second.view(outputs, -1), second_bias)

    def __call__(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, -1) if len(inputs) > 1 else inputs[0]
        return F.linear(F.elu(F.linear(x, self.hidden, self.hidden_bias)), self.out, self.out_bias)


def open_backbone(config: Config, backbone: Tensor) -> tuple[Tensor, Head]:
    """The trunk's flat weights, and the outcome head, which takes Φ(t) and A(t)."""
    trunk, outcome = layout_of(config).split(backbone)
    return trunk, Head.of(outcome, config.representation + config.treatments, config.head_hidden)


def group_loss(
    results: Tensor,
    groups: tuple[int, ...],
    labels: Tensor | None,
    scored: Tensor,
    weights: Tensor | None = None,
) -> Tensor:
    """Summed over the groups and the scored steps; see Term. A label of NaN adds nothing.

    Without labels the target is the uniform distribution, which makes this the confusion loss.
    """
    total = results.new_zeros(())
    weights = None if weights is None else weights.where(scored, 0)
    for group, z in enumerate(results.split([max(size, 1) for size in groups], -1)):
        counts = scored if labels is None else scored & ~labels[..., group].isnan()
        label = None if labels is None else labels[..., group].masked_fill(~counts, 0)
        if groups[group] > 1:
            classes = torch.arange(groups[group], device=z.device)
            chosen = z.mean(-1) if label is None else (z * (label[..., None] == classes)).sum(-1)
            loss = z.logsumexp(-1) - chosen
        else:
            z = z[..., 0]
            target = 0.5 if label is None else label
            loss = F.softplus(z) - z * target if groups[group] else (z - target).square()
        loss = loss.masked_fill(~counts, 0)
        total = total + (loss if weights is None else loss * weights).sum()
    return total
