"""One patient's plans from a serving state, beside the same machine's CPU."""

import warnings
from functools import partial
from typing import Any

import ctfast
from bench.gpu.meter import Meter
from bench.tables import fit_icu_shape, random_plans, random_table
from ctfast.engine.methods import METHODS, Ability


def serving_case(meter: Meter, method: str) -> dict[str, Any]:
    warnings.simplefilter("ignore", UserWarning)
    sizes = {"hidden": 8, "heads": 1, "layers": 1} if meter.small else {}
    steps, covariates, count, horizon = (4, 1, 2, 2) if meter.small else (48, 25, 16, 5)
    table = random_table(20, steps, covariates)
    model = fit_icu_shape(table, method=method, epochs=1, alpha=0, **sizes)
    draws = 2 if meter.small and Ability.DRAWS in METHODS[method].abilities else None
    plans, _ = random_plans(count, horizon)
    ours, on_cpu = (
        partial(x.start(table[:steps]).predict, plans, horizon, draws=draws)
        for x in (ctfast.Model(model._fitted, "triton", meter.device), model)
    )
    for _ in range(1 if meter.small else 3):  # the last is a graph's replay
        difference = float((ours()["y"] - on_cpu()["y"]).abs().max())
    if not difference < 0.02:  # rounding may flip a draw
        raise AssertionError(f"the answers differ from the CPU's by {difference:.1e}")
    return {
        "shape": [count, horizon],
        "difference": difference,
        "ctfast": meter.measure(ours, 0),
        "ctfast on the CPU": meter.measure(on_cpu, 0),
    }
