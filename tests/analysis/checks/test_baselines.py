"""A model that has learned nothing says so."""

import warnings

import numpy as np
import pandas as pd
import pytest

import ctfast
from bench.accuracy.simulators.feedback import ROLES, SYSTEMS
from ctfast.analysis.report.pages import findings
from ctfast.engine.methods import METHODS

pytestmark = pytest.mark.filterwarnings("ignore:some covariates drive")


def fit_and_warnings(table, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "the model has learned little")
        model = ctfast.fit(table, **ROLES | {"layers": 1, "progress": False} | options)
    return model, [str(x.message) for x in caught]


@pytest.fixture(scope="module")
def records():
    table = SYSTEMS["linear"].table(1000, 0, 8)
    return table.assign(noise=np.random.default_rng(0).normal(5, 2, len(table)))


@pytest.fixture(scope="module")
def trained(records):
    return fit_and_warnings(records, outcomes=["y", "noise"], epochs=25, horizon=2)


def test_only_the_outcome_that_is_noise_is_warned_of(trained):
    (warning,) = trained[1]
    assert "'noise' not clearly better than its mean" in warning


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("validation", [0.1, 0])
def test_one_epoch_is_warned_of_unless_a_linear_model_answers(records, method, validation):
    _, found = fit_and_warnings(records, method=method, epochs=1, validation=validation)
    assert len(found) == (method != "iterated")


def test_noise_that_was_learned_by_heart_is_warned_of(records):
    table = records[:800]
    model, found = fit_and_warnings(table, outcomes=["noise"], validation=0, epochs=25, horizon=1)
    (row,) = model.diagnose(table, 1).rivals.itertuples()
    assert row.rmse < 0.97 * row.mean_rmse
    assert len(found) == 1


def test_the_report_shows_no_green_for_noise(trained, records):
    model, _ = trained
    found = list(findings(model.diagnose(records, 2), model._fitted.method))
    assert [caution for caution, text in found if "noise" in text] == [True, True]
    assert [caution for caution, text in found if "forecasts of y" in text] == [False]


@pytest.mark.parametrize("seen", [True, False])
def test_the_rivals_errors_are_those_of_the_system(trained, records, seen):
    """Its noise has a deviation of 0.5, and a regression can find all the rest."""
    table = records if seen else records[8:]
    diagnosis = trained[0].diagnose(table, 1)
    assert diagnosis.is_training_table == seen
    y, noise = (pd.Series(row) for row in diagnosis.rivals.to_dict("records"))
    assert y["regression_rmse"] == pytest.approx(0.5, rel=0.07)
    assert y["mean_rmse"] == pytest.approx(table.loc[table["time"] > 0, "y"].std(), rel=0.15)
    assert [noise["mean_rmse"], noise["regression_rmse"]] == pytest.approx([2, 2], rel=0.07)
