"""Many futures that advance a step at a time, and can be forked: means, or sampled trajectories."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.engine import Engine
from ctfast.backends.seam import Branches
from ctfast.base.hashing import absorb
from ctfast.methods.gformula.chain import Draw
from ctfast.methods.gformula.links import draw_covariate, draw_outcome, draw_treatment, remembered
from ctfast.rollout.histories import Present
from ctfast.rollout.origins import Start
from ctfast.table.features import Feature
from ctfast.table.schema import Schema


def _levels(schema: Schema, present: Present) -> np.ndarray:
    return np.stack([present.values[name] for name in schema.roles.outcomes], 1)


def _last_inputs(schema: Schema, present: Present) -> tuple[np.ndarray, np.ndarray]:
    """Of the treatments and the covariates. The latter's columns are contiguous."""
    values = present.values
    before = schema.treatment_inputs([values[name] for name in schema.roles.treatments])
    covariates = np.empty((sum(x.width for x in schema.covariates), len(before)), np.float32).T
    for feature, out in _columns(schema, covariates):
        feature.write(out, values[feature.name], values[feature.name])
    return np.nan_to_num(before), covariates


def _columns(schema: Schema, covariates: np.ndarray) -> Iterator[tuple[Feature, np.ndarray]]:
    ends = np.cumsum([x.width for x in schema.covariates])
    return zip(schema.covariates, np.split(covariates, ends, 1), strict=False)


@dataclass(frozen=True)
class Step:
    """Each array is [futures, outcomes]."""

    mean: np.ndarray  # of the next outcomes, given each future so far
    drawn: np.ndarray  # their values in it
    present: Present  # afterwards
    inputs: tuple[np.ndarray, ...]  # of each stream


@dataclass(frozen=True)
class Futures:
    schema: Schema
    engine: Engine
    start: Start
    branches: Branches
    phi: Tensor
    present: Present
    draws: int  # that many futures side by side are of one history and plan

    @staticmethod
    def at(
        schema: Schema, engine: Engine, start: Start, present: Present, room: int, draws: int
    ) -> "Futures":
        row, seen = engine.tensors(start.row, start.seen)
        branches = Branches.at(start.cache, row, seen, room)
        return Futures(schema, engine, start, branches, start.phi, present, draws)

    def select(self, index: np.ndarray) -> "Futures":
        (chosen,) = self.engine.tensors(index)
        branches, phi = self.branches.select(chosen), self.phi[chosen]
        return replace(self, branches=branches, phi=phi, present=self.present[index])

    def expected(self, index: np.ndarray, treatments: np.ndarray) -> np.ndarray:
        """The mean next outcomes of some futures, under [len(index), treatments]."""
        chosen, inputs = self.engine.tensors(
            index, self.schema.treatment_inputs(list(treatments.T))
        )
        prediction = self.engine.predict(self.phi[chosen], inputs)
        present = self.present[index]
        if self.engine.lines:
            prediction += self._lined(inputs, present, *_last_inputs(self.schema, present))[0]
        return self.schema.decode(prediction, _levels(self.schema, present))[0]

    def _lined(
        self, planned: Tensor, present: Present, before: np.ndarray, covariates: np.ndarray
    ) -> list[np.ndarray]:
        assert self.engine.lines is not None
        pairs = zip(self.schema.outcomes, _levels(self.schema, present).T, strict=True)
        outcomes = np.hstack([outcome.inputs(level, level) for outcome, level in pairs])
        streams = tuple(self.engine.tensors(before, outcomes, covariates))
        return [x.cpu().numpy() for x in self.engine.lines(planned, streams)]

    def step(self, treatments: np.ndarray) -> Step:
        """`treatments` is [futures, treatments]. Sampled futures draw those that are NaN."""
        if self.engine.joint:
            return self._sampled(treatments)
        inputs = self.schema.treatment_inputs(list(treatments.T))
        prediction = self.engine.predict(self.phi, *self.engine.tensors(inputs))
        mean, outcomes = self.schema.decode(prediction, _levels(self.schema, self.present))
        values = dict(zip(self.schema.roles.outcomes, mean.T, strict=True))
        return Step(mean, mean, Present(values), (inputs, outcomes))

    def after(self, step: Step) -> "Futures":
        branches = self.branches.with_covariates(len(step.inputs) == 3)
        phi = self.engine.advance(self.start.cache, branches, *self.engine.tensors(*step.inputs))
        later = replace(self, branches=branches.advanced(), phi=phi, present=step.present)
        return later._surviving() if self.engine.joint and self.schema.final else later

    def _surviving(self) -> "Futures":
        """A future that met a final event becomes a copy of the next draw that did not, with its
        own random numbers. So later steps are given survival, as the records' are."""
        events = [self.present.values[name] == 1 for name in self.schema.final]
        ended = np.any(events, 0).reshape(-1, self.draws)
        own, turns = np.arange(self.draws), np.arange(2 * self.draws)
        alive = np.where(np.tile(ended, 2), len(turns), turns)
        donor = np.minimum.accumulate(alive[:, ::-1], 1)[:, ::-1][:, own]
        donor = np.where(donor < len(turns), donor % self.draws, own)
        copies = self.select((donor + self.draws * np.arange(len(ended))[:, None]).ravel())
        values = copies.present.values | {name: np.zeros(ended.size) for name in self.schema.final}
        return replace(copies, present=Present(values, self.present.keys))

    def _sampled(self, planned: np.ndarray) -> Step:
        schema, engine, values = self.schema, self.engine, dict(self.present.values)
        assert engine.joint is not None and self.present.keys is not None
        before, covariates = _last_inputs(schema, self.present)
        seen = engine.tensors(before, covariates[:, remembered(schema)])
        keys = absorb(self.present.keys, self.branches.taken)
        draw = Draw(*engine.joint, torch.cat([self.phi, *seen], 1), keys)

        for treatment, course in zip(schema.treatments, planned.T, strict=True):
            values[treatment.name] = draw_treatment(draw, treatment, course, values[treatment.name])
        treatments = schema.treatment_inputs([values[name] for name in schema.roles.treatments])
        (given,) = engine.tensors(treatments)
        prediction = engine.predict(self.phi, given)
        if engine.lines:
            added, anchors = self._lined(given, self.present, before, covariates)
            prediction += added
        mean, drawn, outcomes = np.empty(prediction.shape), np.empty(prediction.shape), []
        for k, outcome in enumerate(schema.outcomes):
            level = values[outcome.name]
            mean[:, k] = outcome.decode(prediction[:, k], level)
            drawn[:, k], values[outcome.name], x = draw_outcome(
                draw, outcome, prediction[:, k], level
            )
            outcomes.append(x)
        for k, (feature, out) in enumerate(_columns(schema, covariates)):
            anchor = anchors[:, k] if engine.lines else out[:, 0]
            values[feature.name] = draw_covariate(draw, feature, anchor, values[feature.name], out)
        inputs = (treatments, np.hstack(outcomes), np.ascontiguousarray(covariates))
        return Step(
            mean, drawn, Present(values, self.present.keys), inputs[: len(engine.config.widths)]
        )
