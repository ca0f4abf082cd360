"""The baselines' interface, and the encoder and decoder that three of them share."""

from typing import Any

import torch
from torch import Tensor, nn

from bench.accuracy.baselines.data import Padded, at
from ctfast.data.table.schema import Schema
from ctfast.engine.nn.encodings import decode
from ctfast.engine.nn.heads import group_loss

_ORIGINS = 8  # of each unit in a batch, on which the decoder trains


def head(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ELU(), nn.Linear(hidden, outputs))


class Baseline(nn.Module):
    def __init__(self, schema: Schema, hidden: int, horizon: int) -> None:
        super().__init__()
        self.schema, self.sizes, self.horizon = schema, schema.config(), horizon
        self.history_width = sum(self.sizes.widths) + self.sizes.static
        self.future_width = self.history_width - self.sizes.covariates
        self.dropout = nn.Dropout(0.1)

    def prepare(self, training: Padded, updates: int) -> None:
        """Before training."""

    def calibrate(self, validation: Padded) -> None:
        """Before rollouts."""

    def loss(self, batch: Padded, progress: float) -> Tensor:
        raise NotImplementedError

    def roll_out(self, batch: Padded, origins: Tensor, plans: Tensor) -> Tensor:
        """[units, queries] and [units, queries, horizon, width] give the outcomes likewise."""
        raise NotImplementedError

    def decoded(self, prediction: Tensor, level: Tensor) -> tuple[Tensor, ...]:
        """The next outcomes and their inputs, for any leading axes."""
        flat = decode(self.schema.outcomes, prediction.flatten(0, -2), level.flatten(0, -2))
        return tuple(x.unflatten(0, level.shape[:-1]) for x in flat)


class EncoderDecoder(Baseline):
    """The encoder predicts one step, and the decoder goes on from it without covariates.

    The two are trained together, the decoder on the recorded outcomes.
    """

    def __init__(self, schema: Schema, hidden: int, horizon: int) -> None:
        super().__init__(schema, hidden, horizon)
        inputs = hidden + self.sizes.treatments
        self.heads = nn.ModuleList(head(inputs, hidden, self.sizes.targets) for _ in range(2))
        self.classifiers = nn.ModuleList(
            head(hidden, hidden, sum(self.sizes.treatment_groups)) for _ in range(2)
        )

    def encode(self, batch: Padded) -> Tensor:
        raise NotImplementedError

    def decode(self, memory: Tensor, origins: Tensor, x: Tensor, carry: Any) -> tuple[Tensor, Any]:
        """One step, from [units, queries, width]. `carry` is None at first."""
        raise NotImplementedError

    def step_loss(
        self, part: int, phi: Tensor, batch: Padded, steps: Tensor, progress: float
    ) -> tuple[Tensor, Tensor | float]:
        """Each step's outcome loss, and the mean balancing loss. `part` 1 is the decoder."""
        raise NotImplementedError

    def predicted(self, part: int, phi: Tensor, treatments: Tensor) -> Tensor:
        return self.heads[part](torch.cat([phi, treatments], -1))

    def squared_error(self, part: int, phi: Tensor, batch: Padded, steps: Tensor) -> Tensor:
        prediction = self.predicted(part, phi, at(batch.treatments, steps))
        return (prediction - at(batch.targets, steps)).square().sum(-1)

    def treatment_loss(self, logits: Tensor, batch: Padded, steps: Tensor | None) -> Tensor:
        """Against the treatments at those steps, or else against the uniform distribution."""
        scored = torch.ones(logits.shape[:-1], dtype=torch.bool)
        labels = None
        if steps is not None:
            labels, scored = at(batch.labels, steps), at(batch.scored, steps)
        groups = self.sizes.treatment_groups
        return group_loss(logits, groups, labels, scored) / (scored.numel() * len(groups))

    def loss(self, batch: Padded, progress: float) -> Tensor:
        memory, (units, count) = self.dropout(self.encode(batch)), batch.scored.shape
        origins = torch.randint(count - 1, (units, _ORIGINS))
        later = origins[..., None] + torch.arange(1, self.horizon)
        inputs = at(torch.cat([batch.before, batch.outcomes, batch.static], -1), later)
        carry, futures = None, []
        for x in inputs.unbind(2):
            phi, carry = self.decode(memory, origins, x, carry)
            futures.append(phi)
        parts = (
            (memory, torch.arange(count).expand(units, -1)),
            (self.dropout(torch.stack(futures, 2)), later),
        )
        total = memory.new_zeros(())
        for part, (phi, steps) in enumerate(parts):
            errors, balance = self.step_loss(part, phi, batch, steps, progress)
            total = total + (errors * at(batch.scored, steps)).mean() + balance
        return total

    def roll_out(self, batch: Padded, origins: Tensor, plans: Tensor) -> Tensor:
        memory, static, carry = self.encode(batch), at(batch.static, origins), None
        phi, level, levels = at(memory, origins), at(batch.levels, origins), []
        for step, treatment in enumerate(plans.unbind(2)):
            level, inputs = self.decoded(self.predicted(min(step, 1), phi, treatment), level)
            levels.append(level)
            if step + 1 < plans.shape[2]:
                x = torch.cat([treatment, inputs, static], -1)
                phi, carry = self.decode(memory, origins, x, carry)
        return torch.stack(levels, 2)
