"""The time that ctfast and its peers need to reach one error, on the semi-synthetic task."""

import time
from typing import Any

from bench.accuracy.baselines.training import predictor, train
from bench.accuracy.comparison import make_task
from bench.accuracy.runs import Job, Runner, grid, show
from bench.accuracy.task import Task
from bench.accuracy.variants import timed_fit

_ERROR = 0.45  # at τ = 10
_EPOCHS = 1, 2, 4, 8, 16, 32, 64
_UPDATES = 60, 120, 240, 480, 960, 1920
_BACKENDS = {"ctfast": "cpu", "the reference backend": "reference"}
_CHOICE: Job = {"encoding": "auto", "hidden": 32, "rate": 0.01}


def _attempt(task: Task, method: str, budget: int, seed: int) -> Job:
    """One whole fit, with a schedule that ends after that many epochs or updates."""
    if method in _BACKENDS:
        options = {"backend": _BACKENDS[method], "epochs": budget, "seed": seed}
        model, took = timed_fit(task.training, False, **task.roles, **options)
        asked = task.predictor(model)
    else:
        start = time.perf_counter()
        baseline, _ = train(task, method, **_CHOICE, updates=budget, seed=seed)
        took = time.perf_counter() - start
        asked = predictor(baseline, task)
    return {"budget": budget, "time": took, "error": task.scores(asked)["random 10"]}


def time_to_error(method: str, seed: int, tiny: bool, **data: Any) -> Job:
    """Doubles the length of a fit until it reaches the error, and gives the last fit's figures.
    A tiny fit comes first, so that no import is timed."""
    budgets = _EPOCHS if method in _BACKENDS else _UPDATES
    found = _attempt(make_task(seed, True, **data), method, 1 if method in _BACKENDS else 6, seed)
    task = make_task(seed, tiny, **data)
    for budget in () if tiny else budgets:
        found = _attempt(task, method, budget, seed)
        if found["error"] <= _ERROR:
            break
    return found | {"reached": found["error"] <= _ERROR}


def race(run: Runner) -> None:
    """Whole fits as the time to one error, on the semi-synthetic task from --table."""
    methods = ["ctfast", "CRN"] if run.tiny else [*_BACKENDS, "CRN", "G-Net"]
    results = run(time_to_error, [x | run.source() for x in grid(method=methods, seed=run.seeds)])
    title = f"The first fit with an error of at most {_ERROR} at τ = 10, or else the longest"
    show(title, results, ["method", "seed"], ["reached", "budget", "error", "time"])
