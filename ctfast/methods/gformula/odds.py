"""Fits logistic regressions of 0/1 outcomes on the last step, to which the network adds the rest.

A rare 1 tells little, and a network alone fits its noise and understates what drives it. So its
addition decays, and stays only where the records keep asking for it.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.methods.step import Total
from ctfast.nn.columns import Columns
from ctfast.nn.config import Config
from ctfast.nn.joint import Odds
from ctfast.nn.layout import layout_of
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
    usual = torch.tensor([y.usual for y in columns.outcomes], device=on)
    for _ in range(_PASSES):
        sums = odds.weights.new_zeros(len(binary), count, count + 1, dtype=torch.float64)
        for batch in batches:
            streams = batch.streams
            x = odds.inputs(batch.treatments, streams.values, streams.static)[batch.scored]
            chances = (usual + F.linear(x, odds.weights)).sigmoid()
            errors = batch.targets.outcomes[batch.scored] - chances
            curvatures = chances * (1 - chances) * ~errors.isnan()
            for own, k in zip(sums, binary, strict=True):
                terms = torch.cat([x * curvatures[:, k, None], errors[:, k, None].nan_to_num()], 1)
                own += x.T @ terms
        curvature, slope = total(sums).split(count, -1)
        slope = slope[..., 0] - odds.weights[binary]
        change = torch.linalg.solve(curvature + torch.eye(count, device=on), slope).float()
        excess = (change.abs().amax(1, keepdim=True) / _LONGEST).clamp(min=1)
        odds.weights[binary] += change / excess
    return odds.weights.cpu()


def odds_decays(columns: Columns, config: Config) -> Tensor:
    """For each weight of the backbone: the decay of the outcome head's additions."""
    part = layout_of(config).backbone
    flat = torch.zeros(part.size)
    part.views(flat)["outcome.out.weight"][torch.tensor(columns.outcome_groups) > 0] = _DECAY
    return flat
