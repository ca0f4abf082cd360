"""How the error falls with the rows of a table and the width of the network."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import ctfast
from bench.accuracy.runs import Job, Runner, grid, show
from bench.accuracy.simulators.rich import ROLES, Rich

_HORIZON = 3
_UNSEEN = 1 << 30  # the first unit of the test table


def one_size(seed: int, rows: int, hidden: int, tiny: bool) -> Job:
    system = Rich(seed)
    with TemporaryDirectory() as work:
        files = system.write(Path(work, "files"), rows)
        data = ctfast.prepare(files, Path(work, "data"), **ROLES, progress=False)
        start = time.perf_counter()
        model = ctfast.fit(data, hidden=hidden, epochs=1 if tiny else None, progress=False)
        seconds = time.perf_counter() - start
    test = system.table(_UNSEEN, 20 if tiny else 500)
    errors = [
        model.predict(test, {"plan": {"a": a}}, _HORIZON)["y"].to_numpy().reshape(-1, _HORIZON)
        - system.truth(test, a, _HORIZON)
        for a in (0, 1)
    ]
    rmse = np.sqrt(np.square(errors).mean((0, 1)))
    return {"step 1": rmse[0], f"step {_HORIZON}": rmse[-1], "seconds": seconds}


def sizes(run: Runner) -> None:
    """The error against rows and width, on a system that takes many rows to learn."""
    rows = [2000] if run.tiny else [10**5, 10**6, 10**7]
    runs = run(one_size, grid(seed=run.seeds, rows=rows, hidden=[16] if run.tiny else [16, 32, 64]))
    title = "RMSE from the true mean, under never and always treating"
    show(title, runs, ["rows", "hidden"], ["step 1", f"step {_HORIZON}", "seconds"])
