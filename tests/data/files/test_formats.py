"""Frames and files of other tools give the DataFrame's result, or a message with the cause."""

import sys
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from tables import PLANS, quick_fit, same

import ctfast
from ctfast.data.cells import Wanted
from ctfast.data.files import read_columns


def aligned(table, path):
    path.write_text(table.to_string(index=False, na_rep="NA"))


def like_r(table, path, separator=" "):
    options = {"sep": separator, "na_rep": "NA", "index_label": False, "quoting": 2}
    table.to_csv(path, **options)


def zipped(table, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.mkdir("export")
        archive.writestr("export/table.csv", table.to_csv(index=False))
        for litter in ("export/.DS_Store", "__MACOSX/export/._table.csv"):
            archive.writestr(litter, "x")


def plain(table):
    """Gives the table with Python's own strings, which the writers need."""
    names = table.select_dtypes(exclude="number")
    return table.assign(**{x: table[x].map(str, na_action="ignore").astype(object) for x in names})


def spss(table, path):
    codes = {"none": 1, "low": 2, "high": 3}
    labels = {"drug": {code: level for level, code in codes.items()}}
    coded = table.assign(drug=table["drug"].map(codes))
    pytest.importorskip("pyreadstat").write_sav(plain(coded), path, variable_value_labels=labels)


WRITERS = {
    "spaces.dat": lambda table, path: table.to_csv(path, sep=" ", index=False),
    "aligned.txt": aligned,
    "row names.txt": like_r,
    "row names.tsv": lambda table, path: like_r(table, path, "\t"),
    "t.parquet.gzip": lambda table, path: table.to_parquet(path, compression="gzip"),
    "commented.txt": lambda table, path: path.write_text("# " + table.to_csv(sep=" ", index=False)),
    "folder.zip": zipped,
    "by id": lambda table, path: table.to_parquet(path, partition_cols=["id"]),
    "by two.parquet": lambda table, path: table.to_parquet(path, partition_cols=["dose", "hour"]),
    "t.sav": spss,
    "t.xpt": lambda table, path: pytest.importorskip("pyreadstat").write_xport(plain(table), path),
    "t.rds": lambda table, path: pytest.importorskip("pyreadr").write_rds(path, plain(table)),
    "t.RData": lambda table, path: pytest.importorskip("pyreadr").write_rdata(path, plain(table)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_the_clean_result(model, table, tmp_path, name):
    WRITERS[name](table, path := tmp_path / name)
    same(quick_fit(path).predict(path, PLANS, 4), model.predict(table, PLANS, 4), check_dtype=False)


@pytest.mark.parametrize("kind", ["arrow", "polars", "polars with categories"])
def test_a_frame_gives_the_clean_result(model, table, kind):
    frame = pa.table(table) if kind == "arrow" else pytest.importorskip("polars").from_pandas(table)
    if kind.endswith("categories"):
        frame = frame.cast({"drug": sys.modules["polars"].Categorical})
    same(quick_fit(frame).predict(frame, PLANS, 4), model.predict(table, PLANS, 4))


@pytest.mark.parametrize(("name", "package"), [("t.sas7bdat", "pyreadstat"), ("t.rds", "pyreadr")])
def test_a_damaged_file_and_a_missing_reader_are_named(tmp_path, monkeypatch, name, package):
    pytest.importorskip(package)
    (tmp_path / name).write_bytes(b"nonsense" * 50)
    with pytest.raises(ctfast.InputError, match="cannot read the table"):
        quick_fit(tmp_path / name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ctfast.InputError, match=r"ctfast\[stats\]"):
        quick_fit(tmp_path / name)


@pytest.mark.parametrize("content", ["a b c\n1  2  3\n4  5\n", "a  b  c\n1  2  3\n4     6\n"])
def test_lined_up_rows_that_lack_a_cell_are_refused(tmp_path, content):
    (tmp_path / "t.txt").write_text(content)
    with pytest.raises(ctfast.InputError, match="differ in their number of cells"):
        read_columns(tmp_path / "t.txt", Wanted(["a", "b", "c"], ()))


@pytest.mark.parametrize(("offset", "value", "cause"), [(8, 1, "password"), (10, 9, "method")])
def test_a_zip_that_cannot_be_opened_says_why(table, tmp_path, offset, value, cause):
    table.to_csv(path := tmp_path / "t.csv.zip")
    content = bytearray(path.read_bytes())
    content[content.rindex(b"PK\x01\x02") + offset] = value  # its flags, or its compression
    path.write_bytes(content)
    with pytest.raises(ctfast.InputError, match=f"{cause}.*unpack it first"):
        quick_fit(path)


def test_a_folder_whose_files_differ_in_their_columns_is_refused(table, tmp_path):
    table[:50].to_parquet(tmp_path / "a.parquet")
    table[50:].rename(columns={"bp": "BP"}).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(ctfast.InputError, match=r"b\.parquet lacks 'bp'"):
        quick_fit(tmp_path)


def test_spss_times_go_past_a_day(tmp_path):
    seconds = pd.DataFrame({"t": [0.0, 90_000.0]})
    path = tmp_path / "t.sav"
    pytest.importorskip("pyreadstat").write_sav(seconds, path, variable_format={"t": "TIME8"})
    assert read_columns(path, Wanted(["t"], ()))["t"][1] == pd.Timedelta(hours=25)


def test_stata_labels_that_repeat_stay_apart(tmp_path):
    labels = {"x": {1: "Yes", 2: "Other", 3: "Other", 4: "other"}}
    pd.DataFrame({"x": [1, 2, 3, 4, 5]}).to_stata(tmp_path / "t.dta", value_labels=labels)
    column = read_columns(tmp_path / "t.dta", Wanted(["x"], ()))["x"]
    assert list(column) == ["Yes", "Other", "Other (3)", "other (4)", 5]


def workbook(path, cells, stored=""):
    """Writes a workbook and reads it back, with `stored` as the value of every formula."""
    pd.DataFrame({"id": range(len(cells)), "x": cells, "unused": "#REF!"}).to_excel(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in parts.items():
            part = part.replace("<v />", "<v></v>").replace("<v/>", "<v></v>")
            archive.writestr(name, part.replace("</f><v></v>", f"</f><v>{stored}</v>"))
    return read_columns(path, Wanted(["id", "x"], ()))["x"].fillna(-1).tolist()


@pytest.mark.parametrize("cell", ["#DIV/0!", "#VALUE!", "#REF!", "=1+1"])
def test_a_cell_that_excel_did_not_compute_is_refused_by_its_address(tmp_path, cell):
    with pytest.raises(ctfast.InputError, match="C3 of the column 'x'"):
        workbook(tmp_path / "t.xlsx", [1, cell])


def test_a_formula_gives_its_stored_value(tmp_path):
    assert workbook(tmp_path / "t.xlsx", [1, "=1+1", None], stored=2) == [1, 2, -1]
    with pytest.warns(UserWarning, match="every formula .* gives 0"):
        workbook(tmp_path / "t.xlsx", ["=1+1", "=2+2"], stored=0)
    with pytest.warns(UserWarning, match="#N/A in 1 cells, first in C3"):
        assert workbook(tmp_path / "t.xlsx", [1, "#N/A"]) == [1, -1]
