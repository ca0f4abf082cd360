"""The paper's rollout: each predicted outcome is fed back as if it had been seen."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.backends.definitions import mean_step
from ctfast.backends.engine import Engine, Tips
from ctfast.backends.seam import Rollout, Start
from ctfast.methods.protocol import Answers, Encoded, Sampling
from ctfast.nn.columns import Columns
from ctfast.nn.config import Config
from ctfast.nn.encodings import decode
from ctfast.nn.heads import Head
from ctfast.nn.rules import Courses
from ctfast.nn.series import Streams, at_last
from ctfast.prefill import Snapshot


@dataclass(frozen=True)
class MeanFutures:
    """Futures of means. See protocol.Futures."""

    columns: Columns
    tips: Tips
    level: Tensor  # the latest outcomes

    def _inputs(self, treatments: np.ndarray) -> Tensor:
        return self.tips.engine.tensor(self.columns.treatment_inputs(treatments))

    def select(self, index: np.ndarray) -> "MeanFutures":
        return MeanFutures(self.columns, self.tips.select(index), self.level[index])

    def expected(self, index: np.ndarray, treatments: np.ndarray) -> np.ndarray:
        prediction = self.tips.engine.predict(self.tips.phi[index], self._inputs(treatments))
        level, _ = decode(self.columns.outcomes, prediction, self.level[index])
        return level.cpu().numpy()

    def after(self, treatments: np.ndarray) -> "MeanFutures":
        inputs = self._inputs(treatments)
        return MeanFutures(
            self.columns, *mean_step(self.tips, self.columns.outcomes, self.level, inputs)
        )


@dataclass(frozen=True)
class MeanPredictor:
    """See protocol.Predictor."""

    columns: Columns
    engine: Engine

    def futures(
        self, start: Start, snapshot: Snapshot, room: int, sampling: Sampling
    ) -> MeanFutures:
        level = self.engine.tensor(snapshot.matrix(self.columns.outcome_names))
        return MeanFutures(self.columns, Tips.at(self.engine, start, room), level)

    def follow(
        self, start: Start, snapshot: Snapshot, courses: Courses, sampling: Sampling
    ) -> Answers:
        engine = self.engine
        level = snapshot.matrix(self.columns.outcome_names)
        plans = self.columns.treatment_inputs(courses.values)
        rollout = Rollout(start, level, plans, self.columns.outcomes)
        means = engine.backend.roll_out(engine.config, engine.trunk, engine.outcome_head, rollout)
        return Answers(means)


def recomputed(columns: Columns, config: Config, question: Encoded, outcome_head: Tensor) -> Tensor:
    """The same rollout without a cache, so that it has gradients. See Method.expected."""
    represent, streams, levels, plans = question
    units, count, horizon, _ = plans.shape

    def for_each_plan(x: Tensor) -> Tensor:
        return x[:, None].expand(units, count, *x.shape[1:]).flatten(0, 1)

    values = [for_each_plan(F.pad(x, (0, 0, 0, horizon))) for x in streams.values]
    static, splits, level = map(for_each_plan, (streams.static, streams.lengths, levels))
    head = Head.of(outcome_head, config.representation + config.treatments, config.head_hidden)
    steps = torch.arange(values[0].shape[1], device=plans.device)
    answers = []
    for ahead, treatments in enumerate(plans.flatten(0, 1).unbind(1)):
        lengths = splits + ahead
        phi = at_last(represent(Streams(tuple(values), static, lengths, splits)), lengths)
        level, inputs = decode(columns.outcomes, head(phi, treatments).double(), level)
        answers.append(level)
        is_next = (steps == lengths[:, None])[..., None]
        values[0] = torch.where(is_next, treatments[:, None], values[0])
        values[1] = torch.where(is_next, inputs[:, None], values[1])
    return torch.stack(answers, 1).unflatten(0, (units, count))
