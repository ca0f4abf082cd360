"""`ctfast.estimate`: its numbers, beside ones that can be worked out without it."""

from unittest.mock import Mock, patch

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import t as student
from tables import BOTH_PLANS, followed, panel, quick_estimate, same

import ctfast
from bench.accuracy.estimates import blinded
from bench.accuracy.simulators import cohort, feedback, hidden
from ctfast import InputError
from ctfast.engine.rollout import Ensemble
from ctfast.engine.train.epochs import Run
from ctfast.engine.train.job import Job

NATURAL = {"usual": "natural"}
OF_COHORT = cohort.ROLES | {"outcomes": None}


def fair(units=2000, strength=0.0):
    return hidden.table(units, 0, strength).rename(columns={"unit": "id", "time": "t"})


def near(frame, truth, widest):
    """Within three standard errors, which are small enough to tell."""
    assert (np.abs(frame["estimate"] - np.asarray(truth)) < 3 * frame["se"]).all(), frame
    assert (frame["se"] < widest).all(), frame


@pytest.fixture(scope="module")
def result():
    return quick_estimate(fair(), plans=BOTH_PLANS | {"rule": {"a": "1 if x > 0 else 0"}})


def test_the_frames_have_their_columns_and_the_truth(result):
    numbers = ["step", "estimate", "se", "low", "high", "plug_in", "ipw"]
    assert list(result.means) == ["plan", "outcome", *numbers]
    assert list(result.effects) == ["plan", "outcome", "scale", *numbers]
    always = result.effects.query("plan == 'always'")
    near(always, hidden.effects(3), 0.2)
    np.testing.assert_allclose(always["plug_in"], hidden.effects(3), atol=0.1)
    np.testing.assert_allclose(always["ipw"], hidden.effects(3), atol=0.6)
    near(result.effects.query("plan == 'rule' and step == 1"), [0.5], 0.05)
    assert "beside 'never', with 95% intervals" in repr(result)


def test_support_counts_the_followers(result):
    given = fair().pivot(index="id", columns="t", values="a").to_numpy()[:, :3]
    support = result.support.query("plan == 'always'")
    assert support["followers"].tolist() == given.cumprod(1).sum(0).tolist()
    assert (support["effective"] < support["followers"]).all()
    # At first the chance is expit(x), and the mean of its inverse is 1 + √e.
    assert support["effective"].iloc[0] == pytest.approx(2000 / (1 + np.exp(0.5)), rel=0.15)


@pytest.mark.parametrize("clustered", [False, True])
def test_the_natural_course_of_whole_records_is_their_mean(clustered):
    table = panel(units=60).assign(w=lambda x: 1 + x["id"] % 4, site=lambda x: x["id"] // 3)
    options = {"weights": "w", "cluster": "site"} if clustered else {}
    means = quick_estimate(table, plans=NATURAL, origins=[2], interval=0.8, **options).means
    y = table.pivot(index="id", columns="t", values="y").to_numpy()[:, 3:6]
    weights = 1 + clustered * (np.arange(60) % 4)
    want = np.average(y, 0, weights)
    sums = ((y - want) * weights[:, None] / weights.sum()).reshape(-1, 1 + 2 * clustered, 3).sum(1)
    error = sums.std(0, ddof=1) * len(sums) ** 0.5
    high = want + student.ppf(0.9, len(sums) - 1) * error
    got = means[["estimate", "ipw", "se", "high"]].T
    np.testing.assert_allclose(got, [want, want, error, high], atol=1e-5)


def test_so_are_its_risks_and_its_means_among_survivors_in_each_subgroup():
    table = cohort.UNCENSORED.table(400, 0).assign(y=lambda x: x["x"], v=lambda x: 1 * (x["v"] > 0))
    found = quick_estimate(table, **cohort.ROLES, plans=NATURAL, by="v").means
    for group, rows in table[table["t"] < 3].groupby("v"):
        own = found[found["v"] == str(group)].set_index("outcome")["estimate"]
        risks = rows.groupby("t")["event"].sum().cumsum() / rows["id"].nunique()
        np.testing.assert_allclose(own["event"], risks, atol=1e-5)
        survivors = rows[rows["event"] + rows["other"] == 0].groupby("t")["y"].mean()
        np.testing.assert_allclose(own["y"], survivors, atol=1e-5)


@pytest.mark.parametrize("timing", ["within-row", "next-row"])
def test_risks_under_censoring(timing):
    simulator = cohort.Cohort(lost=(-2, 1, -0.5, 0), event=(-2, 0.9, 0.3, 0.4), periods=4)
    table = simulator.table(4000, 1)
    table = table if timing == "within-row" else cohort.on_next_rows(table)
    result = quick_estimate(table, **OF_COHORT | {"treatment_timing": timing}, horizon=4)
    never, always = (simulator.risks(lambda x, a=a: a, 100_000)["event"] for a in (0, 1))
    near(result.means.query("outcome == 'event'"), [*never, *always], 0.04)
    effects = result.effects.query("outcome == 'event'")
    near(effects, [*(always - never), *(always / never)], 0.2)
    ratios = effects.query("scale == 'ratio'")
    np.testing.assert_allclose(ratios["low"] * ratios["high"], ratios["estimate"] ** 2)


@pytest.mark.parametrize("timing", ["next-row", "same-row"])
def test_leaving_and_unmeasured_outcomes_that_depend_on_the_history(timing):
    table = fair(4000)
    want = table.groupby("t")["y"].mean()[1:4]
    rng = np.random.default_rng(1)
    leaves = rng.random(len(table)) < expit(table["x"] - 1.5)
    table = table[pd.Series(leaves).groupby(table["id"]).cumsum() - leaves == 0].copy()
    table["a"] = table["a"].mask(~table["id"].duplicated(keep="last"))
    missed = rng.random(len(table)) < expit(table["x"].shift() - 1)
    table["y"] = table["y"].mask(missed & (table["t"] == 3))
    if timing == "same-row":
        table["a"] = table["a"].shift()
    found = quick_estimate(table, plans=NATURAL, treatment_timing=timing).means
    assert (want - table.groupby("t")["y"].mean()[1:4] > [0.1, 0.4, 0.8]).all()
    near(found, want, 0.1)


def test_an_outcome_measured_only_at_the_end():
    table = fair()
    table["y"] = table["y"].where(table["t"].isin([0, 3]))
    effects = quick_estimate(table).effects
    assert effects[["estimate", "se", "plug_in", "ipw"]][:2].isna().all(axis=None)
    near(effects[2:], hidden.effects(3)[2:], 0.2)


def dosed():
    """The dose adds to the outcome, and so does a second treatment, which follows the dose."""
    table = panel(range(3), 5000)
    rng = np.random.default_rng(1)
    table["dose"] = 5 + table["x"] + rng.normal(size=len(table))
    table["a"] = 1 * (rng.random(len(table)) < expit((table["dose"] - 5) / 2))
    gain = table["dose"] + table["a"] + table["x"] + rng.normal(size=len(table))
    return table.assign(y=gain.groupby(table["id"]).cumsum() - gain)


def test_shifts_and_several_treatments():
    plans = {
        "off": {"a": 0, "dose": "natural"},
        "more": {"a": 0, "dose": "dose + 0.4"},
        "less": {"a": 1, "dose": ["dose * 0.9", "natural"]},
        "partly": {"a": "0 if x < 0 else natural", "dose": "natural"},
    }
    table = dosed()
    effects = quick_estimate(table, treatments=["a", "dose"], plans=plans, horizon=2).effects
    kept = (table["a"] * (table["x"] >= 0)).mean()
    truth = [0.4, 0.8, 0.5, 1.5, kept, 2 * kept]
    near(effects, truth, np.array(truth) / 5)
    np.testing.assert_allclose(effects["ipw"], truth, atol=0.4)


def test_either_side_may_be_blind():
    found = pd.DataFrame([blinded("fair overlap", seed, False) for seed in range(6)])
    bias = {x: np.mean(list(found[x]), 0)[1] - hidden.effects(2)[1] for x in found}
    assert max(abs(bias["outcomes"]), abs(bias["weights"])) < 0.25 < 1 < bias["both"]


def test_no_network_trains_on_its_own_fold_and_a_cluster_lies_in_one(monkeypatch):
    trained_on = []
    begin = Job.begin

    def noting(job, **options):
        trained_on.append(set(job.training.windows.unit))
        return begin(job, **options)

    monkeypatch.setattr(Job, "begin", noting)
    table = panel(units=36).assign(site=lambda x: "site " + (x["id"] % 12).astype(str))
    folds = quick_estimate(table, folds=3, cluster="site")._study.sample.folds
    assert sorted(map(sorted, trained_on)) == sorted(
        list(np.flatnonzero(folds != k)) for k in range(3)
    )
    assert (folds.reshape(3, 12) == folds[:12]).all()


def test_the_order_of_rows_and_the_outcomes_unit_change_nothing():
    table = panel(units=40)
    want = quick_estimate(table).effects
    got = quick_estimate(table.sample(frac=1, random_state=0).eval("y = 1024 * y")).effects
    numbers = list(want)[4:]
    same(got[numbers] / 1024, want[numbers])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"treatments": "dose", "plans": {"p": {"dose": 5}}}, "use a shift.*or cut the dose into"),
        ({"horizon": 3}, "no unit is followed for more than 2 steps"),
        ({"origins": "last"}, "no unit has a row after these origins"),
        ({"baseline": "usual"}, "not among the plans"),
        ({"by": "id"}, "by must name one of"),
        ({"folds": 1}, "folds must be a whole number from 2"),
        ({"interval": 95}, "interval must be"),
        ({"layers": 0}, "layers must be"),
        ({"plans": pd.DataFrame({"plan": "p", "id": 0, "step": [1, 2], "a": 1})}, "same for all"),
    ],
)
def test_a_question_without_an_answer_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        quick_estimate(dosed()[:90], **{"horizon": 2} | options)


def test_an_undeclared_event_is_refused():
    with pytest.raises(InputError, match="name it in events"):
        quick_estimate(followed(), outcomes="event", treatment_timing="within-row")


def test_too_few_followers_and_unknown_doses_bring_warnings(capsys):
    options = {"unit": "id", "time": "t", "outcomes": "y", "horizon": 2, "epochs": 1}
    with pytest.warns(
        UserWarning, match="'on': at step 2 its followers number 1.*not to be trusted"
    ):
        ctfast.estimate(panel(units=56), treatments="a", plans={"on": {"a": 1}}, **options)
    assert "5/5" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="doses of 'dose' to ones that were never given"):
        quick_estimate(
            dosed()[:90], treatments="dose", plans={"p": {"dose": "dose + 5"}}, horizon=1
        )


def test_a_step_unlike_the_others_is_not_pooled_with_them():
    table = panel(range(20), 600)
    chance = np.where(table["t"] == 10, 0.5, 0.1)
    table["a"] = 1 * (np.random.default_rng(1).random(len(table)) < chance)
    table["y"] = table["a"].shift(fill_value=0) + 2 * (table["t"] == 11) + table["x"]
    near(quick_estimate(table, origins=[10], horizon=1).effects, [1], 0.15)


def test_a_growing_outcome_keeps_its_precision_beside_later_rows():
    table = panel(range(25), 500)
    growth = 0.5 - 0.3 * table["a"] + 0.1 * table["x"]
    table["y"] = np.exp(growth.groupby(table["id"]).cumsum() - growth)
    truth = np.exp(np.outer([0.505, 0.205], [1, 2, 3])).ravel()
    near(quick_estimate(table).means, truth, truth / 20)


def test_units_that_never_follow_a_plan_bring_a_warning():
    table = panel(range(2), 1500)
    table["a"] *= table["x"] > 0
    roles = {"unit": "id", "time": "t", "treatments": "a", "outcomes": "y", "covariates": "x"}
    with pytest.warns(UserWarning, match="stand for [45].% of the population"):
        ctfast.estimate(table, **roles, plans={"on": {"a": 1}}, horizon=1, epochs=1, folds=2)


def test_no_case_among_the_followers_leaves_room_for_some():
    table = followed(400).query("t > 0 or event == 0")
    result = quick_estimate(table, **OF_COHORT, plans={"never": {"a": 0}})
    first = result.means.query("outcome == 'event' and step == 1").iloc[0]
    assert first["low"] == 0
    assert 3 < first["high"] * result.support["effective"][0] < 6


def test_a_shift_does_not_pile_doses_on_a_bound_that_no_one_has():
    table = panel(range(2), 2000)
    table["a"] = np.random.default_rng(1).random(len(table))
    table["y"] = table["a"].shift(fill_value=0) + table["x"] / 10
    plans = NATURAL | {"more": {"a": "a + 0.4"}}
    near(quick_estimate(table, plans=plans, horizon=1, valid={"a": (0, 1)}).effects, [0.24], 0.02)


def test_one_long_unit_adds_no_origins_to_the_others():
    table = pd.concat([panel(range(4), 60), panel(range(30), 1).assign(id=99)])
    support = quick_estimate(table, plans=NATURAL, origins="all", horizon=2).support
    assert support["followers"].tolist() == [2 * 61] * 2
    assert support["effective"].max().round(6) <= 61


@pytest.mark.filterwarnings("ignore:the records say too little")
@pytest.mark.parametrize(
    ("system", "epochs", "trained"),
    [("linear", None, 1), ("non-linear", None, 3), ("linear", 1, 3)],
)
def test_later_folds_train_only_if_the_first_network_adds_something(system, epochs, trained):
    options = {"plans": feedback.PLANS, "horizon": 2, "folds": 3, "progress": False}
    table = feedback.SYSTEMS[system].table(600, 0)
    with patch.object(Run, "finish", autospec=True, side_effect=Run.finish) as finish:
        ctfast.estimate(table, **feedback.ROLES, **options, epochs=epochs)
    assert finish.call_count == trained


def test_each_fold_is_answered_by_the_network_that_left_it_out(monkeypatch):
    """The folds differ in size, so their networks are not trained in their order."""
    monkeypatch.setattr(Run, "trained", lambda run: set(run.training.windows.unit))
    found = []

    def noting(method, networks, *rest):
        found.extend(networks)
        return Mock(chunks=lambda *_: [])

    monkeypatch.setattr(Ensemble, "of", noting)
    table = panel(units=36).assign(
        site=lambda x: "site " + np.digitize(x["id"], [4, 24]).astype(str)
    )
    folds = quick_estimate(table, folds=3, cluster="site")._study.sample.folds
    assert np.bincount(folds).argmax() > 0
    assert found == [set(np.flatnonzero(folds != k)) for k in range(3)]
