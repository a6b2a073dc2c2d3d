"""The PostgreSQL store.

Each write is one statement outside any transaction, so a worker that stalls holds no lock. Leases
are timed by the server's clock alone.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from agentloop._types.exceptions import missing_extra
from agentloop.stores._database import VERSION, Claim, Row, check_version
from agentloop.stores._overview import REWINDS_INDEX
from agentloop.stores._store import DatabaseStore, check_seconds

if TYPE_CHECKING:
    from psycopg_pool import AsyncConnectionPool

    from agentloop.stores._postgres_pools import BorrowedPool, OwnPool

_NOW = "extract(epoch FROM clock_timestamp())::float8"
_HELD = "key = %(key)s AND token = %(token)s"

_CREATE = f"""
DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('agentloop_format'));
    CREATE TABLE agentloop_format (version integer PRIMARY KEY);
    INSERT INTO agentloop_format VALUES ({VERSION});
    CREATE TABLE agentloop_conversations (
        key bytea PRIMARY KEY, tenant text NOT NULL, id text NOT NULL,
        written float8, token text, expires float8 NOT NULL);
    CREATE INDEX agentloop_conversations_tenant ON agentloop_conversations (tenant);
    CREATE TABLE agentloop_records (
        key bytea REFERENCES agentloop_conversations ON DELETE CASCADE,
        position integer, record text NOT NULL, PRIMARY KEY (key, position));
    {REWINDS_INDEX};
EXCEPTION WHEN duplicate_table THEN
    IF to_regclass('agentloop_format') IS NULL THEN RAISE; END IF;
END $$"""
# These are additions to version 1, so workers of earlier releases can share the database. They
# leave out REWINDS_INDEX, because building it would block writes for as long as a full scan takes.
_CREATE_RELAY = """
DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('agentloop_format'));
    CREATE TABLE agentloop_inboxes (
        key bytea PRIMARY KEY REFERENCES agentloop_conversations ON DELETE CASCADE,
        token text NOT NULL, run text NOT NULL, cancelled integer NOT NULL, messages text NOT NULL);
    CREATE TABLE agentloop_deltas (
        key bytea REFERENCES agentloop_conversations ON DELETE CASCADE,
        position bigint GENERATED ALWAYS AS IDENTITY,
        token text NOT NULL, delta text NOT NULL, PRIMARY KEY (key, position));
EXCEPTION WHEN duplicate_table OR insufficient_privilege THEN NULL;
END $$"""
_RELAY_RIGHTS = """
SELECT count(*) = 8
FROM unnest(ARRAY['agentloop_inboxes', 'agentloop_deltas']) AS name,
    unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) AS privilege
WHERE has_table_privilege(to_regclass(name), privilege)"""
_FORMAT_TABLE = "SELECT to_regclass('agentloop_format')"
_TAKE = f"""
INSERT INTO agentloop_conversations AS held
VALUES (%(key)s, %(tenant)s, %(id)s, NULL, %(token)s, {_NOW} + %(seconds)s)
ON CONFLICT (key) DO UPDATE SET token = excluded.token, expires = {_NOW} + %(seconds)s
WHERE held.expires <= {_NOW} OR held.token = excluded.token
RETURNING true"""
_SECONDS_LEFT = f"SELECT expires - {_NOW} FROM agentloop_conversations WHERE key = %(key)s"
_APPEND = f"""
WITH held AS (
    UPDATE agentloop_conversations SET written = {_NOW}, expires = {_NOW} + %(seconds)s
    WHERE {_HELD} RETURNING key
), stored AS (
    INSERT INTO agentloop_records
    SELECT key, %(position)s::integer + number - 1, record
    FROM held, unnest(%(records)b::text[]) WITH ORDINALITY AS given (record, number)
    ON CONFLICT DO NOTHING
)
SELECT true FROM held"""
# A renewal is not flushed to disk: if it is lost, the lease only expires sooner.
_RENEW = f"""
UPDATE agentloop_conversations SET expires = {_NOW} + %(seconds)s WHERE {_HELD}
RETURNING set_config('synchronous_commit', 'off', true)"""
_RELEASE = f"""
WITH unused AS (DELETE FROM agentloop_conversations WHERE {_HELD} AND written IS NULL)
UPDATE agentloop_conversations SET token = NULL, expires = 0
WHERE {_HELD} AND written IS NOT NULL"""
_DELETE = f"DELETE FROM agentloop_conversations WHERE {_HELD}"
_READ = "SELECT record FROM agentloop_records WHERE key = %(key)s ORDER BY position"
_IDS = """
SELECT id FROM agentloop_conversations WHERE tenant = %(tenant)s AND written IS NOT NULL
ORDER BY written DESC, key LIMIT %(limit)s OFFSET %(offset)s"""


class PostgresStore(DatabaseStore):
    """Conversations in PostgreSQL, which any number of machines can share.

    It needs the `postgres` extra. The first run creates five tables, named `agentloop_*`.

    Args:
        database: A URL or libpq connection string, for which the store opens up to 10 connections
            in each process. Or your own `psycopg_pool.AsyncConnectionPool`, which you open and
            close.
        lease: Seconds after its worker's death until a conversation can be resumed.
        timeout: Seconds to retry a run's write during an outage, to wait for a free connection,
            and to wait for the server's reply.
    """

    def __init__(
        self, database: "str | AsyncConnectionPool[Any]", *, lease: float = 30, timeout: float = 30
    ) -> None:
        try:
            from agentloop.stores._postgres_pools import pool_for
        except ImportError as error:
            raise missing_extra("postgres", "PostgresStore") from error
        pool = pool_for(database, check_seconds("timeout", timeout))
        super().__init__(_Postgres(pool), lease=lease, timeout=timeout)


class _Postgres:
    def __init__(self, pool: "BorrowedPool | OwnPool") -> None:
        self._pool = pool
        self._checked = self._has_relay = False

    async def take(self, claim: Claim, tenant: str, id: str) -> float | None:
        if not await self._has_tables():
            await self._pool.execute(_CREATE)
            await self._has_tables()
        if await self._execute_for(claim, _TAKE, tenant=tenant, id=id):
            return None
        rows = await self._execute_for(claim, _SECONDS_LEFT)
        return float(rows[0][0]) if rows else 0.0

    async def append(self, claim: Claim, position: int, records: Sequence[str]) -> bool:
        return bool(
            await self._execute_for(claim, _APPEND, position=position, records=list(records))
        )

    async def renew(self, claim: Claim) -> bool:
        return bool(await self._execute_for(claim, _RENEW))

    async def release(self, claim: Claim) -> None:
        await self._execute_for(claim, _RELEASE)

    async def delete(self, claim: Claim) -> None:
        await self._execute_for(claim, _DELETE)

    async def read(self, key: bytes) -> Sequence[str]:
        return [record for (record,) in await self._select(_READ, key=key)]

    async def ids(self, tenant: str, limit: int, offset: int) -> Sequence[str]:
        return [id for (id,) in await self._select(_IDS, tenant=tenant, limit=limit, offset=offset)]

    async def has_relay_tables(self, create: bool) -> bool:
        if not self._has_relay and await self._has_tables():
            [(self._has_relay,)] = await self._pool.execute(_RELAY_RIGHTS)
            if create and not self._has_relay:
                await self._pool.execute(_CREATE_RELAY)
                return await self.has_relay_tables(create=False)
        return self._has_relay

    async def query(self, statement: str, values: Mapping[str, object]) -> list[Row]:
        return await self._select(_for_psycopg(statement), **values)

    async def change(
        self, statement: str, values: Mapping[str, object], *, durable: bool = False
    ) -> int:
        changed = "1" if durable else "set_config('synchronous_commit', 'off', true)"
        return len(await self.query(f"{statement} RETURNING {changed}", values))

    async def close(self) -> None:
        await self._pool.close()

    async def _execute_for(self, claim: Claim, statement: str, **values: object) -> list[Row]:
        values.update(key=claim.key, token=claim.token, seconds=claim.seconds)
        return await self._pool.execute(statement, values)

    async def _select(self, query: str, **values: object) -> list[Row]:
        return await self._pool.execute(query, values) if await self._has_tables() else []

    async def _has_tables(self) -> bool:
        if not self._checked and await self._pool.execute(_FORMAT_TABLE) != [(None,)]:
            [(version,)] = await self._pool.execute("SELECT max(version) FROM agentloop_format")
            check_version(version, "This PostgreSQL database")
            self._checked = True
        return self._checked


@lru_cache(maxsize=64)
def _for_psycopg(statement: str) -> str:
    statement = re.sub(r":([a-z]\w*)", r"%(\1)s", statement)
    return statement.replace("%(now)s", _NOW).replace("instr(", "strpos(")
