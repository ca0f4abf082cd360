"""Tests the tumour simulator."""

import math

import numpy as np
import pytest

from ctfast.cli.tumour import DAYS, simulate


@pytest.mark.parametrize(
    ("confounding", "last_day", "recovered", "mean", "deviation", "chemo"),
    [
        (0, 51.3, 0.37, 9.95, 63.6, 0.49),
        (2, 56.7, 0.068, 8.02, 55.4, 0.30),
        (4, 57.3, 0.031, 7.80, 52.5, 0.18),
    ],
)
def test_statistics_match_the_papers_training_sets(
    confounding, last_day, recovered, mean, deviation, chemo
):
    cohort = simulate(30_000, confounding=confounding, seed=0)
    before_last = np.arange(DAYS) < cohort.last_day[:, None]
    volume = cohort.volume[before_last]
    found = [
        cohort.last_day.mean(),
        volume.mean(),
        volume.std(),
        (cohort.treatment[before_last] & 1).mean(),
    ]
    assert found == pytest.approx([last_day, mean, deviation, chemo], rel=0.05)
    final = cohort.volume[np.arange(30_000), cohort.last_day]
    assert (final == 0).mean() == pytest.approx(recovered, abs=0.015)


def test_the_counterfactual_of_what_was_given_is_what_happened():
    cohort = simulate(200, confounding=2, seed=0)
    who = np.flatnonzero(cohort.last_day > 20)
    futures = cohort.counterfactual(who, np.full(len(who), 10), cohort.treatment[who, 10:16])
    np.testing.assert_allclose(futures, cohort.volume[who, 11:17])


def test_a_counterfactual_follows_the_growth_equation():
    cohort = simulate(1, confounding=0, seed=1)
    p = cohort.patients
    volume = cohort.volume[0, 0]
    for day, (drug, dose) in enumerate([(5, 2), (2.5, 0)]):
        growth = p.growth[0] * math.log(4 / 3 * math.pi * 15**3 / volume)
        killed = p.chemo_sensitivity[0] * drug + p.radio_sensitivity[0] * (dose + dose**2 / 10)
        volume *= 1 + growth - killed + p.noise[0, day]
    futures = cohort.counterfactual(np.array([0]), np.array([0]), np.array([[3, 0]]))
    assert futures[0, 1] == pytest.approx(volume)
