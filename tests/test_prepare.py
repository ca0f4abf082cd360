"""Tests prepared folders against the same table read directly."""

import errno
import shutil
import signal
import sys
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from tables import FORMATS, PLANS, ROLES, clinic, followed, panel, same

import ctfast
from bench.accuracy.simulators import cohort
from ctfast import parts, preparing
from ctfast.cli import main
from ctfast.data.files import chunks
from ctfast.data.table.grouping import Grouping
from ctfast.engine.methods.step import Trainer
from ctfast.stored import folder, sampling

SIZES = {"epochs": 2, "layers": 1, "hidden": 8, "max_distance": 4, "progress": False}
PANEL = {"unit": "id", "time": "t", "treatments": "a", "outcomes": "y", "covariates": "x"}
ON = {"on": {"a": 1}}


@pytest.fixture
def small_parts(monkeypatch):
    """Makes a table of a few thousand rows a large one."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 8000)
    monkeypatch.setattr(preparing, "PART_CELLS", 4000)
    monkeypatch.setattr(parts, "PART_CELLS", 3000)
    monkeypatch.setattr(folder, "PIECE_CELLS", 300)
    monkeypatch.setattr(folder, "STRETCH", 200)
    monkeypatch.setattr(folder, "LEAD", 70)
    monkeypatch.setattr(sampling, "_SAMPLED", 4)
    monkeypatch.setattr(sampling, "_HELD_OUT", 2)


def scattered(table, path, ending=".parquet", files=4):
    """Writes the rows to a folder of files, in a random order."""
    path.mkdir()
    rows = table.sample(frac=1, random_state=0)
    for k in range(files):
        write = rows[k::files].to_parquet if ending == ".parquet" else rows[k::files].to_csv
        write(path / f"{k}{ending}", index=False)
    return path


def prepare(table, tmp_path, roles=ROLES, **options):
    return ctfast.prepare(table, tmp_path / "data", **roles | options, progress=False)


def in_order(answers):
    return answers.sort_values(list(answers.columns[:5]), ignore_index=True)


def assert_same_weights(got, want):
    for own, other in zip(got._fitted.networks, want._fitted.networks, strict=True):
        assert torch.equal(own.backbone, other.backbone) and torch.equal(own.heads, other.heads)


def dated():
    table = clinic()
    start = pd.Timestamp("2024-03-30", tz="Europe/Berlin")
    return table.assign(hour=start + pd.to_timedelta(table["hour"], "h"))


def spells():
    table = followed()
    stop = table["t"] + np.where(table["id"].duplicated(keep="last"), 1, 0.4)
    return table.assign(stop=stop)


def monthly():
    days = pd.to_timedelta(np.random.default_rng(0).integers(25, size=160), "D")
    return panel(pd.date_range("2020-01-01", periods=8, freq="MS")).assign(t=lambda x: x.t + days)


CASES = {
    "plain": (clinic, ROLES, PLANS),
    "same-row": (clinic, ROLES | {"treatment_timing": "same-row"}, PLANS),
    "two unit columns": (clinic, ROLES | {"unit": ["ward", "id"]}, PLANS),
    "zoned bins": (dated, ROLES | {"every": "1h"}, PLANS),
    "absent rows": (lambda: panel().drop([3, 12]), PANEL | {"missing_treatment": "zero"}, ON),
    "months": (monthly, PANEL, ON),
    "events": (followed, cohort.ROLES, ON),
    "spells": (spells, cohort.ROLES | {"time": ("t", "stop"), "every": 1}, ON),
    "weights": (lambda: panel().assign(w=lambda x: x.id % 3), PANEL | {"weights": "w"}, ON),
}


@pytest.mark.filterwarnings("ignore:.* units already have")
@pytest.mark.parametrize("ending", [".parquet", ".csv.gz"])
@pytest.mark.parametrize("case", CASES)
def test_a_table_that_fits_the_sample_gives_the_same_model_and_answers(case, ending, tmp_path):
    make, roles, plans = CASES[case]
    table = make()
    files = scattered(table, tmp_path / "files", ending)
    data = prepare(files, tmp_path, roles)
    if ending != ".parquet":  # which has no zones, only their offsets
        table.to_csv(table := tmp_path / "one.csv", index=False)
    got, want = ctfast.fit(data, **SIZES), ctfast.fit(table, **roles, **SIZES)
    assert_same_weights(got, want)
    same(got.predict(tmp_path / "data", plans, 4), want.predict(table, plans, 4))
    same(got.evaluate(data, 3), want.evaluate(table, 3))


@pytest.mark.parametrize("case", [x for x in CASES if x != "weights"])
def test_answers_in_parts_are_those_of_the_whole_table(case, small_parts, tmp_path, monkeypatch):
    make, roles, plans = CASES[case]
    monkeypatch.setattr(parts, "PART_CELLS", 300)
    monkeypatch.setattr(folder, "PIECE_CELLS", 100)
    monkeypatch.setattr(folder, "STRETCH", 5)
    monkeypatch.setattr(folder, "LEAD", 2)
    table = make()
    model = ctfast.fit(table, **roles, **SIZES)
    data = prepare(table, tmp_path, roles)
    want = model.predict(table, plans, 4, origins="first")
    same(in_order(model.predict(data, plans, 4, origins="first")), in_order(want))
    if not model._schema.events:
        same(model.evaluate(data, 3), model.evaluate(table, 3))


def trained_rows(data, **options):
    """Fits, and gives the outcome inputs of all the steps that were scored in training."""
    with patch.object(Trainer, "step", autospec=True, side_effect=Trainer.step) as step:
        model = ctfast.fit(data, **SIZES | options)
    batches = [x.args[1] for x in step.call_args_list]
    return model, torch.cat([x.streams.values[1][x.scored][:, 0] for x in batches]).numpy()


@pytest.mark.parametrize(("steps", "units"), [(10, 400), (900, 5)])
def test_a_pass_scores_each_step_once(steps, units, small_parts, tmp_path):
    table = panel(range(steps), units)
    table["y"] = np.random.default_rng(0).permutation(len(table))
    data = prepare(scattered(table, tmp_path / "files"), tmp_path, PANEL)
    model, inputs = trained_rows(data, epochs=1, validation=0, encoding="level", context=8)
    encoding = model._schema.outcomes[0].encoding
    scored = np.sort(inputs * encoding.deviation + encoding.mean).round()
    np.testing.assert_array_equal(scored, np.sort(table.query(f"t < {steps - 1}")["y"]))


def test_held_out_pieces_are_not_trained_on(small_parts, tmp_path):
    data = prepare(panel(range(10), 400), tmp_path, PANEL)
    model, inputs = trained_rows(data, epochs=1)
    assert len(inputs) == (400 - np.count_nonzero(model._fitted.held_out.kept == 0)) * 9 < 3600


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["iterated", "paper", "g-computation"])
def test_each_method_learns_the_effect_from_disk(method, small_parts, tmp_path):
    table = panel(range(10), 1500)
    data = prepare(table, tmp_path, PANEL)
    model = ctfast.fit(data, method=method, epochs=4, progress=False)
    effect = model.effect(table, ON | {"off": {"a": 0}}, 1, baseline="off")
    assert effect["y"].mean() == pytest.approx(1, abs=0.15)


def test_refits_and_survey_weights_draw_units_from_disk(small_parts, tmp_path):
    table = panel(range(4), 900).assign(w=lambda x: x.id % 2, y=lambda x: x.y + 50 * (x.id % 2))
    data = prepare(table, tmp_path, PANEL, weights="w", treatment_timing="next-row")
    model, inputs = trained_rows(data, epochs=1, refits=5, encoding="level")
    assert (inputs > 0).all()  # none is of a unit with the weight 0
    assert len({x.backbone.sum().item() for x in model._fitted.networks}) == 6


def test_what_a_single_row_shows_reaches_the_schema(small_parts, tmp_path):
    table = panel(range(10), 900).assign(kind="usual", flag=0.0, y=lambda x: x.y.abs())
    table.loc[::3, "flag"] = 1
    for row, name, value in [(42, "kind", "rare"), (4444, "x", np.nan), (7003, "a", 0.5)]:
        table[name] = table[name].mask(table.index == row, value)
    table.loc[8001, "y"] = -1
    roles = PANEL | {"covariates": ["x", "kind"], "outcomes": ["y", "flag"]}
    data = prepare(table, tmp_path, roles, valid={"a": (0, 1)})
    schema = ctfast.fit(data, **SIZES, validation=0)._schema
    assert schema.levels["kind"] == ("rare", "usual")
    assert schema.covariates[0].flagged and not schema.outcomes[0].nonnegative
    assert schema.treatments[0].values == (0, 0.5, 1)


def test_a_resumed_run_equals_an_unbroken_one(small_parts, tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    data = prepare(panel(range(10), 1500), tmp_path, PANEL)
    options = SIZES | {"checkpoint": tmp_path / "run", "resume": True}
    real = Trainer.step

    def interrupted(trainer, *arguments, **named):
        if trainer.updates == 90:
            signal.raise_signal(signal.SIGINT)
        return real(trainer, *arguments, **named)

    with patch.object(Trainer, "step", interrupted), pytest.raises(KeyboardInterrupt):
        ctfast.fit(data, **options | {"resume": False})
    assert_same_weights(ctfast.fit(data, **options), ctfast.fit(data, **SIZES))


def test_files_may_spell_a_unit_and_type_a_column_differently(small_parts, tmp_path):
    table = panel(range(10), 300)
    (files := tmp_path / "files").mkdir()
    table[table.t < 4].to_csv(files / "a.csv", index=False)
    later = table[table.t >= 4].assign(id=lambda x: x.id.astype(float), a=lambda x: x.a == 1)
    later.rename(columns=str.upper).to_csv(files / "b.csv", sep=";", decimal=".", index=False)
    table[:0].to_csv(files / "empty.csv", index=False)
    rows = pa.table(prepare(files, tmp_path, PANEL)).to_pandas()
    rows = rows.assign(id=rows["id"].astype(float)).sort_values(["id", "t"], ignore_index=True)
    pd.testing.assert_frame_equal(rows[table.columns], table, check_dtype=False)


def test_text_is_never_cut_within_a_quoted_cell(small_parts, tmp_path):
    table = panel(range(10), 300).assign(note="two\n" * 9)
    table.to_csv(tmp_path / "notes.csv", index=False)
    assert len(prepare(tmp_path / "notes.csv", tmp_path, PANEL)) == len(table)


@pytest.mark.parametrize(
    ("name", "cell", "message"),
    [
        ("x", "high", r"'x' must hold numbers, but has 'high' for unit 250 at time 5 in .*b\.csv"),
        ("id", None, r"in .*b\.csv.*the unit column 'id' is empty in data row"),
        ("t", 4, r"more than one row for unit 250 at time 4 in .*b\.csv"),
        ("a", None, r"in .*files: the treatment 'a' is missing for unit 250 at time 5"),
    ],
)
def test_a_bad_cell_is_refused_with_its_file(name, cell, message, small_parts, tmp_path):
    table = panel(range(10), 300).astype({name: object})
    table.loc[2505, name] = cell
    (files := tmp_path / "files").mkdir()
    table[:1000].to_csv(files / "a.csv", index=False)
    table[1000:].to_csv(files / "b.csv", index=False)
    with pytest.raises(ctfast.InputError, match=message):
        prepare(files, tmp_path, PANEL)
    with pytest.raises(ctfast.InputError, match="did not finish"):
        ctfast.fit(tmp_path / "data")
    panel(range(10), 300)[1000:].to_csv(files / "b.csv", index=False)
    assert len(prepare(files, tmp_path, PANEL)) == 3000


def test_levels_are_limited_over_all_the_parts(small_parts, tmp_path):
    table = panel(range(2), 1100).assign(x=lambda x: "kind " + x.id.astype(str))
    with pytest.raises(ctfast.InputError, match="levels, such as"):
        prepare(table, tmp_path, PANEL)


def test_a_full_disk_is_named_and_the_work_goes_on_afterwards(small_parts, tmp_path):
    files = scattered(panel(range(10), 400), tmp_path / "files")
    real = folder.zlib.crc32
    calls = iter(range(10**6))

    def filling(data):
        if next(calls) > 50:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(data)

    with (
        patch.object(folder.zlib, "crc32", filling),
        pytest.raises(ctfast.InputError, match="No space"),
    ):
        prepare(files, tmp_path, PANEL)
    with patch.object(Grouping, "_with_hashes", side_effect=AssertionError):  # no file is parsed
        resumed = prepare(files, tmp_path, PANEL)
    unbroken = ctfast.prepare(files, tmp_path / "again", **PANEL, progress=False)
    assert resumed.source.checksum == unbroken.source.checksum


def test_a_folder_is_private_and_never_overwritten(tmp_path):
    files = scattered(panel(), tmp_path / "files")
    prepare(files, tmp_path, PANEL)
    assert not any(x.stat().st_mode & 0o77 for x in [tmp_path / "data", *tmp_path.glob("data/*")])
    assert len(prepare(files, tmp_path, PANEL)) == 160
    with pytest.raises(ctfast.InputError, match="other roles"):
        prepare(files, tmp_path, PANEL, covariates=None)
    with pytest.raises(ctfast.InputError, match="holds other files"):
        ctfast.prepare(panel(), files, **PANEL)
    with pytest.raises(ctfast.InputError, match="has its roles from prepare"):
        ctfast.fit(tmp_path / "data", unit="id")
    with pytest.raises(ctfast.InputError, match="not a folder that ctfast has prepared"):
        ctfast.Dataset.open(files)
    assert len(list(files.iterdir())) == 4


@pytest.mark.parametrize("name", ["shard-000000", "index.safetensors"])
@pytest.mark.parametrize("place", [100, -9, None])
def test_damage_is_named(name, place, tmp_path):
    prepare(panel(), tmp_path, PANEL)
    data = bytearray((path := tmp_path / "data" / name).read_bytes())
    if place:
        data[place] ^= 1
    path.write_bytes(data if place else data[:-1])
    with pytest.raises(ctfast.InputError, match=name):
        ctfast.fit(tmp_path / "data", **SIZES)


def test_a_folder_of_version_1_opens_whole():
    rows = pa.table(ctfast.Dataset.open(FORMATS / "v1.prepared")).to_pandas()
    want = clinic(4)
    pd.testing.assert_frame_equal(rows[want.columns].astype(want.dtypes), want)


def test_the_commands_stream_a_table_or_its_folder(small_parts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = panel(range(10), 300)
    scattered(table, tmp_path / "files", ".csv")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["ctfast", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code

    assert not run("prepare files --out data --unit id --time t --treatments a --outcomes y")
    assert not run("fit data --epochs 1 --out model")
    model = ctfast.load("model")
    for source in ("files", "data"):
        line = f"predict model {source} --horizon 2 --plan on:a=1 --origins 3,5 --parts answers"
        assert not run(line)
        assert len(list(tmp_path.glob("answers/part-*"))) > 2 and run(line) == 2
        same(in_order(pd.read_parquet("answers")), model.predict(table, ON, 2, origins=[3, 5]))
        shutil.rmtree("answers")
        assert not run(f"evaluate model {source} --horizon 2 --out scores.parquet")
        same(pd.read_parquet("scores.parquet"), model.evaluate(table, 2))
    assert run("predict model data --horizon 2 --plan on:a=1 --origins 77 --parts answers") == 2


def test_codes_that_some_chunks_read_as_numbers_need_their_role(small_parts, tmp_path):
    table = panel(range(8), 300)
    table["x"] = np.where(table.id < 150, "038.1", "V" + (table.id % 5).astype(str))
    table.to_csv(path := tmp_path / "codes.csv", index=False)
    with pytest.raises(ctfast.InputError, match="name it in categorical"):
        prepare(path, tmp_path, PANEL)
    assert "038.1" in prepare(path, tmp_path, PANEL, categorical="x").source.reading.levels["x"]


def test_a_folder_of_numbers_is_refused_by_a_model_of_their_codes(tmp_path):
    table = panel().assign(x=lambda x: np.where(x.id % 2, "038.1", "38.10"))
    table.to_csv(path := tmp_path / "codes.csv", index=False)
    model = ctfast.fit(path, **PANEL, categorical="x", **SIZES)
    with pytest.raises(ctfast.InputError, match="categorical"):
        model.predict(prepare(path, tmp_path, PANEL), ON, 1)


def test_a_decimal_mark_that_differs_between_chunks_is_refused(small_parts, tmp_path):
    table = panel(range(8), 300).assign(y=lambda x: x.y.round().astype(int))
    table["x"] = np.where(table.id < 150, "1.500", "2.250,25")
    table.to_csv(path := tmp_path / "marks.tsv", sep="\t", index=False)
    with pytest.raises(ctfast.InputError, match="decimal commas in some"):
        prepare(path, tmp_path, PANEL)


@pytest.mark.parametrize("step", ["D", "h"])
def test_one_odd_offset_and_one_odd_id_hold_for_every_part(step, small_parts, tmp_path):
    table = panel(pd.date_range("2024-01-01", periods=8, freq=step), 300)
    summer = table["t"] + pd.to_timedelta(180 * (table.id == 7), "D")
    table = table.assign(t=summer.dt.tz_localize("Europe/Berlin"), id=table.id.astype(str))
    table.replace({"id": {"299": "x7"}}).to_csv(path := tmp_path / "times.csv", index=False)
    model = ctfast.fit(path, **PANEL, **SIZES)
    got = model.predict(prepare(path, tmp_path, PANEL), ON, 2)
    same(in_order(got), in_order(model.predict(path, ON, 2)))


def test_a_linked_folder_is_read(tmp_path):
    files = scattered(panel()[:80], tmp_path / "files", ".csv")
    (files / "more").symlink_to(scattered(panel()[80:], tmp_path / "others", ".csv"))
    assert len(prepare(files, tmp_path, PANEL)) == 160


def test_one_row_decides_the_level_of_no_treatment(small_parts, tmp_path):
    table = panel(range(8), 300).assign(a=lambda x: x.a.map({1: "drug"}))
    table.loc[1234, "a"] = "none"
    data = prepare(table, tmp_path, PANEL, missing_treatment="zero")
    assert ctfast.fit(data, **SIZES)._schema.levels["a"] == ("drug", "none")


@pytest.mark.parametrize("unit", [0, 1, 2])
def test_one_unit_shows_that_an_outcome_recurs(unit, small_parts, tmp_path):
    table = panel(range(0, 8, 2), 100).assign(stop=lambda x: x.t + 2)
    table["y"] = ((table.t == 6) & (table.id % 2 == 0)) | ((table.t == 0) & (table.id == unit))
    data = prepare(table, tmp_path, PANEL | {"time": ("t", "stop")}, every=1)
    assert data.source.reading.roles.recurrent == ("y",) and not data.source.is_small
    assert pa.table(data)["y"].null_count == 0
