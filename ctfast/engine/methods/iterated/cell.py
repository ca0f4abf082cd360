"""Says what the plan head's cell may learn, what it is before any data, and what it decays to.

Its recurrence cannot explode. Each state fades at a fixed rate below 1, and the states and hidden
units lie in stages, of which each reads only earlier ones. So training has no loop to tighten.
The hidden layer's weights are stored as "plan.bend".
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ctfast.engine.methods.protocol import Constants
from ctfast.engine.nn.columns import Columns
from ctfast.engine.nn.memory import Memory
from ctfast.engine.nn.plan_head import PlanHead, Sizes, forms_of, linear_part, plan_part

_SLOWEST = 16  # steps: the longest time constant of a state; shorter units get shorter ones
_DOSE_WEIGHT = 3.0  # well into the curve of ELU
_STATE_GAIN = 3.0
_PHI_DECAY = 1.0  # each update shrinks a weight by this much, times the learning rate
_HIDDEN_DECAY = 0.03
_SCARCE_HIDDEN_DECAY = 0.1
# On long units the cell should find what a step adds from the linear model's state, which holds at
# every depth. What it starts with is of use to the first few alone.
_LONG_START = 0.04
_LONG_DOSE = 0.2
_LONG_HIDDEN_DECAY = 0.01


@dataclass(frozen=True)
class Parametrisation:
    """The cell's weights are `fixed + scales * learned`. Before format version 6 a plan head had no
    linear model, and every weight was free."""

    columns: Columns
    memory: Memory
    sizes: Sizes

    @cached_property
    def fixed_and_scales(self) -> tuple[Tensor, Tensor]:
        part = plan_part(self.sizes)
        fixed = torch.zeros(part.size)
        scales = torch.ones(part.size)
        if not self.sizes.linear:
            return fixed, scales
        width = self.sizes.width
        counts = [width // 4, 3 * width // 8, 3 * width // 8]
        states = torch.arange(3).repeat_interleave(torch.tensor(counts))  # the stage of each
        hidden_stages = torch.arange(1, 3).repeat_interleave(width // 2)
        slowest = min(2 + self.memory.slowest / 8, _SLOWEST)
        fading = torch.cat([slowest ** -torch.linspace(0, 1, count) for count in counts])
        part.views(fixed)["plan.step.weight"][:, :width] = torch.diag(1 - fading)
        named = part.views(scales)
        on_state = named["plan.bend.weight"][:, self.sizes.linear :][:, :width]
        on_state[:] = hidden_stages[:, None] > states
        named["plan.step.weight"][:, :width] = states[:, None] > states
        named["plan.step.weight"][:, -width:] = states[:, None] >= hidden_stages
        named["plan.step.weight"] *= fading[:, None]
        named["plan.step.bias"] *= fading
        if self.memory.is_long:
            named["plan.start.weight"] *= _LONG_START
            named["plan.bend.weight"][:, self._doses] *= _LONG_DOSE
        if curves := self.sizes.treatments - self.memory.treatments:  # for the linear model alone
            named["plan.bend.weight"][:, -curves:] = 0
            named["plan.step.weight"][:, -width - curves : -width] = 0
        return fixed, scales

    def head(self, learned: Tensor, constants: Constants) -> PlanHead:
        """Builds the plan head on the device of the learned weights, differentiably in them."""
        fixed, scales = (x.to(learned) for x in self.fixed_and_scales)
        part = linear_part(self.sizes)
        linear = part.flatten(constants) if constants else torch.zeros(part.size)
        forms = forms_of(self.columns.outcomes, constants.get("persistence"))
        return PlanHead(self.sizes, fixed + scales * learned, linear.to(learned), forms.to(learned))

    @property
    def _doses(self) -> list[int]:
        """Lists the hidden layer's inputs that are doses."""
        return [self.sizes.linear + self.sizes.width + k for k in self.memory.dosed]

    def initial(self, generator: torch.Generator) -> Tensor:
        """Draws first weights with which the answers are the linear model's. Treatments and states
        get large ones in the hidden layer, so that an effect can curve and vary."""
        part = plan_part(self.sizes)
        flat = part.initial(generator)
        named = part.views(flat)
        named["plan.read.weight"].zero_()
        named["plan.read.bias"].zero_()
        hidden = named["plan.bend.weight"]
        hidden[:, : self.sizes.linear] *= _STATE_GAIN
        treatments = hidden[:, self.sizes.linear + self.sizes.width :][:, : self.memory.treatments]
        bound = self.memory.treatments**-0.5
        treatments.uniform_(-bound, bound, generator=generator)
        hidden[:, self._doses] *= _DOSE_WEIGHT
        return flat

    def decays(self, scarce: bool) -> Tensor:
        """Gives each weight's decay. Only the paths through Φ and the hidden layer decay, so what
        the records say little about gets a linear effect. They are `scarce` for a treatment that is
        too rare for the linear model, and for an outcome that is only 0 or 1."""
        part = plan_part(self.sizes)
        flat = torch.zeros(part.size)
        named = part.views(flat)
        named["plan.start.weight"][:, : self.sizes.phi] = _PHI_DECAY
        hidden = _SCARCE_HIDDEN_DECAY if scarce else _HIDDEN_DECAY
        if self.memory.is_long:
            hidden = _LONG_HIDDEN_DECAY
        named["plan.bend.weight"][:] = hidden
        named["plan.bend.weight"][:, self._doses] = 0
        named["plan.step.weight"][:, -self.sizes.width :] = hidden
        return flat
