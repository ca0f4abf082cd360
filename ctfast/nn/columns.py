"""A table's columns as the network knows them, and their links in G-computation's chain."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctfast.nn.chain import Chain, Link
from ctfast.nn.encodings import Outcome
from ctfast.nn.features import Feature, Treatment


def class_count(column: Treatment | Feature) -> int:
    """0 for a number that may take many values."""
    return len(column.levels or column.values)


def is_rounded(column: Outcome | Feature) -> bool:
    """Whether it is drawn as a number, which then goes to a grid."""
    if isinstance(column, Outcome):
        return bool(column.values or column.tick) and not column.encoding.logits
    return bool(column.tick) and not class_count(column)


@dataclass(frozen=True, eq=False)
class Columns:
    treatments: tuple[Treatment, ...]
    outcomes: tuple[Outcome, ...]
    covariates: tuple[Feature, ...]
    static: tuple[Feature, ...]
    counter: str  # the name by which a rule reads the number of the step

    @cached_property
    def names(self) -> list[str]:
        """In the order in which futures hold their values."""
        columns: tuple = self.treatments + self.outcomes + self.covariates + self.static
        return [column.name for column in columns]

    @cached_property
    def remembered(self) -> list[int]:
        """The covariate inputs that the chain sees again beside Φ: all but the flags."""
        kept = [k < f.width - f.flagged for f in self.covariates for k in range(f.width)]
        return np.flatnonzero(kept).tolist()

    def chain(self, representation: int) -> Chain:
        """For a Φ of that width."""
        links = []
        for t in self.treatments:
            links.append(Link(t.width, class_count(t), t.skipped and not class_count(t)))
        for y in self.outcomes:
            links.append(Link(y.width, 2 * y.encoding.logits, y.gaps, is_rounded(y)))
        for x in self.covariates:
            links.append(Link(x.width, class_count(x), x.flagged, is_rounded(x)))
        treatments = sum(t.width for t in self.treatments)
        return Chain(representation + treatments + len(self.remembered), tuple(links))
