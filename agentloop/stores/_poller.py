"""`Poller`: one task that serves all the runs and followers of a store, on one event loop.

At each tick it writes the started runs' new text in one statement, and reads what is new in
another. It holds no connection in between and uses no notifications, so it works behind a
transaction pooler. It exists only while something is running or being followed.
"""

import asyncio
import contextvars
import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic

import anyio

import agentloop.stores._relay_sql as sql
from agentloop import _log
from agentloop._eventlog import Draft
from agentloop._loop.records import extend
from agentloop._loop.relay import Feed
from agentloop._types.exceptions import StoreError
from agentloop.stores._database import Claim, Database, Outage, Row

FOLLOW_SECONDS = 0.05
PUBLISH_SECONDS = 0.12
"""The interval between writes of deltas, and between reads while nothing is being followed."""
_BATCH = 300  # old versions of SQLite take 999 values in a statement
_KEPT_DELTAS = 100
_NOTHING = 2**62


@dataclass(eq=False)
class Running:
    """A run of this process."""

    claim: Claim
    feed: Feed
    cancel: Callable[[], None]
    published: tuple[Draft | None, str, int, int] = (None, "", 0, 0)
    """The draft that was written last, its name, and how much of its thinking and text."""
    rows: int = 0

    def unpublished(self) -> tuple[tuple[Draft, str, int, int], str] | None:
        draft, (before, name, thinking, text) = self.feed.events.draft, self.published
        if draft is not before:
            name, thinking, text = os.urandom(4).hex(), 0, 0
        now = draft, name, draft.thinking.length, draft.text.length
        if not (self.feed.events.published and draft.step) or now == self.published:
            return None
        parts = [thinking, draft.thinking.since(thinking)], [text, draft.text.since(text)]
        return now, json.dumps([name, draft.step, draft.reason, *parts], separators=(",", ":"))


@dataclass(eq=False)
class Watch:
    """A copy of a conversation that another process may hold. Its followers here share it."""

    id: str
    feed: Feed
    records: int
    followers: int = 0
    last_delta: int = 0
    draft_name: str = ""
    refreshed: list[asyncio.Future[None]] = field(default_factory=list)

    def update(self, rows: Sequence[Row]) -> None:
        feed, leases = self.feed, [row for row in rows if row[0] == sql.LEASE]
        run_id = leases[0][2] if leases else None
        changed = len(rows) > len(leases) or run_id != feed.run_id
        if run_id != feed.run_id:
            feed.run_id, feed.events.draft = run_id, Draft(0)
        records = [text for kind, _, text in rows if kind == sql.RECORD]
        extend(feed.history, self.id, records, first=self.records)
        self.records += len(records)
        for kind, position, text in rows:
            if kind == sql.DELTA:
                self.last_delta = position
                self._add_delta(*json.loads(text))
        if not leases:
            feed.events.close()
        elif changed:
            feed.events.wake()

    def _add_delta(self, name: str, step: int, reason: str, *parts: tuple[int, str]) -> None:
        events = self.feed.events
        if name != self.draft_name:
            self.draft_name, events.draft = name, Draft(step, reason)
        for buffer, (start, text) in zip(
            (events.draft.thinking, events.draft.text), parts, strict=False
        ):
            if start <= buffer.length:  # a write may be repeated. After a gap, the record will do
                buffer.add(text[buffer.length - start :])


class Poller:
    def __init__(self, database: Database, timeout: float) -> None:
        self.running: dict[bytes, Running] = {}
        self.watches: dict[bytes, Watch] = {}
        self.publishing = asyncio.Lock()
        self._database, self._timeout = database, timeout
        self.loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._wanted = asyncio.Event()

    def start(self, *, at_once: bool = False) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(
                self._serve(), name="agentloop poller", context=contextvars.Context()
            )
        if at_once:
            self._wanted.set()

    async def stop_if_idle(self) -> None:
        if self._task and not (self.running or self.watches):
            task, self._task = self._task, None
            self._wanted.set()
            with anyio.CancelScope(shield=True):
                await asyncio.wait((task,))

    async def _serve(self) -> None:
        task, answered = asyncio.current_task(), monotonic()
        published = polled = answered
        while self._task is task and (self.running or self.watches):
            due = polled + (FOLLOW_SECONDS if self.watches else PUBLISH_SECONDS)
            if not self._wanted.is_set():
                with anyio.move_on_after(min(due, published + PUBLISH_SECONDS) - monotonic()):
                    await self._wanted.wait()
            if self._task is not task:
                return
            try:
                if (now := monotonic()) >= published + PUBLISH_SECONDS:
                    published = now
                    await self._publish()
                if now >= due or self._wanted.is_set():
                    self._wanted.clear()
                    polled = now
                    await self._poll()
                    answered = monotonic()
            except (Outage, StoreError) as error:
                # A run finds out about an outage through its own writes. Followers are told here.
                if isinstance(error, StoreError) or monotonic() - answered > self._timeout:
                    for key in list(self.watches):
                        self._end(key, StoreError(str(error)))
                    answered = monotonic()

    async def _publish(self) -> None:
        async with self.publishing:
            news = [(run, new) for run in self.running.values() if (new := run.unpublished())]
            for run, (state, _) in news:
                if run.rows > _KEPT_DELTAS and state[0] is not run.published[0]:
                    values = {"key": run.claim.key, "token": run.claim.token}
                    await self._database.change(sql.DELETE_DELTAS, values)
                    run.rows = 0
            for start in range(0, len(news), _BATCH):
                batch = news[start : start + _BATCH]
                rows = [(run.claim.key, run.claim.token, delta) for run, (_, delta) in batch]
                try:
                    await self._database.change(*sql.publish(rows))
                except (Outage, StoreError) as error:  # the text is sent with the next write
                    _log.info("deltas_not_stored", error=str(error))
                    return
                for run, (state, _) in batch:
                    run.published, run.rows = state, run.rows + 1

    async def _poll(self) -> None:
        keys = list({**self.running, **self.watches})
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            runs = {key: self.running[key] for key in batch if key in self.running}
            watches = {key: self.watches[key] for key in batch if key in self.watches}
            waiting = {key: len(watch.refreshed) for key, watch in watches.items()}
            asked = {key: (key, _NOTHING, _NOTHING) for key in runs}
            asked |= {key: (key, w.records, w.last_delta) for key, w in watches.items()}
            rows = defaultdict[bytes, list[Row]](list)
            for key, *row in (
                await self._database.query(*sql.poll([*asked.values()])) if asked else ()
            ):
                rows[key].append(tuple(row))
            for key, run in runs.items():
                if (sql.LEASE, 1, run.feed.run_id) in rows[key]:
                    run.cancel()
            for key, watch in watches.items():
                if self.watches.get(key) is watch:
                    self._update(key, watch, rows[key], waiting[key])

    def _update(self, key: bytes, watch: Watch, rows: list[Row], waiting: int) -> None:
        """`waiting` counts the followers that joined before these rows were read."""
        if len(watch.refreshed) > waiting and not any(row[0] == sql.LEASE for row in rows):
            return None  # a run may have started since, and a later follower must find it
        try:
            watch.update(rows)
        except StoreError as error:
            return self._end(key, error)
        if watch.feed.events.closed:
            return self._end(key, None)
        for future in watch.refreshed[:waiting]:
            if not future.done():
                future.set_result(None)
        del watch.refreshed[:waiting]
        return None

    def _end(self, key: bytes, error: StoreError | None) -> None:
        watch = self.watches.pop(key)
        watch.feed.error = error
        watch.feed.events.close()
        for future in watch.refreshed:
            if not future.done():
                future.set_result(None)
