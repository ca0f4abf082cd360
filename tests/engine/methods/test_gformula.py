"""Tests G-computation: its draws, its effects under feedback, and rules as plans."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from devices import DEVICE, triton_backend
from tables import PLANS, clinic, quick_fit, same

import ctfast
from bench.accuracy.simulators import feedback as systems
from ctfast.base.hashing import absorb
from ctfast.data.plans.rules import read_rule
from ctfast.engine import prefill
from ctfast.engine.backends.definitions import survivors
from ctfast.engine.nn.encodings import cell_of, on_grid
from ctfast.engine.nn.joint import Chain, Draw, Examples, Link
from ctfast.engine.nn.regimes import Comparison, TextRule

LINEAR = systems.SYSTEMS["linear"]
ALWAYS = {"always": {"a": 1}}
# In that system, a unit with an extreme covariate almost always gets the same treatment.
at_the_edge = pytest.mark.filterwarnings("ignore:the plan .* leaves the support")


def last(history):
    return history.groupby("unit").tail(1)


def test_draws_follow_the_likelihood_that_is_trained():
    """The chain has a class, then a number that depends on it and may be absent."""
    chain, count = Chain(2, (Link(3, 3, False), Link(1, 0, True))), 200_000
    flat, context = 3 * chain.initial(torch.Generator().manual_seed(0)), torch.tensor([[0.2, -0.1]])
    keys = absorb(torch.arange(count), 0)
    draw = Draw(chain, flat, context.expand(count, -1), keys)
    classes = draw.sample(torch.zeros(count))[0].numpy()
    draw.settle(torch.eye(3)[classes])
    numbers, present = (x.numpy() for x in draw.sample(torch.full((count,), 0.5)))

    grid = torch.cat([torch.tensor([torch.nan]), torch.linspace(-40, 40, 16_001)])
    for code in range(3):
        inputs = torch.eye(4)[:, [code]].expand(-1, len(grid))
        values = torch.stack([torch.full_like(grid, code), grid])
        anchors = torch.full_like(values, 0.5)
        seen = context.T.expand(-1, len(grid))
        losses, _ = chain.losses(
            flat, Examples(seen.T, inputs.T, values.T, anchors.T, values[:0].T)
        )
        chances, mine = (-losses.sum(0)).exp().numpy(), classes == code
        assert np.mean(mine & ~present) == pytest.approx(chances[0], abs=0.004)
        for bound in (-1, 1, 2, 39):
            want = 0.005 * chances[grid <= bound].sum()
            assert np.mean(mine & present & (numbers <= bound)) == pytest.approx(want, abs=0.004)


@pytest.mark.parametrize(("values", "tick"), [((-1.0, 0.0, 0.5, 4.0), 0), ((), 1500)])
def test_rounded_draws_follow_the_likelihood_that_is_trained(values, tick):
    chain, count = Chain(2, (Link(1, 0, False, rounded=True),)), 200_000
    flat, context = 3 * chain.initial(torch.Generator().manual_seed(0)), torch.tensor([[0.2, -0.1]])
    keys = absorb(torch.arange(count), 0)
    draw = Draw(chain, flat, context.expand(count, -1), keys)
    drawn = on_grid(draw.sample(torch.zeros(count))[0].double().numpy(), values, tick)

    grid = np.array(values or [*1.5 * np.arange(-30, 30), 1.5e9])
    bottoms, tops = (torch.tensor(end[None]).float() for end in cell_of(grid, values, tick))
    seen, nothing = context.T.expand(-1, len(grid)), torch.zeros_like(tops)
    examples = Examples(seen.T, nothing.T, bottoms.T, nothing.T, tops.T)
    losses = chain.losses(flat.requires_grad_(), examples)[0][0]
    shares = (drawn[:, None] == grid).mean(0)
    assert shares.max() < 0.9
    np.testing.assert_allclose(shares, (-losses.detach()).exp(), atol=0.004)
    assert torch.autograd.grad(losses.sum(), flat)[0].isfinite().all()


@at_the_edge
def test_the_effect_under_feedback_has_the_right_sign_and_size(feedback):
    model, history = feedback
    effect = model.average_effect(history, systems.PLANS, 4, baseline="never", draws=20)
    assert list(effect["y"]) == pytest.approx([0.8, 0.2, -0.8, -1.79], abs=0.2)


@at_the_edge
def test_intervals_cover_true_counterfactual_outcomes(feedback):
    model, history = feedback
    found = model.predict(history, ALWAYS, 4, interval=0.9)
    low, high = (found[end].to_numpy().reshape(-1, 1, 4) for end in ("y_low", "y_high"))
    truth = LINEAR.futures(last(history), lambda x, y: 1, 20, 0, 4)
    assert ((low <= truth) & (truth <= high)).mean((0, 1)) == pytest.approx([0.9] * 4, abs=0.04)


def test_a_rule_has_the_mean_that_it_has_in_the_simulator(feedback):
    model, history = feedback
    found = model.predict(history, {"rule": {"a": "1 if y < 0 or x > 1 else 0"}}, 4, draws=30)
    truth = LINEAR.futures(last(history), lambda x, y: (y < 0) | (x > 1), 100, 0, 4).mean((0, 1))
    np.testing.assert_allclose(found.groupby("step")["y"].mean(), truth, atol=0.12)


def test_the_natural_course_follows_the_observed_means(feedback):
    course = feedback[0].natural_course(LINEAR.table(3000, 2, 6), 5, draws=4)
    assert list(course["variable"].unique()) == ["y", "a", "x"]
    assert course["observed"].abs().max() > 0.4
    np.testing.assert_allclose(course["simulated"], course["observed"], atol=0.12)


def test_the_papers_method_warns_where_a_covariate_confounds_and_only_there():
    table, options = LINEAR.table(300, 0, 8), systems.ROLES | {"epochs": 1, "progress": False}
    options["method"] = "paper"
    with pytest.warns(UserWarning, match=r"drive both.*'x'.*iterated"):
        ctfast.fit(table, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "some covariates")
        ctfast.fit(table.assign(x=np.random.default_rng(0).normal(size=len(table))), **options)


def test_all_plans_share_their_random_numbers_and_a_seed_changes_them(sampler, table):
    twins = {"one": PLANS["on"], "other": PLANS["on"]}
    assert (sampler.effect(table, twins, 4, baseline="one")[["bp", "size"]].abs() < 1e-4).all(
        axis=None
    )
    first, again, other = (sampler.predict(table, PLANS, 4, seed=seed) for seed in (1, 1, 2))
    assert first.equals(again)
    assert not np.allclose(first["bp"], other["bp"], rtol=1e-4)


def test_draws_depend_on_neither_company_nor_chunks_nor_later_rows(sampler, table, monkeypatch):
    options = {"origins": [5], "draws": 7, "interval": 0.5}
    together = sampler.predict(table, PLANS, 4, **options)
    alone = sampler.predict(table.query("id == '000' and hour <= 5"), PLANS, 4, **options)
    same(alone, together[together["id"] == "000"])
    monkeypatch.setattr(prefill, "_BRANCH_FLOATS", {"cpu": 1, "cuda": 1})
    same(sampler.predict(table, PLANS, 4, **options), together)


def test_a_state_samples_what_predict_does(sampler, table):
    state, plans = sampler.start(table[table["hour"] <= 3]), PLANS | {"usual": "natural"}
    state.append(table[table["hour"] > 3])
    options = {"draws": 5, "seed": 3, "interval": 0.5}
    same(state.predict(plans, 4, **options), sampler.predict(table, plans, 4, **options))


@pytest.mark.parametrize("name", ["reference", pytest.param("triton", marks=pytest.mark.triton)])
def test_other_backends_draw_the_same_futures(name):
    if name == "triton":
        triton_backend()
    model, history = quick_fit(clinic(), method="g-computation", layers=1), clinic()[:6]
    other = ctfast.Model(model._fitted, name, DEVICE if name == "triton" else "cpu")
    plans = {"on": PLANS["on"], "usual": "natural"}
    got, want = (x.predict(history, plans, 3, draws=4, interval=0.5) for x in (other, model))
    same(got, want)


def test_the_reference_backend_trains_the_same_joint_model():
    options = {"method": "g-computation", "layers": 1}
    logs = [quick_fit(clinic(8), backend=x, **options).training_log for x in ("cpu", "reference")]
    same(*logs)


def test_categories_gaps_and_the_dependence_between_covariates_are_learned():
    """Only the joint distribution says how often "p" goes with a high x."""
    rng = np.random.default_rng(0)
    unit, time = np.indices((1500, 5)).reshape(2, -1)
    kind, a = rng.random((2, len(unit))) < 0.5
    x = np.where(kind, 2, -2) + rng.normal(0, 0.5, len(unit))
    columns = {"a": a, "y": np.roll(a, 1) + rng.normal(0, 0.1, len(a)), "x": x}
    columns |= {
        "kind": np.where(kind, "p", "q"),
        "z": np.where(rng.random(len(x)) < 0.3, x, np.nan),
    }
    table = pd.DataFrame({"unit": unit, "time": time} | columns)
    roles = systems.ROLES | {"covariates": ["kind", "x", "z"]}
    model = ctfast.fit(table, **roles, method="g-computation", epochs=15, layers=1, progress=False)
    states = []

    def watching(state):
        states.append({"p": state["kind"] == "p", "high": state["x"] > 0, "z": state["z"]})
        return 0

    model.predict(table[:5].fillna(0), {"watch": {"a": watching}}, 2, draws=4000)
    before, after = states
    assert after["p"].mean() == pytest.approx(0.5, abs=0.06)
    assert (after["p"] == after["high"]).mean() > 0.97
    assert (after["z"] != before["z"]).mean() == pytest.approx(0.3, abs=0.06)


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("1 if bp < 70 else 0", lambda s: s["bp"] < 70),
        ("yes IF hr>=80 and ward=East ELSE no", lambda s: (s["hr"] >= 80) & (s["ward"] == "east")),
        (
            "0 if step = 1 else 1 if rhythm != af or vent = 1 and age > 50 else 0",
            lambda s: (
                (s["step"] > 1) & ((s["rhythm"] != "af") | (s["vent"] == 1) & (s["age"] > 50))
            ),
        ),
    ],
)
def test_a_rule_in_text_in_a_table_and_as_a_function_agree(sampler, table, text, function):
    plans = [{"p": PLANS["on"] | {"vent": rule}} for rule in (function, text, 0, 1)]
    plans.append(pd.DataFrame(plans[1]["p"] | {"plan": "p", "step": [1, 2, 3]}))
    want, written, off, on, listed = (sampler.predict(table, x, 3, draws=3) for x in plans)
    same(written, want)  # a function is called between steps, and text runs in the kernel
    assert listed.equals(written)
    assert not written.equals(off)
    assert not written.equals(on)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("1 if bp < 70", "must look like"),
        ("1 if __import__('os').getpid() > 0 else 0", "no column"),
        ("1 if pb < 70 else 0", "no column 'pb'"),
        ("1 if bp < low else 0", "not a number"),
        ("1 if rhythm = flutter else 0", "its levels are"),
        ("1 if rhythm > af else 0", "use = or !="),
        ("2 if bp < 70 else 0", "did not see"),
        ("1 if bp < 70 else " * 200 + "0", "longer than"),
        (lambda s: np.zeros(2), "must return one value"),
        (lambda s: s["pb"], "reads 'pb'"),
        (lambda s: s["bp"] * np.nan, "missing value"),
    ],
    ids=range(11),
)
def test_a_bad_rule_names_its_cause(sampler, table, rule, message):
    with pytest.raises(ctfast.InputError, match=message):
        sampler.predict(table, {"p": PLANS["on"] | {"vent": rule}}, 3)


def test_what_needs_sampling_says_so(model, table):
    for ask in (
        lambda: model.predict(table, {"usual": "natural"}, 3),
        lambda: model.predict(table, PLANS, 4, draws=10),
        lambda: model.natural_course(table, 3),
    ):
        with pytest.raises(ctfast.InputError, match='method="g-computation"'):
            ask()
    with pytest.raises(ctfast.InputError, match="does not balance"):
        quick_fit(table, method="g-computation", alpha=0.1)


def test_an_ensemble_answers_with_the_mean_of_its_networks(model, table):
    both = quick_fit(table, ensemble=2)
    fitted, want = both._fitted, both.predict(table, PLANS, 4)
    alone = [
        ctfast.Model(replace(fitted, networks=(x,)), "cpu", "cpu").predict(table, PLANS, 4)
        for x in fitted.networks
    ]
    assert alone[0].equals(model.predict(table, PLANS, 4))
    assert not alone[0].equals(alone[1])
    np.testing.assert_allclose(want["bp"], (alone[0]["bp"] + alone[1]["bp"]) / 2)
    same(both.start(table).predict(PLANS, 4), want)


def test_a_draw_that_ends_goes_on_as_the_next_survivor_of_its_query():
    ended = torch.tensor([[1, 0, 1, 1], [1, 1, 1, 1], [0, 1, 0, 1]]).bool()
    assert survivors(ended).tolist() == [1, 1, 1, 1, 4, 5, 6, 7, 8, 10, 10, 8]


def test_a_rule_in_text_is_read_into_plain_data(sampler):
    text = "1 if bp < 70 and ward = west or step > 2 else 0"
    rule = read_rule(text, sampler._schema.treatments[0], sampler._schema, "")
    both = Comparison("bp", "<", 70), Comparison("ward", "=", 1)
    assert rule == TextRule(text, (1, 0), ((both, (Comparison("step", ">", 2),)),))
