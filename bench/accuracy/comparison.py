"""The tumour and semi-synthetic benchmarks: ctfast beside the oracle, baselines and ablations."""

import time
from typing import Any

import pandas as pd

from bench.accuracy.baselines.naive import naive_predictor
from bench.accuracy.baselines.training import METHODS, predictor, train
from bench.accuracy.runs import Job, Runner, grid, show
from bench.accuracy.simulators.semisynthetic import semisynthetic_task
from bench.accuracy.simulators.tumour import oracle, tumour_task
from bench.accuracy.task import Task
from bench.accuracy.variants import ABLATIONS, PAPER, VARIANTS, balance, timed_fit

# What the paper changes from preset="paper", by γ.
_PAPER: dict[float, dict[str, Any]] = {
    2: {"representation": 8, "head_hidden": 32, "learning_rate": 0.01},
    4: {"hidden": 12, "representation": 16, "head_hidden": 48, "learning_rate": 0.01},
}
_SEARCH = [
    {"encoding": encoding, "hidden": hidden, "rate": rate}
    for encoding in ("level", "auto")
    for hidden, rate in ((32, 0.01), (64, 0.003))
]
_UPDATES = 1800
_ALL = ("step", "sliding", "random")
_TUMOUR = ["step 1", "sliding 6"]
_SEMISYNTHETIC = ["random 1", "random 5", "random 10"]


def make_task(seed: int, tiny: bool, kinds: tuple[str, ...] = _ALL[:2], **data: Any) -> Task:
    """Tumours, given `gamma`, or else the semi-synthetic task on a table."""
    if "gamma" in data:
        return tumour_task(data["gamma"], seed, units=110 if tiny else 11_000, kinds=kinds)[0]
    table = pd.read_csv(data["table"])
    return semisynthetic_task(table, data["unit"], data["time"], seed, 20 if tiny else 1000)


def bounds(gamma: float, seed: int, tiny: bool) -> Job:
    task, cohort = tumour_task(gamma, seed, units=110 if tiny else 11_000, kinds=_ALL)
    return {"oracle": task.scores(oracle(cohort)), "carry forward": task.scores(task.carry_forward)}


def ours(method: str, seed: int, tiny: bool, **data: Any) -> Job:
    task = make_task(seed, tiny, _ALL if method in ("paper", "defaults") else _ALL[:2], **data)
    if method == "naive regression":
        return task.scores(naive_predictor(task))
    table, options = task.training, VARIANTS.get(method, {})
    if method == "paper":  # it holds nothing out, so it does not get the validation units
        table = table[table["patient"] < table["patient"].nunique() * 10 // 11]
        options = {"preset": "paper"} | _PAPER.get(data["gamma"], {})
    model, seconds = timed_fit(table, tiny, **task.roles, **options, seed=seed)
    draws = {"draws": 16} if method == "g-computation" else {}
    probed = balance(model, table) if data.get("gamma") == 4 else {}
    return task.scores(task.predictor(model, **draws)) | probed | {"seconds": seconds}


def baseline(method: str, choice: Job, seed: int, tiny: bool, **data: Any) -> Job:
    task, start = make_task(seed, tiny, **data), time.perf_counter()
    model, error = train(task, method, **choice, updates=6 if tiny else _UPDATES, seed=seed)
    seconds = time.perf_counter() - start
    return task.scores(predictor(model, task)) | {"seconds": seconds, "validation": error}


def _baselines(run: Runner, data: Job) -> pd.DataFrame:
    """Each with the choice that has the lowest validation error on the first seed."""
    search = _SEARCH[1:3] if run.tiny else _SEARCH
    tried = run(baseline, [x | data for x in grid(method=METHODS, choice=search, seed=[0])])
    best = tried.loc[tried.groupby("method", sort=False)["validation"].idxmin()]
    jobs = [
        {"method": method, "choice": choice, "seed": seed} | data
        for method, choice in zip(best["method"], best["choice"], strict=True)
        for seed in run.seeds
    ]
    results = run(baseline, jobs)
    chosen = results["choice"].map(lambda x: f" ({x['encoding']}, {x['hidden']})")
    return results.assign(method=results["method"] + chosen)


def _beside_bounds(run: Runner, method: str, gammas: list[float]) -> pd.DataFrame:
    jobs = grid(gamma=gammas[:1] if run.tiny else gammas, seed=run.seeds)
    known, results = run(bounds, jobs), run(ours, [job | {"method": method} for job in jobs])
    others = [
        known[["gamma", "seed"]].join(pd.DataFrame(known[name].tolist())).assign(method=name)
        for name in ("oracle", "carry forward")
    ]
    columns = [*_TUMOUR, "random 6", "later step 1", "later sliding 6"]
    every = pd.concat([results, *others]).sort_values("gamma", kind="stable")
    show("Error, % of the largest volume", every, ["gamma", "method"], [*columns, "seconds"])
    horizons = ["step 1", *(f"{kind} {k}" for kind in _ALL[1:] for k in range(2, 7))]
    show("At every horizon", every, ["gamma", "method"], horizons)
    ratios = (results[columns] / others[0][columns]).assign(gamma=results["gamma"])
    show("As a multiple of the oracle's", ratios, ["gamma"], columns)
    return results


def paper(run: Runner) -> None:
    """preset="paper" on the tumour benchmark."""
    _beside_bounds(run, "paper", [0, 2, 4])


def tumour(run: Runner) -> None:
    """The defaults on the tumour benchmark, at each γ."""
    _beside_bounds(run, "defaults", [0, 1, 2, 3, 4, 8])


def oracle_draw(gamma: float, seed: int, tiny: bool, protocol: str) -> Job:
    task, cohort = tumour_task(gamma, seed, units=110 if tiny else 11_000, protocol=protocol)
    return task.scores(oracle(cohort))


def floor(run: Runner) -> None:
    """The oracle over 30 test draws, on the authors' protocol and on the plain one."""
    jobs = grid(protocol=["authors", "plain"], gamma=[0, 4], seed=range(1 if run.tiny else 30))
    show("The oracle's error", run(oracle_draw, jobs), ["protocol", "gamma"], _TUMOUR)


def baselines(run: Runner) -> None:
    """The defaults beside iterated regression and four baselines, on the tumour benchmark."""
    for gamma in [4] if run.tiny else [0, 4]:
        mine = run(ours, grid(method=["defaults", "iterated"], gamma=[gamma], seed=run.seeds))
        results = pd.concat([mine, _baselines(run, {"gamma": gamma})])
        show(f"γ = {gamma}", results, ["method"], [*_TUMOUR, "seconds"])


def semisynthetic(run: Runner) -> None:
    """All methods beside the baselines, on outcomes simulated from the covariates in --table."""
    methods = grid(method=["defaults", PAPER, "g-computation", "naive regression"], seed=run.seeds)
    results = [run(ours, [job | run.source() for job in methods]), _baselines(run, run.source())]
    show(
        "Error, in standard deviations",
        pd.concat(results),
        ["method"],
        [*_SEMISYNTHETIC, "seconds"],
    )


def ablations(run: Runner) -> None:
    """The paper's method with one thing changed, on tumours at γ = 4 and semi-synthetic data."""
    skipped = ("α = 1", "α = 10")  # another experiment has these
    methods = (
        ["no EMA", "no cross-attention"] if run.tiny else [x for x in ABLATIONS if x not in skipped]
    )
    jobs = grid(method=methods, seed=run.seeds)
    tumours, semi = (run(ours, [x | data for x in jobs]) for data in ({"gamma": 4}, run.source()))
    show(
        "Error",
        tumours[["method", *_TUMOUR]].join(semi[_SEMISYNTHETIC]),
        ["method"],
        _TUMOUR + _SEMISYNTHETIC,
    )
