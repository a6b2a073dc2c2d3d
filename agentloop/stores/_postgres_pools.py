"""Running one statement on PostgreSQL, through the user's pool or through the store's own.

An async psycopg pool belongs to one event loop, and keeps tasks there until it is closed. A store
may be used from many loops and never closed, so its own pool is a sync one, used from threads.
"""

import asyncio
import math
import os
import re
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, Self, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolClosed, PoolTimeout

from agentloop._redaction import describe
from agentloop._types.exceptions import StoreError
from agentloop.stores._database import Outage, Row

MAX_CONNECTIONS = 10

T = TypeVar("T")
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

    def __init__(self, pool: AsyncConnectionPool[Any], timeout: float) -> None:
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
        self._threads: dict[int, _Threads] = {}
        """By process id: a forked child must neither use nor close its parent's connections."""

    async def execute(self, statement: str, values: _Values = None) -> list[Row]:
        """Run and commit one statement, and return its rows."""
        with _starting_or_stopping:
            if (threads := self._threads.get(os.getpid())) is None:
                threads = self._threads[os.getpid()] = _Threads(self._settings, self._timeout)
            rows = threads.submit(statement, values)
        return await asyncio.wrap_future(rows)

    async def close(self) -> None:
        with _starting_or_stopping:
            threads = self._threads.pop(os.getpid(), None)
        if threads:
            await asyncio.to_thread(threads.close)


class _Connection(psycopg.Connection[Any]):
    deadline = math.inf

    @classmethod
    def connect(cls, conninfo: str = "", **settings: Any) -> Self:
        """Lets a pool start with a connection that is open already."""
        ready: list[Self] = settings.pop("ready", [])
        return ready.pop() if ready else super().connect(conninfo, **settings)

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._until_deadline(gen), *args, **kwargs)

    def _until_deadline(self, operation: PQGen[T]) -> PQGen[T]:
        """psycopg resumes an operation ten times a second, even if the server is silent."""
        try:
            wanted = next(operation)
            while (ready := (yield wanted)) or monotonic() < self.deadline:
                wanted = operation.send(ready)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        raise TimeoutError


class _Pool(ConnectionPool[_Connection]):
    def __init__(self, settings: dict[str, Any], timeout: float) -> None:
        """The first connection is made here: a pool would report a wrong password as a timeout."""
        self._pid = os.getpid()
        try:
            first = _Connection.connect(**settings)
        except psycopg.OperationalError as error:
            full = _SERVER_FULL.search(str(error))
            advice = "Raise the server's connection limit" if full else "Check the server and URL"
            message = f"The PostgreSQL store cannot connect. {advice}. {describe(error)}"
            raise Outage(message, unreachable=not full) from error
        super().__init__(
            connection_class=_Connection,
            kwargs={**settings, "ready": [first]},
            name="agentloop",
            min_size=1,
            max_size=MAX_CONNECTIONS,
            max_idle=5,  # another process may be waiting for a connection that is idle here
            reconnect_timeout=timeout,
            num_workers=1,
            open=True,
        )

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        """psycopg waits for the pool's threads here. After a fork or at exit, they do not run."""
        if not is_finalizing() and self._pid == os.getpid():
            super().__del__()


class _Threads:
    """One process's pool, and a thread for each connection. Both end when this is collected."""

    def __init__(self, settings: dict[str, Any], timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        self._executor = ThreadPoolExecutor(MAX_CONNECTIONS, "agentloop postgres")
        self._opening: Future[_Pool] | None = None

    def submit(self, statement: str, values: _Values) -> Future[list[Row]]:
        """A pool that failed is replaced at once, without waiting for its own backoff."""
        opening = self._opening
        if not opening or (opening.done() and (opening.exception() or opening.result().closed)):
            opening = self._opening = self._executor.submit(_Pool, self._settings, self._timeout)
        deadline = monotonic() + self._timeout
        return self._executor.submit(self._execute, opening, deadline, statement, values)

    def close(self) -> None:
        self._executor.shutdown()
        if self._opening and not self._opening.exception():
            self._opening.result().close()

    def _execute(
        self, opening: Future[_Pool], deadline: float, statement: str, values: _Values
    ) -> list[Row]:
        with _store_errors():
            pool = opening.result()
            try:
                connection = pool.getconn(deadline - monotonic())
            except PoolTimeout:
                pool.close(timeout=1)
                raise
            except PoolClosed as error:
                raise Outage("The PostgreSQL store lost its connections to the server.") from error
            try:
                connection.deadline = monotonic() + self._timeout
                cursor = connection.execute(statement, values)
                return [] if cursor.rownumber is None else _decoded(cursor, cursor.fetchall())
            except TimeoutError:
                connection.close()
                raise _no_answer(self._timeout) from None
            finally:
                if connection.closed:  # what broke it has most likely broken the others
                    pool.close(timeout=1)
                pool.putconn(connection)


def pool_for(database: object, timeout: float) -> BorrowedPool | OwnPool:
    if isinstance(database, AsyncConnectionPool):
        return BorrowedPool(database, timeout)
    return OwnPool(database, timeout)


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
        raise _no_answer(timeout) from error
    finally:
        timer.cancel()
    return _decoded(cursor, rows)


def _no_answer(timeout: float) -> Outage:
    return Outage(
        f"The PostgreSQL store got no answer in {timeout:g} s. Check the server, or raise timeout=."
    )


def _decoded(cursor: psycopg.Cursor[Any] | psycopg.AsyncCursor[Any], rows: list[Row]) -> list[Row]:
    if rows and cursor.connection.info.encoding == "ascii":  # SQL_ASCII text arrives as bytes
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
