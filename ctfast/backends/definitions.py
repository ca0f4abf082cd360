"""The seam's longer calls, defined in plain PyTorch from its basic ones. Backends may fuse them."""

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.engine import Engine, Tips
from ctfast.backends.seam import Backend, Objective, Rollout
from ctfast.nn.config import Config
from ctfast.nn.encodings import Outcome, decode
from ctfast.nn.heads import Head, group_loss
from ctfast.nn.series import Streams


def mean_step(
    tips: Tips, outcomes: tuple[Outcome, ...], level: Tensor, treatments: Tensor
) -> tuple[Tips, Tensor]:
    """One step of the mean rollout, which takes each predicted outcome as if it had been seen."""
    level, inputs = decode(outcomes, tips.engine.predict(tips.phi, treatments), level)
    return tips.advanced(treatments, inputs), level


@torch.inference_mode()
def roll_out(
    backend: Backend, config: Config, trunk: Tensor, head: Tensor, rollout: Rollout
) -> np.ndarray:
    """Backend.roll_out, with everything on the device until the end."""
    engine = Engine(config, backend, trunk, head)
    *earlier, last = engine.tensor(rollout.plans).unbind(1)
    tips = Tips.at(engine, rollout.start, len(earlier))
    level = engine.tensor(rollout.level)
    levels = []
    for treatments in earlier:
        tips, level = mean_step(tips, rollout.outcomes, level, treatments)
        levels.append(level)
    level, _ = decode(rollout.outcomes, engine.predict(tips.phi, last), level)
    return torch.stack([*levels, level], 1).cpu().numpy()


@torch.enable_grad()
def differentiate(
    backend: Backend, config: Config, trunk: Tensor, streams: Streams, objective: Objective
) -> tuple[Tensor, Tensor]:
    """Backend.differentiate, by autograd."""
    trunk = trunk.detach().requires_grad_(objective.trains_trunk)
    heads = [term.head.detach().requires_grad_(term.learns) for term in objective.terms]
    phi = backend.represent(config, trunk, streams, objective.dropout)
    losses = []
    for term, flat in zip(objective.terms, heads, strict=True):
        inputs = (phi,) if term.extra is None else (phi, term.extra)
        results = Head.of(flat, sum(x.shape[-1] for x in inputs), config.head_hidden)(*inputs)
        losses.append(group_loss(results, term.groups, term.labels, objective.scored, term.weights))
    shares = [term.factor * loss for term, loss in zip(objective.terms, losses, strict=True)]
    total = torch.stack(shares).sum()
    wanted = [x for x in (trunk, *heads) if x.requires_grad]
    grads = torch.cat(torch.autograd.grad(total, wanted)) if wanted else trunk.new_empty(0)
    return torch.stack(losses).detach(), grads
