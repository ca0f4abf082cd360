"""Every accuracy experiment runs at its tiny size. test_simulators.py checks their truths."""

import json
import re
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from test_simulators import EFFECT

import ctfast
from bench.accuracy.__main__ import EXPERIMENTS, main
from bench.accuracy.effects import small_study
from bench.accuracy.icu import ROLES
from bench.accuracy.runs import show


def stays(seed):
    """Made up, with the columns of the real ones."""
    rng, (stay, hour) = np.random.default_rng(seed), np.indices((12, 48)).reshape(2, -1)
    columns = {name: rng.normal(80, 9, len(stay)) for name in ("dbp", *ROLES["covariates"])}
    columns |= dict.fromkeys(ROLES["static"], stay % 3) | {"vent": rng.integers(0, 2, len(stay))}
    return pd.DataFrame({"stay_id": stay, "hour": hour} | columns)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the experiments ask unsupported questions
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_experiment_gives_finite_figures_and_is_not_run_twice(name, tmp_path, capsys):
    arguments = [name, "--tiny", "--seeds=1", f"--results={tmp_path}"]
    for seed, option in enumerate(["table", "test-table"]):
        stays(seed).to_csv(tmp_path / f"{option}.csv", index=False)
        arguments.append(f"--{option}={tmp_path}/{option}.csv")
    main(arguments)
    first = capsys.readouterr()
    assert re.search(r"\| -?\d+\.\d{3}", first.out)
    assert not re.search(r"\b(nan|inf)\b", first.out)

    # A table leaves a cell blank if all its values are NaN, so the jobs' own results are read too.
    jobs = list(tmp_path.glob("*.json"))
    assert len(jobs) == first.err.count("done:") > 0
    for job in jobs:
        json.loads(job.read_text(), parse_constant=pytest.fail)  # called for NaN and infinities

    main(arguments)
    assert capsys.readouterr() == (first.out, "")


@pytest.mark.parametrize(("system", "truth"), [("linear", EFFECT[:3]), ("inert", np.zeros(3))])
def test_a_confidence_interval_counts_only_if_it_holds_the_true_effect(system, truth, monkeypatch):
    """One epoch's intervals are so wide that they hold almost anything, so these are made up."""
    low = truth + np.array([0.01, -0.03, -0.01])
    bounds = pd.DataFrame({"y_low": low, "y_high": low + 0.02})
    monkeypatch.setattr(
        ctfast, "fit", lambda *_, **__: Mock(average_effect=lambda *_, **__: bounds)
    )
    found = small_study(system, 0, tiny=True)
    assert [found[name] for name in ("covered 1", "covered 2", "covered 3")] == [0, 0, 1]


def test_a_table_has_the_mean_and_the_standard_deviation_over_seeds(capsys):
    jobs = {"method": [*"bbab"], "error": [1, 2, 5, 6], "seconds": [3, 4, None, 11]}
    show("Errors", pd.DataFrame(jobs), ["method"], ["error", "seconds"])
    assert capsys.readouterr().out.splitlines()[-2:] == [
        f"| b | 3.000 ± {7**0.5:.3f} | 6 |",
        "| a | 5.000 |  |",
    ]
