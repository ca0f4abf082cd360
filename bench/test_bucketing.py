"""Bucketing 10,000 lengths, drawn log-uniformly from 10 to 1,000, into batches of 64."""

from typing import Any

import numpy as np

from bench.timing import Race, largest_difference
from ctfast.engine.backends.cpu import Cpu
from ctfast.engine.backends.reference import Reference
from ctfast.engine.train.settings import NO_LIMIT


def test_bucketing(benchmark: Any, races: list[Race]) -> None:
    lengths = np.exp(np.random.default_rng(0).uniform(np.log(10), np.log(1000), 10_000)).astype(
        np.int64
    )
    call = lengths, 64, NO_LIMIT, 0, 0
    ours, theirs = Cpu().bucket(*call), Reference().bucket(*call)
    race = Race(
        "bucketing",
        largest_difference(*(np.concatenate([*x, list(map(len, x))]) for x in (ours, theirs))),
        tolerance=0,
    )
    race.run(
        benchmark,
        lambda: Cpu().bucket(*call),
        {"NumPy": lambda: Reference().bucket(*call)},
        rounds=50,
        repeats=1,
    )
    padding = 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in ours)
    race.notes.append(f"padding {padding:.1%}")
    races.append(race)
    assert padding < 0.05
