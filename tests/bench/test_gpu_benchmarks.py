"""The GPU benchmark script works, in its small mode."""

import json
import shutil
import sys

import pytest
from devices import triton_backend

pytestmark = pytest.mark.triton


def run(monkeypatch, tmp_path, *arguments):
    triton_backend()
    from bench.gpu.__main__ import main

    monkeypatch.setattr(
        sys, "argv", ["gpu", "--small", "--out", str(tmp_path / "gpu.json"), *arguments]
    )
    assert not main()
    return json.loads((tmp_path / "gpu.json").read_text())


def test_every_case_reports_its_figures(monkeypatch, tmp_path):
    report = run(monkeypatch, tmp_path)
    assert {"torch", "triton"} < set(report["versions"])
    assert all(case["ctfast"]["tflops"] > 0 for case in report["cases"].values())
    assert report["cases"]["step, tumour"]["reference, compiled and graphed"]["ms"] > 0


def test_a_sweep_feeds_the_tile_table(monkeypatch, tmp_path):
    tiles = pytest.importorskip("ctfast.kernels.tiles")
    monkeypatch.setattr(tiles, "TILES", {"default": dict(tiles.TILES["default"])})
    table = shutil.copy(tiles.TABLE, tmp_path)
    case = run(monkeypatch, tmp_path, "--sweep", "16/16", "--table", str(table))["cases"][
        "sweep, 16/16"
    ]
    (card,) = case["tiles"]
    written = json.loads((tmp_path / "tiles.json").read_text())[card]
    for name, times in case["ms"].items():
        assert str(tuple(written[name])) == min(times, key=times.get)
