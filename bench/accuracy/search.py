"""Plan search on the tumour simulator, scored by the true volumes under the plans that it finds."""

from itertools import product

import numpy as np

from bench.accuracy.runs import Job, Runner, grid, show
from bench.accuracy.simulators.tumour import ROLES, believed, estimates
from bench.accuracy.variants import timed_fit
from ctfast.cli.tumour import TREATMENTS, simulate

_ORIGIN, _HORIZON, _BUDGET = 10, 6, 3
_DOSES = np.array([0, 1, 1, 2])


def searched(seed: int, tiny: bool) -> Job:
    training = simulate(200 if tiny else 11_000, confounding=2, seed=2 * seed).table()
    model, _ = timed_fit(training, tiny, **ROLES, seed=seed)
    cohort = simulate(20 if tiny else 2000, confounding=2, seed=2 * seed + 1)
    who, history = np.flatnonzero(cohort.last_day > _ORIGIN), cohort.table()
    found = model.search(
        history[history["patient"].isin(who)],
        _HORIZON,
        origins=[_ORIGIN],
        minimise="volume",
        costs={"treatment": dict(zip(TREATMENTS, _DOSES, strict=True))},
        budget=_BUDGET,
        best=1,
    )
    ours = found["treatment"].map(TREATMENTS.index).to_numpy().reshape(len(who), _HORIZON)

    plans = np.array(list(product(range(4), repeat=_HORIZON)))
    plans, origin = plans[_DOSES[plans].sum(1) <= _BUDGET], np.full(len(who), _ORIGIN)
    true, expected = (
        np.stack([x.counterfactual(who, origin, plan + 0 * ours)[:, -1] for plan in plans], 1)
        for x in (cohort, believed(cohort, estimates(cohort)[:, _ORIGIN]))
    )
    single, oracle = true.mean(0).min(), true[np.arange(len(who)), expected.argmin(1)].mean()
    volume = cohort.counterfactual(who, origin, ours)[:, -1].mean()
    return {
        "best single plan": single,
        "ctfast": volume,
        "oracle": oracle,
        "gap closed": (single - volume) / max(single - oracle, 1e-12),
        "exhaustive": found["exhaustive"].mean(),
    }


def search(run: Runner) -> None:
    """At most three doses in six days from day 10, to minimise the last tumour volume."""
    columns = ["best single plan", "ctfast", "oracle", "gap closed", "exhaustive"]
    show("True mean volume, cm³", run(searched, grid(seed=run.seeds)), ["seed"], columns)
