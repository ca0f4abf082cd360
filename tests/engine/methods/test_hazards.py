"""Every method's hazards are calibrated, and risks come near a cohort's true ones."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from tables import followed, followed_fit

import ctfast
from bench.accuracy.risks import POLICIES, mean_risks
from bench.accuracy.simulators.cohort import ROLES, Cohort
from ctfast.engine.methods.gformula import Sampler

pytestmark = pytest.mark.filterwarnings("ignore:nothing follows a 1")


def steady_deaths(units):
    """The hazard is 0.1 throughout, and the covariate is blank on the row of a death."""
    rng = np.random.default_rng(0)
    lives = rng.geometric(0.1, units)
    unit = np.repeat(np.arange(units), np.minimum(lives, 40) + 1)
    rows = pd.DataFrame({"id": unit, "a": rng.integers(2, size=len(unit))})
    rows["t"] = rows.groupby("id").cumcount()
    rows["dead"] = rows["t"] == lives[unit]
    return rows.assign(x=np.where(rows["dead"], np.nan, rng.normal(size=len(unit))))


@pytest.mark.parametrize("method", ["iterated", "paper", "g-computation"])
def test_a_steady_hazard_is_learned_at_every_step(method):
    table = steady_deaths(1500)
    roles = {"unit": "id", "time": "t", "treatments": "a", "covariates": "x", "outcomes": "dead"}
    model = ctfast.fit(table, **roles, method=method, epochs=8, layers=1, progress=False)
    plans = {"off": {"a": 0}, "on": {"a": 1}}
    hazards = model.predict(table.query("t == 0")[:30], plans, 5).groupby("step")["dead"].mean()
    np.testing.assert_allclose(hazards, table.query("t > 0")["dead"].mean(), atol=0.012)


def test_a_future_never_draws_two_events_at_once():
    model = followed_fit(followed(), outcomes=None, method="g-computation")
    with patch.object(Sampler, "follow", autospec=True, side_effect=Sampler.follow) as follow:
        model.predict(followed(20), {"on": {"a": 1}}, 3, origins="first")
    drawn = Sampler.follow(*follow.call_args.args).drawn.reshape(-1, 2)
    assert (drawn.mean(0) > 0.03).all()
    assert drawn.sum(1).max() == 1


def test_few_draws_give_the_risks_of_many():
    """Here the hazard differs much between draws, so it matters which of them go on."""
    table = Cohort(event=(-1.5, 3, 0, 0), periods=5).table(3000, 0)
    model = followed_fit(table, outcomes=None, method="g-computation", epochs=3)
    few, many = (
        model.predict(table, {"off": {"a": 0}}, 5, origins="first", draws=draws)["event"][4::5]
        for draws in (2, 12)
    )
    assert few.mean() == pytest.approx(many.mean(), abs=0.008)


@pytest.mark.parametrize("method", ["iterated", "g-computation"])
def test_the_cohorts_risks_are_found(method):
    table = Cohort().table(10_000, 0)
    model = ctfast.fit(table, **ROLES, method=method, progress=False)
    for plan, risks in mean_risks(model, table).items():
        np.testing.assert_allclose(risks, Cohort().risks(POLICIES[plan])["event"], atol=0.03)
