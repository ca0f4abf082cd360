"""Tests the server through a real socket."""

import copy
import json
import random
import signal
import socket
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
from tables import PLANS, clinic, same

import ctfast
from bench.clients import Client, served
from bench.crashes import survive

pytest.importorskip("uvicorn")
QUESTION = {"plans": PLANS, "horizon": 4}
TOKEN = "a-long-enough-secret"


def rows_of(table, unit=None):
    return json.loads(table[table["id"] == unit].to_json(orient="records", double_precision=15))


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    model.save(folder / "model")
    (folder / "token").write_text(TOKEN + "\n")
    return folder


@pytest.fixture(scope="module")
def port(folder):
    """Yields the port of a server, whose log must be empty at the end."""
    with served(folder / "model", "--token-file", folder / "token") as (process, port):
        yield port
        process.terminate()
        assert process.stderr.read() == ""


@pytest.fixture
def client(port):
    return Client(port, {"Authorization": f"Bearer {TOKEN}"})


def test_a_prediction_equals_the_models_and_keeps_nothing(client, model, table):
    history = rows_of(table, "000") + rows_of(table, "001")
    answer = client.ok("POST", "/v1/predict", QUESTION | {"history": history})
    same(pd.DataFrame(answer["rows"]), model.predict(history, PLANS, 4))
    assert client("POST", "/v1/units/001/predict", QUESTION)[0] == 404


def test_a_units_whole_life(client, model, table):
    rows = rows_of(table, "002")
    bare = [{name: x for name, x in row.items() if name != "id"} for row in rows]

    def check(history):
        answer = client.ok("POST", "/v1/units/002/predict", QUESTION)
        same(pd.DataFrame(answer["rows"]), model.predict(history, PLANS, 4))

    assert client.ok("POST", "/v1/units/002/rows", {"rows": bare[:3]})["added"] == 3
    again = client.ok("POST", "/v1/units/002/rows", {"rows": rows[1:5]})
    assert (again["added"], again["repeated"], again["steps"]) == (2, 2, 5)
    assert client.ok("POST", "/v1/units/002/rows", {"rows": rows[:5]})["added"] == 0
    check(rows[:5])

    corrected = [rows[0], rows[1] | {"bp": 61.0}, *rows[2:5]]
    assert client("PUT", "/v1/units/002/rows", {"rows": corrected + corrected})[0] == 400
    check(rows[:5])
    again = client.ok("POST", "/v1/units/002/rows", {"rows": corrected})
    assert (again["added"], again["corrected"], again["repeated"]) == (0, 1, 4)
    check(corrected)
    client.ok("PUT", "/v1/units/002/rows", {"rows": rows[:4]})
    check(rows[:4])
    client.ok("DELETE", "/v1/units/002")
    assert (
        client("DELETE", "/v1/units/002")[0]
        == client("POST", "/v1/units/002/predict", QUESTION)[0]
        == 404
    )


def test_warnings_come_back_every_time(client, table):
    history = [row | {"ward": "annex"} for row in rows_of(table, "000")]
    for _ in range(2):
        answer = client.ok("POST", "/v1/predict", QUESTION | {"history": history})
        assert any("'annex'" in warning for warning in answer["warnings"])


def test_the_pages_describe_the_routes_and_name_no_unit(client, table):
    client.ok("PUT", "/v1/units/secret%2F7/rows", {"rows": [{"hour": 0, "bp": 70}]})
    assert client.ok("GET", "/v1/model")["treatments"] == ["vent", "drug", "dose"]
    metrics = client.ok("GET", "/metrics")
    assert 'ctfast_requests_total{route="PUT /v1/units/{id}/rows",status="200"}' in metrics
    assert "secret" not in metrics
    for path, operations in client.ok("GET", "/openapi.json")["paths"].items():
        for method in operations.keys() - {"parameters"}:
            status, answer = client(method.upper(), path.replace("{id}", "secret%2F7"), {})
            assert status in (200, 400), (path, answer)


def test_all_but_the_health_check_needs_the_token(port):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é"}):
        client = Client(port, headers)
        assert client("GET", "/healthz")[0] == 200
        assert client("GET", "/metrics")[0] == client("DELETE", "/v1/units/1")[0] == 401


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"history": "history.csv"}, 400, "must be a list of rows"),
        ({"plans": "plans.csv"}, 400, "must map names to plans"),
        ({"horison": 3}, 400, "the body has 'horison'"),
        ({"horizon": 2.5}, 400, "horizon must be a whole number from 1 to 10,000, not 2.5"),
        ({"history": [{"id": 1, "hour": 0}, {"id": 1, "hour": 30_000}]}, 400, "limit of 20,000"),
        ({"history": [{"id": 1, "hour": 0}, {"id": 1, "hour": 5000}]}, 413, "limit of 4,096"),
        ({"history": [{}] * 20_001}, 413, "20,001 rows"),
        ({"plans": dict.fromkeys(range(11), PLANS["on"]), "horizon": 10_000}, 413, "110,000 rows"),
        ({"plans": {"on": PLANS["on"]}, "horizon": 10_000}, 413, "of work"),
        ({"history": "x" * (1 << 23)}, 413, "8,388,608 bytes"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_wrong_request_is_named(client, table, change, status, message):
    found = client("POST", "/v1/predict", QUESTION | {"history": rows_of(table, "000")} | change)
    assert found[0] == status
    assert message in found[1]["error"]


ODD = [
    *(None, True, 0, -1, 1.5, 1e308, 2**63, -(2**63), 10**400, float("nan"), float("inf")),
    *(
        "",
        " ",
        "x",
        "1",
        "1,5",
        "\0",
        "\ud800",
        "2024-02-30",
        "2024-01-01T00:00Z",
        "1 day",
        "natural",
    ),
    *("1 if bp <", "+1", [], [[]], [None] * 4, [{}] * 4, [10**400] * 4, {}, {"": {}}),
]


def spoiled(value, pick):
    """Gives a copy with one part replaced, removed or renamed."""
    if not isinstance(value, dict | list) or not value or pick.random() < 0.08:
        return pick.choice(ODD)
    value = copy.copy(value)
    key = pick.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if pick.random() < 0.85:
        value[key] = spoiled(value[key], pick)
    elif isinstance(value, dict) and pick.random() < 0.5:
        value[pick.choice([key.upper(), "", "other"])] = value.pop(key)
    else:
        del value[key]
    return value


@pytest.mark.parametrize("count", [400, pytest.param(20_000, marks=pytest.mark.thorough)])
def test_no_malformed_request_is_a_fault_of_the_server(client, table, count):
    pick = random.Random(count)
    rows = [row | {"id": "f"} for row in rows_of(table, "000")]
    options = {"interval": 0.5, "hazards": False, "seed": 0, "draws": None}
    requests = [
        ("POST", "/v1/predict", QUESTION | options | {"history": rows[:2]}),
        ("POST", "/v1/predict", QUESTION | {"history": rows[:1]}),
        ("POST", "/v1/units/f/predict", QUESTION | options),
        ("POST", "/v1/units/f/rows", {"rows": rows[2:3]}),
        ("POST", "/v1/units/f/rows", {"rows": [rows[1] | {"key": 1}, rows[0]]}),
        ("POST", "/v1/rows", {"rows": rows[1:3]}),
        ("POST", "/v1/units/predict", QUESTION | {"units": ["f"]}),
        ("PUT", "/v1/units/f/rows", {"rows": rows[:2]}),
    ]
    for body in (b"", b"\xff", b"[" * 100_000, b"1" * 5000, b'{"rows": [{"hour": 1'):
        assert client("POST", "/v1/units/f/rows", body)[0] == 400
    for unit in ("", "%00", "%ff", "NA", "%20", "9" * 5000, "%C2%B2"):
        assert client("PUT", f"/v1/units/{unit}/rows", {"rows": [{"hour": 0}]})[0] < 500
    statuses = set()
    for _ in range(count):
        method, path, body = pick.choice(requests)
        for _ in range(pick.randint(1, 2)):
            body = spoiled(body, pick)
        status, answer = client(method, path, json.dumps(body).encode())
        assert status < 500, (path, body)
        assert ("error" in answer) == (status != 200)
        statuses.add(status)
        if status == 200 and path.endswith("rows"):
            client.ok(*requests[-1])
    assert {200, 400} <= statuses


def test_a_restart_rebuilds_units_from_their_requests(folder, model, tmp_path):
    """One row came twice, the second time with its treatment. Without a token, no page may call."""
    rows = rows_of(clinic(), "000")
    with served(folder / "model", "--store", tmp_path / "store") as (_, port):
        for some in ([*rows[:2], rows[2] | {"vent": None}], rows[2:4]):
            Client(port).ok("POST", "/v1/units/000/rows", {"rows": some})
        for headers in (
            {"Origin": "null"},
            {"Host": "page.example"},
            {"Sec-Fetch-Site": "cross-site"},
        ):
            assert Client(port, headers)("GET", "/v1/units/000/rows")[0] == 403
        for host in ("localhost", "LOCALHOST:80", "[::1]:8000"):
            Client(port, {"Host": host}).ok("GET", "/v1/units/000/rows")
    with served(folder / "model", "--store", tmp_path / "store") as (_, port):
        answer = Client(port).ok("POST", "/v1/units/000/predict", QUESTION)
    same(pd.DataFrame(answer["rows"]), model.predict(rows[:4], PLANS, 4))


def test_another_address_needs_a_good_token(folder, tmp_path):
    from ctfast.serving.http.running import read_token

    assert read_token("::1", None) is read_token("localhost", None) is None
    (tmp_path / "short").write_text("\n")
    for host, path, message in [
        ("0.0.0.0", None, "needs --token-file"),
        ("", None, "needs --token-file"),
        ("127.0.0.1", tmp_path / "short", "at least 8"),
        ("127.0.0.1", tmp_path / "absent", "cannot read"),
    ]:
        with pytest.raises(ctfast.InputError, match=message):
            read_token(host, path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_killed_server_keeps_what_it_acknowledged(tmp_path):
    rows, difference = survive(tmp_path, kills=3)
    assert rows > 0
    assert difference < 1e-4


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stopped_server_leaves_every_row_in_the_one_file(folder, table, tmp_path, how):
    """A client has stalled in the middle of its request."""
    rows = rows_of(table, "000")
    with (
        served(folder / "model", "--store", tmp_path / "store") as (process, port),
        socket.create_connection(("127.0.0.1", port)) as stalled,
    ):
        if how == signal.SIGTERM:
            stalled.sendall(
                b"POST /v1/rows HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
            )
        Client(port).ok("PUT", "/v1/units/000/rows", {"rows": rows})
        process.send_signal(how)
        assert process.wait(60) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    with closing(sqlite3.connect(tmp_path / "store")) as database:
        assert database.execute("SELECT count(*) FROM rows").fetchone() == (len(rows),)


def test_an_id_that_is_not_utf8_is_refused(client):
    rows = {"rows": [{"hour": 0}]}
    assert client("PUT", "/v1/units/M%FCller/rows", rows) == (
        400,
        {"error": "a unit's id must be percent-encoded UTF-8"},
    )
    client.ok("PUT", "/v1/units/M%C3%BCller/rows", rows)


def test_many_units_in_one_request(client, model, table):
    units = ["009", "004", "006"]
    histories = [rows_of(table, unit) for unit in units]
    for part in (slice(-1), slice(-1, None)):
        rows = [row for own in histories for row in own[part]]
        assert client.ok("POST", "/v1/rows", {"rows": rows})["added"] == len(rows)
    wrong = [histories[0][-1] | {"bp": 1.0}, histories[1][-1] | {"hr": "high"}]
    assert client("POST", "/v1/rows", {"rows": wrong})[0] == 400
    answer = client.ok("POST", "/v1/units/predict", QUESTION | {"units": units})
    same(pd.DataFrame(answer["rows"]), pd.concat(model.predict(x, PLANS, 4) for x in histories))
    assert client("POST", "/v1/units/predict", QUESTION | {"units": ["009", "absent"]})[0] == 404


def test_a_client_that_shuts_its_sending_side_is_answered(port):
    with socket.create_connection(("127.0.0.1", port)) as probe:
        probe.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        probe.shutdown(socket.SHUT_WR)
        assert probe.makefile("rb").read().endswith(b'{"status":"ok"}')


@pytest.mark.parametrize("name", ["vent", "drug", "dose", "interval"])
def test_a_number_too_large_for_a_float_is_refused(client, table, name):
    body = {"history": rows_of(table, "000"), "plans": {"on": dict(PLANS["on"])}, "horizon": 2}
    (body if name == "interval" else body["plans"]["on"])[name] = 10**400
    status, answer = client("POST", "/v1/predict", body)
    assert status == 400 and name in answer["error"]
