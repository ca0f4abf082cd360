"""Learns how treatments are given: their chances, and the support of the data."""

import numpy as np

from ctfast.artifact.support import Support, class_offsets
from ctfast.checks.followed import Followed
from ctfast.nn.probe import train_probe


def cross_fitted(origins: Followed, x: np.ndarray, updates: int) -> list[np.ndarray]:
    """Each treatment's chances at the origins, from a probe on `x` of the other half of units."""
    classes = origins.histories.schema.classes
    half = origins.half()
    chances = [np.empty((len(x), count)) for count in classes]
    for mine in (half, ~half):
        probe = train_probe(x[~mine], origins.given[~mine], classes, updates)
        for all_rows, found in zip(chances, probe.chances(x[mine]), strict=True):
            all_rows[mine] = found
    return chances


def _counts(
    own: np.ndarray, others: np.ndarray, offsets: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """How often each of one treatment's classes met each class of some others."""
    cells = own[:, None].astype(np.int64) * shape[1] + others + offsets
    known = (own[:, None] >= 0) & (others >= 0)
    return np.bincount(cells[known], minlength=shape[0] * shape[1]).reshape(shape)


def learn_support(origins: Followed, updates: int) -> Support:
    """The counts are of all rows. The probe learns from the origins."""
    histories = origins.histories
    offsets = class_offsets(histories.schema)
    size = sum(histories.schema.classes)

    now = histories.classes
    earlier = np.roll(now, 1, 0)
    earlier[histories.starts] = -1
    switches, pairs = np.zeros((2, size, size), np.int64)
    for k, count in enumerate(histories.schema.classes):
        own = slice(offsets[k], offsets[k] + count)
        switches[own] = _counts(earlier[:, k], now[:, k, None], offsets[k, None], (count, size))
        pairs[own] = _counts(now[:, k], now[:, k:], offsets[k:], (count, size))
    x = np.hstack(origins.summaries)
    probe = train_probe(x, origins.given, histories.schema.classes, updates)
    return Support(probe, switches, pairs)
