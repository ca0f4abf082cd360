"""A table's columns as the links of a chain: what they are trained on, and what a draw means."""

from typing import NamedTuple

import numpy as np

from ctfast.methods.gformula.chain import Chain, Draw, Link
from ctfast.nn.config import Config
from ctfast.nn.encodings import Outcome
from ctfast.nn.series import Series
from ctfast.table.features import Feature, Treatment
from ctfast.table.grid import cell_of, nearest, on_grid
from ctfast.table.records import Records, carried_forward
from ctfast.table.schema import Schema
from ctfast.table.steps import censored_steps, closing_steps


def _classes(column: Treatment | Feature) -> int:
    return len(column.levels or column.values)


def _class_of(column: Treatment | Feature, values: np.ndarray) -> np.ndarray:
    """A number that training lacked counts as the nearest that it had."""
    return values if column.levels else nearest(column.values, values) + 0 * values


def _rounded(column: Outcome | Feature) -> bool:
    if isinstance(column, Outcome):
        return bool(column.values or column.tick) and not column.encoding.logits
    return bool(column.tick) and not _classes(column)


def _ends(column: Outcome | Feature, x: np.ndarray) -> tuple[np.ndarray, ...]:
    return cell_of(x, column.values, column.tick) if _rounded(column) else (x,)


def remembered(schema: Schema) -> list[int]:
    """The columns of the covariate stream that the chain sees again beside Φ: all but the flags."""
    kept = [k < f.width - f.flagged for f in schema.covariates for k in range(f.width)]
    return np.flatnonzero(kept).tolist()


def chain_of(schema: Schema, config: Config) -> Chain:
    links = (
        *(Link(t.width, _classes(t), t.skipped and not _classes(t)) for t in schema.treatments),
        *(Link(y.width, 2 * y.encoding.logits, y.gaps, _rounded(y)) for y in schema.outcomes),
        *(Link(x.width, _classes(x), x.flagged, _rounded(x)) for x in schema.covariates),
    )
    return Chain(config.representation + config.treatments + len(remembered(schema)), links)


class JointTargets(NamedTuple):
    """What step t is trained to predict. An anchor is the number that a link's draws start from;
    an outcome's is the outcome head's result, and so is not known yet."""

    outcomes: np.ndarray  # Y(t + 1), encoded
    values: np.ndarray  # of each link; NaN where it is absent
    tops: np.ndarray  # of the cell of each rounded link, whose bottom is its value
    dose_anchors: np.ndarray  # for each treatment, the last dose
    covariate_anchors: np.ndarray  # for each covariate, its last value
    next_outcomes: np.ndarray  # the outcome stream at t + 1
    next_covariates: np.ndarray  # the covariate stream at t + 1
    reached: np.ndarray  # how many of the links are scored


def _reached(schema: Schema, records: Records) -> np.ndarray:
    """A step's chain stops where its unit does. So the later links are those of a unit that goes
    on, whatever the table has on a closing row."""
    treatments = len(schema.treatments)
    outcomes = schema.roles.outcomes
    closing = closing_steps(records, schema.roles, schema.final)
    reached = treatments + len(outcomes) + len(schema.covariates) * ~closing
    for name in reversed(schema.final):
        reached[records.values[name] == 1] = treatments + outcomes.index(name) + 1
    reached[censored_steps(records, schema.roles)] = treatments
    return np.roll(reached, -1)


def joint_targets(schema: Schema, records: Records, series: Series) -> JointTargets:
    rows = len(series.levels)
    nothing = np.zeros(rows, np.float32)
    values = []
    tops = []
    dose_anchors = []
    covariate_anchors = []
    for treatment, before in zip(schema.treatments, schema.before(records), strict=True):
        given = np.roll(before, -1)
        counted = bool(_classes(treatment))
        dose = np.where(given == 0, np.nan, (given - treatment.centre) / treatment.scale)
        values.append(_class_of(treatment, given) if counted else dose)
        dose_anchors.append(nothing if counted else np.nan_to_num(treatment.inputs(before)[:, 0]))
    for outcome, level in zip(schema.outcomes, series.levels.T, strict=True):
        ends = _ends(outcome, np.roll(records.values[outcome.name], -1))
        value, *top = (outcome.encoding.target(end, level) for end in ends)
        values.append(value)
        tops += top
    reached = _reached(schema, records)
    for feature in schema.covariates:
        x = records.values[feature.name]
        counted = bool(_classes(feature))
        ends = _ends(feature, np.where(reached > len(values), np.roll(x, -1), np.nan))
        value, *top = (_class_of(feature, e) if counted else feature.compressed(e) for e in ends)
        values.append(value)
        tops += top
        carried = carried_forward(x, series.starts)
        covariate_anchors.append(nothing if counted else np.nan_to_num(feature.compressed(carried)))

    def joined(columns: list[np.ndarray]) -> np.ndarray:
        return np.array(columns, np.float32).reshape(len(columns), rows).T.copy()

    return JointTargets(
        schema.targets(records, series).outcomes,
        joined(values),
        joined(tops),
        joined(dose_anchors),
        joined(covariate_anchors),
        np.roll(series.streams[1], -1, 0),
        np.roll(series.streams[2], -1, 0) if schema.covariates else joined([]),
        joined([reached]),
    )


def draw_treatment(
    draw: Draw, treatment: Treatment, planned: np.ndarray, before: np.ndarray
) -> np.ndarray:
    """As planned, and where that is NaN, as the records would have it."""
    if np.isnan(planned).any():
        drawn, given = draw.sample(np.nan_to_num(treatment.inputs(before)[:, 0]))
        if treatment.values:
            drawn = np.array(treatment.values)[drawn]
        elif not treatment.levels:
            dose = treatment.centre + treatment.scale * drawn.astype(float)
            drawn = given * dose.clip(*treatment.given)
        planned = np.where(np.isnan(planned), drawn, planned)
    draw.settle(treatment.inputs(planned))
    return planned


def draw_outcome(
    draw: Draw,
    outcome: Outcome,
    prediction: np.ndarray,
    level: np.ndarray,
    possible: np.ndarray | bool,
) -> tuple[np.ndarray, ...]:
    """The next value, measured or not; the last measured one after that; and its inputs. A binary
    one is 1 only where that is `possible`."""
    drawn, measured = draw.sample(prediction)
    if outcome.encoding.logits:
        value = drawn.astype(float) * possible
    else:
        value = on_grid(outcome.decode(drawn, level), outcome.values, outcome.tick)
    carried = np.where(measured, value, level)
    draw.settle(inputs := outcome.inputs(carried, level, ~measured))
    return value, carried, inputs


def draw_covariate(
    draw: Draw, feature: Feature, anchor: np.ndarray, last: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """The last measured value after the next step. `out` gets its inputs."""
    drawn, measured = draw.sample(anchor)
    if feature.values:
        drawn = np.array(feature.values)[drawn]
    elif not feature.levels:
        drawn = on_grid(feature.expanded(drawn), (), feature.tick)
    carried = np.where(measured, drawn, last)
    feature.write(out, np.where(measured, drawn, np.nan), carried)
    draw.settle(out)
    return carried
