"""A unit is the same however it is spelled, and may be named by several columns."""

import pandas as pd
import pytest
from tables import PANEL_PLANS, panel, panel_fit, same

import ctfast


@pytest.mark.parametrize(
    ("plain", "other"),
    [
        ("P ", "P\u00a0"),
        ("P ", "P  "),
        ("Zo\u00eb", "Zoe\u0308"),
        ("P", "\uff30"),
        ("P", "\ufeffP\u200b"),
        ("P-", "P\u2011"),
        ("P-", "P\u2212\ufe0f\x7f"),
    ],
)
def test_names_that_look_the_same_are_one(plain, other):
    clean = panel().assign(x=lambda rows: plain + rows["a"].astype(str))
    clean["id"] = plain + clean["id"].astype(str)
    mixed = clean.copy()
    for name in ("id", "x"):
        mixed[name] = mixed[name].mask(mixed["t"] > 3, mixed[name].str.replace(plain, other))
    same(*(panel_fit(rows).predict(rows, PANEL_PLANS, 2) for rows in (mixed, clean)))


def test_ids_that_look_different_stay_apart():
    table = panel(units=4).replace({"id": dict(enumerate(["102", "10\u00b2", "1", "\u2460"]))})
    assert len(panel_fit(table).predict(table, PANEL_PLANS, 1)) == 4


@pytest.fixture(scope="module")
def by_site():
    table = panel()
    table = table.assign(site=table["id"].map(lambda k: "ab"[k // 10]), id=table["id"] % 10)
    return table, panel_fit(table, unit=["site", "id"])


def test_several_columns_give_the_answers_of_one(by_site, tmp_path):
    table, model = by_site
    model.save(tmp_path / "model")
    got = ctfast.load(tmp_path / "model").predict(table[::-1], PANEL_PLANS, 2)
    assert list(got) == ["site", "id", "plan", "origin", "step", "t", "y"]
    assert got.loc[22, ["site", "id"]].tolist() == ["b", 1]
    same(got[["y"]], panel_fit(panel()).predict(panel(), PANEL_PLANS, 2)[["y"]])

    early = (table["t"] < 4) & (table["id"] > 3) & (table["site"] == "b")
    state = model.start(table[early])
    state.append(table[~early])
    same(state.predict(PANEL_PLANS, 2), got)


def test_several_columns_name_units_everywhere(by_site, tmp_path):
    table, model = by_site
    best = model.search(table, 2, minimise="y", best=1)
    same(model.predict(table, best, 2)[["site", "id", "y"]], best[["site", "id", "y"]])
    with pytest.raises(ctfast.InputError, match="lacks 'site'"):
        model.predict(table, best.drop(columns="site"), 2)
    with pytest.raises(ctfast.InputError, match=r"more than one row for unit \('a', 0\)"):
        model.predict(pd.concat([table, table[:1]]), PANEL_PLANS, 2)
    for units in (("b", 3), [("b", 3)]):
        assert model.plot(table, PANEL_PLANS, 2, units=units).axes[0].get_title() == "site b, id 3"
    model.report(table, tmp_path / "report.html", plans=PANEL_PLANS, horizon=2)


def test_one_of_several_columns_may_be_static_too(by_site):
    table, _ = by_site
    model = panel_fit(table, unit=["site", "id"], static="site")
    effects = model.average_effect(
        table, PANEL_PLANS | {"off": {"a": 0}}, 1, baseline="off", by="site"
    )
    assert list(effects["site"]) == ["a", "b"]


@pytest.mark.parametrize("name", ["x", "y"])
def test_a_plan_table_cannot_set_another_column_in_silence(by_site, name):
    table, model = by_site
    plans = pd.DataFrame({"plan": "p", "step": [1, 2], "a": 1, name: 5.0})
    with pytest.warns(UserWarning, match=f"has '{name}', which a plan cannot set"):
        model.predict(table, plans, 2)
