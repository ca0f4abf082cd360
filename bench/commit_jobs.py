"""Times jobs on whichever ctfast and `bench` are first on the path. commits.py runs it as a script.

A line of input is a job's name and arguments, in JSON, and is answered with its results. An empty
line runs that job again, and is answered with its seconds. Jobs use only what each release has.
"""

import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import ctfast
from bench.shapes import SHAPES, new_trainer, random_batch, train_step
from bench.tables import fit_icu_shape, fit_table, random_plans, random_table
from bench.test_ward import _ward
from ctfast.engine.backends.cpu import Cpu

Prepared = tuple[list[float], Callable[[], float]]  # the results, and a timer


def _timer(job: Callable[[], Any], repeats: int) -> Callable[[], float]:
    def once() -> float:
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    return lambda: statistics.median(once() for _ in range(repeats))


def step(name: str, variant: str, steps: int | None = None) -> Prepared:
    shape = replace(SHAPES[name], steps=steps or SHAPES[name].steps)
    trainer = new_trainer(shape, Cpu(variant))
    batch = random_batch(shape)
    losses = torch.cat([train_step(trainer, batch) for _ in range(1 if steps else 3)])
    return losses.tolist(), _timer(lambda: train_step(trainer, batch), 1 if steps else 7)


def _shared(path: str, fit: Callable[[], ctfast.Model]) -> ctfast.Model:
    """Whichever side asks first fits the model, and both load it."""
    if not Path(path).exists():
        fit().save(path)
    return ctfast.load(path)


def serving(path: str, method: str) -> Prepared:
    options = {} if method == "paper" else {"alpha": 0}
    table = random_table(200, 48, 25)
    model = _shared(path, lambda: fit_icu_shape(table, epochs=2, method=method, **options))
    state = model.start(random_table(1, 48, 25, seed=1))
    plans, _ = random_plans(16, 5)
    repeats = 3 if method == "g-computation" else 300
    return state.predict(plans, 5)["y"].tolist(), _timer(lambda: state.predict(plans, 5), repeats)


def ward(path: str, method: str) -> Prepared:
    """Appends a row to one of 200 units, and predicts for that unit."""
    table = random_table(200, 48, 25)
    model = _shared(path, lambda: fit_icu_shape(table, epochs=2, method=method, alpha=0))
    state, job = _ward(model, 200)
    return state.predict(random_plans(2, 5)[0], 5)["y"].tolist(), _timer(job, 200)


def many_futures(path: str, units: int) -> Prepared:
    table = random_table(500, 18, 3)
    model = _shared(path, lambda: fit_table(table, epochs=2, method="g-computation"))
    histories = random_table(units, 1, 3)

    def predict(rows: pd.DataFrame) -> pd.DataFrame:
        return model.predict(rows, {"usual": "natural"}, 17, draws=100, interval=0.9)

    return predict(histories[:2])["y"].tolist(), _timer(lambda: predict(histories), 1)


def epoch(path: str, roles: dict[str, Any]) -> Prepared:
    """Of G-computation: half of what two more epochs add to a fit. Training differs between
    releases, so there are no results to compare."""
    table = pd.read_csv(path)

    def fit(epochs: int) -> float:
        options: dict[str, Any] = {"method": "g-computation", "epochs": epochs, "progress": False}
        return _timer(lambda: ctfast.fit(table, **roles, **options), 1)()

    fit(1)
    return [0.0], lambda: (fit(3) - fit(1)) / 2


def main() -> None:
    warnings.simplefilter("ignore", UserWarning)
    jobs: dict[str, Any] = {x.__name__: x for x in (step, serving, ward, many_futures, epoch)}
    for line in sys.stdin:
        if line.strip():
            name, *arguments = json.loads(line)
            results, timer = jobs[name](*arguments)
        print(json.dumps(results if line.strip() else timer()), flush=True)


if __name__ == "__main__":
    main()
