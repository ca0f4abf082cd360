"""A small made-up clinic with every kind of column, and quick ways to fit it."""

import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import ctfast
from bench.accuracy.simulators import cohort
from ctfast.data.table.learning import read_training_table
from ctfast.engine.methods.step import Trainer
from ctfast.engine.train.settings import Settings

TESTS = Path(__file__).parent
FORMATS = TESTS / "formats"
ROLES = {
    "unit": "id",
    "time": "hour",
    "treatments": ["vent", "drug", "dose"],
    "outcomes": ["bp", "size"],
    "covariates": ["hr", "rhythm"],
    "static": ["age", "ward"],
}
FIT = (
    "fit table.csv --unit id --time hour --treatments vent,drug --treatments dose --outcomes "
    "bp,size --covariates hr,rhythm --static age,ward --epochs 2 --layers 2 --hidden 8 --heads 2 "
    "--max-distance 4 --out model.safetensors"
)
PLANS = {
    "on": {"vent": 1, "drug": "high", "dose": 2.5},
    "wean": {"vent": [1, 1, 0, 0], "drug": ["low", "none", "none", "none"], "dose": 0},
}
PANEL_PLANS = {"on": {"a": 1}}
BOTH_PLANS = {"never": {"a": 0}, "always": {"a": 1}}


def panel(times=range(8), units=20):
    """Every unit at every time, with one column in each role."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"id": range(units)}).merge(pd.Series(times, name="t"), how="cross")
    rows["a"] = rng.integers(2, size=len(rows))
    rows["x"] = rng.normal(size=len(rows)).round(2)
    rows["y"] = (np.roll(rows["a"], 1) + rng.normal(size=len(rows))).round(2)
    return rows


def panel_fit(table, **options):
    roles = {"time": "t", "treatments": "a", "outcomes": "y", "covariates": "x", "static": None}
    return quick_fit(table, **roles | {"epochs": 1, "layers": 1} | options)


def training_table(table, roles, encoding, validation):
    settings = Settings.of({}, {"encoding": encoding, "validation": validation})
    return read_training_table(table, roles, settings, clock=None, weights=None)


def followed(units=150, seed=0):
    """A small cohort in which events are common, with a numeric outcome too."""
    simulator = cohort.Cohort(other=(-2.5, 0.4, 0.3, 0.5), event=(-2, 0.9, 0.3, 0.4), periods=6)
    rows = simulator.table(units, seed)
    return rows.assign(y=rows["x"] + np.random.default_rng(seed).normal(size=len(rows))).round(2)


def followed_fit(table, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "some covariates drive both")  # under the paper's method
        return quick_fit(table, **cohort.ROLES | {"outcomes": "y", "layers": 1} | options)


def clinic(units=30, seed=0, longest=22):
    """Ragged units that start at different hours, with gaps in all but the treatments."""
    rng, frames = np.random.default_rng(seed), []
    for unit in range(units):
        n = rng.integers(1 if unit else longest, longest + 1)
        vent = rng.integers(0, 2, n)
        frame = pd.DataFrame(
            {
                "id": f"{unit:03d}",
                "hour": np.arange(n) + unit % 3,
                "vent": vent,
                "drug": rng.choice(["none", "low", "high"], n),
                "dose": rng.choice([0, 0, 0.5, 1.25, 2.5, 4], n),
                "bp": (70 + np.cumsum(rng.normal(0, 2, n) + 3 * np.roll(vent, 1) - 1.5)).round(1),
                "size": np.exp(rng.normal(2, 2) + np.cumsum(rng.normal(0, 0.1, n))).round(4),
                "hr": rng.normal(80, 10, n).round(),
                "rhythm": rng.choice(["sinus", "af", "paced"], n),
                "age": np.nan if unit % 7 == 3 else rng.integers(20, 90),
                "ward": rng.choice(["east", "west"]),
            }
        )
        for name in ("bp", "hr", "rhythm"):
            frame[name] = frame[name].mask(rng.random(n) < 0.25)
        frames.append(frame)
    return pd.concat(frames, ignore_index=True)


def quick_fit(table, **options):
    sizes = {
        "epochs": 2,
        "layers": 2,
        "hidden": 8,
        "heads": 2,
        "max_distance": 4,
        "progress": False,
    }
    return ctfast.fit(table, **ROLES | sizes | options)


def last_step(table, **options):
    """The trainer of a quick fit, and its last batch."""
    with patch.object(Trainer, "step", autospec=True, side_effect=Trainer.step) as step:
        quick_fit(table, epochs=1, **options)
    return step.call_args.args


def same(got, want, **options):
    """Equal within float32 rounding in the heads, whose sums depend on the number of rows."""
    got, want = (x.reset_index(drop=True) for x in (got, want))
    pd.testing.assert_frame_equal(got, want, rtol=1e-5, atol=1e-5, **options)


def quick_estimate(table, **options):
    """With the roles of `panel`. Small tables have few followers, which is not warned of."""
    roles = {"unit": "id", "time": "t", "treatments": "a", "outcomes": "y", "covariates": "x"}
    asked = {"plans": BOTH_PLANS, "horizon": 3, "epochs": 1, "folds": 2, "progress": False}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the records say too little")
        return ctfast.estimate(table, **roles | asked | options)
