"""Serving: `start`, `append` and `predict` against reading the whole history."""

import copy
import pickle

import pandas as pd
import pytest
from tables import PLANS, clinic, quick_fit, same

import ctfast
from ctfast.backends.cpu import Cpu


@pytest.mark.parametrize(
    "options", [{}, {"context": 3}, {"backend": "reference"}, {"covariates": []}]
)
def test_appending_equals_reading_everything_again(options):
    table = clinic(5, longest=40)
    model = quick_fit(table, epochs=1, **options)
    state = model.start(table[table["hour"] < 1])  # the units that start later arrive by `append`
    for begin, end in [(1, 2), (2, 3), (3, 18), (18, 19), (19, 50)]:
        state.append(table[table["hour"].between(begin, end - 1)].sample(frac=1, random_state=0))
        same(state.predict(PLANS, horizon=4), model.predict(table[table["hour"] < end], PLANS, 4))


def test_a_state_with_a_context_stays_bounded():
    table = clinic(2, longest=150)
    model = quick_fit(table, epochs=1, context=5)
    state = model.start(table[table["hour"] < 70])
    state.append(table[table["hour"] >= 70])
    same(state.predict(PLANS, 4), model.predict(table, PLANS, 4))
    assert all(shard.cache.memory.shape[-1] == 16 for shard in state._cached.shards[0])


@pytest.mark.parametrize("how", ["zero", "previous"])
def test_appending_fills_gaps_as_reading_does(table, how):
    model = quick_fit(table, missing_treatment=how)
    rows = table[table["id"] == "000"].drop([6, 7])
    rows.loc[[5, 9], ["vent", "drug", "dose"]] = None
    state = model.start(rows[rows["hour"] <= 5])
    state.append(rows[rows["hour"] > 5])
    same(state.predict(PLANS, 4), model.predict(rows, PLANS, 4))


def test_a_treatment_can_be_supplied_after_it_was_decided(model, table):
    rows = table[table["id"] == "000"]
    state = model.start(rows[:6].assign(vent=rows["vent"].mask(rows["hour"] == 5)))
    with pytest.raises(ctfast.InputError, match="'vent' is missing for unit '000' at time 5"):
        state.append(rows[6:8])
    with pytest.raises(ctfast.InputError, match="'size' for unit '000' at time 5 differs"):
        state.append(rows[5:8].assign(size=1.0))
    state.append(rows[5:8])
    same(state.predict(PLANS, 4), model.predict(rows[:8], PLANS, 4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.assign(hour=rows["hour"] - 1), "at time 5 is not later"),
        (lambda rows: rows.assign(hour=[6, 6]), "more than one row"),
        (
            lambda rows: rows.assign(ward="east" if rows["ward"].iloc[0] == "west" else "west"),
            "'ward' changes",
        ),
        (lambda rows: rows.assign(hour=[6, 9]), "'vent' is missing for unit '000' at time 7"),
    ],
)
def test_a_bad_append_changes_nothing(model, table, change, message):
    rows = table[table["id"] == "000"]
    state = model.start(rows[:6])
    with pytest.raises(ctfast.InputError, match=message):
        state.append(change(rows[6:8]))
    state.append(rows[6:8])
    same(state.predict(PLANS, 4), model.predict(rows[:8], PLANS, 4))


def test_a_state_refuses_an_earlier_origin(model, table):
    plan = pd.DataFrame([{"plan": "p", "step": 1, "origin": 2, **PLANS["on"]}])
    with pytest.raises(ctfast.InputError, match="a plan starts earlier"):
        model.start(table).predict(plan, 1)


def test_an_interrupted_append_changes_nothing(model, table, monkeypatch):
    advance, calls = Cpu.advance, iter(range(100))

    def interrupted(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return advance(*arguments)

    early, state = table["hour"] < 6, model.start(table[table["hour"] < 6])
    before = state.predict(PLANS, 4)
    monkeypatch.setattr(Cpu, "advance", interrupted)
    with pytest.raises(KeyboardInterrupt):
        state.append(table[~early])
    assert state.predict(PLANS, 4).equals(before)
    state.append(table[~early])
    same(state.predict(PLANS, 4), model.predict(table, PLANS, 4))


def test_one_growing_unit_does_not_enlarge_the_others(model):
    table = clinic(40, longest=300)
    table = table[(table["hour"] < 5) | (table["id"] == "000")]
    state = model.start(table[table["hour"] < 5])
    state.append(table[table["hour"] >= 5])
    same(state.predict(PLANS, 4), model.predict(table, PLANS, 4))
    room = sum(shard.cache.memory[:, 0].numel() for shard in state._cached.shards[0])
    assert room <= 2 * 304 + 39 * 16


@pytest.mark.parametrize(
    "make", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_and_its_original_go_their_own_ways(either, table, make):
    early, late = table[table["hour"] < 5], table[table["hour"].between(5, 6)]
    state = either.start(early)
    ways = [(state, late), (make(state), late.assign(bp=late["bp"] + 9, vent=1 - late["vent"]))]
    for one, rows in ways:
        one.append(rows[rows["hour"] == 5])
    for one, rows in ways:
        one.append(rows[rows["hour"] == 6])
        same(one.predict(PLANS, 4), either.predict(pd.concat([early, rows]), PLANS, 4))


def test_changing_an_answer_does_not_change_the_next(model, table):
    state = model.start(table)
    first = state.predict(PLANS, 4)
    want = first.copy()
    first.loc[0, "plan"] = "changed"
    first.index.name = first.columns.name = "changed"
    pd.testing.assert_frame_equal(state.predict(PLANS, 4), want)
