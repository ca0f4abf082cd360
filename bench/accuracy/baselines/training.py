"""Trains a baseline, scores it on the validation units, and asks it a task's questions."""

import copy
import math

import numpy as np
import torch

from bench.accuracy.baselines.base import Baseline
from bench.accuracy.baselines.data import Padded, at, split
from bench.accuracy.baselines.edct import Edct
from bench.accuracy.baselines.gnet import GNet
from bench.accuracy.baselines.recurrent import Crn, Rmsn
from bench.accuracy.task import Predictor, Questions, Task

METHODS: dict[str, type[Baseline]] = {"RMSN": Rmsn, "CRN": Crn, "G-Net": GNet, "EDCT": Edct}
_BATCH, _CHECKS = 64, 6
_CHUNK = 8  # units in a rollout, which then stays in cache


@torch.no_grad()
def validation_error(model: Baseline, panel: Padded, spread: torch.Tensor) -> float:
    """At the longest horizon, under the treatments given, in the outcomes' own spread."""
    model.eval().calibrate(panel)
    squares = []
    for units in torch.arange(len(panel)).split(10 * _CHUNK):
        batch = panel[units]
        origins = torch.arange(panel.scored.shape[1] - model.horizon).expand(len(batch), -1)
        plans = at(batch.treatments, origins[..., None] + torch.arange(model.horizon))
        last, ends = model.roll_out(batch, origins, plans)[:, :, -1], origins + model.horizon
        squares.append(((last - at(batch.levels, ends)) / spread)[at(batch.scored, ends - 1)] ** 2)
    return float(torch.cat(squares).mean().sqrt())


def train(
    task: Task, method: str, *, encoding: str, hidden: int, rate: float, updates: int, seed: int
) -> tuple[Baseline, float]:
    """Adam with a cosine schedule. Returns the best of a few checks, and its validation error."""
    torch.manual_seed(seed)
    schema, training, validation = split(task.training, task.roles, encoding, seed)
    model = METHODS[method](schema, hidden, max(q.plans.shape[3] for q in task.questions.values()))
    model.prepare(training, updates)
    adam = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, updates)
    spread, best, lowest = training.levels[training.scored].std(0), model, math.inf
    for update in range(1, updates + 1):
        adam.zero_grad()
        batch = training[torch.randint(len(training), (_BATCH,))]
        model.train().loss(batch, update / updates).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        schedule.step()
        due = update % (updates // _CHECKS) == 0
        if due and (error := validation_error(model, validation, spread)) < lowest:
            best, lowest = copy.deepcopy(model), error
    return best, lowest


def predictor(model: Baseline, task: Task) -> Predictor:
    panel = Padded.of(model.schema, model.schema.read(task.test))
    codes = []  # for each treatment, from the task's numbers to the schema's
    for treatment in model.schema.treatments:
        values = getattr(task.training[treatment.name].dtype, "categories", (0, 1))
        codes.append(np.array([treatment.levels.index(str(value)) for value in values]))

    @torch.no_grad()
    def predict(questions: Questions) -> np.ndarray:
        answers = np.empty(questions.truth.shape)
        _, count, plans, horizon, _ = questions.truth.shape
        origins = torch.arange(count).repeat_interleave(plans)
        for first in range(0, len(panel), _CHUNK):
            units = slice(first, first + _CHUNK)
            given = [code[questions.plans[units, ..., k]] for k, code in enumerate(codes)]
            inputs = torch.from_numpy(model.schema.treatment_inputs(np.stack(given, -1))).flatten(
                1, 2
            )
            levels = model.roll_out(panel[units], origins.expand(len(inputs), -1), inputs)
            answers[units] = levels.view(len(inputs), count, plans, horizon, -1)
        return answers

    return predict
