"""Simulates tumour growth under chemotherapy and radiotherapy, with true counterfactuals.

The model and its constants are those of the Causal Transformer paper's benchmark.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

DAYS = 60
TREATMENTS = ("none", "chemo", "radio", "both")  # an index's bit 0 is chemo, and bit 1 radio
_LOOKAHEAD = 20  # days of noise kept past the last, for plans that start there

# By stage I, II, IIIA, IIIB, IV: weight, then the mean, deviation and upper end (cm) of a
# log-normal first diameter, which is at least 0.3 cm.
_STAGES = [
    (1432, 1.72, 4.70, 5.0),
    (128, 1.96, 1.63, 13.0),
    (1306, 1.91, 9.40, 13.0),
    (7248, 2.76, 6.87, 13.0),
    (12840, 3.86, 8.82, 13.0),
]


def _volume(diameter: np.ndarray | float) -> np.ndarray:
    return np.pi / 6 * np.asarray(diameter) ** 3


def _diameter(volume: np.ndarray) -> np.ndarray:
    return np.cbrt(6 / np.pi * volume)


DEATH = float(_volume(13.0))  # cm³
CAPACITY = float(_volume(30.0))


@dataclass(frozen=True)
class Patients:
    """Holds patients' traits, of which a model sees only `kind`. Arrays have a row for each."""

    kind: np.ndarray
    growth: np.ndarray
    radio_sensitivity: np.ndarray
    chemo_sensitivity: np.ndarray
    noise: np.ndarray  # [patients, day]

    def step(
        self,
        who: np.ndarray,
        day: np.ndarray | int,
        volume: np.ndarray,
        drug: np.ndarray,
        treatment: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gives tomorrow's volume and today's drug level, from those of the day before each."""
        drug = drug / 2 + 5 * (treatment & 1)
        dose = 2 * (treatment >> 1)
        growth = self.growth[who] * np.log(CAPACITY / np.maximum(np.abs(volume), 1e-300))
        radiation = dose + dose**2 / 10
        killed = self.chemo_sensitivity[who] * drug + self.radio_sensitivity[who] * radiation
        return volume * (1 + growth - killed + self.noise[who, day]), drug


def draw_patients(count: int, rng: np.random.Generator) -> Patients:
    deviations = np.array([0.168, 7.23e-3])
    covariance = np.outer(deviations, deviations) * [[1, 0.87], [0.87, 1]]
    pairs = np.empty((0, 2))
    while len(pairs) < count:
        drawn = rng.multivariate_normal([0.0398, 7e-5], covariance, count, method="cholesky")
        pairs = np.concatenate([pairs, drawn[(drawn > 0).all(1)]])
    kind = rng.integers(1, 4, count)
    return Patients(
        kind,
        growth=pairs[:count, 1],
        radio_sensitivity=pairs[:count, 0] + 0.00398 * (kind == 1),
        chemo_sensitivity=rng.normal(0.028, 0.0007, count) + 0.0028 * (kind == 3),
        noise=rng.normal(0, 0.01, (count, DAYS + _LOOKAHEAD)),
    )


def _first_volumes(count: int, rng: np.random.Generator) -> np.ndarray:
    weights, means, deviations, largest = np.array(_STAGES).T
    stage = rng.choice(len(weights), count, p=weights / weights.sum())
    diameter = np.full(count, np.nan)
    while (again := ~((diameter >= 0.3) & (diameter <= largest[stage]))).any():
        diameter[again] = rng.lognormal(means[stage[again]], deviations[stage[again]])
    return _volume(diameter)


@dataclass(frozen=True)
class Cohort:
    """Holds simulated records. Arrays are [patients, day], and mean nothing after the last day."""

    patients: Patients
    volume: np.ndarray
    treatment: np.ndarray  # an index into TREATMENTS
    drug: np.ndarray  # the level left from the day before
    last_day: np.ndarray

    def table(self) -> pd.DataFrame:
        who, day = np.nonzero(np.arange(DAYS) <= self.last_day[:, None])
        table = pd.DataFrame({"patient": who, "day": day, "type": self.patients.kind[who]})
        table["volume"] = self.volume[who, day]
        table["treatment"] = pd.Categorical.from_codes(self.treatment[who, day], TREATMENTS)
        return table

    def counterfactual(
        self, who: np.ndarray, origin: np.ndarray, plans: np.ndarray, *, clipped: bool = True
    ) -> np.ndarray:
        """Gives the true [queries, horizon] volumes under plans of that shape, with one noise."""
        volume = self.volume[who, origin]
        drug = self.drug[who, origin]
        volumes = []
        for step, treatment in enumerate(plans.T):
            volume, drug = self.patients.step(who, origin + step, volume, drug, treatment)
            volume = volume.clip(0, DEATH) if clipped else volume
            volumes.append(volume)
        return np.stack(volumes, 1)


def simulate(count: int, *, confounding: float, seed: int, unrelated: bool = False) -> Cohort:
    """Simulates a cohort. With `confounding` (the paper's γ), larger tumours are treated more.

    `unrelated` gives the authors' test histories: treatment starts on day 0, and follows another
    patient's tumour, today's included.
    """
    rng = np.random.default_rng(seed)
    patients = draw_patients(count, rng)
    who = np.arange(count)
    volume, drug = np.zeros((2, count, DAYS))
    treatment = np.zeros((count, DAYS), np.int64)
    last_day = np.full(count, DAYS - 1)
    volume[:, 0] = _first_volumes(count, rng)
    watched = (who + rng.integers(1, count, count)) % count if unrelated else who

    def assign(day: int) -> None:
        recent = _diameter(volume[watched, max(day - 15, 0) : day + unrelated]).mean(1)
        chemo, radio = rng.random((2, count)) < 1 / (1 + np.exp(-confounding / 13 * (recent - 6.5)))
        treatment[:, day] = chemo + 2 * radio

    if unrelated:
        assign(0)
    for day in range(1, DAYS):
        yesterday = volume[:, day - 1], drug[:, day - 1], treatment[:, day - 1]
        today, drug[:, day] = patients.step(who, day - 1, *yesterday)
        today = today.clip(0, DEATH)
        recovered = rng.random(count) < np.exp(-np.minimum(5.8e8 * today, 700))
        volume[:, day] = np.where(recovered, 0, today)
        last_day = np.where(recovered | (today >= DEATH), np.minimum(last_day, day), last_day)
        assign(day)
    return Cohort(patients, volume, treatment, drug, last_day)
