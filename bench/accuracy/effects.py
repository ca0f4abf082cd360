"""Effects under feedback through a covariate: their bias, their intervals, and rules."""

import numpy as np
import pandas as pd

from bench.accuracy.baselines.naive import coefficients
from bench.accuracy.runs import Job, Runner, grid, show
from bench.accuracy.simulators.feedback import HORIZON, ORIGIN, PLANS, ROLES, SYSTEMS, System
from bench.accuracy.variants import PAPER, VARIANTS, timed_fit
from ctfast import Model

_STEPS = [str(step + 1) for step in range(HORIZON)]
_FAR = 12  # steps
_RULE = {"rule": {"a": "1 if y > 0 else 0"}}


def by_step(label: str, values: np.ndarray | pd.Series) -> Job:
    return {f"{label} {step + 1}": float(x) for step, x in enumerate(values)}


def _columns(label: str) -> list[str]:
    return [f"{label} {step}" for step in _STEPS]


def _coverage(model: Model, system: System, history: pd.DataFrame) -> np.ndarray:
    """Of 20 true futures for each unit under each of the two plans."""
    last, inside = history[history["time"] == ORIGIN], []
    for name, plan in PLANS.items():
        found = model.predict(history, {name: plan}, HORIZON, interval=0.9)
        low, high = (found[end].to_numpy().reshape(-1, 1, HORIZON) for end in ("y_low", "y_high"))
        truth = system.futures(last, lambda x, y, given=plan["a"]: given, 20, 1)  # type: ignore[misc]
        inside.append((low <= truth) & (truth <= high))
    return np.mean(inside, (0, 1, 2))


def _bias(effect: np.ndarray, truth: np.ndarray) -> float:
    """The largest error, as a share of the largest effect."""
    return float(np.abs(effect - truth).max() / np.abs(truth).max())


def under_feedback(system: str, method: str, seed: int, tiny: bool) -> Job:
    """The effect of always against never treating, for new units."""
    simulator, units = SYSTEMS[system], 100 if tiny else 5000
    table = simulator.table(units, 2 * seed)
    history = simulator.table(units // 5, 2 * seed + 1, ORIGIN + 1)
    last, results = history[history["time"] == ORIGIN], {}
    own_truth = simulator.effects(last, _FAR)
    effect = truth = own_truth.mean(0)
    if method == "naive regression":
        weights = coefficients(table, ROLES, _FAR)
        effect = np.array([w[-step - 1 :].sum() for step, w in enumerate(weights)])
    elif method != "truth":
        options = simulator.roles | VARIANTS[method]
        model, results["seconds"] = timed_fit(table, tiny, **options, seed=seed)
        own = model.effect(history, PLANS, _FAR, baseline="never")["y"].to_numpy().reshape(-1, _FAR)
        effect = own.mean(0)
        results["units' error"] = np.sqrt(np.mean((own - own_truth)[:, :HORIZON] ** 2))
        results |= by_step("covered", _coverage(model, simulator, history))
    if method == "g-computation":
        simulated = simulator.futures(last, lambda x, y: y > 0, 200, 0).mean((0, 1))
        predicted = model.predict(history, _RULE, HORIZON).groupby("step")["y"].mean()
        results |= by_step("simulator", simulated) | by_step("ctfast", predicted)
    biases = {"bias": _bias(effect[:HORIZON], truth[:HORIZON]), "far bias": _bias(effect, truth)}
    return results | by_step("effect", effect) | biases


def feedback(run: Runner) -> None:
    """All methods and a naive regression on the feedback systems, and a sweep over α."""
    right = ["truth", "defaults", "g-computation"]
    methods = [*right, PAPER, "naive regression"]
    jobs = grid(system=["linear"], method=methods, seed=run.seeds)
    if not run.tiny:
        jobs += grid(system=["linear"], method=["α = 0.01", "α = 1", "α = 10"], seed=run.seeds)
        jobs += grid(system=["non-linear", "poor overlap"], method=methods, seed=run.seeds)
        jobs += grid(system=["dose", "20 covariates"], method=right, seed=run.seeds)
    results, by = run(under_feedback, jobs), ["system", "method"]
    columns = [*_columns("effect"), "bias", "far bias", "units' error", "seconds"]
    show("Always against never", results, by, columns)
    show(
        "Within 90% intervals",
        results[results["method"].isin(methods[1:4])],
        by,
        _columns("covered"),
    )
    sampled = results[results["method"] == "g-computation"]
    for label in ("simulator", "ctfast"):
        show(f"The mean under {_RULE['rule']}", sampled, ["system"], _columns(label))


def small_study(system: str, seed: int, tiny: bool) -> Job:
    """Whether the 90% confidence interval holds the population's effect from time 4."""
    simulator, horizon = SYSTEMS[system], 3
    table, population = simulator.table(40 if tiny else 300, seed, 8), simulator.table(2000, 999, 5)
    options = {"method": "g-computation", "refits": 5 if tiny else 10, "epochs": 30, "seed": seed}
    model, seconds = timed_fit(table, tiny, **ROLES, **options)
    found = model.average_effect(
        table, PLANS, horizon, baseline="never", origins=[4], interval=0.9, draws=20
    )
    truth = simulator.effect(population[population["time"] == 4], horizon)
    covered = by_step("covered", (found["y_low"] <= truth) & (truth <= found["y_high"]))
    return covered | by_step("width", found["y_high"] - found["y_low"]) | {"seconds": seconds}


def confidence(run: Runner) -> None:
    """Confidence intervals for an effect, on 20 small data sets, half of them with none."""
    count = 1 if run.tiny else 10
    jobs = grid(system=["linear"], seed=range(count))
    jobs += grid(system=["inert"], seed=range(count, 2 * count))
    columns = [*_columns("covered")[:3], *_columns("width")[:3], "seconds"]
    show("90% confidence intervals", run(small_study, jobs), ["system"], columns)
