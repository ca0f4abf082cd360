"""Defines a dataset, which is a prepared folder or some arrays."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from ctfast.base.errors import InputError
from ctfast.data.files import is_prepared
from ctfast.engine.nn.batches import ranges
from ctfast.stored.folder import Folder


def _array(role: str, given: Any) -> np.ndarray:
    """Gives an array of floats. One of float32 stays so, since a table reads its 0.1 as 0.1."""
    if isinstance(given, torch.Tensor):
        given = given.detach().cpu().to(torch.promote_types(given.dtype, torch.float32))
    try:
        array: np.ndarray = np.ma.asarray(given)
        kind = np.float32 if array.dtype == np.float32 else np.float64
        return np.ma.filled(array.astype(kind, casting="same_kind", copy=False), np.nan)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{role} must be an array or a tensor of numbers ({error})") from error


def _columns(role: str, given: Any, shape: tuple[int, ...] | None) -> dict[str, np.ndarray]:
    """Splits one role's [units, steps, width] into columns, or takes them by name. A static column
    has no steps. `shape` is that of the columns so far."""
    axes = ("units",) if role == "static" else ("units", "steps")
    if isinstance(given, Mapping):
        columns = {name: _array(role, x) for name, x in given.items()}
    else:
        array = _array(role, given)
        each = np.moveaxis(array, -1, 0) if array.ndim > len(axes) else [array]
        columns = {f"{role.removesuffix('s')}{k}": x for k, x in enumerate(each)}
    for x in columns.values():
        shape = shape or x.shape
        if x.ndim != len(axes) or x.shape != shape[: len(axes)] or not x.size:
            raise InputError(
                f"{role} must be [{', '.join(axes)}, width], with as many {' and '.join(axes)} as "
                f"the other arrays and at least one; a column of it is {list(x.shape)}"
            )
    return columns


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Stands for a table and the roles of its columns. `ctfast.prepare`, `Dataset.open` and
    `Dataset.from_arrays` make one, and whatever takes a table takes it."""

    source: Folder | pd.DataFrame
    roles: dict[str, Any]  # of arrays, as `fit` takes them

    @staticmethod
    def open(path: str | os.PathLike) -> "Dataset":
        """Opens the folder at `path`, which `ctfast.prepare` wrote.

        Example: data = ctfast.Dataset.open("stays.ctfast")
        """
        return Dataset(Folder(path), {})

    @staticmethod
    def from_arrays(
        *,
        treatments: Any,
        outcomes: Any = None,
        events: Any = None,
        censored: Any = None,
        covariates: Any = None,
        static: Any = None,
        lengths: Any = None,
    ) -> "Dataset":
        """Takes NumPy arrays or tensors, with NaN for what was not measured. The columns are called
        treatment0, outcome0 and so on, and units and times count from 0.

        Args:
            treatments, outcomes, events, censored, covariates: Each is [units, steps, width], or
                [units, steps] for one column, or maps names to such columns.
            static: The same without the steps.
            lengths: Each unit's number of steps; by default all. What lies past it is not read.

        Example: data = ctfast.Dataset.from_arrays(treatments=a, outcomes=y, lengths=lengths)
        """
        given = {"treatments": treatments, "outcomes": outcomes, "events": events}
        given |= {"censored": censored, "covariates": covariates, "static": static}
        by_role: dict[str, dict[str, np.ndarray]] = {}
        shape: Any = None
        for role, arrays in given.items():
            by_role[role] = {} if arrays is None else _columns(role, arrays, shape)
            if not by_role["treatments"]:
                raise InputError("treatments must have at least one column")
            shape = next(iter(by_role["treatments"].values())).shape
        counts = np.full(shape[0], shape[1]) if lengths is None else _array("lengths", lengths)
        if counts.shape != shape[:1] or not np.isin(counts, np.arange(1, shape[1] + 1)).all():
            raise InputError(f"lengths must hold {shape[0]:,} whole numbers from 1 to {shape[1]:,}")
        counts = counts.astype(np.int64)
        unit, step = np.arange(shape[0]).repeat(counts), ranges(0, counts)
        frame = {"unit": unit, "time": step}
        for name, x in (column for columns in by_role.values() for column in columns.items()):
            if name in frame:
                raise InputError(f"two columns are called {name!r}; unit and time are taken")
            frame[name] = x[unit, step] if x.ndim == 2 else x[unit]
        roles = {role: list(columns) for role, columns in by_role.items()}
        return Dataset(pd.DataFrame(frame, copy=False), {"unit": "unit", "time": "time"} | roles)

    def __len__(self) -> int:
        """Counts the rows; of a prepared folder, those on the time grid."""
        source = self.source
        return int(source.pieces.rows.sum()) if isinstance(source, Folder) else len(source)

    def __repr__(self) -> str:
        place = self.source.path if isinstance(self.source, Folder) else "memory"
        return f"<ctfast.Dataset of {len(self):,} rows, in {place}>"

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Gives all the rows, to whatever reads a whole table."""
        frame = self.source
        if isinstance(frame, Folder):
            frame = frame.frame(range(len(frame.pieces.rows)))
        return pa.Table.from_pandas(frame, preserve_index=False).__arrow_c_stream__(
            requested_schema
        )


def opened(table: Any) -> Any:
    """Opens the path of a prepared folder. Any other table stays as it is."""
    return Dataset.open(table) if is_prepared(table) else table


def is_folder(table: object) -> bool:
    """Tells whether a table is a prepared folder, by its path or as a Dataset."""
    return is_prepared(table) or (isinstance(table, Dataset) and isinstance(table.source, Folder))
