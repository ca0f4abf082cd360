"""The diagnosis, the report and the plot."""

import base64
import io
from xml.etree import ElementTree

import numpy as np
import pytest
from tables import BOTH_PLANS, PLANS, clinic, panel_fit, quick_fit, same

import ctfast
from bench.accuracy.simulators.feedback import SYSTEMS
from bench.accuracy.simulators.trial import Trial

BeautifulSoup = pytest.importorskip("bs4").BeautifulSoup


def test_what_was_read_is_counted(table):
    model = quick_fit(table, valid={"bp": (65, None)})
    found = model.diagnose(table, 2)
    lengths = table.groupby("id").size()
    assert list(found.size.iloc[0])[:3] == [30, len(table), len(table)]
    columns = found.columns.set_index("column")
    assert columns.loc["bp", "set_aside"] == (table["bp"] < 65).sum() > 0
    assert columns.loc["hr", "missing"] == pytest.approx(table["hr"].isna().mean())
    assert columns.loc["drug", "values"] == "high, low, none"

    ends = table.groupby("id")["hour"].transform("max")
    early = (ends < ends.max()) & (table["id"].map(lengths) < lengths.max())
    want = table[early & (table["hour"] == ends - 1)].groupby("vent").size()
    assert list(found.leaving.query("treatment == 'vent'")["left_early"]) == list(want)


def test_errors_are_those_of_the_held_out_units(model, table):
    held_out = table["id"].isin(table["id"].unique()[model._fitted.held_out.kept == 0])
    found = model.diagnose(table, 3)
    assert found.is_training_table
    same(found.errors, model.evaluate(table[held_out], 3))
    assert not model.diagnose(clinic(seed=1), 3).is_training_table


def test_overlap_balance_and_feedback_are_those_of_the_simulator(feedback):
    table = SYSTEMS["linear"].table(1500, 3, 6)
    found = feedback[0].diagnose(table, 2)
    chance = 1 / (1 + np.exp(-2 * table.query("time < 5")["x"]))
    treated = found.overlap.set_index("value").loc["1", ["p05", "median", "p95"]]
    assert list(treated) == pytest.approx(list(chance.quantile([0.05, 0.5, 0.95])), abs=0.03)
    best = np.maximum(chance, 1 - chance).mean()
    accuracy = list(found.balance["accuracy"])
    assert accuracy == pytest.approx([1 - chance.mean(), best, best], abs=0.02)
    assert found.feedback.iloc[0, 1:].all()
    assert set(found.natural_course["variable"]) == {"y", "a", "x"}


@pytest.mark.parametrize("method", ["paper", "g-computation"])
def test_a_report_is_self_contained_and_users_text_stays_text(table, tmp_path, method):
    name = "<script>alert(1)</script>"
    level = '"><img src=x>'
    plan = r"_$\oops{$</svg>"
    table = table.rename(columns={"bp": name}).replace({"east": level})
    model = quick_fit(table, outcomes=[name, "size"], method=method, refits=5, epochs=1)
    model.report(
        table, tmp_path / "r.html", {plan: PLANS["wean"], "on": PLANS["on"]}, 4, baseline="on"
    )
    page = BeautifulSoup((tmp_path / "r.html").read_text("utf-8"), "html.parser")
    assert not page.select("script, link, iframe, [href]")
    assert all(text in page.get_text() for text in (name, level, plan, "size_low", "Consistency"))
    labels = set()
    for image in page.select("img"):
        kind, data = image["src"].split(",")
        assert kind == "data:image/svg+xml;base64"
        labels |= set(ElementTree.fromstring(base64.b64decode(data)).itertext())
    assert {name, plan} <= labels
    assert ("The natural course" in page.get_text()) == (method == "g-computation")
    assert not BeautifulSoup(model._repr_html_(), "html.parser").select("script")


def test_a_plot_shows_the_predictions(either, table):
    plans = {r"$\oops{$": PLANS["on"]}
    figure = either.plot(table, plans, 4, units=["000"], origin=5, interval=0.5)
    want = either.predict(table[table["id"] == "000"], plans, 4, origins=[5], interval=0.5)
    np.testing.assert_allclose(figure.axes[0].lines[1].get_ydata()[1:], want["bp"], rtol=1e-5)
    figure.savefig(io.BytesIO())
    with pytest.raises(ctfast.InputError, match="the unit 'nobody'"):
        either.plot(table, PLANS, 4, units="nobody")


def test_an_interval_of_one_step_is_drawn(model, table):
    axes = model.plot(table, {"on": PLANS["on"]}, 1, units="000", interval=0.5).axes[0]
    want = model.predict(table, {"on": PLANS["on"]}, 1, interval=0.5).loc[0, ["bp_low", "bp_high"]]
    assert list(axes.collections[0].get_segments()[0][:, 1]) == pytest.approx(list(want))


def test_plans_in_place_of_the_path_are_named(model, table):
    with pytest.raises(ctfast.InputError, match="path must name a file"):
        model.report(table, PLANS, 4)


def test_no_letter_of_a_plot_is_a_box(model, table):
    """Matplotlib warns of each box that it draws. Its STIX fonts have the second id's letter."""
    table = table.replace({"id": {"000": "患者", "001": "\u2a00\U0001d4d0"}})
    figure = model.plot(table, PLANS, 4, units=["患者", "\u2a00\U0001d4d0"])
    figure.savefig(io.BytesIO())
    titles = {axes.get_title() for axes in figure.axes}
    assert titles & {"id 患者", "id [U+60A3][U+8005]"}
    assert "id \u2a00\U0001d4d0" in titles


@pytest.mark.filterwarnings("ignore:the model has learned little")
@pytest.mark.parametrize(("treated", "redrawn"), [(0.5, 0), (0.05, 0), (0.03, 1)])
def test_a_trial_has_no_poor_overlap_and_no_effect_drawn_bare(tmp_path, treated, redrawn):
    trial = Trial(1500, treated, redrawn, (0.05, 0.05), (0.05, 0.05), 0.5, 8, 5, spells=False)
    table = trial.table(0)
    roles = {"time": "start", "outcomes": None, "events": "event", "covariates": None}
    model = panel_fit(table, **roles, static="x", treatment_timing="within-row")
    model.report(table, tmp_path / "page.html", BOTH_PLANS, 1 if redrawn else 8)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "No sign of poor overlap" in page
    assert "leaves the support" not in page
    assert "They have no confidence intervals" in page
    assert "The average effect of each plan" not in page
