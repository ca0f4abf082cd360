"""Interleaved timing. Machines are noisy, so only ratios from one run are compared."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Job = Callable[[], Any]


def largest_difference(ours: Any, theirs: Any) -> float:
    """Between arrays, tensors or tables. NaN anywhere gives NaN, which no tolerance admits."""
    return float(np.abs(np.asarray(ours).ravel() - np.asarray(theirs).ravel()).max())


def seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


@dataclass
class Race:
    """ctfast against its peers on one case. Times are in seconds."""

    case: str
    difference: float  # the largest between the results, which is checked before any timing
    tolerance: float
    ours: list[float] = field(default_factory=list)
    peers: dict[str, list[float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.difference <= self.tolerance:
            raise AssertionError(f"{self.case}: the results differ by {self.difference:.1e}")

    @property
    def median(self) -> float:
        return statistics.median(self.ours)

    def ratio(self, peer: str) -> float:
        return statistics.median(self.peers[peer]) / self.median

    def run(
        self,
        benchmark: Any,
        ours: Job,
        peers: dict[str, Job],
        rounds: int,
        repeats: int,
        warm: bool = True,
    ) -> None:
        """Each round runs every peer once, then ctfast `repeats` times under pytest-benchmark."""
        for job in (ours, *peers.values()) if warm else ():
            job()
        calls = iter(range(rounds * repeats))

        def peers_turn() -> None:
            if next(calls) % repeats == 0:
                for name, job in peers.items():
                    self.peers.setdefault(name, []).append(seconds(job))

        benchmark.pedantic(
            lambda: self.ours.append(seconds(ours)), setup=peers_turn, rounds=rounds * repeats
        )
        benchmark.extra_info.update(peers=self.peers, difference=self.difference, notes=self.notes)

    def __str__(self) -> str:
        peers = (
            f"{peer} {statistics.median(times) * 1e3:,.2f} ms ({self.ratio(peer):,.2f}x)"
            for peer, times in self.peers.items()
        )
        parts = [
            f"{self.median * 1e3:,.2f} ms",
            *peers,
            f"difference {self.difference:.1e}",
            *self.notes,
        ]
        return f"{self.case}: " + "; ".join(parts)
