"""Time against the number of threads, on however many cores the machine has."""

import statistics
from collections.abc import Callable

import pytest
import torch

from bench.tables import fit_table, random_table
from bench.test_training_step import stepper
from bench.timing import Job, seconds
from ctfast.backends.cpu import Cpu

_ROUNDS = 9


def _sampling() -> Job:
    model = fit_table(random_table(100, 18, 3), epochs=1, method="g-computation")
    histories = random_table(64, 1, 3)
    return lambda: model.predict(histories, {"usual": "natural"}, 17, draws=100)


CASES: dict[str, Callable[[], Job]] = {
    "step, tumour": lambda: stepper("tumour", Cpu()),
    "step, icu": lambda: stepper("icu", Cpu()),
    "step, long": lambda: stepper("long", Cpu()),
    "sampled futures": _sampling,
}


def serial_share(speed_up: float, threads: int) -> float:
    """Of one thread's time, the part that Amdahl's law would leave to one thread."""
    return (threads / speed_up - 1) / (threads - 1)


@pytest.mark.parametrize("name", CASES)
def test_cores(races: list[object], name: str) -> None:
    most = torch.get_num_threads()
    if most == 1:
        pytest.skip("needs two threads")
    counts = sorted({1 << power for power in range(most.bit_length())} | {most})
    job = CASES[name]()
    times: dict[int, list[float]] = {count: [] for count in counts}
    for _ in range(_ROUNDS):
        for count in counts:
            torch.set_num_threads(count)
            job()
            times[count].append(seconds(job))
    gains = {n: statistics.median(times[1]) / statistics.median(times[n]) for n in counts[1:]}
    parts = (f"{n} threads {x:.2f}x, serial {serial_share(x, n):.0%}" for n, x in gains.items())
    races.append(f"cores, {name}: {'; '.join(parts)}")
    assert gains[2] >= 1.5
