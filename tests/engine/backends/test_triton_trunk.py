"""Tests the Triton backend's blocks, decoding and training, against the reference."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from cases import assert_close, assert_gradients_close, phi_and_gradients, random_case
from devices import DEVICE, ON_GPU, moved, triton_backend
from recording import Recording
from tables import PLANS, clinic, last_step, quick_fit, same
from test_decode_step import check_forked_branches
from test_stack import check_objective

import ctfast
from bench.shapes import SHAPES, new_trainer, random_batch, train_step
from ctfast.engine.backends.reference import Reference

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("nan_in_fresh_tensors")]
decode = pytest.importorskip("ctfast.kernels.decode")

CASES = [
    {"steps": 1, "batch": 1, "hidden": 4, "heads": 4, "layers": 1, "covariates": 0, "dropout": 0},
    {
        "steps": 9,
        "batch": 2,
        "hidden": 6,
        "heads": 2,
        "layers": 2,
        "covariates": 2,
        "dropout": 0.3,
        "max_distance": 3,
        "context": 4,
    },
    {
        "steps": 70,
        "batch": 2,
        "hidden": 40,
        "heads": 1,
        "layers": 1,
        "covariates": 0,
        "dropout": 0.1,
        "max_distance": 5,
        "context": None,
    },
    {
        "steps": 33,
        "batch": 2,
        "hidden": 16,
        "heads": 1,
        "layers": 1,
        "covariates": 1,
        "dropout": 0,
        "max_distance": 32,
        "context": None,
        "static": 0,
    },
]
TINY = replace(SHAPES["tumour"], batch=1, steps=6, config=replace(SHAPES["tumour"].config, heads=1))


@pytest.mark.parametrize("index", range(len(CASES)))
def test_outputs_and_gradients_equal_the_reference(index):
    case = random_case(index, **CASES[index])
    phi, grads = phi_and_gradients(triton_backend(), case)
    want_phi, want_grads = phi_and_gradients(Reference(), case.in_float64())
    assert_close(phi, want_phi)
    assert_gradients_close(grads, want_grads)


@pytest.mark.parametrize("seed", [1, 3])
def test_the_fused_objective_equals_autograd(seed):
    sizes = CASES[1] | {"layers": 1, "heads": 1, "covariates": 0, "steps": 70 * (seed == 1) + 3}
    check_objective(triton_backend(), random_case(seed, **sizes), seed)


@pytest.mark.parametrize(
    ("inputs", "outputs", "fused"), [(5, 70, False), (80, 144, False), (80, 144, True)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_linear_map_sums_in_float32(inputs, outputs, fused, dtype, monkeypatch):
    """The weights' gradient would overflow float16, and is exact to far less than its rounding."""
    triton_backend()
    from ctfast.kernels.linear import Linear, Sums

    monkeypatch.setattr("ctfast.kernels.linear.fuses_product", lambda weight: fused)
    torch.manual_seed(0)
    x, dy = (30 * torch.rand(2, 3, 100, n, device=DEVICE).to(dtype) for n in (inputs, outputs))
    weight = (torch.randn(2, outputs, inputs, device=DEVICE) / inputs).to(dtype)
    linear = Linear(weight, torch.randn(2, outputs, device=DEVICE))
    sums = Sums(2 * outputs * (inputs + 1), 300, x.device)

    def cut(flat):
        weight, bias = flat.view(2, -1).split(outputs * inputs, 1)
        return Linear(weight.unflatten(1, (outputs, inputs)), bias)

    sums.of_map(cut(sums.first), x, dy)
    exact = [y.double().requires_grad_() for y in (x, *linear)]
    want = exact[0] @ exact[1].mT[:, None] + exact[2][:, None, None]
    dx, *grads = torch.autograd.grad(want, exact, dy.double())
    rounding = 16 * torch.finfo(dtype).eps
    assert_close(linear(x), want, rounding * want.abs().max().item())
    assert_close(linear.backward(dy), dx, rounding * dx.abs().max().item())
    torch.testing.assert_close([y.double() for y in cut(sums.total())], grads, rtol=1e-5, atol=0)


@pytest.mark.parametrize("outputs", [64, 70])
def test_pytorchs_wide_products_are_followed_by_what_ours_are(outputs, monkeypatch):
    triton_backend()
    from ctfast.kernels.dropout import noise_at
    from ctfast.kernels.linear import Linear, Then

    torch.manual_seed(0)
    shapes = (2, 2, 9, 64), (2, outputs, 64), (2, outputs), (2, 2, 9, outputs)
    x, weight, bias, other = (torch.randn(shape, device=DEVICE) / 3 for shape in shapes)
    noise = noise_at(0.3, torch.tensor([1, 2], device=DEVICE), 5)

    def results(fused):
        monkeypatch.setattr("ctfast.kernels.linear.fuses_product", lambda weight: fused)
        maps = Linear(weight, bias), Linear(weight, None)
        found = [linear(x, then, other, noise=noise) for linear in maps for then in Then]
        return found + [linear(x, Then.ADD, out=other.clone()) for linear in maps]

    torch.testing.assert_close(results(False), results(True))


def test_a_wide_trunk_equals_the_reference():
    case = random_case(3, **CASES[3] | {"hidden": 64, "heads": 1, "layers": 1, "steps": 5})
    phi, grads = phi_and_gradients(triton_backend(), case)
    want_phi, want_grads = phi_and_gradients(Reference(), case.in_float64())
    assert_close(phi, want_phi)
    assert_gradients_close(grads, want_grads)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16][: 1 + ON_GPU], ids=str)
def test_half_precision_is_within_its_rounding(dtype):
    """A ReLU that rounding flips changes a few gradients a lot, so they are compared as a whole."""
    case, rounding = random_case(3, **CASES[3] | {"dropout": 0.1}), torch.finfo(dtype).eps
    phi, grads = phi_and_gradients(triton_backend(precision=dtype), case, scale=1000)
    want_phi, want_grads = phi_and_gradients(Reference(), case.in_float64(), scale=1000)
    assert_close(phi, want_phi, 8 * rounding)
    got, want = (torch.cat([x.flatten() for x in named.values()]) for named in (grads, want_grads))
    assert all(x.dtype == torch.float32 for x in grads.values())
    assert (got - want).norm() < 32 * rounding * want.norm()


def test_an_autocast_around_both_passes_does_not_reach_the_blocks():
    case = random_case(0, **CASES[0])
    with torch.autocast(DEVICE):
        phi, grads = phi_and_gradients(triton_backend(), case)
    want_phi, want_grads = phi_and_gradients(Reference(), case.in_float64())
    assert_close(phi, want_phi)
    assert_gradients_close(grads, want_grads)


def saved_bytes(backend, case):
    storages = {}

    def count(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
        backend.represent(
            case.config, case.trunk.clone().requires_grad_(), case.streams, case.dropout
        )
    return sum(storages.values())


def test_what_is_saved_for_the_backward_pass_grows_linearly():
    sizes = CASES[2] | {"batch": 1, "hidden": 8}
    small, medium, large = (
        saved_bytes(triton_backend(), random_case(0, **sizes | {"steps": n})) for n in (32, 64, 128)
    )
    assert large - medium == 2 * (medium - small) > 0


def test_recomputing_saves_less_and_changes_nothing():
    case = random_case(2, **CASES[2] | {"batch": 1, "steps": 32, "hidden": 8, "layers": 2})
    backends = triton_backend(), triton_backend(recompute=True)
    kept, recomputed = (phi_and_gradients(backend, case)[1] for backend in backends)
    assert all(torch.equal(kept[name], recomputed[name]) for name in kept)
    assert saved_bytes(backends[1], case) < 0.5 * saved_bytes(backends[0], case)


@pytest.mark.parametrize("index", range(len(CASES)))
def test_decoding_equals_recomputing(index):
    check_forked_branches(triton_backend(), random_case(index, **CASES[index]), index, steps=3)


@pytest.mark.parametrize("context", [None, 2, 40])
def test_decoding_a_history_that_is_split_over_keys(monkeypatch, context):
    monkeypatch.setattr(decode, "_SHORTEST_SPLIT", 32)
    sizes = CASES[2] | {"steps": 100, "hidden": 5, "max_distance": 35, "context": context}
    check_forked_branches(triton_backend(), random_case(4, **sizes), 4, steps=3)


@pytest.mark.parametrize("method", ["paper", "iterated", "g-computation"])
def test_a_step_never_waits_for_the_device(method):
    sizes = {"layers": 1, "heads": 1, "covariates": [], "horizon": 2, "device": DEVICE}
    trainer, batch = last_step(clinic(2, longest=8), method=method, **sizes)
    backend = triton_backend(precision=torch.float16).backend
    trainer = replace(trainer, backend=backend, scale_loss=True, graphs=False)
    with Recording() as recording:  # which raises on an operation that would wait
        train_step(trainer, batch)
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("error")
        try:
            train_step(trainer, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(recording.operations) > 100


def test_an_overflowing_gradient_is_dropped_and_halves_the_loss_scale():
    trainer = new_trainer(
        TINY, triton_backend(precision=torch.float16).backend, DEVICE, scale_loss=True
    )
    exact, batch = new_trainer(TINY, Reference()), random_batch(TINY)
    before = trainer.backbone.weights.clone()
    trainer.loss_scale.fill_(2.0**40)
    with np.errstate(all="ignore"):
        train_step(trainer, moved(batch, DEVICE))
    assert torch.equal(trainer.backbone.weights, before)
    assert trainer.loss_scale == 2.0**39

    trainer.loss_scale.fill_(2.0**8)
    train_step(trainer, moved(batch, DEVICE))
    exact.updates = 1  # for the same dropout masks
    train_step(exact, batch)
    assert_close(
        trainer.backbone.mean.cpu(), exact.backbone.mean, 0.03 * exact.backbone.mean.abs().max()
    )
    assert trainer.loss_scale > 2.0**8


@pytest.mark.parametrize("method", ["paper", "iterated", "g-computation"])
def test_fit_predict_and_serving_equal_the_cpu_backend(tmp_path, method):
    """On a GPU there are enough steps of each shape to capture and replay its graph."""
    triton_backend()
    table = clinic(40, longest=40) if ON_GPU else clinic(2, longest=8)
    options = {
        "layers": 1,
        "heads": 1,
        "epochs": 4 if ON_GPU else 1,
        "covariates": ["hr"] * ON_GPU,
        "batch_size": 19,
        "method": method,
        "horizon": 4,
        "learning_rate": 1e-3,
    }
    model = quick_fit(table, backend="triton", device=DEVICE, **options)
    few = {"draws": 2} if method == "g-computation" else {}
    got, want = (
        x.predict(table, PLANS, 4, origins="all", **few)
        for x in (model, quick_fit(table, **options))
    )
    pd.testing.assert_frame_equal(got, want, rtol=1e-3)

    model.save(tmp_path / "model")
    state = model.start(table[table["hour"] < 6])
    state.append(table[table["hour"] >= 6])
    loaded = ctfast.load(tmp_path / "model")
    for dose in (0, 1, 2)[: 1 + 2 * ON_GPU]:  # the second is captured, and the third replayed
        plans = PLANS | {"other": PLANS["on"] | {"dose": 2.5 * (dose % 2)}}
        same(state.predict(plans, 4, **few), loaded.predict(table, plans, 4, **few))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("method", ["paper", "iterated"])
def test_mixed_precision_trains_as_float32_does(precision, method):
    options = {"layers": 1, "heads": 1, "epochs": 6, "covariates": [], "device": "cuda"}
    logs = [
        quick_fit(clinic(60), method=method, precision=name, **options).training_log
        for name in (precision, "float32")
    ]
    assert logs[0]["outcome_loss"].iloc[-1] == pytest.approx(
        logs[1]["outcome_loss"].iloc[-1], rel=0.05
    )
