"""`ctfast.estimate`: the coverage of its intervals, its double robustness, its sensitivity
analysis; and `fit` on small tables, beside a regression."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import ctfast
from bench.accuracy.risks import POLICIES
from bench.accuracy.runs import Job, Runner, grid, show
from bench.accuracy.simulators import cohort, hidden
from bench.accuracy.simulators.feedback import HORIZON, PLANS, ROLES, SYSTEMS
from ctfast.analysis.estimate.cross_fitting import fold_answers, read_study
from ctfast.analysis.estimate.regressors import Regressors
from ctfast.analysis.estimate.tables import effects_table
from ctfast.analysis.estimate.targeting import Analysis
from ctfast.base.options import options_of
from ctfast.data.table.roles import read_roles

_STEPS = [1, 3, 5]
_STRENGTH = 0.5
_POPULATION = 400_000


class Case(NamedTuple):
    """A system, and two plans of which the first is the baseline."""

    system: str
    plans: dict[str, Any]
    sets: int = 100


_FIXED = {"never": PLANS["never"], "always": PLANS["always"]}
_RULE = {"never": PLANS["never"], "rule": {"a": "1 if x > 0 else 0"}}
CASES = {
    "linear": Case("linear", _FIXED),
    "cohort": Case("cohort", _FIXED),
    "no effect": Case("inert", _FIXED),
    "rule": Case("linear", _RULE, 40),
    "a + 0.25": Case("dose", {"natural": "natural", "more": {"a": "a + 0.25"}}, 40),
    "a * 0.8": Case("dose", {"natural": "natural", "less": {"a": "a * 0.8"}}, 40),
    "cap": Case("dose", {"natural": "natural", "cap": {"a": "1 if natural > 1 else natural"}}),
    "non-linear": Case("non-linear", _FIXED, 40),
    "fair overlap": Case("hidden", _FIXED, 0),
}
_SHIFTS = {"natural": lambda a: a, "more": lambda a: a + 0.25, "less": lambda a: 0.8 * a}
_SHIFTS["cap"] = lambda a: a.clip(max=1)


@cache
def _true_means(system: str, plan: str) -> np.ndarray:
    if system == "cohort":
        return cohort.Cohort(periods=HORIZON).risks(POLICIES[plan])["event"].to_numpy()
    simulator = SYSTEMS[system]
    rng = np.random.default_rng(0)

    def policy(x: np.ndarray, y: np.ndarray) -> Any:
        if plan in _SHIFTS:
            return _SHIFTS[plan](simulator.treat(x.ravel(), rng)).reshape(x.shape)
        return POLICIES[plan](x)

    return simulator.futures(simulator.table(_POPULATION, 1, 1), policy, 5, 2).mean((0, 1))


def true_effects(case: Case) -> np.ndarray:
    if case.system == "hidden":
        return hidden.effects(HORIZON)
    baseline, other = (_true_means(case.system, plan) for plan in case.plans)
    return other - baseline


def question(case: Case, seed: int, tiny: bool, strength: float = 0) -> tuple[pd.DataFrame, Job]:
    """A table of the case, and the other arguments of `estimate`."""
    units = 100 if tiny else 1000
    options: Job = {"plans": case.plans, "horizon": HORIZON, "progress": False, "seed": seed}
    options |= {"epochs": 1, "folds": 2} if tiny else {}
    if case.system == "cohort":
        return cohort.Cohort().table(units, seed), options | cohort.ROLES
    if case.system == "hidden":
        return hidden.table(units, seed, strength), options | ROLES
    return SYSTEMS[case.system].table(units, seed), options | ROLES


def _differences(effects: pd.DataFrame) -> pd.DataFrame:
    """Of the first outcome."""
    return effects[effects["scale"] == "difference"].iloc[:HORIZON]


def one_study(case: str, seed: int, tiny: bool) -> Job:
    table, options = question(CASES[case], seed, tiny)
    result = ctfast.estimate(table, **options)
    found = _differences(result.effects)[["estimate", "low", "high", "plug_in"]].to_dict("list")
    means = result.means[result.means["outcome"] == result.means["outcome"][0]]
    return found | {f"{end} of means": means[end].tolist() for end in ("low", "high")}


def _print(title: str, rows: list[Job]) -> None:
    frame = pd.DataFrame(rows)
    keys = [name for name in frame if frame[name].dtype.kind != "f"]
    show(title, frame, keys, [name for name in frame if name not in keys])


def _stacked(runs: pd.DataFrame, column: str) -> np.ndarray:
    return np.array(list(runs[column]), float)


def _seeds(run: Runner, count: int) -> range:
    return range(2 if run.tiny else count)


def coverage(run: Runner) -> None:
    """How often an estimate's 95% intervals hold the truth, in data sets of 1,000 units."""
    rows = []
    for name, case in CASES.items():
        if not case.sets or (run.tiny and name not in ("cohort", "a * 0.8")):
            continue
        runs = run(one_study, grid(case=[name], seed=_seeds(run, case.sets)))
        truth = true_effects(case)
        means = np.concatenate([_true_means(case.system, plan) for plan in case.plans])
        held = (_stacked(runs, "low") <= truth) & (truth <= _stacked(runs, "high"))
        low, high = (_stacked(runs, f"{end} of means") for end in ("low", "high"))
        means_held = ((low <= means) & (means <= high)).reshape(-1, HORIZON)
        errors = {x: _stacked(runs, x) - truth for x in ("estimate", "plug_in")}
        columns = {
            "truth": truth,
            "effect held": held.mean(0),
            "means held": means_held.mean(0),
            "bias": errors["estimate"].mean(0),
            "RMSE": np.sqrt(np.square(errors["estimate"]).mean(0)),
            "plug-in's RMSE": np.sqrt(np.square(errors["plug_in"]).mean(0)),
        }
        keys = {"case": name, "sets": len(runs)}
        rows += [keys | {"step": k} | {x: y[k - 1] for x, y in columns.items()} for k in _STEPS]
    _print("95% intervals", rows)


def blinded(case: str, seed: int, tiny: bool) -> Job:
    """A blind side reads neither x nor the networks, which have seen it."""
    table, given = question(CASES[case], seed, tiny)
    options = {x.name: x.default for x in options_of(ctfast.estimate)} | given | {"roles": given}
    roles = read_roles(**{x.name: given[x.name] for x in options_of(read_roles) if x.name in given})
    study, data = read_study(table, roles, options)
    seeing = Regressors.of(study, fold_answers(study, data, options))
    blind = Regressors.of(study, None, "x")
    sides = {"outcomes": (blind, seeing), "weights": (seeing, blind), "both": (blind, blind)}
    effects = {x: effects_table(Analysis.of(*pair), 0.95) for x, pair in sides.items()}
    return {name: _differences(x)["estimate"].tolist() for name, x in effects.items()}


def _bias(estimates: np.ndarray, truth: np.ndarray, step: int) -> Job:
    errors = (estimates - truth)[:, step - 1]
    error = errors.std(ddof=1) / len(errors) ** 0.5
    return {"step": step, "bias": errors.mean(), "its standard error": error}


def robustness(run: Runner) -> None:
    """An estimate's bias when its outcome side, its weights or both cannot see the confounder."""
    rows = []
    for name in ["fair overlap"] if run.tiny else ["cohort", "fair overlap"]:
        runs = run(blinded, grid(case=[name], seed=_seeds(run, 40)))
        for side in ("outcomes", "weights", "both"):
            found = _stacked(runs, side), true_effects(CASES[name])
            rows += [{"system": name, "blinded": side} | _bias(*found, k) for k in _STEPS]
    _print("Over data sets of 1,000 units", rows)


def confounded(seed: int, tiny: bool) -> Job:
    table, options = question(CASES["fair overlap"], seed, tiny, _STRENGTH)
    found = ctfast.estimate(table, **options).sensitivity(_STRENGTH)
    return found[["estimate", "adjusted", "adjusted_low", "adjusted_high"]].to_dict("list")


def sensitivity(run: Runner) -> None:
    """The bias under a hidden confounder, before and after adjusting for its true strength."""
    runs = run(confounded, grid(seed=_seeds(run, 40)))
    truth = hidden.effects(HORIZON)
    held = (_stacked(runs, "adjusted_low") <= truth) & (truth <= _stacked(runs, "adjusted_high"))
    rows = [
        {"column": name} | _bias(_stacked(runs, name), truth, k) | {"held": share[k - 1]}
        for name, share in (("estimate", np.full(HORIZON, np.nan)), ("adjusted", held.mean(0)))
        for k in _STEPS
    ]
    _print(f"A hidden confounder of strength {_STRENGTH}", rows)


def small_table(system: str, units: int, seed: int, tiny: bool) -> Job:
    """The mean squared error of new units' one-step effects, after training on ten steps."""
    simulator = SYSTEMS[system]
    table = simulator.table(units, 2 * seed, 10)
    history = simulator.table(300, 2 * seed + 1, 5)
    truth = simulator.effects(history[history["time"] == 4], 1)[:, 0]
    model = ctfast.fit(table, **ROLES, seed=seed, progress=False, epochs=1 if tiny else None)
    effects = model.effect(history, PLANS, 1, baseline="never")["y"].to_numpy()
    pairs = table.assign(one=1, next=table.groupby("unit")["y"].shift(-1)).dropna()
    coefficient, *_ = np.linalg.lstsq(pairs[["a", "x", "y", "one"]], pairs["next"], None)[0]
    errors = {"ctfast": effects - truth, "regression": coefficient - truth}
    return {name: float(np.square(x).mean()) for name, x in errors.items()}


def small(run: Runner) -> None:
    """`fit` on 50 to 500 units, beside a regression on the last values."""
    jobs = grid(system=["linear"], units=[50], seed=_seeds(run, 100))
    if not run.tiny:
        jobs += grid(system=["linear"], units=[500], seed=range(20))
        jobs += grid(system=["non-linear"], units=[50, 500], seed=range(20))
    results = run(small_table, jobs)
    errors = results.groupby(["system", "units"])[["ctfast", "regression"]].mean() ** 0.5
    errors["ratio"] = errors["ctfast"] / errors["regression"]
    _print("RMSE of the one-step effect", errors.reset_index().to_dict("records"))
