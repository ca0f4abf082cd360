"""Tests the kernels for drawn futures and for rollouts of means against their definitions."""

from dataclasses import replace
from functools import cache
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch
from devices import DEVICE, triton_backend
from tables import PLANS, clinic, followed, followed_fit, quick_fit

import ctfast
from bench.accuracy.simulators.feedback import ROLES, SYSTEMS
from ctfast.engine.backends.cpu import Cpu
from ctfast.engine.backends.reference import Reference

pytestmark = pytest.mark.filterwarnings("ignore:the plan", "ignore:.*already have")
COURSES = [list(x) for x in product((0, 1), repeat=3)]


class Asked(Exception):
    """Ends a prediction at the call that is wanted."""


def asked(model, call, history, plans, **options):
    """Gives the arguments that a prediction hands to a call of the backend interface."""
    kind = type(model._backend)
    with patch.object(kind, call, side_effect=Asked) as spy, pytest.raises(Asked):
        model.predict(history, plans, 4, **options)
    return spy.call_args.args


def on(backend, call, runner, question):
    """Makes that call, with the runner's weights on this backend."""
    return getattr(backend, call)(replace(runner, backend=backend), question)


def of_clinic(**sizes):
    """Has every kind of column, with scores among them, and rules."""
    table = clinic()
    table["hr"] = (table["hr"] / 3).round()
    table["pain"] = np.arange(len(table)) % 3
    table["score"] = table["bp"].round(-1)
    roles = {"outcomes": ["bp", "size", "score"], "covariates": ["hr", "rhythm", "pain"]}
    model = quick_fit(table, **roles, **sizes, method="g-computation", context=5)
    rule = "1 if bp < 70 and ward = west or step >= 3 else 0 if rhythm != af else natural"
    plans = PLANS | {"usual": "natural", "rule": PLANS["on"] | {"vent": rule}, "again": PLANS["on"]}
    return model, table[table["id"] < "004"], plans, {}


def of_linear_terms(**sizes):
    """Has linear terms, a continuous dose, and plans that begin alike."""
    table = SYSTEMS["dose"].table(400, 0, 5)
    model = quick_fit(table, **ROLES, static=None, **sizes, method="g-computation", epochs=1)
    assert model.settings["lines"]
    plans = {str(x): {"a": ["natural", *x]} for x in COURSES}
    return model, table[:15], plans, {}


def of_events(**sizes):
    """Has a logistic term, and draws that end."""
    model = followed_fit(followed(), **sizes, method="g-computation")
    plans = {"usual": "natural", "on": {"a": 1}, "later": {"a": [1, 1, 0, 0]}}
    return model, followed(3), plans, {"origins": "first"}


def without_covariates(**sizes):
    model = quick_fit(
        clinic(), covariates=None, static=None, **sizes, method="g-computation", epochs=1
    )
    return model, clinic()[:9], PLANS, {}


@cache
def simulation(case, draws):
    model, history, plans, options = case()
    runner, found = asked(model, "simulate", history, plans, draws=draws, **options)
    return runner, replace(found, traced=True)


@pytest.mark.parametrize(
    ("case", "draws"),
    [
        (of_clinic, 7),
        (of_linear_terms, 1),
        (of_linear_terms, 53),
        (of_events, 29),
        (without_covariates, 2),
    ],
)
def test_drawn_futures_equal_their_definition_on_any_threads(kernels, case, draws, set_threads):
    arguments = simulation(case, draws)
    set_threads(1)
    got = on(kernels, "simulate", *arguments)
    for ours, theirs in zip(got, on(Reference(), "simulate", *arguments), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    set_threads(5)
    np.testing.assert_equal(tuple(on(kernels, "simulate", *arguments)), tuple(got))


@pytest.mark.triton
@pytest.mark.parametrize("case", [of_clinic, of_linear_terms, of_events, without_covariates])
def test_futures_drawn_by_triton_equal_their_definition(case, nan_in_fresh_tensors):
    """Each backend reads the histories itself, since their caches differ."""
    model, history, plans, options = case(layers=1, heads=1)
    history = history[history.iloc[:, 0].isin(history.iloc[:, 0].unique()[:2])]
    found = []
    for name, backend, device in (
        ("triton", triton_backend().backend, DEVICE),
        ("reference", Reference(), "cpu"),
    ):
        other = ctfast.Model(model._fitted, name, device)
        runner, simulation = asked(other, "simulate", history, plans, draws=3, **options)
        found.append(on(backend, "simulate", runner, replace(simulation, traced=True)))
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_plans_that_begin_alike_roll_out_as_they_do_apart(kernels, paper, table, set_threads):
    plans = {str(x): PLANS["on"] | {"vent": [*x, x[0]]} for x in COURSES} | PLANS
    plans["again"] = PLANS["on"]
    arguments = asked(paper, "roll_out", table, plans, origins=[2, 5])
    set_threads(1)
    got = on(kernels, "roll_out", *arguments)
    np.testing.assert_allclose(got, on(Reference(), "roll_out", *arguments), rtol=1e-5, atol=1e-5)
    set_threads(5)
    np.testing.assert_equal(on(kernels, "roll_out", *arguments), got)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"keys": x.keys[1:]}, "keys must have the shape"),
        (lambda x: {"values": x.values[:, 1:].copy()}, "values must have the shape"),
        (lambda x: {"rules": ()}, "names a rule that there is not"),
        (lambda x: {"head": replace(x.head, weights=torch.zeros(3))}, "chain's weights must have"),
        (
            lambda x: {"head": simulation(of_events, 29)[-1].head, "rules": ()},
            "must give their stream",
        ),
    ],
)
def test_a_wrong_simulation_is_refused(change, message):
    runner, right = simulation(of_clinic, 7)
    with pytest.raises(ValueError, match=message):
        on(Cpu(), "simulate", runner, replace(right, **change(right)))
