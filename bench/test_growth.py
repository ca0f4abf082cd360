"""Ten times the horizon, the levels or the treatments costs at most 12 times the time."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pytest

import ctfast
from bench.timing import Job, Race, largest_difference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of plans that noise cannot support
_UNITS = 300
_STEPS = 30


def _fitted(method: str, levels: int, treatments: int) -> tuple[ctfast.Model, pd.DataFrame]:
    rng = np.random.default_rng(0)
    unit, time = np.divmod(np.arange(_UNITS * _STEPS), _STEPS)
    given = {f"a{k}": rng.integers(levels, size=len(unit)) for k in range(treatments)}
    noise = {name: rng.normal(size=len(unit)) for name in ("x", "y")}
    table = pd.DataFrame({"id": unit, "t": time} | given | noise)
    roles: dict[str, Any] = {"unit": "id", "time": "t", "outcomes": "y", "covariates": "x"}
    roles |= {"treatments": list(given), "categorical": list(given)}
    return ctfast.fit(table, **roles, method=method, epochs=1, progress=False), table


def _search(method: str, levels: int, horizon: int) -> tuple[Job, float]:
    """The job, and how far its outcomes are from `predict`'s under the plans that it finds."""
    model, table = _fitted(method, levels, 1)
    job = partial(model.search, history := table[table["id"] < 2], horizon, minimise="y")
    best = job()
    return job, largest_difference(best["y"], model.predict(history, best, horizon)["y"])


def _predict(method: str, treatments: int) -> tuple[Job, float]:
    """The job, and how far its outcomes are from the reference's."""
    model, table = _fitted(method, 2, treatments)
    question = table, {"all": {f"a{k}": 1 for k in range(treatments)}}, 5
    want = ctfast.Model(model._fitted, "reference", "cpu").predict(*question)
    job = partial(model.predict, *question)
    return job, largest_difference(job()["y"], want["y"])


_CASES = {
    "search, horizon": (lambda method, size: _search(method, 2, size), 40),
    "search, levels": (lambda method, size: _search(method, size, 4), 100),
    "predict, treatments": (_predict, 20),
}


@pytest.mark.parametrize("method", ["iterated", "paper"])
@pytest.mark.parametrize("case", _CASES)
def test_growth(benchmark: Any, races: list[Race], method: str, case: str) -> None:
    make, size = _CASES[case]
    (small, _), (large, difference) = make(method, size), make(method, 10 * size)
    race = Race(f"{case} {size}, {method}", difference, tolerance=1e-3)
    race.run(benchmark, small, {"ten times that": large}, rounds=3, repeats=1, warm=False)
    races.append(race)
    assert race.ratio("ten times that") <= 12
