"""A random walk with feedback, fair overlap, and a hidden confounder of known strength.

At each step a hidden u is 1 or -1. It moves the chance of treatment from g to g + u g (1 - g) / 2,
so at equal history its mean among the treated is 1/2 above that among the untreated. It adds
2 u × strength to the outcome, which keeps all that it gains. So the treated would have had outcomes
higher by just the strength, under any plan.
"""

import numpy as np
import pandas as pd

STEPS = 6


def table(units: int, seed: int, strength: float) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(2, units))
    rows = []
    for time in range(STEPS):
        u = rng.choice([-1, 1], units)
        g = 1 / (1 + np.exp(-x))
        a = 1 * (rng.random(units) < g + u * g * (1 - g) / 2)
        rows.append(pd.DataFrame({"unit": range(units), "time": time, "x": x, "y": y, "a": a}))
        y = y + x + a + 2 * strength * u + rng.normal(0, 0.5, units)
        x = 0.5 * x + 0.25 - 0.5 * a + rng.normal(0, 0.7, units)
    return pd.concat(rows).sort_values(["unit", "time"], ignore_index=True)


def effects(horizon: int) -> np.ndarray:
    """Of always against never treating. Step k adds 1, less the 1 - 0.5^k by which x has fallen."""
    return np.cumsum(0.5 ** np.arange(horizon))
