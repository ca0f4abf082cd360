"""The default method's training step, as `fit` takes it on a table."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from bench.flops import forward_flops, regression_flops
from bench.tables import roles_of
from ctfast.data.table.learning import read_training_table
from ctfast.data.table.roles import read_roles
from ctfast.engine.backends.interface import Backend
from ctfast.engine.methods.iterated.objective import PlanHeadLearner
from ctfast.engine.train.job import Job
from ctfast.engine.train.settings import Settings


class Step(NamedTuple):
    take: Callable[[], Tensor]  # gives the losses
    shape: list[int]  # of its batch
    flops: int  # of the trunk and the plan head


def default_step(table: pd.DataFrame, backend: Backend, device: str, **options: Any) -> Step:
    """Of a `random_table`, on the first batch of its first epoch."""
    roles = read_roles(**roles_of(table))
    data = read_training_table(table, roles, Settings.of({}, options), None, None)
    settings = Settings.of({}, options, data.histories)
    job = Job.of(settings, data.histories, data.kept, backend, torch.device(device))
    trainer = job.begin().trainer
    batch = next(iter(job.training))
    steps = int(batch.scored.sum())
    learner = trainer.learner
    assert isinstance(learner, PlanHeadLearner)
    sizes = learner.unlearned.sizes
    near = regression_flops(sizes, steps, learner.near)
    far = regression_flops(sizes, steps * learner.far_rows, learner.depth)
    return Step(
        lambda: trainer.step(batch, learning_rate=1e-3, alpha=0, mean_steps=steps),
        list(batch.scored.shape),
        round(3 * forward_flops(trainer.config, batch.streams) + near + far),
    )
