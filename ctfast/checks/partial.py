"""Partial correlations."""

import torch
from torch import Tensor

_FEWEST = 10  # rows, beyond one for each column that is allowed for


def partial_correlations(x: Tensor, y: Tensor, given: Tensor) -> tuple[Tensor, float]:
    """Their sizes, for each column of x with each of y, and the standard error that chance gives
    them. With too few rows they are 0."""
    given = torch.cat([given, torch.ones_like(y[:, :1])], 1)
    spare = len(y) - given.shape[1]
    if spare < _FEWEST:
        return x.new_zeros(x.shape[1], y.shape[1]), 1.0
    gram = given.T @ given + 1e-6 * torch.eye(given.shape[1])
    x, y = (z - given @ torch.linalg.solve(gram, given.T @ z) for z in (x, y))
    # The floor leaves a column that is fully explained with no correlation, not with 0 / 0.
    x, y = (z / z.square().sum(0).clamp(min=1e-6 * len(z)).sqrt() for z in (x, y))
    return (x.T @ y).abs(), spare**-0.5
