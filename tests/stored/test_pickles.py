"""Tests pickles of this release and of earlier ones."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from tables import FORMATS, PLANS, same

import ctfast

OPENED_FIRST = """
import pickle, sys, torch
network = pickle.load(open(sys.argv[1], "rb"))
print(network(torch.ones(1, 2, 1), torch.ones(1, 2, 1)).next_outcome[0, 0, 0].item())
"""


@pytest.mark.parametrize("name", ["paper", "sampling"])
def test_an_old_pickle_of_objects_opens_whole_and_predicts_as_it_did(name, tmp_path):
    model = pickle.loads((FORMATS / f"v3-{name}.pickle").read_bytes())
    history = pd.read_csv(FORMATS / "history.csv", dtype={"id": str})
    history = history.assign(alarm=np.arange(len(history)) % 2, noise=0.5)
    want = pd.read_csv(FORMATS / f"v3-{name}.csv", dtype={"id": str})
    want[["alarm_low", "alarm_high"]] = np.nan  # a 0/1 outcome's bounds meant nothing
    model.save(tmp_path / "again")
    for copy in (model, pickle.loads(pickle.dumps(model)), ctfast.load(tmp_path / "again")):
        same(copy.predict(history, PLANS, 4, interval=0.5), want)
        assert len(copy.training_log) == 2
        assert len(copy.search(history, 1, minimise="bp"))  # which needs the support


def test_a_stored_pickle_of_a_model_file_predicts_as_that_file():
    model = pickle.loads((FORMATS / "v3-file.pickle").read_bytes())
    want = pd.read_csv(FORMATS / "v3.csv", dtype={"id": str})
    same(model.predict(FORMATS / "history.csv", PLANS, 4, interval=0.5), want)


def test_an_old_pickle_opens_before_ctfast_has_been_imported():
    command = [sys.executable, "-c", OPENED_FIRST, FORMATS / "v3-network.pickle"]
    assert float(subprocess.check_output(command)) == pytest.approx(-0.517596, abs=1e-5)


def test_a_new_pickle_names_no_internal_class(either):
    names = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("ctfast"):
                names.add(name)
            return super().find_class(module, name)

    Watching(io.BytesIO(pickle.dumps([either, either.network()]))).load()
    assert names == {"Model", "FittedNetwork", "Config"}


def test_a_model_always_gives_the_same_pickle(model):
    assert len({pickle.dumps(model) for _ in range(12)}) == 1


@pytest.mark.filterwarnings("ignore:.*far from its other values")
def test_a_model_that_was_calibrated_on_an_outlier_opens_again(model, table):
    calibrated = model.calibrate(table.assign(bp=table["bp"].mask(table.index == 5, 1e60))[:200], 2)
    want = calibrated.predict(table, PLANS, 4)
    assert pickle.loads(pickle.dumps(calibrated)).predict(table, PLANS, 4).equals(want)


def test_a_pickled_module_of_an_earlier_release_answers_as_it_did():
    network, want = pickle.loads((FORMATS / "v5-module.pickle").read_bytes())
    history = FORMATS / "history.csv"
    for copy in (network, pickle.loads(pickle.dumps(network))):
        got = copy(*copy.encode(history), copy.encode_plans(history, PLANS, 4))
        np.testing.assert_allclose(got.detach(), want, rtol=1e-5)
