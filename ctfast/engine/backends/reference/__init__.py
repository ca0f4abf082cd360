"""Computes everything in plain PyTorch and NumPy, and shares no code with the kernels."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.base.hashing import absorb, keep_mask
from ctfast.engine.backends import definitions
from ctfast.engine.backends.interface import Branches, Cache, Dropout, Mask, Optimiser, Regression
from ctfast.engine.backends.reference.equations import Recalled, Trunk, attend, outside_context
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.config import Config, layout_of
from ctfast.engine.nn.joint import Chain, Examples
from ctfast.engine.nn.plan_head import PlanHead, unroll

_TABLES = "relative_keys", "relative_values"


def _by_pair(tables: list[Tensor], distance: Tensor) -> list[Tensor]:
    """Looks distances up as an embedding, whose backward pass suits many repeats of few rows."""
    rows = distance.clamp(0, len(tables[0]) - 1)
    return [F.embedding(rows, table) for table in tables]


def _only(present: Tensor, x: Tensor) -> Tensor:
    return x.where(present[..., None], 0)


def _cache_axes(config: Config) -> tuple[int, ...]:
    return (config.layers, len(config.widths), len(config.widths), 2, config.hidden)


class Reference:
    name = "reference"

    def __str__(self) -> str:
        return "plain PyTorch"

    def drop(
        self, dropout: Dropout | None, x: Tensor, site: int, starts: Tensor | int = 0
    ) -> Tensor:
        """Applies dropout with the kernels' hashed masks."""
        if dropout is None:
            return x
        shape = x.shape if x.ndim == 4 else x[:, None].shape
        keep = keep_mask(dropout.rate, dropout.counter, site, shape, starts)
        return x * keep.view(x.shape) / (1 - dropout.rate)

    def run(
        self,
        config: Config,
        weights: dict[str, Tensor],
        streams: Streams,
        dropout: Dropout | None,
        memory: Tensor | None = None,
    ) -> Tensor:
        """Gives Φ. With a cache's `memory`, it also writes the keys and values there."""
        t = torch.arange(streams.values[0].shape[1], device=streams.static.device)
        distance = t[:, None] - t
        counts = streams.lengths, streams.lengths, streams.splits
        present = [t < count[:, None] for count in counts]
        too_far = outside_context(distance, config.context)
        hidden = [too_far, too_far]  # causality already hides the steps past a length
        if config.covariates:
            hidden.append(too_far | ~present[2][:, None, None])

        def recall(layer: int, a: int, b: int, k: Tensor, v: Tensor) -> Recalled:
            if memory is not None:
                for part, x in enumerate((k, v)):
                    memory[:, layer, b, a, part, :, : len(t)] = _only(present[b], x).mT
            return k, v, hidden[b]

        tables = _by_pair([weights[name] for name in _TABLES], distance[None])
        net = Trunk(config, weights, tables, recall, partial(self.drop, dropout))
        values = [_only(mask, x) for mask, x in zip(present, streams.values, strict=False)]
        return _only(present[0], net.phi(values, streams.static, present[2]))

    def represent(
        self, config: Config, trunk: Tensor, streams: Streams, dropout: Dropout | None
    ) -> Tensor:
        return self.run(config, layout_of(config).trunk.views(trunk), streams, dropout)

    differentiate = definitions.differentiate
    extend = staticmethod(definitions.extend)
    forecast = definitions.forecast
    roll_out = staticmethod(definitions.roll_out)
    simulate = staticmethod(definitions.simulate)

    def chain_losses(self, chain: Chain, weights: Tensor, rows: Examples) -> tuple[Tensor, Tensor]:
        return chain.losses(weights, rows)

    def prefill(self, config: Config, trunk: Tensor, streams: Streams) -> tuple[Tensor, Cache]:
        batch, steps, _ = streams.values[0].shape
        memory = trunk.new_zeros(batch, *_cache_axes(config), Cache.capacity(steps))
        phi = self.run(config, layout_of(config).trunk.views(trunk), streams, None, memory)
        return phi, Cache(memory.flatten(1, -2), streams.static)

    def decode_step(
        self, config: Config, trunk: Tensor, branches: Branches, inputs: tuple[Tensor, ...]
    ) -> Tensor:
        taken = branches.taken
        seen = branches.seen[:, None]
        split = branches.split[:, None]
        memory = branches.cache.memory.unflatten(1, _cache_axes(config))
        own = branches.own.unflatten(2, _cache_axes(config))
        past = torch.arange(memory.shape[-1], device=trunk.device).expand(len(seen), -1)
        recent = seen + torch.arange(taken + 1, device=trunk.device)
        position = torch.cat([past, recent], 1)
        exists = torch.cat([past < seen, torch.ones_like(recent, dtype=torch.bool)], 1)
        distance = seen + taken - position

        def recall(layer: int, a: int, b: int, k: Tensor, v: Tensor) -> Recalled:
            own[:, taken, layer, b, a] = torch.cat([k, v], 1)
            shared = memory[branches.unit, layer, b, a].permute(0, 3, 1, 2)
            k, v = torch.cat([shared, own[:, : taken + 1, layer, b, a]], 1).unbind(2)
            present = exists & (position < split) if b == 2 else exists
            hidden = ~present | outside_context(distance, config.context)
            return _only(present, k), _only(present, v), hidden[:, None, None]

        has_covariates = split > seen + taken
        values = [x[:, None] for x in inputs]
        if config.covariates:
            given = values[2] if len(inputs) == 3 else trunk.new_zeros(1, 1, config.covariates)
            values[2:] = [_only(has_covariates, given)]
        weights = layout_of(config).trunk.views(trunk)
        tables = _by_pair([weights[name] for name in _TABLES], distance[:, None])
        net = Trunk(config, weights, tables, recall, lambda x, site: x)
        return net.phi(values, branches.cache.static[branches.unit], has_covariates)[:, 0]

    def regress(self, phi: Tensor, regression: Regression, scored: Tensor) -> tuple[Tensor, Tensor]:
        losses, grad = definitions.regress(phi.detach(), regression, scored, unroll)
        return losses, grad

    def unroll(
        self, head: PlanHead, phi: Tensor, values: np.ndarray, plans: np.ndarray
    ) -> np.ndarray:
        inputs = (torch.from_numpy(x).to(phi) for x in (values, plans))
        return unroll(head, phi, *inputs).numpy(force=True)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, tables: Tensor, mask: Mask) -> Tensor:
        rows, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        starts = 0 if mask.starts is None else mask.starts[:, None, None]
        distance = starts + rows[None, :, None] - j
        asked = rows < mask.queries[:, None, None]
        present = j < mask.keys[:, None, None]
        hidden = outside_context(distance[:, None], mask.context) | ~present[:, None]
        pairs = _by_pair(list(tables.to(q.dtype)), distance)
        group = q.shape[1] // max(k.shape[1], 1)
        k, v = (_only(present, x).repeat_interleave(group, 1) for x in (k, v))
        drop = partial(self.drop, mask.dropout, starts=starts)
        return _only(asked, attend(_only(asked, q), k, v, pairs, hidden, drop, site=0))

    def adam_ema(self, optimiser: Optimiser, grad: Tensor, schedule: Tensor) -> None:
        update, rate, decay = schedule
        optimiser.mean.lerp_(grad, 1 - 0.9)
        optimiser.square.lerp_(grad * grad, 1 - 0.999)
        deviation = (optimiser.square / (1 - 0.999**update)).sqrt() + 1e-8
        optimiser.weights.sub_(rate / (1 - 0.9**update) * optimiser.mean / deviation)
        optimiser.average.lerp_(optimiser.weights, (1 - decay).float())

    def bucket(
        self, lengths: np.ndarray, batch_size: int, token_budget: int, seed: int, epoch: int
    ) -> list[np.ndarray]:
        stretch = absorb(0, seed, epoch, 0, np.arange(len(lengths))) >> 8
        order = np.argsort(lengths * ((25 << 24) + stretch), kind="stable")
        batches = []
        while len(order):
            longest = np.maximum.accumulate(lengths[order[:batch_size]])
            padded = longest * np.arange(1, len(longest) + 1)
            size = max(1, np.count_nonzero(padded <= token_budget))
            batches.append(order[:size])
            order = order[size:]
        shuffle = np.argsort(absorb(0, seed, epoch, 1, np.arange(len(batches))), kind="stable")
        return [batches[index] for index in shuffle]

    def pack(
        self, rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray
    ) -> None:
        t = np.arange(out.shape[1])
        inside = t < lengths[:, None]
        out[~inside] = 0
        out[inside] = rows[(starts[:, None] + t)[inside]]

    def release(self) -> None:
        """Does nothing, since this backend holds no working memory."""
