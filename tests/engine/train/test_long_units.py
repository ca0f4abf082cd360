"""Tests long units: a context, training windows, validation on their ends, and chunked rollouts."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from tables import same

import ctfast
from ctfast.engine import prefill
from ctfast.engine.train import loader

ROLES = {"unit": "u", "time": "t", "treatments": "a", "outcomes": "y", "progress": False}
PLANS = {"on": {"a": 1}, "off": {"a": 0}}


def series(lengths):
    rng = np.random.default_rng(0)
    t = np.concatenate([np.arange(n) for n in lengths])
    a = rng.integers(0, 2, len(t))
    y = np.sin(t / 5) + np.roll(a, 1) + rng.normal(0, 0.1, len(t))
    return pd.DataFrame({"u": np.repeat(np.arange(len(lengths)), lengths), "t": t, "a": a, "y": y})


def test_a_context_is_chosen_only_for_long_units():
    def context(longest, **options):
        return ctfast.fit(series([longest, 9]), epochs=1, **ROLES, **options).settings["context"]

    assert [context(300), context(2100), context(2100, context=None), context(300, context=7)] == [
        None,
        64,
        None,
        7,
    ]


@pytest.mark.parametrize("method", ["paper", "iterated"])
def test_windows_give_the_losses_of_whole_units(monkeypatch, method):
    options = {"context": 9, "layers": 2, "dropout": 0, "crop": 0, "epochs": 2, "batch_size": 1000}
    options |= ROLES | {"method": method}
    logs = []
    for window in (40, 10_000):
        monkeypatch.setattr(loader, "_WINDOW", window)
        logs.append(ctfast.fit(series([900, 333, 2]), **options).training_log)
    same(*logs)


@pytest.mark.parametrize("method", ["paper", "iterated"])
def test_few_long_units_are_validated_on_their_ends(method):
    table = series([400, 200])
    changed = table.assign(y=table["y"].mask(table["t"] >= np.where(table["u"] == 0, 360, 180), 9))
    logs = [ctfast.fit(x, epochs=2, method=method, **ROLES).training_log for x in (table, changed)]
    assert logs[0]["outcome_loss"].equals(logs[1]["outcome_loss"])
    assert (logs[1]["validation_loss"] > 3 * logs[0]["validation_loss"]).all()


def test_one_unit_is_enough_to_learn_from():
    table = series([3000])
    model = ctfast.fit(table, epochs=30, **ROLES)
    assert model.effect(table, PLANS, 1, baseline="off", origins="all")[
        "y"
    ].mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("method", ["paper", "iterated"])
def test_reading_in_stretches_changes_no_prediction(monkeypatch, method):
    table = series([300, 50])
    model = ctfast.fit(table, epochs=1, context=9, layers=2, method=method, **ROLES)
    whole = model.predict(table, PLANS, 3, origins="all")
    monkeypatch.setattr(prefill, "_STRETCH", 23)
    same(model.predict(table, PLANS, 3, origins="all"), whole)


def test_memory_follows_the_rows_not_the_longest_unit():
    """Padding every unit to the longest would take 80 MB for each column."""
    table = series([2000] + [3] * 10_000)
    ctfast.fit(table[:100], epochs=1, **ROLES)
    tracemalloc.start()
    ctfast.fit(table, epochs=1, **ROLES).predict(table, PLANS, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_a_validation_part_without_outcomes_does_not_stop_training():
    table = series([400, 400])
    with pytest.warns(UserWarning, match="no measured outcome"):
        model = ctfast.fit(table.assign(y=table["y"].mask(table["t"] > 350)), epochs=3, **ROLES)
    assert model.settings["best_epoch"] == 3
