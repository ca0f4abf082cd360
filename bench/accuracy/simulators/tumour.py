"""The tumour benchmark's test questions, and the oracle that knows all but the patient."""

from dataclasses import replace

import numpy as np

from bench.accuracy.task import Predictor, Questions, Task
from ctfast.cli.tumour import CAPACITY, DAYS, DEATH, Cohort, Patients, draw_patients, simulate

ROLES = {
    "unit": "patient",
    "time": "day",
    "treatments": ["treatment"],
    "outcomes": ["volume"],
    "static": ["type"],
    "categorical": ["type"],
}
_NOISE = 0.01


def _futures(cohort: Cohort, plans: np.ndarray) -> np.ndarray:
    """Not clipped, as the authors have it. `plans` and the result are [units, days, plans, τ]."""
    who, day, _ = np.indices(plans.shape[:3]).reshape(3, -1)
    courses = plans.reshape(len(who), -1)
    return cohort.counterfactual(who, day, courses, clipped=False).reshape(plans.shape)


def _courses(kind: str, cohort: Cohort, rng: np.random.Generator) -> np.ndarray:
    given = cohort.treatment[:, : DAYS - 1, None, None]
    if kind == "step":
        return np.broadcast_to(np.arange(4)[:, None], (*given.shape[:2], 4, 1))
    shape = (*given.shape[:2], 10, 5)
    sliding = np.concatenate([np.eye(5, dtype=int), 2 * np.eye(5, dtype=int)])
    later = np.broadcast_to(sliding, shape) if kind == "sliding" else rng.integers(0, 4, shape)
    return np.concatenate([np.broadcast_to(given, (*shape[:3], 1)), later], -1)


def questions(kind: str, cohort: Cohort, rng: np.random.Generator) -> Questions:
    """ "step": all four treatments. "sliding" and "random": the one given, then five days."""
    plans = _courses(kind, cohort, rng)
    truth = _futures(cohort, plans)
    truth[(truth[..., :-1] < 0).any(-1)] = np.nan
    truth[np.arange(DAYS - 1) >= cohort.last_day[:, None]] = np.nan
    return Questions(plans[..., None], truth[..., None])


def _rates(patients: Patients) -> np.ndarray:
    return np.stack([patients.growth, patients.chemo_sensitivity, patients.radio_sensitivity], 1)


def estimates(cohort: Cohort) -> np.ndarray:
    """Each patient's posterior mean rates, as of each day: [patients, days, 3].

    A day's relative change is linear in the rates. The prior is normal, with the moments of the
    patient's type.
    """
    population = draw_patients(100_000, np.random.default_rng(0))
    by_type = [_rates(population)[population.kind == kind] for kind in (1, 2, 3)]
    mean = np.array([x.mean(0) for x in by_type])[cohort.patients.kind - 1]
    precision = np.linalg.inv([np.cov(x.T) for x in by_type])[cohort.patients.kind - 1]

    volume, dose = np.maximum(cohort.volume, 1e-300), 2 * (cohort.treatment[:, :-1] >> 1)
    terms = [np.log(CAPACITY / volume[:, :-1]), -cohort.drug[:, 1:], -dose - dose**2 / 10]
    x, y = np.stack(terms, -1)[..., None], (volume[:, 1:] / volume[:, :-1] - 1)[..., None, None]
    before = ((0, 0), (1, 0), (0, 0), (0, 0))
    xx, xy = (np.pad(z.cumsum(1), before) / _NOISE**2 for z in (x * x.mT, x * y))
    prior = (precision @ mean[..., None])[:, None]
    return np.linalg.solve(precision[:, None] + xx, prior + xy)[..., 0]


def believed(cohort: Cohort, rates: np.ndarray) -> Cohort:
    """With one day's estimates for the true rates, and without noise."""
    (growth, chemo, radio), patients = rates.T, cohort.patients
    silent = np.broadcast_to(0.0, patients.noise.shape)
    return replace(cohort, patients=Patients(patients.kind, growth, radio, chemo, silent))


def oracle(cohort: Cohort) -> Predictor:
    rates = estimates(cohort)

    def predict(asked: Questions) -> np.ndarray:
        answers: np.ndarray = np.empty(asked.truth.shape)
        who = np.repeat(np.arange(len(answers)), answers.shape[2])
        for day in range(answers.shape[1]):
            courses, origin = asked.plans[:, day].reshape(len(who), -1), np.full(len(who), day)
            then = believed(cohort, rates[:, day])
            volumes = then.counterfactual(who, origin, courses, clipped=False)
            answers[:, day] = volumes.reshape(answers[:, day].shape)
        return answers

    return predict


def tumour_task(
    confounding: float,
    seed: int,
    *,
    units: int = 11_000,
    kinds: tuple[str, ...] = ("step", "sliding"),
    protocol: str = "authors",
) -> tuple[Task, Cohort]:
    """The task, with an eleventh as many test patients, and their cohort."""
    training = simulate(units, confounding=confounding, seed=2 * seed)
    test = simulate(
        units // 11, confounding=confounding, seed=2 * seed + 1, unrelated=protocol == "authors"
    )
    rng = np.random.default_rng(seed)
    asked = {kind: questions(kind, test, rng) for kind in kinds}
    return Task(ROLES, training.table(), test.table(), asked, np.array([DEATH / 100])), test
