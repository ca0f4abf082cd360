"""Gives G-computation's targets, and its step, in which the outcome and joint heads both learn."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctfast.engine.methods.gformula.terms import logistic_term_decays
from ctfast.engine.methods.protocol import weight_power
from ctfast.engine.methods.step import Learner, Scalars, Trainer
from ctfast.engine.nn.batches import Batch
from ctfast.engine.nn.columns import Feature, Treatment
from ctfast.engine.nn.config import Config
from ctfast.engine.nn.encodings import Outcome, cell_of, nearest
from ctfast.engine.nn.heads import group_loss, open_backbone
from ctfast.engine.nn.joint import Examples, JointHead, class_count, is_rounded
from ctfast.engine.trajectories import Trajectories

_LONGEST = 1.0  # of a gradient; a narrow component can make one batch's very long
_HEAVIEST = 20.0  # inverse propensity; a treatment with a chance below 5% weighs no more
_COVARIATES = 2  # however many there are, they weigh as much in the loss as this many


def _class_of(column: Treatment | Feature, values: np.ndarray) -> np.ndarray:
    """Gives each value's class. A number that training lacked counts as the nearest that it had."""
    if column.levels:
        return values
    return np.where(np.isnan(values), values, nearest(column.values, values))


def _ends(column: Outcome | Feature, x: np.ndarray) -> tuple[np.ndarray, ...]:
    return cell_of(x, column.values, column.tick) if is_rounded(column) else (x,)


class JointTargets(NamedTuple):
    """Holds what step t is trained to predict. An anchor is the number that a link's draws start
    from; those of the outcomes and covariates come from JointHead.anchors."""

    outcomes: np.ndarray  # Y(t + 1), encoded
    values: np.ndarray  # of each link; NaN where it is absent
    tops: np.ndarray  # of the cell of each rounded link, whose bottom is its value
    dose_anchors: np.ndarray  # for each treatment, the last dose
    next_outcomes: np.ndarray  # the outcome stream at t + 1
    next_covariates: np.ndarray  # the covariate stream at t + 1
    reached: np.ndarray  # how many of the links are scored
    seen: np.ndarray  # how far the step's results count


def _reached(data: Trajectories) -> np.ndarray:
    """Counts each step's scored links. A chain stops where its unit does, so the later links are
    those of a unit that goes on, whatever the table has on a closing row."""
    columns = data.columns
    treatments = len(columns.treatments)
    outcomes = columns.outcome_names
    reached = treatments + len(outcomes) + len(columns.covariates) * ~data.closing
    for name in reversed(columns.final):
        reached[data.measured[name] == 1] = treatments + outcomes.index(name) + 1
    reached[data.censored] = treatments
    return np.roll(reached, -1)


def joint_targets(data: Trajectories) -> JointTargets:
    columns = data.columns
    encoded = data.encoded
    rows = len(encoded.levels)
    nothing = np.zeros(rows, np.float32)
    values = []
    tops = []
    dose_anchors = []
    for treatment, before in zip(columns.treatments, data.before.T, strict=True):
        given = np.roll(before, -1)
        counted = bool(class_count(treatment))
        dose = np.where(given == 0, np.nan, (given - treatment.centre) / treatment.scale)
        values.append(_class_of(treatment, given) if counted else dose)
        dose_anchors.append(nothing if counted else np.nan_to_num(treatment.inputs(before)[:, 0]))
    for outcome, level in zip(columns.outcomes, encoded.levels.T, strict=True):
        ends = _ends(outcome, np.roll(data.measured[outcome.name], -1))
        value, *top = (outcome.encoding.target(end, level) for end in ends)
        values.append(value)
        tops += top
    reached = _reached(data)
    for feature in columns.covariates:
        x = data.measured[feature.name]
        counted = bool(class_count(feature))
        ends = _ends(feature, np.where(reached > len(values), np.roll(x, -1), np.nan))
        value, *top = (_class_of(feature, e) if counted else feature.compressed(e) for e in ends)
        values.append(value)
        tops += top

    def joined(parts: list[np.ndarray]) -> np.ndarray:
        return np.array(parts, np.float32).reshape(len(parts), rows).T.copy()

    return JointTargets(
        data.targets().outcomes,
        joined(values),
        joined(tops),
        joined(dose_anchors),
        np.roll(encoded.streams[1], -1, 0),
        np.roll(encoded.streams[2], -1, 0) if columns.covariates else joined([]),
        joined([reached]),
        joined([data.next_weights]),
    )


def _as_rows(*parts: Tensor) -> Tensor:
    """Joins some [batch, steps, width] tensors into one [batch * steps, all widths]."""
    return torch.cat(parts, -1).flatten(0, 1)


def _inverse_propensities(trainer: Trainer, surprise: Tensor, scored: Tensor) -> Tensor:
    """Gives row weights with a mean of 1. A plan also gives treatments where the records seldom do,
    and errors there would otherwise count for little in training."""
    weights = surprise.detach().exp().clamp(max=_HEAVIEST).view_as(scored) * scored
    total, count = trainer.total(torch.stack([weights.sum(), scored.sum()]))
    return weights * (count / total.clamp(min=1))


class JointLearner(Learner):
    """Trains the backbone and the joint head together, on the likelihood of each step."""

    loss_names = ("outcome_loss", "joint_loss", "treatment_loss")

    def __init__(self, config: Config, head: JointHead) -> None:
        """Takes the head's columns, chain and fixed terms. The weights are the trainer's."""
        self._head = head
        self._decays = logistic_term_decays(head.columns, config).to(head.weights.device)

    def _losses(
        self, trainer: Trainer, weights: tuple[Tensor, ...], batch: Batch, scalars: Scalars | None
    ) -> Tensor:
        """Gives the three summed losses, for the weights of a backbone and a joint head. Without a
        training step's scalars, nothing is dropped out and all rows weigh the same."""
        backbone, joint = weights
        columns = self._head.columns
        dropout = scalars.dropouts[0] if scalars else None
        streams = batch.streams.values
        targets = batch.targets

        # The outcome head gives each outcome's mean, on which its link is then centred.
        trunk, head = open_backbone(trainer.config, backbone)
        phi = trainer.backend.represent(trainer.config, trunk, batch.streams, dropout)
        means, covariate_anchors = self._head.anchors(
            head(phi, batch.treatments), batch.treatments, streams, batch.streams.static
        )

        # Every link is scored on the records' value, given the records' values of those before it.
        examples = Examples(
            context=_as_rows(self._head.last_step.context(phi, streams)),
            inputs=_as_rows(batch.treatments, targets.next_outcomes, targets.next_covariates),
            values=_as_rows(targets.values),
            anchors=_as_rows(targets.dose_anchors, means.detach(), covariate_anchors),
            tops=_as_rows(targets.tops),
        )
        by_link, surprise = trainer.backend.chain_losses(self._head.chain, joint, examples)
        link = torch.arange(len(by_link), device=by_link.device)[:, None]
        by_link = by_link * (link < targets.reached.flatten())
        treatments = len(columns.treatments)
        others = len(columns.covariates)
        by_role = by_link.split([treatments, len(columns.outcomes), others])
        of_treatments, of_outcomes, of_covariates = (x.sum(0) for x in by_role)
        of_results = of_outcomes + of_covariates * _COVARIATES / max(others, _COVARIATES)

        # The treatments' own loss is never weighted, since the weights come from it.
        rows = scored = batch.scored.float()
        if scalars:
            power = weight_power(columns)
            rows = _inverse_propensities(trainer, power * surprise[:treatments].sum(0), scored)
        rows = rows * targets.seen[..., 0]
        groups = columns.outcome_groups
        outcome_loss = group_loss(means, groups, targets.outcomes, batch.scored, rows)
        joint_loss = of_results @ rows.flatten()
        treatment_loss = of_treatments @ scored.flatten() / treatments
        return torch.stack([outcome_loss, joint_loss, treatment_loss])

    @torch.enable_grad()
    def learn(self, trainer: Trainer, batch: Batch, scalars: Scalars) -> Tensor:
        optimisers = trainer.backbone, trainer.heads
        weights = tuple(x.weights.detach().requires_grad_() for x in optimisers)
        losses = self._losses(trainer, weights, batch, scalars) * scalars.per_step
        grad = torch.cat(torch.autograd.grad(trainer.scaled(losses.sum()), weights))
        grad = trainer.unscaled(trainer.total(grad))
        grad /= (grad.norm() / _LONGEST).clamp(min=1)
        if self._head.logistic:
            trainer.decay(trainer.backbone, self._decays, scalars)
        for optimiser, part in zip(optimisers, grad.split([len(x) for x in weights]), strict=True):
            trainer.update(optimiser, part, scalars)
        return losses.detach()

    @torch.no_grad()
    def validation_loss(self, trainer: Trainer, batch: Batch) -> Tensor:
        """Sums all three losses, since a rollout needs every link."""
        return self._losses(trainer, trainer.averages(), batch, None).sum()
