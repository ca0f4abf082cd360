"""Tables that are read from disk: their time, and the memory that is no mapped file."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch

import ctfast
from bench.accuracy.simulators.rich import ROLES, Rich
from bench.timing import seconds
from ctfast.engine.methods.step import Trainer
from ctfast.stored.model_file import read_model

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]
_ROLES = "--unit id --time t --treatments a --outcomes y --covariates x1,x2,x3,x4"
_GIGABYTES = 2


def _own_gigabytes(pid: int) -> float:
    """Gives a process's memory that no file backs, and that of its children."""
    with suppress(OSError, IndexError):  # it may just have ended
        own = int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
        children = (x.read_text().split() for x in Path(f"/proc/{pid}/task").glob("*/children"))
        return own * 1024 / 1e9 + sum(_own_gigabytes(int(x)) for each in children for x in each)
    return 0


def _watch(processes: list[subprocess.Popen]) -> float:
    """Waits for commands to succeed, and gives the most memory of one, seen every 20 ms."""
    peak = 0.0
    while None in [x.poll() for x in processes]:
        peak = max(peak, *(_own_gigabytes(x.pid) for x in processes))
        time.sleep(0.02)
    assert not any(x.returncode for x in processes)
    return peak


def _measured(command: str, folder: Path) -> tuple[float, float]:
    start = time.perf_counter()
    line = [sys.executable, "-m", "ctfast", *command.split(), "--no-progress"]
    peak = _watch([subprocess.Popen(line, cwd=folder)])
    return time.perf_counter() - start, peak


def _three_steps(rows: int, folder: Path, races: list) -> np.ndarray:
    """Gives the seconds and the gigabytes of preparing, a pass of training, and scoring."""
    folder.mkdir()
    Rich(0).write(folder / "files", rows)
    commands = {
        "prepare": f"prepare files --out data {_ROLES}",
        "fit": "fit data --epochs 1 --hidden 16 --out model",
        "evaluate": "evaluate model data --horizon 1 --out scores.csv",
    }
    found = np.array([_measured(x, folder) for x in commands.values()])
    opening = seconds(lambda: ctfast.Dataset.open(folder / "data"))
    size = sum(x.stat().st_size for x in (folder / "data").iterdir())
    scores = pd.read_csv(folder / "scores.csv").iloc[0]
    shutil.rmtree(folder)
    steps = (
        f"{x} {taken:.0f} s, {peak:.2f} GB"
        for x, (taken, peak) in zip(commands, found, strict=True)
    )
    races.append(
        f"{rows:,} rows: {'; '.join(steps)}; {size / 1e9:.1f} GB opened in {opening:.2f} s; RMSE "
        f"{scores['rmse']:.4f} on {scores['n']:,} origins"
    )
    assert opening < 2
    return found


def test_a_hundred_million_rows(tmp_path: Path, races: list) -> None:
    tenth, whole = (_three_steps(10**k, tmp_path / str(k), races) for k in (7, 8))
    assert whole[:, 1].max() <= _GIGABYTES
    assert (whole[:, 0] <= 12 * tenth[:, 0]).all()
    assert whole[0, 0] <= 100


@pytest.fixture(scope="module")
def four_million(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    folder = tmp_path_factory.mktemp("large")
    ctfast.prepare(Rich(0).write(folder / "files", 4_000_000), folder / "data", **ROLES)
    yield folder
    shutil.rmtree(folder)


def _steps_a_second(table: Path, **roles: Any) -> float:
    """Counts a pass's scored steps, over the time from its first update to its last."""
    times, steps = [], []
    real = Trainer.step

    def step(*arguments: Any, **named: Any) -> torch.Tensor:
        times.append(time.perf_counter())
        steps.append(named["mean_steps"])
        return real(*arguments, **named)

    with patch.object(Trainer, "step", step):
        ctfast.fit(table, **roles, epochs=1, hidden=16, validation=0, progress=False)
    return sum(steps[:-1]) / (times[-1] - times[0])


def test_training_from_disk_and_from_memory(four_million: Path, races: list) -> None:
    rounds = [
        (_steps_a_second(four_million / "data"), _steps_a_second(four_million / "files", **ROLES))
        for _ in range(2)
    ]
    disk, memory = np.mean(rounds, 0)
    races.append(f"steps a second: {disk:,.0f} from disk, and {memory:,.0f} from memory")
    assert disk >= 0.9 * memory


# It stops itself, with a checkpoint, once it has made as many updates as it is told.
_JOB = """
import signal, sys, ctfast
from ctfast.engine.methods.step import Trainer
real = Trainer.step
def step(trainer, *arguments, **named):
    if trainer.updates + 1 == int(sys.argv[2]):
        signal.raise_signal(signal.SIGINT)
    return real(trainer, *arguments, **named)
Trainer.step = step
try:
    run = {"checkpoint": sys.argv[1], "resume": True, "backend": sys.argv[3], "progress": False}
    ctfast.fit("data", dropout=0, hidden=16, **run)
except KeyboardInterrupt:
    pass
"""


def _nodes(
    folder: Path, count: int, checkpoint: str, updates: int, backend: str = "cpu"
) -> list[subprocess.Popen]:
    """Starts a job on that many nodes of torchrun, on the loopback address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (folder / "job.py").write_text(_JOB)
    line = f"-m torch.distributed.run --nnodes {count} --master-addr 127.0.0.1 --master-port {port}"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    lines = (
        f"{line} --node-rank {k} job.py {checkpoint} {updates} {backend}" for k in range(count)
    )
    return [
        subprocess.Popen([sys.executable, *x.split()], cwd=folder, env=environment) for x in lines
    ]


def _position(checkpoint: Path) -> tuple[int, torch.Tensor]:
    _, progress = read_model(checkpoint)
    assert progress
    return progress[0].updates, progress[1]["backbone.average"]


def test_two_nodes_and_a_kill(four_million: Path, races: list) -> None:
    """Adam makes rounding errors grow. How far is shown by one process on the reference backend."""
    folder = four_million
    _watch(_nodes(folder, 1, "reference", 50, "reference"))
    _watch(_nodes(folder, 1, "one", 50))
    peak = _watch(_nodes(folder, 2, "two", 50))
    (updates, alone), (_, together) = _position(folder / "one"), _position(folder / "two")
    difference = float((alone - together).abs().mean())
    rounding = float((alone - _position(folder / "reference")[1]).abs().mean())

    first, second = _nodes(folder, 2, "two", 0)
    while _position(folder / "two")[0] == updates:
        assert first.poll() is None
        time.sleep(0.5)
    for worker in Path(f"/proc/{second.pid}/task/{second.pid}/children").read_text().split():
        os.kill(int(worker), signal.SIGKILL)
    second.kill()
    assert first.wait(120) and second.wait()
    killed_at, _ = _position(folder / "two")
    resumed = []
    for count in (1, 3):
        shutil.copy(folder / "two", folder / f"on-{count}")
        _watch(_nodes(folder, count, f"on-{count}", killed_at + 20))
        resumed.append(_position(folder / f"on-{count}"))
    apart = float((resumed[0][1] - resumed[1][1]).abs().mean())
    races.append(
        f"two nodes: {peak:.2f} GB each; weights {difference:.1e} from one process's after "
        f"{updates} updates, and the reference's {rounding:.1e}. Killed after {killed_at}; 20 "
        f"later, one and three ranks are {apart:.1e} apart"
    )
    assert updates == 50 and resumed[0][0] == resumed[1][0] == killed_at + 20
    assert peak <= _GIGABYTES and max(difference, apart) < 3 * rounding
