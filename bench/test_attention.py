"""The public attention function, forward and backward, at the long shape's heads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import ctfast
from bench.peers import Peer
from bench.timing import Race
from ctfast.backends.seam import Dropout, Mask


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
            q, k, v, torch.stack(tables), Mask(counts, counts, None), Dropout(0.1, counts)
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
