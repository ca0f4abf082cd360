"""Sets the plan head to a regression on the last step, which it then iterates over the plan."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from ctfast.methods.iterated.values import values_of
from ctfast.nn.config import Config
from ctfast.nn.plan_head import plan_part, state_width
from ctfast.nn.ridge import Design, linear, regress
from ctfast.nn.series import Batch
from ctfast.table.schema import Schema

_ROWS = 50_000  # no further batch is read once there are this many
_WIDEST = 1000  # inputs; the cost of a fit grows with their square


def _examples(config: Config, batches: Iterable[Batch]) -> list[np.ndarray]:
    """Of each scored step: its values, its treatments, the next outcomes, the next values, and
    whether a future goes on from those."""
    parts = []
    rows = 0
    for batch in batches:
        values = values_of(config, batch.streams)
        goes_on = ~batch.targets.shifts[..., 0].isnan()
        columns = values, batch.treatments, batch.targets.outcomes, values.roll(-1, 1), goes_on
        parts.append([x[batch.scored].numpy(force=True) for x in columns])
        rows += len(parts[-1][0])
        if rows >= _ROWS:
            break
    return [np.concatenate(x) for x in zip(*parts, strict=True)]


def _regressions(schema: Schema, config: Config, batches: Iterable[Batch]) -> np.ndarray:
    """A row for each outcome's reading and then for each next value, with the coefficients of 1,
    the values and the treatments."""
    values, treatments, outcomes, following, goes_on = _examples(config, batches)
    design = Design.plain(values, treatments)
    readings = regress(design, outcomes, schema.outcome_groups)
    return np.hstack([readings, linear(design, following, goes_on)]).T.astype(float)


def _basis(transition: np.ndarray, outcomes: int, most: int) -> np.ndarray:
    """Orthonormal columns for the directions of the state that reach the readings soonest. With
    them a narrow cell is exact for the first `most / outcomes - 1` steps, or for all if it can
    hold the whole state."""
    count = min(most, len(transition))
    reaching = np.eye(len(transition))[:outcomes]
    while len(reaching) < count:
        reaching = np.vstack([reaching, reaching[-outcomes:] @ transition])
    return np.linalg.qr(reaching[:count].T).Q


def regression_weights(
    schema: Schema, config: Config, initial: Tensor, batches: Iterable[Batch]
) -> Tensor | None:
    """None if the table is too wide for it. The part of the state that the regression leaves free
    keeps its `initial` weights, with no path to the readings until training makes one."""
    width = state_width(config)
    outcomes = config.targets
    if 2 * outcomes > width or sum(config.widths) + config.static > _WIDEST:
        return None
    found = _regressions(schema, config, batches)
    constant, on_values, on_treatments = np.split(found, [1, -config.treatments], 1)
    transition = np.pad(on_values, ((0, 0), (outcomes, 0)))  # a reading drives nothing
    basis = _basis(transition, outcomes, width)
    used = basis.shape[1]

    flat = initial.clone()
    named = {name: x.numpy() for name, x in plan_part(config).views(flat).items()}
    for name in ("start.weight", "start.bias", "step.weight"):
        named[f"plan.{name}"][:used] = 0
    named["plan.start.weight"][:used, config.representation :] = basis[outcomes:].T
    named["plan.step.weight"][:used, :used] = basis.T @ transition @ basis
    named["plan.step.weight"][:used, width : width + config.treatments] = basis.T @ on_treatments
    named["plan.step.bias"][:used] = basis.T @ constant[:, 0]
    named["plan.read.weight"][:] = np.pad(basis[:outcomes], ((0, 0), (0, width - used)))
    named["plan.read.bias"][:] = 0
    return flat
