"""Defines G-computation's joint head: its likelihood, its draws, and its terms on the last step.

Its chain predicts a step's treatments, and then the next outcomes and covariates, a link at a time.
The links share one hidden layer, to which each adds its value once that is known. So a link depends
on Φ and on all the links before it, at the cost of one small product. Drawn values are float64
numbers or level codes, and NaN for what has not been measured yet.

Φ is normalised, so the network levels off where a plan leads beyond the records, while a linear
term goes on. A logistic term does the same for a 0/1 outcome.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.base.hashing import absorb
from ctfast.engine.nn.columns import FARTHEST, KNEE, Columns, Feature, Treatment, decompressed
from ctfast.engine.nn.config import Config, Part, linear_shapes
from ctfast.engine.nn.encodings import Outcome, first_inputs, on_grid, one_hot

HIDDEN = 48
COMPONENTS = 3  # of a mixture
_LOG_TAU = math.log(math.tau)
NARROWEST = 0.03  # of a component, in usual deviations; a repeated value would shrink it to 0
OPEN_END = 1e4  # stands for the open end of a cell, where infinity would have no gradient


def class_count(column: Treatment | Feature) -> int:
    """Counts a column's levels or few values. A number that may take many has 0."""
    return len(column.levels or column.values)


def is_rounded(column: Outcome | Feature) -> bool:
    """Tells whether a column is drawn as a number, which then goes to a grid."""
    if isinstance(column, Outcome):
        return bool(column.values or column.tick) and not column.encoding.logits
    return bool(column.tick) and not class_count(column)


@dataclass(frozen=True)
class Link:
    """Describes one column of the chain: a class, or a number. A number is a mixture of normals,
    each centred on a learned multiple of an anchor."""

    width: int  # of the inputs that later links get from it
    classes: int  # 0 for a number
    gated: bool  # whether it may be absent: not measured or, of a dose, not given
    rounded: bool = False  # a number whose draws go to a grid, and so is scored by its cell's mass

    @property
    def outputs(self) -> int:
        return self.gated + (self.classes or 3 * COMPONENTS)


class Examples(NamedTuple):
    """Holds what a chain is scored on. Each field is [rows, width]."""

    context: Tensor
    inputs: Tensor  # that each link's value gives the later ones
    values: Tensor  # of each link: NaN if absent, and if it is rounded, the bottom of its cell
    anchors: Tensor  # of each link
    tops: Tensor  # of each rounded link's cell


@dataclass(frozen=True)
class Chain:
    context: int  # the width of what the first link sees
    links: tuple[Link, ...]

    @staticmethod
    def of(columns: Columns, config: Config) -> "Chain":
        links = []
        for t in columns.treatments:
            links.append(Link(t.width, class_count(t), t.skipped and not class_count(t)))
        for y in columns.outcomes:
            links.append(Link(y.width, 2 * y.encoding.logits, y.gaps, is_rounded(y)))
        for x in columns.covariates:
            links.append(Link(x.width, class_count(x), x.flagged, is_rounded(x)))
        context = config.representation + config.treatments + len(columns.remembered)
        return Chain(context, tuple(links))

    @cached_property
    def part(self) -> Part:
        shapes = linear_shapes(["joint.context"], HIDDEN, self.context)
        for i, link in enumerate(self.links):
            shapes |= linear_shapes([f"joint.{i}.out"], link.outputs, HIDDEN)
            shapes[f"joint.{i}.in.weight"] = (HIDDEN, link.width)
        return Part(shapes | {"joint.anchor.weight": (len(self.links), COMPONENTS)})

    def initial(self, generator: torch.Generator) -> Tensor:
        flat = self.part.initial(generator)
        weights = self.part.views(flat)
        weights["joint.anchor.weight"].fill_(1)
        for i in range(len(self.links)):
            weights[f"joint.{i}.in.weight"].mul_(self.context**-0.5)
        return flat

    def losses(self, flat: Tensor, rows: Examples) -> tuple[Tensor, Tensor]:
        """Gives each link's negative log likelihood, [links, rows], and the part of it that is a
        probability and not a density: that of its class, and of its being present."""
        context, inputs, values, anchors, tops = (x.T.contiguous() for x in rows)
        weights = self.part.views(flat)
        hidden = affine(weights, "joint.context", context)
        present = ~values.isnan()
        known = values.nan_to_num()
        losses = []
        discrete = []
        top = iter(tops.nan_to_num(1))
        for i, x in enumerate(inputs.split([link.width for link in self.links])):
            link = self.links[i]
            out = affine(weights, f"joint.{i}.out", hidden.relu())
            hidden = torch.addmm(hidden, weights[f"joint.{i}.in.weight"], x)
            gate, out = out.tensor_split([int(link.gated)])
            if link.classes:
                loss = -out.log_softmax(0).gather(0, known[i, None].long())[0]
            else:
                shares, shift, deviation = out.chunk(3)
                mean = shift + weights["joint.anchor.weight"][i, :, None] * anchors[i]
                deviation = F.softplus(deviation) + NARROWEST
                if link.rounded:
                    ends = (end.clamp(-OPEN_END, OPEN_END) for end in (known[i], next(top)))
                    fit = _log_mass(*((end - mean) / deviation for end in ends))
                else:
                    fit = -(((known[i] - mean) / deviation) ** 2 + _LOG_TAU) / 2 - deviation.log()
                loss = -(shares.log_softmax(0) + fit).logsumexp(0)
            loss = loss * present[i]
            presence = (F.softplus(gate) - gate * present[i]).sum(0)  # 0 without a gate
            losses.append(loss + presence)
            discrete.append(losses[-1] if link.classes else presence)
        return torch.stack(losses), torch.stack(discrete)


def affine(weights: dict[str, Tensor], name: str, x: Tensor) -> Tensor:
    return torch.addmm(weights[f"{name}.bias"][:, None], weights[f"{name}.weight"], x)


def _log_mass(low: Tensor, high: Tensor) -> Tensor:
    """Gives a standard normal's log mass in a range, from the left tail, where no digits cancel."""
    below = torch.special.log_ndtr(torch.minimum(low, -high).double())
    within = torch.special.log_ndtr(torch.minimum(high, -low).double())
    return (within + (-(below - within).clamp(max=-1e-9).expm1()).log()).to(low.dtype)


def _pick(logits: Tensor, uniform: Tensor) -> Tensor:
    """Draws a class for each column of the logits."""
    below = (logits - logits.amax(0)).exp().cumsum(0)
    return (below[:-1] < uniform * below[-1]).sum(0)


class Draw:
    """Draws one step of many futures. A future's random numbers follow from its key, an int64."""

    def __init__(self, chain: Chain, weights: Tensor, context: Tensor, keys: Tensor) -> None:
        self._links = chain.links
        self._weights = chain.part.views(weights)
        self._keys = keys
        self._hidden = affine(self._weights, "joint.context", context.T)
        self._index = 0

    def sample(self, anchor: Tensor) -> tuple[Tensor, Tensor]:
        """Draws the next link's number or class, and whether it is present."""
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
    """Encodes a treatment as [futures, width], which is 0 before the first one is given."""
    return treatment.inputs(values).float().nan_to_num()


def covariate_inputs(feature: Feature, values: Tensor, carried: Tensor) -> Tensor:
    """Encodes a covariate as [futures, width], from a step's values and the last measured ones."""
    if feature.levels is None:
        inputs = feature.compressed(carried).nan_to_num()[:, None]
    else:
        inputs = one_hot(carried, len(feature.levels)).float()
    return torch.hstack([inputs, values.isnan()[:, None]]) if feature.flagged else inputs


def draw_treatment(
    draw: Draw, treatment: Treatment, planned: Tensor, before: Tensor
) -> tuple[Tensor, Tensor]:
    """Gives the planned treatment, or where that is NaN a natural draw, and then its inputs."""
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
    """Draws the next value, measured or not; the last measured one after that; and its inputs. A
    binary one is 1 only where that is `possible`."""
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
    """Draws the next step, and gives the last measured value after it and that value's inputs."""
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


class LastStepInputs:
    """Picks what the joint head reads from the streams at the last step, or at every step."""

    def __init__(self, columns: Columns, on: torch.device) -> None:
        self.levels = torch.tensor(first_inputs(columns.outcomes), dtype=torch.int64, device=on)
        self.firsts = torch.tensor(first_inputs(columns.covariates), dtype=torch.int64, device=on)
        self.remembered = torch.tensor(columns.remembered, dtype=torch.int64, device=on)

    @staticmethod
    def count(columns: Columns) -> int:
        treatments = sum(t.width for t in columns.treatments)
        return 2 * treatments + len(columns.outcomes) + len(columns.remembered) + 1

    def context(self, phi: Tensor, streams: tuple[Tensor, ...]) -> Tensor:
        """Gives what the chain's first link sees."""
        return torch.cat([phi, streams[0], streams[-1].index_select(-1, self.remembered)], -1)

    def regressors(self, planned: Tensor, streams: tuple[Tensor, ...]) -> Tensor:
        """Gives the planned treatments, the step's values, and a 1."""
        levels = streams[1].index_select(-1, self.levels)
        seen = decompressed(streams[-1].index_select(-1, self.remembered))
        x = torch.cat([planned, streams[0], levels, seen], -1).clamp(-FARTHEST, FARTHEST)
        return F.pad(x, (0, 1), value=1.0)


class LinearTerm:
    """Regresses each outcome's target, then each covariate's change, on the last step. `weights`
    has a row for each of those, which is 0 for a column that has no linear term."""

    def __init__(self, last_step: LastStepInputs, weights: Tensor) -> None:
        self.last_step = last_step
        self.weights = weights
        self._outcomes = len(last_step.levels)
        seen = last_step.remembered
        own = torch.searchsorted(seen, last_step.firsts) - len(seen) - 1
        self._own = weights[self._outcomes :, own].diagonal()  # each covariate's, on itself

    @staticmethod
    def shape(columns: Columns) -> tuple[int, int]:
        return len(columns.outcomes) + len(columns.covariates), LastStepInputs.count(columns)

    def inputs(self, planned: Tensor, streams: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Gives the regressors, and the last value of each covariate."""
        last = decompressed(streams[-1].index_select(-1, self.last_step.firsts))
        return self.last_step.regressors(planned, streams), last

    def __call__(self, planned: Tensor, streams: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Gives what to add to the outcome head's results, and the covariates' anchors."""
        x, last = self.inputs(planned, streams)
        outcomes, changes = (x @ self.weights.T).tensor_split([self._outcomes], -1)
        # Without this, a spike would fade by no more than the cap allows in each step.
        changes = changes + self._own * (last - last.clamp(-FARTHEST, FARTHEST))
        return outcomes, KNEE * ((last + changes) / KNEE).asinh()


@dataclass(frozen=True, eq=False)
class LogisticTerm:
    """Adds to the outcomes' logits. `weights` has a row for each outcome, 0 for a number."""

    last_step: LastStepInputs
    weights: Tensor

    @staticmethod
    def shape(columns: Columns) -> tuple[int, int]:
        static = sum(feature.width for feature in columns.static)
        return len(columns.outcomes), LastStepInputs.count(columns) + static

    def inputs(self, planned: Tensor, streams: tuple[Tensor, ...], static: Tensor) -> Tensor:
        """Gives the regressors. `static` is [units, width]; the others may have steps too."""
        x = self.last_step.regressors(planned, streams)
        static = static if x.ndim == 2 else static[:, None].expand(-1, x.shape[1], -1)
        return torch.cat([x, static], -1)

    def __call__(self, planned: Tensor, streams: tuple[Tensor, ...], static: Tensor) -> Tensor:
        """Gives what to add to the outcome head's results."""
        return F.linear(self.inputs(planned, streams, static), self.weights)


@dataclass(frozen=True, eq=False)
class JointHead:
    columns: Columns
    chain: Chain
    weights: Tensor  # the chain's, flat
    last_step: LastStepInputs
    linear: LinearTerm | None
    logistic: LogisticTerm | None

    def anchors(
        self, means: Tensor, planned: Tensor, streams: tuple[Tensor, ...], static: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Adds the terms to the outcome head's means, and gives the covariates' anchors too."""
        if self.logistic:
            means = means + self.logistic(planned, streams, static)
        if not self.linear:
            return means, streams[-1].index_select(-1, self.last_step.firsts)
        added, anchors = self.linear(planned, streams)
        return means + added, anchors
