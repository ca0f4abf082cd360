"""The benchmarks' options, and the comparison table that follows pytest-benchmark's own."""

from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

import pytest
import torch

from ctfast.engine.backends.cpu import Cpu

_RACES: list[object] = []


def _target(text: str) -> tuple[str, float]:
    case, _, ratio = text.partition("=")
    try:
        return case, float(ratio)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not like serving-paper=1.2") from None


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--thorough", action="store_true", help="add the compiled reference and the scaling runs"
    )
    parser.addoption(
        "--picture", type=Path, default=Path("length.png"), help="where to draw the scaling runs"
    )
    parser.addoption("--icu", type=Path, help="real ICU stays, in place of a made-up table")
    parser.addoption(
        "--against", metavar="COMMIT", help="a commit to build, and to time this tree beside"
    )
    parser.addoption(
        "--target",
        type=_target,
        action="append",
        default=[],
        metavar="CASE=RATIO",
        help="how many times faster than that commit a case must be, in place of no more than 3%% "
        "slower. CASE may have wildcards. Repeatable; the last that matches counts",
    )
    parser.addoption("--rounds", type=int, help="timings of each side, in place of a case's own")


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
