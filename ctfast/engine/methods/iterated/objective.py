"""Trains the plan head on the next outcome, and on what its own average expects from there."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ctfast.engine.backends import definitions
from ctfast.engine.backends.interface import Backend, Objective, Regression, Term
from ctfast.engine.methods.iterated.cell import Parametrisation
from ctfast.engine.methods.iterated.targets import random_regimes, values_of
from ctfast.engine.methods.protocol import USUAL_BATCH, Constants
from ctfast.engine.methods.step import FarError, Learner, Scalars, Total, Trainer
from ctfast.engine.nn.batches import Batch
from ctfast.engine.nn.config import layout_of
from ctfast.engine.nn.plan_head import Cell, PlanHead

_ROWS_PER_COLUMN = 20
_FULL_WEIGHT = 12  # later depths count in inverse proportion
_HARMLESS = 0.25
_SIGMAS = 4.0
_REGIMES = 2048
_NEAR = 4, 12  # the fewest and the most depths that every row trains
_FAR_WORK = 0.6  # of the deeper ones together, as a share of the work of those
_ENOUGH = 9000  # steps to train on, for each feature of Φ and each depth
_ROOM = 1.25  # times the rows that are expected to be drawn; a graph needs a fixed shape
_TILE = 48  # rows that a CPU thread takes at once
_CHECKED = 10_000  # held-out rows, at most
_GOLDEN = 0.6180339887  # its multiples spread evenly between 0 and 1


def far_error(known: Tensor, residuals: Tensor, total: Total) -> FarError:
    """Measures how much of the [rows, depth, outcomes] residuals is explained by what is `known`,
    which is [rows, columns] with the most telling column first.

    The first depth's residuals are taken out. They are noise, or else an error that the validation
    loss already shows.
    """
    rows = int(total(known.new_tensor([len(known)])))
    _, depth, outcomes = residuals.shape
    first = residuals[:, 0].double()
    later = residuals[:, 1:].flatten(1).double()
    x = torch.cat([first, known[:, : rows // _ROWS_PER_COLUMN]], 1)
    gram = total(x.T @ x)
    root = torch.linalg.cholesky(gram + torch.diag(1e-6 * (1 + gram.diagonal())))
    basis = torch.linalg.solve_triangular(root, x.T, upper=False)  # its rows are orthonormal
    components = total(basis @ later)
    left = later - basis.T @ components
    by_chance = total(basis[outcomes:].square().sum(0) @ left.square())
    explained = components[outcomes:].square().sum(0)

    depths = torch.arange(2, depth + 1, device=x.device)
    weights = (_FULL_WEIGHT / depths).clamp(max=1)[:, None] / outcomes
    weights = (weights / gram.diagonal()[:outcomes].clamp(min=1e-4 * max(rows, 1))).flatten()
    error = float(weights @ (explained - by_chance))
    noise = float(weights @ by_chance) * (2 / max(len(basis) - outcomes, 1)) ** 0.5
    return FarError(max(error, 0), error <= _HARMLESS + _SIGMAS * noise)


def _near_depths(depth: int, is_long: bool, batch_size: int | None) -> int:
    """Counts the depths that every row trains. A sample of the rows trains the rest, where that is
    less work. Slow effects and small batches need the most."""
    fewest, most = _NEAR
    is_small = batch_size is not None and batch_size < USUAL_BATCH
    near = most if is_long or is_small else min(max(depth // 3, fewest), most)
    return near if depth > (1 + _FAR_WORK) * near else depth


def _is_drawn(keys: Tensor, chances: Tensor) -> Tensor:
    """Draws each row with its chance, by its key alone."""
    return keys.double() * _GOLDEN % 1 < chances


def _of_rows(regression: Regression, phi: Tensor, index: Tensor) -> tuple[Tensor, Regression]:
    """Picks some steps of Φ and a regression. `index`, [batch, steps], numbers them through the
    batch."""
    own = index.flatten()
    following = (own + 1) % phi.shape[:2].numel()

    def picked(x: Tensor, rows: Tensor = own) -> Tensor:
        return x.flatten(0, 1).index_select(0, rows).unflatten(0, index.shape)

    names = "values", "plans", "labels", "shifts", "ratios", "weights"
    arrays: dict[str, Any] = {name: picked(getattr(regression, name)) for name in names}
    next_phi, next_values = (picked(x, following) for x in (phi, regression.values))
    return picked(phi), replace(regression, **arrays, next_phi=next_phi, next_values=next_values)


def _unroller(backend: Backend) -> definitions.Unroll:
    def unroll(head: PlanHead, phi: Tensor, values: Tensor, plans: Tensor) -> Tensor:
        arrays = (x.numpy(force=True) for x in (values, plans))
        return torch.from_numpy(backend.unroll(head, phi, *arrays)).to(phi.device)

    return unroll


class PlanHeadLearner(Learner):
    """Trains the plan head, and the outcome head too, without row weights. That answers no plan,
    but it keeps Φ informative about the usual rows, which the weights play down."""

    loss_names = ("outcome_loss", "plan_loss")

    def __init__(
        self,
        parametrisation: Parametrisation,
        constants: Constants,
        settings: dict[str, Any],
        on: torch.device,
    ) -> None:
        depth = settings["horizon"]
        columns = parametrisation.columns
        sizes = parametrisation.sizes
        self.outcome_groups = columns.outcome_groups
        self.memory = parametrisation.memory
        # Iterating a regression on means is the g-formula of a linear model only for numbers.
        if constants and not any(self.outcome_groups):
            readings = constants["linear.step.weight"][: sizes.outcomes, sizes.linear :]
            self.can_stay_linear = bool(readings[:, : self.memory.treatments].any(0).all())
        self.decays = parametrisation.decays(scarce=not self.can_stay_linear).to(on)
        self.unlearned = parametrisation.head(torch.zeros_like(self.decays), constants)
        self.scales = parametrisation.fixed_and_scales[1].to(on)
        regimes = self.memory.with_curves(random_regimes(columns, _REGIMES, depth, constants))
        self.regimes = torch.from_numpy(regimes).to(on)
        if not self.memory.is_long:  # a slow effect hardly shows in the score
            self.enough_steps = _ENOUGH * sizes.phi * max(depth, _FULL_WEIGHT)
        self.depth = depth
        self.near = _near_depths(depth, self.memory.is_long, settings["batch_size"])
        self.far_rows = _FAR_WORK * self.near / depth if depth > self.near else 0  # as a share
        shares = 1 / torch.arange(1.0, depth + 1, device=on)  # later targets rest on earlier ones
        self.shares = shares / shares[:_FULL_WEIGHT].sum()
        self.far_shares = self.shares * (torch.arange(depth, device=on) >= self.near)

    def _head(self, learned: Tensor) -> PlanHead:
        weights = self.unlearned.weights.addcmul(self.scales, learned)
        return replace(self.unlearned, weights=weights)

    def _first_depth(self, learned: Tensor, average: Tensor, batch: Batch) -> Regression:
        """Gives the regression of the next outcome, under the treatment that was given. The
        `average` weights are the teacher's."""
        targets = batch.targets
        return Regression(
            head=self._head(learned),
            teacher=self._head(average).weights,
            values=values_of(batch.streams, targets.sums),
            next_phi=None,
            next_values=None,
            plans=self.memory.with_curves(batch.treatments)[:, :, None],
            labels=targets.outcomes,
            shifts=targets.shifts,
            ratios=targets.ratios,
            weights=targets.weights[..., 0],
            factors=self.shares[:1],
        )

    def _deepened(self, first: Regression, keys: Tensor, factors: Tensor) -> Regression:
        """Each row takes the random plan that its key names, after its own treatment."""
        plans = self.regimes[:, : len(factors)].index_select(0, keys.flatten() % _REGIMES)
        plans = plans.unflatten(0, keys.shape)
        plans[:, :, :1] = first.plans
        return replace(first, plans=plans, factors=factors)

    def _drawn(self, weights: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Draws some rows by weight to stand for all. Gives their index and their weights, which
        are 0 in the room that is left. A row's key decides, whatever else is in its batch."""
        chosen = _is_drawn(keys, self.far_rows * weights)
        counts = chosen.flatten().cumsum(0)
        tiles = math.ceil(_ROOM * self.far_rows * len(counts) / _TILE) + 1
        places = torch.arange(tiles * _TILE, device=keys.device).view(tiles, _TILE)
        index = torch.searchsorted(counts, places, right=True).clamp(max=len(counts) - 1)
        crowding = (counts[-1] / places.numel()).clamp(min=1)
        standing_for = weights.take(index).clamp(min=1 / self.far_rows) * crowding
        return index, standing_for.where(places < counts[-1], 0)

    def learn(self, trainer: Trainer, batch: Batch, scalars: Scalars) -> Tensor:
        update, _, _ = scalars.schedule
        factor = trainer.scaled(scalars.per_step)
        config = trainer.config
        trunk, head = layout_of(config).split(trainer.backbone.weights)
        labels = batch.targets.outcomes
        term = Term(head, self.outcome_groups, labels, batch.treatments, factor, learns=True)
        first = self._first_depth(trainer.heads.weights, trainer.heads.average, batch)
        keys = batch.targets.keys[..., 0].long() + update.long()  # another plan at every update
        near = self._deepened(first, keys, self.shares[: self.near] * factor)
        shape = *batch.scored.shape, config.representation
        phi = labels.new_empty(shape) if self.far_rows else None
        objective = Objective((term,), batch.scored, scalars.dropouts[0], True, near, phi)
        losses, grad = trainer.backend.differentiate(config, trunk, batch.streams, objective)
        plan_loss = losses[1:] @ self.shares[: self.near]
        if phi is not None:
            index, weights = self._drawn(first.weights.where(batch.scored, 0), keys)
            phi, far = _of_rows(first, phi, index)
            far = self._deepened(far, keys.take(index), self.far_shares * factor)
            far = replace(far, weights=weights)
            far_losses, far_grad = trainer.backend.regress(phi, far, weights > 0)
            grad[-len(far_grad) :] += far_grad
            plan_loss += far_losses @ self.far_shares

        grad = trainer.unscaled(trainer.total(grad))
        backbone_grad, head_grad = grad.split([len(trainer.backbone.weights), len(self.decays)])
        trainer.decay(trainer.heads, self.decays, scalars)
        trainer.update(trainer.backbone, backbone_grad, scalars)
        trainer.update(trainer.heads, head_grad * self.scales, scalars)
        return torch.stack([losses[0], plan_loss]) * scalars.per_step

    def validation_loss(self, trainer: Trainer, batch: Batch) -> Tensor:
        """Scores only the first depth, since no other has a target that stands still."""
        backbone, head = trainer.averages()
        trunk, _ = layout_of(trainer.config).split(backbone)
        objective = Objective((), batch.scored, regression=self._first_depth(head, head, batch))
        losses, _ = trainer.backend.differentiate(trainer.config, trunk, batch.streams, objective)
        return losses[0]

    def _residuals(self, trainer: Trainer, batch: Batch, share: float) -> tuple[Tensor, Tensor]:
        """Gives the arguments of `far_error`, for about that share of the rows, drawn by weight."""
        trunk, _ = layout_of(trainer.config).split(trainer.backbone.average)
        phi = trainer.backend.represent(trainer.config, trunk, batch.streams, None)
        first = self._first_depth(trainer.heads.average, trainer.heads.average, batch)
        keys = batch.targets.keys[..., 0].long()
        chosen = batch.scored & _is_drawn(keys, share * first.weights)
        chosen &= ~first.shifts[..., 0].isnan()
        index = chosen.flatten().nonzero().T
        phi, rows = _of_rows(first, phi, index)
        rows = self._deepened(rows, keys.take(index), self.shares)
        phi, values, plans = phi[0], rows.values[0], rows.plans[0]
        states = Cell.of(rows.head).start(phi, values).linear
        known = torch.cat([torch.ones_like(values[:, :1]), plans[:, 0], states], 1)
        if not len(known):
            return known, known.new_empty(0, self.depth, rows.head.sizes.outcomes)
        return known, definitions.residuals(phi, rows, _unroller(trainer.backend))

    @torch.no_grad()
    def far_error(self, trainer: Trainer, batches: Iterable[Batch], rows: int) -> FarError | None:
        if self.depth == 1 or not self.unlearned.sizes.linear:
            return None
        share = min(_FULL_WEIGHT / self.depth, _CHECKED / rows)
        parts = zip(*(self._residuals(trainer, batch, share) for batch in batches), strict=True)
        known, residuals = map(torch.cat, parts)
        return far_error(known, residuals, trainer.total)
