"""The benchmark shapes, and seeded random weights and batches for them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.engine.backends.interface import Backend, Optimiser
from ctfast.engine.methods.paper import Balancer
from ctfast.engine.methods.step import Trainer
from ctfast.engine.nn.batches import Batch, Streams, Targets
from ctfast.engine.nn.config import Config, layout_of


@dataclass(frozen=True)
class Shape:
    batch: int  # before doubling
    steps: int
    config: Config
    dropout: float


def _config(
    widths: tuple[int, ...],
    groups: tuple[int, ...],
    hidden: int,
    heads: int,
    layers: int,
    distance: int,
) -> Config:
    return Config(
        treatments=widths[0],
        outcomes=widths[1],
        covariates=sum(widths[2:]),
        static=1,
        targets=1,
        treatment_groups=groups,
        hidden=hidden,
        heads=heads,
        layers=layers,
        max_distance=distance,
        representation=hidden,
        head_hidden=24,
    )


SHAPES = {
    "tumour": Shape(128, 59, _config((4, 1), (4,), 16, 2, 1, 15), 0.1),
    "icu": Shape(64, 47, _config((2, 1, 25), (1, 1), 24, 3, 2, 30), 0.2),
    "long": Shape(2, 1024, _config((4, 1), (4,), 64, 4, 1, 30), 0.1),
    "gpu-long": Shape(16, 4096, _config((2, 1, 25), (1, 1), 256, 4, 2, 30), 0.1),
}


def random_batch(shape: Shape, device: str = "cpu", seed: int = 0) -> Batch:
    """Full-length sequences. With covariates they come twice, once with a random split."""
    torch.manual_seed(seed)
    config, size = shape.config, (shape.batch, shape.steps)
    labels = [torch.randint(max(classes, 2), size) for classes in config.treatment_groups]
    columns = [
        F.one_hot(x, n) if n > 1 else x[..., None]
        for x, n in zip(labels, config.treatment_groups, strict=True)
    ]
    treatments, outcomes = (
        torch.cat(columns, -1).float(),
        torch.randn(shape.batch, shape.steps + 1, 1),
    )
    lengths = torch.full((shape.batch,), shape.steps)
    splits = [lengths, torch.randint(1, shape.steps + 1, (shape.batch,))][: len(config.widths) - 1]

    def placed(x: Tensor) -> Tensor:
        return torch.cat([x] * len(splits)).to(device)

    values = [
        F.pad(treatments, (0, 0, 1, -1)),
        outcomes[:, :-1],
        torch.randn(*size, config.covariates),
    ]
    streams = Streams(
        tuple(map(placed, values[: len(config.widths)])),
        placed(torch.randn(shape.batch, 1)),
        placed(lengths),
        torch.cat(splits).to(device),
    )
    targets = Targets(placed(torch.stack(labels, -1).float()), placed(outcomes[:, 1:]))
    return Batch(streams, placed(treatments), placed(torch.ones(size, dtype=torch.bool)), targets)


def new_trainer(
    shape: Shape, backend: Backend, device: str = "cpu", kind: Any = Trainer, **options: Any
) -> Trainer:
    """Of the paper's method."""
    layout = layout_of(shape.config)
    generator = torch.Generator().manual_seed(0)
    parts = layout.backbone, layout.classifier
    optimisers = (Optimiser.of(part.initial(generator).to(device)) for part in parts)
    learner = Balancer((0,) * shape.config.targets)
    return kind(shape.config, backend, learner, *optimisers, dropout=shape.dropout, **options)


def train_step(trainer: Trainer, batch: Batch) -> Tensor:
    return trainer.step(batch, learning_rate=1e-3, alpha=0.01, mean_steps=batch.scored.numel())
