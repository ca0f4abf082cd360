"""This tree beside another commit, with `--against`. The targets are for 7b05b68."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from bench.accuracy.icu import ROLES
from bench.commits import build, worker
from bench.flops import advance_flops, share_of_peak, step_flops
from bench.shapes import SHAPES, random_batch
from bench.tables import fit_table, random_table
from bench.timing import Race, largest_difference
from ctfast.engine.backends.cpu import VARIANTS

Compare = Callable[..., None]
_FASTEST = next(iter(VARIANTS))
_UNITS = 1000  # of the 50,000 in test_sampling.py; time grows in proportion


@pytest.fixture(scope="module")
def compare(request: pytest.FixtureRequest, races: list[object]) -> Iterator[Compare]:
    commit = request.config.getoption("against", None)
    if commit is None:
        pytest.skip("needs --against")
    with worker(build(commit)) as theirs, worker() as ours:

        def race(case: str, job: tuple, rounds: int, flops: float, target: float) -> None:
            difference = largest_difference(theirs.prepare(*job), ours.prepare(*job))
            found = Race(case, difference, tolerance=1e-4, peers={commit: []})
            for _ in range(rounds):
                found.peers[commit].append(theirs.seconds())
                found.ours.append(ours.seconds())
            if flops:
                found.notes.append(share_of_peak(flops, found.median))
            races.append(found)
            assert found.ratio(commit) >= target or not commit.startswith("7b05b68")

        yield race


@pytest.mark.parametrize("variant", [x for x in VARIANTS if x != "baseline"] or ["baseline"])
@pytest.mark.parametrize("name", ["tumour", "icu"])
def test_step(compare: Compare, name: str, variant: str) -> None:
    flops = step_flops(SHAPES[name].config, random_batch(SHAPES[name]).streams)
    compare(f"step, {name}, {variant}", ("step", name, variant), 9, flops, 1.4)


def test_long_step(compare: Compare) -> None:
    shape = replace(SHAPES["long"], steps=16_384)
    flops = step_flops(shape.config, random_batch(shape).streams)
    compare("step, 2 × 16,384", ("step", "long", _FASTEST, shape.steps), 2, flops, 1.3)


@pytest.mark.parametrize(
    ("method", "draws", "target"), [("paper", 1, 1.4), ("g-computation", 100, 5)]
)
def test_serving(compare: Compare, tmp_path: Path, method: str, draws: int, target: float) -> None:
    flops = 16 * draws * advance_flops(SHAPES["icu"].config, 48, 4, draws > 1)
    compare(f"serving, {method}", ("serving", str(tmp_path / "model"), method), 9, flops, target)


def test_many_futures(compare: Compare, tmp_path: Path) -> None:
    config = fit_table(random_table(20, 18, 3), epochs=1, method="g-computation")._fitted.config
    flops = _UNITS * 100 * advance_flops(config, 1, 16, True)
    job = "many_futures", str(tmp_path / "model"), _UNITS
    compare(f"{_UNITS:,} units × 17 steps × 100 draws", job, 2, flops, 4)


def test_epoch(compare: Compare, request: pytest.FixtureRequest) -> None:
    if (path := request.config.getoption("icu")) is None:
        pytest.skip("needs --icu")
    roles: dict[str, Any] = {"unit": "stay_id", "time": "hour"} | ROLES
    compare("G-computation, an epoch on the ICU table", ("epoch", str(path), roles), 2, 0, 2)
