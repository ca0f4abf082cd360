"""Drawn futures: each step samples the treatments, the outcomes and the covariates in turn."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctfast.backends.engine import Engine, Tips
from ctfast.backends.seam import Start
from ctfast.base.hashing import absorb
from ctfast.methods.gformula.chain import Chain, Draw
from ctfast.methods.gformula.line import Lines
from ctfast.methods.gformula.links import draw_covariate, draw_outcome, draw_treatment, remembered
from ctfast.methods.gformula.odds import Odds
from ctfast.methods.protocol import Sampling, Snapshot, Stretch
from ctfast.nn.encodings import decode
from ctfast.table.features import Feature
from ctfast.table.plans import Courses
from ctfast.table.schema import Schema

_SECOND_CHANCE = 2**32 - 1  # picks a random number that no link takes


def _columns(schema: Schema, covariates: np.ndarray) -> Iterator[tuple[Feature, np.ndarray]]:
    """Each covariate, with a view of its own inputs."""
    ends = np.cumsum([x.width for x in schema.covariates])
    return zip(schema.covariates, np.split(covariates, ends, 1), strict=False)


class _Latest(NamedTuple):
    """The inputs of each future's latest step."""

    treatments: np.ndarray
    covariates: np.ndarray  # each column is contiguous

    @staticmethod
    def of(schema: Schema, snapshot: Snapshot) -> "_Latest":
        values = snapshot.values
        treatments = schema.treatment_inputs(values[name] for name in schema.roles.treatments)
        width = sum(x.width for x in schema.covariates)
        covariates = np.empty((len(treatments), width), np.float32, order="F")
        for feature, out in _columns(schema, covariates):
            feature.write(out, values[feature.name], values[feature.name])
        return _Latest(np.nan_to_num(treatments), covariates)


class _Step(NamedTuple):
    """One step of all draws."""

    answers: Stretch
    inputs: tuple[np.ndarray, ...]  # for each stream
    replaced: np.ndarray  # the draws that ended there, and go on as copies of others


def survivors(ended: np.ndarray) -> np.ndarray:
    """For flags of [queries, draws], the flat index of the draw that each goes on as: the next of
    its query that has not ended, counting from itself and wrapping round. If none is left, itself.
    """
    draws = ended.shape[1]
    own = np.arange(ended.size)
    first = own - own % draws
    alive = np.append(np.flatnonzero(~ended), ended.size)  # the last stands for "none"
    onward = alive[np.searchsorted(alive, own)]
    wrapped = alive[np.searchsorted(alive, first)]
    return np.select([onward < first + draws, wrapped < first + draws], [onward, wrapped], own)


@dataclass(frozen=True)
class Sampler:
    """See protocol.Predictor."""

    schema: Schema
    engine: Engine
    chain: Chain
    weights: dict[str, Tensor]  # of the joint head
    lines: Lines | None
    odds: Odds | None
    member: int

    def futures(self, start: Start, snapshot: Snapshot, room: int, sampling: Sampling) -> "Draws":
        """A query's random numbers follow from its key, and so are the same under every plan."""
        assert snapshot.keys is not None
        query = np.arange(len(start.row)).repeat(sampling.draws)
        draw = np.arange(sampling.draws, dtype=np.uint32) + self.member * sampling.draws
        keys = absorb(snapshot.keys[:, None], sampling.seed, draw).ravel()
        tips = Tips.at(self.engine, start[query], room)
        return Draws(self, tips, Snapshot(snapshot[query].values, keys), sampling.draws)

    @torch.inference_mode()
    def follow(
        self, start: Start, snapshot: Snapshot, courses: Courses, sampling: Sampling
    ) -> Iterator[Stretch]:
        queries, horizon, _ = courses.values.shape
        course = np.arange(queries).repeat(sampling.draws)
        futures = self.futures(start, snapshot, horizon - 1, sampling)
        for ahead in range(horizon):
            counter = {self.schema.roles.own_name("step"): np.full(len(course), ahead + 1.0)}
            planned = courses.at(ahead, course, futures.snapshot.values | counter)
            step = futures.draw_step(planned)
            yield step.answers
            if ahead + 1 < horizon:
                futures = futures.through(step)

    def predict(
        self,
        tips: Tips,
        rows: np.ndarray | slice,
        treatments: np.ndarray,
        snapshot: Snapshot,
        latest: _Latest | None,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """For some rows of the tips: the encoded means of the outcomes, and the covariates' anchors
        if there are lines."""
        given = self.engine.tensor(treatments)
        means = self.engine.predict(tips.phi[rows], given)
        if self.lines is None and self.odds is None:
            return means.cpu().numpy(), None
        latest = latest or _Latest.of(self.schema, snapshot)
        values = snapshot.values
        levels = np.hstack([y.inputs(values[y.name], values[y.name]) for y in self.schema.outcomes])
        streams = tuple(map(self.engine.tensor, (latest.treatments, levels, latest.covariates)))
        if self.odds:
            branches = tips.branches
            means = means + self.odds(given, streams, branches.cache.static[branches.unit[rows]])
        if self.lines is None:
            return means.cpu().numpy(), None
        added, anchors = self.lines(given, streams)
        return (means + added).cpu().numpy(), anchors.cpu().numpy()


@dataclass(frozen=True)
class Draws:
    """Futures that are each `count` draws, side by side. See protocol.Futures."""

    sampler: Sampler
    tips: Tips
    snapshot: Snapshot
    count: int

    def _draws_of(self, index: np.ndarray) -> np.ndarray:
        return (index[:, None] * self.count + np.arange(self.count)).ravel()

    def select(self, index: np.ndarray) -> "Draws":
        rows = self._draws_of(index)
        return replace(self, tips=self.tips.select(rows), snapshot=self.snapshot[rows])

    def expected(self, index: np.ndarray, treatments: np.ndarray) -> np.ndarray:
        schema = self.sampler.schema
        rows = self._draws_of(index)
        snapshot = self.snapshot[rows]
        inputs = schema.treatment_inputs(treatments.repeat(self.count, 0).T)
        encoded, _ = self.sampler.predict(self.tips, rows, inputs, snapshot, None)
        levels, _ = decode(schema.outcomes, encoded, snapshot.matrix(schema.roles.outcomes))
        return levels.reshape(len(index), self.count, -1).mean(1)

    def after(self, treatments: np.ndarray) -> "Draws":
        return self.through(self.draw_step(treatments.repeat(self.count, 0)))

    def draw_step(self, planned: np.ndarray) -> _Step:
        """`planned` has a row for each draw. Where it is NaN, the treatment is drawn too."""
        sampler = self.sampler
        schema = sampler.schema
        values = dict(self.snapshot.values)
        latest = _Latest.of(schema, self.snapshot)
        seen = latest.treatments, latest.covariates[:, remembered(schema)]
        context = torch.cat([self.tips.phi, *map(sampler.engine.tensor, seen)], 1)
        keys = absorb(self.snapshot.keys, self.tips.branches.taken)
        draw = Draw(sampler.chain, sampler.weights, context, keys)

        for treatment, course in zip(schema.treatments, planned.T, strict=True):
            values[treatment.name] = draw_treatment(draw, treatment, course, values[treatment.name])
        treatments = schema.treatment_inputs(values[name] for name in schema.roles.treatments)

        encoded, anchors = sampler.predict(
            self.tips, slice(None), treatments, self.snapshot, latest
        )
        mean, drawn = np.empty((2, *encoded.shape))
        outcomes = []
        going_on = np.ones(len(encoded), bool)
        for k, outcome in enumerate(schema.outcomes):
            level = values[outcome.name]
            mean[:, k] = outcome.decode(encoded[:, k], level)
            is_final = outcome.name in schema.final
            possible = going_on if is_final else True
            drawn[:, k], values[outcome.name], x = draw_outcome(
                draw, outcome, encoded[:, k], level, possible
            )
            if is_final:
                going_on &= drawn[:, k] == 0
            outcomes.append(x)

        # Each covariate's next inputs are written over its latest ones.
        for k, (feature, out) in enumerate(_columns(schema, latest.covariates)):
            anchor = out[:, 0] if anchors is None else anchors[:, k]
            values[feature.name] = draw_covariate(draw, feature, anchor, values[feature.name], out)

        inputs = treatments, np.hstack(outcomes), np.ascontiguousarray(latest.covariates)
        shape = (-1, self.count, 1, len(schema.outcomes))
        after = Snapshot(values, self.snapshot.keys)
        stretch = Stretch(mean.reshape(shape).mean(1), drawn.reshape(shape), after)
        replaced = ~going_on & ~self._spared(mean, keys) if schema.final else ~going_on
        return _Step(stretch, inputs if schema.covariates else inputs[:2], replaced)

    def _spared(self, means: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """One draw in turn has a second chance of going on. If a draw could never stand in for
        itself, the sturdy would be favoured too much, and risks from few draws would be too low."""
        schema = self.sampler.schema
        ending = means[:, np.isin(schema.roles.outcomes, schema.final)].sum(1)
        in_turn = np.arange(len(keys)) % self.count == self.tips.branches.taken % self.count
        return in_turn & (absorb(keys, _SECOND_CHANCE) / 2**32 > ending)

    def through(self, step: _Step) -> "Draws":
        """After that step. A draw that met a final event goes on as a copy of one that did not,
        with its own random numbers. So later steps are given survival, as the records' are."""
        after = step.answers.snapshot
        assert after is not None
        tips = self.tips.advanced(*map(self.tips.engine.tensor, step.inputs))
        events = self.sampler.schema.final
        if not events:
            return replace(self, tips=tips, snapshot=after)
        copied = survivors(step.replaced.reshape(-1, self.count))
        replaced = np.flatnonzero(step.replaced)
        tips.overwrite(replaced, copied[replaced])
        values = after[copied].values | {name: np.zeros(len(copied)) for name in events}
        return replace(self, tips=tips, snapshot=Snapshot(values, after.keys))
