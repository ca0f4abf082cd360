"""Input past a stated limit is refused before memory is allocated for it."""

import os
import tracemalloc

import pandas as pd
import pytest
from tables import PLANS, clinic, quick_fit

import ctfast
from ctfast.base import limits

ON = {"on": PLANS["on"]}


def mistyped_year(table):
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(table["hour"], "s")
    return table.assign(hour=times.mask(table.index == 3, pd.Timestamp("2204-01-01")))


def many_levels():
    return clinic(100).assign(rhythm=lambda t: "code " + t.index.astype(str) + "x")


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m, t: m.predict(t, ON, 10**9), "horizon must be"),
        (
            lambda m, t: m.predict(t, dict.fromkeys(range(2000), ON["on"]), 10**4),
            "10,000,000 steps",
        ),
        (
            lambda m, t: m.predict(t, dict.fromkeys(range(70), ON["on"]), 10**4, origins="all"),
            "limit is 200,000,000",
        ),
        (lambda m, t: m.predict(t, ON, 4, draws=10**9), "draws must be"),
        (lambda m, t: m.predict(t, ON, 10**4, draws=10**5), "limit of 2 GB"),
        (lambda m, t: m.predict(t.assign(hour=t["hour"] * 10**6), ON, 4), "16,777,216 a unit"),
        (lambda m, t: quick_fit(mistyped_year(t)), "2204.*mistyped time"),
        (lambda m, t: quick_fit(many_levels(), categorical="rhythm"), "limit is 1,000"),
        (lambda m, t: quick_fit(t, hidden=60_000), "parameters"),
        (lambda m, t: quick_fit(t, refits=10**6), "refits must be"),
    ],
    ids=range(10),
)
def test_a_request_past_a_limit_is_refused_at_once(sampler, table, ask, message):
    tracemalloc.start()
    try:
        with pytest.raises(ctfast.InputError, match=message):
            ask(sampler, table)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()


def test_a_model_file_past_the_limit_is_not_read(model, tmp_path):
    model.save(tmp_path / "model")
    os.truncate(tmp_path / "model", limits.MODEL_BYTES + 1)  # sparse
    with pytest.raises(ctfast.InputError, match="limit of 32 GB"):
        ctfast.load(tmp_path / "model")
