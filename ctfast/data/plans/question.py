"""Pairs units, origins and plans into the queries of a question, and makes the frame of answers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import pandas as pd

from ctfast.base import limits
from ctfast.base.errors import EmptyInput, InputError
from ctfast.data.files import History
from ctfast.data.plans.plans import IN_PARTS, Plans, PlanSpec, read_plans
from ctfast.data.plans.rules import Modification
from ctfast.data.table.panel import Panel, Timeline, place
from ctfast.data.table.periods import in_periods
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import is_binary, parse_rows, read_table, spell, unit_parts
from ctfast.data.table.schema import Histories, Schema
from ctfast.data.time.times import Times
from ctfast.engine.nn.batches import ranges, starts_of
from ctfast.engine.prefill import Source
from ctfast.engine.rollout import Ensemble

try:
    from pandas.api.internals import create_dataframe_from_blocks
except ImportError:  # before pandas 3
    create_dataframe_from_blocks = None

_STORED_AS_ROWS = (pd.DatetimeTZDtype, pd.PeriodDtype)
_ORIGINS = "'last', 'first', 'all' or a list of times"
_FEW_ROWS = 4096
_range = lru_cache(maxsize=64)(pd.RangeIndex)


class Marked(NamedTuple):
    """Holds the origins that a column of the table marks with a 1."""

    unit: np.ndarray
    step: np.ndarray


Origins = str | Iterable[Any] | None


def with_marks(schema: Schema, table: History, origins: Origins) -> Origins:
    """Reads the origins from the table, if they name a column. It is binned as a covariate is."""
    if not isinstance(origins, str) or origins in ("last", "first", "all"):
        return origins
    own = schema.roles
    roles = Roles(
        own.unit,
        own.time,
        (),
        (),
        (origins,),
        date_format=own.date_format,
        every=own.every,
        stop=own.stop,
    )
    table = pd.DataFrame(table) if isinstance(table, list) else table
    try:
        rows = parse_rows(read_table(table, roles, {}, set()), roles, {})
    except InputError as error:
        raise InputError(
            f"origins must be {_ORIGINS}, or name a 0/1 column, but {error}"
        ) from error
    if not (binary := is_binary(rows.values[origins])) or not (rows.values[origins] == 1).any():
        raise (EmptyInput if binary else InputError)(
            f"origins names {origins!r}, which must hold 0 and 1, with at least one 1"
        )
    panel = place(in_periods(rows, schema.clock), schema.clock)
    unit, step = find_origins("all", panel.timeline, roles)
    return Marked(unit[panel.values[origins] == 1], step[panel.values[origins] == 1])


@dataclass(frozen=True)
class Queries:
    """Each query is a unit, an origin and a regime. They are sorted by unit, plan and origin."""

    unit: np.ndarray
    step: np.ndarray  # of the origin, from the unit's first
    regime: np.ndarray

    def __getitem__(self, index: np.ndarray | slice) -> "Queries":
        return Queries(self.unit[index], self.step[index], self.regime[index])


def check_size(rows: float) -> None:
    if rows > limits.RESULT_ROWS:
        raise InputError(
            f"this asks for {rows:,.0f} predictions and the limit is {limits.RESULT_ROWS:,}; ask "
            "for fewer units, origins, plans or steps at a time, or use ctfast predict --parts"
        )


def _units_at(
    timeline: Timeline, ticks: np.ndarray, name: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs each unit with the rising ticks that its history has, as unit, step and index."""
    last = timeline.clock.after(timeline.first, timeline.lengths - 1)
    begin = np.searchsorted(ticks, timeline.first - timeline.clock.slack)
    counts = np.searchsorted(ticks, last + timeline.clock.slack, side="right") - begin
    check_size(counts.sum())
    unit = np.repeat(np.arange(len(counts)), counts)
    index = ranges(begin, counts)
    steps, found = timeline.steps_at(unit, ticks[index])
    used = np.bincount(index[found], minlength=len(ticks))
    if not (used.any() if IN_PARTS.get() else used.all()):
        time = timeline.clock.times(ticks, timeline.form)[used.argmin()]
        raise EmptyInput(f"{name} has the time {time}, at which no unit's history has a step")
    return unit[found], steps[found], index[found]


def find_origins(
    origins: Origins, timeline: Timeline, roles: Roles
) -> tuple[np.ndarray, np.ndarray]:
    """Gives each origin's unit and step, in order. A listed time applies to the units having it."""
    if isinstance(origins, Marked):
        return origins
    units = np.arange(len(timeline.lengths))
    if origins is None or (isinstance(origins, str) and origins == "last"):
        return units, timeline.lengths - 1
    if isinstance(origins, str) and origins == "first":
        return units, np.zeros_like(units)
    if isinstance(origins, str) and origins == "all":
        return np.repeat(units, timeline.lengths), ranges(0, timeline.lengths)
    listed = list(origins) if isinstance(origins, Iterable) and not isinstance(origins, str) else []
    if not listed:
        raise InputError(f"origins must be {_ORIGINS}, not {origins!r}")
    column = pd.Series(listed)
    ticks = timeline.read_ticks(column, "origins", roles, lambda row: f"at position {row + 1}")
    return _units_at(timeline, np.unique(ticks), "origins")[:2]


def _dated_queries(plans: Plans, ticks: np.ndarray, timeline: Timeline) -> Queries:
    """Gives the queries of regimes that each name their origin."""
    if plans.unit is None:
        distinct, which, counts = np.unique(ticks, return_inverse=True, return_counts=True)
        unit, steps, index = _units_at(timeline, distinct, "the plan table")
        check_size(counts[index].sum() * plans.horizon)
        picks = ranges(starts_of(counts)[index], counts[index])
        regimes = np.argsort(which, kind="stable")[picks]
        return Queries(np.repeat(unit, counts[index]), np.repeat(steps, counts[index]), regimes)
    steps, found = timeline.steps_at(plans.unit, ticks)
    if not found.all():
        regime = found.argmin()
        raise InputError(
            f"the plan {plans.names[plans.plan[regime]]!r} starts at time "
            f"{timeline.clock.times(ticks, timeline.form)[regime]} for unit "
            f"{spell(timeline.units[plans.unit[regime]])}, whose history has no step there"
        )
    return Queries(plans.unit, steps, np.arange(len(steps)))


def from_last_steps(plans: Plans, lengths: np.ndarray) -> Queries:
    """Pairs the last steps of units of these lengths with plans that are the same for all."""
    count = len(lengths) * len(plans.plan)
    check_size(count * plans.horizon)
    unit, regimes = np.divmod(np.arange(count), len(plans.plan))
    return Queries(unit, lengths[unit] - 1, regimes)


def find_queries(plans: Plans, origins: Origins, timeline: Timeline, roles: Roles) -> Queries:
    """Pairs each regime with the units and origins that it applies to."""
    for_all = plans.unit is None and plans.origin is None
    if for_all and origins is None:
        return from_last_steps(plans, timeline.lengths)
    if plans.origin is not None:
        queries = _dated_queries(plans, plans.origin, timeline)
        if origins is not None:
            unit, step = find_origins(origins, timeline, roles)
            asked = timeline.starts[unit] + step
            queries = queries[np.isin(timeline.starts[queries.unit] + queries.step, asked)]
    else:
        unit, step = find_origins(origins, timeline, roles)
        counts = np.bincount(unit, minlength=len(timeline.lengths))
        regimes = np.arange(len(plans.plan))
        owner = plans.unit
        if owner is None:
            check_size(len(unit) * len(regimes) * plans.horizon)
            owner = np.repeat(np.flatnonzero(counts), len(regimes))
            regimes = np.tile(regimes, np.count_nonzero(counts))
        check_size(counts[owner].sum() * plans.horizon)
        picks = ranges(starts_of(counts)[owner], counts[owner])
        queries = Queries(unit[picks], step[picks], np.repeat(regimes, counts[owner]))
    if not len(queries.unit):
        raise EmptyInput("none of the plans applies at any of these origins")
    if for_all:
        return queries
    return queries[np.lexsort((queries.step, plans.plan[queries.regime], queries.unit))]


@lru_cache(maxsize=64, typed=True)
def _index(*names: object) -> pd.Index:
    return pd.Index(names, tupleize_cols=False)


# The usual ways to build a frame take longer than a small rollout. So its labels are cached, and
# its columns are given to pandas as it stores them.
def _take(values: pd.Index, positions: np.ndarray) -> Any:
    if isinstance(values.dtype, np.dtype):
        return values.values[positions]
    return values.array.take(positions)


@lru_cache(maxsize=64, typed=True)
def _few_names(positions: bytes, *names: object) -> Any:
    return _take(_index(*names), np.frombuffer(positions, np.int64))


def _names(names: list, positions: np.ndarray) -> Any:
    if len(positions) > _FEW_ROWS:
        return _take(_index(*names), positions)
    return _few_names(positions.astype(np.int64).tobytes(), *names).copy()


def _blocks(columns: list) -> list[tuple[Any, np.ndarray]]:
    """Gives pandas's blocks and their columns' positions. Short columns of one type share one."""
    blocks = []
    alike: dict[np.dtype, list[int]] = {}
    for position, column in enumerate(columns):
        if isinstance(column, np.ndarray) and len(column) <= _FEW_ROWS:
            alike.setdefault(column.dtype, []).append(position)
            continue
        values = column.array if isinstance(column, pd.Index) else column
        if isinstance(column.dtype, np.dtype):
            values = np.ascontiguousarray(values)[None]
        elif isinstance(column.dtype, _STORED_AS_ROWS):
            values = values.reshape(1, -1)
        blocks.append((values, np.array([position])))
    return blocks + [(np.array([columns[i] for i in x]), np.array(x)) for x in alike.values()]


def dates_of(
    timeline: Timeline, roles: Roles, unit: np.ndarray, origin: np.ndarray, horizon: int
) -> tuple[Times, np.ndarray, Times]:
    """Gives the origin, the step and the time of each answer from these units' `origin` steps."""
    query, step = np.divmod(np.arange(len(unit) * horizon), horizon)
    each, start = unit[query], origin[query]
    origins = timeline.times(each, start)
    times = timeline.times(each, start + step + (not roles.within_row))
    if timeline.shifts is not None:  # after a clock change, later times stay moved too
        shifts = timeline.shift(unit, origin)[query].astype("m8[us]")
        origins = origins + shifts
        times = times if timeline.clock.within else times + shifts
    return origins, step + 1, times


class Dated(Source, Protocol):
    """Describes histories whose units have names and times: those of a table, or of a state."""

    @property
    def schema(self) -> Schema: ...

    @property
    def timeline(self) -> Timeline: ...


Read = TypeVar("Read", bound=Dated)


@dataclass(frozen=True)
class Question(Generic[Read]):
    """Holds what is asked of a model. It is read once, and any of its ensembles can answer it."""

    histories: Read
    plans: Plans
    queries: Queries

    def answers(self, ensemble: Ensemble) -> np.ndarray:
        """Gives [queries, horizon, outcomes] predictions, with one more axis for any bounds."""
        if texts := [x.text for x in self.plans.regimes.rules if isinstance(x, Modification)]:
            raise InputError(
                f"a model cannot answer {texts[0]!r}, which shifts or reads the natural dose; give "
                "doses, or use ctfast.estimate (ctfast estimate) for its average effect"
            )
        queries = self.queries
        horizon = self.plans.horizon
        shape = len(queries.unit), horizon, len(self.histories.schema.outcomes)
        answers = np.empty((*shape, 3) if ensemble.sampling.interval else shape)
        for chunk in ensemble.chunks(self.histories, queries.unit, queries.step, horizon):
            regimes = self.plans.regimes[queries.regime[chunk.which]]
            answers[chunk.which] = ensemble.answer(chunk, regimes)
        return answers

    def table(self, answers: np.ndarray) -> pd.DataFrame:
        """Makes a frame of [queries, horizon, outcomes] answers; one more axis holds any bounds."""
        queries = self.queries
        roles = self.histories.schema.roles
        timeline = self.histories.timeline
        horizon = self.plans.horizon
        unit = queries.unit.repeat(horizon)
        columns = [
            *(_take(part, unit) for part in unit_parts(timeline.units)),
            _names(self.plans.names, self.plans.plan[queries.regime].repeat(horizon)),
            *dates_of(timeline, roles, queries.unit, queries.step, horizon),
            *answers.reshape(len(unit), -1).T,
        ]
        names = *roles.result_keys, *(roles.with_bounds if answers.ndim == 4 else roles.outcomes)
        if create_dataframe_from_blocks is None:
            return pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False)
        rows = _range(len(unit)).view()
        return create_dataframe_from_blocks(_blocks(columns), rows, _index(*names).view())

    @property
    def positions(self) -> np.ndarray:
        """Gives each query's origin, as a row of all the histories end to end."""
        return self.histories.timeline.starts[self.queries.unit] + self.queries.step

    def at(self, positions: np.ndarray) -> "Question[Read]":
        """Keeps only the queries whose origins are at these positions."""
        return replace(self, queries=self.queries[np.isin(self.positions, positions)])

    def against(self, baseline: object) -> tuple[np.ndarray, np.ndarray]:
        """Gives the queries under other plans, and for each the baseline's query beside it."""
        base = self.plans.index_of_baseline(baseline)
        if len(self.plans.names) == 1:
            raise InputError(f"there is no plan but the baseline {baseline!r} to compare it with")
        is_base = self.plans.plan[self.queries.regime] == base
        positions = self.positions
        found = pd.Index(positions[is_base]).get_indexer(positions[~is_base])
        if (found < 0).any():
            where = self.histories.timeline.where(int(positions[~is_base][found.argmin()]))
            raise InputError(
                f"the baseline {baseline!r} has no treatments {where}, where another plan has one"
            )
        return np.flatnonzero(~is_base), np.flatnonzero(is_base)[found]


def read_question(
    schema: Schema, panel: Panel, given: PlanSpec, horizon: int, origins: Origins
) -> Question[Histories]:
    """Reads the plans and the origins, and each history as far as its last origin."""
    plans = read_plans(given, schema, panel.timeline, horizon)
    queries = find_queries(plans, origins, panel.timeline, schema.roles)
    return Question(Histories.through(schema, panel, queries.unit, queries.step), plans, queries)
