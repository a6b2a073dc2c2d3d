"""Reading every conversation of a built-in store, a few at a time."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from agentloop._types.exceptions import StoreError
from agentloop.stores._database import Row, escape, unescape
from agentloop.stores._store import DatabaseStore

_PAGE_SIZE = 500
_CONCURRENT_READS = 8
_CHOSEN = (
    "FROM agentloop_conversations WHERE tenant = coalesce(:tenant, tenant) AND written >= :since"
)
_PAGE = f"SELECT key, tenant, id {_CHOSEN} AND key > :after ORDER BY key LIMIT :size"


@dataclass(frozen=True, slots=True)
class StoredConversation:
    tenant: str | None
    id: str
    records: Sequence[str] | StoreError
    """The error, if the database could not read this one conversation."""


class Scan:
    """A read-only pass over a tenant's view, or over a whole store with all of its tenants.

    It pages by key, so writes during the pass cannot make it repeat or miss a conversation.
    """

    def __init__(self, store: DatabaseStore, *, since: float = 0) -> None:
        """`since` is a Unix time. Conversations last written before it are left out."""
        self._database, self._hub = store._database, store._hub
        self._filter: dict[str, Any] = {"tenant": escape(store._tenant) or None, "since": since}

    async def count(self) -> int:
        rows = await self._hub.query(f"SELECT count(*) {_CHOSEN}", **self._filter)
        return rows[0][0] if rows else 0

    async def __aiter__(self) -> AsyncIterator[StoredConversation]:
        after = b""
        while page := await self._page(after, _PAGE_SIZE):
            for start in range(0, len(page), _CONCURRENT_READS):
                rows = page[start : start + _CONCURRENT_READS]
                for conversation in await asyncio.gather(*(self._read(*row) for row in rows)):
                    if conversation.records:  # or else it has just been deleted
                        yield conversation
            after = page[-1][0]

    async def _page(self, after: bytes, size: int) -> Sequence[Row]:
        return await self._hub.query(_PAGE, after=after, size=size, patient=True, **self._filter)

    async def _read(self, key: bytes, tenant: str, id: str) -> StoredConversation:
        records: Sequence[str] | StoreError
        try:
            records = await self._database.read(key, patient=True)
        except StoreError as error:
            await self._page(key, 1)  # raises if the whole store has failed
            records = error
        return StoredConversation(unescape(tenant) or None, unescape(id), records)
