"""Keeps the rows that the server has acknowledged, in SQLite."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from ctfast.base.errors import InputError

_APPLICATION = 0x63746661  # "ctfa"
_VERSION = 1
_TABLES = f"""
BEGIN;
CREATE TABLE rows (
    id INTEGER PRIMARY KEY,
    unit TEXT NOT NULL,
    opens INTEGER NOT NULL,  -- 1 on the first row of a request
    label TEXT NOT NULL,  -- JSON: the cells that name the unit
    cells TEXT NOT NULL  -- JSON: the other cells
);
CREATE INDEX by_unit ON rows (unit, cells);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {_VERSION};
COMMIT;
"""


class StoreError(RuntimeError):
    """The store could not be read or written, as when its disk is full."""


class Row(NamedTuple):
    label: dict
    cells: dict

    @property
    def text(self) -> str:
        """Gives JSON that is equal for equal cells, whatever their order or type of number."""
        given = {
            name: int(x) if type(x) is float and x.is_integer() and abs(x) < 2**53 else x
            for name, x in self.cells.items()
            if x is not None and x == x
        }
        return orjson.dumps(given, option=orjson.OPT_SORT_KEYS).decode()


def _prepare(database: sqlite3.Connection, path: Path | None) -> None:
    (application,) = database.execute("PRAGMA application_id").fetchone()
    (version,) = database.execute("PRAGMA user_version").fetchone()
    is_new = not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]
    if not is_new and application != _APPLICATION:
        raise InputError(f"{path} is a database, but not a store of ctfast; name another file")
    if version > _VERSION:
        raise InputError(f"the store {path} was written by a later ctfast; upgrade ctfast")
    for setting in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON"):
        database.execute(f"PRAGMA {setting}")
    database.executescript(_TABLES if is_new else "BEGIN EXCLUSIVE; COMMIT;")


class Store:
    """Keeps rows at a path, or else in memory. A change is on the disk when its call returns."""

    def __init__(self, path: Path | None) -> None:
        self.is_durable = path is not None
        self._lock = threading.Lock()
        try:
            if path:
                path.touch(0o600)
            self._database = sqlite3.connect(
                path or ":memory:", 1, isolation_level=None, check_same_thread=False
            )
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")  # against a second server
            _prepare(self._database, path)
        except (OSError, sqlite3.Error) as error:
            hint = "; another server may be using it" if "locked" in str(error) else ""
            raise InputError(f"cannot open the store {path}: {error}{hint}") from error

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                yield self._database
        except sqlite3.Error as error:
            raise StoreError(f"the store failed: {error}") from error

    def units(self) -> list[str]:
        with self._transaction() as database:
            return [unit for (unit,) in database.execute("SELECT DISTINCT unit FROM rows")]

    def requests(self, unit: str) -> list[list[dict]]:
        """Gives a unit's rows, grouped by the request that brought them."""
        query = "SELECT opens, label, cells FROM rows WHERE unit = ? ORDER BY id"
        with self._transaction() as database:
            stored = database.execute(query, [unit]).fetchall()
        found: list[list[dict]] = []
        for opens, label, cells in stored:
            if opens:
                found.append([])
            found[-1].append(orjson.loads(label) | orjson.loads(cells))
        return found

    def unseen(self, unit: str, rows: list[Row]) -> list[Row]:
        """Gives those of a unit's rows that the store does not hold."""
        query = "SELECT 1 FROM rows WHERE unit = ? AND cells = ?"
        pairs = [(row, row.text) for row in rows]
        with self._transaction() as database:
            return [
                row for row, text in pairs if not database.execute(query, (unit, text)).fetchone()
            ]

    def write(self, unit: str, rows: list[Row], *, afresh: bool) -> bool:
        """Adds rows, `afresh` in place of the unit's earlier ones. Says if it had any to remove."""
        delete = "DELETE FROM rows WHERE unit = ?"
        insert = "INSERT INTO rows (unit, opens, label, cells) VALUES (?, ?, ?, ?)"
        values = [
            (unit, i == 0, orjson.dumps(row.label).decode(), row.text) for i, row in enumerate(rows)
        ]
        with self._transaction() as database:
            if afresh or len(rows) > 1:  # one statement is a transaction by itself
                database.execute("BEGIN")
            had = afresh and database.execute(delete, [unit]).rowcount > 0
            database.executemany(insert, values)
        if had:  # the log of changes still holds the rows that were removed
            with suppress(StoreError), self._transaction() as database:
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return had

    def close(self) -> None:
        with self._lock:
            self._database.close()
