"""The two heads on Φ, and their losses. Losses are sums; the trainer divides them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.config import Config
from ctfast.layout import Part, layout_of


@dataclass(frozen=True)
class Head:
    """out(ELU(hidden(x))), on the last axis."""

    weights: tuple[Tensor, ...]

    @staticmethod
    def of(part: Part, flat: Tensor) -> "Head":
        return Head(tuple(part.views(flat).values()))

    def __call__(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, -1) if len(inputs) > 1 else inputs[0]
        return F.linear(F.elu(F.linear(x, *self.weights[:2])), *self.weights[2:])


def open_backbone(config: Config, backbone: Tensor) -> tuple[Tensor, Head]:
    """The trunk's flat weights, and the outcome head, which takes Φ(t) and A(t)."""
    layout = layout_of(config)
    trunk, outcome = layout.split(backbone)
    return trunk, Head.of(layout.outcome, outcome)


def open_classifier(config: Config, classifier: Tensor) -> Head:
    return Head.of(layout_of(config).classifier, classifier)


def outcome_loss(prediction: Tensor, targets: Tensor, scored: Tensor) -> Tensor:
    """Squared error over the scored steps. A target of NaN was not measured, and adds nothing."""
    return (prediction - targets).where(scored[..., None] & ~targets.isnan(), 0).square().sum()


def treatment_loss(config: Config, logits: Tensor, labels: Tensor | None, scored: Tensor) -> Tensor:
    """Cross-entropy over the scored steps, as the mean over treatments.

    `labels` holds each treatment's class. Without it the target is the uniform distribution, which
    makes this the confusion loss.
    """
    total = logits.new_zeros(())
    for group, z in enumerate(logits.split(list(config.treatment_groups), -1)):
        label = None if labels is None else labels[..., group].where(scored, 0)
        if z.shape[-1] == 1:
            z = z[..., 0]
            loss = F.softplus(z) - z * (0.5 if label is None else label)
        else:
            chosen = z.mean(-1) if label is None else z.gather(-1, label.long()[..., None])[..., 0]
            loss = z.logsumexp(-1) - chosen
        total = total + loss.where(scored, 0).sum()
    return total / len(config.treatment_groups)
