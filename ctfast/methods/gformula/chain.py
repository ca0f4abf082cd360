"""The joint head: a step's treatments, then the next outcomes and covariates, one by one.

Links come in a fixed order and share one hidden layer, to which each adds its value once that is
known. So a link depends on Φ and on all the links before it, at the cost of one small product.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.base.hashing import absorb
from ctfast.nn.layout import Part, linear_shapes

_HIDDEN = 48
_COMPONENTS = 3  # of a mixture
_LOG_TAU = math.log(math.tau)
_NARROWEST = 0.03  # of a component, in usual deviations; a repeated value would shrink it to 0
_FARTHEST = 1e4  # stands for the open end of a cell, where infinity would have no gradient


@dataclass(frozen=True)
class Link:
    """One column's place in the chain: a class, or a number. A number is a mixture of normals,
    each centred on a learned multiple of an anchor."""

    width: int  # of the inputs that later links get from it
    classes: int  # 0 for a number
    gated: bool  # whether it may be absent: not measured or, of a dose, not given
    rounded: bool = False  # a number whose draws go to a grid, and so is scored by its cell's mass

    @property
    def outputs(self) -> int:
        return self.gated + (self.classes or 3 * _COMPONENTS)


@dataclass(frozen=True)
class Chain:
    context: int  # the width of what the first link sees
    links: tuple[Link, ...]

    @cached_property
    def part(self) -> Part:
        shapes = linear_shapes(["joint.context"], _HIDDEN, self.context)
        for i, link in enumerate(self.links):
            shapes |= linear_shapes([f"joint.{i}.out"], link.outputs, _HIDDEN)
            shapes[f"joint.{i}.in.weight"] = (_HIDDEN, link.width)
        return Part(shapes | {"joint.anchor.weight": (len(self.links), _COMPONENTS)})

    def initial(self, generator: torch.Generator) -> Tensor:
        flat = self.part.initial(generator)
        weights = self.part.views(flat)
        weights["joint.anchor.weight"].fill_(1)
        for i in range(len(self.links)):
            weights[f"joint.{i}.in.weight"].mul_(self.context**-0.5)
        return flat

    def losses(
        self,
        flat: Tensor,
        context: Tensor,
        inputs: Tensor,
        values: Tensor,
        anchors: Tensor,
        tops: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Each link's negative log likelihood, [links, rows], and the part of it that is a
        probability and not a density: that of its class, and of its being present.

        All arguments have a column for each row of the batch. An absent value is NaN. The value
        of a rounded link is the bottom of its cell, and `tops` has a row for each such link.
        """
        weights = self.part.views(flat)
        hidden = _affine(weights, "joint.context", context)
        present = ~values.isnan()
        known = values.nan_to_num()
        losses = []
        discrete = []
        top = iter(tops.nan_to_num(1))
        for i, x in enumerate(inputs.split([link.width for link in self.links])):
            link = self.links[i]
            out = _affine(weights, f"joint.{i}.out", hidden.relu())
            hidden = torch.addmm(hidden, weights[f"joint.{i}.in.weight"], x)
            gate, out = out.tensor_split([int(link.gated)])
            if link.classes:
                loss = -out.log_softmax(0).gather(0, known[i, None].long())[0]
            else:
                shares, shift, spread = out.chunk(3)
                mean = shift + weights["joint.anchor.weight"][i, :, None] * anchors[i]
                spread = F.softplus(spread) + _NARROWEST
                if link.rounded:
                    ends = (end.clamp(-_FARTHEST, _FARTHEST) for end in (known[i], next(top)))
                    fit = _log_mass(*((end - mean) / spread for end in ends))
                else:
                    fit = -(((known[i] - mean) / spread) ** 2 + _LOG_TAU) / 2 - spread.log()
                loss = -(shares.log_softmax(0) + fit).logsumexp(0)
            loss = loss * present[i]
            presence = (F.softplus(gate) - gate * present[i]).sum(0)  # 0 without a gate
            losses.append(loss + presence)
            discrete.append(losses[-1] if link.classes else presence)
        return torch.stack(losses), torch.stack(discrete)


def _affine(weights: dict[str, Tensor], name: str, x: Tensor) -> Tensor:
    return torch.addmm(weights[f"{name}.bias"][:, None], weights[f"{name}.weight"], x)


def _log_mass(low: Tensor, high: Tensor) -> Tensor:
    """Of a standard normal. A range is mirrored into the left tail, where no digits cancel."""
    below = torch.special.log_ndtr(torch.minimum(low, -high).double())
    within = torch.special.log_ndtr(torch.minimum(high, -low).double())
    return (within + (-(below - within).clamp(max=-1e-9).expm1()).log()).to(low.dtype)


def _pick(logits: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """A class for each column."""
    chances = np.exp(logits - logits.max(0))
    target = uniform * chances.sum(0)
    below = np.zeros_like(uniform)
    picked = np.zeros(len(uniform), np.int64)
    for chance in chances[:-1]:
        below += chance
        picked += below < target
    return picked


class Draw:
    """One step of many futures, link by link. A future's random numbers follow from its key."""

    def __init__(
        self, chain: Chain, weights: dict[str, Tensor], context: Tensor, keys: np.ndarray
    ) -> None:
        self._links = chain.links
        self._weights = weights
        self._keys = keys
        self._hidden = _affine(weights, "joint.context", context.T)
        self._index = 0

    def sample(self, anchor: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The next link's number or class, and whether it is present."""
        i = self._index
        link = self._links[i]
        out = _affine(self._weights, f"joint.{i}.out", self._hidden.relu()).cpu().numpy()
        words = absorb(self._keys, np.arange(4 * i, 4 * i + 4, dtype=np.uint32)[:, None])
        uniform = ((words >> 9).astype(np.float32) + 0.5) * 2.0**-23
        present = np.tanh(out[0] / 2) > 2 * uniform[0] - 1 if link.gated else uniform[0] > 0
        out = out[link.gated :]
        if link.classes:
            return _pick(out, uniform[1]), present
        assert anchor is not None
        picked = _pick(out[:_COMPONENTS], uniform[1])
        column = np.arange(out.shape[1])
        shift, spread = (out[k * _COMPONENTS + picked, column] for k in (1, 2))
        spread = np.maximum(spread, 0) + np.log1p(np.exp(-np.abs(spread))) + _NARROWEST
        normal = np.sqrt(-2 * np.log(uniform[2])) * np.cos(2 * np.pi * uniform[3])
        slope = self._weights["joint.anchor.weight"].cpu().numpy()[i]
        return shift + slope[picked] * anchor + spread * normal, present

    def settle(self, inputs: np.ndarray) -> None:
        """Moves on from a link, whose value gives these [futures, width] inputs."""
        x = torch.from_numpy(inputs).to(self._hidden)
        self._hidden.addmm_(self._weights[f"joint.{self._index}.in.weight"], x.T)
        self._index += 1
