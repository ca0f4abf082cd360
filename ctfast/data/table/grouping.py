"""Brings each unit's rows together on disk, however many files they lie in.

Arrow writes each chunk's rows into partitions, by a hash of their unit. A part of the table is then
a range of hashes, and so holds a random set of whole units.
"""

import json
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from tqdm.auto import tqdm

from ctfast.base.atomic import replacing
from ctfast.base.errors import EmptyInput, InputError
from ctfast.data.cells import RawColumns, Wanted, by_position, unit_key
from ctfast.data.files import Table, naming_faults
from ctfast.data.files.chunks import Block, chunks_of
from ctfast.data.files.frames import from_frame
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import FILE, read_units, unit_parts
from ctfast.data.time.times import read_times, typed_times
from ctfast.engine.train.processes import Processes

_HASH, _PARTITION = "\x1fhash", "\x1fpartition"
_HASHES = 1 << 32
_PARTITIONS = 128
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")


def run_all(jobs: Iterable[Callable[[], int]], title: str | None, total: int | None = None) -> None:
    """Runs jobs on all threads, with few of them waiting. Each gives the rows that it did."""
    threads = torch.get_num_threads()
    running: deque[Future] = deque()
    bar = tqdm(desc=title, total=total, unit=" rows", unit_scale=True, disable=not title, delay=1)
    with bar, ThreadPoolExecutor(threads) as workers:
        for job in jobs:
            running.append(workers.submit(copy_context().run, job))
            if len(running) > threads:
                bar.update(running.popleft().result())
        for future in running:
            bar.update(future.result())


def unit_hashes(units: pd.Index) -> np.ndarray:
    """Hashes units, so that every spelling of one, such as 7 and "7", gets the same number."""
    hashes = np.zeros(len(units), np.uint64)
    for part in unit_parts(units):
        numbers = part.to_numpy()
        if numbers.dtype.kind != "i" or np.abs(numbers).max() >= 10**18:
            keys = map(unit_key, part.tolist())
            numbers = [int(x) if _WHOLE.fullmatch(x) else zlib.crc32(x.encode()) for x in keys]
        hashes = pd.util.hash_array(hashes + np.asarray(numbers, np.int64).view(np.uint64))
    return (hashes >> np.uint64(32)).astype(np.uint32)


def as_arrow(column: pd.Series) -> pa.Array:
    """Converts a column. One that mixes numbers and words becomes text."""
    try:
        return pa.array(column)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        return pa.array(column.map(str, na_action="ignore"))


def _joined(tables: list[pa.Table]) -> pa.Table:
    """Joins tables, whose types may differ. A column with no common type becomes text."""
    schemas = {x.schema for x in tables}
    fields = []
    for name in tables[0].column_names:
        try:
            own = [pa.schema([x.field(name)]) for x in schemas]
            fields.append(pa.unify_schemas(own, promote_options="permissive").field(0))
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            fields.append(pa.field(name, pa.large_string()))
    schema = pa.schema(fields)
    return pa.concat_tables(x if x.schema == schema else x.cast(schema) for x in tables)


@dataclass(frozen=True)
class Grouping:
    """Groups one table's rows in a `folder`. What an earlier run has finished there is kept."""

    table: Table
    wanted: Wanted
    roles: Roles
    folder: Path

    def _with_hashes(self, block: Block) -> pa.Table:
        columns = block.read()
        try:
            units, unit = read_units(columns, self.roles)
            if (times := columns[self.roles.time]).hasnans:  # refused while the row has its number
                read_times(times, self.roles.time, None, by_position)
        except InputError as error:
            skipped = f", after its first {block.skipped:,} rows" if block.skipped else ""
            raise InputError(f"in {block.file}{skipped}: {error}") from error
        file = pa.DictionaryArray.from_arrays(np.zeros(len(unit), np.int32), [block.file])
        arrays = {name: as_arrow(column) for name, column in columns.items()}
        return pa.table(arrays | {FILE: file, _HASH: unit_hashes(units)[unit]})

    def _write_chunk(self, number: int, blocks: list[Block]) -> int:
        from pyarrow import dataset

        if (done := self.folder / f"chunk-{number}.json").exists():
            return json.loads(done.read_text())["rows"]
        tables = []
        for block in blocks:
            with suppress(EmptyInput):
                tables.append(self._with_hashes(block))
        with replacing(done) as temporary:  # which also words a full disk
            if tables:
                table = _joined(tables).unify_dictionaries().combine_chunks()
                partition = (table[_HASH].to_numpy() // (_HASHES // _PARTITIONS)).astype(np.uint8)
                table = table.append_column(_PARTITION, pa.array(partition))
                dataset.write_dataset(
                    table.take(np.argsort(partition, kind="stable")),
                    self.folder,
                    format="ipc",
                    partitioning=[_PARTITION],
                    basename_template=f"{number:08}-{{i}}",
                    existing_data_behavior="overwrite_or_ignore",
                    use_threads=False,  # so that rows keep their order, which breaks ties in a bin
                )
            rows = sum(map(len, tables))
            temporary.write_text(
                json.dumps({"rows": rows, "dotted": [*(self.wanted.dotted or ())]})
            )
        return rows

    def write(self, processes: Processes, progress: bool) -> int:
        """Reads the table, with the chunks shared among the processes. Gives its number of rows."""
        chunks = enumerate(chunks_of(self.table, self.wanted))
        own = (partial(self._write_chunk, *x) for x in chunks if processes.owns(x[0]))
        run_all(own, "reading" if progress else None)
        processes.wait()
        done = [json.loads(x.read_text()) for x in self.folder.glob("chunk-*.json")]
        if self.wanted.dotted is not None:
            self.wanted.dotted.update(*(x["dotted"] for x in done))
        if not (rows := sum(x["rows"] for x in done)):
            raise InputError(f"the table {self.table} has no rows")
        return rows

    def part(self, number: int, parts: int) -> RawColumns | None:
        """Gives all the rows of some units, as one of that many parts, or None if it has none."""
        low, high = (_HASHES * k // parts for k in (number, number + 1))
        width = _HASHES // _PARTITIONS
        tables = []
        with naming_faults(self.folder):
            for partition in range(low // width, (high - 1) // width + 1):
                is_within = low <= partition * width and (partition + 1) * width <= high
                for file in sorted(self.folder.glob(f"{partition}/*")):
                    with pa.memory_map(str(file)) as source:
                        table = pa.ipc.open_file(source).read_all()
                    hashes = pc.field(_HASH)
                    tables.append(
                        table if is_within else table.filter((hashes >= low) & (hashes < high))
                    )
        if not any(map(len, tables)):
            return None
        columns = from_frame(
            _joined(tables), self.wanted._replace(names=(*self.wanted.names, FILE))
        )
        return columns | {self.roles.time: typed_times(columns[self.roles.time])}
