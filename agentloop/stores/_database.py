"""The operations that the built-in stores need from a database, and retries during an outage.

Every operation is atomic, and safe to repeat if its reply was lost.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol, TypeAlias, TypeVar

from agentloop import _log
from agentloop._types.exceptions import StoreError

T = TypeVar("T")
Row: TypeAlias = tuple[Any, ...]

VERSION = 1
"""The version of the tables. Each record has its own version."""


@dataclass(frozen=True, slots=True)
class Claim:
    """One writer's claim on one conversation."""

    key: bytes
    token: str
    """The fencing token. It is random, so it is never reused, even after a delete."""
    seconds: float


class Database(Protocol):
    async def take(self, claim: Claim, tenant: str, id: str) -> float | None:
        """Take the lease and return None, or return the seconds left on another writer's lease."""

    async def append(self, claim: Claim, position: int, records: Sequence[str]) -> bool:
        """Renew the lease and store any records not yet stored. False if the lease is lost."""

    async def renew(self, claim: Claim) -> bool: ...

    async def release(self, claim: Claim) -> None:
        """Release the lease, and delete the conversation if it has no records."""

    async def delete(self, claim: Claim) -> None: ...

    async def read(self, key: bytes) -> Sequence[str]: ...

    async def ids(self, tenant: str, limit: int, offset: int) -> Sequence[str]: ...

    async def has_relay_tables(self, create: bool) -> bool:
        """Whether the inbox and delta tables can be used. Creating them is atomic."""

    async def query(self, statement: str, values: Mapping[str, object]) -> list[Row]:
        """Run SQL with `:name` parameters. `:now` is the database's time. No tables, no rows."""

    async def change(
        self, statement: str, values: Mapping[str, object], *, durable: bool = False
    ) -> int:
        """Run an INSERT, UPDATE or DELETE in the same way, and return how many rows it changed."""

    async def close(self) -> None: ...


class Outage(Exception):
    """A temporary failure. `unreachable` means that no connection could be made at all."""

    def __init__(self, message: str, *, unreachable: bool = False) -> None:
        super().__init__(message)
        self.unreachable = unreachable


async def retry_during_outage(
    operation: Callable[[], Awaitable[T]], seconds: float, *, even_if_unreachable: bool = False
) -> T:
    deadline, pause, warned = monotonic() + seconds, 0.01, False
    while True:
        try:
            return await operation()
        except Outage as outage:
            if monotonic() >= deadline or (outage.unreachable and not even_if_unreachable):
                raise StoreError(str(outage)) from outage.__cause__
            if outage.unreachable and not warned:
                warned = True
                _log.warning("store_unreachable", error=str(outage), retrying_for=seconds)
        await asyncio.sleep(pause)
        pause = min(pause * 2, 0.25)


def check_version(found: object, where: str) -> None:
    if found != VERSION:
        raise StoreError(
            f"{where} holds conversations in format version {found!r:.40}, and this agentloop "
            f"reads version {VERSION}. Upgrade agentloop to open it. Nothing was changed."
        )


def escape(text: str) -> str:
    """Encode any text as printable ASCII, which every text column accepts."""
    return text.encode("unicode_escape").decode()


def unescape(text: str) -> str:
    return text.encode().decode("unicode_escape", "replace")


def conversation_key(tenant: str, id: str) -> bytes:
    """A fixed-size key, because PostgreSQL cannot index a long id."""
    return hashlib.sha256(f"{escape(tenant)}\n{escape(id)}".encode()).digest()
