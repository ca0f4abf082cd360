"""`predict`, `effect` and `evaluate`."""

import numpy as np
import pandas as pd
import pytest
from tables import PLANS, clinic, quick_fit, same

import ctfast
from ctfast.engine import prefill


def plan_table(**extra):
    rows = [
        {"plan": name, "step": step + 1}
        | {k: v[step] if isinstance(v, list) else v for k, v in plan.items()}
        for name, plan in PLANS.items()
        for step in range(4)
    ]
    return pd.DataFrame(rows).assign(**extra)


def test_the_result_has_a_row_for_each_unit_plan_origin_and_step(model, table):
    result = model.predict(table, PLANS, horizon=4)
    assert list(result) == ["id", "plan", "origin", "step", "hour", "bp", "size"]
    last = table.groupby("id")["hour"].max()
    want = [
        (unit, plan, t, step, t + step)
        for unit, t in last.items()
        for plan in PLANS
        for step in (1, 2, 3, 4)
    ]
    assert list(result.iloc[:, :5].itertuples(index=False, name=None)) == want
    assert result["bp"].between(30, 120).all()


@pytest.mark.parametrize("origin", [2, 5, 17])
def test_nothing_after_an_origin_changes_its_predictions(model, table, origin):
    other, later = table.copy(), table["hour"] > origin
    noise = clinic(60, seed=1)[: len(table)]
    for name in ("bp", "size", "hr", "rhythm"):
        other[name] = other[name].mask(later, noise[name])
    for name in ("vent", "drug", "dose"):  # the origin's own treatment comes after it, too
        other[name] = other[name].mask(table["hour"] >= origin, noise[name])
    results = [model.predict(x, PLANS, 4, origins="all") for x in (table, other, table[~later])]
    early = [result[result["origin"] <= origin] for result in results]
    assert early[0].equals(early[1])
    same(early[0], early[2])
    assert not results[0].equals(results[1])


def test_treatments_may_be_empty_from_the_origin_on(model, table):
    blank = table.assign(vent=table["vent"].mask(table["hour"] >= 5))
    same(model.predict(blank, PLANS, 4, origins=[5]), model.predict(table, PLANS, 4, origins=[5]))


def test_a_unit_does_not_depend_on_its_company_or_on_chunks(model, table, monkeypatch):
    together = model.predict(table, PLANS, 4, origins="all")
    for unit in ("000", "007", "029"):
        same(
            model.predict(table[table["id"] == unit], PLANS, 4, origins="all"),
            together[together["id"] == unit],
        )
    monkeypatch.setattr(prefill, "_HISTORY_FLOATS", 20_000)
    monkeypatch.setattr(prefill, "_BRANCH_FLOATS", {"cpu": 1, "cuda": 1})
    same(model.predict(table.sample(frac=1, random_state=0), PLANS, 4, origins="all"), together)


@pytest.mark.parametrize("context", [None, 3])
def test_a_rollout_equals_writing_each_prediction_into_the_history(table, context):
    model = quick_fit(table, covariates=[], context=context, method="paper")
    history, plan = table[table["id"] == "000"].copy(), plan_table()[4:]
    cached = model.predict(history, plan, 4)
    for step, given in enumerate(plan[["vent", "drug", "dose"]].to_dict("records")):
        found = model.predict(history, {"next": given}, 1, origins="all").tail(1)[
            ["hour", "bp", "size"]
        ]
        same(found, cached[["hour", "bp", "size"]][step : step + 1])
        history.loc[history.index[-1], list(given)] = list(given.values())
        history = pd.concat([history, found.assign(id="000")], ignore_index=True)


def test_a_plans_first_value_is_the_treatment_at_the_origin(model, table):
    plans = {"a": PLANS["on"], "b": PLANS["on"] | {"vent": [1, 1, 0, 1]}}
    effect = (
        model.effect(table, plans, 4, baseline="a")
        .groupby("step")["bp"]
        .agg(lambda x: x.abs().max())
    )
    assert (effect > 1e-3).tolist() == [False, False, True, True]


def test_an_effect_is_the_difference_from_the_baseline(model, table):
    both = model.predict(table, PLANS, 4, origins=[3, 8])
    on, wean = (both[both["plan"] == name].reset_index(drop=True) for name in PLANS)
    wean[["bp", "size"]] -= on[["bp", "size"]]
    same(model.effect(table, PLANS, 4, baseline="on", origins=[8, 3]), wean)


def test_a_plan_table_equals_the_mapping(model, table, tmp_path):
    want = model.predict(table, PLANS, 4, origins=[4, 6])
    shuffled = plan_table().sort_values("step", ascending=False, kind="stable")
    shuffled.to_csv(tmp_path / "plans.csv", index=False)
    for plans in (shuffled, tmp_path / "plans.csv"):
        same(model.predict(table, plans, 4, origins=[4, 6]), want)
    dated = pd.concat([plan_table(origin=6), plan_table(origin=4)])
    same(model.predict(table, dated, 4), want)
    same(model.predict(table, dated, 4, origins=[4]), want[want["origin"] == 4])


def test_plans_may_differ_by_unit_and_by_origin(model, table):
    everything = model.predict(table, PLANS, 4, origins="all")

    def mine(unit, plan, origin=None):
        rows = everything[(everything["id"] == unit) & (everything["plan"] == plan)]
        return (rows if origin is None else rows[rows["origin"] == origin]).assign(plan="own")

    by_unit = pd.concat([plan_table(id="002")[:4], plan_table(id="000")[4:]]).assign(plan="own")
    same(
        model.predict(table, by_unit, 4, origins="all"),
        pd.concat([mine("000", "wean"), mine("002", "on")]),
    )
    by_both = pd.concat([plan_table(origin=9)[:4], plan_table(origin=1)[4:]]).assign(
        plan="own", id="000"
    )
    same(
        model.predict(table, by_both, 4), pd.concat([mine("000", "wean", 1), mine("000", "on", 9)])
    )


def test_our_columns_give_way_to_the_users(table):
    renamed = table.rename(columns={"hour": "step", "id": "origin", "ward": "plan"})
    model = quick_fit(renamed, time="step", unit="origin", static=["plan"])
    result = model.predict(
        renamed, plan_table().rename(columns={"plan": "plan_", "step": "step_"}), 4
    )
    assert list(result) == ["origin", "plan_", "origin_", "step_", "step", "bp", "size"]


def test_evaluate_scores_measured_values_under_the_treatments_given(model, table):
    table = table[table["id"] < "008"]
    errors = {(name, step): [] for name in ("bp", "size") for step in (1, 2, 3)}
    for _, rows in table.groupby("id"):
        for i in range(len(rows) - 1):
            future = rows[i + 1 : i + 4]
            plan = rows[i : i + len(future)][["vent", "drug", "dose"]].to_dict("list")
            predicted = model.predict(rows[: i + 1], {"given": plan}, len(future))
            for name in ("bp", "size"):
                last = rows[name][: i + 1].ffill().iloc[-1]
                for step, (guess, truth) in enumerate(
                    zip(predicted[name], future[name], strict=True), 1
                ):
                    if not np.isnan(truth + last):
                        errors[name, step].append([guess - truth, last - truth])
    want = [(*key, len(x), *np.sqrt(np.square(x).mean(0))) for key, x in errors.items()]
    same(
        model.evaluate(table, 3),
        pd.DataFrame(want, columns=["outcome", "step", "n", "rmse", "carry_forward_rmse"]),
    )


def test_a_step_that_no_unit_reaches_has_no_score(model, table):
    last = model.evaluate(table, 30, origins=[2]).iloc[-1]
    assert last["n"] == 0
    assert np.isnan(last["rmse"])


@pytest.mark.parametrize(
    ("plans", "options", "message"),
    [
        (
            {"p": PLANS["on"] | {"vent": [1, 0]}},
            {},
            "'p' gives 'vent' 2 values, but the horizon is 4",
        ),
        (
            {"p": PLANS["on"] | {"drug": "huge"}},
            {},
            "'drug' is 'huge' in the plan 'p'.*'high', 'low', 'none'",
        ),
        ({"p": PLANS["on"] | {"vent": 0.5}}, {}, "'vent' is 0.5"),
        ({"p": PLANS["on"] | {"dose": "lots"}}, {}, "'dose' must hold numbers, but has 'lots'"),
        (
            {"p": PLANS["on"] | {"dose": [1, None, 1, 1]}},
            {},
            "'dose' is missing in the plan 'p' at step 2",
        ),
        ({"p": PLANS["on"] | {"dose": np.inf}}, {}, "'dose' is inf"),
        ({"p": PLANS["on"] | {"dose": [[1], [1], [1], [1]]}}, {}, "'dose' must hold single values"),
        ({"p": PLANS["on"] | {"hr": 1}}, {}, "'p' names 'hr'"),
        ({"p": {"vent": 1, "dose": 1}}, {}, "'p' lacks 'drug'"),
        ({"vent": 1}, {}, "must map treatments to values"),
        ({}, {}, "no plans"),
        (plan_table()[1:], {}, "plan 'on' are 2, 3, 4, but the horizon is 4"),
        (plan_table(step=[1, 2, 3, 4, 1, 2, 2, 4]), {}, "plan 'wean' are 1, 2, 2, 4"),
        (plan_table(hour=3), {}, "cannot say where a plan starts"),
        (plan_table(id="999"), {}, "unit '999', which is not in the history"),
        (plan_table(id="000", origin=99), {}, "time 99 for unit '000'"),
        (PLANS, {"origins": [3, 99]}, "time 99, at which no unit"),
        (PLANS, {"origins": "final"}, "origins must be"),
        (PLANS, {"horizon": 0}, "horizon must be"),
        (PLANS, {"horizon": 10**9}, "horizon must be"),
    ],
)
def test_a_bad_question_is_named(model, table, plans, options, message):
    with pytest.raises(ctfast.InputError, match=message):
        model.predict(table, plans, **{"horizon": 4} | options)


def test_an_unknown_baseline_is_named(model, table):
    with pytest.raises(ctfast.InputError, match="'off' is not among the plans 'on', 'wean'"):
        model.effect(table, PLANS, 4, baseline="off")
