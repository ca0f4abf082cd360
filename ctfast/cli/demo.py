"""Runs `ctfast demo`: it trains on simulated tumours, and compares predictions with the truth."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ctfast.api import fit
from ctfast.base.atomic import replacing
from ctfast.cli.tumour import TREATMENTS, Cohort, simulate
from ctfast.model import Model

_HORIZON = 6
_CONFOUNDING = 2.0
_SHOWN_ORIGIN = 12
_PLANS = {
    "no treatment": ["none"] * 6,
    "chemo every day": ["chemo"] * 6,
    "wait, then radio": ["none"] * 3 + ["radio"] * 3,
    "both, then stop": ["both"] * 2 + ["none"] * 4,
}


def _futures(model: Model, cohort: Cohort, origins: list[int]) -> pd.DataFrame:
    """Gives predictions under every plan, with the truth and the last volume beside them."""
    plans = {name: {"treatment": regime} for name, regime in _PLANS.items()}
    futures = model.predict(cohort.table(), plans, _HORIZON, origins=origins, progress=True)
    first = futures[futures["step"] == 1]
    who = first["patient"].to_numpy()
    origin = first["origin"].to_numpy()
    codes = {name: [TREATMENTS.index(x) for x in regime] for name, regime in _PLANS.items()}
    regimes = np.array([codes[name] for name in first["plan"]])
    futures["truth"] = cohort.counterfactual(who, origin, regimes).ravel()
    futures["last"] = cohort.volume[futures["patient"], futures["origin"]]
    return futures[futures["origin"] < cohort.last_day[futures["patient"]]]


def _draw(cohort: Cohort, futures: pd.DataFrame, path: Path) -> None:
    # The patient is chosen by size alone, not by how well the model does.
    futures = futures[futures["origin"] == _SHOWN_ORIGIN]
    by_size = futures.sort_values("last")["patient"].unique()
    patient = by_size[int(0.95 * len(by_size))]
    days = np.arange(_SHOWN_ORIGIN + 1)
    volume = cohort.volume[patient, days]
    given = cohort.treatment[patient, days[:-1]]

    figure = Figure(figsize=(8, 4.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.plot(days, volume, color="black", label="history")
    for code, marker in ((1, "o"), (2, "^"), (3, "s")):
        if len(on := np.flatnonzero(given == code)):
            label = f"given {TREATMENTS[code]}"
            axes.plot(on, volume[on], marker, color="black", markerfacecolor="white", label=label)
    by_plan = futures[futures["patient"] == patient].groupby("plan", sort=False)
    for index, (name, future) in enumerate(by_plan):
        ahead = [_SHOWN_ORIGIN, *future["day"]]
        axes.plot(ahead, [volume[-1], *future["volume"]], color=f"C{index}", label=name)
        axes.plot(future["day"], future["truth"], "x", color=f"C{index}")
    axes.plot([], [], "x", color="grey", label="true outcome")
    axes.axvline(_SHOWN_ORIGIN, color="grey", linewidth=0.6)
    ticks = range(0, _SHOWN_ORIGIN + _HORIZON + 1, 2)
    axes.set(xlabel="day", ylabel="tumour volume (cm³)", yscale="log", xticks=ticks)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title("One unseen patient: predicted (lines) and true (crosses) futures")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png")


def run_demo(picture: Path, *, patients: int, epochs: int, seed: int) -> None:
    training = simulate(patients, confounding=_CONFOUNDING, seed=2 * seed)
    unseen = simulate(max(patients // 10, 50), confounding=_CONFOUNDING, seed=2 * seed + 1)
    print(
        f"Simulated {patients:,} tumours, of which the larger ones are treated more often.",
        flush=True,
    )
    model = fit(
        training.table(),
        unit="patient",
        time="day",
        treatments="treatment",
        outcomes="volume",
        static="type",
        categorical="type",
        epochs=epochs,
        seed=seed,
    )
    futures = _futures(model, unseen, origins=list(range(2, 53, 5)))
    print(
        f"\nError against the true outcomes of {len(_PLANS)} plans, for {len(unseen.last_day):,} "
        "unseen patients (RMSE, cm³):\n"
    )
    print("days ahead   ctfast   last value carried forward")
    for step, rows in futures.groupby("step"):
        errors = rows[["volume", "last"]].sub(rows["truth"], axis="index")
        ours, carried = np.sqrt((errors**2).mean())
        print(f"{step:10d} {ours:8.2f} {carried:8.2f}")
    _draw(unseen, futures, picture)
    print(f"\nSaved one patient's history and futures to {picture}")
