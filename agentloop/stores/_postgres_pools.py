"""Running one statement on PostgreSQL, through the user's pool or through the store's own.

A psycopg pool belongs to one event loop, and keeps tasks there until it is closed. A store may be
used from many loops and never closed, so its own pool runs on a private loop, in a thread.
"""

import asyncio
import concurrent.futures
import math
import os
import re
import socket
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from psycopg_pool import AsyncConnectionPool, PoolClosed, PoolTimeout

from agentloop._redaction import describe
from agentloop._types.exceptions import StoreError
from agentloop.stores._database import Outage, Row

MAX_CONNECTIONS = 10

_Pool = AsyncConnectionPool[Any]
_Values = Mapping[str, object] | None

# SQLSTATE prefixes: a broken connection, a serialization failure or deadlock, a lock timeout, a
# server that is stopping, and one that has become a standby.
_TRANSIENT_STATES = "08", "40", "55P03", "57", "25006"
_ADVICE = {
    "53100": "Free some space on the server's disk, then resume.",
    "42501": "Grant the role that right, or do the first run with a role that can create tables.",
}
# libpq reports no SQLSTATE for a refused connection. The last wording is PgBouncer's.
_SERVER_FULL = re.compile("too many (connections|clients)|connection slots|no more connections")
_BYTEA = psycopg.postgres.types["bytea"].oid

_starting_or_stopping = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_starting_or_stopping.acquire,
        after_in_parent=_starting_or_stopping.release,
        after_in_child=_starting_or_stopping.release,
    )


class BorrowedPool:
    """The user's pool. Each connection goes back with the settings that it came with."""

    def __init__(self, pool: _Pool, timeout: float) -> None:
        self._pool, self._timeout = pool, timeout

    async def execute(self, statement: str, values: _Values = None) -> list[Row]:
        """Run and commit one statement, and return its rows."""
        with _store_errors():
            async with self._pool.connection(self._timeout) as connection:
                autocommit = connection.autocommit
                await connection.set_autocommit(True)
                try:
                    return await _execute(connection, statement, values, self._timeout)
                finally:
                    if connection.info.transaction_status is TransactionStatus.IDLE:
                        await connection.set_autocommit(autocommit)
                    else:
                        await connection.close()

    async def close(self) -> None:
        """The user closes their own pool."""


class OwnPool:
    """The store's own pool, which every event loop and thread of a process shares."""

    def __init__(self, url: object, timeout: float) -> None:
        self._settings, self._timeout = _connection_settings(url, timeout), timeout
        self._threads: dict[int, _PoolThread] = {}
        """By process id: a forked child must neither use nor close its parent's connections."""
        weakref.finalize(self, _stop_thread, self._threads).atexit = False

    async def execute(self, statement: str, values: _Values = None) -> list[Row]:
        """Run and commit one statement, and return its rows."""
        with _starting_or_stopping:
            if (thread := self._threads.get(os.getpid())) is None:
                thread = self._threads[os.getpid()] = _PoolThread(self._settings, self._timeout)
            rows = asyncio.run_coroutine_threadsafe(thread.execute(statement, values), thread.loop)
        return await asyncio.wrap_future(rows)

    async def close(self) -> None:
        with _starting_or_stopping:
            thread = _stop_thread(self._threads)
        if thread:
            await asyncio.wrap_future(thread.stopped)


class _PoolThread:
    """A thread, its event loop and the pool on it. The coroutines here run on that loop."""

    def __init__(self, settings: dict[str, Any], timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        self._opening: asyncio.Task[_Pool] | None = None
        self._statements: set[asyncio.Task[Any]] = set()
        self.loop = asyncio.SelectorEventLoop()
        self.stopping = asyncio.Event()
        self.stopped = concurrent.futures.Future[None]()
        self.stopped.set_running_or_notify_cancel()  # so that a cancelled waiter cannot cancel it
        threading.Thread(target=self._run, name="agentloop postgres", daemon=True).start()

    async def execute(self, statement: str, values: _Values) -> list[Row]:
        if task := asyncio.current_task():
            self._statements.add(task)
            task.add_done_callback(self._statements.discard)
        opening = self._opening = self._opening or asyncio.create_task(self._open())
        with _store_errors():
            pool = await asyncio.shield(opening)
            try:
                async with pool.connection(self._timeout) as connection:
                    try:
                        return await _execute(connection, statement, values, self._timeout)
                    finally:
                        if connection.closed:  # what broke it has most likely broken the others
                            await self._discard(opening)
            except PoolTimeout:
                await self._discard(opening)
                raise
            except PoolClosed as error:
                raise Outage("The PostgreSQL store lost its connections to the server.") from error

    async def _open(self) -> _Pool:
        """Make the first connection here: a pool would report a wrong password as a timeout."""
        try:
            first = await _Connection.connect(**self._settings)
        except BaseException as error:
            self._opening = None
            if not isinstance(error, psycopg.OperationalError):
                raise
            full = _SERVER_FULL.search(str(error))
            advice = "Raise the server's connection limit" if full else "Check the server and URL"
            message = f"The PostgreSQL store cannot connect. {advice}. {describe(error)}"
            raise Outage(message, unreachable=not full) from error
        pool: _Pool = AsyncConnectionPool(
            connection_class=_Connection,
            kwargs={**self._settings, "ready": [first]},
            name="agentloop",
            min_size=1,
            max_size=MAX_CONNECTIONS,
            max_idle=5,  # another process may be waiting for a connection that is idle here
            reconnect_timeout=self._timeout,
            num_workers=1,
            open=False,
        )
        await pool.open()
        return pool

    async def _discard(self, opening: asyncio.Task[_Pool]) -> None:
        """Close the pool. The next statement opens another, without the old one's backoff."""
        if self._opening is opening:
            self._opening = None
        await (await opening).close()

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
                runner.run(self._serve())
        finally:
            self.stopped.set_result(None)

    async def _serve(self) -> None:
        await self.stopping.wait()
        while self._statements:
            await asyncio.wait(self._statements)
        if self._opening:
            with suppress(Outage, psycopg.Error):
                await self._discard(self._opening)


class _Connection(psycopg.AsyncConnection[Any]):
    @classmethod
    async def connect(cls, conninfo: str = "", **settings: Any) -> Self:
        """Lets a pool start with a connection that is open already."""
        ready: list[Self] = settings.pop("ready", [])
        return ready.pop() if ready else await super().connect(conninfo, **settings)


def pool_for(database: object, timeout: float) -> BorrowedPool | OwnPool:
    if isinstance(database, AsyncConnectionPool):
        return BorrowedPool(database, timeout)
    return OwnPool(database, timeout)


def _stop_thread(threads: dict[int, _PoolThread]) -> _PoolThread | None:
    if thread := threads.pop(os.getpid(), None):
        thread.loop.call_soon_threadsafe(thread.stopping.set)
    return thread


async def _execute(
    connection: psycopg.AsyncConnection[Any], statement: str, values: _Values, timeout: float
) -> list[Row]:
    # A silent server is cut off, not cancelled: psycopg would wait for it to confirm the cancel.
    loop = asyncio.get_running_loop()
    timer = loop.call_later(timeout, _shut_down_socket, connection)
    try:
        cursor = psycopg.AsyncCursor(connection, row_factory=tuple_row)
        await cursor.execute(statement, values)
        rows = [] if cursor.rownumber is None else await cursor.fetchall()
    except psycopg.OperationalError as error:
        if loop.time() < timer.when():
            raise
        raise Outage(
            f"The PostgreSQL store got no answer in {timeout:g} s. "
            "Check the server, or raise timeout=."
        ) from error
    finally:
        timer.cancel()
    if rows and connection.info.encoding == "ascii":  # under SQL_ASCII, text arrives as bytes
        binary = [column.type_code == _BYTEA for column in cursor.description or ()]
        return [tuple(map(_decode_text, row, binary)) for row in rows]
    return rows


def _decode_text(value: object, binary: bool) -> object:
    return value.decode() if isinstance(value, bytes) and not binary else value


def _shut_down_socket(connection: psycopg.AsyncConnection[Any]) -> None:
    with (
        suppress(OSError, psycopg.Error),
        socket.socket(fileno=socket.dup(connection.fileno())) as copy,
    ):
        copy.shutdown(socket.SHUT_RDWR)


def _connection_settings(url: object, timeout: float) -> dict[str, Any]:
    if not isinstance(url, str):
        raise TypeError(
            f"PostgresStore takes a URL or a psycopg_pool.AsyncConnectionPool, not a "
            f"{type(url).__name__}. Pass one such as 'postgresql://user@host/database'."
        )
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):  # its text would quote the password
        raise ValueError(
            "This is not a PostgreSQL URL. Pass one such as 'postgresql://user@host/database', "
            "with no driver in its scheme, and with its password percent-encoded."
        ) from None
    defaults = {"connect_timeout": math.ceil(min(timeout, 10)), "client_encoding": "utf8"}
    # Nothing is prepared, so that a transaction pooler such as PgBouncer can sit in between.
    return {**defaults, **given, "autocommit": True, "prepare_threshold": None}


@contextmanager
def _store_errors() -> Iterator[None]:
    """Raise psycopg's errors as `Outage` if a retry could succeed, or else as `StoreError`."""
    try:
        yield
    except psycopg.Error as error:
        message = f"The PostgreSQL store failed with {describe(error)}"
        if isinstance(error, PoolClosed):
            raise StoreError(f"{message}. Open the pool before the store is used.") from error
        state = error.sqlstate or ("08" if isinstance(error, psycopg.OperationalError) else "")
        if state.startswith(_TRANSIENT_STATES):
            raise Outage(message) from error
        raise StoreError(f"{message}\n{_ADVICE.get(state, '')}".rstrip()) from error
