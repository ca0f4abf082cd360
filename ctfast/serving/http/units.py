"""Holds the server's units: their rows in the store, and their cached histories.

A write is first drafted, which changes nothing and may run in any thread. It is then stored, and
lastly shown in the cache, which only the server's main thread touches.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ctfast.base import limits
from ctfast.base.errors import InputError, collected, warn
from ctfast.engine.rollout import Ensemble
from ctfast.serving.appending import first_rows, later_rows
from ctfast.serving.cache import CachedHistories
from ctfast.serving.http.ledger import Merged, as_table, merged
from ctfast.serving.http.messages import TooLarge
from ctfast.serving.http.store import Change, Row, Store
from ctfast.serving.next_rows import NextRows, is_usual_time
from ctfast.stored.record import Fitted
from ctfast.stored.state_file import Update

_GAP = 50  # steps without a row, which more likely come of a wrong time
_FEW_STEPS = 16  # of a unit, that the main thread decodes; with more, a worker reads it afresh


class UnknownUnit(InputError):
    """The server holds no rows of the unit that a request names."""


def _id(key: str) -> str:
    return repr(key.replace("\x1f", ","))


def check_length(fitted: Fitted, steps: int) -> None:
    if min(steps, fitted.config.context or steps) > limits.SERVED_KEYS:
        raise TooLarge(
            f"a unit of {steps:,} steps passes the limit of {limits.SERVED_KEYS:,}; send only its "
            "latest rows, or serve a model that was fitted with a shorter context"
        )


class Draft(NamedTuple):
    """Holds one unit's write, which has been checked."""

    change: Change
    history: Update | CachedHistories | None  # its further steps, or all of it, or no change
    added: int
    corrected: int = 0


class Units:
    """Holds one cache for all units whose times have the same type, such as a time zone. Each unit
    is read alone, so that its answers are those of its own rows."""

    def __init__(self, fitted: Fitted, ensemble: Ensemble, store: Store) -> None:
        self._fitted = fitted
        self._schema = fitted.schema
        self._runners = ensemble.runners
        self._next_rows = NextRows(fitted.schema, ensemble.runners[0])
        self.store = store
        self._by_form: dict[str, CachedHistories] = {}
        self.caches: dict[str, CachedHistories] = {}  # by unit
        # Units whose dates may have another spelling than ISO's, which must not be mixed with it.
        self._spelled: set[str] = set()
        self.unread: dict[str, str] = {}  # by unit, why this model cannot read its stored rows
        for key in store.units():
            try:
                with collected(quiet=True):
                    self._restore(key)
            except InputError as error:
                self.unread[key] = str(error)

    def _restore(self, key: str) -> None:
        """Reads a stored unit. The rows of a store of version 1 are merged first, once."""
        rows = self.store.rows(key)
        starts = [k for k, row in enumerate(rows) if row.opens]
        if starts:
            requests = [rows[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
            rows = merged(self._schema, [], requests).rows
        history = self._whole(key, rows)
        if starts:
            self.store.write({key: Change(rows, self.store.removal(key))})
        self.show({key: history})

    def cache_of(self, key: str) -> CachedHistories:
        if key in self.unread:
            raise InputError(f"the unit {_id(key)} cannot be read: {self.unread[key]}")
        if key not in self.caches:
            raise UnknownUnit(f"there is no unit {_id(key)}; send its rows first")
        return self.caches[key]

    def steps(self, key: str) -> int:
        return self.caches[key].records[key].length if key in self.caches else 0

    def new_cache(self) -> CachedHistories:
        return CachedHistories(self._schema, self._runners)

    def _whole(self, key: str, rows: list[Row]) -> CachedHistories:
        table = as_table(self._schema, rows)
        update = first_rows(self._schema, table)
        if list(update.records) != [key]:
            raise InputError("its stored rows name their unit by other columns; delete it")
        if not all(is_usual_time(row[self._schema.roles.time]) for row in table):
            self._spelled.add(key)
        check_length(self._fitted, max(x.length for x in update.records.values()))
        cache = self.new_cache()
        cache.take(update, afresh=True)
        return cache

    def usual(self, sent: Mapping[str, list[Row]]) -> Update | None:
        """Reads rows that are all known units' next steps, and so cannot be repeats."""
        cache = self.caches.get(next(iter(sent)))
        if not (cache and cache.calendar) or max(map(len, sent.values())) > _FEW_STEPS:
            return None
        if not self._spelled.isdisjoint(sent):
            return None
        table = [row.cells for rows in sent.values() for row in rows]
        update = self._next_rows.read(cache.calendar, cache.records, table)
        if update:
            check_length(self._fitted, max(x.length for x in update.records.values()))
        return update

    def _further(self, key: str, found: Merged) -> Update | None:
        """Reads only a unit's new rows, if that surely gives what reading it afresh would. Those
        are later than its last step, or supply what that step awaited."""
        cache = self.caches[key]
        record = cache.records[key]
        roles = self._schema.roles
        clock = self._schema.clock
        last = clock.after(np.array([record.first]), np.array([record.length - 1]))[0] + clock.slack
        awaited = () if roles.every else cache.layout.awaited
        if roles.stop or found.earliest <= last or not found.columns <= set(awaited):
            return None
        assert cache.calendar
        table = as_table(self._schema, found.change.added)
        with suppress(InputError):
            update = later_rows(self._schema, cache.calendar, {key: record}, table)
            if (
                update.calendar == cache.calendar
                and update.records[key].length <= record.length + _FEW_STEPS
            ):
                check_length(self._fitted, update.records[key].length)
                return update
        return None

    def draft(self, key: str, rows: list[Row], afresh: bool) -> Draft:
        """Checks a unit's new rows or, `afresh`, the rows that are to replace all of its own."""
        if afresh or not (key in self.caches or key in self.unread):
            return Draft(Change(rows, self.store.removal(key)), self._whole(key, rows), len(rows))
        cache = self.cache_of(key)
        if update := self.usual({key: rows}):
            return Draft(Change(rows), update, len(rows))
        found = merged(self._schema, self.store.rows(key), [rows])
        after, change, added, corrected, *_ = found
        if not change.added:
            return Draft(change, None, 0)
        before = cache.records[key].length
        with limits.grid_of(before + limits.SERVED_STEPS):
            history = self._further(key, found) or self._whole(key, after)
        gap = history.records[key].length - before - added
        if gap > _GAP and not self._schema.roles.stop:
            warn(
                f"these rows leave {gap:,} steps without one; if a time is wrong, get the unit's "
                "rows and put them back without it"
            )
        return Draft(change, history, added, corrected)

    def show(self, histories: Mapping[str, Update | CachedHistories | None]) -> None:
        """Brings the caches up to date with writes that were stored."""
        steps: dict[CachedHistories, Update] = {}
        try:
            for key, history in histories.items():
                if isinstance(history, Update):
                    own = steps.setdefault(self.caches[key], Update(history.calendar, {}))
                    own.records[key] = history.records[key]
                elif history and history.calendar:
                    self._uncache(key)
                    form = str(history.calendar.form)
                    if form not in self._by_form:
                        self._by_form[form] = self.new_cache()
                    self._by_form[form].adopt(history, [key])
                    self.caches[key] = self._by_form[form]
            for cache, update in steps.items():
                cache.take(update, afresh=False)
        except Exception:  # such as for lack of memory; no answer may come from fewer rows
            for key in histories:
                self._uncache(key)
                self.unread[key] = "the server failed to read its rows; restart it"
            raise

    def forget(self, key: str) -> None:
        """Drops all that is held in memory of a unit that was deleted."""
        self._spelled.discard(key)
        self._uncache(key)

    def _uncache(self, key: str) -> None:
        self.unread.pop(key, None)
        if cache := self.caches.pop(key, None):
            cache.remove([key])
