"""Runs a tool's function once, with its timeout.

A run is cancelled through an anyio scope, which cancels every await inside it repeatedly.
That would break the `finally` blocks of ordinary asyncio code, so the function gets a task of its
own, outside the scope, and is cancelled once.
"""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass
from types import CoroutineType
from typing import Any

import anyio

from agentloop import _log
from agentloop._tools.progress import current_progress
from agentloop._tools.threads import ThreadSlot, run_in_thread
from agentloop._tools.tool import Tool
from agentloop._types.context import Context

_abandoned: set[asyncio.Task[Any]] = set()  # the event loop holds tasks only weakly


@dataclass(slots=True)
class Invocation:
    value: Any = None
    exception: BaseException | None = None
    timed_out: bool = False
    interrupted: bool = False


async def invoke(
    loop: asyncio.AbstractEventLoop,
    tool: Tool,
    arguments: dict[str, Any],
    context: Context,
    slot: ThreadSlot | None,
) -> Invocation:
    """Returns an `Invocation` even if the scope is cancelled, so that it can be recorded.

    The cancellation is then raised at the caller's next checkpoint.
    """
    capture = _capture(tool._bind(arguments, context), context, slot)
    task = loop.create_task(capture, name=f"agentloop tool {tool.name}")
    began, interrupted = loop.time(), False
    try:
        await asyncio.sleep(0)  # a tool that never waits is done by then, and needs no timer
        if not task.done():
            await asyncio.wait(
                (task,), timeout=tool.timeout and tool.timeout - (loop.time() - began)
            )
    except asyncio.CancelledError:
        if anyio.current_effective_deadline() != -math.inf:  # the event loop is shutting down
            task.cancel()
            raise
        # Only a sub-agent has no grace period. It lets its own calls finish when cancelled.
        if tool.idempotent is False and tool._grace is not None:
            await _wait_shielded(task, tool.timeout and tool.timeout - (loop.time() - began))
        else:
            interrupted = True
    if task.done():  # only the event loop's shutdown can have cancelled it
        return Invocation(interrupted=True) if task.cancelled() else task.result()

    task.cancel()
    await _wait_shielded(task, tool._grace)
    if not task.done():
        _log.warning("tool_ignored_cancellation", tool=tool.name)
        task.cancel()
        _abandoned.add(task)
        task.add_done_callback(_abandoned.discard)
    elif not task.cancelled() and task.result().exception is None:
        return task.result()  # it returned a value despite the cancellation
    return Invocation(timed_out=not interrupted, interrupted=interrupted)


async def _wait_shielded(task: asyncio.Task[Any], seconds: float | None) -> None:
    if not task.done():
        with anyio.CancelScope(shield=True):
            await asyncio.wait((task,), timeout=seconds)


async def _capture(
    function: Callable[[], Any], context: Context, slot: ThreadSlot | None
) -> Invocation:
    """With a `slot`, the function runs in a thread."""
    current_progress.set(context._progress)
    try:
        value, exception = await run_in_thread(function) if slot else (function(), None)
        # A lambda can return an awaitable too. Ask the type, since a lazy proxy may raise.
        if type(value) is CoroutineType or (
            issubclass(type(value), Awaitable | Generator) and inspect.isawaitable(value)
        ):
            if slot:
                slot.release()
            value = await value
        return Invocation(value, exception)
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # SystemExit too: argparse in a tool must not stop the server
        task = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
            raise
        return Invocation(exception=error)
