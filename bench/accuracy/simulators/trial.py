"""Randomised trials with events, whose design is drawn too, and Kaplan-Meier's answers to them.

Rates are constant within a period, and depend on its treatment and on a static x. Spells record
when in a period a unit had its event or was lost. In rows, a unit is lost before a period's events.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

PLANS = {"never": {"a": 0}, "always": {"a": 1}}
_DAYS = 100  # in a period


@dataclass(frozen=True)
class Trial:
    units: int
    treated: float  # the chance of it, at first and whenever it is drawn again
    redrawn: float  # the chance of that in each period; 0 for a fixed treatment
    rates: tuple[float, float]  # of the event in a period at x = 0, without and with treatment
    losses: tuple[float, float]  # the same of being lost
    prognostic: float  # the logarithm of the rate rises by this much with x
    periods: int
    folds: int
    spells: bool

    @staticmethod
    def drawn(seed: int) -> "Trial":
        rng = np.random.default_rng([seed, 1])

        def between(low: float, high: float) -> float:
            return float(np.exp(rng.uniform(np.log(low), np.log(high))))

        rate = between(0.02, 0.3)
        return Trial(
            units=round(between(200, 5000)),
            treated=between(0.03, 0.5),
            redrawn=rng.choice([0, 0, between(0.05, 0.3), between(0.3, 1)]),
            rates=(rate, rate * between(0.5, 2)),
            losses=(between(0.01, 0.4), between(0.01, 0.4)),
            prognostic=rng.choice([0, rng.uniform(0, 0.8)]),
            periods=int(rng.integers(2, 9)),
            folds=int(rng.integers(2, 11)),
            spells=bool(rng.integers(2)),
        )

    def table(self, seed: int) -> pd.DataFrame:
        rng = np.random.default_rng(seed)
        x = rng.normal(size=self.units)
        a = 1 * (rng.random(self.units) < self.treated)
        stays = np.ones(self.units, bool)
        parts = []
        for period in range(self.periods):
            rates = np.take(self.rates, a) * np.exp(self.prognostic * x), np.take(self.losses, a)
            event, lost = rng.exponential(1 / np.array(rates))
            if not self.spells:
                lost = np.where(lost < 1, 0, np.inf)
            end = np.minimum(np.minimum(event, lost), 1)
            rows = {"id": range(self.units), "start": _DAYS * period, "x": x, "a": a}
            ends = {"stop": _DAYS * (period + end), "event": event == end, "lost": lost == end}
            parts.append(pd.DataFrame(rows | ends)[stays])
            stays = stays & (end == 1)
            again = 1 * (rng.random(self.units) < self.treated)
            a = np.where(rng.random(self.units) < self.redrawn, again, a)
        return pd.concat(parts).sort_values(["id", "start"], ignore_index=True)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `estimate`."""
        roles = {"unit": "id", "treatments": "a", "static": "x", "events": "event"}
        spells = {"time": ("start", "stop"), "every": _DAYS}
        rows = {"time": "start", "treatment_timing": "within-row", "censored": "lost"}
        asked = {"plans": PLANS, "horizon": self.periods, "folds": self.folds, "progress": False}
        return roles | (spells if self.spells else rows) | asked

    def risk(self, a: int) -> float:
        """The true risk by the last period's end, if all always got that treatment."""
        x, weights = np.polynomial.hermite_e.hermegauss(40)
        hazards = self.periods * self.rates[a] * np.exp(self.prognostic * x)
        return float(1 - np.average(np.exp(-hazards), weights=weights))

    def kaplan_meier(self, table: pd.DataFrame, a: int) -> dict[str, float]:
        """The risk by then among those who have kept to a treatment, with Greenwood's standard
        error, their events, and how many of them the last period has."""
        rows = table[(table["a"] == a).groupby(table["id"]).cummin()]
        if not self.spells:
            rows = rows[~rows["lost"]].assign(stop=lambda x: x["start"] + _DAYS)
        times, events = np.unique(rows["stop"][rows["event"]], return_counts=True)
        begun, ended = (np.searchsorted(np.sort(rows[x]), times) for x in ("start", "stop"))
        at_risk = begun - ended
        surviving = np.prod(1 - events / at_risk)
        variance = (events / at_risk / np.maximum(at_risk - events, 1)).sum()
        followers = (rows["start"] == _DAYS * (self.periods - 1)).sum()
        found = 1 - surviving, surviving * variance**0.5, events.sum(), followers
        return dict(zip(("risk", "se", "events", "followers"), map(float, found), strict=True))
