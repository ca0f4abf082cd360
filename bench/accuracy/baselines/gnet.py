"""G-Net (Li et al. 2021): an LSTM of the next outcomes and covariates, with sampled residuals."""

import torch
from torch import Tensor, nn

from bench.accuracy.baselines.base import Baseline, head
from bench.accuracy.baselines.data import Padded, at
from ctfast.data.table.schema import Schema

_DRAWS = 8  # half of them mirror the others, which steadies their mean


class GNet(Baseline):
    def __init__(self, schema: Schema, hidden: int, horizon: int) -> None:
        super().__init__(schema, hidden, horizon)
        self.lstm = nn.LSTM(self.history_width, hidden, batch_first=True)
        self.parts = [self.sizes.targets, self.sizes.covariates]
        self.head = head(hidden + self.sizes.treatments, hidden, sum(self.parts))

    def _errors(self, batch: Padded) -> Tensor:
        phi = self.dropout(self.lstm(batch.history())[0])
        following = torch.cat([batch.targets, batch.covariates.roll(-1, 1)], -1)
        return following - self.head(torch.cat([phi, batch.treatments], -1))

    def loss(self, batch: Padded, progress: float) -> Tensor:
        errors = (self._errors(batch).square() * batch.scored[..., None]).split(self.parts, -1)
        return torch.stack([x.mean() for x in errors if x.numel()]).sum()

    def calibrate(self, validation: Padded) -> None:
        self.residuals = self._errors(validation)[validation.scored]

    def _step(self, x: Tensor, state: list[Tensor]) -> list[Tensor]:
        flat = tuple(z.flatten(0, -2)[None] for z in state)
        return [z.view(state[0].shape) for z in self.lstm(x.flatten(0, -2)[:, None], flat)[1]]

    def roll_out(self, batch: Padded, origins: Tensor, plans: Tensor) -> Tensor:
        states = [[torch.zeros(len(batch), self.lstm.hidden_size)] * 2]
        for x in batch.history().unbind(1):
            states.append(self._step(x, states[-1]))
        steps = origins[..., None].expand(-1, -1, _DRAWS)
        state = [at(torch.stack(z, 1), steps) for z in zip(*states[1:], strict=True)]
        level, static, means = at(batch.levels, steps), at(batch.static, steps), []
        for treatment in plans[:, :, None].expand(-1, -1, _DRAWS, -1, -1).unbind(3):
            mean = self.head(torch.cat([state[0], treatment], -1))
            means.append(self.decoded(mean[..., : self.parts[0]], level)[0].mean(2))
            if len(means) < plans.shape[2]:
                drawn = torch.randint(len(self.residuals), (*origins.shape, _DRAWS // 2))
                noise = torch.cat([self.residuals[drawn], -self.residuals[drawn]], 2)
                outcomes, covariates = (mean + noise).split(self.parts, -1)
                level, inputs = self.decoded(outcomes, level)
                state = self._step(torch.cat([treatment, inputs, covariates, static], -1), state)
        return torch.stack(means, 2)
