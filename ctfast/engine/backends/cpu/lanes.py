"""Moves the tensors of attention alone to the layout of the C++ kernels, and back."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ctfast.engine.backends.interface import Cache, Mask


@dataclass(frozen=True)
class Lanes:
    """Lays a call of attention out as the kernel takes it: [batch, heads, width, stride], with each
    query at its own step, and 0 wherever there is no query or key."""

    mask: Mask
    q: Tensor
    k: Tensor

    @cached_property
    def _asked(self) -> tuple[Tensor, Tensor, Tensor]:
        """Gives each real query's sequence, row and step."""
        real = torch.arange(self.q.shape[2]) < self.mask.queries[:, None]
        sequence, row = real.nonzero(as_tuple=True)
        return sequence, row, self.starts[sequence] + row

    @cached_property
    def starts(self) -> Tensor:
        return torch.zeros_like(self.mask.keys) if self.mask.starts is None else self.mask.starts

    def zeros(self, *before: int) -> Tensor:
        stride = Cache.capacity(self.k.shape[2]) | 16  # odd in cache lines, so rows do not collide
        return self.q.new_zeros(*before, stride)

    def put(self, lanes: Tensor, by_query: Tensor) -> Tensor:
        sequence, row, step = self._asked
        lanes[sequence, ..., step] = by_query[sequence, :, row]
        return lanes

    def by_query(self, lanes: Tensor) -> Tensor:
        sequence, row, step = self._asked
        found = lanes.new_zeros(self.q.shape[: lanes.ndim])
        found[sequence, :, row] = lanes[sequence, ..., step]
        return found

    def _grouped(self, lanes: Tensor) -> Tensor:
        """Views the steps of [batch, key's head, group, steps, width]."""
        heads, steps = self.k.shape[1:3]
        return lanes[..., :steps].mT.unflatten(1, (heads, self.q.shape[1] // max(heads, 1)))

    def by_key(self, lanes: Tensor) -> Tensor:
        return self._grouped(lanes).sum(2).contiguous()

    def inputs(self, v: Tensor) -> Tensor:
        """Stacks q, k, v and room for the result."""
        lanes = self.zeros(4, *self.q.shape[:2], self.q.shape[3])
        self.put(lanes[0], self.q)
        present = torch.arange(v.shape[2])[:, None] < self.mask.keys[:, None, None, None]
        for target, x in zip(lanes[1:3], (self.k, v), strict=True):
            self._grouped(target).copy_(x.where(present, 0)[:, :, None])
        return lanes
