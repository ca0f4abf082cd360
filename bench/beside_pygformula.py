"""The cohort's risks and the time they take, by ctfast and by pygformula with the true models.

    python -m bench.beside_pygformula PYTHON [intervals]

PYTHON is an interpreter that has pygformula 1.1.6. With `intervals`, it times `ctfast.estimate`
beside pygformula's bootstrap. The target is then a ratio of at least 20.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import ctfast
from bench.accuracy.risks import PLANS, mean_risks
from bench.accuracy.simulators.cohort import ROLES, Cohort

_SAMPLES = 10  # are timed, of the bootstrap's 100


def _peer(python: str, table: pd.DataFrame, samples: int = 0) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / name for name in ("table.csv", "result.json")]
        table.to_csv(paths[0], index=False)
        script = Path(__file__).with_name("pygformula_risks.py")
        command = [python, str(script), *map(str, paths), str(samples)]
        threads = {"OMP_NUM_THREADS": "1"} if samples else {}  # it then has a process on each core
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | threads)
        return json.loads(paths[1].read_text())


def intervals(python: str) -> None:
    table = Cohort().table(2500, 0)
    alone = _peer(python, table)["seconds"]
    peer = _peer(python, table, _SAMPLES)
    whole = alone + (peer["seconds"] - alone) * 100 / _SAMPLES
    print(f"pygformula: {alone:.1f} s alone, {peer['seconds']:.1f} s with {_SAMPLES} samples")
    estimate = ctfast.estimate  # importing is not timed for either
    start = time.perf_counter()
    result = estimate(table, **ROLES, plans=PLANS, horizon=Cohort.periods, progress=False)
    seconds = time.perf_counter() - start
    print(f"ctfast: {seconds:.1f} s, {whole / seconds:.1f} times less than {whole:.0f} s for 100")
    for plan, rows in result.means.query("outcome == 'event'").groupby("plan"):
        distance = (rows["estimate"] - peer["risks"][plan]).abs()
        errors = (distance / rows["se"]).max()
        print(f"  {plan}: at most {distance.max():.3f}, or {errors:.1f} standard errors, apart")


def risks(python: str) -> None:
    table = Cohort().table(10_000, 0)
    peer = _peer(python, table)
    print(f"pygformula: {peer['seconds']:.1f} s")
    for method in ("iterated", "g-computation"):
        start = time.perf_counter()
        model = ctfast.fit(table, **ROLES, method=method, progress=False)
        fitted = time.perf_counter()
        found = mean_risks(model, table)
        print(
            f"{method}: {fitted - start:.1f} s to fit, {time.perf_counter() - fitted:.1f} s to ask"
        )
        for plan, risk in found.items():
            print(f"  {plan}: at most {np.abs(risk - peer['risks'][plan]).max():.3f} apart")


if __name__ == "__main__":
    (intervals if sys.argv[2:] == ["intervals"] else risks)(sys.argv[1])
