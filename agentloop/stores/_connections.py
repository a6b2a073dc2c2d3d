"""Connections to PostgreSQL: the user's pool, or a few that the store keeps itself.

psycopg's pool is not used for a URL. It must be opened and closed on one event loop, it reports a
wrong password as a timeout, and after an outage it reconnects on a backoff of its own.
"""

import asyncio
import math
import os
import socket
import weakref
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row
from psycopg_pool import AsyncConnectionPool, PoolClosed, PoolTimeout

from agentloop._redaction import describe
from agentloop._types.exceptions import StoreError
from agentloop.stores._database import Outage

MAX_CONNECTIONS = 10

_Connection = psycopg.AsyncConnection[Any]
# SQLSTATE prefixes: a broken connection, a lost race, a lock, a server that is stopping, and one
# that has become a standby.
_PASSING = "08", "40", "55P03", "57", "25006"
_MENDS = {
    "53100": "Free some space on the server's disk, then resume.",
    "42501": "Grant the role that right, or do the first run with a role that can create tables.",
}


class Connections:
    def __init__(self, source: str | AsyncConnectionPool[Any], timeout: float) -> None:
        self._timeout = timeout
        self._pool = source if isinstance(source, AsyncConnectionPool) else None
        self._settings = {} if self._pool else _settings(source, timeout)
        self._idle: dict[int, list[_Connection]] = {}
        """By process id: a forked child must neither use nor close its parent's."""
        self._slots: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None
        weakref.finalize(self, _close, self._idle)

    async def column(self, statement: str, values: Mapping[str, object] | None = None) -> list[Any]:
        """Run and commit one statement, and return the first column of its rows."""
        try:
            async with self._borrowed(self._pool) if self._pool else self._own() as connection:
                # Cancelling would not do: psycopg then waits for the server to acknowledge it.
                loop = asyncio.get_running_loop()
                timer = loop.call_later(self._timeout, _hang_up, connection)
                try:
                    cursor = psycopg.AsyncCursor(connection, row_factory=tuple_row)
                    await cursor.execute(statement, values)
                    rows = [] if cursor.rownumber is None else await cursor.fetchall()
                except psycopg.OperationalError as error:
                    if loop.time() < timer.when():
                        raise
                    said = f"The PostgreSQL store got no answer in {self._timeout:g} s."
                    raise Outage(f"{said} Check the server, or raise timeout=.") from error
                finally:
                    timer.cancel()
        except psycopg.Error as error:
            raise _translated(error) from error
        # Under the client encoding SQL_ASCII, text comes back as bytes.
        return [row[0].decode() if isinstance(row[0], bytes) else row[0] for row in rows]

    def close(self) -> None:
        _close(self._idle)

    @asynccontextmanager
    async def _borrowed(self, pool: AsyncConnectionPool[Any]) -> AsyncIterator[_Connection]:
        async with pool.connection(self._timeout) as connection:
            before = connection.autocommit
            await connection.set_autocommit(True)
            try:
                yield connection
            finally:
                if connection.info.transaction_status is TransactionStatus.IDLE:
                    await connection.set_autocommit(before)
                else:
                    await connection.close()

    @asynccontextmanager
    async def _own(self) -> AsyncIterator[_Connection]:
        loop, idle = asyncio.get_running_loop(), self._idle.setdefault(os.getpid(), [])
        if self._slots is None or self._slots[0] is not loop:
            self._slots = loop, asyncio.Semaphore(MAX_CONNECTIONS)
        slots = self._slots[1]
        try:
            async with asyncio.timeout(self._timeout):
                await slots.acquire()
        except TimeoutError:
            raise PoolTimeout(f"no connection came free in {self._timeout:g} s") from None
        try:
            connection = idle.pop() if idle else await self._connect()
            try:
                yield connection
            except BaseException as error:
                if isinstance(error, psycopg.Error | Outage):
                    self.close()  # what broke this one has most likely broken the rest
                connection.pgconn.finish()
                raise
            idle.append(connection)
        finally:
            slots.release()

    async def _connect(self) -> _Connection:
        try:
            # Nothing is prepared, so that a transaction pooler such as PgBouncer may sit between.
            return await psycopg.AsyncConnection.connect(
                autocommit=True, prepare_threshold=None, **self._settings
            )
        except psycopg.OperationalError as error:
            said = "The PostgreSQL store cannot connect. Check the server and the URL."
            raise Outage(f"{said} {describe(error)}", down=True) from error


def _settings(url: object, timeout: float) -> dict[str, Any]:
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
    return {"connect_timeout": math.ceil(min(timeout, 10)), "client_encoding": "utf8", **given}


def _translated(error: psycopg.Error) -> Exception:
    said = f"The PostgreSQL store failed with {describe(error)}"
    if isinstance(error, PoolClosed):
        return StoreError(f"{said}. Open the pool before the store is used.")
    state = error.sqlstate or ("08" if isinstance(error, psycopg.OperationalError) else "")
    if state.startswith(_PASSING):
        return Outage(said)
    return StoreError(f"{said}\n{_MENDS.get(state, '')}".rstrip())


def _hang_up(connection: _Connection) -> None:
    with (
        suppress(OSError, psycopg.Error),
        socket.socket(fileno=socket.dup(connection.fileno())) as copy,
    ):
        copy.shutdown(socket.SHUT_RDWR)


def _close(idle: dict[int, list[_Connection]]) -> None:
    own = idle.get(os.getpid(), [])
    while own:
        own.pop().pgconn.finish()
