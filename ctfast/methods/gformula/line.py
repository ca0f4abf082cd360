"""Fits regressions of outcomes and covariates on the last step, to which the network adds the rest.

A line is wrong for a number that itself levels off, so only one that shows no bend gets one.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ctfast.methods.step import Total
from ctfast.nn.chain import Chain
from ctfast.nn.features import decompressed
from ctfast.nn.joint import FARTHEST, Lines
from ctfast.nn.ridge import NormalEquations
from ctfast.nn.series import Batch

_STEPS = 20  # for each weight of a line, at least
_MOST = 64  # weights; the cost of a fit grows with their square
_STRAIGHT = 0.99  # of a line's squared error must remain, once every input may bend


def _of_first(products: np.ndarray, count: int, steps: float) -> NormalEquations:
    """Gives the regression of the last column on the first `count`."""
    own = products[:count]
    return NormalEquations(own[:, :count], own[:, -1:], products[-1, -1:], steps)


def _examples(lines: Lines, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each scored step's regressors with their bends at ±1, and its targets, NaN if unmeasured.
    Wild values are left out, since a few of them would read as a bend."""
    streams = tuple(stream[batch.scored] for stream in batch.streams.values)
    targets = batch.targets._make(x[batch.scored] for x in batch.targets)
    x, last = lines.inputs(batch.treatments[batch.scored], streams)
    first_covariate = targets.values.shape[1] - last.shape[1]
    unmeasured = targets.values[:, first_covariate:].isnan()
    following = decompressed(targets.next_covariates[:, lines.firsts])
    changes = (following - last).masked_fill(unmeasured | (following.abs() > FARTHEST), torch.nan)
    bent = [x, (x - 1).relu(), (x + 1).clamp(max=0)]
    tame = (x.abs() < FARTHEST).all(1)
    return torch.cat(bent, 1)[tame], torch.cat([targets.outcomes, changes], 1)[tame]


def fit_lines(
    lines: Lines, chain: Chain, batches: Iterable[Batch], total: Total, like: Tensor | None
) -> Tensor | None:
    """Weights for lines that are still 0, or None if none is straight. With `like`, only its lines
    are fitted: resampled units repeat, and cross-validation would take their noise for a bend."""
    rows, count = lines.weights.shape
    numbers = [k for k, link in enumerate(chain.links[-rows:]) if not link.classes]
    if count > _MOST or not numbers:
        return None
    size = 3 * count + 1
    products = lines.weights.new_zeros(len(numbers), size, size, dtype=torch.float64)
    for batch in batches:
        x, targets = _examples(lines, batch)
        for sums, target in zip(products, targets.T[numbers], strict=True):
            known = torch.cat([x, target[:, None]], 1)[~target.isnan()].double()
            sums.addmm_(known.T, known)
    weights = lines.weights.cpu()
    for k, summed in zip(numbers, total(products).numpy(force=True), strict=True):
        steps = summed[count - 1, count - 1]
        straight = _of_first(summed, count, steps)
        if like is not None:
            wanted = bool(like[k].any())
        elif wanted := steps >= _STEPS * count:
            bent_error = _of_first(summed, size - 1, steps).expected_error(np.ones(size - 1))
            wanted = bent_error >= _STRAIGHT * straight.expected_error(np.ones(count))
        if wanted:
            weights[k] = torch.from_numpy(straight.solve(np.ones(count))[:, 0])
    return weights if weights.any() else None
