"""Kills a server under load, many times, and holds what it kept against what it acknowledged."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path

import numpy as np

from bench.clients import Client, served
from bench.tables import fit_table, random_plans, random_table

_STEPS = 4000


def _feed(port: int, unit: int, rows: list[dict], acknowledged: list[int]) -> None:
    """Until the server is gone. A request that was cut off is sent again, as a client would."""
    client = Client(port)
    try:
        while acknowledged[unit] < _STEPS - 3:
            count = 1 + acknowledged[unit] % 3
            some = rows[acknowledged[unit] : acknowledged[unit] + count]
            client.ok("POST", f"/v1/units/{unit}/rows", {"rows": some})
            acknowledged[unit] += count
            time.sleep(0.002)
    except (OSError, HTTPException):
        return


def survive(folder: Path, kills: int, units: int = 8) -> tuple[int, float]:
    """The rows that were acknowledged, and the answers' largest difference from `predict`."""
    model = fit_table(random_table(40, 12, 3), epochs=1)
    model.save(folder / "model")
    table = random_table(units, _STEPS, 3, seed=1)
    rows = [own.to_dict("records") for _, own in table.groupby("unit")]
    plans, _ = random_plans(2, 3)
    acknowledged = [0] * units
    pause = random.Random(0)
    difference = 0.0
    for round_ in range(kills + 1):
        with served(folder / "model", "--store", folder / "store") as (process, port):
            client = Client(port)
            for unit in np.flatnonzero(acknowledged).tolist():
                question = {"plans": plans, "horizon": 3}
                got = client.ok("POST", f"/v1/units/{unit}/predict", question)["rows"]
                kept = got[0]["origin"] + 1
                if kept not in (
                    acknowledged[unit],
                    acknowledged[unit] + 1 + acknowledged[unit] % 3,
                ):
                    raise AssertionError(
                        f"{kept} rows were kept, of {acknowledged[unit]} acknowledged"
                    )
                want = model.predict(rows[unit][:kept], plans, 3)["y"]
                difference = max(difference, np.abs([x["y"] for x in got] - want).max())
            if round_ == kills:
                break
            with ThreadPoolExecutor(units) as pool:
                feeding = [pool.submit(_feed, port, *x, acknowledged) for x in enumerate(rows)]
                time.sleep(pause.uniform(0.1, 0.25))
                process.kill()
                for each in feeding:
                    each.result()
    return sum(acknowledged), difference
