"""A regression of outcomes on the last step, to which the outcome head adds the rest.

Φ is normalised, so the head levels off where a plan leads beyond the records, and a line goes on.
That is wrong for an outcome that itself levels off, so only one that shows no bend gets a line.
"""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.gformula.links import remembered
from ctfast.processes import Processes
from ctfast.table.features import BEND
from ctfast.table.schema import Schema
from ctfast.trainer import Batch

_FARTHEST = 6.0  # of an input, in standard deviations; a wild value pulls the line no harder
_STEPS = 20  # for each weight of a line, at least
_MOST = 128  # weights; the cost of the fit grows with their square
_STRAIGHT = 0.99  # of a line's squared error must remain, once every input may bend


def line_shape(schema: Schema) -> tuple[int, int]:
    outcomes, treatments = len(schema.outcomes), sum(t.width for t in schema.treatments)
    return outcomes, 2 * treatments + outcomes + len(remembered(schema)) + 1


def level_columns(schema: Schema) -> list[int]:
    """Of the outcome stream."""
    return np.cumsum([0, *(y.width for y in schema.outcomes)])[:-1].tolist()


def regressors(planned: Tensor, before: Tensor, levels: Tensor, *covariates: Tensor) -> Tensor:
    """From the network's inputs, whose compression of covariates would bend a straight line."""
    straight = (BEND * (x / BEND).sinh() for x in covariates)
    x = torch.cat([planned, before, levels, *straight], -1)
    return F.pad(x.clamp(-_FARTHEST, _FARTHEST), (0, 1), value=1.0)


def _ridge(products: Tensor, count: int, steps: float) -> tuple[Tensor, float]:
    """Of the last column on the first `count`: the weights, and the squared error to expect on
    new steps, by generalised cross-validation."""
    gram, across = products[:count, :count], products[:count, -1]
    inverse = torch.linalg.inv(gram + torch.eye(count))
    weights = inverse @ across
    error = products[-1, -1] - 2 * weights @ across + weights @ gram @ weights
    return weights, float(error * steps / (steps - (inverse * gram).sum()) ** 2)


def fit_lines(
    schema: Schema, batches: Iterable[Batch], device: torch.device, processes: Processes
) -> Tensor | None:
    """A row for each outcome, which is 0 for one without a line. None if all are."""
    lines, columns = torch.zeros(line_shape(schema)), (level_columns(schema), remembered(schema))
    numbers = [k for k, y in enumerate(schema.outcomes) if not y.encoding.logits]
    if (count := lines.shape[1]) > _MOST or not numbers:
        return None
    size = 3 * count + 1  # each input, its bends at ±1, and the target
    products = torch.zeros(len(numbers), size, size, dtype=torch.float64, device=device)
    for batch in batches:
        before, *others = (stream[batch.scored] for stream in batch.streams.values)
        chosen = (stream[:, kept] for stream, kept in zip(others, columns, strict=False))
        x = regressors(batch.treatments[batch.scored], before, *chosen)
        x = torch.cat([x, (x - 1).relu(), (x + 1).clamp(max=0)], 1)
        for total, target in zip(products, batch.targets[batch.scored].T[numbers], strict=True):
            rows = torch.cat([x, target[:, None]], 1)[~target.isnan()].double()
            total.addmm_(rows.T, rows)
    for k, total in zip(numbers, processes.total(products).cpu(), strict=True):
        steps = float(total[count - 1, count - 1])
        if steps >= _STEPS * count:
            (weights, error), (_, bent) = (_ridge(total, n, steps) for n in (count, size - 1))
            lines[k] = weights * (bent >= _STRAIGHT * error)
    return lines if lines.any() else None
