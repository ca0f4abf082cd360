"""Forecasts of diastolic pressure in real ICU stays, and the coverage of their intervals."""

import sys
from typing import Any

import pandas as pd

from bench.accuracy.effects import by_step
from bench.accuracy.runs import Job, Runner, grid, show
from bench.accuracy.variants import PAPER, VARIANTS, timed_fit

# Respiratory rate is left out, since it is recorded only without ventilation.
ROLES: dict[str, Any] = {
    "treatments": ["vent"],
    "outcomes": ["dbp"],
    "valid": {"dbp": (20, 200)},
    "static": ["age", "gender", "icu_type", "weight"],
    "categorical": ["icu_type"],
    "covariates": [
        *("sbp", "map", "dbp_invasive", "hr", "temp", "gcs", "urine", "fio2", "ph", "paco2"),
        *("pao2", "sao2", "hct", "potassium", "glucose", "creatinine", "bun", "platelets", "wbc"),
    ],
}


def forecast(
    method: str, seed: int, tiny: bool, table: str, test_table: str, unit: str, time: str
) -> Job:
    """G-computation is scored from every fourth hour, since each origin takes many draws."""
    options = ROLES | VARIANTS[method] | {"unit": unit, "time": time, "seed": seed}
    model, seconds = timed_fit(pd.read_csv(table), tiny, **options)
    sampling: dict[str, Any] = {"origins": list(range(5, 43))}
    if method == "g-computation":
        sampling = {"origins": list(range(5, 43, 4)), "draws": 39}
    scores = model.evaluate(test_table, 5, interval=0.9, **sampling)
    labels = {"error": "rmse", "carried": "carry_forward_rmse", "covered": "coverage"}
    return {"seconds": seconds} | {
        name: x
        for label, column in labels.items()
        for name, x in by_step(label, scores[column]).items()
    }


def icu(run: Runner) -> None:
    """Trains on --table, and forecasts diastolic pressure in --test-table."""
    if run.test_table is None:
        sys.exit("this experiment needs --test-table")
    methods = ["defaults", "g-computation", *[PAPER, "ensemble of 3"] * (not run.tiny)]
    jobs = grid(method=methods, seed=run.seeds, test_table=[run.test_table])
    results = run(forecast, [job | run.source() for job in jobs])
    show(
        "Error, mmHg",
        results,
        ["method"],
        ["error 1", "error 5", "carried 1", "carried 5", "seconds"],
    )
    show("Within 90% intervals", results, ["method"], [f"covered {k}" for k in range(1, 6)])
