"""The plan head's step: it learns the next outcome, and what its average expects from there."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from ctfast.backends import definitions
from ctfast.backends.seam import Backend, Objective, Regression, Term
from ctfast.methods.iterated.cell import Blueprint
from ctfast.methods.iterated.courses import random_courses
from ctfast.methods.iterated.settling import far_error
from ctfast.methods.iterated.values import values_of
from ctfast.methods.protocol import Constants
from ctfast.methods.step import FarError, Learner, Scalars, Trainer
from ctfast.nn.columns import Columns
from ctfast.nn.config import Config
from ctfast.nn.layout import layout_of
from ctfast.nn.plan_head import Cell, PlanHead
from ctfast.nn.series import Batch

_COURSES = 2048
_NEAR = 12  # depths that every row trains
_FAR_WORK = 0.6  # of the deeper ones together, as a share of the work of those
_TILE = 48  # rows that a CPU thread takes at once
_CHECKED = 10_000  # held-out rows, at most
_GOLDEN = 0.6180339887  # its multiples spread evenly between 0 and 1


def _of_rows(regression: Regression, index: Tensor) -> Regression:
    """With some of its steps, which `index`, [batch, steps], numbers through the whole batch."""
    skipped = "head", "teacher", "factors"
    arrays = {name: x for name, x in vars(regression).items() if name not in skipped}
    return replace(regression, **{name: x.flatten(0, 1)[index] for name, x in arrays.items()})


def _unroller(backend: Backend) -> definitions.Unroll:
    def unroll(head: PlanHead, phi: Tensor, values: Tensor, plans: Tensor) -> Tensor:
        arrays = (x.numpy(force=True) for x in (values, plans))
        return torch.from_numpy(backend.unroll(head, phi, *arrays)).to(phi.device)

    return unroll


class Regressor(Learner):
    """The outcome head trains too, without row weights. It answers no plan, but it keeps Φ
    informative about the usual rows, which the weights play down."""

    loss_names = ("outcome_loss", "plan_loss")

    def __init__(
        self,
        columns: Columns,
        config: Config,
        blueprint: Blueprint,
        constants: Constants,
        depth: int,
        on: torch.device,
    ) -> None:
        self.config = config
        self.outcome_groups = columns.outcome_groups
        self.memory = blueprint.memory
        # Iterating a regression on means is the g-formula of a linear model only for numbers.
        if constants and not any(self.outcome_groups):
            readings = constants["linear.step.weight"][: config.targets, blueprint.sizes.linear :]
            self.can_stay_linear = bool(readings[:, : config.treatments].any(0).all())
        self.decays = blueprint.decays(scarce=not self.can_stay_linear).to(on)
        self.unlearned = blueprint.head(torch.zeros_like(self.decays), constants)
        self.scales = blueprint.fixed_and_scales[1].to(on)
        courses = self.memory.with_curves(random_courses(columns, _COURSES, depth, constants))
        self.courses = torch.from_numpy(courses).to(on)
        self.depth = depth
        self.near = min(depth, _NEAR)
        shares = 1 / torch.arange(1.0, depth + 1, device=on)  # later targets rest on earlier ones
        self.shares = shares / shares[: self.near].sum()

    def _head(self, learned: Tensor) -> PlanHead:
        weights = self.unlearned.weights.addcmul(self.scales, learned)
        return replace(self.unlearned, weights=weights)

    def _first_depth(self, learned: Tensor, batch: Batch) -> Regression:
        """Of the next outcome, under the treatment that was given."""
        targets = batch.targets
        head = self._head(learned)
        return Regression(
            head=head,
            teacher=head.weights,
            values=values_of(self.memory, batch.streams, targets.sums),
            next_phi=None,
            next_values=None,
            plans=self.memory.with_curves(batch.treatments)[:, :, None],
            labels=targets.outcomes,
            shifts=targets.shifts,
            ratios=targets.ratios,
            weights=targets.weights[..., 0],
            factors=self.shares[:1],
        )

    def _taught(self, trainer: Trainer, learned: Tensor, batch: Batch) -> tuple[Regression, Tensor]:
        """The same, with all that the teacher needs; and the teacher's Φ."""
        backbone, teacher = trainer.averages()
        trunk, _ = layout_of(self.config).split(backbone)
        phi = trainer.backend.represent(self.config, trunk, batch.streams, None)
        first = self._first_depth(learned, batch)
        first = replace(first, next_phi=phi.roll(-1, 1), next_values=first.values.roll(-1, 1))
        return replace(first, teacher=self._head(teacher).weights), phi

    def _deepened(self, first: Regression, keys: Tensor, factors: Tensor) -> Regression:
        """Each row takes the random plan that its key names, after its own treatment."""
        plans = self.courses[:, : len(factors)][keys % _COURSES]
        plans[:, :, :1] = first.plans
        return replace(first, plans=plans, factors=factors)

    def _far_depths(
        self, first: Regression, scored: Tensor, keys: Tensor, update: Tensor, factor: Tensor
    ) -> tuple[Regression, Tensor]:
        """On a few rows, which are drawn by their weights and stand for all; and those rows."""
        tiles = max(round(scored.numel() * _FAR_WORK * _NEAR / self.depth / _TILE), 1)
        weights = first.weights.where(scored, 0).flatten().double().cumsum(0)
        spacing = weights[-1] / (tiles * _TILE)
        draws = torch.arange(tiles * _TILE, device=scored.device) + update * _GOLDEN % 1
        index = torch.searchsorted(weights, spacing * draws, right=True)
        index = index.clamp(max=len(weights) - 1).view(tiles, _TILE)
        drawn = replace(_of_rows(first, index), weights=spacing.float().repeat(tiles, _TILE))
        factors = self.shares * factor
        factors[: self.near] = 0
        return self._deepened(drawn, keys.flatten()[index], factors), index

    def learn(self, trainer: Trainer, batch: Batch, scalars: Scalars) -> Tensor:
        update, _, _ = scalars.schedule
        factor = trainer.scaled(scalars.per_step)
        trunk, head = layout_of(self.config).split(trainer.backbone.weights)
        labels = batch.targets.outcomes
        term = Term(head, self.outcome_groups, labels, batch.treatments, factor, learns=True)
        first, phi = self._taught(trainer, trainer.heads.weights, batch)
        keys = batch.targets.keys[..., 0].long() + update.long()  # another plan at every update
        near = self._deepened(first, keys, self.shares[: self.near] * factor)
        objective = Objective((term,), batch.scored, scalars.dropouts[0], True, near)
        losses, grad = trainer.backend.differentiate(self.config, trunk, batch.streams, objective)
        plan_loss = losses[1:] @ self.shares[: self.near]
        if self.depth > self.near:
            far, index = self._far_depths(first, batch.scored, keys, update, factor)
            scored = batch.scored.flatten()[index]
            far_losses, far_grad = trainer.backend.regress(phi.flatten(0, 1)[index], far, scored)
            grad[-len(far_grad) :] += far_grad
            plan_loss += far_losses[self.near :] @ self.shares[self.near :]

        grad = trainer.unscaled(trainer.total(grad))
        backbone_grad, head_grad = grad.split([len(trainer.backbone.weights), len(self.decays)])
        trainer.decay(trainer.heads, self.decays, scalars)
        trainer.update(trainer.backbone, backbone_grad, scalars)
        trainer.update(trainer.heads, head_grad * self.scales, scalars)
        return torch.stack([losses[0], plan_loss]) * scalars.per_step

    def validation_loss(self, trainer: Trainer, batch: Batch) -> Tensor:
        """Only the first depth has a target that stands still."""
        backbone, head = trainer.averages()
        trunk, _ = layout_of(self.config).split(backbone)
        objective = Objective((), batch.scored, regression=self._first_depth(head, batch))
        losses, _ = trainer.backend.differentiate(self.config, trunk, batch.streams, objective)
        return losses[0]

    def _residuals(self, trainer: Trainer, batch: Batch, share: float) -> tuple[Tensor, Tensor]:
        """The arguments of `far_error`, for about that share of the rows, chosen by weight."""
        first, phi = self._taught(trainer, trainer.heads.average, batch)
        keys = batch.targets.keys[..., 0].long()
        chosen = batch.scored & (keys.double() * _GOLDEN % 1 < share * first.weights)
        chosen &= ~first.shifts[..., 0].isnan()
        index = chosen.flatten().nonzero().T
        rows = self._deepened(_of_rows(first, index), keys.flatten()[index], self.shares)
        values, plans = rows.values[0], rows.plans[0]
        phi = phi.flatten(0, 1)[index[0]]
        states = Cell.of(rows.head).start(phi, values).linear
        known = torch.cat([torch.ones_like(values[:, :1]), plans[:, 0], states], 1)
        if not len(known):
            return known, known.new_empty(0, self.depth, rows.head.sizes.outcomes)
        return known, definitions.residuals(phi, rows, _unroller(trainer.backend))

    @torch.no_grad()
    def far_error(self, trainer: Trainer, batches: Iterable[Batch], rows: int) -> FarError | None:
        if self.depth == 1 or not self.unlearned.sizes.linear:
            return None
        share = min(_NEAR / self.depth, _CHECKED / rows)
        parts = zip(*(self._residuals(trainer, batch, share) for batch in batches), strict=True)
        known, residuals = map(torch.cat, parts)
        return far_error(known, residuals, trainer.total)
