"""Risks of an event under plans, in a cohort with feedback, censoring and a competing event."""

import time

import numpy as np
import pandas as pd

from bench.accuracy.runs import Job, Runner, grid, show
from bench.accuracy.simulators.cohort import ROLES, UNCENSORED, Cohort, Policy, on_next_rows
from bench.accuracy.variants import timed_fit
from ctfast import Model

POLICIES: dict[str, Policy] = {"never": lambda x: 0, "always": lambda x: 1, "rule": lambda x: x > 0}
PLANS = {"never": {"a": 0}, "always": {"a": 1}, "rule": {"a": "1 if x > 0 else 0"}}
_PERIODS = Cohort.periods
_SHOWN = ["1", "4", "8", "12"]
_DRAWS = 10  # for each unit; their noise averages out over the units


def _units(tiny: bool) -> int:
    return 200 if tiny else 10_000


def mean_risks(model: Model, table: pd.DataFrame) -> dict[str, np.ndarray]:
    """Of the event by each period, under each plan that the method takes."""
    drawn = model.settings["method"] == "g-computation"
    plans = {name: plan for name, plan in PLANS.items() if drawn or name != "rule"}
    found = model.predict(table, plans, _PERIODS, origins="first", draws=_DRAWS if drawn else None)
    means = found.groupby(["plan", "step"])["event"].mean()
    return {name: means[name].to_numpy() for name in plans}


def _kaplan_meier(table: pd.DataFrame, policy: Policy) -> np.ndarray:
    """Of units for as long as they keep to the policy. The other event counts as censoring."""
    kept = (table["a"] == policy(table["x"].to_numpy())).groupby(table["id"]).cummin()
    at_risk = table[kept & (table["lost"] == 0) & (table["other"] == 0)]
    hazards = at_risk.groupby("t")["event"].mean().reindex(range(_PERIODS), fill_value=0)
    return 1 - np.cumprod(1 - hazards.to_numpy())


def under_plans(method: str, seed: int, tiny: bool) -> Job:
    table = Cohort().table(_units(tiny), seed)
    if method == "truth":
        risks = {x: Cohort().risks(p, 100 * _units(tiny))["event"] for x, p in POLICIES.items()}
    elif method == "Kaplan-Meier":
        risks = {name: _kaplan_meier(table, policy) for name, policy in POLICIES.items()}
    else:
        model, seconds = timed_fit(table, tiny, **ROLES, method=method, seed=seed)
        start = time.perf_counter()
        risks = mean_risks(model, table)
        times = {"seconds": seconds, "asking": time.perf_counter() - start}
        return {name: list(x) for name, x in risks.items()} | times
    return {name: list(x) for name, x in risks.items()}


def cohort(run: Runner) -> None:
    """Risks under two plans and a rule, beside the truth and a naive Kaplan-Meier estimate."""
    methods = ["iterated", "g-computation", "paper", "Kaplan-Meier"]
    jobs = grid(method=["truth"], seed=[0]) + grid(method=methods, seed=run.seeds)
    results = run(under_plans, jobs)
    rows = []
    for plan in POLICIES:
        truth = np.array(results[plan][0])
        for method, runs in results.dropna(subset=plan).groupby("method", sort=False):
            risks = np.array(list(runs[plan]))
            of_mean = np.abs(risks.mean(0) - truth).max()
            for risk in risks:
                errors = {"error of the mean": of_mean, "error": np.abs(risk - truth).max()}
                steps = {step: risk[int(step) - 1] for step in _SHOWN}
                rows.append({"plan": plan, "method": method} | steps | errors)
    columns = [*_SHOWN, "error of the mean", "error"]
    show(
        "The risk by each period, and the largest errors",
        pd.DataFrame(rows),
        ["plan", "method"],
        columns,
    )
    show("Time", results.dropna(subset="seconds"), ["method"], ["seconds", "asking"])


def as_treated(timing: str, blank: bool, seed: int, tiny: bool) -> Job:
    """G-computation's natural course without censoring, perhaps with closing rows left blank."""
    table = UNCENSORED.table(_units(tiny), seed)
    if timing == "next-row":
        table = on_next_rows(table)
        table["x"] = table["x"].ffill()  # the closing rows have none of their own
    if blank:
        table["x"] = table["x"].mask(table[ROLES["events"]].any(axis=1))
    options = ROLES | {"treatment_timing": timing, "method": "g-computation", "seed": seed}
    model, _ = timed_fit(table, tiny, **options)
    course = model.natural_course(table, _PERIODS, draws=_DRAWS)
    course = course[course["variable"].isin(ROLES["events"])]
    last = course.query(f"variable == 'event' and step == {_PERIODS}").iloc[0]
    distance = (course["simulated"] - course["observed"]).abs().max()
    return {"observed": last["observed"], "simulated": last["simulated"], "distance": distance}


def natural(run: Runner) -> None:
    """The natural course of that cohort, beside the observed risks."""
    jobs = grid(timing=["within-row", "next-row"], blank=[False, True], seed=run.seeds)
    title = "The last risk, and the largest distance for either event"
    show(title, run(as_treated, jobs), ["timing", "blank"], ["observed", "simulated", "distance"])
