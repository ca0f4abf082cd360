"""Saving and loading."""

import json
import os
import pickle
from pathlib import Path

import pandas as pd
import pytest
import safetensors
import safetensors.torch
import torch
from tables import PLANS, same

import ctfast
from ctfast.model_file import FORMAT_VERSION

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_loaded_model_is_the_saved_one_on_any_backend(model, table, saved):
    want = model.predict(table, PLANS, 4)
    for loaded in (ctfast.load(saved), pickle.loads(pickle.dumps(model))):
        assert loaded.predict(table, PLANS, 4).equals(want)
        assert loaded.settings == model.settings
        assert loaded.training_log.equals(model.training_log)
    same(ctfast.load(saved, backend="reference").predict(table, PLANS, 4), want)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_file_of_each_format_version_predicts_as_it_did(version):
    got = ctfast.load(FORMATS / f"v{version}.safetensors").predict(
        FORMATS / "history.csv", PLANS, 4
    )
    same(got, pd.read_csv(FORMATS / f"v{version}.csv", dtype={"id": str}))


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
