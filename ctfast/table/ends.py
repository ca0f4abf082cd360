"""What a serving state keeps of each unit's rows: all that its next rows depend on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timezone
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ctfast.table.clock import Clock
from ctfast.table.records import Timeline
from ctfast.table.roles import Roles
from ctfast.table.units import Label, as_index


class Ends(NamedTuple):
    """By column, an array with a cell for each unit."""

    values: dict[str, np.ndarray]  # what each column stood at on the last step
    pending: dict[str, np.ndarray]  # the last row's results, if they follow that step
    undecided: dict[str, np.ndarray]  # 1 where a treatment or such a result may yet come
    before: dict[str, np.ndarray]  # each treatment just before the last step


@dataclass(frozen=True)
class EndLayout:
    """Where the cells of Ends lie in one row of numbers for each unit."""

    roles: Roles

    @cached_property
    def names(self) -> list[tuple[str, ...]]:
        """Of each field's columns."""
        roles = self.roles
        pending = roles.results if roles.within_row else ()
        values = (*roles.treatments, *roles.results, *roles.covariates, *roles.static)
        return [values, pending, (*roles.treatments, *pending), roles.treatments]

    @cached_property
    def places(self) -> list[slice]:
        """Of each field."""
        return [slice(*edges) for edges in pairwise([0, *accumulate(map(len, self.names))])]

    @property
    def width(self) -> int:
        return self.places[-1].stop

    @cached_property
    def _may_be_supplied(self) -> tuple[np.ndarray, np.ndarray]:
        """Marks the treatments and pending results that may still come if they are blank, and
        those that may in any case, since the next spell can stop within the last period."""
        is_result = np.arange(len(self.names[2])) >= len(self.roles.treatments)
        return is_result | (not self.roles.same_row), is_result & (self.roles.stop is not None)

    def packed(
        self, carried: np.ndarray, row: np.ndarray, given: np.ndarray, before: np.ndarray
    ) -> np.ndarray:
        """Lays out one unit's last step, or many units'. RawColumns are on the last axis.

        `carried` holds each column as last measured, and `row` the table's last row as it came.
        `given` and `before` hold the treatments after and before the step, with their gaps filled.
        """
        if_blank, in_any_case = self._may_be_supplied
        count = given.shape[-1]
        awaited = row[..., : len(if_blank)]
        undecided = (np.isnan(awaited) & if_blank) | in_any_case
        parts = given, carried[..., count:], awaited[..., count:], undecided, before
        return np.concatenate(parts, -1)

    def unpacked(self, rows: np.ndarray) -> Ends:
        columns = iter(rows.T)
        return Ends._make(dict(zip(names, columns, strict=False)) for names in self.names)


@dataclass(slots=True, eq=False)
class Stay:
    """One unit. A later row makes a new one, and nothing but `index` ever changes."""

    label: Label
    first: int  # the tick of its step 0
    length: int  # in steps
    end: np.ndarray  # as EndLayout has it
    inputs: np.ndarray  # as Series.inputs has them, of the steps that can reach the last
    index: pd.Index | None = field(default=None, repr=False)  # of its label, once it was needed
    sums: np.ndarray | None = None  # the fading sums, once a state has taken the rows


def has_offset(clock: Clock, form: Any) -> bool:
    """Whether times go by the wall, and came with a fixed UTC offset, which a clock change ends."""
    return clock.kind != "elapsed" and isinstance(getattr(form, "tz", None), timezone)


class Calendar(NamedTuple):
    """The times that the units of a state share."""

    clock: Clock
    form: Any  # see Timeline
    latest: int  # the last tick so far. Up to it, the holidays are settled.

    def timeline(self, stays: Sequence[Stay]) -> Timeline:
        if len(stays) > 1:
            units = as_index([stay.label for stay in stays])
        elif (units := stays[0].index) is None:  # making one takes as long as a small rollout
            units = stays[0].index = as_index([stays[0].label])
        first = np.array([stay.first for stay in stays])
        lengths = np.array([stay.length for stay in stays])
        return Timeline(self.clock, units, first, lengths, self.form)
