"""An objective's gradients on the Triton backend. Autograd would add a launch for every cut, join
and factor, so it serves only the plan head."""

import torch
import triton
from torch import Tensor

from ctfast.backends.definitions import depth_losses, regress
from ctfast.backends.seam import Objective, Term
from ctfast.kernels.heads import ROWS, Labels, head_backward, head_forward, maps_of, score_
from ctfast.kernels.linear import Linear, Sums, Then
from ctfast.kernels.plan_head import unroll
from ctfast.kernels.trunk import Trunk
from ctfast.nn.heads import Head
from ctfast.nn.layout import layout_of
from ctfast.nn.series import Streams


def _labels(term: Term, scored: Tensor) -> Labels:
    factor = term.factor
    if not isinstance(factor, Tensor):
        factor = torch.full((), factor, device=scored.device)
    rows = (None if x is None else x.float().contiguous() for x in (term.labels, term.weights))
    return Labels(term.groups, scored.contiguous(), factor.float(), *rows)


def _regress(phi: Tensor, objective: Objective) -> tuple[Tensor, ...]:
    """The depths' losses and, if the trunk trains, the gradients of the plan head and of Φ."""
    assert objective.regression is not None
    if not objective.trains_trunk:
        return (depth_losses(phi, objective.regression, objective.scored, unroll),)
    return regress(phi.detach().requires_grad_(), objective.regression, objective.scored, unroll)


@torch.no_grad()
def _differentiate(
    trunk: Trunk, streams: Streams, objective: Objective, recompute: bool
) -> tuple[Tensor, Tensor]:
    """Backend.differentiate."""
    config = trunk.config
    terms = objective.terms
    tape = trunk.forward(streams, objective.trains_trunk, recompute)
    phi = tape.ends.phi
    sizes = [layout_of(config).trunk.size * objective.trains_trunk]
    sizes += [len(term.head) * term.learns for term in terms]
    sums = Sums(sum(sizes), objective.scored.numel(), phi.device)
    tiles = phi.new_empty(len(terms), triton.cdiv(objective.scored.numel(), ROWS))

    planned = _regress(phi, objective) if objective.regression else ()
    dphi = planned[2].contiguous()[None] if len(planned) > 1 else None
    for term, losses, own in zip(terms, tiles, sums.first.split(sizes)[1:], strict=True):
        x = (phi if term.extra is None else torch.cat([phi, term.extra.float()], -1))[None]
        head = Head.of(term.head, x.shape[-1], config.head_hidden)
        hidden, results = head_forward(head, x)
        grad = score_(results, _labels(term, objective.scored), losses)
        teaches = objective.trains_trunk and not term.detached
        if term.learns or teaches:
            into = Head.of(own, x.shape[-1], config.head_hidden) if term.learns else None
            dhidden = head_backward(head, x, hidden, grad, sums, into)
        if teaches:
            of_phi = Linear(maps_of(head)[0].weight[..., : phi.shape[-1]], None)
            dphi = of_phi.backward(dhidden, Then.NOTHING if dphi is None else Then.ADD, out=dphi)

    if objective.trains_trunk:
        grads, _ = trunk.backward(tape, torch.zeros_like(phi) if dphi is None else dphi[0], sums)
    else:
        grads = sums.total()
    if not planned:
        return tiles.sum(1), grads
    return torch.cat([tiles.sum(1), planned[0]]), torch.cat([grads, *planned[1:2]])
