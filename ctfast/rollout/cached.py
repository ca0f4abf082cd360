"""The histories of a serving state: read once, and then extended row by row. The cost of anything
done to one unit does not depend on how many others there are."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ctfast.backends.engine import Engine
from ctfast.backends.seam import Branches, Start
from ctfast.methods.protocol import Snapshot
from ctfast.nn.series import Sequences, Series
from ctfast.rollout.histories import origin_keys, unit_keys
from ctfast.rollout.origins import Chunk, chunk_slices, read_histories
from ctfast.rollout.shelves import Place, Shelf, Shelves, by_shelf, capacity_for
from ctfast.table.appending import Arrival
from ctfast.table.ends import Calendar, EndLayout, Ends, Stay
from ctfast.table.records import Timeline
from ctfast.table.schema import Schema


class _Read(NamedTuple):
    """What the networks made of a unit."""

    place: Place
    phi: np.ndarray  # [networks, width], at its last step


@dataclass(frozen=True)
class Selection:
    """Some units of a state, until it next changes. Only each one's last step can be an origin. See
    origins.Source."""

    schema: Schema
    timeline: Timeline
    layout: EndLayout
    stays: list[Stay]
    read: list[_Read]

    @cached_property
    def _end_rows(self) -> np.ndarray:
        return np.array([stay.end for stay in self.stays])

    @property
    def ends(self) -> Ends:
        return self.layout.unpacked(self._end_rows)

    @cached_property
    def _origins(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each unit's row on its shelf, its steps there, and Φ by each network."""
        row = np.array([x.place.row for x in self.read])
        skipped = np.array([x.place.skipped for x in self.read])
        return row, self.timeline.lengths - skipped, np.array([x.phi for x in self.read])

    @cached_property
    def _by_shelf(self) -> dict[Shelf, np.ndarray]:
        return by_shelf([x.place for x in self.read])

    @cached_property
    def _whole(self) -> Snapshot:
        ends = self.ends
        keys = origin_keys(unit_keys(self.timeline.units), self.timeline.lengths - 1)
        return Snapshot(ends.values | ends.before, keys)

    @cached_property
    def _brief(self) -> Snapshot:
        roles = self.schema.roles
        levels = enumerate(roles.outcomes, len(roles.treatments))
        inputs = np.array([stay.inputs[-1] for stay in self.stays])
        return Snapshot({name: self._end_rows[:, k] for k, name in levels}, inputs=inputs)

    def _queries_by_shelf(self, unit: np.ndarray) -> Iterable[np.ndarray]:
        if len(self._by_shelf) == 1:
            return [np.arange(len(unit))]
        number = np.empty(len(self.stays), np.int64)
        for index, units in enumerate(self._by_shelf.values()):
            number[units] = index
        counts = np.bincount(number[unit], minlength=len(self._by_shelf))
        return np.split(np.argsort(number[unit], kind="stable"), np.cumsum(counts)[:-1])

    def chunks(
        self, engines: list[Engine], unit: np.ndarray, step: np.ndarray, floats: int, whole: bool
    ) -> Iterator[Chunk]:
        snapshot = self._whole if whole else self._brief
        row, seen, phi = self._origins
        for shelf, mine in zip(self._by_shelf, self._queries_by_shelf(unit), strict=True):
            for part in chunk_slices(engines[0], len(mine), floats):
                units = unit[mine[part]]
                starts = [
                    Start(cache, row[units], seen[units], engine.tensor(phi[units, k]))
                    for k, (engine, cache) in enumerate(zip(engines, shelf.caches, strict=True))
                ]
                yield Chunk(mine[part], starts, snapshot[units])


class Cached:
    """Units are known by their unit_key. A change that fails leaves them all as they were."""

    def __init__(self, schema: Schema, engines: list[Engine]) -> None:
        self.schema = schema
        self.layout = EndLayout(schema.roles)
        self.calendar: Calendar | None = None  # while there is no unit
        self.stays: dict[str, Stay] = {}
        self.shelves = Shelves(engines)
        self._engines = engines
        self._config = engines[0].config
        self._read: dict[str, _Read] = {}
        edges = np.cumsum([0, *self._config.widths]).tolist()
        self._streams = [slice(a, b) for a, b in pairwise(edges)]

    def select(self, keys: list[str]) -> Selection:
        assert self.calendar
        stays = [self.stays[key] for key in keys]
        read = [self._read[key] for key in keys]
        return Selection(self.schema, self.calendar.timeline(stays), self.layout, stays, read)

    def _reaching(self, inputs: np.ndarray) -> np.ndarray:
        """Those of a unit's steps that can reach its last."""
        reach = self._config.reach
        return inputs if reach is None else inputs[-reach - 1 :]

    def _admit(self, stays: dict[str, Stay], into: dict[str, _Read]) -> None:
        """Reads whole histories."""
        keys = list(stays)
        lengths = np.array([len(stay.inputs) for stay in stays.values()])
        starts = np.cumsum(lengths) - lengths
        inputs = np.concatenate([stay.inputs for stay in stays.values()])
        streams = tuple(np.ascontiguousarray(inputs[:, x]) for x in self._streams)
        static = np.ascontiguousarray(inputs[starts, self._streams[-1].stop :])
        series = Series(starts, lengths, streams, static, inputs[:, :0])
        sequences = Sequences(np.arange(len(keys)), starts, lengths, 0 * lengths)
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
                into[keys[unit]] = _Read(place, phi[row].copy())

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

    def _step(self, shelf: Shelf, row: np.ndarray, seen: np.ndarray, inputs: np.ndarray) -> list:
        """Writes one more step of some rows, and gives each network's Φ there."""
        phi = []
        for engine, cache in zip(self._engines, shelf.caches, strict=True):
            unit = engine.tensor(row)
            before = engine.tensor(seen)
            own = cache.memory.new_empty(len(row), 1, self._config.cached)
            branches = Branches(
                cache, unit, before, engine.tensor(seen + (len(self._streams) == 3)), own
            )
            streams = tuple([engine.tensor(inputs[:, x]) for x in self._streams])
            found = engine.backend.advance(self._config, engine.trunk, branches, streams)
            if own.is_cpu:  # NumPy's small assignments are several times faster
                cache.memory.numpy()[row, :, seen] = own.numpy()[:, 0]
            else:
                cache.memory[unit, :, before] = own[:, 0]
            phi.append(found.numpy(force=True))
        return phi

    def _extend(self, stays: dict[str, Stay]) -> dict[str, _Read]:
        """By their `inputs`. That writes only past what the units hold now."""
        for key, stay in stays.items():
            self._make_room(key, len(stay.inputs))
        places = [self._read[key].place for key in stays]
        phi = np.array([self._read[key].phi for key in stays])
        new = list(stays.values())
        for shelf, indices in by_shelf(places).items():
            going = indices.tolist()
            step = 0
            while going := [i for i in going if len(new[i].inputs) > step]:
                row = np.array([places[i].row for i in going])
                seen = [
                    new[i].length - len(new[i].inputs) + step - places[i].skipped for i in going
                ]
                inputs = np.array([new[i].inputs[step] for i in going])
                for k, found in enumerate(self._step(shelf, row, np.array(seen), inputs)):
                    phi[going, k] = found
                step += 1
        return {key: _Read(places[i], phi[i].copy()) for i, key in enumerate(stays)}

    def take(self, arrival: Arrival, afresh: bool) -> None:
        """Known units go on from their last step or, `afresh`, are read from their first."""
        known = {key: x for key, x in arrival.stays.items() if key in self.stays and not afresh}
        stays = {}
        for key, x in arrival.stays.items():
            parts = [self.stays[key].inputs, x.inputs] if key in known else [x.inputs]
            inputs = self._reaching(np.concatenate(parts)).copy()
            label, index = (
                (self.stays[key].label, self.stays[key].index) if key in known else (x.label, None)
            )
            stays[key] = Stay(label, x.first, x.length, x.end, inputs, index)
        extended = self._extend(known) if known else {}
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
