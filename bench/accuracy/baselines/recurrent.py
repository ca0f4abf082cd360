"""CRN (Bica et al. 2020) and RMSN (Lim et al. 2018): LSTM encoders and decoders."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.accuracy.baselines.base import EncoderDecoder
from bench.accuracy.baselines.data import Padded, at
from ctfast.data.table.schema import Schema
from ctfast.engine.train.settings import alpha_ramp


class _Recurrent(EncoderDecoder):
    def __init__(self, schema: Schema, hidden: int, horizon: int) -> None:
        super().__init__(schema, hidden, horizon)
        self.encoder = nn.LSTM(self.history_width, hidden, batch_first=True)
        self.adapter = nn.Linear(hidden, 2 * hidden)
        self.decoder = nn.LSTMCell(self.future_width, hidden)

    def encode(self, batch: Padded) -> Tensor:
        return self.encoder(batch.history())[0]

    def decode(self, memory: Tensor, origins: Tensor, x: Tensor, carry: Any) -> tuple[Tensor, Any]:
        carry = carry or self.adapter(at(memory, origins)).flatten(0, 1).chunk(2, -1)
        carry = self.decoder(x.flatten(0, 1), carry)
        return carry[0].unflatten(0, x.shape[:2]), carry


class Crn(_Recurrent):
    """Balanced by gradient reversal."""

    def step_loss(
        self, part: int, phi: Tensor, batch: Padded, steps: Tensor, progress: float
    ) -> tuple[Tensor, Tensor | float]:
        alpha = 0.01 * alpha_ramp(progress, 1)
        reversed_phi = (1 + alpha) * phi.detach() - alpha * phi
        balance = self.treatment_loss(self.classifiers[part](reversed_phi), batch, steps)
        return self.squared_error(part, phi, batch, steps), balance


class _Propensity(nn.Module):
    def __init__(self, inputs: int, groups: tuple[int, ...]) -> None:
        super().__init__()
        self.groups = groups
        self.lstm, self.out = nn.LSTM(inputs, 16, batch_first=True), nn.Linear(16, sum(groups))

    def forward(self, x: Tensor, batch: Padded) -> Tensor:
        """The log probability of the treatments given at each scored step."""
        total = x.new_zeros(())
        logits = self.out(self.lstm(x)[0]).split(self.groups, -1)
        for z, label in zip(logits, batch.labels.long().unbind(-1), strict=True):
            z = F.pad(z, (1, 0)) if z.shape[-1] == 1 else z
            total = total + z.log_softmax(-1).gather(-1, label[..., None])[..., 0]
        return total * batch.scored


class Rmsn(_Recurrent):
    """Each loss is weighted by the stabilised inverse propensity of the treatments up to it."""

    def __init__(self, schema: Schema, hidden: int, horizon: int) -> None:
        super().__init__(schema, hidden, horizon)
        self.numerator = _Propensity(self.sizes.treatments, self.sizes.treatment_groups)
        self.denominator = _Propensity(self.history_width, self.sizes.treatment_groups)

    def _log_chances(self, batch: Padded) -> Tensor:
        chances = self.numerator(batch.before, batch), self.denominator(batch.history(), batch)
        return torch.stack(chances)

    @torch.no_grad()
    def _weights(self, batch: Padded, origins: Tensor) -> Tensor:
        """[units, origins, horizon], before clipping."""
        numerator, denominator = self._log_chances(batch)
        steps = origins[..., None] + torch.arange(self.horizon)
        return at(numerator - denominator, steps).cumsum(-1).exp()

    def prepare(self, training: Padded, updates: int) -> None:
        adam = torch.optim.Adam(
            [*self.numerator.parameters(), *self.denominator.parameters()], 0.01
        )
        for _ in range(updates // 5):
            adam.zero_grad()
            (-self._log_chances(training[torch.randint(len(training), (64,))]).mean()).backward()
            adam.step()
        sample = training[:2000]
        origins = torch.arange(sample.scored.shape[1]).expand(len(sample), -1)
        weights = self._weights(sample, origins)[sample.scored]
        self.low, self.high = weights.quantile(torch.tensor([0.01, 0.99]), 0)
        self.mean = weights.clamp(self.low, self.high).mean(0)

    def step_loss(
        self, part: int, phi: Tensor, batch: Padded, steps: Tensor, progress: float
    ) -> tuple[Tensor, Tensor | float]:
        weights = self._weights(batch, steps[..., 0] - 1 if part else steps)
        weights = weights.clamp(self.low, self.high) / self.mean
        errors = self.squared_error(part, phi, batch, steps)
        return errors * (weights[..., 1:] if part else weights[..., 0]), 0.0
