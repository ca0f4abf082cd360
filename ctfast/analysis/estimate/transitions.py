"""Finds the steps at which a treatment was chosen, and what came of each."""

from dataclasses import dataclass

import numpy as np

from ctfast.base.errors import InputError
from ctfast.data.plans.question import Marked, Origins, find_origins
from ctfast.data.table.panel import any_is_one, closing_steps
from ctfast.data.table.schema import Histories
from ctfast.engine.nn.batches import ranges
from ctfast.engine.nn.encodings import Relative
from ctfast.engine.nn.regression import Design, linear

LEARNED_FROM = 100_000  # transitions, at most
_REACHED_BY = 0.05  # of the units must be followed as far as the horizon of one of all origins


@dataclass(frozen=True)
class Transitions:
    """Holds the steps within the horizon of an origin, and others to learn from. Every array but
    the last four has a row for each."""

    unit: np.ndarray
    step: np.ndarray
    given: np.ndarray  # [rows, treatments]: doses or level codes
    previous: np.ndarray  # the same of the step before; NaN where there is none
    seen: np.ndarray  # how far the next step counts: 0 if the unit was censored, 1 if wholly seen
    survived: np.ndarray  # whether it was seen, and had no event
    outcomes: np.ndarray  # [rows, outcomes]: the next ones, standardised; NaN if not measured
    magnitudes: np.ndarray  # [rows, outcomes]: the level, where changes grow with it; otherwise 1
    onward: np.ndarray  # whether it survived to another transition ...
    following: np.ndarray  # ... and which row that is, where it is learned from or on a path
    learned: np.ndarray  # whether the regressions may learn from it
    paths: np.ndarray  # [origins, horizon]: the rows from each origin on; -1 past the unit's last
    ever_measured: np.ndarray  # [steps, outcomes]: whether any unit has it at that step
    centres: np.ndarray  # of the outcomes; 0 for one that is 0 or 1, or whose changes grow with it
    scales: np.ndarray

    @property
    def origins(self) -> np.ndarray:
        return self.paths[:, 0]

    def units_at(self, origins: np.ndarray) -> np.ndarray:
        """Gives the unit of each of these origins, which are indices of paths."""
        return self.unit[self.origins[origins]]

    def measured_ahead(self, depth: int) -> np.ndarray:
        """Tells whether any unit has each outcome `depth` steps after each row, [rows, outcomes].
        Where none has, the row can teach nothing about that depth."""
        steps = self.step + depth
        inside = steps < len(self.ever_measured)
        return self.ever_measured[steps * inside] & inside[:, None]


def _usable(histories: Histories, counted: np.ndarray) -> np.ndarray:
    """Marks the steps of the `counted` units from which a future goes on."""
    roles = histories.schema.roles
    usable = ~closing_steps(histories.panel, roles, roles.events)
    if roles.within_row and not roles.covariates:  # such a step has only its last row's outcomes
        usable[histories.timeline.last] = False
    return usable & counted.repeat(histories.lengths)


def origin_rows(
    histories: Histories, origins: Origins, horizon: int, counted: np.ndarray
) -> np.ndarray:
    """Gives the rows of the usable origins from which the horizon stays within the table."""
    timeline = histories.timeline
    usable = _usable(histories, counted)
    unit, step = find_origins(origins, timeline, histories.schema.roles)
    rows = timeline.starts[unit] + step
    going_on = usable[rows] & (step < timeline.lengths[unit] - 1)
    if not going_on.any():
        raise InputError(
            "no unit has a row after these origins, so the records cannot show what followed; "
            "choose earlier ones, such as 'first'"
        )
    lengths = timeline.lengths[usable[timeline.starts]]
    room = lengths.max() - 1 - step
    if horizon > (most := room[going_on].max()):
        raise InputError(
            f"the horizon is {horizon}, but no unit is followed for more than {most} steps after "
            "these origins; lower it"
        )
    if isinstance(origins, Marked) or (isinstance(origins, str) and origins == "all"):
        # A few long units must not make origins of everyone else's last rows.
        reached = np.quantile(lengths, 1 - _REACHED_BY, method="higher") - 1
        room = max(reached, step[going_on].min() + horizon) - step
    return rows[usable[rows] & (room >= horizon)]


def _given(histories: Histories) -> np.ndarray:
    """Gives the treatments after each step, [steps, treatments]. A unit's last may be NaN."""
    schema = histories.schema
    given = schema.given(histories.panel)
    if schema.roles.same_row:
        given = np.roll(given, -1, 0)
        given[histories.timeline.last] = np.nan
    for column, treatment in zip(given.T, schema.treatments, strict=True):
        if treatment.levels:
            column[~np.isin(column, range(len(treatment.levels)))] = np.nan
    return given


def _borrowed(
    histories: Histories, unit: np.ndarray, step: np.ndarray, given: np.ndarray
) -> np.ndarray:
    """Fills the gaps in `given`. A unit that left before its treatment was recorded gets that of a
    step whose expected treatment is nearest, and counts as censored after it."""
    from scipy.spatial import KDTree  # here, since it is slow to import

    known = ~np.isnan(given).any(1)
    if known.all():
        return given
    design = Design.plain(histories.encoded.inputs(unit, step))
    expected = design.x @ linear(design, histories.schema.treatment_inputs(given), known)
    expected = expected[:, :8]  # a search in more dimensions is slow
    expected += np.random.default_rng(0).normal(0, 1e-3, expected.shape)  # breaks ties
    _, nearest = KDTree(expected[known]).query(expected[~known])
    filled = given.copy()
    filled[~known] = given[known][nearest]
    return filled


def _to_learn_from(candidates: np.ndarray, on_paths: np.ndarray) -> np.ndarray:
    """Picks the steps to learn from. Of too many it takes a sample, those on the paths first."""
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(candidates))
    return shuffled[np.argsort(~np.isin(shuffled, on_paths), kind="stable")][:LEARNED_FROM]


def find_transitions(
    histories: Histories, first: np.ndarray, horizon: int, counted: np.ndarray
) -> Transitions:
    """Finds the transitions of the units that are `counted`. `first` has the origins' rows."""
    roles = histories.schema.roles
    panel = histories.panel
    lengths = histories.lengths
    unit = np.repeat(np.arange(len(lengths)), lengths)
    step = ranges(0, lengths)
    has_next = step < lengths[unit] - 1
    usable = _usable(histories, counted)
    seen = has_next * ~np.roll(histories.censored, -1) * histories.next_weights
    survived = (seen > 0) & ~np.roll(any_is_one(panel.values, roles.events, len(unit)), -1)
    onward = survived & np.roll(usable, -1)

    paths = np.minimum(first[:, None] + np.arange(horizon), len(unit) - 1)
    reached = np.ones(paths.shape, bool)
    reached[:, 1:] = np.logical_and.accumulate(onward[paths[:, :-1]], 1)
    longest = lengths[counted].max()
    learned = _to_learn_from(usable & (step < longest - 1), paths[reached])
    rows = np.unique(np.concatenate([paths[reached], learned, learned[onward[learned]] + 1]))
    row_of_step = np.full(len(unit) + 1, -1)
    row_of_step[rows] = np.arange(len(rows))

    values = histories.outcomes_at(slice(None))
    ever_measured = np.zeros((longest, len(roles.outcomes)), bool)
    measured_row, measured_outcome = np.nonzero(~np.isnan(values) & counted[unit, None])
    ever_measured[step[measured_row], measured_outcome] = True
    encodings = [y.encoding for y in histories.schema.outcomes]
    centres = np.array([0 if x.logits or isinstance(x, Relative) else x.mean for x in encodings])
    scales = np.array([1 if x.logits else x.deviation for x in encodings])
    outcomes = (values[(rows + 1) % len(unit)] - centres) / scales
    magnitudes = np.ones(outcomes.shape)
    for k, encoding in enumerate(encodings):
        if isinstance(encoding, Relative):
            level = np.nan_to_num(histories.encoded.levels[rows, k], nan=encoding.mean)
            magnitudes[:, k] = (np.abs(level) + encoding.floor) / scales[k]
    is_event = np.isin(roles.outcomes, roles.events)
    outcomes[~np.where(is_event, seen[rows, None] > 0, survived[rows, None])] = np.nan
    return Transitions(
        unit=unit[rows],
        step=step[rows],
        given=_borrowed(histories, unit[rows], step[rows], _given(histories)[rows]),
        previous=histories.before[rows],
        seen=seen[rows],
        survived=survived[rows],
        outcomes=outcomes,
        magnitudes=magnitudes,
        onward=onward[rows],
        following=row_of_step[rows + 1],
        learned=np.isin(rows, learned),
        paths=np.where(reached, row_of_step[paths], -1),
        ever_measured=ever_measured,
        centres=centres,
        scales=scales,
    )
