"""Iterated regression beside the paper's method. They answer differently, so its results are
checked against its own on the reference backend."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd
import pytest

import ctfast
from bench.accuracy.icu import ROLES
from bench.accuracy.simulators.delayed import SYSTEMS
from bench.tables import fit_icu_shape, fit_table, random_plans, random_table
from bench.timing import Race, largest_difference

Models = dict[str, ctfast.Model]


@pytest.fixture(scope="module")
def models() -> Models:
    table = random_table(200, 48, 25)
    iterated = fit_icu_shape(table, epochs=2, method="iterated", alpha=0)
    return {
        "iterated": iterated,
        "paper": fit_icu_shape(table, epochs=2),
        "reference": ctfast.Model(iterated._fitted, "reference", "cpu"),
    }


def test_serving_beside_the_paper(benchmark: Any, races: list[Race], models: Models) -> None:
    history, (plans, _) = random_table(1, 48, 25, seed=1), random_plans(16, 5)
    ask = {name: partial(x.start(history).predict, plans, 5) for name, x in models.items()}
    difference = largest_difference(ask["iterated"]()["y"], ask["reference"]()["y"])
    race = Race("serve, iterated", difference, tolerance=1e-4)
    race.run(benchmark, ask["iterated"], {"paper": ask["paper"]}, rounds=2000, repeats=1)
    races.append(race)
    assert race.ratio("paper") >= 1.5


def test_bulk_beside_the_paper(benchmark: Any, races: list[Race], models: Models) -> None:
    table, (plans, _) = random_table(1000, 48, 25, seed=1), random_plans(10, 6)
    ask = {name: partial(x.predict, table, plans, 6, origins="all") for name, x in models.items()}
    difference = largest_difference(ask["iterated"]()["y"], ask["reference"]()["y"])
    race = Race("bulk rollout, iterated", difference, tolerance=1e-4)
    race.run(benchmark, ask["iterated"], {"paper": ask["paper"]}, rounds=3, repeats=1, warm=False)
    races.append(race)
    assert race.ratio("paper") >= 5


def _difference_of_losses(fit: Callable[..., ctfast.Model]) -> float:
    """Between the logs of a fit on the C++ kernels and one on the reference."""
    logs = [fit(backend=name).training_log.filter(like="loss") for name in ("cpu", "reference")]
    return largest_difference(*logs)


def test_epochs_beside_the_paper(
    benchmark: Any, races: list[Race], request: pytest.FixtureRequest
) -> None:
    """All of `fit` for three epochs, with each method's defaults."""
    fit: Callable[..., ctfast.Model] = partial(fit_table, random_table(4000, 48, 25))
    if path := request.config.getoption("icu", None):
        columns: dict[str, Any] = ROLES | {"unit": "stay_id", "time": "hour", "progress": False}
        fit = partial(ctfast.fit, pd.read_csv(path), **columns)
    small = partial(fit_table, random_table(40, 12, 25), method="iterated", epochs=2)
    race = Race("three epochs, iterated", _difference_of_losses(small), tolerance=1e-4)
    ours, paper = (partial(fit, method=name, epochs=3) for name in ("iterated", "paper"))
    race.run(benchmark, ours, {"paper": paper}, rounds=3, repeats=1, warm=False)
    races.append(race)
    assert race.ratio("paper") >= 1 / 1.25


def test_a_deep_horizon(benchmark: Any, races: list[Race]) -> None:
    """All of `fit` for three epochs on 60 units of 2,500 steps, at horizon 96 and at 12."""
    system = SYSTEMS["linear"]
    fit = partial(ctfast.fit, **system.roles, progress=False)
    small = partial(fit, system.table(4, 300, 0), horizon=96, epochs=2)
    race = Race("three epochs, horizon 96", _difference_of_losses(small), tolerance=1e-4)
    deep, usual = (partial(fit, system.table(60, 2500, 0), horizon=x, epochs=3) for x in (96, 12))
    race.run(benchmark, deep, {"horizon 12": usual}, rounds=3, repeats=1, warm=False)
    races.append(race)
    assert race.ratio("horizon 12") >= 1 / 1.5
