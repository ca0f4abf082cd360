"""Does the work of `prepare`: groups a table's rows by unit, and reads it a part at a time."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ctfast.base.atomic import as_path, locked, replacing
from ctfast.base.errors import InputError, each_warning_once
from ctfast.data.files import SOURCE, Table, is_prepared, naming_faults
from ctfast.data.files.chunks import CHUNK_BYTES, files_of
from ctfast.data.table.grouping import Grouping, run_all
from ctfast.data.table.learning import given_weights
from ctfast.data.table.reading import Reading, read_panel
from ctfast.data.table.roles import Roles
from ctfast.data.table.rows import wanted_columns
from ctfast.dataset import Dataset
from ctfast.engine.train.processes import Processes, joined, launched_by_torchrun
from ctfast.stored.folder import INDEX, write_index, write_shard

PART_CELLS = 1 << 23  # that one thread reads at a time
_PERIODS = 8  # a guess at those of a spell, which keeps a part's periods in bounds
_WORK = "unfinished"


def _source(table: Table, roles: Roles, weights: str | None) -> str:
    """Describes all that a folder depends on. A frame is not told from another, so has none."""
    with naming_faults(table):
        files = [
            (str(x.resolve()), x.stat().st_size, x.stat().st_mtime_ns) for x in files_of(table)
        ]
    return json.dumps([files, asdict(roles), weights, CHUNK_BYTES, PART_CELLS] if files else None)


@contextmanager
def _claimed(folder: Path, source: str) -> Iterator[None]:
    """Makes the folder, or takes over one that was begun. Work on another source is removed."""
    try:
        folder.mkdir(0o700, exist_ok=True)
        with locked(folder) as is_ours:
            if is_ours is False:
                raise InputError(f"another prepare is writing {folder}; wait for it")
            if not is_prepared(folder) and any(
                not x.name.startswith(".ctfast-") for x in folder.iterdir()
            ):
                raise InputError(f"{folder} holds other files; name a new or an empty folder")
            if not (is_prepared(folder) and (folder / SOURCE).read_text() == source != "null"):
                if (folder / INDEX).exists():
                    raise InputError(
                        f"{folder} was prepared from another table or with other roles; delete it, "
                        "or name another folder"
                    )
                shutil.rmtree(folder / _WORK, ignore_errors=True)
                for shard in folder.glob("shard-[0-9]*"):
                    shard.unlink()
                folder.chmod(0o700)
                with replacing(folder / SOURCE, private=True) as temporary:
                    temporary.write_text(source)
            (folder / _WORK).mkdir(exist_ok=True)
            yield
            shutil.rmtree(folder / _WORK)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from error


class _Shards:
    """Writes the shards of a table whose rows have been grouped."""

    def __init__(self, grouping: Grouping, rows: int, weights: str | None) -> None:
        self._grouping = grouping
        self._weights = weights
        cells = rows * len(grouping.wanted.names) * (_PERIODS if grouping.roles.stop else 1)
        self.count = -(-cells // PART_CELLS)

    def _summary(self, number: int) -> Path:
        return self._grouping.folder / f"shard-{number}.json"

    def _read_summary(self, number: int) -> dict | None:
        path = self._summary(number)
        return json.loads(path.read_text()) if path.exists() else None

    def write(self, number: int, first: Reading | None) -> tuple[Reading | None, int]:
        """Reads a part and writes its shard. Gives its reading and its rows."""
        grouping = self._grouping
        if (columns := grouping.part(number, self.count)) is None:
            return None, 0
        try:
            own, panel = read_panel(columns, grouping.roles, grouping.seen.dotted, first=first)
            if mixed := own.written.keys() & grouping.seen.numbers - set(own.roles.categorical):
                raise InputError(
                    f"the column {min(mixed)!r} has only numbers in some rows and words in others; "
                    "name it in categorical, so that its codes keep their spelling"
                )
            weights = np.ones(len(panel.timeline.lengths))
            if self._weights:
                weights = given_weights(
                    pd.DataFrame(columns), own.roles, panel.timeline, self._weights
                )
            rows = len(columns[own.roles.time])
            del columns
            summary = write_shard(grouping.folder.parent, number, own, panel, weights)
        except InputError as error:
            if not files_of(grouping.table) or str(as_path(grouping.table)) in str(error):
                raise
            raise InputError(f"in {grouping.table}: {error}") from error
        with replacing(self._summary(number)) as temporary:
            temporary.write_text(
                json.dumps(summary | {"rows": rows, "recurrent": own.roles.recurrent})
            )
        return own, rows

    def write_all(self, processes: Processes, title: str | None, rows: int) -> tuple[Reading, list]:
        """Gives how the first part was read, which holds for all, and each shard's summary."""
        begun = 0
        found: list[Reading] = []
        while not processes.rank and not found:  # a part of a few long units may be empty
            reading, rows_done = self.write(begun, None)
            found += [reading] if reading else []
            rows -= rows_done
            begun += 1
        ((first, begun),) = processes.gathered([(x, begun) for x in found])

        def job(number: int) -> int:
            summary = self._read_summary(number)
            if summary and set(summary["recurrent"]) >= set(first.roles.recurrent):
                return summary["rows"]
            return self.write(number, first)[1]

        while True:
            own = (partial(job, x) for x in range(begun, self.count) if processes.owns(x))
            run_all(own, title, rows // processes.size)
            processes.wait()
            summaries = list(filter(None, map(self._read_summary, range(self.count))))
            processes.wait()
            recurrent = {name for x in summaries for name in x["recurrent"]}
            if recurrent == set(first.roles.recurrent):
                return first, summaries
            # A later part has shown that an outcome recurs, which changes how the others are read.
            in_order = tuple(x for x in first.roles.outcomes if x in recurrent)
            first, begun = replace(first, roles=replace(first.roles, recurrent=in_order)), 0


def prepare_folder(table: Table, roles: Roles, options: dict[str, Any]) -> Dataset:
    """Prepares a table. `options` holds the arguments of `ctfast.prepare`."""
    folder = as_path(options["folder"]).resolve()
    weights = options["weights"]
    if not isinstance(weights, str | None):
        raise InputError(f"weights must name one column as text, not {type(weights).__name__}")
    if files_of(table) and folder.is_relative_to(as_path(table).resolve()):
        raise InputError(f"{folder} lies within the table's own folder; name one beside it")
    wanted = wanted_columns(roles, None, set())
    if weights and weights not in wanted.names:
        wanted = wanted._replace(names=(*wanted.names, weights), numeric=(*wanted.numeric, weights))
    together = launched_by_torchrun() if options["distributed"] is None else options["distributed"]
    with joined(torch.device("cpu"), together) as processes, each_warning_once():
        progress = options["progress"] and not processes.rank
        with nullcontext() if processes.rank else _claimed(folder, _source(table, roles, weights)):
            if not processes.any(not processes.rank and (folder / INDEX).exists()):
                grouping = Grouping(table, wanted, roles, folder / _WORK)
                rows = grouping.write(processes, progress)
                title = "preparing" if progress else None
                first, shards = _Shards(grouping, rows, weights).write_all(processes, title, rows)
                if not processes.rank:
                    names_timing = options["roles"].get("treatment_timing") is not None
                    write_index(folder, first, shards, weights, names_timing)
        processes.wait()
    return Dataset.open(folder)
