"""Tests the saving and loading of models."""

import json
import os
import pickle
import signal
import subprocess
import sys

import pandas as pd
import pytest
import safetensors
import safetensors.torch
import torch
from tables import FORMATS, PLANS, same

import ctfast
from ctfast.stored import model_file
from ctfast.stored.model_file import FORMAT_VERSION


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_loaded_model_is_the_saved_one(either, table, saved):
    either.save(saved)
    want = either.predict(table, PLANS, 4, interval=0.5)
    for loaded in (ctfast.load(saved), pickle.loads(pickle.dumps(either))):
        assert loaded.predict(table, PLANS, 4, interval=0.5).equals(want)
        assert loaded.settings == either.settings
        assert loaded.training_log.equals(either.training_log)


def test_a_model_loads_on_another_backend(model, table, saved):
    loaded = ctfast.load(saved, backend="reference")
    same(loaded.predict(table, PLANS, 4), model.predict(table, PLANS, 4))


@pytest.mark.parametrize("name", [*(f"v{k + 1}" for k in range(FORMAT_VERSION)), "v2-sampling"])
def test_a_file_of_each_format_version_predicts_as_it_did(name, tmp_path):
    want = pd.read_csv(FORMATS / f"{name}.csv", dtype={"id": str})
    ctfast.load(FORMATS / f"{name}.safetensors").save(tmp_path / "again")
    for path in (FORMATS / f"{name}.safetensors", tmp_path / "again"):
        interval = 0.5 if "bp_low" in want else None
        same(ctfast.load(path).predict(FORMATS / "history.csv", PLANS, 4, interval=interval), want)


def test_a_stored_model_keeps_its_calendar_its_unit_columns_and_its_spreads():
    model = ctfast.load(FORMATS / "v4-calendar.safetensors")
    cells = {"a": [1, 1, 0, 0], "x": [-0.98, -0.02, 0.03, -0.74], "y": [2.3, 0.03, 2.93, 1.88]}
    history = pd.DataFrame(cells).assign(site=1, id=13, t=pd.date_range("2023-12-19", periods=4))
    got = model.predict(history, {"on": {"a": 1}}, 2)
    assert list(got["t"].dt.day) == [27, 28]  # after a weekend and two holidays
    assert list(got["y"]) == pytest.approx([0.54459, 0.61015], abs=1e-4)
    with pytest.warns(UserWarning, match="'x' has 99 for unit"):
        model.start(history.assign(x=99))


def test_a_stored_model_keeps_its_events_its_spells_and_its_odds():
    model = ctfast.load(FORMATS / "v5-events.safetensors")
    cells = {"t": [0, 2], "stop": [2, 3], "x": [1, -1], "a": [0, 1], "y": [0.3, 0.1]}
    history = pd.DataFrame(cells).assign(id=1, v=0.5, event=0, other=0, lost=0)
    got = model.predict(history, {"on": {"a": 1}}, 2)
    assert list(got["t"]) == [2, 3]
    assert list(got["event"]) == pytest.approx([0.04953, 0.08915], abs=1e-4)


@pytest.mark.parametrize("kept", [0, 5, 300, -4000, -1])
def test_a_cut_off_file_is_named(saved, kept):
    saved.write_bytes(saved.read_bytes()[:kept])
    with pytest.raises(ctfast.InputError, match=r"model\.safetensors is cut off"):
        ctfast.load(saved)


def test_a_changed_weight_is_noticed(saved):
    data = bytearray(saved.read_bytes())
    data[-2] ^= 1
    saved.write_bytes(data)
    with pytest.raises(ctfast.InputError, match="checksum"):
        ctfast.load(saved)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not a ctfast model"),
        ({"ctfast": json.dumps({"format_version": 99})}, "version 99.*upgrade"),
    ],
)
def test_a_foreign_or_newer_file_is_named(saved, metadata, message):
    safetensors.torch.save_file({"x": torch.zeros(1)}, saved, metadata)
    with pytest.raises(ctfast.InputError, match=message):
        ctfast.load(saved)


def test_a_failed_save_leaves_the_old_file_and_no_other(model, saved, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    saved.write_bytes(b"the old model")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ctfast.InputError, match="No space left"):
        model.save(saved)
    assert saved.read_bytes() == b"the old model"
    assert list(saved.parent.iterdir()) == [saved]


KILLED_WHILE_WRITING = """
import resource, signal, sys, ctfast
model = ctfast.load(sys.argv[1])
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[3]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
model.save(sys.argv[2])
"""


@pytest.mark.parametrize(("action", "status"), [("SIG_DFL", -signal.SIGXFSZ), ("SIG_IGN", 1)])
def test_a_kill_or_a_lack_of_room_in_mid_write_leaves_the_old_model(saved, action, status):
    """Past a limit on file sizes, the system kills the writer, or else fails its write."""
    before, other = saved.read_bytes(), FORMATS / "v1.safetensors"
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, other, saved, action]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status
    assert ("InputError: cannot write" in result.stderr) == (status == 1)
    assert saved.read_bytes() == before


@pytest.mark.parametrize("bug", [TypeError, AttributeError, KeyError, ValueError])
def test_a_bug_in_loading_is_not_blamed_on_the_file(saved, monkeypatch, bug):
    def broken(*arguments):
        raise bug("ours")

    monkeypatch.setattr(model_file, "_with_checks", broken)
    with pytest.raises(bug, match="ours") as caught:
        ctfast.load(saved)
    assert not isinstance(caught.value, ctfast.InputError)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda d, t: d.update(networks=[]), "sizes of a network"),
        (lambda d, t: d.update(table=None), "table is None"),
        (lambda d, t: d["table"]["roles"].pop("unit"), "roles has the wrong fields"),
        (lambda d, t: d["table"]["covariates"][0].update(scale="1"), "scale is '1'"),
        (
            lambda d, t: d["table"]["outcomes"][0]["encoding"].update(deviation=0.0),
            "deviation is 0",
        ),
        (lambda d, t: d["networks"][0].update(log=[3]), "log is 3"),
        (lambda d, t: t.pop("support.pairs"), "support.pairs is missing"),
        (lambda d, t: t.update({"held_out.kept": torch.zeros(3)}), "kept is missing, or of the wr"),
        (lambda d, t: t.update({"networks.0.relative_keys": torch.zeros(1, 1)}), r"shape \[1, 1\]"),
    ],
    ids=range(9),
)
def test_a_wrong_field_under_a_right_checksum_is_named(saved, spoil, cause):
    with safetensors.safe_open(saved, "pt") as file:
        described = json.loads(file.metadata()["ctfast"])
    tensors = safetensors.torch.load(saved.read_bytes())
    spoil(described, tensors)
    text = json.dumps(described)
    metadata = {"ctfast": text, "sha256": model_file.checksum(text, tensors)}
    safetensors.torch.save_file(tensors, saved, metadata)
    with pytest.raises(ctfast.InputError, match=f"damaged.*{cause}"):
        ctfast.load(saved)


@pytest.mark.parametrize("shape", [[0] * 70, [0, 2**62, 2**62], [0, 2**63]], ids=range(3))
def test_a_tensor_of_an_impossible_shape_is_named(saved, shape):
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}
    header = json.dumps({"__metadata__": {"ctfast": '{"format_version": 3}'}, "x": entry}).encode()
    saved.write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ctfast.InputError, match="damaged"):
        ctfast.load(saved)
