"""The server over HTTP, with the default method at the serving shape."""

import json
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest

from bench.clients import Client, load, served
from bench.commits import build, worker
from bench.tables import fit_icu_shape, random_plans, random_table
from bench.test_serving import PLANS, STEPS, histories, interleaved, next_rows
from bench.timing import seconds

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
_QUESTION = {"plans": PLANS, "horizon": 5}
_FORK = multiprocessing.get_context("fork")
_CLIENTS = 16
_ROUNDS = 3
_PAIRS = 100  # of each client, in a round


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("server") / "model"
    fit_icu_shape(random_table(200, STEPS, 25), epochs=2, method="iterated", alpha=0).save(path)
    return path


@contextmanager
def _ward(
    model: Path, store: Path | None, units: int, folders: list | None = None
) -> Iterator[int]:
    """The port of a server that holds some units."""
    with served(model, *["--store", store] if store else [], folders=folders) as (_, port):
        client = Client(port)
        for unit, rows in enumerate(histories(units)):
            client.ok("PUT", f"/v1/units/{unit}/rows", {"rows": rows})
        yield port


def _pair(port: int, units: range) -> Callable[[], None]:
    client = Client(port)
    stream = next_rows(units)
    question = json.dumps(_QUESTION).encode()

    def pair() -> None:
        unit, rows = next(stream)
        client.ok("POST", f"/v1/units/{unit}/rows", {"rows": rows})
        client.ok("POST", f"/v1/units/{unit}/predict", question)

    return pair


def _one_of_many_clients(port: int, units: range, start: float) -> float:
    pair = _pair(port, units)
    time.sleep(max(start - time.time(), 0))
    for _ in range(_PAIRS):
        pair()
    return time.time() - start


def _shares(first: int) -> list[range]:
    return [range(first + 10 * k, first + 10 * k + 10) for k in range(_CLIENTS)]


def _generated_pairs_a_second(port: int, first: int) -> float:
    """The clients are connections of one light process."""
    question = json.dumps(_QUESTION).encode()
    clients: list[list[tuple[str, bytes]]] = []
    for units in _shares(first):
        clients.append([])
        for unit, rows in islice(next_rows(units), _PAIRS):
            clients[-1].append((f"/v1/units/{unit}/rows", json.dumps({"rows": rows}).encode()))
            clients[-1].append((f"/v1/units/{unit}/predict", question))
    return _CLIENTS * _PAIRS / seconds(partial(load, port, clients))


def _pairs_a_second(port: int, first: int) -> float:
    """Each client is a Python process, which shares the machine with the server."""
    shares = _shares(first)
    with ProcessPoolExecutor(_CLIENTS, _FORK) as pool:
        taken = pool.map(
            _one_of_many_clients, [port] * _CLIENTS, shares, [time.time() + 2] * _CLIENTS
        )
        return _CLIENTS * _PAIRS / max(taken)


@pytest.mark.parametrize(("stored", "target"), [(False, 3), (True, 4)])
def test_clients(
    model: Path, pytestconfig: pytest.Config, races: list, tmp_path: Path, stored: bool, target: int
) -> None:
    """With --against, beside that commit's server of its own default model."""
    sides: dict[str, tuple] = {"ctfast": (model, None)}
    if commit := pytestconfig.getoption("against", None):
        with worker(build(commit)) as fitting:
            fitting.prepare("serving", str(tmp_path / "theirs"), "iterated")
        sides[commit] = tmp_path / "theirs", build(commit)
    each = 10 * _CLIENTS
    with ExitStack() as stack:
        ports = [
            stack.enter_context(
                _ward(path, tmp_path / name if stored else None, 100 + 2 * _ROUNDS * each, folders)
            )
            for name, (path, folders) in sides.items()
        ]
        alone = interleaved([_pair(port, range(100)) for port in ports], 10, 100)
        firsts = count(100, each)
        rates, generated = (
            np.median([[rate(x, first) for x in ports] for first in islice(firsts, _ROUNDS)], 0)
            for rate in (_pairs_a_second, _generated_pairs_a_second)
        )
    for k, (name, times) in enumerate(zip(sides, alone, strict=True)):
        races.append(
            f"HTTP{', stored' * stored}, {name}: a pair {np.median(times):.2f} ms, 99th percentile "
            f"{np.quantile(times, 0.99):.2f}; pairs a second for {_CLIENTS} Python clients "
            f"{rates[k]:,.0f}, and for a load generator's {generated[k]:,.0f}"
        )
    assert np.median(alone[0]) <= np.median(alone[-1])
    assert not commit or min(rates[0] / rates[1], generated[0] / generated[1]) >= target


def test_a_thousand_units_in_one_request(model: Path, races: list) -> None:
    """The client's own work on JSON is left out, on both sides."""
    stream = next_rows(range(1000))
    times = []
    with _ward(model, None, 1000) as port:
        connection = Client(port).connection

        def timed(requests: list[tuple[str, dict]]) -> float:
            bodies = [(path, json.dumps(body)) for path, body in requests]
            start = time.perf_counter()
            for path, body in bodies:
                connection.request("POST", path, body)
                (response := connection.getresponse()).read()
                assert response.status == 200
            return time.perf_counter() - start

        for _ in range(5):
            single = [(f"/v1/units/{x}/rows", {"rows": rows}) for x, rows in islice(stream, 1000)]
            bulk = [("/v1/rows", {"rows": [rows[0] for _, rows in islice(stream, 1000)]})]
            asked = [(f"/v1/units/{unit}/predict", _QUESTION) for unit in range(1000)]
            times.append(
                [timed(x) for x in (single, bulk, asked, [("/v1/units/predict", _QUESTION)])]
            )
    appends, append, questions, question = 1e3 * np.median(times, 0)
    races.append(
        f"1,000 units: appended in {append:.0f} ms, and singly in {appends:.0f}; asked in "
        f"{question:.0f} ms, and singly in {questions:.0f}"
    )
    assert min(appends / append, questions / question) >= 20


def _ask_until(port: int, body: bytes, end: float) -> None:
    client = Client(port)
    while time.time() < end:
        client.connection.request("POST", "/v1/units/0/predict", body)
        (response := client.connection.getresponse()).read()
        assert response.status == 200


@pytest.mark.parametrize("method", ["iterated", "g-computation"])
def test_writes_beside_heavy_questions(races: list, tmp_path: Path, method: str) -> None:
    """The first has the most rows that an answer may have, and the second the most work."""
    table = random_table(200, STEPS, 25)
    fit_icu_shape(table, epochs=1, method=method, alpha=0).save(tmp_path / "model")
    plans, horizon = (500, 200) if method == "iterated" else (50, 50)
    body = json.dumps({"plans": random_plans(plans, horizon)[0], "horizon": horizon}).encode()
    with _ward(tmp_path / "model", tmp_path / "store", 101) as port:
        client = Client(port)
        stream = next_rows(range(1, 101))

        def percentile(end: float) -> float:
            times = []
            while time.time() < end:
                unit, rows = next(stream)
                times.append(
                    seconds(partial(client.ok, "POST", f"/v1/units/{unit}/rows", {"rows": rows}))
                )
                time.sleep(0.002)
            return 1e3 * float(np.quantile(times, 0.99))

        idle = percentile(time.time() + 4)
        end = time.time() + 6
        with ProcessPoolExecutor(8, _FORK) as pool:
            asking = pool.map(_ask_until, [port] * 8, [body] * 8, [end] * 8)
            busy = percentile(end)
            list(asking)
    races.append(
        f"a write's 99th percentile, {method}: idle {idle:.1f} ms, and {busy:.1f} beside "
        "eight heavy questions"
    )
    assert busy < 10 * idle
