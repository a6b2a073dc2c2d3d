"""A lease on one conversation in a database: acquiring, renewing, writing and releasing."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import anyio

from agentloop import _log
from agentloop._types.exceptions import ConversationBusy, StoreError
from agentloop.stores._database import (
    Claim,
    Database,
    conversation_key,
    escape,
    retry_during_outage,
)


class DatabaseLease:
    """An expired lease stays valid until another writer takes it and so replaces its token."""

    def __init__(
        self,
        database: Database,
        claims: dict[tuple[bytes, object], Claim],
        tenant: str,
        id: str,
        *,
        seconds: float,
        timeout: float,
    ) -> None:
        """The claim is in `claims` for as long as it is held, under its key and its task."""
        self._claims = claims
        self.records: Sequence[str] = ()
        self._database = database
        self._tenant, self._id = tenant, id
        self._claim = Claim(conversation_key(tenant, id), os.urandom(16).hex(), seconds)
        self._timeout = timeout
        self._length: int | None = 0
        """None after a failed append, which may or may not have been stored."""

    @asynccontextmanager
    async def held(self) -> AsyncIterator["DatabaseLease"]:
        await self._take()
        renewing = asyncio.create_task(self._keep_renewed(), name="agentloop lease")
        holder = self._claim.key, asyncio.current_task()
        self._claims[holder] = self._claim
        try:
            self.records = await retry_during_outage(
                lambda: self._database.read(self._claim.key), self._timeout
            )
            self._length = len(self.records)
            yield self
        finally:
            renewing.cancel()
            self._claims.pop(holder, None)
            with anyio.CancelScope(shield=True):
                await asyncio.wait((renewing,))
                await self._release()

    async def append(self, records: Sequence[str]) -> None:
        position, self._length = self._length, None
        if position is None:
            await self.confirm()
            raise StoreError(f"A write to conversation {self._id!r:.80} failed. Open it again.")
        if not await retry_during_outage(
            lambda: self._database.append(self._claim, position, records),
            self._timeout,
            even_if_unreachable=True,
        ):
            raise self._lost_error()
        self._length = position + len(records)

    async def confirm(self) -> None:
        if not await retry_during_outage(self._renew, self._timeout, even_if_unreachable=True):
            raise self._lost_error()

    async def delete(self) -> None:
        await retry_during_outage(lambda: self._database.delete(self._claim), self._timeout)

    async def _take(self) -> None:
        tenant, id = escape(self._tenant), escape(self._id)
        left = await retry_during_outage(
            lambda: self._database.take(self._claim, tenant, id), self._timeout
        )
        if left is not None:
            raise ConversationBusy(
                f"Conversation {self._id!r:.80} has a run in progress. Try again when it ends. "
                f"If its worker has died, the lease expires in {max(left, 0):.1f} s.",
                retry_after=max(left, 0),
            )

    async def _renew(self) -> bool:
        return await self._database.renew(self._claim)

    async def _keep_renewed(self) -> None:
        """Failures are ignored here, because the run's next write reports them."""
        task = asyncio.current_task()
        while task and not task.cancelling():  # a driver can swallow the cancellation
            await asyncio.sleep(self._claim.seconds / 3)
            with suppress(StoreError):
                if not await retry_during_outage(
                    self._renew, self._timeout, even_if_unreachable=True
                ):
                    return

    async def _release(self) -> None:
        timeout = min(self._timeout, self._claim.seconds)
        try:
            await retry_during_outage(lambda: self._database.release(self._claim), timeout)
        except StoreError as error:  # the lease will expire, and the run's outcome matters more
            _log.warning("lease_not_released", error=str(error))

    def _lost_error(self) -> ConversationBusy:
        return ConversationBusy(
            f"This worker's lease on conversation {self._id!r:.80} expired and another worker "
            "took it over, so this run has stopped. If this worker was only slow, raise the "
            "store's lease=."
        )
