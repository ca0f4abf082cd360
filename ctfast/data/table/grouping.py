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
from dataclasses import dataclass, field
from functools import cached_property, partial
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
_ZONED = r"(?P<hour>\d\d:\d\d[\d:.]*)\s?(?P<offset>Z|[+-]\d\d:?\d\d)$"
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
    except (pa.ArrowException, TypeError, OverflowError):
        return pa.array(column.astype(object).map(str, na_action="ignore"))


def _common(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Gives the types that hold every table's cells. A column with no common one becomes text."""
    distinct = list(dict.fromkeys(schemas))
    fields = []
    for name in distinct[0].names:
        try:
            own = [pa.schema([x.field(name)]) for x in distinct]
            fields.append(pa.unify_schemas(own, promote_options="permissive").field(0))
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            fields.append(pa.field(name, pa.large_string()))
    return pa.schema(fields)


def _joined(tables: list[pa.Table], schema: pa.Schema) -> pa.Table:
    return pa.concat_tables(x if x.schema == schema else x.cast(schema) for x in tables)


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


@dataclass
class _Seen:
    """Holds what some blocks showed that only the whole table can settle. Its sets are of text."""

    rows: int = 0
    schemas: set[str] = field(default_factory=set)  # serialised, in hexadecimal
    dotted: set[str] = field(default_factory=set)  # columns, as Wanted has them
    numbers: set[str] = field(default_factory=set)  # columns that were read as numbers
    commas: set[str] = field(default_factory=set)  # columns of a file with a decimal comma ...
    points: set[str] = field(default_factory=set)  # ... and with a decimal point
    offsets: set[str] = field(default_factory=set)  # from UTC, of times in text ...
    hours: set[str] = field(default_factory=set)  # ... and a few of their times of day

    def add(self, other: dict) -> None:
        self.rows += other.pop("rows")
        for name, found in other.items():
            getattr(self, name).update(found)

    def note(self, table: pa.Table, file: str, wanted: Wanted, times: tuple[str, ...]) -> None:
        self.rows += len(table)
        self.dotted |= wanted.dotted or set()
        for name in wanted.names:
            column = table[name]
            if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
                self.numbers.add(name)
            if name in (wanted.commas or ()):
                self.commas.add(f"{name!r} of {file}")
            elif pa.types.is_floating(column.type) and not pc.floor(column).equals(column):
                self.points.add(f"{name!r} of {file}")
            if name in times and _is_text(column.type):
                hours, offsets = pc.extract_regex(pc.unique(column), _ZONED).drop_null().flatten()
                self.hours.update(pc.unique(hours)[:2].to_pylist())
                self.offsets.update(pc.unique(offsets).to_pylist())


@dataclass(frozen=True)
class Grouping:
    """Groups one table's rows in a `folder`. What an earlier run has finished there is kept."""

    table: Table
    wanted: Wanted
    roles: Roles
    folder: Path
    seen: _Seen = field(default_factory=_Seen)  # in all the chunks, once they are written

    def _with_hashes(self, block: Block, seen: _Seen) -> pa.Table:
        wanted = self.wanted._replace(dotted=set(self.wanted.dotted or ()), commas=set())
        columns = block.read(wanted)
        try:
            units, unit = read_units(columns, self.roles)
            if (times := columns[self.roles.time]).hasnans:  # refused while the row has its number
                read_times(times, self.roles.time, None, by_position)
        except InputError as error:
            skipped = f", after its first {block.skipped:,} rows" if block.skipped else ""
            raise InputError(f"in {block.file}{skipped}: {error}") from error
        file = pa.DictionaryArray.from_arrays(np.zeros(len(unit), np.int32), [block.file])
        arrays = {name: as_arrow(column) for name, column in columns.items()}
        table = pa.table(arrays | {FILE: file, _HASH: unit_hashes(units)[unit]})
        seen.note(table, block.file, wanted, self.roles.time_columns)
        return table

    def _write_chunk(self, number: int, blocks: list[Block]) -> int:
        from pyarrow import dataset

        if (done := self.folder / f"chunk-{number}.json").exists():
            return json.loads(done.read_text())["rows"]
        seen = _Seen()
        tables = []
        for block in blocks:
            with suppress(EmptyInput):
                tables.append(self._with_hashes(block, seen))
        with replacing(done) as temporary:  # which also words a full disk
            if tables:
                table = _joined(tables, _common(x.schema for x in tables))
                seen.schemas.add(table.schema.serialize().hex().decode())
                table = table.unify_dictionaries().combine_chunks()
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
            temporary.write_text(json.dumps(vars(seen), default=list))
        return seen.rows

    def write(self, processes: Processes, progress: bool) -> int:
        """Reads the table, with the chunks shared among the processes. Gives its number of rows."""
        chunks = enumerate(chunks_of(self.table, self.wanted))
        own = (partial(self._write_chunk, *x) for x in chunks if processes.owns(x[0]))
        run_all(own, "reading" if progress else None)
        processes.wait()
        for done in self.folder.glob("chunk-*.json"):
            self.seen.add(json.loads(done.read_text()))
        if both := self.seen.commas & self.seen.points:
            raise InputError(
                f"the column {min(both)} has decimal commas in some of its rows and only points in "
                "others; write its numbers with a decimal point, and no thousands separators"
            )
        if not self.seen.rows:
            raise InputError(f"the table {self.table} has no rows")
        return self.seen.rows

    @cached_property
    def _schema(self) -> pa.Schema:
        serialised = map(bytes.fromhex, sorted(self.seen.schemas))
        return _common(pa.ipc.read_schema(pa.py_buffer(x)) for x in serialised)

    def _in_one_zone(self, times: pd.Series) -> pd.Series:
        """Reads times with differing UTC offsets as the whole table would: in UTC, unless they are
        days, all at one hour on the wall."""
        if len(self.seen.offsets) < 2 or not _is_text(self._schema.field(times.name).type):
            return times
        if len(self.seen.hours) == 1:
            return times.str.replace(_ZONED, r"\1", regex=True)
        with suppress(ValueError):  # reading them then names the fault
            return pd.to_datetime(times, format=self.roles.date_format or "ISO8601", utc=True)
        return times

    def part(self, number: int, parts: int) -> RawColumns | None:
        """Gives all the rows of some units, as one of that many parts, or None if it has none."""
        low, high = (_HASHES * k // parts for k in (number, number + 1))
        width = _HASHES // _PARTITIONS
        in_part = (pc.field(_HASH) >= low) & (pc.field(_HASH) < high)
        tables = []
        with naming_faults(self.folder):
            for partition in range(low // width, (high - 1) // width + 1):
                is_within = low <= partition * width and (partition + 1) * width <= high
                for file in sorted(self.folder.glob(f"{partition}/*")):
                    with pa.memory_map(str(file)) as source:
                        table = pa.ipc.open_file(source).read_all()
                    tables.append(table if is_within else table.filter(in_part))
            if not any(map(len, tables)):
                return None
            table = _joined(tables, self._schema)
        columns = from_frame(table, self.wanted._replace(names=(*self.wanted.names, FILE)))
        for name in self.roles.time_columns:
            columns[name] = typed_times(self._in_one_zone(columns[name].rename(name)))
        return columns
