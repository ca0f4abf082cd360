"""Tests the command line."""

import io
import shlex
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from tables import BOTH_PLANS, FIT, PLANS, followed, panel, quick_estimate, same

import ctfast
from ctfast.base.options import descriptions, options_of
from ctfast.cli import main

PREDICT = (
    "predict model.safetensors table.csv --horizon 4 --plan on:vent=1;drug=high;dose=2.5 "
    "--plan wean:vent=1,1,0,0;drug=low,none,none,none;dose=0"
)


@pytest.fixture
def run(model, table, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    table.to_csv("table.csv", index=False)
    model.save("model.safetensors")

    def command(line):
        monkeypatch.setattr(sys, "argv", ["ctfast", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return command


def frame(text):
    return pd.read_csv(io.StringIO(text), dtype={"id": str})


def test_the_commands_equal_the_python_api(run, model, table, tmp_path):
    (tmp_path / "model.safetensors").unlink()
    assert run(FIT)[:2] == (0, "")
    same(frame(run(PREDICT)[1]), model.predict(table, PLANS, 4))
    effect = run(f"{PREDICT} --baseline on --origins 3:5,9")[1]
    same(frame(effect), model.effect(table, PLANS, 4, baseline="on", origins=[3, 4, 5, 9]))
    same(
        frame(run("evaluate model.safetensors table.csv --horizon 3")[1]), model.evaluate(table, 3)
    )


def test_risks_and_hazards_from_starts_and_stops(run):
    table = followed().assign(stop=lambda rows: rows["t"] + 1)
    table.to_csv("table.csv", index=False)
    roles = "--unit id --time t,stop --every 1 --treatments a --events event,other --censored lost"
    assert run(f"fit table.csv {roles} --epochs 1 --out model.safetensors")[0] == 0
    model = ctfast.load("model.safetensors")
    asked = "--horizon 3 --origins first --plan never:a=0 --plan always:a=1"
    for flag in ("", "--hazards"):
        got = run(f"predict model.safetensors table.csv {asked} {flag}")[1]
        want = model.predict(table, BOTH_PLANS, 3, origins="first", hazards=bool(flag))
        same(pd.read_csv(io.StringIO(got)), want)


def test_intervals_averages_rules_and_search_equal_the_python_api(run, sampler, table):
    sampler.save("model.safetensors")
    rule = "guard:vent=1 if bp < 70 else 0;drug=low;dose=0"
    plans = PLANS | {"guard": {"vent": "1 if bp < 70 else 0", "drug": "low", "dose": 0}}
    got = run(f"{PREDICT} --interval 0.5 --draws 5 --seed 2 --plan '{rule}' --plan usual:natural")
    want = sampler.predict(table, plans | {"usual": "natural"}, 4, interval=0.5, draws=5, seed=2)
    same(frame(got[1]), want)
    want = sampler.average_effect(table, PLANS, 4, baseline="on", by="ward")
    same(frame(run(f"{PREDICT} --baseline on --by ward")[1]), want)
    got = run(
        "search model.safetensors table.csv --horizon 2 --within bp=68:72 --choices dose=0,4 "
        "--cost drug=low:1,high:2 --budget 3 --draws 2"
    )
    options = {"choices": {"dose": [0, 4]}, "costs": {"drug": {"low": 1, "high": 2}}, "budget": 3}
    same(frame(got[1]), sampler.search(table, 2, within={"bp": (68, 72)}, draws=2, **options))


def test_the_commands_in_the_help_lead_from_a_file_to_a_report(run, table, tmp_path):
    table.rename(columns={"bp": "dbp", "size": "sbp"}).to_csv("data.csv", index=False)
    lines = run("--help")[1].replace("\\\n", "").splitlines()
    fit, report = (x.removeprefix("ctfast") for x in map(str.strip, lines) if "data.csv" in x)
    assert (run(f"{fit} --epochs 2")[0], run(report)[0]) == (0, 0)
    assert "wean" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["fit", "estimate"])
def test_every_option_is_described_and_is_a_flag_with_the_same_default(name):
    import inspect

    from ctfast.cli import commands as cli

    flags = inspect.signature(getattr(cli, name)).parameters
    function = getattr(ctfast, name)
    described = descriptions(function)
    assert {"unit", "treatment_timing", "seed"} <= flags.keys()
    for option in options_of(function):
        assert described[option.name].endswith(".")
        assert flags[option.name].default == option.default or option.name == "plans"


def test_a_wrong_keyword_is_blamed_on_the_function_that_was_called(table):
    roles = {"unit": "id", "time": "hour", "outcomes": "bp"}
    with pytest.raises(TypeError, match=r"^fit\(\) got an unexpected keyword argument 'epoch'"):
        ctfast.fit(table, **roles, treatments="vent", epoch=1)
    with pytest.raises(TypeError, match=r"^estimate\(\) missing .* 'treatments'"):
        ctfast.estimate(table, **roles, plans={}, horizon=1)


def test_results_can_go_to_a_file_of_any_format(run, model, table):
    readers = {
        "csv.gz": pd.read_csv,
        "tsv": pd.read_table,
        "parquet": pd.read_parquet,
        "xlsx": pd.read_excel,
    }
    for ending, reader in readers.items():
        assert run(f"{PREDICT} --out result.{ending}") == (0, "", "")
        same(reader(f"result.{ending}").iloc[:, 1:], model.predict(table, PLANS, 4).iloc[:, 1:])


def test_users_text_is_never_a_formula(run, table):
    import openpyxl  # here, so that the GPU tests can be collected without it

    table.replace({"id": {"000": "=1+1", "001": "-5"}}).to_csv("table.csv", index=False)
    units = set(frame(run(PREDICT)[1])["id"])
    assert {"'=1+1", "-5"} < units
    run(f"{PREDICT} --out result.xlsx")
    cells = [
        cell for cell in openpyxl.load_workbook("result.xlsx").active["A"] if cell.value == "=1+1"
    ]
    assert {cell.data_type for cell in cells} == {"s"}


@pytest.mark.filterwarnings("ignore:the loss blew up")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (FIT.replace("hr,", "pulse,"), "no column 'pulse'"),
        (f"{FIT} --valid bp=20", "--valid must look like"),
        (f"{FIT} --learning-rate 1e30 --no-progress", "NaN"),
        (f"{FIT} --out nowhere/model.safetensors", "no folder nowhere"),
        (f"{FIT} --out table.csv", "also an input"),
        (f"{FIT} --device cuda:99", "no device 'cuda:99'"),
        (f"{PREDICT} --horizon 5 --out result.csv", "4 values, but the horizon is 5"),
        (f"{PREDICT} --out result.json", "cannot write the format '.json'"),
        (f"{PREDICT} --plan vent=1", "--plan must look like"),
        (f"{PREDICT} --plan on:vent=0", "two plans are called 'on'"),
        (f"{PREDICT} --out model.safetensors", "also an input"),
        ("predict model.safetensors table.csv --horizon 4", "give either --plan"),
        ("evaluate table.csv table.csv --horizon 4", "not a model"),
    ],
)
def test_bad_input_gives_one_message_and_changes_no_file(run, tmp_path, line, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, error = run(line)
    assert (status, out) == (2, "")
    assert message in error
    assert error.count("\n") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_info_names_the_instruction_set(run):
    status, out, _ = run("info")
    assert status == 0
    assert "instruction set" in out
    assert "threads: " in out


def test_a_small_demo_beats_carrying_forward_and_draws_a_picture(run, tmp_path):
    status, out, _ = run("demo --patients 600 --epochs 8")
    scores = [line.split() for line in out.splitlines() if line.startswith("    ")]
    assert (status, len(scores)) == (0, 6)
    assert all(float(ours) < 0.7 * float(carried) for _, ours, carried in scores)
    assert (tmp_path / "ctfast-demo.png").read_bytes().startswith(b"\x89PNG")


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)


@pytest.mark.parametrize("command", ["", "fit", "report"])
def test_help_does_not_import_torch(command):
    result = python(
        "import sys; sys.modules['torch'] = None; from ctfast.cli import main; sys.argv[1:] = "
        f"'{command} --help'.split(); main()"
    )
    assert result.returncode == 0
    assert "--out" in result.stdout


def test_without_the_extension_the_reference_runs_and_the_error_names_it(run, tmp_path):
    code = """
import sys; sys.modules['ctfast._native'] = None
import ctfast
roles = dict(unit='id', time='hour', treatments='vent', outcomes='bp', epochs=1)
print(ctfast.fit('table.csv', backend='reference', **roles))
ctfast.fit('table.csv', **roles)
"""
    result = python(code, cwd=tmp_path)
    assert "backend reference" in result.stdout
    assert "BackendError: the C++ extension could not be loaded" in result.stderr
    assert 'backend="reference"' in result.stderr


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_running_out_of_memory_is_one_line(run, monkeypatch, allocate):
    monkeypatch.setattr(ctfast.Model, "predict", lambda *_, **__: allocate(2**57))
    code, _, errors = run(PREDICT)
    assert (code, errors[:20], errors.count("\n")) == (2, "error: out of memory", 1)


@pytest.mark.parametrize(
    ("unit", "names"),
    [("site,id", ["site", "id"]), ("site --unit id", ["site", "id"]), ("'a, b'", ["a, b"])],
)
def test_a_unit_may_be_several_columns_or_one_with_a_comma(run, table, unit, names):
    table.assign(site="x", **{"a, b": table["id"]}).to_csv("table.csv")
    assert run(FIT.replace("--unit id", f"--unit {unit}"))[0] == 0
    assert list(frame(run(PREDICT)[1]))[: len(names) + 1] == [*names, "plan"]


def test_estimate_equals_the_python_api(run, tmp_path):
    table = panel(units=300).assign(w=lambda rows: 1 + rows["id"] % 2)
    table.to_csv("table.csv", index=False)
    line = (
        "estimate table.csv --unit id --time t --treatments a --outcomes y --covariates x "
        "--plan never:a=0 --plan always:a=1 --horizon 2 --weights w --epochs 1 --folds 2"
    )
    files = "--means means.csv --support support.csv --sensitivity hidden.csv --strength 0.1"
    code, out, _ = run(f"{line} {files} --report page.html")
    want = quick_estimate(table, horizon=2, weights="w")
    assert code == 0
    same(frame(out), want.effects)
    same(pd.read_csv("means.csv"), want.means)
    same(pd.read_csv("support.csv"), want.support)
    same(pd.read_csv("hidden.csv"), want.sensitivity(0.1))
    assert "Method" in (tmp_path / "page.html").read_text("utf-8")
    assert "give each its own name" in run(f"{line} --out a.csv --means ./a.csv")[2]
    assert "is also an input" in run(f"{line} --support table.csv")[2]
