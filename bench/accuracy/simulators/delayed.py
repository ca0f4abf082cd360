"""A few long units, a rare dose, and an effect that builds over many steps.

A dose passes from the gut to the blood, which acts on the outcome. Neither is recorded.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

Plans = dict[str, list[float]]  # the first doses of each; none follows them


class Body(NamedTuple):
    y: np.ndarray
    x: np.ndarray
    gut: np.ndarray
    blood: np.ndarray


def _linear(now: Body) -> tuple[np.ndarray, np.ndarray]:
    return 0.95 * now.y - 0.6 * now.blood + 0.05 * now.x, 0.9 * now.x


def _state_dependent(now: Body) -> tuple[np.ndarray, np.ndarray]:
    """The drug works better where the covariate, which wanders slowly, is high."""
    potency = 0.6 + 0.5 * np.tanh(now.x / 2)
    return 0.95 * now.y - potency * now.blood + 0.02 * now.x, 0.98 * now.x


def _slow_feedback(now: Body) -> tuple[np.ndarray, np.ndarray]:
    """The drug raises the outcome at once, and slowly lowers a covariate that harms while high."""
    harm = 0.25 * np.logaddexp(0, now.x + 2)
    return 0.9 * now.y + 0.3 * now.blood + harm - 0.5, 0.97 * now.x - 0.5 * now.blood


def _lasting(now: Body) -> tuple[np.ndarray, np.ndarray]:
    return 0.9 * now.y - 0.4 * now.blood, 0 * now.x


@dataclass(frozen=True)
class Delayed:
    drift: Callable[[Body], tuple[np.ndarray, np.ndarray]] = _linear  # the means of the next y, x
    retained: float = 0.88  # by the gut and the blood at each step
    logit: tuple[float, float, float] = (-3.6, 0.5, 0.4)  # of a dose: a constant, y's and x's share
    dosed: bool = False  # whether doses vary in size; the gut takes up less and less of a large one
    covariates: tuple[str, ...] = ("x",)
    plans: Plans = field(default_factory=lambda: {"one dose": [1]})
    by_covariate: bool = False  # whether effects are scored apart where x is low and high

    @property
    def roles(self) -> dict[str, Any]:
        names = {"unit": "unit", "time": "time", "treatments": "a", "outcomes": "y"}
        return names | {"covariates": list(self.covariates)}

    def _step(self, now: Body, dose: np.ndarray | float, rng: np.random.Generator) -> Body:
        y, x = self.drift(now)
        noise = rng.normal(size=(2, *y.shape))
        taken = 1.5 * dose / (0.5 + dose) if self.dosed else dose
        gut = self.retained * now.gut + taken
        blood = self.retained * now.blood + (1 - self.retained) * now.gut
        return Body(y + 0.25 * noise[0], x + 0.4 * noise[1], gut, blood)

    def table(self, units: int, steps: int, seed: int) -> pd.DataFrame:
        """With the hidden columns too, from which `effects` starts."""
        rng = np.random.default_rng(seed)
        now = Body(*rng.normal(size=(2, units)), *np.zeros((2, units)))
        constant, of_y, of_x = self.logit
        rows = []
        for _ in range(steps):
            given = rng.logistic(size=units) < constant + of_y * now.y + of_x * now.x
            dose = given * (rng.uniform(0.2, 4, units).round(1) if self.dosed else 1)
            rows.append([dose, *now])
            now = self._step(now, dose, rng)
        columns = dict(zip(("a", *Body._fields), np.transpose(rows, (1, 2, 0)), strict=True))
        columns["unit"], columns["time"] = np.indices((units, steps))
        return pd.DataFrame({name: x.ravel() for name, x in columns.items()})

    def _means(self, origins: pd.DataFrame, course: np.ndarray, draws: int = 200) -> np.ndarray:
        rng = np.random.default_rng(0)  # so that regimes share their noise
        now = Body._make(np.tile(origins[name].to_numpy(), (draws, 1)) for name in Body._fields)
        means = []
        for dose in course:
            now = self._step(now, dose, rng)
            means.append(now.y.mean(0))
        return np.transpose(means)

    def effects(self, origins: pd.DataFrame, course: np.ndarray) -> np.ndarray:
        """Of a course against no dose, from these rows: [rows, steps]."""
        return self._means(origins, course) - self._means(origins, 0 * course)


SYSTEMS = {
    "linear": Delayed(),
    "levelling dose": Delayed(dosed=True, plans={"small": [0.5], "large": [3.5]}),
    "state-dependent": Delayed(_state_dependent, logit=(-3.6, 0.3, 0.2), by_covariate=True),
    "slow feedback": Delayed(_slow_feedback, logit=(-3.0, 0.2, 0.5), by_covariate=True),
    "lasting": Delayed(_lasting, 0.988, (-5.0, 0.3, 0), covariates=()),
}
