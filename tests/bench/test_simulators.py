"""The truths and oracles that the accuracy experiments are scored by, worked out another way."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from scipy.special import expit

from bench.accuracy.risks import POLICIES
from bench.accuracy.search import searched
from bench.accuracy.simulators import delayed, hidden
from bench.accuracy.simulators.cohort import Cohort
from bench.accuracy.simulators.feedback import SYSTEMS
from bench.accuracy.simulators.semisynthetic import treat
from bench.accuracy.simulators.tumour import draw_patients, oracle, simulate, tumour_task

SLIDING = np.vstack([np.eye(5, dtype=int), 2 * np.eye(5, dtype=int)])  # one dose in five days
EFFECT = np.array([0.8, 0.2, -0.8, -1.79, -2.628])  # in the linear system, from its equations


def tumour_terms(volume, drug, treatment):
    """What the paper multiplies a patient's three rates by, and the drug's new level."""
    drug, dose = drug / 2 + 5 * (treatment % 2), 2 * (treatment // 2)
    growth = np.log(np.pi / 6 * 30**3 / np.maximum(abs(volume), 1e-300))
    return np.stack(np.broadcast_arrays(growth, -drug, -dose - dose**2 / 10), -1), drug


def rates_of(patients):
    return np.stack([patients.growth, patients.chemo_sensitivity, patients.radio_sensitivity], -1)


def grown(cohort, day, plans, rates=None):
    """The volumes, [step, plan, patient], under plans of that shape. Given rates have no noise."""
    noise = cohort.patients.noise * (rates is None)
    rates = rates_of(cohort.patients) if rates is None else rates
    volume, drug, volumes = cohort.volume[:, day], cohort.drug[:, day], []
    for step, treatment in enumerate(plans):
        terms, drug = tumour_terms(volume, drug, treatment)
        volumes.append(volume := volume * (1 + (terms * rates).sum(-1) + noise[:, day + step]))
    return np.array(volumes)


@cache
def rates_by_type():
    everyone = draw_patients(100_000, np.random.default_rng(0))
    alike = [rates_of(everyone)[everyone.kind == kind] for kind in (1, 2, 3)]
    return np.array([x.mean(0) for x in alike]), np.array([np.cov(x.T) for x in alike])


def filtered(cohort):
    """Each day's belief about the rates, by a Kalman filter from those of the patient's type."""
    mean, covariance = (x[cohort.patients.kind - 1] for x in rates_by_type())
    beliefs, volume = [], np.maximum(cohort.volume, 1e-300)
    for day in range(59):
        beliefs.append(mean)
        x, _ = tumour_terms(volume[:, day], cohort.drug[:, day], cohort.treatment[:, day])
        along = (covariance @ x[..., None])[..., 0]
        gain = along / ((x * along).sum(1, keepdims=True) + 0.01**2)
        surprise = volume[:, day + 1] / volume[:, day] - 1 - (x * mean).sum(1)
        mean = mean + gain * surprise[:, None]
        covariance = covariance - gain[:, :, None] * along[:, None]
    return beliefs


def tumour_error(cohort, answer, horizon=1, first=0):
    """Of `answer(day, plans)`, in % of a sphere 13 cm across. For one step the plans are the four
    treatments, and for six they are the one given and then a sliding dose."""
    errors = []
    for day in range(first, 59):
        sliding = [cohort.treatment[None, :, day].repeat(10, 0), *SLIDING.T[..., None]]
        plans = sliding if horizon == 6 else [np.arange(4)[:, None]]
        truth = grown(cohort, day, plans)
        scored = (day < cohort.last_day) & (truth[:-1] >= 0).all(0)
        errors.append(np.where(scored, answer(day, plans) - truth[-1], np.nan))
    return 100 * np.sqrt(np.nanmean(np.square(errors))) / (np.pi / 6 * 13**3)


@pytest.mark.parametrize(("protocol", "gamma"), [("authors", 0), ("authors", 4), ("plain", 4)])
def test_the_tumour_oracle_and_carrying_forward_score_what_the_equations_give(protocol, gamma):
    task, cohort = tumour_task(gamma, 0, units=110, protocol=protocol)
    beliefs = filtered(cohort)
    for predictor, answer in (
        (oracle(cohort), lambda day, plans: grown(cohort, day, plans, beliefs[day])[-1]),
        (task.carry_forward, lambda day, _: cohort.volume[:, day]),
    ):
        scores = task.scores(predictor)
        found = [scores[x] for x in ("step 1", "sliding 6", "later step 1", "later sliding 6")]
        want = [tumour_error(cohort, answer, k, first) for first, k in product([0, 1], [1, 6])]
        assert found == pytest.approx(want, rel=1e-4, abs=6e-4)  # three decimals are published


class Knowing:
    """Answers as a model does, from a cohort's own equations and noise."""

    def __init__(self, cohort):
        self.cohort = cohort

    def predict(self, _, plans, horizon):
        starts = plans[plans["step"] == 1]
        courses = plans["treatment"].cat.codes.to_numpy().reshape(-1, horizon)
        volumes = np.empty(courses.shape)
        for day, rows in starts.groupby("origin").indices.items():
            futures = grown(self.cohort, day, courses[rows].T[..., None])
            volumes[rows] = futures[:, range(len(rows)), starts["patient"].to_numpy()[rows]].T
        return plans.assign(volume=volumes.ravel())


def test_a_model_that_knows_the_future_has_no_error():
    task, cohort = tumour_task(4, 0, units=110)
    assert max(task.scores(task.predictor(Knowing(cohort))).values()) < 1e-4


@pytest.mark.filterwarnings("ignore::UserWarning")  # the search asks unsupported questions
def test_the_searchs_bounds_are_the_best_plan_for_all_and_the_oracles_for_each():
    cohort, costs = simulate(20, confounding=2, seed=1), [0, 1, 1, 2]
    who, rates = np.flatnonzero(cohort.last_day > 10), filtered(cohort)[10]
    plans = [x for x in product(range(4), repeat=6) if sum(costs[k] for k in x) <= 3]
    steps = np.transpose(plans)[..., None]
    true, believed = (grown(cohort, 10, steps, x)[-1][:, who].clip(0) for x in (None, rates))
    want = true.mean(1).min(), true[believed.argmin(0), range(len(who))].mean()
    found = searched(0, tiny=True)
    assert (found["best single plan"], found["oracle"]) == pytest.approx(want, rel=1e-4, abs=6e-4)


def test_a_delayed_dose_has_the_effects_that_its_equations_give():
    gut, blood, y, want = 1, 0, 0, [0]  # the changes that one dose makes
    for _ in range(23):
        gut, blood, y = 0.88 * gut, 0.88 * blood + 0.12 * gut, 0.95 * y - 0.6 * blood
        want.append(y)
    system = delayed.SYSTEMS["linear"]
    found = system.effects(system.table(1, 5, 0)[-1:], np.eye(24)[0])
    np.testing.assert_allclose(found[0], want, atol=1e-9)


@pytest.mark.parametrize(("a", "plan"), [(0, "never"), (1, "always")])
def test_the_cohorts_first_risk_is_what_its_equations_give(a, plan):
    """By quadrature over the two covariates. The bound is four standard errors."""
    points, weights = np.polynomial.hermite_e.hermegauss(40)
    x, v = np.meshgrid(points, points)
    risks = expit(4 - 0.4 * x - 0.3 * a - 0.5 * v) * expit(-3 + 0.9 * x + 0.3 * a + 0.4 * v)
    found = Cohort(periods=1).risks(POLICIES[plan], 400_000)["event"][0]
    assert found == pytest.approx(weights @ risks @ weights / weights.sum() ** 2, abs=0.0018)


def test_the_hidden_system_has_the_effects_that_its_table_shows():
    """With no hidden confounding, least squares finds the equations of y and x."""
    rows = hidden.table(50_000, 0, 0)
    now, then = (rows[rows["time"] == time] for time in (0, 1))
    inputs = now[["y", "x", "a"]].assign(one=1)
    weights = np.linalg.lstsq(inputs, then[["y", "x"]])[0]
    change, want = np.zeros(2), []
    for _ in range(5):
        change = change @ weights[:2] + weights[2]
        want.append(change[0])
    np.testing.assert_allclose(hidden.effects(5), want, atol=0.1)


def test_the_feedback_system_has_the_effects_that_its_equations_give():
    effect = SYSTEMS["linear"].effect(SYSTEMS["linear"].table(5, 0, 1))
    assert effect == pytest.approx(EFFECT)


def test_the_oracle_is_far_below_carrying_forward():
    task, cohort = tumour_task(4, 0, units=2200)
    best, carried = task.scores(oracle(cohort)), task.scores(task.carry_forward)
    assert best["sliding 6"] < 0.5 * carried["sliding 6"]


def test_of_two_semisynthetic_treatments_on_one_outcome_the_stronger_counts():
    y = np.zeros((1, 5, 2))
    treat(y, 0, np.array([[1, 1, 0]]), np.array([[0.9, 0.4, 1.0]]))
    np.testing.assert_allclose(y[0, 1:], -np.outer(np.arange(1, 5) ** -0.5, [0.9, 0.4]))
