"""The heads on Φ in plain PyTorch: their losses in training, and their loop in a rollout."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.backends.seam import Backend, Branches, Cache, Dropout, Objective, Rollout, Streams
from ctfast.nn.config import Config
from ctfast.nn.layout import layout_of


@dataclass(frozen=True)
class Head:
    """out(ELU(hidden(x))), on the last axis."""

    weights: tuple[Tensor, ...]

    @staticmethod
    def of(flat: Tensor, inputs: int, hidden: int) -> "Head":
        outputs = (len(flat) - (inputs + 1) * hidden) // (hidden + 1)
        first, first_bias, second, second_bias = flat.split(
            [hidden * inputs, hidden, outputs * hidden, outputs]
        )
        return Head(
            (first.view(hidden, inputs), first_bias, second.view(outputs, hidden), second_bias)
        )

    def __call__(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, -1) if len(inputs) > 1 else inputs[0]
        return F.linear(F.elu(F.linear(x, *self.weights[:2])), *self.weights[2:])


def open_backbone(config: Config, backbone: Tensor) -> tuple[Tensor, Head]:
    """The trunk's flat weights, and the outcome head, which takes Φ(t) and A(t)."""
    trunk, outcome = layout_of(config).split(backbone)
    return trunk, Head.of(outcome, config.representation + config.treatments, config.head_hidden)


def open_classifier(config: Config, classifier: Tensor) -> Head:
    return Head.of(classifier, config.representation, config.head_hidden)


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
    for group, z in enumerate(results.split([max(size, 1) for size in groups], -1)):
        counts = scored if labels is None else scored & ~labels[..., group].isnan()
        label = None if labels is None else labels[..., group].masked_fill(~counts, 0)
        if groups[group] > 1:
            classes = torch.arange(groups[group], device=z.device)
            chosen = z.mean(-1) if label is None else (z * (label[..., None] == classes)).sum(-1)
            loss = z.logsumexp(-1) - chosen
        else:
            z, target = z[..., 0], 0.5 if label is None else label
            loss = F.softplus(z) - z * target if groups[group] else (z - target).square()
        loss = loss.masked_fill(~counts, 0)
        total = total + (loss if weights is None else loss * weights).sum()
    return total


def roll_out(
    backend: Backend, config: Config, trunk: Tensor, head: Tensor, cache: Cache, rollout: Rollout
) -> np.ndarray:
    """Backend.roll_out, with everything on the device until the end."""
    arrays = rollout.unit, rollout.seen, rollout.level, rollout.plans
    unit, seen, level, plans = (torch.from_numpy(x).to(trunk.device) for x in arrays)
    predict = Head.of(head, config.representation + config.treatments, config.head_hidden)
    phi, horizon, levels = rollout.phi, plans.shape[1], []
    branches = Branches.at(cache, unit, seen, horizon - 1)
    for treatment in plans.unbind(1):
        level, inputs = rollout.decode(predict(phi, treatment), level)
        levels.append(level)
        if len(levels) < horizon:
            phi = backend.advance(config, trunk, cache, branches, (treatment, inputs))
            branches = branches.advanced()
    return torch.stack(levels, 1).cpu().numpy()


@torch.enable_grad()
def differentiate(
    backend: Backend,
    config: Config,
    trunk: Tensor,
    streams: Streams,
    dropout: Dropout | None,
    objective: Objective,
) -> tuple[Tensor, Tensor]:
    """Backend.differentiate, by autograd."""
    trunk = trunk.detach().requires_grad_(objective.trains_trunk)
    heads = [term.head.detach().requires_grad_(term.learns) for term in objective.terms]
    phi, losses = backend.represent(config, trunk, streams, dropout), []
    for term, flat in zip(objective.terms, heads, strict=True):
        inputs = (phi,) if term.extra is None else (phi, term.extra)
        results = Head.of(flat, sum(x.shape[-1] for x in inputs), config.head_hidden)(*inputs)
        losses.append(group_loss(results, term.groups, term.labels, objective.scored))
    wanted = [x for x in (trunk, *heads) if x.requires_grad]
    total = torch.stack(
        [term.factor * loss for term, loss in zip(objective.terms, losses, strict=True)]
    ).sum()
    grads = torch.cat(torch.autograd.grad(total, wanted)) if wanted else trunk.new_empty(0)
    return torch.stack(losses).detach(), grads
