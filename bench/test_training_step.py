"""One training step: both parts, with Adam and the moving averages."""

from typing import Any

import pytest
import torch

from bench.shapes import SHAPES, new_trainer, random_batch, train_step
from bench.timing import Race
from ctfast.backends.cpu import Cpu
from ctfast.backends.reference import Reference


@pytest.mark.parametrize("name", ["tumour", "icu"])
def test_training_step(benchmark: Any, races: list[Race], name: str) -> None:
    shape, batch = SHAPES[name], random_batch(SHAPES[name])
    ours, hashed = new_trainer(shape, Cpu()), new_trainer(shape, Reference())
    losses = [
        torch.stack([train_step(trainer, batch) for _ in range(3)]) for trainer in (ours, hashed)
    ]
    race = Race(f"step, {name}", float((losses[0] - losses[1]).abs().max()))
    assert race.difference < 1e-4

    eager = new_trainer(shape, Reference(torch_dropout=True))
    race.run(
        benchmark,
        lambda: train_step(ours, batch),
        {"reference": lambda: train_step(eager, batch)},
        rounds=7,
        repeats=5,
    )
    races.append(race)
    assert race.ratio("reference") >= 8
