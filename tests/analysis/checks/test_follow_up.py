"""Risks that allow for censoring, and the checks and pictures that stand on them."""

import numpy as np
import pandas as pd
import pytest
from tables import BOTH_PLANS, followed, followed_fit

from bench.accuracy.simulators.cohort import on_next_rows
from ctfast.analysis.checks.observed import EventTimes, ObservedOrigins
from ctfast.data.table.schema import Histories

# Of six: one is censored at once, one has event 0 at step 1, and one is censored after that step.
# At step 2 one has event 1, and at step 3 one has event 0 and one comes through.
SIX = EventTimes(np.array([0, 1, 1, 2, 3, 3]), np.array([-1, 0, -1, 1, 0, -1]), 2, np.ones(6))


def test_the_aalen_johansen_estimate_by_hand():
    second = 0.8 / 3
    want = [[0.2, 0], [0.2, second], [0.2 + second, second], [np.nan, np.nan]]
    np.testing.assert_allclose(SIX.risks(4), want)


def test_a_risk_stays_once_all_have_ended():
    ended = EventTimes(np.array([1, 2]), np.array([0, 0]), 1, np.ones(2))
    np.testing.assert_allclose(ended.risks(4)[:, 0], [0.5, 1, 1, 1])


def test_the_weights_give_that_estimate_too():
    weights = SIX.weights(3)
    assert weights[:, 1] == pytest.approx([0, 1.2, 0, 1.6, 1.6, 1.6])
    for kind in (0, 1):
        assert (weights * SIX.happened(kind, 3)).mean(0) == pytest.approx(SIX.risks(3)[:, kind])


def test_without_censoring_the_scores_are_the_plain_ones(of_events):
    table = followed(60, 1)
    table = table[table.groupby("id")["lost"].transform("sum") == 0]
    wide = table.pivot(index="id", columns="t").ffill(axis=1)
    plans = wide["a"].iloc[:, :3].stack().rename("a").reset_index()
    plans = plans.assign(plan="given", step=plans.pop("t") + 1)
    risks = of_events.predict(table, plans, 3, origins="first").query("step == 3")["event"]
    happened = wide["event"][2].to_numpy()
    scores = of_events.evaluate(table, 3, origins="first").set_index(["outcome", "step"])
    got = scores.loc["event", 3]
    assert got["n"] == len(happened)
    assert got["brier"] == pytest.approx(np.mean((risks - happened) ** 2), abs=1e-6)
    assert got["constant_brier"] == pytest.approx(happened.var())
    assert got["observed"] == pytest.approx(happened.mean())
    assert got["predicted"] == pytest.approx(risks.mean(), abs=1e-6)
    gaps = (risks - happened).groupby(pd.qcut(risks, 5), observed=True).transform("mean")
    assert got["calibration_error"] == pytest.approx(gaps.abs().mean(), abs=1e-6)


def test_a_number_keeps_its_scores_beside_events(of_events):
    scores = of_events.evaluate(
        followed(60, 1), 8, interval=0.5 if of_events._ensemble.draws else None
    )
    numbers, events = (scores[(scores["outcome"] == "y") == x] for x in (True, False))
    assert numbers["rmse"][:4].notna().all()
    assert numbers["brier"].isna().all()
    assert events["rmse"].isna().all()
    assert (events["brier"].notna() == (events["step"] <= 6)).all()


def test_the_natural_course_has_the_observed_risks(of_events):
    table = followed(60, 1)
    rows = table[table["lost"] == 0].groupby("t")[["event", "other"]]
    hazards = rows.mean()
    want = (hazards["event"] * (1 - hazards.sum(axis=1)).cumprod().shift(fill_value=1)).cumsum()
    course = of_events.natural_course(table, 9).query("variable == 'event'")
    assert list(course["observed"]) == pytest.approx(list(want))
    assert list(course["n"]) == list(rows.size())
    assert (np.diff(course["simulated"]) > 0).all()


def test_the_report_draws_each_plans_risks(of_events, tmp_path):
    of_events.report(followed(), tmp_path / "page.html", BOTH_PLANS, 3)
    page = (tmp_path / "page.html").read_text()
    for text in (
        "each event under each plan",
        "Brier score",
        "Observed and simulated",
        "within-row",
    ):
        assert text in page
    assert "are hazards" not in page


def test_an_origin_at_which_a_unit_ended_is_not_followed():
    table = on_next_rows(followed())
    model = followed_fit(table, treatment_timing="next-row", epochs=1)
    histories = Histories.whole(model._schema, model._schema.read(table))
    lengths = histories.encoded.lengths
    follow_up = ObservedOrigins(histories, np.arange(len(lengths)), lengths - 1).event_times()
    assert not follow_up.at_risk(2).any()
    assert np.isnan(follow_up.risks(2)).all()
