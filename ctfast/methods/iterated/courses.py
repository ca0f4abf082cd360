"""The random plans that the plan head trains on. They cover what users ask: constant, switching
and sparse courses, and doses over the range that was given."""

from collections.abc import Iterable

import numpy as np
import torch

from ctfast.methods.protocol import Constants
from ctfast.nn.columns import Columns
from ctfast.nn.features import Treatment
from ctfast.nn.series import Batch

_CONCENTRATION = 0.5  # of a course's own chances; below 1, many courses favour one class
_OFTEN = 0.15  # a treatment that is given or repeated at this share of the steps is not thinned
_COUNTED = 200_000  # steps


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


def _inputs_of_each(columns: Columns) -> np.ndarray:
    """The treatment that each input belongs to."""
    return np.arange(len(columns.treatments)).repeat([x.width for x in columns.treatments])


def habits(columns: Columns, batches: Iterable[Batch]) -> Constants:
    """The treatments' usual inputs, and how often each treatment departs from them: at any step, or
    straight after another departure, whichever is more."""
    parts = []
    for batch in batches:
        parts.append(
            torch.stack([batch.streams.values[0], batch.treatments], 2)[batch.scored].cpu()
        )
        if sum(map(len, parts)) >= _COUNTED:
            break
    pairs = torch.cat(parts)
    usual = pairs[:, 1].median(0).values
    departs = (pairs != usual).split([x.width for x in columns.treatments], -1)
    before, now = torch.stack([x.any(-1) for x in departs], -1).float().unbind(1)
    repeats = (before * now).sum(0) / before.sum(0).clamp(min=1)
    return {"usual": usual, "departures": now.mean(0).maximum(repeats)}


def random_courses(columns: Columns, count: int, steps: int, constants: Constants) -> np.ndarray:
    """As the network's inputs: [count, steps, width]. With `habits`, a rare dose is rare here too.
    Otherwise its effects would pile up far past anything in the records, and teach only noise."""
    rng = np.random.default_rng(0)
    values = [_values(x, (count, steps), rng) for x in columns.treatments]
    courses = columns.treatment_inputs(np.stack(values, -1))
    if "usual" not in constants:
        return courses
    shares = (constants["departures"].numpy() / _OFTEN) ** 1.5
    kept = rng.random((count, steps, len(shares))) < shares
    return np.where(kept[..., _inputs_of_each(columns)], courses, constants["usual"].numpy())
