"""Tests `start`, `append` and `predict` against reading the whole history."""

import copy
import pickle
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from tables import FORMATS, PLANS, clinic, followed, followed_fit, quick_fit, same

import ctfast
from ctfast.base.errors import collected
from ctfast.engine.backends.cpu import Cpu
from ctfast.serving.appending import later_rows
from ctfast.serving.next_rows import NextRows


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
    assert state._cached.pool.floats <= 2 * 48 * model._fitted.config.cached
    assert all(len(record.inputs) <= 9 for record in state._cached.records.values())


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
    extend, calls = Cpu.extend, iter(range(100))

    def interrupted(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return extend(*arguments)

    early, state = table["hour"] < 6, model.start(table[table["hour"] < 6])
    before = state.predict(PLANS, 4)
    monkeypatch.setattr(Cpu, "extend", interrupted)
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
    assert state._cached.pool.floats / model._fitted.config.cached <= 2 * 304 + 64 * 16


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


def dicts(rows):
    """Gives rows as JSON would bring them, without what was not measured."""
    return [
        {k: x for k, x in row.items() if x == x and x is not None}
        for row in rows.to_dict("records")
    ]


def test_a_state_follows_its_admissions_corrections_and_discharges(either, tmp_path):
    rng = np.random.default_rng(0)
    full = dict(list(clinic(12, longest=40).groupby("id")))
    present, state = {}, either.start()
    for turn in range(60):
        unit = str(rng.choice(list(full)))
        held = len(present.get(unit, ()))
        if held and turn % 7 == 0:
            state.remove([unit])
            del present[unit]
        elif held and turn % 5 == 0:
            full[unit] = full[unit].assign(bp=full[unit]["bp"] + 1)
            present[unit] = full[unit][: rng.integers(1, held + 1)]
            state.replace(present[unit])
        elif len(rows := full[unit][held : held + rng.choice([1, 1, 2, 20])]):
            state.append(dicts(rows) if turn % 3 else rows)
            present[unit] = full[unit][: held + len(rows)]
        if turn % 20 == 19:
            state.save(tmp_path / "state")
            state = either.restore(tmp_path / "state")
        assert state.units == sorted(present)
        if turn % 6 == 5:
            some = list(present)[:: rng.integers(1, 4)]
            want = either.predict(pd.concat(present[x] for x in some), PLANS, 4, **few(either))
            same(state.predict(PLANS, 4, units=some, **few(either)), want)
    state.remove(state.units)
    assert state._cached.pool.floats == 0
    with pytest.raises(ctfast.InputError, match="has no units"):
        state.predict(PLANS, 4)


def few(model):
    return {"draws": 3} if model.settings["method"] == "g-computation" else {}


def dated(**options):
    table = clinic()
    return table.assign(
        hour=pd.Timestamp("2024-03-30", **options) + pd.to_timedelta(table["hour"], "h")
    )


USUAL = {
    "next-row": lambda: (clinic(), quick_fit, {}),
    "same-row": lambda: (clinic(), quick_fit, {"treatment_timing": "same-row"}),
    "filled": lambda: (clinic(), quick_fit, {"missing_treatment": "previous", "context": 2}),
    "dates": lambda: (dated(), quick_fit, {}),
    "zoned": lambda: (dated(tz="Europe/Berlin"), quick_fit, {"every": "1h"}),
    "two columns": lambda: (clinic(), quick_fit, {"unit": ["ward", "id"]}),
    "events": lambda: (followed(), followed_fit, {}),
    "next-row events": lambda: (followed(), followed_fit, {"treatment_timing": "next-row"}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", USUAL)
def test_a_usual_dict_is_read_as_a_frame_would_be_and_any_other_is_left_to_one(case):
    """Cells are spoiled at random. Whatever the quick reader takes, the other takes silently."""
    table, fit, options = USUAL[case]()
    model = fit(table, epochs=1, **options)
    schema, rng = model._fitted.schema, np.random.default_rng(0)
    oddities = [
        2**70,
        np.float32(0.1),
        np.int32(1),
        np.ones(1),
        np.array(1),
        b"1",
        None,
        np.nan,
        0,
        1,
        1.0,
        0.5,
        2,
        True,
        "1",
        "low",
        "WEST",
        "new",
        9999,
        1e200,
        [1],
    ]
    reader = NextRows(schema, model._ensemble.runners[0])
    taken = 0
    for _, rows in list(table.groupby("id"))[:14]:
        rows = rows.to_dict("records")
        cached = model.start(rows[:1])._cached
        for row in rows[1:8]:
            for spoiled in (True, True, False):
                name = rng.choice(schema.roles.columns)
                given = [row | {name: oddities[rng.integers(len(oddities))]} if spoiled else row]
                if isinstance(given[0][schema.roles.time], pd.Timestamp) and rng.random() < 0.5:
                    given = [given[0] | {"hour": given[0]["hour"].isoformat()}]
                if quick := reader.read(cached.calendar, cached.records, given):
                    taken += not spoiled
                    with collected() as warnings:
                        slow = later_rows(schema, cached.calendar, cached.records, given)
                    assert not warnings
                    assert quick.calendar == slow.calendar
                    ((got,), (want,)) = quick.records.values(), slow.records.values()
                    assert (got.first, got.length) == (want.first, want.length)
                    np.testing.assert_array_equal(got.last_row, want.last_row)
                    np.testing.assert_allclose(got.inputs, want.inputs, rtol=1e-6, atol=1e-7)
                    want = cached._kept(want, *cached.records.values())
                    np.testing.assert_allclose(got.sums, want.sums, rtol=1e-5, atol=1e-6)
                    np.testing.assert_allclose(got.values, want.values, rtol=1e-5, atol=1e-6)
            cached.take(later_rows(schema, cached.calendar, cached.records, [row]), False)
    assert taken >= 25


def test_usual_dicts_make_no_frame(model, table, monkeypatch):
    state = model.start(table[table["hour"] < 5])
    rows = dicts(table[table["hour"].between(5, 6)])
    with monkeypatch.context() as patch:
        patch.setattr(pd, "DataFrame", None)
        state.append(rows)
    same(state.predict(PLANS, 4), model.predict(table[table["hour"] < 7], PLANS, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda state: state.predict(PLANS, 4, units=["000", "nobody"]), "no unit 'nobody'"),
        (lambda state: state.remove(["000", 0]), "no unit 0"),
        (lambda state: state.predict(PLANS, 4, units=[]), "units is empty"),
        (lambda state: state.append([]), "no rows"),
        (lambda state: state.append([3]), "row 1 must map columns"),
        (lambda state: state.append([{"id": "000", "hour": 5, "pb": 70}]), "'pb', which the model"),
        (lambda state: state.append([{"id": "000", "hour": 5, "bp": [1]}]), "single values"),
        (lambda state: state.replace([{"id": "000", "hour": 0.5}]), "whole numbers"),
    ],
)
def test_a_wrong_call_is_named_and_changes_nothing(model, table, call, message):
    state = model.start(table[table["hour"] < 5])
    before = state.predict(PLANS, 4)
    with pytest.raises(ctfast.InputError, match=message):
        call(state)
    assert state.predict(PLANS, 4).equals(before)


def test_a_state_file_is_refused_by_another_model_and_when_damaged(model, paper, table, tmp_path):
    path = tmp_path / "state"
    model.start(table).save(path)
    with pytest.raises(ctfast.InputError, match="saved by another model"):
        paper.restore(path)
    data = path.read_bytes()
    for damaged in (data[:-9], data[:-1] + bytes([data[-1] ^ 1])):
        path.write_bytes(damaged)
        with pytest.raises(ctfast.InputError, match="damaged"):
            model.restore(path)
    model.save(path)
    with pytest.raises(ctfast.InputError, match="not a saved state"):
        model.restore(path)
    model.start().save(path)
    assert model.restore(path).units == []


@pytest.mark.parametrize("name", ["v5", "v6"])
def test_a_stored_state_file_goes_on_as_its_history_does(name):
    model = ctfast.load(FORMATS / f"{name}.safetensors")
    history = pd.read_csv(FORMATS / "history.csv", dtype={"id": str})
    state = model.restore(FORMATS / f"{name}.state")
    state.append(history[history["hour"] >= 4])
    same(state.predict(PLANS, 4), model.predict(history, PLANS, 4))


def test_units_that_came_one_at_a_time_advance_together(model, table):
    state = model.start()
    for _, rows in table[table["hour"] < 9].groupby("id"):
        state.append(rows)
    with patch.object(Cpu, "forecast", autospec=True, side_effect=Cpu.forecast) as forecast:
        state.predict(PLANS, 4)
    assert forecast.call_count == 1


def test_days_keep_their_hour_across_a_clock_change():
    table = clinic()
    days = pd.Timestamp("2024-03-28") + pd.to_timedelta(table["hour"], "D")
    table["hour"] = days.dt.tz_localize("Europe/Berlin")
    model = quick_fit(table, epochs=1)
    rows = [
        row | {"hour": row["hour"].isoformat()} for row in dicts(table[table["id"] == "000"][:7])
    ]
    state = model.start(rows[:1])
    for row in rows[1:]:
        state.append([row])
        assert state.predict(PLANS, 4)["origin"][0].isoformat() == row["hour"]


@pytest.mark.filterwarnings("ignore:the plan")
def test_a_prepared_question_gives_predicts_numbers_in_the_order_asked(either, table):
    early = table.groupby("id").head(2)
    state = either.start(early)
    question = state.question(PLANS, 4)
    state.append(table.drop(early.index))
    want = state.predict(PLANS, 4)[["bp", "size"]].to_numpy().reshape(-1, 2, 4, 2)
    np.testing.assert_allclose(question(), want, rtol=1e-5)
    np.testing.assert_allclose(question(units=["007", "002"]), want[[7, 2]], rtol=1e-5)
    own = pd.DataFrame({"plan": "p", "id": "000", "step": [1], **PLANS["on"]})
    with pytest.raises(ctfast.InputError, match="the same for all units"):
        state.question(own, 1)


def test_a_saved_state_is_private_even_over_another_file(model, table, tmp_path):
    (tmp_path / "state").touch(0o644)
    model.start(table).save(tmp_path / "state")
    assert (tmp_path / "state").stat().st_mode & 0o777 == 0o600
