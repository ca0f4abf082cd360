"""The frame of a question's answers. The usual ways to build one take longer than a small
rollout, so its labels are cached, and its columns are given to pandas as it stores them."""

from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from ctfast.table.plans import Plans
from ctfast.table.queries import Queries
from ctfast.table.records import Timeline
from ctfast.table.roles import Roles
from ctfast.table.units import unit_parts

try:
    from pandas.api.internals import create_dataframe_from_blocks
except ImportError:  # before pandas 3
    create_dataframe_from_blocks = None

_STORED_AS_ROWS = (pd.DatetimeTZDtype, pd.PeriodDtype)
_FEW_ROWS = 4096
_range = lru_cache(maxsize=64)(pd.RangeIndex)


@lru_cache(maxsize=64, typed=True)
def _index(*names: object) -> pd.Index:
    return pd.Index(names, tupleize_cols=False)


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
    """Values, and the places of their columns. Short ones of one type share a block."""
    blocks = []
    alike: dict[np.dtype, list[int]] = {}
    for place, column in enumerate(columns):
        if isinstance(column, np.ndarray) and len(column) <= _FEW_ROWS:
            alike.setdefault(column.dtype, []).append(place)
            continue
        values = column.array if isinstance(column, pd.Index) else column
        if isinstance(column.dtype, np.dtype):
            values = np.ascontiguousarray(values)[None]
        elif isinstance(column.dtype, _STORED_AS_ROWS):
            values = values.reshape(1, -1)
        blocks.append((values, np.array([place])))
    return blocks + [(np.array([columns[i] for i in x]), np.array(x)) for x in alike.values()]


def _columns(
    answers: np.ndarray, queries: Queries, plans: Plans, timeline: Timeline, roles: Roles
) -> tuple[np.ndarray, np.ndarray, list]:
    """Each row's unit and plan, by their numbers, and the columns that follow those."""
    query, step = np.divmod(np.arange(len(queries.unit) * plans.horizon), plans.horizon)
    unit = queries.unit[query]
    origin = queries.step[query]
    later = origin + step
    step += 1
    rest = [
        timeline.times(unit, origin),
        step,
        timeline.times(unit, later if roles.within_row else later + 1),
        *answers.reshape(len(step), -1).T,
    ]
    return unit, plans.plan[queries.course][query], rest


def _column_names(answers: np.ndarray, roles: Roles) -> tuple[str, ...]:
    return *roles.result_keys, *(roles.with_bounds if answers.ndim == 4 else roles.outcomes)


def answer_table(
    answers: np.ndarray, queries: Queries, plans: Plans, timeline: Timeline, roles: Roles
) -> pd.DataFrame:
    """`answers` is [queries, horizon, outcomes], with one more axis for any bounds."""
    unit, plan, rest = _columns(answers, queries, plans, timeline, roles)
    units = [_take(part, unit) for part in unit_parts(timeline.units)]
    columns = [*units, _names(plans.names, plan), *rest]
    names = _column_names(answers, roles)
    if create_dataframe_from_blocks is None:
        return pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False)
    rows = _range(len(unit)).view()
    return create_dataframe_from_blocks(_blocks(columns), rows, _index(*names).view())


def _plain(column: Any) -> list:
    if isinstance(column, np.ndarray):
        return column.tolist()
    return [str(x) if isinstance(x, pd.Period) else x.isoformat() for x in column]


def answer_rows(
    answers: np.ndarray, queries: Queries, plans: Plans, timeline: Timeline, roles: Roles
) -> list[dict]:
    """The same table as dicts, with times in ISO 8601."""
    unit, plan, rest = _columns(answers, queries, plans, timeline, roles)
    units = [map(part.tolist().__getitem__, unit.tolist()) for part in unit_parts(timeline.units)]
    rows = zip(*units, map(plans.names.__getitem__, plan.tolist()), *map(_plain, rest), strict=True)
    return list(map(dict, map(zip, repeat(_column_names(answers, roles)), rows)))
