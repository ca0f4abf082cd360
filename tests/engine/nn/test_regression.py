"""Tests the penalised regressions."""

import numpy as np
import pytest

from ctfast.engine.nn.regression import (
    NETWORK,
    NONLINEAR,
    Design,
    linear,
    logistic,
    regress,
    sigmoid,
)

ROWS = 4000
EVEN = np.ones(ROWS)


@pytest.fixture
def columns():
    return np.random.default_rng(0).normal(size=(ROWS, 23))


def test_plain_columns_get_weighted_least_squares(columns):
    x, y = columns[:, :2], columns[:, :3] @ [[1.0], [-2], [1]] + 5
    weights = np.arange(ROWS) % 3
    y[weights == 0] = np.nan
    design = Design.plain(x)
    want = np.linalg.lstsq(design.x.repeat(weights, 0), y.repeat(weights, 0), rcond=None)[0]
    np.testing.assert_allclose(linear(design, y, weights), want, atol=1e-3)


@pytest.mark.parametrize("binary", [False, True])
def test_only_an_addition_that_explains_nothing_is_shrunk(columns, binary):
    design = Design.plain(columns[:, 0]).beside(
        Design.of(NETWORK, columns[:, 1]), Design.of(NONLINEAR, columns[:, 2:22])
    )
    signal = columns[:, 0] + columns[:, 1] - 2
    y = (
        np.random.default_rng(1).random(ROWS) < sigmoid(signal)
        if binary
        else signal + columns[:, 22]
    )
    found, unpenalised = (
        regress(x, 1.0 * y[:, None], [binary])[:, 0]
        for x in (design, Design.plain(columns[:, :22]))
    )
    np.testing.assert_allclose(found[:3], [-2, 1, 1], atol=0.15)
    assert np.abs(found[3:]).max() < np.abs(unpenalised[3:]).max() / 2


@pytest.mark.parametrize("bound", [0, 3, 99])
def test_labels_that_a_column_settles_get_finite_and_right_odds(columns, bound):
    design = Design.plain(columns[:, 0])
    labels = columns[:, 0] > bound
    chances = sigmoid(design.x @ logistic(design, labels, EVEN))
    assert chances.mean() == pytest.approx(labels.mean(), abs=1e-5)
    assert np.mean((chances > 0.5) == labels) > 0.995
