"""The engine trains and rolls out from plain arrays, in a process that cannot import pandas."""

import subprocess
import sys

import numpy as np
import pytest
import torch

UNITS = 300
STEPS = 8
EFFECT = 1.0  # of a treatment, on the next outcome


def effects(method):
    """Trains on y(t + 1) = y(t) / 2 + EFFECT a(t) + noise, and gives always minus never."""
    from ctfast.engine.backends import find_backend
    from ctfast.engine.nn.columns import Columns, Feature, Treatment
    from ctfast.engine.nn.encodings import Level, Outcome
    from ctfast.engine.nn.regimes import Regimes
    from ctfast.engine.rollout import Ensemble
    from ctfast.engine.train.job import Job
    from ctfast.engine.train.settings import Settings
    from ctfast.engine.trajectories import Trajectories

    rng = np.random.default_rng(0)
    before = rng.integers(2, size=(UNITS, STEPS)).astype(float)
    x, y = rng.normal(0, 0.3, (2, UNITS, STEPS))
    for step in range(1, STEPS):
        y[:, step] += y[:, step - 1] / 2 + EFFECT * before[:, step]
    columns = Columns(
        treatments=(Treatment("a", levels=("0", "1")),),
        outcomes=(Outcome("y", Level(1.0, 1.0), gaps=False, late=False, nonnegative=False),),
        covariates=(Feature("x", flagged=False),),
    )
    lengths = np.full(UNITS, STEPS)
    nowhere = np.zeros(y.size, bool)
    measured = {"x": x.ravel(), "y": y.ravel()}
    data = Trajectories(columns, lengths, before.reshape(-1, 1), measured, {}, nowhere, nowhere)

    device = torch.device("cpu")
    backend = find_backend("cpu", device)
    settings = Settings.of({}, {"method": method, "epochs": 15, "layers": 1}, data)
    job = Job.of(settings, data, lengths, backend, device)
    ensemble = Ensemble.of(job.method, [job.begin().finish()], backend, device)

    ensemble = ensemble.asked(draws=None, seed=0)
    (chunk,) = ensemble.chunks(data, np.arange(20), np.full(20, 3), 2)
    always, never = (
        ensemble.answer(chunk, Regimes(np.full((20, 2, 1), given))) for given in (1.0, 0.0)
    )
    return (always - never).mean(0).ravel()


@pytest.mark.parametrize("method", ["iterated", "paper", "g-computation"])
def test_a_method_learns_an_effect_from_arrays_without_pandas(method):
    printed = subprocess.check_output([sys.executable, __file__, method], text=True)
    assert list(map(float, printed.split())) == pytest.approx([EFFECT, 1.5 * EFFECT], abs=0.15)


if __name__ == "__main__":
    sys.modules["pandas"] = None  # so that importing it fails
    print(*effects(sys.argv[1]))
