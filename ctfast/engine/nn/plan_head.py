"""Defines the plan head in plain PyTorch. A fixed linear model follows the plan, and a recurrent
cell adds what that leaves. Both start from the origin, and take a planned treatment at each step.

Its results are measured from the origin, in the frame that an outcome's encoding has there.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.engine.nn.config import Config, Part, linear_shapes
from ctfast.engine.nn.encodings import Change, Outcome, Relative
from ctfast.engine.nn.memory import Memory

# Far past any real value. They keep a rollout finite at any horizon, whatever the weights.
STATE_BOUND = 1e3
RESULT_BOUND = 1e6


class Sizes(NamedTuple):
    """Holds the sizes of a plan head."""

    phi: int
    inputs: int  # a step's own; with the fading sums after them, they are its `values`
    sums: int
    treatments: int  # with the doses' curves
    outcomes: int
    width: int  # of the cell's state, and of its hidden layer
    linear: int  # the linear model's states

    @staticmethod
    def of(config: Config, memory: Memory) -> "Sizes":
        inputs = sum(config.widths) + config.static
        wide = config.hidden > 32 or (config.memory is not None and config.targets > 8)
        width = 64 if wide else 32  # at 64, the weights still fit a GPU's registers
        needed = inputs + memory.width + config.targets
        linear = 0 if config.memory is None else min(needed, 16 + 8 * config.targets, width)
        sizes = inputs, memory.width, memory.plan_width, config.targets, width, linear
        return Sizes(config.representation, *sizes)


def plan_part(sizes: Sizes) -> Part:
    """Lays out the cell's weights. csrc/head_checks.h cuts them in the same order."""
    width = sizes.width
    shapes = linear_shapes(["plan.start"], width, sizes.phi + sizes.inputs)
    shapes |= linear_shapes(["plan.bend"], width, sizes.linear + width + sizes.treatments)
    shapes |= linear_shapes(["plan.step"], width, 2 * width + sizes.treatments)
    return Part(shapes | linear_shapes(["plan.read"], sizes.outcomes, width))


def linear_part(sizes: Sizes) -> Part:
    """Lays out the linear model's weights. Its step gives the readings, then the next state."""
    shapes = linear_shapes(["linear.start"], sizes.linear, sizes.inputs + sizes.sums)
    outputs = sizes.outcomes + sizes.linear
    return Part(shapes | linear_shapes(["linear.step"], outputs, sizes.linear + sizes.treatments))


class Form(NamedTuple):
    """Says how the head treats one outcome:

    addition = persistence * the addition before + what is read from the cell
    reading = the linear model's reading + addition - keep * the addition before
    result = keep * the result before + (1 + growth * the result before) * reading
    """

    keep: float  # 1 if readings are changes, which add up
    growth: float  # not 0 if they are shares of the level, which compound
    logit: float  # 1 if the result is a logit
    final: float  # 1 if the outcome ends a unit, so that later steps count only those without it
    persistence: float  # the share of a shock to the outcome that is left a step later


def _form(outcome: Outcome) -> Form:
    """Gives an outcome's Form. Its changes compound only if the sign of its level is known."""
    encoding = outcome.encoding
    growth = 0.0
    if isinstance(encoding, Relative):
        growth = (outcome.nonnegative - outcome.negative) * encoding.usual_change
    keep = isinstance(encoding, Change)
    return Form(keep, growth, encoding.logits, outcome.final, persistence=keep)


def forms_of(outcomes: tuple[Outcome, ...], persistence: Tensor | None) -> Tensor:
    """Stacks the Forms as [outcomes, 5]. Without a persistence, what is read counts as it is."""
    forms = torch.tensor(list(map(_form, outcomes)), dtype=torch.float32)
    if persistence is not None:
        forms[:, -1] = persistence
    return forms


@dataclass(frozen=True, eq=False)
class PlanHead:
    sizes: Sizes
    weights: Tensor  # flat, as `plan_part` lays them out
    linear: Tensor  # flat, as `linear_part` does
    forms: Tensor


class CellState(NamedTuple):
    """Holds all that a future carries from one step to the next."""

    linear: Tensor
    state: Tensor
    additions: Tensor
    results: Tensor


@dataclass(frozen=True)
class Cell:
    """Holds a plan head, cut into its linear maps, which all work on the last axis."""

    sizes: Sizes
    maps: dict[str, Tensor]
    forms: Tensor

    @staticmethod
    def of(head: PlanHead) -> "Cell":
        maps = plan_part(head.sizes).views(head.weights)
        return Cell(head.sizes, maps | linear_part(head.sizes).views(head.linear), head.forms)

    def apply(self, name: str, *inputs: Tensor) -> Tensor:
        weight = self.maps[f"{name}.weight"]
        return F.linear(torch.cat(inputs, -1), weight, self.maps[f"{name}.bias"])

    def start(self, phi: Tensor, values: Tensor) -> CellState:
        """Gives the state at the origin."""
        nothing = phi.new_zeros(*phi.shape[:-1], self.sizes.outcomes)
        state = self.apply("plan.start", phi, values[..., : self.sizes.inputs])
        return CellState(self.apply("linear.start", values), state, nothing, nothing)

    def step(self, now: CellState, treatments: Tensor) -> CellState:
        """Gives the state one step on."""
        keep, growth, _, _, persistence = self.forms.T
        stepped = self.apply("linear.step", now.linear, treatments)
        linear = stepped[..., self.sizes.outcomes :].clamp(-STATE_BOUND, STATE_BOUND)
        hidden = F.elu(self.apply("plan.bend", now.linear, now.state, treatments))
        state = self.apply("plan.step", now.state, treatments, hidden)
        state = state.clamp(-STATE_BOUND, STATE_BOUND)
        additions = persistence * now.additions + self.apply("plan.read", state)
        readings = stepped[..., : self.sizes.outcomes] + (additions - keep * now.additions)
        results = keep * now.results + (1 + growth * now.results) * readings
        return CellState(linear, state, additions, results.clamp(-RESULT_BOUND, RESULT_BOUND))


def unroll(head: PlanHead, phi: Tensor, values: Tensor, plans: Tensor) -> Tensor:
    """Runs the head over [..., steps, treatments] plans, and gives [..., steps, outcomes]."""
    cell = Cell.of(head)
    now = cell.start(phi, values)
    each = []
    for treatments in plans.unbind(-2):
        now = cell.step(now, treatments)
        each.append(now.results)
    return torch.stack(each, -2)
