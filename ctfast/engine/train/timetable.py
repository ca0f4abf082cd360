"""Places each epoch in the learning rate's schedule, which a good network hurries through."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Timetable:
    """Divides training into rounds of `epochs`, each of which goes through the whole schedule."""

    epochs: int
    good_after: int | None  # the rest of the first round then takes at most half as many more

    @property
    def _first_round(self) -> int:
        if self.good_after is None:
            return self.epochs
        return min(math.ceil(1.5 * self.good_after), self.epochs)

    def place(self, done: float) -> tuple[int, float]:
        """Gives the rounds that are over after so many epochs, and the share of the next one."""
        first = self._first_round
        if done >= first:
            later, into = divmod(done - first, self.epochs)
            return 1 + int(later), into / self.epochs
        if self.good_after is not None and done > self.good_after:
            pace = (self.epochs - self.good_after) / (first - self.good_after)
            done = self.good_after + pace * (done - self.good_after)
        return 0, done / self.epochs

    def end_of_round(self, done: int) -> int:
        """Counts all the epochs to the end of the round that comes after so many."""
        rounds, _ = self.place(done)
        return self._first_round + rounds * self.epochs
