"""Counts and times of requests, in Prometheus's text format."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate

_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)  # seconds


class Metrics:
    """Routes go by their patterns, so no unit is named."""

    def __init__(self) -> None:
        self._answers: Counter[tuple[str, int]] = Counter()
        self._buckets: dict[str, list[int]] = {}
        self._seconds: dict[str, float] = {}

    def add(self, route: str, status: int, seconds: float) -> None:
        self._answers[route, status] += 1
        self._buckets.setdefault(route, [0] * (len(_BOUNDS) + 1))[
            bisect_left(_BOUNDS, seconds)
        ] += 1
        self._seconds[route] = self._seconds.get(route, 0) + seconds

    def text(self, units: int) -> str:
        lines = ["# TYPE ctfast_units gauge", f"ctfast_units {units}"]
        lines.append("# TYPE ctfast_requests_total counter")
        for (route, status), count in self._answers.items():
            lines.append(f'ctfast_requests_total{{route="{route}",status="{status}"}} {count}')
        lines.append("# TYPE ctfast_request_seconds histogram")
        for route, counts in self._buckets.items():
            for bound, count in zip((*_BOUNDS, "+Inf"), accumulate(counts), strict=True):
                lines.append(
                    f'ctfast_request_seconds_bucket{{route="{route}",le="{bound}"}} {count}'
                )
            lines.append(f'ctfast_request_seconds_sum{{route="{route}"}} {self._seconds[route]}')
            lines.append(f'ctfast_request_seconds_count{{route="{route}"}} {sum(counts)}')
        return "\n".join(lines) + "\n"
