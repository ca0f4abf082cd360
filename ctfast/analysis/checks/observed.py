"""Picks origins in the records, and tells what was observed after them, allowing for censoring."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ctfast.base import limits
from ctfast.base.errors import EmptyInput, whole
from ctfast.data.files import Table
from ctfast.data.plans.question import Origins, find_origins, with_marks
from ctfast.data.table.panel import step_counts
from ctfast.data.table.schema import Histories, Schema
from ctfast.engine.nn.regimes import Regimes
from ctfast.engine.rollout import Ensemble, risks_of


@dataclass(frozen=True)
class ObservedOrigins:
    """Holds origins in a table, so that forecasts can be compared with the rows after them."""

    histories: Histories
    unit: np.ndarray
    step: np.ndarray

    @staticmethod
    def read(schema: Schema, table: Table, origins: Origins, horizon: int) -> "ObservedOrigins":
        horizon = whole("horizon", horizon, 1, limits.HORIZON)
        panel = schema.read(table)
        unit, step = find_origins(with_marks(schema, table, origins), panel.timeline, schema.roles)
        has_later = step < step_counts(panel, schema.roles)[unit] - 1
        if not has_later.any():
            raise EmptyInput("no origin has a later row to be scored on; choose earlier origins")
        unit = unit[has_later]
        step = step[has_later]
        return ObservedOrigins(Histories.through(schema, panel, unit, step + horizon), unit, step)

    @staticmethod
    def held_out(histories: Histories, kept: np.ndarray | None, most: int) -> "ObservedOrigins":
        """Draws from the origins after each unit's `kept` training steps. With None, all count."""
        begin = 0 if kept is None else np.maximum(kept - 1, 0)
        return ObservedOrigins.drawn(histories, begin, histories.lengths, most)

    @staticmethod
    def drawn(
        histories: Histories, begin: np.ndarray | int, end: np.ndarray, most: int
    ) -> "ObservedOrigins":
        """Takes each unit's steps from `begin` to before `end`, or a seeded sample of `most`."""
        counts = np.maximum(np.minimum(end, histories.lengths - 1) - begin, 0)
        total = int(counts.sum())
        ends = counts.cumsum()
        picks = np.sort(np.random.default_rng(0).choice(total, min(total, most), replace=False))
        unit = np.searchsorted(ends, picks, side="right")
        return ObservedOrigins(histories, unit, picks - (ends - counts - begin)[unit])

    def __getitem__(self, index: np.ndarray | slice) -> "ObservedOrigins":
        return ObservedOrigins(self.histories, self.unit[index], self.step[index])

    def half(self) -> np.ndarray:
        """Marks the origins of half of the units, or the first half of a single unit's."""
        units, unit = np.unique(self.unit, return_inverse=True)
        if len(units) == 1:
            return np.arange(len(unit)) < len(unit) // 2
        return np.random.default_rng(0).permutation(len(units))[unit] % 2 == 0

    def horizon_seen(self, horizon: int) -> int:
        """Shortens a horizon to the most steps that follow any of the origins."""
        return min(horizon, int((self.histories.lengths[self.unit] - 1 - self.step).max()))

    @property
    def rows(self) -> np.ndarray:
        """Gives each origin's row in the histories' arrays."""
        return self.histories.starts[self.unit] + self.step

    @property
    def summaries(self) -> list[np.ndarray]:
        return self.histories.encoded.summaries(self.unit, self.step)

    def event_times(self) -> "EventTimes":
        """Tells how long each origin was followed, and which event ended that."""
        histories = self.histories
        events = histories.schema.events
        last = histories.timeline.last[self.unit]
        happened = np.array([histories.measured[name][last] == 1 for name in events])
        seen = np.maximum(last - self.rows - histories.censored[last], 0)
        event = np.where(happened.any(0) & (seen > 0), happened.argmax(0), -1)
        last_weight = np.where(histories.censored[last], 1, histories.next_weights[last - 1])
        return EventTimes(seen, event, len(events), last_weight)

    def factual(self, ensemble: Ensemble, horizon: int) -> Iterator[tuple[np.ndarray, ...]]:
        """Yields chunks: which origins, their answers, the measured outcomes, and the levels at the
        origins. After a unit's last step, its last treatments go on."""
        histories = self.histories
        for chunk in ensemble.chunks(histories, self.unit, self.step, horizon):
            unit = self.unit[chunk.which, None]
            steps = self.step[chunk.which, None] + np.arange(1, horizon + 1)
            rows = histories.starts[unit] + np.minimum(steps, histories.lengths[unit] - 1)
            answers = ensemble.answer(chunk, Regimes(histories.before[rows]))
            truth = histories.outcomes_at(rows)
            truth[steps >= histories.lengths[unit]] = np.nan
            levels = chunk.snapshot.matrix(histories.schema.outcome_names)
            yield chunk.which, answers, truth, levels[:, None]

    def next_step(self, ensemble: Ensemble) -> np.ndarray:
        """Gives the forecasts of the next step, [origins, outcomes]."""
        forecasts = np.empty((len(self.unit), len(self.histories.schema.outcomes)))
        for which, answers, _, _ in self.factual(ensemble, horizon=1):
            forecasts[which] = answers[:, 0]
        return forecasts


@dataclass(frozen=True)
class EventTimes:
    """Holds right-censored times to competing events, one for each origin."""

    seen: np.ndarray  # how many later steps have known events
    event: np.ndarray  # the index of the event at the last of those, or -1 if there was none
    kinds: int  # of event
    last_weight: np.ndarray  # how far the last of those steps counts, which may be partly seen

    def __getitem__(self, index: np.ndarray) -> "EventTimes":
        return EventTimes(self.seen[index], self.event[index], self.kinds, self.last_weight[index])

    def at_risk(self, horizon: int) -> np.ndarray:
        """Counts the origins that were still seen at each step, and parts of those seen in part."""
        leaving = np.bincount(self.seen.clip(max=horizon), minlength=horizon + 1)
        unseen = np.bincount(self.seen, 1 - self.last_weight, horizon + 1)[1 : horizon + 1]
        return len(self.seen) - leaving.cumsum()[:horizon] - unseen

    def hazards(self, horizon: int) -> np.ndarray:
        """Gives the share of those at risk who had each event, [horizon, kinds]."""
        counts = np.zeros((horizon, self.kinds))
        within = (self.event >= 0) & (self.seen <= horizon)
        np.add.at(counts, (self.seen[within] - 1, self.event[within]), 1)
        return counts / np.maximum(self.at_risk(horizon), 1e-9)[:, None]

    def _uncensored(self, horizon: int) -> np.ndarray:
        """Gives the Kaplan-Meier chance of not having been censored by each step."""
        at_risk = self.at_risk(horizon)
        going_on = at_risk * (1 - self.hazards(horizon).sum(1))
        before = np.append(len(self.seen), going_on[:-1])
        return np.cumprod(np.where(before > 1e-6, at_risk / np.maximum(before, 1e-6), 1))

    def risks(self, horizon: int) -> np.ndarray:
        """Gives the Aalen-Johansen estimate, [horizon, kinds]. It is NaN once all are censored."""
        known = self._uncensored(horizon) > 0
        return np.where(known[:, None], risks_of(self.hazards(horizon)), np.nan)

    def weights(self, horizon: int) -> np.ndarray:
        """Gives censoring weights, [origins, horizon]. They are 0 where an origin's fate by that
        step is unknown, and elsewhere the inverse of its chance of being known."""
        steps = np.arange(1, horizon + 1)
        seen = self.seen[:, None]
        known = (steps <= seen) | (self.event[:, None] >= 0)
        chance = self._uncensored(horizon)[np.minimum(steps, seen).clip(1) - 1]
        counted = np.where(steps == seen, self.last_weight[:, None], 1)
        return np.divide(counted, chance, out=np.zeros(known.shape), where=known)

    def happened(self, kind: int, horizon: int) -> np.ndarray:
        """Tells whether that event had come by each step, [origins, horizon]."""
        return (self.event == kind)[:, None] & (self.seen[:, None] <= np.arange(1, horizon + 1))
