"""Notices values that lie far from all the others in their column, such as 9999 for "missing"."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from ctfast.base.errors import InputError, warn
from ctfast.data.table.rows import ParsedRows

_SAMPLE = 2_000
_FEWEST = 20  # values, below which nothing can be called far
_SHARE = 0.02  # of a column's cells that may be outliers, or ...
_CELLS = 3  # ... this many
_DISTINCT = 20  # outlying values; more are a part of the column
_GAPS = (10.0, 100.0)  # for a column with light tails, and with the heaviest
_STRAY = 0.05  # of a column of 0 and 1 may be one other value, which may be a code for "unknown"
_CODE_GAP = 5
_FREQUENT_GAP = 50
_CODES = np.subtract.outer(10.0 ** np.arange(1, 13), [1, 0.1, 0.01]).round(2).ravel()


@dataclass(frozen=True)
class TrainingRange:
    """Says where a column of numbers lay in training."""

    name: str
    centre: float
    reach: float  # the distance from there of the farthest value that was no outlier
    gap: float = _GAPS[1]  # a value is an outlier at this many times that distance

    @property
    def usual(self) -> tuple[float, float]:
        """Gives a range within which no value is an outlier."""
        return self.centre - _CODE_GAP * self.reach, self.centre + _CODE_GAP * self.reach

    def outliers(self, values: np.ndarray) -> np.ndarray:
        """Gives the outliers' positions. One that is all nines need not be as far as others."""
        low, high = self.usual
        far = np.flatnonzero((values > high) | (values < low))
        if not len(far):
            return far
        very_far = np.abs(values[far] - self.centre) > self.gap * self.reach
        return far[very_far | _is_code(values[far])]


def _is_code(values: np.ndarray) -> np.ndarray:
    size = np.abs(values)
    return _CODES[np.searchsorted(_CODES[:-1], size)] == size


def _gap(reach: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Gives the ratio that sets outliers apart. Chance leaves wider gaps in a heavier tail."""
    moved = distances[distances > 0]
    if len(moved) < _FEWEST / 2:
        return np.full_like(reach, _GAPS[1])
    return (reach / np.median(moved)).clip(*_GAPS)


def _below_frequent_codes(distances: np.ndarray) -> float:
    """Gives a distance from the centre that parts real values from a frequent code, like -5555."""
    farthest = np.unique(distances[distances > 0])[-_CELLS - 1 :]
    for inner, outer in pairwise(farthest):
        if outer > _FREQUENT_GAP * inner:
            codes = np.count_nonzero(distances >= outer)
            if _CELLS < codes < np.count_nonzero(distances) / 3:
                return _FREQUENT_GAP * inner
    return np.inf


def _beyond_any_tail(distances: np.ndarray) -> float:
    """Gives a distance that no tail like this one reaches, even if mistyped values fill the gap."""
    moved = distances[distances > 0]
    if len(moved) < _CELLS / _SHARE:
        return np.inf
    middle, high = np.quantile(moved, [0.5, 1 - 2 * _SHARE])
    return float(high * max(_GAPS[1], (2 * high / middle) ** 2))


def _training_range(name: str, values: np.ndarray) -> TrainingRange | None:
    """Finds a column's range without its outliers: the farthest few, if a gap sets them apart."""
    count = len(values) - np.count_nonzero(np.isnan(values))
    sample = values
    if count > _SAMPLE:
        draws = _SAMPLE * len(values) // count
        sample = values[np.random.default_rng(0).integers(len(values), size=draws)]
    sample = sample[~np.isnan(sample)]
    sample = sample[~_is_code(sample)]
    if len(sample) < _FEWEST:
        return None
    centre = float(np.median(sample))
    distances = np.abs(sample - centre)
    farthest = _beyond_any_tail(distances)
    ceiling = min(_below_frequent_codes(distances), farthest)
    distances = distances[distances < ceiling]
    most = max(_CELLS, _SHARE * count)
    near = np.quantile(distances, 1 - 2 * most / count, method="lower")
    far, counts = np.unique(
        values[(values > centre + near) | (values < centre - near)], return_counts=True
    )
    plain = ~_is_code(far) & (np.abs(far - centre) < ceiling)
    beyond = np.abs(far[plain] - centre)
    order = beyond.argsort()
    reach = np.append(near, beyond[order])[-_DISTINCT - 1 :]
    cells_past = np.append(counts[plain][order][::-1].cumsum()[::-1], 0)[-_DISTINCT - 1 :]
    gap = _gap(reach, distances)
    parted = np.append(reach[1:], np.inf) > gap * reach
    ends = np.flatnonzero(parted & (reach > 0) & (cells_past <= most))
    if not len(ends):
        return None
    own = float(reach[ends[0]])
    return TrainingRange(name, centre, own, min(float(gap[ends[0]]), farthest / own))


def learn_training_ranges(rows: ParsedRows) -> tuple[TrainingRange, ...]:
    """Gives a range for each column of numbers that has enough values, and not all the same."""
    numeric = [name for name in rows.roles.variables if name not in rows.levels]
    ranges = []
    for name in numeric:
        values = rows.values[name]
        if name in rows.roles.static:  # each unit counts once
            values = pd.Series(values).groupby(rows.unit).last().to_numpy()
        ranges.append(_training_range(name, values))
    return tuple(filter(None, ranges))


def _unbounded(rows: ParsedRows, trained: TrainingRange) -> np.ndarray:
    """Gives the positions of a column's outliers, but not on a side that `valid` bounds."""
    values = rows.values[trained.name]
    if not len(outliers := trained.outliers(values)):
        return outliers
    bounds = np.where(values[outliers] < trained.centre, *rows.roles.valid_range(trained.name))
    return outliers[np.isinf(bounds)]


def _described(rows: ParsedRows, name: str, positions: np.ndarray, fault: str) -> str:
    first = int(positions[0])
    more = f", and {len(positions) - 1:,} more such cells" if len(positions) > 1 else ""
    return (
        f"the column {name!r} has {rows.values[name][first]:.15g} {rows.where(first)}{more}, "
        f"{fault}; correct it, or fit with valid={{{name!r}: (lowest, highest)}}: a value outside "
        "counts as missing, and one inside is accepted"
    )


def _far(trained: TrainingRange) -> str:
    within = f"within about {trained.reach:.3g} of {trained.centre:.4g}"
    return f"far from its other values, which are {within}"


def warn_of_outliers(rows: ParsedRows, ranges: tuple[TrainingRange, ...]) -> None:
    for trained in ranges:
        if len(outliers := _unbounded(rows, trained)):
            warn(_described(rows, trained.name, outliers, _far(trained)))


def check_outliers(rows: ParsedRows, ranges: tuple[TrainingRange, ...]) -> None:
    """Refuses a training table's outlying outcomes or doses, if they could move a mean over its
    units by half a standard error. It warns of other outliers, and of a stray code in a flag."""
    names = [x for x in (*rows.roles.treatments, *rows.roles.outcomes) if x not in rows.levels]
    for trained in ranges:
        if trained.name in names and len(outliers := _unbounded(rows, trained)):
            values = rows.values[trained.name]
            spread = np.nanstd(np.delete(values, outliers)) * len(rows.units) ** 0.5
            if np.linalg.norm(values[outliers] - trained.centre) > spread / 2:
                fault = f"{_far(trained)}, and that would move the answers"
                raise InputError(_described(rows, trained.name, outliers, fault))
    warn_of_outliers(rows, ranges)
    for name in names:
        values = rows.values[name]
        zeros, ones = values == 0, values == 1
        others = np.flatnonzero(~(zeros | ones | np.isnan(values)))
        few = 0 < len(others) < min(zeros.sum(), ones.sum(), _STRAY * len(values))
        if few and np.ptp(values[others]) == 0 and name not in rows.roles.valid:
            warn(_described(rows, name, others, "so it is read as a number and not as 0 or 1"))
