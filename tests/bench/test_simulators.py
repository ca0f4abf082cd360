"""The simulators are what they claim to be."""

import numpy as np
import pytest
from test_experiments import EFFECT

from bench.accuracy.simulators.feedback import SYSTEMS
from bench.accuracy.simulators.semisynthetic import treat
from bench.accuracy.simulators.tumour import oracle, tumour_task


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
