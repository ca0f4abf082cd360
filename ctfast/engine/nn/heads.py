"""Defines the small heads in plain PyTorch: those on Φ, their losses, and the propensity model."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam

from ctfast.engine.nn.config import Config, Part, head_shapes, layout_of

_PROPENSITY_HIDDEN = 16
_PROPENSITY_BATCH = 512
_PROPENSITY_RATE = 0.03
_PROPENSITY_PRIOR = 10.0  # pulls weights to 0 about as hard as that many rows push
# PyTorch's Adam as a function. Its class imports the compiler stack, which takes seconds.
_adam = partial(
    adam, amsgrad=False, beta1=0.9, beta2=0.999, weight_decay=0, eps=1e-8, maximize=False
)


@dataclass  # not frozen, or torch.compile 2.11 could not call it
class Head:
    """Computes out(ELU(hidden(x))) on the last axis."""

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
    """Gives the trunk's flat weights, and the outcome head, which takes Φ(t) and A(t)."""
    trunk, outcome = layout_of(config).split(backbone)
    return trunk, Head.of(outcome, config.representation + config.treatments, config.head_hidden)


def group_loss(
    results: Tensor,
    groups: tuple[int, ...],
    labels: Tensor | None,
    scored: Tensor,
    weights: Tensor | None = None,
) -> Tensor:
    """Sums the loss of a Term over its groups and the scored steps. A label of NaN adds nothing.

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


def propensity_part(inputs: int, classes: tuple[int, ...]) -> Part:
    return Part(head_shapes("probe", inputs, _PROPENSITY_HIDDEN, sum(classes)))


@dataclass(frozen=True)
class PropensityModel:
    """Predicts the treatments, for all the checks and for the plan head's row weights."""

    weights: Tensor  # of a Head
    classes: tuple[int, ...]  # of each treatment

    def chances(self, x: np.ndarray) -> list[np.ndarray]:
        """Gives each treatment's probabilities, as [rows, classes]."""
        logits = Head.of(self.weights, x.shape[1], _PROPENSITY_HIDDEN)(torch.from_numpy(x))
        return [z.softmax(-1).numpy() for z in logits.split(self.classes, -1)]


@torch.inference_mode(False)
@torch.enable_grad()
def fit_propensity(
    x: np.ndarray, labels: np.ndarray, classes: tuple[int, ...], updates: int
) -> PropensityModel:
    """Fits [rows, treatments] labels on [rows, inputs], starting from the classes' shares. A
    label of -1 is left out."""
    generator = torch.Generator().manual_seed(0)
    part = propensity_part(x.shape[1], classes)
    centre = torch.tensor(x.mean(0))
    scale = torch.tensor(x.std(0)).clamp(min=0.1)
    inputs = (torch.tensor(x) - centre) / scale
    targets = torch.tensor(np.where(labels < 0, np.nan, labels)).float()
    counts = [np.bincount(y[y >= 0], minlength=n) for y, n in zip(labels.T, classes, strict=True)]
    weights = part.initial(generator)
    named = part.views(weights)
    named["probe.out.bias"].copy_(torch.tensor(np.concatenate(counts) + 0.5).log())
    mean, square = torch.zeros(2, part.size)
    steps = torch.tensor(0.0)
    for update in range(updates):
        rows = torch.randint(len(x), (min(_PROPENSITY_BATCH, len(x)),), generator=generator)
        leaf = weights.detach().requires_grad_()
        head = Head.of(leaf, x.shape[1], _PROPENSITY_HIDDEN)
        loss = group_loss(head(inputs[rows]), classes, targets[rows], rows >= 0) / len(rows)
        squares = head.hidden.square().sum() + head.out.square().sum()
        prior = squares * _PROPENSITY_PRIOR / (2 * len(x))
        grads = list(torch.autograd.grad(loss + prior, leaf))
        rate = _PROPENSITY_RATE * (1 - update / updates)
        _adam([weights], grads, [mean], [square], [], [steps], lr=rate)
    named["probe.hidden.weight"] /= scale  # so that it takes the inputs as they come
    named["probe.hidden.bias"] -= named["probe.hidden.weight"] @ centre
    return PropensityModel(weights, classes)
