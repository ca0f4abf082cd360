"""`ctfast.estimate` on randomised trials, beside the truth and Kaplan-Meier's estimate."""

import warnings

import numpy as np
import pandas as pd

import ctfast
from bench.accuracy.runs import Job, Runner, grid, show
from bench.accuracy.simulators.trial import Trial

_FOLLOWERS = 30
_EVENTS = 5
_FIRST_SEED = 1000  # earlier ones are the tests'
_Z = 1.96


def one_trial(seed: int, tiny: bool) -> Job:
    """Each list has an entry for never treating, for always, and for their difference."""
    trial = Trial.drawn(seed)
    table = trial.table(seed)
    while table["a"].nunique() < 2 or not table["event"].any():
        seed += 1 << 20
        table = trial.table(seed)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        result = ctfast.estimate(table, **trial.options, epochs=1 if tiny else None)
    differences = result.effects[result.effects["scale"] == "difference"]
    found = pd.concat([result.means, differences]).query(f"step == {trial.periods}")
    never, always = (trial.kaplan_meier(table, a) for a in (0, 1))
    truth = np.array([trial.risk(0), trial.risk(1), trial.risk(1) - trial.risk(0)])
    plain = np.array([never["risk"], always["risk"], always["risk"] - never["risk"]])
    errors = np.array([never["se"], always["se"], np.hypot(never["se"], always["se"])]).clip(1e-9)
    return {
        "covered": ((found["low"] <= truth) & (truth <= found["high"])).tolist(),
        "ample": all(
            x["followers"] >= _FOLLOWERS and x["events"] >= _EVENTS for x in (never, always)
        ),
        "distance": (np.abs(found["estimate"] - plain) / errors).tolist(),
        "width": ((found["high"] - found["low"]) / (2 * _Z * errors)).tolist(),
        "warnings": [str(x.message) for x in heard],
    }


def trials(run: Runner) -> None:
    """An estimate's coverage in 300 randomised trials, and its distance from Kaplan-Meier's."""
    seeds = range(_FIRST_SEED, _FIRST_SEED + (2 if run.tiny else 300))
    runs = run(one_trial, grid(seed=seeds))
    ample = runs[runs["ample"]]
    columns = {
        "covered": np.mean(list(runs["covered"]), 0),
        "most standard errors apart, where ample": np.max([*ample["distance"], np.zeros(3)], 0),
        "widest, in times": np.max([*ample["width"], np.zeros(3)], 0),
    }
    frame = pd.DataFrame({"of": ["never", "always", "difference"]} | columns)
    show("95% intervals at the last step", frame, ["of"], list(columns))
    warned = ample["warnings"].map(bool).sum()
    print(f"\n{len(ample)} of {len(runs)} trials have ample followers, and {warned} of those warn")
