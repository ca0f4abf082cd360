"""The cohort's risks and the time they take, by ctfast and by pygformula with the true models.

    python -m bench.beside_pygformula PYTHON

PYTHON is an interpreter that has pygformula 1.1.6.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ctfast
from bench.accuracy.risks import mean_risks
from bench.accuracy.simulators.cohort import ROLES, Cohort


def main(python: str) -> None:
    table = Cohort().table(10_000, 0)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / name for name in ("table.csv", "result.json")]
        table.to_csv(paths[0], index=False)
        script = Path(__file__).with_name("pygformula_risks.py")
        subprocess.run([python, script, *paths], check=True, stdout=subprocess.DEVNULL)
        peer = json.loads(paths[1].read_text())
    print(f"pygformula: {peer['seconds']:.1f} s")
    for method in ("iterated", "g-computation"):
        start = time.perf_counter()
        model = ctfast.fit(table, **ROLES, method=method, progress=False)
        fitted = time.perf_counter()
        risks = mean_risks(model, table)
        print(
            f"{method}: {fitted - start:.1f} s to fit, {time.perf_counter() - fitted:.1f} s to ask"
        )
        for plan, risk in risks.items():
            print(f"  {plan}: at most {np.abs(risk - peer['risks'][plan]).max():.3f} apart")


if __name__ == "__main__":
    main(*sys.argv[1:])
