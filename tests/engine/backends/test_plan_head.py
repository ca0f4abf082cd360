"""Tests the plan head's rollout, loss and gradients, on every backend."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from cases import (
    FORMS,
    assert_close,
    assert_gradients_close,
    random_case,
    random_plan_head,
    random_regression,
)
from devices import triton_backend

from ctfast.engine.backends.interface import Forecast, Objective
from ctfast.engine.backends.reference import Reference
from ctfast.engine.nn.columns import Columns
from ctfast.engine.nn.encodings import Binary, Change, Level, Outcome, Relative, decode_from
from ctfast.engine.nn.plan_head import RESULT_BOUND, linear_part, plan_part


def regression_call(seed, depth, **sizes):
    case = random_case(seed, **sizes)
    config = replace(case.config, targets=len(FORMS))
    torch.manual_seed(seed)
    size = case.streams.values[0].shape[:2]
    scored = (torch.arange(size[1]) < case.streams.lengths[:, None] - 1) & (torch.rand(size) < 0.8)
    objective = Objective((), scored, case.dropout, True, random_regression(config, scored, depth))
    return config, case.trunk, case.streams, objective


def check_regression(backend, config, trunk, streams, objective):
    def named(grads):
        head = plan_part(objective.regression.head.sizes).views(grads[len(trunk) :])
        return head | {"trunk": grads[: len(trunk)]}

    losses, grads = backend.differentiate(config, trunk, streams, objective)
    want_losses, want_grads = Reference().differentiate(config, trunk, streams, objective)
    torch.testing.assert_close(losses, want_losses, rtol=1e-5, atol=1e-5)
    assert_gradients_close(named(grads), named(want_grads), share=1e-4)


@pytest.mark.parametrize("seed", range(1, 21))
def test_the_fused_regression_equals_autograd(kernels, seed):
    check_regression(kernels, *regression_call(seed, depth=[1, 2, 5, 12][seed % 4]))


@pytest.mark.triton
@pytest.mark.parametrize(("hidden", "depth"), [(8, 4), (34, 1)])
def test_the_triton_regression_equals_autograd(hidden, depth):
    sizes = {"steps": 11, "batch": 2, "layers": 1, "heads": 1, "covariates": 0, "dropout": 0}
    check_regression(triton_backend(), *regression_call(3, depth, hidden=hidden, **sizes))


def check_sharing(backend, seed, **sizes):
    """The teacher reads the student's Φ, with its dropout, and no gradient passes through that."""
    config, trunk, streams, objective = regression_call(seed, 3, **sizes)
    scored = objective.scored
    phi = Reference().represent(config, trunk, streams, objective.dropout)
    read = scored | scored.roll(1, 1)
    values = torch.randn_like(objective.regression.values).where(read[..., None], torch.nan)
    regression = replace(objective.regression, values=values, next_phi=None, next_values=None)
    given = replace(regression, next_phi=phi.roll(-1, 1), next_values=values.roll(-1, 1))
    told = replace(objective, regression=given)
    want_losses, want_grads = Reference().differentiate(config, trunk, streams, told)
    sharing = replace(objective, regression=regression, phi=torch.full_like(phi, torch.nan))
    losses, grads = backend.differentiate(config, trunk, streams, sharing)
    torch.testing.assert_close(losses, want_losses, rtol=1e-5, atol=1e-5)
    assert_gradients_close({"all": grads}, {"all": want_grads}, share=1e-4)
    assert_close(sharing.phi[read], phi[read])


@pytest.mark.parametrize(("batch", "steps"), [(2, 9), (3, 100), (45, 2), (45, 5), (32, 17)])
def test_the_teacher_can_share_the_students_representation(backend, batch, steps):
    check_sharing(backend, steps, batch=batch, steps=steps, shortest=steps - 1)


@pytest.mark.triton
def test_the_triton_teacher_can_share_the_students_representation():
    check_sharing(triton_backend(), 3, steps=6, batch=2, hidden=8, heads=1, layers=1, covariates=0)


def check_alone(backend, seed, depth, **sizes):
    config, _, _, objective = regression_call(seed, depth, **sizes)
    call = torch.randn(*objective.scored.shape, config.representation), objective.regression
    got, want = (x.regress(*call, objective.scored) for x in (backend, Reference()))
    torch.testing.assert_close(got[0], want[0], rtol=1e-5, atol=1e-5)
    named = plan_part(objective.regression.head.sizes).views
    assert_gradients_close(named(got[1]), named(want[1]), share=1e-4)


@pytest.mark.parametrize("seed", range(1, 7))
def test_the_regression_on_a_fixed_representation_equals_autograd(kernels, seed):
    check_alone(kernels, seed, [1, 3, 30][seed % 3])


@pytest.mark.triton
def test_the_triton_regression_on_a_fixed_representation_equals_autograd():
    check_alone(triton_backend(), 1, 3, steps=6, batch=2, hidden=8, heads=1)


def silent(head, forms):
    return replace(head, weights=0 * head.weights, linear=0 * head.linear, forms=forms)


def test_no_gradient_passes_a_bound(any_backend):
    sizes = {"steps": 5, "batch": 1, "layers": 1, "heads": 1, "hidden": 8, "covariates": 0}
    config, trunk, streams, objective = regression_call(0, 3, **sizes)
    head = objective.regression.head
    named = plan_part(head.sizes).views(head.weights)
    named["plan.step.bias"][0] = 1e4
    named["plan.step.weight"][1:, 0] = 0  # so that the bounded state does not swamp the others
    named["plan.bend.weight"][:, head.sizes.linear] = 0
    named["plan.read.weight"][:, 0] = 0
    named["plan.read.bias"][1] = 2 * RESULT_BOUND
    check_regression(any_backend, config, trunk, streams, objective)


def test_the_targets_are_the_teachers_answers_from_the_next_step():
    """Here the student answers 0, and the teacher a constant for each outcome."""
    config, trunk, streams, objective = regression_call(0, 3, steps=2, batch=1)
    regression = random_regression(config, torch.tensor([[True, False]]), 3)
    teacher = torch.zeros_like(regression.teacher)
    plan_part(regression.head.sizes).views(teacher)["plan.read.bias"][:] = torch.tensor(
        [2, 1, 1, 0, 0]
    )
    forms = regression.head.forms
    forms[:, 4] = forms[:, 0]
    regression = replace(
        regression,
        head=silent(regression.head, forms),
        teacher=teacher,
        labels=torch.tensor([3, torch.nan, 1, 1, 0]).expand(1, 2, -1),
        shifts=torch.tensor([1.0, 1, 1, 0, 0]).expand(1, 2, -1),
        ratios=torch.tensor([2.0, 2, 2, 1, 1]).expand(1, 2, -1),
        weights=torch.full((1, 2), 10.0),
    )
    objective = replace(objective, scored=torch.tensor([[True, False]]), regression=regression)
    losses, _ = Reference().differentiate(config, trunk, streams, objective)
    squares = np.array([3**2 + 1**2, 5**2 + 3**2 + 3**2, 5**2 + 5**2 + (1 + 2 * 2.2) ** 2])
    at_risk = np.array([1, 1, 0.5])
    assert losses.numpy() == pytest.approx(10 * at_risk * (squares + 2 * np.log(2)))


def test_two_final_outcomes_and_a_missing_next_step(any_backend):
    """The student's logits are 0, and the teacher's hazards are a quarter each."""
    sizes = {"steps": 3, "batch": 1, "layers": 1, "heads": 1, "hidden": 8, "covariates": 0}
    config, trunk, streams, objective = regression_call(0, 3, **sizes)
    scored = torch.tensor([[True, True, False]])
    regression = random_regression(config, scored, 3)
    teacher = torch.zeros_like(regression.teacher)
    plan_part(regression.head.sizes).views(teacher)["plan.read.bias"][:] = -np.log(3)
    forms = torch.tensor([[0.0, 0, 1, 0, 0]] * 3 + [[0, 0, 1, 1, 0]] * 2)
    regression = replace(
        regression,
        head=silent(regression.head, forms),
        teacher=teacher,
        labels=torch.zeros(1, 3, 5),
        shifts=torch.tensor([0, torch.nan, 0])[None, :, None].repeat(1, 1, 5),
        ratios=torch.ones(1, 3, 5),
        weights=torch.ones(1, 3),
    )
    objective = replace(objective, scored=scored, regression=regression)
    streams = replace(streams, lengths=torch.tensor([3]))
    losses, grads = any_backend.differentiate(config, trunk, streams, objective)
    assert losses.numpy(force=True) == pytest.approx(5 * np.log(2) * np.array([2, 1, 0.5]))
    assert grads.isfinite().all()


def rollout_call(seed, futures, horizon, **sizes):
    config = replace(random_case(seed, steps=1, **sizes).config, targets=len(FORMS))
    torch.manual_seed(seed)
    head = random_plan_head(config)
    values = torch.randn(futures, head.sizes.inputs + head.sizes.sums).numpy()
    plans = torch.randn(futures, horizon, config.treatments).numpy()
    phi = torch.randn(futures, config.representation)
    return head, phi, values, plans


@pytest.mark.parametrize(("futures", "horizon", "hidden"), [(1, 1, 8), (3, 30, 40), (130, 4, 8)])
def test_the_rollout_equals_the_cells(any_backend, futures, horizon, hidden):
    call = rollout_call(futures, futures, horizon, hidden=hidden, heads=1)
    got, want = (torch.tensor(x.unroll(*call)) for x in (any_backend, Reference()))
    assert got.shape == (futures, horizon, len(FORMS))
    assert_close(got, want)


def test_the_cell_adds_to_the_linear_model(any_backend):
    """In this worked example, the linear model reads its treatment, and the cell always reads 1."""
    head, phi, values, plans = rollout_call(0, 1, 3, hidden=8, heads=1)
    head = silent(head, head.forms)
    plan_part(head.sizes).views(head.weights)["plan.read.bias"][:] = 1
    linear_part(head.sizes).views(head.linear)["linear.step.weight"][:2, head.sizes.linear] = 1
    plans[0, :, 0] = [10, 20, 40]
    level, change = any_backend.unroll(head, phi, values, plans)[0].T[:2]
    assert level == pytest.approx([10 + 1, 20 + 1.6, 40 + 1.96])
    assert change == pytest.approx([10 + 1, 30 + 1.9, 70 + 2.71])


def test_an_unstable_cell_never_overflows(backend):
    head, *inputs = rollout_call(0, 3, 2000)
    results = backend.unroll(
        replace(head, weights=20 * head.weights, linear=20 * head.linear), *inputs
    )
    assert np.abs(results).max() == RESULT_BOUND


@pytest.mark.parametrize(("batch", "steps"), [(5, 70), (70, 5)])
def test_the_bits_do_not_depend_on_the_threads(kernels, set_threads, batch, steps):
    training = regression_call(4, 5, steps=steps, batch=batch)
    rollout = rollout_call(0, 3000, 3)
    objective = training[-1]
    phi = torch.randn(batch, steps, training[0].representation)
    alone = phi, objective.regression, objective.scored
    found = []
    for threads in (1, 3):
        set_threads(threads)
        found.append([*kernels.differentiate(*training), torch.tensor(kernels.unroll(*rollout))])
        found[-1] += kernels.regress(*alone)
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("shared", [False, True])
def test_a_forecast_decodes_each_origin_under_each_regime(any_backend, shared):
    head, phi, values, _ = rollout_call(0, 20, 1)
    kinds = [Level(3, 2), Change(3, 2, 0.5), Relative(3, 2, 0.1, 1, 0, 1), Binary(0.5, 0.5, False)]
    outcomes = tuple(Outcome(str(k), kinds[k % 4], False, False, k == 1) for k in range(len(FORMS)))
    rng = np.random.default_rng(0)
    level = np.where(rng.random((20, len(FORMS))) < 0.2, np.nan, rng.random((20, len(FORMS))))
    plans = rng.normal(size=(1 if shared else 20, 7, 3, head.sizes.treatments)).astype(np.float32)
    got = any_backend.forecast(head, Columns((), outcomes), Forecast(phi, values, level, plans))
    for regime in range(7):
        own = np.broadcast_to(plans[:, regime], (20, *plans.shape[2:])).copy()
        want = decode_from(outcomes, Reference().unroll(head, phi, values, own), level)
        assert_close(torch.tensor(got[:, regime]), torch.tensor(want))
