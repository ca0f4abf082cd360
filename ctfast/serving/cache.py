"""Keeps the keys and values of a state's units. Work on one unit does not depend on the others.

Units of like length share a slab, however they arrived, so that they are decoded together. A slab
has no holes, so that memory follows the units that are present.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from ctfast.data.table.panel import Timeline
from ctfast.data.table.schema import Schema, unit_keys
from ctfast.engine.backends.interface import CACHE_UNIT, Cache, NextSteps, Runner, Start
from ctfast.engine.nn.batches import EncodedUnits, Windows, starts_of
from ctfast.engine.nn.memory import memory_of
from ctfast.engine.prefill import Chunk, Snapshot, chunk_slices, origin_keys, prefill_histories
from ctfast.serving.appending import LastValues, LastValuesLayout
from ctfast.stored.state_file import Calendar, UnitRecord, Update

_SLAB_FLOATS = 1 << 23  # the most that is ever copied at once
_AT_THE_END = attrgetter("last_row", "values")
_PHI = attrgetter("phi")


def capacity_for(steps: int) -> int:
    """Rounds steps up to about a power of 2, mostly odd in cache lines so rows do not collide."""
    if steps <= CACHE_UNIT:
        return CACHE_UNIT
    return CACHE_UNIT + max(1 << (steps - CACHE_UNIT - 1).bit_length(), CACHE_UNIT)


@dataclass(eq=False)
class Slab:
    """Holds the keys and values of some units of one capacity, a row for each."""

    capacity: int
    caches: list[Cache]  # for each network. Their first rows are in use.
    slots: list["Slot"] = field(default_factory=list)

    def resize(self, rows: int) -> None:
        def resized(x: Tensor) -> Tensor:
            new = x.new_empty(rows, *x.shape[1:])
            new[: len(self.slots)] = x[: len(self.slots)]
            return new

        self.caches = [Cache(resized(x.memory), resized(x.static), True) for x in self.caches]


@dataclass(slots=True, eq=False)
class Slot:
    """Says which row of which slab holds a unit."""

    slab: Slab
    row: int
    skipped: int  # the unit's first steps, which the context has left behind
    phi: Sequence[np.ndarray] = ()  # at its last step, by each network


class KVCachePool:
    """Hands out slots in slabs, which grow and shrink with the number of units."""

    def __init__(self, runners: list[Runner]) -> None:
        self._runners = runners
        self._by_capacity: dict[int, list[Slab]] = {}  # all but the last of each are full

    @property
    def floats(self) -> int:
        every = (slab for slabs in self._by_capacity.values() for slab in slabs)
        return sum(cache.memory.numel() for slab in every for cache in slab.caches)

    def _with_room(self, capacity: int) -> Slab:
        config = self._runners[0].config
        most = max(_SLAB_FLOATS // (config.cached * capacity), 1)
        slabs = self._by_capacity.setdefault(capacity, [])
        if not slabs or len(slabs[-1].slots) == most:
            shapes = (1, config.cached, capacity), (1, config.static)
            empty = self._runners[0].trunk.new_empty
            caches = [Cache(empty(shapes[0]), empty(shapes[1]), True) for _ in self._runners]
            slabs.append(Slab(capacity, caches))
        slab = slabs[-1]
        if len(slab.slots) == len(slab.caches[0].memory):
            slab.resize(min(2 * len(slab.slots), most))
        return slab

    @torch.inference_mode()
    def admit(self, caches: list[Cache], row: int, steps: slice, room: int, skipped: int) -> Slot:
        """Copies some steps of a row of other caches, and leaves room for more."""
        count = steps.stop - steps.start
        slab = self._with_room(capacity_for(count + room))
        slot = Slot(slab, len(slab.slots), skipped)
        for own, other in zip(slab.caches, caches, strict=True):
            own.memory[slot.row, :, :count] = other.memory[row, :, steps]
            own.memory[slot.row, :, count:] = 0
            own.static[slot.row] = other.static[row]
        slab.slots.append(slot)
        return slot

    @torch.inference_mode()
    def free(self, slot: Slot) -> None:
        """Frees a slot. The last unit of that capacity moves into its row, so no hole is left."""
        slabs = self._by_capacity[slot.slab.capacity]
        last = slabs[-1]
        moved = last.slots[-1]
        if moved is not slot:
            for own, other in zip(slot.slab.caches, last.caches, strict=True):
                own.memory[slot.row] = other.memory[moved.row]
                own.static[slot.row] = other.static[moved.row]
            slot.slab.slots[slot.row] = moved
            moved.slab, moved.row = slot.slab, slot.row
        last.slots.pop()
        if not last.slots:
            slabs.pop()
        elif 4 * len(last.slots) <= len(last.caches[0].memory):
            last.resize(2 * len(last.slots))


class Selection:
    """Holds some units of a state as a `prefill.Source`, until that state next changes. Only a
    unit's last step can be an origin."""

    def __init__(self, cached: "CachedHistories", keys: list[str]) -> None:
        assert cached.calendar
        self.schema = cached.schema
        self.records = list(map(cached.records.__getitem__, keys))
        self._slots = list(map(cached.slots.__getitem__, keys))
        self._calendar = cached.calendar
        self._layout = cached.layout
        last_rows, values = zip(*map(_AT_THE_END, self.records), strict=True)
        self._last_rows, self.values = np.array(last_rows), np.array(values)
        phi = zip(*map(_PHI, self._slots), strict=True)
        self.phi = list(map(np.array, phi))  # for each network
        self.levels = self._last_rows[:, cached.layout.outcomes]

    @property
    def lengths(self) -> np.ndarray:
        return np.array([record.length for record in self.records])

    @cached_property
    def timeline(self) -> Timeline:
        return self._calendar.timeline(self.records)

    @property
    def last_values(self) -> LastValues:
        return self._layout.unpacked(self._last_rows)

    @cached_property
    def _keys(self) -> np.ndarray:
        return origin_keys(unit_keys(self.timeline.units), self.lengths - 1)

    def _snapshot(self, units: np.ndarray, whole: bool) -> Snapshot:
        if whole:
            last_values = self._layout.unpacked(self._last_rows[units])
            return Snapshot(last_values.values | last_values.before, self._keys[units])
        levels = dict(zip(self.schema.outcome_names, self.levels[units].T, strict=True))
        return Snapshot(levels, inputs=self.values[units])

    def chunks(
        self, runners: list[Runner], unit: np.ndarray, step: np.ndarray, floats: int, whole: bool
    ) -> Iterator[Chunk]:
        slabs: dict[Slab, int] = {}
        places = [(slabs.setdefault(x.slab, len(slabs)), x.row, x.skipped) for x in self._slots]
        number, row, skipped = np.array(places).T.take(unit, 1)
        seen = step + 1 - skipped
        order = np.argsort(number, kind="stable")
        edges = np.searchsorted(number[order], np.arange(len(slabs) + 1)).tolist()
        for slab, (begin, end) in zip(slabs, pairwise(edges), strict=True):
            for part in chunk_slices(runners[0], end - begin, floats):
                which = order[begin:end][part]
                units = unit[which]
                starts = {
                    runner: Start(cache, row[which], seen[which], runner.tensor(phi[units]))
                    for runner, cache, phi in zip(runners, slab.caches, self.phi, strict=True)
                }
                yield Chunk(which, starts, self._snapshot(units, whole))


class CachedHistories:
    """Holds a state's units by their unit_key. A change that fails leaves them as they were."""

    def __init__(self, schema: Schema, runners: list[Runner]) -> None:
        self.schema = schema
        self.layout = LastValuesLayout(schema.roles)
        self.calendar: Calendar | None = None  # None while there is no unit
        self.records: dict[str, UnitRecord] = {}
        self.slots: dict[str, Slot] = {}
        self.pool = KVCachePool(runners)
        self._runners = runners
        self._config = runners[0].config
        self._memory = memory_of(schema, self._config)
        edges = np.cumsum([0, *self._config.widths]).tolist()
        self._streams = [slice(a, b) for a, b in pairwise(edges)]

    @torch.inference_mode()
    def _admit(self, records: dict[str, UnitRecord], into: dict[str, Slot]) -> None:
        """Prefills whole histories, and puts each slot `into` a mapping as soon as it exists."""
        keys = list(records)
        lengths = np.array([len(record.inputs) for record in records.values()])
        starts = starts_of(lengths)
        inputs = np.concatenate([record.inputs for record in records.values()])
        streams = tuple(np.ascontiguousarray(inputs[:, x]) for x in self._streams)
        static = np.ascontiguousarray(inputs[starts, self._streams[-1].stop :])
        encoded = EncodedUnits(starts, lengths, streams, static, inputs[:, :0])
        windows = Windows(np.arange(len(keys)), starts, lengths, np.zeros_like(lengths))
        readers = (prefill_histories(runner, encoded, windows) for runner in self._runners)
        for found in zip(*readers, strict=True):
            batch = found[0][0]
            last = np.arange(len(batch)), lengths[batch] - 1
            phi = np.stack([x[last].cpu().numpy() for _, x, _ in found], 1)
            caches = [cache for _, _, cache in found]
            for row, unit in enumerate(batch.tolist()):
                held = int(lengths[unit])
                skipped = records[keys[unit]].length - held
                slot = self.pool.admit(caches, row, slice(0, held), 1, skipped)
                slot.phi = list(phi[row].copy())
                into[keys[unit]] = slot

    def _make_room(self, key: str, more: int) -> Slot:
        """Gives a unit's slot. One too short for that many more steps, or far too long, moves."""
        slot = self.slots[key]
        length = self.records[key].length
        held = length - slot.skipped
        kept = min(held, self._config.context or held)
        if held + more <= slot.slab.capacity < 4 * kept:  # the usual case, which implies the next
            return slot
        room = more + kept // 4  # or a full context would have to move at every step
        if held + more <= slot.slab.capacity < 4 * capacity_for(kept + room):
            return slot
        steps = slice(held - kept, held)
        moved = self.pool.admit(slot.slab.caches, slot.row, steps, room, length - kept)
        moved.phi = slot.phi
        self.slots[key] = moved
        self.pool.free(slot)
        return moved

    def _extend(self, records: dict[str, UnitRecord]) -> dict[Slot, Sequence[np.ndarray]]:
        """Decodes known units' new steps and gives their last Φ. Nothing held is overwritten."""
        slots = [self._make_room(key, len(x.inputs)) for key, x in records.items()]
        calls: dict[tuple[int, Slab], list[tuple]] = {}  # each slab's steps come in their order
        for slot, record in zip(slots, records.values(), strict=True):
            seen = record.length - len(record.inputs) - slot.skipped
            for k in range(len(record.inputs)):
                step = slot, slot.row, seen + k, record.inputs[k]
                calls.setdefault((k, slot.slab), []).append(step)
        last_phi: dict[Slot, Sequence[np.ndarray]] = {}
        for (_, slab), steps in calls.items():
            own, *fields = zip(*steps, strict=True)
            arrays = NextSteps._make(map(np.array, fields))
            found = [
                map(np.ndarray.copy, runner.backend.extend(runner, cache, arrays))
                for runner, cache in zip(self._runners, slab.caches, strict=True)
            ]
            last_phi.update(zip(own, zip(*found, strict=True), strict=True))
        return last_phi

    def _kept(self, record: UnitRecord, earlier: UnitRecord | None) -> UnitRecord:
        """Copies a record, with its sums and all the inputs that can reach its last step."""
        sums = record.sums  # a restored unit has them, and may lack the steps that they came from
        if sums is None:
            sums = self._memory.after(earlier.sums if earlier else None, record.inputs)
        inputs = np.concatenate([earlier.inputs, record.inputs] if earlier else [record.inputs])
        if (lookback := self._config.lookback) is not None and len(inputs) > lookback + 1:
            inputs = inputs[-lookback - 1 :].copy()
        values = record.values
        if values is None:
            values = self._memory.straighten(np.concatenate([inputs[-1], sums], dtype=np.float32))
        named = earlier or record
        rows = record.last_row, inputs, record.shift, named.index, sums, values
        return UnitRecord(named.label, record.first, record.length, *rows)

    def take(self, update: Update, afresh: bool) -> None:
        """Applies an update. Known units go on from their last step or, `afresh`, start again."""
        before = {} if afresh else self.records
        records, known, new = {}, {}, {}
        for key, record in update.records.items():
            records[key] = self._kept(record, before.get(key))
            if key in before:
                known[key] = record
            else:
                new[key] = records[key]
        extended = self._extend(known)
        admitted: dict[str, Slot] = {}
        try:
            if new:
                self._admit(new, admitted)
        except BaseException:
            for slot in admitted.values():
                self.pool.free(slot)
            raise
        replaced = [self.slots[key] for key in admitted if key in self.slots]
        for slot, phi in extended.items():
            slot.phi = phi
        self.slots |= admitted
        self.records |= records
        self.calendar = update.calendar
        for slot in replaced:
            self.pool.free(slot)
        for key, record in known.items():
            if len(record.inputs) > 1:  # which may have needed far more room than a context does
                self._make_room(key, 0)

    def adopt(self, other: "CachedHistories", keys: list[str]) -> None:
        """Copies units that it does not have from another cache with the same calendar."""
        for key in keys:
            record = other.records[key]
            slot = other.slots[key]
            steps = slice(0, record.length - slot.skipped)
            self.slots[key] = self.pool.admit(slot.slab.caches, slot.row, steps, 1, slot.skipped)
            self.slots[key].phi = slot.phi
            self.records[key] = record
        self.calendar = other.calendar

    def remove(self, keys: list[str]) -> None:
        for key in keys:
            del self.records[key]
            self.pool.free(self.slots.pop(key))
        if not self.records:
            self.calendar = None
