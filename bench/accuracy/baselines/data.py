"""Tables as dense tensors, read and split exactly as `fit` does it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ctfast.data.table.learning import read_training_table
from ctfast.data.table.panel import Panel
from ctfast.data.table.roles import read_roles
from ctfast.data.table.schema import Histories, Schema
from ctfast.engine.train.settings import Settings


@dataclass(frozen=True)
class Padded:
    """Each tensor is [units, steps, width]. Past its last row a unit repeats it."""

    before: Tensor  # A(t - 1)
    outcomes: Tensor
    covariates: Tensor
    static: Tensor
    levels: Tensor  # the outcomes in their own units
    treatments: Tensor  # A(t)
    labels: Tensor
    targets: Tensor
    scored: Tensor  # [units, steps]: whether another row follows

    @staticmethod
    def of(schema: Schema, records: Panel) -> "Padded":
        histories = Histories.of(schema, records)
        series = histories.encoded
        targets, t = histories.targets(), np.arange(series.lengths.max())
        now, ahead = (
            series.starts[:, None] + np.minimum(t + k, series.lengths[:, None] - 1) for k in (0, 1)
        )
        before, outcomes, *covariates = series.streams
        arrays = (
            before[now],
            outcomes[now],
            (covariates[0] if covariates else before[:, :0])[now],
            series.static[:, None].repeat(len(t), 1),
            series.levels[now],
            before[ahead],
            np.nan_to_num(targets.labels)[now],
            np.nan_to_num(targets.outcomes)[now],
            ahead > now,
        )
        return Padded(*map(torch.from_numpy, arrays))

    def __len__(self) -> int:
        return len(self.scored)

    def __getitem__(self, units: Any) -> "Padded":
        return Padded(*(x[units] for x in vars(self).values()))

    def history(self) -> Tensor:
        return torch.cat([self.before, self.outcomes, self.covariates, self.static], -1)


def at(x: Tensor, steps: Tensor) -> Tensor:
    """x[unit, steps[unit, ...]], where a step past the end counts as the last."""
    units = torch.arange(len(x)).view(-1, *[1] * (steps.ndim - 1))
    return x[units, steps.clamp(max=x.shape[1] - 1)]


def split(
    table: pd.DataFrame, roles: dict[str, Any], encoding: str, seed: int
) -> tuple[Schema, Padded, Padded]:
    """The schema, and the units for training and for validation. Outcomes must have no gaps."""
    settings = Settings.of({}, {"encoding": encoding, "validation": 0.1, "seed": seed})
    data = read_training_table(table, read_roles(**roles), settings, clock=None, weights=None)
    panel = Padded.of(data.schema, data.panel)
    return data.schema, panel[data.kept > 0], panel[data.kept == 0]
