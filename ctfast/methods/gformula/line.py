"""Regressions of outcomes and covariates on the last step, to which the network adds the rest.

Φ is normalised, so the network levels off where a plan leads beyond the records, and a line goes
on. That is wrong for a number that itself levels off, so only one that shows no bend gets a line.
"""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.methods.gformula.chain import Chain
from ctfast.methods.gformula.links import remembered
from ctfast.methods.step import Total
from ctfast.nn.series import Batch
from ctfast.table.features import BEND
from ctfast.table.schema import Schema

_FARTHEST = 6.0  # of an input, in standard deviations; a wild value pulls the line no harder
_STEPS = 20  # for each weight of a line, at least
_MOST = 64  # weights; the cost of a fit grows with their square
_STRAIGHT = 0.99  # of a line's squared error must remain, once every input may bend


def lines_shape(schema: Schema) -> tuple[int, int]:
    """A row for each outcome and covariate, and a column for each regressor."""
    return len(schema.outcomes) + len(schema.covariates), Regressors.count(schema)


def _expanded(x: Tensor) -> Tensor:
    """Undoes a covariate's compression, which would bend a straight line."""
    return BEND * (x / BEND).sinh()


def _first_inputs(columns: tuple) -> np.ndarray:
    return np.cumsum([0, *(x.width for x in columns)])[:-1]


class Regressors:
    """The planned treatments, the last step's treatments, outcomes and covariates, and a 1."""

    def __init__(self, schema: Schema, on: torch.device) -> None:
        self.levels = torch.tensor(_first_inputs(schema.outcomes), dtype=torch.int64, device=on)
        self.remembered = torch.tensor(remembered(schema), dtype=torch.int64, device=on)

    @staticmethod
    def count(schema: Schema) -> int:
        treatments = sum(t.width for t in schema.treatments)
        return 2 * treatments + len(schema.outcomes) + len(remembered(schema)) + 1

    def __call__(self, planned: Tensor, streams: tuple[Tensor, ...]) -> Tensor:
        levels = streams[1].index_select(-1, self.levels)
        seen = _expanded(streams[-1].index_select(-1, self.remembered))
        x = torch.cat([planned, streams[0], levels, seen], -1).clamp(-_FARTHEST, _FARTHEST)
        return F.pad(x, (0, 1), value=1.0)


class Lines:
    """A linear regression for each outcome's target, then for each covariate's change. A row of
    `weights` is 0 for a column that has no line."""

    def __init__(self, schema: Schema, weights: Tensor) -> None:
        on = weights.device
        self.weights = weights
        self.firsts = torch.tensor(_first_inputs(schema.covariates), dtype=torch.int64, device=on)
        self._regressors = Regressors(schema, on)
        self._outcomes = len(schema.outcomes)
        seen = self._regressors.remembered
        own = torch.searchsorted(seen, self.firsts) - len(seen) - 1
        self._own = weights[self._outcomes :, own].diagonal()  # each covariate's, on itself

    def inputs(self, planned: Tensor, streams: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """The regressors, and the last value of each covariate."""
        last = _expanded(streams[-1].index_select(-1, self.firsts))
        return self._regressors(planned, streams), last

    def __call__(self, planned: Tensor, streams: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """What to add to the outcome head's results, and the covariates' anchors."""
        x, last = self.inputs(planned, streams)
        outcomes, changes = (x @ self.weights.T).tensor_split([self._outcomes], -1)
        # Without this, a spike would fade by no more than the cap allows in each step.
        changes = changes + self._own * (last - last.clamp(-_FARTHEST, _FARTHEST))
        return outcomes, BEND * ((last + changes) / BEND).asinh()


def _ridge(products: Tensor, count: int, steps: float) -> tuple[Tensor, float]:
    """Of the last column on the first `count`: the weights, and the squared error to expect on
    new steps, by generalised cross-validation."""
    gram = products[:count, :count]
    across = products[:count, -1]
    inverse = torch.linalg.inv(gram + torch.eye(count))
    weights = inverse @ across
    error = products[-1, -1] - 2 * weights @ across + weights @ gram @ weights
    return weights, float(error * steps / (steps - (inverse * gram).sum()) ** 2)


def _examples(lines: Lines, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each scored step's regressors with their bends at ±1, and its targets, NaN if unmeasured.
    Wild values are left out, since a few of them would read as a bend."""
    streams = tuple(stream[batch.scored] for stream in batch.streams.values)
    targets = batch.targets._make(x[batch.scored] for x in batch.targets)
    x, last = lines.inputs(batch.treatments[batch.scored], streams)
    first_covariate = targets.values.shape[1] - last.shape[1]
    unmeasured = targets.values[:, first_covariate:].isnan()
    following = _expanded(targets.next_covariates[:, lines.firsts])
    changes = (following - last).masked_fill(unmeasured | (following.abs() > _FARTHEST), torch.nan)
    bent = [x, (x - 1).relu(), (x + 1).clamp(max=0)]
    tame = (x.abs() < _FARTHEST).all(1)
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
    for k, sums in zip(numbers, total(products).cpu(), strict=True):
        steps = float(sums[count - 1, count - 1])
        line, error = _ridge(sums, count, steps)
        if like is not None:
            weights[k] = line * like[k].any()
        elif steps >= _STEPS * count:
            _, bent_error = _ridge(sums, size - 1, steps)
            weights[k] = line * (bent_error >= _STRAIGHT * error)
    return weights if weights.any() else None
