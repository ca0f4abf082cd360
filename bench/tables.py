"""Made-up tables, and models of the benchmark shapes fitted to them."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import ctfast


def random_table(units: int, steps: int, covariates: int, seed: int = 0) -> pd.DataFrame:
    """Two binary treatments, one outcome and one static column, with nothing missing."""
    rng, rows = np.random.default_rng(seed), units * steps
    columns = {
        "unit": np.repeat(np.arange(units), steps),
        "time": np.tile(np.arange(steps), units),
        "a": rng.integers(0, 2, rows),
        "b": rng.integers(0, 2, rows),
        "y": rng.normal(size=(units, steps)).cumsum(1).ravel(),
        "s": np.repeat(rng.normal(size=units), steps),
    }
    return pd.DataFrame(
        columns | {f"x{i}": rng.normal(size=rows) for i in range(covariates)}, copy=False
    )


def random_plans(count: int, horizon: int) -> tuple[dict[str, dict], Tensor]:
    courses = np.random.default_rng(0).integers(0, 2, (count, horizon, 2))
    named = {
        f"plan {i}": {"a": x[:, 0].tolist(), "b": x[:, 1].tolist()} for i, x in enumerate(courses)
    }
    return named, torch.from_numpy(courses).float()


def roles_of(table: pd.DataFrame) -> dict[str, Any]:
    covariates = [name for name in table if name.startswith("x")]
    named = {"unit": "unit", "time": "time", "outcomes": "y", "static": "s"}
    return named | {"treatments": ["a", "b"], "covariates": covariates}


def fit_table(table: pd.DataFrame, **options: Any) -> ctfast.Model:
    return ctfast.fit(table, **roles_of(table), progress=False, **options)


def fit_icu_shape(table: pd.DataFrame, **options: Any) -> ctfast.Model:
    sizes = {
        "hidden": 24,
        "heads": 3,
        "layers": 2,
        "max_distance": 30,
        "dropout": 0.2,
        "batch_size": 64,
        "crop": 0,  # which would shorten the sequences
        "alpha": 0.01,
    }
    return fit_table(table, encoding="level", **sizes | options)
