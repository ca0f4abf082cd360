"""A cohort with feedback, informative censoring and a competing event, and its true risks.

A row is a period: x is measured and a is given, and then the unit is lost, has the other event, has
the event, or goes on. Treatment raises both hazards at once, and lowers the next x.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

ROLES: dict[str, Any] = {
    "unit": "id",
    "time": "t",
    "treatments": ["a"],
    "covariates": ["x"],
    "static": ["v"],
    "events": ["event", "other"],
    "censored": ["lost"],
    "treatment_timing": "within-row",
}
Policy = Callable[[np.ndarray], Any]  # from x to the treatment
Logit = tuple[float, float, float, float]  # the coefficients of 1, x, a and v


@dataclass(frozen=True)
class Cohort:
    lost: Logit = (-3.2, 0.7, -0.5, 0.0)
    other: Logit = (-4.0, 0.4, 0.3, 0.5)
    event: Logit = (-3.0, 0.9, 0.3, 0.4)
    periods: int = 12

    def _periods(self, units: int, seed: int, policy: Policy | None) -> Iterator[pd.DataFrame]:
        """The rows of each. Under a policy no one is lost."""
        rng = np.random.default_rng(seed)
        x, v = rng.normal(size=(2, units))
        a = np.zeros(units, int)
        stays = np.ones(units, bool)

        def happens(logit: np.ndarray) -> np.ndarray:
            return rng.random(units) < 1 / (1 + np.exp(-logit))

        for t in range(self.periods):
            a = (happens(x + 3 * a - 1.5) if policy is None else policy(x)) + np.zeros(units, int)
            inputs = np.stack([np.ones(units), x, a, v], 1)
            lost = happens(inputs @ self.lost) & (policy is None)
            other = happens(inputs @ self.other) & ~lost
            event = happens(inputs @ self.event) & ~lost & ~other
            rows = pd.DataFrame({"id": np.arange(units), "t": t, "v": v, "x": x, "a": a})
            yield rows.assign(lost=1 * lost, other=1 * other, event=1 * event)[stays]
            stays = stays & ~(lost | other | event)
            x = 0.8 * x - 0.5 * a + 0.2 + 0.6 * rng.normal(size=units)

    def table(self, units: int, seed: int) -> pd.DataFrame:
        rows = pd.concat(self._periods(units, seed, None))
        return rows.sort_values(["id", "t"], ignore_index=True)

    def risks(self, policy: Policy, units: int = 1_000_000) -> pd.DataFrame:
        """The share that has had each event by the end of each period."""
        counts = [rows[ROLES["events"]].sum() for rows in self._periods(units, 0, policy)]
        return pd.DataFrame(counts).cumsum() / units


UNCENSORED = Cohort(lost=(-np.inf, 0, 0, 0))


def on_next_rows(table: pd.DataFrame) -> pd.DataFrame:
    """The same cohort under next-row timing. Each unit gets a closing row with blank covariates."""
    endings = ["lost", "other", "event"]
    later = table[["id", "t", "v", *endings]].assign(t=table["t"] + 1)
    rows = table.drop(columns=endings).merge(later, "outer").sort_values(["id", "t"])
    return rows.fillna(dict.fromkeys(endings, 0))
