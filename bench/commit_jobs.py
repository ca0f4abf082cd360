"""Times jobs on whichever ctfast and `bench` are first on the path. commits.py runs it as a script.

A line of input is a job's name and arguments, in JSON, and is answered with its results. An empty
line runs that job again, and is answered with its seconds. Both sides run this file, so a job uses
only the public API, and what bench/shapes.py and bench/tables.py have in both commits.
"""

import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import ctfast
from bench.shapes import SHAPES, new_trainer, random_batch, train_step
from bench.tables import fit_icu_shape, fit_table, random_plans, random_table

Prepared = tuple[list[float], Callable[[], float]]  # the results, and a timer
_UNCOMPARED = [0.0]  # the results of a job that trains, since commits may train differently
# The roles of random_table's columns, with three covariates.
_OPTIONS: dict[str, Any] = {
    "unit": "unit",
    "time": "time",
    "treatments": ["a", "b"],
    "outcomes": "y",
    "covariates": ["x0", "x1", "x2"],
    "static": "s",
    "progress": False,
}


def _cpu(variant: str) -> Any:
    """Older commits have no `engine`. Trying to import it would not show that: ctfast extends its
    path, and would find the working tree's."""
    engine = (Path(ctfast.__file__).parent / "engine").is_dir()
    module = "ctfast.engine.backends.cpu" if engine else "ctfast.backends.cpu"
    return import_module(module).Cpu(variant)


def _timer(job: Callable[[], Any], repeats: int) -> Callable[[], float]:
    def once() -> float:
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    return lambda: statistics.median(once() for _ in range(repeats))


def step(name: str, variant: str, steps: int | None = None) -> Prepared:
    shape = replace(SHAPES[name], steps=steps or SHAPES[name].steps)
    trainer = new_trainer(shape, _cpu(variant))
    batch = random_batch(shape)
    plain = new_trainer(replace(shape, dropout=0), _cpu(variant))  # commits may differ in masks
    losses = torch.cat([train_step(plain, batch) for _ in range(1 if steps else 3)])
    return losses.tolist(), _timer(lambda: train_step(trainer, batch), 1 if steps else 7)


def _shared(path: str, fit: Callable[[], ctfast.Model]) -> ctfast.Model:
    """Whichever side asks first fits the model, and both load it."""
    if not Path(path).exists():
        fit().save(path)
    return ctfast.load(path)


def _icu_model(path: str, method: str) -> ctfast.Model:
    options = {} if method == "paper" else {"alpha": 0}
    table = random_table(200, 48, 25)
    return _shared(path, lambda: fit_icu_shape(table, epochs=2, method=method, **options))


def serving(path: str, method: str) -> Prepared:
    state = _icu_model(path, method).start(random_table(1, 48, 25, seed=1))
    plans, _ = random_plans(16, 5)
    repeats = 3 if method == "g-computation" else 300
    return state.predict(plans, 5)["y"].tolist(), _timer(lambda: state.predict(plans, 5), repeats)


def append_and_predict(path: str, method: str, prepared: bool = False) -> Prepared:
    """Appends a row to one of 200 units, and predicts for that unit. Each unit takes its turn. The
    question is `prepared` only in a commit that can do that."""
    state = _icu_model(path, method).start()
    last_rows = []
    for _, history in random_table(200, 48, 25, seed=1).groupby("unit"):
        rows = history.to_dict("records")
        state.append(rows)
        last_rows.append(rows[-1])
    stream = (row | {"time": time_} for time_ in count(48) for row in last_rows)
    plans, _ = random_plans(16, 5)

    ask: Any = partial(state.predict, plans, 5)
    if prepared and hasattr(state, "question"):
        ask = state.question(plans, 5)

    def pair() -> Any:
        row = next(stream)
        state.append([row])
        return ask(units=[row["unit"]])

    first = pair()
    return (first["y"] if isinstance(first, pd.DataFrame) else first.ravel()).tolist(), _timer(
        pair, 200
    )


def bulk_predict(path: str, units: int) -> Prepared:
    """The default method, from the ends of histories of 48 steps, under 4 plans."""
    model = _icu_model(path, "iterated")
    histories = random_table(units, 48, 25, seed=1)
    plans, _ = random_plans(4, 5)
    results = model.predict(histories, plans, 5)["y"].tolist()
    return results, _timer(lambda: model.predict(histories, plans, 5), 1)


def many_futures(path: str, units: int) -> Prepared:
    table = random_table(500, 18, 3)
    model = _shared(path, lambda: fit_table(table, epochs=2, method="g-computation"))
    histories = random_table(units, 1, 3)

    def predict(rows: pd.DataFrame) -> pd.DataFrame:
        return model.predict(rows, {"usual": "natural"}, 17, draws=100, interval=0.9)

    return predict(histories[:2])["y"].tolist(), _timer(lambda: predict(histories), 1)


def read_and_fit(path: str, units: int) -> Prepared:
    """Reads a CSV file with 50 rows for each unit, and fits the defaults for one epoch."""
    if not Path(path).exists():
        random_table(units, 50, 3).to_csv(path, index=False)
    ctfast.fit(random_table(50, 50, 3), **_OPTIONS, epochs=1)
    return _UNCOMPARED, _timer(lambda: ctfast.fit(path, **_OPTIONS, epochs=1), 1)


def estimate(units: int) -> Prepared:
    """Five folds of two epochs, on units of 10 steps."""
    plans = {"never": {"a": 0, "b": 0}, "always": {"a": 1, "b": 0}}
    options: dict[str, Any] = _OPTIONS | {"plans": plans, "horizon": 3, "folds": 5, "epochs": 2}
    table = random_table(units, 10, 3)
    ctfast.estimate(table[:2000], **options)
    return _UNCOMPARED, _timer(lambda: ctfast.estimate(table, **options), 1)


def epoch(path: str, options: dict[str, Any]) -> Prepared:
    """A third of what three more epochs add to a fit, their validation included."""
    table = pd.read_csv(path)

    def fit(epochs: int) -> float:
        return _timer(lambda: ctfast.fit(table, **options, epochs=epochs, progress=False), 1)()

    fit(1)
    return _UNCOMPARED, lambda: (fit(4) - fit(1)) / 3


def whole(function: str, path: str, options: dict[str, Any]) -> Prepared:
    """`fit` or `estimate`, for as long as it runs by default. A small job does the imports."""
    table = pd.read_csv(path)
    run = partial(getattr(ctfast, function), **options, progress=False)
    run(table[:5000], epochs=1)
    return _UNCOMPARED, _timer(lambda: run(table), 1)


def start_up(statement: str, repeats: int) -> Prepared:
    """In a new Python with this one's path, whose own start is not counted."""
    clock = "from time import perf_counter as now; start = now()"
    command = [sys.executable, "-P", "-S", "-c", f"{clock}; {statement}; print(now() - start)"]

    def once() -> float:
        return float(
            subprocess.check_output(command, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""})
        )

    once()  # writes the bytecode
    return _UNCOMPARED, lambda: statistics.median(once() for _ in range(repeats))


def main() -> None:
    warnings.simplefilter("ignore", UserWarning)
    for line in sys.stdin:
        if line.strip():
            name, *arguments = json.loads(line)
            results, timer = globals()[name](*arguments)
        print(json.dumps(results if line.strip() else timer()), flush=True)


if __name__ == "__main__":
    main()
