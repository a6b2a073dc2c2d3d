"""Reaching a run from any process, through the database of a built-in store."""

import asyncio
import json
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, TypeVar, cast

import anyio

import agentloop.stores._relay_sql as sql
from agentloop import _log
from agentloop._eventlog import EventLog
from agentloop._loop.records import replay_async
from agentloop._loop.relay import MAX_WAITING, Feed, Inbox, LocalRelay, Sent, idle_feed, inbox_full
from agentloop._types.exceptions import StoreError
from agentloop._types.messages import UserMessage
from agentloop._types.serialise import message_from_dict, message_to_dict
from agentloop.stores._database import Claim, Database, Row, retry_during_outage
from agentloop.stores._poller import Poller, Running, Watch

T = TypeVar("T")

MAX_WAITING_CHARS = 64_000_000
"""The size of the messages that wait for one run, encoded."""

_NO_TABLES = (
    "This database role can neither use nor create the tables agentloop_inboxes and "
    "agentloop_deltas, so other workers cannot reach its runs. Do one run with the role that owns "
    "the agentloop tables, and grant this role SELECT, INSERT, UPDATE and DELETE on the new ones."
)


@dataclass(eq=False)
class Exchange:
    """What all the tenants' views of one store share."""

    database: Database
    timeout: float
    sweep_seconds: float
    claims: dict[bytes, Claim] = field(default_factory=dict)
    """The leases that this store holds, by key."""
    next_sweep: float = 0
    warned: bool = False
    _pollers: weakref.WeakValueDictionary[int, Poller] = field(
        default_factory=weakref.WeakValueDictionary
    )

    def poller(self) -> Poller:
        """This event loop's. It lasts as long as its runs and followers do."""
        new = Poller(self.database, self.timeout)
        return self._pollers.setdefault(id(new.loop), new)

    async def has_tables(self, *, create: bool) -> bool:
        return await retry_during_outage(
            lambda: self.database.has_relay_tables(create), self.timeout
        )

    async def query(self, statement: str, *, patient: bool = False, **values: object) -> list[Row]:
        """A run is `patient`: it waits for a server that is restarting."""
        return await self._retried(partial(self.database.query, statement, values), patient)

    async def change(self, statement: str, *, patient: bool = False, **values: object) -> int:
        durable = statement in (sql.SEND, sql.CANCEL)
        return await self._retried(
            partial(self.database.change, statement, values, durable=durable), patient
        )

    async def _retried(self, operation: Callable[[], Awaitable[T]], patient: bool) -> T:
        with anyio.CancelScope(shield=True):  # a cancelled statement costs its connection
            result = await retry_during_outage(operation, self.timeout, even_if_unreachable=patient)
        return result  # noqa: RET504


@dataclass(slots=True)
class DatabaseRelay:
    exchange: Exchange
    key: bytes
    id: str

    @asynccontextmanager
    async def attach(self, feed: Feed, cancel: Callable[[], None]) -> AsyncIterator[Inbox]:
        exchange, last = self.exchange, feed.history.last_run
        if not await exchange.has_tables(create=True):
            if feed.events.detached:
                raise StoreError(_NO_TABLES)
            if not exchange.warned:
                exchange.warned = True
                _log.warning("runs_not_reachable", error=_NO_TABLES)
            yield LocalRelay(feed.history)  # an inbox that stays empty
            return
        run, poller = Running(exchange.claims[self.key], feed, cancel), exchange.poller()
        inbox = _DatabaseInbox(exchange, run)
        await inbox.open()
        poller.running[self.key] = run
        poller.start()
        try:
            yield inbox
        finally:
            if poller.running.get(self.key) is run:
                del poller.running[self.key]
            # Neither a failure here nor a crash leaves anything that the next run cannot remove.
            with suppress(StoreError), anyio.CancelScope(shield=True):
                await inbox.close(patient=False)
                if feed.events.published or (last and not last.ended):
                    async with poller.publishing:  # a write of this run's deltas may be under way
                        pass
                    await exchange.change(sql.DELETE_DELTAS, **inbox.own)
                if monotonic() > exchange.next_sweep:
                    exchange.next_sweep = monotonic() + exchange.sweep_seconds
                    await exchange.change(sql.SWEEP_DELTAS)
            await poller.stop_if_idle()

    @asynccontextmanager
    async def watch(self) -> AsyncIterator[Feed]:
        exchange, poller = self.exchange, self.exchange.poller()
        if run := poller.running.get(self.key):
            yield run.feed
            return
        if (watch := poller.watches.get(self.key)) is None:
            records = await retry_during_outage(
                lambda: exchange.database.read(self.key), exchange.timeout
            )
            history = await replay_async(self.id, records)
            if not await exchange.has_tables(create=bool(records)):
                yield idle_feed(history)
                return
            new = Watch(self.id, Feed(history, EventLog()), len(records))
            watch = poller.watches.setdefault(self.key, new)
        watch.followers += 1
        try:
            watch.refreshed.append(refreshed := asyncio.get_running_loop().create_future())
            poller.start(at_once=True)
            await refreshed
            if watch.feed.error:
                raise watch.feed.error
            yield watch.feed
        finally:
            watch.followers -= 1
            if not watch.followers and poller.watches.get(self.key) is watch:
                del poller.watches[self.key]
            await poller.stop_if_idle()

    async def send(self, sent: Sent) -> bool:
        line = _line(sent)
        if len(line) > MAX_WAITING_CHARS:
            raise ValueError(
                f"The message is over {MAX_WAITING_CHARS:,} characters once encoded. Send a "
                "smaller one, or give a URL in place of its attachment."
            )
        if not await self.exchange.has_tables(create=False):
            return False
        limits = {"most": MAX_WAITING, "room": MAX_WAITING_CHARS - len(line), "newline": "\n"}
        for _ in range(2):  # a run may have started between the two statements
            if await self.exchange.change(
                sql.SEND, key=self.key, line=line, patient=False, **limits
            ):
                return True
            if not await self.exchange.query(sql.IS_OPEN, key=self.key):
                return False
        raise inbox_full()

    async def cancel(self) -> bool:
        exchange = self.exchange
        if not (
            await exchange.has_tables(create=False)
            and await exchange.change(sql.CANCEL, key=self.key)
        ):
            return False
        if run := exchange.poller().running.get(self.key):
            run.cancel()
        return True


class _DatabaseInbox:
    """One row, whose `messages` has a line for each. Its lock orders `send` and `close`."""

    def __init__(self, exchange: Exchange, run: Running) -> None:
        self._exchange, self._run = exchange, run
        self.own: dict[str, Any] = {"key": run.claim.key, "token": run.claim.token}
        self.left_over: Sequence[Sent] = ()
        self._sizes: list[int] = []
        self._closed = False

    async def open(self) -> None:
        self.left_over = await self.waiting()
        await self._exchange.change(
            sql.OPEN_INBOX, run=self._run.feed.run_id, patient=True, **self.own
        )

    async def waiting(self) -> Sequence[Sent]:
        rows = await self._exchange.query(sql.READ_INBOX, key=self.own["key"], patient=True)
        messages, cancelled, run_id = rows[0] if rows else ("", 0, None)
        if cancelled and run_id == self._run.feed.run_id:
            self._run.cancel()
        lines = messages.splitlines(keepends=True)
        self._sizes = [len(line) for line in lines]
        return [
            Sent(cast(UserMessage, message_from_dict(json.loads(line[32:]))), line[:32])
            for line in lines
        ]

    async def remove(self, taken: Sequence[Sent]) -> None:
        size, first = sum(self._sizes[: len(taken)]), taken[0].id
        await self._exchange.change(
            sql.REMOVE_MESSAGES, size=size, first=first, patient=True, **self.own
        )

    async def close(self, *, patient: bool = True) -> bool:
        if not self._closed:
            self._closed = bool(
                await self._exchange.change(sql.CLOSE_INBOX, patient=patient, **self.own)
            )
        return self._closed


def _line(sent: Sent) -> str:
    return sent.id + json.dumps(message_to_dict(sent.message), separators=(",", ":")) + "\n"
