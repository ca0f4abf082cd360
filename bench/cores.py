"""Time against the number of threads, on however many cores the machine has."""

import statistics
from collections.abc import Callable
from functools import partial

import torch

from bench.shapes import SHAPES, new_trainer, random_batch, train_step
from bench.tables import fit_table, random_table
from bench.timing import Job, seconds
from ctfast.engine.backends.cpu import Cpu


def _step(name: str) -> Job:
    return partial(train_step, new_trainer(SHAPES[name], Cpu()), random_batch(SHAPES[name]))


def _sampling() -> Job:
    model = fit_table(random_table(100, 18, 3), epochs=1, method="g-computation")
    histories = random_table(64, 1, 3)
    return lambda: model.predict(histories, {"usual": "natural"}, 17, draws=100)


CASES: dict[str, Callable[[], Job]] = {
    "step, tumour": lambda: _step("tumour"),
    "step, icu": lambda: _step("icu"),
    "step, long": lambda: _step("long"),
    "sampled futures": _sampling,
}


def serial_share(speed_up: float, threads: int) -> float:
    """Of one thread's time, the part that Amdahl's law would leave to one thread."""
    return (threads / speed_up - 1) / (threads - 1)


def speed_ups(name: str, rounds: int = 9) -> dict[int, float]:
    """Over one thread, by the number of threads."""
    most = torch.get_num_threads()
    counts = sorted({1 << power for power in range(most.bit_length())} | {most})
    job = CASES[name]()
    times: dict[int, list[float]] = {count: [] for count in counts}
    for _ in range(rounds):
        for count in counts:
            torch.set_num_threads(count)
            job()
            times[count].append(seconds(job))
    return {n: statistics.median(times[1]) / statistics.median(times[n]) for n in counts[1:]}


def described(gains: dict[int, float]) -> str:
    return "; ".join(
        f"{n} threads {x:.2f}x, serial {serial_share(x, n):.0%}" for n, x in gains.items()
    )
