"""Tests training in several processes, over loopback, and serving from several threads."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from cases import random_case
from tables import FIT, PLANS, TESTS, panel, quick_fit

import ctfast
from ctfast.engine.backends import cpu
from ctfast.engine.backends.cpu import Cpu
from ctfast.engine.train.processes import Processes

LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def two_ranks(code, *arguments):
    """Starts two ranks without torchrun, which would itself end one that outlives the other."""
    shared = (
        os.environ
        | LOOPBACK
        | {"MASTER_PORT": free_port(), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    )
    command = [
        sys.executable,
        "-c",
        f"from tables import *\nimport os, sys\nrank = int(os.environ['RANK'])\n{code}",
        *arguments,
    ]
    ranks = [
        subprocess.Popen(
            command,
            env=shared | {"RANK": rank},
            cwd=TESTS,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        return [(rank.communicate(timeout=120)[1], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("method", ["iterated", "paper"])
def test_two_processes_give_the_model_of_one(table, tmp_path, method):
    """Batches of at most two often leave a rank with nothing."""
    table.to_csv(tmp_path / "table.csv", index=False)
    meeting = f"--master-addr 127.0.0.1 --master-port {free_port()}"
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 {meeting}"
    command = f"{torchrun} -m ctfast {FIT} --dropout 0 --token-budget 40 --method {method}"
    result = subprocess.run(
        [sys.executable, *command.split()],
        cwd=tmp_path,
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("in 2 processes") == result.stderr.count("saved the weights") == 1
    got, want = (
        ctfast.load(tmp_path / "model.safetensors"),
        quick_fit(table, dropout=0, token_budget=40, method=method),
    )
    pd.testing.assert_frame_equal(got.training_log, want.training_log, rtol=1e-5)
    pd.testing.assert_frame_equal(
        got.predict(table, PLANS, 4), want.predict(table, PLANS, 4), rtol=1e-4
    )


def test_all_ranks_end_with_the_same_weights_also_after_one_is_interrupted(tmp_path):
    code = """
import signal
from ctfast.engine.methods.step import Trainer
signal.signal(signal.SIGINT, signal.default_int_handler)
quick_fit(clinic()).save(f"{sys.argv[1]}/unbroken{rank}")
step = Trainer.step
def stopping(self, *arguments, **options):
    if self.updates == 9 and rank == 1:
        os.kill(os.getpid(), signal.SIGINT)
    return step(self, *arguments, **options)
Trainer.step = stopping
try:
    quick_fit(clinic(), checkpoint=f"{sys.argv[1]}/run")
except KeyboardInterrupt:
    quick_fit(clinic(), resume=f"{sys.argv[1]}/run").save(f"{sys.argv[1]}/resumed{rank}")
"""
    results = two_ranks(code, tmp_path)
    assert [status for _, status in results] == [0, 0], results
    models = [
        ctfast.load(tmp_path / f"{name}{rank}") for name in ("unbroken", "resumed") for rank in "01"
    ]
    assert all(model.training_log.equals(models[0].training_log) for model in models)
    assert all(
        x._fitted.networks[0].backbone.equal(models[0]._fitted.networks[0].backbone) for x in models
    )


def test_ranks_with_different_tables_are_refused_and_a_dead_rank_stops_the_other():
    code = """
from ctfast.engine.methods.step import Trainer
try:
    quick_fit(clinic(seed=rank))
except ctfast.InputError as error:
    print(error, file=sys.stderr)
if rank == 1:
    Trainer.averages = lambda *_: os._exit(7)
quick_fit(clinic())
"""
    (survivor, status), (_, dead) = two_ranks(code)
    assert (status, dead) == (1, 7)
    assert "different tables" in survivor
    assert "BackendError: rank 0 stops, since another has died" in survivor


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_share_a_batch_evenly(size):
    lengths, batch = np.random.default_rng(0).integers(50, 100, 200), np.arange(100, 160)
    shares = [Processes(rank, size).share(batch, lengths) for rank in range(size)]
    assert sorted(np.concatenate(shares)) == batch.tolist()
    assert np.ptp([lengths[share].sum() for share in shares]) <= 50


def test_one_model_serves_several_threads_at_once(model, table):
    def ask(origin):
        rows = table[table["hour"] <= origin]
        return model.start(rows).predict(PLANS, 4), model.predict(rows, PLANS, 4, origins="all")

    origins = [3, 9, 15, 21] * 3
    with ThreadPoolExecutor(4) as pool:
        for got, want in zip(list(pool.map(ask, origins)), map(ask, origins), strict=True):
            assert all(map(pd.DataFrame.equals, got, want))


def test_a_long_call_releases_the_gil(monkeypatch):
    """With thread switches all but off, the waiting thread runs only if the kernel lets go."""
    case, order, inside = random_case(0, steps=3000, batch=1, context=None), [], threading.Event()

    class Announcing:
        def stack(self, *arguments):
            inside.set()
            variant.stack(*arguments)
            order.append("kernel ends")

    variant, interval = cpu.VARIANTS["baseline"], sys.getswitchinterval()
    monkeypatch.setitem(cpu.VARIANTS, "baseline", Announcing())
    other = threading.Thread(target=lambda: inside.wait() and order.append("other thread runs"))
    sys.setswitchinterval(100)
    try:
        other.start()
        Cpu("baseline").represent(case.config, case.trunk, case.streams, None)
        other.join()
    finally:
        sys.setswitchinterval(interval)
    assert order == ["other thread runs", "kernel ends"]


def test_two_ranks_prepare_train_and_predict_as_one_process_does(tmp_path):
    code = """
from ctfast import parts, preparing
from ctfast.cli import main
from ctfast.stored import folder
preparing.PART_CELLS, parts.PART_CELLS, folder.PIECE_CELLS = 4000, 3000, 300
os.chdir(sys.argv[1])
for line in sys.argv[2:]:
    sys.argv = ["ctfast", *line.split()]
    try:
        main()
    except SystemExit as stop:
        assert not stop.code
"""
    lines = [
        "prepare ../table.csv --out data --unit id --time t --treatments a --outcomes y "
        "--covariates x",
        "fit data --epochs 1 --dropout 0 --layers 1 --out model",
        "evaluate ../one/model data --horizon 2 --out scores.csv",
        "predict ../one/model data --horizon 2 --plan on:a=1 --parts answers",
    ]
    panel(range(10), 400).to_csv(tmp_path / "table.csv", index=False)
    (one := tmp_path / "one").mkdir()
    (two := tmp_path / "two").mkdir()
    subprocess.run([sys.executable, "-c", f"import os, sys\n{code}", one, *lines], check=True)
    for said, status in two_ranks(code, two, *lines):
        assert status == 0, said
    assert len({ctfast.Dataset.open(x / "data").source.checksum for x in (one, two)}) == 1
    logs = (ctfast.load(x / "model").training_log for x in (one, two))
    pd.testing.assert_frame_equal(*logs, rtol=1e-4)
    pd.testing.assert_frame_equal(*(pd.read_csv(x / "scores.csv") for x in (one, two)))
    pd.testing.assert_frame_equal(*(pd.read_parquet(x / "answers") for x in (one, two)))
