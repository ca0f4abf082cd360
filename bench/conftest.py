"""Prints the comparison table after pytest-benchmark's own."""

from typing import Any

import pytest

from bench.timing import Race

_RACES: list[Race] = []


@pytest.fixture
def races() -> list[Race]:
    return _RACES


def pytest_terminal_summary(terminalreporter: Any) -> None:
    terminalreporter.section("ctfast beside its peers: medians of interleaved runs")
    for race in _RACES:
        terminalreporter.line(str(race))
