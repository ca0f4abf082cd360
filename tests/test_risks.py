"""Risks of events: in predictions, effects, states and searches."""

import numpy as np
import pandas as pd
import pytest
from devices import DEVICE
from tables import BOTH_PLANS, followed, followed_fit, same

import ctfast
from bench.accuracy.simulators.cohort import on_next_rows
from ctfast.engine.rollout import risks_of

EVENTS = ["event", "other"]
ENDINGS = [*EVENTS, "lost"]


def living(table):
    return table[table.groupby("id")[EVENTS].transform("sum").sum(axis=1) == 0]


def test_risks_follow_from_hazards():
    hazards = np.array([[0.1, 0.2], [0.5, 0.0], [0.9, 0.3], [0.5, 0.5]])
    last = [0.45 + 0.35 * 0.75, 0.2 + 0.35 * 0.25]  # the third step's are scaled to a sum of 1
    assert risks_of(hazards) == pytest.approx(np.array([[0.1, 0.2], [0.45, 0.2], last, last]))


def test_risks_never_fall_and_never_sum_past_one(of_events):
    asked = followed(20, 1), BOTH_PLANS, 18
    risks, hazards = (
        of_events.predict(*asked, origins="first", hazards=x)[EVENTS].to_numpy().reshape(-1, 18, 2)
        for x in (False, True)
    )
    assert (np.diff(risks, axis=1) > 0).all()
    assert risks.sum(-1).max() <= 1
    assert np.diff(risks, axis=1) == pytest.approx(
        (1 - risks.sum(-1))[:, :-1, None] * hazards[:, 1:]
    )


def test_an_average_effect_is_a_difference_of_risks(of_events):
    asked = followed(20, 1), BOTH_PLANS, 4
    for hazards in (False, True):
        options = {"origins": "first", "hazards": hazards}
        means = of_events.predict(*asked, **options).groupby(["plan", "step"])[EVENTS].mean()
        effect = of_events.average_effect(*asked, baseline="never", **options)
        same(effect[EVENTS], means.loc["always"] - means.loc["never"])


@pytest.mark.parametrize("timing", ["within-row", "next-row", "same-row"])
@pytest.mark.parametrize("method", ["iterated", "paper", "g-computation"])
def test_nothing_after_the_origin_changes_a_prediction(method, timing):
    table = followed()
    if timing != "within-row":
        table = on_next_rows(table)
    if timing == "same-row":
        table["a"] = table.groupby("id")["a"].shift()
    model = followed_fit(table, method=method, treatment_timing=timing, epochs=1)
    table = table[table.groupby("id")["t"].transform("max") > 2]
    unread = {"x": 3, "a": 2 + (timing == "same-row")}
    unread |= dict.fromkeys(["y", *ENDINGS], 3 - (timing == "within-row"))
    rng = np.random.default_rng(0)
    noise = {
        name: table[name].mask(table["t"] >= time, rng.choice([0, 1, np.nan], len(table)))
        for name, time in unread.items()
    }

    def predicted(rows):
        return model.predict(rows, BOTH_PLANS, 3, origins=[2])

    want = predicted(table)
    assert predicted(table.assign(**noise)).equals(want)
    assert predicted(table.assign(**noise).query("t <= 2")).equals(want)
    assert not predicted(table.assign(x=table["x"] + (table["t"] == 2))).equals(want)
    assert list(want["t"][:3] + (timing == "within-row")) == [3, 4, 5]


def test_a_state_takes_a_rows_treatment_and_outcomes_later(of_events):
    table = living(followed(30, 1))
    undecided = table.assign(**dict.fromkeys(["a", "y", *ENDINGS], np.nan))
    state = of_events.start(undecided[table["t"] == 0])
    for t in range(1, 6):
        state.append(pd.concat([table[table["t"] == t - 1], undecided[table["t"] == t]]))
        want = of_events.predict(table[table["t"] <= t], BOTH_PLANS, 3)
        same(state.predict(BOTH_PLANS, 3), want)
    whole = of_events.start(table[table["t"] < 2])
    whole.append(table[table["t"] >= 2])
    same(whole.predict(BOTH_PLANS, 3, hazards=True), state.predict(BOTH_PLANS, 3, hazards=True))


@pytest.mark.parametrize("timing", ["within-row", "next-row"])
def test_a_unit_that_has_ended_is_warned_of_and_takes_no_more_rows(timing):
    table = followed() if timing == "within-row" else on_next_rows(followed())
    model = followed_fit(table, treatment_timing=timing, epochs=1)
    unit = table[table["id"] == table.query("event == 1 and t > 1")["id"].min()]
    state = model.start(unit[:-1])
    state.append(unit[-1:])
    for ask in (
        lambda: model.predict(unit, BOTH_PLANS, 2),
        lambda: model.search(unit, 2, minimise="event"),
        lambda: state.predict(BOTH_PLANS, 2),
    ):
        with pytest.warns(UserWarning, match="1 units already have 'event'"):
            ask()
    with pytest.raises(ctfast.InputError, match="which ends that unit"):
        state.append(unit[-1:].assign(t=unit["t"].max() + 1, event=0))


def test_a_search_finds_the_plan_of_least_risk(of_events):
    table = followed(4, 1)
    found = of_events.search(table, 3, minimise="event", origins="first", supported=False, best=1)
    plans = {k: {"a": [k >> 2, k >> 1 & 1, k & 1]} for k in range(8)}
    every = of_events.predict(table, plans, 3, origins="first").query("step == 3")
    best = every.loc[every.groupby("id")["event"].idxmin()]
    same(found.query("step == 3")[["y", *EVENTS]], best[["y", *EVENTS]])
    assert list(found.query("step == 3")["score"]) == pytest.approx(list(best["event"]), abs=1e-5)


@pytest.mark.parametrize("name", ["reference", pytest.param("triton", marks=pytest.mark.triton)])
def test_the_backends_agree(of_events, name, tmp_path):
    of_events.save(tmp_path / "model")
    device = DEVICE if name == "triton" else "cpu"
    other = ctfast.load(tmp_path / "model", backend=name, device=device)
    options = {"origins": "first", "draws": 2 if of_events.settings["method"][0] == "g" else None}
    same(*(x.predict(followed(2, 1), BOTH_PLANS, 2, **options) for x in (other, of_events)))


def test_only_a_number_has_an_interval(of_events):
    table = followed(20, 1)
    found = of_events.predict(table, BOTH_PLANS, 2, origins="first", interval=0.5)
    assert found.columns[found.isna().all()].tolist() == [
        f"{name}_{end}" for name in EVENTS for end in ("low", "high")
    ]
    same(found[EVENTS], of_events.predict(table, BOTH_PLANS, 2, origins="first")[EVENTS])


def test_an_interval_of_events_alone_is_empty_at_any_horizon():
    model = followed_fit(followed(), outcomes=None, validation=0)
    with pytest.warns(UserWarning, match="0 or 1 has no interval"):
        found = model.predict(followed(3), BOTH_PLANS, 9, origins="first", interval=0.9)
    assert found["event_low"].isna().all()
    assert found["event"].notna().all()


def test_death_as_an_outcome_is_still_a_hazard_with_a_hint():
    table = followed()
    hint = r"hazards.*events=\['event'\]"
    with pytest.warns(UserWarning, match=hint):
        model = followed_fit(table, outcomes="event", events=None)
    with pytest.warns(UserWarning, match=hint):
        model.average_effect(table, BOTH_PLANS, 3, baseline="never", origins="first")
    asked = table, BOTH_PLANS, 3
    declared = followed_fit(table, outcomes=None, events="event")
    hazards = declared.predict(*asked, origins="first", hazards=True)["event"].mean()
    assert model.predict(*asked, origins="first")["event"].mean() == pytest.approx(
        hazards, abs=0.05
    )
