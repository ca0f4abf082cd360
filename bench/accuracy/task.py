"""A benchmark task: tables, questions with true answers, and their score."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

import ctfast


@dataclass(frozen=True)
class Questions:
    """Plans from every step of every test unit. Units and steps are numbered from 0."""

    plans: np.ndarray  # [units, origins, plans, horizon, treatments], as numbers or level codes
    truth: np.ndarray  # [units, origins, plans, horizon, outcomes]; NaN is not scored

    def errors(self, answers: np.ndarray, first_origin: int = 0) -> np.ndarray:
        """The root mean squared error, [horizon, outcomes]. A missing answer makes it NaN."""
        truth, answers = self.truth[:, first_origin:], answers[:, first_origin:]
        scored = ~np.isnan(truth)
        squares = np.where(scored, answers - truth, 0) ** 2
        return np.sqrt(squares.sum((0, 1, 2)) / scored.sum((0, 1, 2)))


Predictor = Callable[[Questions], np.ndarray]


@dataclass(frozen=True)
class Task:
    roles: dict[str, Any]  # as `fit` takes them
    training: pd.DataFrame  # validation units included
    test: pd.DataFrame
    questions: dict[str, Questions]
    scale: np.ndarray  # per outcome: errors are reported in this unit

    def scores(self, predictor: Predictor) -> dict[str, float]:
        """By "<questions> <horizon>"; with "later", without the origin at step 0."""
        scores: dict[str, float] = {}
        for name, questions in self.questions.items():
            answers = predictor(questions)
            for label, first in ((name, 0), (f"later {name}", 1)):
                errors = np.sqrt(((questions.errors(answers, first) / self.scale) ** 2).mean(1))
                scores |= {f"{label} {k + 1}": float(x) for k, x in enumerate(errors)}
        return scores

    def plan_columns(self, plans: np.ndarray) -> dict[str, Any]:
        """[rows, treatments] in the table's own values."""
        columns = {}
        for name, values in zip(self.roles["treatments"], plans.T, strict=True):
            kind = self.training[name].dtype
            levels = isinstance(kind, pd.CategoricalDtype)
            columns[name] = pd.Categorical.from_codes(values, dtype=kind) if levels else values
        return columns

    def carry_forward(self, questions: Questions) -> np.ndarray:
        last = np.full((*questions.truth.shape[:2], len(self.roles["outcomes"])), np.nan)
        rows = self.test[self.test[self.roles["time"]] < last.shape[1]]
        last[rows[self.roles["unit"]], rows[self.roles["time"]]] = rows[self.roles["outcomes"]]
        return np.broadcast_to(last[:, :, None, None], questions.truth.shape)

    def predictor(self, model: ctfast.Model, **options: Any) -> Predictor:
        """Through the public `predict`, with a plan table."""

        def predict(questions: Questions) -> np.ndarray:
            asked = (~np.isnan(questions.truth)).any((3, 4))
            # In the order of the result: by unit, plan and origin.
            unit, plan, origin = np.nonzero(asked.transpose(0, 2, 1))
            courses, horizon = questions.plans[unit, origin, plan], questions.plans.shape[3]
            keys = {self.roles["unit"]: unit, "plan": plan, "origin": origin}
            table = pd.DataFrame(
                {name: np.repeat(x, horizon) for name, x in keys.items()}
                | {"step": np.tile(np.arange(1, horizon + 1), len(unit))}
                | self.plan_columns(courses.reshape(len(unit) * horizon, -1))
            )
            result = model.predict(self.test, table, horizon, **options)
            answers = np.full(questions.truth.shape, np.nan)
            place = (result[name].to_numpy() for name in (self.roles["unit"], "origin", "plan"))
            answers[*place, result["step"].to_numpy() - 1] = result[self.roles["outcomes"]]
            return answers

        return predict
