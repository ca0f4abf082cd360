"""Tests the optimiser, the losses, and what `fit` promises."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from tables import PLANS, clinic, quick_fit, same

import ctfast
from bench.shapes import SHAPES, Shape, new_trainer, random_batch
from ctfast.engine.backends.interface import Optimiser
from ctfast.engine.methods.paper import Balancer
from ctfast.engine.methods.step import Scalars
from ctfast.engine.nn.heads import group_loss
from ctfast.engine.train.settings import Settings, alpha_ramp


@pytest.mark.parametrize("size", [1, 17, 33_001])
def test_adam_with_ema_equals_torch(any_backend, size):
    torch.manual_seed(0)
    weights = torch.randn(size, requires_grad=True)
    ours, average = Optimiser.of(weights.detach()), weights.detach().clone()
    adam = torch.optim.Adam([weights], lr=0.01)
    for update in range(1, 6):
        weights.grad = torch.randn(size) * 10.0 ** torch.randint(-9, 3, (size,))
        adam.step()
        average = 0.9 * average + 0.1 * weights.detach()
        any_backend.adam_ema(
            ours, weights.grad, torch.tensor([update, 0.01, 0.9], dtype=torch.float64)
        )
    torch.testing.assert_close(ours.weights, weights.detach(), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(ours.average, average, rtol=1e-6, atol=1e-6)


def test_alpha_ramps_from_nothing_to_all():
    assert [alpha_ramp(k, 10) for k in (0, 1, 9)] == pytest.approx(
        [0, math.tanh(0.5), math.tanh(4.5)]
    )


def test_mixed_treatments_give_the_sum_of_their_losses():
    torch.manual_seed(0)
    logits, scored = torch.randn(2, 5, 5), torch.rand(2, 5) < 0.7
    labels = torch.stack([torch.randint(n, (2, 5)) for n in (2, 3, 2)], -1).float()
    z, y = logits[scored], labels[scored]
    binary = F.binary_cross_entropy_with_logits(z[:, [0, 4]], y[:, [0, 2]], reduction="sum")
    want = binary + F.cross_entropy(z[:, 1:4], y[:, 1].long(), reduction="sum")
    torch.testing.assert_close(group_loss(logits, (1, 3, 1), labels, scored), want)


def test_an_unmeasured_outcome_adds_neither_loss_nor_gradient():
    prediction = torch.tensor([[[1.0, 2.0], [3.0, 4.0]]], requires_grad=True)
    targets = torch.tensor([[[torch.nan, 5.0], [0.0, 0.0]]])
    loss = group_loss(prediction, (0, 0), targets, torch.tensor([[True, False]]))
    assert loss == 9
    assert torch.autograd.grad(loss, prediction)[0].flatten().tolist() == [0, -6, 0, 0]


def test_gradient_reversal_gives_the_backbone_minus_alpha_times_the_classifiers_gradient(backend):
    shape = Shape(3, 9, SHAPES["icu"].config, dropout=0)
    trainer, batch = new_trainer(shape, backend), random_batch(shape)
    learner = Balancer((0,), reversal=True)
    with_alpha, without = (
        learner.backbone_gradient(trainer, batch, Scalars(None, alpha, 1, (None,)))[1]
        for alpha in (0.5, 0)
    )

    network, streams = ctfast.Network(shape.config, backend="reference"), batch.streams
    network.load_state_dict(
        {"backbone": trainer.backbone.weights, "classifier": trainer.heads.weights}
    )
    out = network(batch.treatments, *streams.values[1:], streams.static, splits=streams.splits)
    loss = (
        F.binary_cross_entropy_with_logits(
            out.treatment_logits, batch.targets.labels, reduction="sum"
        )
        / 2
    )
    (grad,) = torch.autograd.grad(loss, network.backbone)
    torch.testing.assert_close(with_alpha - without, -0.5 * grad, rtol=0, atol=1e-4)


def test_the_same_seed_gives_the_same_model_and_another_does_not(table, model, tmp_path):
    files = []
    for fitted in (model, quick_fit(table), quick_fit(table, seed=1)):
        fitted.save(tmp_path / "model")
        files.append(ctfast.load(tmp_path / "model").predict(table, PLANS, 4))
    assert files[0].equals(files[1])
    assert not np.allclose(files[0]["bp"], files[2]["bp"])


def test_fit_leaves_the_table_and_the_global_generators_alone(table):
    before, state = table.copy(), torch.get_rng_state()
    quick_fit(table, epochs=1, valid={"bp": (60, 80)})
    assert table.equals(before)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "options", [{}, {"balancing": "reversal", "token_budget": 60, "context": 3}]
)
def test_the_reference_backend_trains_the_same_model(options):
    table = clinic(8)
    models = [quick_fit(table, backend=name, layers=1, **options) for name in ("cpu", "reference")]
    ours, reference = (model.predict(table, PLANS, 4) for model in models)
    pd.testing.assert_frame_equal(ours, reference, rtol=1e-4)


def test_the_best_epoch_is_kept_and_training_stops_early(table):
    options = {"alpha": 0, "learning_rate": 0.02, "dropout": 0, "hidden": 16}
    options |= {"schedule": "constant", "crop": 0}  # so that no epoch depends on their number
    model = quick_fit(table, epochs=200, patience=3, **options)
    log, best = model.training_log, model.settings["best_epoch"]
    assert len(log) == best + 3 < 200
    assert log["epoch"][log["validation_loss"].idxmin()] == best
    shorter = quick_fit(table, epochs=best, **options)
    same(model.predict(table, PLANS, 4), shorter.predict(table, PLANS, 4))


@pytest.mark.filterwarnings("ignore:some covariates drive")
@pytest.mark.parametrize("method", ["auto", "paper"])
def test_the_defaults_recover_a_known_effect_under_confounding(method):
    """Treatment follows the covariate, which also drives the outcome. The naive effect is 4.4."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 8))
    a = rng.random(x.shape) < 1 / (1 + np.exp(-1.5 * x))
    y = np.roll(2 * a + 2 * x, 1, axis=1) + rng.normal(0, 0.3, x.shape)
    y[:, 0] = 0
    unit, time = np.indices(x.shape).reshape(2, -1)
    table = pd.DataFrame({"u": unit, "t": time, "x": x.ravel(), "a": a.ravel(), "y": y.ravel()})
    roles = {"unit": "u", "time": "t", "treatments": "a", "outcomes": "y", "covariates": "x"}
    model = ctfast.fit(table, **roles, method=method, epochs=25)
    effect = model.effect(table, {"on": {"a": 1}, "off": {"a": 0}}, 1, baseline="off", origins=[3])
    assert effect["y"].mean() == pytest.approx(2, abs=0.24)  # a tenth of the confounding


def test_progress_goes_to_standard_error_and_can_be_turned_off(table, capsys):
    quick_fit(table, progress=True)
    captured = capsys.readouterr()
    assert not captured.out
    assert "epoch 2.0/2" in captured.err
    quick_fit(table)
    assert capsys.readouterr() == ("", "")


def test_the_module_learns_in_a_plain_training_loop():
    torch.manual_seed(0)
    network = ctfast.Network(SHAPES["tumour"].config, dropout=0.1)
    a, y, static = torch.randn(8, 12, 4), torch.randn(8, 12, 1), torch.randn(8, 1)
    adam = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(100):
        adam.zero_grad()
        F.mse_loss(network(a, y, static=static).next_outcome, y + a[..., :1]).backward()
        adam.step()
    out = network.eval()(a, y, static=static)
    assert F.mse_loss(out.next_outcome, y + a[..., :1]) < 0.1
    assert torch.equal(out.phi, network(a, y, static=static).phi)
    assert torch.equal(out.phi, torch.compile(network, backend="eager")(a, y, static=static).phi)


def test_without_balancing_one_pass_trains_the_same_backbone(table):
    one, two = (quick_fit(table, method="paper", alpha=alpha) for alpha in (0, 1e-30))
    torch.testing.assert_close(*(x._fitted.networks[0].backbone for x in (one, two)))
    losses = [x.training_log["classifier_loss"] for x in (one, two)]
    assert 0 < (losses[0] - losses[1]).abs().max() < 0.05
    assert losses[0].is_monotonic_decreasing


def test_a_gpu_gets_a_larger_batch_and_an_unused_one_is_named(table, monkeypatch, capsys):
    settings = Settings(method="paper", context=None, precision="float32", seed=0, hidden=16)
    limits = [
        (x.batch_size, x.token_budget)
        for hidden, on_gpu in ((16, False), (16, True), (256, True))
        for x in [replace(settings, hidden=hidden).with_batch_limits(100_000, on_gpu)]
    ]
    assert limits == [(64, 4096), (256, 65_536), (256, 8192)]
    for count in (0, 1):
        monkeypatch.setattr(torch.cuda, "device_count", lambda count=count: count)
        quick_fit(table, epochs=1, progress=True)
        assert ("a GPU is present but unused" in capsys.readouterr().err) == count
