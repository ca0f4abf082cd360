"""A run that is stopped and resumed equals an unbroken one exactly."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch
from tables import FORMATS, PLANS, TESTS, clinic, quick_fit, same

import ctfast
from ctfast.base.hashing import COLUMN_STATE, absorb, threshold
from ctfast.engine.methods.step import Trainer
from ctfast.stored.model_file import FORMAT_VERSION

STOPPED_AT_UPDATE = """
import os, sys
from tables import clinic, quick_fit
from ctfast.engine.methods.step import Trainer

step = Trainer.step
def stopping(self, *arguments, **options):
    if self.updates == 16:
        os.kill(os.getpid(), int(sys.argv[2]))
    return step(self, *arguments, **options)
Trainer.step = stopping
quick_fit(clinic(), epochs=4, checkpoint=sys.argv[1])
"""


def assert_equal_models(got, want, table):
    assert got.predict(table, PLANS, 4).equals(want.predict(table, PLANS, 4))
    assert got.training_log.equals(want.training_log)
    assert got.settings == want.settings


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_a_killed_run_resumes_exactly(table, tmp_path, number):
    path = tmp_path / "run.checkpoint"
    command = [sys.executable, "-c", STOPPED_AT_UPDATE, path, str(int(number))]
    assert subprocess.run(command, cwd=TESTS).returncode == -number
    assert len(ctfast.load(path).training_log) == 2
    assert_equal_models(
        quick_fit(table, epochs=4, checkpoint=path, resume=True), quick_fit(table, epochs=4), table
    )


def test_ctrl_c_at_any_step_loses_no_update(model, table, tmp_path, monkeypatch, request):
    inherited = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job has none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    step, updates = Trainer.step, []

    def interrupted(self, *arguments, **options):
        updates.append(self.updates)
        os.kill(os.getpid(), signal.SIGINT)
        return step(self, *arguments, **options)

    monkeypatch.setattr(Trainer, "step", interrupted)
    resumed = None
    while resumed is None:
        with suppress(KeyboardInterrupt):
            resumed = quick_fit(table, checkpoint=tmp_path / "run", resume=bool(updates))
    assert_equal_models(resumed, model, table)
    assert_equal_models(quick_fit(table, resume=tmp_path / "run"), model, table)
    assert updates == list(range(12))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_resuming_without_a_checkpoint_warns_and_starts_afresh(model, table, tmp_path):
    with pytest.warns(UserWarning, match="no checkpoint"):
        assert_equal_models(
            quick_fit(table, checkpoint=tmp_path / "run", resume=True), model, table
        )


def mask_of_the_stored_runs(rate, counter, site, shape, starts):
    """Gives the dropout mask with which the stored checkpoints' first updates were made."""
    sequence, head, i, j = map(torch.arange, shape)
    rows = absorb(0, counter[0], counter[1], site, sequence[:, None, None], head[:, None], i)
    cells = rows.int()[..., None] ^ absorb(COLUMN_STATE, j).int()
    return cells * (0x9E3779B1 - (1 << 32)) >= threshold(rate)


# No new fit trains as these began, with a teacher that had a trunk of its own.
ITERATED_LOGS = {
    4: [[1, 2.723658, 3.983057, 0.144182], [2, 2.700494, 3.940771, 0.161445]],
    5: [[1, 2.723658, 3.983057, 0.144182], [2, 2.700494, 3.940771, 0.161445]],
    6: [[1, 2.048671, 0.649824, 0.795939], [2, 2.023313, 0.680196, 0.80469]],
}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_checkpoint_of_each_format_version_resumes(version, tmp_path, monkeypatch):
    monkeypatch.setattr("ctfast.engine.backends.reference.keep_mask", mask_of_the_stored_runs)
    path = shutil.copy(FORMATS / f"v{version}.checkpoint", tmp_path)
    options = {"hidden": 4, "layers": 1, "batch_size": 1, "encoding": "change"}
    options["backend"] = "reference"
    resumed = quick_fit(FORMATS / "history.csv", resume=path, **options)
    assert resumed.settings["method"] == ("paper" if version < 4 else "iterated")
    if version >= 4:
        log = resumed.training_log.to_numpy(float)[:, :4]
        assert log == pytest.approx(np.array(ITERATED_LOGS[version]), rel=1e-4)
        return
    options["method"] = resumed.settings["method"]
    if version == 1:  # its defaults, which the checkpoint supplies
        options |= {"learning_rate": 0.004}
        options |= {"preset": "paper", "validation": 0.1, "representation": 4}
        options["head_hidden"] = resumed.settings["head_hidden"]
    logs = resumed.training_log, quick_fit(FORMATS / "history.csv", **options).training_log
    if version in (2, 3):  # the classifier, which only watches, then had a pass of its own
        logs = tuple(x.drop(columns=["classifier_loss", "balancing_loss"]) for x in logs)
    same(*logs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "already exists"),
        ({"resume": True, "learning_rate": 0.1}, "made with learning_rate=0.01, not 0.1"),
        ({"resume": True, "covariates": ["hr"]}, "another table or other roles"),
        ({"resume": True, "table": clinic(seed=1)}, "another table"),
        ({"resume": True, "table": clinic().replace({"hr": {80: 81}})}, "another table"),
        ({"resume": True, "checkpoint": None}, "resume needs checkpoint"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_left_whole(table, tmp_path, options, message):
    path = tmp_path / "run"
    quick_fit(table, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ctfast.InputError, match=message):
        quick_fit(**{"table": table, "checkpoint": path} | options)
    assert path.read_bytes() == before


def test_an_ensemble_with_refits_resumes_exactly_from_its_later_networks(table, tmp_path):
    options = {"method": "g-computation", "ensemble": 2, "refits": 5, "epochs": 1, "layers": 1}
    step, calls = Trainer.step, count()

    def failing(*arguments, **more):
        if next(calls) == 20:
            raise MemoryError
        return step(*arguments, **more)

    with patch.object(Trainer, "step", failing), pytest.raises(MemoryError):
        quick_fit(table, checkpoint=tmp_path / "run", **options)
    assert len(ctfast.load(tmp_path / "run")._fitted.networks) > 2
    got, want = (
        x.average_effect(table, PLANS, 4, baseline="on", interval=0.9, draws=2)
        for x in (quick_fit(table, resume=tmp_path / "run", **options), quick_fit(table, **options))
    )
    assert got.equals(want)


def test_a_finished_model_is_no_checkpoint(model, table, tmp_path):
    model.save(tmp_path / "model")
    with pytest.raises(ctfast.InputError, match="not a checkpoint"):
        quick_fit(table, resume=tmp_path / "model")
