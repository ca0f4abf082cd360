"""Defines the interface's longer calls in plain PyTorch, from its basic ones. Kernels fuse them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctfast.base.hashing import WORD, absorb
from ctfast.engine.backends import interface
from ctfast.engine.backends.interface import Backend, Branches, Objective, Regression, Runner
from ctfast.engine.nn import joint
from ctfast.engine.nn.batches import Streams
from ctfast.engine.nn.columns import Columns
from ctfast.engine.nn.config import Config
from ctfast.engine.nn.encodings import Outcome, decode, decode_from
from ctfast.engine.nn.heads import Head, group_loss
from ctfast.engine.nn.joint import covariate_inputs, draw_covariate, draw_outcome, treatment_inputs
from ctfast.engine.nn.plan_head import PlanHead, unroll
from ctfast.engine.nn.regimes import Regimes

Unroll = Callable[[PlanHead, Tensor, Tensor, Tensor], Tensor]
Values = dict[str, Tensor]  # each column, as last measured or given, in each draw
_BLOCK = 8  # steps, by which a forked future's room grows
_SECOND_CHANCE = WORD  # picks a random number that no link takes


def _with_room(branches: Branches) -> Branches:
    """Makes room in the branches for the next step, and the rest of its block."""
    own = branches.own[:, : (branches.taken // _BLOCK + 1) * _BLOCK]
    if own.shape[1] == branches.taken:
        own = F.pad(own, (0, 0, 0, _BLOCK))
    return replace(branches, own=own)


@dataclass(frozen=True)
class DecodeState:
    """Holds the growing ends of some futures: their branches, and Φ at the latest step of each."""

    runner: Runner
    branches: Branches
    phi: Tensor

    @staticmethod
    def at(runner: Runner, start: interface.Start, room: int) -> "DecodeState":
        """Starts futures at their origins, with room for that many steps."""
        row, seen = map(runner.tensor, (start.row, start.seen))
        return DecodeState(runner, Branches.at(start.cache, row, seen, room), start.phi)

    def select(self, index: np.ndarray) -> "DecodeState":
        """Forks, drops and reorders the futures. Most of their empty room is not copied."""
        chosen = self.runner.tensor(index)
        return DecodeState(self.runner, _with_room(self.branches).select(chosen), self.phi[chosen])

    def overwrite(self, to: Tensor, of: Tensor) -> None:
        """Makes some futures copies of others from the same origins, and moves none of the rest."""
        own = self.branches.own[:, : self.branches.taken]
        own[to] = own[of]
        self.phi[to] = self.phi[of]

    def advanced(self, *inputs: Tensor) -> "DecodeState":
        """Takes one step, with these inputs for each stream. The covariates may be left out."""
        branches = self.branches.with_covariates() if len(inputs) == 3 else self.branches
        if branches.taken == branches.own.shape[1]:
            branches = _with_room(branches)
        runner = self.runner
        phi = runner.backend.decode_step(runner.config, runner.trunk, branches, inputs)
        return DecodeState(runner, branches.advanced(), phi)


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
def roll_out(runner: Runner, rollout: interface.Rollout) -> np.ndarray:
    """Defines Backend.roll_out."""
    decoding = DecodeState.at(runner, rollout.start, rollout.plans.shape[1] - 1)
    level, plans = map(runner.tensor, (rollout.level, rollout.plans))
    return mean_levels(decoding, rollout.outcomes, level, plans).cpu().numpy()


@torch.inference_mode()
def extend(runner: Runner, cache: interface.Cache, steps: interface.NextSteps) -> np.ndarray:
    """Defines Backend.extend."""
    config = runner.config
    streams = np.split(steps.inputs, np.cumsum(config.widths), 1)[:-1]
    row, seen, *inputs = (runner.tensor(x.copy()) for x in (steps.row, steps.seen, *streams))
    branches = Branches.at(cache, row, seen, room=1).with_covariates(bool(config.covariates))
    phi = runner.backend.decode_step(config, runner.trunk, branches, tuple(inputs))
    cache.memory[row, :, seen] = branches.own[:, 0]
    return phi.cpu().numpy()


def forecast(
    backend: Backend, head: PlanHead, columns: Columns, asked: interface.Forecast
) -> np.ndarray:
    """Defines Backend.forecast."""
    phi, values, level, plans = asked
    if isinstance(phi, np.ndarray):
        phi = interface.send(phi, head.weights.device)
    regimes = plans.shape[1]
    each = np.broadcast_to(plans, (len(phi), *plans.shape[1:])).copy().reshape(-1, *plans.shape[2:])
    results = backend.unroll(
        head, phi.repeat_interleave(regimes, 0), values.repeat(regimes, 0), each
    )
    levels = decode_from(columns.outcomes, results, level.repeat(regimes, 0))
    return levels.reshape(len(phi), regimes, *levels.shape[1:])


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
    if regression.next_phi is None and len(regression.factors) > 1:
        next_phi, next_values = (x.roll(-1, 1) for x in (phi, regression.values))
        regression = replace(regression, next_phi=next_phi, next_values=next_values)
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
    if objective.phi is not None:
        objective.phi.copy_(phi.detach())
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


class Step(NamedTuple):
    """Holds one step of all draws."""

    means: Tensor  # [draws, outcomes]
    drawn: Tensor
    values: Values  # after it
    inputs: tuple[Tensor, ...]  # for each stream
    replaced: Tensor  # the draws that ended there, and go on as copies of others


def survivors(ended: Tensor) -> Tensor:
    """Gives the flat index of the draw that each of [queries, draws] goes on as: the next of its
    query that has not ended, counting from itself and wrapping round, or else itself."""
    queries, draws = ended.shape
    own = torch.arange(2 * draws, device=ended.device)
    alive = torch.where(ended.repeat(1, 2), 2 * draws, own)
    following = alive.flip(1).cummin(1).values.flip(1)[:, :draws]
    chosen = torch.where(following < 2 * draws, following % draws, own[:draws])
    return (chosen + draws * torch.arange(queries, device=ended.device)[:, None]).flatten()


def spared(hazard: Tensor, keys: Tensor, step: int, count: int) -> Tensor:
    """One of a query's draws in turn has a second chance of going on. If a draw could never stand
    in for itself, the sturdy would be favoured too much, and risks from few draws would be too low.
    """
    in_turn = torch.arange(len(keys), device=keys.device) % count == step % count
    return in_turn & (absorb(keys, _SECOND_CHANCE).double() / 2**32 > hazard)


def latest_inputs(columns: Columns, values: Values) -> tuple[Tensor, Tensor, Tensor]:
    """Gives each stream's inputs, as if all these values had just been measured."""
    treatments = torch.hstack([treatment_inputs(t, values[t.name]) for t in columns.treatments])
    outcomes = [y.inputs(values[y.name], values[y.name]) for y in columns.outcomes]
    covariates = [covariate_inputs(x, values[x.name], values[x.name]) for x in columns.covariates]
    return treatments, torch.hstack(outcomes), torch.hstack([treatments[:, :0], *covariates])


@dataclass(frozen=True)
class Draws:
    """Holds sampled futures. The `count` draws of a query lie side by side."""

    head: joint.JointHead
    decoding: DecodeState
    values: Values
    keys: Tensor
    count: int

    @staticmethod
    def at(runner: Runner, simulation: interface.Simulation) -> "Draws":
        """Starts a simulation's draws at their origins, with room for its horizon."""
        head = simulation.head
        queries, count = simulation.keys.shape
        query = np.arange(queries).repeat(count)
        decoding = DecodeState.at(runner, simulation.start[query], simulation.plans.shape[1] - 1)
        values = zip(head.columns.names, runner.tensor(simulation.values.T[:, query]), strict=True)
        keys = runner.tensor(simulation.keys.ravel().astype(np.int64))
        return Draws(head, decoding, dict(values), keys, count)

    def values_of(self, rows: np.ndarray | Tensor) -> Values:
        return {name: x[rows] for name, x in self.values.items()}

    def select(self, rows: np.ndarray) -> "Draws":
        decoding = self.decoding.select(rows)
        return replace(self, decoding=decoding, values=self.values_of(rows), keys=self.keys[rows])

    def _predict(
        self, rows: np.ndarray | slice, treatments: Tensor, latest: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor]:
        """Gives some rows' encoded means of the outcomes, and the covariates' anchors."""
        branches = self.decoding.branches
        means = self.decoding.runner.predict(self.decoding.phi[rows], treatments)
        static = branches.cache.static[branches.unit[rows]]
        return self.head.anchors(means, treatments, latest, static)

    def expected(self, rows: np.ndarray, treatments: Tensor) -> Tensor:
        """Gives the mean next outcomes of some rows, from the treatments' inputs. None moves."""
        values = self.values_of(rows)
        encoded, _ = self._predict(rows, treatments, latest_inputs(self.head.columns, values))
        pairs = zip(self.head.columns.outcomes, encoded.T, strict=True)
        return torch.stack([y.decode(x, values[y.name]) for y, x in pairs], 1)

    def draw_step(self, planned: Tensor) -> Step:
        """Draws a step. `planned` has a row for each draw, and NaN for a natural treatment."""
        columns = self.head.columns
        values = dict(self.values)
        latest = latest_inputs(columns, values)
        context = self.head.last_step.context(self.decoding.phi, latest)
        keys = absorb(self.keys, self.decoding.branches.taken)
        draw = joint.Draw(self.head.chain, self.head.weights, context, keys)

        treatments = []
        for t, regime in zip(columns.treatments, planned.T, strict=True):
            values[t.name], x = joint.draw_treatment(draw, t, regime, values[t.name])
            treatments.append(x)
        encoded, anchors = self._predict(slice(None), torch.hstack(treatments), latest)

        means = torch.empty_like(encoded, dtype=torch.float64)
        drawn = torch.empty_like(means)
        outcomes = []
        ended = torch.zeros_like(keys, dtype=torch.bool)
        hazard = torch.zeros_like(means[:, 0])
        for k, y in enumerate(columns.outcomes):
            level = values[y.name]
            means[:, k] = y.decode(encoded[:, k], level)
            possible = ~ended if y.final else True
            drawn[:, k], values[y.name], x = draw_outcome(draw, y, encoded[:, k], level, possible)
            outcomes.append(x)
            if y.final:
                ended |= drawn[:, k] != 0
                hazard += means[:, k]

        covariates = []
        for feature, anchor in zip(columns.covariates, anchors.T, strict=True):
            values[feature.name], x = draw_covariate(draw, feature, anchor, values[feature.name])
            covariates.append(x)
        inputs = tuple(torch.hstack(x) for x in (treatments, outcomes, covariates) if x)
        replaced = ended & ~spared(hazard, keys, self.decoding.branches.taken, self.count)
        return Step(means, drawn, values, inputs, replaced)

    def through(self, step: Step) -> "Draws":
        """Moves on through a step. A draw that met a final event goes on as a copy of one that did
        not, with its own random numbers. So later steps are given survival, as the records' are."""
        moved = replace(self, decoding=self.decoding.advanced(*step.inputs), values=step.values)
        final = self.head.columns.final
        if not final:
            return moved
        sources = survivors(step.replaced.view(-1, self.count))
        (replaced,) = step.replaced.nonzero(as_tuple=True)
        moved.decoding.overwrite(replaced, sources[replaced])
        cleared = {name: torch.zeros_like(step.values[name]) for name in final}
        return replace(moved, values=moved.values_of(sources) | cleared)


@torch.inference_mode()
def simulate(runner: Runner, simulation: interface.Simulation) -> interface.Simulated:
    """Defines Backend.simulate. Unlike the kernels, it takes rules that are a user's functions."""
    queries, horizon, _ = simulation.plans.shape
    regimes = Regimes(simulation.plans, simulation.rule, simulation.rules)
    draws = Draws.at(runner, simulation)
    query = np.arange(queries).repeat(draws.count)
    means = []
    drawn = []
    trace = []
    for ahead in range(horizon):
        state = {name: x.cpu().numpy() for name, x in draws.values.items() if regimes.rules}
        state[draws.head.columns.counter] = np.full(len(query), ahead + 1.0)
        step = draws.draw_step(runner.tensor(regimes.at(ahead, query, state)))
        means.append(step.means)
        drawn.append(step.drawn)
        if simulation.traced:
            trace.append(torch.stack(list(step.values.values()), 1))
        if ahead + 1 < horizon:
            draws = draws.through(step)

    def by_query(steps: list[Tensor]) -> np.ndarray:
        return torch.stack(steps, 1).unflatten(0, (queries, -1)).cpu().numpy()

    return interface.Simulated(by_query(means), by_query(drawn), by_query(trace) if trace else None)
