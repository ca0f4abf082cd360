"""Effects averaged over units and subgroups, and their confidence intervals."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from tables import PLANS, same

import ctfast

UNITS, REFITS = 64, 6
OUTCOMES = [f"y{k}" for k in range(40)]
STUDENT = {0.8: 1.476, 0.95: 2.571}  # from the tables, at 5 degrees of freedom


def test_an_average_effect_is_the_mean_of_the_units_effects(either, table):
    each = either.effect(table, PLANS, 4, baseline="on")
    each["ward"] = each["id"].map(table.groupby("id")["ward"].first())
    for by in ([], ["ward"]):
        groups = each.groupby(["plan", *by, "step"])
        want = groups.agg(n=("bp", "size"), bp=("bp", "mean"), size=("size", "mean")).reset_index()
        same(either.average_effect(table, PLANS, 4, baseline="on", by=(by or [None])[0]), want)


def test_numbers_make_subgroups_by_quartile(model, table):
    found = model.average_effect(table, PLANS, 4, baseline="on", by="age").query("step == 1")
    assert list(found["n"]) == [7, 6, 6, 7, 4]
    assert found["age"].iloc[-1] == "(not measured)"


def test_a_confidence_interval_needs_refits(model, table):
    with pytest.raises(ctfast.InputError, match="refits=20"):
        model.average_effect(table, PLANS, 4, baseline="on", interval=0.9)


def trial(seed):
    """Half of the units are treated, which adds 1 to each outcome. Their histories are the same."""
    a = np.arange(UNITS) % 2
    y = a[:, None] + np.random.default_rng(seed).normal(size=(UNITS, len(OUTCOMES)))
    rows = (pd.DataFrame(t * y, columns=OUTCOMES).assign(u=range(UNITS), t=t, a=a) for t in (0, 1))
    return pd.concat(rows, ignore_index=True)


def test_a_trial_gives_the_difference_of_means_with_its_standard_error():
    """With noise of 1 and 32 units in each arm, the standard error is √(1/32 + 1/32) = 1/4."""
    table, plans = trial(0), {"on": {"a": 1}, "off": {"a": 0}}
    roles = {"unit": "u", "time": "t", "treatments": "a", "outcomes": OUTCOMES}
    options = {"epochs": 120, "batch_size": UNITS, "learning_rate": 0.02, "dropout": 0, "layers": 1}
    model = ctfast.fit(table, **roles, **options, refits=REFITS, validation=0, progress=False)

    def effect(model, end="", interval=None):
        found = model.average_effect(
            table, plans, 1, baseline="off", origins=[0], interval=interval
        )
        return found[[name + end for name in OUTCOMES]].to_numpy()[0]

    means = table.query("t == 1").groupby("a")[OUTCOMES].mean()
    estimate = effect(model)
    difference = means.loc[1] - means.loc[0]
    np.testing.assert_allclose(estimate, difference, atol=0.025)  # a tenth of a standard error

    # All units have the same effect, so reweighting them changes no refit's estimate.
    alone = (replace(model._fitted, networks=(x,)) for x in model._fitted.networks[1:])
    refits = [effect(ctfast.Model(x, "cpu", "cpu")) for x in alone]
    spread = np.std(refits, 0, ddof=1)
    for interval, quantile in STUDENT.items():
        reaches = (
            estimate - effect(model, "_low", interval),
            effect(model, "_high", interval) - estimate,
        )
        np.testing.assert_allclose(reaches, [quantile * spread] * 2, rtol=0.002)

    # Independent outcomes pool to 40 × 5 degrees of freedom, so chance moves this by 5 or 6%.
    assert np.sqrt(np.mean(spread**2)) == pytest.approx(1 / 4, rel=0.2)

    # Far in the tail, with the fewest refits. The tables give 8.610 at 4 degrees of freedom.
    fewer = ctfast.Model(replace(model._fitted, networks=model._fitted.networks[:6]), "cpu", "cpu")
    reach = effect(fewer, "_high", 0.999) - estimate
    np.testing.assert_allclose(reach, 8.610 * np.std(refits[:5], 0, ddof=1), rtol=0.002)


def test_subgroups_by_an_outcome_keep_their_labels(model, table):
    found = model.average_effect(table, PLANS, 4, baseline="on", by="bp")
    assert found["bp_at_origin"].str.contains(" to ").any()
    assert found["bp"].dtype == float
