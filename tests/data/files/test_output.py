"""Results keep every id whole and apart, in the format that the file's name says."""

import pandas as pd
import pytest

import ctfast
from ctfast.data.cells import Wanted
from ctfast.data.files import read_columns
from ctfast.data.files.output import write_table


def written(ids, path):
    write_table(pd.DataFrame({"id": ids, "y": 0.5}), path)
    return read_columns(path, Wanted(["id", "y"], ["id"]))["id"].tolist()


@pytest.mark.parametrize("ending", ["csv", "tsv", "xlsx", "parquet"])
@pytest.mark.parametrize(
    "ids",
    [
        [10**17, 10**17 + 1],
        [-(10**15) - 1, 5],
        [10**17, "b"],
        ["a\r=1+1", "a\n=1+1", "a;=1+1", "a\t=1+1"],
        ["a\x0bb", "a\x1bb", "a\uffffb", "a_x000B_b"],
        list(pd.period_range("2024Q1", periods=2, freq="Q-MAR")),
    ],
)
def test_ids_come_back_whole(tmp_path, ending, ids):
    assert list(map(str, written(ids, tmp_path / f"out.{ending}"))) == list(map(str, ids))


@pytest.mark.parametrize("name", ["o.parquet.gz", "o.xlsx.zip", "o.PQ.xz", "o.json"])
def test_a_format_that_cannot_be_written_is_refused(tmp_path, name):
    with pytest.raises(ctfast.InputError, match="cannot write"):
        written([1], tmp_path / name)


@pytest.mark.parametrize(
    ("name", "mark"), [("o.tsv.csv", ","), ("o.tsv.gz", "\t"), ("v1.2.gz", ",")]
)
def test_the_last_ending_before_a_compression_decides(tmp_path, name, mark):
    written([1], tmp_path / name)
    assert list(pd.read_csv(tmp_path / name, sep=mark)) == ["id", "y"]


def test_long_ids_that_are_floats_stay_apart_in_a_workbook(tmp_path):
    assert written([1e17, 1e17 + 16], tmp_path / "o.xlsx") == [str(10**17), str(10**17 + 16)]
