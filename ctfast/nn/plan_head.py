"""The plan head in plain PyTorch: a recurrent cell that starts from Φ and the step's own inputs,
takes a planned treatment at each step, and reads out the outcomes.

Its results are measured from the origin, in the frame that an outcome's encoding has there.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.nn.config import Config
from ctfast.nn.encodings import Change, Outcome, Relative
from ctfast.nn.layout import Part, linear_shapes

# Far past any real value. They keep a rollout finite at any horizon, even if the cell is unstable.
STATE_BOUND = 1e3
RESULT_BOUND = 1e6


def state_width(config: Config) -> int:
    """Of the cell's state, and of its bend. At 64, its weights still fit a GPU's registers."""
    return 32 if config.hidden <= 32 else 64


@lru_cache(maxsize=64)
def plan_part(config: Config) -> Part:
    """The layout of its weights. csrc/head_checks.h cuts them in the same order."""
    width = state_width(config)
    summary = config.representation + sum(config.widths) + config.static
    shapes = linear_shapes(["plan.start"], width, summary)
    shapes |= linear_shapes(["plan.bend"], width, width + config.treatments)
    shapes |= linear_shapes(["plan.step"], width, 2 * width + config.treatments)
    return Part(shapes | linear_shapes(["plan.read"], config.targets, width))


class Form(NamedTuple):
    """How the head treats one outcome. result = keep * before + (1 + growth * before) * reading."""

    keep: float  # 1 if readings are changes, which add up
    growth: float  # above 0 if they are shares of the level, which compound
    logit: float  # 1 if the result is a logit
    final: float  # 1 if the outcome ends a unit, so that later steps count only those without it


def _form(outcome: Outcome) -> Form:
    """Shares compound only above 0. Below it a rise would shrink the next step, not enlarge it."""
    encoding = outcome.encoding
    growth = 0.0
    if isinstance(encoding, Relative) and outcome.nonnegative:
        growth = encoding.usual_change
    return Form(isinstance(encoding, Change), growth, encoding.logits, outcome.final)


def forms_of(outcomes: tuple[Outcome, ...]) -> Tensor:
    """[outcomes, 4]: each one's Form."""
    return torch.tensor([_form(outcome) for outcome in outcomes], dtype=torch.float32)


@dataclass(frozen=True)
class PlanHead:
    weights: Tensor  # flat, as `plan_part` lays them out
    forms: Tensor


@dataclass(frozen=True)
class Cell:
    """A plan head, cut into its maps. All work on the last axis."""

    maps: dict[str, Tensor]
    forms: Tensor

    @staticmethod
    def of(config: Config, head: PlanHead) -> "Cell":
        return Cell(plan_part(config).views(head.weights), head.forms)

    def linear(self, name: str, *inputs: Tensor) -> Tensor:
        weight = self.maps[f"plan.{name}.weight"]
        return F.linear(torch.cat(inputs, -1), weight, self.maps[f"plan.{name}.bias"])

    def start(self, phi: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The state and the results at the origin."""
        results = phi.new_zeros(*phi.shape[:-1], len(self.forms))
        return self.linear("start", phi, values), results

    def step(self, state: Tensor, results: Tensor, treatments: Tensor) -> tuple[Tensor, Tensor]:
        """Both, one step on."""
        bend = F.elu(self.linear("bend", state, treatments))
        state = self.linear("step", state, treatments, bend).clamp(-STATE_BOUND, STATE_BOUND)
        keep, growth, _, _ = self.forms.T
        results = keep * results + (1 + growth * results) * self.linear("read", state)
        return state, results.clamp(-RESULT_BOUND, RESULT_BOUND)

    def unroll(self, phi: Tensor, values: Tensor, plans: Tensor) -> Tensor:
        """From [..., steps, treatments] to the results, [..., steps, outcomes]."""
        state, results = self.start(phi, values)
        each = []
        for treatments in plans.unbind(-2):
            state, results = self.step(state, results, treatments)
            each.append(results)
        return torch.stack(each, -2)
