"""What the plan head is before any data, and what it falls back on where the records are few."""

import torch
from torch import Tensor

from ctfast.nn.config import Config
from ctfast.nn.plan_head import plan_part, state_width
from ctfast.table.schema import Schema

_MEMORY = 0.7  # the share of its state that an untrained cell keeps at a step
_DOSE_WEIGHT = 3.0  # well into the bend of ELU
_PHI_DECAY = 1.0  # each update shrinks a weight by this much, times the learning rate
_BEND_DECAY = 0.1


def _doses(schema: Schema) -> Tensor:
    """Which of the treatment inputs are doses."""
    return torch.tensor([not x.levels for x in schema.treatments for _ in range(x.width)])


def initial_weights(schema: Schema, config: Config, generator: torch.Generator) -> Tensor:
    """Doses start with large weights in the bend, so that a response can curve."""
    width = state_width(config)
    part = plan_part(config)
    flat = part.initial(generator)
    named = part.views(flat)
    named["plan.step.weight"] *= 1 - _MEMORY
    named["plan.step.weight"][:, :width] += _MEMORY * torch.eye(width)
    named["plan.read.bias"] += torch.tensor([y.usual for y in schema.outcomes])
    doses = _doses(schema)
    bound = _DOSE_WEIGHT / len(schema.treatments) ** 0.5
    large = torch.empty(width, int(doses.sum())).uniform_(-bound, bound, generator=generator)
    named["plan.bend.weight"][:, width:][:, doses] = large
    return flat


def decays(schema: Schema, config: Config) -> Tensor:
    """For each weight. The paths through Φ and the bend decay, and the linear ones do not. So what
    the records say little about, such as a rare treatment, gets a linear model's effect."""
    width = state_width(config)
    part = plan_part(config)
    flat = torch.zeros(part.size)
    named = part.views(flat)
    named["plan.start.weight"][:, : config.representation] = _PHI_DECAY
    named["plan.bend.weight"][:] = _BEND_DECAY
    named["plan.bend.weight"][:, width:][:, _doses(schema)] = 0
    named["plan.step.weight"][:, -width:] = _BEND_DECAY
    return flat
