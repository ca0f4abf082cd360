"""The public attention function, forward and backward, at the long shape's heads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ctfast
from bench.flops import attention_flops, share_of_peak
from bench.peers import Peer
from bench.timing import Race, largest_difference
from ctfast.engine.backends.interface import Dropout, Mask


def test_attention(benchmark: Any, races: list[Race], compiler: str | None) -> None:
    torch.manual_seed(0)
    inputs = [
        torch.randn(shape, requires_grad=True) for shape in [(2, 4, 1024, 16)] * 3 + [(31, 16)] * 2
    ]
    grad, counts = torch.randn(2, 4, 1024, 16), torch.full((2,), 1024)

    def both_ways(attend: Callable[..., Tensor]) -> list[Tensor]:
        out = attend(*inputs)
        return [out.detach(), *torch.autograd.grad(out, inputs, grad)]

    def reference(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
        return peer.attention(
            q, k, v, torch.stack(tables), Mask(counts, counts, None, dropout=Dropout(0.1, counts))
        )

    peer, fused = Peer(), partial(ctfast.attention, dropout=0.1, seed=0)
    pairs = zip(both_ways(fused), both_ways(partial(fused, backend="reference")), strict=True)
    race = Race(
        "attention, long",
        float(torch.stack([(a - b).abs().max() / b.abs().max() for a, b in pairs]).max()),
        tolerance=1e-4,
    )
    peers: dict[str, Callable[..., Tensor]] = {"reference": reference}
    if compiler:
        peers["compiled"] = torch.compile(reference, backend=compiler, fullgraph=True)
    jobs: dict[str, Any] = {name: partial(both_ways, attend) for name, attend in peers.items()}
    race.run(benchmark, lambda: both_ways(fused), jobs, rounds=7, repeats=5)
    races.append(race)


def test_far_attention(benchmark: Any, races: list[Race]) -> None:
    """Beside PyTorch's own on 16,384 steps. That has no tables, and so is a bound: ours are 0."""
    torch.manual_seed(0)
    inputs = [torch.randn(2, 4, 16_384, 16, requires_grad=True) for _ in range(3)]
    tables = torch.zeros(2, 31, 16)
    grad = torch.randn_like(inputs[0])

    def ours() -> Tensor:
        return torch.cat(torch.autograd.grad(ctfast.attention(*inputs, *tables), inputs, grad))

    def theirs() -> Tensor:
        q, k, v = inputs
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return torch.cat(torch.autograd.grad(out, inputs, grad))

    race = Race("attention, 2 × 16,384", largest_difference(ours(), theirs()), tolerance=1e-4)
    race.run(benchmark, ours, {"PyTorch's": theirs}, rounds=3, repeats=1, warm=False)
    race.notes.append(share_of_peak(3 * 2 * attention_flops(16_384, 16_384, 64), race.median))
    races.append(race)
