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
from ctfast.methods.step import Batch
from ctfast.table.features import BEND
from ctfast.table.schema import Schema
from ctfast.train.processes import Processes

_FARTHEST = 6.0  # of an input, in standard deviations; a wild value pulls the line no harder
_STEPS = 20  # for each weight of a line, at least
_MOST = 64  # weights; the cost of a fit grows with their square
_STRAIGHT = 0.99  # of a line's squared error must remain, once every input may bend


def lines_shape(schema: Schema) -> tuple[int, int]:
    outcomes, treatments = len(schema.outcomes), sum(t.width for t in schema.treatments)
    return outcomes + len(schema.covariates), 2 * treatments + outcomes + len(
        remembered(schema)
    ) + 1


def _expanded(x: Tensor) -> Tensor:
    """Undoes a covariate's compression, which would bend a straight line."""
    return BEND * (x / BEND).sinh()


class Lines:
    """`weights` has a row for each outcome's target, then for each covariate's change. It is 0 for
    one without a line."""

    def __init__(self, schema: Schema, weights: Tensor) -> None:
        firsts = (
            np.cumsum([0, *(x.width for x in columns)])[:-1]
            for columns in (schema.outcomes, schema.covariates)
        )
        self.weights = weights
        self.levels, self.firsts, self._remembered = (
            torch.tensor(x, dtype=torch.int64, device=weights.device)
            for x in (*firsts, remembered(schema))
        )
        own = torch.searchsorted(self._remembered, self.firsts) - len(self._remembered) - 1
        self._own = weights[len(self.levels) :, own].diagonal()  # each covariate's, on itself

    def inputs(self, planned: Tensor, streams: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """The regressors, and the last value of each covariate."""
        levels = streams[1].index_select(-1, self.levels)
        seen, last = (
            _expanded(streams[-1].index_select(-1, k)) for k in (self._remembered, self.firsts)
        )
        x = torch.cat([planned, streams[0], levels, seen], -1).clamp(-_FARTHEST, _FARTHEST)
        return F.pad(x, (0, 1), value=1.0), last

    def __call__(self, planned: Tensor, streams: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """What to add to the outcome head's results, and the covariates' anchors."""
        x, last = self.inputs(planned, streams)
        outcomes, changes = (x @ self.weights.T).tensor_split([len(self.levels)], -1)
        # Without this, a spike would fade by no more than the cap allows in each step.
        changes = changes + self._own * (last - last.clamp(-_FARTHEST, _FARTHEST))
        return outcomes, BEND * ((last + changes) / BEND).asinh()


def _ridge(products: Tensor, count: int, steps: float) -> tuple[Tensor, float]:
    """Of the last column on the first `count`: the weights, and the squared error to expect on
    new steps, by generalised cross-validation."""
    gram, across = products[:count, :count], products[:count, -1]
    inverse = torch.linalg.inv(gram + torch.eye(count))
    weights = inverse @ across
    error = products[-1, -1] - 2 * weights @ across + weights @ gram @ weights
    return weights, float(error * steps / (steps - (inverse * gram).sum()) ** 2)


def _examples(lines: Lines, chain: Chain, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each scored step's regressors with their bends at ±1, and its targets, NaN if unmeasured.
    Wild values are left out, since a few of them would read as a bend."""
    streams = tuple(stream[batch.scored] for stream in batch.streams.values)
    x, last = lines.inputs(batch.treatments[batch.scored], streams)
    labels, links = batch.labels[batch.scored], len(chain.links)  # as joint_targets has them
    unmeasured = labels[:, links - last.shape[1] : links].isnan()
    following = _expanded(labels[:, -streams[-1].shape[1] :][:, lines.firsts])
    changes = (following - last).masked_fill(unmeasured | (following.abs() > _FARTHEST), torch.nan)
    bent = [x, (x - 1).relu(), (x + 1).clamp(max=0)]
    tame = (x.abs() < _FARTHEST).all(1)
    return torch.cat(bent, 1)[tame], torch.cat([batch.targets[batch.scored], changes], 1)[tame]


def fit_lines(
    schema: Schema,
    chain: Chain,
    batches: Iterable[Batch],
    device: torch.device,
    processes: Processes,
    like: Tensor | None,
) -> Tensor | None:
    """The weights, or None if there is no line. With `like`, the numbers that have a line there
    get one: resampled units repeat, and cross-validation would take their noise for a bend."""
    rows, count = lines_shape(schema)
    numbers = [k for k, link in enumerate(chain.links[-rows:]) if not link.classes]
    if count > _MOST or not numbers:
        return None
    lines, size = Lines(schema, torch.zeros(rows, count, device=device)), 3 * count + 1
    products = torch.zeros(len(numbers), size, size, dtype=torch.float64, device=device)
    for batch in batches:
        x, targets = _examples(lines, chain, batch)
        for total, target in zip(products, targets.T[numbers], strict=True):
            known = torch.cat([x, target[:, None]], 1)[~target.isnan()].double()
            total.addmm_(known.T, known)
    weights = lines.weights.cpu()
    for k, total in zip(numbers, processes.total(products).cpu(), strict=True):
        steps = float(total[count - 1, count - 1])
        if like is not None:
            weights[k] = _ridge(total, count, steps)[0] * like[k].any()
        elif steps >= _STEPS * count:
            (line, error), (_, bent) = (_ridge(total, n, steps) for n in (count, size - 1))
            weights[k] = line * (bent >= _STRAIGHT * error)
    return weights if weights.any() else None
