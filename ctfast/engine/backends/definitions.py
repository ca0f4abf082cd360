"""Defines the interface's longer calls in plain PyTorch, from its basic ones. Kernels fuse them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.engine.backends import interface
from ctfast.engine.backends.decoding import DecodeState, Runner
from ctfast.engine.backends.interface import Backend, Cache, NextSteps, Objective, Regression
from ctfast.engine.backends.packing import send
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.config import Config
from ctfast.engine.nn.encodings import Outcome, decode
from ctfast.engine.nn.heads import Head, group_loss
from ctfast.engine.nn.plan_head import PlanHead, unroll

Unroll = Callable[[PlanHead, Tensor, Tensor, Tensor], Tensor]


def mean_step(
    decoding: DecodeState, outcomes: tuple[Outcome, ...], level: Tensor, treatments: Tensor
) -> tuple[DecodeState, Tensor]:
    """Takes a step of the mean rollout, which treats each predicted outcome as if it were seen."""
    level, inputs = decode(outcomes, decoding.runner.predict(decoding.phi, treatments), level)
    return decoding.advanced(treatments, inputs), level


def mean_levels(
    decoding: DecodeState, outcomes: tuple[Outcome, ...], level: Tensor, plans: Tensor
) -> Tensor:
    """Gives the whole mean rollout, [futures, horizon, outcomes]."""
    *earlier, last = plans.unbind(1)
    levels = []
    for treatments in earlier:
        decoding, level = mean_step(decoding, outcomes, level, treatments)
        levels.append(level)
    level, _ = decode(outcomes, decoding.runner.predict(decoding.phi, last), level)
    return torch.stack([*levels, level], 1)


@torch.inference_mode()
def roll_out(
    backend: Backend, config: Config, trunk: Tensor, head: Tensor, rollout: interface.Rollout
) -> np.ndarray:
    """Defines Backend.roll_out."""
    runner = Runner(config, backend, trunk, head)
    decoding = DecodeState.at(runner, rollout.start, rollout.plans.shape[1] - 1)
    level, plans = map(runner.tensor, (rollout.level, rollout.plans))
    return mean_levels(decoding, rollout.outcomes, level, plans).cpu().numpy()


@torch.inference_mode()
def extend(
    backend: Backend, config: Config, trunk: Tensor, cache: Cache, steps: NextSteps
) -> np.ndarray:
    """Defines Backend.extend."""
    row, seen, *inputs = (send(x, trunk.device) for x in (steps.row, steps.seen, *steps.inputs))
    branches = interface.Branches.at(cache, row, seen, 1).with_covariates(bool(config.covariates))
    phi = backend.decode_step(config, trunk, branches, tuple(inputs))
    cache.memory[row, :, seen] = branches.own[:, 0]
    return phi.cpu().numpy()


def _rows(x: Tensor, scored: Tensor) -> Tensor:
    """Flattens [batch, steps, ...] to [rows, ...], with 0 in the rows that are not scored."""
    flat = x.flatten(0, 1)
    return flat.where(scored.reshape(-1, *[1] * (flat.ndim - 1)), 0)


def depth_targets(regression: Regression, scored: Tensor, unroll: Unroll) -> Tensor:
    """Gives a regression's targets, as [rows, depth, outcomes]. A target of NaN is not known."""
    rows = partial(_rows, scored=scored)
    labels = rows(regression.labels)[:, None]
    if regression.plans.shape[2] == 1:
        return labels
    assert regression.next_phi is not None and regression.next_values is not None
    teacher = replace(regression.head, weights=regression.teacher.detach())
    start = rows(regression.next_phi.detach()), rows(regression.next_values)
    expected = unroll(teacher, *start, rows(regression.plans)[:, 1:])
    _, _, logit, _, _ = teacher.forms.T
    means = torch.where(logit > 0, expected.sigmoid(), expected)
    moved = rows(regression.shifts)[:, None] + rows(regression.ratios)[:, None] * means
    return torch.cat([labels, moved], 1)


def error_scales(forms: Tensor, results: Tensor) -> Tensor:
    """An error counts as a share of the level that has been reached, or far depths would drown out
    the near ones. The student's own level is known at the origin, so it does not bias the mean."""
    _, growth, _, _, _ = forms.T
    before = F.pad(results[:, :-1].detach(), (0, 0, 1, 0))
    return (1 + growth * before).clamp(min=1)


def at_risk(forms: Tensor, targets: Tensor) -> Tensor:
    """Gives the chance of reaching each depth, as [rows, depth], from targets without NaN."""
    _, _, _, final, _ = forms.T
    goes_on = (1 - (final * targets).sum(-1)).clamp(min=0)  # final outcomes exclude each other
    return F.pad(goes_on[:, :-1], (1, 0), value=1.0).cumprod(1)


def depth_losses(phi: Tensor, regression: Regression, scored: Tensor, unroll: Unroll) -> Tensor:
    """Gives a regression's loss at each depth. No shape depends on `scored`, so nothing waits."""
    rows = partial(_rows, scored=scored)
    forms = regression.head.forms
    _, _, logit, _, _ = forms.T
    results = unroll(regression.head, rows(phi), rows(regression.values), rows(regression.plans))
    targets = depth_targets(regression, scored, unroll)
    measured = ~targets.isnan()
    targets = targets.where(measured, 0)
    surprise = F.softplus(results) - results * targets
    errors = (results - targets) / error_scales(forms, results)
    losses = torch.where(logit > 0, surprise, errors.square()).where(measured, 0)
    return (rows(regression.weights)[:, None] * at_risk(forms, targets) * losses.sum(-1)).sum(0)


def residuals(phi: Tensor, regression: Regression, unroll: Unroll) -> Tensor:
    """Gives the signed errors that `depth_losses` counts, [rows, depth, outcomes], for one sequence
    whose steps are all scored. They are 0 where a target is not known."""
    forms = regression.head.forms
    _, _, logit, _, _ = forms.T
    results = unroll(regression.head, phi, regression.values[0], regression.plans[0])
    targets = depth_targets(regression, phi.new_ones(1, len(phi), dtype=torch.bool), unroll)
    errors = (targets - results.sigmoid().where(logit > 0, results)) / error_scales(forms, results)
    return errors.nan_to_num() * at_risk(forms, targets.nan_to_num())[..., None]


@torch.enable_grad()
def regress(
    phi: Tensor, regression: Regression, scored: Tensor, unroll: Unroll
) -> tuple[Tensor, ...]:
    """Defines Backend.regress by autograd. If Φ requires a gradient, that comes last."""
    weights = regression.head.weights.detach().requires_grad_()
    own = replace(regression, head=replace(regression.head, weights=weights))
    losses = depth_losses(phi, own, scored, unroll)
    wanted = [x for x in (weights, phi) if x.requires_grad]
    return losses.detach(), *torch.autograd.grad(losses, wanted, regression.factors)


@torch.enable_grad()
def differentiate(
    backend: Backend, config: Config, trunk: Tensor, streams: Streams, objective: Objective
) -> tuple[Tensor, Tensor]:
    """Defines Backend.differentiate by autograd."""
    trunk = trunk.detach().requires_grad_(objective.trains_trunk)
    heads = [term.head.detach().requires_grad_(term.learns) for term in objective.terms]
    phi = backend.represent(config, trunk, streams, objective.dropout)
    losses = []
    shares = []
    for term, flat in zip(objective.terms, heads, strict=True):
        read = phi.detach() if term.detached else phi
        inputs = (read,) if term.extra is None else (read, term.extra)
        results = Head.of(flat, sum(x.shape[-1] for x in inputs), config.head_hidden)(*inputs)
        loss = group_loss(results, term.groups, term.labels, objective.scored, term.weights)
        losses.append(loss[None])
        shares.append(term.factor * loss[None])
    if regression := objective.regression:
        heads.append(regression.head.weights.detach().requires_grad_(objective.trains_trunk))
        regression = replace(regression, head=replace(regression.head, weights=heads[-1]))
        losses.append(depth_losses(phi, regression, objective.scored, unroll))
        shares.append(regression.factors * losses[-1])
    total = torch.cat(shares).sum()
    wanted = [x for x in (trunk, *heads) if x.requires_grad]
    grads = torch.cat(torch.autograd.grad(total, wanted)) if wanted else trunk.new_empty(0)
    return torch.cat(losses).detach(), grads
