"""The histories of a serving state: read once, and then extended row by row. The cost of anything
done to one unit does not depend on how many others there are."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from ctfast.backends.engine import Engine
from ctfast.backends.seam import NextSteps, Start
from ctfast.nn.memory import Memory, memory_of
from ctfast.nn.series import Sequences, Series
from ctfast.prefill import Chunk, Snapshot, chunk_slices, origin_keys, read_histories
from ctfast.rollout.shelves import Place, Shelves, by_shelf, capacity_for
from ctfast.table.appending import Arrival
from ctfast.table.ends import Calendar, EndLayout, Ends, Stay
from ctfast.table.histories import unit_keys
from ctfast.table.records import Timeline
from ctfast.table.schema import Schema


class _Read(NamedTuple):
    """What the networks made of a unit."""

    place: Place
    phi: list[np.ndarray]  # at its last step, by each network


class Selection:
    """Some units of a state, until it next changes. Only each one's last step can be an origin. See
    origins.Source."""

    def __init__(
        self,
        schema: Schema,
        layout: EndLayout,
        timeline: Timeline,
        stays: list[Stay],
        read: list[_Read],
        memory: Memory,
    ) -> None:
        self.schema = schema
        self.timeline = timeline
        self._layout = layout
        self._ends = np.array([stay.end for stay in stays])
        inputs: Any = [stay.inputs[-1] for stay in stays], [stay.sums for stay in stays]
        self._inputs = memory.straighten(np.concatenate(inputs, 1, dtype=np.float32))
        self._phi = np.array([x.phi for x in read])
        self._row = np.array([x.place.row for x in read])
        self._seen = np.array(
            [stay.length - x.place.skipped for stay, x in zip(stays, read, strict=True)]
        )
        self._by_shelf = by_shelf([x.place for x in read])

    @property
    def ends(self) -> Ends:
        return self._layout.unpacked(self._ends)

    @cached_property
    def _keys(self) -> np.ndarray:
        return origin_keys(unit_keys(self.timeline.units), self.timeline.lengths - 1)

    def _snapshot(self, units: np.ndarray, whole: bool) -> Snapshot:
        rows = self._ends.take(units, 0)
        if whole:
            ends = self._layout.unpacked(rows)
            return Snapshot(ends.values | ends.before, self._keys[units])
        roles = self.schema.roles
        levels = {name: rows[:, k] for k, name in enumerate(roles.outcomes, len(roles.treatments))}
        return Snapshot(levels, inputs=self._inputs.take(units, 0))

    def _queries_by_shelf(self, unit: np.ndarray) -> list[np.ndarray]:
        if len(self._by_shelf) == 1:
            return [np.arange(len(unit))]
        number = np.empty(len(self._row), np.int64)
        for index, units in enumerate(self._by_shelf.values()):
            number[units] = index
        counts = np.bincount(number[unit], minlength=len(self._by_shelf))
        return np.split(np.argsort(number[unit], kind="stable"), np.cumsum(counts)[:-1])

    def chunks(
        self, engines: list[Engine], unit: np.ndarray, step: np.ndarray, floats: int, whole: bool
    ) -> Iterator[Chunk]:
        for shelf, mine in zip(self._by_shelf, self._queries_by_shelf(unit), strict=True):
            for part in chunk_slices(engines[0], len(mine), floats):
                which = mine[part]
                units = unit[which]
                row = self._row[units]
                seen = self._seen[units]
                starts = [
                    Start(shelf.caches[k], row, seen, engine.tensor(self._phi[units, k]))
                    for k, engine in enumerate(engines)
                ]
                yield Chunk(which, starts, self._snapshot(units, whole))


class Cached:
    """Units are known by their unit_key. A change that fails leaves them all as they were."""

    def __init__(self, schema: Schema, engines: list[Engine]) -> None:
        self.schema = schema
        self.layout = EndLayout(schema.roles)
        self.calendar: Calendar | None = None  # None while there is no unit
        self.stays: dict[str, Stay] = {}
        self.shelves = Shelves(engines)
        self._engines = engines
        self._config = engines[0].config
        self._memory = memory_of(schema, self._config)
        self._read: dict[str, _Read] = {}
        edges = np.cumsum([0, *self._config.widths]).tolist()
        self._streams = [slice(a, b) for a, b in pairwise(edges)]

    def select(self, keys: list[str]) -> Selection:
        assert self.calendar
        stays = [self.stays[key] for key in keys]
        read = [self._read[key] for key in keys]
        timeline = self.calendar.timeline(stays)
        return Selection(self.schema, self.layout, timeline, stays, read, self._memory)

    @torch.inference_mode()
    def _admit(self, stays: dict[str, Stay], into: dict[str, _Read]) -> None:
        """Reads whole histories."""
        keys = list(stays)
        lengths = np.array([len(stay.inputs) for stay in stays.values()])
        starts = np.cumsum(lengths) - lengths
        inputs = np.concatenate([stay.inputs for stay in stays.values()])
        streams = tuple(np.ascontiguousarray(inputs[:, x]) for x in self._streams)
        static = np.ascontiguousarray(inputs[starts, self._streams[-1].stop :])
        series = Series(starts, lengths, streams, static, inputs[:, :0])
        sequences = Sequences(np.arange(len(keys)), starts, lengths, np.zeros_like(lengths))
        readers = (read_histories(engine, series, sequences) for engine in self._engines)
        for found in zip(*readers, strict=True):
            batch = found[0][0]
            last = np.arange(len(batch)), lengths[batch] - 1
            phi = np.stack([x[last].cpu().numpy() for _, x, _ in found], 1)
            caches = [cache for _, _, cache in found]
            for row, unit in enumerate(batch.tolist()):
                held = int(lengths[unit])
                skipped = stays[keys[unit]].length - held
                place = self.shelves.admit(caches, row, slice(0, held), 1, skipped)
                into[keys[unit]] = _Read(place, list(phi[row].copy()))

    def _make_room(self, key: str, more: int) -> None:
        """Moves a unit whose row is too short for that many more steps, or far too long."""
        place, phi = self._read[key]
        length = self.stays[key].length
        held = length - place.skipped
        kept = min(held, self._config.context or held)
        room = more + kept // 4  # or a full context would have to move at every step
        if held + more <= place.shelf.capacity < 4 * capacity_for(kept + room):
            return
        steps = slice(held - kept, held)
        moved = self.shelves.admit(place.shelf.caches, place.row, steps, room, length - kept)
        self._read[key] = _Read(moved, phi)
        self.shelves.free(place)

    def _extend(self, stays: dict[str, Stay]) -> dict[str, _Read]:
        """By their `inputs`. That writes only past what the units hold now."""
        going = [key for key, stay in stays.items() if len(stay.inputs)]
        for key in going:
            self._make_room(key, len(stays[key].inputs))
        read = {}
        step = 0
        while going:
            places = [self._read[key].place for key in going]
            for shelf, which in by_shelf(places).items():
                row = np.array([places[i].row for i in which])
                seen = [self.stays[going[i]].length + step - places[i].skipped for i in which]
                inputs = np.array([stays[going[i]].inputs[step] for i in which])
                steps = NextSteps(row, np.array(seen), [inputs[:, x].copy() for x in self._streams])
                found = [
                    engine.backend.extend(self._config, engine.trunk, cache, steps)
                    for engine, cache in zip(self._engines, shelf.caches, strict=True)
                ]
                for k, i in enumerate(which):
                    read[going[i]] = _Read(places[i], [phi[k].copy() for phi in found])
            step += 1
            going = [key for key in going if len(stays[key].inputs) > step]
        return read

    def _kept(self, stay: Stay, earlier: Stay | None) -> Stay:
        """With its sums, and the inputs that can reach its last step, in memory of their own."""
        sums = stay.sums  # a restored unit has them, and may lack the steps that they came from
        if sums is None:
            sums = self._memory.after(earlier.sums if earlier else None, stay.inputs)
        inputs = np.concatenate([earlier.inputs, stay.inputs] if earlier else [stay.inputs])
        if (lookback := self._config.lookback) is not None and len(inputs) > lookback + 1:
            inputs = inputs[-lookback - 1 :].copy()
        named = earlier or stay
        return Stay(named.label, stay.first, stay.length, stay.end, inputs, named.index, sums)

    def take(self, arrival: Arrival, afresh: bool) -> None:
        """Known units go on from their last step or, `afresh`, are read from their first."""
        before = {} if afresh else self.stays
        known = {key: x for key, x in arrival.stays.items() if key in before}
        stays = {key: self._kept(x, before.get(key)) for key, x in arrival.stays.items()}
        extended = self._extend(known)
        admitted: dict[str, _Read] = {}
        try:
            if len(known) < len(stays):
                self._admit({key: x for key, x in stays.items() if key not in known}, admitted)
        except BaseException:
            for place, _ in admitted.values():
                self.shelves.free(place)
            raise
        replaced = [self._read[key].place for key in admitted if key in self._read]
        self._read |= extended | admitted
        self.stays |= stays
        self.calendar = arrival.calendar
        for place in replaced:
            self.shelves.free(place)
        for key, stay in known.items():
            if len(stay.inputs) > 1:  # which may have needed far more room than a context does
                self._make_room(key, 0)

    def remove(self, keys: list[str]) -> None:
        for key in keys:
            del self.stays[key]
            self.shelves.free(self._read.pop(key).place)
        if not self.stays:
            self.calendar = None
