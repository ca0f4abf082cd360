"""Keeps the rows that the server has acknowledged, in SQLite.

SQLite zeroes what it deletes, but not the stale copies that it leaves when it moves a record or an
index entry to another page. It never moves the overflow pages of a long record. So each record
begins with a page of padding, which puts all its values there, and the only index is in memory.
"""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from ctfast.base.errors import InputError

_APPLICATION = 0x63746661  # "ctfa"
_VERSION = 2
_PAGE = 512  # bytes, the least that SQLite allows
_TABLE = f"""
CREATE TABLE rows (id INTEGER PRIMARY KEY, padding BLOB, unit TEXT NOT NULL, row TEXT NOT NULL);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {_VERSION};
"""
# Version 1 kept rows as they were sent, and no names of the columns that it dropped.
_FROM_VERSION_1 = f"""
ALTER TABLE rows RENAME TO old;
{_TABLE}
CREATE TEMP TABLE names AS SELECT DISTINCT key FROM old, json_each(json_patch(label, cells));
INSERT INTO rows SELECT id, zeroblob({_PAGE}), unit, json_object(
    'cells', json_patch(label, cells),
    'kept', json((SELECT json_group_array(key) FROM names)),
    'opens', opens
) FROM old;
DROP TABLE old;
"""
_SETTINGS = "synchronous = FULL", "fullfsync = ON", "secure_delete = ON", "temp_store = MEMORY"


class StoreError(RuntimeError):
    """The store could not be read or written, as when its disk is full."""


class Row(NamedTuple):
    """Holds a row as the store has it."""

    cells: dict[str, Any]
    key: str | None = None  # by which a client tells equal rows apart
    dropped: Collection[str] = ()  # the further columns that it was sent with
    kept: Collection[str] | None = None  # of version 1: any column but these may have been dropped
    opens: bool = False  # of version 1, until it is merged: whether it began a request
    id: int | None = None  # None until it is stored

    def as_json(self) -> str:
        fields = zip(("cells", "key", "dropped", "kept"), self, strict=False)
        return orjson.dumps({name: x for name, x in fields if x not in (None, ())}).decode()


class Change(NamedTuple):
    """Says what a write does to one unit's stored rows."""

    added: list[Row]
    removed: Collection[int | None] = ()  # their ids


def _prepare(database: sqlite3.Connection, path: Path | None) -> None:
    """Checks that a file is a store, makes it private, and brings it up to date."""
    (application,) = database.execute("PRAGMA application_id").fetchone()
    (version,) = database.execute("PRAGMA user_version").fetchone()
    is_new = not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]
    if not is_new and application != _APPLICATION:
        raise InputError(f"{path} is a database, but not a store of ctfast; name another file")
    if version > _VERSION:
        raise InputError(f"the store {path} was written by a later ctfast; upgrade ctfast")
    for ending in ("", "-wal", "-shm") if path else ():
        with suppress(FileNotFoundError):
            Path(f"{path}{ending}").chmod(0o600)
    for setting in _SETTINGS:
        database.execute(f"PRAGMA {setting}")
    if is_new or version < _VERSION:
        database.executescript(f"BEGIN; {_TABLE if is_new else _FROM_VERSION_1} COMMIT;")
    if database.execute("PRAGMA page_size").fetchone() != (_PAGE,):
        database.executescript(f"PRAGMA journal_mode = DELETE; PRAGMA page_size = {_PAGE}; VACUUM;")
    database.executescript("PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 8000;")


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    """Keeps a second server away. The lock is on a file of its own, so that backups can read."""
    if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o200):
        raise InputError(f"the store {path} is read-only; make it writable, or serve a copy")
    lock = Path(f"{path}-lock")
    lock.touch(0o600)
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.touch(0o600)
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


class Store:
    """Keeps rows at a path, or else in memory. A change is on the disk when its call returns."""

    def __init__(self, path: Path | None) -> None:
        path = path and path.resolve()
        self._lock = threading.Lock()
        self._padding = bytes(_PAGE if path else 0)
        self._ids: dict[str, list[int]] = {}  # of each unit's rows, in order
        self._last_id = 0
        self._is_stale = True  # whether the log of changes may hold rows that were removed
        try:
            with ExitStack() as stack:
                if path:
                    stack.enter_context(_alone(path))
                self._database = sqlite3.connect(
                    path or ":memory:", 1, isolation_level=None, check_same_thread=False
                )
                _prepare(stack.enter_context(closing(self._database)), path)
                for number, unit in self._database.execute("SELECT id, unit FROM rows ORDER BY id"):
                    self._ids.setdefault(unit, []).append(number)
                    self._last_id = number
                self._database.execute("PRAGMA busy_timeout = 0")  # a backup must not delay writes
                self._open = stack.pop_all()
        except (OSError, sqlite3.Error) as error:
            is_held = isinstance(error, BlockingIOError) or "locked" in str(error)
            cause = "another server is using it" if is_held else error
            raise InputError(f"cannot open the store {path}: {cause}") from error

    @contextmanager
    def _held(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                yield self._database
        except sqlite3.Error as error:
            raise StoreError(f"the store failed: {error}") from error

    def units(self) -> list[str]:
        return list(self._ids)

    def rows(self, unit: str) -> list[Row]:
        query = "SELECT id, row FROM rows WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id"
        with self._held() as database:
            stored = database.execute(query, [str(self._ids.get(unit, []))]).fetchall()
        return [Row(**orjson.loads(text), id=number) for number, text in stored]

    def removal(self, unit: str) -> list[int]:
        """Gives the ids by which all of a unit's rows are removed."""
        return list(self._ids.get(unit, ()))

    def write(self, changes: Mapping[str, Change]) -> None:
        """Makes the changes to some units, all or none."""
        with self._held() as database:
            new = [(unit, row) for unit, change in changes.items() for row in change.added]
            added = [
                (number, self._padding, unit, row.as_json())
                for number, (unit, row) in enumerate(new, self._last_id + 1)
            ]
            removed = [(number,) for change in changes.values() for number in change.removed]
            with database:
                if removed or len(added) > 1:  # a lone statement is a transaction of its own
                    database.execute("BEGIN")
                    database.executemany("DELETE FROM rows WHERE id = ?", removed)
                database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", added)
            self._last_id += len(added)
            for number, _, unit, _ in added:
                self._ids.setdefault(unit, []).append(number)
            for unit, change in changes.items():
                if change.removed:
                    gone = set(change.removed)
                    self._ids[unit] = [x for x in self._ids[unit] if x not in gone]
                    self._is_stale |= len(self._ids[unit]) == len(change.added)  # none was kept
                    if not self._ids[unit]:
                        del self._ids[unit]
            if self._is_stale:  # while a backup reads, this is left to a later write
                with suppress(sqlite3.Error):
                    checkpoint = database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                    self._is_stale = checkpoint.fetchone()[0]

    def close(self) -> None:
        """Moves every row into the one file, and lets go of it."""
        with self._held() as database, self._open:
            database.executescript("PRAGMA busy_timeout = 3000; PRAGMA wal_checkpoint(TRUNCATE);")
