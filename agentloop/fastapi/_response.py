"""`RunResponse`: a run as server-sent events, which ends when its request does."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import anyio
from fastapi import Response
from fastapi.responses import StreamingResponse
from fastapi.sse import format_sse_event
from starlette.background import BackgroundTask
from starlette.types import Message, Receive, Scope, Send

from agentloop._loop.follower import Follower, followed
from agentloop._loop.handle import EventStream, fails_before_request
from agentloop._types.events import Event, StepStarted
from agentloop._types.exceptions import RunInterrupted
from agentloop.fastapi._cancellation import (
    CLIENT_CLOSED,
    track_request,
    uncancel_if_shutdown,
    watch_for_disconnect,
)
from agentloop.fastapi._problems import (
    HANDLED_EXCEPTIONS,
    HTTP_ERRORS,
    SHUTTING_DOWN,
    Problem,
    log_problem,
    problem_response,
    to_json,
)
from agentloop.fastapi._visibility import Show, parse_show, visible_event

_UNBUFFERED = {"cache-control": "no-cache, no-transform", "x-accel-buffering": "no"}
_HEARTBEAT = format_sse_event(comment="ping")
_SHUTDOWN_WRITE_SECONDS = 1


# Not an EventSourceResponse: FastAPI takes a route with that response_class for a generator.
class RunResponse(StreamingResponse):
    """Streams a run as server-sent events, and cancels it if the client disconnects.

    Nothing is sent until a provider is asked or a heartbeat is due, so a busy conversation is a
    real 409, and your own `HTTPException` keeps its status. An exception after that ends the
    stream with an `error` event.
    For OpenAPI, give the route
    `response_class=RunResponse`.

    Args:
        events: `agent.stream(...)` or `conversation.stream(...)`, not yet entered. Or
            `conversation.follow(after=last_event_id)`: each event then has an `id`, a disconnect
            cancels nothing, and with nothing to send the status is 204.
        show: What the client sees besides text, tool names and outcomes: any of "thinking",
            "arguments", "results", "errors", "output", "usage", "progress" and "artifacts".
        heartbeat: Seconds of silence after which a comment is sent, to prevent proxy timeouts.
        status_code: The status of a run that begins.
        headers: More response headers.
        background: Runs once the stream has ended.
    """

    media_type = "text/event-stream"
    _end = b""

    def __init__(
        self,
        events: EventStream[Any],
        *,
        show: Show = (),
        heartbeat: float = 15,
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        background: BackgroundTask | None = None,
    ) -> None:
        if not isinstance(events, EventStream):
            raise TypeError(
                f"{type(self).__name__} takes agent.stream(...), not a {type(events).__name__}. "
                "Return it from the handler, without awaiting or entering the stream."
            )
        if not (isinstance(heartbeat, int | float) and heartbeat > 0):
            raise ValueError(f"heartbeat is {heartbeat!r}. Pass a number of seconds above 0.")
        self._events, self._shown, self._heartbeat = events, parse_show(show), heartbeat
        self.status_code, self.background = status_code, background
        self.init_headers(headers)
        for name, value in _UNBUFFERED.items():
            self.headers.setdefault(name, value)

    def _encode(self, event: Event) -> bytes:
        visible = visible_event(event, self._shown)
        if not visible:
            return b""
        id = self._events.cursor if isinstance(self._events, Follower) else None
        return format_sse_event(event=event.type, data_str=to_json(visible), id=id)

    def _encode_problem(self, problem: Problem) -> bytes:
        return format_sse_event(event="error", data_str=to_json({"type": "error", **problem}))

    def _encode_nothing(self) -> bytes:
        """What to send if there is no run to follow. With no bytes, the status is 204."""
        return b""

    def _starts_at_once(self, events: Follower[Any]) -> bool:
        return events.is_waiting

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        writer = _ResponseWriter(send, {"type": "http.response.start", **start})

        async def fail(problem: Problem) -> None:
            with suppress(_ClientDisconnected, OSError):
                if writer.started:
                    await writer.write(self._encode_problem(problem) + self._end, last=True)
                else:
                    await problem_response(problem)(scope, receive, send)

        with track_request():
            try:
                error = await self._send_events(writer, receive)
            except asyncio.CancelledError as cancellation:
                if not uncancel_if_shutdown(cancellation):
                    raise
                with anyio.move_on_after(_SHUTDOWN_WRITE_SECONDS):  # the client may have stalled
                    await fail(SHUTTING_DOWN)
                return

            if error is None:
                with suppress(_ClientDisconnected, OSError):
                    if writer.started:
                        await writer.write(self._end, last=True)
                    else:
                        # A 204 tells an EventSource not to reconnect. And middleware expects a
                        # response even if the client has left.
                        status = 204 if writer.complete else CLIENT_CLOSED
                        await Response(None, status, _UNBUFFERED)(scope, receive, send)
            elif not writer.started and _should_raise(error, scope):
                raise error
            else:
                history, _ = followed(self._events)  # a stored exception has no messages of its own
                await fail(log_problem(error, self._shown, history.messages))
                if not isinstance(error, HANDLED_EXCEPTIONS + HTTP_ERRORS):
                    raise error  # a bug: the server logs it, and dependencies roll back
        if self.background:
            await self.background()

    async def _send_events(self, writer: "_ResponseWriter", receive: Receive) -> Exception | None:
        """Send events until the run ends or the client leaves. Returns the run's exception."""
        failure: Exception | None = None
        async with anyio.create_task_group() as group:
            group.start_soon(watch_for_disconnect, receive, group.cancel_scope)
            group.start_soon(writer.keep_alive, self._heartbeat, group.cancel_scope)
            try:
                async with self._events as events:
                    if isinstance(events, Follower) and self._starts_at_once(events):
                        await writer.write(_HEARTBEAT)  # its next event may be a long way off
                    async for event in events:
                        # Until a provider is asked, the application's exceptions set the status.
                        if (
                            not writer.started
                            and type(event) is StepStarted
                            and await fails_before_request(events)
                        ):
                            continue
                        if chunk := self._encode(event):
                            await writer.write(chunk)
                    if not writer.started and (chunk := self._encode_nothing()):
                        await writer.write(chunk)
                writer.complete = True
            except _ClientDisconnected:
                pass
            except RunInterrupted as error:
                # An EventSource gives up on any status but 200, and this run may yet be resumed.
                failure = error
                with suppress(_ClientDisconnected):
                    await writer.write(_HEARTBEAT)
            except Exception as error:
                failure = error
            group.cancel_scope.cancel()
        return failure


def _should_raise(error: Exception, scope: Scope) -> bool:
    """False for an agentloop exception that the app has no handler for: it would become a 500."""
    handlers = getattr(scope.get("app"), "exception_handlers", {})
    return not isinstance(error, HANDLED_EXCEPTIONS) or any(
        kind in handlers for kind in type(error).__mro__ if kind is not Exception
    )


class _ClientDisconnected(Exception):
    """The client has left. This is not an OSError, because a run can raise those too."""


class _ResponseWriter:
    """Writes one response. The headers are sent with the first bytes of the body."""

    def __init__(self, send: Send, start: Message) -> None:
        self.started = self.complete = False
        self._send = send
        self._start = start
        self._lock = asyncio.Lock()
        self._now = asyncio.get_running_loop().time
        self._written_at = self._now()

    async def write(self, chunk: bytes, *, last: bool = False) -> None:
        async with self._lock:
            try:
                if not self.started:
                    await self._send(self._start)
                    self.started = True
                body = {"type": "http.response.body", "body": chunk, "more_body": not last}
                await self._send(body)
            except OSError as error:
                raise _ClientDisconnected from error
            self._written_at = self._now()

    async def keep_alive(self, interval: float, scope: anyio.CancelScope) -> None:
        with suppress(_ClientDisconnected):
            while True:
                await anyio.sleep(max(0, self._written_at + interval - self._now()))
                if self._now() - self._written_at >= interval:
                    await self.write(_HEARTBEAT)
        scope.cancel()
