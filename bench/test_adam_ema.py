"""Adam with the moving average, in one pass, against PyTorch's Adam and `_foreach_lerp_`."""

from typing import Any

import pytest
import torch

from bench.shapes import SHAPES
from bench.timing import Race
from ctfast.engine.backends.cpu import Cpu
from ctfast.engine.backends.interface import Optimiser
from ctfast.engine.nn.config import layout_of


@pytest.mark.parametrize("name", ["icu", "gpu-long"])
def test_adam_ema(benchmark: Any, races: list[Race], name: str) -> None:
    part = layout_of(SHAPES[name].config).backbone
    flat, grad = torch.randn(2, part.size, generator=torch.Generator().manual_seed(0))
    weights, averages = ([x.clone() for x in part.views(flat).values()] for _ in range(2))
    for weight, piece in zip(weights, part.views(grad).values(), strict=True):
        weight.grad = piece
    adam, optimiser = torch.optim.Adam(weights, 1e-3, fused=True), Optimiser.of(flat)
    backend, schedule = Cpu(), torch.tensor([1, 1e-3, 0.9], dtype=torch.float64)

    def ours() -> None:
        backend.adam_ema(optimiser, grad, schedule)

    def average() -> None:
        torch._foreach_lerp_(averages, weights, 0.1)

    def both() -> None:
        adam.step()
        average()

    ours()
    both()
    difference = (optimiser.average - torch.cat([x.flatten() for x in averages])).abs().max()
    race = Race(f"Adam and EMA, {name}", float(difference), tolerance=1e-6)
    race.run(
        benchmark,
        ours,
        {"fused Adam and _foreach_lerp_": both, "_foreach_lerp_ alone": average},
        rounds=50,
        repeats=1,
    )
    races.append(race)
