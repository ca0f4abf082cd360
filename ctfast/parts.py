"""Asks a model about a large table a part at a time. A part holds whole units."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import pandas as pd
from tqdm.auto import tqdm

from ctfast.base.errors import EmptyInput, InputError, each_warning_once
from ctfast.data.files import History
from ctfast.data.plans.plans import in_parts
from ctfast.data.table.grouping import Grouping
from ctfast.data.table.rows import FILE, wanted_columns
from ctfast.data.table.schema import Schema
from ctfast.dataset import Dataset, opened
from ctfast.engine.train.processes import ALONE, Processes
from ctfast.stored.folder import Folder

PART_CELLS = 1 << 21  # that a model is asked about at a time
# The roles that have already changed a prepared folder's rows or cells.
_APPLIED = ("every", "stop", "summed", "recurrent", "valid")
T = TypeVar("T")


def _folder_parts(folder: Folder, schema: Schema) -> list[Callable[[], History | None]]:
    own = folder.reading
    pairs = {name: (getattr(own.roles, name), getattr(schema.roles, name)) for name in _APPLIED}
    if schema.roles.every is not None:
        pairs["bins"] = own.clock, schema.clock
    for name, levels in schema.levels.items():
        if name not in own.written and not all(x.isdigit() and x == str(int(x)) for x in levels):
            pairs["categorical"] = own.roles.categorical, (*own.roles.categorical, name)
    for name, (prepared, fitted) in pairs.items():
        if prepared != fitted:
            raise InputError(
                f"{folder.path} was prepared with {name}={prepared!r}, and the model was fitted "
                f"with {fitted!r}; prepare it with the model's roles, or give the table itself"
            )
    runs = folder.runs(max(PART_CELLS // len(own.roles.columns), 1))
    return [partial(folder.frame, x) for x in runs]


def _table_parts(table: Any, schema: Schema, marks: object, work: Path, progress: bool) -> list:
    """Groups a table's rows in the folder `work`. `marks` may name a column of origins."""
    wanted = wanted_columns(schema.roles, schema.levels, set(schema.dotted))
    if isinstance(marks, str) and marks not in ("last", "first", "all", *wanted.names):
        wanted = wanted._replace(names=(*wanted.names, marks))
    grouping = Grouping(table, wanted, schema.roles, work)
    count = -(-grouping.write(ALONE, progress) * len(wanted.names) // PART_CELLS)

    def part(number: int) -> pd.DataFrame | None:
        columns = grouping.part(number, count)
        return columns and pd.DataFrame(columns).drop(columns=FILE)

    return [partial(part, x) for x in range(count)]


def each_part(
    table: History,
    schema: Schema,
    job: Callable[[int, History], T],
    *,
    progress: bool,
    origins: object = None,
    processes: Processes = ALONE,
) -> list[T]:
    """Runs a job on each numbered part of a table, and gives all the ranks' results. A part holds
    whole units. One in which nothing is asked is passed over, unless they all are."""
    table = opened(table)
    results = []
    empty = EmptyInput("the table has no rows")
    with TemporaryDirectory(prefix="ctfast-") as work, each_warning_once():
        if isinstance(table, Dataset) and isinstance(table.source, Folder):
            parts = _folder_parts(table.source, schema)
        else:
            parts = _table_parts(table, schema, origins, Path(work), progress)
        own = [x for x in range(len(parts)) if processes.owns(x)]
        for number in tqdm(own, "parts", disable=not progress, delay=1, leave=False):
            try:
                with in_parts(len(parts) > 1):
                    if (part := parts[number]()) is not None:
                        results.append(job(number, part))
            except EmptyInput as error:
                empty = error
    if not (results := processes.gathered(results)):
        raise empty
    return results
