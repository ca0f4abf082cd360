"""Tests the plan head's linear model, which answers alone unless the network can do better."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from tables import same

import ctfast
from bench.accuracy.delayed import one_dose
from bench.accuracy.simulators import delayed
from bench.accuracy.simulators.feedback import PLANS, ROLES, SYSTEMS
from ctfast.engine.methods.iterated import linear
from ctfast.engine.methods.iterated.linear import stable
from ctfast.engine.nn.plan_head import RESULT_BOUND, unroll
from ctfast.engine.train import epochs
from ctfast.engine.train.settings import Settings


def iterated_least_squares(table, names, steps):
    """Gives the effect of always against never, by regressing each column on the last step."""
    by_unit = table.groupby("unit")
    table = table.assign(
        before=by_unit["a"].shift(fill_value=0), change=by_unit["y"].diff().fillna(0)
    )
    following = table.groupby("unit")[names].shift(-1).dropna()
    x = table.loc[following.index].assign(one=1)[[*names, "a", "one"]]
    *on_state, on_treatment, _ = np.linalg.lstsq(x, following, rcond=None)[0]
    states = [np.zeros(len(names))]
    for _ in range(steps):
        states.append(states[-1] @ on_state + on_treatment)
    return np.array(states)[1:, names.index("y")]


@pytest.fixture
def brief(monkeypatch):
    """Training takes one epoch, and the regression is kept whatever that gains."""
    monkeypatch.setattr(Settings, "with_duration", lambda x, *_: replace(x, epochs=1, patience=1))
    monkeypatch.setattr(epochs, "_BY_CHANCE", 1e9)


@pytest.mark.filterwarnings("ignore:the plan")
@pytest.mark.parametrize("idle", [0, 40])  # with 40, the state is wider than the cell's
@pytest.mark.parametrize("encoding", ["level", "change"])
def test_it_is_the_linear_g_formula(brief, idle, encoding, tmp_path):
    table = SYSTEMS["linear"].table(280, 0, 12)  # so few that no row is weighted
    names = [f"idle{k}" for k in range(idle)]
    table[names] = np.random.default_rng(0).normal(size=(len(table), idle))
    roles = ROLES | {"covariates": [*names, "x"]}
    model = ctfast.fit(table, **roles, encoding=encoding, progress=False)
    assert model.settings["best_epoch"] == 0
    assert "kept a linear regression" in model._repr_html_()
    history = table[table["time"] < 2]
    effects = model.effect(history, PLANS, 4, baseline="never")
    trained_on = table[model._fitted.held_out.kept[table["unit"]] > 0]
    state = ["y", "x", "before", *names] + ["change"] * (encoding == "change")
    want = iterated_least_squares(trained_on, state, 4)
    errors = effects["y"].to_numpy().reshape(-1, 4) - want
    assert np.abs(errors).max() < 0.025 * np.abs(want).max()  # the ridge takes 1% of each step
    model.save(tmp_path / "model")
    same(ctfast.load(tmp_path / "model").effect(history, PLANS, 4, baseline="never"), effects)


@pytest.mark.parametrize(
    ("units", "options", "method"),
    [
        (30, {}, "iterated"),
        (30, {"alpha": 0.1}, "paper"),
        (30, {"epochs": 1}, "paper"),
        (501, {}, "paper"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*timing")
def test_a_small_table_gets_it_without_covariates_too(brief, units, options, method):
    table = SYSTEMS["linear"].table(units, 0, 4)
    model = ctfast.fit(table, **ROLES | {"covariates": None}, **options, progress=False)
    assert model.settings["method"] == method


@pytest.mark.filterwarnings("ignore:a horizon of", r"ignore:the plan .* for \d(\.\d+)?% of the")
@pytest.mark.parametrize(
    ("system", "steps"), [("linear", 256), ("levelling dose", 48), ("lasting", 256)]
)
def test_it_finds_a_slow_effect_past_the_horizon_and_the_context(brief, system, steps):
    """One such dose lies within the support for over 90% of the histories."""
    assert one_dose(system, "defaults", None, steps, 100, False)["bias"] < 0.1


@pytest.mark.filterwarnings("ignore:the plan")
def test_it_remembers_many_noisy_readings_of_a_hidden_state(brief):
    """From the last readings alone, the effect at 12 steps is 40% too large."""
    system = SYSTEMS["20 covariates"]
    table = system.table(2000, 100)
    model = ctfast.fit(table, **system.roles, layers=1, progress=False)
    last = table[table["time"] == 19]
    effects = model.effect(table, PLANS, 12, baseline="never").groupby("step")["y"].mean()
    assert effects[12] == pytest.approx(system.effect(last[:10], 12)[-1], rel=0.2)


def lasting_fit(table, **options):
    roles = delayed.SYSTEMS["linear"].roles
    return ctfast.fit(table, **roles | {"layers": 1, "context": 4, "progress": False} | options)


ONE_DOSE = {"one": {"a": [1] + [0] * 47}, "none": {"a": 0}}


@pytest.mark.parametrize("encoding", ["level", "change", "relative"])
def test_it_carries_an_effect_across_gaps_in_each_encoding(brief, encoding):
    system = delayed.SYSTEMS["linear"]
    table = system.table(60, 1000, 0)
    truth = system.effects(table[:1], np.eye(48)[0])[0]
    table["y"] = (table["y"] + 100).mask(np.random.default_rng(0).random(len(table)) < 0.4)
    model = lasting_fit(table, encoding=encoding, horizon=48)
    found = model.average_effect(table, ONE_DOSE, 48, baseline="none")["y"]
    assert found.to_numpy() == pytest.approx(truth, abs=0.1 * np.abs(truth).max())


def test_a_dose_at_every_step_leaves_the_support_of_a_rare_one(brief):
    table = delayed.SYSTEMS["linear"].table(20, 1000, 0)
    with pytest.warns(UserWarning, match="'always' leaves the support.*100%"):
        lasting_fit(table).predict(table, {"always": {"a": 1}}, 12)


def test_search_gives_a_rare_dose_as_often_as_the_support_allows(brief):
    table = delayed.SYSTEMS["linear"].table(20, 1000, 0)
    model = lasting_fit(table)
    found = model.search(table, 12, minimise="y", best=1)
    later = found[found["step"] > 1].groupby("unit")["a"].sum()
    assert later.tolist() == [3] * 20
    model.predict(table, found, 12)  # without a warning


def test_every_way_of_asking_sees_past_the_context(tmp_path):
    table = delayed.SYSTEMS["levelling dose"].table(6, 400, 0)
    model = lasting_fit(table, epochs=1, horizon=48)
    plans = {"none": {"a": 0}}
    want = model.predict(table, plans, 5)
    assert not np.allclose(model.predict(table[table["time"] >= 390], plans, 5)["y"], want["y"])

    state = model.start(table[table["time"] < 380])
    state.append(table[table["time"].between(380, 397)])
    state.save(tmp_path / "state")
    state = model.restore(tmp_path / "state")
    for time in (398, 399):
        state.append(table[table["time"] == time].to_dict("records"))
    same(state.predict(plans, 5), want)
    network = model.network()
    found = network(*network.encode(table), network.encode_plans(table, plans, 5))
    assert found.detach().numpy().ravel() == pytest.approx(want["y"], abs=1e-4)


@pytest.mark.filterwarnings("ignore:the plan")
def test_a_wide_table_keeps_the_inputs_that_matter(brief, monkeypatch):
    monkeypatch.setattr(linear, "_WIDEST", 3)
    table = SYSTEMS["linear"].table(1000, 0, 12)
    names = [f"idle{k}" for k in range(30)]
    table[names] = np.random.default_rng(0).normal(size=(len(table), 30))
    model = ctfast.fit(table, **ROLES | {"covariates": [*names, "x"]}, progress=False)
    found = model.average_effect(table, PLANS, 3, baseline="never", origins="first")["y"]
    assert found.tolist() == pytest.approx([0.8, 0.2, -0.8], abs=0.15)


@pytest.mark.filterwarnings("ignore:the plan")
@pytest.mark.parametrize("units", [150, 1500])
def test_it_never_answers_alone_without_a_rare_treatment(brief, units):
    rng = np.random.default_rng(0)
    table = SYSTEMS["linear"].table(units, 0, 20)
    table["a"] = (rng.random(len(table)) < 0.007) * 1
    table["y"] = table["a"].shift(fill_value=0) + rng.normal(0, 0.2, len(table))
    model = ctfast.fit(table, **ROLES, layers=1, horizon=2, progress=False)
    assert model.settings["best_epoch"] == (units > 150)
    if units == 150:
        (effect,) = model.average_effect(table, PLANS, 1, baseline="never")["y"]
        assert effect == pytest.approx(1, abs=0.15)


@pytest.mark.filterwarnings("ignore:the plan")
def test_too_many_signals_for_any_sum_still_give_each_effect(brief):
    table = SYSTEMS["linear"].table(300, 0, 20)
    names = [f"idle{k}" for k in range(86)]
    doses = pd.DataFrame(np.random.default_rng(0).uniform(0, 2, (len(table), 86)), columns=names)
    roles = ROLES | {"treatments": ["a", *names]}
    model = ctfast.fit(table.join(doses), **roles, layers=1, horizon=2, progress=False)
    assert model._fitted.method.memory.width == 0
    plans = {name: plan | dict.fromkeys(names, 1) for name, plan in PLANS.items()}
    found = model.average_effect(table.join(doses), plans, 2, baseline="never")["y"]
    assert found.tolist() == pytest.approx([0.8, 0.2], abs=0.15)


def test_only_eigenvalues_outside_the_unit_circle_move():
    matrix = np.random.default_rng(0).normal(0, 0.4, (12, 12))
    before = np.linalg.eigvals(matrix)
    assert 0 < np.sum(abs(before) > 1) < 12
    want = np.sort_complex(before / np.maximum(abs(before), 1))
    assert np.sort_complex(np.linalg.eigvals(stable(matrix))) == pytest.approx(want)


@pytest.mark.parametrize("seed", range(3))
def test_no_learned_weights_make_the_cell_explode(model, seed):
    """Under a constant plan its state comes to rest, so each step adds the same at most."""
    blueprint = model._fitted.method.parametrisation
    torch.manual_seed(seed)
    learned = torch.randn_like(model._fitted.networks[0].heads) / 2
    head = blueprint.head(learned, {})
    head.forms[:] = 0
    sizes = head.sizes
    start = torch.randn(sizes.phi), torch.randn(sizes.inputs + sizes.sums)
    results = unroll(head, *start, torch.randn(sizes.treatments).expand(600, -1))
    assert results.abs().max() < RESULT_BOUND / 500
    torch.testing.assert_close(results[-1], results[-100], rtol=1e-3, atol=1e-3)


def test_a_network_that_clearly_beats_the_regression_is_kept():
    table = SYSTEMS["non-linear"].table(400, 0, 10)
    model = ctfast.fit(table, **ROLES, layers=1, horizon=2, batch_size=180, progress=False)
    assert model.settings["best_epoch"] > 0


def test_a_checkpoint_resumes_with_its_linear_model(brief, tmp_path):
    table = SYSTEMS["linear"].table(30, 0, 6)
    options = ROLES | {"checkpoint": tmp_path / "checkpoint", "progress": False}
    first = ctfast.fit(table, **options)
    again = ctfast.fit(table, **options, resume=True)
    assert again.settings == first.settings
    same(*(x.predict(table, {"on": {"a": 1}}, 1, origins="first") for x in (again, first)))
