"""The picture and the page of an estimate."""

import numpy as np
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
