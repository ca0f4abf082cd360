"""Learns how treatments are given: the probe that all checks share, and the support of the data."""

from functools import partial

import numpy as np
import torch
from torch.optim.adam import adam

from ctfast.artifact.support import PROBE_HIDDEN, Probe, Support, class_offsets, probe_part
from ctfast.checks.scoring import Followed
from ctfast.nn.heads import Head, group_loss

_BATCH = 512
_RATE = 0.03
_PRIOR = 10.0  # pulls weights to 0 about as hard as that many rows push
# PyTorch's Adam as a function. Its class imports the compiler stack, which takes seconds.
_adam = partial(
    adam, amsgrad=False, beta1=0.9, beta2=0.999, weight_decay=0, eps=1e-8, maximize=False
)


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


def cross_fitted(origins: Followed, x: np.ndarray, updates: int) -> list[np.ndarray]:
    """Each treatment's chances at the origins, from a probe on `x` of the other half of units."""
    classes = origins.histories.schema.classes
    units, unit = np.unique(origins.unit, return_inverse=True)
    half = np.random.default_rng(0).permutation(len(units))[unit] % 2 == 0
    if len(units) == 1:
        half = np.arange(len(x)) < len(x) // 2
    chances = [np.empty((len(x), count)) for count in classes]
    for mine in (half, ~half):
        probe = train_probe(x[~mine], origins.given[~mine], classes, updates)
        for all_rows, found in zip(chances, probe.chances(x[mine]), strict=True):
            all_rows[mine] = found
    return chances


def learn_support(origins: Followed, updates: int) -> Support:
    """The counts are of all rows. The probe learns from the origins."""
    histories = origins.histories
    offsets = class_offsets(histories.schema)
    size = sum(histories.schema.classes)

    def count(first: np.ndarray, second: np.ndarray, j: int, k: int) -> np.ndarray:
        cells = (first[:, j] + offsets[j]) * size + second[:, k] + offsets[k]
        known = (first[:, j] >= 0) & (second[:, k] >= 0)
        return np.bincount(cells[known], minlength=size**2).reshape(size, size)

    now = histories.classes
    earlier = np.roll(now, 1, 0)
    earlier[histories.series.starts] = -1
    each = range(len(offsets))
    switches = np.sum([count(earlier, now, k, k) for k in each], 0)
    pairs = sum(count(now, now, j, k) for j in each for k in each[j:])
    x = np.hstack(origins.summaries)
    probe = train_probe(x, origins.given, histories.schema.classes, updates)
    return Support(probe, switches, np.asarray(pairs))
