"""The benchmarks' options, and the comparison table that follows pytest-benchmark's own."""

from pathlib import Path
from typing import Any

import pytest
import torch

from ctfast.engine.backends.cpu import Cpu

_RACES: list[object] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--thorough", action="store_true", help="add the compiled reference and the scaling runs"
    )
    parser.addoption(
        "--picture", type=Path, default=Path("length.png"), help="where to draw the scaling runs"
    )
    parser.addoption("--icu", type=Path, help="real ICU stays, in place of a made-up table")
    parser.addoption("--against", help="a commit to build, and to time this tree beside")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if "thorough" in item.keywords and not item.config.getoption("thorough", False):
        pytest.skip("needs --thorough")


@pytest.fixture
def compiler(request: pytest.FixtureRequest) -> str | None:
    return "inductor" if request.config.getoption("thorough", False) else None


@pytest.fixture(scope="session")
def races() -> list[object]:
    """The lines of the table."""
    return _RACES


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any) -> None:
    terminalreporter.section("ctfast beside its peers: medians of interleaved runs")
    terminalreporter.line(f"{Cpu()}; {torch.get_num_threads()} threads; torch {torch.__version__}")
    for race in _RACES:
        terminalreporter.line(str(race))
