"""Threads for sync tools.

anyio's and asyncio's pools are joined at exit, so one abandoned call would keep the process alive
forever. These threads are daemons, and a call's slot is freed when its caller stops waiting.
"""

import asyncio
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from anyio.lowlevel import RunVar

MAX_THREADS = 100
"""How many sync calls one event loop waits for at a time."""
_IDLE_SECONDS = 10

_Outcome = tuple[Any, BaseException | None]
_Job = tuple[asyncio.Future[_Outcome], Callable[[], Any]]

_slots: RunVar[asyncio.Semaphore] = RunVar("agentloop_thread_slots")
_idle: list[SimpleQueue[_Job]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


class ThreadSlot:
    """One of the MAX_THREADS slots, held by a sync call."""

    _taken_from: asyncio.Semaphore | None = None

    async def acquire(self) -> None:
        slots = _slots.get(None)
        if slots is None:
            _slots.set(slots := asyncio.Semaphore(MAX_THREADS))
        await slots.acquire()
        self._taken_from = slots

    def release(self) -> None:
        if self._taken_from:
            self._taken_from.release()
            self._taken_from = None


async def run_in_thread(function: Callable[[], Any]) -> _Outcome:
    """Returns the function's value and exception. Cancelling this abandons the thread."""
    future: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_worker, args=(inbox,), name="agentloop tool", daemon=True).start()
    inbox.put((future, functools.partial(contextvars.copy_context().run, function)))
    return await future


def _worker(inbox: SimpleQueue[_Job]) -> None:
    while True:
        try:
            future, function = inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            with contextlib.suppress(ValueError):  # a caller has just claimed this thread
                _idle.remove(inbox)
                return
            continue
        outcome: _Outcome
        try:
            outcome = function(), None
        except BaseException as error:
            outcome = None, error
        _idle.append(inbox)  # before reporting, so that the caller's next call reuses this thread
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            future.get_loop().call_soon_threadsafe(_set_outcome, future, outcome)
        del future, function, outcome  # an idle thread must not keep a run's deps alive


def _set_outcome(future: asyncio.Future[_Outcome], outcome: _Outcome) -> None:
    if not future.done():
        future.set_result(outcome)
