"""The SQLite store. Every operation runs in the store's own thread."""

import os
import sqlite3
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from agentloop._types.exceptions import StoreError
from agentloop.stores._database import VERSION, Claim, Outage, Row, check_version
from agentloop.stores._overview import REWINDS_INDEX
from agentloop.stores._sqlite_connection import MEMORY, SQLiteConnection
from agentloop.stores._store import DatabaseStore

T = TypeVar("T")

_TABLES = (
    "CREATE TABLE agentloop_format (version INTEGER NOT NULL)",
    f"INSERT INTO agentloop_format VALUES ({VERSION})",
    """CREATE TABLE agentloop_conversations (
        key BLOB PRIMARY KEY, tenant TEXT NOT NULL, id TEXT NOT NULL,
        written REAL, token TEXT, expires REAL NOT NULL)""",
    "CREATE INDEX agentloop_conversations_tenant ON agentloop_conversations (tenant)",
    """CREATE TABLE agentloop_records (
        key BLOB NOT NULL, position INTEGER NOT NULL, record TEXT NOT NULL,
        PRIMARY KEY (key, position))""",
)
# These are additions to version 1, so workers of earlier releases can share the file.
_RELAY_TABLES = (
    """CREATE TABLE IF NOT EXISTS agentloop_inboxes (
        key BLOB PRIMARY KEY, token TEXT NOT NULL, run TEXT NOT NULL, cancelled INTEGER NOT NULL,
        messages TEXT NOT NULL)""",
    """CREATE TABLE IF NOT EXISTS agentloop_deltas (
        position INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB NOT NULL, token TEXT NOT NULL,
        delta TEXT NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS agentloop_deltas_key ON agentloop_deltas (key, position)",
    REWINDS_INDEX,
    """CREATE TRIGGER IF NOT EXISTS agentloop_cascade AFTER DELETE ON agentloop_conversations BEGIN
        DELETE FROM agentloop_records WHERE key = old.key;
        DELETE FROM agentloop_inboxes WHERE key = old.key;
        DELETE FROM agentloop_deltas WHERE key = old.key;
    END""",
)
_HELD = "key = ? AND token = ?"
_LOCKED = sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL
_ADVICE = {
    sqlite3.SQLITE_FULL: "Free some space on its disk, then resume.",
    sqlite3.SQLITE_IOERR: "Check its disk for space and faults, then resume.",
    sqlite3.SQLITE_CANTOPEN: "Check that its folder exists, and that the path is not a folder.",
    sqlite3.SQLITE_READONLY: "Make the file and its folder writable.",
    sqlite3.SQLITE_NOTADB: "Pass the path of an SQLite database, or of a new file.",
    sqlite3.SQLITE_CORRUPT: "Restore it from a backup.",
}


class SQLiteStore(DatabaseStore):
    """Conversations in one file, which the processes of one machine can share.

    Args:
        path: The file. The first run creates it.
        lease: Seconds after its worker's death until a conversation can be resumed.
        timeout: Seconds to wait while another process has the file locked.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, lease: float = 30, timeout: float = 30
    ) -> None:
        if not os.fspath(path):
            raise ValueError("The path is empty. Pass a file path, such as 'conversations.db'.")
        super().__init__(_SQLite(os.fspath(path)), lease=lease, timeout=timeout)


class _SQLite:
    def __init__(self, path: str) -> None:
        self._path = path if path == MEMORY else os.path.abspath(os.path.expanduser(path))
        self._connection = SQLiteConnection(self._path)
        self._has_tables = self._has_relay = False
        weakref.finalize(self, self._connection.discard).atexit = False

    async def take(self, claim: Claim, tenant: str, id: str) -> float | None:
        def take(db: sqlite3.Connection) -> float | None:
            now = time.time()
            found = db.execute(
                "SELECT expires FROM agentloop_conversations WHERE key = ? AND token != ?",
                (claim.key, claim.token),
            ).fetchone()
            if found and found[0] > now:
                return float(found[0] - now)
            db.execute(
                "INSERT INTO agentloop_conversations VALUES (?, ?, ?, NULL, ?, ?) ON CONFLICT (key)"
                " DO UPDATE SET token = excluded.token, expires = excluded.expires",
                (claim.key, tenant, id, claim.token, now + claim.seconds),
            )
            return None

        return await self._write(take)

    async def append(self, claim: Claim, position: int, records: Sequence[str]) -> bool:
        def append(db: sqlite3.Connection) -> bool:
            now = time.time()
            if not db.execute(
                f"UPDATE agentloop_conversations SET written = ?, expires = ? WHERE {_HELD}",
                (now, now + claim.seconds, claim.key, claim.token),
            ).rowcount:
                return False
            db.executemany(
                "INSERT OR IGNORE INTO agentloop_records VALUES (?, ?, ?)",
                [(claim.key, *numbered) for numbered in enumerate(records, position)],
            )
            return True

        return await self._write(append, durable=True)

    async def renew(self, claim: Claim) -> bool:
        def renew(db: sqlite3.Connection) -> bool:
            statement = f"UPDATE agentloop_conversations SET expires = ? WHERE {_HELD}"
            values = time.time() + claim.seconds, claim.key, claim.token
            return db.execute(statement, values).rowcount > 0

        return await self._write(renew)

    async def release(self, claim: Claim) -> None:
        def release(db: sqlite3.Connection) -> None:
            held = claim.key, claim.token
            db.execute(
                f"DELETE FROM agentloop_conversations WHERE {_HELD} AND written IS NULL", held
            )
            db.execute(
                f"UPDATE agentloop_conversations SET token = NULL, expires = 0 WHERE {_HELD}", held
            )

        await self._write(release)

    async def delete(self, claim: Claim) -> None:
        def delete(db: sqlite3.Connection) -> None:
            statement = f"DELETE FROM agentloop_conversations WHERE {_HELD}"
            if db.execute(statement, (claim.key, claim.token)).rowcount:
                db.execute("DELETE FROM agentloop_records WHERE key = ?", (claim.key,))

        await self._write(delete, durable=True)

    async def read(self, key: bytes) -> Sequence[str]:
        query = "SELECT record FROM agentloop_records WHERE key = ? ORDER BY position"
        return [record for (record,) in await self._select(query, key)]

    async def ids(self, tenant: str, limit: int, offset: int) -> Sequence[str]:
        query = (
            "SELECT id FROM agentloop_conversations WHERE tenant = ? AND written IS NOT NULL"
            " ORDER BY written DESC, key LIMIT ? OFFSET ?"
        )
        return [id for (id,) in await self._select(query, tenant, limit, offset)]

    async def has_relay_tables(self, create: bool) -> bool:
        if not self._has_relay:
            found = "SELECT 1 FROM sqlite_master WHERE name = 'agentloop_cascade'"
            self._has_relay = bool(await self._select(found))
        if create and not self._has_relay:
            self._has_relay = bool(await self._write(lambda db: [*map(db.execute, _RELAY_TABLES)]))
        return self._has_relay

    async def query(self, statement: str, values: Mapping[str, object]) -> list[Row]:
        return await self._read(lambda db: db.execute(statement, {**values, "now": time.time()}))

    async def change(
        self, statement: str, values: Mapping[str, object], *, durable: bool = False
    ) -> int:
        def change(db: sqlite3.Connection) -> int:
            return db.execute(statement, {**values, "now": time.time()}).rowcount

        return await self._write(change, durable=durable)

    async def close(self) -> None:
        def close() -> None:
            self._connection.close()
            self._has_tables = self._has_relay = False

        await self._run(close)

    async def _select(self, query: str, *values: object) -> list[Row]:
        return await self._read(lambda db: db.execute(query, values))

    async def _read(self, query: Callable[[sqlite3.Connection], sqlite3.Cursor]) -> list[Row]:
        def select() -> list[Row]:
            """Reading creates neither the file nor the tables."""
            if not self._connection.exists():
                return []
            db = self._connection.open()
            if not (self._has_tables or _has_tables(db, self._path)):
                return []
            return query(db).fetchall()

        return await self._run(select)

    async def _write(self, work: Callable[[sqlite3.Connection], T], *, durable: bool = False) -> T:
        def write() -> T:
            db = self._connection.open()
            if not self._has_tables:
                _create_tables(db, self._path)
                self._has_tables = True
            # A lease need not be flushed to disk: a power cut ends its holder too.
            db.execute("PRAGMA synchronous = FULL" if durable else "PRAGMA synchronous = NORMAL")
            with db:
                db.execute("BEGIN IMMEDIATE")
                return work(db)

        return await self._run(write)

    async def _run(self, operation: Callable[[], T]) -> T:
        try:
            return await self._connection.run(operation)
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            message = f"The SQLite store {self._path!r} failed: {error}."
            if code in _LOCKED:
                advice = "End the process that holds the lock, or raise timeout=."
                raise Outage(f"{message} {advice}") from error
            raise StoreError(f"{message} {_ADVICE.get(code, '')}".rstrip()) from error


def _has_tables(db: sqlite3.Connection, path: str) -> bool:
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'agentloop_format'").fetchall():
        return False
    [(version,)] = db.execute("SELECT max(version) FROM agentloop_format").fetchall()
    check_version(version, repr(path))
    return True


def _create_tables(db: sqlite3.Connection, path: str) -> None:
    _has_tables(db, path)  # a newer format is refused before anything is written
    db.execute("PRAGMA journal_mode = WAL").fetchall()
    with db:
        db.execute("BEGIN IMMEDIATE")
        if not _has_tables(db, path):
            for statement in _TABLES:
                db.execute(statement)
