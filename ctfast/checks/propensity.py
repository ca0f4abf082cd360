"""Small classifiers of the treatment, and the summary of a history that needs no network."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.reference import Reference
from ctfast.backends.seam import Optimiser
from ctfast.nn.heads import Head, group_loss
from ctfast.nn.layout import Part, head_shapes
from ctfast.nn.series import Series

_RECENT, _HIDDEN, _BATCH = 8, 16, 512
_RATE, _PRIOR = 0.03, 10.0  # the prior pulls weights to 0 about as hard as that many rows push


def summaries(series: Series, unit: np.ndarray, step: np.ndarray) -> list[np.ndarray]:
    """The static inputs, then for each stream its inputs at the step beside their recent mean."""
    first, parts = series.starts[unit], [series.static[unit]]
    for stream in series.streams:
        recent = sum(stream[first + np.maximum(step - lag, 0)] for lag in range(_RECENT))
        parts.append(np.hstack([stream[first + step], recent / _RECENT]))
    return parts


def probe_part(inputs: int, classes: tuple[int, ...]) -> Part:
    return Part(head_shapes("probe", inputs, _HIDDEN, sum(classes)))


@dataclass(frozen=True)
class Probe:
    weights: Tensor  # of a Head
    classes: tuple[int, ...]  # of each treatment

    @staticmethod
    @torch.inference_mode(False)
    @torch.enable_grad()
    def train(x: np.ndarray, labels: np.ndarray, classes: tuple[int, ...], updates: int) -> "Probe":
        """From [rows, inputs] and [rows, treatments]. It starts at the classes' shares."""
        generator, part = torch.Generator().manual_seed(0), probe_part(x.shape[1], classes)
        centre, scale = torch.tensor(x.mean(0)), torch.tensor(x.std(0)).clamp(min=0.1)
        inputs, targets = (torch.tensor(x) - centre) / scale, torch.tensor(labels).float()
        counts = np.concatenate(
            [np.bincount(y, minlength=n) for y, n in zip(labels.T, classes, strict=True)]
        )
        start = part.initial(generator)
        part.views(start)["probe.out.bias"].copy_(torch.tensor(counts + 0.5).log())
        optimiser, size = Optimiser.of(start), min(_BATCH, len(x))
        for update in range(1, updates + 1):
            rows = torch.randint(len(x), (size,), generator=generator)
            weights = optimiser.weights.detach().requires_grad_()
            head = Head.of(weights, x.shape[1], _HIDDEN)
            loss = group_loss(head(inputs[rows]), classes, targets[rows], rows >= 0) / size
            prior = sum(w.square().sum() for w in head.weights[::2]) * _PRIOR / (2 * len(x))
            schedule = torch.tensor([update, _RATE * (1 - (update - 1) / updates), 0])
            Reference().adam_ema(optimiser, torch.autograd.grad(loss + prior, weights)[0], schedule)
        named = part.views(optimiser.weights)
        named["probe.hidden.weight"] /= scale
        named["probe.hidden.bias"] -= named["probe.hidden.weight"] @ centre
        return Probe(optimiser.weights, classes)

    def chances(self, x: np.ndarray) -> list[np.ndarray]:
        """For each treatment, [rows, classes]."""
        logits = Head.of(self.weights, x.shape[1], _HIDDEN)(torch.from_numpy(x))
        return [z.softmax(-1).numpy() for z in logits.split(self.classes, -1)]
