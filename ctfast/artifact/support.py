"""The record of which treatments the training table gives evidence about."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from ctfast.nn.probe import Probe
from ctfast.table.features import Treatment
from ctfast.table.schema import Schema

_RARE = 0.02  # of an equal share among a treatment's classes: 1% for a binary one
_DOUBT = 50  # rows at the usual shares, added so that a small table raises no false alarm


def rare(treatment: Treatment) -> float:
    """The probability below which a class counts as almost never given."""
    return _RARE / treatment.classes


def class_offsets(schema: Schema) -> np.ndarray:
    """Where each treatment's classes begin, when those of all are numbered in one run."""
    return np.cumsum([0, *schema.classes[:-1]])


@dataclass(frozen=True)
class Support:
    """Counts are square, with a row and a column for each class of each treatment."""

    propensity: Probe  # given a summary of the history
    switches: np.ndarray  # how often the column's class followed the row's
    pairs: np.ndarray  # how often the two were given together

    def likely(self, schema: Schema, summaries: list[np.ndarray]) -> list[np.ndarray]:
        """For each treatment, [origins, classes]: whether such histories sometimes get it."""
        chances = self.propensity.chances(np.hstack(summaries))
        counts = np.split(self.pairs.diagonal(), class_offsets(schema)[1:])
        return [
            x + _DOUBT * count / max(count.sum(), 1) ** 2 >= rare(t)
            for x, count, t in zip(chances, counts, schema.treatments, strict=True)
        ]

    def usual(self, schema: Schema, earlier: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """For [..., treatments] classes: whether each sometimes follows the earlier one, and goes
        with the others. This is all that can be said past the origin, where the history is open."""
        offsets = class_offsets(schema)
        least = np.array([rare(t) for t in schema.treatments])
        before = earlier + offsets
        now = classes + offsets
        # Half a count, so that a handful of rows proves nothing.
        fine = self.switches[before, now] + 0.5 >= least * self.switches.sum(1)[before]
        fine |= (earlier < 0) | (classes < 0)
        for j, k in combinations(range(len(offsets)), 2):
            a = now[..., j]
            b = now[..., k]
            share = np.minimum(least[k] * self.pairs[a, a], least[j] * self.pairs[b, b])
            fine[..., k] &= (self.pairs[a, b] + 0.5 >= share) | (classes[..., [j, k]] < 0).any(-1)
        return fine
