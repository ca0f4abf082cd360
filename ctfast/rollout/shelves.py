"""The keys and values of a state's units. Units of like length share a cache, however they arrived,
so that they advance together. A cache has no holes, so that memory follows the units present."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ctfast.backends.engine import Engine
from ctfast.backends.seam import CACHE_UNIT, Cache

_SHELF_FLOATS = 1 << 23  # the most that is ever copied at once


def capacity_for(steps: int) -> int:
    """About doubles from one to the next. Most are odd in cache lines, so rows do not collide."""
    if steps <= CACHE_UNIT:
        return CACHE_UNIT
    return CACHE_UNIT + max(1 << (steps - CACHE_UNIT - 1).bit_length(), CACHE_UNIT)


@dataclass(eq=False)
class Shelf:
    capacity: int
    caches: list[Cache]  # for each network. Their first rows are in use.
    places: list["Place"] = field(default_factory=list)

    def resize(self, rows: int) -> None:
        def resized(x: Tensor) -> Tensor:
            new = x.new_empty(rows, *x.shape[1:])
            new[: len(self.places)] = x[: len(self.places)]
            return new

        self.caches = [Cache(resized(x.memory), resized(x.static), True) for x in self.caches]


@dataclass(slots=True, eq=False)
class Place:
    """A unit's row."""

    shelf: Shelf
    row: int
    skipped: int  # the unit's first steps, which the context has left behind


class Shelves:
    def __init__(self, engines: list[Engine]) -> None:
        self._engines = engines
        self._by_capacity: dict[int, list[Shelf]] = {}  # all but the last of each are full

    @property
    def floats(self) -> int:
        every = (shelf for shelves in self._by_capacity.values() for shelf in shelves)
        return sum(cache.memory.numel() for shelf in every for cache in shelf.caches)

    def _with_room(self, capacity: int) -> Shelf:
        config = self._engines[0].config
        most = max(_SHELF_FLOATS // (config.cached * capacity), 1)
        shelves = self._by_capacity.setdefault(capacity, [])
        if not shelves or len(shelves[-1].places) == most:
            shapes = (1, config.cached, capacity), (1, config.static)
            empty = self._engines[0].trunk.new_empty
            caches = [Cache(empty(shapes[0]), empty(shapes[1]), True) for _ in self._engines]
            shelves.append(Shelf(capacity, caches))
        shelf = shelves[-1]
        if len(shelf.places) == len(shelf.caches[0].memory):
            shelf.resize(min(2 * len(shelf.places), most))
        return shelf

    @torch.inference_mode()
    def admit(self, caches: list[Cache], row: int, steps: slice, room: int, skipped: int) -> Place:
        """Copies some steps of a row of other caches, and leaves room for more."""
        count = steps.stop - steps.start
        shelf = self._with_room(capacity_for(count + room))
        place = Place(shelf, len(shelf.places), skipped)
        for own, other in zip(shelf.caches, caches, strict=True):
            own.memory[place.row, :, :count] = other.memory[row, :, steps]
            own.memory[place.row, :, count:] = 0
            own.static[place.row] = other.static[row]
        shelf.places.append(place)
        return place

    @torch.inference_mode()
    def free(self, place: Place) -> None:
        """The last unit of that capacity takes its row."""
        shelves = self._by_capacity[place.shelf.capacity]
        last = shelves[-1]
        moved = last.places[-1]
        if moved is not place:
            for own, other in zip(place.shelf.caches, last.caches, strict=True):
                own.memory[place.row] = other.memory[moved.row]
                own.static[place.row] = other.static[moved.row]
            place.shelf.places[place.row] = moved
            moved.shelf, moved.row = place.shelf, place.row
        last.places.pop()
        if not last.places:
            shelves.pop()
        elif 4 * len(last.places) <= len(last.caches[0].memory):
            last.resize(2 * len(last.places))


def by_shelf(places: list[Place]) -> dict[Shelf, list[int]]:
    """The indices of those on each shelf."""
    groups: dict[Shelf, list[int]] = {}
    for index, place in enumerate(places):
        groups.setdefault(place.shelf, []).append(index)
    return groups
