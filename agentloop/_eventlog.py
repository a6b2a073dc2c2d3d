"""`EventLog`: a run's numbered events, and how far its readers have got.

Appending never waits, so no reader can hold up a provider's reply. The run waits for its readers
only where it chooses to, and its time limit cancels that wait like any other.

An event goes first to the listener (`on_event`), which has a task of its own, and then to the
stream. Neither the listener nor the run's next step gets more than MAX_LAG events ahead of the
stream.
"""

import asyncio
import io
import math
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple, Self, TypeVar

import anyio

from agentloop import _log
from agentloop._types.calls import Emit
from agentloop._types.events import (
    REQUEST_SENT,
    Discarded,
    Event,
    StepStarted,
    TextDelta,
    ThinkingDelta,
    ToolProgress,
)

T = TypeVar("T")

MAX_LAG = 64
MAX_PROGRESS = 256
"""How many progress reports are kept for a reader that is behind."""
MAX_UNPACED_CHARS = 16_000_000
"""Past this length a reply waits for its readers, to bound memory. No real one comes near it."""
GRACE_SECONDS = 1
"""How long a listener has for its last events once the run's time is up."""


class Text:
    """Text that grows. Adding to it or reading its end takes no time for what came before."""

    __slots__ = "_buffer", "length"

    def __init__(self) -> None:
        self._buffer, self.length = io.StringIO(newline=""), 0

    def add(self, text: str) -> None:
        self.length += self._buffer.write(text)

    def since(self, start: int) -> str:
        self._buffer.seek(min(start, self.length))
        return self._buffer.read()


@dataclass(slots=True, eq=False)
class Draft:
    """What has been streamed of the attempt that the model is making."""

    step: int
    reason: str = "cut_off"
    """Why the step's previous attempt was discarded, if it had one."""
    thinking: Text = field(default_factory=Text)
    text: Text = field(default_factory=Text)


class Report(NamedTuple):
    """A `ToolProgress`, numbered within its step, as followers read it."""

    step: int
    number: int
    call_id: str
    data: Any


class EventLog:
    """`async with log:` surrounds the work. Leaving it waits for the listener to finish."""

    def __init__(
        self,
        listener: Emit | None = None,
        *,
        streamed: bool = False,
        published: bool = False,
        detached: bool = False,
    ) -> None:
        """Other processes can read a `published` run's drafts. A `detached` run has no caller."""
        self.published, self.detached = published, detached
        self.draft = Draft(0)
        self.progress: deque[Report] = deque(maxlen=MAX_PROGRESS)
        self.observer: Callable[[Event], None] | None = None
        """Sees each event as it is appended, without making the run stream."""
        self.requested = False
        """A provider has been asked."""
        self.origin: str | None = None
        """The cursor before the first event. It is set once the run can be reached."""
        self.begun: str | None = None
        """The run's id, once it has checked its request and stored its prompt."""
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
        self._reply: anyio.CancelScope | None = None
        self._overdue = False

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
                    self.wake()
                    if (await asyncio.wait((task,), timeout=GRACE_SECONDS))[1]:
                        _log.warning("listener_cancelled", reason="the run's time is up")
        finally:
            if not task.done():
                scope.cancel()
                with anyio.CancelScope(shield=True):
                    await asyncio.wait((task,))
        if error is None:
            self._raise_listener_error()

    @property
    def lag(self) -> float:
        """How many events the slowest reader is behind."""
        return self._end - min(self._heard, self._read, self._end)

    async def ends_before_request(self) -> bool:
        """After the first event, whether the run ends with no other and with no provider asked."""
        await self.until(lambda: self.requested or self.closed or self._end > 1)
        return not self.requested and self._end <= 1

    def append(self, event: Event) -> None:
        if type(event) is TextDelta:
            self.draft.text.add(event.text)
        elif type(event) is ThinkingDelta:
            self.draft.thinking.add(event.text)
        elif type(event) is StepStarted:
            self.draft = Draft(event.step)
        elif type(event) is Discarded:
            self.draft = Draft(self.draft.step, event.reason)
        elif type(event) is ToolProgress:
            step, last = self.draft.step, self.progress[-1] if self.progress else None
            number = last.number + 1 if last and last.step == step else 1
            self.progress.append(Report(step, number, event.call.id, event.data))
        if self.observer:
            self.observer(event)
        if self.has_readers:
            self._events.append(event)
            self._end += 1
        if self._waiters:
            self.wake()

    async def emit(self, event: Event) -> None:
        """`append` for a model. If the listener has raised, this ends the reply."""
        if self._listener_error:
            raise self._listener_error
        if event is REQUEST_SENT:
            self.requested = True
            self.wake()
            return
        self.append(event)
        if self.draft.text.length + self.draft.thinking.length > MAX_UNPACED_CHARS:
            await self.wait_for_listener()
            await self.wait_for_stream()

    async def unless_listener_fails(self, work: Awaitable[T]) -> T:
        """Await a model's reply. If the listener raises meanwhile, cancel it and raise that."""
        if self._listener is None:
            return await work
        with anyio.CancelScope() as self._reply:
            return await work
        raise self._listener_error or asyncio.CancelledError

    async def wait_for_listener(self) -> None:
        """Return once `on_event` has handled every event so far, or raise what it raised."""
        if self._listener:
            end = self._end
            await self.until(lambda: self._heard >= end)
            self._raise_listener_error()

    async def wait_for_stream(self) -> None:
        """Return once the stream's reader is near the end, and forget what has been read."""
        if self._events:
            await self.until(lambda: self._end - self._read < MAX_LAG)
            done = int(min(self._heard, self._read, self._end))
            del self._events[: done - self._first]
            self._first = done

    async def read(self) -> Event | None:
        """The stream's next event, or None after the last one."""
        while self._read >= self._end or self._read >= self._heard:
            if self._read >= self._end and (self.closed or not self.has_readers):
                return None
            await self.change()
        event = self._events[int(self._read) - self._first]
        self._read += 1
        if self._waiters:
            self.wake()
        return event

    def begin(self, run_id: str) -> None:
        self.begun = run_id
        self.wake()

    def close(self) -> None:
        self.closed = True
        self.wake()

    def drop_readers(self) -> None:
        """The run's caller has left, so nothing more is delivered or waited for."""
        self.has_readers, self._read = False, math.inf
        if self._listening:
            self._listening[1].cancel()
        else:
            self._heard = math.inf
        self.wake()

    async def _listen(self, listener: Emit, scope: anyio.CancelScope) -> None:
        def may_go_on() -> bool:
            if self._heard == self._end:
                return self.closed
            return self._overdue or self._heard - self._read < MAX_LAG

        try:
            with scope:
                while True:
                    await self.until(may_go_on)
                    if self._heard == self._end or scope.cancel_called:
                        break
                    at = int(self._heard) - self._first
                    event, count = self._events[at], 1
                    if self._overdue:
                        event, count = _joined(self._events[at:])
                    await listener(event)
                    self._heard += count
                    self.wake()
        except Exception as error:
            self._listener_error = error
            if self._reply:
                self._reply.cancel()
        finally:
            self._heard = math.inf
            self.wake()

    def _raise_listener_error(self) -> None:
        if self._listener_error:
            raise self._listener_error

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.change()

    def change(self) -> asyncio.Future[None]:
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        return waiter

    def wake(self) -> None:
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
