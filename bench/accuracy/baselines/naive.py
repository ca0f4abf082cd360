"""A naive regression for each horizon: on the origin's row, and on the treatments that followed."""

from typing import Any

import numpy as np
import pandas as pd

from bench.accuracy.task import Predictor, Questions, Task


def _state(table: pd.DataFrame, roles: dict[str, Any]) -> np.ndarray:
    return np.column_stack([np.ones(len(table)), table[roles["outcomes"] + roles["covariates"]]])


def coefficients(table: pd.DataFrame, roles: dict[str, Any], horizon: int) -> list[np.ndarray]:
    """For each horizon, [inputs, outcomes]. The treatments come last, step by step."""
    units, x, found = table.groupby(roles["unit"]), _state(table, roles), []
    for step in range(horizon):
        x = np.column_stack([x, units[roles["treatments"]].shift(-step)])
        y = units[roles["outcomes"]].shift(-step - 1).to_numpy()
        followed = ~np.isnan(y[:, 0])
        found.append(np.linalg.lstsq(x[followed], y[followed])[0])
    return found


def naive_predictor(task: Task) -> Predictor:
    def predict(questions: Questions) -> np.ndarray:
        (units, origins, plans, horizon, _), roles = questions.plans.shape, task.roles
        rows = task.test[task.test[roles["time"]] < origins]
        state = _state(rows, roles)
        x = np.zeros((units, origins, plans, state.shape[1]))
        x[rows[roles["unit"]], rows[roles["time"]]] = state[:, None]
        x = np.concatenate([x, questions.plans.reshape(units, origins, plans, -1)], -1)
        weights = coefficients(task.training, roles, horizon)
        return np.stack([x[..., : len(w)] @ w for w in weights], 3)

    return predict
