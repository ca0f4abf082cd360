"""Systems in which treatment changes a covariate that drives later treatment and the outcome."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

ROLES: dict[str, Any] = {
    "unit": "unit",
    "time": "time",
    "treatments": ["a"],
    "outcomes": ["y"],
    "covariates": ["x"],
}
ORIGIN, HORIZON = 10, 5
PLANS = {"always": {"a": 1}, "never": {"a": 0}}

Policy = Callable[[np.ndarray, np.ndarray], Any]  # (x, y) -> the treatment
Pair = tuple[np.ndarray, np.ndarray]


def _linear(x: np.ndarray, y: np.ndarray, a: np.ndarray, noise: np.ndarray) -> Pair:
    return 0.7 * x - a + 0.7 * noise[0], 0.5 * y + x + 0.8 * a + 0.5 * noise[1]


def _nonlinear(
    x: np.ndarray, y: np.ndarray, a: np.ndarray, noise: np.ndarray, drift: float = 0.5
) -> Pair:
    """The effect depends on the covariate, and so does the size of the noise."""
    spread = 0.3 + 0.2 * np.abs(x)
    return (
        0.6 * x + 0.5 * np.sin(y) + drift - a + 0.7 * noise[0],
        0.5 * y + 2 * np.tanh(x) + a * (0.8 + 0.5 * np.cos(x)) + spread * noise[1],
    )


def _inert(x: np.ndarray, y: np.ndarray, a: np.ndarray, noise: np.ndarray) -> Pair:
    """As confounded as the linear system, but treatment does nothing."""
    return _linear(x, y, 0 * a, noise)


def _saturating(x: np.ndarray, y: np.ndarray, a: np.ndarray, noise: np.ndarray) -> Pair:
    """A dose's direct effect levels off, and grows with the covariate."""
    direct = a / (1 + a) * (1.6 + 0.6 * np.tanh(x))
    return 0.7 * x + 0.5 - a + 0.7 * noise[0], 0.5 * y + x + direct + 0.5 * noise[1]


def _coin(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (rng.random(len(x)) < 1 / (1 + np.exp(-2 * x))).astype(int)


def _dose(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """None on about a fifth of the steps, and seldom above 2."""
    return (0.5 + 0.5 * x + rng.normal(0, 0.5, len(x))).clip(0)


@dataclass(frozen=True)
class System:
    """With `readings`, x is hidden: the covariates are that many noisy readings, each missing half
    of the time. Treatment then follows their last values, so nothing hidden confounds it."""

    step: Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], Pair]
    treat: Callable[[np.ndarray, np.random.Generator], np.ndarray] = _coin
    readings: int = 0

    @property
    def roles(self) -> dict[str, Any]:
        return ROLES | {"covariates": [f"x{k}" for k in range(self.readings)] or ["x"]}

    def table(self, units: int, seed: int, steps: int = 20) -> pd.DataFrame:
        rng, rows = np.random.default_rng(seed), []
        x, y = rng.normal(size=(2, units))
        loadings = np.linspace(-1, 1, self.readings)[:, None]  # the middle ones tell little
        latest = np.zeros((self.readings, units))
        for time in range(steps):
            columns = {"unit": range(units), "time": time, "x": x, "y": y}
            seen = x
            if self.readings:
                read = loadings * x + rng.normal(0, 0.7, latest.shape)
                read[rng.random(read.shape) < 0.5] = np.nan
                columns |= zip(self.roles["covariates"], read, strict=True)
                latest = np.where(np.isnan(read), latest, read)
                seen = (loadings * latest).sum(0) / (loadings**2).sum()
            a = self.treat(seen, rng)
            rows.append(pd.DataFrame(columns | {"a": a}))
            x, y = self.step(x, y, a, rng.normal(size=(2, units)))
        return pd.concat(rows).sort_values(["unit", "time"], ignore_index=True)

    def futures(
        self, rows: pd.DataFrame, policy: Policy, draws: int, seed: int, horizon: int = HORIZON
    ) -> np.ndarray:
        """The outcomes after some rows, [rows, draws, horizon]. One seed shares its noise."""
        rng, outcomes = np.random.default_rng(seed), []
        x, y = (np.repeat(rows[name].to_numpy()[:, None], draws, 1) for name in "xy")
        for _ in range(horizon):
            x, y = self.step(x, y, policy(x, y) + 0 * x, rng.normal(size=(2, *x.shape)))
            outcomes.append(y)
        return np.stack(outcomes, -1)

    def effects(self, rows: pd.DataFrame, horizon: int = HORIZON) -> np.ndarray:
        """Of always against never treating: [rows, horizon]."""
        always = self.futures(rows, lambda x, y: 1, 200, 0, horizon)
        return (always - self.futures(rows, lambda x, y: 0, 200, 0, horizon)).mean(1)

    def effect(self, rows: pd.DataFrame, horizon: int = HORIZON) -> np.ndarray:
        """Their mean."""
        return self.effects(rows, horizon).mean(0)


SYSTEMS = {
    "linear": System(_linear),
    "non-linear": System(_nonlinear),
    # Without the drift, constant treatment takes x to where treatment is almost never given.
    "poor overlap": System(partial(_nonlinear, drift=0)),
    "dose": System(_saturating, _dose),
    "20 covariates": System(_linear, readings=20),
    "inert": System(_inert),
}
