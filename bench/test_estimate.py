"""An estimate's time grows no faster than its question, and too large a one is refused at once."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest

import ctfast
from bench.timing import Job, Race, seconds

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of plans that few units follow
_GROWTH = 15


def _estimate(units: int, steps: int, covariates: int, horizon: int, **options: Any) -> Job:
    """Two plans that vary at random, and the natural course, which every unit follows."""
    rng = np.random.default_rng(0)
    unit, time = np.divmod(np.arange(units * steps), steps)
    x = {f"x{k}": rng.normal(size=len(unit)) for k in range(covariates)}
    a = 1 * (x["x0"] + rng.logistic(size=len(unit)) > 0)
    y = np.roll(a + x["x0"], 1) + rng.normal(size=len(unit))
    table = pd.DataFrame({"id": unit, "t": time, "a": a, "y": y} | x)
    plans: dict[str, Any] = {name: {"a": rng.integers(2, size=horizon)} for name in "pq"}
    options |= {"unit": "id", "time": "t", "treatments": "a", "outcomes": "y", "progress": False}
    options |= {"covariates": list(x), "plans": plans | {"usual": "natural"}, "horizon": horizon}
    return partial(ctfast.estimate, table, **options)


def _race(name: str, jobs: list[Job], benchmark: Any, races: list[Race]) -> None:
    race = Race(name, difference=0, tolerance=0)  # the two answer different questions
    race.run(benchmark, jobs[0], {"ten times that": jobs[1]}, rounds=1, repeats=1)
    races.append(race)
    assert race.ratio("ten times that") <= _GROWTH


@pytest.mark.parametrize("horizon", [5, 25])
def test_the_horizon(benchmark: Any, races: list[Race], horizon: int) -> None:
    jobs = [_estimate(500, x + 1, 2, x) for x in (horizon, 10 * horizon)]
    _race(f"estimate, horizon {horizon}, on units that long", jobs, benchmark, races)


@pytest.mark.parametrize("covariates", [5, 20])
def test_the_covariates(benchmark: Any, races: list[Race], tmp_path: Path, covariates: int) -> None:
    def with_report(job: Job) -> None:
        job().report(tmp_path / "page.html")

    jobs = [_estimate(2000, 6, x, 5) for x in (covariates, 10 * covariates)]
    whole: list[Job] = [partial(with_report, x) for x in jobs]
    _race(f"estimate and report, {covariates} covariates", whole, benchmark, races)
    pages = [partial(job().report, tmp_path / "page.html") for job in jobs]
    small, large = map(seconds, pages)
    races[-1].notes.append(f"the report alone {small:.1f} s, and {large / small:.1f}x")
    assert large / small <= _GROWTH


def test_a_refusal(races: list[object]) -> None:
    job = _estimate(2000, 500, 5, 250, origins="all")
    taken = seconds(partial(pytest.raises, ctfast.InputError, job))
    races.append(f"refusing an estimate past the memory limit, on a million rows: {taken:.2f} s")
    assert taken < 2
