"""Thousands separators and decimal commas give the plain number, or are refused as ambiguous."""

import numpy as np
import pandas as pd
import pytest
from tables import PANEL_PLANS, panel, panel_fit

import ctfast
from ctfast.data.cells import Wanted
from ctfast.data.files import read_columns


@pytest.fixture(params=["\t", "frame", "xlsx"])
def read(request, tmp_path):
    def read(separator=request.param, **columns):
        table = pd.DataFrame(columns).assign(id=1)
        if separator == "xlsx":
            table.to_excel(table := tmp_path / "t.xlsx", index=False)
        elif separator != "frame":
            table.to_csv(table := tmp_path / "t.csv", sep=separator, index=False)
        found = read_columns(table, Wanted(list(columns), (), undecided=["x"]))
        return {name: pd.to_numeric(x, errors="coerce").tolist() for name, x in found.items()}

    return read


@pytest.mark.parametrize("marks", [",.", ".,", " ,", " .", "\u00a0,", "\u202f,", "'.", "\u2019."])
def test_any_style_gives_the_numbers(read, marks):
    values = (np.random.default_rng(0).normal(size=200) * 10.0 ** (np.arange(200) % 8)).round(2)
    cells = [f"{x:,.2f}".translate(str.maketrans(",.", marks)) for x in values]
    assert read(y=cells)["y"] == values.tolist()


@pytest.mark.parametrize(
    ("cells", "other", "values"),
    [
        (["1,500", "1,200,000"], "1", [1500, 1200000]),
        (["1.500", "1.200.000"], "1", [1500, 1200000]),
        (["1,500", "0,250"], "0.5", [1.5, 0.25]),
        (["1,500", "950"], "0.5", [1500, 950]),
        (["1,500", "950"], "80,5", [1.5, 950]),
        (["1.500", "950"], "80,5", [1500, 950]),
        (["1.500", "9"], "1", [1.5, 9]),
        (["1.500", "950"], "0.5", [1.5, 950]),
        (["12,34,567.5", "\u22123"], "1", [1234567.5, -3]),
        (["1 500", "2,5e3"], "1", [1500, 2500]),
    ],
)
def test_an_ambiguous_cell_follows_its_column_and_then_the_table(read, cells, other, values):
    assert read(y=cells, x=other)["y"] == values


@pytest.mark.parametrize(
    "other", [["1", "2"], ["1,2", "3,1"], ["0,1", "40,45"], ["1,2", "1,2,3"], ["1,5 mg", "a"]]
)
def test_a_list_or_a_word_settles_nothing(read, other):
    with pytest.raises(ctfast.InputError, match=r"'1,500' in the column 'y' .* is ambiguous"):
        read(y=["1,500", "950"], x=other)


def test_hundreds_beside_a_point_and_three_digits_are_ambiguous(read):
    with pytest.raises(ctfast.InputError, match=r"'1.050' in the column 'y' .* is ambiguous"):
        read(y=["950", "1.050"], x="1")


def test_cells_that_may_be_lists_are_numbers_with_a_warning_unless_commas_are_usual(read):
    with pytest.warns(UserWarning, match=r"'1,2' in the column 'x' is read as 1\.2"):
        assert read(y=["1,500", "2.5"], x=["1,2", "3"]) == {"y": [1500, 2.5], "x": [1.2, 3]}
    assert read(y=["1,500", "80,5"], x=["1,2", "3"]) == {"y": [1.5, 80.5], "x": [1.2, 3]}


def test_points_that_separated_thousands_in_training_are_not_decimal_ones_later(tmp_path):
    table = panel().assign(y=lambda rows: "1.37" + rows["t"].astype(str))
    table.to_csv(path := tmp_path / "t.tsv", sep="\t", decimal=",", index=False)
    panel_fit(path).save(tmp_path / "model")
    model = ctfast.load(tmp_path / "model")
    assert model.predict(path, PANEL_PLANS, 1)["y"].between(1300, 1500).all()
    table.assign(x=1).to_csv(path, sep="\t", index=False)
    with pytest.raises(ctfast.InputError, match=r"'1\.370' .* is ambiguous"):
        model.predict(path, PANEL_PLANS, 1)
