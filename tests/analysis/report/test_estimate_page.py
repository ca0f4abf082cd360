"""The picture and the page of an estimate."""

import re

import numpy as np
import pandas as pd
from tables import followed, panel, quick_estimate

from bench.accuracy.simulators import cohort


def test_the_picture_has_the_means_the_effects_and_the_support():
    result = quick_estimate(panel(units=60))
    means, effects, support = result.plot().axes
    for axes, want in (
        (means, result.means["estimate"][3:]),
        (support, result.support["effective"][3:]),
    ):
        np.testing.assert_allclose(axes.lines[1].get_ydata(), want)
    np.testing.assert_allclose(effects.lines[0].get_ydata(), result.effects["estimate"])
    band = effects.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == result.effects["high"].max()


def test_the_page_states_the_estimand_and_keeps_text_as_text(tmp_path):
    table = followed().assign(site=lambda x: x["id"] % 15, w=lambda x: 1 + x["id"] % 2)
    plans = {"<script>$x^$": {"a": 0}, "always": {"a": 1}}
    options = {"plans": plans, "cluster": "site", "weights": "w", "by": "v", "interval": 0.9}
    result = quick_estimate(table, **cohort.ROLES, **options)
    result.report(tmp_path / "page.html")
    page = " ".join((tmp_path / "page.html").read_text("utf-8").split())
    assert "<script" not in page
    for words in (
        "beside “&lt;script&gt;$x^$”",
        "over 3 steps, we estimated the cumulative risk of event and other (as competing events), "
        "and the mean of y among those still at risk, had every unit",
        "150 units, each from its first row, with survey weights, within subgroups of v",
        "90% confidence intervals come from the influence function, summed within 15 clusters",
        "its interval is not to be trusted",
        "E-value",
    ):
        assert words in page


def test_the_page_of_one_plan_has_no_effects(tmp_path):
    quick_estimate(panel(), plans={"usual": "natural"}).report(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "Means" in page
    assert "Effects" not in page


def tables_of(path):
    """Each table as rows of texts, by the last cell of its header."""
    found = re.findall('<div class="table">(.*?)</table>', path.read_text("utf-8"))
    rows = [
        [re.findall(r"<t[hd][^>]*>(.*?)</t", x) for x in table.split("<tr>")[1:]] for table in found
    ]
    return {x[0][-1]: pd.DataFrame(x[1:], columns=x[0]) for x in rows}


def test_the_page_has_what_a_reviewer_asks_for(tmp_path):
    rng = np.random.default_rng(1)
    table = panel(pd.date_range("2024-01-01", periods=2, freq="7D"), 2000)
    table["a"] = 1 * (rng.random(4000) < 1 / (1 + np.exp(-table["x"])))
    table["y"] = (table["a"] + table["x"] + table["y"]).mask(table["id"] % 10 == 0)
    table["rare"] = np.where(table["id"] % 2, 1e-5, 3e-5)
    options = {"treatment_timing": "within-row", "static": "rare", "horizon": 1}
    result = quick_estimate(table, **options)
    result.report(tmp_path / "page.html")
    page = " ".join((tmp_path / "page.html").read_text("utf-8").split())
    found = result.effects.iloc[0]
    assert re.search(
        "</h1> <p class=.finding.>After 7 days, the mean of y under “always” is [0-9.]+, against "
        rf"\S+ under “never”: a difference of "
        rf"{found['estimate']:.2f} .95% confidence interval {found['low']:.2f}",
        page,
    )
    assert "missing at random" in page
    assert "the whole course of treatment" in page

    tables = tables_of(tmp_path / "page.html")
    first = table[::2].groupby("a")["y"]
    arms = (
        tables["missing at the last step: y"].iloc[:, 1:].replace(",", "", regex=True).astype(int)
    )
    assert arms["units"].tolist() == first.size().tolist()
    assert arms.iloc[:, -1].tolist() == (first.size() - first.count()).tolist()
    np.testing.assert_allclose(tables["crude"]["crude"].astype(float), first.mean(), atol=0.01)
    assert tables["crude"]["time (days)"].tolist() == ["7", "7"]
    balance = tables["after weighting"].set_index("column").drop(columns="plan").astype(float)
    assert (balance.loc["x", "before weighting"].abs() > 0.3).all()
    assert (balance.loc["x", "after weighting"].abs() < 0.1).all()
    np.testing.assert_allclose(balance.loc["rare", "mean"], 2e-5, rtol=0.05)
    assert tables["its strength"]["left out"].tolist() == ["x", "rare"]


def test_one_step_is_drawn_as_points_side_by_side():
    means, _, _ = quick_estimate(panel(units=60), horizon=1).plot().axes
    assert [(x.get_linestyle(), *x.get_xdata()) for x in means.lines] == [("None", 0), ("None", 1)]
