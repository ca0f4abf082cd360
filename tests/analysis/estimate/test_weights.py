"""An estimate's weights and intervals, in studies whose truth is known by design."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from tables import panel, quick_estimate

from bench.accuracy.simulators.trial import Trial
from bench.accuracy.trials import one_trial
from ctfast import InputError

WITHIN = {"treatment_timing": "within-row"}
OF_EVENTS = WITHIN | {"outcomes": None, "events": "e"}


def until_the_event(table, happens):
    table = table.assign(e=1 * happens)
    return table[table.groupby("id")["e"].cumsum() == table["e"]]


def test_random_trials_agree_with_kaplan_meier_and_the_truth():
    runs = pd.DataFrame([one_trial(seed, tiny=True) for seed in range(24)])
    ample = runs[runs["ample"]]
    assert len(ample) > 5
    assert np.mean(list(runs["covered"])) > 0.88
    assert np.max(list(ample["distance"])) < 3.5
    assert np.max(list(ample["width"])) < 1.5
    assert ample["warnings"].sum() == []


@pytest.mark.parametrize("folds", [2, 10])
def test_a_rare_arm_has_its_own_risk_and_equal_weights(folds):
    trial = Trial(1500, 0.03, 0, (0.05, 0.05), (1e-9, 1e-9), 0, 5, folds, spells=False)
    table = trial.table(0)
    result = quick_estimate(table, **trial.options, covariates=None, outcomes=None)
    arm = table[table["a"] == 1].groupby("id")["event"].max()
    always = result.support.query("plan == 'always'")
    np.testing.assert_allclose(always["largest_weight"], 1500 / len(arm), rtol=1e-6)
    assert result.means["estimate"].iloc[-1] == pytest.approx(arm.mean(), abs=0.01)


@pytest.mark.parametrize("design", ["never stops", "chosen at two steps"])
def test_a_step_without_a_choice_leaves_the_weights_as_they_are(design):
    table = panel(range(6), 1000)
    starts = np.random.default_rng(1).random(len(table)) < expit(table["x"] - 1)
    if design == "never stops":
        table["a"] = 1 * starts.groupby(table["id"]).cummax()
    else:
        table["a"] = (1 * starts).where(table["t"] % 3 == 0).ffill()
    support = quick_estimate(table, plans={"on": {"a": 1}}).support
    for name in ("largest_weight", "effective", "represented"):
        np.testing.assert_allclose(support[name], support[name][0], rtol=1e-3)
    assert support["represented"][0] == pytest.approx(1, abs=0.1)


def test_a_column_that_is_constant_within_clusters_is_adjusted_for():
    rng = np.random.default_rng(0)
    table = panel([0], 2400).assign(site=lambda x: "site " + (x["id"] % 30).astype(str))
    level = rng.normal(size=30)[table["id"] % 30]
    table["a"] = 1 * (rng.random(2400) < expit(level))
    table["y"] = 0.5 * table["a"] + level + rng.normal(size=2400)
    effects = quick_estimate(table, **WITHIN, static="site", cluster="site", horizon=1).effects
    assert effects["estimate"][0] == pytest.approx(0.5, abs=0.12)


def test_risks_stay_in_bounds_and_intervals_do_not_collapse_under_poor_overlap():
    for seed in range(6):
        rng = np.random.default_rng(seed)
        table = panel(range(8), 300)
        table["a"] = 1 * (rng.random(len(table)) < expit(3 * table["x"] + 2))
        table = until_the_event(table, rng.random(len(table)) < expit(2 * table["x"] - 5))
        means = quick_estimate(table, **OF_EVENTS, plans={"on": {"a": 1}}, horizon=8).means
        widths = (means["high"] - means["low"]).to_numpy()
        assert (widths[1:] > widths[:-1] / 2).all()
        assert means["estimate"].is_monotonic_increasing
        assert 0 < means["estimate"].iloc[-1] < 1


def test_a_trial_that_was_randomised_by_site():
    table = panel([0], 600).assign(site=lambda x: "site " + (x["id"] % 30).astype(str))
    table["a"] = table["id"] % 2
    table["y"] += table["a"] + np.random.default_rng(1).normal(size=30)[table["id"] % 30]
    options = WITHIN | {"cluster": "site", "horizon": 1}
    with pytest.raises(InputError, match="'a' never varies within a level of 'site'"):
        quick_estimate(table, **options, static="site")
    means = table.groupby(["a", "site"])["y"].mean()
    error = np.hypot(means[0].sem(), means[1].sem())
    assert quick_estimate(table, **options).effects["se"][0] == pytest.approx(error, rel=0.2)


def test_a_number_has_no_mean_where_no_one_begins_the_plan():
    table = panel(range(2), 400).eval("old = id % 2").eval("a = a * old")
    effects = quick_estimate(table, static="old", by="old", horizon=1).effects
    assert effects["estimate"].isna().tolist() == [True, False]
