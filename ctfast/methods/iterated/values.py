"""A step's values, from which the plan head starts: its own inputs, and then its fading sums."""

import torch
from torch import Tensor

from ctfast.nn.memory import Memory
from ctfast.nn.series import Streams


def inputs_of(streams: Streams) -> Tensor:
    """[batch, steps, width], in the order of Series.inputs."""
    static = streams.static[:, None].expand(-1, streams.values[0].shape[1], -1)
    return torch.cat([*streams.values, static], -1)


def values_of(memory: Memory, streams: Streams, sums: Tensor) -> Tensor:
    """Those of a batch: [batch, steps, width]."""
    return memory.straighten(torch.cat([inputs_of(streams), sums], -1))
