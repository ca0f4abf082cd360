"""Tests every backend against what the paper's authors' model computes in float64."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ctfast
from ctfast.engine.backends.interface import Optimiser, Rollout, Runner, Start
from ctfast.engine.methods.paper import Balancer
from ctfast.engine.methods.step import Trainer
from ctfast.engine.nn.batches import Batch, Streams, Targets
from ctfast.engine.nn.config import layout_of
from ctfast.engine.nn.encodings import Level, Outcome
from ctfast.engine.nn.heads import Head, group_loss, open_backbone

# Plain PyTorch in float32 meets each of these with over 15 times to spare.
OUTPUTS, TRAINING, GRADIENT_FLOOR, GRADIENT_SHARE = 1e-5, 1e-4, 1e-7, 1e-3


@pytest.fixture
def golden(golden_file):
    with np.load(golden_file) as file:
        settings = json.loads(str(file["config"]))
        data = {key: torch.from_numpy(file[key]) for key in file if key != "config"}
    data |= {k: x.float() for k, x in data.items() if k.startswith("in/") and x.is_floating_point()}
    treatments, outcomes, lengths = data["in/treatments"], data["in/outcomes"], data["in/lengths"]
    covariates = [data["in/covariates"]] if "in/covariates" in data else []
    width, multiclass = treatments.shape[-1], settings["treatment_mode"] == "multiclass"
    sizes = ("hidden", "heads", "layers", "max_distance", "representation", "head_hidden")
    config = ctfast.Config(
        treatments=width,
        outcomes=outcomes.shape[-1],
        covariates=covariates[0].shape[-1] if covariates else 0,
        static=data["in/static"].shape[-1],
        targets=outcomes.shape[-1],
        treatment_groups=(width,) if multiclass else (1,) * width,
        **{name: settings[name] for name in sizes},
    )
    weights = {k.removeprefix("weights/"): x for k, x in data.items() if k.startswith("weights/")}
    values = (F.pad(treatments, (0, 0, 1, -1)), outcomes[:, :-1], *covariates)
    labels = treatments.argmax(-1, keepdim=True).float() if multiclass else treatments
    batch = Batch(
        Streams(values, data["in/static"], lengths, data.get("in/splits", lengths)),
        treatments,
        scored=torch.arange(treatments.shape[1]) < lengths[:, None],
        targets=Targets(labels, outcomes[:, 1:]),
    )
    return SimpleNamespace(
        data=data,
        settings=settings,
        config=config,
        weights=weights,
        backbone=layout_of(config).backbone.flatten(weights),
        classifier=layout_of(config).classifier.flatten(weights),
        batch=batch,
        steps=int(lengths.sum()),
    )


def close(got, want, tolerance, name=""):
    torch.testing.assert_close(
        got.double(), want.double(), atol=tolerance, rtol=0, msg=lambda text: f"{name}: {text}"
    )


def outputs(golden, backend, backbone, classifier):
    trunk, outcome_head = open_backbone(golden.config, backbone)
    phi = backend.represent(golden.config, trunk, golden.batch.streams, None)
    scored = golden.batch.scored[..., None]
    return {
        "phi": phi,
        "treatment_logits": Head.of(classifier, phi.shape[-1], golden.config.head_hidden)(phi)
        * scored,
        "next_outcome": outcome_head(phi, golden.batch.treatments) * scored,
    }


def losses(golden, out):
    batch, logits, groups = golden.batch, out["treatment_logits"], golden.config.treatment_groups
    sums = [
        group_loss(
            out["next_outcome"], (0,) * golden.config.targets, batch.targets.outcomes, batch.scored
        ),
        group_loss(logits, groups, None, batch.scored) / len(groups),
        group_loss(logits, groups, batch.targets.labels, batch.scored) / len(groups),
    ]
    return torch.stack(sums) / golden.steps


def test_golden_outputs_and_losses(golden, any_backend):
    backend = any_backend
    out = outputs(golden, backend, golden.backbone, golden.classifier)
    for name, got in out.items():
        close(got, golden.data[f"out/{name}"], OUTPUTS, name)
    close(losses(golden, out), golden.data["out/losses"], OUTPUTS)


def test_golden_gradients(golden, any_backend):
    backend = any_backend
    flat = golden.backbone.requires_grad_(), golden.classifier.requires_grad_()
    outcome, confusion, _ = losses(golden, outputs(golden, backend, *flat))
    backbone, classifier = torch.autograd.grad(outcome + golden.settings["alpha"] * confusion, flat)
    layout = layout_of(golden.config)
    grads = layout.backbone.views(backbone) | layout.classifier.views(classifier)
    assert set(grads) == set(golden.weights)
    for name, got in grads.items():
        want = golden.data[f"grad/{name}"]
        largest = float(want.abs().max()) if want.numel() else 0
        close(got, want, GRADIENT_FLOOR + GRADIENT_SHARE * largest, name)


def test_golden_rollouts(golden, any_backend):
    trunk, head = layout_of(golden.config).split(golden.backbone)
    streams = golden.batch.streams
    origins, plans = golden.data["rollout/origins"], golden.data["rollout/plans"].float()
    histories = Streams(streams.values, streams.static, origins + 1, origins + 1)
    phi, cache = any_backend.prefill(golden.config, trunk, histories)
    unit = torch.arange(len(origins)).repeat_interleave(len(plans))
    unscaled = Outcome("y", Level(0.0, 1.0), gaps=False, late=False, nonnegative=False)
    rollout = Rollout(
        Start(cache, unit.numpy(), (origins[unit] + 1).numpy(), phi[unit, origins[unit]]),
        streams.values[1][unit, origins[unit]].double().numpy(),
        plans.repeat(len(origins), 1, 1).numpy(),
        (unscaled,) * golden.config.targets,
    )
    runner = Runner(golden.config, any_backend, trunk, head)
    got = torch.from_numpy(any_backend.roll_out(runner, rollout))
    close(got.unflatten(0, (len(origins), -1)), golden.data["rollout/outcomes"], OUTPUTS)


def test_golden_training_steps(golden, any_backend):
    backend = any_backend
    settings, want = golden.settings, golden.data["train/losses"]
    learner = Balancer((0,) * golden.config.targets)
    optimisers = Optimiser.of(golden.backbone), Optimiser.of(golden.classifier)
    trainer = Trainer(golden.config, backend, learner, *optimisers, ema_decay=settings["ema_decay"])
    rates = {"learning_rate": settings["learning_rate"], "alpha": settings["alpha"]}
    got = [trainer.step(golden.batch, mean_steps=golden.steps, **rates) for _ in want]
    close(torch.stack(got), want, TRAINING)
    out = outputs(golden, backend, trainer.backbone.average, trainer.heads.average)
    for name in ("next_outcome", "treatment_logits"):
        close(out[name], golden.data[f"train/{name}"], TRAINING, name)


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_golden_outputs_of_the_public_module(golden, name):
    network, streams = ctfast.Network(golden.config, backend=name), golden.batch.streams
    for key, view in network.named_weights().items():
        view.copy_(golden.weights[key])
    out = network(
        golden.batch.treatments,
        *streams.values[1:],
        static=streams.static,
        lengths=streams.lengths,
        splits=streams.splits,
    )
    for key, got in out._asdict().items():
        close(got, golden.data[f"out/{key}"], OUTPUTS, key)
