"""Defines the Causal Transformer's trunk in plain PyTorch, equation by equation."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.engine.nn.config import Config

Drop = Callable[[Tensor, int], Tensor]  # (x, site)
Recalled = tuple[Tensor, Tensor, Tensor]  # keys and values to attend to, and which are hidden
Recall = Callable[[int, int, int, Tensor, Tensor], Recalled]  # (layer, reader, source, k, v)


def attend(
    q: Tensor, k: Tensor, v: Tensor, tables: list[Tensor], hidden: Tensor, drop: Drop, site: int
) -> Tensor:
    """Attends over [batch, heads, steps, e]. `tables` are RK and RV, [batch or 1, i, j, e]."""
    scores = (q @ k.mT + torch.einsum("bhie,bije->bhij", q, tables[0])) / math.sqrt(q.shape[-1])
    p = drop(scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1), site)
    out = p @ v + torch.einsum("bhij,bije->bhie", p, tables[1])
    return out.masked_fill(hidden.all(-1, keepdim=True), 0)  # a query with no key


def outside_context(distance: Tensor, context: int | None) -> Tensor:
    return distance < 0 if context is None else (distance < 0) | (distance >= context)


@dataclass(frozen=True)
class Trunk:
    """Computes one pass through the trunk. Activations are [batch, steps, hidden]."""

    config: Config
    weights: dict[str, Tensor]
    tables: list[Tensor]
    recall: Recall
    drop: Drop

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def norm(self, name: str, x: Tensor) -> Tensor:
        weight = self.weights[f"{name}.norm.weight"]
        bias = self.weights[f"{name}.norm.bias"]
        return weight * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6) + bias

    def reads(self, layer: int, a: int, b: int, u: Tensor, m: Tensor) -> Tensor:
        """Stream a, as u, attends to stream b, as m."""
        name = f"blocks.{layer}.{self.config.streams[a]}.reads_{self.config.streams[b]}"
        k = self.linear(f"{name}.key", m)
        v = self.linear(f"{name}.value", m)
        k, v, hidden = self.recall(layer, a, b, k, v)
        q = self.linear(f"{name}.query", u)
        q, k, v = (x.unflatten(-1, (self.config.heads, -1)).transpose(1, 2) for x in (q, k, v))
        site = self.config.dropout_site(layer, a, b)
        out = attend(q, k, v, self.tables, hidden, self.drop, site)
        return self.norm(name, u + out.transpose(1, 2).flatten(2))

    def block(self, layer: int, a: int, x: list[Tensor], static: Tensor) -> Tensor:
        """Gives stream a's output, from all the streams' inputs."""
        u = self.reads(layer, a, a, x[a], x[a])
        w = static + sum(self.reads(layer, a, b, u, x[b]) for b in range(len(x)) if b != a)
        name = f"blocks.{layer}.{self.config.streams[a]}.feed_forward"
        site = self.config.dropout_site(layer, a, len(x))
        wide = self.drop(F.relu(self.linear(f"{name}.up", w)), site)
        return self.norm(name, w + self.drop(self.linear(f"{name}.down", wide), site + 1))

    def phi(self, values: list[Tensor], static: Tensor, has_covariates: Tensor) -> Tensor:
        names = self.config.streams
        x = [self.linear(f"embed.{name}", v) for name, v in zip(names, values, strict=True)]
        static = self.linear("embed.static", static)[:, None]
        for layer in range(self.config.layers):
            x = [self.block(layer, a, x, static) for a in range(len(x))]
        mean = (x[0] + x[1]) / 2
        if len(x) == 3:
            mean = torch.where(has_covariates[..., None], (x[0] + x[1] + x[2]) / 3, mean)
        mean = self.drop(mean, self.config.dropout_site(self.config.layers, 0, 0))
        return F.elu(self.linear("representation", mean))
