"""Fits G-computation's regressions on the last step, to which the network adds the rest.

A linear term is wrong for a number that itself levels off, so only one that looks straight gets it.
A rare 1 tells little, and a network alone fits its noise and understates what drives it. So what
the network adds to a logistic term decays, and stays only where the records keep asking for it.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ctfast.engine.methods.step import Total
from ctfast.engine.nn.batches import Batch
from ctfast.engine.nn.columns import FARTHEST, Columns, decompressed
from ctfast.engine.nn.config import Config, layout_of
from ctfast.engine.nn.joint import Chain, LastStepInputs, LinearTerm, LogisticTerm
from ctfast.engine.nn.regression import NormalEquations

_FEWEST_STEPS = 20  # for each weight of a linear term, at least
_MOST_LINEAR = 64  # weights; the cost of a fit grows with their square
_STRAIGHT = 0.99  # of the squared error must remain, once non-linear terms are added
_MOST_LOGISTIC = 256  # weights; the cost of a fit grows with their square
_PASSES = 6  # of Newton's method
_LONGEST = 2.0  # of one pass's change in a weight; from the mean, a full one can overshoot
_DECAY = 1.0  # each update shrinks a weight by this much, times the learning rate


def _of_first(products: np.ndarray, count: int, steps: float) -> NormalEquations:
    """Gives the regression of the last column on the first `count`."""
    own = products[:count]
    return NormalEquations(own[:, :count], own[:, -1:], products[-1, -1:], steps)


def _examples(linear: LinearTerm, batch: Batch) -> tuple[Tensor, Tensor]:
    """Gives each scored step's regressors with their hinges at ±1, and its targets, NaN if
    unmeasured. Outliers are left out, since a few of them would look like a non-linear effect."""
    streams = tuple(stream[batch.scored] for stream in batch.streams.values)
    targets = batch.targets._make(x[batch.scored] for x in batch.targets)
    x, last = linear.inputs(batch.treatments[batch.scored], streams)
    first_covariate = targets.values.shape[1] - last.shape[1]
    unmeasured = targets.values[:, first_covariate:].isnan()
    following = decompressed(targets.next_covariates[:, linear.last_step.firsts])
    changes = (following - last).masked_fill(unmeasured | (following.abs() > FARTHEST), torch.nan)
    hinged = [x, (x - 1).relu(), (x + 1).clamp(max=0)]
    usual = (x.abs() < FARTHEST).all(1)
    return torch.cat(hinged, 1)[usual], torch.cat([targets.outcomes, changes], 1)[usual]


def fit_linear_term(
    linear: LinearTerm, chain: Chain, batches: Iterable[Batch], total: Total, like: Tensor | None
) -> Tensor | None:
    """Fits a term that is still 0, or gives None if no column looks linear. With `like`, only its
    columns are fitted: resampled units repeat, so their noise would look non-linear."""
    rows, count = linear.weights.shape
    numbers = [k for k, link in enumerate(chain.links[-rows:]) if not link.classes]
    if count > _MOST_LINEAR or not numbers:
        return None
    size = 3 * count + 1
    products = linear.weights.new_zeros(len(numbers), size, size, dtype=torch.float64)
    for batch in batches:
        x, targets = _examples(linear, batch)
        for sums, target in zip(products, targets.T[numbers], strict=True):
            known = torch.cat([x, target[:, None]], 1)[~target.isnan()].double()
            sums.addmm_(known.T, known)
    weights = linear.weights.cpu()
    for k, summed in zip(numbers, total(products).numpy(force=True), strict=True):
        steps = summed[count - 1, count - 1]
        straight = _of_first(summed, count, steps)
        if like is not None:
            wanted = bool(like[k].any())
        elif steps < _FEWEST_STEPS * count:
            wanted = False
        else:
            hinged_error = _of_first(summed, size - 1, steps).expected_error(np.ones(size - 1))
            wanted = hinged_error >= _STRAIGHT * straight.expected_error(np.ones(count))
        if wanted:
            weights[k] = torch.from_numpy(straight.solve(np.ones(count))[:, 0])
    return weights if weights.any() else None


def fit_logistic_term(
    columns: Columns, last_step: LastStepInputs, batches: Iterable[Batch], total: Total
) -> Tensor | None:
    """Fits ridge regressions from the 0/1 outcomes' usual logits, or gives None if it cannot."""
    binary = [k for k, logits in enumerate(columns.outcome_groups) if logits]
    logistic = LogisticTerm(last_step, torch.zeros(LogisticTerm.shape(columns)))
    count = logistic.weights.shape[1]
    if not binary or count > _MOST_LOGISTIC:
        return None
    weights = np.zeros(logistic.weights.shape)
    for _ in range(_PASSES):
        sums = np.zeros((len(binary), count, count + 1))
        for batch in batches:
            inputs = logistic.inputs(batch.treatments, batch.streams.values, batch.streams.static)
            x = inputs[batch.scored].double().numpy(force=True)
            y = batch.targets.outcomes[batch.scored].double().numpy(force=True)
            seen = batch.targets.seen[batch.scored].numpy(force=True)[:, 0]
            for own, k in zip(sums, binary, strict=True):
                rows = x, x @ weights[k], np.nan_to_num(y[:, k]), seen * ~np.isnan(y[:, k])
                own += np.hstack(NormalEquations.of_logits(*rows, columns.outcomes[k].usual)[:2])
        for own, k in zip(total(torch.from_numpy(sums)).numpy(), binary, strict=True):
            equations = NormalEquations(own[:, :-1], own[:, -1:], None, 0)
            change = equations.solve(np.ones(count))[:, 0] - weights[k]
            weights[k] += change / max(np.abs(change).max() / _LONGEST, 1)
    return torch.from_numpy(weights).float()


def logistic_term_decays(columns: Columns, config: Config) -> Tensor:
    """Gives each backbone weight's decay, which shrinks what the outcome head adds to a logit."""
    part = layout_of(config).backbone
    flat = torch.zeros(part.size)
    part.views(flat)["outcome.out.weight"][torch.tensor(columns.outcome_groups) > 0] = _DECAY
    return flat
