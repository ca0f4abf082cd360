"""The effect of a rare dose on long units, where it builds over many steps."""

import numpy as np
import pandas as pd

from bench.accuracy.runs import Job, Runner, grid, show
from bench.accuracy.simulators.delayed import SYSTEMS, Delayed
from bench.accuracy.variants import VARIANTS, timed_fit

_TIME_CONSTANTS = 2 ** np.arange(9)


def _fading_sums(doses: pd.Series) -> np.ndarray:
    """[steps, time constants], for one unit."""
    from_rest = pd.concat([pd.Series([0.0]), doses])
    return np.transpose([from_rest.ewm(alpha=1 / x, adjust=False).mean() for x in _TIME_CONSTANTS])[
        1:
    ]


def regression_effect(table: pd.DataFrame, system: Delayed, course: np.ndarray) -> np.ndarray:
    """Of a course against none, by iterating a regression on the last row and the doses' sums."""
    names = ["y", *system.covariates]
    sums = np.vstack([_fading_sums(doses) for _, doses in table.groupby("unit")["a"]])
    x = np.column_stack([table[names], sums, np.ones(len(table))])
    followed = np.flatnonzero(np.diff(table["unit"]) == 0)
    weights = np.linalg.lstsq(x[followed], table[names].iloc[followed + 1], None)[0][:-1]
    changes = [np.zeros(len(names))]
    for planned in _fading_sums(pd.Series(course)):
        changes.append(np.append(changes[-1], planned) @ weights)
    return np.array(changes)[1:, 0]


def one_dose(
    system: str, method: str, horizon: int | None, steps: int, seed: int, tiny: bool
) -> Job:
    """The largest error in new units' mean effect, as a share of the largest effect. It is that of
    the worst plan, and of the worse half of the units where the system splits them."""
    simulator = SYSTEMS[system]
    table = simulator.table(*((4, 300) if tiny else (60, 2500)), 2 * seed)
    history = simulator.table(8 if tiny else 200, 600, 2 * seed + 1)
    origins = history[history["time"] == 599]
    courses = {name: np.pad(x, (0, steps - len(x))) for name, x in simulator.plans.items()}
    results = {}
    if method == "regression":
        each = (regression_effect(table, simulator, x) for x in courses.values())
        found = [np.tile(effect, (len(origins), 1)) for effect in each]
    else:
        options = simulator.roles | VARIANTS[method] | {"horizon": horizon, "seed": seed}
        model, results["seconds"] = timed_fit(table, tiny, **options)
        plans = {name: {"a": list(x)} for name, x in courses.items()} | {"none": {"a": 0}}
        effects = model.effect(history, plans, steps, baseline="none").set_index("plan")["y"]
        found = [effects[name].to_numpy().reshape(-1, steps) for name in courses]
    high = (origins["x"] > origins["x"].median()).to_numpy() & simulator.by_covariate
    biases = []
    for own, course in zip(found, courses.values(), strict=True):
        truth, mean = (
            pd.DataFrame(x).groupby(high).mean() for x in (simulator.effects(origins, course), own)
        )
        biases.append((mean - truth).abs().max(axis=None) / truth.abs().max(axis=None))
    return results | {"bias": float(max(biases))}


def delayed(run: Runner) -> None:
    """The effect of one dose on 60 units of 2,500 steps, beside G-computation and a regression."""
    asked = [("linear", 24, 24), ("linear", 72, 72), ("linear", 256, 256), ("linear", None, 72)]
    asked += [(name, 48, 48) for name in ("levelling dose", "state-dependent", "slow feedback")]
    asked += [("lasting", 256, 256), ("lasting", None, 256)]
    jobs = []
    for system, horizon, steps in asked[: 1 if run.tiny else None]:
        own = grid(system=[system], steps=[steps], seed=run.seeds)
        jobs += [job | {"method": "defaults", "horizon": horizon} for job in own]
        others = ["regression", *["g-computation"] * (horizon == 48)] * bool(horizon)
        jobs += [job | {"method": x, "horizon": None} for x in others for job in own]
    results = run(one_dose, jobs)
    results["horizon"] = results["horizon"].map("{:.0f}".format).replace("nan", "")
    by = ["system", "steps", "method", "horizon"]
    results["worst"] = results.groupby(by)["bias"].transform("max")
    show("One dose against none", results, by, ["bias", "worst", "seconds"])
