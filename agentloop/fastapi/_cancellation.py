"""Ending a run when its client goes away, or when the server does."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import anyio
from fastapi import HTTPException, Request
from starlette.types import Receive

from agentloop._loop.handle import running_tasks

T = TypeVar("T")

CLIENT_CLOSED = 499
"""nginx's status for a request whose client left. Only the access log sees it."""
SHUTTING_DOWN = "The server is shutting down. Try again."

_requests: set[asyncio.Future[None]] = set()


async def cancel_on_disconnect(request: Request, run: Awaitable[T]) -> T:
    """Await a run in a plain handler, and cancel it if the client disconnects.

    Args:
        request: The handler's request. Any of its body that is still unread is discarded.
        run: `agent.run(...)`, or anything else that can be awaited.

    Raises:
        HTTPException: 499 if the client left, or 503 if uvicorn's shutdown cut the run short.
    """
    try:
        with in_flight():
            async with anyio.create_task_group() as group:
                group.start_soon(cancel_when_gone, request.receive, group.cancel_scope)
                failure = None
                try:
                    return await run
                except Exception as error:  # raised below, where no group can wrap it
                    failure = error
                finally:
                    group.cancel_scope.cancel()
    except asyncio.CancelledError as cancellation:
        if not absorbed_shutdown(cancellation):
            raise
        raise HTTPException(503, SHUTTING_DOWN) from None
    if failure is not None:
        raise failure
    raise HTTPException(CLIENT_CLOSED, "The client closed the connection.")


async def wait_for_runs() -> None:
    """Return once every run on this event loop has ended. Await it as a lifespan shuts down.

    A server whose grace period is over cancels its requests and exits without waiting for them.
    This gives an `idempotent=False` call the time to finish and be recorded.
    """
    loop = asyncio.get_running_loop()
    while busy := [
        f for f in (*running_tasks, *_requests) if f.get_loop() is loop and not f.done()
    ]:
        await asyncio.wait(busy)


async def cancel_when_gone(receive: Receive, scope: anyio.CancelScope) -> None:
    # Waiting for a write to fail would not do: nothing is written while a tool runs.
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


@contextmanager
def in_flight() -> Iterator[None]:
    """Hold up `wait_for_runs`, so that a client is told why its run ended."""
    done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    _requests.add(done)
    try:
        yield
    finally:
        _requests.discard(done)
        done.set_result(None)


def absorbed_shutdown(cancellation: asyncio.CancelledError) -> bool:
    """Take back uvicorn's cancellation at the end of its grace period, and no other.

    uvicorn only wants the request over, yet logs a traceback for each one that ends by raising.
    """
    task = asyncio.current_task()
    if task is None or "graceful shutdown" not in str(cancellation):
        return False
    task.uncancel()
    return True
