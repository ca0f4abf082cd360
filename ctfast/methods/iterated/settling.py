"""Whether the plan head's far depths have settled, judged on held-out rows.

A far depth has no label. But if it is right, its residual against the answer from the next row has
a mean of 0, whatever the first treatment and the state were. So what a regression on those explains
of the residuals, beyond chance, is error.
"""

import torch
from torch import Tensor

from ctfast.methods.step import FarError, Total

_ROWS_PER_COLUMN = 20
_FULL_WEIGHT = 12  # later depths count in inverse proportion
_HARMLESS = 0.25
_SIGMAS = 4.0


def far_error(known: Tensor, residuals: Tensor, total: Total) -> FarError:
    """From [rows, columns], the most telling first, and [rows, depth, outcomes].

    The first depth's residuals are taken out. They are noise, or else an error that the validation
    loss already shows.
    """
    rows = int(total(known.new_tensor([len(known)])))
    _, depth, outcomes = residuals.shape
    first = residuals[:, 0].double()
    later = residuals[:, 1:].flatten(1).double()
    x = torch.cat([first, known[:, : rows // _ROWS_PER_COLUMN]], 1)
    gram = total(x.T @ x)
    root = torch.linalg.cholesky(gram + torch.diag(1e-6 * (1 + gram.diagonal())))
    basis = torch.linalg.solve_triangular(root, x.T, upper=False)  # its rows are orthonormal
    components = total(basis @ later)
    left = later - basis.T @ components
    by_chance = total(basis[outcomes:].square().sum(0) @ left.square())
    explained = components[outcomes:].square().sum(0)

    depths = torch.arange(2, depth + 1, device=x.device)
    weights = (_FULL_WEIGHT / depths).clamp(max=1)[:, None] / outcomes
    weights = (weights / gram.diagonal()[:outcomes].clamp(min=1e-4 * max(rows, 1))).flatten()
    error = float(weights @ (explained - by_chance))
    noise = float(weights @ by_chance) * (2 / max(len(basis) - outcomes, 1)) ** 0.5
    return FarError(max(error, 0), error <= _HARMLESS + _SIGMAS * noise)
