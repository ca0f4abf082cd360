"""The probe: a small classifier of the treatments, and its training."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from ctfast.nn.heads import Head, group_loss
from ctfast.nn.layout import Part, head_shapes

PROBE_HIDDEN = 16
_BATCH = 512
_RATE = 0.03
_PRIOR = 10.0  # pulls weights to 0 about as hard as that many rows push
# PyTorch's Adam as a function. Its class imports the compiler stack, which takes seconds.
_adam = partial(
    adam, amsgrad=False, beta1=0.9, beta2=0.999, weight_decay=0, eps=1e-8, maximize=False
)


def probe_part(inputs: int, classes: tuple[int, ...]) -> Part:
    return Part(head_shapes("probe", inputs, PROBE_HIDDEN, sum(classes)))


@dataclass(frozen=True)
class Probe:
    """The one model of the treatments that all checks use, and the plan head's row weights."""

    weights: Tensor  # of a Head
    classes: tuple[int, ...]  # of each treatment

    def chances(self, x: np.ndarray) -> list[np.ndarray]:
        """For each treatment, [rows, classes]."""
        logits = Head.of(self.weights, x.shape[1], PROBE_HIDDEN)(torch.from_numpy(x))
        return [z.softmax(-1).numpy() for z in logits.split(self.classes, -1)]


@torch.inference_mode(False)
@torch.enable_grad()
def train_probe(x: np.ndarray, labels: np.ndarray, classes: tuple[int, ...], updates: int) -> Probe:
    """From [rows, inputs] and [rows, treatments]. It starts at the classes' shares."""
    generator = torch.Generator().manual_seed(0)
    part = probe_part(x.shape[1], classes)
    centre = torch.tensor(x.mean(0))
    scale = torch.tensor(x.std(0)).clamp(min=0.1)
    inputs = (torch.tensor(x) - centre) / scale
    targets = torch.tensor(labels).float()
    counts = [np.bincount(y, minlength=n) for y, n in zip(labels.T, classes, strict=True)]
    weights = part.initial(generator)
    named = part.views(weights)
    named["probe.out.bias"].copy_(torch.tensor(np.concatenate(counts) + 0.5).log())
    mean, square = torch.zeros(2, part.size)
    steps = torch.tensor(0.0)
    for update in range(updates):
        rows = torch.randint(len(x), (min(_BATCH, len(x)),), generator=generator)
        head = Head.of(leaf := weights.detach().requires_grad_(), x.shape[1], PROBE_HIDDEN)
        loss = group_loss(head(inputs[rows]), classes, targets[rows], rows >= 0) / len(rows)
        prior = (head.hidden.square().sum() + head.out.square().sum()) * _PRIOR / (2 * len(x))
        grads = list(torch.autograd.grad(loss + prior, leaf))
        _adam([weights], grads, [mean], [square], [], [steps], lr=_RATE * (1 - update / updates))
    named["probe.hidden.weight"] /= scale  # so that it takes the inputs as they come
    named["probe.hidden.bias"] -= named["probe.hidden.weight"] @ centre
    return Probe(weights, classes)
