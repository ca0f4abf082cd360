"""From the hazards that a method predicts to the risks of events."""

import numpy as np
import torch
from torch import Tensor


def exclusive(hazards: np.ndarray) -> np.ndarray:
    """[..., events]. Each has a logit of its own, so their sum must be held to 1."""
    return hazards / np.maximum(hazards.sum(-1, keepdims=True), 1)


def risks_of(hazards: np.ndarray, before: np.ndarray | None = None) -> np.ndarray:
    """The chance of each event by each step, from the hazards among those still at risk. Both are
    [..., steps, events]. `before` holds any risks before the first step, [..., 1, events]."""
    hazards = exclusive(hazards)
    if before is None:
        before = np.zeros_like(hazards[..., :1, :])
    ending = np.concatenate([before, hazards[..., :-1, :]], -2).sum(-1, keepdims=True)
    at_risk = np.cumprod((1 - ending).clip(0), -2)
    return before + np.cumsum(at_risk * hazards, -2)


def tensor_risks(hazards: Tensor) -> Tensor:
    """As risks_of. It goes a step at a time, since ONNX Runtime has no cumulative product."""
    hazards = hazards / hazards.sum(-1, keepdim=True).clamp(min=1)
    risks = [hazards[..., 0, :]]
    for step in hazards.unbind(-2)[1:]:
        risks.append(risks[-1] + (1 - risks[-1].sum(-1, keepdim=True)).clamp(min=0) * step)
    return torch.stack(risks, -2)
