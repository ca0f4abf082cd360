"""The frame of a question's answers. The usual ways to build one take longer than a small
rollout, so its labels are cached, and its columns are given to pandas as it stores them."""

from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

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


# The usual ways to build a frame take longer than a small rollout. So its labels are cached, and its
# columns are given to pandas as it stores them.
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


def _plain(column: Any) -> list:
    if isinstance(column, np.ndarray):
        return column.tolist()
    return [str(x) if isinstance(x, pd.Period) else x.isoformat() for x in column]
