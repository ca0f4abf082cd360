"""The server's units and their store, without HTTP."""

import asyncio
import json
import random
import shutil
import sqlite3
from contextlib import closing, contextmanager, suppress
from unittest.mock import patch

import pandas as pd
import pytest
from tables import BOTH_PLANS, FORMATS, PLANS, panel, panel_fit, same

import ctfast
from ctfast import InputError
from ctfast.engine.backends.cpu import Cpu

UnitService = pytest.importorskip("ctfast.serving.http.service").UnitService
stores = pytest.importorskip("ctfast.serving.http.store")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROW = {"t": 0, "a": 1, "y": 0.5, "x": 0.1}


class Server:
    def __init__(self, model, store):
        self.store = store
        self.service = UnitService(model._fitted, model._ensemble, store)

    def write(self, unit, *rows, afresh=False):
        return asyncio.run(
            self.service.write(str(unit), json.dumps({"rows": rows}).encode(), afresh)
        )

    def remove(self, unit):
        asyncio.run(self.service.remove(str(unit)))

    def predict(self, unit, plans=BOTH_PLANS, horizon=2):
        body = json.dumps({"plans": plans, "horizon": horizon}).encode()
        answer = asyncio.run(self.service.predict_units(str(unit), body))
        return pd.DataFrame(json.loads(stores.orjson.dumps(answer))["rows"])


@contextmanager
def serving(model, path):
    with closing(stores.Store(path)) as store:
        yield Server(model, store)


@pytest.fixture(scope="module")
def models():
    table = panel()
    hourly = table.assign(t=pd.Timestamp("2024-03-01") + pd.to_timedelta(table["t"], "h"))
    hourly["a"] *= 1 + table["id"] % 3
    return {
        "rows": panel_fit(table),
        "filled": panel_fit(table, missing_treatment="zero", method="paper"),
        "within-row": panel_fit(table, treatment_timing="within-row"),
        "bins": panel_fit(hourly, every="1h", summed="a", missing_treatment="zero"),
        "spells": panel_fit(
            table.eval("t = 3 * t").eval("stop = t + 3"), time=("t", "stop"), every=3
        ),
    }


def random_row(kind, pick, position):
    """Mostly the next row, and otherwise one at an earlier or a later time."""
    time = max(position + pick.choice([0] * 8 + [-1, -2, 1]), 0)
    row = {
        "t": time,
        "a": pick.randrange(2),
        "x": pick.randrange(3) / 2,
        "y": pick.randrange(3) / 2,
    }
    if kind == "bins":
        row |= {
            "t": str(pd.Timestamp("2024-03-01") + pd.Timedelta(minutes=40 * time)),
            "a": pick.randrange(3),
        }
    if kind == "spells":
        row |= {"t": 2 * time, "stop": 2 * time + pick.choice([2] * 6 + [3])}
    return {name: x for name, x in row.items() if name in ("t", "stop") or pick.random() < 0.9}


def respelled(row, pick):
    if isinstance(row["t"], str):
        row = row | {"t": row["t"].replace(" ", "T")[: pick.choice([16, 19])]}
    return {
        name: x if isinstance(x, str) else pick.choice([x, float(x), str(x)])
        for name, x in row.items()
    }


def applied(table, request, summed):
    """The rule of the docs, on rows whose spelling is plain."""
    table, new = list(table), []
    for row in request:
        at = [
            k for k, x in enumerate(table) if (x["t"], x.get("stop")) == (row["t"], row.get("stop"))
        ]
        about = [k for k in at if not summed or len({table[k].get("a"), row.get("a")} - {None}) < 2]

        def stands(k, name, about=about):
            later = [table[j][name] for j in about if j >= k and name in table[j]]
            return later[-1] if name in table[k] else None

        if not about:
            new.append(row)
        elif not any(all(stands(k, name) == x for name, x in row.items()) for k in about):
            old = table.pop(about[-1])
            (new if summed and "a" in row.keys() - old.keys() else table).append(old | row)
    return table + new


@pytest.mark.parametrize("kind", ["rows", "filled", "within-row", "bins", "spells"])
def test_any_split_into_requests_gives_predicts_answer_or_its_refusal(models, tmp_path, kind):
    model, pick = models[kind], random.Random(kind)
    tables, seen = {1: [], 2: []}, set()
    for _ in range(4):
        with serving(model, tmp_path / "store") as server:
            for _ in range(25):
                unit = pick.choice([1, 2])
                table = tables[unit]
                if table and pick.random() < 0.07:
                    server.remove(unit)
                    tables[unit] = []
                    continue
                request = [
                    random_row(kind, pick, len(table) + k) for k in range(pick.choice([1, 1, 2, 3]))
                ]
                if table and pick.random() < 0.4:  # a retry, or a correction
                    change = pick.choice([{}, {"y": pick.randrange(3) / 2}, {"a": 1}, {"x": 0.5}])
                    request = [pick.choice(table[-3:]) | change, *request[1:]]
                after = applied(table, request, kind == "bins")
                sent = [respelled(row, pick) for row in request]
                try:
                    want = model.predict([row | {"id": unit} for row in after], BOTH_PLANS, 2)
                except InputError:
                    with pytest.raises(InputError):
                        server.write(unit, *sent)
                    seen.add("refused")
                    continue
                counts = server.write(unit, *sent)
                seen |= {name for name, count in counts.items() if count}
                tables[unit] = after
                same(server.predict(unit)[["step", "y"]], want[["step", "y"]])
    assert seen >= {"added", "corrected", "repeated", *["refused"] * (kind != "bins")}


def test_when_a_dose_counts_again(models, tmp_path):
    first, last = (ROW | {"t": f"2024-03-01T{x}"} for x in ("08:00", "10:00"))
    dose = {"t": "2024-03-01T08:30", "a": 1}
    with serving(models["bins"], tmp_path / "store") as server:
        for unit, (requests, total) in enumerate(
            [
                ([[dose], [dose | {"t": "2024-03-01 08:30:00", "a": "1.0"}]], 1),
                ([[dose], [dose | {"x": 0.1}], [dose]], 1),
                ([[dose, dose], [dose, dose]], 2),
                ([[dose], [dose | {"key": "b"}], [dose | {"key": "b"}]], 2),
                ([[dose], [dose | {"a": 2}]], 3),
                ([[dose | {"a": None, "x": 1}], [dose, dose]], 2),
                ([[dose | {"key": 7}], [dose | {"key": 7.0}], [dose | {"key": "", "a": 2}]], 3),
                ([[dose | {"key": 7}], [dose | {"key": 7, "a": 2}]], 2),
            ]
        ):
            for rows in ([first], *requests, [last]):
                server.write(unit, *rows)
            given = [x.cells["a"] for x in server.store.rows(str(unit))]
            assert sum(given) == total + 2


def test_a_retrained_model_names_what_a_unit_lacks(models, tmp_path):
    narrow = panel_fit(panel(), covariates=None)
    with serving(narrow, tmp_path / "store") as server:
        server.write(1, {"t": 0, "a": 1, "y": 0.5})
        server.write(1, ROW | {"x": 123.456})
        server.write(2, {"t": 0, "y": 1})
    assert b"123.456" not in (tmp_path / "store").read_bytes()
    with serving(models["rows"], tmp_path / "store") as server:
        for call in (server.predict, lambda unit: server.write(unit, ROW | {"t": 1})):
            with pytest.raises(InputError, match="stored rows lack 'x'"):
                call(1)
        server.predict(2)
        server.write(1, ROW, {"t": 1, "x": 0.3}, afresh=True)
    with serving(narrow, tmp_path / "store") as server:
        want = narrow.predict([ROW | {"id": 1}, {"id": 1, "t": 1}], BOTH_PLANS, 2)
        same(server.predict(1), want)


@pytest.mark.parametrize("version", [1, 2])
def test_a_store_of_each_version_opens_whole(tmp_path, version):
    """Unit 000 was sent a row at a time, each first without its treatments. No row has 'x'. The
    second store is the first, converted."""
    model = ctfast.load(FORMATS / "v5.safetensors")
    history = pd.read_csv(FORMATS / "history.csv", dtype={"id": str})
    path = shutil.copy(FORMATS / f"v{version}.store", tmp_path / "store")
    with serving(panel_fit(panel().rename(columns={"t": "hour"}), time="hour"), path) as server:
        assert "lack 'a', 'y', 'x'" in server.service.units.unread["000"]
    for _ in range(2):
        with serving(model, path) as server:
            for unit, rows in history.groupby("id"):
                same(server.predict(unit, PLANS, 4), model.predict(rows, PLANS, 4))
                assert len(server.store.rows(unit)) == len(rows)


def test_a_deleted_unit_is_gone_from_the_disk_at_once(tmp_path):
    pick = random.Random(0)
    units = [f"MRN{pick.randrange(10**7):07}q" for _ in range(150)]
    with closing(stores.Store(tmp_path / "store")) as store:
        for _ in range(12):
            rows = {x: [stores.Row({"note": x * pick.randrange(1, 60)})] for x in units}
            store.write({unit: stores.Change(x) for unit, x in rows.items()})
        gone = pick.sample(units, 100)
        for unit in gone:
            store.write({unit: stores.Change([], store.removal(unit))})
        held = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert {x for x in units if x.encode() in held} == set(units) - set(gone)


def test_a_store_is_private_has_one_server_and_can_be_backed_up(models, tmp_path):
    path = tmp_path / "store"
    path.touch(0o644)
    with serving(models["rows"], path) as server:
        server.write(1, ROW)
        assert {x.stat().st_mode & 0o777 for x in tmp_path.iterdir()} == {0o600}
        with pytest.raises(InputError, match="another server"):
            stores.Store(path)
        with closing(sqlite3.connect(path)) as reader:
            reader.execute("VACUUM INTO ?", [str(tmp_path / "copy")])
        with serving(models["rows"], tmp_path / "copy") as other:
            same(other.predict(1), server.predict(1))
    path.chmod(0o400)
    with pytest.raises(InputError, match="is read-only"):
        stores.Store(path)


def test_a_file_that_is_no_store_is_left_alone(tmp_path):
    sqlite3.connect(tmp_path / "other").executescript("CREATE TABLE notes (text)")
    (tmp_path / "text").write_text("id,hour\n" * 100)
    for path in (tmp_path / "other", tmp_path / "text"):
        before = path.read_bytes(), path.stat().st_mode
        with pytest.raises(InputError, match=r"not a (store|database)"):
            stores.Store(path)
        assert (path.read_bytes(), path.stat().st_mode) == before


def test_a_row_that_the_store_refused_is_not_in_the_state(models, tmp_path):
    with serving(models["rows"], tmp_path / "store") as server:
        server.write(1, ROW)
        server.store._database.execute("PRAGMA query_only = ON")
        with pytest.raises(stores.StoreError):
            server.write(1, ROW | {"t": 1})
        assert server.predict(1)["origin"][0] == 0


def test_requests_that_arrive_together_share_a_kernel_call_and_a_commit(models):
    server = Server(models["rows"], stores.Store(None))
    for unit in range(4):
        server.write(unit, ROW | {"y": unit})
    row = json.dumps({"rows": [ROW | {"t": 1}]}).encode()
    question = json.dumps({"plans": BOTH_PLANS, "horizon": 2}).encode()

    async def together(job, body):
        return await asyncio.gather(*(job(str(unit), body) for unit in range(4)))

    def counted(kind, name):
        return patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))

    with (
        counted(stores.Store, "write") as commit,
        counted(Cpu, "extend") as extend,
        counted(Cpu, "forecast") as forecast,
    ):
        asyncio.run(together(server.service.write, row))
        answers = asyncio.run(together(server.service.predict_units, question))
    assert (commit.call_count, extend.call_count, forecast.call_count) == (1, 1, 1)
    for unit, answer in enumerate(answers):
        same(pd.DataFrame(json.loads(stores.orjson.dumps(answer))["rows"]), server.predict(unit))


def test_a_units_times_keep_their_own_offset(models):
    server = Server(models["bins"], stores.Store(None))
    times = ["2024-03-01T08:00:00", "2024-03-01T08:00:00+02:00", "2024-03-01T08:00:00-05:00"]
    for unit, time in enumerate(times):
        server.write(unit, ROW | {"t": time})
    assert [server.predict(unit)["origin"][0] for unit in range(3)] == times


def test_a_row_with_another_key_corrects_nothing(models):
    server = Server(models["bins"], stores.Store(None))
    first, second = (ROW | {"t": "2024-03-01T08:00", "y": y, "key": y} for y in (1, 2))
    assert [server.write(1, x)["repeated"] for x in (first, second, first)] == [0, 0, 1]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("rows", [{}, {"t": 1, "a": 2}, {"t": 2}]),
        ("rows", [{}, {"t": 1, "x": "yes"}, {"t": 2}]),
        ("bins", [{"t": "03/13/2024 08:00"}, {"t": "2024-03-13T09:00"}]),
    ],
)
def test_what_was_acknowledged_can_be_read_after_a_restart(models, tmp_path, kind, changes):
    with serving(models[kind], tmp_path / "store") as server:
        for change in changes:
            with suppress(InputError):
                server.write(1, ROW | change)
        want = server.predict(1)
    with serving(models[kind], tmp_path / "store") as server:
        same(server.predict(1), want)


def test_units_of_other_columns_can_be_deleted(models, tmp_path):
    of_sites = panel_fit(panel().assign(site="A"), unit=["site", "id"])
    for before, after, unit in ((of_sites, models["rows"], "A,1"), (models["rows"], of_sites, "1")):
        with serving(before, tmp_path / "store") as server:
            server.write(unit, ROW)
        with serving(after, tmp_path / "store") as server:
            with pytest.raises(InputError, match=f"the unit '{unit}' cannot be read"):
                server.predict(unit)
            server.remove(unit)
            assert server.store.units() == []
