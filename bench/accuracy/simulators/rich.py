"""A system that takes many rows to learn: a random network moves an outcome and four covariates."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

ROLES: dict[str, Any] = {
    "unit": "id",
    "time": "t",
    "treatments": "a",
    "outcomes": "y",
    "covariates": ["x1", "x2", "x3", "x4"],
}
STEPS = 50
_COLUMNS = ["y", *ROLES["covariates"]]
_BENDS = 64
_NOISE = 0.3
_FILE_UNITS = 20_000


class Rich:
    """The next state depends on the last two and on the treatment, which follows two covariates."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng([seed, 0])
        self._seed = seed
        self._into = rng.normal(0, 0.6, (2 * len(_COLUMNS) + 2, _BENDS)).astype(np.float32)
        self._out = rng.normal(0, 0.8 / _BENDS**0.5, (_BENDS, len(_COLUMNS))).astype(np.float32)

    def _mean(self, state: np.ndarray, before: np.ndarray, a: np.ndarray) -> np.ndarray:
        inputs = np.column_stack([state, before, 2 * a - 1, np.ones(len(a))]).astype(np.float32)
        return 0.4 * state + np.tanh(inputs @ self._into) @ self._out

    def table(self, first: int, units: int) -> pd.DataFrame:
        """Gives some units from the number `first` on, with the rows in the order of time."""
        rng = np.random.default_rng([self._seed, 1, first])
        state = before = rng.normal(size=(units, len(_COLUMNS)))
        steps = []
        for t in range(STEPS):
            a = (rng.logistic(size=units) < state[:, 1] - state[:, 2]).astype(np.int64)
            keys = {"id": first + np.arange(units), "t": t, "a": a}
            steps.append(pd.DataFrame(keys | dict(zip(_COLUMNS, state.T, strict=True))))
            state, before = self._mean(state, before, a) + rng.normal(0, _NOISE, state.shape), state
        return pd.concat(steps, ignore_index=True)

    def write(self, folder: Path, rows: int) -> Path:
        """Writes a folder of Parquet files, in which every unit's rows lie in two."""
        folder.mkdir()
        units = rows // STEPS
        for first in range(0, units, _FILE_UNITS):
            table = self.table(first, min(_FILE_UNITS, units - first))
            for k, (_, half) in enumerate(table.groupby(table["t"] % 2)):
                half.to_parquet(
                    folder / f"{k}-{first:09}.parquet", index=False, use_dictionary=False
                )
        return folder

    def truth(self, table: pd.DataFrame, a: int, horizon: int, draws: int = 1000) -> np.ndarray:
        """Gives the mean outcomes after the last rows under one treatment, [units, steps]."""
        rng = np.random.default_rng([self._seed, 2])
        state, before = (
            table.loc[table["t"] == STEPS - k, _COLUMNS].to_numpy().repeat(draws, 0) for k in (1, 2)
        )
        means = []
        for _ in range(horizon):
            mean = self._mean(state, before, np.full(len(state), a))
            means.append(mean[:, 0].reshape(-1, draws).mean(1))
            state, before = mean + rng.normal(0, _NOISE, mean.shape), state
        return np.stack(means, 1)
