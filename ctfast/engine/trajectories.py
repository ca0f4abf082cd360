"""Holds units' values as arrays: what the engine trains on, and starts its rollouts from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ctfast.engine.backends.interface import Runner
from ctfast.engine.nn.batches import EncodedUnits, Targets, carried_forward, ranges, starts_of
from ctfast.engine.nn.columns import Columns
from ctfast.engine.nn.memory import memory_of
from ctfast.engine.nn.regression import Design, logistic
from ctfast.engine.prefill import Chunk, Snapshot, origin_keys, origins_in_chunks

_RATE_CELLS = 1 << 22  # about as many are read to learn the rate of events
_BLOCK = 1 << 17  # cells that are encoded together, so that they stay in a CPU's cache


@dataclass(frozen=True, eq=False)
class Trajectories:
    """Units lie end to end, with a row for each step. Values are float64 numbers or level codes,
    and NaN where nothing was measured."""

    columns: Columns
    lengths: np.ndarray  # each unit's number of steps
    before: np.ndarray  # [steps, treatments]: given just before each step; at a first, perhaps NaN
    measured: Mapping[str, np.ndarray]  # each outcome and covariate
    static: Mapping[str, np.ndarray]  # with a row for each unit
    censored: np.ndarray  # the steps at which a unit was no longer seen
    closing: np.ndarray  # those from which no future goes on: censored, or with a final outcome
    # For each unit, the share that was seen of the period whose events its last step holds.
    last_seen: np.ndarray | None = field(default=None, kw_only=True)

    @cached_property
    def starts(self) -> np.ndarray:
        """Gives the row of each unit's first step."""
        return starts_of(self.lengths)

    @cached_property
    def keys(self) -> np.ndarray:
        """Gives each unit a uint32, from which its draws follow."""
        return np.arange(len(self.lengths), dtype=np.uint32)

    @cached_property
    def classes(self) -> np.ndarray:
        """Gives `before` as levels or dose bins, with -1 where it is not known."""
        return self.columns.treatment_classes(self.before)

    @cached_property
    def covariates(self) -> dict[str, np.ndarray]:
        """Gives each covariate as last measured."""
        names = (x.name for x in self.columns.covariates)
        return {name: carried_forward(self.measured[name], self.starts) for name in names}

    @property
    def covariates_change(self) -> bool:
        """Tells whether any covariate has two values within one unit."""
        each = (self.measured[x.name] for x in self.columns.covariates)
        ends = ((np.fmin.reduceat(x, self.starts), np.fmax.reduceat(x, self.starts)) for x in each)
        return any((lowest < highest).any() for lowest, highest in ends)

    @cached_property
    def encoded(self) -> EncodedUnits:
        """Encodes all the steps, a block at a time."""
        columns = self.columns
        config = columns.config()
        measured = [self.measured[x.name] for x in columns.outcomes + columns.covariates]
        total = len(self.before)
        streams = tuple(np.empty((total, width), np.float32) for width in config.widths)
        levels = np.empty((total, config.targets))
        is_first = np.zeros(total, bool)
        is_first[self.starts] = True
        last = np.full((len(measured), 1), np.nan)  # as carried into the block
        size = max(_BLOCK // sum(config.widths), 1024)
        for rows in (slice(begin, begin + size) for begin in range(0, total, size)):
            values = np.hstack([last, [x[rows] for x in measured]])
            restarts = np.flatnonzero(np.tile(np.append(True, is_first[rows]), len(values)))
            carried = carried_forward(values.ravel(), restarts).reshape(values.shape)
            previous = np.where(is_first[rows], np.nan, carried[: config.targets, :-1])
            now = carried[:, 1:].T, np.isnan(values[:, 1:]).T, previous.T
            inputs = columns.step_inputs(self.before[rows], *now)
            for stream, own in zip(streams, inputs, strict=False):
                stream[rows] = own
            levels[rows] = carried[: config.targets, 1:].T
            last = carried[:, -1:]
        np.nan_to_num(streams[0], copy=False)
        static = np.reshape([self.static[x.name] for x in columns.static], (-1, len(self.lengths)))
        static_inputs = columns.static_inputs(static.T)
        return EncodedUnits(self.starts, self.lengths, streams, static_inputs, levels)

    @cached_property
    def next_weights(self) -> np.ndarray:
        """Gives how far the outcomes after each step count. A period that was survived for only the
        share f counts as the odds of an event by then, over those by its end. That is about f."""
        seen = np.ones(len(self.before))
        if self.last_seen is None or (self.last_seen == 1).all():
            return seen
        last = self.starts + self.lengths - 1
        seen[last - 1] = self.last_seen
        ended = np.roll(np.any([self.measured[x] == 1 for x in self.columns.events], 0), -1)
        partly = np.flatnonzero((seen < 1) & ~ended)
        at_risk = seen * ~np.roll(self.censored, -1)
        at_risk[last] = 0
        rates = self._rates(partly, ended & (at_risk > 0), at_risk).clip(1e-9, 50)
        weights = np.ones(len(seen))
        weights[partly] = np.expm1(rates * seen[partly]) / np.expm1(rates)
        return weights

    def _rates(self, rows: np.ndarray, ended: np.ndarray, at_risk: np.ndarray) -> np.ndarray:
        """Predicts the rate of events after some rows, from their inputs, their treatments and the
        rate at their step. It is the odds of a classifier of events against time at risk."""
        unit = np.arange(len(self.lengths)).repeat(self.lengths)
        step = ranges(0, self.lengths)
        overall = (ended.sum() + 0.5) / at_risk.sum()
        by_step = np.log(
            (np.bincount(step, ended) + 1) / (np.bincount(step, at_risk) * overall + 1)
        )

        def design(some: np.ndarray) -> Design:
            inputs = self.encoded.inputs(unit[some], step[some])
            return Design.plain(inputs, self.encoded.streams[0][some + 1], by_step[step[some]])

        known = np.random.default_rng(0).permutation(np.flatnonzero(at_risk))
        known = known[: _RATE_CELLS // len(design(known[:1]).groups)]
        both = np.append(known, known[ended[known]])
        is_event = np.arange(len(both)) >= len(known)
        coefficients = logistic(design(both), is_event, np.where(is_event, 1, at_risk[both]))
        return np.exp(design(rows).x @ coefficients, dtype=float)

    def targets(self) -> Targets:
        """Gives each step's next treatments and outcomes, as training scores them."""
        outcomes = [
            outcome.encoding.target(np.roll(self.measured[outcome.name], -1), level)
            for outcome, level in zip(self.columns.outcomes, self.encoded.levels.T, strict=True)
        ]
        following = np.roll(self.before, -1, 0).T
        labels = [t.labels(x) for t, x in zip(self.columns.treatments, following, strict=True)]
        return Targets(*(np.stack(x, 1, dtype=np.float32) for x in (labels, outcomes)))

    def outcomes_at(self, rows: np.ndarray | slice) -> np.ndarray:
        """Gives the outcomes that were measured at some rows, on a last axis."""
        return np.stack([self.measured[name][rows] for name in self.columns.outcome_names], -1)

    def snapshot(self, unit: np.ndarray, step: np.ndarray, *, whole: bool) -> Snapshot:
        """Gives every column if `whole`, and otherwise the outcomes and the step's inputs."""
        rows = self.starts[unit] + step
        values = dict(zip(self.columns.outcome_names, self.encoded.levels[rows].T, strict=True))
        if not whole:
            return Snapshot(values, inputs=self.encoded.inputs(unit, step))
        values |= zip(self.columns.names, self.before[rows].T, strict=False)
        values |= {name: x[rows] for name, x in self.covariates.items()}
        values |= {name: x[unit] for name, x in self.static.items()}
        return Snapshot(values, origin_keys(self.keys[unit], step))

    def chunks(
        self, runners: list[Runner], unit: np.ndarray, step: np.ndarray, floats: int, whole: bool
    ) -> Iterator[Chunk]:
        memory = memory_of(self.columns, runners[0].config)
        rows, origin = np.unique(self.encoded.starts[unit] + step, return_inverse=True)
        sums = memory.at(self.encoded, rows)
        readers = (origins_in_chunks(x, self.encoded, unit, step, floats) for x in runners)
        for read in zip(*readers, strict=True):
            which, _ = read[0]
            starts = {runner: start for runner, (_, start) in zip(runners, read, strict=True)}
            snapshot = self.snapshot(unit[which], step[which], whole=whole)
            if snapshot.inputs is not None:
                inputs = memory.straighten(np.hstack([snapshot.inputs, sums[origin[which]]]))
                snapshot = replace(snapshot, inputs=inputs)
            yield Chunk(which, starts, snapshot)
