"""What the built-in stores have in common: everything but their SQL."""

import copy
import math
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Self

from agentloop._loop.handle import RunHandle
from agentloop._loop.records import replay_async
from agentloop._types.messages import Message
from agentloop._types.store import Lease
from agentloop.stores._database import Database, escaped, key_of, patiently, unescaped
from agentloop.stores._lease import DatabaseLease

MAX_TENANT_CHARS = 256
"""Escaped, that many still fit in a PostgreSQL index."""
_ALL = 2**62


class DatabaseStore:
    def __init__(self, database: Database, *, lease: float, timeout: float) -> None:
        self._database = database
        self._seconds = checked_seconds("lease", lease)
        self._timeout = checked_seconds("timeout", timeout)
        self._tenant = ""

    def for_tenant(self, tenant: str) -> Self:
        """A view of one tenant's conversations. It is cheap, and shares the connections.

        An id of another tenant is not found in it. The store itself sees no tenant's.
        """
        if self._tenant:
            raise ValueError("This store belongs to a tenant already. Use the one it came from.")
        if len(_checked_text("A tenant", tenant)) > MAX_TENANT_CHARS:
            raise ValueError(
                f"A tenant's name has at most {MAX_TENANT_CHARS} characters, not {len(tenant)}. "
                "Pass its id, or a hash of the name."
            )
        view = copy.copy(self)
        view._tenant = tenant
        return view

    async def load(self, id: str) -> tuple[Message, ...] | None:
        """A conversation's messages so far, or None if there is no such conversation."""
        records = await self.read(id)
        return None if records is None else (await replay_async(id, records)).messages

    async def list(self, *, limit: int | None = None, offset: int = 0) -> list[str]:
        """The ids of the conversations, the most recently written first."""
        most = _ALL if limit is None else _checked_count("limit", limit)
        tenant, offset = escaped(self._tenant), _checked_count("offset", offset)
        ids = await patiently(lambda: self._database.ids(tenant, most, offset), self._timeout)
        return [unescaped(id) for id in ids]

    async def delete(self, id: str) -> bool:
        """Delete a conversation, and say whether there was one.

        Raises:
            ConversationBusy: It has a run in progress.
        """

        async def delete(_: object) -> bool:
            async with self._lease(id).held() as lease:
                await lease.delete()
                return bool(lease.records)

        return await RunHandle(
            delete
        ).result()  # cancelled halfway, it would leave its lease behind

    def lease(self, id: str) -> AbstractAsyncContextManager[Lease]:
        """The sole right to write a conversation. A run takes this itself."""
        return self._lease(id).held()

    async def read(self, id: str) -> Sequence[str] | None:
        """A conversation's raw records, or None if there is no such conversation."""
        key = key_of(self._tenant, _checked_text("A conversation's id", id))
        return await patiently(lambda: self._database.read(key), self._timeout) or None

    async def aclose(self) -> None:
        """Close the store's own connections. Using it again opens new ones."""
        await self._database.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _lease(self, id: str) -> DatabaseLease:
        _checked_text("A conversation's id", id)
        return DatabaseLease(
            self._database, self._tenant, id, seconds=self._seconds, timeout=self._timeout
        )


def checked_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} is {value!r:.80}. Pass a number of seconds.")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} is {value!r}. Pass a finite number of seconds above 0.")
    return float(value)


def _checked_count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is {value!r:.80}. Pass a whole number.")
    if value < 0:
        raise ValueError(f"{name} is {value}. Pass 0 or more.")
    return min(value, _ALL)


def _checked_text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} is a string, not {type(value).__name__}. Convert it with str().")
    if not value:
        raise ValueError(f"{what} cannot be empty. Pass at least one character.")
    return value
