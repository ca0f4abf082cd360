"""Writes and reads a prepared folder. docs/scaling.md describes its format.

A shard is a file of pieces, end to end. A piece is an Arrow table with a row for each stretch of a
unit, and then the stretches' values as a float64 matrix. Most units are a single stretch.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import safetensors.torch
import torch

from ctfast.base.atomic import as_path, replacing
from ctfast.base.errors import InputError
from ctfast.data.cells import zero_level
from ctfast.data.files import is_prepared
from ctfast.data.table.grouping import as_arrow, unit_hashes
from ctfast.data.table.panel import Panel, Timeline, as_steps
from ctfast.data.table.reading import Reading, check_level_count
from ctfast.data.table.rows import unit_parts
from ctfast.data.table.stretches import as_frame, joined, recoded, stretches, witnesses
from ctfast.engine.nn.batches import ranges, starts_of
from ctfast.engine.nn.encodings import FEW
from ctfast.stored.model_file import Damaged, check_clock, checksum, reading, typed
from ctfast.stored.state_file import form_name

INDEX = "index.safetensors"  # the last file that is written
SHIFT = "\x1fshift"  # the column of Timeline.shifts, where there are any
PIECE_CELLS = 1 << 17
STRETCH = 1 << 14  # the most rows of a unit that one piece scores
LEAD = 1 << 12  # the rows before those. The slowest fading sum forgets all but e^-8 in that time.
_AROUND = 128  # the rows on either side of a witness that go with it
_VERSION = 1
_KEY = "ctfast dataset"
_AGAIN = "prepare the table again"


class Entry(NamedTuple):
    """Says where a piece lies. The index has a row of these for each."""

    shard: int
    offset: int
    table_bytes: int
    table_crc: int
    values_bytes: int
    values_crc: int
    rows: int  # without the leads
    continues: int  # 1 if it begins within a unit


@dataclass(frozen=True)
class Description:
    version: int
    reading: Reading
    weights: str | None  # the column of survey weights
    names_timing: bool  # whether the user gave treatment_timing


def _shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06}"


def _with_shift_column(panel: Panel) -> Panel:
    timeline = panel.timeline
    if timeline.shifts is None:
        return panel
    unit = np.arange(len(timeline.lengths)).repeat(timeline.lengths)
    shifts = timeline.shift(unit, ranges(0, timeline.lengths)).astype(float)
    return replace(panel, values=panel.values | {SHIFT: shifts})


def _stretch_table(cut: Panel, own: Reading, columns: dict[str, np.ndarray]) -> pa.Table:
    timeline = cut.timeline
    labels = {
        f"unit {k}": as_arrow(x.to_series()) for k, x in enumerate(unit_parts(timeline.units))
    }
    columns = columns | {"first": timeline.first, "rows": timeline.lengths}
    columns |= {f"static {name}": x for name, x in cut.static.items()}
    columns |= {} if cut.last_seen is None else {"last seen": cut.last_seen}
    about = {"values": list(cut.values), "levels": own.levels, "form": form_name(timeline.form)}
    return pa.table(labels | columns, metadata={_KEY: json.dumps(about)})


def write_shard(folder: Path, number: int, own: Reading, panel: Panel, weights: np.ndarray) -> dict:
    """Writes one part of a table, and gives what the index needs of it, as plain values."""
    steps = as_steps(panel, own.roles)
    lengths = panel.timeline.lengths
    counts = -(-lengths // STRETCH)
    unit = np.arange(len(lengths)).repeat(counts)
    scored = ranges(0, counts) * STRETCH
    begin = np.maximum(scored - LEAD, 0)
    end = np.minimum(scored + STRETCH, lengths[unit])
    cut = stretches(_with_shift_column(panel), own.roles, unit, begin, end)
    columns = {
        "lead": scored - begin,
        "steps": np.where(end == lengths[unit], steps.timeline.lengths[unit], end) - begin,
        "weight": weights[unit],
        "key": unit_hashes(panel.timeline.units)[unit],
    }
    table = _stretch_table(cut, own, columns)
    size = max(PIECE_CELLS // len(cut.values), 1)
    firsts = np.flatnonzero(np.diff(starts_of(end - scored) // size, prepend=-1))
    edges = np.append(cut.timeline.starts, (end - begin).sum())

    entries = []
    with replacing(_shard_path(folder, number), private=True) as path, path.open("wb") as file:
        for a, b in pairwise([*firsts.tolist(), len(unit)]):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write(table[a:b])
            values = np.array([x[edges[a] : edges[b]] for x in cut.values.values()], "<f8")
            place = [number, file.tell()]
            for data in (sink.getvalue(), values.data):
                place += [file.write(data), zlib.crc32(data)]
            entries.append([*place, int((end - scored)[a:b].sum()), int(begin[a] > 0)])

    def around(position: int, reach: int) -> list[int]:
        """Gives the piece and the stretch that have a step, and the rows near it there."""
        owner = np.searchsorted(steps.timeline.starts, position, side="right") - 1
        row = min(position - steps.timeline.starts[owner], lengths[owner] - 1)
        k = np.searchsorted(unit, owner) + row // STRETCH
        piece = np.searchsorted(firsts, k, side="right") - 1
        rows = np.clip([row - reach, row + reach], begin[k], end[k]) - begin[k]
        return [int(piece), int(k - firsts[piece]), *rows.tolist()]

    facts = [(*x, float(score), around(at, _AROUND)) for *x, score, at in witnesses(steps, own)]
    longest = around(steps.timeline.starts[lengths.argmax()], STRETCH)
    facts.append(("", "longest", float(lengths.max()), longest))
    written = {}  # without a level for "no treatment" that no cell has, which the index chooses
    for name, found in own.written.items():
        codes = set(pd.unique((panel.values | panel.static)[name]))
        written[name] = dict(x for code, x in enumerate(found.items()) if code in codes)
    return {"entries": entries, "facts": facts, "written": written}


def write_index(
    folder: Path, first: Reading, shards: list[dict], weights: str | None, names_timing: bool
) -> None:
    """Makes the folder whole. `shards` holds what `write_shard` gave for each."""
    entries: list[list[int]] = []
    written: dict[str, dict[str, str]] = {name: {} for name in first.written}
    best: dict[str, dict[str, tuple]] = {}  # by column and kind of fact
    for shard in shards:
        for name, kind, score, (piece, *rest) in shard["facts"]:
            kinds = best.setdefault(name, {})
            is_enough = kind.startswith("value") and len(kinds) > 3 * FEW  # to show they are many
            if not is_enough and (kind not in kinds or score > kinds[kind][0]):
                kinds[kind] = score, (len(entries) + piece, *rest)
        entries += shard["entries"]
        for name, found in shard["written"].items():
            written[name] = dict(sorted((found | written[name]).items()))
            check_level_count(name, written[name])
    for name in written.keys() & first.roles.treatments:
        if first.roles.missing_treatment == "zero":
            zero = zero_level(written[name])
            written[name] = dict(sorted(({zero: zero} | written[name]).items()))
    described = Description(_VERSION, replace(first, written=written), weights, names_timing)
    text = json.dumps(asdict(described))
    places = sorted({place for kinds in best.values() for _, place in kinds.values()})
    tensors = {"pieces": torch.tensor(entries), "witnesses": torch.tensor(places)}
    data = safetensors.torch.save(tensors, {_KEY: text, "sha256": checksum(text, tensors)})
    with replacing(folder / INDEX, private=True) as temporary:
        temporary.write_bytes(data)


class Folder:
    """Reads a prepared folder. Any thread may, and each maps only the pieces that it asks for."""

    def __init__(self, path: object) -> None:
        self.path = folder = as_path(path)
        if not is_prepared(folder):
            raise InputError(f"{folder} is not a folder that ctfast has prepared")
        if not (folder / INDEX).exists():
            raise InputError(f"preparing {folder} did not finish; run the same prepare again")
        with reading(folder / INDEX, "dataset", _AGAIN) as file:
            metadata = {_KEY: "", "sha256": ""} | (file.metadata() or {})
            tensors = {name: file.get_tensor(name) for name in ("pieces", "witnesses")}
            self.checksum = checksum(metadata[_KEY], tensors)
            if metadata["sha256"] != self.checksum:
                raise Damaged("its contents do not match its checksum")
            plain = json.loads(metadata[_KEY])
            if plain["version"] > _VERSION:
                raise InputError(f"{folder} was prepared by a later ctfast; upgrade ctfast")
            self.described: Description = typed(Description, plain, "its description")
            check_clock(self.described.reading.clock)
        self.reading = self.described.reading
        self.pieces: Any = Entry(*tensors["pieces"].numpy().T)  # with an array in each field
        self.witnesses = tensors["witnesses"].numpy()  # rows of a piece, a stretch, a begin, an end
        ends: Any = self.pieces.offset + self.pieces.table_bytes + self.pieces.values_bytes
        self._sizes = dict(zip(tensors["pieces"][:, 0].tolist(), ends.tolist(), strict=True))
        for number, size in self._sizes.items():
            if not (shard := _shard_path(folder, number)).is_file() or shard.stat().st_size != size:
                raise InputError(f"{shard} is missing or cut off; copy it again, or {_AGAIN}")

    @property
    def is_small(self) -> bool:
        """Tells whether the table was read as one part, whose units are in their natural order."""
        return len(self._sizes) == 1

    def _mapped(self, piece: int, offset: int, size: int, crc: int) -> np.ndarray:
        path = _shard_path(self.path, self.pieces.shard[piece])
        try:
            data = np.memmap(path, np.uint8, "r", int(self.pieces.offset[piece] + offset), (size,))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        if zlib.crc32(data.data) != crc:
            raise InputError(f"{path} is damaged; copy it again, or {_AGAIN}")
        return np.asarray(data)

    def table(self, piece: int) -> pa.Table:
        """Gives a piece's table of stretches."""
        data = self._mapped(piece, 0, self.pieces.table_bytes[piece], self.pieces.table_crc[piece])
        return pa.ipc.open_stream(pa.py_buffer(data)).read_all()

    def panel(self, piece: int, table: pa.Table) -> Panel:
        """Gives a piece's stretches, with their levels numbered as `reading` has them."""
        entry = Entry._make(x[piece] for x in self.pieces)
        about = json.loads(table.schema.metadata[_KEY.encode()])
        data = self._mapped(piece, entry.table_bytes, entry.values_bytes, entry.values_crc)
        matrix = data.view("<f8").reshape(len(about["values"]), -1)
        roles = self.reading.roles
        parts = [pd.Index(table[f"unit {k}"].to_pandas()) for k in range(len(roles.unit_columns))]
        units = pd.MultiIndex.from_arrays(parts) if len(parts) > 1 else parts[0]
        spans = table["first"].to_numpy(), table["rows"].to_numpy()
        form = pd.api.types.pandas_dtype(about["form"])
        values = {SHIFT: np.zeros(matrix.shape[1])} | dict(
            zip(about["values"], matrix, strict=True)
        )
        static = {name: table[f"static {name}"].to_numpy() for name in roles.static}
        seen = table["last seen"].to_numpy() if roles.stop else None
        panel = Panel(Timeline(self.reading.clock, units, *spans, form), values, static, seen)
        return recoded(panel, about["levels"], self.reading.levels)

    def whole_units(self, pieces: Sequence[int]) -> tuple[Panel, np.ndarray]:
        """Joins the stretches of some pieces into their units again. Also gives their weights."""
        tables = list(map(self.table, pieces))
        cut = joined(list(map(self.panel, pieces, tables)))
        lead, weights = (np.concatenate([x[name] for x in tables]) for name in ("lead", "weight"))
        if not lead.any():
            return cut, weights
        timeline = cut.timeline
        firsts = np.flatnonzero(lead == 0)
        rows = ranges(timeline.starts + lead, timeline.lengths - lead)
        lengths = np.add.reduceat(timeline.lengths - lead, firsts)
        timeline = replace(
            timeline, units=timeline.units[firsts], first=timeline.first[firsts], lengths=lengths
        )
        values = {name: x[rows] for name, x in cut.values.items()}
        static = {name: x[firsts] for name, x in cut.static.items()}
        seen = None if cut.last_seen is None else cut.last_seen[firsts]
        return Panel(timeline, values, static, seen), weights[firsts]

    def frame(self, pieces: Sequence[int]) -> pd.DataFrame:
        """Gives the rows of some pieces, which must hold whole units."""
        panel, weights = self.whole_units(pieces)
        values = dict(panel.values)
        shifts = values.pop(SHIFT)
        static = panel.static | ({name: weights} if (name := self.described.weights) else {})
        panel = replace(panel, values=values, static=static)
        return as_frame(panel, self.reading, shifts.astype(np.int64) if shifts.any() else None)

    def runs(self, rows: int) -> Iterator[range]:
        """Cuts the pieces into runs of whole units, each of about that many rows."""
        may_begin = np.flatnonzero(self.pieces.continues == 0)
        run = starts_of(self.pieces.rows)[may_begin] // rows
        firsts = may_begin[np.diff(run, prepend=-1) > 0].tolist()
        return (range(*x) for x in pairwise([*firsts, len(self.pieces.rows)]))
