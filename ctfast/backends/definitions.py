"""The seam's longer calls, defined in plain PyTorch from its basic ones. Backends may fuse them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.backends.engine import Engine, Tips
from ctfast.backends.seam import Backend, Objective, Regression, Rollout
from ctfast.nn.chain import Chain, Examples
from ctfast.nn.config import Config
from ctfast.nn.encodings import Outcome, decode
from ctfast.nn.heads import Head, group_loss
from ctfast.nn.plan_head import Cell, PlanHead
from ctfast.nn.series import Streams

Unroll = Callable[[Cell, Tensor, Tensor, Tensor], Tensor]


def mean_step(
    tips: Tips, outcomes: tuple[Outcome, ...], level: Tensor, treatments: Tensor
) -> tuple[Tips, Tensor]:
    """One step of the mean rollout, which takes each predicted outcome as if it had been seen."""
    level, inputs = decode(outcomes, tips.engine.predict(tips.phi, treatments), level)
    return tips.advanced(treatments, inputs), level


def mean_levels(tips: Tips, outcomes: tuple[Outcome, ...], level: Tensor, plans: Tensor) -> Tensor:
    """The whole mean rollout, [futures, horizon, outcomes]."""
    *earlier, last = plans.unbind(1)
    levels = []
    for treatments in earlier:
        tips, level = mean_step(tips, outcomes, level, treatments)
        levels.append(level)
    level, _ = decode(outcomes, tips.engine.predict(tips.phi, last), level)
    return torch.stack([*levels, level], 1)


@torch.inference_mode()
def roll_out(
    backend: Backend, config: Config, trunk: Tensor, head: Tensor, rollout: Rollout
) -> np.ndarray:
    """Backend.roll_out."""
    engine = Engine(config, backend, trunk, head)
    tips = Tips.at(engine, rollout.start, rollout.plans.shape[1] - 1)
    level, plans = map(engine.tensor, (rollout.level, rollout.plans))
    return mean_levels(tips, rollout.outcomes, level, plans).cpu().numpy()


def chain_losses(
    backend: Backend, chain: Chain, weights: Tensor, rows: Examples
) -> tuple[Tensor, Tensor]:
    """Backend.chain_losses."""
    return chain.losses(weights, rows)


def regress(
    config: Config, phi: Tensor, regression: Regression, scored: Tensor, unroll: Unroll
) -> Tensor:
    """A regression's loss at each depth. No shape depends on `scored`, so nothing waits for it."""

    def rows(x: Tensor) -> Tensor:
        """From [batch, steps, ...], with 0 in those that are not scored."""
        flat = x.flatten(0, 1)
        return flat.where(scored.reshape(-1, *[1] * (flat.ndim - 1)), 0)

    def next_rows(x: Tensor) -> Tensor:
        return rows(F.pad(x[:, 1:], (0, 0, 0, 1)))

    cell = Cell.of(config, regression.head)
    _, growth, logit, final = cell.forms.T
    plans = rows(regression.plans)
    results = unroll(cell, rows(phi), rows(regression.values), plans)
    targets = rows(regression.labels)[:, None]
    if regression.teacher_phi is not None and plans.shape[1] > 1:
        teacher = Cell.of(config, PlanHead(regression.teacher.detach(), cell.forms))
        start = next_rows(regression.teacher_phi.detach()), next_rows(regression.values)
        expected = unroll(teacher, *start, plans[:, 1:])
        means = torch.where(logit > 0, expected.sigmoid(), expected)
        moved = rows(regression.shifts)[:, None] + rows(regression.ratios)[:, None] * means
        targets = torch.cat([targets, moved], 1)

    measured = ~targets.isnan()
    targets = targets.where(measured, 0)
    surprise = F.softplus(results) - results * targets
    # An error counts as a share of the level that has been reached, or far depths would drown out
    # the near ones. The student's own level is known at the origin, so it does not bias the mean.
    before = F.pad(results[:, :-1].detach(), (0, 0, 1, 0))
    errors = (results - targets) / (1 + growth * before).clamp(min=1)
    losses = torch.where(logit > 0, surprise, errors.square()).where(measured, 0)
    goes_on = (1 - (final * targets).sum(-1)).clamp(min=0)  # final outcomes exclude each other
    at_risk = F.pad(goes_on[:, :-1], (1, 0), value=1.0).cumprod(1)
    return (rows(regression.weights)[:, None] * at_risk * losses.sum(-1)).sum(0)


@torch.enable_grad()
def differentiate(
    backend: Backend,
    config: Config,
    trunk: Tensor,
    streams: Streams,
    objective: Objective,
) -> tuple[Tensor, Tensor]:
    """Backend.differentiate, by autograd."""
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
        regression = replace(regression, head=PlanHead(heads[-1], regression.head.forms))
        losses.append(regress(config, phi, regression, objective.scored, Cell.unroll))
        shares.append(regression.factors * losses[-1])
    total = torch.cat(shares).sum()
    wanted = [x for x in (trunk, *heads) if x.requires_grad]
    grads = torch.cat(torch.autograd.grad(total, wanted)) if wanted else trunk.new_empty(0)
    return torch.cat(losses).detach(), grads
