"""Learns how treatments are given: their chances, and the support of the data."""

import numpy as np

from ctfast.artifact.support import Support, class_offsets
from ctfast.checks.scoring import Followed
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


def learn_support(origins: Followed, updates: int) -> Support:
    """The counts are of all rows. The probe learns from the origins."""
    histories = origins.histories
    offsets = class_offsets(histories.schema)
    size = sum(histories.schema.classes)

    def count(first: np.ndarray, second: np.ndarray, j: int, k: int) -> np.ndarray:
        cells = (first[:, j] + offsets[j]) * size + second[:, k] + offsets[k]
        known = (first[:, j] >= 0) & (second[:, k] >= 0)
        return np.bincount(cells[known], minlength=size**2).reshape(size, size)

    now = histories.classes
    earlier = np.roll(now, 1, 0)
    earlier[histories.series.starts] = -1
    each = range(len(offsets))
    switches = np.sum([count(earlier, now, k, k) for k in each], 0)
    pairs = sum(count(now, now, j, k) for j in each for k in each[j:])
    x = np.hstack(origins.summaries)
    probe = train_probe(x, origins.given, histories.schema.classes, updates)
    return Support(probe, switches, np.asarray(pairs))
