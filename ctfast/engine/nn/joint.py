"""Joins all that G-computation adds to a backbone: the chain, and any terms on the last step.

Φ is normalised, so the network levels off where a plan leads beyond the records, while a linear
term goes on. A logistic term does the same for a 0/1 outcome.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.engine.nn.chain import Chain
from ctfast.engine.nn.columns import FARTHEST, KNEE, Columns, decompressed, first_inputs


class LastStepInputs:
    """Gathers the regressors: the planned treatments, the last step's values, and a 1."""

    def __init__(self, columns: Columns, on: torch.device) -> None:
        self.levels = torch.tensor(first_inputs(columns.outcomes), dtype=torch.int64, device=on)
        self.remembered = torch.tensor(columns.remembered, dtype=torch.int64, device=on)

    @staticmethod
    def count(columns: Columns) -> int:
        treatments = sum(t.width for t in columns.treatments)
        return 2 * treatments + len(columns.outcomes) + len(columns.remembered) + 1

    def __call__(self, planned: Tensor, streams: tuple[Tensor, ...]) -> Tensor:
        levels = streams[1].index_select(-1, self.levels)
        seen = decompressed(streams[-1].index_select(-1, self.remembered))
        x = torch.cat([planned, streams[0], levels, seen], -1).clamp(-FARTHEST, FARTHEST)
        return F.pad(x, (0, 1), value=1.0)


class LinearTerm:
    """Regresses each outcome's target, then each covariate's change, on the last step. `weights`
    has a row for each of those, which is 0 for a column that has no linear term."""

    def __init__(self, columns: Columns, weights: Tensor) -> None:
        on = weights.device
        self.weights = weights
        self.firsts = torch.tensor(first_inputs(columns.covariates), dtype=torch.int64, device=on)
        self._last_step = LastStepInputs(columns, on)
        self._outcomes = len(columns.outcomes)
        seen = self._last_step.remembered
        own = torch.searchsorted(seen, self.firsts) - len(seen) - 1
        self._own = weights[self._outcomes :, own].diagonal()  # each covariate's, on itself

    @staticmethod
    def shape(columns: Columns) -> tuple[int, int]:
        return len(columns.outcomes) + len(columns.covariates), LastStepInputs.count(columns)

    def inputs(self, planned: Tensor, streams: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Gives the regressors, and the last value of each covariate."""
        last = decompressed(streams[-1].index_select(-1, self.firsts))
        return self._last_step(planned, streams), last

    def __call__(self, planned: Tensor, streams: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Gives what to add to the outcome head's results, and the covariates' anchors."""
        x, last = self.inputs(planned, streams)
        outcomes, changes = (x @ self.weights.T).tensor_split([self._outcomes], -1)
        # Without this, a spike would fade by no more than the cap allows in each step.
        changes = changes + self._own * (last - last.clamp(-FARTHEST, FARTHEST))
        return outcomes, KNEE * ((last + changes) / KNEE).asinh()


class LogisticTerm:
    """Adds to the outcomes' logits. `weights` has a row for each outcome, 0 for a number."""

    def __init__(self, columns: Columns, weights: Tensor) -> None:
        self.weights = weights
        self._last_step = LastStepInputs(columns, weights.device)

    @staticmethod
    def shape(columns: Columns) -> tuple[int, int]:
        static = sum(feature.width for feature in columns.static)
        return len(columns.outcomes), LastStepInputs.count(columns) + static

    def inputs(self, planned: Tensor, streams: tuple[Tensor, ...], static: Tensor) -> Tensor:
        """Gives the regressors. `static` is [units, width]; the others may have steps too."""
        x = self._last_step(planned, streams)
        static = static if x.ndim == 2 else static[:, None].expand(-1, x.shape[1], -1)
        return torch.cat([x, static], -1)

    def __call__(self, planned: Tensor, streams: tuple[Tensor, ...], static: Tensor) -> Tensor:
        """Gives what to add to the outcome head's results."""
        return F.linear(self.inputs(planned, streams, static), self.weights)


@dataclass(frozen=True, eq=False)
class JointHead:
    columns: Columns
    chain: Chain
    weights: Tensor  # the chain's, flat
    linear: LinearTerm | None
    logistic: LogisticTerm | None

    def anchors(
        self, means: Tensor, planned: Tensor, streams: tuple[Tensor, ...], static: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Adds the terms to the outcome head's means, and gives the covariates' anchors too."""
        if self.logistic:
            means = means + self.logistic(planned, streams, static)
        if not self.linear:
            firsts = [streams[2][:, k, None] for k in first_inputs(self.columns.covariates)]
            return means, torch.hstack([means[:, :0], *firsts])
        added, anchors = self.linear(planned, streams)
        return means + added, anchors
