"""Fits logistic regressions of 0/1 outcomes on the last step, to which the network adds the rest.

A rare 1 tells little, and a network alone fits its noise and understates what drives it. So its
addition decays, and stays only where the records keep asking for it.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ctfast.methods.step import Total
from ctfast.nn.columns import Columns
from ctfast.nn.config import Config
from ctfast.nn.joint import Odds
from ctfast.nn.layout import layout_of
from ctfast.nn.ridge import NormalEquations
from ctfast.nn.series import Batch

_MOST = 256  # weights; the cost of a fit grows with their square
_PASSES = 6  # of Newton's method
_LONGEST = 2.0  # of one pass's change in a weight; from the mean, a full one can overshoot
_DECAY = 1.0  # each update shrinks a weight by this much, times the learning rate


def fit_odds(
    columns: Columns, batches: Iterable[Batch], on: torch.device, total: Total
) -> Tensor | None:
    """With a ridge penalty, from each outcome's usual logit. None if there is nothing to fit."""
    binary = [k for k, logits in enumerate(columns.outcome_groups) if logits]
    odds = Odds(columns, torch.zeros(Odds.shape(columns), device=on))
    count = odds.weights.shape[1]
    if not binary or count > _MOST:
        return None
    weights = np.zeros(odds.weights.shape)
    for _ in range(_PASSES):
        sums = np.zeros((len(binary), count, count + 1))
        for batch in batches:
            inputs = odds.inputs(batch.treatments, batch.streams.values, batch.streams.static)
            x, y = (
                z[batch.scored].double().numpy(force=True) for z in (inputs, batch.targets.outcomes)
            )
            for own, k in zip(sums, binary, strict=True):
                rows = x, x @ weights[k], np.nan_to_num(y[:, k]), ~np.isnan(y[:, k])
                own += np.hstack(NormalEquations.of_logits(*rows, columns.outcomes[k].usual)[:2])
        for own, k in zip(total(torch.from_numpy(sums)).numpy(), binary, strict=True):
            equations = NormalEquations(own[:, :-1], own[:, -1:], None, 0)
            change = equations.solve(np.ones(count))[:, 0] - weights[k]
            weights[k] += change / max(np.abs(change).max() / _LONGEST, 1)
    return torch.from_numpy(weights).float()


def odds_decays(columns: Columns, config: Config) -> Tensor:
    """For each weight of the backbone: the decay of the outcome head's additions."""
    part = layout_of(config).backbone
    flat = torch.zeros(part.size)
    part.views(flat)["outcome.out.weight"][torch.tensor(columns.outcome_groups) > 0] = _DECAY
    return flat
