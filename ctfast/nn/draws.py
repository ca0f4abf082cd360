"""Draws from the chain, link by link, and what a draw means for each kind of column.

Values are float64: a number, or a level's code. NaN means that it has not been measured yet.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.base.hashing import absorb
from ctfast.nn.chain import COMPONENTS, NARROWEST, Chain, affine
from ctfast.nn.encodings import Outcome
from ctfast.nn.features import Feature, Treatment, one_hot
from ctfast.nn.grid import on_grid


def _pick(logits: Tensor, uniform: Tensor) -> Tensor:
    """A class for each column."""
    below = (logits - logits.amax(0)).exp().cumsum(0)
    return (below[:-1] < uniform * below[-1]).sum(0)


class Draw:
    """One step of many futures. A future's random numbers follow from its key, an int64."""

    def __init__(self, chain: Chain, weights: Tensor, context: Tensor, keys: Tensor) -> None:
        self._links = chain.links
        self._weights = chain.part.views(weights)
        self._keys = keys
        self._hidden = affine(self._weights, "joint.context", context.T)
        self._index = 0

    def sample(self, anchor: Tensor) -> tuple[Tensor, Tensor]:
        """The next link's number or class, and whether it is present."""
        i = self._index
        link = self._links[i]
        out = affine(self._weights, f"joint.{i}.out", self._hidden.relu())
        words = absorb(self._keys, torch.arange(4 * i, 4 * i + 4, device=out.device)[:, None])
        uniform = ((words >> 9) + 0.5) * 2.0**-23
        present = out[0].sigmoid() > uniform[0] if link.gated else uniform[0] > 0
        out = out[int(link.gated) :]
        if link.classes:
            return _pick(out, uniform[1]), present
        shares, shifts, deviations = out.split(COMPONENTS)
        picked = _pick(shares, uniform[1])
        shift = shifts.gather(0, picked[None])[0]
        deviation = F.softplus(deviations.gather(0, picked[None])[0]) + NARROWEST
        normal = (-2 * uniform[2].log()).sqrt() * (math.tau * uniform[3]).cos()
        slope = self._weights["joint.anchor.weight"][i, picked]
        return shift + slope * anchor + deviation * normal, present

    def settle(self, inputs: Tensor) -> None:
        """Moves on from a link, whose value gives these [futures, width] inputs."""
        self._hidden.addmm_(self._weights[f"joint.{self._index}.in.weight"], inputs.T)
        self._index += 1


def _listed(values: tuple[float, ...], index: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device=index.device)[index]


def treatment_inputs(treatment: Treatment, values: Tensor) -> Tensor:
    """[futures, width]; 0 before the first treatment."""
    return treatment.inputs(values).float().nan_to_num()


def covariate_inputs(feature: Feature, values: Tensor, carried: Tensor) -> Tensor:
    """[futures, width], from a step's values and the last measured ones."""
    if feature.levels is None:
        inputs = feature.compressed(carried).nan_to_num()[:, None]
    else:
        inputs = one_hot(carried, len(feature.levels)).float()
    return torch.hstack([inputs, values.isnan()[:, None]]) if feature.flagged else inputs


def draw_treatment(
    draw: Draw, treatment: Treatment, planned: Tensor, before: Tensor
) -> tuple[Tensor, Tensor]:
    """As planned, and where that is NaN, as the records would have it; and its inputs."""
    drawn, given = draw.sample(treatment_inputs(treatment, before)[:, 0])
    if treatment.values:
        drawn = _listed(treatment.values, drawn)
    elif not treatment.levels:
        dose = treatment.centre + treatment.scale * drawn.double()
        drawn = given * dose.clip(*treatment.given)
    value = torch.where(planned.isnan(), drawn, planned)
    draw.settle(inputs := treatment_inputs(treatment, value))
    return value, inputs


def draw_outcome(
    draw: Draw, outcome: Outcome, prediction: Tensor, level: Tensor, possible: Tensor | bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The next value, measured or not; the last measured one after that; and its inputs. A binary
    one is 1 only where that is `possible`."""
    drawn, measured = draw.sample(prediction)
    if outcome.encoding.logits:
        value = drawn.double() * possible
    else:
        value = on_grid(outcome.decode(drawn, level), outcome.values, outcome.tick)
    carried = torch.where(measured, value, level)
    draw.settle(inputs := outcome.inputs(carried, level, ~measured))
    return value, carried, inputs


def draw_covariate(
    draw: Draw, feature: Feature, anchor: Tensor, last: Tensor
) -> tuple[Tensor, Tensor]:
    """The last measured value after the next step, and its inputs."""
    drawn, measured = draw.sample(anchor)
    if feature.values:
        drawn = _listed(feature.values, drawn)
    elif feature.levels:
        drawn = drawn.double()
    else:
        drawn = on_grid(feature.expanded(drawn), (), feature.tick)
    carried = torch.where(measured, drawn, last)
    draw.settle(inputs := covariate_inputs(feature, drawn.where(measured, torch.nan), carried))
    return carried, inputs
