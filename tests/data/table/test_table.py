"""Tests what the table layer makes of roles, times, gaps and bad cells."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
import torch
from tables import PLANS, ROLES, panel, panel_fit, quick_fit, same, training_table

import ctfast
from ctfast.data.table.roles import read_roles
from ctfast.engine.nn.columns import Treatment
from ctfast.engine.nn.encodings import ENCODINGS


def read(table, validation=0.0, encoding="auto", **roles):
    return training_table(
        table, read_roles(**ROLES | roles), encoding=encoding, validation=validation
    )


def with_cell(table, name, value, row=3):
    table = table.astype({name: object})
    table.loc[row, name] = value
    return table


def test_gaps_are_carried_forward_with_a_flag_and_never_backward():
    x = [np.nan, 1, np.nan, 3, np.nan, 2]
    table = pd.DataFrame(
        {
            "id": [1, 1, 1, 1, 2, 2],
            "hour": [0, 1, 2, 3, 0, 1],
            "a": [1, 0, 1, 0, 0, 1],
            "y": x,
            "x": x,
        }
    )
    data = read(table, treatments="a", outcomes="y", covariates="x", static=[], encoding="level")
    series = data.histories.encoded
    treatments, outcomes, covariates = series.streams
    z = 1 / np.std([1, 2, 3])
    assert treatments[:, 0].tolist() == [0, 1, 0, 1, 0, 0]
    np.testing.assert_allclose(
        outcomes.T, [[0, -z, -z, z, 0, 0], [1, 0, 1, 0, 1, 0], [1, 0, 0, 0, 1, 0]], rtol=1e-6
    )
    assert np.sign(covariates).T.tolist() == [[0, -1, -1, 1, 0, 0], [1, 0, 1, 0, 1, 0]]
    targets = data.histories.targets()
    np.testing.assert_allclose(targets.outcomes[[0, 1, 2, 4], 0], [-z, np.nan, z, 0], rtol=1e-6)


def test_scaling_and_levels_come_from_the_training_units_alone(table):
    data = read(table, validation=0.3)
    changed = table.copy()
    held_out = np.repeat(data.kept == 0, data.panel.timeline.lengths)
    changed.loc[held_out, ["bp", "hr", "age", "dose"]] *= 5
    changed.loc[held_out, "rhythm"] = "flutter"
    assert 0 < held_out.mean() < 0.5
    got, want = (replace(x.schema, spreads=()) for x in (read(changed, validation=0.3), data))
    assert asdict(got) == asdict(want)  # training ranges serve only warnings, and use every cell


@pytest.mark.filterwarnings("ignore:.*far from its other values")
def test_one_outlying_covariate_does_not_wreck_the_scaling(table):
    clean, far = (read(x) for x in (table, with_cell(table, "hr", 7e9, row=len(table) - 1)))
    inputs = [data.histories.encoded.streams[2][:, 0] for data in (clean, far)]
    np.testing.assert_allclose(inputs[1][:-1], inputs[0][:-1], atol=0.2)
    assert inputs[1][-1] < 10


def test_a_value_outside_its_valid_range_is_not_measured(table):
    models = [
        quick_fit(with_cell(table, "bp", value), valid={"bp": (20, 200)}) for value in (735, None)
    ]
    same(
        models[0].predict(with_cell(table, "bp", 0), PLANS, 4),
        models[1].predict(with_cell(table, "bp", None), PLANS, 4),
    )


def test_an_absent_row_is_a_step_at_which_nothing_was_measured(table):
    empty = table.copy()
    empty.loc[[3, 4], ["vent", "drug", "dose", "bp", "size", "hr", "rhythm"]] = None
    filled = empty.copy()
    filled.loc[[3, 4], ["vent", "drug", "dose"]] = table.loc[2, ["vent", "drug", "dose"]].tolist()
    results = [
        quick_fit(x, missing_treatment="previous").predict(x, PLANS, 4, origins="all")
        for x in (table.drop([3, 4]), empty, filled)
    ]
    assert results[0].equals(results[1])
    assert results[0].equals(results[2])


def test_a_missing_treatment_can_count_as_zero(table):
    models = [
        quick_fit(with_cell(table, "dose", value), missing_treatment="zero") for value in (None, 0)
    ]
    assert models[0].predict(table, PLANS, 4).equals(models[1].predict(table, PLANS, 4))


def test_each_kind_of_column_is_recognised(table):
    schema = read(
        table.assign(code=table["hour"] % 3 + 1), covariates=["code", "hr"], categorical="code"
    ).schema
    assert [t.levels for t in schema.treatments] == [("0", "1"), ("high", "low", "none"), ()]
    assert [f.levels for f in (*schema.covariates, *schema.static)] == [
        ("1", "2", "3"),
        None,
        None,
        ("east", "west"),
    ]
    assert [outcome.encoding.name for outcome in schema.outcomes] == ["change", "relative"]
    noise = table.assign(bp=np.random.default_rng(0).normal(size=len(table)))
    assert read(noise).schema.outcomes[0].encoding.name == "level"


def test_a_dose_is_binned_by_quantiles_with_a_bin_for_zero():
    dose = Treatment.dose("d", np.array([0.0] * 50 + list(range(1, 11))))
    assert dose.labels(np.arange(11.0)).tolist() == [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert (dose.width, dose.logits) == (1, 6)


@pytest.mark.parametrize("name", ["level", "change", "relative"])
@pytest.mark.parametrize("array", [np.asarray, torch.as_tensor])
def test_decoding_a_target_gives_the_outcome_back(name, array):
    values = np.array([0, 0.1, 3, 50, 40, 0, 7])
    encoding = ENCODINGS[name].learn(values, values[:-1], values[1:])
    following, level = array(values), array(np.array([np.nan, *values[:-1]]))
    torch.testing.assert_close(encoding.decode(encoding.target(following, level), level), following)


@pytest.mark.parametrize("factor", [1e-12, 1e12])
def test_predictions_are_in_the_outcomes_own_units(model, table, factor):
    scaled = table.assign(bp=table["bp"] * factor, size=table["size"] * factor)
    result = quick_fit(scaled).predict(scaled, PLANS, 4)
    result[["bp", "size"]] /= factor
    same(result, model.predict(table, PLANS, 4))


GRIDS = {
    "tens": 1990 + 10 * np.arange(40),
    "hours": pd.date_range("2024-03-30 20:00", periods=40, freq="h"),
    "hours over a clock change": pd.date_range(
        "2024-10-26 20:00", periods=40, freq="h", tz="Europe/Rome"
    ),
    "days over a clock change": pd.date_range("2024-03-25", periods=40, freq="D", tz="Europe/Rome"),
    "weeks": pd.date_range("2024-01-01", periods=40, freq="7D"),
    "months": pd.date_range("2023-11-01", periods=40, freq="MS"),
    "month ends": pd.date_range("2023-11-30", periods=40, freq="ME"),
    "every second year": pd.date_range("1950-01-01", periods=40, freq="2YS"),
}


@pytest.mark.parametrize("name", GRIDS)
def test_any_regular_grid_gives_the_result_of_whole_numbers(model, table, name):
    grid = GRIDS[name]
    dated = table.assign(hour=grid[table["hour"]])
    fitted, want = quick_fit(dated), model.predict(table, PLANS, 4, origins=[4, 9])
    got = fitted.predict(dated, PLANS, 4, origins=[grid[4], grid[9]])
    same(got, want.assign(origin=grid[want["origin"]], hour=grid[want["hour"]]), check_dtype=False)
    state = fitted.start(dated[table["hour"] <= 3])
    state.append(dated[table["hour"] > 3])
    same(state.predict(PLANS, 4), fitted.predict(dated, PLANS, 4))


def test_an_unseen_covariate_level_warns_and_counts_as_not_measured(model, table):
    with pytest.warns(UserWarning, match="'rhythm'.*'flutter'"):
        got = model.predict(with_cell(table, "rhythm", "flutter"), PLANS, 4)
    same(got, model.predict(with_cell(table, "rhythm", None), PLANS, 4))


def test_a_static_value_is_not_filled_backward(model, table):
    with pytest.warns(UserWarning, match="'age' is empty on the first row of 1 unit"):
        got = model.predict(with_cell(table, "age", None, row=0), PLANS, 4)
    same(got, model.predict(table.assign(age=table["age"].mask(table["id"] == "000")), PLANS, 4))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (None, {"covariates": ["rythm"]}, "no column 'rythm'; did you mean 'rhythm'"),
        (None, {"covariates": ["bp"]}, "'bp' is named in outcomes and in covariates"),
        (None, {"covariates": ["BP"]}, "no column 'BP'"),
        (None, {"treatments": []}, "at least one column in treatments"),
        (None, {"valid": {"bp": (200, 20)}}, "valid must give 'bp' a range"),
        (None, {"valid": {"pb": (20, 200)}}, "valid names 'pb'"),
        (None, {"valid": {"bp": (1000, None)}}, "'bp' has no valid value"),
        (None, {"categorical": ["bp"]}, "categorical names 'bp'"),
        (None, {"hidden": 9}, r"hidden \(9\) must be a multiple of heads \(2\)"),
        (None, {"epochs": 0}, "epochs must be"),
        (None, {"dropout": 1}, "dropout must be"),
        (None, {"seed": None}, "seed must be a whole number"),
        (None, {"precision": None}, "precision must be one of"),
        (None, {"backend": "fast"}, "backend must be one of"),
        (("hour", 2), {}, "more than one row for unit '000' at time 2"),
        (("hour", None), {}, "'hour' is empty for unit '000' in data row 4"),
        (("hour", 3.5), {}, "whole numbers or dates, but has 3.5"),
        (("hour", "three"), {}, "'hour' must hold numbers, but has 'three'"),
        (("hour", 10**9), {}, "time 1000000000 lies.*mistyped time"),
        (("id", "NA"), {}, "'id' is empty in data row 4"),
        (("bp", "no"), {}, "'bp' must hold numbers, but has 'no'"),
        (lambda t: t.assign(hr=t["hr"].astype(str) + " bpm"), {}, "'hr' must hold numbers.*bpm"),
        (("id", None), {}, "'id' is empty in data row 4"),
        (("bp", "high"), {}, "'bp' must hold numbers, but has 'high' for unit '000' at time 3"),
        (("hr", "<40"), {}, "'hr' must hold numbers, but has '<40'.*categorical"),
        (("vent", "maybe"), {}, "'vent' must hold numbers, but has 'maybe'"),
        (("hr", np.inf), {}, "'hr' has inf for unit '000' at time 3"),
        (("vent", None), {}, "'vent' is missing for unit '000' at time 3.*missing_treatment"),
        (("age", 200), {}, "static column 'age' changes for unit '000' at time 3"),
        (lambda t: t.drop(3), {}, "'vent' is missing for unit '000' at time 3"),
        (lambda t: t.assign(vent=1), {}, "'vent' never varies"),
        (lambda t: t.assign(hr=np.nan), {}, "'hr' has no valid value"),
        (lambda t: t[:0], {}, "no rows"),
        (lambda t: t.drop_duplicates("id"), {}, "no unit has rows at two times"),
        (lambda t: pd.concat([t, t["hr"]], axis=1), {}, "2 columns called 'hr'"),
        (
            lambda t: t.assign(hour=t["hour"] * 10 + (t.index == 3)),
            {},
            "time 31 is not a whole number of steps of 10",
        ),
        (lambda t: t.to_dict(), {}, "a DataFrame or a path, not dict"),
    ],
)
def test_bad_input_names_its_cause(table, change, options, message):
    if change:
        table = change(table) if callable(change) else with_cell(table, *change)
    with pytest.raises(ctfast.InputError, match=message):
        quick_fit(table, **options)


def test_a_few_years_are_calendar_years(table):
    rows = table[table["hour"] < 4].assign(
        hour=lambda t: pd.to_datetime((2021 + t["hour"]).astype(str))
    )
    assert quick_fit(rows).predict(rows, PLANS, 4)["hour"][0] == pd.Timestamp("2025-01-01")


def test_a_valid_range_binds_plans_and_does_not_fill_a_dose_in_silence(table):
    with pytest.warns(UserWarning, match="'dose' is outside its valid range on 1 rows"):
        model = quick_fit(
            with_cell(table, "dose", 50), valid={"dose": (0, 10)}, missing_treatment="zero"
        )
    with pytest.raises(ctfast.InputError, match=r"'dose' is -5 in the plan 'p'.*valid range"):
        model.predict(table, {"p": PLANS["on"] | {"dose": -5}}, 4)


def test_an_unseen_treatment_is_an_error_only_where_it_would_be_read(model, table):
    rows = with_cell(table, "drug", "new")[:5]
    same(model.predict(rows[:4], PLANS, 4), model.predict(table[:4], PLANS, 4))
    with pytest.raises(ctfast.InputError, match="'drug' is 'new' for unit '000' at time 3"):
        model.predict(rows, PLANS, 4)
    with pytest.raises(ctfast.InputError, match="'drug' has a level for unit '000' at time 3"):
        model.start(rows[:4]).append(rows[4:])


def test_balancing_is_refused_by_a_method_without_it():
    with pytest.raises(ctfast.InputError, match="balancing"):
        panel_fit(panel(), method="iterated", balancing="reversal")
