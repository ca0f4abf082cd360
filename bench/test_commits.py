"""This tree beside the commit that `--against` names. A case that misses its target fails."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pytest

from bench.accuracy.icu import ROLES
from bench.accuracy.risks import PLANS
from bench.accuracy.simulators import cohort, feedback
from bench.commits import build, worker
from bench.flops import advance_flops, share_of_peak, step_flops
from bench.shapes import SHAPES, random_batch
from bench.tables import fit_table, random_table, roles_of
from bench.timing import Race, largest_difference
from ctfast.engine.backends.cpu import VARIANTS

_NO_SLOWER = 1 / 1.03  # the target of a case that `--target` does not name
_UNITS = 1000  # of the 50,000 in test_sampling.py; time grows in proportion
_LONG = 16_384
_MODEL, _TABLE, _ICU = Path("model"), Path("table.csv"), Path("icu")
_OF_ICU = {"unit": "stay_id", "time": "hour"} | ROLES


@dataclass(frozen=True)
class Case:
    job: tuple  # a function of commit_jobs.py, and its arguments; a Path is a file that both share
    rounds: int
    flops: Callable[[], float] | None = None
    table: Callable[[], pd.DataFrame] | None = None  # makes the file _TABLE


def _step_flops(name: str, steps: int | None = None) -> float:
    shape = replace(SHAPES[name], steps=steps or SHAPES[name].steps)
    return step_flops(shape.config, random_batch(shape).streams)


def _serving_flops(draws: int) -> float:
    return 16 * draws * advance_flops(SHAPES["icu"].config, 48, 4, draws > 1)


def _futures_flops() -> float:
    config = fit_table(random_table(20, 18, 3), epochs=1, method="g-computation")._fitted.config
    return _UNITS * 100 * advance_flops(config, 1, 16, True)


def _short_epoch(rows: int, method: str) -> Case:
    options = roles_of(random_table(1, rows, 3)) | {"method": method}
    return Case(("epoch", _TABLE, options), 3, table=partial(random_table, 80_000 // rows, rows, 3))


CASES = {
    **{
        f"step-{name}-{variant}": Case(("step", name, variant), 15, partial(_step_flops, name))
        for name in ("tumour", "icu")
        for variant in [x for x in VARIANTS if x != "baseline"] or ["baseline"]
    },
    "step-long": Case(
        ("step", "long", next(iter(VARIANTS)), _LONG), 3, partial(_step_flops, "long", _LONG)
    ),
    "serving-iterated": Case(("serving", _MODEL, "iterated"), 15),
    "serving-paper": Case(("serving", _MODEL, "paper"), 15, partial(_serving_flops, 1)),
    "serving-g-computation": Case(
        ("serving", _MODEL, "g-computation"), 15, partial(_serving_flops, 100)
    ),
    "append_and_predict-iterated": Case(("append_and_predict", _MODEL, "iterated"), 15),
    "append_and_question": Case(("append_and_predict", _MODEL, "iterated", True), 15),
    "append_and_predict-paper": Case(("append_and_predict", _MODEL, "paper"), 15),
    "bulk_predict": Case(("bulk_predict", _MODEL, 2000), 9),
    "many_futures": Case(("many_futures", _MODEL, _UNITS), 5, _futures_flops),
    "read_and_fit": Case(("read_and_fit", _TABLE, 10_000), 5),
    "estimate": Case(("estimate", 1000), 5),
    "icu_epoch": Case(("epoch", _ICU, _OF_ICU | {"method": "g-computation"}), 3),
    "epoch-icu": Case(("epoch", _ICU, _OF_ICU), 3),
    "epoch-5": _short_epoch(5, "iterated"),
    "epoch-13": _short_epoch(13, "iterated"),
    "epoch-5-paper": _short_epoch(5, "paper"),
    "epoch-5-g-computation": _short_epoch(5, "g-computation"),
    "whole-icu": Case(("whole", "fit", _ICU, _OF_ICU), 2),
    "whole-linear": Case(
        ("whole", "fit", _TABLE, feedback.ROLES),
        2,
        table=partial(feedback.SYSTEMS["linear"].table, 5000, 0),
    ),
    "whole-estimate": Case(
        ("whole", "estimate", _TABLE, cohort.ROLES | {"plans": PLANS, "horizon": 12}),
        5,
        table=partial(cohort.Cohort().table, 2500, 0),
    ),
    "import-package": Case(("start_up", "import ctfast", 9), 15),
    "import-model": Case(("start_up", "import ctfast; ctfast.Model", 1), 9),
}


@pytest.fixture(scope="module")
def commit(pytestconfig: pytest.Config) -> str:
    if (name := pytestconfig.getoption("against", None)) is None:
        pytest.skip("needs --against")
    return name


@pytest.fixture(scope="module")
def targets(pytestconfig: pytest.Config) -> dict[str, float]:
    ratios = dict.fromkeys(CASES, _NO_SLOWER)
    for pattern, ratio in pytestconfig.getoption("target", []):
        if not (names := [name for name in CASES if fnmatchcase(name, pattern)]):
            pytest.exit(f"--target {pattern} matches none of {', '.join(CASES)}", 4)
        ratios |= dict.fromkeys(names, ratio)
    return ratios


@pytest.mark.parametrize("name", CASES)
def test_a_case_meets_its_target(
    name: str,
    commit: str,
    targets: dict[str, float],
    pytestconfig: pytest.Config,
    tmp_path: Path,
    races: list[object],
) -> None:
    case = CASES[name]
    icu = pytestconfig.getoption("icu")
    if _ICU in case.job and icu is None:
        pytest.skip("needs --icu")
    files = {_MODEL: tmp_path / _MODEL, _TABLE: tmp_path / _TABLE, _ICU: icu}
    job: list[Any] = [str(files[x]) if isinstance(x, Path) else x for x in case.job]
    if case.table:
        case.table().to_csv(files[_TABLE], index=False)

    if _MODEL in case.job:
        # The other commit fits it, since it may not read this tree's files. It does so in a process
        # of its own: one that has fitted has a larger heap, and then predicts a tenth faster.
        with worker(build(commit)) as fitting:
            fitting.prepare(*job)
    with worker(build(commit)) as theirs, worker() as ours:
        difference = largest_difference(theirs.prepare(*job), ours.prepare(*job))
        race = Race(name, difference, tolerance=1e-4, peers={commit: []})
        sides = [(theirs, race.peers[commit]), (ours, race.ours)]
        for _ in range(pytestconfig.getoption("rounds") or case.rounds):
            for side, times in sides:
                times.append(side.seconds())
            sides.reverse()  # so that neither always follows the other
    if case.flops:
        race.notes.append(share_of_peak(case.flops(), race.median))
    race.notes.append(f"target {targets[name]:.2f}x")
    races.append(race)
    assert race.ratio(commit) >= targets[name], str(race)
