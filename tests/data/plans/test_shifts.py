"""Tests plans that change the dose really given."""

import numpy as np
import pytest
from tables import PLANS

from ctfast import InputError
from ctfast.data.plans.rules import read_rule


def read(model, text, treatment=2):
    schema = model._schema
    return read_rule(text, schema.treatments[treatment], schema, "in a plan")


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("dose + 10", [10, 11, 14]),
        (" Dose-2 ", [0, 0, 2]),
        ("dose \u2212 2", [0, 0, 2]),
        ("dose * 0.8", [0, 0.8, 3.2]),
        (".5×dose", [0, 0.5, 2]),
        ("dose / 4", [0, 0.25, 1]),
        ("1e1 + dose", [10, 11, 14]),
    ],
)
def test_a_shift_is_read(model, text, want):
    for whole in (text, f"{text} if hr > 80 else natural"):
        factor, added, bounds = read(model, whole).branches[0]
        np.testing.assert_allclose((factor * np.array([0, 1, 4]) + added).clip(*bounds), want)


@pytest.mark.parametrize("last", ["previous dose", "Previous  DOSE"])
def test_previous_is_the_bare_name(model, last):
    bare = read(model, "1 if dose > 1 else 0")
    assert read(model, f"1 if {last} > 1 else natural").conditions == bare.conditions


@pytest.mark.parametrize("branch", ["natural", "dose + 1"])
def test_the_bare_name_beside_the_natural_dose_is_refused(model, branch):
    with pytest.raises(InputError, match=r"'natural' for what would be given now.*'previous dose'"):
        read(model, f"1 if hr > 0 and dose > 1 else {branch}")
    assert read(model, "1 if vent = 1 else natural", treatment=0).reads("vent")


@pytest.mark.parametrize(
    "text", ["dose + hr", "dose ** 2", "dose / 0", "dose * -1", "1 - dose", "dose + exit(1)"]
)
def test_anything_else_is_refused(model, text):
    with pytest.raises(InputError, match="must add one number"):
        read(model, text)


def test_levels_cannot_be_shifted(model):
    with pytest.raises(InputError, match="needs a dose"):
        read(model, "vent + 1", treatment=0)


@pytest.mark.filterwarnings("ignore:the plan")
@pytest.mark.parametrize("text", ["dose + 1", "2 if natural > 2 else natural"])
def test_no_model_answers_a_shift_or_a_cap(either, table, text):
    plans = {"more": PLANS["on"] | {"dose": text}}
    for ask in (lambda *x: either.predict(table, *x), either.start(table).predict):
        with pytest.raises(InputError, match=r"use ctfast\.estimate"):
            ask(plans, 2)
