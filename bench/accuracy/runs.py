"""Runs an experiment's jobs, keeps each result in a file, and prints tables of them."""

import hashlib
import json
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ctfast.base.atomic import replacing

Job = dict[str, Any]


def grid(**choices: Iterable[Any]) -> list[Job]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _run(function: Callable[..., Job], job: Job, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the experiments ask unsupported questions
        result = function(**job)
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(job | result))
    print(f"done: {function.__name__} {job}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Runner:
    folder: Path  # a job whose result is here does not run again
    workers: int  # above 1, each has one thread
    seeds: range
    tiny: bool  # sizes that only show that the code runs
    table: str | None  # real data, for the experiments that need it
    test_table: str | None
    unit: str
    time: str

    def __call__(self, function: Callable[..., Job], jobs: list[Job]) -> pd.DataFrame:
        """A row for each job, with its arguments and its results."""
        self.folder.mkdir(parents=True, exist_ok=True)
        jobs = [job | {"tiny": self.tiny} for job in jobs]
        keys = (hashlib.sha256(json.dumps(job, sort_keys=True).encode()) for job in jobs)
        paths = [self.folder / f"{function.__name__}-{key.hexdigest()[:16]}.json" for key in keys]
        todo = [
            (function, j, path) for j, path in zip(jobs, paths, strict=True) if not path.exists()
        ]
        if self.workers > 1 and todo:
            spawn = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(self.workers, spawn, torch.set_num_threads, (1,)) as pool:
                list(pool.map(_run, *zip(*todo, strict=True)))
        else:
            for call in todo:
                _run(*call)
        return pd.DataFrame([json.loads(path.read_text()) for path in paths])

    def source(self) -> Job:
        """The job arguments that name the real table."""
        if self.table is None:
            sys.exit("this experiment needs --table")
        return {"table": self.table, "unit": self.unit, "time": self.time}


def show(title: str, results: pd.DataFrame, by: list[str], columns: list[str]) -> None:
    """In Markdown: the mean ± the standard deviation over seeds."""

    def cell(values: pd.Series) -> str:
        if values.isna().all():
            return ""
        if values.name == "seconds":
            return f"{values.mean():.0f}"
        mean = f"{values.mean(skipna=False):.3f}"
        return f"{mean} ± {values.std():.3f}" if len(values) > 1 else mean

    print(f"\n{title}\n\n| {' | '.join(by + columns)} |\n{'|---' * len(by + columns)}|")
    for keys, rows in results.groupby(by, sort=False):
        print(f"| {' | '.join([*map(str, keys), *(cell(rows[name]) for name in columns)])} |")
