"""What the links of the chain are trained on."""

from typing import NamedTuple

import numpy as np

from ctfast.nn.chain import class_count, is_rounded
from ctfast.nn.encodings import Outcome
from ctfast.nn.features import Feature, Treatment
from ctfast.nn.grid import cell_of, nearest
from ctfast.nn.series import carried_forward
from ctfast.trajectories import Trajectories


def _class_of(column: Treatment | Feature, values: np.ndarray) -> np.ndarray:
    """A number that training lacked counts as the nearest that it had."""
    if column.levels:
        return values
    return np.where(np.isnan(values), values, nearest(column.values, values))


def _ends(column: Outcome | Feature, x: np.ndarray) -> tuple[np.ndarray, ...]:
    return cell_of(x, column.values, column.tick) if is_rounded(column) else (x,)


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


def _reached(data: Trajectories) -> np.ndarray:
    """A step's chain stops where its unit does. So the later links are those of a unit that goes
    on, whatever the table has on a closing row."""
    columns = data.columns
    treatments = len(columns.treatments)
    outcomes = columns.outcome_names
    reached = treatments + len(outcomes) + len(columns.covariates) * ~data.closing
    for name in reversed(columns.final):
        reached[data.measured[name] == 1] = treatments + outcomes.index(name) + 1
    reached[data.censored] = treatments
    return np.roll(reached, -1)


def joint_targets(data: Trajectories) -> JointTargets:
    columns = data.columns
    series = data.series
    rows = len(series.levels)
    nothing = np.zeros(rows, np.float32)
    values = []
    tops = []
    dose_anchors = []
    covariate_anchors = []
    for treatment, before in zip(columns.treatments, data.before.T, strict=True):
        given = np.roll(before, -1)
        counted = bool(class_count(treatment))
        dose = np.where(given == 0, np.nan, (given - treatment.centre) / treatment.scale)
        values.append(_class_of(treatment, given) if counted else dose)
        dose_anchors.append(nothing if counted else np.nan_to_num(treatment.inputs(before)[:, 0]))
    for outcome, level in zip(columns.outcomes, series.levels.T, strict=True):
        ends = _ends(outcome, np.roll(data.measured[outcome.name], -1))
        value, *top = (outcome.encoding.target(end, level) for end in ends)
        values.append(value)
        tops += top
    reached = _reached(data)
    for feature in columns.covariates:
        x = data.measured[feature.name]
        counted = bool(class_count(feature))
        ends = _ends(feature, np.where(reached > len(values), np.roll(x, -1), np.nan))
        value, *top = (_class_of(feature, e) if counted else feature.compressed(e) for e in ends)
        values.append(value)
        tops += top
        carried = carried_forward(x, series.starts)
        covariate_anchors.append(nothing if counted else np.nan_to_num(feature.compressed(carried)))

    def joined(parts: list[np.ndarray]) -> np.ndarray:
        return np.array(parts, np.float32).reshape(len(parts), rows).T.copy()

    return JointTargets(
        data.targets().outcomes,
        joined(values),
        joined(tops),
        joined(dose_anchors),
        joined(covariate_anchors),
        np.roll(series.streams[1], -1, 0),
        np.roll(series.streams[2], -1, 0) if columns.covariates else joined([]),
        joined([reached]),
    )
