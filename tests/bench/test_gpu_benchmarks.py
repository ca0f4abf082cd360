"""The GPU benchmarks work, in their small mode."""

import json
import sys

import pytest

pytestmark = pytest.mark.triton
# In place of a case's process: one is killed, one hangs, and the rest give a curve.
WORKER = """
import json, os, sys, time
if sys.argv[1].endswith("16"):
    os.kill(os.getpid(), 9)
time.sleep(60 * sys.argv[1].endswith("64"))
json.dump({"width": 128, "curves": {"ctfast": {4: 1.0, 8: 2.0}}}, open(sys.argv[2], "w"))
"""


@pytest.fixture
def runner():
    return pytest.importorskip("bench.gpu.__main__")


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "name",
    [
        *(
            "step, icu",
            "serving, g-computation",
            "step, the default method",
            "attention, gpu-long, dropout",
        ),
        *("lengths, width 16", "FlexAttention, width 16", "step, 131,072 steps", "step, tumour"),
    ],
)
def test_each_kind_of_case_reports_its_figures(runner, name):
    from bench.gpu.cases import run

    result = run(name, small=True)
    assert result["difference"] < 0.05
    if "curves" in result:
        assert all(x > 0 for curve in result["curves"].values() for x in curve.values())
    else:
        assert result["ctfast"]["ms"] > 0
        assert name in runner._line(name, result)


def test_a_case_that_is_killed_or_hangs_costs_only_itself(runner, monkeypatch, tmp_path):
    monkeypatch.setattr(runner, "_WORKER", [sys.executable, "-c", WORKER])
    assert runner.main(
        ["--small", "--out", str(tmp_path), "--only", "lengths", "--case-seconds", "2"]
    )
    killed, hung, last = json.loads((tmp_path / "gpu.json").read_text())["cases"].values()
    assert killed["error"] == "ended with the status -9"
    assert hung["error"] == "not done after 2 s"
    assert "error" not in last
    assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")


def test_a_whole_fit_reports_its_time(runner):
    from bench.gpu.cases import run

    result = run("fit, the default method", small=True)
    assert result["epochs"] == 1
    assert result["seconds"] > 0
