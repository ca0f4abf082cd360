"""Makes a prepared folder ready for training: a sample in memory, and the pieces that follow it."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ctfast.data.table.learning import TrainingTable, learn_table, scaled_weights
from ctfast.data.table.panel import Panel, as_steps
from ctfast.data.table.schema import Histories, Schema
from ctfast.data.table.stretches import joined, recoded, stretches
from ctfast.engine.train.settings import Settings
from ctfast.engine.train.stream import Outline
from ctfast.stored.folder import SHIFT, Folder

_SAMPLED = 32  # pieces
_HELD_OUT = 6  # the most pieces that validate


def _outline(table: pa.Table) -> Outline:
    return Outline._make(table[name].to_numpy() for name in ("steps", "lead", "weight", "key"))


def _steps(folder: Folder, panel: Panel, most: np.ndarray | None) -> Panel:
    values = {name: x for name, x in panel.values.items() if name != SHIFT}
    return as_steps(replace(panel, values=values), folder.reading.roles, most)


@dataclass(frozen=True)
class FolderPieces:
    """Implements the Pieces of a Stream."""

    folder: Folder
    schema: Schema
    numbers: np.ndarray

    @property
    def steps(self) -> int:
        return int(self.folder.pieces.rows[self.numbers].sum())

    def outline(self, number: int) -> Outline:
        return _outline(self.folder.table(number))

    def read(self, number: int) -> Histories:
        folder = self.folder
        table = folder.table(number)
        panel = recoded(folder.panel(number, table), folder.reading.levels, self.schema.levels)
        return Histories.of(self.schema, _steps(folder, panel, table["steps"].to_numpy()))


def _witnesses(folder: Folder) -> list[tuple[Panel, Outline]]:
    """Gives the few stretches that bring a sample every level, extreme and kind of gap."""
    found = []
    for piece in np.unique(folder.witnesses[:, 0]):
        _, unit, begin, end = folder.witnesses[folder.witnesses[:, 0] == piece].T
        table = folder.table(piece)
        panel = folder.panel(piece, table)
        steps, _, weights, keys = (x[unit] for x in _outline(table))
        steps = np.where(end == panel.timeline.lengths[unit], steps, end) - begin
        outline = Outline(steps, np.zeros_like(steps), weights, keys)
        found.append((stretches(panel, folder.reading.roles, unit, begin, end), outline))
    return found


def _sample(folder: Folder, settings: Settings) -> tuple[TrainingTable, np.ndarray, np.ndarray]:
    """Gives a sample of a large table with its weights, and the pieces that are for training."""
    count = len(folder.pieces.rows)
    order = np.random.default_rng(settings.seed).permutation(count)
    held = min(int(np.ceil(settings.validation * count)), _HELD_OUT, count - 1)
    drawn = order[: held + _SAMPLED]
    tables = {x: folder.table(x) for x in drawn}
    parts = [(folder.panel(x, table), _outline(table)) for x, table in tables.items()]
    held_units = sum(len(x.lengths) for _, x in parts[:held])
    panels, outlines = zip(*parts, *_witnesses(folder), strict=True)
    lengths, lead, weights, _ = map(np.concatenate, zip(*outlines, strict=True))
    kept = np.where(np.arange(len(lengths)) < held_units, lead, lengths)
    data = learn_table(folder.reading, _steps(folder, joined(panels), lengths), settings, kept)
    return replace(data, sample_of=folder.checksum), weights, np.sort(order[held:])


def read_folder(folder: Folder, settings: Settings) -> tuple[TrainingTable, FolderPieces | None]:
    """Gives a small table whole, as if it had been read directly, and of a large one a sample."""
    pieces = None
    if folder.is_small:
        panel, weights = folder.whole_units(range(len(folder.pieces.rows)))
        data = learn_table(folder.reading, _steps(folder, panel, None), settings)
    else:
        data, weights, numbers = _sample(folder, settings)
        pieces = FolderPieces(folder, data.schema, numbers)
    if name := folder.described.weights:
        data = replace(data, weights=scaled_weights(weights, name))
    return data, pieces
