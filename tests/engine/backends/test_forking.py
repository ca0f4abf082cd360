"""A process that has computed on several threads can be forked."""

import subprocess
import sys

import pytest
from tables import FORMATS

FORKS = """
import multiprocessing, sys
import ctfast, pandas as pd, torch

torch.set_num_threads(2)
model = ctfast.load(sys.argv[1] + "/v3.safetensors")
rows = pd.read_csv(sys.argv[1] + "/history.csv")
history = pd.concat([rows.assign(id=rows["id"] + 100 * k) for k in range(50)])

def ask(_):
    torch.ones(1 << 20).exp()
    return model.predict(history, {"on": {"vent": 1, "drug": "high", "dose": 2.5}}, 3)

want = ask(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    answers = pool.map_async(ask, range(2)).get(60)
assert all(got.equals(want) for got in [*answers, ask(0)])
assert torch.get_num_threads() == 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there is a fork safe")
def test_children_and_their_parent_go_on_predicting():
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORKS, FORMATS], check=True)
