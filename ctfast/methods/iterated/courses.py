"""The random plans that the plan head trains on. They cover what users ask: constant, switching
and sparse courses, and doses over the range that was given."""

import numpy as np

from ctfast.nn.features import Treatment
from ctfast.table.schema import Schema

_CONCENTRATION = 0.5  # of a course's own chances; below 1, many courses favour one class


def _classes(count: int, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """[courses, steps]. Each course has its own chances of the classes, and of keeping the last."""
    courses, steps = shape
    chances = rng.dirichlet(np.full(count, 2 * _CONCENTRATION / count), courses)
    classes = np.stack([rng.multinomial(1, chances).argmax(1) for _ in range(steps)], 1)
    keeps = rng.random(shape) < rng.random((courses, 1)) ** 2
    for step in range(1, steps):
        classes[:, step] = np.where(keeps[:, step], classes[:, step - 1], classes[:, step])
    return classes


def _doses(treatment: Treatment, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """From one of its bins, or none. In an outer bin the far doses are rarer, as in records."""
    low, high = treatment.given
    edges = np.array([low, *treatment.edges, high])
    bins = _classes(len(edges) - 1 + treatment.skipped, shape, rng)
    inside = rng.random(shape)
    inside = np.select([bins == len(edges) - 2, bins == 0], [inside**3, 1 - inside**3], inside)
    doses = np.interp(bins + inside, np.arange(len(edges)), edges)
    return np.where(bins == len(edges) - 1, 0, doses)


def _values(treatment: Treatment, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    if treatment.levels:
        return _classes(len(treatment.levels), shape, rng)
    if treatment.values:
        return np.array(treatment.values)[_classes(len(treatment.values), shape, rng)]
    return _doses(treatment, shape, rng)


def random_courses(schema: Schema, count: int, steps: int) -> np.ndarray:
    """As the network's inputs: [count, steps, width]."""
    rng = np.random.default_rng(0)
    return schema.treatment_inputs([_values(x, (count, steps), rng) for x in schema.treatments])
