"""A step's own inputs, as the plan head starts from them."""

import torch
from torch import Tensor

from ctfast.nn.config import Config
from ctfast.nn.encodings import Array, library_of
from ctfast.nn.features import BEND
from ctfast.nn.series import Streams

_FARTHEST = 6.0  # of a covariate, in standard deviations; a wild value pulls no harder


def straighten(config: Config, inputs: Array) -> Array:
    """Undoes the covariates' compression in place, since it would bend a straight line.

    `inputs` are [..., width], in the order of Series.inputs.
    """
    first = config.treatments + config.outcomes
    columns = slice(first, first + config.covariates)
    expanded = BEND * library_of(inputs).sinh(inputs[..., columns] / BEND)
    inputs[..., columns] = expanded.clip(-_FARTHEST, _FARTHEST)
    return inputs


def values_of(config: Config, streams: Streams) -> Tensor:
    """Those of a batch, straightened: [batch, steps, width]."""
    static = streams.static[:, None].expand(-1, streams.values[0].shape[1], -1)
    return straighten(config, torch.cat([*streams.values, static], -1))
