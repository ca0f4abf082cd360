"""A value far from the rest of its column is named. Skew alone is no cause for a warning."""

from dataclasses import replace

import numpy as np
import pytest
from tables import PANEL_PLANS, panel, panel_fit, training_table

import ctfast
from ctfast.data.table.roles import read_roles
from ctfast.stored.migrations import with_training_ranges

ROLES = {"unit": "id", "time": "t", "treatments": "a", "outcomes": "y", "covariates": "x"}


def read(table, **options):
    return training_table(table, read_roles(**ROLES | options), "auto", validation=0.1)


@pytest.mark.parametrize(
    ("name", "value", "rows"),
    [
        ("a", 9999, [11]),
        ("a", 9, [11]),
        ("a", 777, [11, 30, 41]),
        ("a", 98, range(11, 400, 20)),
        ("y", -32768, range(11, 400, 10)),
        ("y", 99999, [11]),
        ("y", -1e9, [11]),
        ("x", 123.5, [11, 12]),
        ("x", -999, range(11, 400, 3)),
        ("x", 999.9, range(11, 400, 3)),
    ],
)
def test_training_names_the_cell_and_valid_settles_it(name, value, rows):
    table = panel(units=50).astype({"a": float})
    table.loc[rows, name] = value
    message = f"'{name}' has {value:.15g} for unit 1 at time 3.*valid="
    heard, kind = (pytest.warns, UserWarning) if name == "x" else (pytest.raises, ctfast.InputError)
    with heard(kind, match=message):
        read(table)
    read(table, valid={name: (-1e10, 1e10)})


def test_an_outlier_that_cannot_move_a_mean_is_only_warned_of():
    table = panel(range(2), units=3000).astype({"a": float})
    table.loc[11, "a"] = 9
    with pytest.warns(UserWarning, match="'a' has 9 for unit 5"):
        read(table)


def test_mistyped_values_do_not_hide_each_other_by_filling_the_gap():
    table = panel(units=200).eval("y = 7.4 + y / 20")
    table.loc[[11, 20, 30, 40, 50], "y"] = 6.5, 3, 1, 94, 735
    with pytest.raises(ctfast.InputError, match=r"'y' has 94 .* and 1 more"):
        read(table)


def test_a_stray_code_in_a_flag_is_named():
    table = panel(units=100).assign(y=lambda rows: 1 * (rows["y"] > 1))
    table.loc[[11, 50, 70], "y"] = 2
    with pytest.warns(UserWarning, match="'y' has 2 for unit 1 .* not as 0 or 1"):
        read(table)
    read(table, valid={"y": (0, 2)})


def test_one_outlier_does_not_hide_another():
    table = panel(units=50)
    table.loc[[11, 20], "x"] = 500, 1e8
    with pytest.warns(UserWarning, match="has 500 .* and 1 more"):
        read(table)


def test_a_static_value_counts_once_for_its_unit():
    table = panel(units=30).assign(age=lambda rows: (40 + rows["id"]).replace(45, 1945))
    with pytest.warns(UserWarning, match="'age' has 1945 for unit 5"):
        read(table, static="age")


@pytest.mark.parametrize("kept", [True, False], ids=["today's model", "an older one"])
def test_a_history_and_a_new_row_are_held_against_training(kept):
    table = panel()
    fitted = panel_fit(table)._fitted
    schema = fitted.schema if kept else with_training_ranges(replace(fitted.schema, spreads=None))
    model = ctfast.Model(replace(fitted, schema=schema), "auto", "cpu")
    row = table[:1].assign(t=8, y=9999)
    with pytest.warns(UserWarning, match="'y' has 9999 for unit 0 at time 8"):
        model.predict(row, PANEL_PLANS, 1)
    with pytest.warns(UserWarning, match="'y' has 9999 for unit 0 at time 8"):
        model.start(table).append(row)


SKEWED = {
    "lognormal": lambda rng, n: rng.lognormal(0, 2, n),
    "counts": lambda rng, n: rng.negative_binomial(0.3, 0.02, n),
    "rare counts": lambda rng, n: rng.poisson(0.03, n),
    "rare doses": lambda rng, n: (rng.random(n) < 0.015) * rng.choice([50, 100, 500, 1000], n),
    "doses by tens": lambda rng, n: rng.choice([0, 1, 10, 100], n, p=[0.6, 0.3, 0.09, 0.01]),
    "volumes": lambda rng, n: np.exp(rng.normal(0, 3.5, n)).clip(max=1150),
    "percent": lambda rng, n: (100 - rng.exponential(2, n)).round(),
    "two groups": lambda rng, n: rng.normal(1000 * (rng.random(n) < 0.1), 1),
}


@pytest.mark.parametrize("kind", SKEWED)
@pytest.mark.parametrize("units", [25, 500])
def test_skewed_columns_bring_no_warning(kind, units):
    table = panel(units=units)
    for seed in range(5):
        rng = np.random.default_rng(seed)
        schema = read(table.assign(x=SKEWED[kind](rng, len(table)))).schema
        history = schema.read(table.assign(x=SKEWED[kind](rng, len(table))))
        assert len(history.timeline.units) == units
