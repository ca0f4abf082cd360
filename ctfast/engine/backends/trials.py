"""Makes the first-use trials of attention alone and of the trunk alone, on random tensors."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ctfast.engine.backends.first_use import Attempt, Results, Rough, Trial
from ctfast.engine.backends.interface import Dropout, Mask
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.config import FAR_FROM, Config, layout_of

_RATE = 0.1  # of dropout; any other compiles to the same kernels
_FARTHEST = 40  # a longer band compiles to the same kernels


def trial_steps(steps: int, context: int | None) -> int:
    """Gives a length that launches the same kernels as sequences of that many steps."""
    return 2 * FAR_FROM if min(steps, context or steps) > FAR_FROM else 70


def _dropout(rate: float, attempt: Attempt) -> Dropout | None:
    return Dropout(rate, torch.tensor([attempt.seed, 2], device=attempt.device)) if rate else None


def _with_gradients(name: str, result: Tensor, leaves: list[Tensor], backward: bool) -> Results:
    found = {name: [result.detach()]}
    if backward:
        direction = torch.arange(result.numel()).sin().view(result.shape).to(result)
        found[f"the gradients of {name}"] = list(torch.autograd.grad(result, leaves, direction))
    return found


class AttentionUse(NamedTuple):
    """Holds what decides the kernels of a call of attention."""

    dtype: torch.dtype
    width: int
    distances: int
    steps: int  # from `trial_steps`
    has_starts: bool
    rate: float
    backward: bool

    def compute(self, attempt: Attempt) -> Results:
        generator = torch.Generator().manual_seed(attempt.seed)
        drawn = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
        steps = self.steps
        qkv = drawn(3, 2, 1, steps, self.width).to(self.dtype)
        if attempt.backend.name != "triton":
            qkv = qkv.float()
        tables = drawn(2, self.distances, self.width)
        q, k, v, tables = leaves = [x.to(attempt.device).requires_grad_() for x in (*qkv, tables)]
        counts = [[steps, steps // 4], [steps, steps // 7], [0, 5]]
        queries, keys, starts = (torch.tensor(x, device=attempt.device) for x in counts)
        dropout = _dropout(self.rate, attempt)
        mask = Mask(queries, keys, None, starts if self.has_starts else None, dropout)
        out = attempt.backend.attention(q, k, v, tables, mask)
        return _with_gradients("attention", out, leaves, self.backward)


def attention_trial(inputs: tuple[Tensor, ...], mask: Mask, backward: bool) -> Trial:
    q, k, _, tables = inputs[:4]
    sizes = q.shape[3], min(tables.shape[1], _FARTHEST), trial_steps(k.shape[2], mask.context)
    rate = _RATE if mask.dropout else 0
    use = AttentionUse(q.dtype, *sizes, mask.starts is not None, rate, backward)
    return Trial(use, use.compute, q.dtype)


def trunk_trial(
    config: Config, streams: Streams, dropout: Dropout | None, dtype: torch.dtype, backward: bool
) -> Trial:
    steps = trial_steps(streams.values[0].shape[1], config.context)
    rate = _RATE if dropout else 0

    def compute(attempt: Attempt) -> Results:
        generator = torch.Generator().manual_seed(attempt.seed)
        drawn = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
        part = layout_of(config).trunk
        trunk = part.initial(generator).to(attempt.device).requires_grad_()
        values = tuple(drawn(2, steps, width).to(attempt.device) for width in config.widths)
        rest = drawn(2, config.static), torch.tensor([steps, 9]), torch.tensor([steps, 4])
        inputs = Streams(values, *(x.to(attempt.device) for x in rest))
        phi = attempt.backend.represent(config, trunk, inputs, _dropout(rate, attempt))
        found = _with_gradients("the trunk", phi, [trunk], backward)
        for name in list(found)[1:]:
            found[name] = Rough(part.views(found[name][0]).values())
        return found

    return Trial((config, steps, bool(rate), backward), compute, dtype)
