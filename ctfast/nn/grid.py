"""The values that a score or a count can take, so that simulated ones are among them."""

import numpy as np

from ctfast.nn.encodings import Array, library_of

FEW = 8  # a column with no more values than this is simulated as taking only those
PARTS = 1000  # a tick is counted in thousandths, so that its multiples equal written decimals
_FINEST = 0.05  # of the column's scale; on a finer grid, no value has over 2% of the draws


def few_values(values: np.ndarray) -> tuple[float, ...]:
    few = len(np.unique(values[:1000])) <= FEW and len(found := np.unique(values)) <= FEW
    return tuple(found.tolist()) if few else ()


def tick_of(values: np.ndarray, scale: float) -> int:
    """The largest step, in thousandths, that divides all values; 0 if it is too fine to matter."""
    some = values[:: len(values) // 10_000 + 1]
    parts = np.rint(some.clip(-1e12, 1e12) * PARTS)
    if not np.allclose(parts / PARTS, some, rtol=1e-7, atol=0):
        return 0
    tick = int(np.gcd.reduce(parts.astype(np.int64)))
    return tick if tick / PARTS > _FINEST * scale else 0


def _midpoints(values: tuple[float, ...]) -> np.ndarray:
    return np.add(values[1:], values[:-1]) / 2


def _beside(x: Array, numbers: Array) -> Array:
    """Those numbers, in the library and on the device of x."""
    library = library_of(x)
    return library.asarray(numbers, dtype=library.float64, device=x.device)


def nearest(values: tuple[float, ...], x: Array) -> Array:
    """For each x, the index of the nearest of the rising `values`."""
    return library_of(x).searchsorted(_beside(x, _midpoints(values)), x)


def on_grid(x: Array, values: tuple[float, ...], tick: int) -> Array:
    if values:
        return _beside(x, values)[nearest(values, x)]
    return (x * PARTS / tick).round() * tick / PARTS if tick else x


def cell_of(x: np.ndarray, values: tuple[float, ...], tick: int) -> tuple[np.ndarray, ...]:
    """The ends of the range that `on_grid` rounds to the same value as x. NaN stays NaN."""
    if values:
        edges = np.r_[-np.inf, _midpoints(values), np.inf]
        return tuple(np.where(np.isnan(x), x, edges[nearest(values, x) + end]) for end in (0, 1))
    return tuple(on_grid(x, (), tick) + half * tick / PARTS for half in (-0.5, 0.5))
