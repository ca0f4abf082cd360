"""What became of units after their origins, and estimates of risk that allow for censoring."""

from dataclasses import dataclass

import numpy as np

from ctfast.rollout.risks import risks_of
from ctfast.table.histories import Histories


@dataclass(frozen=True)
class FollowUp:
    """For each of some origins."""

    seen: np.ndarray  # how many later steps have known events
    event: np.ndarray  # the index of the event at the last of those, or -1 if there was none
    kinds: int  # of event

    @staticmethod
    def of(histories: Histories, unit: np.ndarray, step: np.ndarray) -> "FollowUp":
        roles = histories.schema.roles
        last = histories.timeline.last[unit]
        censored = histories.censored[last]
        happened = np.array([histories.measured[name][last] == 1 for name in roles.events])
        seen = np.maximum(histories.lengths[unit] - 1 - step - censored, 0)
        event = np.where(happened.any(0) & (seen > 0), happened.argmax(0), -1)
        return FollowUp(seen, event, len(roles.events))

    def __getitem__(self, index: np.ndarray) -> "FollowUp":
        return FollowUp(self.seen[index], self.event[index], self.kinds)

    def at_risk(self, horizon: int) -> np.ndarray:
        """How many were seen at each step."""
        leaving = np.bincount(self.seen.clip(max=horizon), minlength=horizon + 1)
        return len(self.seen) - leaving.cumsum()[:horizon]

    def hazards(self, horizon: int) -> np.ndarray:
        """[horizon, kinds]: the share of those who had each event."""
        counts = np.zeros((horizon, self.kinds))
        within = (self.event >= 0) & (self.seen <= horizon)
        np.add.at(counts, (self.seen[within] - 1, self.event[within]), 1)
        return counts / np.maximum(self.at_risk(horizon), 1)[:, None]

    def _uncensored(self, horizon: int) -> np.ndarray:
        """The Kaplan-Meier chance of not having been censored by each step."""
        at_risk = self.at_risk(horizon)
        going_on = at_risk * (1 - self.hazards(horizon).sum(1))
        before = np.append(len(self.seen), going_on[:-1])
        return np.cumprod(np.where(before > 1e-6, at_risk / np.maximum(before, 1e-6), 1))

    def risks(self, horizon: int) -> np.ndarray:
        """[horizon, kinds]: the Aalen-Johansen estimate. It is NaN once all are censored."""
        known = self._uncensored(horizon) > 0
        return np.where(known[:, None], risks_of(self.hazards(horizon)), np.nan)

    def weights(self, horizon: int) -> np.ndarray:
        """[origins, horizon]: 0 where an origin's fate by that step is unknown. The others stand in
        for those, by the inverse of their chance of being known."""
        steps = np.arange(1, horizon + 1)
        seen = self.seen[:, None]
        known = (steps <= seen) | (self.event[:, None] >= 0)
        chance = self._uncensored(horizon)[np.minimum(steps, seen).clip(1) - 1]
        return np.divide(1, chance, out=np.zeros(known.shape), where=known)

    def happened(self, kind: int, horizon: int) -> np.ndarray:
        """[origins, horizon]: whether that event had come by each step."""
        return (self.event == kind)[:, None] & (self.seen[:, None] <= np.arange(1, horizon + 1))
