"""A file as people save it gives the DataFrame's result, or a message that names the cause."""

import pandas as pd
import pytest
from tables import PLANS, quick_fit, same

import ctfast
from ctfast.data.cells import Wanted
from ctfast.data.files import read_columns


def text(table, **options):
    return table.to_csv(index=False, **options)


SAVED = {
    "plain": text,
    "semicolons and decimal commas": lambda t: text(t, sep=";", decimal=","),
    "quoted decimal commas": lambda t: text(t, decimal=","),
    "tabs": lambda t: text(t, sep="\t"),
    "byte-order mark and CRLF": lambda t: "\ufeff" + text(t, lineterminator="\r\n"),
    "title rows": lambda t: 'Export of id, hour and "more\n\n' + text(t),
    "empty rows": lambda t: text(t).replace("\n001", "\n\n,,,,,,,,,,\n  \n001") + ",,\n\n",
    "trailing empty columns": lambda t: text(t).replace("\n", ",,\n"),
    "those only in the header": lambda t: text(t).replace("\n", ",,\n", 1),
    "those only in the rows": lambda t: text(t).replace("\n", ",\n").replace(",\n", "\n", 1),
    "whole floats with decimal commas": lambda t: text(
        t.astype({"vent": float, "hour": float}), sep=";", decimal=","
    ),
    "spaces": lambda t: text(t).replace(",", " , "),
    "upper case": lambda t: text(t).upper(),
    "NA": lambda t: text(t, na_rep="NA"),
    "NULL": lambda t: text(t, na_rep="NULL"),
    "full stops": lambda t: text(t, na_rep="."),
    "yes and no": lambda t: text(t.assign(vent=t["vent"].map({0: "No", 1: "Yes"}))),
    "booleans": lambda t: text(t.astype({"vent": bool})),
    "whole floats": lambda t: text(t.astype({"vent": float, "hour": float})),
    "title and notes between semicolons": lambda t: "Ward list;;\n;;\n" + text(t, sep=";"),
    "other order": lambda t: text(t.iloc[::-1, ::-1]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_text_file_gives_the_clean_result(model, table, tmp_path, name):
    path = tmp_path / "table.csv"
    path.write_bytes(SAVED[name](table).encode())
    assert quick_fit(path).predict(path, PLANS, 4).equals(model.predict(table, PLANS, 4))


@pytest.mark.parametrize(
    "ending", ["csv.gz", "csv.bz2", "csv.xz", "csv.zip", "parquet", "xlsx", "dta"]
)
def test_every_format_gives_the_clean_result(model, table, tmp_path, ending):
    path = tmp_path / f"table.{ending}"
    if ending == "xlsx":
        with pd.ExcelWriter(path) as book:
            pd.DataFrame({"notes": ["see the next sheet"]}).to_excel(book, sheet_name="notes")
            table.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
    elif ending == "dta":
        labelled = table.astype({"drug": "category", "rhythm": "category"})
        labelled.to_stata(path, write_index=False, value_labels={"vent": {0: "No", 1: "Yes"}})
    elif ending == "parquet":
        table.set_index(["id", "hour"]).to_parquet(path)
    else:
        table.to_csv(path, index=False)
    same(quick_fit(str(path)).predict(path, PLANS, 4), model.predict(table, PLANS, 4))


@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-be"])
def test_any_usual_encoding_gives_the_same_letters(table, tmp_path, encoding):
    table = table.rename(columns={"hr": "fréquence €"}).replace({"east": "Süd", "001": "Zoë"})
    mark = "\ufeff" * encoding.endswith("be")
    (tmp_path / "t.txt").write_bytes((mark + text(table, sep="\t")).encode(encoding))
    got, want = (
        quick_fit(x, covariates="fréquence €").predict(table, PLANS, 4)
        for x in (tmp_path / "t.txt", table)
    )
    assert got.equals(want)


def last_word(path, content):
    path.write_bytes(content)
    return read_columns(path, Wanted(["word"], labels=["word"]))["word"].iloc[-1]


@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
@pytest.mark.parametrize("rows", [0, 5000])
@pytest.mark.parametrize(
    ("encoding", "mark", "words"),
    [
        ("utf-8", "", ["é", "Ã©", "患者の血圧", "§¶†‡•→≤≥±", "é charset=windows-1252"]),
        ("utf-8", "\ufeff", ["é", "患者の血圧", "§¶†‡•→≤≥±"]),
        ("cp1252", "", ["é", "Zoë", "€", "5€", "§¶†‡•±µ°", "é coding: utf-8"]),
        ("utf-16-le", "\ufeff", ["é", "患者の血圧", "§¶†‡•→≤≥±"]),
        ("utf-16-be", "\ufeff", ["é", "患者の血圧", "§¶†‡•→≤≥±"]),
    ],
)
def test_the_last_cell_alone_can_decide_the_encoding(tmp_path, rows, encoding, mark, words):
    for word in words:
        content = mark + "word\n" + "plain\n" * rows + word
        assert last_word(tmp_path / "t.csv", content.encode(encoding)) == word


@pytest.mark.parametrize(
    "content",
    [b"word\n\x81\x8d\xff", "word\né".encode("utf-16-le"), "word\né".encode("utf-16")[:-1]],
    ids=["bytes of no encoding", "UTF-16 without its mark", "UTF-16 cut short"],
)
def test_bytes_in_no_known_encoding_are_refused(tmp_path, content):
    with pytest.raises(ctfast.InputError, match="not text in a known encoding"):
        last_word(tmp_path / "t.csv", content)


def test_units_come_back_as_given(model, table, tmp_path):
    for units in (["007", "7"], [7, 10], ["NA", "FR"]):
        rows = table[table["id"] < "002"].assign(
            id=lambda t, units=units: [units[int(x)] for x in t["id"]]
        )
        rows.to_csv(tmp_path / "table.csv", index=False)
        assert set(model.predict(tmp_path / "table.csv", PLANS, 4)["id"]) == set(units)


def dated(table, spelling, start="2024-01-05", unit="D"):
    return table.assign(
        hour=(pd.Timestamp(start) + pd.to_timedelta(table["hour"], unit)).dt.strftime(spelling)
    )


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d %b %Y",
        "%B %d, %Y",
        "%d-%b-%Y",
        "%d/%m/%y",
        "%m/%d/%y",
        "%Y-%m-%d %I:%M %p",
        "%Y-%m-%dT%H:%M:%S",
    ],
)
def test_usual_date_spellings_agree(table, spelling):
    clean, other = dated(table, "%Y-%m-%d"), dated(table, spelling)
    assert (
        quick_fit(other).predict(other, PLANS, 4).equals(quick_fit(clean).predict(clean, PLANS, 4))
    )


def test_an_ambiguous_date_names_the_option_that_settles_it(table):
    rows = dated(table[table["hour"] < 7], "%d/%m/%Y")
    with pytest.raises(ctfast.InputError, match=r"'05/01/2024'.*ambiguous.*date_format='%d/%m/%Y'"):
        quick_fit(rows)
    result = quick_fit(rows, date_format="%d/%m/%Y").predict(rows[:1], PLANS, 4)
    assert result["hour"][0] == pd.Timestamp("2024-01-06")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", lambda t: b"", "is empty"),
        ("t.csv", lambda t: text(t[:0]).encode(), "no rows|Empty"),
        ("t.csv", lambda t: text(t).encode()[:-12], "Expected 11 columns"),
        ("t.csv", lambda t: text(t).replace("2.5", "2,5").encode(), "Expected 11 columns"),
        (
            "t.csv",
            lambda t: text(t.assign(hr="1,200", bp=1, size=2, dose=3, age=4)).encode(),
            "'1,200' in the column 'hr' .* is ambiguous",
        ),
        (
            "t.csv",
            lambda t: (
                b"id,hour,vent,drug,dose,bp,size,hr,rhythm,age,ward\n"
                + b"1," * 11
                + b"\n"
                + b"2," * 11
                + b"x"
            ),
            "more cells than its header",
        ),
        ("t.csv.gz", lambda t: text(t).encode(), "Not a gzipped file"),
        ("t.parquet", lambda t: b"PAR1", "cannot read the table"),
        ("t.dta", lambda t: b"nonsense", "cannot read the table"),
        ("t.xls", lambda t: b"nonsense", "old format"),
        ("t.csv", lambda t: bytes(range(256)), "not text"),
        ("t.csv", lambda t: (text(t) + "Total" + "," * 10).encode(), "summary row"),
        ("t.xlsx", lambda t: b"nonsense", "cannot read the table"),
    ],
)
def test_an_unreadable_file_names_its_cause(table, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content(table))
    with pytest.raises(ctfast.InputError, match=message):
        quick_fit(tmp_path / name)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ctfast.InputError, match=r"absent\.csv: No such file"):
        quick_fit(tmp_path / "absent.csv")


def test_numbers_that_may_have_thousands_separators_are_refused(table, tmp_path):
    whole = table.assign(bp=table["hr"], size=table["hour"], dose=table["vent"] * 2, age=50)
    whole = whole.astype({"bp": "Int64", "hr": object})
    (tmp_path / "a.csv").write_text(text(whole.assign(hr="1.003"), sep=";"))
    (tmp_path / "b.csv").write_text(text(whole.assign(hr="1,254", size="80,5")))
    for name, message in [("a.csv", r"'1\.003'.*ambiguous"), ("b.csv", "'1,254'.*ambiguous")]:
        with pytest.raises(ctfast.InputError, match=message):
            quick_fit(tmp_path / name)


def test_codes_that_are_equal_as_numbers_stay_apart(table, tmp_path):
    codes = {"sinus": "038.1", "af": "38.1", "paced": "38.10"}
    table.assign(rhythm=table["rhythm"].map(codes)).to_csv(tmp_path / "t.csv", index=False)
    schema = quick_fit(tmp_path / "t.csv", categorical="rhythm")._schema
    assert schema.levels["rhythm"] == ("038.1", "38.1", "38.10")


def test_a_stated_date_format_is_never_reversed(table):
    rows = dated(table[table["hour"] < 7], "%d/%m/%Y")
    rows.loc[3, "hour"] = "01/13/2024"
    with pytest.raises(ctfast.InputError, match="has '01/13/2024'"):
        quick_fit(rows, date_format="%d/%m/%Y")


def test_a_short_history_has_the_training_tables_order_of_day_and_month(table):
    rows = dated(table, "%d/%m/%Y")
    assert quick_fit(rows).predict(rows[:2], PLANS, 4)["origin"][0] == pd.Timestamp("2024-01-06")


def test_dates_of_eight_digits_need_their_format(table):
    rows = dated(table, "%Y%m%d", start="2024-01-28").astype({"hour": int})
    with pytest.raises(ctfast.InputError, match="date_format='%Y%m%d'"):
        quick_fit(rows)
    result = quick_fit(rows, date_format="%Y%m%d").predict(rows[:4], PLANS, 4)
    assert result["hour"][0] == pd.Timestamp("2024-02-01")


@pytest.mark.parametrize(("start", "step"), [("2024-03-30 20:00", "h"), ("2024-03-25", "D")])
def test_offsets_in_text_across_a_clock_change(model, table, start, step):
    grid = pd.date_range(start, periods=30, freq=step, tz="Europe/Berlin")
    rows = table.assign(hour=grid[table["hour"]].astype(str))
    fitted = quick_fit(rows)
    got, want = (
        fitted.predict(rows, PLANS, 4, origins=[str(grid[9])]),
        model.predict(table, PLANS, 4, origins=[9]),
    )
    same(got[["bp", "size"]], want[["bp", "size"]])
    if step == "h":
        with pytest.raises(ctfast.InputError, match="time zone"):
            fitted.predict(rows, PLANS, 4, origins=["2024-03-30 22:00"])


def test_stata_labels_on_a_time_or_an_outcome_give_way_to_even_codes(table, tmp_path):
    table, path = table.assign(size=table["vent"].shift(fill_value=0), other=1), tmp_path / "t.dta"
    labels = {"size": {0: "Alive", 1: "Dead"}, "hour": {0: "Baseline"}, "other": {1: "x", 2: "x"}}
    table.to_stata(path, write_index=False, value_labels=labels)
    same(quick_fit(path).predict(table, PLANS, 4), quick_fit(table).predict(table, PLANS, 4))
    table.loc[3, "size"] = 99
    table.to_stata(path, write_index=False, value_labels={"size": {99: "Refused"}})
    with pytest.raises(ctfast.InputError, match="has 'Refused'"):
        quick_fit(path)


@pytest.mark.parametrize(
    ("step", "spelled"),
    [
        ("QS", lambda days: days.to_period("Q").strftime("Q%q %Y")),
        ("W-MON", lambda days: days.strftime("%G-W%V")),
    ],
)
def test_quarters_and_weeks_are_their_first_days(table, step, spelled):
    days = pd.date_range("2020-10-01", periods=30, freq=step)[table["hour"]]
    got, want = (table.assign(hour=x) for x in (spelled(days), days))
    same(*(quick_fit(x).predict(x, PLANS, 4) for x in (got, want)), check_dtype=False)


@pytest.mark.parametrize(
    ("spelling", "step", "message"),
    [("%Y%m", "MS", "date_format='%Y%m'"), ("%d-%b-%y", "YS", "years of two digits")],
)
def test_times_that_would_be_misread_are_refused(table, tmp_path, spelling, step, message):
    days = pd.date_range("1960-01-01", periods=30, freq=step).strftime(spelling)
    table.assign(hour=days[table["hour"]]).to_csv(tmp_path / "t.csv")
    with pytest.raises(ctfast.InputError, match=message):
        quick_fit(tmp_path / "t.csv")


def test_a_grid_that_is_mostly_empty_is_warned_of(table):
    weeks = pd.date_range("2020-12-01", periods=30, freq="W").strftime("%G%V").astype(int) + 12
    with pytest.warns(UserWarning, match=f"only {len(table)} of .* steps have a row"):
        quick_fit(table.assign(hour=weeks[table["hour"]]), missing_treatment="previous")


@pytest.mark.parametrize("kind", ["yes and no", "a Categorical of numbers"])
def test_a_stray_word_never_makes_a_category_in_silence(table, kind):
    column = table["vent"].map({0: "no", 1: "yes"}) if kind == "yes and no" else table["dose"]
    column = column.astype(str).mask(table.index == 5, "yse")
    with pytest.warns(UserWarning, match="'hr' is read as categorical.*'yse'"):
        quick_fit(table.assign(hr=column if kind == "yes and no" else column.astype("category")))


def test_a_byte_order_mark_is_no_part_of_the_first_name_whatever_follows(tmp_path):
    (tmp_path / "t.csv").write_bytes(b"\xef\xbb\xbfword,n\ncaf\xe9,1\n")
    with pytest.warns(UserWarning, match="Windows-1252, which gives 'café'"):
        words = read_columns(tmp_path / "t.csv", Wanted(["word"], ["word"]))["word"]
    assert list(words) == ["café"]


def test_a_bad_byte_is_spoken_of_only_where_it_matters(table, tmp_path):
    def saved(rows):
        content = text(rows.assign(note="ok")).encode().replace(b"ok", b"\xe9", 1)
        (tmp_path / "t.csv").write_bytes(content)
        return tmp_path / "t.csv"

    quick_fit(saved(table))
    for name in ("id", "ward"):
        with pytest.warns(UserWarning, match=f"Windows-1252, which gives 'ZoÃ«.*column '{name}'"):
            quick_fit(saved(table.assign(**{name: "Zoë" + table[name]})))
    with pytest.raises(ctfast.InputError, match=r"no column 'âge'.*Windows-1252"):
        quick_fit(saved(table.rename(columns={"age": "âge"})), static="âge")
