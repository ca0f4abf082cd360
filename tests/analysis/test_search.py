"""Plan search, against brute force through `predict`."""

import warnings
from itertools import product

import numpy as np
import pandas as pd
import pytest
from tables import clinic, quick_fit, same

import ctfast

CHOICES = {"vent": [0, 1], "drug": ["none", "high"], "dose": [2.5]}
STEP = list(product(*CHOICES.values()))
EVERY = {
    k: dict(zip(CHOICES, map(list, zip(*steps, strict=True)), strict=True))
    for k, steps in enumerate(product(STEP, repeat=3))
}
COST = pd.Series({k: sum(x["vent"]) + 2 * x["drug"].count("high") for k, x in EVERY.items()})
COSTS = {"vent": 1, "drug": {"high": 2}}
GOALS = {
    "minimise": ({"minimise": "bp"}, lambda bp, cost: bp[..., -1]),
    "maximise the mean": ({"maximise": "bp", "over": "mean"}, lambda bp, cost: -bp.mean(-1)),
    "range with costs": (
        {"within": {"bp": (69, 71)}, "costs": {"vent": 0.01, "drug": {"high": 0.02}}},
        lambda bp, cost: np.maximum(abs(bp - 70) - 1, 0).mean(-1) + cost / 100,
    ),
    "budget": (
        {"minimise": "bp", "costs": COSTS, "budget": 3},
        lambda bp, cost: np.where(cost <= 3, bp[..., -1], np.inf),
    ),
}


@pytest.mark.parametrize("goal", GOALS)
def test_an_exhaustive_search_equals_brute_force(either, goal):
    (options, score), table = GOALS[goal], clinic(6)
    draws = {"draws": 3} if either.settings["method"] == "g-computation" else {}
    found = either.search(table, 3, choices=CHOICES, supported=False, **options, **draws)
    bp = either.predict(table, EVERY, 3, **draws)["bp"].to_numpy().reshape(6, len(EVERY), 3)
    want = np.sort(score(bp, COST.to_numpy()))[:, :3] * (-1 if "maximise" in options else 1)
    np.testing.assert_allclose(found["score"][::3], want.ravel(), atol=1e-4)
    assert found["exhaustive"].all()
    same(either.predict(table, found, 3, **draws), found.iloc[:, [0, 1, 2, 3, 4, 8, 9]])


def test_a_narrow_beam_says_so_and_keeps_to_the_budget(model, table):
    options = {"minimise": "bp", "choices": CHOICES, "costs": COSTS, "budget": 4, "best": 1}
    narrow, full = (model.search(table, 5, beam=beam, **options) for beam in (6, 1000))
    assert (narrow["exhaustive"].any(), full["exhaustive"].all()) == (False, True)
    spent = (narrow["vent"] + 2 * (narrow["drug"] == "high")).groupby(narrow["id"]).transform("sum")
    assert (spent == narrow["cost"]).all()
    assert spent.max() <= 4
    assert (narrow["score"] >= full["score"] - 1e-4).all()
    free = model.search(table, 5, **options | {"budget": 0})["score"]
    assert ((free - narrow["score"]) >= 0.95 * (free - full["score"])).all()


def test_plans_outside_the_support_are_warned_of_and_left_out():
    """The east ward is never ventilated."""
    table = clinic(500).assign(vent=lambda t: t["vent"] * (t["ward"] == "west"))
    model = quick_fit(table, treatments="vent", covariates=None, epochs=16, layers=1)
    east, west = (table[table["ward"] == ward][:50] for ward in ("east", "west"))
    with pytest.warns(UserWarning, match="'on' leaves the support.*100% of the histories.*'vent'"):
        model.predict(east, {"on": {"vent": 1}}, 2)
    model.predict(west, {"on": {"vent": 1}}, 2)
    given = [
        model.search(rows, 1, maximise="bp", best=1, supported=supported)["vent"].mean()
        for rows, supported in ((east, True), (east, False), (west, True))
    ]
    assert given == [0, 1, 1]


def test_a_dose_never_given_is_warned_of(model, table):
    plans = {"much": {"vent": 1, "drug": "low", "dose": 40}}
    for ask in (
        lambda: model.predict(table, plans, 2),
        lambda: model.start(table).predict(plans, 2),
    ):
        with pytest.warns(UserWarning, match=r"'dose' 40, and training had 0, 0\.5"):
            ask()


@pytest.mark.filterwarnings("ignore:a horizon of")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minimise": None}, "just one of"),
        ({"minimise": "hr"}, "the outcome must be one of"),
        ({"choices": {"dose": [40]}}, "training never had"),
        ({"choices": {"dosis": [1]}}, "a treatment in choices"),
        ({"choices": {"vent": [1]}, "costs": {"vent": 1}, "budget": 1}, "no plan is within"),
        ({"choices": {"dose": np.linspace(1, 2, 5000)}}, "the limit is 4,096"),
        ({"costs": {"drug": {"low": 1}}}, "costs has none for 'drug' = high"),
        ({"costs": {"vent": -1}}, "a cost must be"),
        ({"beam": 10**6, "horizon": 1000}, "would pass the limit"),
    ],
)
def test_a_bad_search_names_its_cause(model, table, options, message):
    with pytest.raises(ctfast.InputError, match=message):
        model.search(table, **{"horizon": 3, "minimise": "bp"} | options)


def test_levels_come_back_as_the_table_spells_them(table):
    table = table.replace({"none": "No", "low": "Low", "high": "High", "east": "East"})
    model = quick_fit(table, treatments="drug")
    assert set(model.search(table, 1, minimise="bp")["drug"]) == {"No", "Low", "High"}
    plans = {name: {"drug": name} for name in ("No", "Low")}
    groups = model.average_effect(table, plans, 1, baseline="No", by="ward")["ward"]
    assert list(groups) == ["East", "west"]


def test_a_long_search_has_the_outcomes_and_scores_of_its_plans(either, table):
    options = {"draws": 3} if either._ensemble.draws else {}
    history = table[table["id"] < "002"]
    best = either.search(
        history, 18, minimise="bp", over="mean", beam=5, supported=False, **options
    )
    with warnings.catch_warnings(action="ignore"):  # of the support
        want = either.predict(history, best, 18, **options)
    np.testing.assert_allclose(best["bp"], want["bp"], rtol=1e-4)
    np.testing.assert_allclose(best["score"], best.groupby(["id", "plan"])["bp"].transform("mean"))
