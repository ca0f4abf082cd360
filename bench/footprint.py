"""Jobs that each run in a new process, so that its peak memory is theirs."""

import multiprocessing
import re
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.peers import Peer
from bench.shapes import SHAPES, new_trainer, random_batch, train_step
from bench.tables import fit_table, random_table
from bench.timing import seconds
from ctfast.engine.backends.cpu import Cpu


@dataclass(frozen=True)
class Footprint:
    seconds: float
    gigabytes: float  # the whole process at its peak
    idle: float  # the same before the job, with torch and pandas imported


def _peak_gigabytes() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    # On Linux, ru_maxrss would start at the parent's peak.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def resident_megabytes() -> float:
    """Of this process now, on Linux."""
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _measure(job: Callable[..., float], *arguments: Any) -> Footprint:
    idle = _peak_gigabytes()
    return Footprint(job(*arguments), _peak_gigabytes(), idle)


def footprint(job: Callable[..., float], *arguments: Any) -> Footprint:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, job, *arguments).result()


def long_step(steps: int, context: int | None = None, reference: bool = False) -> float:
    """The fastest of a few training steps at the long shape."""
    shape = replace(
        SHAPES["long"], steps=steps, config=replace(SHAPES["long"].config, context=context)
    )
    trainer, batch = new_trainer(shape, Peer() if reference else Cpu()), random_batch(shape)
    return min(
        seconds(lambda: train_step(trainer, batch))
        for _ in range(2 if reference or steps > 4096 else 5)
    )


def fit_and_predict(rows: int) -> float:
    table = random_table(rows // 50, 50, 10)
    start = time.perf_counter()
    fit_table(table, epochs=1, hidden=16).predict(
        table, {"on": {"a": 1, "b": 1}, "off": {"a": 0, "b": 0}}, 5
    )
    return time.perf_counter() - start
