"""A few very long units: glucose every five minutes, under doses of insulin and carbohydrate.

    python -m bench.diabetes TABLE [SEED ...]

Trains on each person's first four fifths. Scores forecasts on the last fifth, and gives the mean
effect of a meal and of a dose of insulin there.
"""

import sys
import time
from typing import Any

import pandas as pd

import ctfast

_STEPS = 36  # three hours
_ORIGINS = 50  # every so many steps is one
_ROLES: dict[str, Any] = {
    "unit": "person",
    "time": "step",
    "treatments": ["bolus_u", "carbs_g"],
    "outcomes": "glucose",
    "covariates": ["hour_of_day", "basal_u_per_h", "long_acting_u"],
    "static": "regimen",
}


def _once(insulin: float, meal: float) -> dict[str, list[float]]:
    nothing = [0.0] * (_STEPS - 1)
    return {"bolus_u": [insulin, *nothing], "carbs_g": [meal, *nothing]}


def figures(table: pd.DataFrame, seed: int) -> dict[str, float]:
    """Errors and effects are in mmol/L."""
    seen = table["step"] < 0.8 * table.groupby("person")["step"].transform("size")
    start = time.perf_counter()
    model = ctfast.fit(table[seen], **_ROLES, horizon=_STEPS, seed=seed, progress=False)
    found = {"seconds": time.perf_counter() - start}
    scores = model.evaluate(table[~seen], horizon=12)
    for minutes in 30, 60:
        found[f"RMSE, {minutes} min"] = scores["rmse"].iloc[minutes // 5 - 1]
        found[f"carried, {minutes} min"] = scores["carry_forward_rmse"].iloc[minutes // 5 - 1]
    origins = list(range(0, table["step"].max(), _ORIGINS))
    plans = {"40 g": _once(0, 40), "4 U": _once(4, 0), "neither": _once(0, 0)}
    effects = model.effect(table, plans, _STEPS, baseline="neither", origins=origins)
    last_seen = table[seen].groupby("person")["step"].max()
    for plan, own in effects[effects["origin"] > effects["person"].map(last_seen)].groupby("plan"):
        means = own["glucose"].to_numpy().reshape(-1, _STEPS).mean(0)
        found |= {f"{plan}, {hours} h": means[12 * hours - 1] for hours in (1, 3)}
    return found


def main(path: str, *seeds: str) -> None:
    table = pd.read_csv(path)
    results = pd.DataFrame({seed: figures(table, int(seed)) for seed in seeds or "012"}).T
    print(results.round(3).to_string())
    aims = {
        "a meal raises glucose by 0.4 after an hour": results["40 g, 1 h"] >= 0.4,
        "insulin lowers it by 0.15 after three": results["4 U, 3 h"] <= -0.15,
        "the error is at most 1.29 at 30 minutes": results["RMSE, 30 min"] <= 1.29,
        "and 2.07 at 60": results["RMSE, 60 min"] <= 2.07,
    }
    if missed := [aim for aim, met in aims.items() if not met.all()]:
        sys.exit(f"not on every seed: {'; '.join(missed)}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
