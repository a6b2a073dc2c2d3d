"""`EventLog`: a run's numbered events, and how far its readers have got.

Appending never waits, so no reader can hold up a provider's reply. The run waits for its readers
only where it chooses to, and its time limit cancels that wait like any other.

An event goes first to the listener (`on_event`), which has a task of its own, and then to the
stream. Neither the listener nor the run's next step gets more than MAX_LAG events ahead of the
stream.
"""

import asyncio
import math
from collections.abc import Callable
from itertools import takewhile
from typing import Self

import anyio

from agentloop import _log
from agentloop._types.calls import Emit
from agentloop._types.events import Event, TextDelta, ThinkingDelta

MAX_LAG = 64
MAX_UNREAD_CHARS = 16_000_000
"""Bounds the memory of a reply that never ends. No real reply comes near it."""
GRACE_SECONDS = 1
"""How long a listener has for its last events once the run's time is up."""


class EventLog:
    """`async with log:` surrounds the work. Leaving it waits for the listener to finish."""

    def __init__(self, listener: Emit | None = None, *, streamed: bool = False) -> None:
        self.has_readers = streamed or listener is not None
        self.closed = False
        self.deadline = math.inf
        self._listener = listener
        self._events: list[Event] = []
        self._first = self._end = 0
        # The number of each reader's next event. It is infinite for a reader that is not there.
        self._heard: float = 0 if listener else math.inf
        self._read: float = 0 if streamed else math.inf
        self._waiters: list[asyncio.Future[None]] = []
        self._listening: tuple[asyncio.Task[None], anyio.CancelScope] | None = None
        self._listener_error: Exception | None = None
        self._overdue = False
        self._chars = 0

    async def __aenter__(self) -> Self:
        if self._listener and self.has_readers:
            scope = anyio.CancelScope()
            task = asyncio.create_task(self._listen(self._listener, scope), name="agentloop events")
            self._listening = task, scope
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close()
        if not self._listening:
            return
        task, scope = self._listening
        try:
            if isinstance(error, Exception | None):
                with anyio.CancelScope(deadline=self.deadline):
                    await asyncio.wait((task,))
                if not task.done():
                    self._overdue = True
                    self._wake()
                    if (await asyncio.wait((task,), timeout=GRACE_SECONDS))[1]:
                        _log.warning("listener_cancelled", reason="the run's time is up")
        finally:
            if not task.done():
                scope.cancel()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait((task,))
        if error is None:
            self._raise_listener_error()

    def append(self, event: Event) -> None:
        if self.has_readers:
            self._events.append(event)
            self._end += 1
            if self._waiters:
                self._wake()

    async def emit(self, event: Event) -> None:
        """`append` for a model. If the listener has raised, this ends the reply."""
        if self._listener_error:
            raise self._listener_error
        self.append(event)
        self._chars += len(getattr(event, "text", ""))
        if self._chars > MAX_UNREAD_CHARS:
            await self.wait_for_listener()
            await self.wait_for_stream()

    async def wait_for_listener(self) -> None:
        """Return once `on_event` has handled every event so far, or raise what it raised."""
        if self._listener:
            end = self._end
            await self._until(lambda: self._heard >= end)
            self._raise_listener_error()

    async def wait_for_stream(self) -> None:
        """Return once the stream's reader is near the end, and forget what has been read."""
        if self._events:
            await self._until(lambda: self._end - self._read < MAX_LAG)
            done = int(min(self._heard, self._read, self._end))
            del self._events[: done - self._first]
            self._first, self._chars = done, 0

    async def read(self) -> Event | None:
        """The stream's next event, or None after the last one."""
        while self._read >= self._end or self._read >= self._heard:
            if self._read >= self._end and (self.closed or not self.has_readers):
                return None
            await self._change()
        event = self._events[int(self._read) - self._first]
        self._read += 1
        if self._waiters:
            self._wake()
        return event

    def close(self) -> None:
        self.closed = True
        self._wake()

    def drop_readers(self) -> None:
        """The run's caller has left, so nothing more is delivered or waited for."""
        self.has_readers, self._read = False, math.inf
        if self._listening:
            self._listening[1].cancel()
        else:
            self._heard = math.inf
        self._wake()

    async def _listen(self, listener: Emit, scope: anyio.CancelScope) -> None:
        def may_go_on() -> bool:
            if self._heard == self._end:
                return self.closed
            return self._overdue or self._heard - self._read < MAX_LAG

        try:
            with scope:
                while True:
                    await self._until(may_go_on)
                    if self._heard == self._end or scope.cancel_called:
                        break
                    at = int(self._heard) - self._first
                    event, count = self._events[at], 1
                    if self._overdue:
                        event, count = _joined(self._events[at:])
                    await listener(event)
                    self._heard += count
                    self._wake()
        except Exception as error:
            self._listener_error = error
        finally:
            self._heard = math.inf
            self._wake()

    def _raise_listener_error(self) -> None:
        if self._listener_error:
            raise self._listener_error

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._change()

    def _change(self) -> asyncio.Future[None]:
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        return waiter

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)


def _joined(events: list[Event]) -> tuple[Event, int]:
    """The first event, joined with the deltas that continue it, and how many events that took."""
    first = events[0]
    if not isinstance(first, TextDelta | ThinkingDelta):
        return first, 1
    same = takewhile(lambda event: type(event) is type(first), events)
    texts = [event.text for event in same if isinstance(event, TextDelta | ThinkingDelta)]
    return type(first)("".join(texts)), len(texts)
