"""A serving state with many units, in process and over HTTP."""

import gc
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import ctfast
from bench.clients import Client, served
from bench.crashes import survive
from bench.footprint import resident_megabytes
from bench.tables import fit_icu_shape, random_plans, random_table
from bench.timing import seconds

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
_PLANS, _ = random_plans(16, 5)
_QUESTION = {"plans": _PLANS, "horizon": 5}
_STEPS = 48
Stream = Iterator[tuple[int, list[dict]]]


@pytest.fixture(scope="module", params=["paper", "iterated"])
def model(request: pytest.FixtureRequest) -> ctfast.Model:
    return fit_icu_shape(random_table(200, _STEPS, 25), epochs=2, method=request.param, alpha=0)


def _histories(units: int) -> list[list[dict]]:
    """Only a few differ, since the cells do not change the time."""
    few = [x.to_dict("records") for _, x in random_table(8, _STEPS, 25, 1).groupby("unit")]
    return [[row | {"unit": unit} for row in few[unit % 8]] for unit in range(units)]


def _next_rows(units: range) -> Stream:
    """A row for each unit in turn."""
    last = [x[-1] for x in _histories(8)]
    for time_ in count(_STEPS):
        for unit in units:
            yield unit, [last[unit % 8] | {"unit": unit, "time": time_}]


def _filled(model: ctfast.Model, units: int) -> tuple[ctfast.State, Callable[[], object]]:
    """Its units came one at a time. Also a job: one unit's append and prediction."""
    state = model.start()
    for history in _histories(units):
        state.append(history)
    stream = _next_rows(range(units))

    def pair() -> None:
        unit, rows = next(stream)
        state.append(rows)
        state.predict(_PLANS, 5, units=[unit])

    return state, pair


def _interleaved(jobs: list[Callable[[], object]], rounds: int, calls: int) -> np.ndarray:
    """Milliseconds, [jobs, all calls]."""
    times = [[[seconds(job) for _ in range(calls)] for job in jobs] for _ in range(rounds)]
    return 1e3 * np.concatenate(times, 1)


def _spread(times: np.ndarray) -> str:
    return f"median {np.median(times):.2f} ms, 99th percentile {np.quantile(times, 0.99):.2f}"


def test_one_unit_among_many(model: ctfast.Model, races: list[object]) -> None:
    alone = model.start(_histories(1)[0])
    state, pair = _filled(model, 1000)
    prediction, both = np.median(_interleaved([lambda: alone.predict(_PLANS, 5), pair], 20, 100), 1)
    together = model.start([row for rows in _histories(1000) for row in rows])
    everyone = [lambda x=x: x.predict(_PLANS, 5) for x in (state, together)]
    arrived, started = np.median(_interleaved(everyone, 5, 1), 1)  # type: ignore[arg-type]
    races.append(
        f"state, {model.settings['method']}: append and predict among 1,000 {both:.2f} ms; predict "
        f"alone {prediction:.2f} ms ({both / prediction:.2f}x); all 1,000, added one at a time "
        f"{arrived:.0f} ms, and read together {started:.0f}"
    )
    assert both <= 2 * prediction
    assert arrived <= 1.5 * started


@pytest.mark.thorough
def test_ten_units_and_ten_thousand(model: ctfast.Model, races: list[object]) -> None:
    few, many = np.median(_interleaved([_filled(model, n)[1] for n in (10, 10_000)], 10, 15), 1)
    races.append(
        f"state, {model.settings['method']}: among 10 {few:.2f} ms; among 10,000 {many:.2f}"
    )
    assert many <= 1.25 * few


def _over_http(port: int, units: range) -> Callable[[], None]:
    client = Client(port)
    stream = _next_rows(units)

    def pair() -> None:
        unit, rows = next(stream)
        client.ok("POST", f"/v1/units/{unit}/rows", {"rows": rows})
        client.ok("POST", f"/v1/units/{unit}/predict", _QUESTION)

    return pair


def _one_of_many_clients(port: int, units: range, start: float) -> list[float]:
    pair = _over_http(port, units)
    time.sleep(max(start - time.time(), 0))
    return [1e3 * seconds(pair) for _ in range(150)]


@pytest.mark.parametrize("stored", [False, True], ids=["in memory", "with a store"])
def test_over_http(model: ctfast.Model, races: list[object], tmp_path: Path, stored: bool) -> None:
    model.save(tmp_path / "model")
    _, in_process = _filled(model, 500)
    with served(tmp_path / "model", *["--store", tmp_path / "store"] * stored) as (_, port):
        client = Client(port)
        for unit, rows in enumerate(_histories(1000)):
            client.ok("PUT", f"/v1/units/{unit}/rows", {"rows": rows})
        jobs = [_over_http(port, range(500)), lambda: client.ok("GET", "/healthz"), in_process]
        pair, health, own = _interleaved(jobs, 20, 100)
        shares = [range(500 + first, 1000, 16) for first in range(16)]
        with ProcessPoolExecutor(16, multiprocessing.get_context("fork")) as pool:
            many = list(pool.map(_one_of_many_clients, [port] * 16, shares, [time.time() + 3] * 16))
    ratio = np.median(pair) / (2 * np.median(health) + np.median(own))
    races.append(
        f"HTTP, {model.settings['method']}{', stored' * stored}: the pair {_spread(pair)}; "
        f"/healthz {np.median(health):.2f}; in process {np.median(own):.2f}; ratio {ratio:.2f}; "
        f"with 16 clients {_spread(np.array(many))}"
    )
    assert stored or ratio <= 1.5


@pytest.mark.thorough
def test_memory_is_flat(races: list[object]) -> None:
    model = fit_icu_shape(random_table(200, _STEPS, 25), epochs=1)
    state = model.start()
    (rows,) = _histories(1)
    lengths = np.random.default_rng(0).integers(1, _STEPS, 100_200)
    sizes = []
    for unit, length in enumerate(lengths.tolist()):
        state.append([row | {"unit": unit} for row in rows[:length]])
        state.append([rows[length] | {"unit": unit}])
        state.predict(_PLANS, 5, units=[unit])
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
