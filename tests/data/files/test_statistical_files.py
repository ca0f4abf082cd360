"""Cells as SAS, Stata, SPSS, R, REDCap and workbooks really hold them."""

import numpy as np
import pandas as pd
import pytest
from tables import panel, panel_fit, same

from ctfast.data import cells
from ctfast.data.files import read_columns


def read(path, *names):
    return read_columns(path, cells.Wanted(names, (), numeric=names))


@pytest.mark.parametrize(
    "shown", ["MONYY7.", "YYMMN6.", "YYQ6.", "YEAR4.", "WORDDATE18.", "DATE9."]
)
def test_a_sas_date_is_one_in_any_format_and_an_unused_column_is_not_read(tmp_path, shown):
    table = pd.DataFrame({"t": [21550.0], "until": [99999999.0]})
    formats = {"t": shown, "until": "DATE9."}
    pytest.importorskip("pyreadstat").write_xport(
        table, tmp_path / "t.xpt", variable_format=formats
    )
    assert read(tmp_path / "t.xpt", "t")["t"][0] == pd.Timestamp("2019-01-01")


@pytest.mark.parametrize("ending", ["dta", "sav"])
def test_codes_that_are_labelled_yes_and_no_are_1_and_0(tmp_path, ending):
    table = pd.DataFrame({"y": [1, 2, 2]})
    labels = {"y": {1: "Yes", 2: "No"}}
    path = tmp_path / f"t.{ending}"
    if ending == "dta":
        table.to_stata(path, value_labels=labels)
    else:
        pytest.importorskip("pyreadstat").write_sav(table, path, variable_value_labels=labels)
    assert cells.numbers(read(path, "y")["y"], "y", str).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    "words", [["Checked", "Unchecked"], ["Y", "n"], ["T", "F"], [b"yes", b"no"]]
)
def test_words_for_1_and_0(words):
    assert cells.numbers(pd.Series(words), "e", str).tolist() == [1, 0]


def test_bytes_are_their_words():
    table = panel().assign(a=lambda rows: rows["a"].map({0: "placebo", 1: "drug"}))
    as_bytes = table.assign(a=table["a"].map(str.encode))
    plans = {"on": {"a": "drug"}}
    same(panel_fit(as_bytes).predict(as_bytes, plans, 2), panel_fit(table).predict(table, plans, 2))
    assert cells.level_coder(("b'drug'", "b'placebo'"))(b"placebo") == 1  # a stored model's


def test_a_header_like_an_escape_stays(tmp_path):
    pd.DataFrame({"wbc_x1000_ul": [1]}).to_excel(tmp_path / "t.xlsx", index=False)
    assert read(tmp_path / "t.xlsx", "wbc_x1000_ul")["wbc_x1000_ul"].tolist() == [1]


def test_rs_long_integers(tmp_path):
    ids = np.array([3_000_000_000, 0, 7, np.iinfo(np.int64).min])
    table = pd.DataFrame({"y": 1.5, "id": ids.view(float)})
    pytest.importorskip("pyreadr").write_rds(str(tmp_path / "t.rds"), table)
    assert read(tmp_path / "t.rds", "y", "id")["id"].tolist() == [3_000_000_000, 0, 7, pd.NA]
