"""A serving state with many units, in process."""

import gc
import statistics
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import ctfast
from bench.crashes import survive
from bench.footprint import resident_megabytes
from bench.tables import fit_icu_shape, random_plans, random_table
from bench.timing import seconds

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PLANS, _ = random_plans(16, 5)
STEPS = 48
Stream = Iterator[tuple[int, list[dict]]]


@pytest.fixture(scope="module", params=["paper", "iterated"])
def model(request: pytest.FixtureRequest) -> ctfast.Model:
    return fit_icu_shape(random_table(200, STEPS, 25), epochs=2, method=request.param, alpha=0)


def histories(units: int) -> list[list[dict]]:
    """Only a few differ, since the cells do not change the time."""
    few = [x.to_dict("records") for _, x in random_table(8, STEPS, 25, 1).groupby("unit")]
    return [[row | {"unit": unit} for row in few[unit % 8]] for unit in range(units)]


def next_rows(units: range) -> Stream:
    """A row for each unit in turn."""
    last = [x[-1] for x in histories(8)]
    for time_ in count(STEPS):
        for unit in units:
            yield unit, [last[unit % 8] | {"unit": unit, "time": time_}]


def _filled(model: ctfast.Model, units: int) -> tuple[ctfast.State, Callable[[], object]]:
    """Its units came one at a time. Also a job: one unit's append and prediction."""
    state = model.start()
    for history in histories(units):
        state.append(history)
    stream = next_rows(range(units))

    def pair() -> None:
        unit, rows = next(stream)
        state.append(rows)
        state.predict(PLANS, 5, units=[unit])

    return state, pair


def interleaved(jobs: list[Callable[[], object]], rounds: int, calls: int) -> np.ndarray:
    """Milliseconds, [jobs, all calls]."""
    times = [[[seconds(job) for _ in range(calls)] for job in jobs] for _ in range(rounds)]
    return 1e3 * np.concatenate(times, 1)


def test_one_unit_among_many(model: ctfast.Model, races: list[object]) -> None:
    alone = model.start(histories(1)[0])
    state, pair = _filled(model, 1000)
    prediction, both = np.median(interleaved([lambda: alone.predict(PLANS, 5), pair], 20, 100), 1)
    together = model.start([row for rows in histories(1000) for row in rows])
    everyone = [lambda x=x: x.predict(PLANS, 5) for x in (state, together)]
    arrived, started = np.median(interleaved(everyone, 5, 1), 1)  # type: ignore[arg-type]
    races.append(
        f"state, {model.settings['method']}: append and predict among 1,000 {both:.2f} ms; predict "
        f"alone {prediction:.2f} ms ({both / prediction:.2f}x); all 1,000, added one at a time "
        f"{arrived:.0f} ms, and read together {started:.0f}"
    )
    assert both <= 2 * prediction
    assert arrived <= 1.5 * started


@pytest.mark.thorough
def test_ten_units_and_ten_thousand(model: ctfast.Model, races: list[object]) -> None:
    few, many = np.median(interleaved([_filled(model, n)[1] for n in (10, 10_000)], 10, 15), 1)
    races.append(
        f"state, {model.settings['method']}: among 10 {few:.2f} ms; among 10,000 {many:.2f}"
    )
    assert many <= 1.25 * few


@pytest.mark.thorough
def test_memory_is_flat(races: list[object]) -> None:
    model = fit_icu_shape(random_table(200, STEPS, 25), epochs=1)
    state = model.start()
    (rows,) = histories(1)
    lengths = np.random.default_rng(0).integers(1, STEPS, 100_200)
    sizes = []
    for unit, length in enumerate(lengths.tolist()):
        state.append([row | {"unit": unit} for row in rows[:length]])
        state.append([rows[length] | {"unit": unit}])
        state.predict(PLANS, 5, units=[unit])
        if unit >= 200:
            state.remove([unit - 200])
        if unit % 2000 == 199:
            gc.collect()
            sizes.append(resident_megabytes())
    early, late = statistics.median(sizes[5:15]), statistics.median(sizes[-10:])
    races.append(
        f"100,000 stays, 200 at a time: {early:.0f} MB near the 20,000th, and {late:.0f} at the end"
    )
    assert late <= 1.02 * early


@pytest.mark.thorough
def test_killed_fifty_times(races: list[object], tmp_path: Path) -> None:
    rows, difference = survive(tmp_path, 50)
    races.append(
        f"killed 50 times: {rows:,} rows acknowledged, none lost; difference {difference:.1e}"
    )
    assert difference < 1e-4
